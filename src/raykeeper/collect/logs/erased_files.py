"""Keeps what was erased from the archive out of it, when a file is stored again from its start."""

from __future__ import annotations

from collections.abc import Sequence

from raykeeper.archive.erasure import ErasureSet
from raykeeper.archive.records import Erasure
from raykeeper.collect.logs.follower import FileFollower
from raykeeper.collect.logs.resume import file_fingerprint
from raykeeper.raycompat.logs.layout import logical_name
from raykeeper.records.removed_jobs import WORKER_PREFIX, RemovedJob, digest_of


def keep_erased(follower: FileFollower, descriptor: int, removed: Sequence[RemovedJob]) -> None:
    """Call it before a follower takes anything."""
    if not removed or follower.announced:
        return
    stream, size = follower.stream, follower.file.size
    log, worker = digest_of(logical_name(follower.file.path)[0]), stream.ids.get("worker", "")[:WORKER_PREFIX]
    erasures = [Erasure(stream.id, 0, size, True) for job in removed if worker in job.workers]
    for known in (one for job in removed for one in job.files if one.log == log and one.size <= size):
        if file_fingerprint(descriptor, known.size) == known.fingerprint:
            erasures += (Erasure(stream.id, *one) for one in known.ranges)
    follower.erasures = ErasureSet(erasures) if erasures else None
