"""One session that is being followed: its recorder, and the poller and witness that add to its record."""

from __future__ import annotations

import contextlib
import threading
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path

from raykeeper.collect.discovery import Signature
from raykeeper.collect.polling import Poller
from raykeeper.collect.recorder import Recorder
from raykeeper.collect.witness import Witness
from raykeeper.raycompat.dashboard import DASHBOARD_LOG
from raykeeper.raycompat.layout import parse_log_name
from raykeeper.raycompat.running import Daemon, versions_of

_LAST_LOOK = 3.0


@dataclass
class Followed:
    recorder: Recorder
    log_dir: Path
    signature: Signature | None = None  # As of just before the last look, once it is ending.
    was_running: bool = False
    versions: tuple[tuple[str, str], ...] = ()
    is_old: bool = False
    poller: Poller | None = None
    _last_look: tuple[threading.Event, float] | None = None  # Its end, and how long to wait for that.
    _witness: Witness | None = None
    _files_seen: int = 0

    def see(self, daemons: Sequence[Daemon], host: str) -> None:
        """Ray's processes for this session are visible from here."""
        self.was_running = True
        self.versions = self.versions or tuple(versions_of(daemons[0]).items())
        self.recorder.roster.see_raylets(host, [one.pid for one in daemons if one.program == "raylet"])
        self._witness = self._witness or Witness(self.log_dir, self.recorder.notes)
        self._witness.meet(daemons)

    def watch(self, now: float, environ: Mapping[str, str], say: Callable[[str], None]) -> None:
        if self.recorder.ending:
            return
        harvest = self.recorder.harvest
        files = harvest.tree.files
        if self.poller is None and DASHBOARD_LOG in files:
            with contextlib.suppress(RuntimeError):  # The host is out of threads, for now.
                self.poller = Poller(harvest.tree, self.recorder.notes, harvest.transcriber, environ, say)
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
        """Begin the last look at Ray's state, and say whether it is over."""
        if self.poller is None:
            return True
        self._last_look = self._last_look or (self.poller.look(), now + _LAST_LOOK)
        return self._last_look[0].is_set() or now >= self._last_look[1]

    def end(self, reason: str, now: float, *, early: bool = False) -> None:
        if self._witness:
            with contextlib.suppress(OSError):
                self._witness.step(now)
        self.stop_watching()
        self.recorder.end(reason, now, early=early)

    def stop_watching(self) -> None:
        for watcher in (self.poller, self._witness):
            if watcher:
                watcher.close()
        self.poller = self._witness = None
