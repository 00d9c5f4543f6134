"""Starting a command under an anchor, and finding and ending what belongs to it."""

from __future__ import annotations

import contextlib
import marshal
import os
import signal
import sys
import time
from collections.abc import Callable, Collection, Mapping, Sequence
from pathlib import Path
from typing import Any

from raykeeper.host.processes import Process, all_processes, descendants_in, observe, send, wait_for_exit

_SCRIPT = Path(__file__).with_name("anchor_main.py")


def start_anchored(
    argv: Sequence[str],
    environment: Mapping[str, str],
    *,
    output: Path,
    exits: Path,
    open_files: tuple[int, int],
    hold: int,
    remember: Callable[[Process], None],
) -> None:
    """The command runs only after `remember` has returned, so no crash can leave it unrecorded.

    The anchor keeps the descriptor `hold` open while it lives. It notes the exit status of each orphan
    in `exits`, and that of the command under its own pid.
    """
    theirs, ours = os.pipe()
    with open(ours, "wb") as pipe:
        held = max(theirs, ours, hold) + 1
        try:
            pid = _spawn_in_own_session(
                [sys.executable, "-I", "-S", str(_SCRIPT)],
                {name: value for name, value in environment.items() if name in ("LD_LIBRARY_PATH", "LANG")},
                [
                    (os.POSIX_SPAWN_DUP2, hold, held),
                    (os.POSIX_SPAWN_DUP2, theirs, 0),
                    (os.POSIX_SPAWN_OPEN, 1, str(output), os.O_WRONLY | os.O_CREAT | os.O_APPEND, 0o600),
                    (os.POSIX_SPAWN_DUP2, 1, 2),
                ],
            )
        finally:
            os.close(theirs)
        if anchor := observe(pid):
            remember(anchor)
        order = {
            "argv": list(argv),
            "environment": dict(environment),
            "exits": str(exits),
            "open_files": open_files,
        }
        pipe.write(marshal.dumps({**order, "hold": [held]}))


def _spawn_in_own_session(argv: list[str], environment: Mapping[str, str], actions: list[Any]) -> int:
    with contextlib.suppress(NotImplementedError):
        return os.posix_spawn(argv[0], argv, environment, file_actions=actions, setsid=True)
    # Conda's Python is built without that flag, so the anchor does it. Until then, our own session
    # would pass for its family.
    pid = os.posix_spawn(argv[0], argv, environment, file_actions=actions)
    while os.getsid(pid) != pid:
        if os.waitpid(pid, os.WNOHANG)[0]:
            raise ChildProcessError(f"{argv[0]} ended before it could start Ray")
        time.sleep(0.005)
    return pid


def is_anchor(arguments: Sequence[str]) -> bool:
    return any(word.endswith(f"/raykeeper/host/{_SCRIPT.name}") for word in arguments[1:4])


def read_exits(exits: Path) -> dict[int, int]:
    """Pid to exit status, which is negative for a signal."""
    with contextlib.suppress(OSError, ValueError):
        lines = exits.read_text().split("\n")[:-1]
        return {int(pid): int(status) for pid, status in map(str.split, lines)}
    return {}


def family_in(table: Sequence[Process], known: Collection[Process]) -> list[Process]:
    """The known processes, all that share a session with one, and their descendants.

    Each anchor leads a session of its own, so this finds the rest even after the anchor was killed.
    """
    sessions = {process.session for process in table if process in known} - {0}
    family = {process: None for process in table if process.session in sessions}
    pids = {process.pid for process in family}
    for root in [process for process in family if process.parent not in pids]:
        family.update(dict.fromkeys(descendants_in(table, root.pid)))
    return [process for process in family if not process.exited]


def kill_family(
    known: Collection[Process], anchors: Collection[Process], seconds: float = 5
) -> list[Process]:
    """Kill until none is left, since any may fork meanwhile. Give those that will not die."""
    deadline = time.monotonic() + seconds
    known = {*known, *anchors}
    while (family := family_in(all_processes(), known)) and time.monotonic() < deadline:
        known |= set(family)
        # Anchors go last, so that nothing is orphaned out of reach.
        victims = [process for process in family if process not in anchors] or family
        for process in victims:
            send(process, signal.SIGKILL)
        wait_for_exit(victims, min(1, seconds))
    return family
