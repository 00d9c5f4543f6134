"""How long a person waits for the command line."""

import json
import os
import subprocess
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


def verdict(scratch: Path) -> Figures:
    """A real crash, then the same with 1 GB before the last lines of each of ten of its logs."""
    example = Path(__file__).parents[1] / "examples" / "crashing_worker.py"
    small, large = (["--archive", str(scratch / name)] for name in ("small", "large"))
    subprocess.run([RAYKEEPER, "run", *small, "--", sys.executable, example], capture_output=True)
    cost_of(RAYKEEPER, "export", "last", scratch / "tree", *small)
    (logs,) = (scratch / "tree").glob("*/session_*/logs")
    patterns = ("raylet.out", "gcs_server.out", "*.err", "*.log")
    for path in [path for pattern in patterns for path in sorted(logs.glob(pattern), reverse=True)][:10]:
        own, times = path.read_bytes(), path.stat()
        corpus.write_large(path, 10**9, first=own)
        with path.open("ab") as file:
            file.write(own)
        os.utime(path, (times.st_atime, times.st_mtime))
    gigabytes = sum(path.stat().st_size for path in logs.iterdir()) / 1e9
    cost_of(RAYKEEPER, "import", logs.parent, *large)
    for what, archive in (
        ("a crashed worker's run", small),
        (f"that with {gigabytes:.0f} GB of logs", large),
    ):
        found = json.loads(subprocess.check_output([RAYKEEPER, "why", "--json", *archive]))["findings"]
        yield (
            f"raykeeper why, of {what}",
            f"{median_wall(RAYKEEPER, 'why', *archive):.2f} s: {found[0]['cause']}",
        )
