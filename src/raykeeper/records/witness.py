"""What a collector saw of Ray's processes and their host, which Ray itself does not log."""

from __future__ import annotations

from typing import NamedTuple

import msgspec

CHANNEL = "witness"
EXITS, SAMPLES, VISIBILITY = "exits", "samples", "sight"
WORKER, DRIVER = "worker", "driver"


class Consumer(NamedTuple):
    """The processes of one actor class, task or part of Ray. `pid` is the largest of them."""

    name: str
    processes: int
    pid: int
    memory: int  # Without what they share, such as the object store.
    cpu: float


class GpuUser(NamedTuple):
    """A process on a GPU. One with no name is not this Ray's."""

    pid: int
    name: str
    memory: int | None


class GpuSample(msgspec.Struct, frozen=True, array_like=True, gc=False):
    """One GPU's use at one time."""

    index: int
    use: int | None  # Percent.
    memory: int | None
    total: int | None
    throttled: str = ""  # Why.
    users: tuple[GpuUser, ...] = ()


class HostSample(msgspec.Struct, frozen=True, omit_defaults=True, gc=False):
    """What a node used at one time. That of an exit has only memory, free space, files and threads.

    Sizes are bytes, and rates are averages since the sample before. Memory leaves out the cache of files.
    It and CPU are the cgroup's where that limits memory, and otherwise the host's.
    """

    time: float
    memory_used: int | None = None
    memory_limit: int | None = None
    largest: tuple[tuple[int, int], ...] = ()  # Pid and resident size.
    shm_free: int | None = None
    disk_free: int | None = None
    open_files: tuple[int, int] | None = None  # Of the daemon nearest its limit, and that limit.
    threads: int = 0
    is_confined: bool = False  # By a cgroup.
    memory_peak: int | None = None  # Since the sample before.
    cpu: float | None = None  # Cores.
    cpus: float | None = None
    own_memory: int | None = None  # Of Ray's processes and their children, with the object store.
    own_cpu: float | None = None
    store_used: int | None = None
    store_size: int | None = None
    spilled: int | None = None
    disk_used: int | None = None
    received: int | None = None  # Bytes a second.
    sent: int | None = None
    consumers: tuple[Consumer, ...] = ()
    gpus: tuple[GpuSample, ...] = ()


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
