"""A collector on a thread of its own, for the commands that also run Ray."""

from __future__ import annotations

import dataclasses
import threading
import time
from collections.abc import Callable

from raykeeper.archive.stores.protocol import Store
from raykeeper.collect.collector import Collector
from raykeeper.collect.settings import CollectorOutcome, CollectorProgress, CollectorSettings
from raykeeper.collect.stdout.feed import StderrFeed

_LONGEST_TURN = 2.0
_ECHO_SECONDS = 2.5


class BackgroundCollector:
    """A collector on a thread of its own, which starts at once.

    `facts` are stored with every run, from its first segment on.
    """

    def __init__(
        self, store: Store, settings: CollectorSettings, say: Callable[[str], None], **facts: str
    ) -> None:
        self._echo = StderrFeed() if settings.echo else None
        collector = self.collector = Collector(store, settings, say, self._echo)
        self.describe, self.follow, self.last_look = collector.describe, collector.follow, collector.last_look
        self.give_up, self.hold, self.last_stacks = collector.give_up, collector.hold, collector.last_stacks
        self.record_command = collector.record_command
        self.describe(**facts)
        self._stop = threading.Event()
        self._outcome: CollectorOutcome | None = None
        self._thread = threading.Thread(target=self._collect, name="collector", daemon=True)
        self._thread.start()

    @property
    def is_finished(self) -> bool:
        return not self._thread.is_alive()

    def progress(self) -> CollectorProgress:
        """A collector that is stuck cannot report its own lag, so the age of its report is added."""
        progress = self.collector.progress
        stalled = max(0.0, time.time() - progress.time - _LONGEST_TURN)
        return dataclasses.replace(progress, lag=progress.lag + stalled)

    def finish(self, seconds: float) -> CollectorOutcome:
        """Drain and seal. Until the collector has said otherwise, nothing counts as saved."""
        self._stop.set()
        self._thread.join(seconds)
        return self._outcome or self.collector.nothing_saved()

    def _collect(self) -> None:
        self._outcome = self.collector.run(self._stop)
        if self._echo:
            self._echo.finish(_ECHO_SECONDS)
