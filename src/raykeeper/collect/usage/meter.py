"""Takes one node's samples: from the kernel, or from Ray's agent where Ray's processes cannot be seen."""

from __future__ import annotations

import contextlib
import os
from collections.abc import Mapping
from pathlib import Path

from msgspec.structs import replace

from raykeeper.collect.usage.consumers import ConsumerMeter, ProcessUse, by_name, largest, rounded
from raykeeper.host import memory_pressure, usage
from raykeeper.host.cgroups import Cgroup, cgroups_of, find_group
from raykeeper.host.filesystems import mounts
from raykeeper.raycompat import node_metrics
from raykeeper.records.witness import HostSample

_LARGEST = 4
_SIZES = ("memory_used", "own_memory", "store_used", "spilled", "disk_used", "disk_free", "received", "sent")


class NodeMeter:
    """The counters of one session's node. `uses` are its processes, as of the last sample."""

    def __init__(self, log_dir: Path, environ: Mapping[str, str]) -> None:
        self.uses: dict[int, ProcessUse] = {}
        self._log_dir = log_dir
        self._consumers = ConsumerMeter(log_dir.parent.name)
        self._agent = node_metrics.AgentMetrics(log_dir.parent, environ)
        self._membership = ""
        self._memory_group: memory_pressure.MemoryCgroup | None = None
        self._cpu_group: Cgroup | None = None
        self._counters: dict[str, float] = {}
        self._sampled_at = 0.0

    def memory(self) -> tuple[int | None, int | None, bool]:
        """Cheap enough for every second."""
        return memory_pressure.node_memory(self._memory_group)

    def from_kernel(self, now: float, parts: Mapping[int, str]) -> HostSample:
        daemon, seconds = next(iter(parts)), now - self._sampled_at
        if (membership := cgroups_of(daemon)) not in ("", self._membership):
            self._membership, self._memory_group = membership, memory_pressure.memory_group(membership)
            self._cpu_group = find_group("cpuacct", membership, mounts())
            self._counters.pop("cpu", None)
        is_first = not self.uses
        self.uses = self._consumers.measure(parts, seconds)
        used, limit, is_confined = self.memory()
        cpu = self._rate("cpu", usage.cpu_seconds(self._cpu_group if is_confined else None), seconds)
        sample, cpus = self._of_any_host(now), None
        with contextlib.suppress(OSError):
            cpus = len(os.sched_getaffinity(daemon))
        own = sum(use.memory for use in self.uses.values()) + (sample.store_used or 0)
        sizes = sorted(self.uses.items(), key=lambda pair: -pair[1].memory)[:_LARGEST]
        sample = replace(
            sample,
            memory_used=used,
            memory_limit=limit,
            is_confined=is_confined,
            cpu=cpu and round(cpu, 2),
            cpus=cpus,
            own_memory=min(own, used or own),  # Forked children share pages, which each of them counts.
            own_cpu=None if is_first else round(sum(use.cpu for use in self.uses.values()), 2),
            largest=tuple((pid, rounded(memory_pressure.resident_bytes(pid) or 0)) for pid, _ in sizes),
            consumers=tuple(by_name(self.uses.values())),
        )
        return _compact(sample)

    def from_agent(self, now: float) -> HostSample | None:
        if not (text := self._agent.scrape()):
            return None
        sample = node_metrics.with_metrics(self._of_any_host(now), text, self._log_dir.parent.name)
        return sample and _compact(sample)

    def _of_any_host(self, now: float) -> HostSample:
        """What a sidecar sees as Ray does, since it shares the network and the directory."""
        seconds, self._sampled_at = now - self._sampled_at, now
        store, disk = node_metrics.store_use(self._log_dir), usage.disk_bytes(self._log_dir)
        counts = zip(("received", "sent"), usage.network_bytes(), strict=True)
        received, sent = (self._rate(name, count, seconds) for name, count in counts)
        return HostSample(
            time=round(now, 1),
            store_used=store.used,
            store_size=store.size,
            spilled=store.spilled,
            disk_used=disk[0] if disk else None,
            disk_free=disk[1] if disk else None,
            received=None if received is None else int(received),
            sent=None if sent is None else int(sent),
        )

    def _rate(self, name: str, count: float | None, seconds: float) -> float | None:
        before = self._counters.pop(name, None)
        if count is None:
            return None
        self._counters[name] = count
        return None if before is None or count < before or seconds <= 0 else (count - before) / seconds


def _compact(sample: HostSample) -> HostSample:
    sizes = {name: rounded(size) for name in _SIZES if (size := getattr(sample, name))}
    return replace(sample, **sizes, consumers=largest(sample.consumers))
