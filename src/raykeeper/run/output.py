"""Copies the command's output to where the user sent it, and to log files for the collector."""

from __future__ import annotations

import contextlib
import errno
import fcntl
import os
import select
import termios
import threading
from collections import deque
from collections.abc import Callable, Sequence
from itertools import pairwise
from pathlib import Path

from raykeeper.raycompat.logs.layout import COMMAND_BACKUPS

LARGEST_LOG = 64 << 20
_CHUNK = 1 << 16
# More than a pipe can hold. It bounds the last read if a writer could not be killed.
_LAST_CHUNKS = 64
_OUTPUT_FLAGS = 1


class OutputLog:
    """The log of one of the command's streams. A full disk costs lines of the log, never the command."""

    def __init__(self, path: Path, say: Callable[[str], None]) -> None:
        self._path = path
        self._say = say
        self._fd: int | None = None
        self._unreported = 0
        self.lost = 0
        self.append(b"")

    def append(self, data: bytes) -> None:
        try:
            if data and self._fd is not None:
                data = self._rotate_if_full(self._fd, data)
            if self._fd is None:
                self._fd = os.open(self._path, os.O_WRONLY | os.O_CREAT | os.O_APPEND, 0o644)
            if self._unreported:
                note = f"\n[raykeeper: {self._unreported} bytes of output could not be recorded here]\n"
                os.write(self._fd, note.encode())
                self._unreported = 0
            while data:
                data = data[os.write(self._fd, data) :]
        except OSError as error:
            if data and not self.lost:
                self._say(
                    f"Cannot write {self._path}: {error.strerror}. "
                    "The command runs on, but its output is not recorded until that is fixed."
                )
            self.lost += len(data)
            self._unreported += len(data)

    def _rotate_if_full(self, fd: int, data: bytes) -> bytes:
        """Give what goes into the next file. The collector removes a rotated one once it is stored."""
        status, line_end = os.fstat(fd), data.find(b"\n") + 1
        # One that the command has removed is still being recorded, and has no name to rotate.
        if status.st_size < (LARGEST_LOG if line_end else 2 * LARGEST_LOG) or not status.st_nlink:
            return data
        written = os.write(fd, data[:line_end])
        names = [str(self._path), *(f"{self._path}.{rank + 1}" for rank in range(COMMAND_BACKUPS))]
        for newer, older in reversed(list(pairwise(names))):
            with contextlib.suppress(OSError):
                os.replace(newer, older)
        self._fd = None
        os.close(fd)
        return data[written:]

    def close(self) -> None:
        self.append(b"")
        if self._fd is not None:
            with contextlib.suppress(OSError):
                os.close(self._fd)
            self._fd = None


class OutputStream:
    """A stand-in for one of our output descriptors: a terminal if that is one, else a pipe."""

    def __init__(self, destination: int) -> None:
        self.destination = destination
        self.source, self.command_end = _terminal_like(destination) or os.pipe()
        self.is_open = True
        os.set_blocking(self.source, False)
        self.copy_window_size()

    def copy_window_size(self) -> bool:
        """Return whether it changed."""
        with contextlib.suppress(OSError):
            size = fcntl.ioctl(self.destination, termios.TIOCGWINSZ, bytes(8))
            if self.is_open and size != fcntl.ioctl(self.source, termios.TIOCGWINSZ, bytes(8)):
                fcntl.ioctl(self.source, termios.TIOCSWINSZ, size)
                return True
        return False

    def read(self) -> bytes:
        """What is there now. At the end of the stream this closes it."""
        if not self.is_open:
            return b""
        try:
            data = os.read(self.source, _CHUNK)
        except BlockingIOError:
            return b""
        except OSError:  # A terminal's way to say that the last writer has gone.
            data = b""
        if not data:
            self.close()
        return data

    def close(self) -> None:
        if self.is_open:
            self.is_open = False
            os.close(self.source)


class StreamCopier:
    """One thread that serves the streams of one destination, in the order that it finds their output.

    A slow reader holds the command up, as it would without us, but cannot hold up `finish`.
    """

    def __init__(self, logs: dict[OutputStream, OutputLog], say: Callable[[str], None]) -> None:
        self._logs = logs
        self._say = say
        self._lock = threading.Lock()
        self._undelivered: deque[tuple[OutputStream, bytes]] = deque()
        self._broken: set[OutputStream] = set()
        self.has_lost_output = False  # The command was told that it had written what we could not.
        self._finished = False
        self._woken, self._wake = os.pipe()
        self._thread = threading.Thread(target=self._run, name="relay", daemon=True)
        self._thread.start()

    def finish(self) -> None:
        """Log what the command has left in the streams, and read no more."""
        with self._lock:
            for stream, log in self._logs.items():
                self._take_rest(stream)
                log.close()
            self._finished = True
        os.close(self._wake)

    def wait_until_delivered(self, seconds: float) -> bool:
        self._thread.join(seconds)
        return not self._thread.is_alive()

    def _run(self) -> None:
        while not self._finished or self._undelivered:
            poller = select.poll()
            for fd in (self._woken, *(stream.source for stream in self._logs if stream.is_open)):
                poller.register(fd, select.POLLIN)
            poller.poll()
            with self._lock:
                if not self._finished:
                    for stream in self._logs:
                        self._take(stream)
            while self._undelivered:
                self._deliver(*self._undelivered.popleft())

    def _take(self, stream: OutputStream) -> bool:
        if data := stream.read():
            self._logs[stream].append(data)
            self._undelivered.append((stream, data))
        return bool(data)

    def _take_rest(self, stream: OutputStream) -> None:
        for _ in range(_LAST_CHUNKS):
            if not self._take(stream):
                break

    def _deliver(self, stream: OutputStream, data: bytes) -> None:
        if stream in self._broken:
            return
        try:
            _write_all(stream.destination, data)
        except OSError as error:
            if error.errno not in (errno.EPIPE, errno.EIO):
                self.has_lost_output = True
                self._say(f"Cannot pass on the command's output: {error.strerror}.")
            self._broken.add(stream)
            with self._lock:
                # The command's next write fails, as it would have without us.
                self._take(stream)
                stream.close()


def group_by_destination(streams: Sequence[OutputStream]) -> list[list[OutputStream]]:
    """Streams that meet again, as under 2>&1, share a relay so that their lines stay nearly in order."""
    groups: dict[tuple[int, int], list[OutputStream]] = {}
    for stream in streams:
        status = os.fstat(stream.destination)
        groups.setdefault((status.st_dev, status.st_ino), []).append(stream)
    return list(groups.values())


def _terminal_like(destination: int) -> tuple[int, int] | None:
    try:
        modes = termios.tcgetattr(destination)
        master, slave = os.openpty()
    except (termios.error, OSError):
        return None
    # The real terminal turns "\n" into "\r\n". Ours must not, or the log would differ from what was written.
    modes[_OUTPUT_FLAGS] &= ~termios.OPOST
    termios.tcsetattr(slave, termios.TCSANOW, modes)
    return master, slave


def _write_all(fd: int, data: bytes) -> None:
    while data:
        try:
            data = data[os.write(fd, data) :]
        except BlockingIOError:  # Whoever shares the descriptor has made it non-blocking.
            select.select([], [fd], [])
