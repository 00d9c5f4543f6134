"""Buffers the records that exist only in memory, until they join the logs in a segment."""

from __future__ import annotations

import os
import threading
import time
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import msgspec
from msgspec.structs import replace

from raykeeper import json_codec
from raykeeper.archive.records import (
    FINGERPRINT_WINDOW,
    MAX_FRAME,
    GapRecord,
    StreamRecord,
    escape_path,
    fingerprint_of,
)
from raykeeper.archive.segment import SegmentBuilder
from raykeeper.records.names import ARTIFACT_CHANNEL
from raykeeper.records.removed_jobs import RemovedJob, record_without
from raykeeper.records.state import STATE_CHANNEL

MOST_WAITING = 8 << 20
_OVERFLOW = "Records of {} came faster than the archive took them, and some were dropped."


def json_line(record: object) -> bytes:
    return json_codec.encode_lossy(record) + b"\n"


class MemoryStream:
    """A stream that is written from memory."""

    def __init__(self, writer: str, channel: str, name: str, *, snapshot: bool = False) -> None:
        self._stream = StreamRecord(
            id=os.urandom(8).hex(),
            writer=writer,
            time=0.0,
            name=name,
            path=name,
            born=time.time_ns(),
            channel=channel,
            snapshot=snapshot,
        )
        self._head = self._tail = b""

    def write(self, builder: SegmentBuilder, data: bytes, now: float, **labels: str) -> None:
        stream = self._stream
        for start in range(0, len(data), MAX_FRAME):
            offset, part = stream.size + start, data[start : start + MAX_FRAME]
            builder.add(stream.id, offset, part, [(offset + len(part), int(now * 1000))])
        self._head += data[: FINGERPRINT_WINDOW - len(self._head)]
        self._tail = (self._tail + data[-FINGERPRINT_WINDOW:])[-FINGERPRINT_WINDOW:]
        size, now = stream.size + len(data), max(now, stream.time)
        mark = fingerprint_of(self._head, self._tail)
        self._stream = replace(
            stream, time=now, modified=now, size=size, seen=size, fingerprint=mark, labels=labels
        )
        builder.streams.append(self._stream)


class RecordBuffer:
    """Records that wait for the next segment, as JSON lines in named streams.

    They are on any channel but that of files. Any thread may add to them.
    """

    def __init__(self, writer: str, wake: Callable[[], None]) -> None:
        self.urgent = False
        self.waiting = 0  # Bytes.
        self.writer = writer
        self._wake = wake
        self._lock = threading.Lock()
        self._lines: dict[tuple[str, str], list[bytes]] = {}
        self._patient: dict[tuple[str, str], list[bytes]] = {}
        self._patient_since = 0.0
        self._latest: dict[tuple[str, str], bytes] = {}
        self._latest_patient: dict[tuple[str, str], bytes] = {}
        self._gaps: list[GapRecord] = []
        self._declared: set[GapRecord] = set()
        self._streams: dict[tuple[str, str], MemoryStream] = {}
        self._expired_before = 0.0

    def __bool__(self) -> bool:
        return bool(self._lines or self._latest or self._gaps)

    def append(self, channel: str, name: str, record: object, *, can_wait: bool = False) -> bool:
        """False if too much is waiting for the store. The record is then dropped, and a gap says so.

        One that `can_wait` is worth no segment of its own.
        """
        line = json_line(record)
        with self._lock:
            if fits := self.waiting + len(line) <= MOST_WAITING:
                self._begin_to_wait()
                (self._patient if can_wait else self._lines).setdefault((channel, name), []).append(line)
                self.waiting += len(line)
        if not fits:
            self.declare("dropped", _OVERFLOW.format(f"{channel}/{name}"))
        elif self.waiting > MOST_WAITING // 4:
            self.flush_soon()
        return fits

    def replace(self, channel: str, name: str, record: object, *, can_wait: bool = False) -> None:
        """For a record of which only the latest version matters. Merging drops the others."""
        line = json_line(record)
        if len(line) > MOST_WAITING:
            self.declare("dropped", f"A record of {channel}/{name} was too large to keep.")
            return
        with self._lock:
            self._begin_to_wait()
            self._latest_patient.pop((channel, name), None)
            (self._latest_patient if can_wait else self._latest)[channel, name] = line

    def keep_file(self, name: str, data: bytes) -> bool:
        """The latest version of a file from outside the logs. False if too much is waiting for the store."""
        with self._lock:
            if fits := self.waiting + len(data) <= MOST_WAITING:
                self._latest[ARTIFACT_CHANNEL, escape_path(name)] = data
                self.waiting += len(data)
        return fits

    def declare(self, reason: str, detail: str) -> None:
        """Record a gap, once."""
        gap = GapRecord(reason, detail)
        with self._lock:
            if gap not in self._declared:
                self._declared.add(gap)
                self._gaps.append(gap)

    def flush_soon(self) -> None:
        """Store these records and the logs' news now, whatever the flush interval."""
        if not self.urgent:
            self.urgent = True
            self._wake()

    def has_expired(self, row: Mapping[str, Any]) -> bool:
        """Whether a row of Ray's state, or a task's record, ended in the part of the run that has expired."""
        times = row.get("detail", {}).get("times", {})
        ended = row.get("end_time_ms") or row.get("end_time") or times.get("FAILED") or times.get("FINISHED")
        return isinstance(ended, int | float) and 0 < ended < self._expired_before * 1000

    def expire(self, before: float) -> None:
        """Ray still lists what ended before then, and may have been asked already."""
        self._expired_before = before
        with self._lock:
            for key in [key for key in self._lines if before and key[0] == STATE_CHANNEL]:
                records = ((line, msgspec.json.decode(line)) for line in self._lines.pop(key))
                if kept := [line for line, one in records if not self.has_expired(one.get("row", one))]:
                    self._lines[key] = kept

    def hand_over(self, writer: str) -> None:
        """Begin new streams, so that no record is cut in two when the old ones expire."""
        self.writer, self._streams = writer, {}

    def fill(self, builder: SegmentBuilder, now: float, removed: Sequence[RemovedJob] = ()) -> None:
        """Ray still lists the jobs that were `removed` from the archive."""
        with self._lock:
            lines, latest, gaps = self._lines, self._latest, self._gaps
            self._lines, self._latest, self._gaps = {}, {}, []
            self.waiting = sum(len(line) for waiting in self._patient.values() for line in waiting)
        for key in [key for key in lines if removed and key[0] == STATE_CHANNEL]:
            if kept := list(filter(None, (record_without(line, removed) for line in lines.pop(key)))):
                lines[key] = kept
        self._write(lines, latest, builder, now)
        builder.gaps += gaps

    def fill_patient(self, builder: SegmentBuilder, now: float, patience: float) -> None:
        """Add the records that can wait, if the segment goes anyway or they have waited so many seconds."""
        if builder or time.monotonic() - self._patient_since >= patience:
            with self._lock:
                lines, latest = self._patient, self._latest_patient
                self._patient, self._latest_patient = {}, {}
                self.waiting -= sum(len(line) for waiting in lines.values() for line in waiting)
            self._write(lines, latest, builder, now)

    def _begin_to_wait(self) -> None:
        if not (self._patient or self._latest_patient):
            self._patient_since = time.monotonic()

    def _write(
        self,
        lines: dict[tuple[str, str], list[bytes]],
        latest: dict[tuple[str, str], bytes],
        builder: SegmentBuilder,
        now: float,
    ) -> None:
        for key, waiting in lines.items():
            if key not in self._streams:
                self._streams[key] = MemoryStream(self.writer, *key)
            self._streams[key].write(builder, b"".join(waiting), now)
        for key, line in latest.items():
            MemoryStream(self.writer, *key, snapshot=True).write(builder, line, now)
