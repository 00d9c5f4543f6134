"""The keeper: the process that owns a run's cluster, command and recording.

It lives in a session of its own with signals blocked, so nothing aimed at the user's job reaches it.
It winds the run up when the command ends or the front dies, whichever comes first.
"""

from __future__ import annotations

import contextlib
import math
import os
import signal
import socket
import time
from collections.abc import Callable, Collection, Mapping
from pathlib import Path

from raykeeper.archive.stores.protocol import Store
from raykeeper.doctor.preflight import before_run
from raykeeper.errors import RaykeeperError
from raykeeper.history.outcomes import ABANDONED, INTERRUPTS, KILLED, NOT_STARTED
from raykeeper.host import processes
from raykeeper.host.processes import Process
from raykeeper.node.stall_watch import Stall, StallWatch, stall_text
from raykeeper.raycompat.logs.layout import COMMAND_ERR, COMMAND_OUT
from raykeeper.raycompat.process.environment import command_environment, joining_variables, past_proxies
from raykeeper.raycompat.process.node_settings import NO_USAGE_STATS, node_settings
from raykeeper.raycompat.process.options import StartOptions
from raykeeper.run import stragglers
from raykeeper.run.cluster import PrivateNode, StartedNode
from raykeeper.run.command_nodes import CommandNodes, NodeOptions
from raykeeper.run.command_process import CommandProcess
from raykeeper.run.output import OutputLog, OutputStream, StreamCopier, group_by_destination
from raykeeper.run.plan import RunPlan
from raykeeper.run.recording import RunRecording
from raykeeper.run.signals import (
    PASSED_ON,
    RESIZING,
    SLURMS_WARNINGS,
    SignalInbox,
    SignalNotice,
    ignore_slurms_warnings,
)
from raykeeper.run.slurm import interfaces
from raykeeper.run.slurm.worker_pool import WorkerPool
from raykeeper.run.unshimmed import other_rays, watch_descendants
from raykeeper.run.workspace import Workspace
from raykeeper.threads import in_background
from raykeeper.wording import duration_text

_GRACE_SECONDS = 3
_LAST_SECONDS = 0.3
_STUCK_GRACE_SECONDS = 30
_TIMED_OUT = 124  # As from `timeout`.
_STACKS_SECONDS = 0.7  # The longest that a signal is held back.
# What a command's status is when SIGTERM or SIGHUP has ended it. Ray's handler exits with SIGTERM's number.
_TOLD_TO_END = (-signal.SIGTERM, 128 + signal.SIGTERM, signal.SIGTERM, -signal.SIGHUP, 128 + signal.SIGHUP)


class StartAbandonedError(Exception):
    """A signal has ended the run before its command began."""

    def __init__(self, signum: int) -> None:
        self.signum = signum


class Keeper:
    """One run from its start to its end. `signal_mask` is the user's.

    Make it in a fresh fork of the front, which has no threads.
    """

    def __init__(
        self,
        plan: RunPlan,
        workspace: Workspace,
        inbox: SignalInbox,
        signal_mask: Collection[int],
        say: Callable[[str], None],
    ) -> None:
        self._plan = plan
        self._workspace = workspace
        self._inbox = inbox
        self._say = say
        signal.pthread_sigmask(signal.SIG_BLOCK, signal.valid_signals())
        processes.adopt_orphans()
        self._job_group = os.getpgrp()
        self._streams = out, err = OutputStream(1), OutputStream(2)
        self._command = CommandProcess(
            plan.command, stdout=out.command_end, stderr=err.command_end, signal_mask=signal_mask, say=say
        )
        os.setsid()
        os.close(out.command_end)
        os.close(err.command_end)
        self._wakeup = _wake_when_a_child_ends()
        self._spare = spare = processes.descendants()
        self._nodes: CommandNodes | None = None
        self._is_stuck = self._has_told_of_a_stall = False
        self._recording = RunRecording(plan.destination, workspace, say, self._watch_stalls)
        self._cluster = plan.ray and PrivateNode(plan.ray, workspace, self._recording, spare=spare, say=say)
        self._workers = None
        if plan.allocation:
            ignore_slurms_warnings()
            self._workers = WorkerPool(plan, plan.allocation, workspace, spare, say)
        self._logs: dict[OutputStream, OutputLog] = {}
        self._relays: list[StreamCopier] = []
        self._last_signal: int | None = None
        self._interrupt: SignalNotice | None = None
        self._failed = self._succeeded = self._was_terminated = False

    def run(self) -> int:
        """Return the status for the front to exit with, which is negative for a signal."""
        status = self._run()
        return status or int(any(relay.has_lost_output for relay in self._relays))

    def _run(self) -> int:
        try:
            session_dir, environ = self._start()
            self._pause(0)
            return self._run_command(session_dir, environ)
        except StartAbandonedError as abandoned:
            self._recording.patience.note([abandoned.signum])
            self._record_signal(abandoned.signum)
            self._recording.describe(ended=ABANDONED)
            return -abandoned.signum
        except RaykeeperError as error:
            self._say(str(error))
            self._recording.describe(ended=NOT_STARTED)
            self._failed = True
            return error.exit_status
        finally:
            self._wind_up()

    def _start(self) -> tuple[Path, dict[str, str]]:
        """The session dir for the command's output, and the command's environment."""
        plan, workers, workspace = self._plan, self._workers, self._workspace
        sized = workers.head_options() if workers else plan.ray_options
        for check in before_run(workspace.root.parent, os.environ, sized, starts_ray=bool(self._cluster)):
            self._say(f"{check.summary} {check.fix}")
        here = interfaces.candidates(interfaces.local_interfaces(), plan.interface)
        ip = (workers and workers.gather(self._pause)) or (plan.interface and here[0].ip)
        ip_words = [f"--node-ip-address={ip}"] if ip else []
        hosts = [socket.gethostname(), *(one.ip for one in here)]
        if self._cluster:
            head = self._start_head(self._cluster, StartOptions((*ip_words, *sized.words)), hosts)
            session_dir = head.session_dir
            environ = self._cluster.environ | joining_variables(head.gcs_address, plan.ray_options.given())
        else:
            self._nodes = self._serve_nodes(StartOptions((*ip_words, *plan.ray_options.words)), sized)
            session_dir, environ = self._nodes.home, past_proxies(workspace.environment(os.environ), hosts)
            if NO_USAGE_STATS in plan.ray_options.words:
                environ["RAY_USAGE_STATS_ENABLED"] = "0"
        if workers:
            workers.wait_until_joined(self._pause)
        is_alone = not other_rays()
        if is_alone and not self._cluster and "RAY_AUTH_TOKEN" in os.environ:
            environ["RAY_AUTH_TOKEN"] = os.environ["RAY_AUTH_TOKEN"]  # The script may give it to curl.
        needs_shim = bool(node_settings(sized)) or not is_alone
        return session_dir, command_environment(
            environ, socket=workspace.socket, wrappers=workspace.shim_dir, needs_shim=needs_shim
        )

    def _start_head(self, cluster: PrivateNode, options: StartOptions, hosts: Collection[str]) -> StartedNode:
        if (workers := self._workers) is None:
            return cluster.start(options, self._pause, hosts)

        def pause(seconds: float) -> None:
            self._pause(seconds)
            workers.check()
            if port := cluster.port_to_join():
                workers.send_to(port)

        head = cluster.start(options, pause, [*hosts, *workers.hosts])
        workers.send_to(int(head.gcs_address.rpartition(":")[2]))
        return head

    def _serve_nodes(self, given: StartOptions, sized: StartOptions) -> CommandNodes:
        """What the user gave wins over the command's own settings, and those win over Slurm's sizes."""
        options = NodeOptions(
            overrides=node_settings(given) or {},
            defaults=node_settings(sized) or {},
            keeps_temp_dir=self._plan.temp_parent is not None,
            ignored_signals=SLURMS_WARNINGS if self._workers else (),
        )
        return CommandNodes(self._workspace, self._recording, options, self._say)

    def _watch_stalls(self, store: Store) -> StallWatch:
        def tell(stall: Stall) -> None:
            if not self._has_told_of_a_stall and self._last_signal is None:
                self._has_told_of_a_stall = True
                self._say(f"{stall_text(stall)} See `raykeeper why` and `raykeeper stacks`.")

        def time_out(_: Stall) -> None:
            self._is_stuck = True
            os.kill(os.getpid(), signal.SIGCHLD)  # It wakes the main thread.

        return StallWatch(store, tell, self._plan.stall_timeout, time_out)

    def _end_stuck_command(self) -> None:
        timeout = duration_text(self._plan.stall_timeout or 0, 2)
        self._say(f"Nothing has moved for {timeout}, so --stall-timeout ends the command.")
        self._record_signal(signal.SIGTERM)
        self._recording.describe(stall_timeout=timeout)
        for process in processes.terminate(self._command_processes(), _STUCK_GRACE_SECONDS):
            processes.send(process, signal.SIGKILL)

    def _pause(self, seconds: float) -> None:
        for notice in self._inbox.receive(seconds):
            if notice.signum in PASSED_ON and signal.getsignal(notice.signum) != signal.SIG_IGN:
                raise StartAbandonedError(notice.signum)
        if self._inbox.front_is_gone:
            raise StartAbandonedError(signal.SIGKILL)
        if self._workers and self._workers.kill_deadline.end:
            raise StartAbandonedError(signal.SIGTERM)

    def _run_command(self, session_dir: Path, environ: Mapping[str, str]) -> int:
        for stream, name in zip(self._streams, (COMMAND_OUT, COMMAND_ERR), strict=True):
            self._logs[stream] = OutputLog(session_dir / "logs" / name, self._say)
            stream.copy_window_size()
        for group in group_by_destination(self._streams):
            self._relays.append(StreamCopier({stream: self._logs[stream] for stream in group}, self._say))
        self._recording.record_command(session_dir, self._plan.command.argv, environ)
        self._command.begin(environ)
        on_cluster = self._nodes.take_in if self._nodes else None
        in_background(watch_descendants, self._workspace.socket, on_cluster, self._say)
        is_timed_out = False
        while (status := processes.reap().get(self._command.pid)) is None:
            if self._inbox.front_is_gone:
                self._record_signal(signal.SIGKILL)
                self._recording.describe(ended=KILLED)
                processes.terminate(self._command_processes(), _GRACE_SECONDS)
                return -signal.SIGKILL
            if self._is_stuck and not is_timed_out:
                is_timed_out = True
                self._end_stuck_command()
            else:
                self._wait_for_news()
        self._recording.describe(**describe_exit(status), exit_time=f"{time.time():.3f}")
        self._succeeded = status == 0
        if status in _TOLD_TO_END:  # The signal may have gone to the command alone.
            self._recording.patience.note([signal.SIGTERM])
        self._was_terminated |= status in (-signal.SIGTERM, 128 + signal.SIGTERM)
        # Whoever pressed Ctrl-C knows why it ended.
        is_no_news = status in (0, -signal.SIGINT, -signal.SIGPIPE, 128 + signal.SIGINT)
        self._failed = not is_no_news and self._last_signal != signal.SIGINT
        self._end_stragglers(status)
        return _TIMED_OUT if is_timed_out else status

    def _end_stragglers(self, status: int) -> None:
        def must_stop() -> bool:
            self._recording.patience.note(signals := self._signals())
            return self._inbox.front_is_gone or any(signum in INTERRUPTS for signum in signals)

        within = self._workers.kill_deadline.within if self._workers else float
        if not self._interrupt and -status in (signal.SIGTERM, signal.SIGHUP) and self._command_processes():
            # The command may have died of it before the front could report it.
            late = [one for one in self._inbox.receive_until(-status, 1) if one.signum == -status]
            self._interrupt = late[0] if late else SignalNotice(-status, to_group=False)
        left = stragglers.after_filters(self._command_processes, must_stop, waits=not self._was_terminated)
        if left and self._interrupt:
            seconds = within(stragglers.FAREWELL_SECONDS)
            stragglers.wait_for_handlers(
                left, self._interrupt, self._job_group, seconds, must_stop, self._say
            )
            left = self._command_processes()
        processes.terminate(left, within(_GRACE_SECONDS))

    def _wait_for_news(self) -> None:
        workers = self._workers
        seconds = workers.kill_deadline.seconds_for_the_command if workers else None
        notices = self._inbox.receive(seconds, self._wakeup, *([workers.fileno()] if workers else []))
        for notice in notices:
            self._pass_on(notice)
        _drain(self._wakeup)
        if workers is None:
            return
        if any(notice.signum == signal.SIGTERM for notice in notices):
            self._was_terminated = True
            workers.kill_deadline.ask(afresh=True)
        workers.turn()
        self._recording.describe(**workers.kill_deadline.facts)
        if workers.kill_deadline.end and not self._was_terminated:
            # Slurm's signal can miss a batch script's children. Or the front is about to report it.
            self._was_terminated = True
            late = self._inbox.receive_until(signal.SIGTERM, _LAST_SECONDS)  # Slurm sends SIGCONT first.
            missed = all(notice.signum != signal.SIGTERM for notice in late)
            for notice in [*late, *([SignalNotice(signal.SIGTERM, to_group=False)] if missed else [])]:
                self._pass_on(notice)
        if seconds == 0:
            self._say(
                "Slurm is about to kill the job. Ending the command now, to have time to save its logs."
            )
            command = self._command_processes()
            for process in processes.terminate(command, _LAST_SECONDS):
                processes.send(process, signal.SIGKILL)
            processes.wait_for_exit(command, _GRACE_SECONDS)

    def _pass_on(self, notice: SignalNotice) -> None:
        self._recording.patience.note(_heeded([notice]))
        if notice.signum in INTERRUPTS and _heeded([notice]):
            is_first = self._last_signal is None  # A second Ctrl-C must not wait.
            self._record_signal(notice.signum)
            self._interrupt = notice
            if is_first:
                is_late = notice.to_group or self._workers is not None
                self._recording.collector.last_stacks(_STACKS_SECONDS, is_late=is_late)
        if notice.signum in RESIZING:
            resized = [stream for stream in self._streams if stream.copy_window_size()]
            # The terminal's own signal may have come before the new size did.
            for process in self._command_processes() if resized else ():
                processes.send(process, signal.SIGWINCH)
        elif not notice.to_group or os.getpgid(self._command.pid) != self._job_group:
            # The command is our child and not yet reaped, so the pid is still its own.
            try:
                os.kill(self._command.pid, notice.signum)
            except PermissionError:
                self._say(f"Cannot pass signal {notice.signum} to the command: it now runs as another user.")

    def _record_signal(self, signum: int) -> None:
        """Written down before it is acted on, so that `why` need not guess what began the end."""
        self._last_signal = signum
        self._recording.describe(signal=signal.Signals(signum).name, signal_time=f"{time.time():.3f}")

    def _wind_up(self) -> None:
        self._recording.describe(stop_time=f"{time.time():.3f}")
        workers = self._workers
        patience, began = self._recording.patience, time.monotonic()
        end = None
        if workers and not self._succeeded:
            end = workers.kill_deadline.ask(afresh=True, gave_way=self._was_terminated)
        if workers and end:
            self._recording.describe(**workers.kill_deadline.facts)
        else:
            self._recording.last_look()
        if workers:
            patience.note([signal.SIGTERM] if end else self._signals(), began)
            workers.stop_workers(patience.seconds_left())
        if self._cluster:
            self._cluster.stop(_LAST_SECONDS if end else math.inf)
        if self._nodes:
            self._nodes.stop(self._spare, _LAST_SECONDS if end else math.inf)
        for process in processes.kill_descendants(workers.sruns if workers else ()):
            self._say(f"Could not kill process {process.pid} ({process.name}). End it yourself.")
        for relay in self._relays:
            relay.finish()
        if lost := sum(log.lost for log in self._logs.values()):
            self._recording.describe(output_bytes_lost=str(lost))
        patience.note(self._signals(), began)
        farewell = self._recording.finish(self._signals)
        if workers:
            workers.dismiss(self._seconds_left)
            processes.kill_descendants()
        if self._failed and not end:
            self._recording.say_why(self._signals)
        for relay in self._relays:
            while not relay.wait_until_delivered(0.1):
                if self._inbox.front_is_gone or any(n.signum in PASSED_ON for n in self._inbox.receive(0)):
                    return  # The reader is stuck, and the farewell could block on it too.
        if farewell:
            self._say(farewell)

    def _command_processes(self) -> list[Process]:
        """The command and what it started, apart from Ray. A cluster that we started is in our session."""
        outside = (process for process in processes.descendants() if process.session != os.getpid())
        return [process for process in outside if not (self._nodes and self._nodes.nodes.has(process))]

    def _signals(self) -> list[int]:
        """Those that have come since the last call."""
        return _heeded(self._inbox.receive(0))

    def _seconds_left(self) -> float | None:
        self._recording.patience.note(self._signals())
        return self._recording.patience.seconds_left()


def _heeded(notices: Collection[SignalNotice]) -> list[int]:
    received = [notice.signum for notice in notices]
    return [n for n in received if n == signal.SIGINT or signal.getsignal(n) != signal.SIG_IGN]


def describe_exit(status: int) -> dict[str, str]:
    """The facts to archive about the command's end. The status is the one that a shell would show."""
    if status >= 0:
        return {"exit_status": str(status)}
    names = {member.value: member.name for member in signal.Signals}
    return {"exit_status": str(128 - status), "exit_signal": names.get(-status, str(-status))}


def _wake_when_a_child_ends() -> int:
    readable, writable = os.pipe2(os.O_NONBLOCK | os.O_CLOEXEC)
    signal.set_wakeup_fd(writable, warn_on_full_buffer=False)
    signal.signal(signal.SIGCHLD, lambda *_: None)
    signal.pthread_sigmask(signal.SIG_UNBLOCK, [signal.SIGCHLD])
    return readable


def _drain(fd: int) -> None:
    with contextlib.suppress(BlockingIOError):
        os.read(fd, 4096)
