"""The jobs that were removed from a run on request, of which nothing is to be recorded again."""

from __future__ import annotations

import hashlib
from collections.abc import Collection, Iterable, Iterator, Mapping, Sequence
from typing import Any

import msgspec
from msgspec.structs import replace

from raykeeper.archive.keys import RunKey
from raykeeper.archive.records import SiteSummary
from raykeeper.archive.stores.protocol import Store
from raykeeper.errors import DamageError, MissingObjectError
from raykeeper.json_codec import encode_lossy

WORKER_PREFIX, SHORTEST_SECRET = 12, 8
_WITHHELD = "[removed]"
_DETAIL = "detail"  # Of a task's record, which has more columns in it.
_IDS = ("task_id", "actor_id", "placement_group_id", "worker_id", "submission_id", "job_id", "node_id")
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
    quoting: dict[str, frozenset[str]] = {}  # The columns that had its secret, by the id of each other row.

    @property
    def name(self) -> str:
        return self.submission or self.ids[0]

    def quoted_by(self, rows: Iterable[tuple[str, Iterable[str]]]) -> RemovedJob:
        """With more of `quoting`."""
        quoting = dict(self.quoting)
        for id, columns in rows:
            quoting[id] = quoting.get(id, frozenset()).union(columns)
        return replace(self, quoting=quoting)

    def wrote(self, ids: Mapping[str, str], modified: float) -> bool:
        """Whether a process's log with these ids is of this job."""
        if "submission" in ids:  # A later job may have taken the name.
            return ids["submission"] == self.submission and modified <= self.ended + _LAG
        return ids.get("worker", "")[:WORKER_PREFIX] in self.workers or ids.get("job") in self.ids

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
    columns = {column for job in jobs if job.quoting for column in job.quoting.get(_id_of(row), ())}
    return _withheld(row, columns) if columns else row


def _withheld(row: dict[str, Any], columns: Collection[str]) -> dict[str, Any]:
    """Readers expect each column to keep its type, so one that is no text is left out."""
    cells = {key: text for key in columns if isinstance(text := row.get(key), str) and text}
    texts = sorted((text for text in cells.values() if len(text) >= SHORTEST_SECRET), key=len, reverse=True)
    kept = {key: _without_texts(value, texts) for key, value in row.items() if key not in columns}
    if _DETAIL in row:
        kept[_DETAIL] = _withheld(row[_DETAIL], columns)
    return kept | dict.fromkeys(cells, _WITHHELD)


def _without_texts(value: object, texts: Sequence[str]) -> object:
    """Ray repeats an actor's name in the cause of its death."""
    if isinstance(value, dict):
        return {key: _without_texts(inner, texts) for key, inner in value.items()}
    if isinstance(value, list):
        return [_without_texts(inner, texts) for inner in value]
    for text in texts:
        value = value.replace(text, _WITHHELD) if isinstance(value, str) else value
    return value


def quotations(rows: Iterable[Mapping[str, Any]], secrets: Sequence[bytes]) -> Iterator[tuple[str, set[str]]]:
    """The id of each row that has a secret, and the columns that have it."""
    for row in rows if secrets else ():
        cells = {**row, **row.get(_DETAIL, {})}
        texts = ((key, encode_lossy(value)) for key, value in cells.items() if key not in (_DETAIL, *_IDS))
        if columns := {key for key, text in texts if any(one in text for one in secrets)}:
            # A job's message comes later, and quotes its entrypoint.
            yield _id_of(row), columns | {"message"} if "entrypoint" in columns else columns


def _id_of(row: Mapping[str, Any]) -> str:
    return next((str(row[key]) for key in _IDS if row.get(key)), "")


def records_without(lines: bytes, jobs: Sequence[RemovedJob]) -> bytes:
    return b"".join(record_without(line, jobs) for line in lines.splitlines(keepends=True)) if jobs else lines


def record_without(line: bytes, jobs: Sequence[RemovedJob]) -> bytes:
    """What may be recorded of a line on the channel `state`."""
    try:
        record = msgspec.json.decode(line)
        row = record.get("row", record)
        kept = row_without(row, jobs)
    except (msgspec.DecodeError, ValueError, AttributeError, TypeError):
        return line
    if kept is None or kept is row:
        return b"" if kept is None else line
    return encode_lossy(kept if row is record else {**record, "row": kept}) + b"\n"


def digest_of(log: str) -> str:
    """Tune names a trial's files after its parameters, which may be the secret."""
    return hashlib.sha256(log.encode(errors="replace")).hexdigest()[:16]


def removed_jobs(store: Store, run: RunKey) -> tuple[RemovedJob, ...]:
    try:
        return msgspec.json.decode(store.get(run.removed_jobs), type=tuple[RemovedJob, ...])
    except MissingObjectError:
        return ()
    except (msgspec.DecodeError, UnicodeDecodeError):
        raise DamageError(
            f"The list of removed jobs, {run.removed_jobs}, is damaged, so they may be recorded again. "
            "Restore it from a backup, or delete it and repeat `raykeeper prune --job` for any that return."
        ) from None


def note_removal(store: Store, run: RunKey, job: RemovedJob) -> None:
    """Add the job to the list, or add to what that says of it."""
    known = {(one.time, one.name): one for one in removed_jobs(store, run)}
    earlier = known.get(key := (job.time, job.name))
    if earlier:
        job = replace(job, files=job.files | earlier.files).quoted_by(earlier.quoting.items())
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
