"""Records one log directory: resume, flush, merge, leave summaries, and seal."""

from __future__ import annotations

from collections.abc import Mapping

from msgspec.structs import replace

from raykeeper.archive.catalog import summarise
from raykeeper.archive.keys import RunKey
from raykeeper.archive.records import Life, Seal, Stream, Summary
from raykeeper.archive.segment import SegmentBuilder
from raykeeper.archive.store import Store
from raykeeper.archive.writer import Writer
from raykeeper.collect.chores import Chore, Chores
from raykeeper.collect.harvest import Harvest
from raykeeper.collect.housekeeping import Housekeeping
from raykeeper.collect.notes import Notes
from raykeeper.collect.pacing import Pace
from raykeeper.collect.resuming import Past, read_past
from raykeeper.collect.roster import Roster
from raykeeper.collect.sites import node_ids_in
from raykeeper.collect.tree import LogTree

_LONGEST_FIRST_WAIT = 4.0
_STALLED, _LONG_STALLED = 2.0, 10.0  # Seconds in which the store has not taken a segment.


class Recorder:
    """`step` never waits for the store, so files are still opened in time while the store hangs."""

    def __init__(
        self, store: Store, writer: Writer, tree: LogTree, chores: Chores, *, interval: float, now: float
    ) -> None:
        self.harvest = Harvest(tree, writer.id, now)
        self.notes = Notes(writer.id, chores.finished.set)
        self.roster = Roster()
        self.facts: Mapping[str, str] = {}
        self.progress_at = now  # When the store last took something.
        self.stored_at = now  # All that was written before this time is stored.
        self.held = 0  # Bytes of the segment on its way to the store.
        self.gaps = 0
        self._store = store
        self._writer = writer
        self._chores = chores
        self._interval = interval
        self._house = Housekeeping(store, writer, chores, self._summary_at, interval=interval, now=now)
        self._life = Life(writer=writer.id, site=writer.site, started=now, time=now, beat=self._house.beat)
        self._flushing = Chore(chores)
        self._flushes = Pace(chores.chance, now)
        self._flushes.scatter(now)
        self._begun = False
        self._past: Past | None = None
        self._unstored: list[Stream] = []
        self._was_sealed = False
        self._flushed_at = now
        self._behind = self._overdue = False
        self._complete_at = now
        self._ending: Seal | None = None
        self._sealed = self._tidied = False

    @property
    def run(self) -> RunKey:
        return self._writer.run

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

    def end(self, reason: str, now: float, *, early: bool = False) -> None:
        """Store what the files hold now, then seal."""
        if self._ending is None:
            # Twice: a file that is renamed during one look can escape it.
            self.harvest.look(now, everywhere=True)
            self.harvest.look(now, everywhere=True)
            self._ending, self.progress_at = Seal(now, reason, early), now

    def step(self, now: float, *, may_flush: bool = True) -> None:
        if self.pruned:
            return
        if not self._begun:
            self._begin(now)
        self._tend(now)
        if self._flushes.is_due(now, self._interval):
            self._flushes.restart(now)
            due = self._overdue = True
            if not self._flushing.idle and now - self.progress_at > _LONG_STALLED:
                self.harvest.shed_deleted_files(now)
        else:
            due = False
        # A flush out of turn leaves the pace alone: its cause may have struck every node at once.
        wanted = self._overdue or self._behind or self.notes.urgent or self.ending
        flushing = wanted and may_flush and self._begun and self._flushing.idle and not self._sealed
        if flushing:
            self._overdue = self.notes.urgent = False
        if not self.ending:
            self.harvest.look(now, closely=due or flushing)
        if flushing:
            self._flush(now)
        self._keep_house(now)

    def deleted_and_unsaved(self) -> list[str]:
        """The files that only this process still has."""
        held = {file.path for file in self.harvest.tree.adrift} if not self.saved else set()
        return sorted(held | {stream.path for stream in self._unstored if stream.gone})

    def close(self) -> None:
        self.harvest.tree.close()
        self._chores.forget(self._flushing)
        self._house.close()

    def _begin(self, now: float) -> None:
        """Ask the archive what it has, at a moment of our own."""
        first_wait = min(self._interval, _LONGEST_FIRST_WAIT)
        if self.ending or self.notes.urgent or self._flushes.is_due(now, first_wait):
            store, writer, nodes = self._store, self._writer, node_ids_in(self.harvest.tree)
            self._begun = self._overdue = True
            self._flushed_at = now
            self._flushes.restart(now)
            self._flushing.start(
                lambda: setattr(self, "_past", read_past(store, writer.run, writer.site, nodes))
            )

    def _tend(self, now: float) -> None:
        if self._house.tend(now):
            self.progress_at = now
        if self._flushing.tend(now):
            self.progress_at = now
            # A store that was stalled answers everyone at once.
            if self._past is None and now - self._flushed_at > self._interval + _STALLED:
                self._flushes.scatter(now)
                self._overdue = False
        if self._flushing.idle:
            self.held, self.stored_at, self._unstored = 0, self._complete_at, []
            if self._past is not None:
                self._resume(self._past, now)

    def _resume(self, past: Past, now: float) -> None:
        self._past = None
        if past.pruned:
            self._house.pruned = self._sealed = self._tidied = True
            return
        self._was_sealed, self.gaps = past.sealed, len(past.gaps)
        self.harvest.resume(past, now)
        self.roster.learn(self.harvest.streams())

    def _flush(self, now: float) -> None:
        builder = SegmentBuilder()
        self.notes.fill(builder, now)
        behind = self.harvest.has_news(now, last=self.ending) and self.harvest.fill(
            builder, now, last=self.ending
        )
        self._behind, self._flushed_at = behind, now
        if not behind:
            self._complete_at = now
        self.roster.learn(builder.streams)
        self.gaps += len(builder.gaps)
        self._unstored = builder.streams
        self._sealed = self.ending and not behind
        first = self._writer.flushes == 0
        if first and self._sealed and not builder and self._was_sealed:
            self._tidied = True  # An earlier life has said it all.
            return
        life = replace(self._life, facts=dict(self.facts), nodes=self.roster.nodes)
        if self._sealed:
            life = replace(life, seal=self._ending)
        if first or life != self._life:
            self._life = replace(life, time=max(now, life.time))
            builder.lives.append(self._life)
        if builder:
            self._house.summary_is_stale |= bool(builder.lives or builder.gaps or self.harvest.found_ids)
            self.harvest.found_ids = False
            parts = builder.finish()
            self.held = builder.stored_size
            self._flushing.start(lambda: self._writer.append(parts))

    def _keep_house(self, now: float) -> None:
        house = self._house
        if not self._writer.flushes or self._tidied:
            return
        if not self._sealed:
            house.summary_is_stale |= self.harvest.transcriber.digest.changed
            house.step(now, may_merge=not self.ending)
        elif self.saved and house.idle:
            house.finish(now)
            self._tidied = True

    def _summary_at(self, now: float) -> Summary:
        life = self._life if self._sealed else replace(self._life, time=max(now, self._life.time))
        streams = list(self.harvest.streams())
        counts = summarise(life, streams, flushes=self._writer.flushes, gaps=self.gaps)
        return self.harvest.transcriber.digest.add_to(counts, streams)
