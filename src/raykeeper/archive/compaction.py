"""Merges what a run's dead writers left: each site's small segments, and then the summaries.

Nothing is deleted before a durable object holds all that it held. So this is safe beside any writer,
reader or other compactor, and wherever it is killed. Sparing live writers only saves work.
"""

from __future__ import annotations

import contextlib
from collections import defaultdict
from collections.abc import Collection, Mapping, Sequence
from dataclasses import dataclass, field

from msgspec.structs import replace

from raykeeper.archive.catalog import (
    BEATS_TO_SILENCE,
    ReceivedSummary,
    RunCatalog,
    is_pruned,
    newest_of_each,
    purge,
    rebuild,
)
from raykeeper.archive.keys import (
    RunKey,
    gathered_summaries_key,
    is_compactor,
    is_successor,
    new_compactor,
    parse_segment_key,
    writer_of_summary,
)
from raykeeper.archive.reader import ArchiveReader
from raykeeper.archive.records import FlushRange
from raykeeper.archive.segment import Segment, pack, read_segment
from raykeeper.archive.segment_merge import (
    FULL_SEGMENT,
    MOST_SOURCES,
    StoredSegment,
    leftovers,
    outermost,
    store_merged,
)
from raykeeper.archive.stores.protocol import Store, StoreEntry, fetch_each
from raykeeper.errors import DamageError, MissingObjectError, PrunedError, StoreError

_SILENCE_WITHOUT_A_BEAT = 120.0
_ABANDONED_PUT = 86400.0  # A directory's draft that is this old has lost its writer, and is removed.
_SITES_AT_ONCE = 4  # Each may hold some 80 MiB.
_MOST_IN_ONE = 1000


@dataclass
class CompactionResult:
    """What a compaction deleted and wrote, in objects and in bytes."""

    removed: int = 0
    removed_size: int = 0
    written: int = 0
    written_size: int = 0
    live_writers: int = 0
    damage: list[str] = field(default_factory=list)

    def add(self, other: CompactionResult) -> None:
        for name, value in vars(other).items():
            setattr(self, name, getattr(self, name) + value)


def live_writers(
    heard: Sequence[ReceivedSummary], last_puts: dict[str, float], now: float, silent_for: float | None
) -> set[str]:
    """`last_puts` has the time of each writer's newest segment."""
    patience = {w: _SILENCE_WITHOUT_A_BEAT for w in last_puts if not is_compactor(w)}
    last = defaultdict(float, last_puts)
    for summary, at in heard:
        life = summary.life
        last[life.writer] = max(last[life.writer], at)
        patience[life.writer] = BEATS_TO_SILENCE * life.beat
        if life.seal or life.has_successor:
            del patience[life.writer]
    return {
        writer
        for writer, seconds in patience.items()
        if max(0.0, now - last[writer]) < (seconds if silent_for is None else silent_for)
    }


def plan_batch(segments: Sequence[StoredSegment]) -> list[StoredSegment]:
    """The next segments to make one of, or none."""
    batch: list[StoredSegment] = []
    for segment in segments:
        if len(batch) < MOST_SOURCES and max(segment.size, sum(one.size for one in batch)) < FULL_SEGMENT:
            batch.append(segment)
    return batch if len(batch) > 1 else []


def compact_run(store: Store, run: RunKey, now: float, silent_for: float | None = None) -> CompactionResult:
    """`now` is by the store's clock. Without `silent_for`, a writer is dead once it has missed its beats."""
    tally = CompactionResult()
    try:
        with contextlib.suppress(PrunedError):
            _compact(store, run, now, silent_for, tally)
    except StoreError:
        if not is_pruned(store, run):
            raise
    if is_pruned(store, run):
        purge(store, run)  # What we wrote may have come after the pruning.
        return CompactionResult()
    for prefix in (run.segments, run.catalog):
        store.sweep(prefix, now - _ABANDONED_PUT)
    return tally


def _compact(
    store: Store, run: RunKey, now: float, silent_for: float | None, tally: CompactionResult
) -> None:
    catalog = RunCatalog(store, run)
    heard = catalog.stored(store.entries(run.catalog))
    if heard is None:
        return
    by_site: dict[str, list[StoredSegment]] = defaultdict(list)
    last_puts: dict[str, float] = defaultdict(float)
    for entry in store.entries(run.segments):
        if key := parse_segment_key(run, entry.key):
            by_site[key.site].append(StoredSegment(key, entry.size))
            last_puts[key.writer] = max(last_puts[key.writer], entry.modified)
    live = live_writers(heard, last_puts, now, silent_for)
    tally.live_writers = len(live)
    # Writers that hand over have merged their own segments, and must stay apart to be skipped and expired.
    for found in by_site.values():
        if any(is_successor(one.key.writer) for one in found):
            live |= {one.key.writer for one in found}
    left = [[one for one in found if one.key.writer not in live] for found in by_site.values()]
    for done in fetch_each(store, lambda one: _Site(store, one).compact(), left, most=_SITES_AT_ONCE):
        tally.add(done)
    writers = {one.key.writer: site for site, found in by_site.items() for one in found}
    tally.add(_gather_summaries(store, run, catalog, writers, live))


class _Site:
    def __init__(self, store: Store, segments: Sequence[StoredSegment]) -> None:
        self._store = store
        self._all = segments
        self._tally = CompactionResult()

    def compact(self) -> CompactionResult:
        waiting = outermost(self._all)
        # A writer that died during a merge left the sources beside the result.
        for outer, parts in leftovers(self._all).items():
            if self._sound(outer):
                self._delete(parts)
            else:
                waiting.remove(outer)
        while batch := plan_batch(waiting):
            waiting = [one for one in waiting if one not in batch]
            sources = fetch_each(self._store, self._sound, batch)
            sound = {stored: source for stored, source in zip(batch, sources, strict=True) if source}
            # If a source goes meanwhile, whoever took it has merged it.
            with contextlib.suppress(MissingObjectError):
                waiting += [self._merge(sound)] if len(sound) > 1 else sound
        return self._tally

    def _merge(self, sources: dict[StoredSegment, Segment]) -> StoredSegment:
        keys = [one.key for one in sources]
        writer = new_compactor(max(one.key.writer for one in [*self._all, *sources]))
        covers = [FlushRange(key.writer, key.first, key.last) for key in keys]
        target = keys[0]._replace(writer=writer, first=1, last=1, revision="")
        merged = store_merged(self._store, target, list(sources.values()), covers)
        self._tally.add(CompactionResult(written=1, written_size=merged.size))
        self._delete(list(sources))
        return merged

    def _sound(self, stored: StoredSegment) -> Segment | None:
        """A damaged segment stays as it is, for `verify` to name and a backup to replace."""
        try:
            segment = read_segment(self._store, str(stored.key), stored.size)
            segment.check_frames(self._store)
        except MissingObjectError:
            return None
        except DamageError as error:
            self._tally.damage.append(str(error))
            return None
        return segment

    def _delete(self, segments: Sequence[StoredSegment]) -> None:
        self._store.delete([str(one.key) for one in segments])
        self._tally.add(
            CompactionResult(removed=len(segments), removed_size=sum(one.size for one in segments))
        )


def is_gathered(listed: Sequence[StoreEntry]) -> bool:
    """Gathering is compaction's last step, and any later writer adds a summary of its own."""
    summaries = [entry.key for entry in listed if entry.key.endswith(".zst")]
    return len(summaries) == 1 and writer_of_summary(summaries[0]) is None


def _gather_summaries(
    store: Store, run: RunKey, catalog: RunCatalog, site_of: Mapping[str, str], live: Collection[str]
) -> CompactionResult:
    """`site_of` has every writer with segments."""
    taken = {key: found for key, found in catalog.objects.items() if writer_of_summary(key) not in live}
    known = {
        one.summary.life.writer: one for one in newest_of_each(h for found in taken.values() for h in found)
    }
    # A summary trails its writer's segments, unless it came after the seal.
    behind = {s.life.site for s, _ in known.values() if not s.life.seal and not s.heard}
    gathered = {s.life.site for s, _ in known.values() if s.heard}
    behind |= {
        site
        for writer, site in site_of.items()
        if writer not in live and (site not in gathered if is_compactor(writer) else writer not in known)
    }
    if catalog.damage:
        behind |= set(site_of.values())
    changed = False
    for found in fetch_each(
        store, lambda site: rebuild(ArchiveReader(store, run, [site]), site), sorted(behind)
    ):
        for one in found:
            life = one.summary.life
            if life.writer not in live and life.writer != life.site:
                known[life.writer] = _caught_up(known.get(life.writer), one)
                changed = True
    is_tidy = len(taken) <= -(-len(known) // _MOST_IN_ONE) and not any(map(writer_of_summary, taken))
    if not known or (is_tidy and not changed and not catalog.damage):
        return CompactionResult()
    summaries = [replace(summary, heard=at) for summary, at in known.values()]
    packed = [
        pack(summaries[start : start + _MOST_IN_ONE]) for start in range(0, len(summaries), _MOST_IN_ONE)
    ]
    for data in packed:
        store.put(gathered_summaries_key(run), data)
    store.delete(list(taken))
    return CompactionResult(
        len(taken), sum(catalog.sizes[key] for key in taken), len(packed), sum(map(len, packed))
    )


def _caught_up(published: ReceivedSummary | None, rebuilt: ReceivedSummary) -> ReceivedSummary:
    """Segments know the files and ids. Only the writer's own summary has its tables."""
    if published is None:
        return rebuilt
    old, new = published.summary, rebuilt.summary
    if old.life.seal or new.flushes < old.flushes:
        return published
    ids = {kind: sorted({*old.ids.get(kind, ()), *new.ids.get(kind, ())}) for kind in old.ids | new.ids}
    life = replace(new.life, time=max(old.life.time, new.life.time))
    return ReceivedSummary(
        replace(new, life=life, ids=ids, prefixes=old.prefixes, tables=old.tables), published.at
    )
