"""`raykeeper grep` beside ripgrep, on the same logs."""

import shutil
import statistics
import subprocess
from pathlib import Path

from benchmarks import corpus
from benchmarks.measuring import RAYKEEPER, Cost, Figures, cost_of
from tests.testbed.tools import Unavailable

_BLOCK = 16 << 20
_RARE = b"2026-01-01 03:00:00,000\tERROR worker.py:9 -- step 4177 failed: connection timed out, pid 77\n"
_SEARCHES = {
    "a literal": ["connection timed out"],
    "a literal, -i": ["-i", "Connection Timed Out"],
    "a regex": ["-E", "(failed|killed):.*pid [0-9]+"],
    "a regex with no text in it": ["-E", "[a-z]{6}[:;][ ][a-z]{10}"],
    "a literal on every fifth line": ["checkpoint"],
    "the same, -i": ["-i", "Checkpoint"],
}


def speed(scratch: Path) -> Figures:
    if not (shutil.which("rg") and shutil.which("zstd")):
        raise Unavailable("it needs ripgrep and zstd")
    block = corpus.text(0, _BLOCK)
    logs = _record(scratch / "large", block, 600 * 10**6, nodes=1)
    subprocess.run(["sh", "-c", "tar -c large/ray | zstd -q3 -o all.tar.zst"], cwd=scratch, check=True)
    subprocess.run(["zstd", "-qr3", "--rm", logs], check=True)
    for what, arguments in _SEARCHES.items():
        theirs = ["-a", *(word for word in arguments if word != "-E")]
        commands = (
            _grep(scratch / "large", *arguments),
            ["sh", "-c", 'zstd -dc "$0" | rg "$@"', scratch / "all.tar.zst", *theirs],
            ["rg", "-z", *theirs, logs],
        )
        lines = {subprocess.check_output(command).count(b"\n") for command in commands}
        if len(lines) != 1:
            raise RuntimeError(f"The three searches for {what} disagree: {lines} lines.")
        ours, piped, each = (cost.wall for cost in _side_by_side(commands))
        yield f"600 MB, {what}", f"{ours:.2f} s: {piped / ours:.2f}x zstd -dc | rg, {each / ours:.2f}x rg -z"
    whole = ["rg", "-az", *_SEARCHES["a literal"], scratch / "all.tar.zst"]
    ours, theirs = _side_by_side([_grep(scratch / "large", *_SEARCHES["a literal"]), whole])
    yield "600 MB, a literal, beside rg -z of one tarball", f"{theirs.wall / ours.wall:.2f}x"

    shutil.rmtree(_record(scratch / "tenfold", block, 600 * 10**6, nodes=10))
    for what, arguments in (("a literal", _SEARCHES["a literal"]), ("-n, many lines", ["-n", "epoch 3 "])):
        one, ten = _side_by_side(
            [_grep(scratch / name, *arguments) for name in ("large", "tenfold")], times=3
        )
        yield (
            f"ten times the bytes, files and nodes, {what}",
            f"{ten.wall / one.wall:.1f}x the time, {one.peak_mib:.0f} to {ten.peak_mib:.0f} MiB",
        )


def _record(root: Path, block: bytes, size: int, nodes: int) -> Path:
    """Each node has `size` bytes: half in 4 logs, as its daemons would, and half in 400 workers' logs."""
    for node in range(nodes):
        shutil.rmtree(root / "ray", ignore_errors=True)
        logs = corpus.log_dir(root / "ray")
        (logs / "raylet.out").write_text(f"(raylet) main.cc:1: Setting node ID node_id={f'{node:02}' * 28}\n")
        for number in range(404):
            length = size // 8 if number < 4 else size // 800
            start = block.index(b"\n", number * 39_000) + 1
            text = block[start : start + length] + block * (length // _BLOCK)
            text = text[: text.rindex(b"\n", 0, length) + 1]
            (logs / corpus.worker_log(node * 1000 + number)).write_bytes(text + _RARE * (number % 10 == 0))
        cost_of(RAYKEEPER, "import", root / "ray", "--archive", root / "archive")
    return root / "ray"


def _grep(root: Path, *arguments: str) -> list[object]:
    return [RAYKEEPER, "grep", "--archive", root / "archive", *arguments]


def _side_by_side(commands: list[list[object]], times: int = 7) -> list[Cost]:
    """Medians of alternating runs, so that a busy machine slows all alike."""
    rounds = [[cost_of(*command) for command in commands] for _ in range(times)]
    return [Cost(*map(statistics.median, zip(*costs, strict=True))) for costs in zip(*rounds, strict=True)]
