"""Decides whether memory or disk is on course to run out. No I/O.

No curve shows whether it will level off. So growth is believed only for a fraction of the time that it
has lasted: a job that loads its data is left in peace, and a leak is told of while there is still time.
"""

from __future__ import annotations

from bisect import bisect_left
from collections.abc import Sequence
from typing import NamedTuple

from raykeeper.history.growth import Point, is_steady

HORIZON = 300.0
_LASTED = 6  # Times as long as it has left to go.
LONGEST_LOOK = HORIZON * _LASTED
_SHORTEST_LOOK, _NEXT_LOOK = 10.0, 1.2


class Forecast(NamedTuple):
    """Growth that has been steady since some time, in bytes a second, and the seconds that are left."""

    since: float
    rate: float
    seconds_left: float


def forecast(points: Sequence[Point], limit: float) -> Forecast | None:
    """`points` are times and bytes in use, oldest first."""
    now, used = points[-1]
    look = _SHORTEST_LOOK
    while look <= min(LONGEST_LOOK * _NEXT_LOOK, now - points[0][0]):
        start = bisect_left(points, (now - look, 0))
        since, rise = points[start][0], used - points[start][1]
        if rise > 0 and rise >= _LASTED * (limit - used) and is_steady(points[start:]):
            rate = rise / (now - since)
            left = max(0.0, limit - used) / rate
            # Past the limit, only growth that would have got there is news.
            if left <= HORIZON and rise >= limit / 100:
                return Forecast(since, rate, left)
        look *= _NEXT_LOOK
    return None
