"""Opening and replacing files, safely even in a directory that anyone may write to."""

from __future__ import annotations

import contextlib
import ctypes
import errno
import functools
import os
import signal
import stat
import struct
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import IO

_AT_EMPTY_PATH = 0x1000
_STATX_BTIME = 0x800
_STATX_SIZE = 256
_STATX_BTIME_OFFSET = 80


class NotRegularError(OSError):
    """The name is a link, a FIFO, a device or a socket."""


def open_folder(path: str, parent: int | None = None) -> int:
    return os.open(path, os.O_RDONLY | os.O_DIRECTORY | os.O_NOFOLLOW, dir_fd=parent)


@contextlib.contextmanager
def in_folder(path: Path) -> Iterator[int]:
    """A folder's descriptor, for the length of the block."""
    folder = open_folder(str(path))
    try:
        yield folder
    finally:
        os.close(folder)


def tail_of(descriptor: int, size: int) -> bytes:
    return os.pread(descriptor, size, max(0, os.fstat(descriptor).st_size - size))


def open_regular(name: str, parent: int) -> int:
    """Open a regular file to read. Opening a FIFO or a device has effects, so check before that."""
    if not hasattr(os, "O_PATH"):
        _require_regular(os.stat(name, dir_fd=parent, follow_symlinks=False))
        return os.open(name, os.O_RDONLY | os.O_NOFOLLOW | os.O_NONBLOCK, dir_fd=parent)
    handle = os.open(name, os.O_PATH | os.O_NOFOLLOW, dir_fd=parent)
    try:
        _require_regular(os.fstat(handle))
        return os.open(f"/proc/self/fd/{handle}", os.O_RDONLY)
    finally:
        os.close(handle)


def _require_regular(status: os.stat_result) -> None:
    if not stat.S_ISREG(status.st_mode):
        raise NotRegularError(errno.EINVAL, "not a regular file")


@contextlib.contextmanager
def replacing(path: Path) -> Iterator[IO[bytes]]:
    """A private file to write, which takes the place of `path` only when it is whole."""
    draft = path.with_name(f".{path.name.lstrip('.')[:50]}.{os.urandom(8).hex()}")
    descriptor = os.open(draft, os.O_WRONLY | os.O_CREAT | os.O_EXCL, 0o600)
    try:
        with open(descriptor, "wb") as file:
            yield file
        draft.replace(path)
    except BaseException:
        draft.unlink(missing_ok=True)
        raise


def write_atomically(path: Path, data: bytes, *, durable: bool = False) -> None:
    """Readers see the old content or the new. If `durable`, that holds after a loss of power too."""
    with replacing(path) as file:
        file.write(data)
        if durable:
            file.flush()
            os.fsync(file.fileno())


def inode_identity(descriptor: int) -> str:
    """Inode numbers are reused at once, so add the birth time where the file system keeps one."""
    inode, birth = os.fstat(descriptor).st_ino, birth_ns(descriptor)
    return f"{inode:x}" if birth is None else f"{inode:x}.{birth:x}"


def birth_ns(descriptor: int) -> int | None:
    result = ctypes.create_string_buffer(_STATX_SIZE)
    statx = _statx()
    if statx and statx(descriptor, b"", _AT_EMPTY_PATH, _STATX_BTIME, result) == 0:
        (known,) = struct.unpack_from("I", result)
        seconds, nanoseconds = struct.unpack_from("qI", result, _STATX_BTIME_OFFSET)
        if known & _STATX_BTIME:
            return int(seconds * 10**9 + nanoseconds)
    return None


@functools.cache
def _statx() -> Callable[..., int] | None:
    function: Callable[..., int] | None = getattr(ctypes.CDLL(None), "statx", None)
    return function


def walk_files(root: Path) -> Iterator[tuple[str, os.stat_result]]:
    """Each file and folder by its path below the root, which is "". Unlike `os.walk`, it holds no listing."""
    folders = [""]
    with contextlib.suppress(OSError):
        yield "", os.stat(root)
    while folders:
        folder = folders.pop()
        with contextlib.suppress(OSError), os.scandir(root / folder) as entries:
            for entry in entries:
                with contextlib.suppress(OSError):
                    if entry.is_dir(follow_symlinks=False):
                        folders.append(f"{folder}{entry.name}/")
                    yield folder + entry.name, entry.stat(follow_symlinks=False)


def has_writer(descriptor: int) -> bool | None:
    """Whether anyone has a file open for writing. Only its owner can ask, so None means unknown."""
    import fcntl

    try:
        # The kernel grants a read lease only then. A writer that came just now would send SIGIO, which kills.
        fcntl.fcntl(descriptor, fcntl.F_SETSIG, signal.SIGURG)
        fcntl.fcntl(descriptor, fcntl.F_SETLEASE, fcntl.F_RDLCK)
        fcntl.fcntl(descriptor, fcntl.F_SETLEASE, fcntl.F_UNLCK)
    except BlockingIOError:
        return True
    except OSError:
        return None
    return False


def may_change_size(descriptor: int, size: int) -> bool | None:
    """Whether a file has another size than that, or a writer. None if its writers cannot be seen."""
    is_open = has_writer(descriptor)
    try:
        # Second, since its writer may write once more and then close it.
        return os.fstat(descriptor).st_size != size or is_open
    except OSError:
        return True


def raise_open_file_limit(wanted: int) -> int:
    """Raise the soft limit as far as allowed, up to `wanted`, and give the result."""
    import resource

    soft, hard = resource.getrlimit(resource.RLIMIT_NOFILE)
    if soft == resource.RLIM_INFINITY or soft >= wanted:
        return wanted
    allowed = wanted if hard == resource.RLIM_INFINITY else min(wanted, hard)
    try:
        resource.setrlimit(resource.RLIMIT_NOFILE, (allowed, hard))
    except (OSError, ValueError):
        return soft
    return allowed
