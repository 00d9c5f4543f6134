"""One session that is being followed: its recorder, and the watchers that add to its record."""

from __future__ import annotations

import contextlib
import threading
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import TYPE_CHECKING

from raykeeper.archive.records import STOPPED
from raykeeper.collect.discovery import Signature
from raykeeper.collect.recorder import Recorder
from raykeeper.collect.witness import Witness
from raykeeper.raycompat.layout import DASHBOARD_LOG, GCS_LOG, parse_log_name
from raykeeper.raycompat.running import Daemon, versions_of
from raykeeper.raycompat.vital_signs import may_still_run

if TYPE_CHECKING:
    from raykeeper.collect.pod_watch import PodWatch
    from raykeeper.collect.polling import Poller

_LAST_LOOK = 3.0
_STOPPED_BLIND = (
    "Recording was stopped before the raylet had logged its end, by a collector that could not see Ray's "
    "processes. Anything that Ray wrote later is missing."
)


@dataclass
class Followed:
    recorder: Recorder
    log_dir: Path
    signature: Signature | None = None  # As of just before the last look, once it is ending.
    was_running: bool = False
    versions: tuple[tuple[str, str], ...] = ()
    is_old: bool = False
    poller: Poller | None = None
    _last_look: tuple[list[threading.Event], float] | None = None  # Its ends, and how long to wait for them.
    _pods: PodWatch | None = None
    _witness: Witness | None = None
    _files_seen: int = 0

    def see(self, daemons: Sequence[Daemon], host: str) -> None:
        """Ray's processes for this session are visible from here."""
        self.was_running = True
        self.versions = self.versions or tuple(versions_of(daemons[0]).items())
        self.recorder.roster.see_raylets(host, [one.pid for one in daemons if one.program == "raylet"])
        self._witness = self._witness or Witness(self.log_dir, self.recorder.notes)
        self._witness.meet(daemons)

    def find_pod(self, environ: Mapping[str, str], account: Path, say: Callable[[str], None]) -> None:
        if environ.get("KUBERNETES_SERVICE_HOST") and environ.get("RAYKEEPER_WATCH_PODS") != "0":
            from raykeeper.collect.pod_watch import PodWatch

            self._pods = PodWatch(self.recorder.notes, environ, account, say)

    def watch(self, now: float, environ: Mapping[str, str], say: Callable[[str], None]) -> None:
        if self.recorder.ending:
            return
        harvest = self.recorder.harvest
        files = harvest.tree.files
        if self.poller is None and DASHBOARD_LOG in files:
            from raykeeper.collect.polling import Poller  # Only a head needs HTTP and TLS in its memory.

            with contextlib.suppress(RuntimeError):  # The host is out of threads, for now.
                self.poller = Poller(harvest.tree, self.recorder.notes, harvest.transcriber, environ, say)
        if self._pods and GCS_LOG in files:
            self._pods.watch_cluster()
        if self._witness:
            if len(files) != self._files_seen:
                self._files_seen = len(files)
                logs = ((parse_log_name(path), file) for path, file in files.items() if "-driver-" in path)
                self._witness.meet_drivers(
                    (int(n.pid), f.modified_ns / 1e9) for n, f in logs if n.kind == "core-driver"
                )
            with contextlib.suppress(OSError):  # Out of descriptors, say. The logs matter more.
                self._witness.step(now)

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
                self._witness.step(now)
        is_blind = reason == STOPPED and not self.was_running and not self.recorder.ending
        if is_blind and may_still_run(self.log_dir, now):
            self.recorder.notes.declare("stopped", _STOPPED_BLIND)
        self.stop_watching()
        self.recorder.end(reason, now, early=early)

    def stop_watching(self) -> None:
        for watcher in (self.poller, self._witness, self._pods):
            if watcher:
                watcher.close()
        self.poller = self._witness = self._pods = None
