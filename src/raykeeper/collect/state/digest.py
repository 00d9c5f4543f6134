"""What a summary says of Ray's state: jobs, departures, and the tasks, actors and leases of a site."""

from __future__ import annotations

import math
import threading
from collections import deque
from collections.abc import Callable, Iterable, Mapping, Sequence

from msgspec.structs import replace

from raykeeper.archive.catalog import ID_PREFIX
from raykeeper.archive.records import SiteSummary, StreamRecord, unescape_path
from raykeeper.raycompat.logs import departures
from raykeeper.raycompat.logs.labels import link_drivers
from raykeeper.raycompat.logs.layout import is_dashboard_module_log
from raykeeper.raycompat.state.events import lease_in, rows_in, submitter_pid
from raykeeper.raycompat.state.jobs import brief_job
from raykeeper.raycompat.state.rows_from_logs import drivers_in, rows_from_log, users_jobs
from raykeeper.raycompat.state.schemas import Row, fold, has_ended, id_of, well_typed
from raykeeper.records.gpus import FAULTS_TABLE, GpuEvent
from raykeeper.records.removed_jobs import RemovedJob, without_jobs
from raykeeper.records.witness import EXITS, ProcessExit

MOST_JOBS = 5000
_MOST_PREFIXES = 512
_MOST_GPU_FAULTS = 200
_MOST_DEAD_NODES = 1000  # As many as the GCS remembers.
_OF_A_DEAD_NODE = ("node_id", "state", "end_time_ms")


class IdPrefixes:
    """The starts of any number of ids in bounded space: the more ids, the shorter the starts."""

    def __init__(self) -> None:
        self.values: set[str] = set()
        self._length = ID_PREFIX

    def add(self, ids: Iterable[str]) -> None:
        self.values.update(value[: self._length] for value in ids)
        while len(self.values) > _MOST_PREFIXES:
            self._length -= 1
            self.values = {value[: self._length] for value in self.values}


class StateDigest:
    """What a site's summary says of Ray's state. Safe from any thread."""

    def __init__(self) -> None:
        self.changed = False  # The jobs or their nodes have, since the last summary.
        self.told_before = 0.0  # Jobs that ended earlier are left out, so that they can expire.
        self.removed: Sequence[RemovedJob] = ()
        self._lock = threading.Lock()
        self._prefixes = {kind: IdPrefixes() for kind in ("task", "actor", "lease")}
        self._jobs: dict[str, Row] = {}
        self._dead_nodes: dict[str, Row] = {}
        self._departures = departures.DriverDepartures()
        self._exits: deque[Row] = deque(maxlen=MOST_JOBS)
        self._gpu_faults: deque[Row] = deque(maxlen=_MOST_GPU_FAULTS)
        self._recorded_jobs = False
        self._submitters: set[str | None] = set()

    def see_ids(self, kind: str, ids: Iterable[str]) -> None:
        with self._lock:
            self._prefixes[kind].add(ids)

    def see_row(self, kind: str, row: Row, *, recorded: bool = True) -> None:
        if kind in ("actors", "tasks"):
            self.see_ids(kind.removesuffix("s"), [id_of(kind, row)])
        elif kind == "jobs" and not any(job.owns(row) for job in self.removed):
            row = well_typed(row)
            with self._lock:
                accounts = [self._jobs.get(key := id_of(kind, row), {}), brief_job(row)]
                self._jobs[key] = fold(kind, accounts if recorded else accounts[::-1])
                if len(self._jobs) > MOST_JOBS:
                    del self._jobs[min(self._jobs, key=lambda job: self._jobs[job].get("start_time") or 0)]
                self._recorded_jobs |= recorded
                self.changed = True
        elif kind == "nodes" and recorded and row.get("state") == "DEAD":
            with self._lock:
                self._dead_nodes[id_of(kind, row)] = {key: row.get(key) for key in _OF_A_DEAD_NODE}
                if len(self._dead_nodes) > _MOST_DEAD_NODES:
                    del self._dead_nodes[next(iter(self._dead_nodes))]
                self.changed = True

    def see_exit(self, driver: ProcessExit) -> None:
        with self._lock:
            self._exits.append({key: getattr(driver, key) for key in ("pid", "time", "status", "began")})
            self.changed = True

    def see_gpu_event(self, event: GpuEvent) -> None:
        if event.uuid and event.meaning.blame == "hardware":
            with self._lock:
                self._gpu_faults.append({"uuid": event.uuid, "time": event.time})
                self.changed = True

    def see_event(self, event: Row) -> None:
        if lease := lease_in(event):
            self.see_ids("lease", lease[:1])
        self._submitters.add(submitter_pid(event))
        for kind, row in rows_in(event):
            self.see_row(kind, row, recorded=False)

    def see_raylet_lines(self, log: str, lines: bytes, utc_offset: Callable[[], int | None]) -> None:
        with self._lock:
            self.changed |= self._departures.read(log, lines, utc_offset)

    def leave_out(self, removed: Sequence[RemovedJob]) -> None:
        """From now on, and so that a later job with the same id does not inherit from one of them."""
        if removed != self.removed:
            with self._lock:
                self.removed, self.changed = removed, True
                self._jobs = {
                    k: row for k, row in self._jobs.items() if not any(job.owns(row) for job in removed)
                }

    def hand_over(self) -> None:
        """Forget what is over. The last summary, which stays, has it."""
        with self._lock:
            self._jobs = {key: row for key, row in self._jobs.items() if not has_ended("jobs", row)}
            self._departures.forget()
            for table in (self._exits, self._gpu_faults, self._dead_nodes):
                table.clear()

    def add_to(self, summary: SiteSummary, streams: Sequence[StreamRecord]) -> SiteSummary:
        with self._lock:
            self.changed = False
            prefixes = {kind: sorted(found.values) for kind, found in self._prefixes.items() if found.values}
            jobs = [
                row
                for row in self._jobs.values()
                if (row.get("end_time") or math.inf) >= self.told_before * 1000
            ]
            left = self._departures.rows()
            dead_nodes, exits = list(self._dead_nodes.values()), list(self._exits)
            gpu_faults = list(self._gpu_faults)
        logs = _logs_of_jobs(streams)
        implied = users_jobs(_jobs_in(logs), logs.items(), self._submitters, recorded=self._recorded_jobs)
        named = {(row.get("submission_id"), row.get("job_id")) for row in jobs}
        implied = [row for row in implied if (row.get("submission_id"), row.get("job_id")) not in named]
        tables = {"jobs": [*implied[-MOST_JOBS:], *jobs], departures.TABLE: left, EXITS: exits}
        drivers = drivers_in((name, labels, labels.get("node")) for name, labels in logs.items())
        more = {departures.DRIVERS_TABLE: drivers[-MOST_JOBS:], departures.DEAD_NODES_TABLE: dead_nodes}
        more[FAULTS_TABLE] = gpu_faults
        tables |= {name: rows for name, rows in more.items() if rows}
        return without_jobs(replace(summary, prefixes=prefixes, tables=tables), self.removed)


def _logs_of_jobs(streams: Sequence[StreamRecord]) -> dict[str, dict[str, str]]:
    """The labels of drivers' and submissions' logs, by name."""
    logs = {
        unescape_path(stream.name): {**stream.labels, **stream.ids}
        for stream in streams
        if "submission" in stream.ids or "core-driver" in stream.name or is_dashboard_module_log(stream.name)
    }
    # Linking is quadratic, and a cluster with many jobs has them recorded.
    for name, job in link_drivers(logs).items() if len(logs) < _MOST_PREFIXES else ():
        logs[name]["job"] = job
    return logs


def _jobs_in(logs: Mapping[str, Mapping[str, str]]) -> list[Row]:
    return [
        brief_job(row)
        for name, labels in logs.items()
        for kind, row in rows_from_log(name, labels, labels.get("node"))
        if kind == "jobs"
    ]
