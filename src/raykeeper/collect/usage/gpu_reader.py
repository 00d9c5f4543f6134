"""The process that asks NVIDIA's driver, and prints its answers as lines of JSON.

It is a process of its own since a call into a sick driver can hang beyond any signal, or crash.
"""

from __future__ import annotations

import contextlib
import ctypes
import os
import select
import subprocess
import sys
import threading
import time
from collections.abc import Callable
from concurrent import futures
from typing import Any

import msgspec

from raykeeper.host.python_call import python_call
from raykeeper.threads import in_background

_LIBRARY = "libnvidia-ml.so.1"
_PACE, _SHARE_OF_A_CORE = 2.0, 0.003
_PATIENCE_AT_AN_XID = 0.5
_THROTTLES = {0x04: "power cap", 0x08: "slowdown", 0x20: "heat", 0x40: "heat", 0x80: "power brake"}
_LOST = (15, 16)  # NVML's GPU_IS_LOST and RESET_REQUIRED.

Holders = tuple[tuple[int, int | None], ...]  # Pids as the driver numbers them, with their bytes.


class GpuReading(msgspec.Struct, frozen=True, omit_defaults=True):
    """One GPU. None is what its driver does not tell."""

    index: int
    uuid: str = ""
    model: str = ""
    minor: int | None = None  # Of /dev/nvidiaN.
    use: int | None = None
    memory: int | None = None
    total: int | None = None
    throttled: str = ""
    uncorrected: int | None = None  # Errors of memory, since the driver was loaded.
    has_failed_remap: bool = False
    awaits_remap: bool = False
    is_lost: bool = False
    holders: Holders | None = None
    hears_xids: bool = False


class GpuReport(msgspec.Struct, frozen=True, omit_defaults=True):
    """One line: every GPU, or the one that has had an Xid, or why the driver cannot be used."""

    time: float
    gpus: tuple[GpuReading, ...] = ()
    xid: int | None = None
    error: str = ""


def has_driver() -> bool:
    """Loading the library makes no call into the driver."""
    try:
        ctypes.CDLL(_LIBRARY)
    except OSError:
        return False
    return True


def start_reader() -> subprocess.Popen[bytes]:
    """It reads at once for each byte of its input, and ends with that."""
    return subprocess.Popen(
        python_call(__name__),
        stdin=subprocess.PIPE,
        stdout=subprocess.PIPE,
        stderr=subprocess.DEVNULL,
        bufsize=0,
        cwd="/",
    )


class ReportPipe:
    """The reports of a reader."""

    def __init__(self, reader: subprocess.Popen[bytes]) -> None:
        assert reader.stdout
        self._pipe, self._unread = reader.stdout.fileno(), b""
        self._poll = select.poll()
        self._poll.register(self._pipe, select.POLLIN)

    def next(self, seconds: float) -> GpuReport | None:
        """None if nothing comes in that time. Raises EOFError once the reader has ended."""
        while b"\n" not in self._unread:
            if not self._poll.poll(seconds * 1000):
                return None
            if not (data := os.read(self._pipe, 1 << 16)):
                raise EOFError
            self._unread += data
        line, _, self._unread = self._unread.partition(b"\n")
        try:
            return msgspec.json.decode(line, type=GpuReport)
        except msgspec.DecodeError:  # The library has printed something.
            return self.next(seconds)


class _Gpu:
    def __init__(self, nvml: Any, index: int, events: Any) -> None:
        self._nvml, self._is_lost = nvml, False
        self.handle = None
        self.handle = self._ask(lambda _: nvml.nvmlDeviceGetHandleByIndex(index))
        self.last = GpuReading(index, is_lost=self._is_lost)
        if self.handle:
            register, xids = nvml.nvmlDeviceRegisterEvents, nvml.nvmlEventTypeXidCriticalError
            self.last = GpuReading(
                index,
                uuid=self._ask(nvml.nvmlDeviceGetUUID) or "",
                model=self._ask(nvml.nvmlDeviceGetName) or "",
                minor=self._ask(nvml.nvmlDeviceGetMinorNumber),
                hears_xids=bool(events and self._ask(lambda gpu: register(gpu, xids, events) or True)),
            )

    def read(self) -> GpuReading:
        nvml, ask = self._nvml, self._ask
        if not self.handle:
            return self.last
        self._is_lost = False
        use, memory = ask(nvml.nvmlDeviceGetUtilizationRates), ask(nvml.nvmlDeviceGetMemoryInfo)
        reasons = ask(nvml.nvmlDeviceGetCurrentClocksThrottleReasons) or 0
        kinds = nvml.NVML_MEMORY_ERROR_TYPE_UNCORRECTED, nvml.NVML_VOLATILE_ECC
        _, _, is_pending, has_failed = ask(nvml.nvmlDeviceGetRemappedRows) or (0, 0, 0, 0)
        self.last = msgspec.structs.replace(
            self.last,
            use=use and use.gpu,
            memory=memory and memory.used,
            total=memory and memory.total,
            throttled=", ".join(dict.fromkeys(why for bit, why in _THROTTLES.items() if reasons & bit)),
            uncorrected=ask(nvml.nvmlDeviceGetTotalEccErrors, *kinds),
            has_failed_remap=bool(has_failed),
            awaits_remap=bool(is_pending),
            holders=self.holders(),
            is_lost=self._is_lost,
        )
        return self.last

    def holders(self) -> Holders | None:
        found = self._ask(self._nvml.nvmlDeviceGetComputeRunningProcesses)
        return None if found is None else tuple((one.pid, one.usedGpuMemory) for one in found)

    def _ask(self, call: Callable[..., Any], *arguments: object) -> Any:
        try:
            return call(self.handle, *arguments)
        except self._nvml.NVMLError as error:
            self._is_lost |= error.value in _LOST
            return None


def _print(report: GpuReport) -> None:
    sys.stdout.buffer.write(msgspec.json.encode(report) + b"\n")
    sys.stdout.buffer.flush()


def _print_xids(nvml: Any, events: Any, gpus: list[_Gpu]) -> None:
    by_address = {ctypes.cast(gpu.handle, ctypes.c_void_p).value: gpu for gpu in gpus if gpu.handle}
    while True:
        try:
            event = nvml.nvmlEventSetWait_v2(events, 5000)
        except nvml.NVMLError as error:
            time.sleep(0 if error.value == nvml.NVML_ERROR_TIMEOUT else _PACE)
            continue
        now = time.time()
        if gpu := by_address.get(ctypes.cast(event.device, ctypes.c_void_p).value):
            holders = None
            with contextlib.suppress(futures.TimeoutError):
                holders = in_background(gpu.holders).result(_PATIENCE_AT_AN_XID)
            _print(GpuReport(now, (msgspec.structs.replace(gpu.last, holders=holders),), event.eventData))


def _follow_input(asked: threading.Event) -> None:
    while os.read(0, 1):
        asked.set()
    os._exit(0)


def main() -> None:
    import pynvml as nvml

    asked = threading.Event()
    in_background(_follow_input, asked)
    try:
        nvml.nvmlInit()
        count = nvml.nvmlDeviceGetCount()
    except nvml.NVMLError as error:
        _print(GpuReport(time.time(), error=str(error)))
        return
    events = None
    with contextlib.suppress(nvml.NVMLError):
        events = nvml.nvmlEventSetCreate()
    gpus = [_Gpu(nvml, index, events) for index in range(count)]
    if any(gpu.last.hears_xids for gpu in gpus):
        in_background(_print_xids, nvml, events, gpus)
    while True:
        began = time.process_time()
        _print(GpuReport(time.time(), tuple(gpu.read() for gpu in gpus)))
        asked.wait(min(5 * _PACE, max(_PACE, (time.process_time() - began) / _SHARE_OF_A_CORE)))
        asked.clear()
