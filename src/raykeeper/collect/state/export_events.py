"""Reads Ray's own files about its state: export files into masked records, others for the digest."""

from __future__ import annotations

import contextlib
import hashlib
import mmap
import os
from dataclasses import dataclass

import msgspec

from raykeeper.archive.reader import ArchiveReader
from raykeeper.archive.records import MAX_FRAME, GapRecord
from raykeeper.archive.segment import SegmentBuilder
from raykeeper.collect.logs.tree import LogTree, TrackedFile
from raykeeper.collect.record_buffer import MemoryStream, json_line
from raykeeper.collect.state.digest import StateDigest
from raykeeper.host.files import inode_identity
from raykeeper.raycompat.logs.layout import GCS_LOG, logical_name, parse_log_name
from raykeeper.raycompat.logs.line_stamps import LOG_WITH_A_UNIX_TIME, current_utc_offset
from raykeeper.raycompat.state.events import is_event_log, parse_events
from raykeeper.raycompat.state.export_files import (
    EXPORTS_DIR,
    OWN_EXPORTS_MARKER,
    ExportFileParser,
    exported_kind,
    task_file_of,
)
from raykeeper.records.removed_jobs import records_without
from raykeeper.records.state import STATE_CHANNEL, StateRecord
from raykeeper.redact.masker import RecordMasker

_BLOCK = 512 << 10
_WORTH_FREEING = 256 << 10
_MOST_OPEN_STREAMS = 32  # Each holds 64 KiB for its fingerprint.
UNREADABLE = GapRecord(
    "unparsed", "Some lines of Ray's export files could not be understood, and were left out."
)
UNREADABLE_BUT_STORED = GapRecord(
    "unparsed",
    "Some lines of Ray's export files could not be understood, so the recorded state lacks what they say. "
    "The files themselves are stored.",
)
_TASKS = msgspec.json.Encoder()


def stored_export_offsets(reader: ArchiveReader) -> dict[str, int]:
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
    freed: int = 0


class ExportFileRecorder:
    """Turns Ray's export files into records of state.

    The files are the spool, as for logs: nothing is read before there is room for it in a segment.
    """

    def __init__(self, tree: LogTree, writer: str) -> None:
        self.digest = StateDigest()
        self.masker = RecordMasker()
        self.has_exports = False
        self.tasks = 0  # Accounts of tasks so far.
        self.done_before: dict[str, int] = {}  # Of the files that have not been met yet.
        self._tree = tree
        self._writer = writer
        self._reader = ExportFileParser(self.masker)
        self._cursors: dict[TrackedFile, _Cursor] = {}
        self._grown: set[TrackedFile] = set()
        self._streams: dict[str, MemoryStream] = {}
        self._declared: set[GapRecord] = set()
        self._is_head = False
        self._files_seen = 0

    @property
    def exports_are_ours(self) -> bool:
        return OWN_EXPORTS_MARKER in self._tree.files

    def is_ours(self, path: str) -> bool:
        """Whether it is an export file that exists only for us to read."""
        return exported_kind(path) is not None and self.exports_are_ours and self._is_marked_by_this_user()

    def introduce(self, writer: str, builder: SegmentBuilder, now: float) -> None:
        """Say in a successor's first segment how far each file has been read."""
        self._writer, self._streams = writer, {}
        offsets = {**self.done_before, **{one.name: one.offset for one in self._cursors.values() if one.name}}
        for name, offset in offsets.items():
            MemoryStream(writer, STATE_CHANNEL, name).write(builder, b"", now, read=str(offset))

    def free_recorded(self) -> None:
        """Give the disk back what has been read of our export files. Its records must be stored."""
        for file in self._grown if not self._reader.unreadable else ():
            if (cursor := self._cursors.get(file)) and cursor.offset - cursor.freed >= _WORTH_FREEING:
                with contextlib.suppress(OSError, ValueError):
                    if self.is_ours(file.path):
                        _free(self._tree.root / file.path, file.inode, cursor.offset)
                cursor.freed = cursor.offset
        self._grown.clear()

    def is_closed_on_purpose(self, path: str) -> bool:
        """Another user's collector is kept out of our export files, and polls as it would beside bare Ray."""
        return path == EXPORTS_DIR and os.path.lexists(self._tree.root / OWN_EXPORTS_MARKER)

    def has_exports_of(self, pid: int) -> bool:
        """Whether a driver on this node writes export files. It does so within a second, if at all."""
        try:
            return os.lstat(self._tree.root / task_file_of(pid)).st_size > 0
        except OSError:
            return False

    def withholds(self, file: TrackedFile) -> bool:
        """Export files hold secrets in clear. They are kept as files only if they are surely the user's own.

        A worker node without a marker may have the setting from its head, so there nobody can tell.
        """
        if exported_kind(file.path) is None:
            return False
        if self.exports_are_ours:
            return True
        files = self._tree.files
        if not self._is_head and (len(files) != self._files_seen or GCS_LOG in files):
            self._files_seen = len(files)
            self._is_head = any(parse_log_name(path).kind == "gcs_server" for path in files if "gcs" in path)
        return file.size > 0 and not self._is_head

    def take(self, file: TrackedFile, descriptor: int, builder: SegmentBuilder, now: float) -> bool:
        """Read a file's new lines if it is of interest, and say whether that was all of them."""
        kind = exported_kind(file.path)
        if "raylet" in file.path and parse_log_name(name := logical_name(file.path)[0]).kind == "raylet":
            self._read_raylet_log(name, file, descriptor)
        if kind is None and not ("events/" in file.path and is_event_log(logical_name(file.path)[0])):
            return True
        cursor = self._cursors.setdefault(file, _Cursor())
        if file.size < cursor.offset:
            cursor = self._cursors[file] = _Cursor()
        while cursor.offset < file.size:
            if builder.is_full:
                return False
            lines = whole_lines(descriptor, cursor.offset)
            if not lines:
                break
            if kind and not cursor.name:
                cursor.name = records_name(kind, lines)
                cursor.offset, self.has_exports = self.done_before.pop(cursor.name, 0), True
                if cursor.offset:
                    continue
            cursor.offset += len(lines)
            if kind:
                self._grown.add(file)
                unreadable = self._reader.unreadable
                self._record_lines(kind, lines, cursor, builder, now)
                gap = UNREADABLE if self.withholds(file) else UNREADABLE_BUT_STORED
                if self._reader.unreadable > unreadable and gap not in self._declared:
                    self._declared.add(gap)
                    builder.gaps.append(gap)
            else:
                for event in parse_events(lines):
                    self.digest.see_event(event)
        return True

    def backlog(self, file: TrackedFile) -> int:
        return max(0, file.size - self._cursors.get(file, _Cursor()).offset)

    def forget(self, file: TrackedFile) -> None:
        self._cursors.pop(file, None)

    def empty_recorded_exports(self) -> set[str]:
        """Empty each export file of ours that is wholly in records, which must be stored. Give their paths.

        They are not removed, since a node that starts again in this directory may have opened them.
        """
        emptied: set[str] = set()
        if self._reader.unreadable or not self._is_marked_by_this_user():
            return emptied
        for file, cursor in self._cursors.items():
            if cursor.name:
                with contextlib.suppress(OSError):
                    if _empty(self._tree.root / file.path, file.inode, cursor.offset):
                        emptied.add(file.path)
        return emptied

    def _read_raylet_log(self, name: str, file: TrackedFile, descriptor: int) -> None:
        """All its new lines, since the digest takes no room in a segment."""

        def utc_offset() -> int | None:
            agent, status = self._tree.files.get(LOG_WITH_A_UNIX_TIME), os.fstat(descriptor)
            tail = os.pread(descriptor, _BLOCK, max(0, status.st_size - _BLOCK))
            return current_utc_offset(self._tree.head_of(agent) if agent else b"", tail, status.st_mtime)

        cursor = self._cursors.setdefault(file, _Cursor())
        if file.size < cursor.offset or file.shrank_to is not None:
            cursor.offset = 0
        while cursor.offset < file.size and (lines := whole_lines(descriptor, cursor.offset)):
            cursor.offset += len(lines)
            self.digest.see_raylet_lines(name, lines, utc_offset)

    def _is_marked_by_this_user(self) -> bool:
        try:
            return os.lstat(self._tree.root / OWN_EXPORTS_MARKER).st_uid == os.geteuid()
        except OSError:
            return False

    def _record_lines(
        self, kind: str, data: bytes, cursor: _Cursor, builder: SegmentBuilder, now: float
    ) -> None:
        lines = data.splitlines()
        if kind == "tasks":
            tasks = self._reader.tasks(lines)
            self.tasks += len(tasks)
            self.digest.see_ids("task", (task.task_id for task in tasks))
            records = _TASKS.encode_lines(tasks)
        else:
            rows = self._reader.rows(kind, lines)
            for _, row in rows:
                self.digest.see_row(kind, row)
            records = b"".join(json_line(StateRecord(*pair)) for pair in rows)
        stream = self._streams.pop(cursor.name, None) or MemoryStream(
            self._writer, STATE_CHANNEL, cursor.name
        )
        stream.write(builder, records_without(records, self.digest.removed), now, read=str(cursor.offset))
        self._streams[cursor.name] = stream
        if len(self._streams) > _MOST_OPEN_STREAMS:
            del self._streams[next(iter(self._streams))]


def _free(path: os.PathLike[str], inode: str, end: int) -> None:
    """Punch a hole, since Ray still appends to the file. The first line stays: it names the file."""
    descriptor = os.open(path, os.O_RDWR | os.O_NOFOLLOW | os.O_NONBLOCK)
    try:
        first_line = whole_lines(descriptor, 0).find(b"\n") + 1
        start, end = -(-first_line // mmap.PAGESIZE) * mmap.PAGESIZE, end // mmap.PAGESIZE * mmap.PAGESIZE
        if inode_identity(descriptor) == inode and 0 < start < end:
            with mmap.mmap(descriptor, end - start, offset=start) as pages:
                pages.madvise(mmap.MADV_REMOVE)
    finally:
        os.close(descriptor)


def _empty(path: os.PathLike[str], inode: str, size: int) -> bool:
    """Only if it is still that file, at that size. It keeps its times, which tell when Ray last wrote."""
    descriptor = os.open(path, os.O_WRONLY | os.O_NOFOLLOW | os.O_NONBLOCK)
    try:
        status = os.fstat(descriptor)
        if (inode_identity(descriptor), status.st_size) != (inode, size):
            return False
        os.ftruncate(descriptor, 0)
        os.utime(descriptor, ns=(status.st_atime_ns, status.st_mtime_ns))
        return True
    finally:
        os.close(descriptor)


def whole_lines(descriptor: int, offset: int) -> bytes:
    """Nothing while the next line is half written. One that is absurdly long comes in unreadable parts."""
    for size in (_BLOCK, MAX_FRAME):
        data = os.pread(descriptor, size, offset)
        if (end := data.rfind(b"\n") + 1) or len(data) < size:
            return data[:end]
    return data
