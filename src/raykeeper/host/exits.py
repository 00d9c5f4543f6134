"""How a process ended, learnt without being its parent and without root.

A raylet ignores SIGCHLD, so its children leave no zombie, and only from Linux 6.15 does a pidfd keep their
status. But on any kernel /proc/PID/stat shows it during the milliseconds in which their memory is freed.
"""

from __future__ import annotations

import contextlib
import ctypes
import fcntl
import mmap
import os
import signal
import struct
import sys
import threading
import time
import weakref
from pathlib import Path
from typing import NamedTuple

from raykeeper.host.processes import Process, is_running, observe, parse_stat

libc = ctypes.CDLL(None)
# Empty under a 32-bit Python, whose calls are not those of its kernel's machine.
MACHINE = os.uname().machine if sys.maxsize > 1 << 32 else ""

_CONTEXT_SIZE, _STACK_SIZE = 8 << 10, 56 << 10
_SLOT = _CONTEXT_SIZE + _STACK_SIZE
# There, glibc's `makecontext` passes whole 64-bit arguments, and `ucontext_t` begins as below.
_CAN_CHAIN = MACHINE in ("x86_64", "aarch64") and hasattr(libc, "gnu_get_libc_version")

Call = tuple[str, tuple[int, ...]]  # A function's name, and its arguments as numbers or addresses.

_PIDFD_OPEN = 434
_FUTEX, _SCHED_SETATTR = {"x86_64": (202, 314), "aarch64": (98, 274)}.get(MACHINE, (0, 0))
_FUTEX_LOCK_PI, _FUTEX_TID_MASK = 6, 0x3FFFFFFF
_PIDFD_GET_INFO = 0xC040FF0B
_INFO_EXIT, _INFO_SIZE, _INFO_STATUS_AT = 8, 64, 60
_FLAGS, _STARTED, _PENDING, _EXIT_CODE = 6, 19, 28, 49  # Of /proc/PID/stat, counted from the state.
_EXITING, _SIGNALED = 0x4, 0x400
_STAT_SIZE = 2048
_SHORTEST_SLICE = 100_000  # Nanoseconds.
_LONGEST_WAIT = 600  # An emulated kernel may never wake a watch, which must not outlast its process for good.
_THREAD_PATIENCE = 0.25
# Seconds between tries when the kernel refuses to wait. Some kernels do during an exec, and some always.
_FIRST_RETRY, _LAST_RETRY = 0.001, 4
_Timespec = ctypes.c_long * 2


class _Context(ctypes.Structure):
    _fields_ = (
        ("flags", ctypes.c_ulong),
        ("link", ctypes.c_void_p),
        ("stack", ctypes.c_void_p),
        ("stack_flags", ctypes.c_int),
        ("stack_size", ctypes.c_size_t),
    )


def address_of(memory: mmap.mmap) -> int:
    return ctypes.addressof(ctypes.c_char.from_buffer(memory))


def call_in_turn(*calls: Call) -> None:
    """Their results are lost, so each must leave what it finds in memory. Block signals first.

    After a call that has slept, Python waits 5 ms or more for its lock if another thread is busy.
    So each call gets a context of its own, whose successor the C library starts by itself.
    """
    functions = [(getattr(libc, name), [*map(ctypes.c_long, arguments)]) for name, arguments in calls]
    with mmap.mmap(-1, _SLOT * (len(calls) + 1), mmap.MAP_PRIVATE) as memory:
        slots = [ctypes.c_void_p(address_of(memory) + _SLOT * index) for index in range(len(calls) + 1)]
        if not _CAN_CHAIN or any(map(libc.getcontext, slots[:-1])):
            for function, arguments in functions:
                function(*arguments)
            return
        for index, (function, arguments) in enumerate(functions):
            start = address_of(memory) + _SLOT * index
            context = _Context.from_address(start)
            context.link, context.stack, context.stack_size = (
                start + _SLOT,
                start + _CONTEXT_SIZE,
                _STACK_SIZE,
            )
            libc.makecontext(slots[index], function, len(arguments), *arguments)
        libc.swapcontext(slots[-1], slots[0])  # The last slot is where we resume.


class ObservedExit(NamedTuple):
    """When a process ended, and with which status."""

    time: float
    status: int | None  # Negative for a signal. None if the process had gone before it could be read.


class _Glimpse(NamedTuple):
    """A process as it was when the wait for it ended."""

    time: float
    is_woken: bool  # The kernel handed the futex over.
    fields: list[bytes]
    is_permitted: bool  # We may see all of the fields.


class ExitWatch:
    """A thread that sleeps until a process begins to die, and then reads its status.

    It waits for a priority-inheriting futex, in our own memory, that names the process as its owner. The
    kernel hands that over as the first step of an exit, before it frees memory and closes sockets.
    The process is not signalled, traced or delayed.
    """

    def __init__(self, process: Process) -> None:
        self.death: ObservedExit | None = None
        self._process = process
        threading.Thread(target=self._run, name=f"exit-watch-{process.pid}", daemon=True).start()

    def _run(self) -> None:
        signal.pthread_sigmask(signal.SIG_BLOCK, signal.valid_signals())
        pid = self._process.pid
        with contextlib.suppress(OSError, MemoryError), open(f"/proc/{pid}/stat", "rb", buffering=0) as stat:
            _wake_promptly()
            # This first read also makes the kernel's buffer, for which an OOM kill would leave no memory.
            if parse_stat(stat.read(_STAT_SIZE)) != self._process:
                return
            retry = _FIRST_RETRY
            while retry <= _LAST_RETRY:
                deadline = int(time.time()) + _LONGEST_WAIT
                glimpse = _wait_and_read(pid, stat.fileno(), deadline)
                if not glimpse.fields:
                    self.death = None if is_running(self._process) else ObservedExit(glimpse.time, None)
                    return
                if int(glimpse.fields[_FLAGS]) & _EXITING:
                    status = _status_in(glimpse.fields, glimpse.is_permitted)
                    if status or _ends_whole(pid, glimpse.fields):
                        self.death = ObservedExit(glimpse.time, status)
                    return
                if glimpse.is_woken or glimpse.time >= deadline:  # An exec wakes us too.
                    retry = _FIRST_RETRY
                else:
                    time.sleep(retry)
                    retry *= 2


_watches: weakref.WeakValueDictionary[Process, ExitWatch] = weakref.WeakValueDictionary()


def watch_exit(process: Process) -> ExitWatch | None:
    """A watch cannot be called off, so whoever asks again gets the same one. None if there can be none."""
    watch = _watches.get(process)
    if watch is None and _FUTEX:
        with contextlib.suppress(RuntimeError):  # The host is out of threads.
            watch = _watches[process] = ExitWatch(process)
    return watch


def open_pidfd(process: Process) -> int | None:
    """A handle on this life of the pid. It has to be taken before the death."""
    # Conda's Python has no `os.pidfd_open`.
    pidfd: int = libc.syscall(*map(ctypes.c_long, (_PIDFD_OPEN, process.pid, 0)))
    if pidfd < 0:
        return None
    if observe(process.pid) not in (process, None):
        os.close(pidfd)
        return None
    return pidfd


def exit_status(process: Process, pidfd: int | None) -> int | None:
    """Negative for a signal. A zombie tells on any kernel; one that is reaped, from Linux 6.15."""
    with contextlib.suppress(OSError, ValueError, IndexError):
        is_permitted = os.path.exists(_guarded_link(process.pid))
        fields = _fields_of(Path(f"/proc/{process.pid}/stat").read_bytes())
        is_its_zombie = fields[0] == b"Z" and int(fields[_STARTED]) == process.started
        if is_its_zombie and (status := _status_in(fields, is_permitted)) is not None:
            return status
    if pidfd is not None:
        info = bytearray(struct.pack("Q", _INFO_EXIT).ljust(_INFO_SIZE, b"\0"))
        with contextlib.suppress(OSError, ValueError):
            fcntl.ioctl(pidfd, _PIDFD_GET_INFO, info)
            if struct.unpack_from("Q", info)[0] & _INFO_EXIT:
                return os.waitstatus_to_exitcode(struct.unpack_from("i", info, _INFO_STATUS_AT)[0])
    return None


def _wait_and_read(pid: int, stat: int, deadline: int) -> _Glimpse:
    path = ctypes.create_string_buffer(_guarded_link(pid).encode())
    link, text = ctypes.create_string_buffer(2), ctypes.create_string_buffer(_STAT_SIZE)
    until, now = _Timespec(deadline, 0), _Timespec()
    # A futex whose owner is another process belongs in shared memory.
    with mmap.mmap(-1, mmap.PAGESIZE, mmap.MAP_SHARED) as futex:
        struct.pack_into("I", futex, 0, pid)
        call_in_turn(
            ("syscall", (_FUTEX, address_of(futex), _FUTEX_LOCK_PI, 0, ctypes.addressof(until))),
            ("readlink", (ctypes.addressof(path), ctypes.addressof(link), 1)),
            ("pread", (stat, ctypes.addressof(text), _STAT_SIZE - 1, 0)),
            ("clock_gettime", (time.CLOCK_REALTIME, ctypes.addressof(now))),
        )
        is_woken = struct.unpack_from("I", futex)[0] & _FUTEX_TID_MASK == threading.get_native_id()
    return _Glimpse(now[0] + now[1] / 1e9, is_woken, _fields_of(text.value), bool(link.value))


def _wake_promptly() -> None:
    """From Linux 6.12, a thread that asks for a short turn goes first. Up to 6.5, one that has slept does."""
    nice = os.getpriority(os.PRIO_PROCESS, 0)
    attributes = ctypes.create_string_buffer(
        struct.pack("IIQiIQQQ", 48, os.SCHED_OTHER, 0, nice, 0, _SHORTEST_SLICE, 0, 0)
    )
    libc.syscall(*map(ctypes.c_long, (_SCHED_SETATTR, 0, ctypes.addressof(attributes), 0)))


def _guarded_link(pid: int) -> str:
    """Whoever may read this link may see the status. To anyone else, the status reads as 0."""
    return f"/proc/{pid}/ns/pid"


def _fields_of(stat: bytes) -> list[bytes]:
    return stat.rpartition(b") ")[2].split()


def _status_in(fields: list[bytes], is_permitted: bool) -> int | None:
    with contextlib.suppress(ValueError, IndexError):
        # An emulated kernel, such as gVisor, shows no flags and a status that is always 0.
        if int(fields[_FLAGS]) & _EXITING and ((status := int(fields[_EXIT_CODE])) or is_permitted):
            return os.waitstatus_to_exitcode(status)
    return None


def _ends_whole(pid: int, fields: list[bytes]) -> bool:
    """Whether the process ends with its main thread, which can also end alone, with status 0."""
    # Another thread has killed it: for an exec, or for an exit of its own that it may not have begun yet.
    deadline = time.monotonic() + (_THREAD_PATIENCE if int(fields[_FLAGS]) & _SIGNALED else 0)
    while _has_surviving_thread(pid):
        if time.monotonic() >= deadline:
            return False
        time.sleep(0.01)
    return True


def _has_surviving_thread(pid: int) -> bool:
    """When a process ends, each thread is sent SIGKILL."""
    for path in _thread_stats(pid):
        with contextlib.suppress(OSError, IndexError):
            fields = _fields_of(path.read_bytes())
            is_doomed = int(fields[_PENDING]) >> (signal.SIGKILL - 1) & 1
            if not is_doomed and not int(fields[_FLAGS]) & (_EXITING | _SIGNALED):
                return True
    return False


def _thread_stats(pid: int) -> list[Path]:
    try:
        return [thread / "stat" for thread in Path(f"/proc/{pid}/task").iterdir()]
    except OSError:
        return []
