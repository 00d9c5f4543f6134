"""Measures a session's processes and their children, each under the name of its actor or task."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Iterable, Mapping
from typing import NamedTuple

from raykeeper.host import usage
from raykeeper.host.processes import arguments_of
from raykeeper.raycompat import node_metrics
from raykeeper.raycompat.stacks import is_rays_own_driver, title_of
from raykeeper.records import witness
from raykeeper.records.witness import Consumer

_BY_MEMORY, _BY_CPU = 6, 3
_STRANGERS_FOR = 10  # Measurements, after which their pids may be other processes'.


class ProcessUse(NamedTuple):
    """One process. `root` is the worker, driver or daemon that it belongs to."""

    root: int
    name: str
    memory: int
    cpu: float


class ConsumerMeter:
    """Remembers enough between measurements to give rates, and to pass over other people's processes."""

    def __init__(self, session: str) -> None:
        self._session = session
        self._before: dict[tuple[int, int], float] = {}
        self._strangers: set[int] = set()
        self._count = 0

    def measure(self, parts: Mapping[int, str], seconds: float) -> dict[int, ProcessUse]:
        """By pid. `parts` are those that the witness knows, and `seconds` have passed since the last call."""
        pids = set(usage.process_ids())
        self._count += 1
        self._strangers = self._strangers & pids - parts.keys() if self._count % _STRANGERS_FOR else set()
        found: dict[int, ProcessUse] = {}
        counted = {}
        for one in sorted(filter(None, map(usage.counters_of, pids - self._strangers)), key=_age):
            root, name = self._owner(one, parts, found.get(one.parent))
            if not name:
                self._strangers.add(one.pid)
                continue
            key = one.pid, one.started
            counted[key] = one.cpu_seconds
            # One that is new to us may be much older than the last measurement.
            span = seconds if key in self._before else max(seconds, one.age)
            cpu = (one.cpu_seconds - self._before.get(key, 0.0)) / span if span > 0 else 0.0
            found[one.pid] = ProcessUse(root, name, usage.private_bytes(one.pid), cpu)
        self._before = counted
        return found

    def _owner(
        self, process: usage.ProcessCounters, parts: Mapping[int, str], parent: ProcessUse | None
    ) -> tuple[int, str]:
        pid, part = process.pid, parts.get(process.pid)
        if part is None and parent and parent.name != node_metrics.DRIVER:
            return parent.root, parent.name
        arguments = arguments_of(pid)
        if part:
            return pid, name_of(part, arguments)
        # The dashboard and the monitors are children of whoever started Ray, or of nobody.
        if any(self._session in one for one in arguments) and any("/ray/" in one for one in arguments[:3]):
            return pid, node_metrics.RAY_ITSELF
        return (parent.root, parent.name) if parent else (pid, "")


def _age(process: usage.ProcessCounters) -> tuple[int, int]:
    return process.started, process.pid


def name_of(part: str, arguments: list[str]) -> str:
    if part == witness.WORKER:
        return node_metrics.consumer_name(title_of(arguments)) or node_metrics.IDLE_WORKERS
    is_the_users = part == witness.DRIVER and not is_rays_own_driver(arguments)
    return node_metrics.DRIVER if is_the_users else node_metrics.RAY_ITSELF


def by_name(uses: Iterable[ProcessUse]) -> list[Consumer]:
    groups: dict[str, list[ProcessUse]] = defaultdict(list)
    for use in uses:
        groups[use.name].append(use)
    return [
        Consumer(
            name,
            len({use.root for use in group}),
            max(group, key=lambda use: use.memory).root,
            sum(use.memory for use in group),
            round(sum(use.cpu for use in group), 2),
        )
        for name, group in groups.items()
    ]


def largest(consumers: Iterable[Consumer]) -> tuple[Consumer, ...]:
    """Those that are worth storing."""
    by_memory = sorted(consumers, key=lambda one: -one.memory)
    busy = sorted((one for one in by_memory[_BY_MEMORY:] if one.cpu >= 0.1), key=lambda one: -one.cpu)
    return tuple(
        one._replace(memory=rounded(one.memory)) for one in (*by_memory[:_BY_MEMORY], *busy[:_BY_CPU])
    )


def rounded(size: int) -> int:
    """To four digits. The others are noise, which does not compress."""
    return round(size, 4 - len(str(size)))
