"""The thread that hears a GPU reader's reports, and stores each fault at once, with who was on that GPU."""

from __future__ import annotations

import contextlib
import subprocess
import threading
import time
from collections.abc import Callable, Iterator, Mapping

from raykeeper.backoff import backoff
from raykeeper.collect.record_buffer import RecordBuffer
from raykeeper.collect.usage.consumers import name_of, rounded
from raykeeper.collect.usage.gpu_reader import GpuReading, GpuReport, ReportPipe, start_reader
from raykeeper.host import processes
from raykeeper.records import gpus, witness
from raykeeper.records.gpus import GpuEvent
from raykeeper.records.witness import GpuSample, GpuUser
from raykeeper.threads import in_background

HUNG_AFTER = 30.0
_REPEAT = 10.0  # One fault can come thousands of times a second.
_FIRST_PAUSE, _LONGEST_PAUSE = 2.0, 3600.0
_LAST_READING = 0.3
_MOST_USERS = 8
_DEAF = "The NVIDIA driver does not tell of this node's Xids, so faults of its GPUs may be missing."


def faults_between(before: GpuReading | None, now: GpuReading) -> Iterator[str]:
    """What was so before the first reading is for `doctor` to tell."""
    if now.is_lost and not (before and before.is_lost):
        yield gpus.LOST
    if before and before.uncorrected is not None and (now.uncorrected or 0) > before.uncorrected:
        yield gpus.ECC
    if before and now.has_failed_remap and not before.has_failed_remap:
        yield gpus.REMAP_FAILED


class GpuWatch:
    """`parts` gives the session's processes by pid. `samples` is the latest reading."""

    def __init__(
        self,
        notes: RecordBuffer,
        parts: Callable[[], Mapping[int, str]],
        on_event: Callable[[GpuEvent], None],
    ) -> None:
        self.samples: tuple[GpuSample, ...] = ()
        self._notes, self._parts, self._on_event = notes, parts, on_event
        self._readings: dict[int, GpuReading] = {}
        self._users: dict[int, tuple[GpuUser, ...]] = {}
        self._stored_at: dict[tuple[object, ...], float] = {}
        self._reader: subprocess.Popen[bytes] | None = None
        self._closed, self._has_read = threading.Event(), threading.Event()
        in_background(self._keep_reading)

    def close(self) -> None:
        """With a last reading, since a job may end within a moment of losing its GPU."""
        if self.samples and self._reader and self._reader.stdin and not self._closed.is_set():
            self._has_read.clear()
            with contextlib.suppress(OSError, ValueError):
                self._reader.stdin.write(b"\n")
                self._has_read.wait(_LAST_READING)
        self._closed.set()
        if self._reader:
            self._reader.kill()

    def _keep_reading(self) -> None:
        failures = 0
        while not self._closed.is_set():
            with contextlib.suppress(OSError, EOFError), start_reader() as self._reader:
                self._listen(ReportPipe(self._reader))
            self.samples = ()
            self._closed.wait(backoff(failures, _FIRST_PAUSE, _LONGEST_PAUSE))
            failures += 1

    def _listen(self, pipe: ReportPipe) -> None:
        heard, is_hung = time.monotonic(), False
        while not self._closed.is_set():
            report = pipe.next(HUNG_AFTER / 4)
            if report and report.xid is not None:
                self._store(report.time, gpus.XID, report.gpus[0], report.xid)
            elif report and not report.gpus:
                self._closed.set()  # A library with no GPU behind it, as on a login node.
            elif report:
                heard, is_hung = time.monotonic(), False
                self._take(report)
                self._has_read.set()
            if not is_hung and (silence := time.monotonic() - heard) >= HUNG_AFTER:
                self.samples, is_hung = (), True
                users = tuple(user for found in self._users.values() for user in found)
                self._append(GpuEvent(time.time() - silence, gpus.HUNG, users=users))

    def _take(self, report: GpuReport) -> None:
        for gpu in report.gpus:
            for kind in faults_between(self._readings.get(gpu.index), gpu):
                self._store(report.time, kind, gpu)
            if gpu.uuid and not gpu.hears_xids:
                self._notes.declare("unwatched", _DEAF)
            self._readings[gpu.index], self._users[gpu.index] = gpu, self._users_of(gpu)
        self.samples = tuple(
            GpuSample(
                gpu.index,
                gpu.use,
                gpu.memory and rounded(gpu.memory),
                gpu.total,
                gpu.throttled,
                self._users[gpu.index],
            )
            for gpu in report.gpus
            if gpu.total
        )

    def _store(self, when: float, kind: str, gpu: GpuReading, xid: int | None = None) -> None:
        """A fault can end a process before we ask, so those of the last reading count too."""
        users = {user.pid: user for user in self._users.get(gpu.index, ())}
        users |= {user.pid: user for user in self._users_of(gpu) if user.name or user.pid not in users}
        key = gpu.index, kind, xid
        if abs(when - self._stored_at.get(key, 0)) >= _REPEAT:
            self._stored_at[key] = when
            self._append(GpuEvent(when, kind, gpu.index, gpu.uuid, gpu.model, xid, tuple(users.values())))

    def _append(self, event: GpuEvent) -> None:
        self._notes.append(gpus.CHANNEL, gpus.EVENTS, event)
        self._on_event(event)
        self._notes.flush_soon()

    def _users_of(self, gpu: GpuReading) -> tuple[GpuUser, ...]:
        parts, holders = self._parts(), gpu.holders or ()
        users = [_user(pid, size and rounded(size), parts) for pid, size in holders]
        if gpu.memory and gpu.holders != () and not any(processes.observe(pid) for pid, _ in holders):
            # In a container the driver may give the host's pids, or none. Who has the device open is a hint.
            device = f"/dev/nvidia{gpu.minor}"
            open_by = [pid for pid, part in parts.items() if part in (witness.WORKER, witness.DRIVER)]
            users = [
                _user(pid, None, parts) for pid in open_by if device in processes.open_files(pid)
            ] or users
        return tuple(sorted(users, key=lambda user: -(user.memory or 0))[:_MOST_USERS])


def _user(pid: int, memory: int | None, parts: Mapping[int, str]) -> GpuUser:
    """A worker's child, such as an inference engine, is counted as that worker."""
    owner = pid
    while owner not in parts and (process := processes.observe(owner)):
        owner = process.parent
    if owner not in parts:
        return GpuUser(pid, "", memory)
    return GpuUser(owner, name_of(parts[owner], processes.arguments_of(owner)), memory)
