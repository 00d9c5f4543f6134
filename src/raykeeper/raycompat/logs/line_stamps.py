"""The times that a log's lines give, their zone, and the lines that carry on from an earlier one.

Ray stamps most lines in local time, and names no zone.
"""

from __future__ import annotations

import functools
import re
from datetime import datetime, timezone
from typing import NamedTuple

import msgspec

from raykeeper.raycompat.logs.json_logs import plain_bytes
from raykeeper.raycompat.logs.layout import SESSION_NAME

_COLOURS = rb"(?:\x1b\[[0-9;]{0,16}m){0,4}"
# A driver repeats what its workers print, after "(name pid=1, ip=10.0.0.1) ".
_RELAYED = _COLOURS + rb"(?:\([^\n]{1,200}?\)" + _COLOURS + rb" " + _COLOURS + rb")?"
_DATE = rb"(\d{4}-\d\d-\d\d[ T]\d\d:\d\d):(\d\d)(?:[.,](\d{1,9}))?(Z|[+-]\d\d:?\d\d)?"
# C++ puts a bracket first, Serve a level, Tune both, and spdlog a notice when it cannot write.
_LEAD = rb"(?:\[\*\*\* LOG ERROR #\d+ \*\*\*\] )?\[?(?:(?:DEBUG|INFO|WARNING|ERROR|CRITICAL) {1,5})?"
_DATED = re.compile(_RELAYED + _LEAD + _DATE)
_DATE_ALONE = re.compile(_DATE)
# Abseil's, as gRPC logs and as a process crashes.
_UNIX = re.compile(
    _RELAYED + rb"(?:[IWEF]0000 00:00:|\*\*\* SIG\w+ received at time=)(\d{10}(?:\.\d{1,9})?)\b"
)
_JSON = re.compile(_RELAYED + rb'(?=\{\s?")')
_JSON_FIELD = re.compile(rb'"(?:timestamp_ns|timestamp|time_stamp|asctime)": ?"?([^"}]{10,40})')
_UNIX_IN_ANY_UNIT = re.compile(rb"(\d{10})(?:\.(\d+)|(\d{3}|\d{6}|\d{9}))?(?!\d)")
# Python's structured text logs end so.
_NANOSECONDS = re.compile(rb" timestamp_ns=(\d{19})\s*\Z")
_TRACEBACK = re.compile(_RELAYED + rb"Traceback \(most recent call last\)")
_INDENTED = re.compile(_RELAYED + rb"[ \t]")
_GOES_ON = re.compile(
    _RELAYED + rb"(?:\s|\[state-dump\]|Traceback \(|During handling of|The above exception|\*\*\* |PC: @)"
)

LOG_WITH_A_UNIX_TIME = "dashboard_agent.log"
_STAMP = rb"(?m)^\[?(\d{4}-\d\d-\d\d \d\d:\d\d:\d\d),(\d{3})"
_BOTH_CLOCKS = re.compile(_STAMP + rb"[^\n]{1,120}? Monitor events logs modified after (\d{10})")
_AGENT_LOOKS_BACK = 1800
ZONE_STEP = 900
_WIDEST_ZONE = 14 * 3600
_SUMMER_TIME = 3600
_LEEWAY = 10.0


class LineStamp(NamedTuple):
    """The time that a line gives for itself."""

    seconds: float
    local: bool  # In a zone that the line does not name, and counted as if that were UTC.
    rough: bool = False  # Cut to the second.


class _Times(msgspec.Struct):
    """Where JSON logs and events keep their time, best first."""

    timestamp_ns: msgspec.Raw = msgspec.Raw()
    timestamp: msgspec.Raw = msgspec.Raw()
    time_stamp: msgspec.Raw = msgspec.Raw()
    asctime: msgspec.Raw = msgspec.Raw()
    time: msgspec.Raw = msgspec.Raw()


_decode_times = msgspec.json.Decoder(_Times).decode


def stamp_of(line: bytes) -> LineStamp | None:
    """A date further into a line is only mentioned by it, and an indented line is quoted from elsewhere."""
    if match := _DATED.match(line):
        if b" timestamp_ns=" in line and (exact := _NANOSECONDS.search(line)):
            return LineStamp(int(exact[1]) / 1e9, False)
        return _from_date(match)
    if match := _JSON.match(line):
        return _from_json(line[match.end() :])
    return LineStamp(float(match[1]), False, b"." not in match[1]) if (match := _UNIX.match(line)) else None


def time_of(line: str, utc_offset: int | None) -> float | None:
    """The moment of a line's stamp. None if it has none, or a local one in a zone that is not known."""
    stamp = stamp_of(line.encode(errors="replace"))
    if stamp is None or not stamp.local:
        return stamp.seconds if stamp else None
    return None if utc_offset is None else stamp.seconds - utc_offset


def session_start(name: str) -> float | None:
    """To the day, since the name is in the head's local time."""
    return _start_of(match[1][:10].encode()) if (match := SESSION_NAME.fullmatch(name)) else None


def looks_like_a_continuation(line: bytes) -> bool:
    return _GOES_ON.match(line) is not None


def leaves_a_traceback_open(line: bytes, *, was_open: bool) -> bool:
    """After its heading come indented frames, and last the exception, which is not indented."""
    return (was_open and _INDENTED.match(line) is not None) or _TRACEBACK.match(line) is not None


def _from_json(text: bytes) -> LineStamp | None:
    try:
        values = [bytes(raw).strip(b'"') for raw in msgspec.structs.astuple(_decode_times(text)) if raw]
    except (msgspec.DecodeError, UnicodeDecodeError, RecursionError):
        values = _JSON_FIELD.findall(text)  # Cut short, or with control characters that Ray left in.
    for value in values:
        if match := _UNIX_IN_ANY_UNIT.match(value):
            fraction = match[2] or match[3]
            return LineStamp(float(match[1] + b"." + (fraction or b"0")), False, not fraction)
        if match := _DATE_ALONE.match(value):
            return _from_date(match)
    return None


def _from_date(match: re.Match[bytes]) -> LineStamp | None:
    minute, second, fraction, zone = match.groups()
    if (start := _start_of(minute)) is None:
        return None
    seconds = start + float(second + b"." + (fraction or b"0"))
    if zone and zone != b"Z":
        seconds -= (int(zone[1:3]) * 3600 + int(zone[-2:]) * 60) * (-1 if zone.startswith(b"-") else 1)
    return LineStamp(seconds, not zone, not fraction)


@functools.lru_cache(maxsize=1024)
def _start_of(minute: bytes) -> float | None:
    try:
        return datetime.fromisoformat(minute.decode()).replace(tzinfo=timezone.utc).timestamp()
    except ValueError:
        return None


def utc_offset(agent_log: bytes) -> int:
    """In seconds. Where the agent does not tell, UTC is assumed."""
    return stated_utc_offset(agent_log) or 0


def stated_utc_offset(agent_log: bytes) -> int | None:
    """In seconds, from a line that the agent writes as it starts."""
    if not (match := _BOTH_CLOCKS.search(agent_log)) or (local := _seconds(match[1], match[2])) is None:
        return None
    return round((local - int(match[3]) - _AGENT_LOOKS_BACK) / ZONE_STEP) * ZONE_STEP


def offset_between(local: float, written: float) -> int | None:
    """The zone in which a stamp is the moment that its file was written, if there is one."""
    offset = round((local - written) / ZONE_STEP) * ZONE_STEP
    return offset if abs(offset) <= _WIDEST_ZONE and abs(local - offset - written) <= _LEEWAY else None


def offset_at_the_end(tail: bytes, written: float) -> int | None:
    """The zone in which a log's last stamp is the moment that it was `written`, if there is one."""
    last = next(filter(None, map(stamp_of, reversed(tail.splitlines()))), None)
    return offset_between(last.seconds, written) if last and last.local else None


def current_utc_offset(agent_log: bytes, tail: bytes, written: float) -> int | None:
    """As the agent stated it, unless another log's end shows that summer time has begun or ended since."""
    stated, seen = stated_utc_offset(agent_log), offset_at_the_end(tail, written)
    return seen if stated is None or (seen is not None and abs(seen - stated) == _SUMMER_TIME) else stated


def last_stamp(tail: bytes, offset: int) -> float | None:
    stamps = re.findall(_STAMP, plain_bytes(tail))
    local = _seconds(*stamps[-1]) if stamps else None
    return None if local is None else local - offset


def _seconds(stamp: bytes, milliseconds: bytes) -> float | None:
    start = _start_of(stamp)
    return None if start is None else start + int(milliseconds) / 1000
