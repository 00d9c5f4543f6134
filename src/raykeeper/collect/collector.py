"""The collector's loop: one recorder for each log directory that is being written to."""

from __future__ import annotations

import platform
import threading
import time
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path

from raykeeper.archive.keys import RunKey, cluster_name_from
from raykeeper.archive.permissions import explain_denial
from raykeeper.archive.records import ENDED, STOPPED
from raykeeper.archive.store import Store
from raykeeper.archive.writer import Writer
from raykeeper.collect.chores import Chores
from raykeeper.collect.discovery import Found, Signature, identify, log_dirs_of, log_dirs_under, signature_of
from raykeeper.collect.recorder import Recorder
from raykeeper.collect.sites import live_site
from raykeeper.collect.tree import Descriptors, LogTree
from raykeeper.collect.watching import Hints, Watcher
from raykeeper.host.files import raise_open_file_limit
from raykeeper.host.identity import host_facts
from raykeeper.raycompat.layout import QUIET_MEANS_ENDED
from raykeeper.raycompat.running import Daemon, running_daemons, versions_of
from raykeeper.version import VERSION

_DIRECTORY_FLUSH, _BUCKET_FLUSH = 0.5, 4.0
_IDLE_TICK, _ROTATING_TICK = 0.1, 0.01
_DISCOVERY, _PROCESS_SCAN, _DORMANT_CHECK = 0.3, 2.0, 60.0
_QUIET_AFTER_EXIT = 3.0
_QUIET_AT_STOP = 0.5
_MOST_OLD_AT_ONCE = 4
_MOST_HELD = 24 << 20
_MOST_DESCRIPTORS, _RESERVED_DESCRIPTORS = 65536, 128


@dataclass(frozen=True)
class Settings:
    cluster: str
    temp_dirs: tuple[Path, ...]
    flush_interval: float | None = None
    find_processes: bool = True  # Also follow this user's Ray processes that log elsewhere.
    poll: bool = False  # Do without inotify.
    linger: float = 0.0  # Once told to stop, wait up to this long for a stopping Ray's last lines.


@dataclass(frozen=True)
class Outcome:
    runs: tuple[str, ...]
    unsaved: tuple[Path, ...]  # Session directories that are not wholly in the archive.


@dataclass
class _Followed:
    recorder: Recorder
    log_dir: Path
    signature: Signature | None = None  # As of just before the last look, once it is ending.
    was_running: bool = False
    versions: tuple[tuple[str, str], ...] = ()
    is_old: bool = False


@dataclass
class _Dormant:
    """Sealed and closed. It is recorded again if it changes."""

    hints: Hints
    signature: Signature | None
    checked_at: float


class Collector:
    def __init__(self, store: Store, settings: Settings, say: Callable[[str], None]) -> None:
        self._store = store
        self._settings = settings
        self._say = say
        self._interval = settings.flush_interval or (_BUCKET_FLUSH if store.is_remote else _DIRECTORY_FLUSH)
        self._chores = Chores(say)
        self._watcher = Watcher(enabled=not settings.poll)
        self._descriptors = Descriptors(0)
        self._host = {**host_facts(), "raykeeper_version": VERSION, "kernel": platform.release()}
        self._described: dict[str, str] = {}
        self._followed: dict[Found, _Followed] = {}
        self._dormant: dict[Found, _Dormant] = {}
        self._queued: list[Path] = []
        self._refused: set[Path] = set()
        self._elsewhere: set[Path] = set()
        self._daemons: list[Daemon] = []
        self._runs: dict[str, None] = {}
        self._discovered_at = self._scanned_at = 0.0

    def describe(self, **facts: str) -> None:
        """Store facts with every run that is being recorded. Safe from any thread."""
        storable = {key: value.encode(errors="replace").decode() for key, value in facts.items()}
        self._described = {**self._described, **storable}

    def run(self, stop: threading.Event, drain_seconds: float = 20) -> Outcome:
        """Record until told to stop. Then drain and seal, unless the store stalls for `drain_seconds`."""
        self._descriptors.spare = raise_open_file_limit(_MOST_DESCRIPTORS) - _RESERVED_DESCRIPTORS
        try:
            while not stop.is_set():
                self._turn()
            self._linger()
            return self._drain(drain_seconds)
        finally:
            for followed in self._followed.values():
                followed.recorder.close()
            self._watcher.close()

    def _linger(self) -> None:
        deadline = time.monotonic() + self._settings.linger
        quiet_from = time.time()
        while time.monotonic() < deadline and self._followed:
            self._turn()
            for followed in self._followed.values():
                followed.recorder.harvest.look(time.time(), closely=True)
                quiet_from = max(quiet_from, followed.recorder.harvest.changed_at)
            if time.time() - quiet_from >= _QUIET_AT_STOP:
                return

    def _drain(self, patience: float) -> Outcome:
        self._chores.hurry = True
        self._watcher.poll()
        self._scanned_at = 0.0
        # One that is already sealing has stopped looking, so it may have to be opened once more.
        again = {followed.log_dir for followed in self._followed.values() if followed.recorder.ending}
        self._discover(time.time(), thorough=True)
        progress_at = time.time()
        while (self._followed or self._queued) and time.time() - progress_at < patience:
            self._open_queued(now := time.time())
            for followed in self._followed.values():
                followed.recorder.end(STOPPED, now)
                progress_at = max(progress_at, followed.recorder.progress_at)
            self._step(now)
            for log_dir in again - {followed.log_dir for followed in self._followed.values()}:
                again.remove(log_dir)
                self._queued.append(log_dir)
            if self._followed:
                self._wait(_IDLE_TICK)
        unsaved = [f.log_dir for f in self._followed.values() if not f.recorder.saved]
        sessions = [log_dir.parent for log_dir in (*unsaved, *self._queued)]
        return Outcome(tuple(self._runs), tuple(dict.fromkeys([*sessions, *self._refused])))

    def _turn(self) -> None:
        now = time.time()
        rotating = self._watcher.poll()
        if not 0 <= now - self._discovered_at < _DISCOVERY:
            self._discover(now)
        self._open_queued(now)
        self._step(now)
        self._wait(_ROTATING_TICK if rotating else min(_IDLE_TICK, self._interval))

    def _wait(self, seconds: float) -> None:
        self._chores.finished.wait(seconds)
        self._chores.finished.clear()

    def _step(self, now: float) -> None:
        for found, followed in list(self._followed.items()):
            recorder = followed.recorder
            recorder.facts = self._facts(followed)
            held = sum(other.recorder.held for other in self._followed.values())
            recorder.step(now, may_flush=held < _MOST_HELD)
            if recorder.done:
                recorder.close()
                del self._followed[found]
                self._dormant[found] = _Dormant(recorder.harvest.tree.hints, followed.signature, now)
                if recorder.pruned:
                    self._watcher.forget(recorder.harvest.tree.hints)
                    self._dormant[found] = _Dormant(Hints(), None, now)

    def _facts(self, followed: _Followed) -> dict[str, str]:
        # A session that ended before we came is not this pod's or this Slurm job's.
        host = {"host": self._host.get("host", "")} if followed.is_old else self._host
        return {**host, **dict(followed.versions), **self._described}

    def _discover(self, now: float, *, thorough: bool = False) -> None:
        self._discovered_at = now
        if not 0 <= now - self._scanned_at < _PROCESS_SCAN:
            self._scanned_at, self._daemons = now, running_daemons()
            if self._settings.find_processes:
                self._elsewhere = {d for d in self._elsewhere | log_dirs_of(self._daemons) if identify(d)}
        present = {found: log_dir for log_dir in self._candidates() if (found := identify(log_dir))}
        for found, followed in self._followed.items():
            if not followed.recorder.ending and (found not in present or self._has_ended(found, now)):
                followed.signature = signature_of(followed.log_dir)
                followed.recorder.end(ENDED, now)
        for found, dormant in list(self._dormant.items()):
            if found not in present or self._has_woken(dormant, present[found], now, thorough):
                self._watcher.forget(self._dormant.pop(found).hints)
        self._queued = [d for f, d in present.items() if f not in self._followed and f not in self._dormant]

    def _candidates(self) -> list[Path]:
        candidates = list(self._elsewhere)
        for temp_dir in self._settings.temp_dirs:
            try:
                candidates += log_dirs_under(temp_dir)
                self._refused.discard(temp_dir)
            except OSError as error:
                self._refuse(temp_dir, error)
        return candidates

    def _has_ended(self, found: Found, now: float) -> bool:
        followed = self._followed[found]
        daemons = [daemon for daemon in self._daemons if identify(daemon.log_dir) == found]
        if daemons:
            followed.was_running = True
            followed.versions = followed.versions or tuple(versions_of(daemons[0]).items())
            raylets = [daemon.pid for daemon in daemons if daemon.program == "raylet"]
            followed.recorder.roster.see_raylets(self._host.get("host", ""), raylets)
            return False
        # From a sidecar or another host Ray's processes are invisible, and only a long silence tells.
        quiet = now - followed.recorder.harvest.changed_at
        return quiet > (_QUIET_AFTER_EXIT if followed.was_running else QUIET_MEANS_ENDED)

    def _has_woken(self, dormant: _Dormant, log_dir: Path, now: float, thorough: bool) -> bool:
        if dormant.hints:
            return True
        if dormant.signature is None or (0 <= now - dormant.checked_at < _DORMANT_CHECK and not thorough):
            return False
        dormant.checked_at = now
        return signature_of(log_dir) != dormant.signature

    def _open_queued(self, now: float) -> None:
        """Old sessions take turns. One that is new, which sorts first, never waits behind them."""
        while self._queued:
            log_dir = self._queued[0]
            crowded = sum(followed.is_old for followed in self._followed.values()) >= _MOST_OLD_AT_ONCE
            if crowded and now - signature_of(log_dir).modified > QUIET_MEANS_ENDED:
                return
            self._queued.pop(0)
            try:
                self._follow(log_dir, now)
                self._refused.discard(log_dir.parent)
            except FileNotFoundError:
                pass
            except OSError as error:
                self._refuse(log_dir.parent, error)

    def _follow(self, log_dir: Path, now: float) -> None:
        found = identify(log_dir)
        if found is None or found in self._followed:
            return
        if dormant := self._dormant.pop(found, None):
            self._watcher.forget(dormant.hints)
        tree = LogTree(log_dir, self._watcher, self._descriptors)
        run = RunKey(self._settings.cluster, cluster_name_from(log_dir.parent.name))
        writer = Writer(self._store, run, live_site(tree, self._host.get("host", "")))
        recorder = Recorder(self._store, writer, tree, self._chores, interval=self._interval, now=now)
        self._followed[found] = followed = _Followed(recorder, log_dir)
        self._runs[run.run] = None
        if self._has_ended(found, now):
            followed.is_old, followed.signature = True, signature_of(log_dir)
            recorder.end(ENDED, now)

    def _refuse(self, path: Path, error: OSError) -> None:
        if path not in self._refused:
            self._refused.add(path)
            denied = isinstance(error, PermissionError)
            self._say(
                explain_denial("read", path, "--temp-dir")
                if denied
                else f"Cannot read {path}: {error.strerror}."
            )
