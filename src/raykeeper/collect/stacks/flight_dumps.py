"""The thread that stores the dumps which PyTorch's flight recorder writes for one session's ranks.

It also records which process has which rank. NCCL writes a dump just before it aborts its process,
so where each rank would write is noted while it lives.
"""

from __future__ import annotations

import contextlib
import os
import re
import threading
import time
from collections.abc import Callable, Collection, Iterator
from concurrent.futures import wait
from dataclasses import dataclass
from pathlib import Path

import psutil
import zstandard

from raykeeper.collect.record_buffer import RecordBuffer
from raykeeper.host import processes
from raykeeper.host.files import open_regular
from raykeeper.host.processes import Process
from raykeeper.raycompat.flight_recorder import GROUP_THREADS, dump_prefixes
from raykeeper.raycompat.stacks import rank_among
from raykeeper.records import names
from raykeeper.records.flight_dumps import CHANNEL, DUMPS, LARGEST_DUMP, FlightDump
from raykeeper.threads import in_background

_INTERVAL = 2.0
_LAST_LOOK = 1.0  # A home directory may be on an NFS server that has gone.
_REWRITES = 60.0  # A file is stored at most this often while its rank lives.
_LARGEST_PACKED = 4 << 20
_PICKLE_START, _PICKLE_END = b"\x80", b"."


@dataclass(frozen=True)
class _Rank:
    number: int | None
    prefixes: tuple[str, ...]


class DumpWatch:
    """`members` gives the session's Python processes. Call `start`, or else `look` often."""

    def __init__(self, notes: RecordBuffer, members: Callable[[], Collection[Process]]) -> None:
        self._notes, self._members = notes, members
        self._threads: dict[Process, tuple[int, int]] = {}  # How many it had at the last two looks.
        self._ranks: dict[Process, _Rank] = {}
        self._stored: dict[str, tuple[tuple[int, int], float]] = {}  # Each path's version, and when.
        self._looking, self._closed = threading.Lock(), threading.Event()

    def start(self) -> DumpWatch:
        in_background(self._look_often)
        return self

    def close(self) -> None:
        self._closed.set()
        if self._ranks:
            with contextlib.suppress(RuntimeError):  # Out of threads.
                wait([in_background(self.look, time.monotonic())], _LAST_LOOK)

    def look(self, now: float) -> None:
        with self._looking:
            members = self._members()
            self._threads = {process: self._meet(process) for process in members}
            for process, rank in list(self._ranks.items()):
                is_last = process not in members or self._closed.is_set()
                for path, number in _files_of(rank):
                    with contextlib.suppress(OSError):
                        self._store(path, number, process, now, is_last=is_last)
                if process not in members:
                    del self._ranks[process]

    def _look_often(self) -> None:
        while not self._closed.wait(_INTERVAL):
            self.look(time.monotonic())

    def _meet(self, process: Process) -> tuple[int, int]:
        """Joining a group starts threads. Counting them is cheap, but they are named only a little later."""
        count, before, known = 0, self._threads.get(process, (0, 0)), self._ranks.get(process)
        with contextlib.suppress(OSError, psutil.Error):
            count = os.stat(f"/proc/{process.pid}/task").st_nlink
            is_unsure = before != (count, count) or (known is not None and known.number is None)
            if is_unsure and (rank := _rank_of(process)) and processes.is_running(process):
                self._ranks[process] = rank
                if rank.number is not None and rank.number != (known and known.number):
                    record = names.RankRecord(time.time(), process.pid, rank.number)
                    self._notes.append(names.CHANNEL, names.RANKS, record)
        return before[1], count

    def _store(self, path: str, number: int, process: Process, now: float, *, is_last: bool) -> None:
        folder, name = os.path.split(path)
        with contextlib.ExitStack() as stack:
            stack.callback(os.close, parent := os.open(folder, os.O_PATH | os.O_DIRECTORY))
            file = stack.enter_context(open(open_regular(name, parent), "rb"))
            status = os.fstat(file.fileno())
            version = status.st_mtime_ns, status.st_size
            stored, when = self._stored.get(path, (None, now - _REWRITES))
            is_ours = status.st_uid == os.geteuid() and status.st_nlink == 1
            is_new = version != stored and status.st_mtime >= processes.start_time(process)
            if not (is_ours and is_new and (is_last or now - when >= _REWRITES)):
                return
            data = file.read(LARGEST_DUMP + 1)
        if not data.startswith(_PICKLE_START):
            return
        if len(data) > LARGEST_DUMP or len(packed := zstandard.compress(data)) > _LARGEST_PACKED:
            self._notes.declare("dropped", f"PyTorch's dump {path} was too large to keep.")
            self._stored[path] = version, now
        elif is_last or data.endswith(_PICKLE_END):
            is_own = self._ranks[process].number is not None
            dump = FlightDump(status.st_mtime, name, number, process.pid, is_own, packed)
            if self._notes.append(CHANNEL, DUMPS, dump):
                self._stored[path] = version, now
            self._notes.flush_soon()


def _rank_of(process: Process) -> _Rank | None:
    """None if it is in no process group."""
    proc = Path(f"/proc/{process.pid}")
    number = rank_among(processes.open_files(process.pid))
    if number is None and not any(name.startswith(GROUP_THREADS) for name in _thread_names(proc)):
        return None
    environ = psutil.Process(process.pid).environ()
    if number is None and re.fullmatch("[0-9]{1,9}", given := environ.get("RANK", "")):
        number = int(given)
    # From a sidecar, its files are seen through its parent, which outlives it.
    root = "" if os.path.samefile(proc / "root", "/") else f"/proc/{process.parent}/root"
    cwd = os.readlink(proc / "cwd")
    return _Rank(number, tuple(root + os.path.join(cwd, prefix) for prefix in dump_prefixes(environ)))


def _thread_names(proc: Path) -> Iterator[str]:
    for thread in os.listdir(proc / "task"):
        with contextlib.suppress(OSError), open(f"{proc}/task/{thread}/comm", errors="replace") as name:
            yield name.read()


def _files_of(rank: _Rank) -> Iterator[tuple[str, int]]:
    """With the rank that each is of. If the process's own is not known, any may be."""
    for prefix in rank.prefixes:
        if rank.number is not None:
            yield f"{prefix}{rank.number}", rank.number
            continue
        folder, start = os.path.split(prefix)
        with contextlib.suppress(OSError):
            for name in os.listdir(folder):
                if name.startswith(start) and re.fullmatch("[0-9]{1,9}", number := name[len(start) :]):
                    yield prefix + number, int(number)
