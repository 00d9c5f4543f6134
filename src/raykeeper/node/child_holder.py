"""Holds a node that must not outlive this process, as its plain descendants."""

from __future__ import annotations

import contextlib
import os
import resource
import signal
from collections.abc import Callable, Collection, Mapping, Sequence
from pathlib import Path

from raykeeper.errors import RaykeeperError
from raykeeper.host import processes
from raykeeper.host.processes import Process
from raykeeper.node.guard import Guard
from raykeeper.node.holder import NodeHolder
from raykeeper.node.plan import NodePlan
from raykeeper.node.state_files import NodeRecord, SlotRecord
from raykeeper.raycompat.process.lifecycle import session_dirs, stop_gracefully


class ChildHolder(NodeHolder):
    """Takes every descendant but those in `spare` for the node's, so this process must adopt orphans.

    No other Ray may start in `temp_dir`. The file `secret` is removed if this process is killed.
    """

    def __init__(self, temp_dir: Path, secret: Path, spare: Collection[Process], archive: str) -> None:
        super().__init__(temp_dir, temp_dir / ".raykeeper-ray-output", SlotRecord(archive=archive))
        self._secret = secret
        self._spare = spare
        self._guard: Guard | None = None
        self._command = 0
        self._exits: dict[int, int] = {}
        self._earlier_sessions: list[Path] = []

    def spawn(self, argv: Sequence[str], plan: NodePlan, remember: Callable[[Process], None]) -> None:
        self._exits, self._earlier_sessions = {}, session_dirs(self.folder)
        streams = [
            (os.POSIX_SPAWN_OPEN, 1, str(self.output), os.O_WRONLY | os.O_CREAT | os.O_APPEND, 0o600),
            (os.POSIX_SPAWN_DUP2, 1, 2),
        ]
        self._guard = Guard(self._secret)
        if guard := processes.observe(self._guard.pid):
            remember(guard)
        try:
            self._command = os.posix_spawn(
                argv[0],
                list(argv),
                plan.environment,
                file_actions=[(os.POSIX_SPAWN_OPEN, 0, os.devnull, os.O_RDONLY, 0), *streams],
                setpgroup=self._guard.pid,
                setsigmask=(),
                setsigdef=(signal.SIGPIPE, signal.SIGXFSZ, signal.SIGTERM),
            )
        except OSError as error:
            raise RaykeeperError(
                f"Cannot run {argv[0]}: {error.strerror}. Check its #! line, or install Ray again."
            ) from error
        with contextlib.suppress(OSError):
            resource.prlimit(self._command, resource.RLIMIT_NOFILE, plan.open_files)

    def start_status(self, node: NodeRecord) -> int | None:
        self._collect(self._command)
        return self._exits.get(self._command)

    def exits(self, node: NodeRecord) -> Mapping[int, int]:
        for part in node.parts.values():
            with contextlib.suppress(ChildProcessError):  # An agent is the raylet's child.
                self._collect(part.pid)
        return self._exits

    def reap(self) -> None:
        self._exits |= processes.reap()

    def family(self, node: NodeRecord) -> list[Process]:
        return [process for process in processes.descendants(self._spare) if not process.exited]

    def kill(self, node: NodeRecord, patience: float) -> list[Process]:
        if patience:
            stop_gracefully(self.family(node), patience)
        survivors = processes.kill_descendants(self._spare)
        if self._guard:
            self._guard.close()
            self._guard = None
        return survivors

    def find_session(self, node: NodeRecord, plan: NodePlan) -> Path | None:
        sessions = session_dirs(self.folder)
        if plan.role == "worker":  # One that starts again returns to its session.
            return sessions[-1] if sessions else None
        return next((session for session in sessions if session not in self._earlier_sessions), None)

    def _collect(self, pid: int) -> None:
        """One child alone, since our owner may be waiting for another."""
        if pid not in self._exits and (ended := os.waitpid(pid, os.WNOHANG))[0]:
            self._exits[pid] = os.waitstatus_to_exitcode(ended[1])
