"""The jobs that were removed from a run on request, of which nothing is to be recorded again."""

from __future__ import annotations

import hashlib
from collections.abc import Mapping, Sequence
from typing import Any

import msgspec
from msgspec.structs import replace

from raykeeper.archive.keys import RunKey
from raykeeper.archive.records import SiteSummary
from raykeeper.archive.stores.protocol import Store
from raykeeper.errors import MissingObjectError

WORKER_PREFIX = 12
_LAG = 5.0  # Of the event that tells of a job's end.


class RemovedJob(msgspec.Struct, frozen=True, omit_defaults=True, kw_only=True):
    """A job or a submission, and when it was removed."""

    time: float
    ids: tuple[str, ...] = ()  # A submission may have run no driver, or several.
    submission: str = ""
    started: float = 0.0
    ended: float = 0.0
    is_of_the_command: bool = False  # It printed to the output of `run`'s command.
    supervisors: frozenset[str] = frozenset()  # The actors that ran a submission, for one of Ray's own jobs.
    workers: frozenset[str] = frozenset()  # The starts of their ids.
    logs: frozenset[str] = frozenset()  # The `digest_of` each that has no id in its name or first lines.

    @property
    def name(self) -> str:
        return self.submission or self.ids[0]

    def owns(self, row: Mapping[str, Any]) -> bool:
        """Whether a row of Ray's state is of this job."""
        if self.submission and row.get("submission_id") == self.submission:
            # Ray lets the id be used again. The cluster's clock may be ahead of ours.
            return (row.get("start_time") or row.get("end_time") or 0) / 1000 <= max(
                self.time, self.ended + _LAG
            )
        ids = (row.get(key) or "" for key in ("job_id", "creator_job_id", "task_id", "actor_id"))
        if any(id.endswith(self.ids) for id in ids) or row.get("actor_id") in self.supervisors:
            return True
        return "task_id" not in row and (row.get("worker_id") or "")[:WORKER_PREFIX] in self.workers


def is_record_of(line: bytes, jobs: Sequence[RemovedJob]) -> bool:
    """Whether a line on the channel `state` is about one of these."""
    try:
        record = msgspec.json.decode(line)
        return any(job.owns(record.get("row", record)) for job in jobs)
    except (msgspec.DecodeError, ValueError, AttributeError, TypeError):
        return False


def digest_of(log: str) -> str:
    """Tune names a trial's files after its parameters, which may be the secret."""
    return hashlib.sha256(log.encode(errors="replace")).hexdigest()[:16]


def removed_jobs(store: Store, run: RunKey) -> tuple[RemovedJob, ...]:
    """None if the list is damaged, which must not stop a collector. The next removal replaces it."""
    try:
        return msgspec.json.decode(store.get(run.removed_jobs), type=tuple[RemovedJob, ...])
    except (MissingObjectError, msgspec.DecodeError, UnicodeDecodeError):
        return ()


def note_removal(store: Store, run: RunKey, job: RemovedJob) -> None:
    if job not in (known := removed_jobs(store, run)):
        store.put(run.removed_jobs, msgspec.json.encode([*known, job]))


def without_jobs(summary: SiteSummary, jobs: Sequence[RemovedJob]) -> SiteSummary:
    """Its ids stay, or the same job id in another run would pass for the only one."""
    if not jobs:
        return summary
    tables = {
        name: [row for row in rows if not any(job.owns(row) for job in jobs)]
        for name, rows in summary.tables.items()
    }
    return replace(summary, tables=tables)
