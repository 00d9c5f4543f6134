"""What recording Ray's state costs, and how quickly it is read."""

import os
import shutil
import statistics
import time
from collections.abc import Callable
from pathlib import Path
from typing import NamedTuple

import psutil

import raykeeper
from benchmarks.measuring import RAYKEEPER, Figures, cost_of, cpu_seconds, megabytes_in, mib
from raykeeper.host.files import walk_files
from raykeeper.raycompat.export_switch import driver_variables
from tests.doubles.exports import TASK_FILE, job_event, task_line
from tests.doubles.sessions import SESSION, Session
from tests.testbed import rays
from tests.testbed.machines import Network
from tests.testbed.waiting import wait_until

_DRIVER = """
import ray, time
ray.init()
nothing = ray.remote(lambda: None)
ray.get(nothing.remote())
time.sleep(4)
print("ready", flush=True)
time.sleep(1)
ray.get([nothing.remote() for _ in range(15_000)])
print("ended", flush=True)
time.sleep(5)
print("done", flush=True)
time.sleep(600)
"""
_MANY_TASKS = """
import ray, sys
ray.init()
nothing = ray.remote(lambda: None)
for _ in range(int(sys.argv[1]) // 5000):
    ray.get([nothing.remote() for _ in range(5000)])
"""
_WAYS = ("Ray alone", "collect, polling", "start, export files")


def _timed(work: Callable[[], object]) -> str:
    started = time.perf_counter()
    work()
    return f"{time.perf_counter() - started:.2f} s"


def reading(scratch: Path) -> Figures:
    session = Session(scratch / "ray").start_node()
    for states in ("PENDING", "RUNNING", "FINISHED"):
        session.append(TASK_FILE, "".join(task_line(number + 1, states) for number in range(100_000)))
    cost_of(RAYKEEPER, "import", session.logs, "--cluster=c", "--archive", scratch / "tasks")
    view = raykeeper.open_archive(scratch / "tasks").find().view
    yield "100,000 tasks: the first 100 rows, cold", _timed(lambda: view.state().rows("tasks", limit=100))
    view.refresh()
    failed = [("state", "=", "FAILED")]
    yield "the failed ones, after a refresh", _timed(lambda: view.state().rows("tasks", failed))

    session = Session(scratch / "small").start_node(head=True)
    session.append("events/event_JOBS.log", "".join(job_event(j) + job_event(j, "SUCCEEDED") for j in "abc"))
    cost_of(RAYKEEPER, "import", session.logs, "--cluster=c", "--archive", scratch / "runs")
    for number in range(999):
        for folder in (scratch / "runs/catalog/c", scratch / "runs/runs/c"):
            shutil.copytree(folder / SESSION, folder / f"{SESSION}{number}")
    archive = raykeeper.open_archive(scratch / "runs")
    yield "1,000 runs: archive.runs()", _timed(archive.runs)
    yield "their 3,000 jobs: archive.jobs()", _timed(archive.jobs)


def outcomes(scratch: Path) -> Figures:
    """Of 1,000 runs with three jobs each, every other one has a failed job."""
    trace = 'Traceback (most recent call last):\n  File "/w/a.py", line 3, in f\nKeyError: 1\n'
    for number in range(1000):
        session = Session(scratch / "ray", f"{SESSION}{number}").start_node(f"{number:056x}", head=True)
        ends = {"a": "SUCCEEDED", "b": "SUCCEEDED", "c": "FAILED" if number % 2 else "SUCCEEDED"}
        session.append("events/event_JOBS.log", "".join(job_event(j) + job_event(j, ends[j]) for j in ends))
        session.append("job-driver-c.log", trace)
    cost_of(RAYKEEPER, "import", scratch / "ray", "--cluster=c", "--archive", archive := scratch / "runs")
    os.environ["XDG_CACHE_HOME"] = str(scratch / "cache")

    def listing(times: int) -> str:
        costs = [cost_of(RAYKEEPER, "ls", "--archive", archive) for _ in range(times)]
        return f"{statistics.median(cost.wall for cost in costs):.2f} s"

    yield "ls of 1,000 runs, with the causes that import left", listing(5)
    for path in archive.glob("catalog/*/*/causes.*"):
        path.unlink()
    yield "the first time without them", listing(1)
    yield "and after that", listing(5)


def recording(scratch: Path) -> Figures:
    """CPU of every process on the machine, from just before the tasks until 5 s after them, by turns."""
    rounds = [[_record(scratch / f"{turn}{n}", way) for n, way in enumerate(_WAYS)] for turn in range(3)]
    bare = statistics.median(costs[0].total for costs in rounds)
    for way, costs in zip(_WAYS, zip(*rounds, strict=True), strict=True):
        total, ours, peak, disk = map(statistics.median, zip(*costs, strict=True))
        spread = ", ".join(f"{cost.total:.1f}" for cost in costs)
        share = f", of which raykeeper {ours:.2f} s, in {peak:.0f} MiB" if ours else ""
        yield (
            f"15,000 no-op tasks: {way}",
            f"{total / bare:.2f}x: {spread} s of CPU{share}; {disk:.1f} MB of logs",
        )


class _RecordingCost(NamedTuple):
    total: float
    ours: float
    peak_mib: float
    disk_mb: float


def _record(scratch: Path, way: str) -> _RecordingCost:
    with Network(scratch) as network:
        host = network.add("host")
        host.run("ray", "get-auth-token", "--generate")
        if way.startswith("start"):
            host.run("raykeeper", "start", "--detach", *rays.head_options(host, dashboard=True))
        else:
            rays.start_head(host, dashboard=True)
        if way.startswith("collect"):
            host.spawn("raykeeper", "collect")
        session = next(host.path("/tmp/ray").glob("session_2*"))
        # As a submitted job's driver has them.
        driver = host.spawn("python", "-c", _DRIVER, env=driver_variables(session))
        driver.wait_for_output("ready", timeout=120)
        processes = psutil.Process(os.getpid()).children(recursive=True)
        before = {process: cpu_seconds(process) for process in processes}
        driver.wait_for_output("done", timeout=300)
        used = {p: cpu_seconds(p) - start for p, start in before.items() if p.is_running()}
        ours = [process for process in used if process.name() == "raykeeper"]
        return _RecordingCost(
            sum(used.values()),
            sum(map(used.__getitem__, ours)),
            max((mib(f"/proc/{process.pid}/status", "VmHWM") for process in ours), default=0),
            megabytes_in(session / "logs"),
        )


def export_files(scratch: Path) -> Figures:
    """STANDING_TASKS=1000000 takes ten minutes."""
    count, most = os.environ.get("STANDING_TASKS", "100000"), 0.0
    with Network(scratch) as network:
        host = network.add("host")
        host.run("ray", "get-auth-token", "--generate")
        host.run("raykeeper", "start", "--detach", *rays.head_options(host, dashboard=True))
        session = next(host.path("/tmp/ray").glob("session_2*"))
        driver = host.spawn("python", "-c", _MANY_TASKS, count, env=driver_variables(session))
        while driver.poll() is None:
            most = max(most, megabytes_in(session / "logs/export_events"))
            time.sleep(0.2)
        if driver.poll():
            raise RuntimeError(driver.stderr)
        written = sum(status.st_size for _, status in walk_files(session / "logs/export_events")) / 1e6
    yield (
        f"export files for {int(count):,} tasks",
        f"at most {most:.1f} MB on the disk, of {written:,.0f} MB long",
    )


def lag(scratch: Path) -> Figures:
    """The reader runs on the same cores, so its own time is counted too."""
    with Network(scratch / "network") as network:
        archive = network.env["RAYKEEPER_ARCHIVE"] = str(network.shared / "archive")
        host = network.add("host")
        driver = host.spawn("raykeeper", "run", *rays.node_options(host), "--", "python", "-c", _DRIVER)
        driver.wait_for_output("ended", timeout=300)
        ended = time.monotonic()
        view = raykeeper.open_archive(archive).find().view

        def has_them_all() -> bool:
            view.refresh()
            return view.state().rows("tasks", [("state", "=", "FINISHED")], 0).matched > 15_000

        wait_until(has_them_all, what="every task in the archive", interval=0.2)
        yield "the last of 15,000 tasks, from its end to a reader", f"{time.monotonic() - ended:.1f} s"
