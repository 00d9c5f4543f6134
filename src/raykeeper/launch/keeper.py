"""The keeper: the process that owns a run's cluster, command and recording.

It lives in a session of its own with signals blocked, so nothing aimed at the user's job reaches it.
It winds the run up when the command ends or the front dies, whichever comes first.
"""

from __future__ import annotations

import contextlib
import os
import signal
from collections.abc import Callable, Collection

from raykeeper.errors import RaykeeperError
from raykeeper.host import processes
from raykeeper.host.processes import Process
from raykeeper.launch.cluster import Cluster, Head
from raykeeper.launch.gate import Gate
from raykeeper.launch.output import LogFile, Relay, Stream, group_by_destination
from raykeeper.launch.plan import Plan
from raykeeper.launch.recording import Recording
from raykeeper.launch.signals import PASSED_ON, RESIZING, Inbox, Notice
from raykeeper.launch.workspace import Workspace
from raykeeper.raycompat.layout import COMMAND_ERR, COMMAND_OUT

# A `tee` behind the command needs a moment to finish by itself.
_LINGER_SECONDS = 0.5
_GRACE_SECONDS = 3


class StartAbandonedError(Exception):
    def __init__(self, signum: int) -> None:
        self.signum = signum


class Keeper:
    """Make it in a fresh fork of the front, which has no threads. `signal_mask` is the user's."""

    def __init__(
        self,
        plan: Plan,
        workspace: Workspace,
        inbox: Inbox,
        signal_mask: Collection[int],
        say: Callable[[str], None],
    ) -> None:
        self._inbox = inbox
        self._say = say
        signal.pthread_sigmask(signal.SIG_BLOCK, signal.valid_signals())
        processes.adopt_orphans()
        self._job_group = os.getpgrp()
        self._streams = out, err = Stream(1), Stream(2)
        self._gate = Gate(
            plan.command, stdout=out.command_end, stderr=err.command_end, signal_mask=signal_mask, say=say
        )
        os.setsid()
        os.close(out.command_end)
        os.close(err.command_end)
        self._wakeup = _wake_when_a_child_ends()
        self._cluster = Cluster(plan.ray, plan.ray_options, workspace, spare=processes.descendants(), say=say)
        self._recording = Recording(plan, workspace, say)
        self._logs: dict[Stream, LogFile] = {}
        self._relays: list[Relay] = []
        self._failed = False

    def run(self) -> int:
        """Return the status for the front to exit with, which is negative for a signal."""
        try:
            head = self._cluster.start(self._pause)
            self._pause(0)
            return self._run_command(head)
        except StartAbandonedError as abandoned:
            self._recording.describe(ended="interrupted before the command started")
            return -abandoned.signum
        except RaykeeperError as error:
            self._say(str(error))
            self._recording.describe(ended="Ray did not start")
            return error.exit_status
        finally:
            self._wind_up()

    def _pause(self, seconds: float) -> None:
        for notice in self._inbox.receive(seconds):
            if notice.signum in PASSED_ON and signal.getsignal(notice.signum) != signal.SIG_IGN:
                raise StartAbandonedError(notice.signum)
        if self._inbox.front_is_gone:
            raise StartAbandonedError(signal.SIGKILL)

    def _run_command(self, head: Head) -> int:
        for stream, name in zip(self._streams, (COMMAND_OUT, COMMAND_ERR), strict=True):
            self._logs[stream] = LogFile(head.session_dir / "logs" / name, self._say)
            stream.copy_window_size()
        for group in group_by_destination(self._streams):
            self._relays.append(Relay({stream: self._logs[stream] for stream in group}, self._say))
        self._gate.open(head.driver_environment)
        while (status := processes.reap().get(self._gate.pid)) is None:
            if self._inbox.front_is_gone:
                self._recording.describe(ended="raykeeper was killed")
                processes.terminate(_outside_our_session(), _GRACE_SECONDS)
                return -signal.SIGKILL
            for notice in self._inbox.receive(None, self._wakeup):
                self._pass_on(notice)
            _drain(self._wakeup)
        self._recording.describe(**describe_exit(status))
        self._failed = status not in (0, -signal.SIGINT, -signal.SIGPIPE, 128 + signal.SIGINT)
        processes.terminate(processes.wait_for_exit(_outside_our_session(), _LINGER_SECONDS), _GRACE_SECONDS)
        return status

    def _pass_on(self, notice: Notice) -> None:
        if notice.signum in RESIZING:
            resized = [stream for stream in self._streams if stream.copy_window_size()]
            # The terminal's own signal may have come before the new size did.
            for process in _outside_our_session() if resized else ():
                processes.send(process, signal.SIGWINCH)
        elif not notice.to_group or os.getpgid(self._gate.pid) != self._job_group:
            # The command is our child and not yet reaped, so the pid is still its own.
            try:
                os.kill(self._gate.pid, notice.signum)
            except PermissionError:
                self._say(f"Cannot pass signal {notice.signum} to the command: it now runs as another user.")

    def _wind_up(self) -> None:
        self._recording.last_look()
        self._cluster.stop()
        for process in processes.kill_descendants():
            self._say(f"Could not kill process {process.pid} ({process.name}). End it yourself.")
        for relay in self._relays:
            relay.finish()
        if lost := sum(log.lost for log in self._logs.values()):
            self._recording.describe(output_bytes_lost=str(lost))
        farewell = self._recording.finish(self._interrupted, failed=self._failed)
        for relay in self._relays:
            while not relay.wait_until_delivered(0.1):
                if self._inbox.front_is_gone or any(n.signum in PASSED_ON for n in self._inbox.receive(0)):
                    return  # The reader is stuck, and the farewell could block on it too.
        if farewell:
            self._say(farewell)

    def _interrupted(self) -> bool:
        return any(notice.signum == signal.SIGINT for notice in self._inbox.receive(0))


def describe_exit(status: int) -> dict[str, str]:
    """The facts to archive about the command's end. The status is the one that a shell would show."""
    if status >= 0:
        return {"exit_status": str(status)}
    names = {member.value: member.name for member in signal.Signals}
    return {"exit_status": str(128 - status), "exit_signal": names.get(-status, str(-status))}


def _outside_our_session() -> list[Process]:
    """The command and what it started. Ray's daemons and workers are in our session."""
    return [process for process in processes.descendants() if process.session != os.getpid()]


def _wake_when_a_child_ends() -> int:
    readable, writable = os.pipe2(os.O_NONBLOCK | os.O_CLOEXEC)
    signal.set_wakeup_fd(writable, warn_on_full_buffer=False)
    signal.signal(signal.SIGCHLD, lambda *_: None)
    signal.pthread_sigmask(signal.SIG_UNBLOCK, [signal.SIGCHLD])
    return readable


def _drain(fd: int) -> None:
    with contextlib.suppress(BlockingIOError):
        os.read(fd, 4096)
