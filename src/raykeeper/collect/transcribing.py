"""Reads Ray's own files about its state: export files into masked records, and events for the digest."""

from __future__ import annotations

import contextlib
import hashlib
import os
from collections.abc import Mapping
from dataclasses import dataclass
from pathlib import Path

import msgspec

from raykeeper.archive.reader import Reader
from raykeeper.archive.records import MAX_FRAME, Gap
from raykeeper.archive.segment import SegmentBuilder
from raykeeper.collect.digest import Digest
from raykeeper.collect.follower import is_full
from raykeeper.collect.notes import RecordStream, json_line
from raykeeper.collect.tree import LogFile, LogTree
from raykeeper.history.accounts import STATE_CHANNEL, Observation
from raykeeper.raycompat.events import is_event_log, parse_events
from raykeeper.raycompat.export_files import OWN_EXPORTS_MARKER, ExportReader, exported_kind
from raykeeper.raycompat.layout import GCS_LOG, LOGS, logical_name, parse_log_name
from raykeeper.redact.masking import Masker

_BLOCK = 512 << 10
_MOST_OPEN_STREAMS = 32  # Each holds 64 KiB for its fingerprint.
UNREADABLE = Gap("unparsed", "Some lines of Ray's export files could not be understood, and were left out.")
_TASKS = msgspec.json.Encoder()


def mark_exports_as_ours(session_dir: Path) -> None:
    """Tell any collector or import of this directory, now or later, not to keep its export files."""
    with contextlib.suppress(OSError), open(session_dir / LOGS / OWN_EXPORTS_MARKER, "x") as marker:
        marker.write(
            "raykeeper switched on export_events/, and archives those files only as masked records.\n"
        )


def transcribed_so_far(reader: Reader) -> dict[str, int]:
    """How far each export file has been read, by the name of its records."""
    return {
        name: max(int(record.labels.get("read", 0)) for one in generations for record in one.records)
        for (channel, name), generations in reader.generations.items()
        if channel == STATE_CHANNEL
    }


def records_name(kind: str, first_lines: bytes) -> str:
    """The first line has a random id, so this names an export file in any copy and after any rotation."""
    return f"{kind}/" + hashlib.sha256(first_lines.partition(b"\n")[0]).hexdigest()[:16]


@dataclass(slots=True)
class _Cursor:
    offset: int = 0
    name: str = ""


class Transcriber:
    """The files are the spool, as for logs: nothing is read before there is room for it in a segment."""

    def __init__(self, tree: LogTree, writer: str) -> None:
        self.digest = Digest()
        self.masker = Masker()
        self.has_exports = False
        self.tasks = 0  # Accounts of tasks so far.
        self.done_before: Mapping[str, int] = {}
        self._tree = tree
        self._writer = writer
        self._reader = ExportReader(self.masker)
        self._cursors: dict[LogFile, _Cursor] = {}
        self._streams: dict[str, RecordStream] = {}
        self._is_head = False
        self._files_seen = 0

    def withholds(self, file: LogFile) -> bool:
        """Export files hold secrets in clear. They are kept as files only if they are surely the user's own.

        A worker node inherits the setting from its head and has no marker, so there nobody can tell.
        """
        if exported_kind(file.path) is None:
            return False
        if OWN_EXPORTS_MARKER in self._tree.files:
            return True
        files = self._tree.files
        if not self._is_head and (len(files) != self._files_seen or GCS_LOG in files):
            self._files_seen = len(files)
            self._is_head = any(parse_log_name(path).kind == "gcs_server" for path in files if "gcs" in path)
        return file.size > 0 and not self._is_head

    def take(self, file: LogFile, descriptor: int, builder: SegmentBuilder, now: float) -> bool:
        """Read a file's new lines if it is of interest, and say whether that was all of them."""
        kind = exported_kind(file.path)
        if kind is None and not ("events/" in file.path and is_event_log(logical_name(file.path)[0])):
            return True
        cursor = self._cursors.setdefault(file, _Cursor())
        if file.size < cursor.offset:
            cursor = self._cursors[file] = _Cursor()
        while cursor.offset < file.size:
            if is_full(builder):
                return False
            lines = whole_lines(descriptor, cursor.offset)
            if not lines:
                break
            if kind and not cursor.name:
                cursor.name = records_name(kind, lines)
                cursor.offset, self.has_exports = self.done_before.get(cursor.name, 0), True
                if cursor.offset:
                    continue
            cursor.offset += len(lines)
            if kind:
                self._transcribe(kind, lines, cursor, builder, now)
            else:
                for event in parse_events(lines):
                    self.digest.see_event(event)
        return True

    def backlog(self, file: LogFile) -> int:
        return max(0, file.size - self._cursors.get(file, _Cursor()).offset)

    def forget(self, file: LogFile) -> None:
        self._cursors.pop(file, None)

    def _transcribe(
        self, kind: str, data: bytes, cursor: _Cursor, builder: SegmentBuilder, now: float
    ) -> None:
        lines, was_readable = data.splitlines(), not self._reader.unreadable
        if kind == "tasks":
            tasks = self._reader.tasks(lines)
            self.tasks += len(tasks)
            self.digest.see_ids("task", (task.task_id for task in tasks))
            records = _TASKS.encode_lines(tasks)
        else:
            rows = self._reader.rows(kind, lines)
            for _, row in rows:
                self.digest.see_row(kind, row)
            records = b"".join(json_line(Observation(*pair)) for pair in rows)
        if was_readable and self._reader.unreadable:
            builder.gaps.append(UNREADABLE)
        stream = self._streams.pop(cursor.name, None) or RecordStream(
            self._writer, STATE_CHANNEL, cursor.name
        )
        stream.write(builder, records, now, read=str(cursor.offset))
        self._streams[cursor.name] = stream
        if len(self._streams) > _MOST_OPEN_STREAMS:
            del self._streams[next(iter(self._streams))]


def whole_lines(descriptor: int, offset: int) -> bytes:
    """Nothing while the next line is half written. One that is absurdly long comes in unreadable parts."""
    for size in (_BLOCK, MAX_FRAME):
        data = os.pread(descriptor, size, offset)
        if (end := data.rfind(b"\n") + 1) or len(data) < size:
            return data[:end]
    return data
