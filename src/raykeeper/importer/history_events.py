"""Reads the files in which the History Server keeps Ray's events, into masked records of state."""

from __future__ import annotations

import gzip
import hashlib
import io
import zlib
from collections import defaultdict
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any

import msgspec

from raykeeper.archive.segment import is_too_dense
from raykeeper.collect.record_buffer import json_line
from raykeeper.collect.state.digest import StateDigest
from raykeeper.raycompat.state.pushed_events import PushedEventParser, machine_in
from raykeeper.records.state import StateRecord
from raykeeper.redact.masker import RecordMasker

LARGEST_FILE = 256 << 20  # Unpacked. The collector begins a new one at 100 MB.
_NOT_JSON = (msgspec.DecodeError, UnicodeDecodeError, RecursionError)


class HistoryEventReader:
    """Turns the History Server's files of events into masked records of state."""

    def __init__(self, masker: RecordMasker, digest: StateDigest) -> None:
        self._events = PushedEventParser(masker)
        self._digest = digest

    @property
    def is_whole(self) -> bool:
        return not self._events.unreadable

    def of(self, paths: Sequence[Path]) -> Iterator[tuple[str, bytes]]:
        """Each stream's name and content. The name comes from the content, so a repeat can be known."""
        for path in paths:
            if tasks := self._events.take(_events_in(path)):
                self._digest.see_ids("task", (task.task_id for task in tasks))
                yield _named("tasks", msgspec.json.Encoder().encode_lines(tasks))
        lines = defaultdict(list)
        for kind, when, row in self._events.rows():
            self._digest.see_row(kind, row)
            lines[kind].append(json_line(StateRecord(when, row)))
        yield from (_named(kind, b"".join(found)) for kind, found in lines.items())


def machines_in(path: Path) -> dict[str, dict[str, str]]:
    return {
        machine["id"]: machine for machine in map(machine_in, _events_in(path)) if machine and "id" in machine
    }


def _named(kind: str, data: bytes) -> tuple[str, bytes]:
    return f"{kind}/{hashlib.sha256(data).hexdigest()[:16]}", data


def _events_in(path: Path) -> Iterator[Any]:
    """JSON lines or one array, gzipped or not. None stands for each part that could not be read."""
    data, is_whole = _content(path)
    if data and is_too_dense(data, path.stat().st_size):
        data, is_whole = b"", False
    if not is_whole:
        yield None
    try:
        yield from msgspec.json.decode(data, type=list)
    except _NOT_JSON:
        for line in filter(bytes.strip, io.BytesIO(data)):
            try:
                found = msgspec.json.decode(line)
            except _NOT_JSON:
                found = None
            yield from found if isinstance(found, list) else [found]


def _content(path: Path) -> tuple[bytes, bool]:
    data = bytearray()
    try:
        with path.open("rb") as file:
            source = gzip.GzipFile(fileobj=file) if file.peek(2).startswith(b"\x1f\x8b") else file
            while len(data) <= LARGEST_FILE and (more := source.read1(1 << 20)):
                data += more
    except (OSError, EOFError, zlib.error):
        return bytes(data), False
    return bytes(data), len(data) <= LARGEST_FILE
