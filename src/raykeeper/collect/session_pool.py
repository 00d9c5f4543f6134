"""The sessions that a collector follows: when each is opened, when it has ended, and how it is closed."""

from __future__ import annotations

import contextlib
import os
import platform
import threading
from collections.abc import Callable, Iterable, Iterator
from pathlib import Path
from typing import TYPE_CHECKING

from raykeeper.archive.keys import RunKey
from raykeeper.archive.records import ENDED
from raykeeper.archive.stores.protocol import Store
from raykeeper.archive.writer import ArchiveWriter
from raykeeper.collect.discovery import (
    DirectoryIdentity,
    LogDiscovery,
    identify,
    signature_of,
)
from raykeeper.collect.logs.inotify import InotifyWatcher
from raykeeper.collect.logs.recorder import DirectoryRecorder
from raykeeper.collect.logs.resume import live_site
from raykeeper.collect.logs.tree import DescriptorBudget, LogTree
from raykeeper.collect.run_names import run_name_of, take_mark
from raykeeper.collect.session import FollowedSession
from raykeeper.collect.settings import CollectorSettings
from raykeeper.collect.store_calls import StoreCalls
from raykeeper.host.identity import host_facts
from raykeeper.raycompat.logs.layout import QUIET_MEANS_ENDED
from raykeeper.raycompat.logs.stderr_logging import NO_LOG_FILES
from raykeeper.version import VERSION

if TYPE_CHECKING:
    from raykeeper.collect.launches import StartedProgram
    from raykeeper.collect.stdout.feed import LogFeed

_DIRECTORY_FLUSH, _BUCKET_FLUSH = 0.5, 4.0
STARTING = 3.0  # For this long after a name has come or gone, a node may be starting.
_QUIET_AFTER_EXIT = 3.0
_MOST_OLD_AT_ONCE = 4
_MOST_HELD = 24 << 20
_PRUNED = (
    "{run} was pruned from cluster {cluster}, so it is no longer recorded. Ray is not affected. "
    "To keep its logs, collect them with another --cluster."
)


class SessionPool:
    """The sessions that are open or wait their turn, and what became of the earlier ones."""

    def __init__(
        self,
        store: Store,
        settings: CollectorSettings,
        store_calls: StoreCalls,
        say: Callable[[str], None],
        feed: LogFeed | None,
    ) -> None:
        self.followed: dict[DirectoryIdentity, FollowedSession] = {}
        self.queued: list[tuple[DirectoryIdentity, Path]] = []
        self.runs: dict[Path, RunKey | None] = {}  # By session. None until it has been closed.
        self.denied: set[Path] = set()  # Sessions with files that we may not read.
        self.gaps: dict[str, int] = {}  # By run.
        self.pruned: set[str] = set()
        self.held: Path | None = None
        self.command: tuple[Path, StartedProgram] | None = None  # With its session, until it is recorded.
        self.described: dict[str, str] = {}
        self.discovered_at = self.renamed_at = 0.0
        self.interval = settings.flush_interval or (_BUCKET_FLUSH if store.is_remote else _DIRECTORY_FLUSH)
        self._store = store
        self._settings = settings
        self._store_calls = store_calls
        self._say = say
        self._feed = feed
        self._host = host_facts({**os.environ, **settings.environ}, settings.service_account)
        self._host |= {"raykeeper_version": VERSION, "kernel": platform.release()}
        self.host = self._host.get("host", "")
        self._opening = threading.Lock()
        self._aside: set[Path] = set()
        # By session, from a failure until it is opened again.
        self._interrupted: dict[Path, FollowedSession] = {}
        self.start_watching(settings.temp_dirs)

    @contextlib.contextmanager
    def set_aside(self, session_dir: Path) -> Iterator[bool]:
        """Do not take a session up meanwhile, whatever happens to it. Gives False if that is too late."""
        with self._opening:
            self._aside.add(session_dir)
        try:
            yield self.runs.get(session_dir) is not None
        finally:
            self._aside.discard(session_dir)

    def start_watching(self, temp_dirs: Iterable[Path]) -> None:
        """Interrupted sessions are looked for too: the processes that led to them may have ended."""
        places = dict.fromkeys(temp_dirs)
        places |= dict.fromkeys(session for session in self._interrupted if session.parent not in places)
        self.watcher = InotifyWatcher(enabled=not self._settings.poll)
        self.discovery = LogDiscovery(
            places, self.watcher, self._say, find_processes=self._settings.find_processes
        )
        self.descriptors = DescriptorBudget(0)

    def stop_watching(self) -> None:
        """After an exception anything may be half done, so no failure here keeps the rest open."""
        left, self.followed, self.queued, self.discovered_at = self.followed, {}, [], 0.0
        for followed in left.values():
            self._interrupted[followed.log_dir.parent] = followed
            with contextlib.suppress(Exception):
                followed.dropped_some |= followed.recorder.holds_the_only_copy
            with contextlib.suppress(Exception):
                self._let_go(followed)
        with contextlib.suppress(OSError):
            self.watcher.close()

    def discover(self, now: float, *, thorough: bool = False) -> None:
        self.discovered_at = now
        # Files appear as a node starts, and its first worker may not live long.
        starting = 0 <= now - self.renamed_at < STARTING and not all(
            map(self.discovery.has_raylet, self.followed)
        )
        awake = self.discovery.awake(now, thorough=thorough, starting=starting)
        for found, followed in self.followed.items():
            # Under a name that still looks like a session's, it is awake and yet has left its path.
            is_in_place = found in awake and _is_at(found, followed.log_dir)
            has_ended = self._has_ended if is_in_place else self._has_ended_since_removal
            if not followed.recorder.ending and has_ended(found, now):
                followed.signature = signature_of(awake.get(found, followed.log_dir))
                followed.end(ENDED, now)
        self.queued = [(found, log_dir) for found, log_dir in awake.items() if found not in self.followed]

    def open_queued(self, now: float) -> None:
        """Old sessions take turns. One that is new, which sorts first, never waits behind them."""
        while self.queued:
            found, log_dir = self.queued[0]
            crowded = sum(followed.is_old for followed in self.followed.values()) >= _MOST_OLD_AT_ONCE
            if crowded and now - signature_of(log_dir).modified > QUIET_MEANS_ENDED:
                return
            self.queued.pop(0)
            try:
                with self._opening:
                    if log_dir.parent not in self._aside:
                        self._open(found, log_dir, now)
                self.discovery.refused.pop(log_dir.parent, None)
            except FileNotFoundError:
                pass
            except OSError as error:
                self.discovery.refuse(log_dir.parent, log_dir, error)

    def step(self, now: float) -> None:
        for found, followed in list(self.followed.items()):
            recorder = followed.recorder
            # A session that ended before we came is not this pod's or this Slurm job's.
            host = {"host": self.host} if followed.is_old else self._host
            recorder.facts = {**host, **followed.facts, **self.described}
            self._record_command(followed)
            followed.watch(now, self._settings.environ, self._say)
            followed.sample_stacks(self._store, self._settings)
            followed.sample_usage(self._settings, self._say)
            held = sum(other.recorder.held for other in self.followed.values())
            recorder.step(now, may_flush=held < _MOST_HELD)
            self.gaps[recorder.run.run] = recorder.gaps
            self._mention_denials(followed)
            self._mention_missing_logs(followed)
            if recorder.done:
                self._close(found, now)
        if self._feed:
            self._feed.step(now)

    def unrecorded(self) -> str:
        """Why some logs here are not being recorded, although the archive may work."""
        if unreadable := sorted({*self.denied, *self.discovery.refused}):
            return f"The collector may not read all of {unreadable[0]}. Run it as Ray's user."
        if self.pruned and not self.followed:
            return _PRUNED.format(run=max(self.pruned), cluster=self._settings.cluster)
        return ""

    def _open(self, found: DirectoryIdentity, log_dir: Path, now: float) -> None:
        self.discovery.wake(found)
        tree = LogTree(log_dir, self.watcher, self.descriptors)
        if self.held:
            take_mark(log_dir.parent)
        run = RunKey(self._settings.cluster, run_name_of(log_dir.parent))
        try:
            writer = ArchiveWriter(self._store, run, live_site(tree, self.host))
            recorder = DirectoryRecorder(
                self._store,
                writer,
                tree,
                self._store_calls,
                interval=self.interval,
                now=now,
                handovers=self._settings.upkeep.handovers,
            )
        except Exception:
            tree.close()
            raise
        self.followed[found] = followed = FollowedSession(recorder, log_dir)
        self.runs[log_dir.parent] = None
        if earlier := self._interrupted.pop(log_dir.parent, None):
            followed.take_over(earlier)
        self._record_command(followed)
        if self._feed:
            self._feed.follow(recorder, self.host)
        if self._has_ended(found, now):
            followed.is_old, followed.signature = earlier is None or earlier.is_old, signature_of(log_dir)
            recorder.end(ENDED, now)
        else:
            followed.find_pod(self._settings.environ, self._settings.service_account, self._say)
        followed.watch(now, self._settings.environ, self._say)

    def _record_command(self, followed: FollowedSession) -> None:
        if (command := self.command) and command[0] == followed.log_dir.parent:
            self.command = None
            followed.launches().meet(command[1])

    def _has_ended(self, found: DirectoryIdentity, now: float) -> bool:
        followed = self.followed[found]
        daemons = self.discovery.daemons_in(found)
        followed.see(daemons, self.host, self.discovery.scanned_at, sees_all=self._settings.owns_nodes)
        if daemons or (followed.log_dir.parent == self.held and _is_at(found, followed.log_dir)):
            return False
        # From a sidecar or another host Ray's processes are invisible, and only a long silence tells.
        quiet = now - followed.recorder.planner.changed_at
        return quiet > (_QUIET_AFTER_EXIT if followed.was_running else QUIET_MEANS_ENDED)

    def _has_ended_since_removal(self, found: DirectoryIdentity, now: float) -> bool:
        """A directory that has left its path cannot be opened again, so it is held while it has writers."""
        followed = self.followed[found]
        has_daemons = bool(self.discovery.daemons_in(found))
        is_written = has_daemons or followed.has_writers()
        # Where Ray's daemons were seen to end, a writer is a straggler and no sign of a live Ray.
        is_live = has_daemons if followed.was_running else bool(is_written)
        followed.note_removal(now, self._say, is_live=is_live)
        return self._has_ended(found, now) if has_daemons or is_written is None else not is_written

    def _close(self, found: DirectoryIdentity, now: float) -> None:
        followed = self.followed.pop(found)
        recorder, run = followed.recorder, followed.recorder.run
        if self._settings.owns_nodes and not recorder.pruned and not self.discovery.daemons_in(found):
            self._empty_exports(followed)
        self._let_go(followed)
        if all(other.log_dir != followed.log_dir for other in self.followed.values()):
            self.runs[followed.log_dir.parent] = run  # Otherwise its logs/ was made anew.
        signature = None if recorder.pruned else followed.signature
        self.discovery.rest(found, recorder.planner.tree.hints, signature, now)
        if recorder.pruned and run.run not in self.pruned:
            self.pruned.add(run.run)
            if not followed.is_old:
                self._say(_PRUNED.format(run=run.run, cluster=run.cluster))

    def _let_go(self, followed: FollowedSession) -> None:
        with contextlib.closing(followed.recorder):
            followed.stop_watching()
            if self._feed:
                self._feed.leave(followed.recorder)

    def _empty_exports(self, followed: FollowedSession) -> None:
        """Our own change must not pass for news, which would open the session again."""
        planner = followed.recorder.planner
        was_at_rest = followed.signature is not None and followed.signature == signature_of(followed.log_dir)
        emptied = planner.export_recorder.empty_recorded_exports()
        if emptied and was_at_rest:
            self.watcher.poll()
            planner.tree.hints.written -= emptied
            followed.signature = signature_of(followed.log_dir)

    def _mention_missing_logs(self, followed: FollowedSession) -> None:
        planner = followed.recorder.planner
        if planner.is_unlogged:
            planner.is_unlogged = False
            self._say(f"{followed.log_dir.parent}: {NO_LOG_FILES}")

    def _mention_denials(self, followed: FollowedSession) -> None:
        session, denied = followed.log_dir.parent, followed.recorder.planner.denied
        if not denied:
            self.denied.discard(session)
        elif session not in self.denied:
            self.denied.add(session)
            self._say(next(iter(denied.values())))


def _is_at(found: DirectoryIdentity, log_dir: Path) -> bool:
    try:
        return identify(log_dir) == found
    except OSError:
        return False
