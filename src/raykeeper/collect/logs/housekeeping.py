"""What a recorder does besides flushing: summaries, merges, and asking what has been deleted of its run."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from functools import partial

from raykeeper.archive.catalog import is_pruned
from raykeeper.archive.records import SiteSummary
from raykeeper.archive.segment_merge import FAN_IN
from raykeeper.archive.stores.protocol import Store
from raykeeper.archive.writer import ArchiveWriter
from raykeeper.collect.store_calls import JitteredTimer, StoreCall, StoreCalls
from raykeeper.errors import DamageError
from raykeeper.host.memory_pressure import return_free_memory
from raykeeper.records.removed_jobs import RemovedJob, removed_jobs

PRUNE_CHECK = 180.0
_REMOVAL_CHECK, _REMOVAL_CHECK_ON_A_BUCKET = 5.0, 45.0
_SUMMARY_SPACING = 2.0
_SHORTEST_BEAT, _FLUSHES_A_BEAT = 10.0, 8
_IDLE_BEAT = 90.0  # On a bucket, after as long without work. Summaries are most of an idle node's bill.


class RecorderHousekeeping:
    """Stores a recorder's summaries, merges its segments, and checks whether its run was pruned."""

    def __init__(
        self,
        store: Store,
        writer: ArchiveWriter,
        store_calls: StoreCalls,
        summary_at: Callable[[float], SiteSummary],
        *,
        interval: float,
        now: float,
    ) -> None:
        self.beat = self._busy_beat = max(_SHORTEST_BEAT, _FLUSHES_A_BEAT * interval)
        self._worked_at = now
        self.summary_is_stale = False
        self.pruned = False
        self.removed: Sequence[RemovedJob] = ()
        self.damage = ""  # To the list of those.
        self._knows_jobs = False
        self._store = store
        self._writer = writer
        self._store_calls = store_calls
        self._summary_at = summary_at
        self._interval = interval
        self._publishing = StoreCall(store_calls)
        self._merging, self._checking = (
            StoreCall(store_calls, can_wait=True),
            StoreCall(store_calls, can_wait=True),
        )
        self._beats, self._merges, self._checks = (JitteredTimer(store_calls.chance, now) for _ in range(3))
        self._checks.scatter(now)
        self._removal_checks = JitteredTimer(store_calls.chance, now)
        self._published_at: float | None = None
        self._wanted_merge = False
        self._planned_for: int | None = (
            None  # The count of flushes. Only a flush or a merge changes the plan.
        )

    @property
    def idle(self) -> bool:
        """A merge that fails is not waited for: its sources say the same."""
        return self._publishing.idle and (self._merging.idle or self._merging.failures > 0)

    @property
    def has_tried_all_news(self) -> bool:
        """The latest summary is stored, or has been refused."""
        return self._publishing.failures > 0 or (self._publishing.idle and not self.summary_is_stale)

    def tend(self, now: float) -> None:
        self._checking.tend(now)
        self._merging.tend(now)
        published = self._publishing.tend(now)
        if published and now - (self._published_at or now) > self._interval + _SUMMARY_SPACING:
            self._beats.scatter(now)  # A store that was stalled answers everyone at once.

    def step(self, now: float, *, may_merge: bool) -> None:
        if self._publishing.idle and self._wants_summary(now):
            self._publish(now)
        if self._merging.idle and may_merge and self._wants_merge(now):
            self._merging.start(self._writer.merge)
            self._planned_for = None
        if self._checking.idle and self._checks.is_due(now, PRUNE_CHECK):
            self._checks.restart(now)
            self._checking.start(self._check)
        pause = _REMOVAL_CHECK_ON_A_BUCKET if self._store.is_remote else _REMOVAL_CHECK
        if self._checking.idle and self._knows_jobs and self._removal_checks.is_due(now, pause):
            self._removal_checks.restart(now)
            self._checking.start(self.check_removals)

    @property
    def may_hand_over(self) -> bool:
        return self._publishing.idle and self._merging.idle

    def hand_over(self, writer: ArchiveWriter) -> None:
        old, self._writer, self._planned_for = self._writer, writer, None
        if self._merging.idle:
            self._merging.start(partial(old.merge, last=True, is_hurried=False))
        self.publish_soon()

    def is_idle(self, now: float) -> bool:
        return self._store.is_remote and now - self._worked_at > _IDLE_BEAT

    def note_work(self, now: float) -> None:
        self._worked_at = now
        self.summary_is_stale |= self.beat > self._busy_beat

    def publish_soon(self) -> None:
        self.summary_is_stale, self._published_at = True, None

    def finish(self, now: float) -> None:
        self._publish(now)
        if self._merging.idle:
            self._merging.start(lambda: self._writer.merge(last=True))

    def check_removals(self) -> None:
        """A call to the store. A damaged list must not stop the recording."""
        try:
            self.removed, self.damage = removed_jobs(self._store, self._writer.run), ""
        except DamageError as error:
            self.damage = str(error)

    def close(self) -> None:
        for call in (self._publishing, self._merging, self._checking):
            self._store_calls.forget(call)

    def _wants_summary(self, now: float) -> bool:
        if self._published_at is None or self._beats.is_due(now, self.beat):
            return True
        spacing = max(_SUMMARY_SPACING, self._interval)
        return self.summary_is_stale and not 0 <= now - self._published_at < spacing

    def _wants_merge(self, now: float) -> bool:
        """All writers count the same flushes to a merge, so each waits for up to as many again."""
        if self._planned_for != self._writer.flushes:
            self._planned_for = self._writer.flushes
            wanted, self._wanted_merge = self._wanted_merge, self._writer.wants_merge()
            if self._wanted_merge and not wanted:
                self._merges.scatter(now)
        return self._wanted_merge and self._merges.is_due(now, FAN_IN * self._interval)

    def _publish(self, now: float) -> None:
        self.beat = self._publishing.pace = max(self._busy_beat, _IDLE_BEAT if self.is_idle(now) else 0)
        summary = self._summary_at(now)
        is_head = any(node.get("role") == "head" for node in summary.life.nodes)
        self._knows_jobs = is_head or bool(summary.tables.get("jobs"))
        # News comes to all nodes together, as when a job starts. The beats that follow it must not.
        (self._beats.scatter if self.summary_is_stale else self._beats.restart)(now)
        self._published_at, self.summary_is_stale = now, False
        self._publishing.start(partial(self._writer.publish, summary))
        return_free_memory()

    def _check(self) -> None:
        self.pruned |= is_pruned(self._store, self._writer.run)
        self.check_removals()
