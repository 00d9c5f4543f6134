"""A set of integers, kept as ranges."""

from __future__ import annotations

import bisect
from collections.abc import Iterator


class RangeSet:
    """A set of integers. Each range runs from its start up to, and not including, its end."""

    def __init__(self) -> None:
        self._bounds: list[int] = []  # Starts and ends in turn.

    def __iter__(self) -> Iterator[tuple[int, int]]:
        return zip(self._bounds[::2], self._bounds[1::2], strict=True)

    def add(self, start: int, end: int) -> bool:
        """Say whether any of it was new."""
        if start >= end:
            return False
        low, high = bisect.bisect_left(self._bounds, start), bisect.bisect_right(self._bounds, end)
        bounds = [start][low % 2 :] + [end][high % 2 :]
        is_new = self._bounds[low:high] != bounds
        self._bounds[low:high] = bounds
        return is_new

    def within(self, start: int, end: int) -> Iterator[tuple[int, int]]:
        bounds = self._bounds
        for at in range(bisect.bisect_right(bounds, start) // 2 * 2, len(bounds), 2):
            if bounds[at] >= end:
                return
            yield max(start, bounds[at]), min(end, bounds[at + 1])

    def holes(self, end: int) -> list[tuple[int, int]]:
        """What it lacks between 0 and `end`."""
        bounds = [0, *(min(bound, end) for bound in self._bounds), end]
        return [(a, b) for a, b in zip(bounds[::2], bounds[1::2], strict=True) if a < b]
