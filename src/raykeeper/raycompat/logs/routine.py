"""The lines that Ray's daemons log on a timer, whether or not anything has happened."""

from __future__ import annotations

import re

from raykeeper.raycompat.logs.json_logs import plain_bytes

_ENTRY = re.compile(rb"(?m)^\[?\d{4}-\d\d-\d\d \d\d:\d\d:\d\d,\d{3}(.*)")
_ROUTINE = re.compile(
    rb" I [\d ]+\] \(\w+\) \w+\.cc:\d+: "
    rb"(?:\[state-dump\]|Plasma store debug dump:|Gcs Debug state:|[\w ]*Event stats:)"
    rb"|\tINFO autoscaler\.py:\d+ -- (?:$|The autoscaler took )"
    rb"|\tINFO web_log\.py:\d+ -- \S+ \[[^]]+\] ['\"]GET "
)
_WORKERS = re.compile(rb"(?m)^- num (?:(idle)|[A-Z]+) workers: (\d{1,9})$")


def is_routine(text: bytes) -> bool:
    """Whether it holds only statistics, the autoscaler's status, and requests that changed nothing."""
    text = plain_bytes(text)
    return not text or (_ENTRY.match(text) is not None and all(map(_ROUTINE.match, _ENTRY.findall(text))))


def shows_work(debug_state: bytes) -> bool:
    """Whether a raylet's debug_state.txt counts a worker that is not idle."""
    return sum(-int(count) if idle else int(count) for idle, count in _WORKERS.findall(debug_state)) > 0
