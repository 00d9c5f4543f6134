"""How Ray's dashboard lists log files and frames their bytes."""

from __future__ import annotations

import re
from collections import defaultdict
from collections.abc import Iterable, Mapping
from fnmatch import fnmatchcase
from typing import Literal

DEFAULT_LINES = 1000
# Before 2.45, a log that cannot be read is a 200 that starts so.
OLD_FAILURE = b"0Closing HTTP stream"
EMPTY_JOB_LOG = b'{"logs": ""}'
StatusBytes = Literal["none", "first", "each"]

# (group, part of the name, end of the name). The first that fits is taken.
_GROUPS = (
    ("worker_out", "worker", ".out"),
    ("worker_err", "worker", ".err"),
    ("core_worker", "core-worker", ".log"),
    ("driver", "core-driver", ".log"),
    ("raylet", "raylet.", ""),
    ("gcs_server", "gcs_server.", ""),
    ("internal", "log_monitor", ""),
    ("autoscaler", "monitor", ""),
    ("agent", "agent.", ""),
    ("dashboard", "dashboard.", ""),
    ("internal", "", ""),
)
_COLOUR = re.compile(rb"\x1b\[[0-9;]+m")  # Ray's own pattern, so that the bytes are the same.
_UNFINISHED = re.compile(
    rb"(?:\x1b(?:\[[0-9;]*)?|[\xc2-\xf4]|[\xe0-\xf4][\x80-\xbf]|[\xf0-\xf4][\x80-\xbf]{2})\Z"
)
_LONGEST_UNFINISHED = 48


def lists_no_logs(reply: bytes) -> bool:
    return b'"result":{}' in reply[:100].replace(b" ", b"")


def driver_log_name(submission_id: str) -> str:
    return f"job-driver-{submission_id}.log"


def list_files(names: Iterable[str], glob: str) -> dict[str, list[str]]:
    """The names and folders that a glob matches, in Ray's groups. A folder ends with a slash."""
    entries = set()
    for name in names:
        entries.add(name)
        entries.update(name[: slash.end()] for slash in re.finditer("/", name))
    pattern = glob.strip("/").split("/")
    groups = defaultdict(list)
    for entry in sorted(entries):
        if entry == glob or _matches(entry.rstrip("/").split("/"), pattern):
            groups[next(g for g, part, end in _GROUPS if part in entry and entry.endswith(end))].append(entry)
    return groups


def _matches(parts: list[str], pattern: list[str]) -> bool:
    reached = {0}
    for wanted in pattern:
        if wanted == "**":
            reached = set(range(min(reached, default=len(parts) + 1), len(parts) + 1))
        else:
            reached = {at + 1 for at in reached if at < len(parts) and fnmatchcase(parts[at], wanted)}
    return len(parts) in reached


def status_bytes(query: Mapping[str, str], headers: Mapping[str, str]) -> StatusBytes:
    """Old clients want a "1" before each chunk, and old front ends before the first. Neither says so."""
    if "filter_ansi_code" in query or "download_filename" in query:
        return "none"
    if "media_type" in query:
        return "each"
    by_script = headers.get("User-Agent", "").startswith("Mozilla") and "json" in headers.get("Accept", "")
    return "first" if by_script else "none"


class LogFramer:
    """Cuts a log into chunks as Ray's dashboard sends them.

    Ray's clients decode each chunk by itself, so a chunk must not end inside a character.
    """

    def __init__(self, status: StatusBytes = "none", *, strip_colours: bool = False) -> None:
        self._status = status
        self._strip_colours = strip_colours
        self._held = b""

    def feed(self, chunk: bytes) -> bytes:
        data = self._held + chunk
        unfinished = _UNFINISHED.search(data, max(0, len(data) - _LONGEST_UNFINISHED))
        cut = unfinished.start() if unfinished else len(data)
        self._held = data[cut:]
        return self._frame(data[:cut])

    def finish(self) -> bytes:
        held, self._held = self._held, b""
        return self._frame(held)

    def _frame(self, data: bytes) -> bytes:
        if self._strip_colours:
            data = _COLOUR.sub(b"", data)
        if not data or self._status == "none":
            return data
        if self._status == "first":
            self._status = "none"
        return b"1" + data
