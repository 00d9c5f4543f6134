"""Prints logs as they grow. Ray's files are the spool, so it waits for neither reader nor archive."""

from __future__ import annotations

import bisect
import contextlib
import json
import os
import time
from collections.abc import Callable, Iterable, Mapping
from json.encoder import encode_basestring_ascii
from pathlib import Path

from raykeeper.collect.logs.follower import FileFollower
from raykeeper.collect.logs.recorder import DirectoryRecorder
from raykeeper.collect.logs.tree import TrackedFile
from raykeeper.collect.stdout.cursors import FeedCursor, FeedSession
from raykeeper.collect.stdout.nonblocking_writer import NonblockingWriter
from raykeeper.host.escapes import TerminalFilter
from raykeeper.raycompat.logs.layout import logical_name
from raykeeper.raycompat.logs.stderr_logging import would_go_to_stderr
from raykeeper.raycompat.state.export_files import exported_kind

HALF_LINE_WAIT = 5.0
_MOST_HELD_FILES, _MOST_HELD_BYTES = 64, 256 << 20
_MOST_LEFT_OVER = 20_000  # Files of sessions that have ended.
_READS_A_STEP = 200
_COMPLAINT_SPACING = 60.0
_PATIENCE = 3.0
_STDERR = 2
_ARCHIVE_PATIENCE = 10.0

LONGEST_LINE = 64 << 10
BLOCK = 2 * LONGEST_LINE
_MOST_LINES = 2000  # Labels make an empty line hundreds of times as long.


class LogFeed:
    """Prints logs as JSON lines. For the collector's thread alone, apart from `is_behind_on`."""

    _STREAM = "standard output"

    def __init__(self, output: NonblockingWriter, say: Callable[[str], None]) -> None:
        self.output = output
        self._say = say
        self._sources: dict[DirectoryRecorder, FeedSession] = {}
        # The files that have more to give, by log and oldest first. Logs take turns.
        self._waiting: dict[tuple[FeedSession, str], list[FeedCursor]] = {}
        self._held: set[FeedCursor] = set()
        self._gone: set[FeedCursor] = set()
        self._untold = self._unsaid = 0  # Dropped bytes that the reader, and the user, do not know of yet.
        self._said_at = 0.0
        self._is_off = False

    def follow(self, recorder: DirectoryRecorder, host: str) -> None:
        source = self._sources[recorder] = FeedSession(recorder.planner.tree, recorder.run, host)
        recorder.planner.tap = lambda followers, now: self._notice(source, followers, now)
        recorder.planner.untap = lambda file: self._let_go(source, file)

    def _let_go(self, source: FeedSession, file: TrackedFile) -> bool:
        cursor = source.cursors.get(file)
        if cursor and cursor in self._waiting.get((source, cursor.name), ()):
            return False
        source.cursors.pop(file, None)
        return True

    def leave(self, recorder: DirectoryRecorder) -> None:
        """Its files are about to be closed. What is left of them is read by name."""
        source = self._sources.pop(recorder)
        source.closed = True
        source.cursors.clear()
        left_over = [one for (owner, _), log in self._waiting.items() if owner.closed for one in log]
        for cursor in left_over[:-_MOST_LEFT_OVER]:
            self._drop(cursor)

    def is_behind_on(self, log_dir: Path) -> bool:
        return any(source.tree.root == log_dir for source, _ in self._waiting.copy())

    def step(self, now: float) -> None:
        if self.output.error:
            self._switch_off(self.output.error)
            return
        self._settle_deleted_files()
        if self._untold and self.output.has_room:
            self.output.put(self._notice_of_loss(self._untold))
            self._untold = 0
        reads = 0
        for key in list(self._waiting) if self.output.has_room else ():
            if not self.output.has_room or reads >= _READS_A_STEP:
                break
            log = self._waiting[key] = self._waiting.pop(key)
            if cursor := next((one for one in log if not one.half_line or _is_over(one, now)), None):
                self._pass_on(cursor, now)
                reads += 1
        if not 0 <= now - self._said_at < _COMPLAINT_SPACING:
            self._complain(now)

    def finish(self, seconds: float) -> None:
        """Go on for at most so long, and only while the reader reads. Then say what it did not get."""
        began = time.monotonic()
        while not self._is_off and (self._waiting or self._untold or not self.output.is_empty):
            now = time.monotonic()
            is_stuck = not self.output.is_empty and now - max(began, self.output.wrote_at) > _PATIENCE
            if is_stuck or now - began > seconds:
                break
            self.step(time.time())
            self.output.wait_until_empty(0.1)
        self._complain(time.time())
        left = sum(cursor.backlog for log in self._waiting.values() for cursor in log)
        if not self._is_off and (left := left + self.output.unwritten):
            stream = self._STREAM.capitalize()
            self._say(f"{stream} was not read in time, and lacks up to {left:,} bytes of logs.")

    def _wants(self, path: str) -> bool:
        return not exported_kind(path)  # Export files hold secrets.

    def _render(self, cursor: FeedCursor, descriptor: int, data: bytes, *, finish: bool) -> tuple[bytes, int]:
        """What to write for the first lines of `data`, and how many bytes of it those are."""
        return as_json_lines(cursor.labels(descriptor), cursor.offset, data, finish=finish)

    def _notice_of_loss(self, size: int) -> bytes:
        return json.dumps({"dropped": size, "message": f"raykeeper: {self._dropped(size)}"}).encode() + b"\n"

    def _dropped(self, size: int) -> str:
        stream = self._STREAM.capitalize()
        return f"{stream} lacks {size:,} bytes of logs, whose files went before it had taken them."

    def _notice(self, source: FeedSession, followers: Iterable[FileFollower], now: float) -> None:
        for follower in () if self._is_off else followers:
            file = follower.file
            # A file that is rewritten in place is no log.
            if follower.stream.snapshot or not self._wants(file.path):
                continue
            source.learn_node(file)
            cursor = source.cursors.get(file)
            if cursor is None:
                cursor = source.cursors[file] = FeedCursor(source, file, logical_name(file.path)[0])
                if follower.stream.size:
                    cursor.skip(follower.stream)
                if cursor.offset == file.size and not file.gone:
                    cursor.end = file.size
                    continue
            if file.size < cursor.end:
                self._start_over(cursor)
            if file.size != cursor.end:
                cursor.end, cursor.grew_at = file.size, now
            # Even at the same size it is read, since it may have been rewritten.
            cursor.half_line = False
            log = self._waiting.setdefault((source, cursor.name), [])
            if cursor not in log:
                bisect.insort(log, cursor, key=lambda one: one.file.born)
            if file.gone:
                self._gone.add(cursor)
                self._hold(cursor)

    def _hold(self, cursor: FeedCursor) -> None:
        """The collector closes a deleted file once the archive has it. Held open, it still fills the disk."""
        if cursor.held is None and cursor.file.descriptor is not None and len(self._held) < _MOST_HELD_FILES:
            with contextlib.suppress(OSError):
                room = min(_MOST_HELD_BYTES, cursor.source.tree.free_space())
                if cursor.end + sum(other.end for other in self._held) <= room:
                    cursor.held = os.dup(cursor.file.descriptor)
                    self._held.add(cursor)

    def _settle_deleted_files(self) -> None:
        for cursor in list(self._gone):
            if not cursor.file.gone:  # It had only moved.
                self._gone.discard(cursor)
            elif cursor.file.descriptor is None:
                self._gone.discard(cursor)
                cursor.source.cursors.pop(cursor.file, None)
                if cursor.held is None:
                    self._drop(cursor)

    def _pass_on(self, cursor: FeedCursor, now: float) -> None:
        try:
            with cursor.opened() as descriptor:
                if descriptor is not None:
                    self._read(cursor, descriptor, now)
                elif cursor.source.closed:  # Otherwise the next look finds where it went.
                    self._drop(cursor)
        except OSError:
            self._drop(cursor)

    def _read(self, cursor: FeedCursor, descriptor: int, now: float) -> None:
        data = os.pread(descriptor, min(BLOCK, cursor.backlog), cursor.offset)
        if cursor.is_rewritten(descriptor):
            cursor.offset = cursor.mark = 0
            return
        if len(data) < min(BLOCK, cursor.backlog):
            self._start_over(cursor)  # It has been truncated since the last look.
            return
        if data:
            is_all = len(data) == cursor.backlog
            finish = is_all and _is_over(cursor, now)
            records, used = self._render(cursor, descriptor, data, finish=finish)
            cursor.move_to(descriptor, cursor.offset + used)
            cursor.half_line = not used
            if used:
                self.output.put(records, used)
        if not cursor.backlog:
            self._rest(cursor)

    def _start_over(self, cursor: FeedCursor) -> None:
        self._drop(cursor)
        cursor.offset = cursor.mark = cursor.end = 0

    def _drop(self, cursor: FeedCursor) -> None:
        self._untold += cursor.backlog
        self._unsaid += cursor.backlog
        cursor.end = cursor.offset
        self._rest(cursor)

    def _rest(self, cursor: FeedCursor) -> None:
        cursor.let_go()
        self._held.discard(cursor)
        key = cursor.source, cursor.name
        if log := [other for other in self._waiting.get(key, ()) if other is not cursor]:
            self._waiting[key] = log
        else:
            self._waiting.pop(key, None)

    def _complain(self, now: float) -> None:
        if self._unsaid:
            self._say(self._dropped(self._unsaid))
            self._unsaid, self._said_at = 0, now

    def _switch_off(self, error: OSError) -> None:
        if not self._is_off:
            self._is_off = True
            self._say(f"Cannot write to {self._STREAM}: {error.strerror}. Only the archive gets logs now.")
            for cursor in self._held:
                cursor.let_go()
            self._waiting, self._held, self._gone = {}, set(), set()


def _is_over(cursor: FeedCursor, now: float) -> bool:
    """Whether a line without its end has waited long enough."""
    is_current = not (cursor.source.closed or logical_name(cursor.file.path)[1])
    return not (is_current and 0 <= now - cursor.grew_at < HALF_LINE_WAIT)


class StderrFeed(LogFeed):
    """Prints a node's logs as plain lines on standard error, for a user who asked Ray to log there.

    Its own messages queue behind them, so a stuck reader stops no recording.
    """

    _STREAM = "standard error"

    def __init__(self) -> None:
        output = NonblockingWriter(_STDERR)
        super().__init__(output, lambda message: output.put(f"raykeeper: {message}\n".encode()))
        self._is_terminal = os.isatty(_STDERR)
        self._followed_at: dict[DirectoryRecorder, float] = {}

    def follow(self, recorder: DirectoryRecorder, host: str) -> None:
        super().follow(recorder, host)
        self._followed_at[recorder] = time.time()

    def leave(self, recorder: DirectoryRecorder) -> None:
        self._followed_at.pop(recorder, None)
        super().leave(recorder)

    def step(self, now: float) -> None:
        """The archive tells what an earlier supervisor has printed. If it is down, all is printed."""
        for recorder, since in list(self._followed_at.items()):
            if now - since > _ARCHIVE_PATIENCE:
                del self._followed_at[recorder]
                recorder.planner.open_tap(now)
        super().step(now)

    def _wants(self, path: str) -> bool:
        return would_go_to_stderr(path)

    def _render(self, cursor: FeedCursor, descriptor: int, data: bytes, *, finish: bool) -> tuple[bytes, int]:
        used = len(data) if finish else data.rfind(b"\n") + 1
        if not used and len(data) > LONGEST_LINE:
            used = len(data)
        lines = data[:used].removesuffix(b"\n") + b"\n"
        if self._is_terminal:
            terminal = TerminalFilter()
            lines = (terminal.feed(lines) + terminal.finish()).encode(errors="backslashreplace")
        return lines, used

    def _notice_of_loss(self, size: int) -> bytes:
        return b""  # Our message about it goes to the same reader.


def as_json_lines(
    labels: Mapping[str, str | None], offset: int, data: bytes, *, finish: bool
) -> tuple[bytes, int]:
    """Give the records of the first lines, and how many bytes they used.

    A last line without its end is left for later, unless it is too long or `finish` is set.
    """
    start = json.dumps(labels, separators=(",", ":"))[:-1]
    records, used = [], 0

    def add(text: bytes, more: str = "") -> None:
        # ASCII alone, so that no log can drive a terminal.
        message = encode_basestring_ascii(text.decode(errors="backslashreplace"))
        records.append(f'{start},"offset":{offset + used},"message":{message}{more}}}\n')

    *lines, rest = data.split(b"\n", _MOST_LINES)
    for line in lines:
        if len(line) > LONGEST_LINE:
            rest = line
            break
        add(line)
        used += len(line) + 1
    if len(records) < _MOST_LINES and rest and (finish or len(rest) > LONGEST_LINE):
        part = _first_part(rest)
        add(part, ',"partial":true')
        used += len(part)
    return "".join(records).encode(), used


def _first_part(line: bytes) -> bytes:
    """It is cut between characters."""
    if len(line) <= LONGEST_LINE:
        return line
    starts = (cut for cut in range(LONGEST_LINE, LONGEST_LINE - 4, -1) if line[cut] & 0xC0 != 0x80)
    return line[: next(starts, LONGEST_LINE)]
