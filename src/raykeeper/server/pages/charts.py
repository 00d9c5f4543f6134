"""Lays out a run's timeline in lanes, and the memory before a death as a plot.

Positions are percentages, from the left and from the top, so a drawing fits any width with no script.
"""

from __future__ import annotations

import math
from collections import defaultdict
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from datetime import datetime

from raykeeper.history.timeline import NodeLifetime, Timeline, TimelineEvent
from raykeeper.records.witness import HostSample, ProcessExit
from raykeeper.server.pages.rendering import clock, duration

MOST_LANES = 16
_MOST_TICKS = 6
_DAY = 86400
_STEPS = (1, 2, 5, 10, 15, 30, 60, 120, 300, 600, 900, 1800, 3600, 7200, 10800, 21600, 43200, _DAY)
_NARROWEST_BAR = 0.4

WINDOW = 600.0
_SPANS = ((20, 5), (60, 15), (120, 30), (300, 60), (WINDOW, 120))  # Each with the seconds between its ticks.
_HEADROOM = 1.15


@dataclass(frozen=True)
class ChartBar:
    """One node's life on the timeline."""

    life: NodeLifetime
    left: float
    width: float


@dataclass
class ChartLane:
    """The lives that followed each other on one machine. `marks` has one moment for each position."""

    machine: str
    role: str | None
    bars: list[ChartBar] = field(default_factory=list)
    marks: dict[float, TimelineEvent] = field(default_factory=dict)

    @property
    def is_troubled(self) -> bool:
        return bool(self.marks) or any(bar.life.ending in ("died", "silent") for bar in self.bars)


@dataclass(frozen=True)
class TimelineChart:
    """A run's timeline, laid out for its page."""

    lanes: Sequence[ChartLane]
    left_out: int
    ticks: Sequence[tuple[float, str]]


def lay_out(timeline: Timeline) -> TimelineChart:
    span = max(1.0, timeline.end - timeline.start)

    def position(time: float) -> float:
        return round(100 * max(0.0, time - timeline.start) / span, 1)

    by_machine: dict[tuple[str, str | None], list[ChartLane]] = defaultdict(list)
    lane_of: dict[str | None, ChartLane] = {}
    for life in timeline.lives:
        machine = life.host or life.ip or life.node[:8]
        own = by_machine[machine, life.role]
        lane = next((lane for lane in own if lane.bars[-1].life.end <= life.start), None)
        if lane is None:
            own.append(lane := ChartLane(machine, life.role))
        left = position(life.start)
        lane.bars.append(ChartBar(life, left, max(_NARROWEST_BAR, round(position(life.end) - left, 1))))
        lane_of[life.node] = lane
    elsewhere = ChartLane("cluster", None)
    # Failures go last, so that they are drawn on top.
    for moment in sorted(timeline.moments, key=lambda moment: moment.severity == "failure"):
        if moment.severity != "change":
            lane_of.get(moment.node, elsewhere).marks[position(moment.time)] = moment
    lanes = [lane for own in by_machine.values() for lane in own] + [elsewhere] * bool(elsewhere.marks)
    lanes.sort(key=lambda lane: (lane.role != "head", not lane.is_troubled))
    ticks = [(position(time), label) for time, label in _ticks(timeline.start, span)]
    return TimelineChart(lanes[:MOST_LANES], len(lanes[MOST_LANES:]), ticks)


def _ticks(start: float, span: float) -> list[tuple[float, str]]:
    """At round times of the local day."""
    least = span / _MOST_TICKS
    step = next((step for step in _STEPS if step >= least), math.ceil(least / _DAY) * _DAY)
    pattern = "%H:%M:%S" if step < 60 else "%H:%M" if span < _DAY else "%a %H:%M" if step < _DAY else "%b %d"
    offset = datetime.fromtimestamp(start).astimezone().utcoffset()
    shift = offset.total_seconds() if offset else 0
    first = math.ceil((start + shift) / step) * step - shift
    times = (first + number * step for number in range(_MOST_TICKS + 1))
    return [(time, clock(time, pattern)) for time in times if time <= start + span]


@dataclass(frozen=True)
class PlotCurve:
    """One line of a memory plot."""

    points: Sequence[tuple[float, float]]
    last: int


@dataclass(frozen=True)
class MemoryPlot:
    """The use of memory up to a death.

    The death is at the right edge. `level` is the limit, or else the most that was used.
    """

    pid: int
    death: float
    process: PlotCurve | None
    node: PlotCurve | None
    level: int
    level_y: float
    is_limit: bool
    ticks: Sequence[tuple[float, str]]


def plot_memory(
    pid: int, when: float | None, exits: Sequence[ProcessExit], samples: Sequence[HostSample]
) -> MemoryPlot | None:
    """None if there is no line to draw."""
    # Pids are used again, so take the exit that is nearest in time.
    own = [one for one in reversed(exits) if one.pid == pid]
    exit = min(own, key=lambda one: abs(one.time - (when or one.time)), default=None)
    if exit and when and abs(exit.time - when) > WINDOW:
        exit = None
    death = exit.time if exit else when
    if not death:
        return None
    recent = [one for one in samples if 0 <= death - one.time <= WINDOW]
    recent += [exit.host] if exit and exit.host else []
    node = {one.time: one.memory_used for one in recent if one.memory_used is not None}
    # Samples name the largest processes, which carries the line back beyond its last minute.
    process = {one.time: size for one in recent for other, size in one.largest if other == pid}
    if exit and exit.memory:
        process = {time: size for time, size in process.items() if time < exit.memory[0][0]}
        process.update(exit.memory)
    process = {time: size for time, size in process.items() if death - time <= WINDOW}
    if max(len(node), len(process)) < 2:
        return None

    limit = next((one.memory_limit for one in reversed(recent) if one.memory_limit), None)
    most = max(1, *node.values(), *process.values())
    top = _HEADROOM * max(most, limit or 0)
    oldest = min(*node, *process)
    span, step = next((pair for pair in _SPANS if death - oldest <= pair[0]), _SPANS[-1])

    def x(time: float) -> float:
        return round(100 - 100 * max(0.0, death - time) / span, 2)

    def y(size: int) -> float:
        return round(100 - 100 * size / top, 2)

    def curve(sizes: Mapping[float, int]) -> PlotCurve | None:
        times = sorted(sizes)
        return PlotCurve([(x(time), y(sizes[time])) for time in times], sizes[times[-1]]) if times else None

    ticks = [(x(death - back), f"-{duration(back)}") for back in range(int(span), 0, -step)]
    level = limit or most
    return MemoryPlot(pid, death, curve(process), curve(node), level, y(level), limit is not None, ticks)
