"""Checks an archive, and names each file and range that cannot be read."""

from __future__ import annotations

from collections.abc import Callable, Iterator
from dataclasses import dataclass, field
from typing import NamedTuple

from raykeeper.archive.fanout import FanOut, LocalFanOut
from raykeeper.archive.generations import Generation
from raykeeper.archive.keys import RunKey
from raykeeper.archive.ranges import RangeSet
from raykeeper.archive.reader import ArchiveReader
from raykeeper.archive.records import FILE_CHANNEL
from raykeeper.archive.segment import read_segment
from raykeeper.archive.stores.protocol import Store
from raykeeper.errors import DamageError, MissingObjectError, PrunedError
from raykeeper.history.archive import Archive
from raykeeper.history.logdir import LogDirectory
from raykeeper.history.overview import DirectorySummary
from raykeeper.history.runview import each_view
from raykeeper.records.removed_jobs import removed_jobs

_SUMMARY_ADVICE = "No logs are lost: `raykeeper compact RUN` makes it again."


@dataclass(frozen=True)
class Damage:
    """A range of a file that cannot be read or, with no `file`, an object that is at fault."""

    cluster: str
    run: str
    detail: str
    node: str | None = None
    file: str | None = None
    start: int | None = None
    end: int | None = None


@dataclass
class Verified:
    """What `verify` checked, and the damage that it found."""

    contents: bool
    runs: int = 0
    files: int = 0
    segments: int = 0
    size: int = 0  # Bytes stored.
    gaps: int = 0
    damage: list[Damage] = field(default_factory=list)


class _Task(NamedTuple):
    run: RunKey
    place: DirectorySummary
    contents_up_to: float  # A directory that has more bytes stored gets only its structure checked.


class _Inspected(NamedTuple):
    task: _Task
    segments: list[tuple[str, int]]
    files: int
    gaps: int
    damage: list[Damage]


def verify(
    archive: Archive,
    ref: str | None = None,
    *,
    contents: bool = True,
    fan_out: FanOut | None = None,
    progress: Callable[[Verified], None] = lambda so_far: None,
) -> Verified:
    """Check every run, a cluster's, or the one that holds a REF. Damage is returned, not raised."""
    fan_out = fan_out or LocalFanOut(archive.store)
    result = Verified(contents)
    of_catalogs: list[Damage] = []

    def tasks(limit: int) -> Iterator[_Task]:
        for view in each_view(archive.store, archive.listing(ref)):
            view.refresh()  # Also finds the directories that have no summary.
            result.runs += 1
            problems = view.catalog.damage.values()
            of_catalogs.extend(Damage(*view.key, f"{problem} {_SUMMARY_ADVICE}") for problem in problems)
            try:
                removed_jobs(view.store, view.key)
            except DamageError as error:
                of_catalogs.append(Damage(*view.key, str(error)))
            yield from (_Task(view.key, place, limit) for place in view.places)

    limit = fan_out.batch_size if contents else -1
    for found in fan_out.map(_inspect, tasks(limit)):
        is_large = contents and sum(size for _, size in found.segments) > limit
        if is_large and not all(fan_out.map(_is_sound, found.segments)):
            (found,) = fan_out.map(_inspect, [found.task._replace(contents_up_to=float("inf"))])
        result.files += found.files
        result.segments += len(found.segments)
        result.size += sum(size for _, size in found.segments)
        result.gaps += found.gaps
        result.damage += found.damage
        progress(result)
    result.damage += of_catalogs
    return result


def _is_sound(store: Store, listed: tuple[str, int]) -> bool:
    try:
        segment = read_segment(store, *listed)
        segment.check_seam(store)
        segment.check_frames(store)
    except (DamageError, MissingObjectError):
        return False
    return True


def _inspect(store: Store, task: _Task) -> _Inspected:
    try:
        directory = LogDirectory(store, task.run, task.place)
        reader = directory.reader
        faults: dict[tuple[str, int], str] = {}
        if sum(segment.size for segment in reader.segments) <= task.contents_up_to:
            checked: set[str] = set()
            while not _check_contents(store, reader, checked, faults):
                directory.refresh(task.place)
    except PrunedError:
        return _Inspected(task, [], 0, 0, [])
    node = directory.nodes[0]["id"] if directory.nodes else None
    named = [
        (log.node, path, generation)
        for log in directory.logs
        for generation, path in zip(log.generations, log.paths, strict=True)
    ]
    named += [
        (node, f"{channel} records: {name}", generation)
        for (channel, name), generations in reader.generations.items()
        if channel != FILE_CHANNEL
        for generation in generations
    ]
    damage = [
        Damage(*task.run, "These bytes cannot be read.", owner, path, start, end)
        for owner, path, generation in named
        for start, end in _lost(generation, faults)
    ]
    damage += [
        Damage(*task.run, problem, node) for problem in dict.fromkeys([*reader.damage, *faults.values()])
    ]
    segments = [(segment.key, segment.size) for segment in reader.segments]
    return _Inspected(task, segments, len(directory.logs), directory.counts().gaps, damage)


def _check_contents(
    store: Store, reader: ArchiveReader, checked: set[str], faults: dict[tuple[str, int], str]
) -> bool:
    """Note each bad frame by segment and number. False if a segment was merged away meanwhile."""
    for segment in reader.segments:
        for number in range(-1, len(segment.contents.frames)) if segment.key not in checked else ():
            try:
                if number < 0:
                    segment.check_seam(store)
                else:
                    segment.frame(store, number)
            except DamageError as error:
                faults[segment.key, number] = str(error)
            except MissingObjectError:
                return False
        checked.add(segment.key)
    return True


def _lost(generation: Generation, faults: dict[tuple[str, int], str]) -> list[tuple[int, int]]:
    intact = RangeSet()
    intact.add(0, generation.expired)
    for piece, segment in generation.extents:
        if (segment.key, piece.frame) not in faults:
            intact.add(piece.offset, piece.end)
    return intact.holes(generation.size)
