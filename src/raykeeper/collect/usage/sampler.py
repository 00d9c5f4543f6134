"""The thread that samples what one session's node uses, and warns before memory or disk runs out."""

from __future__ import annotations

import contextlib
import socket
import threading
import time
from collections import Counter
from collections.abc import Callable, Mapping
from pathlib import Path

from msgspec.structs import replace

from raykeeper.collect.record_buffer import RecordBuffer
from raykeeper.collect.usage.consumers import rounded
from raykeeper.collect.usage.gpu_reader import has_driver
from raykeeper.collect.usage.gpu_watch import GpuWatch
from raykeeper.collect.usage.meter import NodeMeter
from raykeeper.collect.usage.shortage import DISK, MEMORY, Shortage, ShortageWatch
from raykeeper.host import usage
from raykeeper.host.files import walk_files
from raykeeper.raycompat.node_metrics import OBJECT_STORE
from raykeeper.records.gpus import GpuEvent
from raykeeper.records.witness import CHANNEL, SAMPLES, GpuSample, HostSample
from raykeeper.threads import in_background
from raykeeper.wording import memory_text

_TICK = 1.0
_PACES = ((20.0, 2.0), (120.0, 5.0), (600.0, 10.0))  # Until this age, so many seconds between samples.
PACE = 30.0
_AGENTS_PACE = 5.0  # Its numbers change no more often.
_SHARE_OF_A_CORE = 0.005
# A change of memory gets a sample out of turn, from an allowance that bounds the size of a day.
_CHANGE, _LEAST_CHANGE = 0.08, 48 << 20
_ALLOWANCE, _SECONDS_AN_EXTRA = 120.0, 180.0
_WORTH_TRIMMING = 0.1
_SPILLING = "the spilling of objects"


def pace_at(age: float) -> float:
    return next((pace for until, pace in _PACES if age < until), PACE)


class UsageSampler:
    """`parts` gives the session's processes by pid, daemons first, or None if they cannot be seen."""

    def __init__(
        self,
        log_dir: Path,
        notes: RecordBuffer,
        parts: Callable[[], Mapping[int, str] | None],
        environ: Mapping[str, str],
        on_shortage: Callable[[Shortage], None],
        on_gpu_event: Callable[[GpuEvent], None],
    ) -> None:
        self._log_dir, self._notes, self._parts = log_dir, notes, parts
        self._on_shortage, self._on_gpu_event = on_shortage, on_gpu_event
        self._wants_gpus = environ.get("RAYKEEPER_WATCH_GPUS") != "0"
        self._meter = NodeMeter(log_dir, environ)
        host = socket.gethostname()
        self._memory = ShortageWatch(MEMORY, f"Memory on {host}")
        self._disk = ShortageWatch(DISK, f"The disk of {log_dir.parent.parent} on {host}")
        self._gpus: GpuWatch | None = None
        self._last: HostSample | None = None
        self._began = time.monotonic()
        self._sampled_at = self._cost = 0.0
        self._peak, self._extras = 0, _ALLOWANCE
        self._written: dict[int, int] = {}
        self._written_by: Counter[str] = Counter()
        self._closed = threading.Event()
        in_background(self._run)

    def close(self) -> None:
        self._closed.set()
        if self._gpus:
            self._gpus.close()

    def _run(self) -> None:
        while not self._closed.wait(_TICK):
            with contextlib.suppress(OSError, RuntimeError):  # Out of files or threads, for now.
                self._tick(time.time(), self._parts())
        self.close()

    def _tick(self, now: float, parts: Mapping[int, str] | None) -> None:
        if self._wants_gpus and (parts or self._last):
            self._wants_gpus = False
            if has_driver():
                self._gpus = GpuWatch(self._notes, lambda: self._parts() or {}, self._on_gpu_event)
        since, pace = abs(now - self._sampled_at), pace_at(time.monotonic() - self._began)
        used, limit, _ = self._meter.memory() if parts and self._last else (None, None, False)
        self._peak = max(self._peak, used or 0)
        self._extras = min(_ALLOWANCE, self._extras + _TICK / _SECONDS_AN_EXTRA)
        if since >= max(pace, _AGENTS_PACE if parts is None else 0, min(PACE, self._cost / _SHARE_OF_A_CORE)):
            sample = self._sample(now, parts)
            if sample and parts is None:
                used, limit = sample.memory_used, sample.memory_limit
        elif parts and self._extras >= 1 and since >= self._cost * 50 and self._has_changed(used):
            self._extras -= 1
            self._sample(now, parts)
        if parts or (parts is None and self._last):
            disk = usage.disk_bytes(self._log_dir)
            self._foresee(self._memory, now, used, limit, parts)
            self._foresee(self._disk, now, disk[0] if disk else None, sum(disk or ()), parts)

    def _has_changed(self, used: int | None) -> bool:
        if not (last := self._last) or used is None or last.memory_used is None:
            return False
        is_large = abs(used - last.memory_used) >= max(_LEAST_CHANGE, _CHANGE * (last.own_memory or 0))
        return is_large or bool(self._gpus and _tenths(self._gpus.samples) != _tenths(last.gpus))

    def _foresee(
        self,
        watch: ShortageWatch,
        now: float,
        used: int | None,
        limit: int | None,
        parts: Mapping[int, str] | None,
    ) -> None:
        if used is not None and limit and (found := watch.see(now, used, limit)):
            if now != self._sampled_at:
                self._sample(now, parts)
            self._notes.flush_soon()
            warning = watch.warning(found)
            if watch is self._disk:
                warning = warning._replace(text=warning.text + self._on_logs(used))
            self._on_shortage(warning)

    def _on_logs(self, used: int) -> str:
        size = sum(status.st_blocks * 512 for _, status in walk_files(self._log_dir))
        advice = "With --trim-local, `start` and `collect` remove those of dead workers."
        return f" Ray's logs take {memory_text(size)}. {advice}" if size >= _WORTH_TRIMMING * used else ""

    def _sample(self, now: float, parts: Mapping[int, str] | None) -> HostSample | None:
        self._sampled_at, began = now, time.thread_time()
        if parts is None:
            sample = self._meter.from_agent(now)
        else:
            sample = self._meter.from_kernel(now, parts) if parts else None
        if sample:
            peak = rounded(self._peak) if rounded(self._peak) > (sample.memory_used or 0) else None
            gpus = self._gpus.samples if self._gpus else sample.gpus
            self._last, self._peak = replace(sample, memory_peak=peak, gpus=gpus), 0
            self._notes.append(CHANNEL, SAMPLES, self._last, can_wait=True)
            self._note_shares(now, sample)
        self._cost = time.thread_time() - began
        return sample

    def _note_shares(self, now: float, sample: HostSample) -> None:
        held = {one.name: one.memory for one in sample.consumers}
        self._memory.see_shares(now, {**held, OBJECT_STORE: sample.store_used or 0})
        before, self._written = self._written, {pid: usage.written_bytes(pid) for pid in self._meter.uses}
        for pid, use in self._meter.uses.items():
            self._written_by[use.name] += max(0, self._written[pid] - before.get(pid, 0))
        self._written_by = Counter(dict(self._written_by.most_common(64)))
        self._disk.see_shares(now, {**dict(self._written_by.most_common(8)), _SPILLING: sample.spilled or 0})


def _tenths(gpus: tuple[GpuSample, ...]) -> list[int]:
    return [10 * (gpu.memory or 0) // (gpu.total or 1) for gpu in gpus]
