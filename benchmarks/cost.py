"""What a node asks of a bucket, counted beside real Ray for a few minutes and scaled to a day."""

import contextlib
import os
import subprocess
import sys
import time
from collections import Counter
from collections.abc import Iterator
from pathlib import Path

import psutil

from benchmarks.measuring import RAYKEEPER, Figures, running
from raykeeper.archive.catalog import list_runs
from raykeeper.archive.reader import ArchiveReader
from raykeeper.archive.stores.location import open_store
from raykeeper.archive.stores.protocol import Store
from tests.testbed.minio import LoopbackMinio
from tests.testbed.store_proxy import Faults, StoreProxy, Traffic
from tests.testbed.waiting import wait_until

# S3 Standard in us-east-1, in dollars. Deletes are free.
_PRICES = {"PUT": 0.005 / 1000, "LIST": 0.005 / 1000, "multipart": 0.005 / 1000, "GET": 0.0004 / 1000}
_INTERVALS = (4, 15)
# Seconds to settle, and to count. A node counts as idle after 90 s, and then writes every few minutes.
_IDLE, _BUSY = (150, 420), (30, 120)
_RAY = str(Path(sys.executable).with_name("ray"))
_NODES = {
    "head": ["--head", "--port=6379"],
    "worker": ["--address=127.0.0.1:6379", "--dashboard-agent-listen-port=0"],
}
_WORK = """
import random, time, ray
ray.init(address="127.0.0.1:6379", log_to_driver=False)

@ray.remote(num_cpus=0.5)
def work(step):
    for batch in range(10):
        print(f"{time.time():.3f} INFO trainer.py:88 -- step {step} batch {batch} loss {random.random():.6f}")
    time.sleep(0.1)

for step in range(10**9):
    ray.get([work.options(resources={node: 1}).remote(step) for node in ("head", "worker")])
    print("step", step, flush=True)
"""


def per_node_day(scratch: Path) -> Figures:
    """Each node has a collector for each interval, and each collector a proxy and an archive of its own."""
    with contextlib.ExitStack() as stack:
        minio = LoopbackMinio(scratch)
        stack.callback(minio.stop)
        minio.start()
        os.environ.update(minio.env)
        subprocess.run([_RAY, "get-auth-token", "--generate"], check=True, capture_output=True)
        watched: dict[tuple[str, int], tuple[StoreProxy, Store]] = {}
        for node, options in _NODES.items():
            small = ["--num-cpus=1", "--object-store-memory=100000000", f'--resources={{"{node}": 1}}']
            start = [_RAY, "start", "--block", f"--temp-dir={scratch / node}", *options, *small]
            stack.enter_context(_started(start, scratch / f"{node}.out", "Ray runtime started"))
            for interval in _INTERVALS:
                proxy, url = stack.enter_context(StoreProxy(minio)), minio.url(f"{node}-{interval}")
                collect = ["collect", "--temp-dir", scratch / node, "--archive", url]
                endpoint = f"AWS_ENDPOINT_URL={proxy.env['AWS_ENDPOINT_URL']}"
                stack.enter_context(
                    running("env", endpoint, RAYKEEPER, *collect, "--flush-interval", interval)
                )
                watched[node, interval] = proxy, open_store(url)
        yield from _measure("idle", watched, *_IDLE)
        with _started([sys.executable, "-c", _WORK], scratch / "driver.out", "step 0"):
            yield from _measure("busy", watched, *_BUSY)
            for proxy, _ in watched.values():
                proxy.faults = Faults(refuse=1.0)
            yield from _measure("503 to a busy", watched, *_BUSY)


def _measure(
    load: str, watched: dict[tuple[str, int], tuple[StoreProxy, Store]], settling: int, window: int
) -> Figures:
    time.sleep(settling)
    began = time.time()
    for proxy, _ in watched.values():
        proxy.take_traffic()
    time.sleep(window)
    counted = {key: proxy.take_traffic() for key, (proxy, _) in watched.items()}
    for (node, interval), traffic in counted.items():
        yield f"{load} {node}, --flush-interval {interval}", _a_day_of(traffic, window)
    for node in _NODES:
        changes = _changes(watched[node, _INTERVALS[0]][1], began).most_common(6)
        yield f"{load} {node}: flushes that had news of", ", ".join(f"{name[:30]} {n}" for name, n in changes)


def _a_day_of(traffic: Traffic, window: int) -> str:
    if not traffic.requests["PUT"]:
        raise RuntimeError("a collector stored nothing")
    scale = 86_400 / window
    requests = ", ".join(f"{count * scale:,.0f} {kind}" for kind, count in sorted(traffic.requests.items()))
    up, down = (sizes.total() * scale / 1e6 for sizes in (traffic.uploaded, traffic.downloaded))
    dollars = sum(price * traffic.requests[kind] * scale for kind, price in _PRICES.items())
    return f"{requests}; {up:.1f} MB up, {down:.1f} MB down; ${dollars:.4f} a day"


def _changes(store: Store, since: float) -> Counter[str]:
    (run,) = list_runs(store)
    reader = ArchiveReader(store, run, store.folders(run.segments))
    return Counter(
        name
        for (_, name), generations in reader.generations.items()
        for generation in generations
        for extent in generation.extents
        for _, milliseconds in extent.piece.marks
        if milliseconds >= since * 1000
    )


@contextlib.contextmanager
def _started(argv: list[str], output: Path, sign: str) -> Iterator[None]:
    with output.open("wb") as file:
        process = psutil.Popen(argv, stdout=file, stderr=file, env={**os.environ, "PYTHONUNBUFFERED": "1"})
    try:
        wait_until(lambda: sign in output.read_text() or process.poll() is not None, 120, repr(sign))
        if process.poll() is not None:
            raise RuntimeError(f"{argv[0]} ended:\n{output.read_text()}")
        yield
    finally:
        for member in [*process.children(recursive=True), process] if process.poll() is None else []:
            with contextlib.suppress(psutil.NoSuchProcess):
                member.kill()
        process.wait()
