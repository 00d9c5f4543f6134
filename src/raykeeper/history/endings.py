"""Ends whatever was still going when its run or node ended. No I/O."""

from __future__ import annotations

import re
from collections.abc import Mapping, Sequence
from typing import NamedTuple

from raykeeper.archive.records import IMPORTED
from raykeeper.history.model import State
from raykeeper.raycompat.jobs import fold_jobs
from raykeeper.raycompat.state import Row, complete, has_ended

# The error type of a job or task that we ended, which Ray never uses.
RUN_ENDED = "RUN_ENDED"
_SECONDS = re.compile(r"([0-9]{1,11})\.([0-9]{3})")


class Ending(NamedTuple):
    time_ms: int
    reason: str


def ending_of(state: State, last_seen: float, *, seal: str | None, early: bool) -> Ending | None:
    if state == "live":
        return None
    if state == "silent":
        reason = "Its cluster went silent while this was still going. The machine died, or was cut off."
    elif early or seal == IMPORTED:
        reason = "The record of its cluster stops while this was still going. How it ended is not known."
    else:
        reason = "Its cluster ended while this was still going."
    return Ending(int(last_seen * 1000), reason)


def end_row(kind: str, row: Row, ending: Ending | None) -> Row:
    if ending is None or has_ended(kind, row):
        return row
    when, reason = ending
    changes: dict[str, Row] = {
        "jobs": {"status": "FAILED", "message": reason, "error_type": RUN_ENDED, "end_time": when},
        "nodes": {"state": "DEAD", "state_message": reason, "end_time_ms": when},
        "actors": {"state": "DEAD", "death_cause": {"actor_died_error_context": {"error_message": reason}}},
        "workers": {"is_alive": False, "exit_detail": reason, "end_time_ms": when},
        "tasks": {"state": "FAILED", "error_type": RUN_ENDED, "error_message": reason, "end_time_ms": when},
        "placement_groups": {"state": "REMOVED"},
    }
    return {**row, **changes[kind]}


def exit_status_in(facts: Mapping[str, str]) -> int | None:
    text = facts.get("exit_status", "")
    return int(text) if text.isdecimal() and len(text) <= len("255") else None


def exit_signal_in(facts: Mapping[str, str]) -> int | None:
    """The status is the one that a shell would show."""
    status = exit_status_in(facts) or 0
    return status - 128 if "exit_signal" in facts and status > 128 else None


def exit_time_ms_in(facts: Mapping[str, str]) -> int | None:
    """When the command ended. That is before `run` stops the cluster, which so cannot have failed it."""
    match = _SECONDS.fullmatch(facts.get("exit_time", ""))
    return int(match[1] + match[2]) if match else None


def settle_jobs(accounts: Sequence[Row], ending: Ending | None, facts: Mapping[str, str]) -> list[Row]:
    """Newest first. Under `run` we know what Ray does not: how the last driver exited."""
    jobs = sorted(fold_jobs(accounts), key=lambda job: (job.get("start_time") or 0, job.get("job_id") or ""))
    drivers = [job for job in jobs if not job.get("submission_id")]
    if drivers and (status := exit_status_in(facts)) is not None:
        last = drivers[-1]
        last.update(status="FAILED" if status else "SUCCEEDED", driver_exit_code=status)
        ends = filter(None, [last.get("end_time"), exit_time_ms_in(facts)])
        last["end_time"] = min(ends, default=ending and ending.time_ms)
        if status:
            last["message"] = f"The command exited with status {status}."
    return [complete("jobs", end_row("jobs", job, ending)) for job in reversed(jobs)]
