"""What a REF stands for: which nodes, which files, and which of those are its output."""

from __future__ import annotations

import math
import os
import time
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field, replace
from fnmatch import fnmatchcase
from typing import Literal

from raykeeper.archive.catalog import ID_PREFIX
from raykeeper.errors import RefError
from raykeeper.history.logdir import FEW_PLACES, LogDirectory
from raykeeper.history.logfile import LogFile
from raykeeper.history.model import Gap, Node, Run, State
from raykeeper.history.names import WorkerNames
from raykeeper.history.overview import DirectorySummary
from raykeeper.history.runview import RunView
from raykeeper.history.state.run_state import Page, TaskLog
from raykeeper.raycompat import tune
from raykeeper.raycompat.logs.layout import (
    COMMAND_ERR,
    COMMAND_OUT,
    RAY_START_LOG,
    logical_name,
)
from raykeeper.raycompat.state.schemas import Filter, Row, has_ended, schema_of

Kind = Literal["run", "node", "worker", "job", "submission", "task", "actor", "pod", "name"]

# The kinds of log that `logs` prints. The first group that has any is taken.
_OUTPUT: dict[Kind, tuple[tuple[str, ...], ...]] = {
    "run": (("driver-output",),),
    "node": (("raylet",),),
    "pod": (("raylet",),),
    "worker": (("worker-output",), ("core-worker", "core-driver")),
    "job": (("driver-output",), ("worker-output",), ("core-driver",)),
    "submission": (("driver-output",), ("supervisor",)),
    "task": (("worker-output",), ("core-worker",)),
    "actor": (("worker-output",), ("core-worker",)),
    "name": (("worker-output",), ("core-worker",)),
}
_NO_RANKS = "Ranks are known for Ray Train, and for workers that were seen in a process group of PyTorch's."
LAST_LINES_LAG = 6.0  # A job's end can reach the archive before its last lines do.


@dataclass(frozen=True)
class Selection:
    """A run, or one node, worker, job, submission, task, actor or pod in it, as it was when found.

    A `name` stands for all the workers that people call so, such as those that have been rank 1.
    """

    kind: Kind
    id: str
    view: RunView = field(repr=False)
    # Directories known to hold it although their summaries do not say so yet.
    also_in: frozenset[str] = field(default=frozenset(), repr=False)
    # The same pod in earlier runs, newest first. A head begins a new run each time that it restarts.
    earlier: tuple[Selection, ...] = field(default=(), repr=False)
    part_of: Selection | None = field(default=None, repr=False)  # Of a name: what it is narrowed to.

    @property
    def run(self) -> Run:
        return self.view.describe()

    @property
    def state(self) -> State:
        if self.kind in ("job", "submission") and self.run.state == "live" and self._has_said_all():
            return "ended"
        if self.kind in ("run", "job") or not self._places():
            return self.run.state
        states = {place.state(time.time()) for place in self._places()}
        return "live" if "live" in states else "silent" if "silent" in states else "ended"

    def rows(self) -> list[Row]:
        """What Ray knew of it: a task's attempts, the last one first, or one row. A run has none."""
        if self.kind in ("task", "actor"):
            return self.view.state_about(self.kind, self.id).get(f"{self.kind}s", self.id)
        if self.kind == "name":
            return [row for worker in self.named() for row in self.view.state().get("workers", worker)]
        kind = "jobs" if self.kind == "submission" else f"{self.kind}s"
        return [] if self.kind in ("run", "pod") else self.view.state().get(kind, self.id)

    def named(self) -> dict[str, WorkerNames]:
        """The workers of a `name`, by their ids."""
        found = self.view.names().workers_called(self.id) if self.kind == "name" else {}
        if self.part_of is None:
            return found
        own = {log.labels.get("worker") for log in self.part_of.files()}
        return {worker: names for worker, names in found.items() if worker in own}

    def of_rank(self, rank: int) -> Selection:
        """Those of its workers that have had that rank. Raises `RefError` if none has."""
        ranked = Selection("name", f"rank {rank}", self.view, part_of=self)
        if not ranked.named():
            known = self.view.names().by_worker
            ranks = sorted({known[log.labels["worker"]].rank or 0 for log in self.ranks()})
            others = f"Its ranks are {ranks[0]} to {ranks[-1]}." if ranks else _NO_RANKS
            raise RefError(f"No worker of {self.kind} {self.id} is known as rank {rank}. {others}")
        return ranked

    def ranks(self) -> list[LogFile]:
        """The output of those of its workers that have a rank, in the order of their ranks."""
        known = self.view.names().by_worker
        ranked = [
            (names.rank, _reading_order(log), log)
            for log in self.files()
            if log.kind == "worker-output"
            and (names := known.get(log.labels["worker"]))
            and names.rank is not None
        ]
        return [log for _, _, log in sorted(ranked, key=lambda one: one[:2])]

    def table(self, kind: str, filters: Sequence[Filter] = (), limit: int | None = None) -> Page:
        """The rows of a kind that have to do with it, such as a job's tasks or a task's workers."""
        state = self.view.state()
        if self.kind == "run":
            return state.rows(kind, filters, limit)
        column, values = self._relation(kind)
        if len(values) == 1:
            return state.rows(kind, [(column, "=", min(values)), *filters], limit)
        page = state.rows(kind, filters, None if values else 0)
        rows = [row for row in page.rows if row[column] in values]
        return Page(page.total, len(rows), rows[:limit])

    def nodes(self) -> list[Node]:
        """Newest first. One that has ended was last seen when it last wrote a log."""
        written = self.view.last_writes(self._places())
        return [
            replace(node, last_seen=written.get(node.id, node.last_seen)) if node.state == "ended" else node
            for node in self.summarised_nodes()
        ]

    def summarised_nodes(self) -> list[Node]:
        """Quicker than `nodes`, but `last_seen` may be too late for a node that has ended."""
        nodes = self.view.nodes(self._places())[::-1]
        if self.kind in ("run", "pod"):
            return nodes
        wanted = {self.id} if self.kind == "node" else {log.node for log in self.files()}
        return [node for node in nodes if node.id in wanted or None in wanted]

    def files(self, pattern: str | None = None) -> list[LogFile]:
        """Every log that belongs to it, or those whose name, or last part of it, matches a glob."""
        logs = [log for directory in self.directories() for log in directory.logs]
        if self.kind == "node":
            logs = [log for log in logs if log.node in (self.id, None)]
        elif self.kind not in ("run", "pod"):
            logs = self._own(logs)
        return logs if pattern is None else [hit for log in logs if (hit := matching_part(log, pattern))]

    def output(self, pattern: str | None = None) -> list[LogFile]:
        """What `raykeeper logs` prints: with no pattern, the logs that a person means by its output."""
        if pattern is not None:
            return self.files(pattern)
        if self.kind == "run":
            logs = [
                log for directory in self.view.open(self._places_with_drivers()) for log in directory.logs
            ]
        else:
            logs = self.files()
        if self.kind == "job" and not any(log.kind == "driver-output" for log in logs):
            logs = [*logs, *self._output_of_the_command()]
        errors = [log for log in logs if log.name.endswith(f"/{tune.ERROR}") and self.kind == "name"]
        for kinds in _OUTPUT[self.kind]:
            if chosen := [log for log in logs if log.kind in kinds]:
                return [*sorted(chosen, key=_reading_order), *errors]
        return errors or [log for log in logs if log.name == RAY_START_LOG]

    def gaps(self, logs: Sequence[LogFile] | None = None) -> list[Gap]:
        """What is known to be missing: from all of it, or from the given logs."""
        if logs is None and self.kind in ("run", "node", "pod"):
            return [gap for directory in self.directories() for gap in directory.gaps()]
        logs = self.files() if logs is None else logs
        names = {(log.place, log.name) for log in logs}
        return [
            gap
            for directory in self._holding(logs)
            for gap in directory.gaps()
            if gap.file is None or (directory.name, logical_name(gap.file)[0]) in names
        ]

    def backlog(self, logs: Sequence[LogFile] | None = None) -> int:
        """Bytes that live collectors have seen and not stored yet: of all of it, or of the given logs."""
        logs = self.files() if logs is None else logs
        return sum(one.backlog(log for log in logs if log.place == one.name) for one in self._holding(logs))

    def damage(self) -> list[str]:
        """Segments that should be there and cannot be read, in the directories opened so far."""
        places = self.view.opened(self._places(), self._worker)
        return [problem for directory in places for problem in directory.reader.damage]

    def directories(self) -> list[LogDirectory]:
        return self.view.open(self._places(), self._worker)

    @property
    def _worker(self) -> str:
        return self.id if self.kind == "worker" else ""

    def _has_said_all(self) -> bool:
        """Of a job. The output of `run`'s command may go on after it."""
        ends = [row["end_time"] or 0 if has_ended("jobs", row) else math.inf for row in self.rows()]
        is_over = time.time() - max(ends, default=math.inf) / 1000 > LAST_LINES_LAG
        return is_over and not self._output_of_the_command() and not self.backlog()

    def _output_of_the_command(self) -> list[LogFile]:
        """Under `run`, all of the command's drivers print there."""
        if "command" not in self.run.facts or any(row["submission_id"] for row in self.rows()):
            return []
        directories = self.view.open(self._places_with_drivers())
        return [log for one in directories for log in one.logs if log.name in (COMMAND_OUT, COMMAND_ERR)]

    def _holding(self, logs: Sequence[LogFile]) -> list[LogDirectory]:
        names = {log.place for log in logs}
        return [
            directory
            for directory in self.view.opened(self._places(), self._worker)
            if directory.name in names
        ]

    def _places(self) -> list[DirectorySummary]:
        places = self.view.places
        if self.kind in ("run", "name") or (self.kind in ("job", "submission") and len(places) <= FEW_PLACES):
            return places
        if self.kind == "pod":
            return [place for place in places if place.facts.get("pod") == self.id]
        prefix = self.id[:ID_PREFIX]
        if self.kind in ("task", "actor"):
            nodes = {row["node_id"] for row in self.rows()}
            workers = {(row.get("worker_id") or "")[:ID_PREFIX] for row in self.rows()}
            return [
                place
                for place in places
                if prefix in place.ids(self.kind)
                or workers & place.ids("worker")
                or any(node["id"] in nodes for node in place.node_records)
            ]
        return [
            place
            for place in places
            if prefix in place.ids_starting(self.kind, prefix) or place.sites & self.also_in
        ]

    def _places_with_drivers(self) -> list[DirectorySummary]:
        places = self.view.places
        if len(places) <= FEW_PLACES:
            return places
        return [
            place
            for place in places
            if place.ids("submission") or {node.get("role") for node in place.node_records} != {"worker"}
        ]

    def _own(self, logs: Sequence[LogFile]) -> list[LogFile]:
        """A job and its submission are two names for one thing."""
        if self.kind in ("task", "actor"):
            return self._of_its_workers(logs)
        if self.kind == "name":
            workers = self.named()
            errors = {name for known in workers.values() for name in known.errors}
            return [log for log in logs if log.labels.get("worker") in workers or log.name in errors]
        named = [log for log in logs if log.labels.get(self.kind) == self.id]
        if self.kind == "worker":
            return named
        links = {
            (kind, log.labels[kind]) for log in named for kind in ("job", "submission") if kind in log.labels
        }
        return [log for log in logs if any(log.labels.get(kind) == value for kind, value in links)]

    def _relation(self, kind: str) -> tuple[str, set[str]]:
        """The column that ties rows of a kind to it, and the values that do."""
        columns = schema_of(kind).columns
        if self.kind == "name" and "worker_id" in columns:
            return "worker_id", set(self.named())
        own = "node_id" if self.kind == "pod" else f"{self.kind}_id"
        if column := next((name for name in (own, f"driver_{own}") if name in columns), None):
            return column, {node.id for node in self.summarised_nodes()} if self.kind == "pod" else {self.id}
        wanted = "worker" if kind == "workers" else "actor" if kind == "actors" else "job"
        if self.kind == "submission" and kind != "workers":
            wanted = "job"
        values = {row.get(f"{wanted}_id") for row in self.rows()}
        if not any(values) or kind == "workers":
            values |= {log.labels.get(wanted) for log in self.files()}
        column = "creator_job_id" if kind == "placement_groups" else f"{wanted}_id"
        if column not in columns:
            return "node_id", {node.id for node in self.summarised_nodes()}
        return column, {value for value in values if value}

    def _of_its_workers(self, logs: Sequence[LogFile]) -> list[LogFile]:
        """A task has a worker for each attempt, and an actor one for each restart."""
        rows = self.rows()
        workers = {row.get("worker_id") for row in rows} - {None}
        processes = {(row["node_id"], str(row.get("pid"))) for row in rows}
        actors = {row["actor_id"] for row in rows if row.get("type") != "ACTOR_TASK" or not workers} - {None}
        return [
            log
            for log in logs
            if log.labels.get("worker") in workers
            or log.labels.get("actor") in actors
            or ("worker" in log.labels and (log.node, log.labels.get("pid")) in processes)
        ]


def parts_of_task(selection: Selection, note: Callable[[str], None], *, following: bool) -> list[TaskLog]:
    """A task's slices of its workers' logs, first attempt first. None, with a note, if it has none."""
    rows, state = selection.rows(), selection.view.state_about("task", selection.id)
    found = [state.task_log(row, suffix) for row in reversed(rows) for suffix in ("out", "err")]
    parts = [part for part in found if part]
    if following and rows[0]["state"] not in ("FINISHED", "FAILED"):
        note("The task is still running, so this follows its whole worker.")
    elif parts and all(part.is_slice for part in parts):
        return parts
    else:
        note("Ray did not note which lines are this task's, so this is the output of its whole worker.")
    return []


def matching_part(log: LogFile, pattern: str) -> LogFile | None:
    """A log's own name takes all of its generations. The name of a rotated file takes that one."""

    def matches(path: str) -> bool:
        return any(name == pattern or fnmatchcase(name, pattern) for name in (path, os.path.basename(path)))

    if matches(log.name):
        return log
    parts = [part for part, path in zip(log.generations, log.paths, strict=True) if matches(path)]
    return log.narrowed_to(parts) if parts else None


def _reading_order(log: LogFile) -> tuple[float, str, bool]:
    """Older submissions first. Of a pair, standard output comes before standard error, where crashes are."""
    stem, _, suffix = log.name.rpartition(".")
    return log.modified if "submission" in log.labels else 0, f"{log.place}/{stem}", suffix == "err"
