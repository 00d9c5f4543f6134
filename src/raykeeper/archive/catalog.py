"""The catalog: which runs an archive holds and which ids are where, with no segment opened.

From the moment that a run's tombstone is stored here, the run is gone for everyone.
"""

from __future__ import annotations

import json
import math
from collections import defaultdict
from collections.abc import Iterable, Sequence
from typing import NamedTuple

from msgspec.structs import replace

from raykeeper.archive.keys import CATALOG, RUNS, TOMBSTONE, RunKey, writer_of_summary
from raykeeper.archive.reader import ArchiveReader
from raykeeper.archive.records import (
    FILE_CHANNEL,
    Handover,
    SiteSummary,
    StreamRecord,
    WriterRecord,
    plausible_summary,
)
from raykeeper.archive.segment import unpack
from raykeeper.archive.stores.protocol import Store, StoreEntry, exists, fetch_both, fetch_each
from raykeeper.errors import DamageError, MissingObjectError, PrunedError

ID_PREFIX = 16
BEATS_TO_SILENCE = 3
_MOST_RELISTS = 8

_DELETES_AT_ONCE = 1000


class ReceivedSummary(NamedTuple):
    """A summary, and when the store received it. The store's clock is safer than the writer's."""

    summary: SiteSummary
    at: float


def summarise(life: WriterRecord, streams: Iterable[StreamRecord], *, flushes: int, gaps: int) -> SiteSummary:
    ids: dict[str, set[str]] = defaultdict(set)
    files = []
    for stream in streams:
        if stream.channel == FILE_CHANNEL:
            files.append(stream)
        for kind, value in stream.ids.items():
            ids[kind].add(value[:ID_PREFIX])
    earlier = life.handover or Handover()
    writes = [*(stream.modified for stream in files), *filter(None, [earlier.first_write])]
    return SiteSummary(
        life=life,
        flushes=flushes,
        files=earlier.files + len({stream.name for stream in files}),
        size=earlier.size + sum(stream.size for stream in files),
        gaps=gaps,
        behind=sum(stream.seen > stream.size for stream in files),
        first_write=min(writes, default=0.0),
        last_write=max((stream.modified for stream in files), default=0.0),
        ids={kind: sorted(values) for kind, values in ids.items()},
    )


def is_pruned(store: Store, run: RunKey) -> bool:
    return exists(store, run.tombstone)


def has_tombstone(entries: Iterable[StoreEntry]) -> bool:
    return any(entry.key.endswith(f"/{TOMBSTONE}") for entry in entries)


def list_traces(store: Store) -> tuple[dict[RunKey, list[StoreEntry]], set[RunKey]]:
    """Every run, pruned or not, with its objects in the catalog; and the runs that have segments."""

    def with_segments() -> set[RunKey]:
        clusters = store.folders(RUNS)
        names = fetch_each(store, lambda cluster: store.folders(f"{RUNS}/{cluster}"), clusters)
        return {RunKey(cluster, run) for cluster, found in zip(clusters, names, strict=True) for run in found}

    stored, entries = fetch_both(store, with_segments, lambda: store.entries(CATALOG))
    runs: dict[RunKey, list[StoreEntry]] = {run: [] for run in stored}
    for entry in entries:
        parts = entry.key.split("/")
        if len(parts) == 4:
            runs.setdefault(RunKey(parts[1], parts[2]), []).append(entry)
    return runs, stored


def list_runs(store: Store) -> dict[RunKey, list[StoreEntry]]:
    """Each run that has not been pruned, with its objects in the catalog."""
    return {run: entries for run, entries in list_traces(store)[0].items() if not has_tombstone(entries)}


def read_summaries(store: Store, run: RunKey) -> list[ReceivedSummary]:
    return RunCatalog(store, run).read()


def newest_of_each(heard: Iterable[ReceivedSummary]) -> list[ReceivedSummary]:
    by_time = sorted(
        heard, key=lambda one: (one.summary.life.news_order, one.summary.flushes, not one.summary.heard)
    )
    return list({one.summary.life.writer: one for one in by_time}.values())


class RunCatalog:
    """One run's summaries. A name never stands for two objects, so none is fetched twice."""

    def __init__(self, store: Store, run: RunKey) -> None:
        self.objects: dict[str, list[ReceivedSummary]] = {}
        self.sizes: dict[str, int] = {}
        self.damage: dict[str, str] = {}  # By key.
        self._store = store
        self._run = run

    def fetch(self, entry: StoreEntry) -> None:
        """Safe from many threads. An object that has been replaced is passed over."""
        if entry.key in self.objects or not entry.key.endswith(".zst"):
            return
        try:
            summaries = unpack(
                self._store.get(entry.key), list[SiteSummary], f"{self._store.location}/{entry.key}"
            )
        except MissingObjectError:
            return
        except DamageError as error:
            summaries, self.damage[entry.key] = [], str(error)
        self.sizes[entry.key] = entry.size
        self.objects[entry.key] = [
            ReceivedSummary(one, one.heard or entry.modified) for one in map(plausible_summary, summaries)
        ]

    def read(self, listed: Sequence[StoreEntry] | None = None) -> list[ReceivedSummary]:
        """The newest summary of each writer, or none if the run is pruned. A site with none is read instead.

        `listed` saves two requests, but then sites are looked for only if a summary is known to be lost.
        """
        store, run, sites = self._store, self._run, None
        if listed is None:
            listed, sites = fetch_both(
                store, lambda: store.entries(run.catalog), lambda: store.folders(run.segments)
            )
        heard = self.stored(listed)
        if heard is None:
            return []
        if sites is None and (self.damage or not heard):
            sites = store.folders(run.segments)
        lacking = sorted(set(sites or ()) - {one.summary.life.site for one in heard})
        try:
            rebuilt = fetch_each(
                store, lambda site: rebuild(ArchiveReader(store, run, [site]), site), lacking
            )
        except PrunedError:
            return []
        return newest_of_each([*heard, *(one for found in rebuilt for one in found)])

    def stored(self, listed: Sequence[StoreEntry]) -> list[ReceivedSummary] | None:
        """What the catalog itself says, or None if the run is pruned."""
        kept: set[str] = set()
        for _ in range(_MOST_RELISTS):
            if has_tombstone(listed):
                return None
            # Of a thousand live writers, some replace their summary during any listing. One each is enough.
            known = {writer_of_summary(key) for key in kept} - {None}
            wanted = [e for e in listed if e.key.endswith(".zst") and writer_of_summary(e.key) not in known]
            fetch_each(self._store, self.fetch, [e for e in wanted if e.key not in self.objects])
            kept |= {entry.key for entry in wanted if entry.key in self.objects}
            if all(entry.key in kept for entry in wanted):
                break
            listed = self._store.entries(self._run.catalog)
        self.objects = {key: self.objects[key] for key in sorted(kept)}
        self.sizes = {key: self.sizes[key] for key in kept}
        self.damage = {key: problem for key, problem in self.damage.items() if key in kept}
        return newest_of_each(one for found in self.objects.values() for one in found)


def rebuild(reader: ArchiveReader, site: str) -> list[ReceivedSummary]:
    """Summaries from a site's segments. With no life to be read, the site stands in for its writer."""
    streams = [generation.longest for found in reader.generations.values() for generation in found]
    lives = list(reader.lives.values())
    if not lives and (streams or reader.damage):
        lives = [WriterRecord(writer=site, site=site, started=0.0, time=0.0)]
    return [
        ReceivedSummary(
            # Of a whole site, nothing has been left out by a handover.
            summarise(
                replace(life, handover=None),
                streams,
                flushes=reader.flushes.get(life.writer, 0),
                gaps=len(reader.gaps),
            ),
            max([life.time, *(stream.time for stream in streams if stream.writer == life.writer)]),
        )
        for life in lives
    ]


def store_tombstone(store: Store, run: RunKey, now: float, reason: str) -> None:
    store.put(run.tombstone, json.dumps({"time": now, "reason": reason}).encode() + b"\n")


def delete_all(store: Store, keys: Sequence[str]) -> None:
    for start in range(0, len(keys), _DELETES_AT_ONCE):
        store.delete(keys[start : start + _DELETES_AT_ONCE])


def purge(store: Store, run: RunKey) -> None:
    """Delete all of a pruned run but its tombstone. Anyone may repeat this at any time."""
    for prefix in (run.segments, run.catalog):
        delete_all(store, [entry.key for entry in store.entries(prefix) if entry.key != run.tombstone])
    store.sweep(run.segments, math.inf)


def standing_and_unpurged(store: Store) -> tuple[dict[RunKey, list[StoreEntry]], list[RunKey]]:
    """From one listing: the runs that stand, and the pruned ones that still have objects.

    Those are left when a pruning is cut short, or a writer comes late.
    """
    runs, with_segments = list_traces(store)
    standing = {run: entries for run, entries in runs.items() if not has_tombstone(entries)}
    return standing, sorted(run for run in runs.keys() - standing if run in with_segments or runs[run][1:])
