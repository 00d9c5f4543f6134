"""Reads the failed tasks that only Ray's logs tell of, as after an import or for a plain script."""

from __future__ import annotations

import math
from collections.abc import Collection, Iterator, Sequence

from raykeeper.diagnose.evidence import excerpts
from raykeeper.diagnose.evidence.excerpts import DAEMON_TAIL
from raykeeper.diagnose.evidence.model import TaskFailure, WorkerEvidence
from raykeeper.diagnose.evidence.nodes import NodeEvidenceReader
from raykeeper.diagnose.text.passage import Passage
from raykeeper.history.logdir import LogDirectory
from raykeeper.history.logfile import LogFile
from raykeeper.raycompat.logs import failures
from raykeeper.raycompat.logs.failures import (
    ATTEMPT_LINE,
    ENVIRONMENT_LINE,
    NO_ENVIRONMENT,
    FailedAttempt,
    attempts_in,
    failed_environments_in,
)
from raykeeper.raycompat.state.tasks import TaskRecord, job_of

_NOTICED_WITHIN = 2.0


def logged_failures(
    run: str,
    directories: Sequence[LogDirectory],
    nodes: NodeEvidenceReader,
    jobs: Collection[str],
    recorded: Sequence[TaskRecord],
    workers: Sequence[WorkerEvidence],
) -> Iterator[TaskFailure]:
    known = {task.task_id for task in recorded}
    unexplained = set(jobs) - {task.job_id for task in recorded if task.error_type == NO_ENVIRONMENT}
    for directory in directories:
        for log in directory.logs:
            kind = log.kind
            if kind == "core-driver" and log.labels.get("job") in jobs:
                yield from _attempts(f"{run} --file {log.name}", log, directory, nodes, known, workers)
            elif kind == "raylet" and unexplained:
                yield from _environments(
                    f"{run} --file runtime_env_agent.log", log, directory, nodes, unexplained
                )


def _attempts(
    example: str,
    log: LogFile,
    directory: LogDirectory,
    nodes: NodeEvidenceReader,
    known: Collection[str],
    workers: Sequence[WorkerEvidence],
) -> Iterator[TaskFailure]:
    lines = excerpts.lines_with(log, ATTEMPT_LINE, DAEMON_TAIL)
    for attempt in attempts_in([line.text for line in lines.lines]):
        if attempt.task in known or failures.is_intended(attempt.message):
            continue
        time = nodes.said_in(directory, lines, attempt.line).time
        worker = _worker_of(attempt, time, workers)
        yield TaskFailure(
            name=attempt.name or (worker.name if worker else attempt.task[:16]),
            error_type=attempt.error_type,
            error=Passage.of(log.id, attempt.message + "\n", None),
            count=1,
            time=time,
            job=job_of(attempt.task),
            node=attempt.node,
            workers=(worker.id,) if worker else (),
            example=example,
            retried=attempt.name is None,
            actor=attempt.actor,
        )


def _environments(
    example: str, log: LogFile, directory: LogDirectory, nodes: NodeEvidenceReader, jobs: Collection[str]
) -> Iterator[TaskFailure]:
    if not excerpts.lines_with(log, ENVIRONMENT_LINE, DAEMON_TAIL, 1):
        return
    tail = excerpts.tail(log, DAEMON_TAIL)
    for job, (first, end) in failed_environments_in([line.shown for line in tail.lines]).items():
        if job in jobs:
            error, time = (
                Passage(tail.source, tail.lines[first:end]),
                nodes.said_in(directory, tail, first).time,
            )
            yield TaskFailure(
                "with a runtime_env", NO_ENVIRONMENT, error, 1, time, job, log.node, (), example, False
            )


def _worker_of(
    attempt: FailedAttempt, time: float | None, workers: Sequence[WorkerEvidence]
) -> WorkerEvidence | None:
    """The dead worker of the same job and task whose death is nearest. Events are cut to the second."""
    if time is None or attempt.error_type not in failures.WORKER_ERRORS:
        return None
    delays = {
        abs(time - (worker.exit.time if worker.exit else (worker.report.time or 0) + 0.5)): worker
        for worker in workers
        if (worker.job, worker.actor) == (job_of(attempt.task), attempt.actor)
        and (attempt.actor or not worker.name or attempt.name in (None, worker.name))
    }
    return delays[min(delays)] if min(delays, default=math.inf) < _NOTICED_WITHIN else None
