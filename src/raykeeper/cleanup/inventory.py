"""What a directory holds, sorted into logs, scratch, and what is not ours to remove. It only looks."""

from __future__ import annotations

import contextlib
import enum
import hashlib
import os
import re
import stat
from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass, replace
from pathlib import Path
from typing import BinaryIO, NamedTuple, TextIO

from raykeeper.archive.keys import MARKER
from raykeeper.cleanup import places
from raykeeper.cleanup.places import PinnedPath
from raykeeper.host.files import open_regular
from raykeeper.host.owner import OWNER_FILE
from raykeeper.raycompat import session_scratch
from raykeeper.raycompat import session_scratch as ray
from raykeeper.raycompat.logs.layout import LOGS, SESSION_NAME, logical_name, parse_log_name
from raykeeper.raycompat.process.recognition import RAYLET_PROGRAM

NOT_RAYS = "It is neither a log nor Ray's scratch, so it is not archived."
# What raykeeper adds to a session dir, and to the private directory of a run.
_OURS_IN_SESSION = re.compile(r"\.raykeeper-[^/]+")
_OURS_IN_PRIVATE_DIR = re.compile(r"token|node|shim/.+|adopted-[^/]+|(?:ray/)?\.raykeeper-[^/]+", re.DOTALL)
_DEEPEST = 200
_MOST_NAMED_IN_A_FOLDER = 5
_START_OF_A_LOG = 256 << 10
_BLOCK = 1 << 20


class FileKind(enum.Enum):
    """What a file is to cleaning, which decides whether it may go."""

    LOG = enum.auto()
    LABEL = enum.auto()  # A small file beside the logs, such as a port's. It stays as long as they do.
    SCRATCH = enum.auto()
    EMPTY = enum.auto()  # A socket or FIFO. It holds no data, and stays only among the user's files.
    FOLDER = enum.auto()
    SESSION = enum.auto()  # In a private directory. It has an inventory of its own.
    OWNER = enum.auto()  # It goes last, so that what is left can still be proven abandoned.
    OTHER = enum.auto()


class FileVersion(NamedTuple):
    """Enough of a file's status to tell whether it has changed."""

    inode: int
    size: int
    modified: int
    changed: int

    @classmethod
    def of(cls, status: os.stat_result, kind: FileKind) -> FileVersion:
        """The time of change cannot be set back. But scratch has hard links, whose removal alters it."""
        if kind is FileKind.FOLDER:
            return cls(status.st_ino, 0, 0, 0)
        changed = status.st_ctime_ns if kind is FileKind.LOG else 0
        return cls(status.st_ino, status.st_size, status.st_mtime_ns, changed)


@dataclass(frozen=True, slots=True)
class InventoryEntry:
    """A file or folder of an inventory."""

    path: str  # Relative to the inventory's place.
    kind: FileKind
    version: FileVersion
    reason: str = ""  # Why one of kind OTHER stays.
    entries: tuple[InventoryEntry, ...] = ()
    kinds_below: frozenset[FileKind] = frozenset()

    def holds(self, *kinds: FileKind) -> bool:
        """Whether it, or anything below it, is of one of those kinds."""
        return self.kind in kinds or not self.kinds_below.isdisjoint(kinds)


@dataclass(frozen=True)
class KeptFile:
    """A file, or a folder with all that is in it, that stays."""

    path: Path
    reason: str


@dataclass(frozen=True)
class DirectoryInventory:
    """Everything in one directory, as it was when it was examined."""

    place: PinnedPath
    entries: tuple[InventoryEntry, ...]

    def has(self, *kinds: FileKind) -> bool:
        return any(entry.holds(*kinds) for entry in self.entries)

    def logs_version(self) -> str:
        """It differs once anything in `logs/` has come, gone or changed."""
        logs = _flat(entry for entry in self.entries if entry.path == LOGS)
        return hashlib.sha256(ascii([(entry.path, *entry.version) for entry in logs]).encode()).hexdigest()

    def left(self) -> list[KeptFile]:
        """What is not ours to remove. A folder with many such files and no others stands for them all."""
        return [KeptFile(self.place.path / path, reason) for path, reason in _left(self.entries)]


def of_session(place: PinnedPath) -> DirectoryInventory:
    with places.reopened(place) as folder:
        ready = _unpacking_times(folder)

    tune = TuneCopies(place)

    def kind_of(path: str, status: os.stat_result) -> FileKind | None:
        if stat.S_ISDIR(status.st_mode):
            return None
        if path.startswith(f"{LOGS}/"):
            return FileKind.LOG
        if tune.has_copy(path):
            return FileKind.SCRATCH
        if stat.S_ISSOCK(status.st_mode) or ray.is_scratch(path) or _OURS_IN_SESSION.fullmatch(path):
            return FileKind.LABEL if "/" not in path and stat.S_ISREG(status.st_mode) else FileKind.SCRATCH
        return FileKind.SCRATCH if status.st_ctime <= ready.get(ray.package_of(path) or "", 0) else None

    return _take(place, kind_of)


def of_private_dir(place: PinnedPath) -> DirectoryInventory:
    def kind_of(path: str, status: os.stat_result) -> FileKind | None:
        if stat.S_ISDIR(status.st_mode):
            parent, name = os.path.split(path)
            return FileKind.SESSION if parent == "ray" and SESSION_NAME.fullmatch(name) else None
        if path == OWNER_FILE:
            return FileKind.OWNER
        return (
            FileKind.SCRATCH
            if _OURS_IN_PRIVATE_DIR.fullmatch(path) or ray.is_scratch_in_tmpdir(path)
            else None
        )

    return _take(place, kind_of)


def of_spill_dirs(session: PinnedPath) -> list[DirectoryInventory]:
    """The folders outside a session dir to which its nodes spilled objects."""

    def kind_of(path: str, status: os.stat_result) -> FileKind | None:
        return FileKind.SCRATCH if stat.S_ISREG(status.st_mode) and ray.is_spilled_object(path) else None

    found = []
    with places.reopened(session) as folder:
        for log in _open_logs(folder, lambda name: parse_log_name(name).kind == RAYLET_PROGRAM):
            with contextlib.suppress(OSError):
                # Whoever can write the log chooses this path, so only what is named like an object goes.
                if path := ray.spill_dir_in(log.read(_START_OF_A_LOG)):
                    place = places.find(path)
                    if place.uid == session.uid and not place.path.is_relative_to(session.path):
                        found.append(_take(place, kind_of))
    return found


def of_sockets_dir(place: PinnedPath) -> DirectoryInventory:
    return _take(place, lambda path, status: None)


def _take(place: PinnedPath, kind_of: Callable[[str, os.stat_result], FileKind | None]) -> DirectoryInventory:
    """No link is followed, and no mount is entered."""

    def entries_in(folder: int, prefix: str, names: Iterable[str]) -> tuple[InventoryEntry, ...]:
        entries = []
        for name in sorted(names):
            with contextlib.suppress(FileNotFoundError):
                entries.append(examine(folder, prefix + name, os.lstat(name, dir_fd=folder)))
        return tuple(entries)

    def examine(parent: int, path: str, status: os.stat_result) -> InventoryEntry:
        other = InventoryEntry(path, FileKind.OTHER, FileVersion.of(status, FileKind.LOG), NOT_RAYS)
        # Ray's directories are open to all, so the kernel would let us remove anyone's files.
        if status.st_uid != place.uid and not stat.S_ISLNK(status.st_mode):
            return replace(other, reason="It is another user's.")
        if kind := kind_of(path, status):
            return InventoryEntry(path, kind, FileVersion.of(status, kind))
        if stat.S_ISREG(status.st_mode) or stat.S_ISLNK(status.st_mode):
            return other
        if not stat.S_ISDIR(status.st_mode):
            return InventoryEntry(path, FileKind.EMPTY, FileVersion.of(status, FileKind.EMPTY))
        if path.count("/") > _DEEPEST:
            return replace(other, reason="It is nested too deeply.")
        try:
            with places.opened(os.path.basename(path), parent) as folder:
                if places.mount_of(folder) != mount:
                    return replace(other, reason="Something is mounted there.")
                if MARKER in (names := os.listdir(folder)):
                    return replace(other, reason="It is an archive.")
                entries = entries_in(folder, f"{path}/", names)
        except FileNotFoundError:
            raise
        except OSError as error:
            return replace(other, reason=f"It cannot be examined: {error.strerror}.")
        below = frozenset(kind for entry in entries for kind in (entry.kind, *entry.kinds_below))
        return InventoryEntry(
            path, FileKind.FOLDER, FileVersion.of(status, FileKind.FOLDER), "", entries, below
        )

    with places.reopened(place) as root:
        mount = places.mount_of(root)
        return DirectoryInventory(place, entries_in(root, "", os.listdir(root)))


def _flat(entries: Iterable[InventoryEntry]) -> Iterator[InventoryEntry]:
    for entry in entries:
        yield entry
        yield from _flat(entry.entries)


def _left(entries: Iterable[InventoryEntry]) -> Iterator[tuple[str, str]]:
    for entry in (one for one in entries if one.holds(FileKind.OTHER)):
        inner = list(_left(entry.entries))
        if entry.kind is FileKind.OTHER:
            yield entry.path, entry.reason
        elif len(inner) > _MOST_NAMED_IN_A_FOLDER and _is_all_the_users(entry):
            yield entry.path, NOT_RAYS
        else:
            yield from inner


def _is_all_the_users(folder: InventoryEntry) -> bool:
    return all(
        one.kind in (FileKind.FOLDER, FileKind.EMPTY) or one.reason == NOT_RAYS for one in _flat([folder])
    )


def _unpacking_times(session: int) -> dict[str, float]:
    times: dict[str, float] = {}
    for log in _open_logs(session, lambda name: name == ray.RUNTIME_ENV_LOG):
        for name, time in ray.unpacking_times(log, os.fstat(log.fileno()).st_mtime).items():
            times[name] = min(time, times.get(name, time))
    return times


def _open_logs(session: int, is_wanted: Callable[[str], bool]) -> Iterator[TextIO]:
    """With their rotated files. One that cannot be read proves nothing, so it is passed over."""
    with contextlib.suppress(OSError), places.opened(LOGS, session) as logs:
        for name in os.listdir(logs):
            if is_wanted(logical_name(name)[0]):
                with (
                    contextlib.suppress(OSError),
                    open(open_regular(name, logs), encoding="utf-8", errors="surrogateescape") as log,
                ):
                    yield log


class TuneCopies:
    """Tells whether a file that Tune staged in a session has reached its storage path.

    A full disk or a dead driver stops the copying.
    """

    def __init__(self, session: PinnedPath) -> None:
        self._session = session
        self._storage: dict[str, str | None] = {}  # By experiment.

    def has_copy(self, path: str) -> bool:
        """Whether the storage path has all of that file. A resumed trial may have added more."""
        staged = session_scratch.staged(path)
        with contextlib.suppress(OSError):
            if staged and (storage := self._storage_of(staged.folder)):
                copy = Path(os.path.realpath(Path(storage, staged.copy)))
                if not copy.is_relative_to(self._session.path):
                    with _open(self._session.path / path) as original, _open(copy) as stored:
                        blocks = iter(lambda: original.read(_BLOCK), b"")
                        return all(stored.read(len(block)) == block for block in blocks)
        return False

    def _storage_of(self, folder: str) -> str | None:
        if folder not in self._storage:
            self._storage[folder] = None
            for name in filter(session_scratch.is_snapshot, os.listdir(self._session.path / folder)):
                with _open(self._session.path / folder / name) as snapshot:
                    self._storage[folder] = self._storage[folder] or session_scratch.storage_path_in(
                        snapshot.read(_BLOCK)
                    )
        return self._storage[folder]


def _open(path: Path) -> BinaryIO:
    with places.opened(path.parent, flags=os.O_PATH) as folder:
        return open(open_regular(path.name, folder), "rb")
