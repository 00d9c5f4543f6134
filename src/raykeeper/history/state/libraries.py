"""Reads the rows of Serve, Data and Train from a run's logs, and ties them to Ray's own."""

from __future__ import annotations

import contextlib
import math
import re
from collections import defaultdict
from collections.abc import Callable, Iterator, Sequence
from functools import cached_property

from raykeeper.errors import DamageError
from raykeeper.history.logdir import LogDirectory
from raykeeper.history.logfile import LogFile
from raykeeper.history.model import Gap
from raykeeper.history.outcomes import Cutoff, end_row
from raykeeper.history.state.reader import StateReader, TaskTable, utc_offset_at
from raykeeper.raycompat.libraries import data, serve, train
from raykeeper.raycompat.libraries.entries import LogEntry, entries_in
from raykeeper.raycompat.state.schemas import SCHEMAS, Row, has_ended

MOST_DATASETS = 500  # Of a node.
_START, _END = 256 << 10, 2 << 20  # What is read of a long log.
_END_OF_A_CONTROLLERS = 16 << 20
_SLACK_MS = 2000
_JOB_ENDED = "Its job ended while this was still going."


class LibraryState:
    """Each library is read when it is first asked for. `table` gives the rows of Ray's own kinds."""

    def __init__(
        self,
        reader: StateReader,
        table: Callable[[str], list[Row]],
        tasks: Callable[[], TaskTable],
        ending: Cutoff | None,
    ) -> None:
        self.gaps: list[Gap] = []
        self._reader, self._table, self._tasks, self._ending = reader, table, tasks, ending
        self._read: dict[str, dict[str, list[Row]]] = {}

    def rows(self, kind: str) -> list[Row]:
        """Masked, and with what was still going ended as its job or its run did."""
        library, columns = SCHEMAS[kind].library, SCHEMAS[kind].columns
        if library not in self._read:
            self._read[library] = {"serve": self._serve, "data": self._data, "train": self._train}[library]()
        rows = [{column: row.get(column) for column in columns} for row in self._read[library].get(kind, ())]
        from raykeeper.redact.masker import RecordMasker  # Its patterns would slow every command's start.

        masker = RecordMasker()
        for one in (one for row in rows for one in (row, *(row.get("changes") or ()))):
            if message := one["message"]:
                one["message"] = masker.text(message)
        return [end_row(kind, row, self._end_of(row) if library != "serve" else self._ending) for row in rows]

    def _end_of(self, row: Row) -> Cutoff | None:
        job = self._jobs.get(row["job_id"])
        if job and has_ended("jobs", job) and job["end_time"] and not job["error_type"]:
            return Cutoff(int(job["end_time"]), _JOB_ENDED)
        return self._ending

    @cached_property
    def _jobs(self) -> dict[str, Row]:
        return {job["job_id"]: job for job in self._table("jobs") if job["job_id"]}

    def _logs(self, directory: LogDirectory, name: re.Pattern[str]) -> list[tuple[re.Match[str], LogFile]]:
        logs = sorted((log for log in directory.logs if "/" in log.name), key=lambda log: log.modified)
        return [(match, log) for log in logs if (match := name.fullmatch(log.name))]

    def _entries(self, log: LogFile, offset: int, most: int = _END) -> Iterator[LogEntry]:
        cut = max(_START, log.size - most)
        for start, end in ((0, _START), (cut, None)) if cut > _START else ((0, None),):
            with contextlib.suppress(DamageError):  # The reader remembers it.
                yield from entries_in(b"".join(log.chunks(start, end)), offset)

    def _serve(self) -> dict[str, list[Row]]:
        history = serve.ServeHistory()
        for directory in self._reader.directories:
            for _, log in self._logs(directory, serve.LOG):
                if log.size > _START + _END_OF_A_CONTROLLERS:
                    self.gaps.append(
                        Gap("limit", "Only its start and its end were read.", log.node, log.name)
                    )
                for entry in self._entries(log, _offset(directory, log), _END_OF_A_CONTROLLERS):
                    history.read(entry)
        rows = {
            kind: serve.merged(kind, history.rows[kind], self._reader.recorded_at(kind, math.inf))
            for kind in serve.KINDS
        }
        actors = {one["name"]: one for one in self._table("actors")} if rows["replicas"] else {}
        for row in rows["replicas"]:
            actor = actors.get(serve.actor_name(row), {})
            row |= {
                key: row[key] or actor.get(key) or None for key in ("actor_id", "job_id", "node_id", "pid")
            }
        for kind, key in (("applications", "application"), ("deployments", "deployment")):
            jobs = {one[key]: one["job_id"] for one in rows["replicas"] if one["job_id"]}
            rows[kind] = [{**row, "job_id": jobs.get(row[key])} for row in rows[kind]]
        return rows

    def _data(self) -> dict[str, list[Row]]:
        datasets: list[Row] = []
        for directory in self._reader.directories:
            history, logs = data.DataHistory(), self._logs(directory, data.LOG)
            if len(logs) > MOST_DATASETS:
                detail = f"Of {len(logs)} datasets, only the last {MOST_DATASETS} are listed."
                self.gaps.append(Gap("limit", detail, logs[-1][1].node))
            offset = _offset(directory, logs[-1][1]) if logs else 0
            for name, log in logs[-MOST_DATASETS:]:
                history.read(name[1], self._entries(log, offset))
            if any(one["status"] == "FAILED" for one in history.datasets.values()):
                for log in [log for name in data.ERROR_LOGS for log in directory.logs if log.name == name][
                    :1
                ]:
                    history.read_errors(self._entries(log, offset))
            datasets += [{**one, "node_id": logs[-1][1].node} for one in history.datasets.values()]
        for dataset in datasets:
            dataset |= {**data.output_of(dataset), "job_id": self._job_of(dataset)}
            for operator in dataset["operators"]:
                operator["job_id"] = dataset["job_id"]
        return {"datasets": datasets, "operators": [one for row in datasets for one in row["operators"]]}

    def _job_of(self, dataset: Row) -> str | None:
        """The log does not say. Where several jobs were going, the first task of its operators does."""
        began = dataset["start_time_ms"]
        going = [
            id
            for id, job in self._jobs.items()
            if (job["start_time"] or 0) <= began <= (job["end_time"] or math.inf) + _SLACK_MS
        ]
        if len(going) < 2:
            return next(iter(going), None)
        tasks = (task for one in dataset["operators"] for task in self._tasks_by_name.get(one["name"], ()))
        later = [(when, job) for when, job in tasks if when >= began and job in going]
        return min(later)[1] if later else None

    @cached_property
    def _tasks_by_name(self) -> dict[str, list[tuple[float, str | None]]]:
        """Newest first. The task of a pool of actors is named after its operator too."""
        found: dict[str, list[tuple[float, str | None]]] = defaultdict(list)
        for task in self._tasks().briefs():
            name = (task.name or "").removeprefix("MapWorker(").removesuffix(").submit")
            found[name].append((task.creation_time_ms or 0, task.job_id))
        return found

    def _train(self) -> dict[str, list[Row]]:
        rows: dict[str, list[Row]] = {kind: [] for kind in train.KINDS}
        for directory in self._reader.directories:
            for name, log in self._logs(directory, train.LOG):
                entries = self._entries(log, 0, _END_OF_A_CONTROLLERS)
                for kind, found in train.rows_of_controller(name[1], entries).items():
                    rows[kind] += found
        logs = (log for one in self._reader.directories if rows["train_workers"] for log in one.logs)
        homes = {(log.labels.get("ip"), log.labels.get("pid")): log for log in _by_age(logs)}
        actors = {(one["node_id"], one["pid"]): one for one in self._table("actors")} if homes else {}
        for row in rows["train_workers"]:
            if its := homes.get((row["ip"], str(row["pid"]))):
                actor = its.labels.get("actor") or actors.get((its.node, row["pid"]), {}).get("actor_id")
                row |= {"worker_id": its.labels.get("worker"), "node_id": its.node, "actor_id": actor}
        return rows


def _by_age(logs: Iterator[LogFile]) -> Sequence[LogFile]:
    return sorted((log for log in logs if "worker" in log.labels), key=lambda log: log.modified)


def _offset(directory: LogDirectory, log: LogFile) -> int:
    return utc_offset_at(directory, log.sample(_START, of_end=True), log.modified) or 0
