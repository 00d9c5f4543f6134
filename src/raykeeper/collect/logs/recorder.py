"""Records one log directory: resume, flush, merge, leave summaries, and seal."""

from __future__ import annotations

import time
from collections.abc import Callable, Collection, Mapping, Sequence
from functools import partial

from msgspec.structs import replace

from raykeeper.archive.catalog import summarise
from raykeeper.archive.keys import RunKey
from raykeeper.archive.records import (
    FILE_CHANNEL,
    GapRecord,
    Handover,
    Seal,
    SiteSummary,
    StreamRecord,
    WriterRecord,
    unescape_path,
)
from raykeeper.archive.segment import SegmentBuilder
from raykeeper.archive.stores.protocol import Store
from raykeeper.archive.writer import ArchiveWriter
from raykeeper.collect.logs.handover import LONG_ABSENCE, HandoverPolicy, HandoverSchedule
from raykeeper.collect.logs.housekeeping import RecorderHousekeeping
from raykeeper.collect.logs.node_list import NodeList
from raykeeper.collect.logs.resume import ResumeState, node_ids_in, read_resume_state
from raykeeper.collect.logs.segment_planner import SegmentPlanner
from raykeeper.collect.logs.tree import LogTree, TrackedFile
from raykeeper.collect.logs.unsent_gaps import UnsentGapsFile, bounded, noted_losses
from raykeeper.collect.record_buffer import RecordBuffer
from raykeeper.collect.store_calls import JitteredTimer, StoreCall, StoreCalls

_LONGEST_FIRST_WAIT = 4.0
_STALLED, _LONG_STALLED = 2.0, 10.0  # Seconds in which the store has not taken a segment.
_PATIENCE_ON_A_BUCKET = 200.0  # Of routine news. There, each segment is a request to pay for.
_LONG_BEHIND = 60.0  # Seconds in which it has taken segments too slowly to catch up.


class DirectoryRecorder:
    """Records one log directory into the archive.

    `step` never waits for the store, so files are still opened in time while the store hangs.
    """

    def __init__(
        self,
        store: Store,
        writer: ArchiveWriter,
        tree: LogTree,
        store_calls: StoreCalls,
        *,
        interval: float,
        now: float,
        handovers: HandoverPolicy = HandoverPolicy(),  # noqa: B008
    ) -> None:
        tree.crowd = handovers.crowd
        self.planner = SegmentPlanner(tree, writer.id, now)
        self.notes = RecordBuffer(writer.id, store_calls.finished.set)
        self.node_list = NodeList()
        self.facts: Mapping[str, str] = {}
        self.progress_at = now  # When the backlog last shrank. A summary or a merge leaves it as it was.
        self.stored_at = now  # All that was written before this time is stored.
        self.held = 0  # Bytes of the segment on its way to the store.
        self.gaps = 0
        self._writer = writer
        self._store_calls = store_calls
        self._interval = interval
        self._patience = _PATIENCE_ON_A_BUCKET if store.is_remote else 0.0
        self._appended_at = now
        self._is_pressed = False  # The flush in hand is out of turn.
        self._house = RecorderHousekeeping(
            store, writer, store_calls, self._summary_at, interval=interval, now=now
        )
        self._life = WriterRecord(
            writer=writer.id, site=writer.site, started=now, time=now, beat=self._house.beat
        )
        self._flushing = StoreCall(store_calls)
        self._flushes = JitteredTimer(store_calls.chance, now)
        self._flushes.scatter(now)
        self._begun = False
        self._read = 0  # Bytes read to resume.
        self._resumed: ResumeState | None = None
        self._unstored: list[StreamRecord] = []
        self._unstored_gaps: list[GapRecord] = []
        self._unstored_ids: set[str] = set()  # The streams that have bytes in the segment in hand.
        self._note = UnsentGapsFile(tree.root, writer.id)
        self._was_sealed = False
        self._flushed_at = now
        self._behind = self._overdue = False
        self._complete_at = now
        self._ending: Seal | None = None
        self._sealed = self._tidied = self._has_resumed = False
        self._full_since = 0.0  # When the archive began to have no room for the segment in hand.
        self._has_given_up = False  # It had none after the end either.
        self._summarised_at = 0.0
        self._unstored_size = 0  # Bytes of files in the segment in hand.
        self._schedule = HandoverSchedule(handovers, self.planner, now)
        self._left_some = False  # The last segment had no room for all of the news.
        self._is_successor = False  # And it has yet to describe what it has taken over.
        self._before_append: Callable[[], None] | None = None
        self._being_forgotten: Collection[str] = ()  # Paths, until the handover is stored.

    @property
    def run(self) -> RunKey:
        return self._writer.run

    def has_forgotten(self, path: str) -> bool:
        """Whether neither this recorder nor one that resumes would miss a file. Safe from any thread."""
        return path not in self.planner.tree.files and path.removeprefix("old/") not in self._being_forgotten

    @property
    def stored_writer(self) -> str | None:
        """Its writer, once that has stored something."""
        return self._writer.id if self._writer.flushes else None

    @property
    def site(self) -> str:
        return self._writer.site

    @property
    def wrote_at(self) -> float:
        """When the store last took a segment or a summary, or 0."""
        return self._writer.link.wrote_at

    @property
    def ending(self) -> bool:
        return self._ending is not None

    @property
    def pruned(self) -> bool:
        return self._house.pruned

    @property
    def saved(self) -> bool:
        """Everything is stored and sealed."""
        return self._sealed and self._flushing.idle

    @property
    def done(self) -> bool:
        return self.pruned or (self.saved and self._tidied and self._house.idle)

    @property
    def is_out_of_room(self) -> bool:
        """It has ended, the archive has no room for the rest, and readers were told if they could be."""
        return self._has_given_up and (self._house.has_tried_all_news or not self._has_resumed)

    def end(self, reason: str, now: float, *, early: bool = False) -> None:
        """Store what the files hold now, then seal."""
        if self._ending is None:
            # Twice: a file that is renamed during one look can escape it.
            self.planner.look(now, everywhere=True)
            self.planner.look(now, everywhere=True)
            self._ending, self.progress_at = Seal(now, reason, early), now

    def step(self, now: float, *, may_flush: bool = True) -> None:
        if self.pruned:
            return
        if not self._begun:
            self._begin(now)
        self._schedule.was_absent |= 0 < self.wrote_at < time.time() - LONG_ABSENCE
        self._tend(now)
        if self._flushes.is_due(now, self._interval):
            self._flushes.restart(now)
            due = self._overdue = True
            is_stalled = now - self.progress_at > _LONG_STALLED or now - self.stored_at > _LONG_BEHIND
            if is_stalled and not self._flushing.idle:
                self.planner.shed_deleted_files(now)
            if self._flushing.failures:
                is_idle = (
                    self._house.is_idle(now) and not self.notes and self.planner.has_only_routine_news(now)
                )
                self._flushing.pace = self._patience if is_idle and self._has_resumed else self._interval
        else:
            due = False
        # A flush out of turn leaves the pace alone: its cause may have struck every node at once.
        wanted = self._overdue or self._behind or self.notes.urgent or self.ending
        flushing = wanted and may_flush and self._begun and self._flushing.idle and not self._sealed
        if flushing:
            self._is_pressed = self.notes.urgent
            self._overdue = self.notes.urgent = False
        if not self.ending:
            self.planner.look(now, closely=due or flushing)
        if self._has_resumed and not self._sealed:
            self._scan(now)
        if flushing:
            self._flush(now)
        if due and (
            self._note.gaps or self._flushing.failures or now - self.stored_at > self._interval + _STALLED
        ):
            self._note_losses()
        self._keep_house(now)

    def deleted_and_unsaved(self) -> list[str]:
        """The files that only this process still has."""
        return [unescape_path(gap.path) for gap in self._losses() if gap.reason == "removed" and gap.end]

    @property
    def holds_the_only_copy(self) -> bool:
        """Closing it now may lose something that no later recorder can read from the files."""
        records = any(stream.channel != FILE_CHANNEL for stream in self._unstored)
        held = not self.saved and (self.planner.tree.adrift or any(stream.gone for stream in self._unstored))
        return bool(records or self.notes or held)

    def close(self) -> None:
        try:
            self._note_losses()
        finally:
            self.planner.scan.close()
            self.planner.tree.close()
            self._store_calls.forget(self._flushing)
            self._house.close()
            self._writer.link.close()

    def _losses(self) -> list[GapRecord]:
        if self.saved or self.pruned:
            return []
        return self.planner.losses(self._unstored_ids, self._unstored_gaps)

    def _note_losses(self) -> None:
        losses = bounded(self._losses())
        self._house.summary_is_stale |= bool(self._full_since) and losses != self._note.gaps
        self._note.write(losses)

    def _begin(self, now: float) -> None:
        """Ask the archive what it has, at a moment of our own."""
        first_wait = min(self._interval, _LONGEST_FIRST_WAIT)
        if self.ending or self.notes.urgent or self._flushes.is_due(now, first_wait):
            writer, nodes = self._writer, node_ids_in(self.planner.tree)
            self._begun = self._overdue = True
            self._flushed_at = now
            self._flushes.restart(now)

            def ask() -> None:
                noted = noted_losses(self.planner.tree.root, but=writer.id)
                resumed = read_resume_state(writer.link, writer.run, writer.site, nodes, noted)
                self._house.check_removals()
                writer.link.measure_room()
                self._resumed = resumed

            self._flushing.start(ask)

    def _tend(self, now: float) -> None:
        self._house.tend(now)
        # Reading to resume can take long on a slow link. Only its first attempt counts, since that ends.
        if not (self._has_resumed or self._flushing.failures) and self._writer.link.downloaded > self._read:
            self._read, self.progress_at = self._writer.link.downloaded, now
        if self._flushing.tend(now):
            self.progress_at = now
            self.planner.free_own_files()
            # A store that was stalled answers everyone at once.
            if self._resumed is None and now - self._flushed_at > self._interval + _STALLED:
                self._flushes.scatter(now)
                self._overdue = False
        self._note_room()
        if self._flushing.idle:
            self.held, self.stored_at, self._unstored = 0, self._complete_at, []
            self._unstored_gaps, self._unstored_ids = [], set()
            if self._resumed is not None:
                self._resume(self._resumed, now)

    def _note_room(self) -> None:
        """No segment can say that segments are refused, so the summary does."""
        before, refused_at = (self._full_since, self._has_given_up), self._flushing.found_full_at
        if refused_at is not None:
            self._full_since = self._full_since or refused_at
            self._has_given_up = self._ending is not None and refused_at >= self._ending.time
        elif self._flushing.idle:
            self._full_since, self._has_given_up = 0.0, False
        if (self._full_since, self._has_given_up) != before:
            self._house.publish_soon()

    def _resume(self, resumed: ResumeState, now: float) -> None:
        self._resumed, self._has_resumed = None, True
        if resumed.pruned:
            self._house.pruned = self._sealed = self._tidied = True
            return
        self._was_sealed, self.gaps = resumed.sealed, len(resumed.gaps) + len(resumed.doubts)
        self.notes.expire(resumed.expired_before)
        self.planner.export_recorder.digest.told_before = resumed.told_before
        self.planner.resume(resumed, now)
        self.node_list.learn(self.planner.streams())
        if resumed.handover:
            self.gaps = resumed.handover.gaps
            self._schedule.begin(now)
            self._begin_successor(self._writer.successor(resumed.last_writer), resumed.handover, now)

    def _scan(self, now: float) -> None:
        room = self._schedule.room
        self.planner.scan_some(room, now)
        if self.planner.scan.is_unfinished and self._flushing.idle:
            self._behind = True
            if room > 0:
                self.progress_at = now
                self._store_calls.finished.set()

    def _hand_over(self, finished: Sequence[TrackedFile], now: float) -> None:
        """All that was read is stored when this is called."""
        old, last = self._writer, self._summary_at(now)
        last = replace(last, life=replace(last.life, has_successor=True))
        self._before_append = lambda: old.publish(last)
        self._being_forgotten = {file.path.removeprefix("old/") for file in finished}
        handover = self.planner.forget(finished, self._life.handover or Handover())
        self.planner.export_recorder.digest.hand_over()
        self._begin_successor(old.successor(), replace(handover, gaps=self.gaps), now)
        self._was_sealed = False
        self._schedule.begin(now)

    def _begin_successor(self, writer: ArchiveWriter, handover: Handover, now: float) -> None:
        self._writer, self._is_successor = writer, True
        self._life = replace(self._life, writer=writer.id, started=now, handover=handover)
        self.notes.hand_over(writer.id)
        self._house.hand_over(writer)

    def _flush(self, now: float) -> None:
        if self._writer.flushes:
            is_free = self._house.may_hand_over
            finished = self._schedule.due(
                now, is_free=is_free, is_ending=self.ending, is_behind=self._left_some
            )
            if finished is not None:
                self._hand_over(finished, now)
        builder, taken_over = self._writer.new_segment(), self._writer.new_segment()
        if self._is_successor:
            self.planner.introduce(self._writer.id, taken_over, now)
        self.planner.export_recorder.digest.leave_out(self._house.removed)
        if self._house.damage:
            self.notes.declare("unreadable", self._house.damage)
        self.notes.fill(builder, now, self._house.removed)
        is_due = not self._may_wait(builder, now) and self.planner.has_news(now, last=self.ending)
        self._left_some = is_due and self.planner.fill(builder, now, last=self.ending)
        behind = self._left_some or self.planner.scan.is_unfinished or self._schedule.is_unsettled
        self.notes.fill_patient(builder, now, 0 if self.ending or self._is_pressed else self._patience)
        was_behind, self._behind, self._flushed_at = self._behind, behind, now
        if not behind:
            self._complete_at = now
        self.node_list.learn(builder.streams)
        self.gaps += len(builder.gaps) - self.planner.gaps.disproved
        self.planner.gaps.disproved = 0
        self._unstored = list(builder.streams)
        self._sealed = self.ending and not behind
        first = self._writer.flushes == 0
        if first and self._was_sealed and self.ending and not builder:
            self._tidied = self._sealed  # An earlier life has said it all, as far as we have looked.
            return
        builder.streams[:0], self._is_successor = taken_over.streams, False
        life = replace(self._life, facts=dict(self.facts), nodes=self.node_list.nodes)
        if self._sealed:
            life = replace(life, seal=self._ending)
        if first or life != self._life:
            self._life = replace(life, time=max(now, life.time))
            builder.lives.append(self._life)
        if builder:
            self._house.summary_is_stale |= bool(builder.lives or builder.gaps or self.planner.found_ids)
            self._house.summary_is_stale |= behind != was_behind
            self.planner.found_ids = False
            parts = builder.finish()
            self.held = builder.stored_size
            self._unstored_gaps, self._unstored_ids = builder.gaps, builder.stream_ids
            self._unstored_size = builder.size_of(
                {s.id for s in builder.streams if s.channel == FILE_CHANNEL}
            )
            self._appended_at = now
            self._flushing.start(partial(self._append, parts))

    def _may_wait(self, builder: SegmentBuilder, now: float) -> bool:
        """Whether the node is idle, and its routine news is not yet worth a request."""
        is_calm = self._patience and self._writer.flushes and not (builder or self.ending or self._is_pressed)
        if is_calm and self.planner.has_only_routine_news(now):
            return 0 <= now - self._appended_at < self._patience
        self._house.note_work(now)
        return False

    def _append(self, parts: Sequence[bytes]) -> None:
        if self._before_append:
            self._before_append()
        self._writer.append(parts)
        self._before_append, self._being_forgotten = None, ()

    def _keep_house(self, now: float) -> None:
        house, digest = self._house, self.planner.export_recorder.digest
        digest.leave_out(house.removed)
        is_paused = self._full_since and self._has_resumed
        if not (self._writer.flushes or is_paused) or self._tidied:
            return
        if is_paused or not self._sealed:
            house.summary_is_stale |= digest.changed
            house.step(now, may_merge=not self.ending and not is_paused)
        elif self.saved and house.idle:
            house.finish(now)
            self._tidied = True

    def _summary_at(self, now: float) -> SiteSummary:
        life, streams = self._life, list(self.planner.streams())
        self._summarised_at = max(self._summarised_at, life.time if self.saved else max(now, life.time))
        life = replace(life, time=self._summarised_at, beat=self._house.beat)
        if self._full_since:
            seal = self._ending if self._has_given_up else None
            life = replace(life, facts=dict(self.facts), seal=seal, full_since=self._full_since)
        counts = summarise(life, streams, flushes=self._writer.flushes, gaps=self.gaps)
        if self._full_since:
            counts = replace(
                counts, size=max(0, counts.size - self._unstored_size), lost=bounded(self._losses())
            )
        return self.planner.export_recorder.digest.add_to(counts, streams)
