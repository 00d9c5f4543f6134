"""The records in an index and a summary. Fields may be added, with defaults; readers ignore unknown ones."""

from __future__ import annotations

import os
import re
import zlib
from collections.abc import Callable
from typing import Annotated, Any, TypeVar
from urllib.parse import unquote_to_bytes

from msgspec import Meta, Struct
from msgspec.structs import replace

MAX_FRAME = 4 << 20
FINGERPRINT_WINDOW = 32 << 10
FILE_CHANNEL = "file"
# Why a writer sealed: nothing writes to the directory any more; it was told to stop; it was an import.
ENDED, STOPPED, IMPORTED = "ended", "stopped", "imported"

Count = Annotated[int, Meta(ge=0, le=(1 << 63) - 1)]
_EARLIEST, _LATEST = -1e10, 1e11  # The years 1653 and 5138.


class StreamRecord(Struct, frozen=True, omit_defaults=True, kw_only=True, gc=False):
    """One generation of a file, as one writer saw it.

    Its bytes only grow, and only its first writer and that one's successors add any: two writers that shared
    a stream could fill it from either side of a truncation.
    """

    id: str
    writer: str
    time: float
    name: str  # The same for every generation of a log, whatever it is renamed to.
    path: str
    born: int  # When it was first seen, in nanoseconds. Breaks ties in `modified`.
    channel: str = FILE_CHANNEL
    modified: float = 0.0
    size: Count = 0  # Bytes stored.
    seen: Count = 0  # Bytes that the file had, so more than `size` while the writer is behind.
    fingerprint: int = 0
    inode: str = ""
    base: str = ""  # Another writer's stream, whose first `base_size` bytes are this one's too.
    base_size: Count = 0
    handed: Count = 0  # Its bytes before this were stored before the last handover, and may have expired.
    rank: int = 0  # 0 for the current file, 1 for the newest rotated one, and so on.
    gone: bool = False  # No longer at `path`.
    whole: bool = False  # Read to its end after it had gone.
    held: bool = False  # A writer still had it open after it was rotated or moved to `old/`.
    snapshot: bool = False  # Any later generation supersedes it.
    ids: dict[str, str] = {}  # Also listed in summaries.
    labels: dict[str, str] = {}

    @property
    def age_order(self) -> tuple[float, int]:
        return self.modified, self.born

    @property
    def news_order(self) -> tuple[float, int, bool, bool]:
        """Of one writer's records of it, the greatest stands. Times tie after a clock is set back."""
        return self.time, self.size, self.gone, self.whole


class FrameRecord(Struct, frozen=True, array_like=True):
    """The size of one zstd frame, as stored and once decompressed."""

    stored: Count
    raw: Annotated[int, Meta(ge=0, le=MAX_FRAME)]


class Piece(Struct, frozen=True, array_like=True, gc=False):
    """Part of a stream: `length` bytes from `offset`, found `at` bytes into a frame's content."""

    stream: str
    offset: Count
    length: Count
    frame: Count
    at: Count
    marks: list[tuple[int, int]]  # (offset, ms): the bytes before that offset were written by then.

    @property
    def end(self) -> int:
        return self.offset + self.length


class GapRecord(Struct, frozen=True, omit_defaults=True):
    """Something that a writer knew to be missing. `end` is None where nobody can know how much."""

    reason: str
    detail: str
    path: str = ""
    stream: str = ""
    start: int | None = None
    end: int | None = None
    rank: int = 0  # If set, a file of this log with a higher rank shows that nothing is missing.
    before: str = ""  # The stream that it precedes. Whoever saw that file first knows best what did.


class Seal(Struct, frozen=True, omit_defaults=True):
    """A writer's record that it has finished, and why."""

    time: float
    reason: str
    early: bool = False  # Whatever writes to the directory was seen to be still running.


class Handover(Struct, frozen=True, omit_defaults=True):
    """What a writer takes over from those before it, which it then need not read.

    A process's log that it does not describe is wholly stored, if it was there and last written before
    `settled`. The totals are of such files.
    """

    settled: int = 0  # Nanoseconds.
    boot: str = ""
    booted: float = 0.0  # When that boot was, by the clock of that time.
    files: int = 0
    size: Count = 0
    gaps: int = 0
    first_write: float = 0.0


class WriterRecord(Struct, frozen=True, omit_defaults=True, kw_only=True):
    """A writer's account of itself and of the directory that it follows."""

    writer: str
    site: str
    started: float
    time: float
    beat: float = 0.0  # It leaves a summary at least this often while it lives.
    facts: dict[str, str] = {}
    nodes: list[dict[str, str]] = []
    seal: Seal | None = None
    full_since: float = 0.0  # Only in a summary: the archive has had no room for its segments since then.
    handover: Handover | None = None
    has_successor: bool = False  # Only in a summary, which is then its last and lists all of its ids.

    @property
    def news_order(self) -> tuple[float, bool]:
        return self.time, self.seal is not None


class FlushRange(Struct, frozen=True, array_like=True):
    """The flushes `first` to `last` of one writer."""

    writer: str
    first: int
    last: int


class Erasure(Struct, frozen=True, array_like=True):
    """Bytes of a stream that were erased on request. Unless they were dropped, spaces have their place."""

    stream: str
    start: Count
    end: Count
    is_dropped: bool = False  # Only ever from a stream's start.


class SegmentIndex(Struct, frozen=True, omit_defaults=True):
    """The table of contents at the end of a segment."""

    frames: list[FrameRecord] = []
    pieces: list[Piece] = []
    streams: list[StreamRecord] = []
    gaps: list[GapRecord] = []
    lives: list[WriterRecord] = []
    covers: list[FlushRange] = []  # Flushes of other writers that this segment replaces.
    erased: list[Erasure] = []


class SiteSummary(Struct, frozen=True, omit_defaults=True, kw_only=True):
    """Enough about one site to list it, and to tell whether an id can be in it."""

    life: WriterRecord
    heard: float = 0.0  # When the store received it, if it has since been moved to another object.
    flushes: int = 0
    files: int = 0
    size: Count = 0
    gaps: int = 0
    behind: int = 0  # Files that had more bytes than were stored.
    lost: list[GapRecord] = []  # Gaps that no segment could carry, for want of room.
    first_write: float = 0.0
    last_write: float = 0.0
    ids: dict[str, list[str]] = {}
    prefixes: dict[str, list[str]] = {}  # For ids too many to list: each one starts with one of these.
    tables: dict[str, list[dict[str, Any]]] = {}  # Small rows that a list of all runs needs.


def fingerprint(read: Callable[[int, int], bytes], size: int) -> int:
    """Identify a file's first `size` bytes by both of their ends. `read` takes an offset and a length."""
    head = read(0, min(size, FINGERPRINT_WINDOW))
    tail = head if size <= FINGERPRINT_WINDOW else read(size - FINGERPRINT_WINDOW, FINGERPRINT_WINDOW)
    return fingerprint_of(head, tail)


def fingerprint_of(head: bytes, tail: bytes) -> int:
    # 52 bits, so that every JSON reader keeps it exact.
    return (zlib.crc32(head) >> 12) << 32 | zlib.crc32(tail)


def escape_path(path: str) -> str:
    """JSON holds only Unicode, and a file name is bytes."""
    if path.isascii() and "%" not in path:
        return path
    text = os.fsencode(path).decode("utf-8", "surrogateescape")
    return re.sub(r"[%\udc80-\udcff]", lambda match: f"%{ord(match[0]) & 0xFF:02X}", text)


def unescape_path(text: str) -> str:
    return text if text.isascii() and "%" not in text else os.fsdecode(unquote_to_bytes(text))


_Record = TypeVar("_Record", WriterRecord, Seal, StreamRecord, SiteSummary)


def plausible_index(index: SegmentIndex) -> SegmentIndex:
    """With its times within the calendar. A wrong clock must not make the bytes beside them unreadable."""
    streams = [
        one
        if _EARLIEST <= one.modified <= _LATEST and _EARLIEST <= one.time <= _LATEST
        else _clamped(one, "modified", "time")
        for one in index.streams
    ]
    return replace(index, streams=streams, lives=[_life(life) for life in index.lives])


def plausible_summary(summary: SiteSummary) -> SiteSummary:
    ids = {kind: sorted(values) for kind, values in summary.ids.items()}
    return replace(_clamped(summary, "heard", "first_write", "last_write"), life=_life(summary.life), ids=ids)


def _life(life: WriterRecord) -> WriterRecord:
    return replace(
        _clamped(life, "started", "time", "beat", "full_since"),
        seal=life.seal and _clamped(life.seal, "time"),
    )


def _clamped(record: _Record, *times: str) -> _Record:
    return replace(record, **{name: min(max(getattr(record, name), _EARLIEST), _LATEST) for name in times})
