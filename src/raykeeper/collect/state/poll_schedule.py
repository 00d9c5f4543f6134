"""Decides what to ask a dashboard and when, and records what has changed. Asking costs Ray CPU by the row."""

from __future__ import annotations

import contextlib
import json
import math
import time
from collections import defaultdict
from collections.abc import Callable, Iterator
from functools import partial

from raykeeper.collect.record_buffer import RecordBuffer
from raykeeper.collect.state.export_events import ExportFileRecorder
from raykeeper.collect.state.serve_details import ServeRecorder
from raykeeper.raycompat.api.dashboard import ROW_LIMIT, DashboardClient, DashboardStatusError
from raykeeper.raycompat.libraries import serve
from raykeeper.raycompat.state.export_files import EXPORTS_LABEL
from raykeeper.raycompat.state.schemas import LISTED, Row, has_ended, id_of
from raykeeper.raycompat.state.tasks import TaskRecord, task_from_row
from raykeeper.records.state import DOCUMENTS, STATE_CHANNEL, StateRecord

_TABLES = [kind for kind in LISTED if kind not in ("jobs", "tasks")]  # Those two have their own schedules.
_WITH_MAPS = ("nodes", "actors", "placement_groups")
_DOCUMENTS = {"version": 3600.0, "cluster_metadata": 3600.0, "cluster_status": 30.0, "node_summary": 120.0}
_WARM_UP, _WARM_UP_PACE = 30.0, 10.0  # Ray's first reports are empty.
_QUIET_PACE, _SERVES_PACE = 30.0, 4.0
# Seconds before a question is asked again, for each row of its answer: about 2% of a core.
_PACE_A_ROW, _PACE_A_TASK = 0.004, 0.02
_REST = 3  # And at least so many times as long as the answer took.
_STEADY_LOOKS = 3
_FLOOD, _FLOOD_PACE = 50, 200.0  # New running tasks in one look, and how long that defers a full list.
_FEW_TASKS, _FULL_LIST_PACE = 2000, 15.0
_MAY_HOLD_SECRETS = ("runtime_env_info", "error_message", "call_site")
_TOO_FAST = (
    "Tasks came too fast to be polled. Failed ones are recorded, but others may be missing or lack details. "
    "From Ray 2.42 on, all are recorded under `raykeeper run`, and for jobs submitted to nodes that "
    "`raykeeper start` runs."
)
_FIRST_EXPORT = 3.0  # Seconds in which a driver that writes export files has begun to.

Question = Callable[[DashboardClient], None]


class PollSchedule:
    """Decides which questions to put to a dashboard now, and records the rows that changed."""

    def __init__(
        self, notes: RecordBuffer, files: ExportFileRecorder, clock: Callable[[], float] = time.monotonic
    ) -> None:
        self._notes = notes
        self._files = files
        self._clock = clock
        self._began = clock()
        self._serve = ServeRecorder(notes, files.masker)
        self._serves = False  # Asking makes the dashboard load Serve and take a job id, so only then.
        self._not_before: dict[str, float] = defaultdict(float)
        self._asked_at: dict[str, float] = {}
        self._seen: dict[str, set[int]] = defaultdict(set)  # Hashes of the rows of each last answer.
        self._going: dict[str, set[str]] = defaultdict(set)  # Jobs and actors that have not ended.
        self._recorded_by: dict[str, str] = {}  # The writer, by kind.
        self._starting = False  # A job is pending, and no log tells when that changes.
        self._unlisted: set[str] = set()  # Jobs whose tasks have not been listed since they ended.
        self._running: dict[tuple[str, int], bool] = {}  # At the last look, and whether that is recorded.
        self._open: set[tuple[str, int]] = set()  # Tasks that a full list showed as not yet ended.
        self._was_whole = True  # The last answer was not cut at the limit.
        self._steady_looks = 0
        self._many_tasks = False
        self._has_plain_nodes = False  # On which raykeeper has not switched export files on.
        self._new_drivers: dict[str, float] = {}  # When each was first seen, until it is seen to write them.
        self._silent_drivers: set[str] = set()  # Jobs whose driver writes none.

    @property
    def _exports_suffice(self) -> bool:
        """Ours are switched on by a variable, which a driver started from another shell does not have."""
        if not self._files.exports_are_ours:
            return self._files.has_exports
        unseen = self._silent_drivers & (self._going["jobs"] | self._unlisted)
        return self._files.has_exports and not (unseen or self._has_plain_nodes)

    def questions(self, *, stirred: bool, last: bool) -> Iterator[Question]:
        """One round, the most precious first. `stirred` says that Ray's logs hint at a change."""
        stirred |= self._starting or bool(self._new_drivers)
        if self._is_due("jobs", hinted=stirred, last=last):
            yield partial(self._table, "jobs")
        busy = stirred or any(self._going.values())
        if not self._exports_suffice and self._is_due("RUNNING", hinted=busy, last=last):
            yield self._running_tasks
        if self._open and self._is_due("open", hinted=self._steady_looks > 0, last=last):
            yield self._open_tasks
        # Even with export files: only the GCS knows of tasks that failed because their owner died.
        if self._is_due("FAILED", hinted=stirred if self._exports_suffice else busy, last=last):
            yield self._failed_tasks
        for kind in _TABLES:
            if self._is_due(kind, hinted=stirred, last=last):
                yield partial(self._table, kind)
        for name, pace in _DOCUMENTS.items():
            asked = self._asked_at.get(name, -math.inf)
            if last or self._clock() - asked >= (_WARM_UP_PACE if asked - self._began < _WARM_UP else pace):
                yield partial(self._document, name)
        # The first answer takes seconds, which a last look does not have.
        if (
            self._serves
            and self._is_due("serve", hinted=stirred, last=last)
            and (not last or "serve" in self._asked_at)
        ):
            yield self._serve_details
        if self._wants_all_tasks(last=last):
            yield self._all_tasks

    def _is_due(self, question: str, *, hinted: bool, last: bool) -> bool:
        now = self._clock()
        if last or question not in self._asked_at:
            return True
        return now >= self._not_before[question] and (hinted or now - self._asked_at[question] >= _QUIET_PACE)

    def _wants_all_tasks(self, *, last: bool) -> bool:
        """A full page takes Ray many seconds, in which it answers nothing else about tasks."""
        now = self._clock()
        due, ended = now >= self._not_before["all"], bool(self._unlisted - self._going["jobs"])
        if self._exports_suffice:
            # Only for what export files lack, such as call sites and the names of tasks that never ran.
            return not self._many_tasks and self._files.tasks < _FEW_TASKS and (last or (ended and due))
        overdue = now - self._asked_at.setdefault("all", now) >= _FULL_LIST_PACE
        calm = ended or overdue or self._steady_looks >= _STEADY_LOOKS
        wanted = calm and bool(self._unlisted or self._going["actors"])
        return (due and wanted) or (last and (due or not self._many_tasks))

    def _news(
        self, dashboard: DashboardClient, question: str, kind: str, **equal: str
    ) -> Iterator[tuple[Row, int | None]]:
        """Every row of an answer, with its hash if it is not in the last answer and has not expired."""
        self._asked_at[question] = self._clock()
        listing, before, seen = dashboard.rows(kind, **equal), self._seen[question], set()
        for text, row in listing:
            # Ray gives a map's keys in another order each time.
            seen.add(mark := hash(json.dumps(row, sort_keys=True) if kind in _WITH_MAPS else text))
            yield row, None if mark in before or self._notes.has_expired(row) else mark
        before &= seen
        now = self._clock()
        pace = listing.scanned * (_PACE_A_TASK if kind == "tasks" else _PACE_A_ROW)
        self._not_before[question] = now + max(pace, (now - self._asked_at[question]) * _REST)
        self._was_whole = listing.scanned < ROW_LIMIT
        # Ray counts what it has evicted against every filter, which says nothing about running tasks.
        if (
            listing.total > listing.count
            and question not in ("RUNNING", "open")
            and not (kind == "tasks" and self._exports_suffice)
        ):
            which = " ".join([*(f"{key}={value}" for key, value in equal.items()), kind])
            self._notes.declare(
                "truncated", f"Ray's State API did not give all {which}, so some are missing."
            )

    def _table(self, kind: str, dashboard: DashboardClient) -> None:
        going, starting, serves, asked = set(), False, False, time.time()
        # What goes on is recorded once in each stint, so that it does not expire with an earlier one.
        writer = self._notes.writer
        is_new_stint = self._recorded_by.get(kind, writer) != writer
        for row, mark in self._news(dashboard, kind, kind):
            if not has_ended(kind, row):
                going.add(row["job_id"] or "" if kind == "jobs" else id_of(kind, row))
                starting |= row.get("status") == "PENDING"
                serves |= row.get("class_name") == serve.CONTROLLER
            if kind == "nodes" and EXPORTS_LABEL not in (row.get("labels") or ()):
                self._has_plain_nodes = True
            if kind == "jobs" and row.get("type") == "DRIVER" and self._files.exports_are_ours:
                self._see_driver(row)
            if mark is not None or (is_new_stint and not has_ended(kind, row)):
                masked = self._files.masker.value(row)
                self._files.digest.see_row(kind, masked)
                if kind == "jobs" and row["job_id"]:
                    self._unlisted.add(row["job_id"])
                if self._notes.append(STATE_CHANNEL, kind, StateRecord(asked, masked)) and mark is not None:
                    self._seen[kind].add(mark)
        self._recorded_by[kind] = writer
        if kind in ("jobs", "actors"):
            self._going[kind] = going
        if kind == "jobs":
            self._starting = starting
        if kind == "actors":
            self._serves = serves

    def _serve_details(self, dashboard: DashboardClient) -> None:
        self._asked_at["serve"] = self._clock()
        self._not_before["serve"] = self._clock() + _SERVES_PACE
        # The dashboard's Python may lack Serve's packages. The controller's log then has to do.
        with contextlib.suppress(DashboardStatusError):
            self._serve.record(dashboard.document(serve.DOCUMENT) or {})

    def _see_driver(self, row: Row) -> None:
        job, pid = row["job_id"], str((row.get("driver_info") or {}).get("pid"))
        if job in self._silent_drivers:
            return
        if pid.isdecimal() and self._files.has_exports_of(int(pid)):
            self._new_drivers.pop(job, None)
        elif (
            has_ended("jobs", row)
            or self._clock() - self._new_drivers.setdefault(job, self._clock()) >= _FIRST_EXPORT
        ):
            self._new_drivers.pop(job, None)
            self._silent_drivers.add(job)

    def _document(self, name: str, dashboard: DashboardClient) -> None:
        self._asked_at[name] = self._clock()
        if (data := dashboard.document(name)) is not None:
            record = StateRecord(time.time(), self._files.masker.value(data))
            is_idle = self._clock() - self._began > _WARM_UP and not any(self._going.values())
            self._notes.replace(STATE_CHANNEL, f"{DOCUMENTS}/{name}", record, can_wait=is_idle)

    def _failed_tasks(self, dashboard: DashboardClient) -> None:
        self._tasks(dashboard, "FAILED", state="FAILED")

    def _running_tasks(self, dashboard: DashboardClient) -> None:
        """A task that is no longer running has finished, unless the next question finds that it failed."""
        before, running, fresh = self._running, {}, 0
        allowed = (
            _FLOOD if len(before) < _FLOOD else 0
        )  # In a flood, only tasks that last are worth a record.
        for row, _ in self._news(dashboard, "RUNNING", "tasks", state="RUNNING"):
            key = row["task_id"], row["attempt_number"]
            fresh += key not in before
            running[key] = before.get(key) or ((key in before or fresh < allowed) and self._keep_task(row))
        for key in before.keys() - running.keys():
            if before[key] and not self._note_finished(key):
                running[key] = True
        self._running = running
        self._steady_looks = 0 if fresh or not self._unlisted else self._steady_looks + 1
        if fresh >= _FLOOD:
            # Look again soon if some are on record as unfinished, or they would pass for that.
            waiting = self._open or any(running.values())
            self._not_before["RUNNING"] = 0.0 if waiting else self._clock() + _QUIET_PACE
            self._not_before["all"], self._many_tasks = self._clock() + _FLOOD_PACE, True
            self._notes.declare("sampled", _TOO_FAST)

    def _open_tasks(self, dashboard: DashboardClient) -> None:
        """Follows up on a full list, which can be too costly to repeat."""
        before, self._open = self._open, set()
        try:
            self._tasks(dashboard, "open", state="!FINISHED")
            before = {key for key in before - self._open if not self._note_finished(key)}
        finally:
            self._open |= before

    def _note_finished(self, key: tuple[str, int]) -> bool:
        """Absence proves nothing in an answer that was cut. A record of failure outranks this one."""
        return self._was_whole and self._notes.append(STATE_CHANNEL, "tasks", TaskRecord(*key, "FINISHED"))

    def _all_tasks(self, dashboard: DashboardClient) -> None:
        """Once there are many, job by job: each then gets a page of its own, and old jobs cost nothing."""
        self._asked_at["all"] = self._clock()
        ended = self._unlisted - self._going["jobs"]
        if not self._many_tasks:
            self._many_tasks = self._tasks(dashboard, "all") >= _FEW_TASKS
            if self._many_tasks:
                return  # The page may have been cut, so these jobs are still to be listed.
        else:
            count = sum(self._tasks(dashboard, f"job {job}", job_id=job) for job in sorted(self._unlisted))
            self._not_before["all"] = self._clock() + count * _PACE_A_TASK
            for question in ("all", *(f"job {job}" for job in ended)):
                self._seen.pop(question, None)
        self._unlisted -= ended

    def _tasks(self, dashboard: DashboardClient, question: str, **equal: str) -> int:
        count = 0
        for row, mark in self._news(dashboard, question, "tasks", **equal):
            count += 1
            key = row["task_id"], row["attempt_number"]
            if has_ended("tasks", row):
                self._open.discard(key)
            elif not self._exports_suffice:
                self._open.add(key)
            if mark is not None and self._keep_task(row):
                self._seen[question].add(mark)
        return count

    def _keep_task(self, row: Row) -> bool:
        masker = self._files.masker
        row = {**row, **masker.value({key: row.get(key) for key in _MAY_HOLD_SECRETS})}
        if row.get("error_type"):  # Its profile then holds the traceback.
            row["profiling_data"] = masker.value(row.get("profiling_data"))
        self._files.digest.see_row("tasks", row)
        return self._notes.append(STATE_CHANNEL, "tasks", task_from_row(row))
