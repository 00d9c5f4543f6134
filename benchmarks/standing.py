"""A node that stays up while workers come and go."""

import os
import statistics
import time
from pathlib import Path

import psutil

from benchmarks.measuring import (
    RAYKEEPER,
    Figures,
    cost_of,
    cpu_seconds,
    median_wall,
    megabytes_in,
    mib,
    running,
)
from benchmarks.pages import timed
from raykeeper.archive.keys import RunKey
from raykeeper.archive.reader import ArchiveReader, since_last_handover
from raykeeper.archive.stores.directory import DirectoryStore
from raykeeper.collect.logs.handover import DAY
from raykeeper.collect.settings import UpkeepPolicy
from tests.doubles.sessions import SESSION, Session
from tests.doubles.standing_node import StandingNode, files_of, worker_id
from tests.testbed.waiting import wait_until

_WORKERS_A_DAY = 400


def _add_workers(session: Session, numbers: range) -> None:
    (session.logs / "events").mkdir(exist_ok=True)
    for number in numbers:
        for name, text in files_of(number).items():
            (session.logs / name).write_text(text)
    time.sleep(11)  # Ray takes days to make so many, and files of the last seconds count as active.


def _collect(scratch: Path, *options: str) -> list[object]:
    where = ("--temp-dir", scratch / "ray", "--archive", scratch / "archive")
    return [RAYKEEPER, "collect", "--cluster=c", *where, *options]


def _has_stored(scratch: Path, size: int) -> bool:
    store, run = DirectoryStore(scratch / "archive"), RunKey("c", SESSION)
    reader = ArchiveReader(store, run, store.folders(run.segments), choose=since_last_handover)
    return any(one.size >= size for one in reader.generations.get(("file", "raylet.out"), ()))


def _watch(scratch: Path, session: Session) -> str:
    """From a start of the collector until it has nothing left to do."""
    size, began, most_open = session.append("raylet.out", "a new line\n").stat().st_size, time.monotonic(), 0
    with running(*_collect(scratch)) as process:
        wait_until(lambda: _has_stored(scratch, size), 600, "the new line")
        took = time.monotonic() - began
        while process.cpu_percent(1) > 5:
            most_open = max(most_open, process.num_fds())
            session.append("raylet.out", "still here\n")
        peak, cpu = mib(f"/proc/{process.pid}/status", "VmHWM"), cpu_seconds(process)
    return f"a new line in {took:.1f} s; {peak:.0f} MiB, {most_open:,} open files, {cpu:.0f} CPU s"


def files(scratch: Path) -> Figures:
    """STANDING_FILES=1000000 takes five minutes more, and 4 GB of disk."""
    session, count = Session(scratch / "ray").start_node(), int(os.environ.get("STANDING_FILES", "125000"))
    _add_workers(session, range(count // 5))
    yield f"{count:,} files, never seen before", _watch(scratch, session)
    yield f"{count:,} files, at a restart", _watch(scratch, session)


def workers(scratch: Path) -> Figures:
    first, archive = None, ("--archive", scratch / "archive")
    node = StandingNode(scratch, descriptors=10_000)
    for count in (1000, 10_000, 25_000):
        with node:
            while len(node.born) < count:
                node.run_workers(100)
                node.wait(600)
            node.stop()
        costs = [cost_of(RAYKEEPER, "logs", worker_id(count * n // 5), *archive) for n in range(5)]
        wall, peak = (statistics.median(getattr(one, name) for one in costs) for name in ("wall", "peak_mib"))
        first = first or (wall, peak)
        ratios = f"{wall / first[0]:.2f}x and {peak / first[1]:.2f}x the first"
        yield f"logs WORKER among {count:,}", f"{wall:.2f} s, {peak:.0f} MiB: {ratios}"
        if count == 10_000:
            yield f"why, with {count:,} workers", f"{median_wall(RAYKEEPER, 'why', *archive):.2f} s"
            page = timed(DirectoryStore(scratch / "archive"), f"/runs/c/{SESSION}")
            yield f"the run page, with {count:,} workers", page


def year(scratch: Path) -> Figures:
    """A week of logs is kept, and the collector is killed every ninth day. It fails unless all levels off."""
    policy, us, months = UpkeepPolicy(trims=True, expire_after=7 * DAY), psutil.Process(), []
    with StandingNode(scratch, policy, descriptors=10_000) as node:
        for day in range(1, int(os.environ.get("SOAK_DAYS", "365")) + 1):
            for quarter in range(4):
                if (day % 9, quarter) == (0, 1):
                    node.kill()
                node.run_workers(_WORKERS_A_DAY // 4)
                node.stepped or node.start()
                for number in range(len(node.born) - 50, len(node.born)):
                    node.move_to_old(number)
                node.wait(DAY / 4)
            if day % 30 == 0:
                node.check(since=node.clock.now - policy.expire_after)
                sizes = [megabytes_in(scratch / name) for name in ("ray", "archive")]
                months.append((us.memory_info().rss / 2**20, us.num_fds(), *sizes))
                text = "{:.0f} MiB, {} open files, {:.1f} MB on the node, {:.1f} MB archived"
                yield f"day {day}, after {len(node.born):,} workers", text.format(*months[-1])
    half = len(months) // 2
    for name, *values in zip(("memory", "open files", "disk", "archive"), *months, strict=True):
        if half > 1 and max(values[half:]) > 1.2 * max(values[:half]) + 10:
            raise RuntimeError(f"{name} has not levelled off: {values}")
