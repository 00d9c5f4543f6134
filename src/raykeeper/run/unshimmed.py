"""Watches for what has slipped past the shim: a new cluster, or a `ray stop` that would reach others.

Such a `ray stop` spends several tenths of a second importing Ray before it signals anything.
"""

from __future__ import annotations

import contextlib
import os
import signal
import subprocess
import time
from collections.abc import Callable
from pathlib import Path

import psutil

from raykeeper.host import processes
from raykeeper.host.processes import Process
from raykeeper.raycompat.logs.layout import starter_of
from raykeeper.raycompat.process.environment import loads_the_shim, path_with_shim
from raykeeper.raycompat.process.recognition import GCS_PROGRAM, RAYLET_PROGRAM, ray_stop_arguments
from raykeeper.raycompat.process.running import parse_daemon
from raykeeper.run.command import SHELLS

_POLL_SECONDS = 0.1
_YOUNG_SECONDS = 5  # A launcher such as `uv run` may take a while to become the program.
_ENDED = (
    "`ray stop` would have stopped a Ray that the command did not start, so only the command's own was "
    "stopped, and `ray stop` was killed. To let it finish, pass your whole environment on to it, "
    "and add to PYTHONPATH rather than replacing it."
)


def other_rays() -> list[Process]:
    """The daemons that a bare `ray stop` would reach, and the command has not started."""
    commands = {process for process in processes.descendants() if process.session != os.getpid()}
    found = []
    for process in processes.all_processes():
        if process.name in (GCS_PROGRAM, RAYLET_PROGRAM) and not process.exited and process not in commands:
            with contextlib.suppress(OSError):
                os.kill(process.pid, 0)
                found.append(process)
    return found


def watch_descendants(
    socket: Path, on_cluster: Callable[[Process, Path], None] | None, say: Callable[[str], None]
) -> None:
    """Never returns. `on_cluster` is given the GCS and the session dir of each that the command begins.

    It looks only at new processes and at shells, either of which may yet become something else.
    """
    seen: set[str] = set()
    watched: dict[int, float] = {}
    while True:
        now, names = time.monotonic(), set(os.listdir("/proc"))
        watched |= {int(name): now for name in names - seen if name.isdigit() and _is_descendant(int(name))}
        seen = names
        for pid, since in list(watched.items()):
            process = processes.observe(pid)
            if process is None or (now - since > _YOUNG_SECONDS and process.name not in SHELLS):
                del watched[pid]
            elif process.name == GCS_PROGRAM and on_cluster:
                daemon = parse_daemon(pid, processes.arguments_of(pid))
                # Not a session that it has only taken up again, as a head with Redis does.
                if daemon and starter_of(daemon.log_dir.parent.name) == str(process.parent):
                    del watched[pid]
                    on_cluster(process, daemon.log_dir.parent)
            elif arguments := ray_stop_arguments(processes.arguments_of(pid)):
                del watched[pid]
                with contextlib.suppress(psutil.Error):
                    _intercept(process, arguments, socket, say)
        time.sleep(_POLL_SECONDS)


def _is_descendant(pid: int) -> bool:
    while (process := processes.observe(pid)) and process.parent != os.getpid():
        pid = process.parent
    return process is not None


def _intercept(process: Process, arguments: list[str], socket: Path, say: Callable[[str], None]) -> None:
    if not other_rays():
        return
    original = psutil.Process(process.pid)
    command, environ, cwd = original.cmdline(), original.environ(), original.cwd()
    processes.send(process, signal.SIGSTOP)
    with contextlib.suppress(OSError):
        if loads_the_shim(command, environ):
            processes.send(process, signal.SIGCONT)
            return
    environ |= {"PYTHONPATH": path_with_shim(environ), "RAYKEEPER_RUN": str(socket)}
    with contextlib.suppress(OSError):
        subprocess.run(arguments, env=environ, cwd=cwd, stdin=subprocess.DEVNULL, capture_output=True)
    say(_ENDED)
    processes.send(process, signal.SIGKILL)
