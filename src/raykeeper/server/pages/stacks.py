"""A run's last recorded stacks, as its page shows them. A page never asks for new ones: that is a write."""

from __future__ import annotations

import itertools
import weakref
from collections.abc import Sequence
from dataclasses import dataclass

from raykeeper.history.runview import RunView
from raykeeper.history.selection import Selection
from raykeeper.history.stack_report import frame_lines, heading_of
from raykeeper.history.stacks import StackGroup, StackReport, stacks_of
from raykeeper.raycompat.stacks import guilty_frame

_MOST_FRAMES, _MOST_FOLDED_FRAMES = 200, 12


@dataclass(frozen=True)
class ShownStack:
    """Who has one stack, and its frames, each with whether it is the user's."""

    heading: str
    frames: Sequence[tuple[str, bool]]
    is_cut: bool


_known: weakref.WeakKeyDictionary[RunView, tuple[int, StackReport]] = weakref.WeakKeyDictionary()


def last_stacks(selection: Selection) -> StackReport:
    """They are grouped once for each revision."""
    view = selection.view
    if view not in _known or _known[view][0] != view.revision:
        _known[view] = view.revision, stacks_of(selection)
    return _known[view][1]


def shown_group(group: StackGroup, *, whole: bool) -> ShownStack:
    """Unless `whole`, most frames of libraries are left out, as `stacks` does."""
    lines = frame_lines(group.frames, whole=whole) if whole or guilty_frame(group.frames) else iter(())
    first = itertools.islice(lines, _MOST_FRAMES if whole else _MOST_FOLDED_FRAMES)
    frames = [(line[4:], line.startswith("  > ")) for line in first]
    return ShownStack(heading_of(group), frames, next(lines, None) is not None)
