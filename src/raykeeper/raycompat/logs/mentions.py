"""Finds the entries about one job in a log that many jobs share. Ray copies a job's errors into those."""

from __future__ import annotations

import re
from collections.abc import Collection, Iterator

_ENTRY = re.compile(rb"""(?m)^(?:\[?(?:[A-Z]{4,8} {1,5})?\d{4}-\d\d-\d\d[ T]\d\d:|\{\s?")""")
# The ids of actors, placement groups and tasks end in their job's. A driver's begins with it.
_ID = rb"\b(?P<id>[0-9a-f]{32,56})\b|(?i:job[_ ]?id|job)\W{1,8}(?P<job>[0-9a-f]{8})\b"
_BEFORE_A_SUBMISSION = rb"(?:submission_id\W{1,12}|\b[Jj]ob (?:id )?['\"]?|_job_actor_|/api/jobs/)"
_WORKER_ID = 56
# Their entries can hold a job's errors or its variables, and do not say whose they are.
_UNSIGNED = re.compile(r"ray-data/.*|runtime_env_agent(?:\.\d+)?\.log")


class JobMentions:
    """Tells whether a text names a job, or one of its workers, actors or tasks."""

    def __init__(self, ids: Collection[str], submission: str, workers: Collection[str]) -> None:
        self._ids = tuple(id.encode() for id in ids)
        self._workers = {worker.encode() for worker in workers}
        name = re.escape(submission.encode()) + rb"(?![\w-]|\.\w)"
        self._pattern = re.compile(_ID + b"|" + _BEFORE_A_SUBMISSION + name if submission else _ID)

    def is_in(self, text: bytes) -> bool:
        return any(map(self._is_its, self._pattern.finditer(text)))

    def _is_its(self, match: re.Match[bytes]) -> bool:
        id = match["id"] or match["job"]
        return id is None or (id in self._workers if len(id) == _WORKER_ID else id.endswith(self._ids))


def entries_of(lines: bytes) -> Iterator[tuple[int, int]]:
    """Where each begins and ends. An entry is a line with a time, and the lines after it that have none."""
    start = 0
    for match in _ENTRY.finditer(lines, 1):
        yield start, match.start()
        start = match.start()
    yield start, len(lines)


def is_unsigned(name: str) -> bool:
    """Whether only an entry's time can tell which job it is about."""
    return _UNSIGNED.fullmatch(name) is not None
