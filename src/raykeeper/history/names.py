"""The names that people give workers: a rank, a trial, a Serve replica, an actor's class or name, a task."""

from __future__ import annotations

import re
from collections import defaultdict
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field
from functools import cached_property

from raykeeper.history.logdir import LogDirectory
from raykeeper.history.logfile import LogFile
from raykeeper.history.record_streams import records_in
from raykeeper.history.state.run_state import RunState
from raykeeper.raycompat import tune
from raykeeper.raycompat.logs import failures
from raykeeper.raycompat.state.schemas import Row
from raykeeper.records import names

_RANK = re.compile(r"rank[ :=_-]?(\d{1,9})", re.IGNORECASE)
_SORTS = ("trial", "deployment", "replica", "actor", "task")
_REPLICA = re.compile(r"SERVE_REPLICA::(?:(?P<app>.*?)#)?(?P<deployment>[^#]+)#(?P<id>[^#]+)")
_REPLICAS_CLASS = re.compile(r"ServeReplica:(?:(?P<app>[^:]*):)?(?P<deployment>.+)")
_CONTROLLERS = ("TrainController", "_Inner", "TrainTrainable")
_RANKS_WITHIN = 16 << 20
# Ray's libraries run the user's code in these, whose own names say nothing.
_WRAPPERS = ("RayTrainWorker", "ImplicitFunc", failures.SUPERVISOR, *_CONTROLLERS)


@dataclass
class WorkerNames:
    """What one worker is called. `labels` are for people, the most telling first."""

    labels: list[str] = field(default_factory=list)
    refs: set[tuple[str, str]] = field(default_factory=set)  # A sort of name, and the name.
    rank: int | None = None
    errors: list[str] = field(default_factory=list)  # The logs that hold its trials' errors.
    has_moved_on: bool = False  # From this trial to another, whose failure is not this one's.


def parse_name(ref: str) -> tuple[str, str]:
    """The sort of name that a REF asks for, or "" for any, and the name."""
    if rank := _RANK.fullmatch(ref):
        return "rank", str(int(rank[1]))
    sort, name = [*re.split("[: ]", ref, maxsplit=1), ""][:2]
    return (sort, name) if sort in _SORTS and name else ("", ref)


class RunNames:
    """The names of the workers in some log directories of a run."""

    def __init__(self, directories: Sequence[LogDirectory], state: RunState) -> None:
        self._directories, self._state = directories, state
        self._logs = [log for directory in directories for log in directory.logs]

    def workers_called(self, ref: str) -> dict[str, WorkerNames]:
        """A task's name counts only if nothing else has it, since reading tasks is slow."""
        sort, name = parse_name(ref)
        found = {
            worker: known
            for worker, known in self.by_worker.items()
            if any(its == name and sort in ("", its_sort) for its_sort, its in known.refs)
        }
        found |= {
            worker: own for worker, own in self._trials if worker in found and ("trial", name) in own.refs
        }
        if found or sort not in ("", "task"):
            return found
        workers = (task.worker_id for task in self._state.task_briefs() if is_called(task.name, name))
        return {id: self.by_worker.get(id, WorkerNames()) for id in workers if id} or {
            log.labels["worker"]: WorkerNames()
            for log in (self._logs if sort or not self._state.task_briefs() else [])
            if log.kind == "worker-output" and f":task_name:{name}\n".encode() in log.sample(4096)
        }

    @cached_property
    def by_worker(self) -> dict[str, WorkerNames]:
        found: dict[str, WorkerNames] = defaultdict(WorkerNames)
        for worker, rank in self._ranks():
            found[worker].rank = rank
        for known in found.values():
            known.labels.append(f"rank {known.rank}")
            known.refs.add(("rank", str(known.rank)))
        for worker, own in self._trials:
            found[worker].labels += own.labels
            found[worker].refs |= own.refs
            found[worker].errors += own.errors
        for worker, actor in self._actors:
            _name_actor(found[worker], actor)
        return dict(found)

    @cached_property
    def _trials(self) -> list[tuple[str, WorkerNames]]:
        """Tune may reuse a worker for trial after trial, until one fails. So that one comes first."""
        stored = {log.name for log in self._logs}
        trials = records_in(self._directories, names.CHANNEL, names.TRIALS, names.TrialRecord)
        trials.sort(key=lambda one: (tune.error_log(one.folder) not in stored, -one.time))
        found: list[tuple[str, WorkerNames]] = []
        taken: set[str] = set()
        for trial in trials:
            called, errors = tune.names_of(trial.folder, trial.id), [tune.error_log(trial.folder)]
            for worker in self._workers_at(trial.ip, trial.pid):
                refs = {("trial", name) for name in called}
                found.append(
                    (worker, WorkerNames([f"trial {called[0]}"], refs, None, errors, worker in taken))
                )
                taken.add(worker)
        return found

    @cached_property
    def _actors(self) -> list[tuple[str, Row]]:
        """Each worker that an actor has lived in."""
        rows = self._state.rows("actors").rows
        by_id = {row["actor_id"]: row for row in rows}
        by_process = {(row["node_id"], str(row["pid"])): row for row in rows}
        found = {
            log.labels["worker"]: row
            for log in self._logs
            if "worker" in log.labels
            and (
                row := by_id.get(log.labels.get("actor"))
                or by_process.get((log.node, log.labels.get("pid", "")))
            )
        }
        return list(found.items())

    @cached_property
    def _by_process(self) -> dict[tuple[str | None, str | None], str]:
        """By address or directory, and pid. Of the workers that had one pid, the last."""
        return {
            (where, log.labels.get("pid")): log.labels["worker"]
            for log in sorted(self._logs, key=lambda log: log.modified)
            for where in (log.labels.get("ip"), log.place)
            if "worker" in log.labels
        }

    def _workers_at(self, where: str, pid: int) -> list[str]:
        return list(filter(None, [self._by_process.get((where, str(pid)))]))

    def _ranks(self) -> Iterator[tuple[str, int]]:
        """Train's come last, and so stand. It lists them as it starts a group, whatever the framework."""
        for directory in self._directories:
            for record in records_in([directory], names.CHANNEL, names.RANKS, names.RankRecord):
                yield from ((worker, record.rank) for worker in self._workers_at(directory.name, record.pid))
        if not any(failures.is_a_train_worker(row["class_name"] or "") for _, row in self._actors):
            return
        leaders = {worker for worker, row in self._actors if row["class_name"] in _CONTROLLERS}
        for log in self._logs:
            kind = log.kind
            if kind == "driver-output" or (kind == "worker-output" and log.labels["worker"] in leaders):
                for (ip, pid), rank in failures.ranks_in(_ends_of(log)).items():
                    yield from ((worker, int(rank)) for worker in self._workers_at(ip, pid))


def is_called(task_name: str | None, name: str) -> bool:
    return task_name is not None and name in (task_name, task_name.rpartition(".")[2])


def _ends_of(log: LogFile) -> str:
    """Only the lines that list ranks."""
    text = log.sample(_RANKS_WITHIN) + (
        log.sample(_RANKS_WITHIN, of_end=True) if log.size > _RANKS_WITHIN else b""
    )
    return b"\n".join(line for line in text.split(b"\n") if b") world_rank=" in line).decode(errors="replace")


def _name_actor(known: WorkerNames, actor: Row) -> None:
    kind, name = actor["class_name"] or "", actor["name"] or ""
    known.refs.update(("actor", one) for one in (kind, name) if one)
    if replica := _REPLICA.fullmatch(name) or _REPLICAS_CLASS.fullmatch(kind):
        deployment, id = replica["deployment"], replica.groupdict().get("id")
        known.labels.append(f"replica {id} of {deployment}" if id else f"deployment {deployment}")
        known.refs.update(("deployment", one) for one in (deployment, f"{replica['app']}:{deployment}"))
        known.refs.update([("replica", id)] if id else [])
    elif kind and kind not in _WRAPPERS:
        known.labels.append(f"actor {name} ({kind})" if name else f"actor {kind}")
