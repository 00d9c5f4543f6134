"""The files of one log directory, held open and followed through renames and deletion."""

from __future__ import annotations

import contextlib
import errno
import heapq
import os
import stat
import time
from collections.abc import Iterable
from dataclasses import dataclass, field
from pathlib import Path

from raykeeper.archive.keys import MARKER
from raykeeper.archive.permissions import explain_denial
from raykeeper.archive.records import FINGERPRINT_WINDOW
from raykeeper.collect.watching import Hints, Watcher
from raykeeper.host.files import NotRegularError, inode_identity, open_folder, open_regular

MAX_DEPTH = 16
MAX_FOLDERS = 500


@dataclass
class Descriptors:
    """How many more files the process may hold open. All trees share one."""

    spare: int


@dataclass(eq=False, slots=True)
class LogFile:
    path: str
    inode: str
    number: int
    born: int = 0
    descriptor: int | None = None
    size: int = -1
    modified_ns: int = 0
    shrank_to: int | None = None  # The least that it has held since it was last read.
    gone: bool = False  # It has left `path`, and has not turned up under another.


@dataclass
class Changes:
    opened: list[LogFile] = field(default_factory=list)
    moved: list[tuple[str, LogFile]] = field(default_factory=list)  # With the path that it had.
    touched: set[LogFile] = field(default_factory=set)
    skipped: dict[str, str] = field(default_factory=dict)  # Path to reason.
    denied: dict[str, str] = field(default_factory=dict)  # Likewise, for what we were meant to read.


class LogTree:
    """An open file can still be read after Ray rotates it away, so every file is opened at first sight."""

    def __init__(self, root: Path, watcher: Watcher, descriptors: Descriptors) -> None:
        self.root = root
        self.hints = Hints()
        self.files: dict[str, LogFile] = {}
        self.adrift: set[LogFile] = set()
        self._watcher = watcher
        self._descriptors = descriptors
        self._by_inode: dict[str, LogFile] = {}
        self._folders: dict[str, int] = {}
        self._changes = Changes()
        self._open: set[LogFile] | None = None  # Kept only once descriptors have run short.
        # Anyone may plant a link in Ray's temp dir, in place of a session or of its logs.
        session = open_folder(str(root.parent))
        try:
            self._add_folder("", open_folder(root.name, session))
        finally:
            os.close(session)
        self.inode = inode_identity(self._folders[""])

    def look_at(self, paths: Iterable[str]) -> Changes:
        self._changes = Changes()
        for path in paths:
            self._look(path)
        for file in self.adrift:
            if file.descriptor is not None:
                self._note(file, _try_stat(file.descriptor))
        return self._changes

    def look_at_all(self) -> Changes:
        paths = {*self.files, *self._folders} - {""}
        for folder in list(self._folders):
            paths.update(self._names_in(folder))
        return self.look_at(paths)

    def free_space(self) -> int:
        status = os.fstatvfs(self._folders[""])
        return status.f_bavail * status.f_frsize

    def descriptor_of(self, file: LogFile) -> int | None:
        """Open a file again if it had to be closed. None means that it is not where it was."""
        folder, name = os.path.split(file.path)
        if file.descriptor is None and not file.gone and folder in self._folders:
            try:
                descriptor = open_regular(name, self._folders[folder])
            except OSError:
                return None
            if inode_identity(descriptor) == file.inode:
                self._hold(file, descriptor)
            else:
                os.close(descriptor)
        return file.descriptor

    def head_of(self, file: LogFile) -> bytes:
        descriptor = self.descriptor_of(file)
        with contextlib.suppress(OSError):
            return b"" if descriptor is None else os.pread(descriptor, FINGERPRINT_WINDOW, 0)
        return b""

    def release(self, file: LogFile) -> None:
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

    def _look(self, path: str) -> None:
        try:
            self._reconcile(path)
        except FileNotFoundError:
            pass
        except NotRegularError:
            self._changes.skipped[path] = "It is a link or a special file, and those are never opened."
        except PermissionError:
            self._changes.denied[path] = explain_denial("read", self.root / path, option=None)
        except OSError as error:
            self._changes.denied[path] = f"Cannot open {self.root / path}: {error.strerror}."

    def _reconcile(self, path: str) -> None:
        status = self._status(path)
        known = self.files.get(path)
        if known and status and status.st_ino == known.number and stat.S_ISREG(status.st_mode):
            if known.descriptor is not None or status.st_mtime_ns == known.modified_ns:
                self._note(known, status)
                return
            # While a file is closed, its number can pass to a new one.
            if self.descriptor_of(known) is not None:
                self._note(known, status)
                return
        if known:
            self._depart(known)
        if path in self._folders:
            held = _try_stat(self._folders[path])
            if status and held and status.st_ino == held.st_ino:
                return
            self._drop_folder(path)
        if status is None or os.path.basename(path).startswith(".nfs"):
            return
        if stat.S_ISDIR(status.st_mode):
            self._enter(path)
        else:
            self._arrive(path)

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

    def _names_in(self, folder: str) -> list[str]:
        prefix = f"{folder}/" if folder else ""
        try:
            return [prefix + name for name in os.listdir(self._folders[folder])]
        except OSError:
            return []

    def _note(self, file: LogFile, status: os.stat_result | None) -> None:
        if status and (status.st_size != file.size or status.st_mtime_ns != file.modified_ns):
            if status.st_size < file.size and (file.shrank_to is None or status.st_size < file.shrank_to):
                file.shrank_to = status.st_size
            file.size, file.modified_ns = status.st_size, status.st_mtime_ns
            self._changes.touched.add(file)

    def _arrive(self, path: str) -> None:
        folder, name = os.path.split(path)
        descriptor = open_regular(name, self._folders[folder])
        status, inode = os.fstat(descriptor), inode_identity(descriptor)
        file = self._by_inode.get(inode)
        if file and not file.gone:
            at_old_path = self._status(file.path)
            if at_old_path and at_old_path.st_ino == file.number:
                file = None  # A hard link: a second name, not a move.
            else:
                self._depart(file)
        if file:
            self._changes.moved.append((file.path, file))
            self.adrift.discard(file)
            self._let_go(file)
            file.path, file.gone = path, False
        else:
            file = self._by_inode[inode] = LogFile(path, inode, status.st_ino, time.time_ns())
            self._changes.opened.append(file)
        self._hold(file, descriptor)
        self.files[path] = file
        self._note(file, status)
        self._changes.touched.add(file)

    def _depart(self, file: LogFile) -> None:
        del self.files[file.path]
        file.gone = True
        self.adrift.add(file)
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
        for child in self._names_in(path):
            self._look(child)

    def _add_folder(self, path: str, descriptor: int) -> None:
        self._folders[path] = descriptor
        self._descriptors.spare -= 1
        self._watcher.watch(descriptor, path, self.hints)

    def _drop_folder(self, path: str) -> None:
        for folder in [folder for folder in self._folders if f"{folder}/".startswith(f"{path}/")]:
            os.close(self._folders.pop(folder))
            self._descriptors.spare += 1
        for file in [file for file in self.files.values() if file.path.startswith(f"{path}/")]:
            self._depart(file)

    def _hold(self, file: LogFile, descriptor: int) -> None:
        if self._descriptors.spare <= 0:
            if self._open is None:
                self._open = {
                    one for one in (*self.files.values(), *self.adrift) if one.descriptor is not None
                }
            held = [other for other in self._open if not other.gone]
            for idle in heapq.nsmallest(len(held) // 4 + 1, held, key=lambda other: other.modified_ns):
                self._let_go(idle)
        if self._open is not None:
            self._open.add(file)
        file.descriptor = descriptor
        self._descriptors.spare -= 1

    def _let_go(self, file: LogFile) -> None:
        if file.descriptor is not None:
            os.close(file.descriptor)
            file.descriptor = None
            if self._open:
                self._open.discard(file)
            self._descriptors.spare += 1


def _try_stat(descriptor: int) -> os.stat_result | None:
    try:
        return os.fstat(descriptor)
    except OSError:
        return None
