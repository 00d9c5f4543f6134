"""Keeps the recent course of memory and disk, and words a warning when one is about to run out."""

from __future__ import annotations

import math
from collections import Counter, deque
from collections.abc import Mapping
from typing import NamedTuple

from raykeeper.collect.usage.forecast import LONGEST_LOOK, Forecast, forecast
from raykeeper.history.growth import Point
from raykeeper.wording import duration_text, memory_text

MEMORY, DISK = "memory", "disk"
# Ray's memory monitor begins to kill there.
_USABLE = {MEMORY: 0.95, DISK: 1.0}
_AGAIN_AFTER = 6 * 3600.0
_MOST_POINTS = 2400
_ITS_SHARE = 0.25


class Shortage(NamedTuple):
    """A warning that memory or disk is about to run out."""

    resource: str
    seconds_left: float
    grower: str | None
    text: str


class ShortageWatch:
    """One resource of one node. No I/O."""

    def __init__(self, resource: str, where: str) -> None:
        self._resource, self._where = resource, where
        self._points: deque[Point] = deque(maxlen=_MOST_POINTS)
        self._shares: deque[tuple[float, Mapping[str, int]]] = deque()
        self._limit, self._told_at = 0, -math.inf

    def see(self, now: float, used: int, limit: int) -> Forecast | None:
        """A forecast is news, and wants a `warning`."""
        if self._points and now <= self._points[-1][0]:
            self._points.clear()  # The clock was set back.
        is_rising = bool(self._points) and used > self._points[-1][1]
        self._points.append((now, used))
        self._limit = limit
        if not is_rising or used < limit / 2 or abs(now - self._told_at) < _AGAIN_AFTER:
            return None
        return forecast(list(self._points), limit * _USABLE[self._resource])

    def see_shares(self, now: float, shares: Mapping[str, int]) -> None:
        """The bytes that each name has come to."""
        self._shares.append((now, shares))
        while now - self._shares[0][0] > 2 * LONGEST_LOOK:
            self._shares.popleft()

    def warning(self, found: Forecast) -> Shortage:
        now, used = self._points[-1]
        self._told_at = now
        soon = duration_text(found.seconds_left)
        grower, who = self._grower(found, now)
        text = (
            f"{self._where} is on course to run out {'now' if soon == '0 s' else f'in about {soon}'}: "
            f"{memory_text(used)} of {memory_text(self._limit)} is in use, and that has grown by "
            f"{memory_text(int(found.rate * 60))} a minute for {duration_text(now - found.since)}. {who}"
        )
        return Shortage(self._resource, round(found.seconds_left), grower, text)

    def _grower(self, found: Forecast, now: float) -> tuple[str | None, str]:
        earlier = [shares for when, shares in self._shares if when <= found.since]
        growth = Counter(self._shares[-1][1] if self._shares else {})
        growth.subtract(earlier[-1] if earlier else self._shares[0][1] if self._shares else {})
        for name, grown in growth.most_common(1):
            if grown >= _ITS_SHARE * found.rate * (now - found.since):
                verb = "has grown by" if self._resource == MEMORY else "has written"
                return name, f"The grower is {name}, which {verb} {memory_text(grown)}."
        return None, "No one actor or task of this Ray accounts for it."
