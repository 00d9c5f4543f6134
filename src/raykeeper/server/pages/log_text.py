"""A page of a log, at a cost that depends neither on the log's size nor on the length of its lines."""

from __future__ import annotations

import itertools
import re
from dataclasses import dataclass

from raykeeper.errors import DamageError, UsageError
from raykeeper.history.logfile import LogFile

PAGE_LINES = 1000
PAGE_BYTES = 256 << 10
# The archive has no index of lines, so a line's number costs reading all that comes before it.
NUMBERED_BYTES = 16 << 20
SEARCHED_BYTES = 256 << 20
_CONTEXT_LINES = 100
_BLOCK = 4 << 20
_MARK = re.compile(r"(?:([0-9]{1,9})-)?([0-9]{1,18})")
_LINE = re.compile(rb"[^\n]*\n|[^\n]+")


@dataclass(frozen=True)
class PageLine:
    """A line, or as much of it as fits on the page."""

    start: int
    number: int | None
    data: bytes

    @property
    def text(self) -> str:
        return self.data.removesuffix(b"\r\n").removesuffix(b"\n").decode(errors="surrogateescape")


@dataclass(frozen=True)
class LogPage:
    """The lines of a log that one page shows."""

    start: int
    end: int
    lines: list[PageLine]
    first_number: int | None
    next_number: int | None  # That of the line at `end`.
    starts_mid_line: bool

    @property
    def unfinished(self) -> PageLine | None:
        return self.lines[-1] if self.lines and not self.lines[-1].data.endswith(b"\n") else None


def position(generation: int, offset: int) -> str:
    return f"{generation}-{offset}" if generation else str(offset)


class LogText:
    """A log's generations end to end, less what has expired.

    Where a method takes `number`, it is that of the line at the offset.
    """

    def __init__(self, log: LogFile) -> None:
        self._log = log
        *self._starts, self.size = itertools.accumulate((one.kept for one in log.generations), initial=0)
        self.searchable = min(self.size, SEARCHED_BYTES)
        self.damage: list[str] = []

    def mark(self, offset: int) -> str:
        """An offset as links give it. It counts from its generation, since an older one may still grow."""
        part = max(number for number, start in enumerate(self._starts) if start <= offset)
        return position(part, offset - self._starts[part] + self._log.generations[part].expired)

    def locate(self, mark: str) -> int:
        match = _MARK.fullmatch(mark)
        if match is None or int(match[1] or 0) >= len(self._starts):
            raise UsageError(f"{mark!r} is not a position in {self._log.name}. Give a byte offset.")
        part = int(match[1] or 0)
        return min(
            self.size, self._starts[part] + max(0, int(match[2]) - self._log.generations[part].expired)
        )

    def after(self, start: int, number: int | None = None) -> LogPage:
        data = self._read(start, start + PAGE_BYTES)
        if start + len(data) < self.size:
            data = data[: data.rfind(b"\n") + 1 or _last_character(data)]
        lines = [match[0] for match in itertools.islice(_LINE.finditer(data), PAGE_LINES)]
        return self._excerpt(start, lines, number or self._number_at(start))

    def before(self, end: int, number: int | None = None) -> LogPage:
        lines = self._lines_before(end, PAGE_LINES, PAGE_BYTES)
        start = end - sum(map(len, lines))
        return self._excerpt(start, lines, _earlier(number, lines) or self._number_at(start))

    def around(self, offset: int, number: int | None = None) -> LogPage:
        context = self._lines_before(offset, _CONTEXT_LINES, PAGE_BYTES // 4)
        return self.after(offset - sum(map(len, context)), _earlier(number, context))

    def start_of_line(self, number: int) -> int | None:
        """None if the log has no such line in its first `SEARCHED_BYTES`."""
        to_pass = number - 1
        for start in range(0, self.searchable, _BLOCK):
            block = self._read(start, min(start + _BLOCK, self.searchable))
            if (breaks := block.count(b"\n")) >= to_pass:
                found = start + len(block) - len(block.split(b"\n", to_pass)[-1])
                return found if found < self.size else None
            to_pass -= breaks
        return None

    def _lines_before(self, end: int, most_lines: int, most_bytes: int) -> list[bytes]:
        start = max(0, end - most_bytes)
        data = self._read(start, end)
        if start:
            data = data[data.find(b"\n", 0, -1) + 1 or _first_character(data) :]
        return _LINE.findall(data)[-most_lines:]

    def _number_at(self, offset: int) -> int | None:
        if offset > NUMBERED_BYTES:
            return None
        blocks = (self._read(start, min(start + _BLOCK, offset)) for start in range(0, offset, _BLOCK))
        number = 1 + sum(block.count(b"\n") for block in blocks)
        return None if self.damage else number

    def _excerpt(self, start: int, pieces: list[bytes], first_number: int | None) -> LogPage:
        lines, end, number = [], start, first_number
        for piece in pieces:
            lines.append(PageLine(end, number, piece))
            end += len(piece)
            number = number and number + piece.endswith(b"\n")
        mid_line = start > 0 and self._read(start - 1, start) != b"\n"
        return LogPage(start, end, lines, first_number, number, mid_line)

    def _read(self, start: int, end: int) -> bytes:
        data = bytearray()
        for part, first in zip(self._log.generations, self._starts, strict=True):
            low, high = part.expired + max(0, start - first), min(part.size, part.expired + end - first)
            if low >= high:
                continue
            expected = len(data) + high - low
            try:
                for chunk in self._log.reader.read(part, low, high):
                    data += chunk
            except DamageError as error:
                self.damage.append(str(error))
                # Filling in for what is lost keeps the offsets, so that paging gets past it.
                data += b"?" * (expected - len(data))
        return bytes(data)


def _earlier(number: int | None, lines: list[bytes]) -> int | None:
    return number and max(1, number - sum(line.endswith(b"\n") for line in lines))


def _first_character(data: bytes) -> int:
    """A line too long for a page is cut between UTF-8 characters."""
    return next((at for at, byte in enumerate(data[:4]) if byte & 0xC0 != 0x80), 0)


def _last_character(data: bytes) -> int:
    return len(data) - 1 - _first_character(data[:-5:-1])
