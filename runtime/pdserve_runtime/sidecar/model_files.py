"""The files that a stock engine may read. Only their stamps can show that they stayed the same."""

import os
import stat
from collections.abc import Iterator
from fnmatch import fnmatchcase
from pathlib import Path
from typing import NamedTuple

from pdserve_runtime.checkpoint.files import invalid

# No engine reads these, and they differ between equal copies of a model.
_IGNORED = (".*", "__pycache__", "__MACOSX", "lost+found", "Thumbs.db", "README*", "LICENSE*")


class Stamp(NamedTuple):
    """Any write changes a stamp. It has no inode number, which a FUSE mount may change at will."""

    target: Path  # after every link
    size: int
    modified_ns: int
    changed_ns: int


Stamps = dict[Path, Stamp]


def stamp_files(folder: Path) -> Stamps:
    return {
        path: Stamp(path.resolve(), status.st_size, status.st_mtime_ns, status.st_ctime_ns)
        for path, status in _walk(folder)
        if stat.S_ISREG(status.st_mode)
    }


def changed_between(folder: Path, start: float, end: float) -> list[Path]:
    """The files, folders and links that were written, moved or emptied between the two times."""
    entries = [*_walk(folder)]
    paths = [*folder.parents, *(path for path, _ in entries)]
    entries += [(path, path.lstat()) for path in paths if path.is_symlink()]
    return [path for path, status in entries if start < status.st_ctime <= end]


def _walk(path: Path, above: tuple[Path, ...] = ()) -> Iterator[tuple[Path, os.stat_result]]:
    """Follows links as the engine would, but not one that leads back to a folder above it."""
    try:
        status = path.stat()
        enter = stat.S_ISDIR(status.st_mode) and not any(
            folder.is_relative_to(path.resolve()) for folder in above
        )
        children = sorted(path.iterdir()) if enter else []
    except OSError as error:
        link = f"a link to {path.readlink()}: " if os.path.islink(path) else ""  # noqa: PTH114
        raise invalid(path, f"{link}{error.strerror}") from error
    if enter or not stat.S_ISDIR(status.st_mode):
        yield path, status
    for child in children:
        if not any(fnmatchcase(child.name, pattern) for pattern in _IGNORED):
            yield from _walk(child, (*above, path.resolve()))
