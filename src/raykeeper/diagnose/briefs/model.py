"""The brief of a run or a job, and the one decision of its outcome. No I/O."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Literal, get_args

import msgspec

from raykeeper.history.jobs import SettledJob
from raykeeper.history.model import Run
from raykeeper.history.outcomes import NOT_STARTED, end_of_command
from raykeeper.raycompat.state.schemas import Row

Outcome = Literal["failed", "interrupted", "unknown", "running", "succeeded"]
OUTCOMES: tuple[Outcome, ...] = get_args(Outcome)  # Worst first.
THE_RUN = ""  # Stands for the run among the names of its jobs.
_ASKED_FOR = ("interrupted", "node-stopped", "idle-scale-down", "slurm-cancelled", "slurm-time-limit")
_WITHOUT_A_CAUSE = {
    "stopped": "It was stopped on request.",
    "cut off": "It was still going when its cluster or node ended.",
    "unknown": "How it ended is not on record.",
}


class BriefCause(msgspec.Struct, frozen=True, omit_defaults=True):
    """What a list needs of a finding."""

    id: str
    summary: str
    likeness: str = ""  # What failures of one cause must also share to be counted together.
    host: str | None = None
    is_fatal: bool = False
    is_certain: bool = False
    is_of_a_node: bool = False


Causes = Mapping[str, BriefCause]  # By the name of a job, or THE_RUN.


@dataclass(frozen=True)
class Brief:
    """How a run or a job has ended, or that it has not."""

    outcome: Outcome
    duration: float | None
    cause: BriefCause | None = None
    note: str | None = None  # What is known without a cause.
    hosts: tuple[str, ...] = ()  # Those that it could have failed on.

    @property
    def summary(self) -> str | None:
        return self.cause.summary if self.cause else self.note

    def as_json(self) -> dict[str, object]:
        cause = self.cause and self.cause.id
        return {"outcome": self.outcome, "cause": cause, "summary": self.summary, "duration": self.duration}


@dataclass(frozen=True)
class JobBrief:
    """A job's row and its brief."""

    cluster: str
    run: str
    row: Row
    brief: Brief
    time: float  # When it was last known to be going.


@dataclass(frozen=True)
class RunBrief:
    """A run, its brief, and those of its jobs, newest first."""

    run: Run
    brief: Brief
    jobs: Sequence[JobBrief]


def needs_causes(run: Run, jobs: Sequence[SettledJob]) -> bool:
    brief = brief_run(run, jobs, (), {}, run.last_seen)
    return bool({brief.brief.outcome, *(job.brief.outcome for job in brief.jobs)} - {"running", "succeeded"})


def brief_run(
    run: Run, jobs: Sequence[SettledJob], hosts: tuple[str, ...], causes: Causes, now: float
) -> RunBrief:
    briefs = [_brief_job(run, job, hosts, causes.get(job.name), now) for job in jobs]
    counting = [one.brief for job, one in zip(jobs, briefs, strict=True) if not job.was_retried]
    outcome, note = _outcome_of_run(run, counting, cause := causes.get(THE_RUN))
    if outcome in ("running", "succeeded"):
        cause = None
    elif worst := next((one for one in counting if one.outcome == outcome), None):
        cause, note = cause if cause and cause.is_fatal else worst.cause or cause, note or worst.note
    duration = max(0.0, (now if outcome == "running" else run.last_seen) - run.started)
    return RunBrief(run, Brief(outcome, duration, cause, note, hosts), briefs)


def _outcome_of_run(run: Run, jobs: Sequence[Brief], cause: BriefCause | None) -> tuple[Outcome, str | None]:
    outcomes = {job.outcome for job in jobs}
    if command := end_of_command(run.facts):
        if command.outcome == "succeeded":  # As `train.py | tee log` does, whatever became of train.py.
            return "failed" if "failed" in outcomes else "succeeded", None
        is_failure = command.outcome == "failed" or "stall_timeout" in run.facts
        note = run.facts.get("ended") or f"The command exited with status {command.shell_status}."
        return "failed" if is_failure else "interrupted", note
    if run.facts.get("ended") == NOT_STARTED:
        return "failed", f"{NOT_STARTED}."
    if run.state == "live":
        return "running", None
    if "failed" in outcomes or (not jobs and _is_proven_failure(cause)):
        return "failed", None
    if run.state == "silent":
        return "unknown", "Its machine died, or is cut off from the archive."
    if not jobs or "command" in run.facts:
        return "unknown", "No job is on record." if not jobs else _WITHOUT_A_CAUSE["unknown"]
    return min(outcomes, key=OUTCOMES.index), None


def _brief_job(
    run: Run, job: SettledJob, hosts: tuple[str, ...], cause: BriefCause | None, now: float
) -> JobBrief:
    row, outcome = job.row, _outcome_of_job(run, job, cause)
    ended = now if outcome == "running" else (row["end_time"] or 0) / 1000
    duration = max(0.0, ended - row["start_time"] / 1000) if row["start_time"] and ended else None
    if outcome in ("running", "succeeded"):
        brief = Brief(outcome, duration, hosts=hosts)
    else:
        said = (row["message"] or "").strip().partition("\n")[0] or None
        brief = Brief(outcome, duration, cause, _WITHOUT_A_CAUSE.get(job.end.outcome, said), hosts)
    return JobBrief(run.cluster, run.id, row, brief, ended or run.last_seen)


def _outcome_of_job(run: Run, job: SettledJob, cause: BriefCause | None) -> Outcome:
    """Only its cause tells whether a job that was cut off was meant to be."""
    match job.end.outcome:
        case "stopped":
            return "interrupted"
        case "interrupted":
            return "failed" if job.end.told and "stall_timeout" in run.facts else "interrupted"
        case "cut off" | "unknown" if _is_proven_failure(cause):
            return "failed"
        case "cut off" if run.state == "silent":
            return "unknown"
        case "cut off":
            return "failed" if cause and cause.is_fatal and cause.id not in _ASKED_FOR else "interrupted"
        case outcome:
            return outcome


def _is_proven_failure(cause: BriefCause | None) -> bool:
    return cause is not None and cause.is_fatal and cause.is_certain and cause.id not in _ASKED_FOR
