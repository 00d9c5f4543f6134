"""Compares one reading of a process with the last, to tell how long each thread has stood still. No I/O."""

from __future__ import annotations

from collections.abc import Iterable, Mapping
from dataclasses import dataclass, field

from raykeeper.host.stacks import ThreadReading
from raykeeper.raycompat.stacks import guilty_frame
from raykeeper.records.stacks import BUSY, CodeFrame, ProcessSample, Stack, StackSnapshot, ThreadSample

_SHORTEST_INTERVAL = 1.0  # Over less, a share of CPU is noise.


@dataclass(frozen=True)
class ProcessReading:
    """One process at one moment. `time` is monotonic."""

    time: float
    pid: int
    is_driver: bool
    title: str
    threads: tuple[ThreadReading, ...] = ()
    rank: int | None = None
    cpu_seconds: float = 0.0
    silent: float = 0.0
    error: str = ""
    children_seconds: float | None = None  # The CPU time of its descendants, if it has any.


@dataclass(frozen=True)
class ThreadTrack:
    """A thread's latest reading, and since when it has been so."""

    reading: ThreadReading
    stack: Stack
    still_since: float
    asleep_since: float
    cpu: float = 0.0


@dataclass(frozen=True)
class ProcessTrack:
    """A process's latest reading, and its threads by their ids."""

    reading: ProcessReading
    threads: Mapping[int, ThreadTrack] = field(default_factory=dict)
    cpu: float = 0.0
    children_ran: float = 0.0
    quiet_since: float | None = None  # Under Yama, all that can be known of a driver from a shell.

    def still_for(self, seconds: float) -> set[tuple[int, int, float]]:
        """Each of the user's threads that has been still so long, as a value that changes when it moves."""
        if self.quiet_since is not None and self.reading.time - self.quiet_since >= seconds:
            return {(self.reading.pid, 0, self.quiet_since)}
        return {
            (self.reading.pid, id, thread.still_since)
            for id, thread in self.threads.items()
            if self.reading.time - thread.still_since >= seconds and guilty_frame(thread.stack)
        }


def follow(before: ProcessTrack | None, reading: ProcessReading) -> ProcessTrack:
    now = reading.time
    interval = now - before.reading.time if before else 0.0

    def share(used: float, earlier: float) -> float:
        return max(0.0, used / interval) if interval >= _SHORTEST_INTERVAL else earlier

    threads = {}
    for thread in reading.threads:
        last = before.threads.get(thread.id) if before and before.reading.title == reading.title else None
        used = thread.cpu_seconds - last.reading.cpu_seconds if last else 0.0
        has_slept = last and thread.turns is not None and thread.turns == last.reading.turns and not used
        # A wait without a timeout ends only when it is over, so one that has woken is another wait.
        is_served = thread.on_lock and thread.turns is not None and not has_slept
        if last is None or last.reading.frames != thread.frames or is_served:
            threads[thread.id] = ThreadTrack(thread, tuple(map(CodeFrame._make, thread.frames)), now, now)
            continue
        asleep_since = last.asleep_since if has_slept else now
        threads[thread.id] = ThreadTrack(
            thread, last.stack, last.still_since, asleep_since, share(used, last.cpu)
        )
    cpu = share(reading.cpu_seconds - before.reading.cpu_seconds, before.cpu) if before else 0.0
    quiet_since = None
    if reading.is_driver and reading.error:
        quiet_since = before.quiet_since if before and before.quiet_since is not None and cpu < BUSY else now
    ran = (
        before.children_ran if before and before.reading.children_seconds == reading.children_seconds else now
    )
    return ProcessTrack(reading, threads, cpu, ran, quiet_since)


def snapshot_of(
    tracks: Iterable[ProcessTrack], time: float, reason: str, request: str, stall_seconds: float
) -> StackSnapshot:
    stacks: dict[Stack, int] = {}
    processes = []
    for track in tracks:
        reading = track.reading
        threads = tuple(
            ThreadSample(
                stacks.setdefault(one.stack, len(stacks)),
                one.reading.name,
                one.reading.is_main,
                round(reading.time - one.still_since, 1),
                round(reading.time - one.asleep_since, 1),
                one.reading.on_lock,
                round(one.cpu, 2),
            )
            for one in track.threads.values()
        )
        processes.append(
            ProcessSample(
                reading.pid,
                reading.is_driver,
                reading.title,
                reading.rank,
                threads,
                round(track.cpu, 2),
                round(reading.silent, 1),
                reading.error,
                None if reading.children_seconds is None else round(reading.time - track.children_ran, 1),
                0.0 if track.quiet_since is None else round(reading.time - track.quiet_since, 1),
            )
        )
    return StackSnapshot(time, reason, tuple(processes), tuple(stacks), request, stall_seconds)
