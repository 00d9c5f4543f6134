"""Each node's time zone. Ray stamps most lines in local time, and never says which."""

from __future__ import annotations

import contextlib
from collections import Counter
from collections.abc import Sequence

from raykeeper.errors import DamageError
from raykeeper.history.logdir import LogDirectory
from raykeeper.history.logfile import LogFile
from raykeeper.raycompat.logs.layout import parse_log_name
from raykeeper.raycompat.logs.line_stamps import LOG_WITH_A_UNIX_TIME, offset_at_the_end, stated_utc_offset

_SAMPLE = 128 << 10
_MOST_SAMPLED = 8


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
        if log.name == LOG_WITH_A_UNIX_TIME and (offset := stated_utc_offset(_sample(log, 0))) is not None:
            return offset
    logs.sort(key=lambda log: parse_log_name(log.name).kind not in ("raylet", "gcs_server"))
    offsets = map(_offset_at_the_end, logs[:_MOST_SAMPLED])
    return next((offset for offset in offsets if offset is not None), None)


def _offset_at_the_end(log: LogFile) -> int | None:
    return offset_at_the_end(_sample(log, -1), log.generations[-1].age_order[0])


def _sample(log: LogFile, which: int) -> bytes:
    """The log's start (0) or its end (-1). Damage is reported by reading it, if it is among those merged."""
    generation = log.generations[which]
    start = max(0, generation.size - _SAMPLE) if which else 0
    with contextlib.suppress(DamageError):
        return b"".join(log.reader.read(generation, start, start + _SAMPLE))
    return b""
