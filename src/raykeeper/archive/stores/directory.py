"""A store on a local or network file system."""

from __future__ import annotations

import contextlib
import errno
import os
import re
import stat
from collections.abc import Iterable, Iterator, Sequence
from pathlib import Path

from raykeeper.archive.keys import MARKER, PROBES, RUNS, TOMBSTONE
from raykeeper.archive.stores.disk_reserve import Quota, disk_limits, find_room, find_shortage
from raykeeper.archive.stores.permissions import explain_denial
from raykeeper.archive.stores.protocol import StoreEntry
from raykeeper.errors import MissingObjectError, StoreError, StoreFullError, StoreRefusedError
from raykeeper.wording import size_text

_GONE = (errno.ENOENT, errno.ESTALE)
# As from a bucket that is mounted as a file system.
_UNSUPPORTED = (errno.ENOSYS, errno.ENOTSUP, errno.EXDEV, errno.EINVAL)
_OTHER_STORE = "For a mounted bucket, give its URL as --archive. Otherwise name another directory."
_MAKE_ROOM = "Free some space there, as with `raykeeper prune`, or name another archive with --archive."
_DRAFT = re.compile(r"\..+\.[0-9a-f]{8}\.tmp")


class DirectoryStore:
    """A `Store` in a directory.

    Folders and files take their mode from the root, so the root alone decides who has access.
    """

    is_remote = False

    def __init__(self, root: Path, *, is_default: bool = False) -> None:
        self.location = os.path.abspath(root)
        self.is_default = is_default
        self._quota = Quota(self.location)

    def put(self, key: str, data: bytes | Iterable[bytes]) -> None:
        """Raises `StoreFullError` before the disk is full, so that the job beside us can go on writing."""
        chunks = [data] if isinstance(data, bytes) else data
        if key.endswith(f"/{TOMBSTONE}"):
            self._put_tombstone(key, b"".join(chunks))
        elif key == MARKER or key.startswith(f"{PROBES}/"):
            self._write(key, chunks)
        elif isinstance(chunks, Sequence):
            self._check_room(key, sum(map(len, chunks)))
            self._write(key, chunks)
        else:
            self._write(key, self._while_there_is_room(key, chunks))

    def time(self) -> float:
        """The file system's own time. Asking takes write access, but no room."""
        with self._explained("write to", self.location):
            os.utime(self.location)
            return os.stat(self.location).st_mtime

    def room(self) -> int | None:
        """How many more bytes of segments fit, if that is known."""
        return find_room([*disk_limits(self.location), *self._quota.limits()])

    def is_full(self) -> bool:
        """Whether others have left no room even for the summary in which a collector would say so."""
        with contextlib.suppress(OSError):
            if not os.statvfs(self.location).f_flag & os.ST_RDONLY:
                return find_shortage(disk_limits(self.location), 1, is_record=True) is not None
        return False

    def _check_room(self, key: str, size: int) -> None:
        is_segment = key.startswith(f"{RUNS}/")
        shortage = find_shortage(disk_limits(self.location), size, is_record=not is_segment)
        if shortage := shortage or (self._quota.take(size) if is_segment else None):
            problem = f"The archive {self.location} has no room for {size_text(size)} more: {shortage}."
            raise StoreFullError(f"{problem} {_MAKE_ROOM}")

    def _while_there_is_room(self, key: str, chunks: Iterable[bytes]) -> Iterator[bytes]:
        for chunk in chunks:
            self._check_room(key, len(chunk))
            yield chunk

    def _put_tombstone(self, key: str, data: bytes) -> None:
        """On a full disk one of the run's summaries becomes the tombstone, which takes no block or inode."""
        try:
            self._write(key, [data])
        except StoreFullError:
            path, summaries = self._path(key), self.entries(os.path.dirname(key))
            if not summaries:
                self._write(key, [])  # An empty file takes no block.
                return
            with self._explained("write to", os.path.dirname(path)):
                os.replace(self._path(summaries[0].key), path)
                _sync_folder(os.path.dirname(path))
            with contextlib.suppress(OSError):
                Path(path).write_bytes(data)

    def _write(self, key: str, chunks: Iterable[bytes]) -> None:
        path = self._path(key)
        folder, name = os.path.split(path)
        draft = os.path.join(folder, f".{name}.{os.urandom(4).hex()}.tmp")
        with self._explained("write to", folder):
            descriptor, mode = self._create(key, draft)
            try:
                with open(descriptor, "wb") as file:
                    _set_access(draft, mode)
                    file.writelines(chunks)
                    file.flush()
                    os.fsync(descriptor)
                rename(draft, path, self.location)
            except BaseException:
                with contextlib.suppress(OSError):
                    os.unlink(draft)
                raise
            _sync_folder(folder)

    def get(self, key: str, start: int = 0, end: int | None = None) -> bytes:
        path = self._path(key)
        with self._explained("read", path):
            try:
                with open(path, "rb") as file:
                    file.seek(start)
                    return file.read(-1 if end is None else end - start)
            except OSError as error:
                if error.errno in _GONE:
                    raise MissingObjectError(f"{path} does not exist.") from None
                raise

    def entries(self, prefix: str) -> list[StoreEntry]:
        start = f"{prefix}/" if prefix else ""
        children = self._children(prefix)
        found = [StoreEntry(start + n, s.st_size, s.st_mtime) for n, s in children if stat.S_ISREG(s.st_mode)]
        waiting = sorted(name for name, status in children if stat.S_ISDIR(status.st_mode))
        visited = set(waiting)
        while waiting:
            found += [entry for name in waiting for entry in self.entries(start + name)]
            # What was deleted meanwhile may have been merged into a folder that is newer than our listing.
            waiting = [name for name in self.folders(prefix) if name not in visited]
            visited.update(waiting)
        return sorted(found)

    def folders(self, prefix: str) -> list[str]:
        return sorted(name for name, status in self._children(prefix) if stat.S_ISDIR(status.st_mode))

    def delete(self, keys: Sequence[str]) -> None:
        for path in map(self._path, keys):
            with self._explained("write to", os.path.dirname(path)), contextlib.suppress(FileNotFoundError):
                os.unlink(path)

    def sweep(self, prefix: str, before: float) -> None:
        for folder, _, names in os.walk(self._path(prefix), topdown=False):
            for name in names:
                with contextlib.suppress(OSError):
                    path = os.path.join(folder, name)
                    if _DRAFT.fullmatch(name) and os.lstat(path).st_mtime < before:
                        os.unlink(path)
            with contextlib.suppress(OSError):
                os.rmdir(folder)

    def _create(self, key: str, draft: str, tries: int = 5) -> tuple[int, int]:
        """Open a draft, and give its descriptor and mode."""
        try:
            if not os.path.isdir(os.path.dirname(draft)):
                self._make_folders(key)
            mode = os.stat(self.location).st_mode & 0o644
            return os.open(draft, os.O_WRONLY | os.O_CREAT | os.O_EXCL, mode), mode
        except FileNotFoundError:
            if tries <= 1:
                raise
            return self._create(key, draft, tries - 1)  # A sweep took the folder while it was empty.

    def _path(self, key: str) -> str:
        return os.path.join(self.location, key)

    def _children(self, prefix: str) -> list[tuple[str, os.stat_result]]:
        folder = self._path(prefix)
        with self._explained("read", folder):
            while True:
                try:
                    with os.scandir(folder) as listing:
                        names = [entry for entry in listing if not entry.name.startswith(".")]
                except OSError as error:
                    if error.errno not in _GONE:
                        raise
                    return []
                # A name that has gone was replaced by one that this listing lacks, so list again.
                with contextlib.suppress(FileNotFoundError):
                    return [(entry.name, entry.stat(follow_symlinks=False)) for entry in names]

    def _make_root(self) -> None:
        """Logs hold secrets, so a new archive is private. In a group's setgid folder it is the group's."""
        parent = os.path.dirname(self.location)
        os.makedirs(parent, exist_ok=True)
        is_the_groups = not self.is_default and os.stat(parent).st_mode & stat.S_ISGID
        os.makedirs(self.location, 0o770 if is_the_groups else 0o700, exist_ok=True)

    def _make_folders(self, key: str) -> None:
        if key == MARKER:
            self._make_root()
            _sync_folder(os.path.dirname(self.location))
            return
        # Otherwise an unmounted volume would take the bytes into its mount point, and hide them later.
        try:
            os.stat(self._path(MARKER))
        except OSError as error:
            if isinstance(error, PermissionError):
                raise
            raise StoreError(
                f"The archive {self.location} has gone: its {MARKER} is missing. "
                "Mount it again, or restart raykeeper to begin a new archive there."
            ) from None
        mode = stat.S_IMODE(os.stat(self.location).st_mode)
        parent = self.location
        for part in key.split("/")[:-1]:
            folder = os.path.join(parent, part)
            with contextlib.suppress(FileExistsError):
                os.mkdir(folder, mode)
                _set_access(folder, mode)
            _sync_folder(parent)
            parent = folder

    @contextlib.contextmanager
    def _explained(self, action: str, path: str) -> Iterator[None]:
        try:
            yield
        except PermissionError:
            raise StoreRefusedError(explain_denial(action, Path(path), named=Path(self.location))) from None
        except OSError as error:
            problem = f"Cannot {action} the archive {self.location}: {error.strerror}."
            if error.errno in (errno.ENOSPC, errno.EDQUOT):
                raise StoreFullError(f"{problem} {_MAKE_ROOM}") from None
            if error.errno in (errno.EROFS, errno.ENOTDIR, errno.EEXIST, errno.ENAMETOOLONG, errno.ELOOP):
                raise StoreRefusedError(f"{problem} Name a writable directory with --archive.") from None
            if error.errno in _UNSUPPORTED:
                raise StoreRefusedError(f"{problem} {_OTHER_STORE}") from None
            raise StoreError(problem) from None


def rename(draft: str, path: str, archive: str) -> None:
    """Put a new file in place. A file system that cannot do that cannot hold an archive."""
    try:
        os.replace(draft, path)
    except OSError as error:
        if error.errno not in (*_UNSUPPORTED, errno.EPERM):
            raise
        raise StoreRefusedError(
            f"Cannot write to the archive {archive}: its file system does not rename files "
            f"({error.strerror}). {_OTHER_STORE}"
        ) from None


def _set_access(path: str, mode: int) -> None:
    # Some network file systems have no modes or owners to set.
    with contextlib.suppress(OSError):
        os.chmod(path, mode)
    if os.geteuid() == 0:
        with contextlib.suppress(OSError):
            _give_to_owner_of_folder(path)


def _give_to_owner_of_folder(path: str) -> None:
    """What stayed root's would lock the archive's own user out.

    The folder is held open and no link is followed, so that its owner gains nothing outside it.
    """
    folder, name = os.path.split(path)
    descriptor = os.open(folder, os.O_RDONLY)
    try:
        status = os.fstat(descriptor)
        os.chown(name, status.st_uid, status.st_gid, dir_fd=descriptor, follow_symlinks=False)
    finally:
        os.close(descriptor)


def _sync_folder(path: str) -> None:
    try:
        descriptor = os.open(path, os.O_RDONLY)
    except PermissionError:
        return  # A folder that we may enter but not read cannot be synced by us.
    except FileNotFoundError:
        return  # It was swept, so what it held has been merged or pruned.
    try:
        os.fsync(descriptor)
    except OSError as error:
        if error.errno not in (errno.EINVAL, errno.ENOTSUP):
            raise
    finally:
        os.close(descriptor)
