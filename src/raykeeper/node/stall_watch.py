"""Asks `why` about a run in which a thread has stood still, and tells of each job that is stuck."""

from __future__ import annotations

import contextlib
import math
import threading
import time
from collections.abc import Callable
from typing import Any

from raykeeper.archive.keys import RunKey
from raykeeper.archive.stack_requests import ask_for_stacks
from raykeeper.archive.stores.protocol import Store
from raykeeper.backoff import backoff
from raykeeper.errors import StoreError
from raykeeper.node.death_verdict import findings_of
from raykeeper.records.stacks import ASKED
from raykeeper.threads import in_background

# For the other nodes' stacks to arrive.
_DIRECTORY_SECONDS, _BUCKET_SECONDS = 2.0, 5.0
_RECHECK, _CLOCK_SKEW = 30.0, 5.0
# A healthy job with long tasks asks often. So rest ever longer, up to this many times what an answer took.
_REST, _LONGEST_REST = 30, 300.0

Stall = dict[str, Any]  # A finding, as `why --json` gives it.


class StallWatch:
    """A thread that starts at the first sign of a stall.

    `tell` gets each stall once, if it is more than possible. `on_timeout` gets one that has lasted `timeout`.
    """

    def __init__(
        self,
        store: Store,
        tell: Callable[[Stall], None],
        timeout: float | None = None,
        on_timeout: Callable[[Stall], None] = lambda stall: None,
    ) -> None:
        self.stuck_since: float | None = None  # Of the oldest stall that was told and still lasts.
        self._store, self._tell, self._timeout, self._on_timeout = store, tell, timeout, on_timeout
        self._run: RunKey | None = None
        self._drivers: set[int] = set()
        self._told: set[tuple[object, ...]] = set()
        self._stirred, self._started = threading.Event(), threading.Lock()

    def stir(self, run: RunKey, drivers: set[int]) -> None:
        """The collector's `on_stall`."""
        self._run, self._drivers = run, drivers
        self._stirred.set()
        if self._started.acquire(blocking=False):
            in_background(self._watch)

    def _watch(self) -> None:
        stalls: list[Stall] = []
        due, answers, rested = None, 0, -math.inf
        while run := self._run:
            waits = [
                *([_RECHECK] if self.stuck_since else []),
                *([max(0.0, due - time.time())] if due else []),
            ]
            self._stirred.wait(min(waits, default=None))
            asked = time.time()
            if due and asked >= due:
                with contextlib.suppress(StoreError):
                    ask_for_stacks(self._store, run, ASKED)
            time.sleep(_BUCKET_SECONDS if self._store.is_remote else _DIRECTORY_SECONDS)
            self._stirred.clear()
            began = time.monotonic()
            findings = findings_of(self._store.location, "/".join(self._run or run))
            if findings is None:  # That is no news of a recovery.
                self._stirred.set()
            else:
                stalls = list(filter(self._is_ours, findings))
                self._note([one for one in stalls if one["certainty"] != "possible"])
            oldest = min(stalls, key=lambda one: one["stuck_since"], default=None)
            due = oldest["stuck_since"] + self._timeout if oldest and self._timeout else None
            # Never on old stacks: a full archive would hide that the job has moved since.
            if oldest and due and oldest["seen_at"] >= max(due, asked) - _CLOCK_SKEW and asked >= due:
                self._on_timeout(oldest)
                return
            answers = 0 if began - rested > _LONGEST_REST else answers + 1
            rest = backoff(answers, 1, min(_LONGEST_REST, _REST * (time.monotonic() - began)))
            time.sleep(min(rest, max(0.0, due - time.time())) if due and due > asked else rest)
            rested = time.monotonic()

    def _is_ours(self, found: Stall) -> bool:
        """Each job is told of by its driver's node alone."""
        is_here = found["driver_pid"] is None or found["driver_pid"] in self._drivers
        return bool(found["stuck_since"]) and found["outcome"] == "unknown" and is_here

    def _note(self, stalls: list[Stall]) -> None:
        self.stuck_since = min((one["stuck_since"] for one in stalls), default=None)
        current = {tuple(one["jobs"]): one for one in stalls}
        for jobs in current.keys() - self._told:
            self._tell(current[jobs])
        self._told = set(current)


def stall_text(stall: Stall) -> str:
    return f"Job {stall['jobs'][0]} is stuck: {stall['cause']} ({stall['certainty']}). {stall['summary']}"
