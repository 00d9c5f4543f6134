"""Reads a run's evidence from the archive. All I/O is in excerpts.py and the gathering modules."""

from __future__ import annotations

import re
import shlex
import signal
from collections import defaultdict
from collections.abc import Callable, Mapping, Sequence

from raykeeper.archive.records import IMPORTED
from raykeeper.diagnose import excerpts
from raykeeper.diagnose.evidence import (
    NOTHING,
    THE_COMMAND,
    Evidence,
    JobEvidence,
    JobOutcome,
    Said,
    TaskFailure,
    WorkerEvidence,
)
from raykeeper.diagnose.excerpts import DAEMON_TAIL
from raykeeper.diagnose.model import Quote
from raykeeper.diagnose.node_gathering import NodeGatherer
from raykeeper.diagnose.passage import Passage, shorten
from raykeeper.diagnose.pod_gathering import with_pods
from raykeeper.history.endings import RUN_ENDED, exit_signal_in, exit_status_in, exit_time_ms_in
from raykeeper.history.logfile import LogFile
from raykeeper.history.model import Gap
from raykeeper.history.overview import Place
from raykeeper.history.runview import RunView
from raykeeper.history.state import RunState
from raykeeper.history.witnessed import Exit
from raykeeper.raycompat import failures
from raykeeper.raycompat.layout import COMMAND_ERR, parse_log_name
from raykeeper.raycompat.state import Row, complete
from raykeeper.raycompat.tasks import Task

MOST_WORKERS, MOST_JOBS, MOST_TASK_GROUPS = 200, 50, 50
_OUTPUT_TAIL = 256 << 10
_NEARBY = 15.0
_OUTCOMES: dict[str, JobOutcome] = {"FAILED": "failed", "SUCCEEDED": "succeeded", "STOPPED": "succeeded"}
_MARKER = re.compile(rb"^:(?:task|actor)_name:", re.MULTILINE)


class Gatherer:
    def __init__(self, view: RunView, wanted: Callable[[Place], bool] | None = None) -> None:
        """`wanted` narrows it to some of the run's directories."""
        self.gaps: list[Gap] = []
        self._view = view
        self._state = RunState(view, wanted) if wanted else view.state()
        self._directories = view.open(list(filter(wanted, view.places)))
        self._events = self._state.events()
        self._nodes = NodeGatherer(view, self._directories, self._state, self._events)
        self.gaps += [gap for one in self._directories for gap in one.gaps()]

    def gather(self) -> Evidence:
        run = self._view.describe()
        tasks, nodes = self._failed_tasks(), list(self._nodes.nodes())
        self.gaps += self._nodes.gaps
        evidence = Evidence(
            run=run.id,
            nodes=nodes,
            workers=self._workers(tasks),
            tasks=self._task_failures(tasks),
            jobs=self._jobs(),
            memory_kills=[
                (e["node_id"], self._nodes.said(e)) for e in self._events if failures.is_memory_kill(e)
            ][:MOST_WORKERS],
            scheduling=self._scheduling(),
            promotions=self._nodes.promotions(),
            failed_starts=list(self._nodes.failed_starts()),
            facts=run.facts,
        )
        evidence, gaps = with_pods(evidence, self._view, self._directories, self._state)
        self.gaps += [*gaps, *self._state.gaps_in_events()]
        self.gaps += [Gap("damage", text) for text in self._state.damage()]
        return evidence

    def _limit(self, what: str, count: int, most: int) -> None:
        if count > most:
            self.gaps.append(Gap("limit", f"Of {count} {what}, only {most} were examined."))

    def _failed_tasks(self) -> list[Task]:
        return [
            task
            for task in self._state.task_briefs()
            if task.state == "FAILED" and task.error_type != RUN_ENDED
        ]

    def _task_failures(self, failed: Sequence[Task]) -> list[TaskFailure]:
        groups: dict[tuple[object, ...], list[Task]] = defaultdict(list)
        for task in reversed(failed):
            groups[task.name, task.error_type, task.job_id].append(task)
        finished = (
            {task.task_id for task in self._state.task_briefs() if task.state == "FINISHED"}
            if failed
            else set()
        )
        self._limit("kinds of failed task", len(groups), MOST_TASK_GROUPS)
        found = []
        for tasks in list(groups.values())[:MOST_TASK_GROUPS]:
            example = next((task for task in tasks if task.task_id not in finished), tasks[0])
            attempts = self._state.get("tasks", example.task_id)
            row = next((row for row in attempts if row["state"] == "FAILED"), None)
            if row is None or failures.is_intended(row["error_message"] or ""):
                continue
            found.append(
                TaskFailure(
                    name=row["name"] or row["task_id"][:16],
                    error_type=row["error_type"] or "",
                    error=Passage.of(
                        "state/tasks", (row["error_message"] or "")[-_OUTPUT_TAIL:] + "\n", None
                    ),
                    count=len({task.task_id for task in tasks}),
                    time=(row["end_time_ms"] or 0) / 1000 or None,
                    job=row["job_id"],
                    node=row["node_id"],
                    workers=tuple(dict.fromkeys(task.worker_id for task in tasks if task.worker_id)),
                    example=f"{example.task_id} --in {self._view.key.run}",
                    retried=all(task.task_id in finished for task in tasks),
                )
            )
        return found

    def _workers(self, failed: Sequence[Task]) -> list[WorkerEvidence]:
        reports = {worker: event for event in self._events if (worker := failures.dead_worker(event))}
        names = {task.worker_id: task.name for task in failed if task.error_type in failures.WORKER_ERRORS}
        rows = [
            row
            for row in self._state.rows("workers").rows
            if row["worker_type"] != "DRIVER"
            and (row["worker_id"] in reports or (failures.is_failure(row) and row["worker_id"] in names))
            and not failures.is_intended(row["exit_detail"] or "")
        ]
        rows.sort(key=lambda row: row["end_time_ms"] or 0)
        self._limit("dead workers", len(rows), MOST_WORKERS)
        return [
            self._worker(row, reports.get(row["worker_id"]), names.get(row["worker_id"]))
            for row in rows[:MOST_WORKERS]
        ]

    def _worker(self, row: Row, event: Row | None, name: str | None) -> WorkerEvidence:
        detail, ended = row["exit_detail"] or "", (row["end_time_ms"] or 0) / 1000 or None
        report = (
            self._nodes.said(event)
            if event
            else Said(
                detail, Quote("state/workers", None, shorten(failures.without_boilerplate(detail))), ended
            )
        )
        logs = self._view.logs_of_worker(row["worker_id"])
        stderr = next((log for log in logs if log.name.endswith(".err")), None)
        marker = excerpts.lines_with(stderr, _MARKER, _OUTPUT_TAIL, 1)
        exit, nearby = self._exit_of(row["node_id"], row["pid"], report.time)
        return WorkerEvidence(
            id=row["worker_id"],
            node=row["node_id"],
            pid=row["pid"],
            job=stderr.labels.get("job") if stderr else None,
            name=name or (marker.lines[0].text.split(":", 2)[2][:100] if marker else ""),
            report=report,
            stderr=excerpts.tail(stderr),
            exit=exit,
            kills_nearby=nearby,
        )

    def _exit_of(self, node: str | None, pid: object, when: float | None) -> tuple[Exit | None, int]:
        directory = self._nodes.directory_of.get(node or "")
        exits = self._nodes.exits[directory.name].exits if directory else []
        own = min(
            (e for e in exits if str(e.pid) == str(pid)),
            key=lambda e: abs(e.time - (when or e.time)),
            default=None,
        )
        if own is None:
            return None, 1
        return own, len(
            {e.pid for e in exits if e.status == -signal.SIGKILL and 0 <= own.time - e.time < _NEARBY}
        )

    def _jobs(self) -> list[JobEvidence]:
        rows = self._state.rows("jobs").rows
        outputs = [
            log
            for one in self._directories
            for log in one.logs
            if parse_log_name(log.name).kind == "driver-output"
        ]
        command = next((log for log in outputs if log.name == COMMAND_ERR), None)
        facts = self._view.describe().facts
        if not any(row["submission_id"] is None for row in rows) and (code := exit_status_in(facts)):
            # The command failed before, or without, becoming a Ray job.
            status = {"status": "FAILED", "driver_exit_code": code, "end_time": exit_time_ms_in(facts)}
            rows = [complete("jobs", status), *rows]
        failed = [row for row in rows if row["status"] == "FAILED"]
        self._limit("failed jobs", len(failed), MOST_JOBS)
        skipped = set(map(id, failed[MOST_JOBS:]))
        by_submission = {log.labels.get("submission"): log for log in outputs}
        return [
            self._job(
                row, by_submission.get(row["submission_id"]) if row["submission_id"] else command, facts
            )
            for row in reversed(rows)
            if id(row) not in skipped
        ]

    def _job(self, row: Row, output: LogFile | None, facts: Mapping[str, str]) -> JobEvidence:
        name, run = row["submission_id"] or row["job_id"], self._view.key.run
        end = (row["end_time"] or 0) / 1000 or None
        exit, _ = self._exit_of(row["driver_node_id"], (row["driver_info"] or {}).get("pid"), end)
        outcome = _OUTCOMES.get(row["status"], "running")
        if row["error_type"] == RUN_ENDED:
            # Imported logs that just stop prove nothing.
            seals = [place.newest.life.seal for place in self._view.places]
            unknown = all(seal and (seal.early or seal.reason == IMPORTED) for seal in seals)
            outcome = "unknown" if unknown else "cut off"
        if row["submission_id"] is None and row["driver_exit_code"] is None and outcome != "running":
            # Ray calls every driver that has gone a success.
            seen = exit.status if exit else None
            outcome = (
                ("unknown" if outcome == "succeeded" else outcome)
                if seen is None
                else "failed"
                if seen
                else "succeeded"
            )
        wanted = outcome not in ("succeeded", "running")
        is_command = row["submission_id"] is None and row["driver_exit_code"] is not None
        return JobEvidence(
            name=f"job {name}" if name else THE_COMMAND,
            ref=f"{shlex.quote(name)} --in {run}" if row["submission_id"] else run,
            id=row["job_id"],
            outcome=outcome,
            start=(row["start_time"] or 0) / 1000 or None,
            end=end,
            message=Passage.of("state/jobs", failures.own_words(row["message"] or "") + "\n", None)
            if wanted
            else NOTHING,
            output=excerpts.tail(output, _OUTPUT_TAIL) if wanted else NOTHING,
            node=row["driver_node_id"],
            exit_status=row["driver_exit_code"]
            if row["driver_exit_code"] is not None
            else (exit.status if exit else None),
            exit=exit,
            signal=exit_signal_in(facts) if is_command else None,
            is_submitted=row["submission_id"] is not None,
        )

    def _scheduling(self) -> list[Said]:
        complaints = [
            event
            for event in self._events
            if failures.UNPLACEABLE.search(event["message"].encode(errors="replace"))
        ]
        if complaints:
            return [self._nodes.said(complaints[-1])]
        for directory in self._directories:
            for log in (log for log in directory.logs if log.name in failures.SCHEDULING_LOGS):
                if found := excerpts.lines_with(log, failures.UNPLACEABLE, DAEMON_TAIL, 1):
                    return [Said(found.lines[0].text, found.quote(0))]
        return []
