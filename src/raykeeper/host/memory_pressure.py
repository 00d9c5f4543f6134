"""Memory, disks and the kernel's OOM killer, as far as an ordinary user may see them."""

from __future__ import annotations

import contextlib
import ctypes
import os
import re
from pathlib import Path

from raykeeper.host.cgroups import Cgroup, find_group
from raykeeper.host.filesystems import mounts

_NO_LIMIT = 1 << 60
_PAGE = os.sysconf("SC_PAGE_SIZE")
_CACHED = {
    1: re.compile(r"^total_(?:in)?active_file (\d+)", re.MULTILINE),
    2: re.compile(r"^(?:in)?active_file (\d+)", re.MULTILINE),
}
_trim = getattr(ctypes.CDLL(None), "malloc_trim", None)


def _number(path: Path, key: str = "") -> int | None:
    with contextlib.suppress(OSError):
        if match := re.search(rf"^{key}\s*(\d+)", path.read_text(), re.MULTILINE):
            return int(match[1])
    return None


class MemoryCgroup(Cgroup):
    """A control group's use of memory, its limit and its OOM kills."""

    def oom_kills(self) -> int | None:
        return _number(
            self.path / ("memory.events" if self.version == 2 else "memory.oom_control"), "oom_kill "
        )

    def used(self) -> int | None:
        """By all that share its limit. The cache of files is left out, since the kernel takes it back."""
        folder = self._tightest()[1]
        used = _number(folder / ("memory.current" if self.version == 2 else "memory.usage_in_bytes"))
        with contextlib.suppress(OSError):
            cached = _CACHED[self.version].findall((folder / "memory.stat").read_text())
            return used and max(0, used - sum(map(int, cached)))
        return used

    def limit(self) -> int | None:
        """The tightest on the way up."""
        return self._tightest()[0]

    def _tightest(self) -> tuple[int | None, Path]:
        name = "memory.max" if self.version == 2 else "memory.limit_in_bytes"
        limits = ((_number(folder / name), folder) for folder in self.lineage())
        set_ones = [(limit, folder) for limit, folder in limits if limit and limit < _NO_LIMIT]
        return min(set_ones) if set_ones else (None, self.path)


def memory_group(membership: str) -> MemoryCgroup | None:
    group = find_group("memory", membership, mounts())
    return MemoryCgroup(*group) if group else None


def host_oom_kills() -> int | None:
    return _number(Path("/proc/vmstat"), "oom_kill ")


def host_memory() -> tuple[int, int] | None:
    """Bytes in use, and in all."""
    total, available = (_number(Path("/proc/meminfo"), key) for key in ("MemTotal:", "MemAvailable:"))
    return None if total is None or available is None else ((total - available) << 10, total << 10)


def node_memory(group: MemoryCgroup | None) -> tuple[int | None, int | None, bool]:
    """Bytes in use, the limit, and whether those are the group's. Without a limit they are the host's."""
    if group and (limit := group.limit()):
        return group.used(), limit, True
    used, total = host_memory() or (None, None)
    return used, total, False


def resident_bytes(pid: int) -> int | None:
    try:
        with open(f"/proc/{pid}/statm", "rb", buffering=0) as statm:
            return int(statm.read(200).split()[1]) * _PAGE or None
    except (OSError, IndexError):
        return None


def threads_of(pid: int) -> int:
    return _number(Path(f"/proc/{pid}/status"), "Threads:") or 0


def open_files_of(pid: int) -> tuple[int, int] | None:
    """How many, and the limit."""
    limit = _number(Path(f"/proc/{pid}/limits"), "Max open files")
    with contextlib.suppress(OSError):
        return (len(os.listdir(f"/proc/{pid}/fd")), limit) if limit else None
    return None


def free_bytes(path: str | Path) -> int | None:
    with contextlib.suppress(OSError):
        status = os.statvfs(path)
        return status.f_bavail * status.f_frsize
    return None


class KernelLog:
    """The kernel's lines about OOM kills, from now on. Most systems let only root read them."""

    def __init__(self) -> None:
        self._descriptor: int | None = None
        with contextlib.suppress(OSError):
            self._descriptor = os.open("/dev/kmsg", os.O_RDONLY | os.O_NONBLOCK)
            os.lseek(self._descriptor, 0, os.SEEK_END)

    @property
    def is_readable(self) -> bool:
        return self._descriptor is not None

    def new_kills(self) -> dict[int, str]:
        """By pid, as the host numbers them."""
        kills = {}
        for _ in range(100_000 if self._descriptor is not None else 0):
            try:
                text = os.read(self._descriptor or 0, 8192).decode(errors="replace").partition(";")[2]
            except BrokenPipeError:
                continue  # Some lines were overwritten.
            except OSError:
                break
            if match := re.search(r"Killed process (\d+)", text):
                kills[int(match[1])] = text.partition("\n")[0]
        return kills

    def close(self) -> None:
        if self._descriptor is not None:
            os.close(self._descriptor)
            self._descriptor = None


def return_free_memory() -> None:
    """glibc otherwise keeps what a backlog once needed, for as long as the process lives."""
    if _trim:
        _trim(0)
