"""Plans which parts of which frames to search, by the index and the times alone. No I/O."""

from __future__ import annotations

import contextlib
import math
from collections.abc import Iterable, Iterator
from dataclasses import dataclass, field
from datetime import datetime, timezone

from raykeeper.archive.generations import Extent, Generation
from raykeeper.archive.records import SegmentIndex
from raykeeper.archive.segment import Segment
from raykeeper.history.logfile import LogFile
from raykeeper.history.search.matcher import Span
from raykeeper.history.search.query import Query
from raykeeper.history.search.scan import FrameSlice

# Read beyond a window of time, for the lines that cross its ends and for context.
_MARGIN = 64 << 10
# Ray names a session in local time, and no zone is further ahead of UTC.
_FURTHEST_ZONE = 14 * 3600
# A collector that is running sees a new file well within this.
_NOTICED_WITHIN = 60.0


@dataclass(eq=False)
class SearchTarget:
    """A file to search. Its cuts follow each other. One that has no extent is a hole."""

    log: LogFile
    generation: Generation
    path: str
    window: Span
    cuts: list[tuple[FrameSlice, Extent | None]] = field(default_factory=list)
    is_done: bool = False


# A target, and the number of one of its cuts.
Address = tuple[SearchTarget, int]


def plan_file(log: LogFile, generation: Generation, path: str, query: Query) -> SearchTarget | None:
    """None if nothing of it was written in the query's time."""
    window = window_of(log, generation, query.since, query.until)
    if window[0] >= window[1] and (query.since, query.until) != (None, None):
        return None
    target = SearchTarget(log, generation, path, window)
    at = max(generation.expired, 0 if query.numbered else window[0] - _MARGIN)
    end = min(generation.size, window[1] + _MARGIN)
    for extent in generation.extents:
        piece = extent.piece
        start, stop = max(at, piece.offset), min(end, piece.offset + piece.length)
        if start < stop:
            if at < start:
                target.cuts.append((FrameSlice(at, start - at, 0, window), None))
            target.cuts.append(
                (FrameSlice(start, stop - start, piece.at + start - piece.offset, window), extent)
            )
            at = stop
    if at < end:
        target.cuts.append((FrameSlice(at, end - at, 0, window), None))
    return target


def by_frame(targets: Iterable[SearchTarget]) -> Iterator[tuple[Segment, list[Address]]]:
    """Each frame once, with every cut in it, in the order that the files first need them."""
    frames: dict[tuple[str, int], tuple[Extent, list[Address]]] = {}
    for target in targets:
        for number, (_, extent) in enumerate(target.cuts):
            if extent is not None:
                key = extent.segment.key, extent.piece.frame
                frames.setdefault(key, (extent, []))[1].append((target, number))
    for extent, addresses in frames.values():
        if wanted := [address for address in addresses if not address[0].is_done]:
            yield _narrowed(extent.segment, extent.piece.frame), wanted


def _narrowed(segment: Segment, number: int) -> Segment:
    """Just one frame of it, which is little enough to send to another machine."""
    start, end = segment.starts[number : number + 2]
    index = SegmentIndex(frames=[segment.contents.frames[number]])
    if segment.body is None:
        return segment._replace(contents=index, starts=(start, end))
    return segment._replace(contents=index, starts=(0, end - start), body=segment.body[start:end])


def window_of(log: LogFile, generation: Generation, since: float | None, until: float | None) -> Span:
    """A generation's bytes that are not known to be older than `since` or newer than `until`."""
    start, end = generation.expired, generation.size
    if since is None and until is None:
        return start, end
    marks = [mark for extent in generation.extents for mark in extent.piece.marks]
    if since is not None:
        start = min(end, max([start, *(offset for offset, ms in marks if ms + 1 <= since * 1000)]))
    if until is not None and (later := [(offset, ms) for offset, ms in marks if ms > until * 1000]):
        # What was first seen after `until` may have been written before it, in however many pieces.
        first = min(later)[1]
        is_all_later = (
            len(later) == len(marks) and until < _not_begun_before(log, generation) <= first / 1000 + 1
        )
        end = 0 if is_all_later else min(end, max(offset for offset, ms in later if ms == first))
    return start, end


def run_not_begun_before(run: str) -> float:
    with contextlib.suppress(ValueError):
        day, clock = run.split("_")[1:3]
        named = datetime.fromisoformat(f"{day}T{clock.replace('-', ':')}")
        return named.replace(tzinfo=timezone.utc).timestamp() - _FURTHEST_ZONE
    return -math.inf


def _not_begun_before(log: LogFile, generation: Generation) -> float:
    first = min(generation.records, key=lambda record: record.born)
    born, life = first.born / 1e9 - _NOTICED_WITHIN, log.reader.lives.get(first.writer)
    seen_to_appear = first.inode and life is not None and life.started < born
    return max(run_not_begun_before(log.run), born if seen_to_appear else -math.inf)
