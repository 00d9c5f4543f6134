"""Parts a library's log into its entries, whether it is written as text or as JSON."""

from __future__ import annotations

import contextlib
from collections.abc import Iterator
from typing import NamedTuple

import msgspec

from raykeeper.host.escapes import uncoloured
from raykeeper.raycompat.logs.line_stamps import stamp_of
from raykeeper.raycompat.state.schemas import Row

_LONGEST_MESSAGE = 4000


class EntrySource(msgspec.Struct, frozen=True):
    """The fields of an entry in JSON."""

    message: str = ""
    job_id: str | None = None
    node_id: str | None = None
    actor_id: str | None = None
    run_name: str | None = None


class LogEntry(NamedTuple):
    """One call of a logger."""

    time_ms: int
    message: str
    source: EntrySource = EntrySource()


def entries_in(data: bytes, utc_offset: int) -> Iterator[LogEntry]:
    time_ms, lines, source = 0, [b""], EntrySource()
    for line in (*data.split(b"\n"), None):
        stamp = stamp_of(line) if line else None
        if line is not None and stamp is None:
            lines.append(line)
            continue
        if time_ms:
            yield LogEntry(time_ms, source.message or b"\n".join(lines).decode(errors="replace"), source)
        if line and stamp:
            time_ms = round(1000 * (stamp.seconds - (utc_offset if stamp.local else 0)))
            lines, source = [line.partition(b" -- ")[2]], EntrySource()
            with contextlib.suppress(msgspec.DecodeError, UnicodeDecodeError, RecursionError):
                source = msgspec.json.decode(line, type=EntrySource) if line.startswith(b"{") else source


def as_message(text: str) -> str:
    """The end of a long one, where a traceback has its error."""
    return uncoloured(text[-_LONGEST_MESSAGE:]).strip()


def note_change(row: Row, time_ms: int, status: str, message: str = "") -> None:
    """Give a row that status, and add it to its `changes` if it is one."""
    row.setdefault("start_time_ms", time_ms)
    changes = row.setdefault("changes", [])
    if status != row.get("status"):
        changes.append({"time_ms": time_ms, "status": status, "message": message})
    elif message:
        changes[-1]["message"] = message
    row["status"], row["message"] = status, changes[-1]["message"]
