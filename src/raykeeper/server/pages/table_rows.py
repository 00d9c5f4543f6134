"""Ray's rows, reduced to what a table shows. Any field may be missing: imported logs give only a few."""

from __future__ import annotations

from dataclasses import dataclass

from raykeeper.diagnose.briefs.model import Brief, JobBrief
from raykeeper.history.outcomes import NODE_LEFT
from raykeeper.raycompat.logs.failures import is_intended
from raykeeper.raycompat.state.schemas import SCHEMAS, Row
from raykeeper.server.pages.links import dashboard_url, output_url


@dataclass(frozen=True)
class JobRow:
    """A job, as a table shows it."""

    id: str
    cluster: str
    run: str
    brief: Brief
    entrypoint: str
    started: float
    log_url: str
    dashboard_url: str


@dataclass(frozen=True)
class EndedRow:
    """A task, actor or worker. `intended` is True for one that ended as it should, or with its run."""

    id: str
    name: str
    node: str | None
    kind: str
    message: str
    log_url: str | None
    intended: bool = False


def job(job: JobBrief) -> JobRow:
    kind = "submission" if job.row.get("submission_id") else "job"
    name = job.row.get(f"{kind}_id") or ""
    return JobRow(
        id=name,
        cluster=job.cluster,
        run=job.run,
        brief=job.brief,
        entrypoint=job.row.get("entrypoint") or "",
        started=(job.row.get("start_time") or 0) / 1000,
        log_url=output_url(job.cluster, job.run, **{kind: name}),
        dashboard_url=dashboard_url(job.cluster, job.run, "jobs", name),
    )


def failed_task(cluster: str, run: str, row: Row) -> EndedRow:
    attempt = row.get("attempt_number") or 0
    name = row.get("name") or row.get("func_or_class_name") or "task"
    log_url = output_url(cluster, run, task=row["task_id"], attempt=attempt)
    return EndedRow(
        id=row["task_id"],
        name=f"{name}, retry {attempt}" if attempt else name,
        node=row.get("node_id"),
        kind=_words(row.get("error_type")),
        message=row.get("error_message") or "",
        log_url=log_url if row.get("worker_id") else None,
    )


def dead_actor(cluster: str, run: str, row: Row, run_ended: str) -> EndedRow:
    causes = (row.get("death_cause") or {}).values()
    cause = next((cause for cause in causes if isinstance(cause, dict)), {})
    message = cause.get("formatted_exception_string") or cause.get("error_message") or ""
    return EndedRow(
        id=row["actor_id"],
        name=" ".join(filter(None, (row.get("class_name"), row.get("name")))) or "actor",
        node=row.get("node_id"),
        kind=_words(cause.get("reason")),
        message=message,
        log_url=output_url(cluster, run, actor=row["actor_id"]) if row.get("pid") else None,
        intended=message in ("", run_ended) or is_intended(message),
    )


def dead_worker(cluster: str, run: str, row: Row, run_ended: str) -> EndedRow:
    exit_type, message = row.get("exit_type") or "", row.get("exit_detail") or ""
    return EndedRow(
        id=row["worker_id"],
        name=f"{_words(row.get('worker_type')) or 'worker'} {row.get('pid') or ''}".strip(),
        node=row.get("node_id"),
        kind=_words(exit_type),
        message=message,
        log_url=output_url(cluster, run, worker=row["worker_id"]),
        intended=is_intended_end(row, run_ended),
    )


def is_intended_end(worker: Row, run_ended: str) -> bool:
    if exit_type := worker.get("exit_type"):
        return is_intended(exit_type)
    return (worker.get("exit_detail") or "") in ("", run_ended, NODE_LEFT)


def library_title(kind: str) -> str:
    library = SCHEMAS[kind].library
    return f"{library.capitalize()} {kind.removeprefix(f'{library}_')}"


def _words(constant: object) -> str:
    return str(constant or "").replace("_", " ").lower()
