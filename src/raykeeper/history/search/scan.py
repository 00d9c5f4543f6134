"""Searches the whole lines of each piece in a frame, which is the work that is fanned out.

The scans of a file are then joined: the lines that cross their ends, line numbers, context and limits.
"""

from __future__ import annotations

import itertools
import sys
from collections import deque
from collections.abc import Iterable, Iterator
from typing import Literal, NamedTuple

from raykeeper.archive.segment import Segment
from raykeeper.archive.stores.protocol import Store
from raykeeper.errors import DamageError, MissingObjectError
from raykeeper.history.logfile import LogFile
from raykeeper.history.search.matcher import Span, matcher_for
from raykeeper.history.search.query import Hit, Query

# Consecutive lines: their offset in the file, how many lines of the scan precede them, their bytes,
# and whether they are selected. The others may turn out to be context.
Block = tuple[int, int, bytes, bool]
_Part = tuple[int, int, bool]  # The same, as positions in a frame.

# What a scan gives of the selected lines: each in its place, how many there are, or all as one text.
Detail = Literal["hits", "counts", "texts"]

LONGEST_LINE = 256 << 20


class FrameSlice(NamedTuple):
    """Bytes of a file, `at` a position in a frame. Only lines that touch `window` can be selected."""

    offset: int
    length: int
    at: int
    window: Span


class ScanBatch(NamedTuple):
    """The frames that one thread or task scans for a query."""

    query: Query
    detail: Detail
    frames: list[tuple[Segment, list[FrameSlice]]]  # Each segment describes just one frame.


class SliceScan(NamedTuple):
    """What one slice holds. The lines at its ends may go on in other slices, so they are left unsearched."""

    head: bytes  # Through the first newline. Empty if there is none.
    tail: bytes  # After the last.
    blocks: list[Block]
    selected: int  # Unless it gives hits.
    lines: int  # Between head and tail. Only if numbered.


def scan_batch(store: Store, batch: ScanBatch) -> list[SliceScan | None]:
    """One result a cut. None where the frame is damaged or merged away: the reader knows what to do."""
    scans: list[SliceScan | None] = []
    for segment, cuts in batch.frames:
        try:
            frame = segment.frame(store, 0)
        except (DamageError, MissingObjectError):
            scans += [None] * len(cuts)
            continue
        matcher_for(batch.query).adapt_to(frame)
        scans += [scan(batch.query, frame, cut, batch.detail) for cut in cuts]
    return scans


def scan(query: Query, data: bytes, cut: FrameSlice, detail: Detail) -> SliceScan:
    stop = cut.at + cut.length
    start = data.find(b"\n", cut.at, stop) + 1
    if not start:
        return SliceScan(b"", data[cut.at : stop], [], 0, 0)
    end = data.rindex(b"\n", cut.at, stop) + 1
    head, tail, shift = data[cut.at : start], data[end:stop], cut.offset - cut.at
    within = _lines_touching(data, start, end, cut.window, shift)
    if detail == "texts":
        lines_found = matcher_for(query).texts(data, *within)
        whole = [(0, 0, b"".join(lines_found), True)] if lines_found else []
        return SliceScan(head, tail, whole, len(lines_found), 0)
    spans = _selected(query, data, *within)
    if detail == "counts":
        return SliceScan(head, tail, [], sum(data.count(b"\n", *span) for span in spans), 0)
    blocks, lines, counted_to = [], 0, start
    parts = _joined(spans)
    for first, last, selected in (
        _with_context(query, data, start, end, parts) if query.after or query.before else parts
    ):
        if query.numbered:
            lines, counted_to = lines + data.count(b"\n", counted_to, first), first
        blocks.append((first + shift, lines, data[first:last], selected))
    return SliceScan(
        head, tail, blocks, 0, lines + data.count(b"\n", counted_to, end) if query.numbered else 0
    )


def _lines_touching(data: bytes, start: int, end: int, window: Span, shift: int) -> Span:
    low, high = window[0] - shift, window[1] - shift
    if low >= end or high <= start:
        return start, start
    return (
        data.rfind(b"\n", start, max(low, start)) + 1 or start,
        data.index(b"\n", min(high, end) - 1) + 1,
    )


def _selected(query: Query, data: bytes, start: int, end: int) -> Iterator[Span]:
    matching = matcher_for(query).lines(data, start, end)
    most = None if query.max_count is None else min(query.max_count, end - start)
    return itertools.islice(_between(matching, start, end) if query.invert else matching, most)


def _between(spans: Iterable[Span], at: int, end: int) -> Iterator[Span]:
    for first, last in itertools.chain(spans, [(end, end)]):
        if first > at:
            yield at, first
        at = last


def _joined(spans: Iterable[Span]) -> Iterator[_Part]:
    start = end = 0
    for first, last in spans:
        if first != end:
            if end:
                yield start, end, True
            start = first
        end = last
    if end:
        yield start, end, True


def _with_context(query: Query, data: bytes, at: int, end: int, parts: Iterable[_Part]) -> Iterator[_Part]:
    """Both ends of the scan get context too, in case a line just outside it is selected."""
    for first, last, _ in itertools.chain(parts, [(end, end, True)]):
        after, before = at, first
        for _line in range(query.after):
            if after == first:
                break
            after = data.index(b"\n", after) + 1
        for _line in range(query.before):
            if before == after:
                break
            before = data.rfind(b"\n", after, before - 1) + 1 or after
        yield from ((low, high, False) for low, high in ((at, after), (before, first)) if low < high)
        if first < last:
            yield first, last, True
        at = last


class ScanJoiner:
    """Turns the scans of one file, given in order, into its hits."""

    def __init__(self, query: Query, log: LogFile, path: str, window: Span, detail: Detail) -> None:
        self.selected = 0
        self.split_at: list[int] = []  # Where lines too long to hold were taken to end.
        self._query, self._log, self._path, self._window = query, log, path, window
        self._detail = detail
        self._limit = sys.maxsize if query.max_count is None else query.max_count
        self._unfinished: list[bytes] = []
        self._unfinished_at = 0
        self._line = 1
        self._before: deque[Hit] = deque(maxlen=min(query.before, sys.maxsize))
        self._owed = 0  # Lines of context still due after the last selected one.
        self._next_offset = 0

    @property
    def is_done(self) -> bool:
        return self.selected >= self._limit and not self._owed

    def feed(self, scan: SliceScan, start: int, end: int) -> Iterator[Hit]:
        """Take the scan of the bytes from `start` to `end`, which follow those before."""
        if not self._unfinished:
            self._unfinished_at = start
        if scan.head:
            self._unfinished.append(scan.head)
            yield from self._finish_line()
            self.selected = min(self._limit, self.selected + scan.selected)
            if self._detail == "texts":
                yield from (Hit(self._log, self._path, None, 0, one[2][:-1], False) for one in scan.blocks)
            else:
                yield from self._take(scan.blocks)
            self._line += scan.lines
            self._unfinished_at = end - len(scan.tail)
        if scan.tail:
            self._unfinished.append(scan.tail)
            if end - self._unfinished_at > LONGEST_LINE:
                self.split_at.append(end)
                yield from self.interrupt()
                self._line -= 1
                self._next_offset = end

    def interrupt(self) -> Iterator[Hit]:
        """The file ends here, or a hole begins."""
        if self._unfinished:
            self._unfinished.append(b"\n")
            yield from self._finish_line()

    def _finish_line(self) -> Iterator[Hit]:
        line, offset = b"".join(self._unfinished), self._unfinished_at
        self._unfinished = []
        in_window = offset < self._window[1] and offset + len(line) > self._window[0]
        selected = in_window and any(matcher_for(self._query).lines(line, 0, len(line))) != self._query.invert
        if self._detail == "counts":
            self.selected = min(self._limit, self.selected + selected)
        else:
            yield from self._take([(offset, 0, line, selected)])
        self._line += 1

    def _take(self, blocks: Iterable[Block]) -> Iterator[Hit]:
        log, path, before, limit = self._log, self._path, self._before, self._limit
        numbered, after = self._query.numbered, self._query.after
        for offset, preceding, lines, selected in blocks:
            if offset != self._next_offset:
                before.clear()
                self._owed = 0
            self._next_offset = offset + len(lines)
            line = self._line + preceding if numbered else None
            for text in lines[:-1].split(b"\n"):
                if selected and self.selected < limit:
                    while before:
                        yield before.popleft()
                    self.selected += 1
                    self._owed = after
                    yield Hit(log, path, line, offset, text, False)
                elif self._owed:
                    self._owed -= 1
                    yield Hit(log, path, line, offset, text, True)
                elif self.selected >= limit:
                    return
                elif before.maxlen:
                    before.append(Hit(log, path, line, offset, text, True))
                offset += len(text) + 1
                line = line and line + 1
