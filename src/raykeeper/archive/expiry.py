"""Expires the old part of a run that goes on: whole writers, which end at a handover or with their node."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Iterable, Sequence
from dataclasses import dataclass

from raykeeper.archive.catalog import delete_all
from raykeeper.archive.keys import (
    RunKey,
    expiry_key,
    first_stored_at,
    is_successor,
    just_after,
    parse_expiry_key,
    parse_segment_key,
    writer_of_summary,
)
from raykeeper.archive.stores.protocol import Store, StoreEntry


@dataclass(frozen=True)
class SiteExpiry:
    """What is to go of one site. Its marker is stored first, so that readers know what they lack."""

    folder: str
    marker: str | None
    objects: tuple[StoreEntry, ...]
    until: float  # When the newest of them was stored.


def plan_expiry(store: Store, run: RunKey, before: float, site: str | None = None) -> list[SiteExpiry]:
    """Of one site, or of all. `before` is by the store's clock."""
    by_site: dict[str, list[StoreEntry]] = defaultdict(list)
    for entry in _dated(store.entries(f"{run.segments}/{site}" if site else run.segments)):
        by_site[entry.key.removeprefix(f"{run.segments}/").partition("/")[0]].append(entry)
    summaries: dict[str, list[StoreEntry]] = defaultdict(list)
    for entry in _dated(store.entries(run.catalog)):
        if entry.key.endswith(".zst"):
            summaries[entry.key.rpartition("/")[2].partition(".")[0]].append(entry)
    is_gathered = "summaries" in summaries
    plans = (
        _of_site(run, name, stored, summaries[name], before, is_gathered) for name, stored in by_site.items()
    )
    return [plan for plan in plans if plan.objects]


def _dated(entries: Iterable[StoreEntry]) -> list[StoreEntry]:
    return [one._replace(modified=first_stored_at(one.key, one.modified)) for one in entries]


def _of_site(
    run: RunKey,
    site: str,
    stored: Sequence[StoreEntry],
    summaries: Sequence[StoreEntry],
    before: float,
    is_gathered: bool,
) -> SiteExpiry:
    segments = [(key.writer, one) for one in stored if (key := parse_segment_key(run, one.key))]
    markers = {found[1]: one for one in stored if (found := parse_expiry_key(run, one.key))}
    objects = [*segments, *((writer_of_summary(one.key) or "", one) for one in summaries)]
    folder, first_kept = f"{run.segments}/{site}", max(markers, default="")
    if recent := [writer for writer, one in objects if one.modified >= before and writer >= first_kept]:
        # Only a successor describes all the files that go on.
        first_kept = max([first_kept, *(w for w, _ in segments if is_successor(w) and w <= min(recent))])
    elif segments:
        # Its summaries stay for as long again, to say that the node was there and has expired.
        first_kept, objects = max(first_kept, just_after(max(writer for writer, _ in objects))), [*segments]
    elif all(one.modified < before for one in stored) and not is_gathered:
        return SiteExpiry(folder, None, (*summaries, *stored), 0.0)
    else:
        objects = []
    old = [one for writer, one in objects if writer < first_kept]
    until = max((one.modified for one in old), default=0.0)
    old += [one for writer, one in markers.items() if writer < first_kept]
    marker = None if first_kept in markers else expiry_key(run, site, first_kept)
    return SiteExpiry(folder, marker, tuple(old), until)


def expire(store: Store, plans: Iterable[SiteExpiry]) -> None:
    """Whoever is cut short leaves nothing that reads as damage, and the next plan has the rest."""
    for plan in plans:
        if plan.marker:
            store.put(plan.marker, b"")
        delete_all(store, [one.key for one in plan.objects])
        store.sweep(plan.folder, 0)  # A directory keeps the writers' folders otherwise.
