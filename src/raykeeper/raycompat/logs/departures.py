"""When drivers left their nodes, going by the raylets' logs. Without a dashboard, nothing else tells."""

from __future__ import annotations

import re
from collections.abc import Callable, Iterator
from typing import NamedTuple

from raykeeper.raycompat.logs.json_logs import plain_bytes
from raykeeper.raycompat.logs.line_stamps import stamp_of
from raykeeper.raycompat.state.schemas import Row

TABLE = "departures"  # Of a summary.
# With these two, a summary also shows which drivers died with their node.
DRIVERS_TABLE, DEAD_NODES_TABLE = "drivers", "dead_nodes"
_MOST = 100_000
# Lines are found by these first, which is many times faster than by the pattern.
_WORDS = (b"Driver (pid=", b"eceived SIGTERM", b"graceful shutdown triggered", b"Failed to connect to GCS")
_LINE = re.compile(
    rb"\[[^\]]{1,80}\] \(raylet\) [\w.]{1,80}:\d+: +(?:"
    rb"Driver \(pid=\d+\) is disconnected\..{0,200}?job_id(?:=|: )(?P<job>[0-9a-f]{8})\b"
    rb"|(?:Raylet )?received SIGTERM|Raylet graceful shutdown triggered"
    rb"|Failed to connect to GCS within (?P<waited>\d{1,6}) seconds)"
)
# A raylet is gone long before this. A stamp from still later was made before the clocks went back.
_LONGEST_STOP = 1800.0


class _Departure(NamedTuple):
    log: str
    stamp: float  # In the node's local time.
    time_ms: int | None


class DriverDepartures:
    """The drivers of one log directory that left before their node began to stop."""

    def __init__(self) -> None:
        self._left: dict[str, _Departure] = {}
        self._stops: dict[str, tuple[float, float]] = {}  # By log, in local time: from when until when.

    def read(self, log: str, lines: bytes, utc_offset: Callable[[], int | None]) -> bool:
        """Take in lines of a raylet's log, in any order, and say whether any was of interest."""
        found = [
            (match, stamp.seconds)
            for line in map(plain_bytes, _candidates(lines))
            if (match := _LINE.match(line)) and (stamp := stamp_of(line))
        ]
        offset = utc_offset() if found else None
        for match, seconds in found:
            if not match["job"]:
                # A node that gives up on the GCS has had no cluster for as long as it waited.
                start, end = seconds - int(match["waited"] or 0), seconds + _LONGEST_STOP
                self._stops[log] = min(self._stops.get(log, (start, end)), (start, end))
            elif len(self._left) < _MOST:
                time_ms = None if offset is None else round((seconds - offset) * 1000)
                self._left[match["job"].decode()] = _Departure(log, seconds, time_ms)
        return bool(found)

    def forget(self) -> None:
        self._left.clear()

    def rows(self) -> list[Row]:
        """Each has `job_id`, and `end_time`, which is None if the node's time zone is not known."""
        return [
            {"job_id": job, "end_time": one.time_ms}
            for job, one in self._left.items()
            if not ((stop := self._stops.get(one.log)) and stop[0] <= one.stamp < stop[1])
        ]


def _candidates(lines: bytes) -> Iterator[bytes]:
    for words in _WORDS:
        end = 0
        while (found := lines.find(words, end)) >= 0:
            start, end = lines.rfind(b"\n", 0, found) + 1, lines.find(b"\n", found)
            if end < 0:
                break
            yield lines[start:end]
