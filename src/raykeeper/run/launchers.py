"""Whether a script that looks for a cluster would start one itself, and so must be told of none."""

from __future__ import annotations

import contextlib
import os
import re
from collections.abc import Iterator
from pathlib import Path

from raykeeper.host.processes import Process, arguments_of, observe
from raykeeper.raycompat.process.recognition import has_ray_start

_LONGEST_SCRIPT = 1 << 20
_SOURCED = re.compile(r"(?m)^\s*(?:\.|source)\s.*?([\w.-]+)[\"']?\s*$")
_SCRIPTS = re.compile(r"(?<![\w.$-])[\w./-]{1,200}\.(?:sh|bash|py)\b")
_MOST_HELPERS = 50


def is_below_a_launcher(process: Process) -> bool:
    """Whether a script between this process and that descendant, or one that it names, has a `ray start`."""
    while process.parent != os.getpid() and (parent := observe(process.parent)):
        process = parent
        if any(map(has_ray_start, _texts_of(parent.pid))):
            return True
    return False


def _texts_of(pid: int) -> Iterator[str]:
    arguments = arguments_of(pid)[1:]
    yield from arguments
    # It may have changed directory since, but a shell keeps its script open.
    held = [Path(f"/proc/{pid}/fd/{fd}").resolve() for fd in (10, 11, 12, 255)]
    for script in [*held, *(Path(f"/proc/{pid}/cwd", word) for word in arguments[:3])]:
        yield (text := _read(script))
        for name in (*_SOURCED.findall(text), *_SCRIPTS.findall(text))[:_MOST_HELPERS]:
            # What began with a variable, as "$HERE/lib/up.sh" does, is taken to be relative.
            yield from (
                _read(Path(folder, name.lstrip("/"))) for folder in (script.parent, f"/proc/{pid}/cwd", "/")
            )


def _read(path: Path) -> str:
    with contextlib.suppress(OSError, ValueError):
        if path.is_file():
            with path.open(errors="replace") as text:
                return text.read(_LONGEST_SCRIPT)
    return ""
