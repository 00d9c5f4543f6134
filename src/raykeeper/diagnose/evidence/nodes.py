"""Reads the evidence about a run's nodes: their daemons' logs and exits, and what the GCS made of them."""

from __future__ import annotations

import contextlib
import json
import math
import re
import signal
from collections import defaultdict
from collections.abc import Iterator, Sequence
from dataclasses import replace
from functools import cache

from raykeeper.diagnose.evidence import excerpts
from raykeeper.diagnose.evidence.excerpts import DAEMON_TAIL, named
from raykeeper.diagnose.evidence.model import FailedStart, NodeEvidence, Statement
from raykeeper.diagnose.model import Quote
from raykeeper.diagnose.text.passage import Passage, shorten
from raykeeper.history.line_times import utc_offset_of
from raykeeper.history.logdir import LogDirectory
from raykeeper.history.logfile import LogFile
from raykeeper.history.model import Gap, Node
from raykeeper.history.outcomes import NOT_STARTED
from raykeeper.history.record_streams import recorded_exits
from raykeeper.history.runview import RunView
from raykeeper.history.state.run_state import RunState
from raykeeper.raycompat.logs import failures
from raykeeper.raycompat.logs.layout import EVENTS_LOG, EXIT_LOG, RAY_START_LOG, parse_log_name
from raykeeper.raycompat.logs.line_stamps import time_of
from raykeeper.raycompat.process.daemons import GCS, RAYLET
from raykeeper.raycompat.state.schemas import Row
from raykeeper.records.witness import DRIVER, WORKER, ProcessExit

_GCS_TAIL = 16 << 20
_NEARBY = 15.0


class NodeEvidenceReader:
    """Reads the evidence about each node of a run."""

    def __init__(
        self, view: RunView, directories: Sequence[LogDirectory], state: RunState, events: Sequence[Row]
    ) -> None:
        self.gaps: list[Gap] = []
        self.exits = {one.name: recorded_exits(one) for one in directories}
        self._by_pid: dict[tuple[str, str], list[ProcessExit]] = defaultdict(list)
        for name, seen in self.exits.items():
            for exit in seen.exits:
                self._by_pid[name, str(exit.pid)].append(exit)
        self.directory_of = {node["id"]: one for one in directories for node in one.nodes}
        self._journals = {one.name: _journal(one) for one in directories}
        self._offsets = {one.name: utc_offset_of(one) for one in directories}
        self._lives = {one.name: DaemonLogs(one) for one in directories}
        self._view = view
        self._directories = directories
        self._state = state
        self._events = events
        self._elsewhere = {node.id for node in view.nodes(view.places)} - self.directory_of.keys()

    def said(self, event: Row) -> Statement:
        """An event, with its line in the event log of the node that raised it."""
        text = event["message"].replace("\\n", "\n")
        name = f"events/event_{event.get('source_type')}.log"
        log = named(self.directory_of.get(event["node_id"]), name)
        found = excerpts.lines_with(
            log, re.compile(re.escape(str(event.get("event_id")).encode())), DAEMON_TAIL, 1
        )
        line = found.lines[0].number if found else None
        quote = Quote(log.id if log else name, line, shorten(failures.without_boilerplate(text)))
        return Statement(text, quote, event["timestamp"])

    def exit_of(self, node: str | None, pid: object, when: float | None) -> tuple[ProcessExit | None, int]:
        """A process's exit, and how many on its host were killed at about that time."""
        directory = self.directory_of.get(node or "")
        exits = self.exits[directory.name].exits if directory else []
        own = min(
            self._by_pid.get((directory.name if directory else "", str(pid)), ()),
            key=lambda one: abs(one.time - (when or one.time)),
            default=None,
        )
        if own is None or own.status not in (None, -signal.SIGKILL):
            return own, 1
        nearby = [
            one for one in exits if one.status == -signal.SIGKILL and 0 <= own.time - one.time < _NEARBY
        ]
        kills = {one.pid for one in nearby if one.cgroup_ooms != 0} | {own.pid}
        return own, len(kills)

    def promotions(self) -> list[Statement]:
        return [said for journal in self._journals.values() for _, said in journal if said.kind == "promoted"]

    def said_in(self, directory: LogDirectory, lines: Passage, index: int) -> Statement:
        line = lines.lines[index]
        return Statement(line.text, lines.quote(index), self.time_of(directory, line.shown))

    def time_of(self, directory: LogDirectory, line: str) -> float | None:
        return time_of(line, self._offsets[directory.name])

    def failed_starts(self) -> Iterator[FailedStart]:
        for directory in self._directories:
            facts = directory.place.facts
            gave_up = any(said.kind == "gave-up" for _, said in self._journals[directory.name])
            never_ran = facts.get("ended") == NOT_STARTED or not directory.nodes
            if not (gave_up or never_ran):
                continue
            logs = [
                excerpts.lines_with(log, failures.NOTABLE_LINE, DAEMON_TAIL, 25)
                for log in directory.logs
                if log.kind in ("raylet", "gcs_server")
            ]
            yield FailedStart(
                facts.get("host") or directory.name,
                excerpts.tail(named(directory, RAY_START_LOG), 16 << 10),
                list(filter(None, logs)),
                [node["id"] for node in directory.nodes if never_ran],
                directory.place.last_seen,
                facts.get("pod"),
            )

    def nodes(self) -> Iterator[NodeEvidence]:
        verdicts = self._gcs_verdicts()
        for directory in self._directories:
            journal = self._journals[directory.name]
            nodes = self._view.nodes([directory.place])
            for node in nodes:
                yield self._node(
                    directory, node, verdicts.pop(node.id, None), journal, is_last=node is nodes[-1]
                )
        for node_id, verdict in verdicts.items():
            if node_id in self._elsewhere:
                continue
            self.gaps.append(Gap("unrecorded", "No collector recorded this node's logs.", node_id))
            yield NodeEvidence(node_id, f"node {node_id[:12]}", recorded=False, gcs_verdict=verdict)

    def _node(
        self,
        directory: LogDirectory,
        node: Node,
        verdict: Statement | None,
        journal: Sequence[tuple[str, Statement]],
        *,
        is_last: bool,
    ) -> NodeEvidence:
        record = next((one for one in directory.nodes if one["id"] == node.id), {})
        life = f".{record['life']}" if record.get("life") else ""
        raylet, lives = named(directory, f"raylet{life}.out"), self._lives[directory.name]
        gcs, agent = lives.gcs_log(record.get("life", "")), lives.agent_log(record.get("life", ""))
        seen = self.exits[directory.name]
        if seen.visibility is None:
            self.gaps.append(
                Gap(
                    "unwitnessed",
                    "No collector saw its processes, so how they exited is not known.",
                    node.id,
                )
            )
        # Among several nodes, a daemon belongs to the one whose raylet ended nearest to it.
        raylets = [one for one in seen.exits if one.part == RAYLET]

        def is_ours(exit: ProcessExit) -> bool:
            later = [one for one in raylets if one.time >= exit.time - 3]
            owner = min(later, key=lambda one: abs(one.time - exit.time), default=None)
            return str(owner.pid) == record.get("pid") if owner else is_last

        daemons = [
            one
            for one in seen.exits
            if one.part not in (WORKER, DRIVER) and (one.part != GCS or node.role == "head")
        ]
        return NodeEvidence(
            id=node.id,
            name=f"node {node.id[:12]} ({node.host or node.ip})",
            is_head=node.role == "head",
            in_slurm="slurm_job" in node.facts,
            silent=node.state == "silent",
            last_write=max((log.modified for log in directory.logs if log.node == node.id), default=0.0),
            gcs_verdict=verdict,
            raylet_log=excerpts.lines_with(raylet, failures.NOTABLE_LINE, DAEMON_TAIL, 60),
            raylet_stderr=excerpts.tail(named(directory, f"raylet{life}.err"), 8 << 10),
            agent_log=excerpts.lines_with(agent, failures.NOTABLE_LINE, DAEMON_TAIL, 40),
            gcs_log=excerpts.lines_with(gcs, failures.NOTABLE_LINE, DAEMON_TAIL, 60),
            exit_log=excerpts.tail(named(directory, EXIT_LOG) if is_last else None, 1 << 10),
            gcs_last_write=gcs.modified if gcs else None,
            exits=[one for one in daemons if len(directory.nodes) == 1 or is_ours(one)],
            journal=[said for about, said in journal if about in (node.id, record.get("pid"))],
            utc_offset=self._offsets[directory.name],
        )

    def _gcs_verdicts(self) -> dict[str, Statement]:
        """The GCS's own log has the true reason, where its event says "heartbeats" of every death."""
        verdicts = {}
        for event in self._events:
            if node := failures.removed_node(event):
                verdicts[node] = self.said(event)
        for directory in self._directories:
            for log in (log for log in directory.logs if log.kind == "gcs_server"):
                found = excerpts.lines_with(log, failures.NODE_DEATH_LINE, _GCS_TAIL, 5000)
                for index, line in enumerate(found.lines):
                    if node := failures.node_in(line.text):
                        said = self.said_in(directory, found, index)
                        noticed = verdicts[node].time if node in verdicts else None
                        verdicts[node] = replace(said, time=said.time or noticed)
        for row in self._state.rows("nodes").rows:
            if failures.is_rays_verdict(row["state_message"]):
                node, text = row["node_id"], row["state_message"]
                said = verdicts.get(node) or Statement(text, Quote("state/nodes", None, text))
                verdicts[node] = replace(said, time=said.time or (row["end_time_ms"] or 0) / 1000 or None)
        return verdicts


def _journal(directory: LogDirectory) -> list[tuple[str, Statement]]:
    """The supervisor's entries, each with the id of the node that it is about, or its raylet's pid."""
    entries = []
    for log in (log for log in directory.logs if log.name.startswith(EVENTS_LOG.partition("{")[0])):
        for line in excerpts.tail(log, 1 << 20).lines:
            with contextlib.suppress(ValueError, TypeError, KeyError, RecursionError):
                entry = json.loads(line.shown)
                reason = str(entry["reason"]).partition(" Restarting ")[0]
                kind, part = str(entry.get("kind") or entry["event"]), str(entry.get("part") or "")
                said = Statement(
                    reason, Quote(log.id, line.number, shorten(reason)), float(entry["time"]), kind, part
                )
                entries.append((str(entry.get("node") or entry.get("raylet_pid")), said))
    return entries


class DaemonLogs:
    """Finds the daemon logs of each life of a raylet.

    A life is the number in the name of a raylet's log, and is empty for the first. Ray numbers each kind
    of log by itself. A start that was cut short leaves some kinds and not others, and from then on the
    numbers disagree.
    """

    def __init__(self, directory: LogDirectory) -> None:
        self._raylets = _by_life(directory, "raylet", "out")
        self._agents = _by_life(directory, "dashboard_agent", "log")
        self._gcses = _by_life(directory, "gcs_server", "out")
        self._start = cache(_first_stamp)

    def agent_log(self, life: str) -> LogFile | None:
        """An agent starts after its raylet, and before the next one."""
        start = self._start_of(life) if 0 < len(self._agents) < len(self._raylets) else None
        if start is None:
            return self._agents.get(life)
        starts = filter(None, map(self._start, self._raylets.values()))
        end = min((one for one in starts if one > start), default=math.inf)
        return next((log for log in self._agents.values() if start <= (self._start(log) or 0) < end), None)

    def gcs_log(self, life: str) -> LogFile | None:
        """A GCS starts before its raylet."""
        start = self._start_of(life) if len(self._gcses) > len(self._raylets) else None
        if start is None:
            return self._gcses.get(life)
        earlier = [log for log in self._gcses.values() if (self._start(log) or math.inf) <= start]
        return max(earlier, key=lambda log: self._start(log) or 0, default=None)

    def _start_of(self, life: str) -> float | None:
        return self._start(self._raylets[life]) if life in self._raylets else None


def _first_stamp(log: LogFile) -> float | None:
    """Any time zone will do, since only logs of one host are compared."""
    return next(filter(None, (time_of(line, 0) for line in excerpts.first_lines(log))), None)


def _by_life(directory: LogDirectory, stem: str, ending: str) -> dict[str, LogFile]:
    lives = ((parse_log_name(log.name).life, log) for log in directory.logs if log.name.startswith(stem))
    return {life: log for life, log in lives if log.name == ".".join(filter(None, (stem, life, ending)))}
