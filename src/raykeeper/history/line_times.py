"""When each line of a log was written, going by its own stamp and by the collector's marks.

Ray stamps most lines in local time and never says which, so each node's zone is worked out too.
"""

from __future__ import annotations

import math
from collections import Counter
from collections.abc import Callable, Iterator, Sequence

from raykeeper.history.logdir import LogDirectory
from raykeeper.history.logfile import LogFile
from raykeeper.raycompat.logs.line_stamps import (
    LOG_WITH_A_UNIX_TIME,
    LineStamp,
    leaves_a_traceback_open,
    looks_like_a_continuation,
    offset_at_the_end,
    offset_between,
    session_start,
    stamp_of,
    stated_utc_offset,
)

_DAY = 86400
# A message that a flush cuts in two has its rest in the next one.
_NEXT_FLUSH = 5.0
# No clock is out by this much between two lines, or between a line and its file. Its zone has changed.
_JUMP = 600.0

_SAMPLE = 128 << 10
_MOST_SAMPLED = 8


class LineClock:
    """Gives a time to each line of one log.

    Give it the lines in order, each with the time by which its mark says that it had been written.
    """

    def __init__(
        self, zone: Callable[[], int], ahead: Callable[[], Iterator[tuple[float, bytes]]], run: str
    ) -> None:
        self._zone = zone
        self._ahead = ahead
        self._run_start = session_start(run) or math.inf
        self._offset: int | None = None
        self._time = -math.inf
        self._written = math.nan  # The mark of the line before.
        self._message_written = -math.inf  # That of its message's first line.
        self._watched = (
            False  # Only a log that was recorded as it grew has marks that are close to its lines.
        )
        self._in_traceback = False

    def place(self, line: bytes, written: float) -> float:
        self._watched |= written > self._written
        if (stamp := stamp_of(line)) and (time := self._believed(stamp, written)) is not None:
            # Events have whole seconds, which would put a death before the crash that caused it.
            if stamp.rough and time < (latest := self._latest_possible(written)) < time + 1:
                time = latest
            self._time, self._message_written, self._in_traceback = time, written, False
        else:
            if not self._continues(line, written):
                self._time, self._message_written = self._latest_possible(written), written
            self._in_traceback = leaves_a_traceback_open(line, was_open=self._in_traceback)
        self._written = written
        return self._time

    def _continues(self, line: bytes, written: float) -> bool:
        if self._in_traceback or written == self._written:
            return True
        return written - self._message_written <= _NEXT_FLUSH and looks_like_a_continuation(line)

    def _latest_possible(self, written: float) -> float:
        """An imported log has one mark, at its end. Its first lines must not hold back all the others."""
        for mark, line in self._ahead():
            if mark != written:
                break
            if (stamp := stamp_of(line)) and (time := self._believed(stamp, written)) is not None:
                return min(time, written)
        return written

    def _believed(self, stamp: LineStamp, written: float) -> float | None:
        time = stamp.seconds
        if stamp.local:
            if self._offset is None:
                self._offset = self._zone()
            # Summer time, or a process with a TZ of its own.
            if self._watched and not self._time - _JUMP < time - self._offset < written + _JUMP:
                changed = offset_between(time, written)
                self._offset = self._offset if changed is None else changed
            time -= self._offset
        # A date in the future is data, unless a copy has reset the file's time to before the run.
        return None if self._run_start - _DAY < written < time - _DAY else time


class NodeTimeZones:
    """The offset from UTC of each node's time stamps."""

    def __init__(self, directories: Sequence[LogDirectory], logs: Sequence[LogFile]) -> None:
        self.guessed: set[str] = set()  # The places that needed a zone, and were given the usual one.
        places = {log.place for log in logs}
        found = {one.name: utc_offset_of(one) for one in directories if one.name in places}
        self._known = {place: offset for place, offset in found.items() if offset is not None}
        self.usual = max(counts := Counter(self._known.values()), key=counts.__getitem__, default=0)

    def offset(self, place: str) -> int:
        """Seconds east of UTC."""
        if place not in self._known:
            self.guessed.add(place)
        return self._known.get(place, self.usual)


def utc_offset_of(directory: LogDirectory) -> int | None:
    """Seconds east of UTC, if its logs show that."""
    logs = [log for log in directory.logs if log.size]
    for log in logs:
        if (
            log.name == LOG_WITH_A_UNIX_TIME
            and (offset := stated_utc_offset(log.sample(_SAMPLE))) is not None
        ):
            return offset
    logs.sort(key=lambda log: log.kind not in ("raylet", "gcs_server"))
    offsets = (
        offset_at_the_end(log.sample(_SAMPLE, of_end=True), log.generations[-1].age_order[0])
        for log in logs[:_MOST_SAMPLED]
    )
    return next((offset for offset in offsets if offset is not None), None)
