"""Works out how a job or a command ended, and ends what was still going when its run or node did. No I/O."""

from __future__ import annotations

import re
import signal
from collections.abc import Mapping
from dataclasses import dataclass, replace
from typing import Literal, NamedTuple

from raykeeper.archive.records import IMPORTED
from raykeeper.history.model import State
from raykeeper.raycompat.state.schemas import SCHEMAS, Row, has_ended

# The error type of a job or task that we ended, which Ray never uses.
RUN_ENDED = "RUN_ENDED"
NODE_DIED = "Its node died while this was still going."  # Its message, if the rest of the cluster went on.
NODE_LEFT = "Its node was stopped while this was still going."
# "stopped" was asked for, as by `ray job stop`. "cut off" was still going when its cluster ended.
Outcome = Literal["running", "succeeded", "stopped", "interrupted", "failed", "cut off", "unknown"]

# The values of the fact `ended`, which a run has if its command gave no status.
NOT_STARTED = "Ray did not start"
ABANDONED = "interrupted before the command started"
KILLED = "raykeeper was killed"

INTERRUPTS = (signal.SIGINT, signal.SIGTERM, signal.SIGHUP)
_BY_RAYS_STATUS: dict[str, Outcome] = {"SUCCEEDED": "succeeded", "STOPPED": "stopped", "FAILED": "failed"}
_SECONDS = re.compile(r"[0-9]{1,11}\.[0-9]{3}")
# A command that fails later than this after a signal has outlived it.
_LONGEST_FAREWELL = 300.0
_SHELLS_OFFSET = 128
# `run` waits this long before it ends them. A witness notes an exit sooner than that.
_LINGER = 0.5


@dataclass(frozen=True)
class JobEnd:
    """How a job or a command ended."""

    outcome: Outcome
    status: int | None = None  # Negative for a signal.
    time: float | None = None  # Of the process's exit. It may have left Ray before.
    told: signal.Signals | None = None  # The signal that `run` received and passed on.
    told_at: float | None = None
    outer: int | None = None  # The status of the command around its driver, where that is another.
    with_its_node: bool = False  # It was cut off by the end of its node, not of its cluster.

    @property
    def shell_status(self) -> int | None:
        return self.status if self.status is None or self.status >= 0 else _SHELLS_OFFSET - self.status

    @property
    def signal(self) -> int | None:
        """The one that it died of, also where only a shell's 128 + N tells of that."""
        number = (self.shell_status or 0) - _SHELLS_OFFSET
        return number if 0 < number < signal.SIGRTMIN else None


def time_in(facts: Mapping[str, str], name: str) -> float | None:
    text = facts.get(name, "")
    return float(text) if _SECONDS.fullmatch(text) else None


def end_of_command(facts: Mapping[str, str]) -> JobEnd | None:
    """From a run's facts. None unless `run` saw its command end, or was stopped itself."""
    told = signal.Signals.__members__.get(facts.get("signal", ""))
    told_at, ended = time_in(facts, "signal_time"), time_in(facts, "exit_time")
    text = facts.get("exit_status", "")
    if not (text.isdecimal() and len(text) <= len("255")):
        is_over = facts.get("ended") in (ABANDONED, KILLED)
        return JobEnd("interrupted", None, told_at, told, told_at) if is_over else None
    status = int(text)
    if "exit_signal" in facts and status > _SHELLS_OFFSET:
        status = _SHELLS_OFFSET - status
    end = end_by_status(status, ended)
    is_recent = told and (ended or 0) - (told_at or 0) < _LONGEST_FAREWELL
    if status and (is_recent or end.outcome == "interrupted"):
        return replace(end, outcome="interrupted", told=told, told_at=told_at)
    return end


def end_by_status(status: int, time: float | None) -> JobEnd:
    end = JobEnd("failed" if status else "succeeded", status, time)
    # Ray's handler turns a driver's SIGTERM into an exit with the signal's number.
    return (
        replace(end, outcome="interrupted") if end.signal in INTERRUPTS or status == signal.SIGTERM else end
    )


def end_of_job(job: Row, seen: JobEnd | None = None, command: JobEnd | None = None) -> JobEnd:
    """`seen` is its driver's exit, if witnessed. `command` is that of `run`, if this was its last driver."""
    if job["submission_id"] is not None:
        return _end_of_submission(job, seen)
    # A shell around the driver has a status of its own: that of `tee`, or of a later step.
    if command and (seen is None or (seen.status and command.status != 0)):
        if seen is None:
            return command
        return replace(command, status=seen.status) if command.told else _within(seen, command.status)
    if seen:
        return seen
    if job["error_type"] == RUN_ENDED:
        return JobEnd("cut off", with_its_node=job.get("message") == NODE_DIED)
    # Ray calls every driver that has gone a success.
    return JobEnd("unknown" if job["status"] in _BY_RAYS_STATUS else "running")


def _within(driver: JobEnd, outer: int | None) -> JobEnd:
    return driver if outer in (driver.status, driver.shell_status) else replace(driver, outer=outer)


def was_ended_by_run(end: JobEnd, left: float | None, command: JobEnd) -> bool:
    """Whether `run` ended a job, as it ends all that its command leaves going."""
    if end.outcome not in ("failed", "interrupted") or command.time is None or command.told:
        return False
    return (end.time or left or 0) > command.time + _LINGER


def _end_of_submission(job: Row, seen: JobEnd | None) -> JobEnd:
    if job["error_type"] == RUN_ENDED:
        return seen if seen and seen.signal is None else JobEnd("cut off")
    outcome = _BY_RAYS_STATUS.get(job["status"], "running")
    if outcome != "failed":
        return JobEnd(outcome)
    if seen and seen.status:
        return _within(seen, job["driver_exit_code"])
    return end_by_status(job["driver_exit_code"], None) if job["driver_exit_code"] else JobEnd(outcome)


class Cutoff(NamedTuple):
    """When and why a run or a node ended, for whatever was still going in it."""

    time_ms: int
    reason: str
    just_stops: bool = False  # Only the record ends there, which proves nothing about what was going on.


def cutoff_of(state: State, last_seen: float, *, seal: str | None, early: bool) -> Cutoff | None:
    if state == "live":
        return None
    if state == "silent":
        reason = "Its cluster went silent while this was still going. The machine died, or was cut off."
    elif early or seal == IMPORTED:
        reason = "The record of its cluster stops while this was still going. How it ended is not known."
        return Cutoff(int(last_seen * 1000), reason, just_stops=True)
    else:
        reason = "Its cluster ended while this was still going."
    return Cutoff(int(last_seen * 1000), reason)


def end_row(kind: str, row: Row, ending: Cutoff | None) -> Row:
    if ending is None or has_ended(kind, row):
        return row
    return {**row, **SCHEMAS[kind].cut_off(ending.time_ms, ending.reason, RUN_ENDED)}
