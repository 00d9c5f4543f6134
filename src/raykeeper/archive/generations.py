"""Assembles each file's generations from the streams of many writers, with each byte once."""

from __future__ import annotations

from collections import Counter, defaultdict
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass, field
from itertools import combinations, product
from operator import attrgetter
from typing import NamedTuple

from msgspec.structs import replace

from raykeeper.archive.records import Erasure, Piece, StreamRecord
from raykeeper.archive.segment import Segment

_RECENT_LIVES = 8  # More than one, since generations can have equal times.
_BY_NEWS, _BY_SIZE = attrgetter("gone", "time"), attrgetter("size", "time")


class Extent(NamedTuple):
    """A piece of a file, and the segment that holds it."""

    piece: Piece
    segment: Segment


@dataclass(slots=True)
class Generation:
    """The bytes that one file held between its creation and its removal or truncation."""

    records: list[StreamRecord] = field(default_factory=list)
    extents: list[Extent] = field(default_factory=list)  # Sorted by offset. They may overlap.
    sites: set[str] = field(default_factory=set)
    expired: int = 0  # So many of its first bytes have, or were dropped.
    erasures: Sequence[Erasure] = ()

    @property
    def latest(self) -> StreamRecord:
        return self.records[0] if len(self.records) == 1 else max(self.records, key=_BY_NEWS)

    @property
    def longest(self) -> StreamRecord:
        return self.records[0] if len(self.records) == 1 else max(self.records, key=_BY_SIZE)

    @property
    def size(self) -> int:
        return self.longest.size

    @property
    def kept(self) -> int:
        return self.size - self.expired

    @property
    def dropped(self) -> int:
        """So many of its first bytes were, on request."""
        return min(self.size, max((one.end for one in self.erasures if one.is_dropped), default=0))

    @property
    def is_dropped(self) -> bool:
        return any(one.is_dropped and one.end >= self.size for one in self.erasures)

    @property
    def seen(self) -> int:
        return self.records[0].seen if len(self.records) == 1 else max(one.seen for one in self.records)

    @property
    def whole(self) -> bool:
        return any(record.whole for record in self.records)

    @property
    def stream_ids(self) -> set[str]:
        return {record.id for record in self.records}

    @property
    def inodes(self) -> set[str]:
        return {record.inode for record in self.records if record.inode}

    @property
    def age_order(self) -> tuple[float, int]:
        if len(self.records) == 1:
            return self.records[0].age_order
        return max(record.modified for record in self.records), min(record.born for record in self.records)

    def absorb(self, other: Generation) -> None:
        self.records += other.records
        self.extents = _distinct(self.extents + other.extents)
        self.sites |= other.sites


# The fingerprint of a generation's first so many bytes, or None if they cannot be read.
Fingerprinter = Callable[[Generation, int], int | None]


def assemble(
    segments: Iterable[tuple[str, Segment]], fingerprint_at: Fingerprinter
) -> dict[tuple[str, str], list[Generation]]:
    """Take (site, segment) in the order written. Give generations by (channel, name), oldest first."""
    streams = _streams(segments)
    copies = _sites_of_copies(streams)
    renamed = _later_names(streams)
    by_name: dict[tuple[str, str], list[Generation]] = defaultdict(list)
    for stream in streams:
        record = stream.latest
        by_name[record.channel, renamed.get(record.id, record.name)].append(stream)
    return {
        name: own if len(own) == 1 else _generations(own, copies, fingerprint_at)
        for name, own in by_name.items()
    }


def _generations(
    streams: Iterable[Generation], copies: set[frozenset[str]], fingerprint_at: Fingerprinter
) -> list[Generation]:
    """Of one name."""
    known: list[Generation] = []
    positions: dict[tuple[str, str], list[int]] = defaultdict(list)
    for stream in sorted(streams, key=lambda stream: (stream.age_order, stream.size)):
        record = stream.latest
        others = _worth_comparing(record, positions)
        candidates = [known[n] for n in others if _may_be_twins(stream, known[n], copies)]
        if twin := _find_twin(stream, candidates, fingerprint_at):
            twin.absorb(stream)
        else:
            positions[record.writer, record.inode].append(len(known))
            known.append(stream)
    return _in_order(_without_copied(known, fingerprint_at))


def _worth_comparing(record: StreamRecord, positions: Mapping[tuple[str, str], list[int]]) -> list[int]:
    """Of a log's older generations, by writer and inode, those that may be the same as this one.

    A file may have been truncated thousands of times, and what it held long before is not what it holds now.
    """
    return sorted(
        position
        for (writer, inode), own in positions.items()
        if writer != record.writer
        for position in (own[-_RECENT_LIVES:] if inode and inode == record.inode else own)
    )


def _later_names(streams: Iterable[Generation]) -> dict[str, str]:
    """For each stream that another continues, the name that the file had in the end."""
    successors = {stream.latest.base: stream.latest for stream in streams if stream.latest.base}
    names: dict[str, str] = {}
    for first, record in successors.items():
        chain = {first}
        while record.id in successors and record.id not in chain and record.id not in names:
            chain.add(record.id)
            record = successors[record.id]
        names |= dict.fromkeys(chain, names.get(record.id, record.name))
    return names


def _distinct(extents: Iterable[Extent]) -> list[Extent]:
    unique = {(e.piece.offset, e.piece.length, e.segment.key, e.piece.stream): e for e in extents}
    return [unique[key] for key in sorted(unique)]


def _streams(segments: Iterable[tuple[str, Segment]]) -> list[Generation]:
    streams: dict[str, Generation] = defaultdict(Generation)
    records: dict[tuple[str, str], StreamRecord] = {}
    for site, segment in segments:
        for record in segment.contents.streams:
            known = records.get((record.id, record.writer))
            if known is None or known.news_order <= record.news_order:
                records[record.id, record.writer] = record
            streams[record.id].sites.add(site)
        for piece in segment.contents.pieces:
            streams[piece.stream].extents.append(Extent(piece, segment))
    for record in records.values():
        streams[record.id].records.append(record)
    described = {key: stream for key, stream in streams.items() if stream.records}
    inherited = {
        key: _inherited(one.longest, described) for key, one in described.items() if one.longest.base
    }
    for key, stream in described.items():
        if key in inherited or len(stream.extents) > 1:
            stream.extents = _distinct(inherited.get(key, []) + stream.extents)
    return list(described.values())


def _inherited(record: StreamRecord, streams: Mapping[str, Generation]) -> list[Extent]:
    extents = []
    end, visited = record.base_size, {record.id}
    while record.base in streams and record.base not in visited:
        base = streams[record.base]
        extents += [
            Extent(replace(piece, length=min(piece.length, end - piece.offset)), segment)
            for piece, segment in base.extents
            if piece.offset < end
        ]
        record = base.longest
        end = min(end, record.base_size)
        visited.add(record.id)
    return extents


def _sites_of_copies(streams: Sequence[Generation]) -> set[frozenset[str]]:
    """The pairs of sites that have no inode in common, so that inodes say nothing between them."""
    inodes: dict[str, set[str]] = defaultdict(set)
    for stream in streams if len({site for one in streams for site in one.sites}) > 1 else ():
        for site in stream.sites:
            inodes[site] |= stream.inodes
    return {frozenset((a, b)) for a, b in combinations(inodes, 2) if inodes[a].isdisjoint(inodes[b])}


def _may_be_twins(one: Generation, other: Generation, copies: set[frozenset[str]]) -> bool:
    """Two generations can hold equal bytes. They stay apart if anyone has seen them to be two."""
    if one.latest.snapshot or other.latest.snapshot:
        return False
    if not {record.writer for record in one.records}.isdisjoint(record.writer for record in other.records):
        return False
    if not one.inodes or not other.inodes:
        return True
    if one.inodes.isdisjoint(other.inodes):
        return all(frozenset(pair) in copies for pair in product(one.sites, other.sites))
    if _continues(one, other) or _continues(other, one):
        return True  # Its writer compared the bytes, which counts for more than a time that can be set back.
    earlier, later = sorted((one, other), key=lambda generation: generation.age_order[0])
    return later.seen >= earlier.size or later.age_order[0] == earlier.age_order[0]


def _continues(one: Generation, other: Generation) -> bool:
    return any(record.base in other.stream_ids and record.base_size == other.size for record in one.records)


def _find_twin(
    stream: Generation, candidates: Sequence[Generation], fingerprint_at: Fingerprinter
) -> Generation | None:
    """The generation that another writer made of the same file: one is the start of the other."""
    record = stream.longest

    def unlikeness(other: Generation) -> tuple[bool, ...]:
        return (
            record.base not in other.stream_ids,
            other.size == 0,
            other.inodes.isdisjoint(stream.inodes),
            other.longest.fingerprint != record.fingerprint,
            other.latest.path != stream.latest.path,
        )

    for other in sorted(candidates, key=unlikeness):
        if record.base in other.stream_ids and other.size == record.base_size:
            return other
        shorter, longer = sorted((stream, other), key=lambda generation: generation.size)
        same_size = shorter.size == longer.size
        expected = longer.longest.fingerprint if same_size else fingerprint_at(longer, shorter.size)
        if expected == shorter.longest.fingerprint or (expected is None and _are_one_file(stream, other)):
            return other
    return None


def _are_one_file(one: Generation, other: Generation) -> bool:
    """By their records, where the bytes that would tell have expired or were erased."""
    if any(a.longest.base in b.stream_ids for a, b in ((one, other), (other, one))):
        return True
    # An inode without a birth time proves nothing.
    return any("." in inode for inode in one.inodes & other.inodes) and not (
        one.latest.gone or other.latest.gone
    )


def _without_copied(known: list[Generation], fingerprint_at: Fingerprinter) -> list[Generation]:
    """logrotate's copytruncate copies a file to a rotated name, and then empties it."""
    rotated = [one for one in known if one.latest.rank > 0]
    if not rotated:
        return known
    lives = Counter(inode for one in known for inode in one.inodes)
    return [
        one
        for one in known
        if not (any(lives[inode] > 1 for inode in one.inodes) and _has_copy(one, rotated, fingerprint_at))
    ]


def _has_copy(one: Generation, rotated: Sequence[Generation], fingerprint_at: Fingerprinter) -> bool:
    if not one.latest.gone or one.whole or one.latest.rank or not one.size:
        return False
    return any(
        other.age_order[1] > one.age_order[1]
        and other.size >= one.size
        and other.inodes.isdisjoint(one.inodes)
        and fingerprint_at(other, one.size) == one.longest.fingerprint
        for other in rotated
    )


def _in_order(generations: list[Generation]) -> list[Generation]:
    if len(generations) == 1:
        return generations
    by_age = sorted(generations, key=lambda generation: generation.age_order)
    kept = [generation for generation in by_age[:-1] if not generation.latest.snapshot] + by_age[-1:]
    # Copying a directory can reset its times, so among files that one writer saw together, names decide.
    together: dict[str, list[int]] = defaultdict(list)
    for position, generation in enumerate(kept):
        if not generation.latest.gone:
            together[generation.latest.writer].append(position)
    for positions in together.values():
        by_rank = sorted((kept[position] for position in positions), key=lambda g: -g.latest.rank)
        for position, generation in zip(positions, by_rank, strict=True):
            kept[position] = generation
    return kept
