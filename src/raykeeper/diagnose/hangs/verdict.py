"""Judges each job that stood still, and puts that among the run's other findings. No I/O."""

from __future__ import annotations

import math
from collections.abc import Callable, Sequence
from dataclasses import replace
from datetime import datetime
from typing import Any

from raykeeper.diagnose.hangs.model import Standstill
from raykeeper.diagnose.hangs.resources import find_unplaced
from raykeeper.diagnose.hangs.waits import find_absent_rank, find_blocked_call, find_cycle
from raykeeper.diagnose.model import Finding, least
from raykeeper.diagnose.rules import CAUSES
from raykeeper.wording import duration_text

# How a job that hangs comes to its end.
_ENDED_BY = {
    "interrupted": "An interrupt",
    "slurm-time-limit": "Slurm's time limit",
    "slurm-cancelled": "`scancel`",
    "k8s-deadline": "Its deadline",
    "torch-distributed-timeout": "PyTorch's timeout",
    "nccl-error": "NCCL's timeout",
    "engine-stall": "The engine's timeout",
    "hang": "A timeout",
    "unschedulable": "A timeout",
}
_TIMED_OUT: dict[str, Any] = {
    "summary": "`raykeeper run --stall-timeout` ended the command with SIGTERM, since a job was stuck.",
    "fix": "If it was only slow, give `--stall-timeout` a longer time.",
    "evidence": (),
    "to_settle": None,
}
_RETOLD = ("hang", "unschedulable")


def judge(job: Standstill) -> Finding | None:
    found = find_cycle(job) or find_unplaced(job) or find_absent_rank(job) or find_blocked_call(job)
    if found is None or (job.is_brief and not (found.cycle and found.certainty == "certain")):
        return None
    since = found.time or job.time
    if not job.has_progress:  # One thread may have stood still long before the rest of the job did.
        since = max(since, job.last_progress or 0)
    found = replace(found, time=since, stuck_since=found.stuck_since and since, driver_pid=job.driver_pid)
    lasted = duration_text(max(job.until, job.time) - since, 2)
    lasted += f", since {datetime.fromtimestamp(since):%H:%M:%S}"
    more = f"raykeeper stacks {job.ref}"
    return replace(
        found, summary=f"{found.summary} It has been so for {lasted}.", jobs=tuple(job.ids), more=more
    )


def with_hangs(
    findings: Sequence[Finding], jobs: Sequence[Standstill], wanted: Callable[[Finding], bool]
) -> list[Finding]:
    """A hang goes before what ended its job, unless it is only possible, and after what may have begun it."""
    ranked = list(findings)
    if any(job.was_timed_out for job in jobs):
        ends = [one for one in ranked if one.cause == "interrupted"]
        ranked = [one for one in ranked if one not in ends[1:]]
        every = {"jobs": tuple(dict.fromkeys(id for one in ends for id in one.jobs)), **_TIMED_OUT}
        ranked = [replace(one, **every) if one in ends else one for one in ranked]
    for job in reversed(jobs):
        if (found := judge(job)) is None or not wanted(found):
            continue
        its = [one for one in ranked if not set(one.jobs).isdisjoint(job.ids) or not one.jobs]
        end = next((one for one in its if one.outcome == "fatal" and one.jobs), None)
        was_killed = end is not None and end.cause == "worker-killed" and not end.workers
        # A driver that gets SIGTERM may exit with 1, and say nothing.
        was_killed |= end is not None and end.cause == "unknown" and job.until - job.time < job.stall_seconds
        if job.has_failed and end and end.cause not in _ENDED_BY and end.level != "node" and not was_killed:
            continue  # It got going again, and failed of something else.
        since = found.time or 0
        if job.has_ended:
            summary = found.summary.replace(" It has been so for ", " It had been so for ")
            found = replace(found, summary=summary)
        if found.certainty == "possible" and not (job.was_timed_out and found.stuck_since):
            ranked.insert(sum(one.outcome == "fatal" or one.cause in _RETOLD for one in ranked), found)
            continue
        ending = "interrupted" if end and end.cause in _RETOLD and job.was_interrupted else end and end.cause
        ender = "`--stall-timeout`" if job.was_timed_out else _ENDED_BY.get(ending or "")
        if ender := "A signal" if was_killed and not ender and ending != "unknown" else ender:
            found = replace(found, summary=f"{found.summary} {ender} then ended it.")
        found = replace(found, outcome="fatal" if job.has_ended else "unknown")
        causes = [
            one
            for one in its
            if (one.outcome != "recovered" or not set(found.workers[:1]).isdisjoint(one.workers))
            and one.cause not in _ENDED_BY
            and not (was_killed and one is end)
            and -job.stall_seconds < (one.time or math.inf) - since < job.stall_seconds / 2
        ]
        retold = [one for one in its if one.cause in _RETOLD and (one.jobs or one.cause == found.cause)]
        rest = [one for one in ranked if one not in causes and one not in retold]
        ranked = [*(_as_a_cause(one, found) for one in causes), found, *rest]
    return ranked


def _as_a_cause(one: Finding, hang: Finding) -> Finding:
    """The job did not get past an error of the worker that it then waited for."""
    if one.outcome != "recovered":
        return one
    return replace(
        one, outcome=hang.outcome, certainty=least(one.certainty, "likely"), fix=CAUSES[one.cause].fix
    )
