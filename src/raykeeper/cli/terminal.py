"""Writing to a terminal."""

from __future__ import annotations

import contextlib
import sys

from raykeeper.host.escapes import TerminalFilter, one_line, plain

__all__ = ["TerminalFilter", "one_line", "plain", "say"]


def say(message: str) -> None:
    """Talk to the user on standard error. A closed standard error never stops the work."""
    with contextlib.suppress(OSError, ValueError):
        sys.stderr.write(f"raykeeper: {plain(message)}\n")
        sys.stderr.flush()
