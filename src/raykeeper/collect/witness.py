"""Records how each of a session's Ray processes ends, and the state of the host at the time."""

from __future__ import annotations

import contextlib
import os
import select
import signal
from collections import deque
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, field
from pathlib import Path

from raykeeper.collect.notes import Notes
from raykeeper.history.witnessed import CHANNEL, DRIVER, EXITS, SAMPLES, SIGHT, WORKER, Exit, Sample, Sight
from raykeeper.host import pressure, processes
from raykeeper.host.exits import exit_status, open_pidfd
from raykeeper.host.processes import Process
from raykeeper.raycompat.daemons import AGENTS, GCS, RAYLET, part_of
from raykeeper.raycompat.running import Daemon

_STORED_SAMPLE = 30.0
_SECONDS_A_PROCESS = 0.02  # Between measurements, for each process beyond the first fifty.
_REMEMBERED = 60
_OOM_WINDOW = 15.0
_STATUS_PATIENCE = 1.0
# Ray's own account of a death follows it.
_SECOND_FLUSH = 1.0
_LARGEST = 8


@dataclass(eq=False)
class _Watched:
    process: Process
    part: str
    pidfd: int | None
    membership: str = ""
    group: pressure.MemoryGroup | None = None
    memory: deque[tuple[float, int]] = field(default_factory=lambda: deque(maxlen=_REMEMBERED))
    ended_at: float | None = None


class _OomCounter:
    """The kernel counts a kill before its victim has gone, so a rise is remembered for a while."""

    def __init__(self, count: int | None) -> None:
        self._count = count
        self._rises: list[tuple[float, int]] = []

    def recent(self, count: int | None, now: float) -> int | None:
        if count is None or self._count is None:
            return None
        self._rises = [(time, rise) for time, rise in self._rises if now - time < _OOM_WINDOW]
        self._rises += [(now, count - self._count)] if count > self._count else []
        self._count = count
        return sum(rise for _, rise in self._rises)


class Witness:
    """It only looks. Make one once the session's daemons are visible, and call `step` often."""

    def __init__(self, log_dir: Path, notes: Notes) -> None:
        self._log_dir = log_dir
        self._notes = notes
        self._watched: dict[int, _Watched] = {}
        self._pidfds = select.poll()
        self._pids: set[str] = set()
        self._last_pid = b""
        self._drivers: set[int] = set()
        self._kernel = pressure.KernelLog()
        self._kernel_kills: dict[int, str] = {}
        self._host_ooms = _OomCounter(pressure.host_oom_kills())
        self._group_ooms: dict[pressure.MemoryGroup, _OomCounter] = {}
        self._measured_at = self._stored_at = 0.0
        self._flush_at: float | None = None
        notes.append(CHANNEL, SIGHT, Sight(self._kernel.is_readable, pressure.host_oom_kills() is not None))

    def meet(self, daemons: Sequence[Daemon]) -> None:
        for daemon in daemons:
            if (
                daemon.pid not in self._watched
                and (process := processes.observe(daemon.pid))
                and not process.exited
            ):
                self._watch(process, RAYLET if daemon.program == "raylet" else GCS)
                self._pids, self._last_pid = set(), b""  # Its children may be here already.

    def meet_drivers(self, drivers: Iterable[tuple[int, float]]) -> None:
        """Take each driver's pid, and the time of its log's last write."""
        for pid, wrote in drivers:
            if pid not in self._drivers:
                self._drivers.add(pid)
                process = processes.observe(pid)
                # One that began after the last write has only inherited the pid.
                if process and not process.exited and processes.start_time(process) <= wrote + 1:
                    self._watch(process, DRIVER)

    def step(self, now: float) -> None:
        self._find_children()
        ready = {descriptor for descriptor, _ in self._pidfds.poll(0)}
        measuring = not 0 <= now - self._measured_at < max(1, len(self._watched) * _SECONDS_A_PROCESS)
        for watched in list(self._watched.values()):
            blind = watched.pidfd is None and measuring and not processes.is_running(watched.process)
            if watched.pidfd in ready or blind:
                self._report(watched, now)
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
        for name in pids - self._pids if raylets else ():
            process = processes.observe(int(name)) if name.isdigit() else None
            if process and process.parent in raylets and not process.exited:
                self._watch(process, WORKER)
        self._pids = pids

    def _watch(self, process: Process, part: str) -> None:
        if process.pid in self._watched:
            return
        pidfd = open_pidfd(process)
        self._watched[process.pid] = watched = _Watched(process, part, pidfd)
        self._place(watched)
        self._name(watched)
        if pidfd is not None:
            self._pidfds.register(pidfd, select.POLLIN)

    def _place(self, watched: _Watched) -> None:
        """A process can be moved to another cgroup at any time. Ray does that to isolate its workers."""
        membership = pressure.cgroups_of(watched.process.pid)
        if membership and membership != watched.membership:
            watched.membership = membership
            watched.group = group = pressure.memory_group(membership)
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
            if size := pressure.resident_bytes(pid):
                watched.memory.append((round(now, 1), size))
                if watched.part in (WORKER, DRIVER):
                    self._place(watched)
        if self._watched and not 0 <= now - self._stored_at < _STORED_SAMPLE:
            self._stored_at = now
            self._host_ooms.recent(pressure.host_oom_kills(), now - _OOM_WINDOW + 1)
            for group, counter in self._group_ooms.items():
                counter.recent(group.oom_kills(), now - _OOM_WINDOW + 1)
            self._notes.append(CHANNEL, SAMPLES, self._sample(now, next(iter(self._watched.values())).group))

    def _sample(self, now: float, group: pressure.MemoryGroup | None) -> Sample:
        limit = group.limit() if group else None
        used, limit = (group.used(), limit) if group and limit else pressure.host_memory() or (None, None)
        sizes = [(pid, watched.memory[-1][1]) for pid, watched in self._watched.items() if watched.memory]
        daemons = [pid for pid, watched in self._watched.items() if watched.part in (GCS, RAYLET)]
        files = filter(None, map(pressure.open_files_of, daemons))
        return Sample(
            time=now,
            memory_used=used,
            memory_limit=limit,
            largest=tuple(sorted(sizes, key=lambda size: -size[1])[:_LARGEST]),
            shm_free=pressure.free_bytes("/dev/shm"),
            disk_free=pressure.free_bytes(self._log_dir),
            open_files=max(files, key=lambda pair: pair[0] / pair[1], default=None),
            threads=sum(map(pressure.threads_of, self._watched)),
        )

    def _report(self, watched: _Watched, now: float) -> None:
        pid = watched.process.pid
        status = exit_status(watched.process, watched.pidfd)
        watched.ended_at = watched.ended_at or now
        if status is None and watched.pidfd is not None and now - watched.ended_at < _STATUS_PATIENCE:
            return
        record = Exit(watched.ended_at, pid, watched.part, status)
        if status != 0:
            if status in (None, -signal.SIGKILL):
                self._kernel_kills |= self._kernel.new_kills()
            group = watched.group
            record = Exit(
                watched.ended_at,
                pid,
                watched.part,
                status,
                cgroup_ooms=self._group_ooms[group].recent(group.oom_kills(), now) if group else None,
                host_ooms=self._host_ooms.recent(pressure.host_oom_kills(), now),
                kernel_line=self._kernel_kills.pop(pid, ""),
                memory=tuple(watched.memory),
                host=self._sample(now, group),
            )
        self._notes.append(CHANNEL, EXITS, record)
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
