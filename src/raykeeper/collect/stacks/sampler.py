"""The thread that samples one session's stacks, and stores them when asked or when work stands still."""

from __future__ import annotations

import contextlib
import math
import os
import threading
import time
from collections.abc import Callable, Mapping
from concurrent.futures import ThreadPoolExecutor, wait
from dataclasses import replace

import psutil

from raykeeper.archive.keys import RunKey
from raykeeper.archive.stack_requests import ask_for_stacks, latest_request
from raykeeper.archive.stores.protocol import Store
from raykeeper.backoff import backoff
from raykeeper.collect.record_buffer import RecordBuffer
from raykeeper.collect.settings import CollectorSettings
from raykeeper.collect.stacks.stillness import ProcessReading, ProcessTrack, follow, snapshot_of
from raykeeper.errors import StoreError
from raykeeper.host import processes
from raykeeper.host.processes import Process
from raykeeper.host.stacks import StackError, read_threads
from raykeeper.raycompat.stacks import IDLE, is_rays_own_driver, rank_among, title_of
from raykeeper.records import stacks as records
from raykeeper.threads import in_background

_SAMPLES_IN_A_STALL, _FEWEST_IN_A_STALL = 6, 3
_SHARE_OF_THE_HOST = 0.005
_CPU_A_READING = 0.015  # py-spy's seconds for one process.
_LONGEST_REPEAT = 3600.0
_DIRECTORY_POLL, _BUCKET_POLL, _LONGEST_POLL = 0.5, 2.0, 15.0
_AT_ONCE = 8


def stall_seconds_in(environ: Mapping[str, str]) -> float:
    """0 switches sampling off. Stacks are then still taken on request."""
    text = environ.get("RAYKEEPER_STALL_SECONDS", "")
    return float(text) if text.isascii() and text.isdecimal() else records.STALL_SECONDS


class StackSampler:
    """`members` gives the session's Python processes, and whether each is a driver."""

    def __init__(
        self,
        store: Store,
        run: RunKey,
        notes: RecordBuffer,
        members: Callable[[], Mapping[Process, bool]],
        settings: CollectorSettings,
    ) -> None:
        self._store, self._run, self._notes = store, run, notes
        self._members, self._stall, self._on_stall = (
            members,
            stall_seconds_in(settings.environ),
            settings.on_stall,
        )
        self._tracks: dict[Process, ProcessTrack] = {}
        self._sampled_at = self._stored_at = 0.0
        self._stalled: set[tuple[int, int, float]] = set()  # As last stored.
        self._repeats = 0
        self._request = ""
        self._is_listening: bool | None = None
        self._sampling, self._closed = threading.Lock(), threading.Event()
        self._cores = len(os.sched_getaffinity(0))
        in_background(self._sample_often)
        in_background(self._listen)

    def before_the_end(self, seconds: float, *, is_late: bool) -> None:
        """Store what can be read in that time. `is_late` if a signal may have reached the processes."""
        deadline = time.monotonic() + seconds
        if not self._stall or not self._sampling.acquire(timeout=seconds / 2):
            return
        try:
            before = self._tracks
            self._sample(deadline, with_idle=False)
            for process, track in before.items() if is_late else ():
                still, now = track.still_for(self._stall / _SAMPLES_IN_A_STALL), self._tracks.get(process)
                if still and not (now and still <= now.still_for(0)):
                    self._tracks[process] = track
            self._store_snapshot(records.SIGNAL)
        finally:
            self._sampling.release()
        in_background(self._ask_others, records.SIGNAL)

    def close(self) -> None:
        self._closed.set()
        self._store_last()

    def _sample_often(self) -> None:
        # Ray starts no work at once, and a session that ends at once should cost nothing.
        while self._stall and not self._closed.wait(self._pause()):
            with self._sampling, contextlib.suppress(OSError, RuntimeError):  # Out of files or threads.
                self._sample_and_judge()

    def _pause(self) -> float:
        affordable = len(self._tracks) * _CPU_A_READING / (_SHARE_OF_THE_HOST * self._cores)
        return min(max(self._stall / _SAMPLES_IN_A_STALL, affordable), self._stall / _FEWEST_IN_A_STALL)

    def _sample_and_judge(self) -> None:
        if not self._tracks.keys() <= self._members().keys():
            self._store_last()
        self._sample(with_idle=False)
        stalled, since = self._still_for(self._stall), time.time() - self._stored_at
        present = {track.reading.pid for track in self._tracks.values()}
        if stalled - self._stalled:
            self._repeats = 0
        elif any(pid in present for pid, _, _ in self._stalled - stalled):
            self._store_snapshot(records.MOVED)
            return
        elif stalled and since >= backoff(self._repeats, self._stall, _LONGEST_REPEAT):
            self._repeats += 1
        else:
            return
        self._store_snapshot(records.STALL)
        in_background(self._ask_others, records.STALL)

    def _ask_others(self, reason: str) -> None:
        """A verdict needs every node's stacks of one time, also of those that have seen nothing amiss."""
        with contextlib.suppress(StoreError):
            self._request = ask_for_stacks(self._store, self._run, reason)
        self._tell(reason)

    def _tell(self, reason: str) -> None:
        drivers = {track.reading.pid for track in self._tracks.values() if track.reading.is_driver}
        if reason == records.STALL and self._on_stall and drivers:
            self._on_stall(self._run, drivers)

    def _listen(self) -> None:
        is_remote, failures = self._store.is_remote, 0
        while not self._closed.is_set():
            was_listening, self._is_listening = self._is_listening, not is_remote or self._has_work()
            if self._is_listening != was_listening:
                listener = records.StackListener(time.time(), self._is_listening)
                self._notes.replace(records.CHANNEL, records.LISTENER, listener)
            if self._is_listening:
                failures += 1
                with contextlib.suppress(StoreError, OSError, RuntimeError):
                    self._answer(latest_request(self._store, self._run))
                    failures = 0
            self._closed.wait(
                backoff(failures, _BUCKET_POLL if is_remote else _DIRECTORY_POLL, _LONGEST_POLL)
            )

    def _has_work(self) -> bool:
        return bool(self._tracks) or any(self._titles(with_idle=False))

    def _answer(self, request: str) -> None:
        if request in ("", self._request):
            return
        self._request, reason = request, request.partition(" ")[2]
        with self._sampling:
            if reason == records.SIGNAL:
                self._store_last()
            # When a whole job stops, each of its nodes asks at about the same time.
            is_answered = reason == records.STALL and time.time() - self._stored_at < self._pause() / 2
            if not is_answered and not self._closed.is_set():
                self._sample(with_idle=reason == records.ASKED)
                self._store_snapshot(reason if reason in (records.STALL, records.SIGNAL) else records.ASKED)
        self._tell(reason)

    def _titles(self, *, with_idle: bool) -> dict[Process, tuple[bool, str]]:
        found = {}
        for process, is_driver in self._members().items():
            arguments = processes.arguments_of(process.pid)
            title = "" if is_driver else title_of(arguments)
            if not is_rays_own_driver(arguments) if is_driver else title and (with_idle or title != IDLE):
                found[process] = is_driver, title
        return found

    def _sample(self, deadline: float = math.inf, *, with_idle: bool) -> None:
        """A process that is not read by the deadline keeps its last reading."""
        pool = ThreadPoolExecutor(min(_AT_ONCE, 2 * self._cores))
        titles = self._titles(with_idle=with_idle)
        readings = {process: pool.submit(_read, process, *known) for process, known in titles.items()}
        wait(readings.values(), None if deadline == math.inf else max(0.0, deadline - time.monotonic()))
        pool.shutdown(wait=False, cancel_futures=True)
        tracks = {}
        for process, future in readings.items():
            before = self._tracks.get(process)
            if not future.done() or future.cancelled():
                tracks[process] = before or ProcessTrack(_unread(process, *titles[process]))
            elif reading := future.result():
                tracks[process] = follow(before, reading)
        self._tracks, self._sampled_at = tracks, time.time()

    def _still_for(self, seconds: float) -> set[tuple[int, int, float]]:
        return {one for track in self._tracks.values() for one in track.still_for(seconds)}

    def _store_last(self) -> None:
        if self._sampled_at > self._stored_at and self._still_for(self._stall / _SAMPLES_IN_A_STALL):
            self._store_snapshot(records.LAST)

    def _store_snapshot(self, reason: str) -> None:
        snapshot = snapshot_of(self._tracks.values(), self._sampled_at, reason, self._request, self._stall)
        self._stalled, self._stored_at = self._still_for(self._stall), self._sampled_at
        self._notes.append(records.CHANNEL, records.SNAPSHOTS, snapshot)
        self._notes.flush_soon()


def _unread(process: Process, is_driver: bool, title: str, why: str = "There was no time.") -> ProcessReading:
    return ProcessReading(time.monotonic(), process.pid, is_driver, title, error=why)


def _read(process: Process, is_driver: bool, title: str) -> ProcessReading | None:
    """None if it has ended."""
    pid = process.pid
    cpu_seconds, children = 0.0, [] if is_driver else _descendants_of(pid)
    of_children = sum(map(processes.cpu_demand, children))
    try:
        known = psutil.Process(pid)
        cpu_seconds = sum(known.cpu_times()[:4]) + of_children
        threads = read_threads(pid)
        rank, given = rank_among(processes.open_files(pid)), known.environ().get("RANK", "")
    except (StackError, psutil.Error) as error:
        unread = replace(_unread(process, is_driver, title, str(error)), cpu_seconds=cpu_seconds)
        return unread if processes.is_running(process) else None
    if rank is None and not is_driver and given.isascii() and given.isdecimal():
        rank = int(given)
    printed = 0.0
    for stream in (1, 2):
        with contextlib.suppress(OSError):
            printed = max(printed, os.stat(f"/proc/{pid}/fd/{stream}").st_mtime)
    silent = max(0.0, time.time() - max(printed, processes.start_time(process)))
    reading = ProcessReading(
        time.monotonic(), pid, is_driver, title, tuple(threads), rank, cpu_seconds, silent
    )
    return replace(reading, children_seconds=of_children if children else None)


def _descendants_of(pid: int) -> list[int]:
    """Not through psutil, which reads every process of the host to find them."""
    children: list[str] = []
    with contextlib.suppress(OSError):
        for thread in os.listdir(f"/proc/{pid}/task"):
            with contextlib.suppress(OSError), open(f"/proc/{pid}/task/{thread}/children") as listed:
                children += listed.read().split()
    return [one for child in map(int, children) for one in (child, *_descendants_of(child))]
