"""Records one log directory: resume, flush, merge, leave summaries, and seal."""

from __future__ import annotations

import random
from collections.abc import Mapping

from msgspec.structs import replace

from raykeeper.archive.catalog import summarise
from raykeeper.archive.keys import RunKey
from raykeeper.archive.records import Life, Seal, Stream
from raykeeper.archive.segment import SegmentBuilder
from raykeeper.archive.store import Store
from raykeeper.archive.writer import Writer
from raykeeper.collect.chores import Chore, Chores
from raykeeper.collect.harvest import Harvest
from raykeeper.collect.notes import Notes
from raykeeper.collect.resuming import Past, read_past
from raykeeper.collect.roster import Roster
from raykeeper.collect.sites import node_ids_in
from raykeeper.collect.tree import LogTree
from raykeeper.host.memory import return_free_memory

_SUMMARY_SPACING = 2.0
_SHORTEST_BEAT, _FLUSHES_A_BEAT = 10.0, 8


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
        self.pruned = False
        self._writer = writer
        self._chores = chores
        self._interval = interval
        self._life = Life(
            writer=writer.id,
            site=writer.site,
            started=now,
            time=now,
            beat=max(_SHORTEST_BEAT, _FLUSHES_A_BEAT * interval),
        )
        self._flushing, self._publishing, self._merging = Chore(chores), Chore(chores), Chore(chores)
        self._past: Past | None = None
        self._unstored: list[Stream] = []
        self._was_sealed = False
        self._flushed_at, self._pause = now, 0.0
        self._complete_at = now
        self._published_at = 0.0
        self._summary_is_stale = False
        self._known_ids: set[int] = set()
        self._ending: Seal | None = None
        self._sealed = self._tidied = False
        nodes = node_ids_in(tree)
        self._flushing.start(lambda: setattr(self, "_past", read_past(store, writer.run, writer.site, nodes)))

    @property
    def run(self) -> RunKey:
        return self._writer.run

    @property
    def ending(self) -> bool:
        return self._ending is not None

    @property
    def saved(self) -> bool:
        """Everything is stored and sealed."""
        return self._sealed and self._flushing.idle

    @property
    def done(self) -> bool:
        merged = self._merging.idle or self._merging.failures > 0
        return self.saved and self._tidied and self._publishing.idle and merged

    def end(self, reason: str, now: float, *, early: bool = False) -> None:
        """Store what the files hold now, then seal."""
        if self._ending is None:
            # Twice: a file that is renamed during one look can escape it.
            self.harvest.look(now, everywhere=True)
            self.harvest.look(now, everywhere=True)
            self._ending, self.progress_at = Seal(now, reason, early), now

    def step(self, now: float, *, may_flush: bool = True) -> None:
        for chore in (self._flushing, self._publishing, self._merging):
            if chore.tend(now):
                self.progress_at = now
        if self._flushing.idle:
            self.held, self.stored_at, self._unstored = 0, self._complete_at, []
            if self._past is not None:
                self._resume(self._past, now)
        due = not 0 <= now - self._flushed_at < self._pause
        if self.notes.urgent and self._flushing.idle and may_flush:
            due, self.notes.urgent = True, False
        if not self.ending:
            self.harvest.look(now, closely=due)
        if due:
            self._flushed_at, self._pause = now, self._interval * random.uniform(0.8, 1)
        if not self._flushing.idle:
            if due and now - self.progress_at > _SHORTEST_BEAT:
                self.harvest.shed_deleted_files(now)
            self._pause = min(self._pause, self._interval / 5)
        elif (due or self.ending) and may_flush and not self._sealed:
            self._flush(now)
        self._keep_house(now)

    def deleted_and_unsaved(self) -> list[str]:
        """The files that only this process still has."""
        held = {file.path for file in self.harvest.tree.adrift} if not self.saved else set()
        return sorted(held | {stream.path for stream in self._unstored if stream.gone})

    def close(self) -> None:
        self.harvest.tree.close()
        for chore in (self._flushing, self._publishing, self._merging):
            self._chores.forget(chore)

    def _resume(self, past: Past, now: float) -> None:
        self._past = None
        if past.pruned:
            self.pruned = self._sealed = self._tidied = True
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
        if behind:
            self._pause = 0.0
        else:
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
            ids = {hash(value) for stream in builder.streams for value in stream.ids.values()}
            self._summary_is_stale |= bool(builder.lives or builder.gaps or ids - self._known_ids)
            self._known_ids |= ids
            parts = builder.finish()
            self.held = builder.stored_size
            self._flushing.start(lambda: self._writer.append(parts))

    def _keep_house(self, now: float) -> None:
        if not self._writer.flushes or self._tidied:
            return
        if self._sealed:
            if self.saved and self._publishing.idle and (self._merging.idle or self._merging.failures):
                self._publish(self._life, now)
                if self._merging.idle:
                    self._merging.start(lambda: self._writer.merge(last=True))
                self._tidied = True
            return
        self._summary_is_stale |= self.harvest.transcriber.digest.changed
        wait = max(_SUMMARY_SPACING, self._interval) if self._summary_is_stale else self._life.beat
        if self._publishing.idle and not 0 <= now - self._published_at < wait:
            self._publish(replace(self._life, time=max(now, self._life.time)), now)
        if self._merging.idle and not self.ending and self._writer.wants_merge():
            self._merging.start(self._writer.merge)

    def _publish(self, life: Life, now: float) -> None:
        streams = list(self.harvest.streams())
        counts = summarise(life, streams, flushes=self._writer.flushes, gaps=self.gaps)
        summary = self.harvest.transcriber.digest.add_to(counts, streams)
        self._published_at, self._summary_is_stale = now, False
        self._publishing.start(lambda: self._writer.publish(summary))
        return_free_memory()
