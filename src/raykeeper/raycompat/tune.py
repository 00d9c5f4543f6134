"""Where Tune stages a trial's files in its driver's session dir, and what they say of the trial."""

from __future__ import annotations

import re
from collections.abc import Iterator

TRIAL_FOLDERS = "artifacts/*/*/driver_artifacts/*"
RESULTS, ERROR = "result.json", "error.txt"
_ID_IN_A_FOLDER = re.compile(r"(?P<name>.+?_(?P<id>[0-9a-f]{5}_\d{5}|[0-9a-f]{8}))_\d+_")
_RESULT = re.compile(rb'"pid": (?P<pid>\d{1,9}), .{0,400}?"node_ip": "(?P<ip>[\w.:-]{1,253})"')
_ID = re.compile(rb'"trial_id": "([\w.-]{1,100})"')
_RAISED = re.compile(rb"ray::\S{1,200}\(\)\S{0,10} \(pid=(?P<pid>\d{1,9}), ip=(?P<ip>[\w.:-]{1,253})")
_DIED = re.compile(rb"\tpid: (?P<pid>\d{1,9})\n(?:\t.{0,300}\n){0,3}?\tip: (?P<ip>[\w.:-]{1,253})")


def error_log(folder: str) -> str:
    """The name under which a trial's error is listed among the logs."""
    return f"tune/{folder}/{ERROR}"


def processes_in(data: bytes) -> Iterator[tuple[str, int, str]]:
    """The address, pid and any trial id that results, or each failure of an `error.txt`, name."""
    id = _ID.search(data)
    found = list(_RESULT.finditer(data))
    for failure in data.split(b"Failure # ")[1:]:
        found += filter(None, [_RAISED.search(failure) or _DIED.search(failure)])
    return ((one["ip"].decode(), int(one["pid"]), id[1].decode() if id else "") for one in found)


def names_of(folder: str, id: str) -> tuple[str, ...]:
    """What a trial is called, and then its other names."""
    if found := _ID_IN_A_FOLDER.match(folder):
        return found["name"], found["id"], folder
    return (folder, id) if id else (folder,)
