"""The cost of a whole process, start-up included."""

import statistics
import subprocess
import sys
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import NamedTuple

import psutil

from raykeeper.host.files import walk_files

RAYKEEPER = str(Path(sys.executable).with_name("raykeeper"))
Figures = Iterator[tuple[str, str]]


class Cost(NamedTuple):
    wall: float
    cpu: float
    peak_mib: float


# A child's peak memory starts at its parent's size, so the parent has to be small.
_LAUNCHER = """
import os, sys, time
quiet = [(os.POSIX_SPAWN_OPEN, stream, os.devnull, os.O_WRONLY, 0) for stream in (1, 2)]
started = time.perf_counter()
_, status, usage = os.wait4(os.posix_spawnp(sys.argv[1], sys.argv[1:], os.environ, file_actions=quiet), 0)
print(time.perf_counter() - started, usage.ru_utime + usage.ru_stime, usage.ru_maxrss / 1024)
sys.exit(os.waitstatus_to_exitcode(status))
"""


def cost_of(*argv: object) -> Cost:
    done = subprocess.run([sys.executable, "-S", "-c", _LAUNCHER, *map(str, argv)], stdout=subprocess.PIPE)
    if done.returncode:
        raise RuntimeError(f"{argv} exited with {done.returncode}")
    return Cost(*map(float, done.stdout.split()))


def median_wall(*argv: object, times: int = 9) -> float:
    return statistics.median(cost_of(*argv).wall for _ in range(times))


@contextmanager
def running(*argv: object, stdout: int | None = None) -> Iterator[psutil.Process]:
    process = subprocess.Popen(list(map(str, argv)), stdout=stdout, stderr=subprocess.DEVNULL)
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


def megabytes_in(folder: Path) -> float:
    return sum(status.st_blocks * 512 for _, status in walk_files(folder)) / 1e6
