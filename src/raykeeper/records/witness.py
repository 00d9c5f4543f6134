"""What a collector saw of Ray's processes and their host, which Ray itself does not log."""

from __future__ import annotations

import msgspec

CHANNEL = "witness"
EXITS, SAMPLES, VISIBILITY = "exits", "samples", "sight"
WORKER, DRIVER = "worker", "driver"


class HostSample(msgspec.Struct, frozen=True, omit_defaults=True):
    """A host's use of memory, disk, files and threads at one time.

    Sizes are bytes. Memory is the cgroup's where that has a limit, and otherwise the host's.
    """

    time: float
    memory_used: int | None = None
    memory_limit: int | None = None
    largest: tuple[tuple[int, int], ...] = ()  # Pid and resident size.
    shm_free: int | None = None
    disk_free: int | None = None
    open_files: tuple[int, int] | None = None  # Of the daemon nearest its limit, and that limit.
    threads: int = 0


class ProcessExit(msgspec.Struct, frozen=True, omit_defaults=True):
    """How one of Ray's processes ended.

    None means that it could not be seen. OOM kills are those of the last few seconds.
    """

    time: float
    pid: int
    part: str
    status: int | None = None  # Negative for a signal.
    cgroup_ooms: int | None = None
    host_ooms: int | None = None
    kernel_line: str = ""
    memory: tuple[tuple[float, int], ...] = ()  # Its resident size over its last minute.
    host: HostSample | None = None
    began: float | None = None  # Of a driver, whose start Ray may not have recorded.


class OomVisibility(msgspec.Struct, frozen=True):
    """Which records of OOM kills the collector could read."""

    kernel_log: bool
    oom_counter: bool
