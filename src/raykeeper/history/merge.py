"""Several logs as one, in order of time. No line is left out, and none passes another of its own log.

The archive gives a log by the frame, and a frame is too large to hold for each log and too costly to
fetch again for each page. So what has been fetched and is not yet due waits in a temporary file.
"""

from __future__ import annotations

import bisect
import contextlib
import heapq
import io
import itertools
import tempfile
from collections.abc import Generator, Iterator, Sequence
from dataclasses import dataclass
from operator import itemgetter

from raykeeper.archive.generations import Generation
from raykeeper.archive.records import MAX_FRAME
from raykeeper.errors import DamageError, RaykeeperError
from raykeeper.history.line_times import LineClock, NodeTimeZones
from raykeeper.history.logdir import LogDirectory
from raykeeper.history.logfile import LogFile
from raykeeper.history.state.run_state import TaskLog

_WINDOW = MAX_FRAME
_PAGE = 8 << 10
_LONGEST_LINE = 64 << 10
_LATEST_MS = 10**14
_SPOOL_IN_MEMORY = 16 << 20


@dataclass(frozen=True)
class LogPart:
    """Some of a log: (generation, start, end) for each range, in order."""

    log: LogFile
    ranges: list[tuple[Generation, int, int]]

    @classmethod
    def of_log(cls, log: LogFile, tail: int | None = None) -> LogPart:
        starts = log.starts(tail)
        return cls(log, [(one, start, one.size) for one, start in zip(log.generations, starts, strict=True)])

    @classmethod
    def of_task(cls, task: TaskLog, tail: int | None = None) -> LogPart:
        start = max(task.start, task.log.starts(tail, end=task.end)[0])
        return cls(task.log, [(task.log.generations[0], start, task.end)])

    @property
    def size(self) -> int:
        return sum(max(0, end - start) for _, start, end in self.ranges)


class LogSpool(contextlib.AbstractContextManager["LogSpool"]):
    """A temporary file with a slot for each log. It has no name, so nothing is ever left of it."""

    def __init__(self) -> None:
        self._file = tempfile.SpooledTemporaryFile(_SPOOL_IN_MEMORY)  # noqa: SIM115
        self._size = 0

    def __exit__(self, *_: object) -> None:
        with contextlib.suppress(OSError):
            self._file.close()

    def reserve(self, size: int) -> int:
        self._size += size
        return self._size - size

    def fill(self, slot: int, chunks: Iterator[bytes]) -> None:
        self._file.seek(slot)
        for chunk in chunks:
            try:
                self._file.write(chunk)
                self._file.flush()
            except OSError as error:
                raise RaykeeperError(
                    f"Cannot write the temporary file that merging needs: {error.strerror}. "
                    "Point TMPDIR at a disk with room, or choose less with --file or --tail."
                ) from None

    def read(self, position: int, size: int) -> bytes:
        self._file.seek(position)
        return self._file.read(size)


class LineSource:
    """The lines of one log, read a little at a time through the spool."""

    def __init__(self, part: LogPart, spool: LogSpool, damage: list[str]) -> None:
        self.part = part
        self._spool = spool
        self._damage = damage
        self._slot = spool.reserve(min(part.size, _WINDOW))
        self._held = 0  # Bytes in the slot.
        self._given = 0  # Those of them that `lines` has given.
        self._start = 0  # Where they begin in their generation.
        self._marks = _Marks(part.ranges[0][0])

    def lines(self) -> Iterator[tuple[float, bytes]]:
        """(A time by which it had been written, a line or a fragment of a long one.)"""
        rest, written = b"", 0.0
        for generation, first, end in self.part.ranges:
            self._marks = _Marks(generation)
            for start, stop in _windows(generation, first, end):
                self._fetch(generation, start, stop)
                for self._given, text in self._split(0):  # noqa: B020
                    if not rest:
                        written = self._marks.written_by(start + self._given - len(text))
                    rest += text
                    if text.endswith(b"\n") or len(rest) >= _LONGEST_LINE:
                        yield written, rest
                        rest = b""
        if rest:
            yield written, rest

    def lines_ahead(self) -> Iterator[tuple[float, bytes]]:
        """What `lines` gives next, as far as that has been fetched."""
        whole = True
        for end, text in self._split(self._given):
            if whole:
                yield self._marks.written_by(self._start + end - len(text)), text
            whole = text.endswith(b"\n")

    def _split(self, position: int) -> Iterator[tuple[int, bytes]]:
        """(Where it ends, a line.) Only a line that is longer than a page, or than the slot, is cut."""
        while position < self._held:
            page = self._spool.read(self._slot + position, min(_PAGE, self._held - position))
            for text in io.BytesIO(page[: page.rfind(b"\n") + 1] or page):
                position += len(text)
                yield position, text

    def _fetch(self, generation: Generation, start: int, end: int) -> None:
        reader = self.part.log.reader

        def chunks() -> Iterator[bytes]:
            try:
                for chunk in reader.read(generation, start, end):
                    self._held += len(chunk)
                    yield chunk
            except DamageError as error:
                self._damage.append(str(error))

        self._start, self._held = start, 0
        self._spool.fill(self._slot, chunks())


def _windows(generation: Generation, start: int, end: int) -> Iterator[tuple[int, int]]:
    """A hole is one window, however long the index says that it is."""
    for piece in (extent.piece for extent in generation.extents):
        while start < min(end, piece.end):
            stop = min(end, max(start + _WINDOW, piece.offset))
            yield start, stop
            start = stop
    if start < end:
        yield start, end


class _Marks:
    def __init__(self, generation: Generation) -> None:
        marks = sorted(mark for extent in generation.extents for mark in extent.piece.marks)
        self._offsets = [offset for offset, _ in marks]
        times = [max(0, min(ms, _LATEST_MS)) / 1000 for _, ms in marks] + [generation.age_order[0]]
        # Where two writers stored the same bytes, the earlier one knew better.
        self._times = list(itertools.accumulate(reversed(times), min))[::-1]

    def written_by(self, offset: int) -> float:
        return self._times[bisect.bisect_right(self._offsets, offset)]


class MergedLogs:
    """The lines of several logs in order of time.

    `damage` and `zones.guessed` are complete once the lines have been read.
    """

    def __init__(self, parts: Sequence[LogPart], directories: Sequence[LogDirectory]) -> None:
        self.damage: list[str] = []
        self._parts = [part for part in parts if part.size]
        self.zones = NodeTimeZones(directories, [part.log for part in self._parts])

    def lines(self) -> Generator[tuple[LogFile, bytes], None, None]:
        """Each line ends with a newline. A very long one comes in fragments, with nothing between them."""
        with contextlib.closing(self.timed_lines()) as lines:
            for _, log, line in lines:
                yield log, line

    def timed_lines(self) -> Generator[tuple[float, LogFile, bytes], None, None]:
        with LogSpool() as spool:
            timed = [self._timed(LineSource(part, spool, self.damage)) for part in self._parts]
            # Ties go to the earlier log, so lines that are given one time stay together.
            yield from heapq.merge(*timed, key=itemgetter(0))

    def _timed(self, source: LineSource) -> Iterator[tuple[float, LogFile, bytes]]:
        log = source.part.log
        clock = LineClock(lambda: self.zones.offset(log.place), source.lines_ahead, log.run)
        time, whole = 0.0, True
        for written, line in source.lines():
            if whole:
                time = clock.place(line, written)
            whole = line.endswith(b"\n")
            yield time, log, line
        if not whole:
            yield time, log, b"\n"
