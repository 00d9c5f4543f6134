"""Reads the evidence about a run's jobs and its command: how each ended, and what it printed last."""

from __future__ import annotations

import math
import shlex
from collections import defaultdict
from collections.abc import Sequence
from dataclasses import replace

from raykeeper.archive.records import IMPORTED
from raykeeper.diagnose.evidence import excerpts
from raykeeper.diagnose.evidence.excerpts import OUTPUT_TAIL
from raykeeper.diagnose.evidence.model import NOTHING, THE_COMMAND, JobEvidence, Statement
from raykeeper.diagnose.evidence.nodes import NodeEvidenceReader
from raykeeper.diagnose.model import Quote
from raykeeper.diagnose.text.passage import Passage
from raykeeper.history.logdir import LogDirectory
from raykeeper.history.logfile import LogFile
from raykeeper.history.model import Gap
from raykeeper.history.outcomes import (
    RUN_ENDED,
    JobEnd,
    end_by_status,
    end_of_command,
    end_of_job,
    was_ended_by_run,
)
from raykeeper.history.runview import RunView
from raykeeper.history.state.run_state import RunState
from raykeeper.raycompat.logs import failures
from raykeeper.raycompat.logs.layout import COMMAND_ERR, COMMAND_OUT, parse_log_name, starter_of
from raykeeper.raycompat.state.placement import asked_at, unplaced_request
from raykeeper.raycompat.state.schemas import Row
from raykeeper.raycompat.state.tasks import TaskRecord

MOST_JOBS = 50
_NEEDS_NO_WORDS = ("succeeded", "stopped", "running")
# A file's time is coarse, and the two streams of a command are written down one after the other.
_AT_ONCE = 0.1


class JobEvidenceReader:
    """Reads the evidence about each job of a run."""

    def __init__(
        self, view: RunView, directories: Sequence[LogDirectory], state: RunState, nodes: NodeEvidenceReader
    ) -> None:
        self.gaps: list[Gap] = []
        self._view, self._state, self._nodes = view, state, nodes
        self._run = view.key.run
        facts = view.describe().facts
        self._command, self._command_line = end_of_command(facts), facts.get("command", "")
        outputs = [
            log for one in directories for log in one.logs if parse_log_name(log.name).kind == "driver-output"
        ]
        self._outputs = {log.labels.get("submission") or log.name: log for log in outputs}
        self._supervisors = {
            log.labels.get("submission"): log
            for one in directories
            for log in one.logs
            if parse_log_name(log.name).kind == "supervisor"
        }
        self._drivers = {
            log.labels.get("job"): (log, nodes.time_of(one, log.labels.get("started", "")))
            for one in directories
            for log in one.logs
            if parse_log_name(log.name).kind == "core-driver"
        }
        self._tasks: dict[str | None, list[TaskRecord]] = defaultdict(list)
        for task in state.task_briefs():
            self._tasks[task.job_id].append(task)
        self._tasks.pop(None, None)
        self._drivers_of: dict[str, list[str]] = defaultdict(list)
        for job, submission in sorted(state.submissions_by_job().items()):
            self._drivers_of[submission].append(job)

    def jobs(self, asked: str | None) -> list[JobEvidence]:
        """Oldest first. Only the output of the one that is asked about is read, or else of the newest."""
        rows = [self._placed(row) for row in reversed(self._state.rows("jobs").rows)]
        drivers = [row for row in rows if row["submission_id"] is None]
        # Under `run`, one process may start several clusters in turn. Elsewhere a new node may mean new pids.
        hosts = {node.id: node.host for node in self._view.nodes(self._view.places) if self._command_line}

        def process_of(row: Row) -> tuple[str, str]:
            return _pid(row), hosts.get(row["driver_node_id"]) or row["driver_node_id"]

        lives: dict[tuple[str, str], list[Row]] = defaultdict(list)
        for row in filter(_pid, drivers):
            lives[process_of(row)].append(row)
        # A driver may start others, so the command's is the one that left last.
        ending = [row for row in drivers if not _pid(row) or lives[process_of(row)][-1] is row]
        last = max(reversed(ending), key=self._gone_at, default=None)
        jobs = [
            self._job(row, lives[process_of(row)], self._command if row is last else None) for row in rows
        ]
        if self._command and self._command.outcome == "succeeded":
            jobs = _with_retries(jobs, rows)
            if self._command_line.endswith(".py"):  # It has ended them itself, as leaving a `Pool` does.
                jobs = [
                    replace(job, end=JobEnd("stopped")) if job.end.outcome == "interrupted" else job
                    for job in jobs
                ]
        if self._command and not any(job.is_command for job in jobs):
            jobs.append(
                JobEvidence(
                    THE_COMMAND,
                    self._run,
                    None,
                    self._command,
                    command_line=self._command_line,
                    is_command=True,
                )
            )
        wanted = [
            job
            for job in jobs
            if job.end.outcome not in _NEEDS_NO_WORDS and asked in (None, job.id, job.submission)
        ]
        failed = [job for job in wanted if job.end.outcome in ("failed", "interrupted")]
        if len(failed) > MOST_JOBS:
            self.gaps.append(
                Gap("limit", f"Of {len(failed)} failed jobs, only the last {MOST_JOBS} were examined.")
            )
        read, skipped = set(map(id, wanted)), set(map(id, failed[:-MOST_JOBS]))
        return [
            self._with_output(job, jobs) if id(job) in read else job for job in jobs if id(job) not in skipped
        ]

    def _placed(self, row: Row) -> Row:
        """Ray's record of a script may lack its node and its start. Its core log has both."""
        if (known := self._drivers.get(row["job_id"])) is None:
            return row
        log, started = known
        return {
            **row,
            "driver_node_id": row["driver_node_id"] or log.node,
            "driver_info": {"pid": _pid(row) or log.labels.get("pid")},
            "start_time": row["start_time"] or (started and started * 1000),
        }

    def _gone_at(self, row: Row) -> float:
        """One that `run` had to end was left going by the command, and so was not the command."""
        exit, _ = self._nodes.exit_of(row["driver_node_id"], _pid(row), _left(row))
        if exit and self._command and was_ended_by_run(JobEnd("failed", time=exit.time), None, self._command):
            return 0
        return exit.time if exit else _left(row) or math.inf

    def _job(self, row: Row, lives: Sequence[Row], command: JobEnd | None) -> JobEvidence:
        """`lives` are the jobs that its process has been, one for each `ray.init`."""
        name, pid = row["submission_id"] or row["job_id"], _pid(row)
        is_last_life = not lives or lives[-1] is row or row["submission_id"] is not None
        left = _left(row)
        # A Ray Client's driver is a server of Ray's, whose end says nothing of the user's program.
        has_exited = is_last_life and failures.CLIENT_SERVER not in (row["entrypoint"] or "")
        exit, _ = self._nodes.exit_of(row["driver_node_id"], pid, left) if has_exited else (None, 0)
        seen = end_by_status(exit.status, exit.time) if exit and exit.status is not None else None
        end = end_of_job(row, seen, command) if is_last_life else JobEnd("succeeded")
        if end.outcome == "cut off" and self._logs_just_stop():
            end = JobEnd("unknown")
        if self._command and was_ended_by_run(end, left if row["submission_id"] else None, self._command):
            end, command = JobEnd("cut off"), None
        earlier = [one["job_id"] for one in lives[:-1] if is_last_life and not row["submission_id"]]
        earlier += [job for job in self._drivers_of.get(row["submission_id"], ()) if job != row["job_id"]]
        return JobEvidence(
            name=f"job {name}",
            ref=f"{shlex.quote(name)} --in {self._run}" if row["submission_id"] else self._run,
            id=row["job_id"],
            end=end,
            start=((lives[0] if earlier and not row["submission_id"] else row)["start_time"] or 0) / 1000
            or None,
            left=left,
            submission=row["submission_id"],
            earlier=tuple(earlier),
            message=Passage.of("state/jobs", failures.own_words(row["message"] or "") + "\n", None)
            if row["submission_id"]
            and end.outcome == "failed"
            and not failures.is_an_exit(row["message"] or "")
            else NOTHING,
            last_call=_last_call(self._tasks.get(row["job_id"], [])),
            node=row["driver_node_id"],
            exit=exit,
            command_line=self._command_line if command else row["entrypoint"] or "",
            is_command=command is not None and (command.status == 0) == (end.status == 0),
            owns_ray=not row["submission_id"] and pid == starter_of(self._run),
        )

    def _logs_just_stop(self) -> bool:
        """That proves nothing about what was going on in them."""
        seals = [place.newest.life.seal for place in self._view.places]
        return all(seal and (seal.early or seal.reason == IMPORTED) for seal in seals)

    def _with_output(self, job: JobEvidence, jobs: Sequence[JobEvidence]) -> JobEvidence:
        if job.submission and job.end == JobEnd("failed"):  # Ray's events give no status.
            said = excerpts.lines_with(
                self._supervisors.get(job.submission), failures.ENTRYPOINT_EXIT, OUTPUT_TAIL, 1
            )
            if said and (status := failures.exit_code_in(said.lines[0].text)):
                job = replace(job, end=end_by_status(status, None))
        log = self._outputs.get(job.submission or COMMAND_ERR)
        job = replace(
            job,
            output=excerpts.tail(log, OUTPUT_TAIL),
            has_output=log is not None,
            wants=self._wants(job),
            unplaced=self._unplaced(job),
            has_trial_results=any(
                task.state == "FINISHED" and failures.is_a_trials_step(task.name or "")
                for task in self._tasks.get(job.id, ())
            ),
        )
        if log is None:
            return job
        # What a driver printed before it exited with 0 did not fail the shell around it.
        outlived = (
            job.exit is not None and job.exit.status == 0 and log.modified < job.exit.time - _AT_ONCE * 3
        )
        job = replace(job, went_on=outlived or (job.last_call or 0) > log.modified + _AT_ONCE)
        return job if job.submission else self._of_the_command(job, jobs, log)

    def _wants(self, job: JobEvidence) -> frozenset[str] | None:
        tasks = self._tasks.get(job.id, [])
        waiting = {task.name: task for task in tasks if not task.worker_id and task.state != "FINISHED"}
        rows = [self._state.task_row(task) for task in waiting.values()]
        return frozenset(name for row in rows for name in row["required_resources"] or ()) if tasks else None

    def _unplaced(self, job: JobEvidence) -> list[Statement]:
        return [
            Statement(text, Quote(f"state/{kind}", None, f"{text}, has no node"), asked_at(row), kind)
            for kind, owner in (("placement_groups", "creator_job_id"), ("actors", "job_id"))
            for row in self._state.rows(kind).rows
            if row[owner] in job.ids and (text := unplaced_request(kind, row))
        ]

    def _of_the_command(self, job: JobEvidence, jobs: Sequence[JobEvidence], stderr: LogFile) -> JobEvidence:
        """All that a command runs shares its streams. Each driver's part begins where it connects."""
        log = self._outputs.get(COMMAND_OUT)
        stdout = excerpts.tail(log, OUTPUT_TAIL) if job.is_command or job is jobs[-1] else NOTHING
        drivers = [one for one in jobs if one.id and not one.submission]
        later = [
            one for one in drivers if (one.start or 0) > (job.start or math.inf) and one.id not in job.ids
        ]
        overlaps = any((one.start or 0) < (job.ended or 0) for one in later) or any(
            (one.start or 0) < (job.start or 0) < (one.ended or 0) and one.id not in job.ids
            for one in drivers
        )
        own = job.output
        if len(drivers) > len(job.ids) and not overlaps:
            starts = [
                n for n, line in enumerate(own.lines) if failures.CONNECTED in line.text and not line.who
            ]
            marks = [0] * (len(drivers) + 1) + starts + [len(own.lines)]
            first, last = marks[-1 - len(later) - max(1, len(job.ids))], marks[-1 - len(later)]
            own = Passage(own.source, own.lines[first:last]) if starts else own
        said_more = log is not None and log.modified > stderr.modified + _AT_ONCE
        # A command that outlived its drivers, and has been silent since, failed of no error of theirs.
        outlived = not job.id and any(stderr.modified < (one.end.time or 0) for one in drivers)
        return replace(
            job,
            output=own,
            stdout=stdout,
            went_on=job.went_on or outlived,
            is_drowned=overlaps or (said_more and not any(line.who for line in stdout.last(1).lines)),
        )


def _last_call(tasks: Sequence[TaskRecord]) -> float | None:
    calls = (task for task in tasks if not task.attempt_number and failures.is_a_drivers_work(task))
    return max((task.creation_time_ms or 0 for task in calls), default=0) / 1000 or None


def _with_retries(jobs: Sequence[JobEvidence], rows: Sequence[Row]) -> list[JobEvidence]:
    """Of a command that succeeded, as `train || train` may."""
    lines = [row["entrypoint"] for row in rows]
    last = {line: job for line, job in zip(lines, jobs, strict=True) if line}
    return [
        replace(job, was_retried=line in last and last[line].end.outcome == "succeeded")
        for line, job in zip(lines, jobs, strict=True)
    ]


def _left(job: Row) -> float | None:
    if job["error_type"] == RUN_ENDED or not job["end_time"]:
        return None
    # Events, which are all that an import may have, are cut to the second.
    return float(job["end_time"] + (0 if job["end_time"] % 1000 else 999)) / 1000


def _pid(job: Row) -> str:
    return str((job["driver_info"] or {}).get("pid") or "")
