"""Seeded logs in the style of Ray's, which zstd -3 shrinks about tenfold, as it does real ones."""

import random
import time
from pathlib import Path

SESSION = "session_2026-01-01_00-00-00_000000_1"
_STATS = "\tNodeManagerService.grpc_server.{name} - {n} total (0 active), Execution time: mean = 0.0{d}ms, total = {n}.00ms, Queueing time: mean = 0.00ms, max = -0.00ms, min = 9223372036854.78ms, total = 0.00ms\n"  # noqa: E501
_LINES = (
    "[2026-01-01 {t} I 317 317] (raylet) worker_pool.cc:564: Started worker with pid {n} worker_id={id}\n",
    "2026-01-01 {t}\tINFO trainer.py:88 -- epoch {d} step {n} finished, checkpoint is up to date\n",
    '2026-01-01 {t}\tINFO web_log.py:229 -- 10.0.0.{d} "GET /api/jobs/ HTTP/1.1" 200 {n} "-" "aiohttp"\n',
    _STATS,
    _STATS,
)
_NAMES = ("RequestWorkerLease", "ReturnWorkerLease", "GetResourceLoad", "ReportWorkerBacklog")


def text(seed: int, size: int) -> bytes:
    generator = random.Random(seed)
    ids = [generator.randbytes(28).hex() for _ in range(200)]
    lines, length, clock = [], 0, 0
    while length < size:
        clock += generator.randrange(40)
        line = generator.choice(_LINES).format(
            t=f"{time.strftime('%H:%M:%S', time.gmtime(clock // 1000))},{clock % 1000:03d}",
            n=generator.randrange(10_000),
            d=generator.randrange(10),
            id=generator.choice(ids),
            name=generator.choice(_NAMES),
        )
        lines.append(line)
        length += len(line)
    return "".join(lines).encode()


def log_dir(temp_dir: Path) -> Path:
    logs = temp_dir / SESSION / "logs"
    logs.mkdir(parents=True)
    return logs


def worker_log(number: int) -> str:
    return f"worker-{random.Random(number).randbytes(28).hex()}-02000000-{number}.out"


def write_large(path: Path, size: int, first: bytes = b"") -> None:
    """The block repeats, but too far apart for zstd to notice."""
    block = text(0, 16 << 20)
    with path.open("wb") as file:
        file.write(first)
        for _ in range(-(-size // len(block))):
            file.write(block)
