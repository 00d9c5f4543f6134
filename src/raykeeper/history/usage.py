"""What each node of a run used over time, who used it, and what died there."""

from __future__ import annotations

import math
import signal
from bisect import bisect_left
from collections import defaultdict
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from itertools import pairwise
from operator import attrgetter, mul
from typing import Literal, NamedTuple, TypeVar

import msgspec
from msgspec import Raw

from raykeeper.history.growth import Growth, Point, growth_of
from raykeeper.history.logdir import LogDirectory
from raykeeper.history.record_streams import decode_lines, records_in
from raykeeper.records import gpus, witness
from raykeeper.records.witness import Consumer, GpuSample, HostSample, ProcessExit
from raykeeper.wording import memory_text

Unit = Literal["bytes", "bytes/s", "cores", "percent"]

_NAMED_WITHIN, _STOPPING, _ONE_KILL = 90.0, 1.0, 10.0
_LEAST_TOP = {"bytes": 1 << 20, "bytes/s": 1 << 16, "cores": 1, "percent": 100}
_T = TypeVar("_T")


class Metric(NamedTuple):
    """One field of the samples. Its limit is another."""

    label: str
    unit: Unit
    field: str
    limit: str = ""


METRICS = {
    "cpu": Metric("CPU", "cores", "cpu", "cpus"),
    "ray_cpu": Metric("CPU of Ray", "cores", "own_cpu"),
    "memory": Metric("Memory", "bytes", "memory_used", "memory_limit"),
    "ray_memory": Metric("Memory of Ray", "bytes", "own_memory"),
    "object_store": Metric("Object store", "bytes", "store_used", "store_size"),
    "spilled": Metric("Spilled", "bytes", "spilled"),
    "disk": Metric("Disk", "bytes", "disk_used"),
    "network_in": Metric("Network in", "bytes/s", "received"),
    "network_out": Metric("Network out", "bytes/s", "sent"),
}


class _Sample(HostSample, frozen=True, gc=False):
    """With its lists left undecoded. They are most of the work, and a chart needs few of them."""

    largest: Raw = Raw()  # type: ignore[assignment]
    consumers: Raw = Raw()  # type: ignore[assignment]
    gpus: Raw = Raw()  # type: ignore[assignment]


_CONSUMERS = msgspec.json.Decoder(tuple[Consumer, ...])
_GPUS = msgspec.json.Decoder(tuple[GpuSample, ...])


@dataclass(frozen=True)
class Series:
    """One quantity over time."""

    label: str
    unit: Unit
    times: Sequence[float]
    values: Sequence[float]
    limit: float | None = None

    @property
    def peak(self) -> float:
        return max(self.values)

    @property
    def top(self) -> float:
        """Of a plot, so that noise stays flat."""
        return max(self.peak, _LEAST_TOP[self.unit])

    @property
    def mean(self) -> float:
        """By time, since samples come faster at the start."""
        spans = [b - a for a, b in pairwise(self.times)]
        total = sum(spans)
        return float(sum(map(mul, spans, self.values[1:]))) / total if total else self.peak

    def peaks(self, start: float, end: float, count: int) -> list[float | None]:
        """The highest value in each of so many equal spans, or None where it has no sample."""
        step = max(end - start, 1e-3) / count
        cuts = [*(bisect_left(self.times, start + step * at) for at in range(count)), len(self.times)]
        return [max(self.values[a:b], default=None) for a, b in pairwise(cuts)]

    def text(self, value: float) -> str:
        if self.unit in ("bytes", "bytes/s"):
            size = memory_text(int(value)) if value >= 1 << 20 else f"{value / 1024:.0f} KiB"
            return size + self.unit.removeprefix("bytes")
        return f"{value:.0f}%" if self.unit == "percent" else f"{value:.1f}".removesuffix(".0") + " cores"


@dataclass(frozen=True)
class ConsumerUsage:
    """An actor class, a task or a part of Ray on one node. `processes` is 0 where they were not counted."""

    name: str
    processes: int
    pid: int
    memory: Sequence[Point]
    cpu: float
    gpu_memory: int
    growth: Growth

    @property
    def peak(self) -> int:
        return max(size for _, size in self.memory)


class UsageMark(NamedTuple):
    """A death, or a fault of a GPU."""

    time: float
    text: str
    is_for_memory: bool = False


@dataclass(frozen=True)
class NodeUsage:
    """One log directory. Its series are by the names of `METRICS`, and then as `gpu0` and `gpu0_memory`."""

    node: str
    host: str
    is_confined: bool
    start: float
    end: float
    series: dict[str, Series]
    consumers: Sequence[ConsumerUsage]  # The largest first.
    marks: Sequence[UsageMark]
    throttled: dict[int, str]  # By GPU, why it ever was.


def usage_of(
    directory: LogDirectory, start: float = 0, end: float = math.inf, most_details: int | None = None
) -> NodeUsage | None:
    """None if it has no sample. With `most_details`, consumers and GPUs come from only so many samples."""
    samples = records_in([directory], witness.CHANNEL, witness.SAMPLES, _Sample)
    samples = sorted((one for one in samples if start <= one.time <= end), key=attrgetter("time"))
    if not samples:
        return None
    step = math.ceil(len(samples) / (most_details or len(samples)))
    chosen = [
        max(samples[at : at + step], key=lambda one: one.memory_used or 0)
        for at in range(0, len(samples), step)
    ]
    consumers = [(one.time, _decoded(_CONSUMERS, one.consumers)) for one in chosen]
    cards = [(one.time, gpu) for one in chosen for gpu in _decoded(_GPUS, one.gpus)]
    series = {name: found for name, metric in METRICS.items() if (found := _series(samples, metric))}
    marks = [one for one in _marks(directory, consumers) if start <= one.time <= end]
    return NodeUsage(
        node=directory.name,
        host=directory.place.facts.get("pod") or directory.place.facts.get("host", directory.name[:12]),
        is_confined=samples[-1].is_confined,
        start=samples[0].time,
        end=max([samples[-1].time, *(one.time for one in marks)]),
        series=series | _gpu_series(cards),
        consumers=consumers_in(consumers, cards),
        marks=marks,
        throttled={gpu.index: gpu.throttled for _, gpu in cards if gpu.throttled},
    )


def _decoded(decoder: msgspec.json.Decoder[tuple[_T, ...]], raw: Raw) -> tuple[_T, ...]:
    return next(iter(decode_lines(decoder, bytes(raw))), ())


def _series(samples: Sequence[_Sample], metric: Metric) -> Series | None:
    known: Sequence[_Sample] = samples
    values = list(map(attrgetter(metric.field), samples))
    if None in values:
        known = [one for one, value in zip(samples, values, strict=True) if value is not None]
        values = [value for value in values if value is not None]
    if not values:
        return None
    limit = (
        next(filter(None, (getattr(one, metric.limit) for one in reversed(known))), None)
        if metric.limit
        else None
    )
    if metric.field == "memory_used":
        values = [one.memory_peak or used for one, used in zip(known, values, strict=True)]
    elif metric.field == "disk_used":
        limit = values[-1] + (known[-1].disk_free or 0)
    return Series(metric.label, metric.unit, list(map(attrgetter("time"), known)), values, limit)


def _gpu_series(cards: Iterable[tuple[float, GpuSample]]) -> dict[str, Series]:
    by_index: dict[int, list[tuple[float, GpuSample]]] = defaultdict(list)
    for time, gpu in cards:
        by_index[gpu.index].append((time, gpu))
    found = {}
    for index, own in sorted(by_index.items()):
        if use := [(time, gpu.use) for time, gpu in own if gpu.use is not None]:
            times, shares = zip(*use, strict=True)
            found[f"gpu{index}"] = Series(f"GPU {index}", "percent", times, shares, 100)
        if held := [(time, gpu.memory) for time, gpu in own if gpu.memory is not None]:
            times, sizes = zip(*held, strict=True)
            found[f"gpu{index}_memory"] = Series(
                f"GPU {index} memory", "bytes", times, sizes, own[-1][1].total
            )
    return found


def consumers_in(
    samples: Sequence[tuple[float, Sequence[Consumer]]], cards: Iterable[tuple[float, GpuSample]] = ()
) -> list[ConsumerUsage]:
    """The largest first."""
    seen: dict[str, list[tuple[float, Consumer]]] = defaultdict(list)
    for time, consumers in samples:
        for one in consumers:
            seen[one.name].append((time, one))
    on_gpus: dict[str, dict[float, int]] = defaultdict(lambda: defaultdict(int))
    for time, gpu in cards:
        for user in gpu.users:
            on_gpus[user.name][time] += user.memory or 0
    found = [
        ConsumerUsage(
            name=name,
            processes=max(one.processes for _, one in own),
            pid=max(own, key=lambda pair: pair[1].memory)[1].pid,
            memory=(points := [(time, one.memory) for time, one in own]),
            cpu=max(one.cpu for _, one in own),
            gpu_memory=max(on_gpus[name].values(), default=0),
            growth=growth_of(points),
        )
        for name, own in seen.items()
    ]
    return sorted(found, key=lambda one: -one.peak - one.gpu_memory)


def _marks(directory: LogDirectory, samples: Sequence[tuple[float, Sequence[Consumer]]]) -> list[UsageMark]:
    """What only the witnesses know. Ray's own account of deaths is in the run's timeline."""
    exits = records_in([directory], witness.CHANNEL, witness.EXITS, ProcessExit)
    named = {one.pid: (time, one.name) for time, consumers in samples for one in consumers}
    # A raylet that is told to stop kills its workers and agents, whoever else the kernel has just killed.
    stops = [exit.time for exit in exits if exit.part == "raylet" and exit.status == 0]
    marks = []
    for exit in exits:
        is_stopped = any(abs(exit.time - stop) < _STOPPING for stop in stops)
        is_killed = exit.status in (None, -signal.SIGKILL) and not is_stopped
        when, name = named.get(exit.pid, (0.0, ""))
        who = f"{name if abs(exit.time - when) < _NAMED_WITHIN else exit.part} (pid {exit.pid})"
        if exit.kernel_line or (is_killed and exit.cgroup_ooms):
            marks.append(UsageMark(exit.time, f"The kernel killed {who} for lack of memory", True))
    for exit in exits:
        if exit.cgroup_ooms and all(abs(exit.time - one.time) > _ONE_KILL for one in marks):
            marks.append(UsageMark(exit.time, "The kernel killed some process for lack of memory", True))
    for event in records_in([directory], gpus.CHANNEL, gpus.EVENTS, gpus.GpuEvent):
        where = "NVIDIA's driver" if event.index is None else f"GPU {event.index}"
        marks.append(UsageMark(event.time, f"{where}: {event.words}"))
    return sorted(marks)
