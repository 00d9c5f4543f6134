"""The cells of a table of any library's rows, from the names of its columns."""

from __future__ import annotations

import contextlib
from datetime import datetime
from typing import Any

from raykeeper.host.escapes import uncoloured
from raykeeper.raycompat.state.schemas import SCHEMAS, Row

_TITLES = {"start_time_ms": "started", "end_time_ms": "ended", "train_run": "run", "train_worker": "id"}
_SHORTENED = ("node_id", "worker_id", "train_run")
_SHORT_ID, _LAST_CHANGES, _LONGEST_GIST = 12, 5, 160


def gist(message: str) -> str:
    """The line to read first: a traceback's exception, or else the start."""
    lines = [line for line in uncoloured(message).splitlines() if line.strip()] or [""]
    frames = [at for at, line in enumerate(lines) if line.startswith('  File "')]
    after = [line for line in lines[frames[-1] :] if not line.startswith(" ")] if frames else []
    line = (after or lines)[0].strip()
    return line if len(line) <= _LONGEST_GIST else f"{line[:_LONGEST_GIST].rsplit(' ', 1)[0]}…"


def titles_of(kind: str) -> list[str]:
    return [
        _TITLES.get(column, column.removesuffix("_id").replace("_", "-")) for column in SCHEMAS[kind].brief
    ]


def cells_of(kind: str, row: Row) -> dict[str, object]:
    """By column. None where nothing is known."""
    return {
        column: None if row[column] in (None, "") else _cell(column, row[column])
        for column in SCHEMAS[kind].brief
    }


def _cell(column: str, value: Any) -> object:
    if column.endswith("_time_ms"):
        with contextlib.suppress(ValueError, OverflowError, OSError):
            return f"{datetime.fromtimestamp(value / 1000):%Y-%m-%d %H:%M:%S}"
    if column == "changes":
        earlier = ["..."] if len(value) > _LAST_CHANGES else []
        return " > ".join([*earlier, *(change["status"].lower() for change in value[-_LAST_CHANGES:])])
    return value[:_SHORT_ID] if column in _SHORTENED else value
