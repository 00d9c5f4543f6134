"""Writing to a terminal: messages, last words, and the progress of long work."""

from __future__ import annotations

import contextlib
import errno
import os
import sys
import time

from raykeeper.host.escapes import one_line, plain

_REDRAW, _NEW_LINE = 0.1, 3.0


def say(message: str) -> None:
    """Talk to the user on standard error. A closed standard error never stops the work."""
    with contextlib.suppress(OSError, ValueError):
        sys.stderr.write(f"raykeeper: {plain(message)}\n")
        sys.stderr.flush()


def encoded(text: str) -> bytes:
    """For standard output. What its encoding lacks is spelled out."""
    return text.encode(sys.stdout.encoding, "backslashreplace")


def finish_output() -> OSError | None:
    """Flush it, or else drop it: at exit Python would fail again, with a message and a status of its own."""
    try:
        sys.stdout.flush()
    except OSError as error:
        os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())
        return error
    return None


def say_why(error: Exception) -> None:
    """A command's last words, after whatever it has printed."""
    finish_output()
    if not isinstance(error, OSError):
        say(str(error))
    elif error.errno in (errno.ENOSPC, errno.EDQUOT):
        where = error.filename or "the output, or a temporary file"
        say(f"Cannot write {where}: {error.strerror}. Free some space, or choose another disk.")
    else:
        say(f"{error.filename or 'A system call failed'}: {error.strerror or error}")


class ProgressLine:
    """One line that is redrawn on a terminal. Elsewhere, a new line now and then. Use it in a `with`."""

    def __init__(self, *, after: float = 1.0) -> None:
        self._is_terminal = bool(sys.stderr and sys.stderr.isatty())
        self._next = time.monotonic() + after
        self._width = 0

    def __enter__(self) -> ProgressLine:
        return self

    def __exit__(self, *_: object) -> None:
        if self._width:
            self._draw("")

    def show(self, text: str) -> None:
        if time.monotonic() < self._next:
            return
        self._next = time.monotonic() + (_REDRAW if self._is_terminal else _NEW_LINE)
        if self._is_terminal:
            self._draw(f"raykeeper: {one_line(text)}")
        else:
            say(text)

    def _draw(self, line: str) -> None:
        with contextlib.suppress(OSError):
            # A line that wraps cannot be drawn over.
            line = line[: (os.get_terminal_size(sys.stderr.fileno()).columns or 80) - 1]
            sys.stderr.write(f"\r{line:<{self._width}}\r")
            sys.stderr.flush()
        self._width = len(line)
