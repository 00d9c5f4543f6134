"""Works out what tells one job's logs and records from those of the other jobs in its run."""

from __future__ import annotations

from collections.abc import Collection, Iterator, Sequence
from dataclasses import dataclass

from msgspec.structs import replace

from raykeeper.errors import UsageError
from raykeeper.history.line_times import utc_offset_of
from raykeeper.history.logfile import LogFile
from raykeeper.history.runview import RunView
from raykeeper.history.selection import Selection
from raykeeper.raycompat.libraries import data, serve
from raykeeper.raycompat.logs.layout import COMMAND_ERR, COMMAND_OUT
from raykeeper.raycompat.logs.line_stamps import time_of
from raykeeper.raycompat.logs.mentions import is_log_of_a_client
from raykeeper.raycompat.state.schemas import has_ended
from raykeeper.raycompat.state.submissions import SUPERVISOR
from raykeeper.records.removed_jobs import WORKER_PREFIX, RemovedJob, digest_of, removed_jobs


@dataclass(frozen=True)
class JobSigns:
    """A job, and what must not be taken for it."""

    job: RemovedJob
    other_jobs: Collection[str]  # The ids of the user's.
    others_logs: Collection[str]  # Those that have no id in their name or their first lines.
    served_until: float  # If it started Serve, when that last logged.
    is_a_client: bool
    secrets: Sequence[bytes]  # To be blanked wherever they are.


def job_to_remove(selection: Selection, now: float) -> RemovedJob:
    if selection.kind not in ("job", "submission"):
        raise UsageError(f"{selection.id} is a {selection.kind}, not a job. `raykeeper ls jobs` lists those.")
    view, rows = selection.view, selection.rows()
    own = {"submission_id" if selection.kind == "submission" else "job_id": selection.id}
    for earlier in removed_jobs(view.store, view.key):
        if selection.id in earlier.ids or earlier.owns(rows[0] if rows else own):
            return earlier
    if any(not has_ended("jobs", row) for row in rows):
        raise UsageError(f"Job {selection.id} is still running, and would go on printing. Stop it first.")
    row, submissions = rows[0] if rows else own, view.state().submissions_by_job()
    submission = row.get("submission_id") or submissions.get(selection.id, "")
    logs = selection.files()
    ids = {row.get("job_id"), *(id for id, its in submissions.items() if its == submission)}
    ids |= {log.labels.get("job") for log in logs}
    # An imported driver has no times but those of its logs.
    stamps = (
        (one, log.labels["started"])
        for one in selection.directories()
        for log in logs
        if "started" in log.labels and log.place == one.name
    )
    starts = filter(None, (time_of(stamp, utc_offset_of(directory)) for directory, stamp in stamps))
    job = RemovedJob(
        time=now,
        ids=tuple(sorted(filter(None, ids))),
        submission=submission,
        started=float(row.get("start_time") or 0) / 1000 or min(starts, default=view.places[0].started),
        ended=float(row.get("end_time") or 0) / 1000 or max((log.modified for log in logs), default=now),
        is_of_the_command=not submission and "command" in selection.run.facts,
    )
    entrypoint = row.get("entrypoint") or ""
    served = [log for log in _logs_of(view) if is_log_of_a_client(log.name, entrypoint)]
    own_logs = frozenset(digest_of(log.name) for log in served if log.modified >= job.started)
    return _with_its_processes(view, replace(job, logs=own_logs))


def signs_of(view: RunView, job: RemovedJob, secrets: Sequence[bytes] = ()) -> JobSigns:
    rows = [row for row in view.state().rows("jobs").rows if not job.owns(row)]
    others = {row["job_id"] for row in rows if row["job_id"]}.difference(job.ids)
    if any(row["submission_id"] == job.submission for row in rows):  # A later job has taken the name.
        job = replace(job, submission="")
    job, logs = _with_its_processes(view, job), _logs_of(view)
    own = [log for log in logs if not log.kind and digest_of(log.name) in job.logs]
    served = (log.modified for log in own if serve.LOG.fullmatch(log.name))
    is_a_client = any(log.name.startswith("ray_client_server_") for log in own)
    theirs = {name for name, owner in _owners(view, logs) if owner in others}
    return JobSigns(job, others, theirs, max(served, default=0.0), is_a_client, secrets)


def is_own(log: LogFile, job: RemovedJob) -> bool:
    labels = log.labels
    if log.name in (COMMAND_OUT, COMMAND_ERR):
        return job.is_of_the_command
    if "submission" in labels:
        return labels["submission"] == job.submission
    if not log.kind:
        return digest_of(log.name) in job.logs
    worker = labels.get("worker", "")[:WORKER_PREFIX]
    return worker in job.workers or labels.get("job") in job.ids or labels.get("actor") in job.supervisors


def _with_its_processes(view: RunView, job: RemovedJob) -> RemovedJob:
    """Much of what shows them is about to be erased."""
    logs, actors = _logs_of(view), view.state().rows("actors").rows
    named = {
        row["actor_id"] for row in actors if job.submission and row["name"] == SUPERVISOR + job.submission
    }
    job = replace(job, supervisors=job.supervisors | named)
    own = [log for log in logs if "worker" in log.labels and is_own(log, job)]
    workers, names = {log.labels["worker"] for log in own}, view.names().by_worker
    controllers = {(log.place, serve.controller_log(log.labels.get("pid", ""))) for log in own}
    unsigned = {
        *(name for name, owner in _owners(view, logs) if owner in job.ids),
        *(name for worker in workers & names.keys() for name in names[worker].errors),
        *(log.name for log in logs if (log.place, log.name) in controllers and log.modified >= job.started),
    }
    prefixes = {worker[:WORKER_PREFIX] for worker in workers}
    return replace(job, workers=job.workers | prefixes, logs=job.logs.union(map(digest_of, unsigned)))


def _owners(view: RunView, logs: Sequence[LogFile]) -> Iterator[tuple[str, str | None]]:
    """The job of each log of a dataset or a replica."""
    datasets = {row["dataset"]: row["job_id"] for row in view.state().rows("datasets").rows}
    replicas = {row["replica"]: row["job_id"] for row in view.state().rows("replicas").rows}
    for log in logs:
        if found := data.LOG.fullmatch(log.name):
            yield log.name, datasets.get(found[1])
        elif found := serve.REPLICA_LOG.fullmatch(log.name):
            yield log.name, replicas.get(found[1])


def _logs_of(view: RunView) -> list[LogFile]:
    return [log for one in view.open(view.places) for log in (*one.logs, *one.dropped_logs)]
