"""Says how a size came to its peak: steadily, in a jump, or not at all. No I/O."""

from __future__ import annotations

from bisect import bisect_left
from collections.abc import Sequence
from itertools import pairwise, product
from typing import Literal, NamedTuple

from raykeeper.wording import duration_text, memory_text

_PARTS, _LEAST_SHARE = 4, 0.1
_LEAST_RISE, _LEAST_FRACTION = 48 << 20, 0.05
_NEAR_THE_PEAK = 0.97
_A_MOMENT = 8.0
_SKIPPED = (0, 0.1, 0.25, 0.5)

Point = tuple[float, int]  # A time and a size.


class Growth(NamedTuple):
    """A size's way to its peak, and whether it then stayed there or fell."""

    kind: Literal["steady", "jump", "uneven", "none"]
    start: Point
    end: Point
    then: Literal["", "levelled off", "fell"] = ""

    @property
    def rise(self) -> int:
        return self.end[1] - self.start[1]

    @property
    def may_be_a_leak(self) -> bool:
        return self.kind == "steady" and not self.then

    def __str__(self) -> str:
        if self.kind == "none":
            return "stayed level" if self.then != "fell" else "fell"
        sizes = f"from {memory_text(self.start[1])} to {memory_text(self.end[1])}"
        took = duration_text(max(1, self.end[0] - self.start[0]), 2)
        how = {
            "steady": f"grew steadily {sizes} over {took}",
            "jump": f"jumped {sizes} within {took}",
            "uneven": f"rose {sizes} over {took}",
        }
        return how[self.kind] + (f", then {self.then}" if self.then else "")


def is_steady(points: Sequence[Point]) -> bool:
    """Each quarter has its share of the rise, by its lowest point: memory that comes and goes has none."""
    if len(points) <= _PARTS:
        return False
    (began, first), (ended, last) = points[0], points[-1]
    cuts = [bisect_left(points, (began + (ended - began) * part / _PARTS, 0)) for part in range(_PARTS)]
    if len(set(cuts)) < _PARTS or last <= first:
        return False
    floors = [min(size for _, size in points[cut:]) for cut in cuts]
    return all(b - a >= _LEAST_SHARE * (last - first) for a, b in pairwise([*floors, last]))


def growth_of(points: Sequence[Point]) -> Growth:
    """`points` are oldest first."""
    peak = max(size for _, size in points)
    high = [at for at, (_, size) in enumerate(points) if size >= _NEAR_THE_PEAK * peak]
    has_fallen = points[-1][1] < peak - max(_LEAST_RISE, peak / 4)
    has_gone_on = points[-1][0] - points[high[-1]][0] > _A_MOMENT  # Unlike one that frees all as it exits.
    points = points[: high[-1] + 1]
    end, least = points[-1], max(_LEAST_RISE, _LEAST_FRACTION * peak)
    low = min(size for _, size in points)
    if end[1] - low < least:
        return Growth("none", points[0], end, "fell" if has_fallen else "")
    began = max(at for at, (_, size) in enumerate(points) if size <= low + (end[1] - low) / 50)
    top = points[high[0]]
    has_stayed = end[0] - top[0] >= max(_A_MOMENT, (top[0] - points[began][0]) / 4)
    # A leak may begin after a start that is larger than it, and stall for a moment at the limit.
    for rise, skipped in product([points] if has_stayed else [points, points[: high[0] + 1]], _SKIPPED):
        last = rise[-1]
        since = points[began][0] + skipped * (last[0] - points[began][0])
        late = rise[bisect_left(rise, (since, 0)) :] or [last]
        if last[1] - late[0][1] >= least and last[0] - late[0][0] > _A_MOMENT and is_steady(late):
            return Growth("steady", late[0], last, "fell" if has_fallen and has_gone_on else "")
    then: Literal["", "levelled off", "fell"] = "fell" if has_fallen else "levelled off" if has_stayed else ""
    moment = min(max(0, high[0] - 1), bisect_left(points, (top[0] - _A_MOMENT, 0)))
    before = min(reversed(points[moment : high[0] + 1]), key=lambda point: point[1] // _LEAST_RISE)
    if top[1] - before[1] >= (top[1] - low) / 2:
        return Growth("jump", before, top, then)
    return Growth("uneven", points[began], top, then)
