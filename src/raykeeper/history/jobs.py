"""Settles a run's jobs: one row and one end for each, from all that was recorded of them. No I/O."""

from __future__ import annotations

import math
from collections import defaultdict
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, field, replace

from raykeeper.history.outcomes import (
    KILLED,
    NODE_DIED,
    RUN_ENDED,
    Cutoff,
    JobEnd,
    end_by_status,
    end_of_command,
    end_of_job,
    end_row,
    time_in,
    was_ended_by_run,
)
from raykeeper.raycompat.logs.failures import CLIENT_SERVER
from raykeeper.raycompat.state.jobs import fold_jobs
from raykeeper.raycompat.state.schemas import Row, complete, has_ended
from raykeeper.records.witness import ProcessExit

_CLOCK_STEP = 1.0  # An exit can seem this much earlier than its job's start.


@dataclass(frozen=True)
class JobRecords:
    """What summaries and the full state both hold about a run's jobs."""

    accounts: Sequence[Row]  # Ray's rows, the most trusted last.
    drivers: Sequence[Row] = ()  # `job_id`, `node_id` and `pid`, from their logs.
    departures: Sequence[Row] = ()
    nodes: Sequence[Row] = ()
    exits: Mapping[str, Sequence[ProcessExit]] = field(default_factory=dict)  # Of drivers, by node.
    hosts: Mapping[str, str | None] = field(default_factory=dict)  # By node.
    facts: Mapping[str, str] = field(default_factory=dict)
    ending: Cutoff | None = None


@dataclass(frozen=True)
class SettledJob:
    """A job and how it ended. `row` says that in Ray's words, as far as they can."""

    row: Row
    end: JobEnd
    pid: str = ""
    node: str | None = None
    exit: ProcessExit | None = None
    earlier: Sequence[Row] = ()  # The jobs that its process was before a `ray.shutdown`.
    command: JobEnd | None = None  # That of `run`, if this was its last driver.
    was_retried: bool = False  # The command of `run` ran it again, with success.

    @property
    def name(self) -> str:
        return str(self.row["submission_id"] or self.row["job_id"])

    @property
    def left(self) -> float | None:
        """When it left Ray, at the latest."""
        if self.row["error_type"] == RUN_ENDED or not (end := self.row["end_time"]):
            return None
        # Events, which are all that an import may have, are cut to the second.
        return float(end + (0 if end % 1000 else 999)) / 1000


def is_open_driver(job: Row) -> bool:
    """Whether it is a driver of no submission, with no end on record."""
    return not job.get("submission_id") and not has_ended("jobs", job)


def node_deaths_by_job(drivers: Iterable[Row], nodes: Iterable[Row]) -> dict[str, int]:
    """When Ray marked the node of each job's driver dead."""
    ends = {node.get("node_id"): node.get("end_time_ms") for node in nodes if node.get("state") == "DEAD"}
    return {
        one["job_id"]: end
        for one in drivers
        if one.get("job_id") and one.get("node_id") and (end := ends.get(one["node_id"]))
    }


def may_have_died_with_its_node(job: Row, deaths: Mapping[str, int]) -> bool:
    """The GCS ends a dead node's jobs just after the node, by the same clock, and calls them a success."""
    death = deaths.get(job.get("job_id") or "")
    return bool(death and not job.get("submission_id") and (job.get("end_time") or death) >= death)


def settle_jobs(records: JobRecords) -> list[SettledJob]:
    """Newest first."""
    logged = {one.get("job_id"): one for one in records.drivers}
    jobs = [_placed(row, logged.get(row["job_id"], {}), records) for row in _as_ray_left_them(records)]
    command = end_of_command(records.facts)
    lives: dict[object, list[SettledJob]] = defaultdict(list)
    for job in jobs:
        lives[_process_of(job, records)].append(job)

    def gone_at(job: SettledJob) -> float:
        """One that `run` had to end was left going by the command, and so was not the command."""
        if job.exit and command and was_ended_by_run(JobEnd("failed", time=job.exit.time), None, command):
            return 0
        return job.exit.time if job.exit else job.left or math.inf

    # A driver may start others, so the command's is the one that left last.
    ending = [
        job for job in jobs if not job.row["submission_id"] and lives[_process_of(job, records)][-1] is job
    ]
    last = max(reversed(ending), key=gone_at, default=None)
    settled = []
    for job in jobs:
        *before, newest = lives[_process_of(job, records)]
        if newest is job:
            own = replace(job, earlier=[one.row for one in before], command=command if job is last else None)
            settled.append(_ended(own, command, records))
        else:
            settled.append(_in_rays_words(replace(job, end=JobEnd("succeeded"), exit=None), records))
    return (_with_retries(settled) if command and command.outcome == "succeeded" else settled)[::-1]


def _as_ray_left_them(records: JobRecords) -> list[Row]:
    """Oldest first. To Ray a driver that has exited has succeeded."""
    jobs = fold_jobs(records.accounts)
    jobs.sort(key=lambda job: (job.get("start_time") or 0, job.get("job_id") or ""))
    left = {row.get("job_id"): row.get("end_time") for row in records.departures}
    deaths = node_deaths_by_job(records.drivers, records.nodes)
    for job in jobs:
        if job.get("job_id") and job["job_id"] in left:
            job.update(
                {"status": "SUCCEEDED", "end_time": left[job["job_id"]]} if is_open_driver(job) else {}
            )
        elif may_have_died_with_its_node(job, deaths):
            job.update(end_row("jobs", job | {"status": "RUNNING"}, Cutoff(deaths[job["job_id"]], NODE_DIED)))
    return [complete("jobs", end_row("jobs", job, records.ending)) for job in jobs]


def _placed(row: Row, logged: Row, records: JobRecords) -> SettledJob:
    """Ray's record of a script may lack its node and its pid. Its core log has both."""
    pid = str((row["driver_info"] or {}).get("pid") or logged.get("pid") or "")
    job = SettledJob(row, JobEnd("unknown"), pid, row["driver_node_id"] or logged.get("node_id"))
    # A Ray Client's driver is a server of Ray's, whose end says nothing of the user's program.
    if not pid or CLIENT_SERVER in (row["entrypoint"] or ""):
        return job
    began = (row["start_time"] or 0) / 1000 - _CLOCK_STEP
    exits = [one for one in records.exits.get(job.node or "", ()) if str(one.pid) == pid and one.time > began]
    return replace(job, exit=min(exits, key=lambda one: abs(one.time - (job.left or began)), default=None))


def _process_of(job: SettledJob, records: JobRecords) -> object:
    """Under `run`, one process may start several clusters in turn. Elsewhere a new node may mean new pids."""
    if job.row["submission_id"] or not job.pid:
        return id(job)
    return job.pid, ("command" in records.facts and records.hosts.get(job.node or "")) or job.node


def _ended(job: SettledJob, command: JobEnd | None, records: JobRecords) -> SettledJob:
    exit = job.exit
    seen = end_by_status(exit.status, exit.time) if exit and exit.status is not None else None
    end = end_of_job(job.row, seen, job.command)
    if end.outcome == "cut off" and records.ending and records.ending.just_stops:
        end = JobEnd("unknown")
    if command and end.outcome in ("failed", "interrupted") and not job.row["submission_id"]:
        if command.told and not end.told and (end.time or 0) >= (command.told_at or math.inf):
            # It ran beside the command, and the signal or the clearing up that followed has reached it.
            end = replace(end, outcome="interrupted", told=command.told, told_at=command.told_at)
        elif (
            end.outcome == "interrupted"
            and command.status == 0
            and records.facts.get("command", "").endswith(".py")
        ):
            end = JobEnd("stopped")  # The program has ended it itself, as leaving a `Pool` does.
    if command and was_ended_by_run(end, job.left if job.row["submission_id"] else None, command):
        return _in_rays_words(replace(job, end=JobEnd("cut off"), command=None), records)
    return _in_rays_words(replace(job, end=end), records)


def _in_rays_words(job: SettledJob, records: JobRecords) -> SettledJob:
    """Of a driver we may know what Ray does not: how it exited."""
    row, end = dict(job.row), job.end
    if end.outcome == "unknown" and row["error_type"] == RUN_ENDED:
        row["status"] = "STOPPED"  # The one end of Ray's that claims neither success nor failure.
    elif row["submission_id"] and row["error_type"] != RUN_ENDED:
        return job
    elif end.outcome == "cut off" and row["error_type"] != RUN_ENDED:
        row.update(status="FAILED", error_type=RUN_ENDED, message="The command ended while this was going.")
    elif end.outcome == "succeeded" or end.status is not None:
        left = None if row["error_type"] == RUN_ENDED else row["end_time"]
        ends = filter(None, [left, end.time and round(end.time * 1000)])
        row.update(
            status="FAILED" if end.status else "SUCCEEDED",
            error_type=None,
            start_time=row["start_time"]
            or (round(job.exit.began * 1000) if job.exit and job.exit.began else None),
            driver_exit_code=end.shell_status,
            end_time=min(ends, default=row["end_time"]),
            message=f"It exited with status {end.shell_status}." if end.status else None,
        )
    elif row["status"] == "SUCCEEDED" and _went_with_run(row, records.facts):
        row.update(status="FAILED", message="It was ended when `raykeeper run` was killed.")
    return replace(job, row=row)


def _went_with_run(row: Row, facts: Mapping[str, str]) -> bool:
    """A signal to the whole job ends its drivers a moment before the keeper learns of it."""
    killed_at = time_in(facts, "signal_time") if facts.get("ended") == KILLED else None
    return (row["end_time"] or 0) / 1000 > (killed_at or math.inf) - 0.5


def _with_retries(jobs: Sequence[SettledJob]) -> list[SettledJob]:
    """Of a command that succeeded, as `train || train` may."""
    last = {job.row["entrypoint"]: job.end.outcome for job in jobs if job.row["entrypoint"]}
    return [replace(job, was_retried=last.get(job.row["entrypoint"]) == "succeeded") for job in jobs]
