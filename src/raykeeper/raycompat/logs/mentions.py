"""Finds the entries about one job in a log that many jobs share. Ray copies a job's errors into those."""

from __future__ import annotations

import re
from collections.abc import Iterator

from raykeeper.records.removed_jobs import WORKER_PREFIX, RemovedJob

_TIME = rb"\d{4}-\d\d-\d\d \d\d:\d\d:\d\d,\d{3}"
# How entries begin in C++, in Python, in Serve, and as JSON.
_STARTS = (rb"\[%b [A-Z] (\d+) " % _TIME, rb"%b\t[A-Z]+ " % _TIME, rb"[A-Z]+ +%b " % _TIME, rb'\{\s?"')
_ANY_START = re.compile(rb"(?m)^(?:%b)" % b"|".join(b"(%b)" % start for start in _STARTS))
# It has no id, and follows the entry about that actor's end.
_SEQUEL = re.compile(rb".{0,200}?gcs_actor_manager\.cc:\d+: Actor name ")
# The ids of actors, placement groups and tasks end in their job's. A task's ends in its actor's.
_ID = rb"\b(?P<id>[0-9a-f]{32,56})\b|(?i:job[_ ]?id|job)\W{1,8}(?P<job>[0-9a-f]{8})\b"
_BEFORE_A_SUBMISSION = rb"(?:submission_id\W{1,12}|\b[Jj]ob (?:id )?['\"]?|_job_actor_|/api/jobs/)"
_WORKER_ID = 56
CLIENT_PROXY_LOGS = ("ray_client_server.err", "ray_client_server.out")
_ENVIRONMENT_LOG = re.compile(r"runtime_env_(?:agent(?:\.\d+)?|setup-\w+)\.log")
_CLIENT_SERVER = re.compile(r"ray\.util\.client\.server .*--port=(\d{1,5}) ")
_ENVIRONMENT = re.compile(rb"(?i)runtime.?env")


class JobMentions:
    """Tells whether a text names a job, or one of its workers, actors or tasks."""

    def __init__(self, job: RemovedJob) -> None:
        self._ends = tuple(id.encode() for id in (*job.ids, *job.supervisors))
        self._workers = {worker.encode() for worker in job.workers}
        name = _BEFORE_A_SUBMISSION + re.escape(job.submission.encode()) + rb"(?![\w-]|\.\w)"
        self._pattern = re.compile(_ID + b"|" + name if job.submission else _ID)

    def is_in(self, text: bytes) -> bool:
        return any(map(self._is_its, self._pattern.finditer(text)))

    def _is_its(self, match: re.Match[bytes]) -> bool:
        if (id := match["id"] or match["job"]) is None:
            return True
        return id[:WORKER_PREFIX] in self._workers if len(id) == _WORKER_ID else id.endswith(self._ends)


class EntrySplitter:
    """Splits a log into entries, each of which begins as the first in its `sample` does.

    An error can quote another program's log, whose lines have times too.
    """

    def __init__(self, sample: bytes) -> None:
        self._start = _ANY_START
        for start in _STARTS if (first := _ANY_START.search(sample)) else ():
            if found := re.match(start, first[0] if first else b""):
                own = start.replace(rb"(\d+)", found[1]) if found.groups() else start
                self._start = re.compile(b"(?m)^" + own)

    def __call__(self, lines: bytes) -> Iterator[tuple[int, int]]:
        start = 0
        for match in self._start.finditer(lines, 1):
            if not _SEQUEL.match(lines, match.start()):
                yield start, match.start()
                start = match.start()
        yield start, len(lines)


def is_about_an_environment(log: str, entry: bytes) -> bool:
    """Such an entry can hold a submission's variables and URLs, and names only one of Ray's own jobs."""
    return bool(_ENVIRONMENT_LOG.fullmatch(log) or _ENVIRONMENT.search(entry))


def is_log_of_a_client(log: str, entrypoint: str) -> bool:
    """Ray Client starts a server for each client. That is the job's driver, and logs under its port."""
    server = _CLIENT_SERVER.search(entrypoint)
    return server is not None and log.startswith(f"ray_client_server_{server[1]}.")
