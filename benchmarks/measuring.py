"""The cost of a whole process, start-up included."""

import os
import statistics
import subprocess
import sys
import time
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import NamedTuple

import psutil

RAYKEEPER = str(Path(sys.executable).with_name("raykeeper"))
Figures = Iterator[tuple[str, str]]


class Cost(NamedTuple):
    wall: float
    cpu: float
    peak_mib: float


def cost_of(*argv: object) -> Cost:
    started = time.perf_counter()
    process = subprocess.Popen(list(map(str, argv)), stdout=subprocess.DEVNULL, stderr=subprocess.DEVNULL)
    _, status, usage = os.wait4(process.pid, 0)
    process.returncode = os.waitstatus_to_exitcode(status)
    if process.returncode:
        raise RuntimeError(f"{argv} exited with {process.returncode}")
    return Cost(time.perf_counter() - started, usage.ru_utime + usage.ru_stime, usage.ru_maxrss / 1024)


def median_wall(*argv: object, times: int = 9) -> float:
    return statistics.median(cost_of(*argv).wall for _ in range(times))


@contextmanager
def running(*argv: object) -> Iterator[psutil.Process]:
    process = subprocess.Popen(list(map(str, argv)), stderr=subprocess.DEVNULL)
    try:
        yield psutil.Process(process.pid)
    finally:
        process.terminate()
        process.wait()


def cpu_seconds(process: psutil.Process) -> float:
    times = process.cpu_times()
    return times.user + times.system


def mib(path: str, field: str) -> float:
    """A memory figure from /proc/PID/status, such as VmRSS or VmHWM."""
    (line,) = (line for line in Path(path).read_text().splitlines() if line.startswith(f"{field}:"))
    return int(line.split()[1]) / 1024
