"""A run in time: the life of each node, and the moments at which something changed or failed.

Four witnesses are merged: the collectors, Ray's table of nodes, Ray's events and the supervisor's journal.
"""

from __future__ import annotations

import contextlib
from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field, replace
from operator import attrgetter
from typing import Any, Literal

import msgspec

from raykeeper.errors import DamageError
from raykeeper.history.logdir import LogDirectory
from raykeeper.history.logfile import LogFile
from raykeeper.history.model import Node, Run
from raykeeper.history.outcomes import RUN_ENDED
from raykeeper.history.selection import Kind, Selection
from raykeeper.raycompat.logs.failures import event_title, node_died, node_left
from raykeeper.raycompat.logs.layout import EVENTS_LOG
from raykeeper.raycompat.process.daemons import DASHBOARD
from raykeeper.raycompat.state.events import rows_in
from raykeeper.raycompat.state.schemas import Row

Ending = Literal["live", "ended", "died", "silent"]
Severity = Literal["failure", "warning", "change"]

_JOURNAL_PREFIX = EVENTS_LOG.partition("{")[0]
_JOURNAL_BYTES = 4 << 20
_JOURNAL_EVENTS: dict[str, tuple[str, Severity]] = {
    "started": ("started", "change"),
    "restarted": ("restarted", "warning"),
    "adopted": ("adopted", "change"),
    "stop-requested": ("stop requested", "change"),
    "launcher-stopped": ("stop requested", "change"),
    "stopping": ("stopping", "change"),
    "draining": ("draining", "change"),
    "drained": ("drained", "change"),
    "degraded": ("degraded", "warning"),
    "low-memory": ("memory running out", "warning"),
    "low-disk": ("disk running out", "warning"),
    "recovered": ("recovered", "change"),
    "death": ("death", "failure"),
    "gave-up": ("gave up", "failure"),
    "promoted": ("head elected", "warning"),
    "deposed": ("head deposed", "failure"),
    "handed-over": ("head handed over", "change"),
    "job-lost": ("job lost", "failure"),
}
_EVENT_SEVERITIES: dict[str, Severity] = {"FATAL": "failure", "ERROR": "failure", "WARNING": "warning"}


@dataclass(frozen=True)
class TimelineEvent:
    """A change or a failure in a run. `source` is the log that tells of it, and the offset there."""

    time: float
    what: str
    severity: Severity
    text: str
    node: str | None = None
    subject: tuple[Kind, str] | None = None  # The worker, job or submission that it befell.
    source: tuple[LogFile, int] | None = field(default=None, repr=False)


@dataclass(frozen=True)
class NodeLifetime:
    """When a node ran, and how it ended.

    `recorded` is False for a node that Ray knew of and no collector followed.
    """

    node: str
    role: str | None
    host: str | None
    ip: str | None
    start: float
    end: float
    ending: Ending
    reason: str = ""
    recorded: bool = True


@dataclass(frozen=True)
class Timeline:
    """The lifetimes of a run's nodes and the events of the run, oldest first."""

    start: float
    end: float
    lives: Sequence[NodeLifetime]
    moments: Sequence[TimelineEvent]


class _Entry(msgspec.Struct):
    time: float
    event: str
    reason: str = ""
    node: str | None = None
    part: str | None = None


def timeline(selection: Selection) -> Timeline:
    """That of the whole run that a selection is in."""
    view, run = selection.view, selection.run
    state = view.state()
    directories = view.open(view.places)
    journal = [
        moment
        for directory in directories
        for log in directory.logs
        if log.name.startswith(_JOURNAL_PREFIX)
        for moment in _journal(log)
    ]
    lives = {life.node: life for one in directories for life in _recorded_lives(view.nodes([one.place]), one)}
    node_rows = state.rows("nodes").rows
    for row in node_rows:
        lives[row["node_id"]] = _with_row(lives.get(row["node_id"]) or _unrecorded_life(row, run), row)
    failures = [*_node_deaths(node_rows), *_events(state.events()), *_job_failures(state.rows("jobs").rows)]
    moments = sorted([*journal, *failures], key=attrgetter("time"))
    _apply(moments, lives)
    moments = sorted([*moments, *_silences(lives.values())], key=attrgetter("time"))
    times = [
        *(time for life in lives.values() for time in (life.start, life.end)),
        *(one.time for one in moments),
    ]
    times = [time for time in times if time] or [run.started, run.last_seen]
    return Timeline(min(times), max(times), sorted(lives.values(), key=lambda life: life.start), moments)


def with_deaths(story: Timeline, deaths: Mapping[str, str]) -> Timeline:
    """`deaths` says, by node, how it died. A head that dies takes with it all who could have told."""
    lives = [
        replace(life, ending="died", reason=deaths[life.node])
        if life.node in deaths and life.ending == "ended"
        else life
        for life in story.lives
    ]
    return replace(story, lives=lives)


def _recorded_lives(nodes: Sequence[Node], directory: LogDirectory) -> Iterator[NodeLifetime]:
    """Collectors time a directory, not a node. In one that was used again, the files part the lives."""
    last_writes: dict[str | None, float] = {}
    for log in directory.logs if len(nodes) > 1 else ():
        last_writes[log.node] = max(log.modified, last_writes.get(log.node, 0))
    start = directory.place.started
    for node in nodes:
        replaced = node.state == "ended" and node is not nodes[-1]
        end = max(start, last_writes.get(node.id, node.last_seen) if replaced else node.last_seen)
        yield NodeLifetime(node.id, node.role, node.host, node.ip, start, end, node.state)
        start = end if replaced else start


def _unrecorded_life(row: Row, run: Run) -> NodeLifetime:
    role = "head" if row["is_head_node"] else "worker"
    ending = "ended" if row["state"] == "DEAD" else run.state
    return NodeLifetime(
        row["node_id"], role, None, row["node_ip"], run.started, run.last_seen, ending, recorded=False
    )


def _with_row(life: NodeLifetime, row: Row) -> NodeLifetime:
    """Only Ray's own account has resources. Other rows are inferred, and know no better than `life`."""
    if row["resources_total"] is not None:
        life = replace(life, start=_seconds(row["start_time_ms"]) or life.start)
    if node_left(reason := row["state_message"] or ""):
        life = replace(life, end=_seconds(row["end_time_ms"]) or life.end, ending="ended", reason=reason)
    return replace(life, end=max(life.start, life.end))


def _apply(moments: Iterable[TimelineEvent], lives: dict[str, NodeLifetime]) -> None:
    """The first witness of a death dates it: Ray notices a lost node well after the supervisor."""
    for moment in moments:
        life = lives.get(moment.node or "")
        if life is None or life.ending == "died":
            continue
        if moment.what in ("started", "restarted"):
            lives[life.node] = replace(life, start=moment.time, end=max(life.end, moment.time))
        elif moment.what in ("death", "node died"):
            end = max(life.start, moment.time)
            lives[life.node] = replace(life, end=end, ending="died", reason=moment.text)


def _journal(log: LogFile) -> Iterator[TimelineEvent]:
    """The end of it, if it is long. Anyone may write there, so a line that is no entry is passed over."""
    data, offset = bytearray(), max(0, log.size - _JOURNAL_BYTES)
    with contextlib.suppress(DamageError):
        for chunk in log.chunks(offset):
            data += chunk
    for line in data.splitlines(keepends=True):
        with contextlib.suppress(ValueError, msgspec.DecodeError, RecursionError):
            entry = msgspec.json.decode(line, type=_Entry)
            if entry.event in _JOURNAL_EVENTS and _seconds(entry.time, per_second=1):
                what, severity = _JOURNAL_EVENTS[entry.event]
                if what == "death" and entry.part == DASHBOARD:
                    what = "dashboard died"  # The node lives on.
                yield TimelineEvent(
                    entry.time, what, severity, entry.reason, entry.node or log.node, source=(log, offset)
                )
        offset += len(line)


def _node_deaths(rows: Iterable[Row]) -> Iterator[TimelineEvent]:
    for row in rows:
        reason, end = row.get("state_message") or "", _seconds(row.get("end_time_ms"))
        if row.get("state") == "DEAD" and end and node_died(reason):
            yield TimelineEvent(end, "node died", "failure", reason, row["node_id"])


def _events(events: Iterable[Row]) -> Iterator[TimelineEvent]:
    for event in events:
        severity = _EVENT_SEVERITIES.get(str(event.get("severity")))
        time = _seconds(event["timestamp"], per_second=1)
        if severity and time and (what := event_title(event)):
            text, worker = event["message"].replace("\\n", "\n"), event["custom_fields"].get("worker_id")
            for kind, row in rows_in(event):
                if kind == "workers":  # Ray's message begins with a paragraph that is always the same.
                    text = f"Worker {row['pid']}: {row['exit_detail'] or 'no reason was given.'}\n\n{text}"
            subject: tuple[Kind, str] | None = ("worker", str(worker)) if worker else None
            yield TimelineEvent(time, what, severity, text, event["node_id"], subject)


def _job_failures(rows: Iterable[Row]) -> Iterator[TimelineEvent]:
    for row in rows:
        if row.get("status") == "FAILED" and (end := _seconds(row.get("end_time"))):
            kind: Kind = "submission" if row.get("submission_id") else "job"
            job = row[f"{kind}_id"]
            text = row.get("message") or f"Job {job} failed."
            cut_off = row["error_type"] == RUN_ENDED
            what = "job cut off" if cut_off else "job failed"
            yield TimelineEvent(
                end, what, "warning" if cut_off else "failure", text, row.get("driver_node_id"), (kind, job)
            )


def _silences(lives: Iterable[NodeLifetime]) -> Iterator[TimelineEvent]:
    for life in lives:
        if life.ending == "silent" and life.recorded:
            text = "Its collector was last heard from. The machine died, or is cut off from the archive."
            yield TimelineEvent(life.end, "went silent", "warning", text, life.node)


def _seconds(value: Any, per_second: int = 1000) -> float:
    """0 for what is no time. Ray writes an unknown one as 0, null or the largest 64-bit number."""
    try:
        seconds = float(value) / per_second
    except (TypeError, ValueError, OverflowError):
        return 0.0
    return seconds if 0 < seconds < 1e11 else 0.0
