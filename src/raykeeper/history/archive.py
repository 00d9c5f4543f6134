"""Opens an archive for reading, and finds runs and jobs in it."""

from __future__ import annotations

import contextlib
import os
from collections.abc import Iterable, Iterator
from datetime import datetime

from raykeeper.archive.catalog import has_tombstone, list_runs, list_traces
from raykeeper.archive.keys import RunKey
from raykeeper.archive.stores.location import holds_archive, open_store
from raykeeper.archive.stores.protocol import Store
from raykeeper.errors import DamageError, PrunedError, RaykeeperError, RefError
from raykeeper.history.model import Run
from raykeeper.history.refs import LAST, only, resolve, runs_named
from raykeeper.history.runview import Listing, RunView, each_view, newest_first, newest_view, run_batches
from raykeeper.history.selection import Selection
from raykeeper.raycompat.state.schemas import Row
from raykeeper.records.removed_jobs import RemovedJob, removed_jobs


def open_archive(location: str | os.PathLike[str] | None = None) -> Archive:
    """Open a directory or a bucket URL to read. The default is the one that the commands use."""
    return Archive(open_store(location))


class RemovedJobError(RefError):
    """A REF names a job that was removed on request."""

    def __init__(self, run: RunKey, job: RemovedJob) -> None:
        when = f"{datetime.fromtimestamp(job.time):%Y-%m-%d %H:%M:%S}"
        super().__init__(f"Job {job.name} was removed from {'/'.join(run)} on request, at {when}.")
        self.run, self.job = run, job


class Archive:
    """An archive, opened for reading. Each call looks at the store afresh."""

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
        runs = []
        for view in self.views(ref, within):
            with contextlib.suppress(PrunedError):
                runs.append(view.describe())
        return sorted(runs, key=lambda run: (run.started, run.cluster, run.id), reverse=True)

    def views(self, ref: str | None = None, within: str | None = None) -> Iterable[RunView]:
        """Those of `runs`, in no order."""
        listing = self.listing(within)
        if ref is None:
            return each_view(self.store, listing)
        named = {key: listing[key] for key in runs_named(ref, listing)}
        return each_view(self.store, named) if named else [self.find(ref, within).view]

    def find_quoted(self, text: str, within: str | None = None) -> Selection:
        """`find`, for a REF or for `REF --in RUN` in one piece, as candidates are printed."""
        ref, _, own = (part.strip() for part in text.partition(" --in "))
        return self.find(ref.strip("'") if own else ref, own or within)

    def jobs(self, cluster: str | None = None) -> list[Row]:
        """The jobs of all runs in brief, newest first: Ray's rows, with `run` and `cluster` added."""
        return jobs_in(views_of(self.store, cluster))

    def find(self, ref: str = LAST, within: str | None = None) -> Selection:
        """Resolve a REF, anywhere or within one run or cluster. Raises `RefError`."""
        ref = ref.strip()
        with contextlib.suppress(UnicodeError):  # In the C locale, an argument's accents come as raw bytes.
            ref = ref.encode(errors="surrogateescape").decode()
        listing: Listing = {}
        while True:
            try:
                found = self._find(ref, listing := self.listing(within))
                found.view.refresh()  # Also finds the directories that have no summary.
            except PrunedError:
                continue  # It is not in the next listing.
            except RefError as error:
                if not error.candidates:
                    self._explain_if_pruned(ref)
                    self._explain_if_removed(ref, listing)
                raise
            if found.kind in ("job", "submission"):
                if found.id != ref:  # `train` does not mean `train-2` once it has been removed.
                    self._explain_if_removed(ref, listing)
                self._explain_if_removed(found.id, {found.view.key: listing[found.view.key]}, found)
            return found

    def _explain_if_removed(self, id: str, listing: Listing, found: Selection | None = None) -> None:
        for key in (key for key in listing if any(one.key == key.removed_jobs for one in listing[key])):
            with contextlib.suppress(DamageError):  # What is there can still be read.
                for job in removed_jobs(self.store, key):
                    if id in (job.submission, *job.ids) and not (found and found.files()):
                        raise RemovedJobError(key, job) from None

    def _explain_if_pruned(self, ref: str) -> None:
        runs = list_traces(self.store)[0] if "session_" in ref else {}
        for key in runs_named(ref, runs):
            if has_tombstone(runs[key]):
                raise RefError(f"The run {'/'.join(key)} was pruned from {self.location}.") from None

    def _find(self, ref: str, listing: Listing) -> Selection:
        named = {key: listing[key] for key in ([] if ref == LAST else runs_named(ref, listing))}
        if ref == LAST or any(key.cluster == ref for key in named):
            view = newest_view(self.store, named or listing)
            views = [view] if view else []
        elif named or not listing:
            views = newest_first(each_view(self.store, named))
        else:
            return resolve(ref, (batch.views for batch in run_batches(self.store, listing)), self.location)
        if not views:
            raise RefError(
                f"{self.location} holds no runs yet. Record one with `raykeeper run` or `raykeeper collect`, "
                "or name another archive with --archive."
            )
        return only(ref, [Selection("run", view.key.run, view) for view in views])

    def listing(self, within: str | None = None) -> Listing:
        """Every run, a cluster's, or the one that holds a REF, each with its objects in the catalog."""
        listing = list_runs(self.store)
        if within is None:
            return listing
        keys = runs_named(within, listing) or [self.find(within).view.key]
        return {key: listing[key] for key in keys if key in listing}


def views_of(store: Store, cluster: str | None) -> Iterator[RunView]:
    """Every run, or those filed under exactly that name."""
    listing = {key: found for key, found in list_runs(store).items() if cluster in (None, key.cluster)}
    return each_view(store, listing)


def jobs_in(views: Iterable[RunView]) -> list[Row]:
    jobs = []
    for view in views:
        with contextlib.suppress(PrunedError):
            jobs += [
                ((job["start_time"] or view.places[0].started * 1000), {**job, **view.key._asdict()})
                for job in view.jobs()
            ]
    return [job for _, job in sorted(jobs, key=lambda pair: pair[0], reverse=True)]


def _is_empty_folder(store: Store) -> bool:
    return not store.is_remote and os.path.isdir(store.location) and not os.listdir(store.location)
