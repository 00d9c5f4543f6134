"""Tables, JSON and notes: how commands show their results."""

from __future__ import annotations

import json
import sys
from collections.abc import Sequence
from datetime import datetime
from typing import TYPE_CHECKING, NamedTuple

from raykeeper.cli.output.terminal import encoded, say
from raykeeper.errors import DamageError
from raykeeper.host.escapes import one_line
from raykeeper.wording import size_text

if TYPE_CHECKING:
    from raykeeper.history.selection import Selection

_MOST_NOTES = 10


class PrintedList(NamedTuple):
    """What `ls` prints: the rows of a table, and the same things as JSON records."""

    header: str
    rows: Sequence[Sequence[object]]
    records: Sequence[dict[str, object]]
    damage: Sequence[str] = ()
    footer: str = ""


def cell_text(text: str | None, longest: int = 60) -> str | None:
    line = (text or "").strip().partition("\n")[0]
    return f"{line[: longest - 3]}..." if len(line) > longest else line or None


def print_json(value: object) -> None:
    json.dump(value, sys.stdout, indent=2, default=str)
    sys.stdout.write("\n")


def print_table(header: Sequence[str], rows: Sequence[Sequence[object]]) -> None:
    """Nothing is cut or wrapped, so that ids can be copied and lines can be searched."""
    cells = [list(header), *([one_line("-" if cell is None else str(cell)) for cell in row] for row in rows)]
    widths = [max(map(len, column)) for column in zip(*cells, strict=True)]
    for row in cells:
        print_line("  ".join(cell.ljust(width) for cell, width in zip(row, widths, strict=True)).rstrip())


def print_line(text: str) -> None:
    sys.stdout.buffer.write(encoded(one_line(text)) + b"\n")


def time_text(seconds: float) -> str:
    try:
        return f"{datetime.fromtimestamp(seconds):%Y-%m-%d %H:%M:%S}" if seconds else "-"
    except (ValueError, OverflowError, OSError):
        return "-"


def note_choice_of_run(selection: Selection, within: str | None) -> None:
    if selection.kind == "name" and not within:
        say(f"This is from {selection.view.key.run}, the newest run with that name. For another, add --in.")


def note_gaps(gaps: Sequence[object]) -> None:
    if len(erased := [gap for gap in gaps if _is_blanked(gap)]) > 1:
        summary = f"A job was removed on request, so the entries about it in {len(erased)} logs are blank."
        gaps = [*(gap for gap in gaps if not _is_blanked(gap)), summary]
    for gap in gaps[:_MOST_NOTES]:
        say(f"Gap: {one_line(str(gap))}")
    if len(gaps) > _MOST_NOTES:
        say(f"{len(gaps) - _MOST_NOTES} more gaps. `raykeeper ls gaps` lists them all.")


def _is_blanked(gap: object) -> bool:
    return getattr(gap, "reason", "") == "erased" and bool(getattr(gap, "file", ""))


def note_backlog(size: int) -> None:
    if size:
        say(f"At least {size_text(size)} is not stored yet: the collector is behind, or has stopped.")


def fail_on_damage(problems: Sequence[str]) -> None:
    if problems:
        lines = list(dict.fromkeys(line for problem in problems for line in problem.splitlines()))
        more = [f"And {len(lines) - _MOST_NOTES} more."] if len(lines) > _MOST_NOTES else []
        advice = "All that is intact was read. Restore the objects named from a backup, if you have one."
        raise DamageError("\n".join(["The archive is damaged.", *lines[:_MOST_NOTES], *more, advice]))
