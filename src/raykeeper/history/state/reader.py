"""Reads all that some log directories say about Ray's state: records, events and the logs themselves."""

from __future__ import annotations

import contextlib
import functools
from collections import Counter, defaultdict
from collections.abc import Iterable, Iterator, Sequence

import msgspec
from msgspec import Raw
from msgspec.structs import replace

from raykeeper.archive.generations import Generation
from raykeeper.archive.reader import ArchiveReader
from raykeeper.errors import DamageError
from raykeeper.history.logdir import LogDirectory
from raykeeper.history.logfile import LogFile
from raykeeper.history.outcomes import RUN_ENDED, Cutoff, end_row
from raykeeper.history.overview import summarised_departures
from raykeeper.history.record_streams import StreamTail, decode_lines
from raykeeper.raycompat.logs.departures import TABLE, DriverDepartures
from raykeeper.raycompat.logs.line_stamps import LOG_WITH_A_UNIX_TIME, current_utc_offset
from raykeeper.raycompat.state.events import parse_events, rows_in, submitter_pid
from raykeeper.raycompat.state.rows_from_logs import actor_class_in, rows_from_log, users_jobs
from raykeeper.raycompat.state.schemas import Row, id_of, well_typed
from raykeeper.raycompat.state.tasks import ENDS, TaskRecord, job_of, row_from_task, task_from_row
from raykeeper.records import witness
from raykeeper.records.state import DOCUMENTS, STATE_CHANNEL, StateRecord

TASKS = msgspec.json.Decoder(TaskRecord)

_FIRST_LINES = 4096


_RECORDS = msgspec.json.Decoder(StateRecord)
_EXITS = msgspec.json.Decoder(witness.ProcessExit)
_RAYLET_TAIL = 16 << 20
_SAMPLE = 128 << 10


class TaskTable:
    """Every attempt of a run's tasks, each put together from its partial records.

    There can be millions, so a full row is built only for those that are asked for.
    """

    def __init__(self) -> None:
        self._tasks: dict[tuple[str, int], TaskRecord] = {}
        self._details: dict[tuple[str, int], tuple[Raw, ...]] = {}
        self._attempts: set[int] = set()
        self._ending: Cutoff | None = None
        self._briefs: list[TaskRecord] | None = None

    def add(self, accounts: Iterable[TaskRecord]) -> None:
        tasks, details = self._tasks, self._details
        for account in accounts:
            key = account.task_id, account.attempt_number
            known = tasks.setdefault(key, account)
            if known is account:
                details[key] = (account.detail,)
                self._attempts.add(account.attempt_number)
            else:
                known.absorb(account)
                details[key] += (account.detail,)
            self._briefs = None

    def end_at(self, ending: Cutoff | None) -> None:
        if ending != self._ending:
            self._ending, self._briefs = ending, None

    def briefs(self) -> list[TaskRecord]:
        """Newest first."""
        if self._briefs is None:
            self._briefs = [self._settled(task) for task in self._tasks.values()]
            self._briefs.sort(key=lambda task: task.creation_time_ms or 0)
            self._briefs.reverse()
        return self._briefs

    def count_without_owner(self) -> int:
        """The tasks of which only their workers have told."""
        return sum(
            task.outcome is not None and not (task.type or task.is_a_restart) for task in self._tasks.values()
        )

    def attempts(self, task_id: str) -> list[TaskRecord]:
        keys = ((task_id, attempt) for attempt in sorted(self._attempts, reverse=True))
        return [self._settled(self._tasks[key]) for key in keys if key in self._tasks]

    def row(self, brief: TaskRecord) -> Row:
        key = brief.task_id, brief.attempt_number
        task = self._tasks[key].as_its_worker_saw_it()
        return end_row("tasks", row_from_task(task, self._details[key]), self._ending)

    def _settled(self, task: TaskRecord) -> TaskRecord:
        task.name = task.name or task.func_or_class_name
        task.job_id = task.job_id or job_of(task.task_id)
        task = task.as_its_worker_saw_it()
        if self._ending is None or task.state in ENDS:
            return task
        return replace(task, state="FAILED", error_type=RUN_ENDED)


class StateReader:
    """Reads rows of state from log directories.

    Each call reads only what is new, and only of the kind that it is about.
    """

    def __init__(self) -> None:
        self.directories: Sequence[LogDirectory] = ()
        self.tail = StreamTail()
        self.not_events: Counter[tuple[str | None, str]] = Counter()  # Lines, by node and event log.
        self._observed: dict[str, dict[tuple[str, str], StateRecord]] = defaultdict(dict)
        self._events: list[Row] = []
        self._tasks = TaskTable()
        self._classes: dict[str, str] = {}
        self._exits: dict[str, list[witness.ProcessExit]] = defaultdict(list)  # By directory.

    def recorded(self, kind: str) -> list[Row]:
        """The last word of each stream on each row, oldest first."""
        observed = self._observed[kind]
        for reader, name, generation in self._streams(kind):
            for lines in self.tail.news(reader, generation):
                for one in decode_lines(_RECORDS, lines):
                    one.row = well_typed(one.row)
                    key = id_of(kind, one.row), name
                    if key[0] and (key not in observed or observed[key].time <= one.time):
                        observed[key] = one
        return [one.row for one in sorted(observed.values(), key=lambda one: one.time)]

    def recorded_at(self, kind: str, time: float) -> list[Row]:
        """All that had been recorded by then, oldest first. It is read afresh."""
        found = [
            one
            for reader, _, generation in self._streams(kind)
            for lines in StreamTail().news(reader, generation)
            for one in decode_lines(_RECORDS, lines)
        ]
        return [well_typed(one.row) for one in sorted(found, key=lambda one: one.time) if one.time <= time]

    def implied(self, kind: str, recorded: Sequence[Row]) -> list[Row]:
        """What logs and then events say. Records are more exact, so they come after these."""
        known = {id_of(kind, row) for row in recorded}
        rows = []
        logs = [log for directory in self.directories for log in directory.logs]
        for log in _telling_of(kind, logs):
            for row in (row for about, row in rows_from_log(log.name, log.labels, log.node) if about == kind):
                if kind == "actors" and row["actor_id"] not in known:
                    row["class_name"] = self._actor_class(log)
                rows.append(row)
        if kind == "jobs":
            named = ((log.name, log.labels) for log in logs if "worker" not in log.labels)
            rows = users_jobs(rows, named, set(map(submitter_pid, self.events())), recorded=bool(recorded))
        return rows + [
            well_typed(row) for event in self.events() for about, row in rows_in(event) if about == kind
        ]

    def exits_of_drivers(self) -> dict[str, list[witness.ProcessExit]]:
        """By node."""
        hosting = [one for one in self.directories if any("core-driver" in log.name for log in one.logs)]
        for directory in hosting:
            for generation in directory.reader.generations.get((witness.CHANNEL, witness.EXITS), ()):
                for lines in self.tail.news(directory.reader, generation):
                    exits = decode_lines(_EXITS, lines)
                    self._exits[directory.name] += [one for one in exits if one.part == witness.DRIVER]
        return {node["id"]: self._exits[one.name] for one in hosting for node in one.nodes}

    def tasks(self) -> TaskTable:
        for reader, _, generation in self._streams("tasks"):
            for lines in self.tail.news(reader, generation):
                self._tasks.add(decode_lines(TASKS, lines))
        for kind, row in (found for event in self.events() for found in rows_in(event)):
            # An event does not say which attempt died, so it counts only for a task with no record.
            if kind == "tasks" and not self._tasks.attempts(row["task_id"]):
                self._tasks.add([task_from_row(row)])
        return self._tasks

    def events(self) -> list[Row]:
        news = [
            event
            for directory in self.directories
            for log in directory.event_logs
            for event in self._new_events(log, log.node or directory.name)
        ]
        if news:
            self._events = sorted(self._events + news, key=lambda event: event["timestamp"])
        return self._events

    def document(self, name: str) -> StateRecord | None:
        versions: list[StateRecord] = []
        for reader, found, generation in self._streams(DOCUMENTS):
            if found == f"{DOCUMENTS}/{name}":
                try:
                    versions += decode_lines(_RECORDS, b"".join(reader.read(generation)))
                except DamageError as error:
                    self.tail.damage.append(str(error))
        return max(versions, key=lambda one: one.time, default=None)

    def _new_events(self, log: LogFile, node: str) -> Iterator[Row]:
        for generation in log.generations:
            for lines in self.tail.news(log.reader, generation):
                events = list(parse_events(lines))
                if lost := sum(1 for line in lines.split(b"\n") if line.strip()) - len(events):
                    self.not_events[log.node, log.name] += lost
                yield from ({**event, "node_id": node} for event in events)

    def _streams(self, kind: str) -> Iterator[tuple[ArchiveReader, str, Generation]]:
        for directory in self.directories:
            for (channel, name), generations in directory.reader.of_records.items():
                if channel == STATE_CHANNEL and name.partition("/")[0] == kind:
                    yield from ((directory.reader, name, generation) for generation in generations)

    def _actor_class(self, log: LogFile) -> str | None:
        worker = log.labels.get("worker", log.name)
        is_unread = worker not in self._classes and log.kind == "worker-output"
        if is_unread and (name := actor_class_in(log.sample(_FIRST_LINES))):
            self._classes[worker] = name
        return self._classes.get(worker)


def _telling_of(kind: str, logs: Sequence[LogFile]) -> Iterable[LogFile]:
    if kind == "workers":  # All of a worker's logs have the same labels.
        return {(log.place, log.labels["worker"]): log for log in logs if "worker" in log.labels}.values()
    if kind == "jobs":
        # A finished log is described for a stint longer than the event of its job's end is kept.
        return [
            log
            for log in logs
            if (log.kind == "core-driver" or "submission" in log.labels)
            and log.modified >= log.reader.expired_before
        ]
    return [log for log in logs if "actor" in log.labels] if kind == "actors" else []


def departures_in(directories: Iterable[LogDirectory]) -> list[Row]:
    """When drivers left: from the summaries, or from the ends of raylets' logs where those do not say."""
    rows = []
    for directory in directories:
        if TABLE not in directory.place.newest.tables:
            rows += _from_logs(directory)
        rows += summarised_departures([directory.place])
    return rows


def _from_logs(directory: LogDirectory) -> list[Row]:
    found = DriverDepartures()
    for log in directory.logs:
        if log.kind == "raylet":
            # Without all of its end, a driver that left cannot be told from one that was stopped.
            with contextlib.suppress(DamageError):
                tail = b"".join(log.chunks(log.size - _RAYLET_TAIL))
                found.read(log.name, tail, functools.partial(utc_offset_at, directory, tail, log.modified))
    return found.rows()


def utc_offset_at(directory: LogDirectory, tail: bytes, written: float) -> int | None:
    agent = next((log.sample(_SAMPLE) for log in directory.logs if log.name == LOG_WITH_A_UNIX_TIME), b"")
    return current_utc_offset(agent, tail[-_SAMPLE:], written)
