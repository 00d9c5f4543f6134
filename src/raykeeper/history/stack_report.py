"""Grouped stacks as plain text, and as JSON."""

from __future__ import annotations

import dataclasses
import itertools
from collections import defaultdict
from collections.abc import Iterable, Iterator

from raykeeper.history.stacks import StackGroup, StackReport
from raykeeper.raycompat.stacks import IDLE, as_the_user_knows, guilty_frame, owner_of
from raykeeper.records.stacks import CodeFrame, Stack
from raykeeper.wording import counted, duration_text

_MOST_NAMED = 4
_LONGEST_RUN = 3  # Of frames in libraries.
_WORTH_SAYING = 5.0


def as_json(report: StackReport) -> dict[str, object]:
    groups = [
        {
            "count": len(group.members),
            "workers": [
                {
                    "name": process.name,
                    "worker": process.worker,
                    "pid": process.sample.pid,
                    "node": process.node,
                    "host": process.host,
                    "job": process.job,
                    "rank": process.rank,
                    "thread": thread.name,
                    "still": thread.still,
                }
                for process, thread in group.members
            ],
            "frames": [{**frame._asdict(), "user": not owner_of(frame.file)[0]} for frame in group.frames],
        }
        for group in report.groups
    ]
    return {"time": report.time, "groups": groups, "gaps": [dataclasses.asdict(gap) for gap in report.gaps]}


def as_lines(report: StackReport, *, whole: bool = False) -> Iterator[str]:
    """They hold the names of files and functions: escape them."""
    for group in report.groups:
        yield ""
        yield heading_of(group)
        if whole or guilty_frame(group.frames):
            yield from frame_lines(group.frames, whole=whole)


def heading_of(group: StackGroup) -> str:
    members = group.members
    still = min(thread.still for _, thread in members)
    if not guilty_frame(group.frames):
        state = ": idle, or in Ray's own code"
    else:
        state = f": here for {duration_text(still, 2)}" if still >= _WORTH_SAYING else ""
    if len(members) == 1:
        process, thread = members[0]
        which = "" if thread.is_main else f", thread {thread.name or 'without a name'}"
        return f"{process.name}, pid {process.sample.pid} on {process.host}{which}{state}"
    ranks: dict[str, list[int | None]] = defaultdict(list)
    for process, _ in members:
        title = process.sample.title
        ranks["driver" if process.sample.is_driver else "idle worker" if title == IDLE else title].append(
            process.rank
        )
    names = [
        f"ranks {ranges_text(known)} ({title})"
        if (known := [rank for rank in some if rank is not None])
        else f"{len(some)} x {title}".removeprefix("1 x ")
        for title, some in ranks.items()
    ]
    hosts = sorted({process.host for process, _ in members})
    where = ", ".join(hosts) if len(hosts) <= _MOST_NAMED else counted(len(hosts), "host")
    more = f" and {len(names) - _MOST_NAMED} more" if len(names) > _MOST_NAMED else ""
    threads = {thread.name for _, thread in members if not thread.is_main}
    which = f", thread {min(threads)}" if len(threads) == 1 and min(threads) else ""
    return f"{', '.join(names[:_MOST_NAMED])}{more} on {where}{which}{state}"


def frame_lines(stack: Stack, *, whole: bool = False) -> Iterator[str]:
    """Innermost first, with `>` before the user's. Unless `whole`, most of the others are left out."""
    runs = [
        (is_own, list(run)) for is_own, run in itertools.groupby(stack, lambda f: not owner_of(f.file)[0])
    ]
    if not whole and len(runs) > 1 and not runs[-1][0]:
        runs.pop()  # How Ray came to call it.
    for is_own, frames in runs:
        lines = [f"  {'>' if is_own else ' '} {frame_text(frame)}" for frame in frames]
        if not whole and not is_own and len(lines) > _LONGEST_RUN and len(runs) > 1:
            lines[1:] = [f"    ... {len(lines) - 1} more frames"]
        yield from lines


def frame_text(frame: CodeFrame) -> str:
    return f"{place_of(frame)} in {frame.function}"


def place_of(frame: CodeFrame) -> str:
    return f"{owner_of(frame.file)[1] or as_the_user_knows(frame.file)}:{frame.line}"


def ranges_text(numbers: Iterable[int]) -> str:
    """As in "0, 2-7"."""
    runs = itertools.groupby(enumerate(sorted(set(numbers))), lambda pair: pair[1] - pair[0])
    spans = ([number for _, number in run] for _, run in runs)
    return ", ".join(str(span[0]) if len(span) == 1 else f"{span[0]}-{span[-1]}" for span in spans)
