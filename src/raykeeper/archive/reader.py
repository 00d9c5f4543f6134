"""Reads what the writers of some sites have stored, while they go on writing and merging."""

from __future__ import annotations

import bisect
import math
import threading
import weakref
from collections import defaultdict
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from itertools import chain

from msgspec.structs import replace

from raykeeper.archive.generations import Extent, Generation, assemble
from raykeeper.archive.keys import (
    RunKey,
    SegmentKey,
    is_successor,
    parse_expiry_key,
    parse_segment_key,
    time_of_id,
)
from raykeeper.archive.records import (
    FILE_CHANNEL,
    IMPORTED,
    MAX_FRAME,
    STOPPED,
    Erasure,
    FlushRange,
    GapRecord,
    StreamRecord,
    WriterRecord,
    fingerprint,
)
from raykeeper.archive.segment import Segment, read_segment
from raykeeper.archive.segment_merge import StoredSegment, outermost
from raykeeper.archive.stores.protocol import Store, exists, fetch_each
from raykeeper.errors import DamageError, MissingObjectError, PrunedError, StoreError

_MOST_RELISTS = 20
_FRAMES_EACH = 2
# A run has a reader for each node, and a thousand full caches would be gigabytes.
_CACHES_IN_USE = 4

WriterChoice = Callable[[Sequence[str]], Iterable[str]]
StreamFilter = Callable[[StreamRecord], bool]

_lock = threading.Lock()
_in_use: list[weakref.ref[FrameCache]] = []


class FrameCache:
    """A reader's last frames. Small files share a frame, so the next file is often in one of them."""

    def __init__(self) -> None:
        self._frames: dict[tuple[str, int], bytes] = {}

    def get(self, key: tuple[str, int], load: Callable[[], bytes]) -> bytes:
        if (frame := self._frames.get(key)) is not None:
            return frame
        self._frames = kept = dict(list(self._frames.items())[1 - _FRAMES_EACH :])
        frame = load()
        with _lock:
            self._frames = {**kept, key: frame}
            _in_use[:] = [*(one for one in _in_use if one() not in (None, self)), weakref.ref(self)]
            if len(_in_use) > _CACHES_IN_USE and (oldest := _in_use.pop(0)()):
                oldest._frames = {}
        return frame


class ArchiveReader:
    """Reads the files and records of some of a run's sites, as of the last `refresh`.

    Not for use from several threads at once.
    """

    def __init__(
        self,
        store: Store,
        run: RunKey,
        sites: Iterable[str],
        promised: Mapping[str, int] | None = None,
        choose: WriterChoice | None = None,
        wants: StreamFilter | None = None,
    ) -> None:
        """`promised` gives the flushes that each writer's summary says it has stored.

        `choose` narrows the writers that are read. A file that others have added to is then not whole.
        `wants` narrows the streams.
        """
        self.writers: list[str] = []  # All that have not expired, in order.
        self.expired_before = 0.0
        self.erasures = 0
        self._first_kept: dict[str, str] = {}  # By site.
        self._choose, self._wants = choose, wants
        self._unread: set[str] = set()
        self._erased: set[str] = set()  # Streams.
        self.generations: dict[tuple[str, str], list[Generation]] = {}
        self.of_records: dict[tuple[str, str], list[Generation]] = {}  # Those that are not of files.
        self.lives: dict[str, WriterRecord] = {}
        self.flushes: dict[str, int] = {}
        self.gaps: list[GapRecord] = []
        self.damage: list[str] = []
        self.unreadable: set[str] = set()  # What `read` has met so far, which no index shows.
        self._store = store
        self._run = run
        self._sites = sorted(sites)
        self._promised = promised or {}
        self._segments: dict[StoredSegment, Segment | DamageError] = {}
        self._by_stream: dict[str, Generation] = {}
        self._frames = FrameCache()
        self.refresh()

    def refresh(self) -> bool:
        """Catch up with the store, and say whether anything had changed."""
        previous: list[StoredSegment] | None = None
        for _ in range(_MOST_RELISTS):
            listed = self._list()
            if previous is None and listed and listed == list(self._segments):
                return False
            try:
                self._load(listed)
                holes = self._holes()
                if holes:
                    self._refuse_if_pruned()
                # A listing that races a merge can miss both the sources and the result.
                if not holes or listed == previous:
                    self._assemble(holes)
                    return True
            except MissingObjectError:
                self._refuse_if_pruned()
            previous = listed
        raise StoreError(
            f"{self._store.location}/{self._run.segments} changes too fast to be read. Try again."
        )

    def read(self, generation: Generation, start: int = 0, end: int | None = None) -> Iterator[bytes]:
        """Give a range's bytes, but for any that have expired. Then raise `DamageError` if some are lost."""
        end = generation.size if end is None else min(end, generation.size)
        problems: list[str] = []
        for _ in range(_MOST_RELISTS):
            if self._first_kept and generation.longest.id not in self._by_stream:
                return  # It has expired since it was found.
            generation = self._by_stream.get(generation.longest.id, generation)
            start = max(start, generation.expired)
            try:
                for position, chunk in self._walk(generation, start, end, problems):
                    start = position
                    if chunk:
                        yield chunk
                break
            except MissingObjectError:
                self._refuse_if_pruned()
                self.refresh()
        else:
            problems.append(f"Bytes {start}-{end} of {generation.latest.path} left the archive just now.")
        if problems:
            self.unreadable.update(problems)
            raise DamageError("\n".join(dict.fromkeys(problems)))

    @property
    def last_successor(self) -> str:
        """A file that only earlier writers describe had finished, and may since have been trimmed."""
        return _last_successor(self.writers)

    @property
    def segments(self) -> list[Segment]:
        """Those whose index is intact."""
        return [segment for _, segment in self._intact()]

    def _refuse_if_pruned(self) -> None:
        if exists(self._store, self._run.tombstone):
            raise PrunedError(f"The run {'/'.join(self._run)} was pruned while it was being read.")

    def _walk(
        self, generation: Generation, start: int, end: int, problems: list[str]
    ) -> Iterator[tuple[int, bytes]]:
        """Give (position reached, bytes). Where one copy of a range is damaged, another may serve."""
        extents = generation.extents
        first = bisect.bisect_left(extents, start - MAX_FRAME, key=lambda extent: extent.piece.offset)
        cause = ""
        for number in range(first, len(extents)):
            piece = extents[number].piece
            if piece.offset >= end or start >= end:
                break
            stop = min(end, piece.offset + piece.length)
            if stop <= start:
                continue
            if piece.offset > start:
                problems.append(_missing(generation, start, piece.offset, cause))
                start = piece.offset
                yield start, b""
            try:
                frame = self._frame(extents[number])
            except DamageError as error:
                cause = str(error)
                continue
            yield stop, frame[piece.at + start - piece.offset : piece.at + stop - piece.offset]
            start, cause = stop, ""
        if start < end:
            problems.append(_missing(generation, start, end, cause))

    def _frame(self, extent: Extent) -> bytes:
        segment, number = extent.segment, extent.piece.frame
        return self._frames.get((segment.key, number), lambda: segment.frame(self._store, number))

    def _list(self) -> list[StoredSegment]:
        run = self._run
        entries = [entry for site in self._sites for entry in self._store.entries(f"{run.segments}/{site}")]
        for site, writer in sorted(filter(None, (parse_expiry_key(run, entry.key) for entry in entries))):
            self._first_kept[site] = writer
            self.expired_before = max(self.expired_before, time_of_id(writer))
        listed = [
            StoredSegment(key, entry.size)
            for entry in entries
            if (key := parse_segment_key(run, entry.key)) and key.writer >= self._first_kept.get(key.site, "")
        ]
        self.writers = sorted({one.key.writer for one in listed})
        self._unread = set(self.writers).difference(self._choose(self.writers)) if self._choose else set()
        return outermost(one for one in listed if one.key.writer not in self._unread)

    def _load(self, listed: Sequence[StoredSegment]) -> None:
        def load(stored: StoredSegment) -> Segment | DamageError:
            try:
                segment = read_segment(self._store, str(stored.key), stored.size)
            except DamageError as error:
                return error
            return _narrowed(segment, self._wants) if self._wants else segment

        fresh = [stored for stored in listed if stored not in self._segments]
        loaded = {**self._segments, **dict(zip(fresh, fetch_each(self._store, load, fresh), strict=True))}
        self._segments = {stored: loaded[stored] for stored in listed}

    def _intact(self) -> list[tuple[SegmentKey, Segment]]:
        return [(stored.key, s) for stored, s in self._segments.items() if isinstance(s, Segment)]

    def _holes(self) -> list[FlushRange]:
        spans = [
            FlushRange(stored.key.writer, stored.key.first, stored.key.last) for stored in self._segments
        ]
        spans += [span for _, segment in self._intact() for span in segment.contents.covers]
        reached: dict[str, int] = defaultdict(int)
        holes = []
        for span in sorted(spans, key=lambda span: span.first):
            if span.first > reached[span.writer] + 1:
                holes.append(FlushRange(span.writer, reached[span.writer] + 1, span.first - 1))
            reached[span.writer] = max(reached[span.writer], span.last)
        self.flushes = dict(reached)
        ends = [
            FlushRange(writer, reached[writer] + 1, last)
            for writer, last in self._promised.items()
            if writer not in self._unread and (writer in reached or time_of_id(writer) >= self.expired_before)
        ]
        return holes + [span for span in ends if span.first <= span.last]

    def _assemble(self, holes: Sequence[FlushRange]) -> None:
        intact = self._intact()
        self._erased = {one.stream for _, segment in intact for one in segment.contents.erased}
        self.generations = assemble(((key.site, segment) for key, segment in intact), self.fingerprint_at)
        self.of_records = {key: found for key, found in self.generations.items() if key[0] != FILE_CHANNEL}
        for generation in chain.from_iterable(self.generations.values()) if self._first_kept else ():
            stored_from = generation.extents[0].piece.offset if generation.extents else generation.size
            of_others = max(max(record.handed, record.base_size) for record in generation.records)
            generation.expired = min(stored_from, of_others)
        self._by_stream = {
            record.id: generation
            for generations in self.generations.values()
            for generation in generations
            for record in generation.records
        }
        self.erasures = sum(len(segment.contents.erased) for _, segment in intact)
        erasures: dict[int, list[Erasure]] = defaultdict(list)
        for erasure in (one for _, segment in intact for one in segment.contents.erased):
            if erased := self._by_stream.get(erasure.stream):
                erased.erasures = erasures[id(erased)]
                erasures[id(erased)].append(erasure)
                erased.expired = max(
                    erased.expired, min(erased.size, erasure.end) if erasure.is_dropped else 0
                )
        lives = [life for _, segment in intact for life in segment.contents.lives]
        self.lives = {life.writer: life for life in sorted(lives, key=lambda life: life.news_order)}
        recorded = dict.fromkeys(
            gap
            for key, segment in intact
            for gap in segment.contents.gaps
            if gap.reason != STOPPED or not self._has_resumed_after(key.writer)
        )
        self.gaps = [gap for gap in recorded if not self._is_filled(gap)]
        self.damage = [str(error) for error in self._segments.values() if isinstance(error, DamageError)]
        self.damage += [
            f"{self._store.location}/{self._run.segments} is damaged: "
            f"segments {hole.first} to {hole.last} of writer {hole.writer} are missing."
            for hole in holes
        ]

    def lacks(self, gaps: Iterable[GapRecord]) -> list[GapRecord]:
        """Of gaps that are known from elsewhere, those that are neither recorded nor filled."""
        known = set(self.gaps)
        return [gap for gap in dict.fromkeys(gaps) if gap not in known and not self._is_filled(gap)]

    def _is_filled(self, gap: GapRecord) -> bool:
        """Another writer may have stored what this one could not."""
        if gap.rank:
            of_log = self.generations.get((FILE_CHANNEL, gap.path), ())
            is_disproved = any(record.rank > gap.rank for one in of_log for record in one.records)
            return is_disproved or self._was_seen_earlier(gap.before)
        if gap.reason == "unreadable":
            paths = (record.path for generation in self._by_stream.values() for record in generation.records)
            return any(f"{path}/".startswith(f"{gap.path}/") for path in paths)
        generation = self._by_stream.get(gap.stream)
        if generation is None:
            return False
        return generation.whole or (gap.end is not None and generation.size >= gap.end)

    def _has_resumed_after(self, writer: str) -> bool:
        """Whether a collector began after that one was stopped. A compactor stands for all that were.

        An import does not count, since it may be of an older copy.
        """
        stops = {
            life.writer: life.seal.time
            for life in self.lives.values()
            if life.seal and life.seal.reason == STOPPED
        }
        stop = stops.get(writer) or max(stops.values(), default=math.inf)
        later = (life for life in self.lives.values() if life.started > stop)
        return any(life.seal is None or life.seal.reason != IMPORTED for life in later)

    def _was_seen_earlier(self, stream: str) -> bool:
        """Whether a stream is of a file that was already stored from another copy of its directory."""
        records = self._by_stream[stream].records if stream in self._by_stream else []
        return any(other.born < own.born for own in records if own.id == stream for other in records)

    def fingerprint_at(self, generation: Generation, size: int) -> int | None:
        """The fingerprint of a generation's first `size` bytes, or None if they cannot be read."""
        problems: list[str] = []

        def read(offset: int, length: int) -> bytes:
            return b"".join(chunk for _, chunk in self._walk(generation, offset, offset + length, problems))

        found = fingerprint(read, size)
        streams = {id for record in generation.records for id in (record.id, record.base)}
        streams |= {one.piece.stream for one in generation.extents}  # Those of a base's base too.
        is_altered = not self._erased.isdisjoint(streams)
        return None if problems or is_altered else found


def since_last_handover(writers: Sequence[str]) -> list[str]:
    """Those that know every file which is still followed."""
    last = _last_successor(writers)
    return [writer for writer in writers if writer >= last]


def _narrowed(segment: Segment, wants: StreamFilter) -> Segment:
    index = segment.contents
    streams = list(filter(wants, index.streams))
    unwanted = {one.id for one in index.streams}.difference(one.id for one in streams)
    pieces = [piece for piece in index.pieces if piece.stream not in unwanted]
    return segment._replace(contents=replace(index, streams=streams, pieces=pieces))


def _last_successor(writers: Sequence[str]) -> str:
    return max(filter(is_successor, writers), default="")


def _missing(generation: Generation, start: int, end: int, cause: str) -> str:
    return f"Bytes {start}-{end} of {generation.latest.path} cannot be read. {cause}".rstrip()
