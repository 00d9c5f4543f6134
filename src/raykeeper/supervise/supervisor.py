"""The loop that keeps one node alive: adopt or start, watch, clear up, and again."""

from __future__ import annotations

import threading
import time

from raykeeper.supervise.journal import Journal
from raykeeper.supervise.keeper import TICK, Keeper, StopRequestedError
from raykeeper.supervise.plan import NodePlan
from raykeeper.supervise.recording import Recording
from raykeeper.supervise.slots import Slot


class Supervisor:
    def __init__(
        self, slot: Slot, plan: NodePlan, journal: Journal, recording: Recording, stop: threading.Event
    ) -> None:
        self._keeper = Keeper(slot, plan, journal, recording, self._pause)
        self._stop = stop
        self.reporter = self._keeper.reporter

    def run(self) -> None:
        """Return once told to stop, with Ray stopped."""
        keeper = self._keeper
        with keeper.on_duty(keeper.shut_down):
            if death := keeper.adopt():
                keeper.recover(death)
            while True:
                keeper.recover(keeper.live(keeper.start))

    def _pause(self, seconds: float) -> None:
        deadline = time.monotonic() + seconds
        while True:
            self._keeper.do_chores()
            left = deadline - time.monotonic()
            if self._stop.wait(max(0.0, min(left, TICK))):
                raise StopRequestedError
            if left <= TICK:
                return
