"""Erases bytes from segments, by storing a revision of each and then deleting what that replaces.

Every offset stays as it was, so a writer that goes on with a stream need not know.
"""

from __future__ import annotations

import os
from collections import defaultdict
from collections.abc import Iterable, Iterator, Sequence

from raykeeper.archive.catalog import delete_all
from raykeeper.archive.generations import Generation
from raykeeper.archive.keys import RunKey, first_stored_at, new_revision, parse_segment_key
from raykeeper.archive.ranges import RangeSet
from raykeeper.archive.reader import ArchiveReader
from raykeeper.archive.records import Erasure, Piece
from raykeeper.archive.segment import Segment, SegmentBuilder, read_segment
from raykeeper.archive.segment_merge import StoredSegment, leftovers, pieces_by_frame
from raykeeper.archive.stores.protocol import Store, repeat_while_slow

_TO_SPACES = bytes(byte if byte == ord("\n") else ord(" ") for byte in range(256))


def blanked(data: bytes, offset: int, ranges: RangeSet) -> bytes:
    """Bytes from that offset of a stream, with spaces in those ranges. Lines keep their numbers."""
    parts, at = [], 0
    for start, end in ranges.within(offset, offset + len(data)):
        parts += [data[at : start - offset], data[start - offset : end - offset].translate(_TO_SPACES)]
        at = end - offset
    return b"".join([*parts, data[at:]]) if parts else data


def equal_up_to(
    reader: ArchiveReader, copy: Generation, descriptor: int, offset: int, end: int | None = None
) -> int | None:
    """The end of that range of a copy, if a file has the same bytes there, but for any that were erased."""
    erased = RangeSet()
    for erasure in copy.erasures:
        erased.add(erasure.start, erasure.end)
    for chunk in reader.read(copy, offset, end):
        own = os.pread(descriptor, len(chunk), offset)
        if blanked(own, offset, erased) != blanked(chunk, offset, erased):
            return None
        offset += len(chunk)
    return offset


class ErasureSet:
    """What is to be erased from one log directory."""

    def __init__(self, erasures: Iterable[Erasure]) -> None:
        self._dropped: dict[str, int] = {}
        self._blanks: dict[str, RangeSet] = defaultdict(RangeSet)
        for one in erasures:
            if one.is_dropped:
                self._dropped[one.stream] = max(one.end, self._dropped.get(one.stream, 0))
            else:
                self._blanks[one.stream].add(one.start, one.end)

    def has(self, stream: str, start: int, end: int) -> bool:
        if end <= self._dropped.get(stream, 0):
            return True
        return stream in self._blanks and (start, end) in self._blanks[stream].within(start, end)

    def add_to(
        self, builder: SegmentBuilder, stream: str, offset: int, data: bytes, marks: list[tuple[int, int]]
    ) -> None:
        """As `SegmentBuilder.add`, but for what is to be erased."""
        piece = Piece(stream, offset, len(data), 0, 0, marks)
        builder.erased += self._concerning([stream], [piece])
        if (kept := self._kept(piece, data))[1]:
            builder.add(stream, *kept, marks)

    def changes(self, store: Store, segment: Segment) -> bool:
        """By the segment's bytes, since a merge can join what has been erased to what has not."""
        index = segment.contents
        if not {one for one in self._of(segment) if one.is_dropped} <= set(index.erased):
            return True
        for number, pieces in pieces_by_frame(filter(self._touches, index.pieces)):
            frame = segment.frame(store, number)
            if any(
                self._kept(piece, frame)[1] != frame[piece.at : piece.at + piece.length] for piece in pieces
            ):
                return True
        return False

    def revised(self, store: Store, segment: Segment) -> Iterator[bytes]:
        index, builder = segment.contents, SegmentBuilder()
        builder.streams, builder.gaps, builder.lives = index.streams, index.gaps, index.lives
        builder.covers = index.covers
        builder.erased = list(dict.fromkeys([*index.erased, *self._of(segment)]))
        for number, pieces in pieces_by_frame(index.pieces):
            if any(map(self._touches, pieces)):
                frame = segment.frame(store, number)
                for piece in pieces:
                    if (kept := self._kept(piece, frame))[1]:
                        builder.add(piece.stream, *kept, piece.marks)
            else:
                builder.add_frame(segment.stored_frame(store, number), index.frames[number].raw, pieces)
            yield from builder.drain()
        yield from builder.finish(tightly=True)

    def _of(self, segment: Segment) -> Iterator[Erasure]:
        return self._concerning((one.id for one in segment.contents.streams), segment.contents.pieces)

    def _concerning(self, described: Iterable[str], pieces: Sequence[Piece]) -> Iterator[Erasure]:
        streams = {*described, *(one.stream for one in pieces)}
        yield from (Erasure(id, 0, self._dropped[id], True) for id in sorted(streams & self._dropped.keys()))
        for piece in (one for one in pieces if one.stream in self._blanks):
            ranges = self._blanks[piece.stream].within(piece.offset, piece.end)
            yield from (Erasure(piece.stream, *one) for one in ranges)

    def _touches(self, piece: Piece) -> bool:
        if piece.offset < self._dropped.get(piece.stream, 0):
            return True
        return piece.stream in self._blanks and any(
            self._blanks[piece.stream].within(piece.offset, piece.end)
        )

    def _kept(self, piece: Piece, frame: bytes) -> tuple[int, bytes]:
        start = max(piece.offset, self._dropped.get(piece.stream, 0))
        data = frame[piece.at + start - piece.offset : piece.at + piece.length]
        return start, blanked(
            data, start, self._blanks[piece.stream]
        ) if piece.stream in self._blanks else data


def revise(store: Store, run: RunKey, segments: Sequence[Segment], erasures: ErasureSet) -> None:
    """Store a revision of each. Readers take those from now on, and `superseded` has the originals."""
    folders = {segment.key.rpartition("/")[0] for segment in segments}
    stored = {entry.key: entry.modified for folder in folders for entry in store.entries(folder)}
    for segment in (one for one in segments if one.key in stored):  # A merge has taken the others.
        if key := parse_segment_key(run, segment.key):
            revision = new_revision(key.revision, first_stored_at(segment.key, stored[segment.key]))
            _put(store, str(key._replace(revision=revision)), segment, erasures)


def _put(store: Store, key: str, segment: Segment, erasures: ErasureSet) -> None:
    repeat_while_slow(lambda: store.put(key, erasures.revised(store, segment)))


def superseded(store: Store, run: RunKey, site: str) -> dict[StoredSegment, list[StoredSegment]]:
    """The `leftovers` of a site."""
    stored = [
        StoredSegment(key, entry.size)
        for entry in store.entries(f"{run.segments}/{site}")
        if (key := parse_segment_key(run, entry.key))
    ]
    return leftovers(stored)


def delete_superseded(store: Store, run: RunKey, site: str) -> None:
    """Each only once what replaces it has been read back."""
    for outer, parts in superseded(store, run, site).items():
        read_segment(store, str(outer.key), outer.size).check_frames(store)
        delete_all(store, [str(part.key) for part in parts])
