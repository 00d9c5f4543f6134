"""From the streams of many writers to the generations of each file, each byte once."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass, field
from typing import NamedTuple

from raykeeper.archive.records import Piece, Stream
from raykeeper.archive.segment import Segment


class Extent(NamedTuple):
    piece: Piece
    segment: Segment


@dataclass
class Generation:
    """The bytes that one file held between its creation and its removal or truncation."""

    records: list[Stream] = field(default_factory=list)
    extents: list[Extent] = field(default_factory=list)  # Sorted by offset. They may overlap.
    inodes: dict[str, set[str]] = field(default_factory=dict)  # By site.

    @property
    def latest(self) -> Stream:
        return max(self.records, key=lambda record: (record.gone, record.time))

    @property
    def longest(self) -> Stream:
        return max(self.records, key=lambda record: (record.size, record.time))

    @property
    def size(self) -> int:
        return max(record.size for record in self.records)

    @property
    def seen(self) -> int:
        return max(record.seen for record in self.records)

    @property
    def whole(self) -> bool:
        return any(record.whole for record in self.records)

    @property
    def stream_ids(self) -> set[str]:
        return {record.id for record in self.records}

    @property
    def age_order(self) -> tuple[float, int]:
        return max(record.modified for record in self.records), min(record.born for record in self.records)

    def absorb(self, other: Generation) -> None:
        self.records += other.records
        self.extents = sorted(self.extents + other.extents, key=_offset)
        for site, inodes in other.inodes.items():
            self.inodes.setdefault(site, set()).update(inodes)


# The fingerprint of a generation's first so many bytes, or None if they cannot be read.
Fingerprinter = Callable[[Generation, int], int | None]


def assemble(
    segments: Iterable[tuple[str, Segment]], fingerprint_at: Fingerprinter
) -> dict[tuple[str, str], list[Generation]]:
    """Take (site, segment) in the order written. Give generations by (channel, name), oldest first."""
    by_name: dict[tuple[str, str], list[Generation]] = defaultdict(list)
    for stream in sorted(_streams(segments), key=lambda stream: stream.age_order):
        record = stream.latest
        known = by_name[record.channel, record.name]
        twin = None if record.snapshot else _find_twin(stream, known, fingerprint_at)
        if twin:
            twin.absorb(stream)
        else:
            known.append(stream)
    return {name: _in_order(generations) for name, generations in by_name.items()}


def _offset(extent: Extent) -> int:
    return extent.piece.offset


def _streams(segments: Iterable[tuple[str, Segment]]) -> list[Generation]:
    streams: dict[str, Generation] = defaultdict(Generation)
    records: dict[tuple[str, str], tuple[str, Stream]] = {}
    for site, segment in segments:
        for record in segment.contents.streams:
            known = records.get((record.id, record.writer))
            if known is None or known[1].time <= record.time:
                records[record.id, record.writer] = site, record
        for piece in segment.contents.pieces:
            streams[piece.stream].extents.append(Extent(piece, segment))
    for site, record in records.values():
        streams[record.id].records.append(record)
        if record.inode:
            streams[record.id].inodes.setdefault(site, set()).add(record.inode)
    for stream in streams.values():
        stream.extents.sort(key=_offset)
    return [stream for stream in streams.values() if stream.records]


def _find_twin(
    stream: Generation, known: Sequence[Generation], fingerprint_at: Fingerprinter
) -> Generation | None:
    """The generation that another writer made of the same file."""

    def unlikeness(other: Generation) -> tuple[bool, bool, bool]:
        return (
            other.latest.inode != stream.latest.inode,
            other.longest.fingerprint != stream.longest.fingerprint,
            other.latest.path != stream.latest.path,
        )

    for other in sorted((other for other in known if _may_be_twins(stream, other)), key=unlikeness):
        shorter, longer = sorted((stream, other), key=lambda generation: generation.size)
        same_size = shorter.size == longer.size
        expected = longer.longest.fingerprint if same_size else fingerprint_at(longer, shorter.size)
        if expected == shorter.longest.fingerprint:
            return other
    return None


def _may_be_twins(one: Generation, other: Generation) -> bool:
    """Two generations can hold equal bytes. They stay apart if anyone has seen them to be two."""
    if any(inodes.isdisjoint(other.inodes.get(site, inodes)) for site, inodes in one.inodes.items()):
        return False
    writers = {record.writer for record in one.records}
    return not other.latest.snapshot and writers.isdisjoint(record.writer for record in other.records)


def _in_order(generations: list[Generation]) -> list[Generation]:
    if len(generations) == 1:
        return generations
    by_age = sorted(generations, key=lambda generation: generation.age_order)
    kept = [generation for generation in by_age[:-1] if not generation.latest.snapshot] + by_age[-1:]
    # Copying a directory can reset its times, so among files that are still there the names decide.
    present = iter(sorted((g for g in kept if not g.latest.gone), key=lambda g: -g.latest.rank))
    return [generation if generation.latest.gone else next(present) for generation in kept]
