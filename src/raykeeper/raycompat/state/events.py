"""The lines of logs/events/, which Ray always writes, and the rows that they imply."""

from __future__ import annotations

import json
import re
from collections.abc import Iterator

from raykeeper.raycompat.state.schemas import Row

_LATEST = 1e11  # Seconds. Far more than this is no date.
_EVENT_LOG = re.compile(r"events/event_\w+\.log")
_JOB = re.compile(r"Started a ray job .*|Completed a ray job .*? with a status (\w+)\.(?: (.*))?", re.DOTALL)
_LEASE = re.compile(r"Lease ID: ([0-9a-f]{40,80}) Worker ID: ([0-9a-f]{40,56})")
_DEAD_WORKER = re.compile(
    r"Worker ID: (?P<worker_id>[0-9a-f]{40,56}) Node ID: (?P<node_id>[0-9a-f]{40,56}) "
    r"Worker IP address: (?P<ip>\S{1,300}) Worker port: \d+ Worker PID: (?P<pid>\d{1,10})"
    r"(?: Worker exit type: (?P<exit_type>\w+) Worker exit detail: (?P<exit_detail>.*))?",
    re.DOTALL,
)
# Before leases had ids of their own, the same message named the task.
_DEAD_TASK = re.compile(r"Task ID: ([0-9a-f]{48}) Worker ID: ")
_MISSED_HEARTBEATS = "Unexpected termination: health check failed due to missing too many heartbeats"


def is_event_log(name: str) -> bool:
    return _EVENT_LOG.fullmatch(name) is not None


def parse_events(lines: bytes) -> Iterator[Row]:
    """C++ writes the time as a number and Python as text. Lines that are not events are passed over."""
    for line in lines.split(b"\n"):
        try:
            event = json.loads(line.decode(errors="replace"), strict=False)
            event["timestamp"] = float(event.get("timestamp") or event["time_stamp"])
        except (ValueError, TypeError, KeyError, AttributeError, OverflowError, RecursionError):
            continue
        if abs(event["timestamp"]) < _LATEST and isinstance(event.get("message"), str):
            if not isinstance(event.get("custom_fields"), dict):
                event["custom_fields"] = {}
            yield event


def lease_in(event: Row) -> tuple[str, str] | None:
    """A lease's id, and the worker that held it."""
    match = _LEASE.search(event["message"])
    return (match[1], match[2]) if match else None


def submitter_pid(event: Row) -> str | None:
    """The dashboard joins the cluster as a driver to submit jobs. That driver is not the user's job."""
    return str(event.get("source_pid")) if event.get("source_type") == "JOBS" else None


def rows_in(event: Row) -> Iterator[tuple[str, Row]]:
    """(kind, what the event says of one row)."""
    fields, message, when = event["custom_fields"], event["message"], int(event["timestamp"] * 1000)
    if event.get("source_type") == "JOBS" and (job := _JOB.fullmatch(message)) and "submission_id" in fields:
        # Ray says "Started" as it accepts a job, before the job has an environment or a place to run.
        news = {"status": job[1], "end_time": when} if job[1] else {"status": "PENDING", "start_time": when}
        news |= {"message": job[2]} if job[2] else {}
        yield "jobs", {"type": "SUBMISSION", "submission_id": str(fields["submission_id"]), **news}
    elif event.get("label") == "RAY_NODE_REMOVED" and "node_id" in fields:
        why = _MISSED_HEARTBEATS if "heartbeats" in message else message
        node = {"node_id": str(fields["node_id"]), "node_ip": fields.get("ip")}
        yield "nodes", {**node, "state": "DEAD", "state_message": why, "end_time_ms": when}
    elif dead := _DEAD_WORKER.search(message):
        worker = {**dead.groupdict(), "pid": int(dead["pid"])}
        yield "workers", {**worker, "is_alive": False, "end_time_ms": when}
        if task := _DEAD_TASK.search(message):
            where = {"node_id": dead["node_id"], "worker_id": dead["worker_id"], "worker_pid": worker["pid"]}
            end = {"state": "FAILED", "error_type": "WORKER_DIED", "error_message": message}
            events = [{"state": "FAILED", "created_ms": when}]
            yield "tasks", {"task_id": task[1], **where, **end, "events": events}
