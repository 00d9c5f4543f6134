"""A run in time: the life of each node, and the moments at which something changed or failed.

Four witnesses are merged: the collectors, Ray's table of nodes, Ray's events and the supervisor's journal.
"""

from __future__ import annotations

import contextlib
from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field, replace
from typing import Any, Literal

import msgspec

from raykeeper.errors import DamageError
from raykeeper.history.logdir import LogDirectory
from raykeeper.history.logfile import LogFile
from raykeeper.history.model import Node
from raykeeper.history.selection import Selection
from raykeeper.raycompat.layout import EVENTS_LOG

Ending = Literal["live", "ended", "died", "silent"]
Severity = Literal["failure", "warning", "change"]
_Row = Mapping[str, Any]

_JOURNAL_PREFIX = EVENTS_LOG.partition("{")[0]
_JOURNAL_BYTES = 4 << 20
_JOURNAL_EVENTS: dict[str, tuple[str, Severity]] = {
    "started": ("started", "change"),
    "restarted": ("restarted", "warning"),
    "adopted": ("adopted", "change"),
    "stopping": ("stopping", "change"),
    "degraded": ("degraded", "warning"),
    "recovered": ("recovered", "change"),
    "death": ("death", "failure"),
    "gave-up": ("gave up", "failure"),
}
_EVENT_SEVERITIES: dict[str, Severity] = {"FATAL": "failure", "ERROR": "failure", "WARNING": "warning"}
_NODE_REMOVED = "RAY_NODE_REMOVED"
_EVENT_TITLES = {_NODE_REMOVED: "node died", "RAY_WORKER_FAILURE": "worker died"}


@dataclass(frozen=True)
class Moment:
    """`source` is the log that tells of it, and the offset there."""

    time: float
    what: str
    severity: Severity
    text: str
    node: str | None = None
    worker: str | None = None
    job: str | None = None  # The submission id, if it has one.
    source: tuple[LogFile, int] | None = field(default=None, repr=False)


@dataclass(frozen=True)
class Life:
    """`recorded` is False for a node that Ray knew of and no collector followed."""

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
    """Lives and moments are oldest first."""

    start: float
    end: float
    lives: Sequence[Life]
    moments: Sequence[Moment]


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
        lives[row["node_id"]] = _with_row(
            lives.get(row["node_id"]), row, run.started, run.last_seen, run.state
        )
    deaths = list(_node_deaths(node_rows))
    told = {moment.node for moment in deaths}
    events = [one for one in _events(state.events()) if one.what != "node died" or one.node not in told]
    moments = sorted([*journal, *deaths, *events, *_job_failures(state.rows("jobs").rows)], key=_time)
    _apply(moments, lives)
    moments = sorted([*moments, *_silences(lives.values())], key=_time)
    times = [*(time for life in lives.values() for time in (life.start, life.end)), *map(_time, moments)]
    times = [time for time in times if time] or [run.started, run.last_seen]
    return Timeline(min(times), max(times), sorted(lives.values(), key=lambda life: life.start), moments)


def _time(moment: Moment) -> float:
    return moment.time


def _recorded_lives(nodes: Sequence[Node], directory: LogDirectory) -> Iterator[Life]:
    """Collectors time a directory, not a node. In one that was used again, the files part the lives."""
    last_writes: dict[str | None, float] = {}
    for log in directory.logs if len(nodes) > 1 else ():
        last_writes[log.node] = max(log.modified, last_writes.get(log.node, 0))
    start = directory.place.started
    for node in nodes:
        replaced = node.state == "ended" and node is not nodes[-1]
        end = max(start, last_writes.get(node.id, node.last_seen) if replaced else node.last_seen)
        yield Life(node.id, node.role, node.host, node.ip, start, end, node.state)
        start = end if replaced else start


def _with_row(life: Life | None, row: _Row, start: float, end: float, ending: Ending) -> Life:
    if life is None:
        role = "head" if row.get("is_head_node") else "worker"
        life = Life(row["node_id"], role, None, row.get("node_ip"), start, end, ending, recorded=False)
    if row.get("state") == "DEAD" and life.ending == "live":
        life = replace(life, ending="ended")
    start = _seconds(row.get("start_time_ms")) or life.start
    end = _seconds(row.get("end_time_ms")) or life.end
    return replace(life, start=start, end=max(start, end), reason=row.get("state_message") or "")


def _apply(moments: Iterable[Moment], lives: dict[str, Life]) -> None:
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


def _journal(log: LogFile) -> Iterator[Moment]:
    """The end of it, if it is long. Anyone may write there, so a line that is no entry is passed over."""
    data, offset, base = bytearray(), max(0, log.size - _JOURNAL_BYTES), 0
    with contextlib.suppress(DamageError):
        for part in log.generations:
            for chunk in log.reader.read(part, max(0, offset - base)):
                data += chunk
            base += part.size
    for line in data.splitlines(keepends=True):
        with contextlib.suppress(ValueError, msgspec.DecodeError, RecursionError):
            entry = msgspec.json.decode(line, type=_Entry)
            if entry.event in _JOURNAL_EVENTS:
                what, severity = _JOURNAL_EVENTS[entry.event]
                if what == "death" and entry.part == "dashboard":
                    what = "dashboard died"  # The node lives on.
                yield Moment(
                    entry.time, what, severity, entry.reason, entry.node or log.node, source=(log, offset)
                )
        offset += len(line)


def _node_deaths(rows: Iterable[_Row]) -> Iterator[Moment]:
    for row in rows:
        reason, end = row.get("state_message") or "", _seconds(row.get("end_time_ms"))
        if row.get("state") == "DEAD" and end and reason.startswith("Unexpected"):
            yield Moment(end, "node died", "failure", reason, row["node_id"])


def _events(events: Iterable[_Row]) -> Iterator[Moment]:
    for event in events:
        severity = _EVENT_SEVERITIES.get(str(event.get("severity")))
        time = _seconds(event.get("timestamp"), per_second=1)
        if severity and time:
            fields = event.get("custom_fields")
            about = {name: str(value) for name, value in fields.items()} if isinstance(fields, dict) else {}
            label = str(event.get("label") or event.get("severity"))
            what = _EVENT_TITLES.get(label) or label.removeprefix("RAY_").replace("_", " ").lower()
            text = str(event.get("message", "")).replace("\\n", "\n")
            yield Moment(time, what, severity, text, about.get("node_id"), about.get("worker_id"))


def _job_failures(rows: Iterable[_Row]) -> Iterator[Moment]:
    for row in rows:
        if row.get("status") == "FAILED" and (end := _seconds(row.get("end_time"))):
            job = row.get("submission_id") or row.get("job_id")
            text = row.get("message") or f"Job {job} failed."
            yield Moment(end, "job failed", "failure", text, row.get("driver_node_id"), job=job)


def _silences(lives: Iterable[Life]) -> Iterator[Moment]:
    for life in lives:
        if life.ending == "silent" and life.recorded:
            text = "Its collector was last heard from. The machine died, or is cut off from the archive."
            yield Moment(life.end, "went silent", "warning", text, life.node)


def _seconds(value: Any, per_second: int = 1000) -> float:
    """0 for what is no time. Ray writes an unknown one as 0, null or the largest 64-bit number."""
    try:
        seconds = float(value) / per_second
    except (TypeError, ValueError, OverflowError):
        return 0.0
    return seconds if 0 < seconds < 1e11 else 0.0
