"""Builds a machine's view of the file system. Runs inside the machine's own mount namespace."""

from __future__ import annotations

import ctypes
import os
import stat
from pathlib import Path

_MS_BIND = 0x1000
_MS_REC = 0x4000


def build_file_system(private: dict[str, str], exposed: list[str]) -> None:
    """Put each host path in `private` at its key, and keep `exposed` reachable for a user other than root."""
    wanted = _reachable_parts(exposed)
    # Every source is opened first, because the mounts below hide the paths that lead to them.
    sources = {path: os.open(path, os.O_PATH) for path in {*private.values(), *wanted}}
    _cover(Path("/dev/shm"), "1777")
    _cover(Path("/run"), "755")  # holds sockets of the host's services, its DNS resolver among them
    for target, source in private.items():
        if os.path.exists(target):
            _bind(sources[source], Path(target))
    for path in wanted:
        _expose(sources[path], path)
    for descriptor in sources.values():
        os.close(descriptor)


def _reachable_parts(exposed: list[str]) -> list[Path]:
    """Parents come before their children, and the targets of symlinks before the links."""
    paths: set[Path] = set()
    for path in map(Path, exposed):
        # A bind mount would keep a closed directory's mode, so take its entries one by one.
        paths.update(filter(Path.exists, path.iterdir()) if _is_closed(path) else [path])
    resolved = {path.resolve() for path in paths}
    return [*sorted(resolved), *sorted(paths - resolved)]


def _expose(source: int, path: Path) -> None:
    for parent in reversed(path.parents):
        parent.mkdir(exist_ok=True)
        if _is_closed(parent):
            _cover(parent, "755")
    status = os.fstat(source)
    if not path.exists():
        if stat.S_ISDIR(status.st_mode):
            path.mkdir()
        else:
            path.touch()
    if not os.path.samestat(status, path.stat()):
        _bind(source, path)


def _is_closed(path: Path) -> bool:
    return path.is_dir() and not path.stat().st_mode & stat.S_IXOTH


def _cover(directory: Path, mode: str) -> None:
    _mount("tmpfs", directory, "tmpfs", 0, f"mode={mode}")


def _bind(source: int, target: Path) -> None:
    _mount(f"/proc/self/fd/{source}", target, "", _MS_BIND | _MS_REC, "")


def _mount(source: str, target: Path, kind: str, flags: int, options: str) -> None:
    libc = ctypes.CDLL(None, use_errno=True)
    if libc.mount(source.encode(), bytes(target), kind.encode(), ctypes.c_ulong(flags), options.encode()):
        number = ctypes.get_errno()
        raise OSError(number, os.strerror(number), str(target))
