"""How long a browser waits for the pages. Cold is a new server's first answer."""

import gc
import hashlib
import json
import statistics
import time
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from benchmarks import corpus
from benchmarks.measuring import Figures
from raykeeper.archive.stores.directory import DirectoryStore
from raykeeper.archive.stores.location import ensure_archive
from raykeeper.cli.main import GC_THRESHOLD
from raykeeper.importer.log_directory import import_log_dir
from tests.doubles.sessions import NODE, SESSION, WORKER, Session
from tests.server.pages.visiting import serving, write_state

_RUN = f"/runs/c/{SESSION}"
_START = 1_767_000_000


def latency(scratch: Path) -> Figures:
    yield from _many_runs(scratch / "runs")
    yield from _many_tasks(scratch / "tasks")
    yield from _large_logs(scratch / "logs")


def _many_runs(scratch: Path) -> Figures:
    store = _new_archive(scratch)
    for number in range(1000):
        session = Session(scratch / "ray", f"{SESSION}{number}").start_node(f"{number:056x}", head=True)
        session.append(f"job-driver-job{number}.log", "output\n")
        for message in ("Started a ray job j.", "Completed a ray job j with a status SUCCEEDED."):
            event = {"timestamp": _START + number, "source_type": "JOBS", "message": message}
            line = json.dumps({**event, "custom_fields": {"submission_id": f"job{number}"}})
            session.append("events/event_JOBS.log", f"{line}\n")
        import_log_dir(store, f"cluster{number % 20}", session.logs)
    yield "the index of 1,000 runs", timed(store, "/")
    yield "the jobs of 1,000 runs", timed(store, "/jobs")


def _many_tasks(scratch: Path) -> Figures:
    store, session = _new_archive(scratch), Session(scratch / "ray").start_node(head=True)
    session.start_worker()
    write_state(store, session, tasks=_tasks(100_000))
    import_log_dir(store, "c", session.logs)
    yield "a run with 100,000 tasks, of which 100 failed", timed(store, _RUN)


def _large_logs(scratch: Path) -> Figures:
    store, session = _new_archive(scratch), Session(scratch / "ray").start_node()
    corpus.write_large(session.logs / "large.log", 10**9)
    session.append("line.log", b"x" * 10**8)
    import_log_dir(store, "c", session.logs)
    files = f"{_RUN}/files/{NODE}"
    yield "the end of a 1 GB log", timed(store, f"{files}/large.log")
    yield "the middle of it, by a line's link", timed(store, f"{files}/large.log?at=500000000")
    yield "line 1,500,000 of it, by number", timed(store, f"{files}/large.log?line=1500000")
    yield "the middle of a 100 MB line", timed(store, f"{files}/line.log?at=50000000")


def _tasks(count: int) -> Iterator[dict[str, Any]]:
    for number in range(count):
        end, created = "FINISHED" if number % 1000 else "FAILED", _START * 1000 + number
        states = ("PENDING_ARGS_AVAIL", "PENDING_NODE_ASSIGNMENT", "SUBMITTED_TO_WORKER", "RUNNING", end)
        yield {
            "task_id": f"{hashlib.sha1(str(number).encode()).hexdigest()}02000000",
            "name": "step",
            "type": "NORMAL_TASK",
            "state": end,
            "node_id": NODE,
            "worker_id": WORKER,
            "creation_time_ms": created,
            "required_resources": {"CPU": 1.0},
            "events": [{"state": state, "created_ms": created + step} for step, state in enumerate(states)],
        }


def _new_archive(scratch: Path) -> DirectoryStore:
    store = DirectoryStore(scratch / "archive")
    ensure_archive(store)
    return store


def timed(store: DirectoryStore, url: str) -> str:
    cold, warm = [], []
    gc.set_threshold(GC_THRESHOLD)
    for _ in range(3):
        with serving(store.location) as get:
            for times in (cold, warm):
                started = time.perf_counter()
                get(url)
                times.append(time.perf_counter() - started)
    return f"{statistics.median(cold):.3f} s cold, {statistics.median(warm):.3f} s warm"
