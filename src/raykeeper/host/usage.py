"""Counters of CPU, memory, disk and network, of the host and of each process."""

from __future__ import annotations

import contextlib
import os
import re
import time
from collections.abc import Iterator
from pathlib import Path
from typing import NamedTuple

from raykeeper.host.cgroups import Cgroup

_PAGE, _TICKS = os.sysconf("SC_PAGE_SIZE"), os.sysconf("SC_CLK_TCK")
# Their traffic stays on the host, or is counted again on the device below.
_VIRTUAL = re.compile(r"lo$|veth|docker|br-|virbr|cni|flannel|cali|bond|tun|.*\.\d+$")


class ProcessCounters(NamedTuple):
    """One life of a pid, and the CPU seconds that it has used."""

    pid: int
    started: int
    parent: int
    cpu_seconds: float

    @property
    def age(self) -> float:
        return time.clock_gettime(time.CLOCK_BOOTTIME) - self.started / _TICKS


def _read(path: str) -> bytes:
    """Empty if it has gone. This is done for every process, and a file object costs more than the read."""
    try:
        descriptor = os.open(path, os.O_RDONLY)
        try:
            return os.read(descriptor, 4096)
        finally:
            os.close(descriptor)
    except OSError:
        return b""


def process_ids() -> Iterator[int]:
    return map(int, filter(str.isdigit, os.listdir("/proc")))


def counters_of(pid: int) -> ProcessCounters | None:
    fields = _read(f"/proc/{pid}/stat").rpartition(b") ")[2].split(maxsplit=20)
    if len(fields) < 20:
        return None
    return ProcessCounters(pid, int(fields[19]), int(fields[1]), (int(fields[11]) + int(fields[12])) / _TICKS)


def private_bytes(pid: int) -> int:
    """Resident, less files and shared memory. PSS would be more exact, but reading it stalls the process."""
    fields = _read(f"/proc/{pid}/statm").split()
    return (int(fields[1]) - int(fields[2])) * _PAGE if fields else 0


def written_bytes(pid: int) -> int:
    found = re.search(rb"^write_bytes: (\d+)", _read(f"/proc/{pid}/io"), re.MULTILINE)
    return int(found[1]) if found else 0


def cpu_seconds(group: Cgroup | None) -> float | None:
    """Those that a group of the `cpuacct` controller has used, or else the whole host."""
    with contextlib.suppress(IndexError, ValueError):
        if group and group.version == 2:
            return int(_read(f"{group.path}/cpu.stat").split()[1]) / 1e6
        if group:
            return int(_read(f"{group.path}/cpuacct.usage")) / 1e9
        user, nice, system, _, _, interrupts, soft = map(int, _read("/proc/stat").split()[1:8])
        return (user + nice + system + interrupts + soft) / _TICKS
    return None


def network_bytes() -> tuple[int, int]:
    """Received and sent, by the kernel. RDMA goes past it."""
    received = sent = 0
    with contextlib.suppress(OSError):
        for line in Path("/proc/net/dev").read_text(errors="replace").splitlines()[2:]:
            name, _, numbers = line.rpartition(":")
            if not _VIRTUAL.match(name.strip()):
                counts = numbers.split()
                received, sent = received + int(counts[0]), sent + int(counts[8])
    return received, sent


def disk_bytes(path: Path) -> tuple[int, int] | None:
    """Used, and free to an ordinary user."""
    with contextlib.suppress(OSError):
        status = os.statvfs(path)
        return (status.f_blocks - status.f_bfree) * status.f_frsize, status.f_bavail * status.f_frsize
    return None
