"""Holds the nodes that a descendant starts and reports: journals their stops, and ends them in order."""

from __future__ import annotations

import itertools
import math
import signal
import time
from collections.abc import Callable, Collection, Iterable
from dataclasses import dataclass, field
from pathlib import Path

from raykeeper.host import processes
from raykeeper.host.ports import PortClaim
from raykeeper.host.processes import Process
from raykeeper.node.guard import Guard
from raykeeper.node.journal import Journal
from raykeeper.raycompat.logs.layout import STOPPED_BY_COMMAND
from raykeeper.raycompat.process.lifecycle import stop_gracefully


@dataclass(eq=False)
class ReportedNode:
    """What has been reported of one node."""

    owner: Process | None  # The process that it ends with.
    session: Path | None = None
    daemons: list[Process] = field(default_factory=list)  # Each leads a session and a process group.
    ports: PortClaim | None = None
    orphaned_at: float | None = None
    is_stopping: bool = False

    def family(self) -> list[Process]:
        """Our descendants in its daemons' sessions."""
        sessions = {daemon.pid for daemon in self.daemons}
        return [process for process in processes.descendants() if process.session in sessions]


class ReportedNodes:
    """The nodes by their numbers. None outlives this process, whose death also removes the file `secret`.

    Before processes end, `last_look` can still ask them, and `before_end` is given their pids.
    """

    def __init__(
        self,
        secret: Path,
        last_look: Callable[[], None],
        before_end: Callable[[Iterable[int]], None],
        say: Callable[[str], None],
    ) -> None:
        self.by_number: dict[int, ReportedNode] = {}
        self._numbers = itertools.count(1)
        self._guard = Guard(secret)
        self._last_look, self._before_end, self._say = last_look, before_end, say

    def add(self, node: ReportedNode) -> int:
        self.by_number[number := next(self._numbers)] = node
        return number

    def add_daemon(self, number: int, pid: int) -> None:
        self.by_number[number].daemons += filter(None, [processes.observe(pid)])
        self._guard_daemons()

    def has(self, process: Process) -> bool:
        """Whether it is one of Ray's daemons or workers."""
        return any(process.session == daemon.pid for daemon in self._daemons())

    def note_stop(self, nodes: Iterable[ReportedNode]) -> None:
        """Record the intent first, so that `why` need not guess. A node that has failed is left out."""
        if nodes := [node for node in nodes if not node.is_stopping]:
            self._last_look()
        for node in nodes:
            node.is_stopping = True
            self._before_end(one.pid for one in node.family())
            vital = {one.name: one for one in node.daemons if one.name in ("raylet", "gcs_server")}
            if "raylet" in vital and all(map(processes.is_running, vital.values())):
                journal = Journal({}, self._say)
                journal.session_dir = node.session
                reason = "The command stopped the node."
                journal.note(STOPPED_BY_COMMAND, reason, aloud=False, raylet_pid=vital["raylet"].pid)

    def clear_up(self, patience: float) -> None:
        """End the nodes whose owners have been gone so long, and forget those that have ended."""
        now = time.monotonic()
        for number, node in list(self.by_number.items()):
            if node.owner and not processes.is_running(node.owner):
                node.orphaned_at = node.orphaned_at or now
            is_due = node.orphaned_at is not None and now - node.orphaned_at >= patience
            has_ended = node.session and not any(map(processes.is_running, node.daemons))
            if is_due or has_ended:
                if not has_ended:
                    self.note_stop([node])
                self._stop(node.family(), math.inf)
                for process in node.family():
                    processes.send(process, signal.SIGKILL)
                if node.ports:
                    node.ports.release()
                del self.by_number[number]
        self._guard_daemons()

    def stop(self, spare: Collection[Process], patience: float) -> None:
        """End every Ray process that is left, reported or not, but for the subtrees of `spare`."""
        self._stop(processes.descendants(spare), patience)
        processes.kill_descendants(spare)

    def _stop(self, family: Collection[Process], patience: float) -> None:
        self._before_end(one.pid for one in family)
        if patience:
            stop_gracefully(family, patience)

    def _daemons(self) -> list[Process]:
        return [daemon for node in self.by_number.copy().values() for daemon in node.daemons]

    def _guard_daemons(self) -> None:
        self._guard.cover(daemon.pid for daemon in self._daemons() if processes.is_running(daemon))
