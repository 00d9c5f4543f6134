"""Lays out each node's usage as small charts. Positions are percentages, as in `charts`."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass

from raykeeper.history.selection import Selection
from raykeeper.history.timeline import Timeline
from raykeeper.history.usage import NodeUsage, Series, UsageMark
from raykeeper.history.usage_report import UsageReport, usage_report

FIRST_NODES = 4
_MOST_DETAILS = 6000
_MOST_POINTS, _POINTS_ON_A_PAGE = 200, 5000  # Of one metric.
_MOST_MARKS = 20
_TONES = ("busy", "good", "warn", "plain")
_CHARTS = {
    "CPU": ("cpu", "ray_cpu"),
    "Memory": ("memory", "ray_memory"),
    "Object store": ("object_store", "spilled"),
    "Disk": ("disk",),
    "Network": ("network_in", "network_out"),
}


@dataclass(frozen=True)
class UsageLine:
    """One series, as the points of a polyline."""

    label: str
    peak: str
    tone: str
    points: str


@dataclass(frozen=True)
class UsageChart:
    """Series of one unit. The top is their limit, if they come near it."""

    title: str
    lines: Sequence[UsageLine]
    top: str
    limit: str | None


@dataclass(frozen=True)
class ShownNode:
    """A node's charts, and where its failures fall on them."""

    usage: NodeUsage
    charts: Sequence[UsageChart]
    marks: Sequence[tuple[float, UsageMark]]


def shown_usage(selection: Selection, story: Timeline, *, whole: bool) -> tuple[UsageReport, list[ShownNode]]:
    most = None if whole else FIRST_NODES
    report = usage_report(selection, story, most_nodes=most, most_details=_MOST_DETAILS)
    count = min(_MOST_POINTS, max(50, _POINTS_ON_A_PAGE // (len(report.nodes) or 1)))
    return report, [_node(node, report, count) for node in report.nodes]


def _node(node: NodeUsage, report: UsageReport, count: int) -> ShownNode:
    of_gpus = [name for name in node.series if name.startswith("gpu")]
    groups = {
        **_CHARTS,
        "GPU use": tuple(name for name in of_gpus if not name.endswith("_memory")),
        "GPU memory": tuple(name for name in of_gpus if name.endswith("_memory")),
    }
    charts = [
        _chart(title, found, report, count)
        for title, names in groups.items()
        if (found := [node.series[name] for name in names if name in node.series])
    ]
    span = max(1e-3, report.end - report.start)
    marks = {round(100 * (one.time - report.start) / span, 1): one for one in node.marks[-_MOST_MARKS:]}
    return ShownNode(node, charts, list(marks.items()))


def _chart(title: str, series: Sequence[Series], report: UsageReport, count: int) -> UsageChart:
    peaks, limit = [one.peak for one in series], series[0].limit
    is_near = bool(limit and limit / 4 <= max(peaks) <= limit)
    top = limit if limit and is_near else max(one.top for one in series)
    places = [f"{100 * (at + 0.5) / count:.1f}" for at in range(count)]
    lines = []
    for number, (one, peak) in enumerate(zip(series, peaks, strict=True)):
        points = [
            f"{x},{100 - 100 * value / (top or 1):.0f}"
            for x, value in zip(places, one.peaks(report.start, report.end, count), strict=True)
            if value is not None
        ]
        label = one.label.removeprefix(title).removesuffix(" memory").strip()
        tone = _TONES[number % len(_TONES)]
        # A line of one point needs it twice, to be drawn as a dot.
        lines.append(UsageLine(label, one.text(peak), tone, " ".join([*points, *points[-1:]])))
    return UsageChart(title, lines, series[0].text(top), series[0].text(limit) if limit else None)
