"""Removes one job from a run, which may be live: plans what to erase, and erases until nothing is left."""

from __future__ import annotations

import contextlib
import math
import time
from collections import Counter
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, field

from msgspec.structs import replace

from raykeeper.archive.catalog import RunCatalog
from raykeeper.archive.erasure import ErasureSet, delete_superseded, revise, superseded
from raykeeper.archive.keys import RunKey, revised_summary_key, writer_of_summary
from raykeeper.archive.segment import Segment, pack
from raykeeper.archive.stores.protocol import Store
from raykeeper.errors import DamageError, MissingObjectError, RaykeeperError
from raykeeper.history.logdir import LogDirectory
from raykeeper.history.overview import node_deaths
from raykeeper.history.runview import RunView
from raykeeper.raycompat.state.schemas import has_ended
from raykeeper.records.removed_jobs import RemovedJob, note_removal, quotations, without_jobs
from raykeeper.upkeep.job_signs import signs_of
from raykeeper.upkeep.job_traces import JobTraces, find_traces
from raykeeper.upkeep.secret_copies import GOING

# Seconds for a live writer to store the job's last lines, and a merge that it had begun.
_SETTLING, _SETTLING_ON_A_BUCKET = 3.0, 15.0
_LAST_LINES = 60.0  # Seconds for which its workers may log after its end.
_MOST_PASSES = 20  # Long enough for a collector that has died to count as silent.


@dataclass
class RemovalPlan:
    """What a run still holds of a job."""

    run: RunKey
    job: RemovedJob
    files: int = 0
    size: int = 0
    entries: Counter[str] = field(default_factory=Counter)  # By shared log.
    records: int = 0
    secrets: Counter[str] = field(default_factory=Counter)  # Their other copies, by where they are.
    objects: int = 0  # Those that are to be replaced or deleted.
    has_secret: bool = False  # Anywhere.
    living: int = 0  # Its detached actors.
    named: int = 0  # Others' live actors that have the secret in their names.
    absent: list[str] = field(default_factory=list)  # Hosts whose collectors may yet store more of it.


def plan_removal(store: Store, run: RunKey, job: RemovedJob, secrets: Sequence[bytes] = ()) -> RemovalPlan:
    plan, view = RemovalPlan(run, job), RunView(store, run)
    job = _with_those_that_quote(secrets, view.catalog, job)
    for directory, traces, segments in _survey(view, job, secrets):
        job = job.quoted_by(traces.quoting)
        plan.files, plan.size = plan.files + traces.files, plan.size + traces.size
        plan.entries.update(traces.entries)
        plan.secrets.update(traces.secrets)
        plan.records += traces.records
        plan.objects += len(segments) + sum(len(superseded(store, run, one)) for one in directory.place.sites)
    plan.objects += len(_summaries_that_list(view.catalog, job)) + len(_causes(store, run))
    plan.has_secret = bool(plan.secrets)
    del plan.secrets[GOING]
    # Those of Ray's libraries have private classes, and print nothing of the user's.
    actors = view.state().rows("actors").rows
    plan.living = sum(
        job.owns(row) and not has_ended("actors", row) and not (row["class_name"] or "_").startswith("_")
        for row in actors
    )
    plan.named = sum(
        not has_ended("actors", row) and "name" in job.quoting.get(row["actor_id"], ()) for row in actors
    )
    plan.absent = _hosts_behind(view, job)
    return plan


def _hosts_behind(view: RunView, job: RemovedJob) -> list[str]:
    """Those whose collectors may yet store more of the job."""
    hosts, now, deaths = [], time.time(), node_deaths(view.places)
    for place in view.places:
        state, ends = place.state(now), [deaths.get(node["id"], math.inf) for node in place.node_records]
        is_cut_off = state == "silent" or (state == "ended" and place.left_early)
        if state == "live":
            is_behind = place.last_seen < job.ended or bool(place.newest.behind or place.full_since)
        else:
            is_behind = is_cut_off and place.last_seen < job.ended + _LAST_LINES
        if is_behind and max(ends, default=math.inf) > job.started:
            hosts.append(place.facts.get("host", "unknown"))
    return list(dict.fromkeys(hosts))


def remove_job(
    store: Store,
    run: RunKey,
    job: RemovedJob,
    secrets: Sequence[bytes] = (),
    wait: Callable[[float], object] = time.sleep,
) -> None:
    """It is done when a pass finds nothing. Whoever is cut short leaves no damage, and can begin again."""
    for _ in range(_MOST_PASSES):
        view = RunView(store, run)
        note_removal(store, run, job := _with_those_that_quote(secrets, view.catalog, job))
        is_live = any(place.state(time.time()) == "live" for place in view.places)
        with contextlib.suppress(MissingObjectError):  # A merge took it.
            if not _erase(view, job, secrets) + _revise_summaries(view, job):
                store.delete(_causes(store, run))
                return
        wait((_SETTLING_ON_A_BUCKET if store.is_remote else _SETTLING) if is_live else 0)
    raise RaykeeperError(
        f"Job {job.name} is not wholly removed, since a collector keeps storing more of it. End the job's "
        "detached actors, restart any collector that is older than this raykeeper, and run this again."
    )


def _survey(
    view: RunView, job: RemovedJob, secrets: Sequence[bytes]
) -> Iterator[tuple[LogDirectory, JobTraces, list[Segment]]]:
    signs = signs_of(view, job, secrets)
    for directory in view.open(view.places):
        if damage := directory.reader.damage:
            raise DamageError(f"{damage[0]} What it holds of job {job.name} cannot be told. Prune the run.")
        traces = find_traces(directory, signs)
        erasures = ErasureSet(traces.erasures)
        holding = [one for one in directory.reader.segments if erasures.changes(view.store, one)]
        yield directory, traces, holding


def _erase(view: RunView, job: RemovedJob, secrets: Sequence[bytes]) -> int:
    """How many segments it revised."""
    count = 0
    for directory, traces, segments in _survey(view, job, secrets):
        erasures = ErasureSet(traces.erasures)
        if traces.erased_files or traces.quoting:
            learned = replace(job, files=traces.erased_files).quoted_by(traces.quoting)
            note_removal(view.store, view.key, learned)
        revise(view.store, view.key, segments, erasures)
        for site in directory.place.sites:
            delete_superseded(view.store, view.key, site)
        count += len(segments)
    return count


def _summaries_that_list(catalog: RunCatalog, job: RemovedJob) -> list[str]:
    return [
        key
        for key, heard in catalog.objects.items()
        if any(without_jobs(one.summary, [job]) != one.summary for one in heard)
    ]


def _with_those_that_quote(secrets: Sequence[bytes], catalog: RunCatalog, job: RemovedJob) -> RemovedJob:
    summaries = (one.summary for heard in catalog.objects.values() for one in heard)
    rows = (row for summary in summaries for row in summary.tables.get("jobs", ()) if not job.owns(row))
    return job.quoted_by(quotations(rows, secrets))


def _revise_summaries(view: RunView, job: RemovedJob) -> int:
    """How many listed the job. A live writer replaces its own, once it has learned of the removal."""
    store, catalog, now = view.store, view.catalog, time.time()
    lives = (one.summary.life for place in view.places for one in place.beating(now))
    newest = {life.site: life for life in sorted(lives, key=lambda life: life.writer)}
    live = {life.writer for life in newest.values() if not life.has_successor}
    keys = _summaries_that_list(catalog, job)
    for key in (key for key in keys if writer_of_summary(key) not in live):
        kept = [replace(without_jobs(summary, [job]), heard=at) for summary, at in catalog.objects[key]]
        store.put(revised_summary_key(key, max(one.heard for one in kept)), pack(kept))
        store.delete([key])
    return len(keys)


def _causes(store: Store, run: RunKey) -> list[str]:
    return [entry.key for entry in store.entries(run.catalog) if entry.key.startswith(run.causes(""))]
