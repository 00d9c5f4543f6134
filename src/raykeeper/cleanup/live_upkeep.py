"""What a collector can be asked to do, so that neither its node's disk nor its live run grows for ever."""

from __future__ import annotations

import math
import random
import threading
import time
from collections.abc import Callable
from functools import partial

from raykeeper.archive.expiry import expire, plan_expiry
from raykeeper.archive.stores.location import store_time
from raykeeper.archive.stores.protocol import Store
from raykeeper.cleanup.finished_logs import FinishedLogs
from raykeeper.collect.logs.recorder import DirectoryRecorder
from raykeeper.collect.settings import UpkeepPolicy
from raykeeper.errors import RaykeeperError, error_text
from raykeeper.raycompat.logs.layout import GCS_LOG

_TICK, _LONGEST_PAUSE = 5.0, 3600.0


class LiveUpkeep:
    """Trims and expires the sessions that are being recorded."""

    def __init__(self, store: Store, policy: UpkeepPolicy, say: Callable[[str], None]) -> None:
        self._store, self._policy, self._say = store, policy, say
        self._logs: dict[DirectoryRecorder, FinishedLogs] = {}
        self._said: set[str] = set()

    def run(self, recorders: Callable[[], list[DirectoryRecorder]], stop: threading.Event) -> None:
        """After each handover, and now and then for what has come of age."""
        known: object = None
        again_at = 0.0
        pause = min(_LONGEST_PAUSE, self._policy.handovers.seconds, self._policy.handovers.seconds_if_any)
        while not stop.wait(_TICK * random.uniform(0.5, 1)):
            writers = [recorder.stored_writer for recorder in recorders()]
            if writers != known or time.monotonic() >= again_at:
                known, again_at = writers, time.monotonic() + pause * random.uniform(0.5, 1)
                self._logs = {one: logs for one, logs in self._logs.items() if one in recorders()}
                for recorder in recorders():
                    try:
                        self.tend(recorder, stop.is_set)
                    except (RaykeeperError, OSError) as error:
                        trouble = "Trimming or expiry failed, and will be tried again."
                        self._say_once(trouble, f"{trouble} {error_text(error)}")

    def tend(self, recorder: DirectoryRecorder, is_stopped: Callable[[], bool] = lambda: False) -> None:
        store, policy, tree = self._store, self._policy, recorder.planner.tree
        if policy.trims:
            if recorder not in self._logs:
                self._logs[recorder] = FinishedLogs(store, recorder, partial(self._keep, str(tree.root)))
            # What has expired can no longer be compared.
            before = time.time() - min(policy.trim_after, policy.expire_after)
            self._logs[recorder].trim(before, policy.trim_above, is_stopped)
        if policy.expire_after < math.inf and not is_stopped():
            # The earlier of two clocks, so that one which runs ahead expires nothing.
            before = min(store_time(store), time.time()) - policy.expire_after
            # A head sees to the nodes that have gone.
            site = None if GCS_LOG in tree.files else recorder.site
            expire(store, plan_expiry(store, recorder.run, before, site))

    def _keep(self, root: str, path: str, reason: str) -> None:
        self._say_once(reason, f"Keeping {root}/{path}, and any other that {reason}.")

    def _say_once(self, topic: str, message: str) -> None:
        if topic not in self._said:
            self._said.add(topic)
            self._say(message)
