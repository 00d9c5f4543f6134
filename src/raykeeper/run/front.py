"""The front: the process that the user started, and that stands for the command in their shell.

front              relays signals; cleans up if the keeper is killed
  keeper           in its own session; cleans up if the front is killed
    command        in the front's process group
    guard, Ray     in a group of their own, which the guard kills if the keeper is killed
"""

from __future__ import annotations

import contextlib
import os
import resource
import signal
import time
import traceback
from collections.abc import Callable, Collection, Mapping
from typing import NoReturn

from raykeeper.host import processes
from raykeeper.host.processes import Process
from raykeeper.raycompat.api.auth import find_token, users_token_file
from raykeeper.run.keeper import Keeper
from raykeeper.run.plan import RunPlan
from raykeeper.run.recording import RunRecording
from raykeeper.run.signals import PASSED_ON, RESIZING, GroupSignalProbe, SignalInbox
from raykeeper.run.workspace import Workspace, create_workspace

_WATCHED = (*PASSED_ON, *RESIZING, signal.SIGCHLD)
_MEMBERS_SECONDS = 30


def run(plan: RunPlan, say: Callable[[str], None]) -> int:
    """Carry the plan out, and return the status for `exit_like`. The process must have no threads."""
    _fill_standard_descriptors()
    signal.signal(signal.SIGCHLD, signal.SIG_DFL)  # If it is ignored, there is no exit status to wait for.
    signal_mask = signal.pthread_sigmask(signal.SIG_BLOCK, _WATCHED)
    # A shell that execs us hands over its children, such as the `tee` in `> >(tee log)`.
    inherited = processes.descendants()
    processes.adopt_orphans()
    # A command that starts Ray itself may read the user's token, or reach their other clusters with it.
    workspace = create_workspace(
        plan.temp_parent, os.environ, (not plan.ray and find_token(os.environ)) or ""
    )
    if not plan.ray and (users_own := users_token_file(os.environ)):
        workspace.share_token(users_own)
    inbox, notices = os.pipe()
    report, reporter = os.pipe()
    try:
        keeper = os.fork()
    except OSError:
        workspace.remove()
        raise
    if keeper == 0:
        try:
            os.close(notices)
            status = Keeper(plan, workspace, SignalInbox(inbox), signal_mask, say).run()
            with contextlib.suppress(BrokenPipeError):
                os.write(reporter, str(status).encode())
        except BaseException:
            traceback.print_exc()
        finally:
            os._exit(0)
    os.close(inbox)
    relayed = _relay_signals(keeper, notices)
    os.set_blocking(report, False)
    try:
        return int(os.read(report, 16))
    except BlockingIOError:
        _clean_up_for_keeper(keeper, plan, workspace, inherited, relayed, say)
        return 1


def exit_like(status: int) -> NoReturn:
    """End as the command did. A shell stops its script on Ctrl-C only if its child died of the signal."""
    if status < 0:
        resource.setrlimit(resource.RLIMIT_CORE, (0, 0))  # Ours would overwrite the command's core file.
        with contextlib.suppress(OSError):
            signal.signal(-status, signal.SIG_DFL)
        signal.pthread_sigmask(signal.SIG_UNBLOCK, [-status])
        os.kill(os.getpid(), -status)
        status = 128 - status  # PID 1 cannot kill itself.
    raise SystemExit(status)


def _relay_signals(keeper: int, notices: int) -> dict[int, float]:
    """Return when the keeper has ended, with the time at which each signal last came."""
    relayed = {}
    with contextlib.closing(GroupSignalProbe()) as witness:
        while True:
            info = signal.sigwaitinfo(_WATCHED)
            if info.si_signo != signal.SIGCHLD:
                if signal.getsignal(info.si_signo) != signal.SIG_IGN:
                    relayed[info.si_signo] = time.monotonic()
                with contextlib.suppress(BrokenPipeError):
                    os.write(notices, witness.notice_of(info).encode())
                continue
            ended = processes.reap()
            for pid in ended:
                witness.forget(pid)
            if keeper in ended:
                return relayed


def _clean_up_for_keeper(
    keeper: int,
    plan: RunPlan,
    workspace: Workspace,
    inherited: Collection[Process],
    relayed: Mapping[int, float],
    say: Callable[[str], None],
) -> None:
    # Killing an srun would kill its nodes' members, which are about to clean up by themselves.
    sruns = [one for one in processes.descendants(inherited) if one.name == "srun" and one.session == keeper]
    processes.kill_descendants(spare=[*inherited, *sruns])
    say("The process that kept Ray and the command has died, so both were stopped.")
    if workspace.root.exists():
        recording = RunRecording(plan.destination, workspace, say)
        recording.describe(ended="raykeeper's keeper process died")
        for signum, at in relayed.items():
            recording.patience.note([signum], at)
        if farewell := recording.finish(_pending_signals):
            say(farewell)
    processes.wait_for_exit(sruns, _MEMBERS_SECONDS)
    processes.kill_descendants(spare=inherited)


def _pending_signals() -> list[int]:
    hangup = [] if signal.getsignal(signal.SIGHUP) == signal.SIG_IGN else [signal.SIGHUP]
    info = signal.sigtimedwait([signal.SIGINT, signal.SIGTERM, *hangup], 0)
    return [info.si_signo] if info else []


def _fill_standard_descriptors() -> None:
    """If the user closed one of 0, 1 and 2, a pipe of ours would take its number."""
    while (fd := os.open(os.devnull, os.O_RDWR)) <= 2:
        os.set_inheritable(fd, True)
    os.close(fd)
