"""A run's jobs, nodes, actors, workers, tasks and placement groups, as Ray's own API gives them."""

from __future__ import annotations

import math
import time
from collections import defaultdict
from collections.abc import Callable, Iterable, Iterator, Sequence
from typing import Literal, NamedTuple

from raykeeper.history.jobs import (
    JobRecords,
    SettledJob,
    is_open_driver,
    may_have_died_with_its_node,
    node_deaths_by_job,
    settle_jobs,
)
from raykeeper.history.logdir import RunDirectories
from raykeeper.history.logfile import LogFile
from raykeeper.history.model import Gap
from raykeeper.history.outcomes import NODE_DIED, NODE_LEFT, Cutoff, end_row
from raykeeper.history.overview import DirectorySummary, hosts_of, run_ending, run_facts
from raykeeper.history.state.libraries import LibraryState
from raykeeper.history.state.reader import StateReader, TaskTable, departures_in
from raykeeper.raycompat.logs.failures import node_left
from raykeeper.raycompat.logs.layout import parse_log_name
from raykeeper.raycompat.state.events import lease_in
from raykeeper.raycompat.state.jobs import fold_jobs, submissions_by_job
from raykeeper.raycompat.state.rows_from_logs import drivers_in, length_of_markers
from raykeeper.raycompat.state.schemas import Filter, Row, compile_filter, complete, fold, id_of, schema_of
from raykeeper.raycompat.state.tasks import BRIEF_COLUMNS, TaskRecord, output_range
from raykeeper.records.state import StateRecord
from raykeeper.wording import counted

_MARKER_BYTES = 4096
_NOT_EVENTS = "{} could not be read as events. `raykeeper logs --file` prints the file whole."
_ONLY_FROM_WORKERS = (
    "Only workers have told of {}: the driver wrote no export files, and no dashboard was polled. "
    "Tasks that never ran are missing, and a generator that raised shows as finished."
)


class Page(NamedTuple):
    """Some rows of one kind of state, with how many there are and how many passed the filters."""

    total: int
    matched: int
    rows: list[Row]


class TaskLog(NamedTuple):
    """A task's output: bytes `start` to `end` of a log. Unless `is_slice`, all that its worker wrote."""

    log: LogFile
    start: int
    end: int
    is_slice: bool

    def stream(self, tail: int | None = None) -> Iterator[bytes]:
        if not self.is_slice:
            return self.log.stream(tail)
        start = max(self.start, self.log.starts(tail, end=self.end)[0])
        return self.log.reader.read(self.log.generations[0], start, self.end)


class RunState:
    """Ray's state in one run, as of the run's last `refresh`.

    Rows are shared: do not change them. For one thread at a time.
    """

    def __init__(
        self, view: RunDirectories, wanted: Callable[[DirectorySummary], bool] = lambda place: True
    ) -> None:
        self._view = view
        self._wanted = wanted
        self._reader = StateReader()
        self._revision, self._erasures = -1, 0
        self._ending: Cutoff | None = None
        self._tables: dict[str, list[Row]] = {}
        self._task_table: TaskTable | None = None
        self._jobs: list[SettledJob] | None = None
        self._libraries: LibraryState | None = None

    def rows(self, kind: str, filters: Iterable[Filter] = (), limit: int | None = None) -> Page:
        """Newest first. Raises `UsageError` for a kind, column or predicate that Ray does not have."""
        tests = [compile_filter(kind, condition) for condition in filters]
        if kind == "tasks":
            table = self._tasks()
            briefs = table.briefs()
            total = len(briefs)
            for column, passes in (test for test in tests if test[0] in BRIEF_COLUMNS):
                briefs = [brief for brief in briefs if passes(getattr(brief, column))]
            if not (tests := [test for test in tests if test[0] not in BRIEF_COLUMNS]):
                return Page(total, len(briefs), [table.row(brief) for brief in briefs[:limit]])
            rows: Iterable[Row] = map(table.row, briefs)
        else:
            rows = self._table(kind)
            total = len(rows)
        matched = [row for row in rows if all(passes(row[column]) for column, passes in tests)]
        return Page(total, len(matched), matched[:limit])

    def rows_at(self, kind: str, time: float) -> list[Row]:
        """The actors or placement groups as they were then."""
        grouped: dict[str, list[Row]] = defaultdict(list)
        for row in self._current().recorded_at(kind, time):
            grouped[id_of(kind, row)].append(row)
        return [complete(kind, fold(kind, group)) for id, group in grouped.items() if id]

    def get(self, kind: str, id: str) -> list[Row]:
        """A task's attempts, the last one first, or the one row of anything else."""
        if kind == "tasks":
            table = self._tasks()
            return [table.row(brief) for brief in table.attempts(id)]
        rows = self._table(kind)
        return [row for row in rows if id_of(kind, row) == id] or [
            row for row in rows if row[schema_of(kind).id] == id
        ]

    def task_briefs(self) -> Sequence[TaskRecord]:
        return self._tasks().briefs()

    def task_row(self, brief: TaskRecord) -> Row:
        return self._tasks().row(brief)

    def document(self, name: str) -> Row | None:
        """The latest of: cluster_status, cluster_metadata, version, node_summary, serve."""
        found = self.dated_document(name)
        return found.row if found else None

    def dated_document(self, name: str) -> StateRecord | None:
        return self._current().document(name)

    def events(self) -> list[Row]:
        """The lines of logs/events/, oldest first. `node_id` is the node that wrote each."""
        return self._current().events()

    def leases(self) -> dict[str, str]:
        """The worker of each lease that Ray has named in an error."""
        return dict(filter(None, map(lease_in, self.events())))

    def gaps(self) -> list[Gap]:
        """What is known to be missing from the state, as opposed to from one log."""
        recorded = [gap for one in self._current().directories for gap in one.gaps() if gap.file is None]
        of_libraries = self._libraries.gaps if self._libraries else []
        return [*recorded, *self.gaps_in_events(), *self._gaps_in_tasks(), *of_libraries]

    def _gaps_in_tasks(self) -> list[Gap]:
        """Once tasks have been read. Where the dashboard was polled, the poller records what it missed."""
        count = self._task_table.count_without_owner() if self._task_table else 0
        if not count or self.document("version"):
            return []
        return [Gap("unpolled", _ONLY_FROM_WORKERS.format(counted(count, "task")), None, None)]

    def gaps_in_events(self) -> list[Gap]:
        """Among the events that have been read so far."""
        return [
            Gap("unreadable", _NOT_EVENTS.format(counted(count, "line")), node, name)
            for (node, name), count in self._current().not_events.items()
        ]

    def damage(self) -> list[str]:
        """What could not be read in the run's directories, by this or by anything else so far."""
        reader = self._current()
        readers = [one.reader for one in reader.directories]
        texts = [text for one in readers for text in (*one.damage, *sorted(one.unreadable))]
        return list(dict.fromkeys("\n".join([*texts, *reader.tail.damage]).splitlines()))

    def task_log(self, row: Row, suffix: Literal["out", "err"]) -> TaskLog | None:
        name, start, end = output_range(row, suffix)
        worker = row.get("worker_id") or parse_log_name(name or "").worker
        logs = self._view.logs_of_worker(worker) if worker else []
        log = next((log for log in logs if log.name.endswith(f".{suffix}")), None)
        if log is None:
            return None
        if start is None and end is not None:
            start = self._end_of_previous_task(row, suffix, end)
            if start is not None:
                head = log.reader.read(log.generations[0], start, min(end, start + _MARKER_BYTES))
                start += length_of_markers(b"".join(head))
        # Offsets count from the start of a file, so they mean nothing once it has been rotated.
        if start is None or len(log.generations) > 1:
            return TaskLog(log, 0, log.size, is_slice=False)
        end = log.size if end is None or end < start else min(end, log.size)
        return TaskLog(log, min(start, end), end, is_slice=True)

    def _end_of_previous_task(self, row: Row, suffix: str, end: int) -> int | None:
        """Export files lose the start offset of a quick task. But a worker runs one task at a time."""
        table, began = self._tasks(), row["start_time_ms"]
        if row["type"] != "NORMAL_TASK" or began is None:
            return None
        peers = [table.row(brief) for brief in table.briefs() if brief.worker_id == row["worker_id"]]
        ends = [
            output_range(peer, suffix)[2]
            for peer in peers
            if peer["task_id"] != row["task_id"]
            and (peer["start_time_ms"] or peer["end_time_ms"] or math.inf) <= began
        ]
        return None if None in ends else max((one for one in ends if one and one <= end), default=0)

    def _current(self) -> StateReader:
        view = self._view
        if self._revision != view.revision:
            directories = view.open([place for place in view.places if self._wanted(place)])
            if (erasures := sum(one.reader.erasures for one in directories)) != self._erasures:
                self._reader, self._erasures = StateReader(), erasures  # It has rows that are now gone.
            self._reader.directories = directories
            self._ending = run_ending(view.places, time.time())
            self._revision, self._tables, self._task_table, self._jobs = view.revision, {}, None, None
            self._libraries = None
        return self._reader

    def _tasks(self) -> TaskTable:
        reader = self._current()
        if self._task_table is None:
            self._task_table = reader.tasks()
            self._task_table.end_at(self._ending)
        return self._task_table

    def submissions_by_job(self) -> dict[str, str]:
        reader = self._current()
        recorded = reader.recorded("jobs")
        return submissions_by_job([*reader.implied("jobs", recorded), *recorded])

    def settled_jobs(self) -> list[SettledJob]:
        """Newest first."""
        reader = self._current()
        if self._jobs is None:
            recorded = reader.recorded("jobs")
            known = [*reader.implied("jobs", recorded), *recorded]
            logs = (log for directory in reader.directories for log in directory.logs)
            drivers, nodes = (
                drivers_in((log.name, log.labels, log.node) for log in logs),
                reader.recorded("nodes"),
            )
            deaths = node_deaths_by_job(drivers, nodes)
            is_needed = any(
                is_open_driver(job) or may_have_died_with_its_node(job, deaths) for job in fold_jobs(known)
            )
            left, places = departures_in(reader.directories) if is_needed else [], self._view.places
            exits = reader.exits_of_drivers()
            self._jobs = settle_jobs(
                JobRecords(
                    known, drivers, left, nodes, exits, hosts_of(places), run_facts(places), self._ending
                )
            )
        return self._jobs

    def _table(self, kind: str) -> list[Row]:
        schema, reader = schema_of(kind), self._current()
        if kind == "jobs":
            return [job.row for job in self.settled_jobs()]
        if kind not in self._tables and schema.library:
            self._libraries = self._libraries or LibraryState(reader, self._table, self._tasks, self._ending)
            rows = self._libraries.rows(kind)
            self._tables[kind] = sorted(rows, key=lambda row: -(row["start_time_ms"] or 0))
        elif kind not in self._tables:
            recorded = reader.recorded(kind)
            known = [*(self._collected_nodes(recorded) if kind == "nodes" else ())]
            rows = self._settle(kind, [*known, *reader.implied(kind, recorded), *recorded])
            self._tables[kind] = sorted(rows, key=lambda row: row.get(schema.started) or 0)[::-1]
        return self._tables[kind]

    def _settle(self, kind: str, known: Iterable[Row]) -> list[Row]:
        grouped: dict[str, list[Row]] = defaultdict(list)
        for row in known:
            grouped[id_of(kind, row)].append(row)
        rows = [fold(kind, group) for group in grouped.values()]
        # Ray leaves the workers of a dead node alive for ever.
        nodes = self._table("nodes") if kind == "workers" else []
        ends = {
            node["node_id"]: Cutoff(
                node["end_time_ms"] or 0, NODE_LEFT if node_left(node["state_message"] or "") else NODE_DIED
            )
            for node in nodes
            if node["state"] == "DEAD"
        }

        def ending(node: str | None) -> Cutoff | None:
            if node in ends and (self._ending is None or ends[node].time_ms < self._ending.time_ms):
                return ends[node]
            return self._ending

        return [complete(kind, end_row(kind, row, ending(row.get("node_id")))) for row in rows]

    def _collected_nodes(self, recorded: Sequence[Row]) -> Iterable[Row]:
        """A collector can end before its node does, so its end counts only where Ray has said nothing."""
        told = {row["node_id"] for row in recorded}
        for node in self._view.nodes(self._view.places):
            row: Row = {
                "node_id": node.id,
                "node_ip": node.ip,
                "node_name": node.ip,
                "is_head_node": node.role == "head",
                "state": "ALIVE",
                "start_time_ms": int(node.started * 1000),
            }
            if self._ending is None and node.state != "live" and node.id not in told:
                row = end_row("nodes", row, Cutoff(int(node.last_seen * 1000), "Its collector has ended."))
            yield row
