"""The threads that trim and expire beside a collector."""

from __future__ import annotations

import threading
from collections.abc import Callable
from concurrent import futures

from raykeeper.archive.stores.protocol import Store
from raykeeper.cleanup.live_upkeep import LiveUpkeep
from raykeeper.cleanup.trim import EndProofs, Trimmer
from raykeeper.collect.collector import Collector
from raykeeper.collect.settings import UpkeepPolicy
from raykeeper.host.escapes import one_line
from raykeeper.node.supervised import supervised_nodes
from raykeeper.threads import in_background


class UpkeepThreads:
    """One for the live sessions, and one for those that have ended. They start at once."""

    def __init__(
        self,
        store: Store,
        collector: Collector,
        policy: UpkeepPolicy,
        stop: threading.Event,
        say: Callable[[str], None],
    ) -> None:
        def tell(message: str) -> None:
            say(one_line(message))

        self._threads = [in_background(LiveUpkeep(store, policy, tell).run, collector.recorders, stop)]
        self._trimmer = Trimmer(store, collector, EndProofs(supervised_nodes), tell) if policy.trims else None
        if self._trimmer:
            self._threads.append(in_background(self._trimmer.run, stop))

    def finish(self, seconds: float, *, trims_once_more: bool = False) -> None:
        futures.wait(self._threads, seconds)
        if trims_once_more and self._trimmer:
            self._trimmer.carry_out(self._trimmer.plan())
