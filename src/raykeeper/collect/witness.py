"""Records how each of a session's Ray processes ends, and the state of the host at the time."""

from __future__ import annotations

import contextlib
import os
import select
import signal
from collections import deque
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass, field
from pathlib import Path

from msgspec.structs import replace

from raykeeper.collect.record_buffer import RecordBuffer
from raykeeper.host import memory_pressure, processes
from raykeeper.host.cgroups import cgroups_of
from raykeeper.host.exits import ExitWatch, exit_status, open_pidfd, watch_exit
from raykeeper.host.processes import Process
from raykeeper.raycompat.logs.layout import parse_log_name
from raykeeper.raycompat.process.daemons import AGENTS, GCS, RAYLET, part_of
from raykeeper.raycompat.process.running import RunningDaemon, starts_a_worker
from raykeeper.records.witness import (
    CHANNEL,
    DRIVER,
    EXITS,
    VISIBILITY,
    WORKER,
    HostSample,
    OomVisibility,
    ProcessExit,
)

_SECONDS_A_PROCESS = 0.02  # Between measurements, for each process beyond the first fifty.
_REMEMBERED = 60
_OOM_WINDOW = 15.0
_TOGETHER = 1.0  # Deaths this close may each be the one that an OOM counter counted.
_STATUS_PATIENCE = 1.0
# Ray's own account of a death follows it.
_SECOND_FLUSH = 1.0
_LARGEST = 8
_WRITERS = {"core-driver": DRIVER, "core-worker": WORKER}


@dataclass(eq=False)
class _Watched:
    process: Process
    part: str
    pidfd: int | None
    watch: ExitWatch | None
    membership: str = ""
    group: memory_pressure.MemoryCgroup | None = None
    memory: deque[tuple[float, int]] = field(default_factory=lambda: deque(maxlen=_REMEMBERED))
    ended_at: float | None = None


@dataclass
class _OomKill:
    noticed: float
    victim_died: float | None = None  # The first death that it could explain.


class _OomCounter:
    """The kernel counts a kill before its victim has gone, so a rise is remembered for a while."""

    def __init__(self, count: int | None) -> None:
        self._count = count
        self._kills: list[_OomKill] = []

    def note(self, count: int | None, now: float) -> None:
        self._kills = [kill for kill in self._kills if now - kill.noticed < _OOM_WINDOW]
        if count is not None and self._count is not None:
            self._kills += [_OomKill(now) for _ in range(count - self._count)]
        self._count = count

    def kills_at(self, death: float, status: int | None) -> int | None:
        """The recent kills, less those that an earlier death has accounted for."""
        if self._count is None:
            return None
        kills = [
            kill for kill in self._kills if kill.victim_died is None or death - kill.victim_died < _TOGETHER
        ]
        unclaimed = next((kill for kill in kills if kill.victim_died is None), None)
        if unclaimed and status == -signal.SIGKILL:
            unclaimed.victim_died = death
        return len(kills)


class ExitWitness:
    """Records the exits of one session's processes, each with a sample of its host.

    It only looks. Make one once the session's daemons are visible, and call `step` often.
    """

    def __init__(
        self,
        log_dir: Path,
        notes: RecordBuffer,
        on_driver: Callable[[Process], None] = lambda _: None,
        on_drivers_exit: Callable[[ProcessExit], None] = lambda _: None,
    ) -> None:
        self._log_dir = log_dir
        self._notes = notes
        self._on_driver, self._on_drivers_exit = on_driver, on_drivers_exit
        self._watched: dict[int, _Watched] = {}
        self._pidfds = select.poll()
        self._pids: set[str] = set()
        self._last_pid = b""
        self._reported: deque[Process] = deque(maxlen=_REMEMBERED)  # They may still be on their way out.
        self._logs: set[str] = set()
        self._uses_threads = os.environ.get("RAYKEEPER_WATCH_EXITS") != "0"
        self._kernel = memory_pressure.KernelLog()
        self._kernel_kills: dict[int, str] = {}
        self._host_ooms = _OomCounter(memory_pressure.host_oom_kills())
        self._group_ooms: dict[memory_pressure.MemoryCgroup, _OomCounter] = {}
        self._measured_at = 0.0
        self._flush_at: float | None = None
        notes.append(
            CHANNEL,
            VISIBILITY,
            OomVisibility(self._kernel.is_readable, memory_pressure.host_oom_kills() is not None),
        )

    def meet(self, daemons: Sequence[RunningDaemon]) -> None:
        for daemon in daemons:
            if (
                daemon.pid not in self._watched
                and (process := processes.observe(daemon.pid))
                and not process.exited
            ):
                self._watch(process, RAYLET if daemon.program == "raylet" else GCS)
                self._pids, self._last_pid = set(), b""  # Its children may be here already.

    def meet_writers(self, logs: Iterable[tuple[str, float]]) -> None:
        """Take each log's path and last write. Only its log shows a driver, or a worker started elsewhere."""
        known, self._logs = self._logs, set()
        for path, wrote in logs:
            if "-core-" in path:
                self._logs.add(path)
            if "-core-" in path and path not in known:
                name = parse_log_name(path)
                part = _WRITERS.get(name.kind)
                process = processes.observe(int(name.pid)) if part else None
                # One that began after the last write has only inherited the pid.
                if not (part and process) or process.exited or processes.start_time(process) > wrote + 1:
                    continue
                if part == DRIVER or self._descends_from_watched(process):
                    self._watch(process, part)

    def python_processes(self) -> dict[Process, bool]:
        """The workers and drivers, and whether each is a driver. Safe from any thread."""
        watched = self._watched.copy().values()
        return {one.process: one.part == DRIVER for one in watched if one.part in (WORKER, DRIVER)}

    def parts(self) -> dict[int, str]:
        """What each process is, by pid, daemons first. Empty once they have gone. Safe from any thread."""
        parts = {pid: one.part for pid, one in self._watched.copy().items()}
        daemons = {pid: part for pid, part in parts.items() if part in (GCS, RAYLET)}
        return daemons and daemons | parts

    def step(self, now: float, *, is_last: bool = False) -> None:
        """The last step does not wait for a dying process to be gone, nor for its status."""
        self._find_children()
        ready = {descriptor for descriptor, _ in self._pidfds.poll(0)}
        measuring = not 0 <= now - self._measured_at < max(1, len(self._watched) * _SECONDS_A_PROCESS)
        ended = []
        for watched in self._watched.values():
            death = watched.watch.death if watched.watch else None
            is_due = watched.pidfd is None and (death or measuring or is_last)
            is_gone = watched.pidfd in ready or (is_due and not processes.is_running(watched.process))
            # A process with much memory takes many seconds to go.
            if is_gone or (death and (is_last or now - death.time >= _STATUS_PATIENCE)):
                watched.ended_at = death.time if death else watched.ended_at or now
                ended.append((watched.ended_at, watched, death.status if death else None))
        for time, watched, seen in sorted(ended, key=lambda one: one[0]):
            status = exit_status(watched.process, watched.pidfd) if seen is None else seen
            if status is not None or is_last or abs(now - time) >= _STATUS_PATIENCE:
                self._report(watched, time, status, now)
        if measuring:
            self._measure(now)
        if self._flush_at is not None and now >= self._flush_at:
            self._flush_at = None
            self._notes.flush_soon()

    def close(self) -> None:
        for watched in list(self._watched.values()):
            self._forget(watched)
        self._kernel.close()

    def _find_children(self) -> None:
        with open("/proc/loadavg", "rb", buffering=0) as load:
            last_pid = load.read(100).rpartition(b" ")[2]
        # Each measurement clears it, in case that file is emulated and the number never moves.
        if last_pid == self._last_pid:
            return
        self._last_pid, pids = last_pid, set(os.listdir("/proc"))
        raylets = {pid for pid, watched in self._watched.items() if watched.part == RAYLET}
        for pid in sorted(map(int, filter(str.isdigit, pids - self._pids))) if raylets else ():
            process = processes.observe(pid)
            if process and not process.exited and (process.parent in raylets or self._is_launched(process)):
                self._watch(process, WORKER)
        self._pids = pids

    def _is_launched(self, process: Process) -> bool:
        """Whether it is a worker below a launcher that the raylet started."""
        parent = self._watched.get(process.parent)
        return bool(parent and parent.part == WORKER and starts_a_worker(processes.arguments_of(process.pid)))

    def _descends_from_watched(self, process: Process | None) -> bool:
        """In a shared directory, a log's pid may be that of another host."""
        while process and process.parent not in self._watched:
            process = processes.observe(process.parent)
        return process is not None

    def _watch(self, process: Process, part: str) -> None:
        if process.pid in self._watched or process in self._reported:
            return
        pidfd = open_pidfd(process)
        watch = watch_exit(process) if self._uses_threads else None
        self._watched[process.pid] = watched = _Watched(process, part, pidfd, watch)
        self._place(watched)
        self._name(watched)
        if pidfd is not None:
            self._pidfds.register(pidfd, select.POLLIN)
        if part == DRIVER:
            self._on_driver(process)

    def _place(self, watched: _Watched) -> None:
        """A process can be moved to another cgroup at any time. Ray does that to isolate its workers."""
        membership = cgroups_of(watched.process.pid)
        if membership and membership != watched.membership:
            watched.membership = membership
            watched.group = group = memory_pressure.memory_group(membership)
            if group and group not in self._group_ooms:
                self._group_ooms[group] = _OomCounter(group.oom_kills())

    def _name(self, watched: _Watched) -> None:
        """Just after its fork, a raylet's child does not yet look like what it will be."""
        if watched.part == WORKER and len(watched.memory) < 3:
            part = part_of(processes.arguments_of(watched.process.pid))
            taken = any(
                other.part == part and other.process.parent == watched.process.parent
                for other in self._watched.values()
            )
            watched.part = part if part in AGENTS and not taken else WORKER

    def _measure(self, now: float) -> None:
        self._measured_at, self._last_pid = now, b""
        for pid, watched in self._watched.items():
            self._name(watched)
            if size := memory_pressure.resident_bytes(pid):
                watched.memory.append((round(now, 1), size))
                if watched.part in (WORKER, DRIVER):
                    self._place(watched)
        self._count_ooms(now)

    def _count_ooms(self, now: float) -> None:
        self._host_ooms.note(memory_pressure.host_oom_kills(), now)
        for group, counter in self._group_ooms.items():
            counter.note(group.oom_kills(), now)

    def _sample(self, now: float, group: memory_pressure.MemoryCgroup | None) -> HostSample:
        used, limit, _ = memory_pressure.node_memory(group)
        sizes = [(pid, watched.memory[-1][1]) for pid, watched in self._watched.items() if watched.memory]
        daemons = [pid for pid, watched in self._watched.items() if watched.part in (GCS, RAYLET)]
        files = filter(None, map(memory_pressure.open_files_of, daemons))
        return HostSample(
            time=now,
            memory_used=used,
            memory_limit=limit,
            largest=tuple(sorted(sizes, key=lambda size: -size[1])[:_LARGEST]),
            shm_free=memory_pressure.free_bytes("/dev/shm"),
            disk_free=memory_pressure.free_bytes(self._log_dir),
            open_files=max(files, key=lambda pair: pair[0] / pair[1], default=None),
            threads=sum(map(memory_pressure.threads_of, self._watched)),
        )

    def _report(self, watched: _Watched, time: float, status: int | None, now: float) -> None:
        pid = watched.process.pid
        began = processes.start_time(watched.process) if watched.part == DRIVER else None
        record = ProcessExit(time, pid, watched.part, status, began=began)
        if status != 0:
            if status in (None, -signal.SIGKILL):
                self._kernel_kills |= self._kernel.new_kills()
            group = watched.group
            self._count_ooms(now)
            record = replace(
                record,
                cgroup_ooms=self._group_ooms[group].kills_at(time, status) if group else None,
                host_ooms=self._host_ooms.kills_at(time, status),
                kernel_line=self._kernel_kills.pop(pid, ""),
                memory=tuple(watched.memory),
                host=self._sample(now, group),
            )
        self._notes.append(CHANNEL, EXITS, record)
        if watched.part == DRIVER:
            self._on_drivers_exit(record)
        self._reported.append(watched.process)
        self._forget(watched)
        if status != 0 or watched.part != WORKER:
            self._notes.flush_soon()
            self._flush_at = now + _SECOND_FLUSH

    def _forget(self, watched: _Watched) -> None:
        del self._watched[watched.process.pid]
        if watched.pidfd is not None:
            with contextlib.suppress(KeyError):
                self._pidfds.unregister(watched.pidfd)
            os.close(watched.pidfd)
