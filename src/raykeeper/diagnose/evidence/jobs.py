"""Reads the evidence about a run's jobs and its command: how each ended, and what it printed last."""

from __future__ import annotations

import math
import re
import shlex
from collections import defaultdict
from collections.abc import Sequence
from dataclasses import replace
from itertools import pairwise

from raykeeper.diagnose.evidence import excerpts
from raykeeper.diagnose.evidence.excerpts import OUTPUT_TAIL
from raykeeper.diagnose.evidence.model import NOTHING, THE_COMMAND, JobEvidence, Statement
from raykeeper.diagnose.evidence.nodes import NodeEvidenceReader
from raykeeper.diagnose.model import Quote
from raykeeper.diagnose.text.passage import Passage
from raykeeper.history.jobs import SettledJob
from raykeeper.history.logdir import LogDirectory
from raykeeper.history.logfile import LogFile
from raykeeper.history.model import Gap
from raykeeper.history.outcomes import (
    JobEnd,
    end_by_status,
    end_of_command,
)
from raykeeper.history.runview import RunView
from raykeeper.history.state.run_state import RunState
from raykeeper.raycompat.logs import failures
from raykeeper.raycompat.logs.layout import COMMAND_ERR, COMMAND_OUT, starter_of
from raykeeper.raycompat.state.placement import asked_at, unplaced_request
from raykeeper.raycompat.state.tasks import TaskRecord

MOST_JOBS = 50
_NEEDS_NO_WORDS = ("succeeded", "stopped", "running")
# A file's time is coarse, and the two streams of a command are written down one after the other.
_AT_ONCE = 0.1
_TOP = re.compile(r'\s*File "(?:[^"]*/)?([^"/]+)", line \d+, in (?:<module>|_run_module_as_main)')
_CHAINED = ("another exception occurred:", "the following exception:")


class JobEvidenceReader:
    """Reads the evidence about each job of a run."""

    def __init__(
        self, view: RunView, directories: Sequence[LogDirectory], state: RunState, nodes: NodeEvidenceReader
    ) -> None:
        self.gaps: list[Gap] = []
        self._state = state
        self._run = view.key.run
        facts = view.describe().facts
        self._command, self._command_line = end_of_command(facts), facts.get("command", "")
        outputs = [log for one in directories for log in one.logs if log.kind == "driver-output"]
        self._outputs = {log.labels.get("submission") or log.name: log for log in outputs}
        self._supervisors = {
            log.labels.get("submission"): log
            for one in directories
            for log in one.logs
            if log.kind == "supervisor"
        }
        # Ray's record of a script may lack its start.
        self._starts = {
            log.labels.get("job"): nodes.time_of(one, log.labels.get("started", ""))
            for one in directories
            for log in one.logs
            if log.kind == "core-driver"
        }
        self._entrypoints = {row["job_id"]: row["entrypoint"] for row in state.rows("jobs").rows}
        self._tasks: dict[str | None, list[TaskRecord]] = defaultdict(list)
        for task in state.task_briefs():
            self._tasks[task.job_id].append(task)
        self._tasks.pop(None, None)
        self._drivers_of: dict[str, list[str]] = defaultdict(list)
        for job, submission in sorted(state.submissions_by_job().items()):
            self._drivers_of[submission].append(job)

    def jobs(self, asked: str | None) -> list[JobEvidence]:
        """Oldest first. Only the output of the one that is asked about is read, or else of the newest."""
        jobs = list(map(self._job, reversed(self._state.settled_jobs())))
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

    def _job(self, job: SettledJob) -> JobEvidence:
        row, end, command = job.row, job.end, job.command
        earlier = [one["job_id"] for one in job.earlier]
        earlier += [id for id in self._drivers_of.get(row["submission_id"], ()) if id != row["job_id"]]
        first = job.earlier[0] if job.earlier else row
        return JobEvidence(
            name=f"job {job.name}",
            ref=f"{shlex.quote(job.name)} --in {self._run}" if row["submission_id"] else self._run,
            id=row["job_id"],
            end=end,
            start=(first["start_time"] or 0) / 1000 or self._starts.get(first["job_id"]),
            left=job.left,
            submission=row["submission_id"],
            earlier=tuple(earlier),
            message=Passage.of("state/jobs", failures.own_words(row["message"] or "") + "\n", None)
            if row["submission_id"]
            and end.outcome == "failed"
            and not failures.is_an_exit(row["message"] or "")
            else NOTHING,
            last_call=_last_call(self._tasks.get(row["job_id"], [])),
            was_retried=job.was_retried,
            node=job.node,
            exit=job.exit,
            command_line=self._command_line if command else row["entrypoint"] or "",
            is_command=command is not None and (command.status == 0) == (end.status == 0),
            owns_ray=not row["submission_id"] and job.pid == starter_of(self._run),
        )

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
                n for n, line in enumerate(own.lines) if failures.CONNECTED.search(line.text) and not line.who
            ]
            marks = [0] * (len(drivers) + 1) + starts + [len(own.lines)]
            first, last = marks[-1 - len(later) - max(1, len(job.ids))], marks[-1 - len(later)]
            own = Passage(own.source, own.lines[first:last]) if starts else own
        if job.id and job.end.status == 1:
            own = before_another_programs_error(own, self._entrypoints.get(job.id) or "")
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


def before_another_programs_error(output: Passage, entrypoint: str) -> Passage:
    """The outermost frame of an uncaught error is the program's own file, which tells whose it is."""
    scripts = {word.rpartition("/")[2] for word in entrypoint.split()[:4] if word.endswith(".py")}
    lines, has_its_own = output.lines, False
    for at, (heading, frame) in enumerate(pairwise(lines)):
        if heading.text.startswith("Traceback (") and not heading.who and (top := _TOP.match(frame.text)):
            is_chained = any(line.text.endswith(_CHAINED) for line in lines[max(0, at - 2) : at])
            if top[1] in scripts:
                has_its_own = True
            elif has_its_own and not is_chained:
                return Passage(output.source, lines[:at])
    return output


def _last_call(tasks: Sequence[TaskRecord]) -> float | None:
    calls = (task for task in tasks if not task.attempt_number and failures.is_a_drivers_work(task))
    return max((task.creation_time_ms or 0 for task in calls), default=0) / 1000 or None
