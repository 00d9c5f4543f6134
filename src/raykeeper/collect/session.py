"""One session that is being followed: its recorder, and the watchers that add to its record."""

from __future__ import annotations

import contextlib
import threading
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import TYPE_CHECKING

from raykeeper.archive.records import STOPPED
from raykeeper.archive.stores.protocol import Store
from raykeeper.collect.discovery import DirectorySignature
from raykeeper.collect.logs.recorder import DirectoryRecorder
from raykeeper.collect.settings import CollectorSettings
from raykeeper.collect.trials import TrialWatch
from raykeeper.collect.witness import ExitWitness
from raykeeper.host.files import has_writer
from raykeeper.host.filesystems import is_networked
from raykeeper.host.processes import Process
from raykeeper.raycompat.logs.layout import DASHBOARD_LOG, DEBUG_STATE, GCS_LOG
from raykeeper.raycompat.process.running import RunningDaemon, may_still_run, versions_of

if TYPE_CHECKING:
    from raykeeper.collect.launches import LaunchRecorder
    from raykeeper.collect.pods.pod_watch import PodWatch
    from raykeeper.collect.stacks.flight_dumps import DumpWatch
    from raykeeper.collect.stacks.sampler import StackSampler
    from raykeeper.collect.state.poller import DashboardPoller
    from raykeeper.collect.usage.sampler import UsageSampler

_LAST_LOOK = 3.0
_STOPPED_BLIND = (
    "Recording was stopped before the raylet had logged its end, by a collector that could not see Ray's "
    "processes. Anything that Ray wrote later is missing."
)
_DROPPED = (
    "The collector failed and restarted. Records that it had not stored yet, and the ends of files "
    "that were deleted by then, may be missing."
)
_REMOVED = (
    "The log directory was removed or renamed while it was in use. Files that were held open are still "
    "recorded. Any others, and those that Ray could no longer create, may be missing."
)


@dataclass
class FollowedSession:
    """A session's recorder and watchers, and what the collector knows of it."""

    recorder: DirectoryRecorder
    log_dir: Path
    signature: DirectorySignature | None = None  # As of just before the last look, once it is ending.
    was_running: bool = False
    facts: dict[str, str] = field(default_factory=dict)  # What its processes and its dashboard have shown.
    is_old: bool = False
    dropped_some: bool = False  # A restart of the collector lost something that only it had.
    poller: DashboardPoller | None = None
    sampler: StackSampler | None = None
    _last_look: tuple[list[threading.Event], float] | None = None  # Its ends, and how long to wait for them.
    _usage: UsageSampler | None = None
    _dumps: DumpWatch | None = None
    _launches: LaunchRecorder | None = None
    _trials: TrialWatch | None = None
    _pods: PodWatch | None = None
    _witness: ExitWitness | None = None
    _files_seen: int = 0
    _written_before_removal: int | None = None  # The latest mtime when the directory was first missed.
    _has_declared_removal: bool = False

    def see(self, daemons: Sequence[RunningDaemon], host: str, scanned_at: float, *, sees_all: bool) -> None:
        """Take in this session's daemons as of a scan of processes. `sees_all` if none can be hidden."""
        raylets = [one.pid for one in daemons if one.program == "raylet"]
        self.recorder.node_list.see_raylets(host, raylets, scanned_at, sees_all=sees_all)
        if self.poller:
            self.poller.is_head_down = not daemons and (sees_all or self.was_running)
        if not daemons:
            return
        if not self.was_running:
            self.facts |= versions_of(daemons[0])
        self.was_running = True
        if self._witness is None:
            digest, notes = self.recorder.planner.export_recorder.digest, self.recorder.notes
            self._witness = ExitWitness(self.log_dir, notes, self._meet_driver, digest.see_exit)
        self._witness.meet(daemons)

    def launches(self) -> LaunchRecorder:
        from raykeeper.collect.launches import LaunchRecorder  # Most nodes never have a driver.

        self._launches = self._launches or LaunchRecorder(self.recorder.notes)
        return self._launches

    def _meet_driver(self, process: Process) -> None:
        self.launches().meet_driver(process)

    def take_over(self, earlier: FollowedSession) -> None:
        """Keep what was known of this session before the collector restarted, and own up to what was lost."""
        self.was_running, self.facts = earlier.was_running, earlier.facts
        if earlier.dropped_some:
            self.dropped_some = True
            self.recorder.notes.declare("dropped", _DROPPED)

    def has_writers(self) -> bool | None:
        """Whether anyone has one of its files open for writing. None if that cannot be told."""
        tree = self.recorder.planner.tree
        answer: bool | None = False
        for file in (*tree.adrift, *tree.files.values()):
            is_open = None if file.descriptor is None else has_writer(file.descriptor)
            if is_open:
                return None if is_networked(self.log_dir) else True  # NFS refuses leases for other reasons.
            if is_open is None:
                answer = None
        return answer

    def note_removal(self, now: float, say: Callable[[str], None], *, is_live: bool) -> None:
        """The directory has left its path. That is a gap if Ray is live, or if a file is written later."""
        if self._has_declared_removal:
            return
        planner = self.recorder.planner
        planner.look(now, everywhere=True)
        files = (*planner.tree.adrift, *planner.tree.files.values())
        written = max((file.modified_ns for file in files), default=0)
        if self._written_before_removal is None:
            self._written_before_removal = written
        if is_live or written > self._written_before_removal:
            self._has_declared_removal = True
            self.recorder.notes.declare("removed", _REMOVED)
            say(f"{self.log_dir}: {_REMOVED}")

    def find_pod(self, environ: Mapping[str, str], account: Path, say: Callable[[str], None]) -> None:
        if environ.get("KUBERNETES_SERVICE_HOST") and environ.get("RAYKEEPER_WATCH_PODS") != "0":
            from raykeeper.collect.pods.pod_watch import PodWatch

            self._pods = PodWatch(self.recorder.notes, environ, account, say)

    def watch(self, now: float, environ: Mapping[str, str], say: Callable[[str], None]) -> None:
        if self.recorder.ending:
            return
        planner = self.recorder.planner
        files = planner.tree.files
        if self.poller is None and DASHBOARD_LOG in files:
            from raykeeper.collect.state.poller import (
                DashboardPoller,  # Only a head needs HTTP and TLS in its memory.
            )

            with contextlib.suppress(RuntimeError):  # The host is out of threads, for now.
                self.poller = DashboardPoller(
                    planner.tree, self.recorder.notes, planner.export_recorder, environ, say, self._learn
                )
        self._trials = self._trials or TrialWatch(self.log_dir.parent, self.recorder.notes)
        self._trials.step()
        if self._pods and GCS_LOG in files:
            self._pods.watch_cluster()
        if self._witness:
            if len(files) != self._files_seen:
                self._files_seen = len(files)
                self._witness.meet_writers((path, file.modified_ns / 1e9) for path, file in files.items())
            with contextlib.suppress(OSError):  # Out of descriptors, say. The logs matter more.
                self._witness.step(now)

    def sample_stacks(self, store: Store, settings: CollectorSettings) -> None:
        if self._witness and not self.sampler and not self.recorder.ending:
            from raykeeper.collect.stacks.flight_dumps import DumpWatch
            from raykeeper.collect.stacks.sampler import StackSampler

            recorder, members = self.recorder, self._witness.python_processes
            with contextlib.suppress(RuntimeError):  # The host is out of threads, for now.
                self._dumps = self._dumps or DumpWatch(recorder.notes, members).start()
                self.sampler = StackSampler(store, recorder.run, recorder.notes, members, settings)

    def sample_usage(self, settings: CollectorSettings, say: Callable[[str], None]) -> None:
        has_a_node = self._witness or DEBUG_STATE in self.recorder.planner.tree.files
        if has_a_node and not self._usage and not self.recorder.ending:
            from raykeeper.collect.usage.sampler import UsageSampler

            with contextlib.suppress(RuntimeError):  # The host is out of threads, for now.
                self._usage = UsageSampler(
                    self.log_dir,
                    self.recorder.notes,
                    lambda: witness.parts() if (witness := self._witness) else None,
                    settings.environ,
                    settings.on_shortage or (lambda shortage: say(shortage.text)),
                    self.recorder.planner.export_recorder.digest.see_gpu_event,
                )

    def has_looked(self, now: float) -> bool:
        """Begin the last look at Ray's state and at the pod, and say whether it is over."""
        askers = [one for one in (self.poller, self._pods) if one]
        if not askers:
            return True
        self._last_look = self._last_look or ([one.look() for one in askers], now + _LAST_LOOK)
        return all(done.is_set() for done in self._last_look[0]) or now >= self._last_look[1]

    def end(self, reason: str, now: float, *, early: bool = False) -> None:
        if self._witness:
            with contextlib.suppress(OSError):
                self._witness.step(now, is_last=True)
        if self._trials:
            self._trials.step(is_last=True)
        is_blind = reason == STOPPED and not self.was_running and not self.recorder.ending
        if is_blind and may_still_run(self.log_dir, now):
            self.recorder.notes.declare("stopped", _STOPPED_BLIND)
        self.stop_watching()
        self.recorder.end(reason, now, early=early)

    def _learn(self, facts: Mapping[str, str]) -> None:
        self.facts = {**self.facts, **facts}  # On the poller's thread, while the collector's may be reading.

    def stop_watching(self) -> None:
        samplers = self.sampler, self._usage, self._dumps
        for watcher in (self.poller, *samplers, self._witness, self._pods, self._launches):
            if watcher:
                watcher.close()
        self.poller = self.sampler = self._dumps = self._witness = self._pods = None
        self._launches = self._trials = self._usage = None
