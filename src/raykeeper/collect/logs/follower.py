"""Turns one open file into streams: the bytes it gains, and a new generation when it starts over."""

from __future__ import annotations

import contextlib
import os
import time
from dataclasses import dataclass

from msgspec.structs import replace

from raykeeper.archive.erasure import ErasureSet
from raykeeper.archive.records import (
    FINGERPRINT_WINDOW,
    GapRecord,
    StreamRecord,
    escape_path,
    fingerprint_of,
)
from raykeeper.archive.segment import SegmentBuilder
from raykeeper.collect.logs.tree import TrackedFile
from raykeeper.host.files import has_writer
from raykeeper.raycompat.logs.labels import describe_log
from raykeeper.raycompat.logs.layout import (
    is_finished,
    is_of_a_process,
    is_output,
    is_rewritten_in_place,
    logical_name,
)
from raykeeper.raycompat.logs.routine import is_routine, shows_work

SNAPSHOT_INTERVAL = 30.0
# Versions in a row that never grew, after which a file counts as rewritten in place.
_REWRITES_TO_TELL = 3
_MOST_ROUTINE = 1 << 20
_MOST_TRUNCATION_GAPS = 3  # One more then stands for all the rest.
_TRUNCATED = "It was truncated. Bytes written just before may be missing."
_TRUNCATED_OFTEN = "It was truncated many times. Bytes written just before each time may be missing."


def stream_gap(stream: StreamRecord, reason: str, detail: str, end: int | None = None) -> GapRecord:
    return GapRecord(reason, detail, stream.path, stream.id, stream.size, end)


@dataclass(slots=True, eq=False)
class FileFollower:
    """Follows one open file into a stream.

    `stream` runs ahead of the store by at most one segment, which is retried until it is stored.
    """

    file: TrackedFile
    writer: str
    stream: StreamRecord
    announced: bool = False
    changed_at: float = 0.0
    erasures: ErasureSet | None = None
    _started_at: float = 0.0
    _grew: bool = False
    _rewrites: int = 0
    _truncations: int = 0

    @classmethod
    def begin(cls, file: TrackedFile, writer: str) -> FileFollower:
        return cls(file, writer, _new_stream(file, writer, file.born, snapshot=False))

    @property
    def backlog(self) -> int:
        return max(0, self.file.size - self.stream.size)

    def resume(self, stream: StreamRecord) -> None:
        """Go on from an earlier writer's stream. Nothing is stored until something changes."""
        self.stream = replace(stream, id=_new_stream_id(), base=stream.id, base_size=stream.size)
        if stream.snapshot and is_output(stream.name):
            self.stream = replace(self.stream, snapshot=False)
        self.announced = True
        if self.file.shrank_to is not None:
            # That may have been before this stream began. Its fingerprint decides.
            self.file.shrank_to = max(self.file.shrank_to, stream.size)

    def is_resting(self, now: float) -> bool:
        """A file that is rewritten in place is stored at a bounded rate."""
        stream = self.stream
        waiting = stream.snapshot and stream.size == stream.seen > 0 and not self.file.gone
        return waiting and 0 <= now - self._started_at < SNAPSHOT_INTERVAL

    def has_only_routine_news(self) -> bool:
        """Whether it has gained nothing but what Ray writes on a timer, on a node that runs nothing."""
        file, stream = self.file, self.stream
        if (
            not self.announced
            or file.gone
            or file.descriptor is None
            or escape_path(file.path) != stream.path
        ):
            return False
        with contextlib.suppress(OSError):
            if is_rewritten_in_place(stream.name):
                return not shows_work(os.pread(file.descriptor, _MOST_ROUTINE, 0))
            if not is_of_a_process(file.path) and file.shrank_to is None and self.backlog <= _MOST_ROUTINE:
                return is_routine(os.pread(file.descriptor, self.backlog, stream.size))
        return False

    def take(self, descriptor: int, builder: SegmentBuilder, now: float) -> bool:
        """Add the file's news to a segment while there is room, and say whether that was all of it."""
        file, before = self.file, self.stream
        size, shrank_to, file.shrank_to = file.size, file.shrank_to, None
        if size < before.seen and shrank_to is None:
            shrank_to = size
        truncated = shrank_to is not None and shrank_to < before.size
        is_declared = before.snapshot or self._truncations > _MOST_TRUNCATION_GAPS
        if shrank_to is not None and not truncated and not is_declared:
            builder.gaps.append(
                GapRecord("truncated", "It was truncated before it had been read.", before.path)
            )
        # A new version can differ from the last in its middle alone.
        truncated |= before.snapshot and 0 < before.size == size and before.modified != file.modified_ns / 1e9
        while True:
            stream = self.stream
            wanted = 0 if builder.is_full else min(builder.frame_size, max(0, size - stream.size))
            data = os.pread(descriptor, wanted, stream.size) if wanted else b""
            # Check after reading: a truncation at any time before now then shows.
            head, tail = _ends(descriptor, stream.size)
            short = len(tail) < _window(stream.size)
            if truncated or short or fingerprint_of(head, tail) != stream.fingerprint:
                status = os.fstat(descriptor)
                size = file.size = status.st_size
                file.modified_ns, truncated = status.st_mtime_ns, False
                if size == 0 and is_rewritten_in_place(stream.name):
                    return True  # Caught between the truncation and the write.
                self._start_over(builder, now)
                continue
            if data:
                self._append(data, head, tail, builder, now, grew=self.announced and stream is before)
            if len(data) < wanted:
                size = self.stream.size
            if self.stream.size >= size or not wanted:
                break
        held = is_finished(file.path) and bool(has_writer(descriptor))
        self.stream = replace(self.stream, held=held)
        self._describe(builder, now, before, seen=max(size, self.stream.size))
        return self.stream.size >= size

    def report(self, builder: SegmentBuilder, now: float) -> None:
        """Record how far the stream got, after a read has failed."""
        self._publish(builder, now, replace(self.stream, seen=max(self.file.size, self.stream.size)))

    def _append(
        self, data: bytes, head: bytes, tail: bytes, builder: SegmentBuilder, now: float, *, grew: bool
    ) -> None:
        stream = self.stream
        size = stream.size + len(data)
        # The mark covers the backlog too: it was written by now, though a later flush will store it.
        mark = max(size, self.file.size), self.file.modified_ns // 1_000_000
        if self.erasures:
            self.erasures.add_to(builder, stream.id, stream.size, data, [mark])
        else:
            builder.add(stream.id, stream.size, data, [mark])
        if len(head) < FINGERPRINT_WINDOW:
            head += data[: FINGERPRINT_WINDOW - len(head)]
            ids, labels = describe_log(logical_name(self.file.path)[0], head)
            if (ids, labels) != (stream.ids, stream.labels):
                stream = replace(stream, ids=ids, labels=labels)
        if grew and stream.size and stream.size == stream.seen:
            self._grew = True
            stream = replace(stream, snapshot=is_rewritten_in_place(stream.name))
        if not stream.size:
            self._started_at = now
        tail = (tail + data[-FINGERPRINT_WINDOW:])[-FINGERPRINT_WINDOW:]
        self.stream = replace(stream, size=size, fingerprint=fingerprint_of(head, tail))

    def _start_over(self, builder: SegmentBuilder, now: float) -> None:
        old = self.stream
        self._rewrites = 0 if self._grew else self._rewrites + 1
        snapshot = old.snapshot or (self._rewrites >= _REWRITES_TO_TELL and not is_output(old.name))
        if not old.snapshot:
            self._publish(builder, now, replace(old, gone=True))
            self._truncations += 1
            if self._truncations <= _MOST_TRUNCATION_GAPS:
                builder.gaps.append(stream_gap(old, "truncated", _TRUNCATED))
            elif self._truncations == _MOST_TRUNCATION_GAPS + 1:
                builder.gaps.append(GapRecord("truncated", _TRUNCATED_OFTEN, old.path))
            if snapshot:
                detail = "It is rewritten in place, so from here on only its latest version is kept."
                builder.gaps.append(GapRecord("rewritten", detail, old.path))
        self.stream = _new_stream(self.file, self.writer, time.time_ns(), snapshot=snapshot)
        self.announced = self._grew = False

    def _describe(self, builder: SegmentBuilder, now: float, before: StreamRecord, *, seen: int) -> None:
        name, rank = logical_name(self.file.path)
        stream = replace(
            self.stream,
            name=escape_path(name),
            path=escape_path(self.file.path),
            rank=rank,
            seen=seen,
            gone=self.file.gone,
        )
        if stream != before or not self.announced:
            modified = max(self.file.modified_ns / 1e9, before.modified if stream.id != before.id else 0)
            self._publish(builder, now, replace(stream, modified=modified))

    def _publish(self, builder: SegmentBuilder, now: float, stream: StreamRecord) -> None:
        # Later records win, so time must not run backwards.
        self.stream = replace(stream, writer=self.writer, time=max(now, stream.time))
        self.announced = True
        builder.streams.append(self.stream)


def _new_stream(file: TrackedFile, writer: str, born: int, *, snapshot: bool) -> StreamRecord:
    name, rank = logical_name(file.path)
    ids, labels = describe_log(name, b"")
    return StreamRecord(
        id=_new_stream_id(),
        writer=writer,
        time=0.0,
        name=escape_path(name),
        path=escape_path(file.path),
        rank=rank,
        born=born,
        inode=file.inode,
        modified=file.modified_ns / 1e9,
        snapshot=snapshot or is_rewritten_in_place(name),
        ids=ids,
        labels=labels,
    )


def _new_stream_id() -> str:
    return os.urandom(8).hex()


def _window(size: int) -> int:
    return min(size, FINGERPRINT_WINDOW)


def _ends(descriptor: int, size: int) -> tuple[bytes, bytes]:
    head = os.pread(descriptor, _window(size), 0) if size else b""
    if size <= FINGERPRINT_WINDOW:
        return head, head
    return head, os.pread(descriptor, FINGERPRINT_WINDOW, size - FINGERPRINT_WINDOW)
