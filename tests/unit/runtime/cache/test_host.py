import fcntl
import os

import pytest

from pdserve_runtime.cache.host import HostArena


def test_the_cache_needs_no_name_that_pythons_from_conda_forge_and_uv_lack(monkeypatch):
    for module, parts in ((os, ("memfd_", "MFD_")), (fcntl, ("SEAL",))):
        for name in [name for name in dir(module) if any(part in name for part in parts)]:
            monkeypatch.delattr(module, name)
    arena = HostArena.allocate(4096)
    (fd,) = arena.export().fds
    assert not os.get_inheritable(fd)
    for size in (0, 8192):
        with pytest.raises(PermissionError):
            os.ftruncate(fd, size)
    arena.close()
