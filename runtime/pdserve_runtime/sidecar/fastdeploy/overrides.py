"""What FastDeploy's command line puts in place of the model's own tokenizer and chat template."""

import os
from collections.abc import Sequence
from itertools import pairwise
from pathlib import Path

from pdserve_runtime.contract.fastdeploy import FASTDEPLOY_MODULE, names_flag
from pdserve_runtime.errors import FatalError

_TEMPLATE = "--chat-template"
_JINJA_SIGNS = frozenset("{}\n")  # by these, FastDeploy tells a template from a missing file


def overrides(words: Sequence[str]) -> dict[str, Path | str]:
    """By flag, the file or folder that it names, or the template that it spells out.

    The words are those of the running process, since a podTemplate or $(NAME) can supply a flag.
    """
    given = {flag: _value(words, flag) for flag in ("--tokenizer", _TEMPLATE)}
    return {flag: _source(flag, value) for flag, value in given.items() if value}


def _value(words: Sequence[str], flag: str) -> str:
    """The last value counts, as it does for FastDeploy."""
    value = ""
    for word, following in pairwise([*words[words.index(FASTDEPLOY_MODULE) :], ""]):
        if names_flag(word, flag):
            value = word.partition("=")[2] if "=" in word else following
    return value


def _source(flag: str, value: str) -> Path | str:
    # Path.exists would raise for a template that is too long to be a file's name.
    if value.startswith("/") and os.path.exists(value):  # noqa: PTH110
        return Path(value)
    if flag == _TEMPLATE and _JINJA_SIGNS & set(value):
        return value
    raise FatalError(
        "ModelNotFound",
        f"the supervisor cannot see {flag} {value}; give an absolute path that is on model.volume,"
        " or that podTemplate mounts in the container runtime and the init container supervisor",
    )
