"""Which of Ray's daemons run: by their command lines, or by their files where those are hidden."""

from __future__ import annotations

import contextlib
import os
import re
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path

from raykeeper.host.files import tail_of
from raykeeper.host.processes import arguments_of
from raykeeper.raycompat.logs.layout import parse_log_name

_DAEMONS = ("raylet", "gcs_server")

# A live raylet rewrites debug_state.txt every 10 s.
_PULSE = 15.0
_TAIL = 64 << 10
_SHUTTING_DOWN = re.compile(rb"Raylet graceful shutdown triggered|Raylet received SIGTERM, shutting down")


@dataclass(frozen=True)
class RunningDaemon:
    """One of Ray's daemons that is running on this machine."""

    pid: int
    program: str
    log_dir: Path
    executable: Path


def parse_daemon(pid: int, arguments: Sequence[str]) -> RunningDaemon | None:
    program = os.path.basename(arguments[0]) if arguments else ""
    log_dirs = [argument.partition("=")[2] for argument in arguments if argument.startswith("--log_dir=")]
    if program not in _DAEMONS or not log_dirs or not os.path.isabs(log_dirs[0]):
        return None
    return RunningDaemon(pid, program, Path(log_dirs[0]), Path(arguments[0]))


def running_daemons() -> list[RunningDaemon]:
    """Read /proc directly: this runs every few seconds on hosts with thousands of processes."""
    me = os.getuid()
    found = []
    for name in os.listdir("/proc"):
        if not name.isdigit():
            continue
        with contextlib.suppress(OSError):
            if os.stat(f"/proc/{name}").st_uid != me:
                continue
            # Reading a command line can block on a process that is stuck. A link to its program cannot.
            if os.path.basename(os.readlink(f"/proc/{name}/exe")).removesuffix(" (deleted)") in _DAEMONS:
                daemon = parse_daemon(int(name), arguments_of(int(name)))
                found += [daemon] if daemon else []
    return found


def starts_a_worker(arguments: Sequence[str]) -> bool:
    """True of a Python worker until it takes its title, and of a launcher around it, such as `uv run`."""
    return any(word.endswith("/workers/default_worker.py") for word in arguments)


def versions_of(daemon: RunningDaemon) -> dict[str, str]:
    """The Ray and Python that a daemon belongs to, from where it is installed."""
    versions = {}
    if python := re.search(r"/python(\d\.\d+)t?/", str(daemon.executable)):
        versions["python_version"] = python[1]
    for folder in daemon.executable.parents:
        if folder.name in ("site-packages", "dist-packages"):
            with contextlib.suppress(OSError):
                for record in folder.glob("ray-[0-9]*.dist-info"):
                    versions["ray_version"] = record.name.removeprefix("ray-").removesuffix(".dist-info")
    return versions


def may_still_run(log_dir: Path, now: float) -> bool:
    """A raylet has given a sign of life just now, and the last one to write has not said that it ends."""
    try:
        if not any(now - path.lstat().st_mtime < _PULSE for path in log_dir.glob("debug_state*.txt")):
            return False
        logs = [path for path in log_dir.glob("raylet*.out") if parse_log_name(path.name).kind == "raylet"]
        if not logs:
            return False
        newest = max(logs, key=lambda path: path.lstat().st_mtime)
        descriptor = os.open(newest, os.O_RDONLY | os.O_NOFOLLOW | os.O_NONBLOCK)
        try:
            return not _SHUTTING_DOWN.search(tail_of(descriptor, _TAIL))
        finally:
            os.close(descriptor)
    except OSError:
        return False
