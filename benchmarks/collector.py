"""What the collector costs."""

import multiprocessing
import os
import shutil
import statistics
import subprocess
import sys
import time
from collections.abc import Callable
from pathlib import Path

import psutil

import raykeeper
from benchmarks import corpus
from benchmarks.measuring import RAYKEEPER, Cost, Figures, cost_of, cpu_seconds, mib, running
from raykeeper.archive.stores.directory import DirectoryStore
from tests.doubles.recording import Clock, SteppedRecorder
from tests.doubles.sessions import Session
from tests.testbed.waiting import wait_until

_MERGE_WAIT = 6  # With the quiet around it, longer than a collector puts a merge off.
_BARE_LOOP = """
import pathlib, sys, zstandard
compressor = zstandard.ZstdCompressor(level=3)
with open(sys.argv[2], "wb") as out:
    for path in pathlib.Path(sys.argv[1]).iterdir():
        with path.open("rb") as file:
            while chunk := file.read(1 << 20):
                out.write(compressor.compress(chunk))
"""
_RSYSLOG = """
global(workDirectory="{state}")
module(load="builtin:omfile" compression.driver="zstd")
module(load="imfile")
template(name="line" type="string" string="%$!metadata!filename% %rawmsg%\\n")
ruleset(name="keep") {{
  action(type="omfile" file="{state}/out.zst" template="line" zipLevel="3" ioBufferSize="256k"
         flushOnTXEnd="off" asyncWriting="on" flushInterval="1")
}}
input(type="imfile" file="{logs}/*" tag="ray" addMetadata="on" ruleset="keep")
"""


def _collect(scratch: Path, *options: str) -> list[object]:
    shutil.rmtree(scratch / "archive", ignore_errors=True)
    return [RAYKEEPER, "collect", "--temp-dir", scratch / "ray", "--archive", scratch / "archive", *options]


def _archived(scratch: Path) -> int:
    try:
        return sum(log.size for log in raykeeper.open_archive(scratch / "archive").find().files())
    except raykeeper.RaykeeperError:
        return -1


def _collect_live(scratch: Path, logs: Path) -> Cost:
    """As a daemon rather than with --once, so that its merging is counted too."""
    size = sum(path.stat().st_size for path in logs.iterdir())
    os.utime(next(logs.iterdir()))
    with running(*_collect(scratch)) as process:
        _wait_until_quiet(process)
        time.sleep(_MERGE_WAIT)
        _wait_until_quiet(process)
        cost = Cost(0, cpu_seconds(process), mib(f"/proc/{process.pid}/status", "VmHWM"))
    if _archived(scratch) != size:
        raise RuntimeError("the archive is incomplete")
    return cost


def _wait_until_quiet(process: psutil.Process) -> None:
    wait_until(lambda: cpu_seconds(process) > 0.1 and process.cpu_percent(2) < 2, 600, "the work to end")


def cpu(scratch: Path) -> Figures:
    logs = corpus.log_dir(scratch / "ray")
    for number in range(200):
        (logs / corpus.worker_log(number)).write_bytes(corpus.text(number, 3_000_000))
    pairs = [
        (
            cost_of(sys.executable, "-c", _BARE_LOOP, logs, scratch / "bare.zst").cpu,
            _collect_live(scratch, logs).cpu,
        )
        for _ in range(5)
    ]
    bare, ours = map(statistics.median, zip(*pairs, strict=True))
    yield (
        "600 MB in 200 files: bare loop",
        f"{bare:.2f} CPU s, shrinks {6e8 / (scratch / 'bare.zst').stat().st_size:.1f}x",
    )
    yield "600 MB in 200 files: raykeeper collect", f"{ours:.2f} CPU s, {ours / bare:.2f}x"
    if rsyslogd := shutil.which("rsyslogd", path=f"{os.environ['PATH']}:/usr/sbin"):
        (scratch / "state").mkdir()
        (scratch / "rsyslog.conf").write_text(_RSYSLOG.format(state=scratch / "state", logs=logs))
        with running(rsyslogd, "-n", "-f", scratch / "rsyslog.conf", "-i", "NONE") as process:
            _wait_until_quiet(process)
            theirs = cpu_seconds(process)
        yield "600 MB in 200 files: rsyslog", f"{theirs:.2f} CPU s, {theirs / bare:.1f}x"
    else:
        yield "600 MB in 200 files: rsyslog", "not measured: rsyslogd is not installed"


def memory(scratch: Path) -> Figures:
    logs = corpus.log_dir(scratch / "ray")
    backlogs: dict[str, Callable[[Path], object]] = {
        "a 5 GB file": lambda path: corpus.write_large(path, 5 * 10**9),
        "a 100 MB line": lambda path: path.write_bytes(os.urandom(50_000_000).hex().encode()),
        "500 MB that does not compress": lambda path: path.write_bytes(os.urandom(500_000_000)),
    }
    for name, write in backlogs.items():
        writer = multiprocessing.get_context("fork").Process(target=write, args=[logs / corpus.worker_log(0)])
        writer.start()
        writer.join()
        yield f"peak with {name}", f"{_collect_live(scratch, logs).peak_mib:.0f} MiB"


def idle(scratch: Path) -> Figures:
    logs = corpus.log_dir(scratch / "ray")
    for files in (100, 10_000):
        for number in range(files):
            (logs / corpus.worker_log(number)).write_bytes(b":job_id:02000000\n")
        time.sleep(11)  # Otherwise the minute that is measured would include forgetting them.
        with running(*_collect(scratch)) as process:
            _wait_until_quiet(process)
            before = cpu_seconds(process)
            time.sleep(60)
            share = (cpu_seconds(process) - before) / 60
            yield (
                f"{files:,} files",
                f"{share:.2%} of a core, {mib(f'/proc/{process.pid}/status', 'VmRSS'):.0f} MiB",
            )


def stdout(scratch: Path) -> Figures:
    logs = corpus.log_dir(scratch / "ray")
    texts = [corpus.text(number, 5_000_000) for number in range(20)]
    for number, text in enumerate(texts):
        (logs / corpus.worker_log(number)).write_bytes(text)
    lines = sum(text.count(b"\n") for text in texts)
    del texts
    plain, fed = (cost_of(*_collect(scratch, "--once", *more)).cpu for more in ((), ("--stdout",)))
    yield (
        "100 MB with --stdout",
        f"{fed / plain:.1f}x the CPU, {lines / (fed - plain):,.0f} lines a CPU second",
    )
    with running(*_collect(scratch, "--stdout"), stdout=subprocess.PIPE) as process:
        _wait_until_quiet(process)
        yield (
            "100 MB with --stdout that nobody reads",
            f"{mib(f'/proc/{process.pid}/status', 'VmRSS'):.0f} MiB",
        )


def objects(scratch: Path) -> Figures:
    session, store = Session(scratch / "ray"), DirectoryStore(scratch / "archive")
    recorder = SteppedRecorder(store, session, Clock())
    lines = corpus.text(0, 16 << 20).splitlines(keepends=True)
    most = 0
    for second in range(86_400):
        session.append(corpus.worker_log(second % 10), lines[second])
        recorder.step()
        most = max(most, len(store.entries("")))
    recorder.kill()
    yield (
        "a line a second for a simulated day",
        f"{len(store.entries(''))} objects at the end, {most} at most",
    )
