"""Finds Ray's log directories, and tells whether one that was finished with has changed."""

from __future__ import annotations

import contextlib
import errno
import os
import stat
from collections.abc import Callable, Iterable
from dataclasses import dataclass
from pathlib import Path
from typing import NamedTuple

from raykeeper.archive.stores.permissions import explain_denial
from raykeeper.collect.logs.inotify import ChangeHints, InotifyWatcher
from raykeeper.host.files import walk_files
from raykeeper.raycompat.logs.layout import LOGS, SELF_RECORDED_MARKER, is_session_name
from raykeeper.raycompat.process.running import RunningDaemon, running_daemons

_PROCESS_SCAN = 2.0
# Seconds between checks of sealed directories, for each file in them.
_CHECK_WATCHED, _CHECK_POLLED = 4e-3, 1e-3


class DirectoryIdentity(NamedTuple):
    """A log directory, known by its inode: one session name can be used again in a fresh directory."""

    device: int
    inode: int


def identify(log_dir: Path) -> DirectoryIdentity | None:
    """None if it is not there. Raises `OSError` if it is, or may be, and cannot be used."""
    try:
        status = os.lstat(log_dir)
    except OSError as error:
        if error.errno in (errno.ENOENT, errno.ENOTDIR, errno.ESTALE):
            return None
        raise
    if not stat.S_ISDIR(status.st_mode):
        raise OSError(errno.ELOOP, "it is not a real directory, and links are never followed")
    return DirectoryIdentity(status.st_dev, status.st_ino)


def log_dirs_under(temp_dir: Path) -> list[Path]:
    """Newest first. A session directory, or its logs/, stands for itself."""
    if is_session_name(temp_dir.name):
        return [temp_dir / LOGS]
    if temp_dir.name == LOGS and is_session_name(temp_dir.parent.name):
        return [temp_dir]
    try:
        with os.scandir(temp_dir) as entries:
            names = [e.name for e in entries if is_session_name(e.name) and e.is_dir(follow_symlinks=False)]
    except (FileNotFoundError, NotADirectoryError):
        return []
    return [temp_dir / name / LOGS for name in sorted(names, reverse=True)]


def log_dirs_of(daemons: Iterable[RunningDaemon]) -> set[Path]:
    return {
        daemon.log_dir
        for daemon in daemons
        if is_session_name(daemon.log_dir.parent.name)
        and not os.path.exists(daemon.log_dir.parent.parent / SELF_RECORDED_MARKER)
    }


class DirectorySignature(NamedTuple):
    """The count, size and latest time of a directory's files, which show whether it has changed."""

    files: int
    size: int
    modified: float


def signature_of(log_dir: Path) -> DirectorySignature:
    files = size = 0
    modified = 0.0
    for _, status in walk_files(log_dir):
        files, size, modified = files + 1, size + status.st_size, max(modified, status.st_mtime)
    return DirectorySignature(files, size, modified)


@dataclass
class _Dormant:
    """Sealed and closed. It is recorded again if it changes."""

    hints: ChangeHints
    signature: DirectorySignature | None  # None for a pruned run, which never wakes.
    checked_at: float


class LogDiscovery:
    """Knows which log directories there are, which Ray processes use them, and which need no recorder."""

    def __init__(
        self,
        temp_dirs: Iterable[Path],
        watcher: InotifyWatcher,
        say: Callable[[str], None],
        *,
        find_processes: bool,
    ) -> None:
        self.temp_dirs = tuple(temp_dirs)
        self.refused: dict[Path, None] = {}  # Temp dirs and sessions that we could not read.
        self._watcher = watcher
        self._say = say
        self._find_processes = find_processes
        self._elsewhere: set[Path] = set()
        self._daemons: dict[DirectoryIdentity, list[RunningDaemon]] = {}
        self._dormant: dict[DirectoryIdentity, _Dormant] = {}
        self._present: set[DirectoryIdentity] = set()
        self.scanned_at = 0.0

    def daemons_in(self, found: DirectoryIdentity) -> list[RunningDaemon]:
        return self._daemons.get(found, [])

    def has_raylet(self, found: DirectoryIdentity) -> bool:
        return any(daemon.program == "raylet" for daemon in self.daemons_in(found))

    def awake(
        self, now: float, *, thorough: bool = False, starting: bool = False
    ) -> dict[DirectoryIdentity, Path]:
        """The log directories that may have something new, newest first."""
        if thorough or starting or not 0 <= now - self.scanned_at < _PROCESS_SCAN:
            self._scan_processes(now)
        present = {}
        for log_dir in self._candidates():
            try:
                if found := identify(log_dir):
                    present[found] = log_dir
            except OSError as error:
                self.refuse(log_dir.parent, log_dir, error)
        if any(map(self.daemons_in, self._present - present.keys())):
            self._scan_processes(now)  # Whether Ray was stopped before the removal decides on a gap.
        self._present = set(present)
        files = sum(dormant.signature.files for dormant in self._dormant.values() if dormant.signature)
        for found, dormant in list(self._dormant.items()):
            pace = 0 if thorough else 1 + files * (_CHECK_POLLED if dormant.hints.partial else _CHECK_WATCHED)
            if found not in present or _has_woken(dormant, present[found], now, pace):
                self.wake(found)
        return {found: log_dir for found, log_dir in present.items() if found not in self._dormant}

    def rest(
        self, found: DirectoryIdentity, hints: ChangeHints, signature: DirectorySignature | None, now: float
    ) -> None:
        self._dormant[found] = _Dormant(hints, signature, now)
        if signature is None:
            self._watcher.forget(hints)

    def wake(self, found: DirectoryIdentity) -> None:
        if dormant := self._dormant.pop(found, None):
            self._watcher.forget(dormant.hints)

    def refuse(self, place: Path, path: Path, error: OSError) -> None:
        if place not in self.refused:
            self.refused[place] = None
            denied = isinstance(error, PermissionError)
            self._say(
                explain_denial("read", path, None) if denied else f"Cannot read {path}: {error.strerror}."
            )

    def _scan_processes(self, now: float) -> None:
        self.scanned_at = now
        daemons = running_daemons()
        # A daemon stays with a directory that its path no longer leads to.
        self._daemons = {
            found: alive
            for found, known in self._daemons.items()
            if (alive := [daemon for daemon in known if daemon in daemons])
        }
        for daemon in daemons:
            with contextlib.suppress(OSError):
                if (found := identify(daemon.log_dir)) and daemon not in self.daemons_in(found):
                    self._daemons.setdefault(found, []).append(daemon)
        if self._find_processes:
            self._elsewhere = set(filter(os.path.exists, self._elsewhere | log_dirs_of(daemons)))

    def _candidates(self) -> list[Path]:
        candidates = list(self._elsewhere)
        for temp_dir in self.temp_dirs:
            try:
                candidates += log_dirs_under(temp_dir)
            except OSError as error:
                self.refuse(temp_dir, temp_dir, error)
            else:
                if not is_session_name(temp_dir.name):
                    self.refused.pop(temp_dir, None)
        return candidates


def _has_woken(dormant: _Dormant, log_dir: Path, now: float, pace: float) -> bool:
    if dormant.signature is None:
        return False
    if dormant.hints:
        return True
    if 0 <= now - dormant.checked_at < pace:
        return False
    dormant.checked_at = now
    return signature_of(log_dir) != dormant.signature
