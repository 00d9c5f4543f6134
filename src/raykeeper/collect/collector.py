"""The collector's loop: one recorder for each log directory that is being written to."""

from __future__ import annotations

import contextlib
import dataclasses
import os
import threading
import time
from collections.abc import Callable
from pathlib import Path
from typing import TYPE_CHECKING

from raykeeper.archive.keys import RunKey
from raykeeper.archive.stores.protocol import Store
from raykeeper.backoff import backoff
from raykeeper.collect.drain import FinalDrain
from raykeeper.collect.logs.recorder import DirectoryRecorder
from raykeeper.collect.pods.status_log import StatusLog, has_status_log
from raykeeper.collect.session_pool import STARTING, SessionPool
from raykeeper.collect.settings import CollectorOutcome, CollectorProgress, CollectorSettings
from raykeeper.collect.store_calls import StoreCalls
from raykeeper.host.files import raise_open_file_limit
from raykeeper.raycompat.logs.layout import LOGS

if TYPE_CHECKING:
    from raykeeper.collect.launches import StartedProgram
    from raykeeper.collect.stdout.feed import LogFeed

_IDLE_TICK = 0.2
# Once a name has come or gone, look often for a while: rotation comes in bursts.
_ALERT_TICK, _ALERT_FOR = 0.02, 0.5
_DISCOVERY, _DISCOVERY_BESIDE_RAY = 0.3, 0.9
_MOST_DESCRIPTORS, _RESERVED_DESCRIPTORS = 65536, 128
_FIRST_RESTART_PAUSE, _LONGEST_RESTART_PAUSE = 0.5, 60.0
_MOST_FAILED_DRAINS = 3


class Collector:
    """Records every log directory that it finds or is given. All but `run` is safe from any thread."""

    def __init__(
        self,
        store: Store,
        settings: CollectorSettings,
        say: Callable[[str], None],
        feed: LogFeed | None = None,
    ) -> None:
        self.progress = CollectorProgress(time.time())
        self._settings = settings
        self._say = say
        self._store_calls = StoreCalls(say)
        is_logged = settings.logs_status and has_status_log(settings.environ)
        self._status_log = StatusLog(store, self._store_calls, say) if is_logged else None
        self._pool = SessionPool(store, settings, self._store_calls, say, feed)
        self._drain = FinalDrain(self._pool, self._store_calls, store.location)
        self.host, self.set_aside = self._pool.host, self._pool.set_aside
        self.nothing_saved = self._drain.nothing_saved
        self._feed = feed
        if feed:
            feed.output.on_room = self._store_calls.finished.set
        self._following = threading.Lock()

    def describe(self, **facts: str) -> None:
        """Store facts with every run that is being recorded."""
        storable = {key: value.encode(errors="replace").decode() for key, value in facts.items()}
        self._pool.described = {**self._pool.described, **storable}

    def follow(self, session_dir: Path) -> None:
        with self._following:
            discovery = self._pool.discovery
            if session_dir not in discovery.temp_dirs:
                discovery.temp_dirs = (session_dir, *filter(os.path.exists, discovery.temp_dirs))
                self._pool.discovered_at = 0.0
                self._store_calls.finished.set()

    def hold(self, session_dir: Path) -> None:
        """Keep a session open until recording stops, with or without a Ray in it."""
        self._pool.held = session_dir
        self.follow(session_dir)

    def record_command(self, session_dir: Path, program: StartedProgram) -> None:
        self._pool.command = session_dir, program
        self._store_calls.finished.set()

    def last_look(self, seconds: float) -> None:
        """Note Ray's state once more, waiting at most so long. Call it just before Ray is stopped."""
        deadline = time.monotonic() + seconds
        for done in [poller.look() for one in self._pool.followed.copy().values() if (poller := one.poller)]:
            done.wait(max(0.0, deadline - time.monotonic()))

    def last_stacks(self, seconds: float, *, is_late: bool) -> None:
        """Store the stacks that can be read in that time. `is_late` if a signal has gone ahead."""
        deadline = time.monotonic() + seconds
        for sampler in [one.sampler for one in self._pool.followed.copy().values() if one.sampler]:
            with contextlib.suppress(OSError, RuntimeError):
                sampler.before_the_end(max(0.0, deadline - time.monotonic()), is_late=is_late)

    def sessions(self) -> dict[Path, RunKey | None]:
        """Each session dir that was followed, with its run if nothing here is still reading it."""
        return {
            path: None if self._feed and self._feed.is_behind_on(path / LOGS) else run
            for path, run in self._pool.runs.copy().items()
            if os.path.lexists(path)
        }

    def recorders(self) -> list[DirectoryRecorder]:
        """Those of the sessions that go on."""
        return [one.recorder for one in self._pool.followed.copy().values() if not one.recorder.ending]

    def run(self, stop: threading.Event, drain_seconds: float = 20) -> CollectorOutcome:
        """Record until told to stop. Then drain and seal, unless the backlog stands for `drain_seconds`.

        After an exception it resumes from the archive, as a new collector would.
        """
        restarts, failed_drains, said = 0, 0, ""
        while True:
            began = time.monotonic()
            try:
                return self._record(stop, drain_seconds)
            except Exception as error:
                trouble = f"Recording failed: {error!r}."
            finally:
                self._pool.stop_watching()
            self.progress = dataclasses.replace(self.progress, trouble=trouble)
            failed_drains += stop.is_set()
            if failed_drains == _MOST_FAILED_DRAINS:
                self._say(f"{trouble} Giving up.")
                return self.nothing_saved()
            if time.monotonic() - began > _LONGEST_RESTART_PAUSE:
                restarts, said = 0, ""
            if trouble != said:
                self._say(f"{trouble} Ray is not affected, and recording will resume.")
            stop.wait(backoff(restarts, _FIRST_RESTART_PAUSE, _LONGEST_RESTART_PAUSE))
            restarts, said = restarts + 1, trouble
            with self._following:
                self._pool.start_watching(self._pool.discovery.temp_dirs)

    def give_up(self) -> None:
        """Cut the drain short, so that `run` says at once what is unsaved."""
        self._drain.is_cut_short = True

    def _record(self, stop: threading.Event, drain_seconds: float) -> CollectorOutcome:
        self._pool.descriptors.spare = raise_open_file_limit(_MOST_DESCRIPTORS) - _RESERVED_DESCRIPTORS
        while not stop.is_set():
            self._turn()
        for followed in self._pool.followed.values():
            followed.has_looked(time.time())  # Ray may be stopping too, so it begins at once.
        self._drain.linger(self._settings.linger, self._turn)
        self._drain.seal(drain_seconds)
        return self._drain.outcome()

    def _turn(self) -> None:
        now = time.time()
        if self._pool.watcher.poll():
            self._pool.renamed_at = now
        if not 0 <= now - self._pool.discovered_at < self._discovery_pace(now):
            self._pool.discover(now)
            self._report(now)
        self._pool.open_queued(now)
        self._pool.step(now)
        is_alert = 0 <= now - self._pool.renamed_at < _ALERT_FOR
        self._store_calls.wait(_ALERT_TICK if is_alert else min(_IDLE_TICK, self._pool.interval))

    def _discovery_pace(self, now: float) -> float:
        """Beside a node that is up and calm, another session is unlikely."""
        is_up = self._pool.followed and all(map(self._pool.discovery.has_raylet, self._pool.followed))
        return _DISCOVERY_BESIDE_RAY if is_up and now - self._pool.renamed_at > STARTING else _DISCOVERY

    def _report(self, now: float) -> None:
        recorders = [followed.recorder for followed in self._pool.followed.values()]
        self.progress = CollectorProgress(
            time=now,
            sessions=len(recorders),
            lag=max([0.0, *(now - recorder.stored_at for recorder in recorders)]),
            backlog=sum(recorder.planner.backlog + recorder.held for recorder in recorders),
            gaps=sum(self._pool.gaps.values()),
            trouble=self._store_calls.trouble,
        )
        if self._status_log:
            wrote_at = max([0.0, *(recorder.wrote_at for recorder in recorders)])
            self._status_log.step(self.progress, wrote_at, self._pool.unrecorded())
