"""Keeps what was erased from the archive out of it, when a file is stored late, or again from its start."""

from __future__ import annotations

import os
from collections.abc import Sequence

from raykeeper.archive.erasure import ErasureSet
from raykeeper.archive.records import FINGERPRINT_WINDOW, Erasure
from raykeeper.collect.logs.follower import FileFollower
from raykeeper.collect.logs.resume import file_fingerprint
from raykeeper.raycompat.logs.labels import describe_log
from raykeeper.raycompat.logs.layout import is_of_a_process, logical_name
from raykeeper.records.removed_jobs import WORKER_PREFIX, RemovedJob, digest_of


def keep_erased(follower: FileFollower, descriptor: int, removed: Sequence[RemovedJob]) -> None:
    """Call it before a follower takes anything."""
    if not removed:
        return
    stream, size, name = follower.stream, follower.file.size, logical_name(follower.file.path)[0]
    if _is_a_backlog_of(removed, follower, descriptor):
        follower.erasures = ErasureSet([Erasure(stream.id, 0, size, True)])
    elif not follower.announced:
        log, worker = digest_of(name), stream.ids.get("worker", "")[:WORKER_PREFIX]
        erasures = [Erasure(stream.id, 0, size, True) for job in removed if worker in job.workers]
        for known in (one for job in removed for one in job.files if one.log == log and one.size <= size):
            if file_fingerprint(descriptor, known.size) == known.fingerprint:
                erasures += (Erasure(stream.id, *one) for one in known.ranges)
        follower.erasures = ErasureSet(erasures) if erasures else None


def _is_a_backlog_of(removed: Sequence[RemovedJob], follower: FileFollower, descriptor: int) -> bool:
    """Whether one of these jobs wrote the file before its removal, which found it unstored."""
    modified, name = follower.file.modified_ns / 1e9, logical_name(follower.file.path)[0]
    jobs = [job for job in removed if modified <= job.time]
    if not (jobs and is_of_a_process(name)):
        return False
    ids, _ = describe_log(name, os.pread(descriptor, FINGERPRINT_WINDOW, 0))
    return any(job.wrote(ids, modified) for job in jobs)
