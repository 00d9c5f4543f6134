"""A process that kills Ray if this one dies without having stopped it."""

from __future__ import annotations

import contextlib
import os
from collections.abc import Iterable
from pathlib import Path

# Its input ends when this process has died. It is a shell so that it is tiny and `pkill raykeeper` misses it.
_SCRIPT = (
    'trap "" HUP INT TERM; while read line; do groups=$line; done; rm -f -- "$1"; kill -s KILL -- $groups 0'
)


class Guard:
    """Leads a process group. It kills that and those of `cover`, and removes the file `secret`."""

    def __init__(self, secret: Path) -> None:
        self._covered = ""
        watched, self._lifeline = os.pipe()
        silent = [(os.POSIX_SPAWN_OPEN, fd, os.devnull, os.O_WRONLY, 0) for fd in (1, 2)]
        try:
            self.pid = os.posix_spawn(
                "/bin/sh",
                ["sh", "-c", _SCRIPT, "guard", str(secret)],
                {"PATH": os.pathsep.join([os.defpath, *os.get_exec_path()])},
                file_actions=[(os.POSIX_SPAWN_DUP2, watched, 0), *silent],
                setpgroup=0,
            )
        finally:
            os.close(watched)

    def cover(self, groups: Iterable[int]) -> None:
        """These replace the earlier ones. Leave out a group that has ended: its id may go to a stranger."""
        if (line := " ".join(f"-{group}" for group in groups)) != self._covered:
            self._covered = line
            with contextlib.suppress(OSError):
                os.write(self._lifeline, f"{line}\n".encode())

    def close(self) -> None:
        """Call it once the guard has been killed."""
        os.close(self._lifeline)
