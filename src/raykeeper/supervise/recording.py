"""The collector of a supervised node: on its own thread, and following that node's sessions only."""

from __future__ import annotations

import dataclasses
import threading
import time
from collections.abc import Callable
from pathlib import Path

from raykeeper.archive.store import Store
from raykeeper.collect.collector import Collector
from raykeeper.collect.records import Outcome, Progress, Settings

_PAUSE_AFTER_A_CRASH = 10.0


class Recording:
    def __init__(
        self,
        store: Store,
        cluster: str,
        flush_interval: float | None,
        say: Callable[[str], None],
        *,
        own_exports: bool = False,
    ) -> None:
        self._store = store
        self._settings = Settings(cluster, (), flush_interval, find_processes=False, own_exports=own_exports)
        self._say = say
        self._sessions: dict[Path, None] = {}
        self._collector = Collector(store, self._settings, say)
        self._stop = threading.Event()
        self._outcome: Outcome | None = None
        self._crash: str | None = None
        self._thread = threading.Thread(target=self._collect, daemon=True)
        self._thread.start()

    def progress(self) -> Progress:
        progress = self._collector.progress
        stalled = max(0.0, time.time() - progress.time - 2)
        return dataclasses.replace(
            progress, lag=progress.lag + stalled, trouble=self._crash or progress.trouble
        )

    def follow(self, session_dir: Path) -> None:
        self._sessions[session_dir] = None
        self._collector.follow(session_dir)

    def last_look(self, seconds: float) -> None:
        """Note Ray's state once more, waiting at most so long. Call it just before Ray is stopped."""
        self._collector.last_look(seconds)

    def finish(self, seconds: float) -> Outcome:
        """Drain and seal. Without the collector's word for it in time, nothing counts as saved."""
        self._stop.set()
        self._thread.join(seconds)
        return self._outcome or Outcome((), tuple(self._sessions))

    def _collect(self) -> None:
        while self._outcome is None:
            try:
                self._crash = None
                self._outcome = self._collector.run(self._stop)
            except Exception as error:
                self._crash = f"Recording failed: {error!r}."
                self._say(f"{self._crash} Ray is not affected, and recording will resume.")
                if self._stop.wait(_PAUSE_AFTER_A_CRASH):
                    return
                settings = dataclasses.replace(self._settings, temp_dirs=tuple(self._sessions))
                self._collector = Collector(self._store, settings, self._say)
