"""One log, through all of its rotations."""

from __future__ import annotations

from collections.abc import Iterator, Mapping, Sequence

from msgspec import Struct
from msgspec.structs import replace

from raykeeper.archive.generations import Generation
from raykeeper.archive.reader import ArchiveReader
from raykeeper.archive.records import MAX_FRAME, unescape_path
from raykeeper.errors import DamageError

_FIRST_BLOCK = 64 << 10


class LogFile(Struct, frozen=True, eq=False, gc=False):
    """One archived log, through all of its rotations.

    `name` is relative to Ray's logs/ folder. `node` is None for a file that several nodes share.
    """

    name: str
    run: str
    cluster: str
    node: str | None
    place: str  # Names the log directory: its first node, or its host if no node ever started.
    labels: Mapping[str, str]  # What is known of: worker, job, submission, pid and ip.
    generations: Sequence[Generation]
    reader: ArchiveReader
    kind: str  # As its name says.
    size: int
    modified: float

    def __repr__(self) -> str:
        return f"LogFile({self.id!r})"

    @property
    def id(self) -> str:
        return f"{self.node or self.place}/{self.name}"

    def narrowed_to(self, generations: Sequence[Generation]) -> LogFile:
        size, modified = extent_of(generations)
        return replace(self, generations=generations, size=size, modified=modified)

    @property
    def paths(self) -> list[str]:
        """Where each generation goes in Ray's tree, oldest first.

        A file that Ray still had keeps its name. What Ray had deleted or truncated continues the
        numbering of rotated files, or is marked `earlier` where that would put it out of order.
        """
        records = [generation.latest for generation in self.generations]
        paths: dict[int, str] = {}
        newest = records[-1]
        # A file can be the newest without its name, if it was written to after another had taken that.
        is_supplanted = any(
            not one.gone and (one.path, one.writer) == (newest.path, newest.writer) for one in records
        )
        for number, record in reversed(list(enumerate(records))):
            path = unescape_path(record.path)
            if (not record.gone or (record is newest and not is_supplanted)) and path not in paths.values():
                paths[number] = path
        oldest_kept = min(paths)
        rank = max(records[number].rank for number in paths)
        for number in reversed(range(len(records))):
            if number < oldest_kept:
                rank += 1
                paths[number] = f"{self.name}.{rank}"
            elif number not in paths:
                paths[number] = f"{self.name}.earlier-{number + 1}"
        return [paths[number] for number in range(len(records))]

    def stream(self, tail: int | None = None) -> Iterator[bytes]:
        """The log's bytes, or its last `tail` lines. All that is intact comes before any `DamageError`."""
        problems = []
        for generation, start in zip(self.generations, self.starts(tail), strict=True):
            try:
                yield from self.reader.read(generation, start)
            except DamageError as error:
                problems.append(str(error))
        if problems:
            raise DamageError("\n".join(problems))

    def read(self, tail: int | None = None) -> bytes:
        return b"".join(self.stream(tail))

    def ranges(self, start: int = 0, end: int | None = None) -> Iterator[tuple[Generation, int, int]]:
        """A byte range that counts through all rotations, as a range of each generation that it touches."""
        base = 0
        for part in self.generations:
            low, high = (
                max(part.expired, start - base),
                part.size if end is None else min(part.size, end - base),
            )
            base += part.size
            if low < high:
                yield part, low, high

    def chunks(self, start: int = 0, end: int | None = None) -> Iterator[bytes]:
        """The bytes of such a range, up to the end of the first generation that is damaged."""
        for part in self.ranges(start, end):
            yield from self.reader.read(*part)

    def sample(self, size: int, *, of_end: bool = False) -> bytes:
        """Its oldest file's start, or its newest's end. Empty if damaged: whoever reads the log is told."""
        generation = self.generations[-1 if of_end else 0]
        start = max(generation.expired, generation.size - size if of_end else 0)
        try:
            return b"".join(self.reader.read(generation, start, start + size))
        except DamageError:
            return b""

    def starts(self, tail: int | None, *, end: int | None = None) -> list[int]:
        """Where in each generation the last `tail` lines begin: those before `end` in the newest one."""
        starts = [part.expired if tail is None else part.size for part in self.generations]
        if end is not None:
            starts[-1] = min(starts[-1], end)
        breaks_to_pass = tail or 0
        at_the_end = True
        for number in reversed(range(len(starts)) if tail else ()):
            block = _FIRST_BLOCK
            while (end := starts[number]) > (first := self.generations[number].expired):
                start = starts[number] = max(first, end - block)
                block = min(2 * block, MAX_FRAME)
                try:
                    data = b"".join(self.reader.read(self.generations[number], start, end))
                except DamageError:
                    return starts  # Reading from here reports it.
                # The newline that ends the last line starts no further one.
                position = len(data) - 1 if at_the_end else len(data)
                at_the_end = False
                while (position := data.rfind(b"\n", 0, position)) >= 0:
                    breaks_to_pass -= 1
                    if not breaks_to_pass:
                        starts[number] += position + 1
                        return starts
        return starts


def extent_of(generations: Sequence[Generation]) -> tuple[int, float]:
    """Their size, and when they were last written."""
    if len(generations) == 1 and len(records := generations[0].records) == 1:
        return records[0].size, records[0].modified
    return sum(one.size for one in generations), max(one.age_order for one in generations)[0]
