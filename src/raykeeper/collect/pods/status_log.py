"""Keeps a status line in a pod's log: the one proof of a write that can be read without the archive."""

from __future__ import annotations

import os
from collections.abc import Callable, Mapping

from raykeeper.archive.stores.location import check_writable, store_time
from raykeeper.archive.stores.protocol import Store
from raykeeper.collect.settings import CollectorProgress
from raykeeper.collect.store_calls import StoreCall, StoreCalls
from raykeeper.records.collector_status import INTERVAL, CollectorStatus

_STALE = 2 * INTERVAL  # With no write for this long, a request hangs.
_IDLE = 100.0  # An idle recorder writes more often than this, so a probe would only add to the bill.
_SPACING, _FIRST_SEGMENT = 2.0, 15.0


def has_status_log(environ: Mapping[str, str]) -> bool:
    """True in a pod, unless the messages go to a person's terminal."""
    return bool(environ.get("KUBERNETES_SERVICE_HOST")) and not os.isatty(2)


class StatusLog:
    """Prints the collector's status when it changes, and each minute.

    With no logs to store, it writes a probe instead.
    """

    def __init__(self, store: Store, store_calls: StoreCalls, say: Callable[[str], None]) -> None:
        self._store = store
        self._store_calls = store_calls
        self._say = say
        self._probing = StoreCall(store_calls, can_wait=True)
        self._wrote_at = self._said_at = 0.0
        self._has_seen_ray = self._has_stored_logs = False
        self._said: tuple[str, bool] | None = None

    def step(self, progress: CollectorProgress, wrote_at: float, unrecorded: str = "") -> None:
        """`wrote_at` is the recorders' last write, or 0. `unrecorded` is a fault besides the archive's."""
        now = progress.time
        self._has_stored_logs |= bool(wrote_at)
        if self._probing.tend(now):
            wrote_at = now
        self._wrote_at = max(self._wrote_at, wrote_at)
        self._has_seen_ray |= bool(progress.sessions)
        if self._probing.idle and not 0 <= now - self._wrote_at < (_IDLE if progress.sessions else INTERVAL):
            self._probing.start(self._probe)
        # A probe says nothing of a session whose first segment hangs.
        is_stuck = bool(progress.sessions) and not self._has_stored_logs and progress.lag > _FIRST_SEGMENT
        status = self._status(progress, unrecorded, is_stuck=is_stuck)
        news = status.state, status.has_seen_ray
        if not 0 <= now - self._said_at < (INTERVAL if news == self._said else _SPACING):
            self._said, self._said_at = news, now
            self._say(status.line())

    def _probe(self) -> None:
        # Only the first may begin the archive: a later one would begin it anew under a lost mount.
        (store_time if self._wrote_at else check_writable)(self._store)

    def _status(self, progress: CollectorProgress, unrecorded: str, *, is_stuck: bool) -> CollectorStatus:
        since = max(0, round(progress.time - self._wrote_at)) if self._wrote_at else None
        refusal, trouble = self._store_calls.refusal or unrecorded, self._store_calls.trouble
        is_waiting = is_stuck or since is None or since > _STALE
        return CollectorStatus(
            "refused" if refusal else "failing" if trouble else "waiting" if is_waiting else "writing",
            last_write=since,
            lag=round(progress.lag),
            has_seen_ray=self._has_seen_ray,
            trouble=refusal or trouble or "",
        )
