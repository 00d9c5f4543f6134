"""Finding and ending our own processes.

Descent is the only proof of ownership used here: a name proves nothing on a shared host.
"""

from __future__ import annotations

import contextlib
import ctypes
import os
import select
import signal
import time
from collections import defaultdict
from collections.abc import Collection, Iterable, Iterator
from dataclasses import dataclass, field
from pathlib import Path

from raykeeper.host.boot import boot_id, booted_at

_PR_SET_PDEATHSIG = 1
_PR_SET_CHILD_SUBREAPER = 36
_POLL_SECONDS = 0.01


@dataclass(frozen=True)
class Process:
    """One life of a pid. Records are equal when they describe the same life."""

    pid: int
    started: int  # Clock ticks since boot.
    name: str = field(compare=False)
    parent: int = field(compare=False)
    group: int = field(compare=False)
    session: int = field(compare=False)
    exited: bool = field(compare=False)
    stopped: bool = field(compare=False, default=False)


def parse_stat(stat: bytes) -> Process:
    """Read a line of /proc/PID/stat, whose name field may itself hold spaces and brackets."""
    head, _, tail = stat.rpartition(b") ")
    pid, _, name = head.partition(b" (")
    fields = tail.split(maxsplit=20)
    return Process(
        pid=int(pid),
        started=int(fields[19]),
        name=os.fsdecode(name),
        parent=int(fields[1]),
        group=int(fields[2]),
        session=int(fields[3]),
        # The main thread shows as a zombie while other threads still run.
        exited=fields[0] in (b"Z", b"X") and int(fields[17]) <= 1,
        stopped=fields[0] == b"T",
    )


def observe(pid: int) -> Process | None:
    try:
        # Supervision calls this all day, and a file object costs more than the read.
        descriptor = os.open(f"/proc/{pid}/stat", os.O_RDONLY)
        try:
            stat = os.read(descriptor, 4096)
        finally:
            os.close(descriptor)
    except OSError:
        return None
    return parse_stat(stat) if stat else None


def is_running(process: Process) -> bool:
    now = observe(process.pid)
    return now is not None and now == process and not now.exited


def descendants_in(table: Iterable[Process], root: int, spare: Collection[Process] = ()) -> list[Process]:
    """Everything below `root`, parents first, without the subtrees of `spare`."""
    children: defaultdict[int, list[Process]] = defaultdict(list)
    for process in table:
        if process not in spare and process.pid != root:
            children[process.parent].append(process)
    found = children.pop(root, [])
    for process in found:
        # A child older than its parent belongs to an earlier life of the parent's pid.
        found.extend(child for child in children.pop(process.pid, []) if child.started >= process.started)
    return found


def descendants(spare: Collection[Process] = ()) -> list[Process]:
    """This process's descendants, zombies included. Call `adopt_orphans` first, or daemons escape."""
    return descendants_in(all_processes(), os.getpid(), spare)


def all_processes() -> list[Process]:
    return list(filter(None, (observe(int(name)) for name in os.listdir("/proc") if name.isdigit())))


def arguments_of(pid: int) -> list[str]:
    try:
        return os.fsdecode(Path(f"/proc/{pid}/cmdline").read_bytes()).removesuffix("\0").split("\0")
    except OSError:
        return []


def open_files(pid: int) -> Iterator[str]:
    """What its descriptors lead to: paths, and names such as `socket:[INODE]`."""
    with contextlib.suppress(OSError):
        for fd in os.listdir(f"/proc/{pid}/fd"):
            with contextlib.suppress(OSError):
                yield os.readlink(f"/proc/{pid}/fd/{fd}")


def input_has_ended(process: Process) -> bool:
    """Whether its standard input is a pipe, other than ours, that nobody can write to any more."""
    path = f"/proc/{process.pid}/fd/0"
    with contextlib.suppress(OSError):
        if (name := os.readlink(path)).startswith("pipe:") and name != os.readlink("/proc/self/fd/0"):
            with open(os.open(path, os.O_RDONLY | os.O_NONBLOCK), "rb", buffering=0) as pipe:
                poll = select.poll()
                poll.register(pipe, select.POLLHUP)
                return bool(poll.poll(0))
    return False


def cpu_demand(pid: int) -> float:
    """The seconds that a process's threads have spent running, or waiting for a CPU to run on."""
    nanoseconds = 0
    with contextlib.suppress(OSError):
        for thread in os.listdir(f"/proc/{pid}/task"):
            with contextlib.suppress(OSError, ValueError):
                nanoseconds += sum(
                    map(int, Path(f"/proc/{pid}/task/{thread}/schedstat").read_bytes().split()[:2])
                )
    return nanoseconds / 1e9


def pid_space() -> str:
    """Names this boot and PID namespace. A pid that was noted under another name means nothing here."""
    first = observe(1)
    # The kernel reuses a namespace's number, but not together with the start time of its first process.
    return f"{boot_id()}/{os.stat('/proc/self/ns/pid').st_ino}/{first.started if first else ''}"


def send(process: Process, signum: int) -> None:
    """Signal the process, unless it has gone and whoever now has its pid would be hit."""
    try:
        # The descriptor pins one life of the pid, so the check below cannot go stale.
        pidfd = os.pidfd_open(process.pid)
    except (AttributeError, OSError):
        pidfd = None
    try:
        with contextlib.suppress(ProcessLookupError, PermissionError):
            if observe(process.pid) != process:
                return
            if pidfd is None:
                os.kill(process.pid, signum)
            else:
                signal.pidfd_send_signal(pidfd, signum)
    finally:
        if pidfd is not None:
            os.close(pidfd)


def wait_for_exit(processes: Iterable[Process], seconds: float) -> list[Process]:
    """Return those that still run when the time is up."""
    deadline = time.monotonic() + seconds
    running = list(filter(is_running, processes))
    while running and time.monotonic() < deadline:
        time.sleep(_POLL_SECONDS)
        running = list(filter(is_running, running))
    return running


def terminate(processes: Collection[Process], seconds: float) -> list[Process]:
    """Ask processes to end, and return those that have not when the time is up."""
    for process in processes:
        send(process, signal.SIGTERM)
        send(process, signal.SIGCONT)  # A stopped process cannot act on the request.
    return wait_for_exit(processes, seconds)


def kill_descendants(spare: Collection[Process] = (), seconds: float = 10) -> list[Process]:
    """Kill and reap until none is left, since any may fork meanwhile. Return those that will not die."""
    deadline = time.monotonic() + seconds
    while (left := descendants(spare)) and time.monotonic() < deadline:
        for process in left:
            send(process, signal.SIGKILL)
        wait_for_exit(left, min(1, seconds))
        for process in left:
            with contextlib.suppress(ChildProcessError):
                os.waitpid(process.pid, os.WNOHANG)
    return [process for process in left if not process.exited]


def reap() -> dict[int, int]:
    """Collect every child that has ended: pid to exit status, which is negative for a signal."""
    ended = {}
    with contextlib.suppress(ChildProcessError):
        while (child := os.waitpid(-1, os.WNOHANG))[0]:
            ended[child[0]] = os.waitstatus_to_exitcode(child[1])
    return ended


def has_pending(pid: int, signum: int) -> bool:
    """Whether the signal was sent to a process that blocks it."""
    return _is_in_mask(pid, b"ShdPnd:", signum)


def handles(pid: int, signum: int) -> bool:
    return _is_in_mask(pid, b"SigCgt:", signum)


def _is_in_mask(pid: int, mask: bytes, signum: int) -> bool:
    with contextlib.suppress(OSError):
        for line in Path(f"/proc/{pid}/status").read_bytes().splitlines():
            if line.startswith(mask):
                return bool(int(line.split()[1], 16) >> (signum - 1) & 1)
    return False


def adopt_orphans() -> None:
    """Become the parent of descendants whose own parent ends, so that they stay descendants."""
    _prctl(_PR_SET_CHILD_SUBREAPER, 1)


def die_with_parent() -> None:
    """Have the kernel kill this process when the thread that forked it ends. This survives exec."""
    _prctl(_PR_SET_PDEATHSIG, signal.SIGKILL)


def _prctl(option: int, value: int) -> None:
    arguments = map(ctypes.c_ulong, (value, 0, 0, 0))
    if ctypes.CDLL(None, use_errno=True).prctl(option, *arguments) != 0:
        code = ctypes.get_errno()
        raise OSError(code, os.strerror(code), "prctl")


def start_time(process: Process) -> float:
    """In seconds since the epoch."""
    return booted_at() + process.started / os.sysconf("SC_CLK_TCK")
