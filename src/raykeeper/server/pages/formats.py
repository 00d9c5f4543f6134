"""Values as the pages show them. Times are in the server's zone, like those of the command line."""

from __future__ import annotations

import time
from datetime import datetime

from raykeeper.server.pages.ansi import uncoloured

_TONES = {
    "good": ("succeeded",),
    "busy": ("live", "running"),
    "warn": ("silent", "pending", "cut off", "warning"),
    "bad": ("failed", "died", "failure"),
}
_UNITS = (("d", 86400), ("h", 3600), ("min", 60), ("s", 1))
_LONGEST_GIST = 160


def clock(seconds: float | None, pattern: str = "%Y-%m-%d %H:%M:%S") -> str:
    try:
        return datetime.fromtimestamp(seconds).astimezone().strftime(pattern) if seconds else ""
    except (ValueError, OverflowError, OSError):
        return ""


def duration(seconds: float, most_units: int = 2) -> str:
    whole = max(0, round(seconds))
    first = next((at for at, (_, length) in enumerate(_UNITS) if whole >= length), len(_UNITS) - 1)
    parts: list[str] = []
    for unit, length in _UNITS[first : first + most_units]:
        count, whole = divmod(whole, length)
        if count or not parts:
            parts.append(f"{count} {unit}")
    return " ".join(parts)


def ago(seconds: float) -> str:
    return f"{duration(time.time() - seconds, most_units=1)} ago" if seconds else ""


def tone(state: str) -> str:
    return next((name for name, states in _TONES.items() if state.lower() in states), "plain")


def gist(message: str) -> str:
    """The line to read first: a traceback's exception, or else the start."""
    lines = [line for line in uncoloured(message).splitlines() if line.strip()] or [""]
    frames = [at for at, line in enumerate(lines) if line.startswith('  File "')]
    after = [line for line in lines[frames[-1] :] if not line.startswith(" ")] if frames else []
    line = (after or lines)[0].strip()
    return line if len(line) <= _LONGEST_GIST else f"{line[:_LONGEST_GIST].rsplit(' ', 1)[0]}…"
