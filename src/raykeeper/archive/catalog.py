"""Summaries: what runs an archive holds and which ids are where, without opening any segment."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Iterable, Sequence
from typing import NamedTuple

from raykeeper.archive.keys import CATALOG, RUNS, TOMBSTONE, RunKey
from raykeeper.archive.reader import Reader
from raykeeper.archive.records import FILE_CHANNEL, Life, Stream, Summary
from raykeeper.archive.segment import unpack
from raykeeper.archive.store import Entry, Store, fetch_each
from raykeeper.errors import DamageError, MissingObjectError

ID_PREFIX = 16
_MOST_RELISTS = 5


class Heard(NamedTuple):
    """A summary, and when the store received it. The store's clock is safer than the writer's."""

    summary: Summary
    at: float


def summarise(life: Life, streams: Iterable[Stream], *, flushes: int, gaps: int) -> Summary:
    ids: dict[str, set[str]] = defaultdict(set)
    files = []
    for stream in streams:
        if stream.channel == FILE_CHANNEL:
            files.append(stream)
        for kind, value in stream.ids.items():
            ids[kind].add(value[:ID_PREFIX])
    return Summary(
        life=life,
        flushes=flushes,
        files=len({stream.name for stream in files}),
        size=sum(stream.size for stream in files),
        gaps=gaps,
        first_write=min((stream.modified for stream in files), default=0.0),
        last_write=max((stream.modified for stream in files), default=0.0),
        ids={kind: sorted(values) for kind, values in ids.items()},
    )


def is_pruned(store: Store, run: RunKey) -> bool:
    try:
        store.get(run.tombstone)
    except MissingObjectError:
        return False
    return True


def list_runs(store: Store) -> dict[RunKey, list[Entry]]:
    """Each run that has not been pruned, with its objects in the catalog."""
    clusters = store.folders(RUNS)
    names = fetch_each(store, lambda cluster: store.folders(f"{RUNS}/{cluster}"), clusters)
    runs: dict[RunKey, list[Entry]] = {
        RunKey(cluster, run): [] for cluster, found in zip(clusters, names, strict=True) for run in found
    }
    for entry in store.entries(CATALOG):
        parts = entry.key.split("/")
        if len(parts) == 4:
            runs.setdefault(RunKey(parts[1], parts[2]), []).append(entry)
    return {
        run: entries
        for run, entries in runs.items()
        if not any(entry.key.endswith(f"/{TOMBSTONE}") for entry in entries)
    }


def read_summaries(store: Store, run: RunKey, listed: Sequence[Entry] | None = None) -> list[Heard]:
    """The newest summary of each of a run's writers. A site whose summary is lost is read instead.

    `listed` saves two requests, but then only a run with no readable summary at all is rebuilt.
    """
    entries = store.entries(run.catalog) if listed is None else listed
    heard: list[Heard] = []
    intact = False
    for _ in range(_MOST_RELISTS):
        try:
            loaded = fetch_each(store, lambda entry: _load(store, entry), entries)
        except MissingObjectError:
            entries = store.entries(run.catalog)
            continue
        heard = [one for batch in loaded for one in batch]
        intact = bool(loaded) and all(loaded)
        break
    if listed is None or not intact:
        summarised = {one.summary.life.site for one in heard}
        heard += [
            one
            for site in store.folders(run.segments)
            if site not in summarised
            for one in _rebuild(store, run, site)
        ]
    by_time = sorted(heard, key=lambda one: one.summary.life.time)
    return list({one.summary.life.writer: one for one in by_time}.values())


def _load(store: Store, entry: Entry) -> list[Heard]:
    if not entry.key.endswith(".zst"):
        return []
    try:
        summaries = unpack(store.get(entry.key), list[Summary], entry.key)
    except DamageError:
        return []
    # An object that gathers other writers' summaries says nothing about when they were last heard.
    return [Heard(s, entry.modified if s.life.writer in entry.key else s.life.time) for s in summaries]


def _rebuild(store: Store, run: RunKey, site: str) -> list[Heard]:
    reader = Reader(store, run, [site])
    streams = [generation.longest for found in reader.generations.values() for generation in found]
    lives = list(reader.lives.values())
    if not lives and (streams or reader.damage):
        lives = [Life(writer=site, site=site, started=0.0, time=0.0)]
    return [
        Heard(
            summarise(life, streams, flushes=reader.flushes.get(life.writer, 0), gaps=len(reader.gaps)),
            max([life.time, *(stream.time for stream in streams if stream.writer == life.writer)]),
        )
        for life in lives
    ]
