"""Which of a writer's segments to merge, and the merged segment's bytes."""

from __future__ import annotations

import bisect
from collections import defaultdict
from collections.abc import Iterable, Iterator, Sequence
from typing import NamedTuple

from raykeeper.archive.keys import SegmentKey
from raykeeper.archive.ranges import RangeSet
from raykeeper.archive.records import MAX_FRAME, FlushRange, Piece, StreamRecord, WriterRecord
from raykeeper.archive.segment import OWN_FRAME, Segment, SegmentBuilder
from raykeeper.archive.stores.protocol import Store, repeat_while_slow

FULL_SEGMENT = 64 << 20
FAN_IN = 16
MOST_SOURCES = 256
_MOST_MARKS, _FEWEST_MARKS = 256, 2
# A mark takes about five stored bytes, as much as half a line. A few thousand cost too little to drop.
_BYTES_A_MARK, _MARKS_ALWAYS_KEPT = 1 << 10, 4096


class _Effort(NamedTuple):
    window: int  # Bytes that are regrouped at a time.
    fine_frame: int  # A frame of one file that is this large is copied as it is.


# A collector shares its machine with Ray. A compactor can afford the memory for longer frames.
_WRITER, _COMPACTOR = _Effort(8 << 20, OWN_FRAME), _Effort(32 << 20, MAX_FRAME // 2)


class StoredSegment(NamedTuple):
    """The key and the size of a segment in the store."""

    key: SegmentKey
    size: int

    @property
    def flushes(self) -> int:
        return self.key.last - self.key.first + 1


def outermost(segments: Iterable[StoredSegment]) -> list[StoredSegment]:
    """Those that no other segment of their writer includes, in the order written."""
    kept: list[StoredSegment] = []
    newest_first = sorted(segments, key=lambda s: s.key.revision, reverse=True)
    for stored in sorted(newest_first, key=lambda s: (s.key.writer, s.key.first, -s.key.last)):
        if not kept or kept[-1].key.writer != stored.key.writer or kept[-1].key.last < stored.key.last:
            kept.append(stored)
    return kept


def leftovers(segments: Sequence[StoredSegment]) -> dict[StoredSegment, list[StoredSegment]]:
    """The segments that no reader opens, under the one that includes them."""
    outer = outermost(segments)
    inner = set(segments).difference(outer)
    return {one: parts for one in outer if (parts := [part for part in inner if one.key.includes(part.key)])}


def plan_merge(
    segments: Sequence[StoredSegment], *, fan_in: int = FAN_IN, full: int = FULL_SEGMENT
) -> list[StoredSegment]:
    """Choose neighbours to merge, or none.

    Segments merge as the digits of a counter carry: `fan_in` flushes into one, `fan_in` of those into one,
    and so on. That keeps the count logarithmic and rewrites each byte once a level. A full segment is final.
    """
    unfinished = _trailing(segments, [segment.size < full for segment in segments])
    total = 0
    for count, segment in enumerate(unfinished[:MOST_SOURCES], 1):
        total += segment.size
        if total >= full:
            return unfinished[:count]
    chosen: list[StoredSegment] = []
    level = fan_in
    while level <= sum(segment.flushes for segment in unfinished):
        smaller = _trailing(unfinished, [segment.flushes < level for segment in unfinished])
        if sum(segment.flushes for segment in smaller) >= level:
            chosen = smaller
        level *= fan_in
    return chosen[:MOST_SOURCES]


def plan_last_merge(segments: Sequence[StoredSegment], budget: int) -> list[StoredSegment]:
    """The newest segments that together fit a budget of bytes, for a writer that is about to end."""
    chosen: list[StoredSegment] = []
    for segment in reversed(segments[-MOST_SOURCES:]):
        budget -= segment.size
        if budget < 0:
            break
        chosen.insert(0, segment)
    return chosen if len(chosen) > 1 else []


def _trailing(segments: Sequence[StoredSegment], wanted: Sequence[bool]) -> list[StoredSegment]:
    start = len(segments)
    while start and wanted[start - 1]:
        start -= 1
    return list(segments[start:])


def store_merged(
    store: Store, key: SegmentKey, sources: Sequence[Segment], covers: Sequence[FlushRange] = ()
) -> StoredSegment:
    sizes: list[int] = []

    def measured(part: bytes) -> bytes:
        sizes.append(len(part))
        return part

    def upload() -> None:
        sizes.clear()
        store.put(str(key), map(measured, merged_bytes(store, sources, covers)))

    repeat_while_slow(upload)
    return StoredSegment(key, sum(sizes))


def merged_bytes(
    store: Store, sources: Sequence[Segment], covers: Sequence[FlushRange] = ()
) -> Iterator[bytes]:
    """Stream one segment that says all that its sources say, each thing once.

    `covers` names the sources if they are other writers'.
    """
    indexes = [source.contents for source in sources]
    records = sorted((one for index in indexes for one in index.streams), key=lambda one: one.news_order)
    streams: dict[tuple[str, str], StreamRecord] = {(record.id, record.writer): record for record in records}
    told = sorted((one for index in indexes for one in index.lives), key=lambda one: one.news_order)
    lives: dict[str, WriterRecord] = {life.writer: life for life in told}
    # Only a snapshot's own writer can know that nobody has built on it.
    dropped = set() if covers else _superseded(streams.values())
    effort = _COMPACTOR if covers else _WRITER
    builder = SegmentBuilder()
    builder.streams = [stream for stream in streams.values() if stream.id not in dropped]
    builder.lives = list(lives.values())
    builder.gaps = list(dict.fromkeys(gap for index in indexes for gap in index.gaps))
    builder.erased = list(dict.fromkeys(one for index in indexes for one in index.erased))
    builder.covers = _joined([*covers, *(span for index in indexes for span in index.covers)])

    window = _SortingWindow({stream.id: stream.name for stream in builder.streams})
    taken: dict[str, RangeSet] = defaultdict(RangeSet)
    for source in sources:
        for number, pieces in pieces_by_frame(
            piece
            for piece in source.contents.pieces
            if piece.stream not in dropped and taken[piece.stream].add(piece.offset, piece.end)
        ):
            raw_size = source.contents.frames[number].raw
            if len(pieces) == 1 and pieces[0].length == raw_size >= effort.fine_frame:
                builder.add_frame(source.stored_frame(store, number), raw_size, pieces)
            else:
                window.add(pieces, source.frame(store, number))
                if window.size >= effort.window:
                    window.empty_into(builder)
            yield from builder.drain()
    window.empty_into(builder)
    yield from builder.finish(tightly=True)


def pieces_by_frame(pieces: Iterable[Piece]) -> Sequence[tuple[int, list[Piece]]]:
    frames: dict[int, list[Piece]] = defaultdict(list)
    for piece in pieces:
        frames[piece.frame].append(piece)
    return sorted(frames.items())


def _joined(spans: Iterable[FlushRange]) -> list[FlushRange]:
    by_writer: dict[str, RangeSet] = defaultdict(RangeSet)
    for span in spans:
        by_writer[span.writer].add(span.first, span.last + 1)
    return [
        FlushRange(writer, start, end - 1) for writer, ranges in by_writer.items() for start, end in ranges
    ]


def _superseded(streams: Iterable[StreamRecord]) -> set[str]:
    by_age = sorted(streams, key=lambda stream: stream.age_order)
    newest = {(stream.channel, stream.name): stream.id for stream in by_age}
    return {s.id for s in by_age if s.snapshot and newest[s.channel, s.name] != s.id}


class _Stretch:
    """Consecutive bytes of one stream."""

    def __init__(self, offset: int) -> None:
        self.offset = offset
        self.data = bytearray()
        self.marks: list[tuple[int, int]] = []

    def can_take(self, piece: Piece) -> bool:
        return self.offset + len(self.data) == piece.offset and len(self.data) + piece.length <= MAX_FRAME


class _SortingWindow:
    """Regroups trickled bytes by file, which compresses better and makes a file one read."""

    def __init__(self, names: dict[str, str]) -> None:
        self.size = 0
        self._names = names
        self._stretches: dict[str, list[_Stretch]] = defaultdict(list)

    def add(self, pieces: Iterable[Piece], frame: bytes) -> None:
        for piece in pieces:
            stretches = self._stretches[piece.stream]
            if not stretches or not stretches[-1].can_take(piece):
                stretches.append(_Stretch(piece.offset))
            stretches[-1].data += memoryview(frame)[piece.at : piece.at + piece.length]
            stretches[-1].marks += piece.marks
            self.size += piece.length

    def empty_into(self, builder: SegmentBuilder) -> None:
        counts = [len(stretch.marks) for stretches in self._stretches.values() for stretch in stretches]
        most = _fair_share(counts, max(_MARKS_ALWAYS_KEPT, self.size // _BYTES_A_MARK))
        for stream in sorted(self._stretches, key=lambda stream: self._names.get(stream, "")):
            for stretch in self._stretches.pop(stream):
                builder.add(stream, stretch.offset, bytes(stretch.data), _thinned(stretch.marks, most))
        self.size = 0


def _fair_share(counts: Sequence[int], allowance: int) -> int:
    """The most marks that a piece may keep, if those that have the most lose theirs first."""
    limits = range(_FEWEST_MARKS + 1, _MOST_MARKS + 1)
    return _FEWEST_MARKS + bisect.bisect(
        limits, allowance, key=lambda most: sum(min(n, most) for n in counts)
    )


def _thinned(marks: list[tuple[int, int]], most: int) -> list[tuple[int, int]]:
    """Keep evenly spaced marks, always with the last, so that an index stays small however slow the log."""
    step = -(-len(marks) // most) or 1
    return marks[::-step][::-1]
