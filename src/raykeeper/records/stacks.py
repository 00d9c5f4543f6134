"""The Python stacks of one node's workers and drivers at one time. They hold no variables."""

from __future__ import annotations

from typing import NamedTuple

import msgspec

CHANNEL = "stacks"
SNAPSHOTS, LISTENER = "snapshots", "listener"
# Why a snapshot was stored. LAST is the latest sample, once a process in it has ended.
ASKED, STALL, MOVED, SIGNAL, LAST = "asked", "stall", "moved", "signal", "last"
STALL_SECONDS = 60.0
BUSY = 0.05  # Cores. A process that waits in Ray uses less.


class CodeFrame(NamedTuple):
    """One call in a stack."""

    file: str
    line: int
    function: str


Stack = tuple[CodeFrame, ...]  # Innermost first.


class ThreadSample(msgspec.Struct, frozen=True, omit_defaults=True):
    """One Python thread. Its times are seconds, counted between samples, so the truth may be longer."""

    stack: int  # An index into the snapshot's `stacks`.
    name: str = ""
    is_main: bool = False
    still: float = 0.0  # Every sample in this time had the same stack.
    asleep: float = 0.0  # The kernel has not run it at all in this time.
    on_lock: bool = False  # It waits for a lock, a queue or an event, with no timeout.
    cpu: float = 0.0  # Cores, since the sample before.


class ProcessSample(msgspec.Struct, frozen=True, omit_defaults=True):
    """One worker or driver."""

    pid: int
    is_driver: bool = False
    title: str = ""  # A worker's task or actor, as Ray shows it in `ps`.
    rank: int | None = None
    threads: tuple[ThreadSample, ...] = ()
    cpu: float = 0.0  # With its children.
    silent: float = 0.0  # Seconds since it last printed.
    error: str = ""  # Why it has no threads.
    children: float | None = None  # Of a worker that has any: seconds since one of them last ran.
    quiet: float = 0.0  # Of a driver that cannot be read: seconds for which it has hardly used the CPU.


class StackSnapshot(msgspec.Struct, frozen=True, omit_defaults=True):
    """All the processes of one log directory."""

    time: float
    reason: str
    processes: tuple[ProcessSample, ...] = ()
    stacks: tuple[Stack, ...] = ()
    request: str = ""  # The last one that its collector had seen.
    stall_seconds: float = STALL_SECONDS


class StackListener(msgspec.Struct, frozen=True):
    """Whether a collector looks for requests. On a bucket it saves that cost while its node is idle."""

    time: float
    is_listening: bool
