"""Crashes a Ray worker, lets Ray's temp dir be removed, and then reads that worker's log from the archive."""

import re
import shlex
import subprocess
import sys
import tempfile
from pathlib import Path

EXAMPLE = Path(__file__).with_name("crashing_worker.py")


def raykeeper(command: str, *arguments: str, archive: str, show: bool = True) -> str:
    argv = [sys.executable, "-m", "raykeeper", command, "--archive", archive, *arguments]
    if show:
        shown = [Path(word).name if word in (sys.executable, str(EXAMPLE)) else word for word in arguments]
        print(f"\n$ raykeeper {shlex.join([command, *shown])}", flush=True)
    lines = []
    with subprocess.Popen(argv, stdout=subprocess.PIPE, stderr=subprocess.STDOUT, text=True) as process:
        for line in process.stdout or ():
            lines.append(line)
            if show:
                print(line, end="", flush=True)
    return "".join(lines)


def main(archive: str) -> None:
    small = ["--num-cpus", "1", "--object-store-memory", "100000000"]
    raykeeper("run", *small, "--", sys.executable, str(EXAMPLE), archive=archive)

    raylet_log = raykeeper("logs", "--file", "raylet.out", archive=archive, show=False)
    events = raykeeper("logs", "--file", "event_RAYLET.log", archive=archive, show=False)
    temp_dir = re.search(r"(/\S+)/session_\d", raylet_log)
    worker = re.search(r"Worker ID: (\w+)", events)
    if not temp_dir or not worker:
        sys.exit("\nThe demo failed: no worker crashed. The output above says why.")
    if Path(temp_dir[1]).exists():
        sys.exit(f"\nThe demo failed: {temp_dir[1]} is still there.")
    print(f"\nRay says that worker {worker[1][:12]} died. Its temp dir {temp_dir[1]} is gone, logs and all.")

    raykeeper("ls", archive=archive)
    if "Segmentation fault" not in raykeeper("logs", worker[1][:12], archive=archive):
        sys.exit("\nThe demo failed: the crash is not in the worker's log.")
    if "native-crash" not in raykeeper("why", archive=archive):
        sys.exit("\nThe demo failed: `why` did not name the crash.")


if __name__ == "__main__":
    with tempfile.TemporaryDirectory(prefix="raykeeper-demo-") as scratch:
        main(scratch)
