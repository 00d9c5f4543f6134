"""One run as a whole: its description, its jobs and its state.

Many are opened a batch at a time, recent ones first: few are held at once, and a search can stop early.
"""

from __future__ import annotations

import math
import time
from collections import defaultdict
from collections.abc import Iterable, Iterator, Mapping, Sequence
from typing import NamedTuple

from raykeeper.archive.catalog import RunCatalog, list_runs
from raykeeper.archive.keys import RunKey
from raykeeper.archive.stores.protocol import Store, StoreEntry, fetch_each
from raykeeper.history.jobs import SettledJob
from raykeeper.history.logdir import FEW_PLACES, RunDirectories, is_muted_by_a_full_disk
from raykeeper.history.model import Run
from raykeeper.history.names import RunNames
from raykeeper.history.outcomes import RUN_ENDED
from raykeeper.history.overview import (
    describe_run,
    summarised_jobs,
)
from raykeeper.history.state.run_state import RunState
from raykeeper.raycompat.logs import departures
from raykeeper.raycompat.state.schemas import Row
from raykeeper.records import witness

Listing = Mapping[RunKey, Sequence[StoreEntry]]

_FIRST_BATCH, _LATER_BATCHES = 64, 1024  # Objects.
_CLOCK_ERROR = 3600.0


class RunView(RunDirectories):
    """One run, opened for reading: its log directories and Ray's state."""

    def __init__(
        self,
        store: Store,
        key: RunKey,
        listed: Sequence[StoreEntry] | None = None,
        catalog: RunCatalog | None = None,
    ) -> None:
        super().__init__(store, key, listed, catalog)
        self._states: dict[tuple[str, str] | None, RunState] = {}
        self._names: tuple[int, RunNames] | None = None

    @property
    def store(self) -> Store:
        return self._store

    def describe(self, jobs: Sequence[SettledJob] | None = None) -> Run:
        """Give its `jobs` if you have them."""
        now = time.time()
        uncounted = [
            place
            for place in self.places
            if not place.is_counted(now) or is_muted_by_a_full_disk(self._store, place, now)
        ]
        opened = self.open(uncounted)
        counted = {one.place.sites: one.counts() for one in opened}
        rows = self.jobs() if jobs is None else [job.row for job in jobs]
        return describe_run(self.key, self.places, rows, now, counted)

    def successor(self) -> RunView | None:
        """The cluster's next run. Sessions are named by their start."""
        later = [key for key in list_runs(self._store) if key.cluster == self.key.cluster and key > self.key]
        return RunView(self._store, min(later)) if later else None

    def state(self) -> RunState:
        if None not in self._states:
            self._states[None] = RunState(self)
        return self._states[None]

    def state_about(self, kind: str, start: str) -> RunState:
        """Enough of the state to know the tasks, actors or leases whose ids start so."""
        if len(self.places) <= FEW_PLACES:
            return self.state()
        if (kind, start) not in self._states:
            self._states[kind, start] = RunState(self, lambda place: place.may_hold(kind, start))
        return self._states[kind, start]

    def names(self) -> RunNames:
        """It opens every directory."""
        if self._names is None or self._names[0] != self.revision:
            self._names = self.revision, RunNames(self.open(self.places), self.state())
        return self._names[1]

    def jobs(self) -> list[Row]:
        return [job.row for job in self.settled_jobs()]

    def settled_jobs(self) -> list[SettledJob]:
        """In brief from the summaries where they are enough, and otherwise from the state.

        One that had to be rebuilt lists no jobs. An old one may lack when and how a driver ended.
        """
        tables = [place.newest.tables for place in self.places]
        if all("jobs" in one for one in tables):
            jobs = summarised_jobs(self.places, time.time())
            is_any_cut_off = any(job.row["error_type"] == RUN_ENDED for job in jobs)
            has_drivers = any(not job.row["submission_id"] for job in jobs)
            needed = {departures.TABLE: is_any_cut_off, witness.EXITS: is_any_cut_off or has_drivers}
            if all(name in one for one in tables for name, is_needed in needed.items() if is_needed):
                return jobs
        return self.state().settled_jobs()


class RunBatch(NamedTuple):
    """Some runs that were opened together."""

    views: list[RunView]
    rest_began_by: float  # No run of a later batch started after this.


def run_batches(store: Store, listing: Listing) -> Iterator[RunBatch]:
    """Copies of one session in several clusters come in one batch."""
    sessions: dict[str, list[RunKey]] = defaultdict(list)
    for key in listing:
        sessions[key.run].append(key)

    def began_by(keys: Sequence[RunKey]) -> float:
        return max(min((entry.modified for entry in listing[key]), default=math.inf) for key in keys)

    waiting = sorted(sessions.values(), key=began_by)
    room = _FIRST_BATCH
    while waiting:
        keys: list[RunKey] = []
        while waiting and room > 0:
            room -= sum(len(listing[key]) or 1 for key in waiting[-1])
            keys += waiting.pop()
        room = _LATER_BATCHES
        yield RunBatch(
            _open(store, keys, listing), began_by(waiting[-1]) + _CLOCK_ERROR if waiting else -math.inf
        )


def each_view(store: Store, listing: Listing) -> Iterator[RunView]:
    return (view for batch in run_batches(store, listing) for view in batch.views)


def newest_view(store: Store, listing: Listing) -> RunView | None:
    best: list[RunView] = []
    for batch in run_batches(store, listing):
        best = newest_first([*best, *batch.views])[:1]
        if best and best[0].places[0].started > batch.rest_began_by:
            break
    return best[0] if best else None


def newest_first(views: Iterable[RunView]) -> list[RunView]:
    return sorted(views, key=lambda view: (view.places[0].started, view.key), reverse=True)


def _open(store: Store, keys: Sequence[RunKey], listing: Listing) -> list[RunView]:
    catalogs = {key: RunCatalog(store, key) for key in keys}
    objects = [(catalogs[key], entry) for key in keys for entry in listing[key]]
    fetch_each(store, lambda pair: pair[0].fetch(pair[1]), objects)

    def open_one(key: RunKey) -> RunView:
        return RunView(store, key, None if len(listing) == 1 else listing[key], catalogs[key])

    # Only a run with no summary has much left to fetch.
    bare = [key for key in keys if not listing[key]]
    views = [*(open_one(key) for key in keys if listing[key]), *fetch_each(store, open_one, bare)]
    return newest_first(view for view in views if view.places)
