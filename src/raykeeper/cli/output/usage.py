"""A report of usage, as lines with small plots and as JSON."""

from __future__ import annotations

from collections.abc import Sequence
from datetime import datetime

from raykeeper.cli.output.reports import print_line, print_table, time_text
from raykeeper.history.usage import NodeUsage, Series
from raykeeper.history.usage_report import UsageReport, leaks_on
from raykeeper.wording import counted, duration_text, memory_text

_BARS, _WIDTH = "▁▂▃▄▅▆▇█", 48
_MOST_CONSUMERS, _MOST_MARKS, _MOST_IN_FULL = 6, 5, 4


def plot(series: Series, start: float, end: float) -> str:
    """From 0 to the series' own peak."""
    peaks, bars, last = series.peaks(start, end, _WIDTH), [], None
    top = series.top
    final = max((at for at, value in enumerate(peaks) if value is not None), default=0)
    for value in peaks[: final + 1]:
        last = last if value is None else value
        bars.append(" " if last is None else _BARS[round(max(0, last) / top * (len(_BARS) - 1))])
    return "".join(bars)


def print_report(report: UsageReport) -> None:
    took = duration_text(report.end - report.start, 2)
    print_line(f"Usage of {report.run}, for {took} from {time_text(report.start)}.")
    for node in report.nodes[:_MOST_IN_FULL]:
        _print_node(node, report)
    if rest := report.nodes[_MOST_IN_FULL:]:
        print_line("")
        print_table(["NODE", "HOST", "CPU", "MEMORY", "LARGEST", "MEMORY OVER TIME"], _briefs(rest, report))
        print_line("Give a node's id to see it in full.")
    for line in ("", *report.notes) if report.notes else ():
        print_line(line)


def _briefs(nodes: Sequence[NodeUsage], report: UsageReport) -> list[Sequence[object]]:
    return [
        (
            node.node[:12],
            node.host,
            *(one.text(one.peak) if (one := node.series.get(name)) else None for name in ("cpu", "memory")),
            node.consumers[0].name if node.consumers else None,
            plot(memory, report.start, report.end) if (memory := node.series.get("memory")) else None,
        )
        for node in nodes
    ]


def _print_node(node: NodeUsage, report: UsageReport) -> None:
    whose = "its cgroup's" if node.is_confined else "the whole host's"
    print_line("")
    print_line(f"{node.host}, node {node.node[:12]}. CPU and memory are {whose}.")
    rows: list[Sequence[object]] = [
        (
            one.label,
            one.text(one.peak),
            one.text(one.mean),
            one.limit and one.text(one.limit),
            plot(one, report.start, report.end),
        )
        for one in node.series.values()
    ]
    if node.marks:
        span = max(1e-3, report.end - report.start)
        marked = {min(_WIDTH - 1, int((one.time - report.start) / span * _WIDTH)) for one in node.marks}
        rows.append(("Failures", "", "", "", "".join("x" if at in marked else " " for at in range(_WIDTH))))
    print_table(["", "PEAK", "MEAN", "LIMIT", "OVER TIME"], rows)
    for mark in node.marks[-_MOST_MARKS:]:
        print_line(f"x {datetime.fromtimestamp(mark.time):%H:%M:%S} {mark.text}")
    if earlier := len(node.marks[:-_MOST_MARKS]):
        print_line(f"x And {counted(earlier, 'earlier failure')}, which --json lists.")
    for index, why in node.throttled.items():
        print_line(f"GPU {index} was throttled at times: {why}.")
    if node.consumers:
        print_line("")
        print_table(
            ["LARGEST", "PROCESSES", "MEMORY", "CORES", "GPU", "ITS MEMORY"],
            [
                (
                    one.name,
                    one.processes or None,
                    memory_text(one.peak),
                    f"{one.cpu:.1f}",
                    memory_text(one.gpu_memory) if one.gpu_memory else None,
                    one.growth,
                )
                for one in node.consumers[:_MOST_CONSUMERS]
            ],
        )


def as_json(report: UsageReport) -> dict[str, object]:
    return {
        "run": report.run,
        "start": report.start or None,
        "end": report.end or None,
        "memory_to_ask": report.memory_to_ask,
        "notes": report.notes,
        "nodes": [_node_as_json(node) for node in report.nodes],
        "gaps": [str(gap) for gap in report.gaps],
    }


def _node_as_json(node: NodeUsage) -> dict[str, object]:
    return {
        "node": node.node,
        "host": node.host,
        "scope": "cgroup" if node.is_confined else "host",
        "series": {
            name: {"unit": one.unit, "peak": one.peak, "limit": one.limit}
            | {"times": one.times, "values": one.values}
            for name, one in node.series.items()
        },
        "largest": [
            {
                "name": one.name,
                "processes": one.processes or None,
                "peak_memory": one.peak,
                "peak_cpu": one.cpu,
                "peak_gpu_memory": one.gpu_memory,
                "growth": one.growth.kind,
                "may_leak": one in leaks_on(node),
                "times": [time for time, _ in one.memory],
                "memory": [size for _, size in one.memory],
            }
            for one in node.consumers
        ],
        "failures": [{"time": one.time, "text": one.text} for one in node.marks],
        "throttled": node.throttled,
    }
