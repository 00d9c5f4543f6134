"""The way in for readers."""

from __future__ import annotations

import os
from collections.abc import Mapping, Sequence

from raykeeper.archive.catalog import list_runs
from raykeeper.archive.keys import RunKey
from raykeeper.archive.location import holds_archive, open_store
from raykeeper.archive.store import Entry, Store, fetch_each
from raykeeper.errors import RaykeeperError, RefError
from raykeeper.history.model import Run
from raykeeper.history.refs import LAST, only, resolve, runs_named
from raykeeper.history.runview import RunView
from raykeeper.history.selection import Selection
from raykeeper.raycompat.state import Row

_Listing = Mapping[RunKey, Sequence[Entry]]


def open_archive(location: str | os.PathLike[str] | None = None) -> Archive:
    """Open a directory or a bucket URL to read. The default is the one that the commands use."""
    return Archive(open_store(location))


class Archive:
    """Each call looks at the store afresh."""

    def __init__(self, store: Store) -> None:
        self.store = store
        self.location = store.location
        if not holds_archive(store) and not store.is_default and not _is_empty_folder(store):
            raise RaykeeperError(
                f"There is no archive at {store.location}. Check --archive and RAYKEEPER_ARCHIVE. "
                "If these are Ray's own logs, take them in with `raykeeper import`."
            )

    def runs(self, ref: str | None = None, within: str | None = None) -> list[Run]:
        """Newest first: every run, those of a cluster, or the one that holds a REF."""
        listing = self._listing(within)
        if ref is None:
            return [view.describe() for view in self._views(listing)]
        if named := runs_named(ref, listing):
            return [view.describe() for view in self._views({key: listing[key] for key in named})]
        return [self.find(ref, within).run]

    def jobs(self, cluster: str | None = None) -> list[Row]:
        """The jobs of all runs in brief, newest first: Ray's rows, with `run` and `cluster` added."""
        listing = {
            key: found for key, found in list_runs(self.store).items() if cluster in (None, key.cluster)
        }
        jobs = [
            ((job["start_time"] or view.places[0].started * 1000), {**job, **view.key._asdict()})
            for view in self._views(listing)
            for job in view.jobs()
        ]
        return [job for _, job in sorted(jobs, key=lambda pair: pair[0], reverse=True)]

    def find(self, ref: str = LAST, within: str | None = None) -> Selection:
        """Resolve a REF, anywhere or within one run or cluster. Raises `RefError`."""
        ref = ref.strip()
        listing = self._listing(within)
        named = [] if ref == LAST else runs_named(ref, listing)
        views = self._views({key: listing[key] for key in named} or listing)
        if not views:
            raise RefError(
                f"{self.location} holds no runs yet. Record one with `raykeeper run` or `raykeeper collect`, "
                "or name another archive with --archive."
            )
        if ref == LAST or ref == views[0].key.cluster:
            found = Selection("run", views[0].key.run, views[0])
        elif named:
            found = only(ref, [Selection("run", view.key.run, view) for view in views])
        else:
            found = resolve(ref, views, self.location)
        found.view.refresh()  # Also finds the directories that have no summary.
        return found

    def _listing(self, within: str | None) -> _Listing:
        listing = list_runs(self.store)
        if within is None:
            return listing
        keys = runs_named(within, listing) or [self.find(within).view.key]
        return {key: listing[key] for key in keys if key in listing}

    def _views(self, listing: _Listing) -> list[RunView]:
        thorough = len(listing) == 1
        views = fetch_each(
            self.store,
            lambda key: RunView(self.store, key, None if thorough else listing[key]),
            list(listing),
        )
        return sorted(
            (v for v in views if v.places), key=lambda v: (v.places[0].started, v.key), reverse=True
        )


def _is_empty_folder(store: Store) -> bool:
    return not store.is_remote and os.path.isdir(store.location) and not os.listdir(store.location)
