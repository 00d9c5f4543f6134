"""The usage of what a REF names, with its deaths, and what that suggests for the next run."""

from __future__ import annotations

import math
from collections.abc import Sequence
from dataclasses import dataclass, replace

from raykeeper.history.logdir import LogDirectory
from raykeeper.history.model import Gap
from raykeeper.history.selection import Selection
from raykeeper.history.timeline import Timeline, timeline
from raykeeper.history.usage import ConsumerUsage, NodeUsage, Series, UsageMark, usage_of
from raykeeper.raycompat import node_metrics
from raykeeper.wording import duration_text, memory_text

_MARGIN = 1.25
_FULL = 0.93  # Ray's memory monitor kills a little above this.
_OF_A_LEAK = 0.2  # Of all memory, for it to be why that ran out.
_ONE_DEATH = 3.0
_AROUND_A_JOB = 5.0
_NO_SAMPLES = (
    "Its usage was not sampled. That needs a collector that sees Ray's processes or reaches its agent, "
    "for more than a second."
)


@dataclass(frozen=True)
class UsageReport:
    """`memory_to_ask` is bytes a node, or None if the run does not show what it needs."""

    run: str
    start: float
    end: float
    nodes: Sequence[NodeUsage]
    gaps: Sequence[Gap]
    left_out: int = 0
    memory_to_ask: int | None = None
    notes: Sequence[str] = ()


def usage_report(
    selection: Selection,
    story: Timeline | None = None,
    *,
    most_nodes: int | None = None,
    most_details: int | None = None,
) -> UsageReport:
    """Nodes where something died come first. `most_details` is shared among them, as for `usage_of`."""
    story = story or timeline(selection)
    directories = [one for one in _directories(selection) if one.nodes]
    deaths = {one.name: _deaths(one, story) for one in directories}
    directories.sort(key=lambda one: (not deaths[one.name], not one.place.has_head))
    start, end = _span(selection)
    shown, nodes, gaps = directories[:most_nodes], [], []
    for directory in shown:
        if node := usage_of(directory, start, end, most_details and max(1, most_details // len(shown))):
            nodes.append(_with_deaths(node, [one for one in deaths[node.node] if start <= one.time <= end]))
        else:
            gaps.append(Gap("unsampled", _NO_SAMPLES, directory.name))
        gaps += [gap for gap in directory.gaps() if gap.reason in ("silent", "unwatched", "stopped", "full")]
    first = min((node.start for node in nodes), default=0.0)
    last = max((node.end for node in nodes), default=0.0)
    report = UsageReport(selection.view.key.run, first, last, nodes, gaps, len(directories) - len(shown))
    return report if report.left_out else _with_advice(report)


def _directories(selection: Selection) -> list[LogDirectory]:
    if selection.kind in ("run", "pod", "job", "submission"):
        return selection.directories()
    places = {log.place for log in selection.files()}
    return [one for one in selection.directories() if one.name in places]


def _span(selection: Selection) -> tuple[float, float]:
    for row in selection.rows() if selection.kind in ("job", "submission") else ():
        start, end = (row["start_time"] or 0) / 1000, (row["end_time"] or math.inf) / 1000
        return start - _AROUND_A_JOB, end + _AROUND_A_JOB
    return 0, math.inf


def _deaths(directory: LogDirectory, story: Timeline) -> list[UsageMark]:
    own = {node["id"] for node in directory.nodes}
    return [
        UsageMark(one.time, one.what.capitalize(), one.what == "out of memory")
        for one in story.moments
        if one.severity == "failure" and one.node in own
    ]


def _with_deaths(node: NodeUsage, deaths: Sequence[UsageMark]) -> NodeUsage:
    kills = [one.time for one in node.marks if one.is_for_memory]
    more = [one for one in deaths if all(abs(one.time - when) > _ONE_DEATH for when in kills)]
    marks = sorted([*node.marks, *more])
    return replace(node, marks=marks, end=max([node.end, *(one.time for one in marks)]))


def leaks_on(node: NodeUsage) -> list[ConsumerUsage]:
    """Ray's own processes grow for a while as it starts, and with each worker."""
    return [
        one
        for one in node.consumers
        if one.growth.may_be_a_leak
        and (one.name not in node_metrics.OF_RAY or one.growth.end[0] - one.growth.start[0] > 3600)
    ]


def _need(node: NodeUsage) -> Series | None:
    """A host's memory holds other people's too."""
    return node.series.get("memory" if node.is_confined else "ray_memory")


def _has_run_out(node: NodeUsage) -> bool:
    memory = node.series.get("memory")
    is_full = memory is not None and memory.peak >= _FULL * (memory.limit or math.inf)
    return is_full or any(one.is_for_memory for one in node.marks)


def _with_advice(report: UsageReport) -> UsageReport:
    leaks = sorted(
        ((one, node) for node in report.nodes for one in leaks_on(node)),
        key=lambda pair: -pair[0].growth.rise,
    )
    notes = [f"{one.name} on {node.host} may leak: it {one.growth}." for one, node in leaks[:3]]
    needs = [need.peak for node in report.nodes if (need := _need(node))]
    if not needs:
        return replace(report, notes=notes)
    if not leaks:
        notes.append("No actor or task kept growing to its end, as one that leaks would.")
    most, wanted = memory_text(int(max(needs))), None
    if any(map(_has_run_out, report.nodes)):
        is_a_leak = leaks and leaks[0][0].growth.rise >= _OF_A_LEAK * max(needs)
        more = "More would only put that off while it grows." if is_a_leak else "Try twice as much."
        limits = [need.limit for node in report.nodes if (need := _need(node)) and _has_run_out(node)]
        most = memory_text(int(max([*needs, *filter(None, limits)])))
        notes.append(f"Memory ran out, so what it needs is not known: more than {most} a node. {more}")
    else:
        step = 1 << 30 if max(needs) > 2 << 30 else 256 << 20
        wanted = math.ceil(max(needs) * _MARGIN / step) * step
        flag = f"{wanted >> 30}G" if wanted % (1 << 30) == 0 else f"{wanted >> 20}M"
        took = duration_text(report.end - report.start, 2)
        notes.append(
            f"It needed at most {most} a node in these {took}. With a quarter to spare, ask Slurm for "
            f"--mem={flag}{', or more for a longer run' if leaks else ''}."
        )
    return replace(report, memory_to_ask=wanted, notes=notes)
