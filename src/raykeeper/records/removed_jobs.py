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
from raykeeper.json_codec import encode_lossy

WORKER_PREFIX = 12
_WITHHELD = "[removed]"
_LAG = 5.0  # Of the event that tells of a job's end.


class ErasedFile(msgspec.Struct, frozen=True, array_like=True):
    """What was erased of a file, for whoever stores it again. Its node still has all of it."""

    log: str  # The `digest_of` its name.
    size: int
    fingerprint: int
    ranges: tuple[tuple[int, int, bool], ...]  # As in an `Erasure`.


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
    files: frozenset[ErasedFile] = frozenset()  # But for its workers' logs, which go whole.
    quoting: frozenset[str] = frozenset()  # Other jobs, whose entrypoint or message has its secret.

    @property
    def name(self) -> str:
        return self.submission or self.ids[0]

    def owns(self, row: Mapping[str, Any]) -> bool:
        """Whether a row of Ray's state is of this job."""
        if self.submission and row.get("submission_id") == self.submission:
            # Ray lets the id be used again. The cluster's clock may be ahead of ours.
            when: float = (row.get("start_time") or row.get("end_time") or 0) / 1000
            return when <= max(self.time, self.ended + _LAG)
        ids = (row.get(key) or "" for key in ("job_id", "creator_job_id", "task_id", "actor_id"))
        if any(id.endswith(self.ids) for id in ids) or row.get("actor_id") in self.supervisors:
            return True
        return "task_id" not in row and (row.get("worker_id") or "")[:WORKER_PREFIX] in self.workers


def row_without(row: dict[str, Any], jobs: Sequence[RemovedJob]) -> dict[str, Any] | None:
    """What may be recorded of a row of Ray's state."""
    if any(job.owns(row) for job in jobs):
        return None
    name = row.get("submission_id") or row.get("job_id")
    if "entrypoint" in row and any(name in job.quoting for job in jobs):
        return row | {key: _WITHHELD for key in ("entrypoint", "message") if row.get(key)}
    return row


def record_without(line: bytes, jobs: Sequence[RemovedJob]) -> bytes:
    """Likewise, of a line on the channel `state`."""
    try:
        record = msgspec.json.decode(line)
        row = record.get("row", record)
        kept = row_without(row, jobs)
    except (msgspec.DecodeError, ValueError, AttributeError, TypeError):
        return line
    return line if kept is row else b"" if kept is None else encode_lossy({**record, "row": kept}) + b"\n"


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
    """Add the job to the list, or add to what that says of it."""
    known = {(one.time, one.name): one for one in removed_jobs(store, run)}
    earlier = known.get(key := (job.time, job.name))
    if earlier:
        job = replace(job, files=job.files | earlier.files, quoting=job.quoting | earlier.quoting)
    if job != earlier:
        store.put(run.removed_jobs, msgspec.json.encode([*{**known, key: job}.values()]))


def without_jobs(summary: SiteSummary, jobs: Sequence[RemovedJob]) -> SiteSummary:
    """Its ids stay, or the same job id in another run would pass for the only one."""
    if not jobs:
        return summary
    tables = {
        name: [kept for row in rows if (kept := row_without(row, jobs)) is not None]
        for name, rows in summary.tables.items()
    }
    return replace(summary, tables=tables)
