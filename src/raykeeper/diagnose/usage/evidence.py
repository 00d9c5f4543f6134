"""Reads the events of a run's GPUs and the samples of its nodes, and adds what they show to its findings."""

from __future__ import annotations

import contextlib
from collections.abc import Callable, Sequence
from dataclasses import replace
from functools import cached_property, partial
from itertools import pairwise

from raykeeper.archive.catalog import list_runs
from raykeeper.diagnose.evidence.model import JobEvidence
from raykeeper.diagnose.model import Finding
from raykeeper.diagnose.usage import memory
from raykeeper.diagnose.usage.gpu_faults import ONE_FAULT, GpuFault, faults_among, with_gpu_faults
from raykeeper.errors import RaykeeperError
from raykeeper.history.logdir import LogDirectory
from raykeeper.history.names import RunNames
from raykeeper.history.record_streams import host_samples, records_in
from raykeeper.history.runview import RunView, each_view
from raykeeper.raycompat.state.schemas import is_number
from raykeeper.records import gpus, witness
from raykeeper.records.witness import GpuUser

_MOST_FAULTS, _MOST_EXPLAINED = 20, 10


class UsageEvidenceReader:
    """The usage of some log directories of a run."""

    def __init__(self, view: RunView, directories: Sequence[LogDirectory], names: RunNames) -> None:
        self._view, self._directories, self._names = view, directories, names

    def explain(
        self, findings: Sequence[Finding], jobs: Sequence[JobEvidence], wanted: Callable[[Finding], bool]
    ) -> list[Finding]:
        succeeded = {id for job in jobs if job.end.outcome == "succeeded" for id in job.ids}
        faults = [
            self._fault(directory, event, succeeded)
            for directory in self._directories
            for event in faults_among(records_in([directory], gpus.CHANNEL, gpus.EVENTS, gpus.GpuEvent))[
                -_MOST_FAULTS:
            ]
        ]
        found = with_gpu_faults(findings, faults, wanted)
        return [*map(self._with_memory, found[:_MOST_EXPLAINED]), *found[_MOST_EXPLAINED:]]

    def _with_memory(self, found: Finding) -> Finding:
        is_of_a_child = memory.is_of_a_killed_child(found)
        if not (is_of_a_child or found.cause in (*memory.OF_A_NODE, *memory.OF_A_GPU)) or not found.time:
            return found
        labelled = (
            (one, log.labels)
            for worker in found.workers[:1]
            for one in self._directories
            for log in one.logs
            if log.labels.get("worker") == worker and "pid" in log.labels
        )
        homes = (one for one in self._directories if any(node["id"] == found.node for node in one.nodes))
        directory, labels = next(labelled, (next(homes, None), {}))
        if directory is None:
            return found
        samples = host_samples(directory)
        if is_of_a_child:
            exits = records_in([directory], witness.CHANNEL, witness.EXITS, witness.ProcessExit)
            has_run_out = memory.has_run_out(samples, exits, found.time)
            course = memory.course_of_memory(samples, found.time) if has_run_out else None
            return replace(memory.as_killed_child(found, has_run_out), memory=course)
        if found.cause in memory.OF_A_NODE:
            course = memory.course_of_memory(samples, found.time)
            is_a_leak = found.outcome != "recovered" and "grew steadily" in (course or "").partition(". ")[0]
            return replace(
                found, memory=course, fix=f"{memory.IF_A_LEAK} {found.fix}" if is_a_leak else found.fix
            )
        pid = int(labels["pid"]) if labels else found.pid
        held = memory.holders_of_gpu(samples, found.time, pid, partial(self._name_of, directory))
        return replace(found, gpu=held[0], memory=held[1]) if held else found

    def _fault(self, directory: LogDirectory, event: gpus.GpuEvent, succeeded: set[str]) -> GpuFault:
        ours = [user for user in event.users if user.name]
        labels = [self._labels_of(directory, user) for user in ours]
        jobs = tuple(dict.fromkeys(one["job"] for one in labels if "job" in one))
        return GpuFault(
            event,
            node=directory.nodes[-1]["id"] if directory.nodes else directory.name,
            host=directory.place.facts.get("host", directory.name[:12]),
            names=tuple(dict.fromkeys(self._label_of(directory, user) for user in ours)),
            workers=tuple(one["worker"] for one in labels if "worker" in one),
            jobs=jobs,
            earlier=self._earlier_faults(event),
            has_survived=succeeded.issuperset(jobs),
        )

    def _labels_of(self, directory: LogDirectory, user: GpuUser) -> dict[str, str]:
        own = (log for log in directory.logs if user.name and log.labels.get("pid") == str(user.pid))
        return {
            key: value
            for log in sorted(own, key=lambda log: log.modified)
            for key, value in log.labels.items()
        }

    def _label_of(self, directory: LogDirectory, user: GpuUser) -> str:
        known = self._names.by_worker.get(self._labels_of(directory, user).get("worker", ""))
        return known.labels[0] if known and known.labels else user.name

    def _name_of(self, directory: LogDirectory, user: GpuUser) -> str:
        return f"{self._label_of(directory, user) or 'a process outside this Ray'} (pid {user.pid})"

    def _earlier_faults(self, event: gpus.GpuEvent) -> int | None:
        if not event.uuid or self._all_faults is None:
            return None
        times = sorted(time for uuid, time in self._all_faults if uuid == event.uuid and time < event.time)
        return sum(later - time > ONE_FAULT for time, later in pairwise([*times, event.time]))

    @cached_property
    def _all_faults(self) -> set[tuple[object, float]] | None:
        """Of every run, by the GPU's UUID."""
        with contextlib.suppress(RaykeeperError):
            return {
                (row.get("uuid"), row["time"])
                for view in each_view(self._view.store, list_runs(self._view.store))
                for place in view.places
                for heard in place.heard
                for row in heard.summary.tables.get(gpus.FAULTS_TABLE, ())
                if is_number(row.get("time")) and isinstance(row.get("uuid"), str)
            }
        return None
