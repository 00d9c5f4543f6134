"""Reads a process's Python stacks with py-spy, which does not pause it, and the state of each thread."""

from __future__ import annotations

import contextlib
import os
import platform
import shutil
import subprocess
import sysconfig
from collections.abc import Mapping
from dataclasses import dataclass
from pathlib import Path

import msgspec

from raykeeper import json_codec

_ATTEMPTS = 3  # A thread that runs meanwhile can spoil a reading.
_PATIENCE = 3.0
_MOST_FRAMES = 200
_FUTEX = {"x86_64": "202", "aarch64": "98", "ppc64le": "221"}.get(platform.machine())
_LARGEST_STACK = 64 << 20
_YAMA = Path("/proc/sys/kernel/yama/ptrace_scope")
DENIED = "The kernel does not let the collector read it."
PR_SET_PTRACER = 0x59616D61


class StackError(Exception):
    """The stacks could not be read, for the reason given."""


class _Frame(msgspec.Struct):
    name: str
    filename: str
    line: int


class _Thread(msgspec.Struct):
    thread_id: int
    frames: list[_Frame]
    thread_name: str | None = None
    os_thread_id: int | None = None


@dataclass(frozen=True)
class ThreadReading:
    """One Python thread at one moment."""

    id: int
    name: str
    is_main: bool
    frames: tuple[tuple[str, int, str], ...]  # File, line and function, innermost first.
    turns: int | None  # How often the kernel has run it.
    cpu_seconds: float
    on_lock: bool


def py_spy() -> str | None:
    return shutil.which("py-spy", path=os.pathsep.join([sysconfig.get_path("scripts"), *os.get_exec_path()]))


def ptrace_scope() -> int:
    """Yama's setting. At 1 a process must agree to be read, and from 2 only root may read."""
    with contextlib.suppress(OSError, ValueError):
        return int(_YAMA.read_text())
    return 0


def is_in_pod(environ: Mapping[str, str]) -> bool:
    return "KUBERNETES_SERVICE_HOST" in environ


def way_past_denial(scope: int, *, in_pod: bool) -> str:
    """What would let the collector read a process, under this setting of Yama."""
    where = " on the node" if in_pod else ""
    if scope >= 3:
        return f"Yama's ptrace_scope 3 forbids it to everyone. Boot with a lower one{where}."
    if scope == 2:
        return (
            f"Yama's ptrace_scope 2 allows it only to root. Run `sysctl kernel.yama.ptrace_scope=1`{where}."
        )
    if scope == 1:
        agree = (
            "Use `raykeeper inject --allow-stacks`"
            if in_pod
            else "Start Ray with `raykeeper run` or `start`, and submit drivers as jobs"
        )
        lower = f"run `sysctl kernel.yama.ptrace_scope=0`{where}"
        return f"Under Yama's ptrace_scope 1, a process must agree to be read. {agree}, or {lower}."
    same = (
        "The collector needs Ray's user, group and capabilities, and no security profile may forbid tracing."
    )
    return f"{same} See `raykeeper inject --allow-stacks`." if in_pod else same


def read_threads(pid: int) -> list[ThreadReading]:
    threads = _dump(pid)
    # Before Python 3.11 only the address of a thread is known. That lies just above its own stack.
    calls = _system_calls(pid) if any(one.os_thread_id is None for one in threads) else {}
    readings = []
    for thread in threads:
        below = [(thread.thread_id - int(call[-2], 16), tid) for tid, call in calls.items() if len(call) > 2]
        nearest = min((one for one in below if 0 < one[0] < _LARGEST_STACK), default=(0, None))[1]
        is_main = thread.os_thread_id == pid or thread.thread_name == "MainThread"
        readings.append(_reading(pid, thread.os_thread_id or (pid if is_main else nearest), thread))
    return readings


def _dump(pid: int) -> list[_Thread]:
    if (program := py_spy()) is None:
        raise StackError("py-spy is not installed beside raykeeper.")
    command = [program, "dump", "--json", "--nonblocking", "--full-filenames", "--pid", str(pid)]
    for _ in range(_ATTEMPTS):
        try:
            # Its status is no guide: `run` and `start` reap every child.
            done = subprocess.run(command, stdin=subprocess.DEVNULL, capture_output=True, timeout=_PATIENCE)
        except (OSError, subprocess.TimeoutExpired) as error:
            raise StackError(f"py-spy failed: {error}") from error
        with contextlib.suppress(msgspec.DecodeError):
            return json_codec.decode(done.stdout, list[_Thread])
        complaint = done.stderr.decode(errors="replace").strip().partition("\n")[0][:200]
        if "permission denied" in complaint.lower():
            raise StackError(f"{DENIED} {way_past_denial(ptrace_scope(), in_pod=is_in_pod(os.environ))}")
    raise StackError(f"py-spy failed: {complaint.removeprefix('Error: ')}")


def _reading(pid: int, tid: int | None, thread: _Thread) -> ThreadReading:
    counts, call = _words(pid, tid, "schedstat"), _words(pid, tid, "syscall")
    frames = [(one.filename, one.line, one.name) for one in thread.frames]
    del frames[_MOST_FRAMES // 2 : -_MOST_FRAMES // 2]
    return ThreadReading(
        id=thread.thread_id,
        name=thread.thread_name or "",
        is_main=tid == pid,
        frames=tuple(frames),
        turns=int(counts[2]) or None if counts else None,
        cpu_seconds=int(counts[0]) / 1e9 if counts else 0.0,
        on_lock=call[:1] == [_FUTEX] and call[4] == "0x0",
    )


def _system_calls(pid: int) -> dict[int, list[str]]:
    with contextlib.suppress(OSError):
        return {int(tid): _words(pid, int(tid), "syscall") for tid in os.listdir(f"/proc/{pid}/task")}
    return {}


def _words(pid: int, tid: int | None, name: str) -> list[str]:
    with contextlib.suppress(OSError):
        return Path(f"/proc/{pid}/task/{tid}/{name}").read_text().split()
    return []
