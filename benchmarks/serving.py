"""What `serve` costs: its memory under many large downloads, and the gateway's toll."""

import contextlib
import statistics
import time
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

from benchmarks import corpus
from benchmarks.measuring import RAYKEEPER, Figures, cost_of, mib
from tests.server.live_double import LiveDouble
from tests.server.serving import Server, serving

_CLIENTS = 20
_ROUTES = {"a file": "/api/v0/logs/file?submission_id=large&lines=-1", "a job's log": "/api/jobs/large/logs"}


def downloads(scratch: Path) -> Figures:
    corpus.write_large(corpus.log_dir(scratch / "ray") / "job-driver-large.log", 10**9)
    cost_of(RAYKEEPER, "import", scratch / "ray", "--archive", scratch / "archive")
    for what, path in _ROUTES.items():
        with serving(scratch / "archive", scratch / "said") as server, ThreadPoolExecutor(_CLIENTS) as pool:
            started = time.perf_counter()
            sizes = list(pool.map(_download, [server] * _CLIENTS, [path] * _CLIENTS))
            speed = sum(sizes) / 1e6 / (time.perf_counter() - started)
            if min(sizes) < 10**9:
                raise RuntimeError(f"a download ended after {min(sizes)} bytes")
            peak = mib(f"/proc/{server.process.pid}/status", "VmHWM")
            yield (
                f"{_CLIENTS} clients download 1 GB each as {what}",
                f"{peak:.0f} MiB at most, {speed:.0f} MB/s",
            )


def gateway(scratch: Path) -> Figures:
    with contextlib.ExitStack() as stack:
        live = stack.enter_context(LiveDouble().running())
        server = stack.enter_context(serving(scratch / "none", scratch / "said", "--live", live.url))
        added = _latency(server) - _latency(Server(None, live.url, None))
        yield "added to a request that passes through", f"{added * 1000:.1f} ms"
        yield "memory, with no run open", f"{mib(f'/proc/{server.process.pid}/status', 'VmRSS'):.0f} MiB"


def _download(server: Server, path: str) -> int:
    with server.open(path) as response:
        return sum(map(len, iter(lambda: response.read(1 << 20), b"")))


def _latency(server: Server) -> float:
    def once() -> float:
        started = time.perf_counter()
        server.get("/api/version")
        return time.perf_counter() - started

    return statistics.median(once() for _ in range(300))
