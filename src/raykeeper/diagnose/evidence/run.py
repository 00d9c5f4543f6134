"""Reads a run's evidence from the archive."""

from __future__ import annotations

import re
from collections import defaultdict
from collections.abc import Callable, Collection, Mapping, Sequence
from dataclasses import replace
from typing import TypeVar

from raykeeper.diagnose.evidence import excerpts
from raykeeper.diagnose.evidence.excerpts import DAEMON_TAIL, OUTPUT_TAIL
from raykeeper.diagnose.evidence.jobs import MOST_JOBS, JobEvidenceReader
from raykeeper.diagnose.evidence.logged_failures import logged_failures
from raykeeper.diagnose.evidence.model import JobEvidence, RunEvidence, Statement, TaskFailure, WorkerEvidence
from raykeeper.diagnose.evidence.nodes import NodeEvidenceReader
from raykeeper.diagnose.evidence.pods import with_pods
from raykeeper.diagnose.hangs.evidence import StandstillReader
from raykeeper.diagnose.hangs.flight_recorder import JobTraces, read_traces
from raykeeper.diagnose.hangs.model import Standstill
from raykeeper.diagnose.model import Finding, Quote
from raykeeper.diagnose.text.passage import Passage, shorten
from raykeeper.diagnose.usage.evidence import UsageEvidenceReader
from raykeeper.history.model import Gap
from raykeeper.history.names import RunNames
from raykeeper.history.outcomes import RUN_ENDED
from raykeeper.history.overview import DirectorySummary
from raykeeper.history.runview import RunView
from raykeeper.history.state.run_state import RunState
from raykeeper.raycompat.logs import failures
from raykeeper.raycompat.state.schemas import Row
from raykeeper.raycompat.state.tasks import TaskRecord

MOST_WORKERS, MOST_TASKS, MOST_ERRORS = 200, 5000, 50
_MOST_COMPLAINTS = 50
_MARKER = re.compile(rb"^:(?:task|actor)_name:", re.MULTILINE)
_T = TypeVar("_T")


class RunEvidenceReader:
    """Reads all the evidence about one run."""

    def __init__(self, view: RunView, wanted: Callable[[DirectorySummary], bool] | None = None) -> None:
        """`wanted` narrows it to some of the run's directories."""
        self.gaps: list[Gap] = []
        self._view = view
        self._state = RunState(view, wanted) if wanted else view.state()
        self._directories = view.open(list(filter(wanted, view.places)))
        self._events = self._state.events()
        self._names = RunNames(self._directories, self._state)
        self._nodes = NodeEvidenceReader(view, self._directories, self._state, self._events)
        self.gaps += [gap for one in self._directories for gap in one.gaps()]

    def gather(self, job: str | None = None) -> RunEvidence:
        """With the id of a job or submission, the limits are spent on that one."""
        run = self._view.describe()
        nodes = list(self._nodes.nodes())
        job_gatherer = JobEvidenceReader(self._view, self._directories, self._state, self._nodes)
        jobs = job_gatherer.jobs(job)
        self.gaps += [*self._nodes.gaps, *job_gatherer.gaps]
        asked = [one for one in jobs if job and job in (one.id, one.submission)]
        # A submission may have run drivers that Ray does not tie to it.
        others = {
            other.id
            for one in asked
            for other in jobs
            if other.id and (other.submission or not one.submission)
        } - {id for one in asked for id in one.ids}
        tasks = [
            task
            for task in self._state.task_briefs()
            if task.state == "FAILED" and task.error_type != RUN_ENDED and task.job_id not in others
        ]
        kills = [event for event in self._events if failures.is_memory_kill(event)]
        workers = self._workers(tasks, jobs, others)
        unsettled = [
            one for one in jobs if job in (None, one.id, one.submission) and one.end.outcome != "succeeded"
        ]
        ids = {id for one in unsettled[-MOST_JOBS:] for id in one.ids}
        evidence = RunEvidence(
            run=run.id,
            nodes=nodes,
            workers=workers,
            tasks=[
                *self._task_failures(tasks),
                *logged_failures(run.id, self._directories, self._nodes, ids, tasks, workers),
            ],
            jobs=jobs,
            memory_kills=[
                (event["node_id"], self._nodes.said(event))
                for event in self._both_ends("kills for memory", kills, MOST_WORKERS)
            ],
            scheduling=self._scheduling(),
            arrivals=[
                (row["start_time_ms"] / 1000, row["resources_total"])
                for row in self._state.rows("nodes").rows
                if row["start_time_ms"] and row["resources_total"]
            ],
            promotions=self._nodes.promotions(),
            failed_starts=list(self._nodes.failed_starts()),
            facts=run.facts,
            homes=self._homes(),
            departures={
                row["worker_id"][:8]: row["end_time_ms"] / 1000
                for row in self._state.rows("workers").rows
                if row["worker_type"] == "DRIVER" and row["exit_type"] and row["end_time_ms"]
            },
            dismissals={
                row["worker_id"]: row["exit_detail"]
                for row in self._state.rows("workers").rows
                if row["exit_detail"] and (row["exit_type"] or "").startswith("INTENDED")
            },
        )
        evidence, gaps = with_pods(evidence, self._view, self._directories, self._state)
        self.gaps += [*gaps, *self._state.gaps_in_events()]
        self.gaps += [Gap("damage", text) for text in self._state.damage()]
        return evidence

    def standstills(self, jobs: Sequence[JobEvidence], facts: Mapping[str, str]) -> list[Standstill]:
        reader = StandstillReader(self._directories, self._state, facts)
        found = reader.standstills(jobs)
        self.gaps += reader.gaps
        return found

    def flight_traces(self, jobs: Sequence[JobEvidence]) -> list[JobTraces]:
        found, gaps = read_traces(self._directories, jobs)
        self.gaps += gaps
        return found

    def usage(self) -> UsageEvidenceReader:
        return UsageEvidenceReader(self._view, self._directories, self._names)

    def with_names(self, found: Finding) -> Finding:
        """With what people call its worker. Where an error names only a rank, also with that rank's node."""
        if found.level == "node":
            return found
        if found.names:
            found = replace(found, node=self._node_of(found.names[0], found.jobs) or found.node)
        elif found.workers and (known := self._names.by_worker.get(found.workers[0])):
            found = replace(found, names=tuple(dict.fromkeys(known.labels)))
        if not found.names:
            return found
        if re.search(rf"(?i)(?<!\w){re.escape(found.names[0].removeprefix('actor '))}(?!\w)", found.summary):
            return found
        lead = "That was" if found.count == 1 else "One of them was"
        return replace(found, summary=f"{found.summary} {lead} {found.names[0]}.")

    def _node_of(self, name: str, jobs: Sequence[str]) -> str | None:
        """Of the last worker that had that name."""
        workers = self._names.workers_called(name)
        logs = [log for one in self._directories for log in one.logs if log.labels.get("worker") in workers]
        own = [log for log in logs if log.labels.get("job") in jobs] or logs
        return max(own, key=lambda log: log.modified).node if own else None

    def _both_ends(self, what: str, items: Sequence[_T], most: int) -> Sequence[_T]:
        """The first failures show how trouble began, and the last are those that ended the job."""
        if len(items) <= most:
            return items
        self.gaps.append(Gap("limit", f"Of {len(items)} {what}, only {most} were examined."))
        return [*items[: most // 2], *items[-(most // 2) :]]

    def _homes(self) -> dict[str, str]:
        logs = [log for directory in self._directories for log in directory.logs]
        return {
            log.labels[key]: log.node
            for log in sorted(logs, key=lambda log: log.modified)
            for key in ("worker", "actor")
            if log.node and key in log.labels
        }

    def _task_failures(self, failed: Sequence[TaskRecord]) -> list[TaskFailure]:
        if not failed:
            return []
        finished = {task.task_id for task in self._state.task_briefs() if task.state == "FINISHED"}
        groups: dict[tuple[object, ...], list[Row]] = defaultdict(list)
        for task in self._both_ends("failed tasks", failed[::-1], MOST_TASKS):
            row = self._state.task_row(task)
            message = row["error_message"] or ""
            if failures.is_intended(message) or (task.name or "").startswith(failures.SUPERVISOR):
                continue
            has_died = task.error_type in failures.DEATHS
            how = (
                (task.node_id, task.worker_id, task.actor_id) if has_died else failures.kind_of_error(message)
            )
            groups[task.name, task.error_type, task.job_id, task.task_id in finished, how].append(row)
        deaths = [rows for rows in groups.values() if rows[0]["error_type"] in failures.DEATHS]
        errors = [rows for rows in groups.values() if rows[0]["error_type"] not in failures.DEATHS]
        errors = list(self._both_ends("kinds of failed task", errors, MOST_ERRORS))
        return [self._task_failure(rows, finished) for rows in (*deaths, *errors)]

    def _task_failure(self, rows: Sequence[Row], finished: Collection[str]) -> TaskFailure:
        row = max(rows, key=lambda row: row["end_time_ms"] or 0)
        return TaskFailure(
            name=row["name"] or row["task_id"][:16],
            error_type=row["error_type"] or "",
            error=Passage.of("state/tasks", (row["error_message"] or "")[-OUTPUT_TAIL:] + "\n", None),
            count=len({one["task_id"] for one in rows}),
            time=(row["end_time_ms"] or 0) / 1000 or None,
            job=row["job_id"],
            node=row["node_id"],
            workers=tuple(dict.fromkeys(one["worker_id"] for one in rows if one["worker_id"])),
            example=f"{row['task_id']} --in {self._view.key.run}",
            retried=row["task_id"] in finished,
            actor=row["actor_id"],
        )

    def _workers(
        self, failed: Sequence[TaskRecord], jobs: Sequence[JobEvidence], others: Collection[str | None]
    ) -> list[WorkerEvidence]:
        reports = {worker: event for event in self._events if (worker := failures.dead_worker(event))}
        tasks = {task.worker_id: task for task in failed if task.error_type in failures.WORKER_ERRORS}
        rows = [
            row
            for row in self._state.rows("workers").rows
            if row["worker_type"] != "DRIVER"
            and (row["worker_id"] in reports or (failures.is_failure(row) and row["worker_id"] in tasks))
            and not failures.is_intended(row["exit_detail"] or "")
            and _job_of(reports.get(row["worker_id"])) not in others
        ]
        rows.sort(key=lambda row: row["end_time_ms"] or 0)
        printed = (
            line.text for job in jobs if rows for log in (job.output, job.stdout) for line in log.lines
        )
        ranks = failures.ranks_in("\n".join(printed))
        return [
            replace(
                self._worker(row, reports.get(row["worker_id"]), tasks.get(row["worker_id"])),
                rank=ranks.get((row["ip"], row["pid"]), ""),
            )
            for row in self._both_ends("dead workers", rows, MOST_WORKERS)
        ]

    def _worker(self, row: Row, event: Row | None, task: TaskRecord | None) -> WorkerEvidence:
        detail, ended = row["exit_detail"] or "", (row["end_time_ms"] or 0) / 1000 or None
        report = (
            self._nodes.said(event)
            if event
            else Statement(
                detail, Quote("state/workers", None, shorten(failures.without_boilerplate(detail)))
            )
        )
        logs = self._view.logs_of_worker(row["worker_id"])
        labels = {key: value for log in logs for key, value in log.labels.items()}
        stderr = next((log for log in logs if log.name.endswith(".err")), None)
        marker = excerpts.lines_with(stderr, _MARKER, OUTPUT_TAIL, 1)
        jobs = (
            labels.get("job"),
            _job_of(event),
            task.job_id if task else None,
        )
        exit, nearby = self._nodes.exit_of(row["node_id"], row["pid"], ended or report.time)
        return WorkerEvidence(
            id=row["worker_id"],
            node=row["node_id"],
            pid=row["pid"],
            job=next(filter(None, jobs), None),
            name=(task and task.name) or (marker.lines[0].text.split(":", 2)[-1][:100] if marker else ""),
            report=replace(report, time=ended or report.time),
            stderr=excerpts.tail(stderr),
            exit=exit,
            kills_nearby=nearby,
            actor=labels.get("actor") or (task.actor_id if task else None),
        )

    def _scheduling(self) -> list[Statement]:
        complaints = [
            event
            for event in self._events
            if failures.UNPLACEABLE.search(event["message"].encode(errors="replace"))
        ]
        said = [self._nodes.said(event) for event in complaints[-_MOST_COMPLAINTS:]]
        for directory in self._directories if not said else ():
            for log in (log for log in directory.logs if log.name in failures.SCHEDULING_LOGS):
                found = excerpts.lines_with(log, failures.UNPLACEABLE, DAEMON_TAIL, _MOST_COMPLAINTS)
                said = said or [self._nodes.said_in(directory, found, n) for n in range(len(found.lines))]
        return said


def _job_of(event: Row | None) -> str | None:
    job = event["custom_fields"].get("job_id") if event else None
    return job if isinstance(job, str) else None
