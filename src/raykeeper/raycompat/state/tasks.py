"""Tasks as they are stored: partial accounts that add up, in any order, to a row of the State API."""

from __future__ import annotations

import contextlib
import os
import re
from collections.abc import Iterable
from typing import Any

import msgspec
from msgspec import Raw, Struct

from raykeeper.host.escapes import uncoloured
from raykeeper.raycompat.state.schemas import Row, complete, is_number

# In the order that a task passes through them, with the numbers that export files use.
STATES = {
    "NIL": 0,
    "PENDING_ARGS_AVAIL": 1,
    "PENDING_NODE_ASSIGNMENT": 2,
    "PENDING_OBJ_STORE_MEM_AVAIL": 3,
    "PENDING_ARGS_FETCH": 4,
    "SUBMITTED_TO_WORKER": 5,
    "PENDING_ACTOR_TASK_ARGS_FETCH": 6,
    "PENDING_ACTOR_TASK_ORDERING_OR_CONCURRENCY": 7,
    "GETTING_AND_PINNING_ARGS": 13,
    "RUNNING": 8,
    "RUNNING_IN_RAY_GET": 9,
    "RUNNING_IN_RAY_WAIT": 10,
    "FINISHED": 11,
    "FAILED": 12,
}
PROGRESS = {state: step for step, state in enumerate(STATES)}
ENDS = ("FINISHED", "FAILED")
_OFFSET = re.compile(r"([0-9]{1,19})(?:\.0)?")
_NO_DETAIL = Raw(b"{}")


class TaskRecord(Struct, omit_defaults=True, gc=False):
    """What lists and summaries need of one attempt. The rest stays undecoded in `detail`."""

    task_id: str
    attempt_number: int = 0
    state: str = "NIL"
    name: str | None = None
    func_or_class_name: str | None = None
    type: str | None = None
    job_id: str | None = None
    actor_id: str | None = None
    parent_task_id: str | None = None
    node_id: str | None = None
    worker_id: str | None = None
    creation_time_ms: float | None = None
    error_type: str | None = None
    detail: Raw = _NO_DETAIL
    outcome: str | None = None  # One of ENDS, as its worker saw it. Its owner has the last word.
    ran_on: str | None = None  # That worker.

    def absorb(self, other: TaskRecord) -> None:
        """Spelled out, since this runs for every record of a run."""
        if PROGRESS.get(other.state, 1) > PROGRESS.get(self.state, 1):
            self.state = other.state
        self.name = other.name or self.name
        self.func_or_class_name = other.func_or_class_name or self.func_or_class_name
        self.type = other.type or self.type
        self.job_id = other.job_id or self.job_id
        self.actor_id = other.actor_id or self.actor_id
        self.parent_task_id = other.parent_task_id or self.parent_task_id
        self.node_id = other.node_id or self.node_id
        self.worker_id = other.worker_id or self.worker_id
        self.creation_time_ms = other.creation_time_ms or self.creation_time_ms
        self.error_type = other.error_type or self.error_type
        self.ran_on = other.ran_on or self.ran_on
        if self.outcome != "FAILED":
            self.outcome = other.outcome or self.outcome

    @property
    def is_a_restart(self) -> bool:
        """Whether it is an actor's constructor, run again. The GCS owns that, and reports no end of it."""
        return self.attempt_number > 0 and self.task_id.startswith(creation_of(""))

    def as_its_worker_saw_it(self) -> TaskRecord:
        """With its end filled in, if neither its owner nor the dashboard has given an account of it."""
        if self.outcome not in ENDS or (self.type and not self.is_a_restart) or self.state in ENDS:
            return self
        error = "TASK_EXECUTION_EXCEPTION" if self.outcome == "FAILED" else None
        return msgspec.structs.replace(
            self, state=self.outcome or self.state, error_type=error, worker_id=self.worker_id or self.ran_on
        )


BRIEF_COLUMNS = TaskRecord.__struct_fields__[: TaskRecord.__struct_fields__.index("detail")]
_DERIVED = (*BRIEF_COLUMNS, "events", "start_time_ms", "end_time_ms")


def job_of(task_or_actor_id: str) -> str:
    return task_or_actor_id[-8:]


def creation_of(actor_id: str) -> str:
    """The id of the task that made an actor."""
    return "f" * 16 + actor_id


def task_from_row(row: Row) -> TaskRecord:
    detail = {key: value for key, value in row.items() if value is not None and key not in _DERIVED}
    detail["times"] = {event["state"]: event["created_ms"] for event in row.get("events") or ()}
    brief = {key: row[key] for key in BRIEF_COLUMNS if row.get(key) is not None}
    return TaskRecord(**brief, detail=Raw(msgspec.json.encode(detail)))


def row_from_task(task: TaskRecord, details: Iterable[Raw]) -> Row:
    row: Row = {}
    times: dict[str, float] = {}
    offsets: Row = {}
    spans: list[list[Any]] = []
    for raw in details:
        with contextlib.suppress(msgspec.DecodeError, TypeError, ValueError):
            detail = msgspec.json.decode(raw, type=Row)
            times.update(detail.pop("times", ()))
            offsets.update(detail.pop("task_log_info", ()))
            spans += detail.pop("spans", ())
            row.update(detail)
    times = {state: when for state, when in times.items() if is_number(when)}
    ip, raised = row.pop("ip", None), row.pop("raised", None)
    if task.state == "FAILED":
        row.setdefault("error_message", raised)
    if isinstance(message := row.get("error_message"), str):
        row["error_message"] = uncoloured(message)  # Export files have colours, and Ray's API drops them.
    if spans and not row.get("profiling_data"):
        row["profiling_data"] = _profile(task, ip, spans)
        if task.state in ENDS and not task.type:
            times.setdefault(task.state, max(start + took for _, start, took in spans))
    return complete(
        "tasks",
        {
            "profiling_data": {},
            **row,
            **{column: getattr(task, column) for column in BRIEF_COLUMNS},
            "events": [
                {"state": state, "created_ms": float(times[state])}
                for state in sorted(times, key=lambda state: PROGRESS.get(state, 1))
            ],
            "start_time_ms": _as_ray_has_it(times.get("RUNNING")),
            "end_time_ms": _as_ray_has_it(times.get("FAILED") or times.get("FINISHED")),
            "task_log_info": offsets or None,
        },
    )


def _as_ray_has_it(milliseconds: float | None) -> float | None:
    return None if milliseconds is None else float(milliseconds)


def _profile(task: TaskRecord, ip: str | None, spans: list[list[Any]]) -> Row:
    events = {
        (name, start): {"event_name": name, "start_time": start, "end_time": start + took, "extra_data": {}}
        for name, start, took in spans
    }
    return {
        "component_type": "worker",
        "component_id": task.worker_id,
        "node_ip_address": ip,
        "events": list(events.values()),
    }


def output_range(row: Row, suffix: str) -> tuple[str | None, int | None, int | None]:
    """The name of the worker's log, and the task's offsets in it, as far as Ray noted them."""
    info = row.get("task_log_info") or {}
    path, start, end = (info.get(f"std{suffix}_{part}") for part in ("file", "start", "end"))
    return (
        os.path.basename(path) if path and isinstance(path, str) else None,
        _offset(start),
        _offset(end),
    )


def _offset(value: object) -> int | None:
    """Protobuf writes 64-bit numbers as text."""
    match = _OFFSET.fullmatch(str(value))
    return int(match[1]) if match else None
