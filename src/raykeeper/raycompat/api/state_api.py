"""The requests and replies of Ray's State API."""

from __future__ import annotations

import re
from collections.abc import Sequence
from datetime import datetime
from typing import Any

from raykeeper.errors import UsageError
from raykeeper.raycompat.state.schemas import LISTED, SCHEMAS, Filter, Row

DEFAULT_LIMIT, MOST_ROWS = 100, 10_000
_EVENTS = "cluster_events"
#: What can be listed. Events are lines of logs, so they have no schema.
LISTS = (*LISTED, _EVENTS)
_EVENT_COLUMNS = ("severity", "time", "source_type", "message", "event_id")
_EVENT_FILTERS = ("event_id", "severity", "source_type")
_MOST_FILTERS = 32
_SHORT_REPLY = 1000


def parse_filters(keys: Sequence[str], predicates: Sequence[str], values: Sequence[str]) -> list[Filter]:
    if not len(keys) == len(predicates) == len(values) <= _MOST_FILTERS:
        raise UsageError(f"Give at most {_MOST_FILTERS} filters, each with a key, a predicate and a value.")
    return list(zip(keys, predicates, values, strict=True))


def id_asked_for(kind: str, filters: Sequence[Filter]) -> str | None:
    """`ray get` is a list filtered by id. It has no form for jobs or events."""
    column = SCHEMAS[kind].id if kind in SCHEMAS and kind != "jobs" else None
    return next(
        (str(value).lower() for key, how, value in filters if (key.lower(), how) == (column, "=")), None
    )


def filled(kind: str, row: Row) -> Row:
    blanks = dict.fromkeys(_EVENT_FILTERS, "") if kind == _EVENTS else SCHEMAS[kind].blanks
    return {**row, **{column: blank for column, blank in blanks.items() if row.get(column) is None}}


def brief(kind: str, rows: Sequence[Row]) -> list[Row]:
    columns = _EVENT_COLUMNS if kind == _EVENTS else SCHEMAS[kind].brief
    return [{column: row.get(column) for column in columns} for row in rows]


def event_rows(events: Sequence[Row], filters: Sequence[Filter]) -> list[Row]:
    rows = [
        {**event, "time": str(datetime.fromtimestamp(int(float(event.get("timestamp") or 0))))}
        for event in events
    ]
    for key, predicate, value in filters:
        if key.lower() not in _EVENT_FILTERS or predicate not in ("=", "!="):
            raise UsageError(f"Filter events with = or != on one of {', '.join(_EVENT_FILTERS)}.")
        wanted = str(value).lower()
        rows = [row for row in rows if (str(row.get(key.lower())).lower() == wanted) == (predicate == "=")]
    return rows


def reply(message: str = "", **data: Any) -> dict[str, Any]:
    return {"result": True, "msg": message, "data": data}


def failure(message: str) -> dict[str, Any]:
    return {"result": False, "msg": message, "data": {"result": None}}


def listing(result: Any, total: int, matched: int, warnings: Sequence[str] = ()) -> dict[str, Any]:
    """Ray's clients report a loss if `total` exceeds `num_after_truncation`. We cut nothing there."""
    counts = {"total": total, "num_after_truncation": total, "num_filtered": matched}
    return reply(
        result={**counts, "result": result, "partial_failure_warning": "", "warnings": warnings or None}
    )


def is_empty_listing(start: bytes) -> bool:
    """From the first bytes of Ray's reply to a list or a summary."""
    return re.search(rb'"num_filtered": ?0\b', start[:_SHORT_REPLY]) is not None
