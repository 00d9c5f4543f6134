"""Opening a place in a directory that anyone may write to, and knowing it again later."""

from __future__ import annotations

import contextlib
import errno
import os
import stat
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path

from raykeeper.host.files import inode_identity
from raykeeper.host.filesystems import mounts

_MOST_LINKS = 40
# Any other kind may be mounted on other hosts too, whose processes this kernel knows nothing of.
_LOCAL_DISKS = frozenset(
    "ext2 ext3 ext4 xfs btrfs zfs f2fs bcachefs jfs reiserfs tmpfs ramfs rootfs overlay".split()  # noqa: SIM905
)


@dataclass(frozen=True)
class PinnedPath:
    """A file or directory, and which one had that path when it was seen."""

    path: Path
    uid: int
    identity: str


class PlantedLinkError(OSError):
    """A path leads through another user's link."""


class ReplacedError(OSError):
    """The path names something else now."""


def resolve(path: Path) -> Path:
    """Follow only the links that this user or root made."""
    resolved, ahead, links = Path("/"), list(path.absolute().parts[1:]), 0
    while ahead:
        name = ahead.pop(0)
        step = resolved.parent if name == ".." else resolved / name
        status = step.lstat()
        if not stat.S_ISLNK(status.st_mode):
            resolved = step
        elif status.st_uid not in (0, os.geteuid()):
            raise PlantedLinkError(errno.ELOOP, f"{step} is another user's link")
        elif (links := links + 1) > _MOST_LINKS:
            raise OSError(errno.ELOOP, os.strerror(errno.ELOOP))
        else:
            resolved, ahead = Path("/"), [*(resolved / os.readlink(step)).parts[1:], *ahead]
    return resolved


@contextlib.contextmanager
def opened(path: Path | str, parent: int | None = None, *, flags: int = os.O_RDONLY) -> Iterator[int]:
    """A directory, reached through no link at all."""
    with contextlib.ExitStack() as stack:
        *way, last = Path(path).parts or (".",)
        for name in way:
            parent = os.open(name, os.O_PATH | os.O_DIRECTORY | os.O_NOFOLLOW, dir_fd=parent)
            stack.callback(os.close, parent)
        folder = os.open(last, flags | os.O_DIRECTORY | os.O_NOFOLLOW, dir_fd=parent)
        stack.callback(os.close, folder)
        yield folder


def real_path(path: Path) -> Path:
    """As the kernel names open files. Its own name is kept: anyone can make that a link."""
    return Path(os.path.realpath(path.parent), path.name)


def find(path: Path) -> PinnedPath:
    """What has that path now. Links on the way are followed, but not one in its own place."""
    path = real_path(path)
    with opened(path.parent, flags=os.O_PATH) as parent:
        return place_of(path, parent)


def place_of(path: Path, parent: int) -> PinnedPath:
    """`parent` is the open directory that holds it."""
    handle = os.open(path.name, os.O_PATH | os.O_NOFOLLOW, dir_fd=parent)
    try:
        return describe(path, handle)
    finally:
        os.close(handle)


def describe(path: Path, descriptor: int) -> PinnedPath:
    status = os.fstat(descriptor)
    # Ray rewrites an address file in place.
    version = "" if stat.S_ISDIR(status.st_mode) else f"@{status.st_ctime_ns}"
    return PinnedPath(path, status.st_uid, f"{status.st_dev}:{inode_identity(descriptor)}{version}")


def require_same(place: PinnedPath, found: PinnedPath) -> None:
    if found != place:
        raise ReplacedError(errno.ESTALE, "it has changed since it was examined")


@contextlib.contextmanager
def reopened(place: PinnedPath) -> Iterator[int]:
    with opened(place.path) as folder:
        require_same(place, describe(place.path, folder))
        yield folder


def mount_of(descriptor: int) -> str:
    """Unlike a device number, this differs for a bind mount."""
    lines = Path(f"/proc/self/fdinfo/{descriptor}").read_text().splitlines()
    return next((line.split()[1] for line in lines if line.startswith("mnt_id:")), "")


def is_on_shared_disk(descriptor: int) -> bool:
    mount = mount_of(descriptor)
    return next((one.kind for one in mounts() if one.id == mount), None) not in _LOCAL_DISKS
