"""How long a person waits for the command line."""

import sys
from pathlib import Path

from benchmarks import corpus
from benchmarks.measuring import RAYKEEPER, Figures, cost_of, median_wall


def latency(scratch: Path) -> Figures:
    bare = median_wall(sys.executable, "-c", "pass")
    yield "python -c pass", f"{bare:.3f} s"
    seconds = median_wall(RAYKEEPER, "--help")
    yield "raykeeper --help", f"{seconds:.3f} s, {seconds / bare:.1f}x"

    corpus.write_large(corpus.log_dir(scratch / "ray") / "job-driver-large.log", 10**9)
    cost_of(RAYKEEPER, "import", scratch / "ray", "--archive", scratch / "archive")
    seconds = median_wall(RAYKEEPER, "logs", "large", "--tail", "100", "--archive", scratch / "archive")
    yield "raykeeper logs --tail 100, of a 1 GB file", f"{seconds:.3f} s, {seconds / bare:.1f}x"
