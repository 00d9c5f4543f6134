"""The files of one log directory, held open and followed through renames and deletion."""

from __future__ import annotations

import contextlib
import errno
import heapq
import math
import os
import stat
import time
from collections.abc import Generator, Iterable
from dataclasses import dataclass, field
from pathlib import Path

from raykeeper.archive.keys import MARKER
from raykeeper.archive.records import FINGERPRINT_WINDOW
from raykeeper.archive.stores.permissions import explain_denial
from raykeeper.collect.logs.inotify import ChangeHints, FileArrival, InotifyWatcher
from raykeeper.host.files import (
    NotRegularError,
    birth_ns,
    in_folder,
    inode_identity,
    may_change_size,
    open_folder,
    open_regular,
)
from raykeeper.raycompat.logs.layout import is_finished, is_of_a_process

MAX_DEPTH = 16
MAX_FOLDERS = 500
# A listing can miss a file that is renamed meanwhile, so a file is lost only once several lack it.
_LISTINGS_TO_GIVE_UP, _MOST_LISTINGS = 3, 12
_HEADROOM = 16  # Descriptors to give up when the process turns out to have none left.


@dataclass
class DescriptorBudget:
    """How many more files the process may hold open. All trees share one."""

    spare: int


@dataclass(eq=False, slots=True)
class TrackedFile:
    """One file of a log directory on disk, followed by its inode."""

    path: str
    inode: str
    number: int
    born: int = 0
    descriptor: int | None = None
    size: int = -1
    modified_ns: int = 0
    shrank_to: int | None = None  # The least that it has held since it was last read.
    gone: bool = False  # It has left `path`, and a search found it under no other.
    may_grow: bool | None = True  # As of when it had to be closed. None if its writers cannot be seen.


@dataclass
class TreeChanges:
    """What one look at a log directory found."""

    opened: list[TrackedFile] = field(default_factory=list)
    touched: set[TrackedFile] = field(default_factory=set)
    skipped: dict[str, str] = field(default_factory=dict)  # Path to reason.
    denied: dict[str, str] = field(default_factory=dict)  # Likewise, for what we were meant to read.

    def extend(self, later: TreeChanges) -> None:
        self.opened += later.opened
        self.touched |= later.touched
        self.skipped |= later.skipped
        self.denied |= later.denied


class LogTree:
    """The files of one log directory.

    An open file can still be read after Ray rotates it away, so every file is opened at first sight.
    But once it `is_crowded`, listings pass over the logs of processes: they have to be asked for by name.
    """

    def __init__(self, root: Path, watcher: InotifyWatcher, descriptors: DescriptorBudget) -> None:
        self.root = root
        self.crowd = math.inf  # So many names make it crowded.
        self.is_crowded = False
        self.unscanned: set[str] = set()  # Folders.
        self._wanted: tuple[str, ...] = ()  # The starts of names that a listing takes all the same.
        self.hints = ChangeHints()
        self.files: dict[str, TrackedFile] = {}
        self.adrift: set[TrackedFile] = set()
        self._watcher = watcher
        self._descriptors = descriptors
        self._by_inode: dict[str, TrackedFile] = {}
        self._folders: dict[str, int] = {}
        self._changes = TreeChanges()
        self._sought: dict[
            TrackedFile, int
        ] = {}  # Files that may only have moved, and listings left for each.
        self._open: set[TrackedFile] | None = None  # Kept only once descriptors have run short.
        # Anyone may plant a link in Ray's temp dir, in place of a session or of its logs.
        with in_folder(root.parent) as session:
            self._add_folder("", open_folder(root.name, session))
        self.inode = inode_identity(self._folders[""])

    def look_at(self, paths: Iterable[str], *, search: bool = False, logs: Iterable[str] = ()) -> TreeChanges:
        """Look at some paths. If a file has left one, or with `search`, look at every new name too.

        In a crowded tree, the search takes the files of those `logs`.
        """
        self._changes = TreeChanges()
        self._wanted = tuple(f"{folder}{log.rpartition('.')[0]}" for log in logs for folder in ("", "old/"))
        for path in paths:
            self._look(path)
        for _ in range(_MOST_LISTINGS):
            if not search and not self._sought:
                break
            search = self._search() and not self.is_crowded
        self._sought.clear()
        for file in self.adrift:
            if file.descriptor is not None:
                self._note(file, _try_stat(file.descriptor))
        return self._changes

    def look_at_all(self) -> TreeChanges:
        return self.look_at({*self.files, *self._folders} - {""}, search=not self.is_crowded)

    def unknown_paths(self, *, everywhere: bool) -> Generator[str, None, None]:
        """Each name that is not followed, at least in the `unscanned` folders. The tree may be in use."""
        self.unscanned |= self._folders.keys() if everywhere else set()
        while self.unscanned:
            self.unscanned.remove(folder := min(self.unscanned))  # old/ comes after the top, which fills it.
            prefix = f"{folder}/" if folder else ""
            if folder in self._folders:
                own = open_folder(".", self._folders[folder])  # Other listings must not move it.
                try:
                    with os.scandir(own) as entries:
                        paths = (prefix + entry.name for entry in entries)
                        yield from (
                            one for one in paths if one not in self.files and one not in self._folders
                        )
                finally:
                    os.close(own)
            if not folder and "old" not in self._folders:
                yield "old"  # Ray may have made it meanwhile, for files that the listing has thus missed.

    def is_older(self, path: str, moment_ns: int) -> bool:
        """Whether a file was here, as it is now, before then. A copy may have kept an older time."""
        with contextlib.suppress(OSError):
            if (status := self._status(path)) is None or status.st_mtime_ns >= moment_ns:
                return False
            if status.st_ctime_ns < moment_ns:
                return True
            descriptor = self._open_file(*os.path.split(path))  # It may only have been renamed.
            try:
                return (birth_ns(descriptor) or moment_ns) < moment_ns
            finally:
                os.close(descriptor)
        return False

    def forget(self, file: TrackedFile) -> None:
        """Stop following a file that is still there. If it is looked at again, it is a new one."""
        del self.files[file.path]
        self.hints.written_late.discard(file.path)
        self.release(file)

    def remove(self, file: TrackedFile) -> None:
        """Delete a file of our own making, if it is still where it was."""
        folder, _, name = file.path.rpartition("/")
        with contextlib.suppress(OSError):
            if (status := self._status(file.path)) and status.st_ino == file.number:
                os.unlink(name, dir_fd=self._folders[folder])

    def free_space(self) -> int:
        status = os.fstatvfs(self._folders[""])
        return status.f_bavail * status.f_frsize

    def descriptor_of(self, file: TrackedFile) -> int | None:
        """Open a file again if it had to be closed. None means that it is not where it was."""
        folder, name = os.path.split(file.path)
        if file.descriptor is None and not file.gone and folder in self._folders:
            try:
                descriptor = self._open_file(folder, name)
            except OSError:
                return None
            if inode_identity(descriptor) == file.inode:
                self._hold(file, descriptor)
            else:
                os.close(descriptor)
        return file.descriptor

    def find(self, file: TrackedFile) -> TreeChanges:
        """Open a file that had to be closed, wherever it has moved, and give what else that turned up."""
        changes = TreeChanges()
        for _ in range(_MOST_LISTINGS):
            if self.descriptor_of(file) is not None or file.gone:
                break
            changes.extend(self.look_at([file.path]))
        return changes

    def take_arrivals(self, opened: Iterable[TrackedFile]) -> list[FileArrival]:
        """All that inotify has reported by now, which covers the creation of the `opened` files."""
        for folder in () if self.hints.partial else {os.path.dirname(file.path) for file in opened}:
            # A name shows just before its event is queued. Reading the folder waits for both.
            with contextlib.suppress(OSError, KeyError), os.scandir(self._folders[folder]) as entries:
                next(entries, None)
        self._watcher.deliver()
        arrivals, self.hints.arrivals = self.hints.arrivals, []
        return arrivals

    def head_of(self, file: TrackedFile) -> bytes:
        descriptor = self.descriptor_of(file)
        with contextlib.suppress(OSError):
            return b"" if descriptor is None else os.pread(descriptor, FINGERPRINT_WINDOW, 0)
        return b""

    def release(self, file: TrackedFile) -> None:
        """Stop following a file that has gone."""
        self._let_go(file)
        self.adrift.discard(file)
        if self._by_inode.get(file.inode) is file:
            del self._by_inode[file.inode]

    def close(self) -> None:
        """Close everything. The hints go on arriving until the watcher forgets them."""
        for file in (*self.files.values(), *self.adrift):
            self._let_go(file)
        for descriptor in self._folders.values():
            os.close(descriptor)
        self._descriptors.spare += len(self._folders)
        self._folders.clear()

    def _search(self) -> bool:
        """Look at each name whose file is not the one that we know. Say whether to list them again."""
        listed: dict[str, int] = {}
        for folder in self._folders:
            listed |= self._list(folder)
        new = {
            path: n for path, n in listed.items() if path not in self.files or self.files[path].number != n
        }
        numbers = set(new.values())
        # One that is listed and then not found has moved again, so that listing does not count.
        self._sought = {
            file: left if file.number in numbers else left - 1
            for file, left in self._sought.items()
            if left > 1 or file.number in numbers
        }
        before = len(self._changes.touched), len(self._folders)
        found = [self._look(path) for path in new]
        for path in [path for path in self.files if path not in listed]:
            self._look(path)
        return not all(found) or before != (len(self._changes.touched), len(self._folders))

    def _look(self, path: str) -> bool:
        """False means that nothing has this name."""
        try:
            return self._reconcile(path)
        except FileNotFoundError:
            return False
        except NotRegularError:
            self._changes.skipped[path] = "It is a link or a special file, and those are never opened."
        except PermissionError:
            self._changes.denied[path] = explain_denial("read", self.root / path, option=None)
        except OSError as error:
            self._changes.denied[path] = f"Cannot open {self.root / path}: {error.strerror}."
        return True

    def _reconcile(self, path: str) -> bool:
        status = self._status(path)
        known = self.files.get(path)
        if (
            known
            and status
            and status.st_ino == known.number
            and stat.S_ISREG(status.st_mode)
            # While a file is closed, its number can pass to a new one.
            and (status.st_mtime_ns == known.modified_ns or self.descriptor_of(known) is not None)
        ):
            if known.may_grow and known.descriptor is None and is_finished(path):
                self.descriptor_of(known)  # Its writer may have gone since.
            self._note(known, status)
            return True
        if known:
            self._depart(known)
        if path in self._folders:
            held = _try_stat(self._folders[path])
            if status and held and status.st_ino == held.st_ino:
                return True
            self._drop_folder(path)
        if status is None:
            return False
        if stat.S_ISDIR(status.st_mode):
            self._enter(path)
        elif not os.path.basename(path).startswith(".nfs"):
            self._arrive(path)
        return True

    def _status(self, path: str) -> os.stat_result | None:
        folder, _, name = path.rpartition("/")
        try:
            return os.stat(name, dir_fd=self._folders[folder], follow_symlinks=False)
        except KeyError:
            return None
        except OSError as error:
            if error.errno in (errno.ENOENT, errno.ESTALE):
                return None
            raise

    def _list(self, folder: str) -> dict[str, int]:
        """The paths in a folder with their inode numbers, which takes no call for each."""
        prefix = f"{folder}/" if folder else ""
        sought, listed = {file.number for file in self._sought}, dict[str, int]()
        try:
            with os.scandir(self._folders[folder]) as entries:
                for entry in entries:
                    path = prefix + entry.name
                    is_passed_over = self.is_crowded and is_of_a_process(path) and path not in self.files
                    if not is_passed_over or entry.inode() in sought or path.startswith(self._wanted):
                        listed[path] = entry.inode()
                    if not self.is_crowded and len(listed) > self.crowd:
                        break
                else:
                    return listed
        except OSError:
            return {}
        self.is_crowded = True
        return self._list(folder)

    def _note(self, file: TrackedFile, status: os.stat_result | None) -> None:
        if status and (status.st_size != file.size or status.st_mtime_ns != file.modified_ns):
            if status.st_size < file.size and (file.shrank_to is None or status.st_size < file.shrank_to):
                file.shrank_to = status.st_size
            file.size, file.modified_ns = status.st_size, status.st_mtime_ns
            self._changes.touched.add(file)

    def _arrive(self, path: str) -> None:
        folder, name = os.path.split(path)
        descriptor = self._open_file(folder, name)
        status, inode = os.fstat(descriptor), inode_identity(descriptor)
        file = self._by_inode.get(inode)
        if file and not file.gone:
            at_old_path = self._status(file.path)
            if at_old_path and at_old_path.st_ino == file.number:
                file = None  # A hard link: a second name, not a move.
            else:
                self._depart(file)
        if file:
            self._sought.pop(file, None)
            self.adrift.discard(file)
            self._let_go(file)
            file.path, file.gone = path, False
        else:
            file = self._by_inode[inode] = TrackedFile(path, inode, status.st_ino, time.time_ns())
            self._changes.opened.append(file)
        self._hold(file, descriptor)
        self.files[path] = file
        self._note(file, status)
        self._changes.touched.add(file)

    def _depart(self, file: TrackedFile) -> None:
        del self.files[file.path]
        file.gone = True
        if file.path in self.hints.written_late:
            self.hints.written_late.discard(file.path)
            file.may_grow = True
        self.adrift.add(file)
        status = None if file.descriptor is None else _try_stat(file.descriptor)
        # Without inotify, one change is the only sign of others, such as the rest of a rotation.
        if status is None or status.st_nlink or self.hints.partial:
            self._sought[file] = _LISTINGS_TO_GIVE_UP
        self._changes.touched.add(file)

    def _enter(self, path: str) -> None:
        if path.count("/") >= MAX_DEPTH or len(self._folders) >= MAX_FOLDERS:
            self._changes.skipped[path] = f"The limits are {MAX_FOLDERS} folders, {MAX_DEPTH} deep."
            return
        parent, name = os.path.split(path)
        if os.path.exists(self.root / path / MARKER):
            self._changes.skipped[path] = "It is an archive, which must not record itself."
            return
        self._add_folder(path, open_folder(name, self._folders[parent]))
        for child in self._list(path):
            self._look(child)

    def _add_folder(self, path: str, descriptor: int) -> None:
        self._folders[path] = descriptor
        self.unscanned.add(path)
        self._descriptors.spare -= 1
        self._watcher.watch(descriptor, path, self.hints)

    def _drop_folder(self, path: str) -> None:
        for folder in [folder for folder in self._folders if f"{folder}/".startswith(f"{path}/")]:
            os.close(self._folders.pop(folder))
            self._descriptors.spare += 1
        for file in [file for file in self.files.values() if file.path.startswith(f"{path}/")]:
            self._depart(file)

    def _open_file(self, folder: str, name: str) -> int:
        try:
            return open_regular(name, self._folders[folder])
        except OSError as error:
            if error.errno != errno.EMFILE:
                raise
        # The rest of the process holds more than was set aside for it.
        self._descriptors.spare = min(self._descriptors.spare, 0) - _HEADROOM
        self._close_idle_files()
        return open_regular(name, self._folders[folder])

    def _close_idle_files(self) -> None:
        if self._open is None:
            self._open = {one for one in (*self.files.values(), *self.adrift) if one.descriptor is not None}
        held = [file for file in self._open if not file.gone]
        count = len(held) // 4 + 1 - self._descriptors.spare
        for idle in heapq.nsmallest(count, held, key=lambda file: file.modified_ns):
            self.hints.written_late.discard(idle.path)
            idle.may_grow = _may_grow(idle)
            self._let_go(idle)

    def _hold(self, file: TrackedFile, descriptor: int) -> None:
        if self._descriptors.spare <= 0:
            self._close_idle_files()
        if self._open is not None:
            self._open.add(file)
        file.descriptor = descriptor
        self._descriptors.spare -= 1

    def _let_go(self, file: TrackedFile) -> None:
        if file.descriptor is not None:
            os.close(file.descriptor)
            file.descriptor = None
            if self._open:
                self._open.discard(file)
            self._descriptors.spare += 1


def _may_grow(file: TrackedFile) -> bool | None:
    """Whether an open file may come to hold more than was seen. Its name alone does not rule that out."""
    if file.descriptor is None or not is_finished(file.path):
        return True
    return may_change_size(file.descriptor, file.size)


def _try_stat(descriptor: int) -> os.stat_result | None:
    try:
        return os.fstat(descriptor)
    except OSError:
        return None
