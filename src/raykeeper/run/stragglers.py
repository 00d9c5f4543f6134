"""Waits for what a command has left running, where that is still finishing its work."""

from __future__ import annotations

import signal
import time
from collections.abc import Callable

from raykeeper.host import processes
from raykeeper.host.processes import Process
from raykeeper.run.signals import SignalNotice

_LINGER_SECONDS = 0.5  # For whatever the command leaves running to end by itself.
_FILTER_SECONDS = 10  # For one whose input has ended, as in `> >(gzip > log)`.
FAREWELL_SECONDS = 120  # For one that handles the signal of which its shell has died.
_QUIET_SECONDS = 3


def after_filters(
    left: Callable[[], list[Process]], must_stop: Callable[[], bool], *, waits: bool
) -> list[Process]:
    """What is still there once the command's filters have had time to finish."""
    deadline = time.monotonic() + (_FILTER_SECONDS if waits else 0)
    running = processes.wait_for_exit(left(), _LINGER_SECONDS)
    while time.monotonic() < deadline and any(map(processes.input_has_ended, running)) and not must_stop():
        running = processes.wait_for_exit(left(), _LINGER_SECONDS)
    return running


def wait_for_handlers(
    left: list[Process],
    notice: SignalNotice,
    group: int,
    seconds: float,
    must_stop: Callable[[], bool],
    say: Callable[[str], None],
) -> None:
    """A shell dies of SIGTERM at once, while the trainer below it saves its checkpoint."""
    if notice.signum not in (signal.SIGTERM, signal.SIGHUP):
        return
    busy = [one for one in left if one.group == group and processes.handles(one.pid, notice.signum)]
    for process in [] if notice.to_group else busy:
        processes.send(process, notice.signum)
    began, has_spoken = time.monotonic(), False
    while busy and (waited := time.monotonic() - began) < seconds and not must_stop():
        if waited >= _QUIET_SECONDS and not has_spoken:
            has_spoken = True
            say(f"Waiting up to {seconds:.0f} s for process {busy[0].pid} to finish. Another signal ends it.")
        busy = processes.wait_for_exit(busy, 0.1)
    if busy:
        say(f"Process {busy[0].pid} ({busy[0].name}) has not finished, and is being ended.")
