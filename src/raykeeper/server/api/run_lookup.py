"""Which run a request means, when its URL does not say."""

from __future__ import annotations

import hashlib
import time
from collections.abc import Callable, Collection, Iterator, Mapping
from typing import NamedTuple

from raykeeper.archive.keys import DELETED_JOB, RunKey
from raykeeper.errors import RefError
from raykeeper.history.archive import Archive, jobs_in
from raykeeper.history.runview import RunView, each_view
from raykeeper.history.selection import Selection
from raykeeper.raycompat.state.schemas import Row
from raykeeper.server.api.jobs import is_named, no_such_job
from raykeeper.server.api.served_run import ServedRun
from raykeeper.server.async_archive import AsyncArchive
from raykeeper.server.gateway.scope import ArchivedHead, ClusterScope, head_of
from raykeeper.server.listener import is_this_machine

RECENT_RUNS = 8
_MOST_REMEMBERED = 4096


class ClusterHistory(NamedTuple):
    """A cluster's runs in brief."""

    jobs: list[tuple[RunKey, Row]]  # Newest first.
    heads: Mapping[RunKey, ArchivedHead]
    deleted: Collection[str] = ()  # The keys that mark jobs as deleted.

    def jobs_within(self, scope: ClusterScope) -> list[tuple[RunKey, Row]]:
        admitted = scope.admitted(self.heads)
        return [(key, job) for key, job in self.jobs if key in admitted and not self._is_deleted(key, job)]

    def jobs_in_doubt(self, scope: ClusterScope) -> list[tuple[RunKey, Row]]:
        """Those that the scope will admit unless their head, which was up a moment ago, is heard again."""
        heads = {
            key: head if scope.needs_no_proof(key) else head.as_if_lost() for key, head in self.heads.items()
        }
        doubted = scope.admitted(heads) - scope.admitted(self.heads)
        return [(key, job) for key, job in self.jobs if key in doubted and not self._is_deleted(key, job)]

    def _is_deleted(self, key: RunKey, job: Row) -> bool:
        return bool(self.deleted) and deletion_key(key, job) in self.deleted


def deletion_key(run: RunKey, job: Row) -> str:
    """By its start too, since the id of a deleted job may be used again."""
    name = f"{job.get('submission_id')} {int((job.get('start_time') or 0) // 1000)}"
    return run.deleted_job(hashlib.sha256(name.encode(errors="replace")).hexdigest()[:16])


class RunFinder:
    """Finds the run that holds a job, a row or a log.

    With a `cluster`, `jobs`, `job` and `holder` find nothing of any other.
    """

    def __init__(self, archive: AsyncArchive, cluster: str | None = None) -> None:
        self.archive = archive
        self.cluster = cluster
        self._run_of: dict[str, RunKey] = {}

    async def runs(self) -> list[ServedRun]:
        """Newest first."""
        runs = await self.archive.runs()
        return [ServedRun(self.archive, RunKey(run.cluster, run.id)) for run in runs]

    async def jobs(self) -> list[tuple[RunKey, Row]]:
        """Newest first, in brief."""
        return (await self.past()).jobs

    async def past(self) -> ClusterHistory:
        return await self.archive.cached(("past", self.cluster), self._past)

    async def job(self, name: str) -> ServedRun:
        for key, job in await self.jobs():
            if is_named(job, name):
                return ServedRun(self.archive, key)
        raise no_such_job(name)

    async def holder(self, kind: str, name: str) -> ServedRun:
        """The run of a node or an actor. Their ids are never used twice."""
        if name not in self._run_of:
            found = await self.archive.resolve(name, lambda one: (one.kind, one.view.key), self.cluster)
            if found[0] != kind or self.cluster not in (None, found[1].cluster):
                raise RefError(f"The archive holds no {kind} {name}.")
            if len(self._run_of) >= _MOST_REMEMBERED:
                self._run_of.clear()
            self._run_of[name] = found[1]
        return ServedRun(self.archive, self._run_of[name])

    async def row(self, kind: str, name: str) -> ServedRun:
        """Some ids repeat, so the newest run that has it is taken."""
        recent = await self._first(lambda run: bool(run.view.state().get(kind, name)))
        return recent or await self.archive.resolve(name, lambda one: ServedRun(self.archive, one.view.key))

    async def log(self, query: Mapping[str, str]) -> ServedRun:
        if task := query.get("task_id"):
            return await self.row("tasks", task)
        if actor := query.get("actor_id"):
            return await self.holder("actor", actor)
        if submission := query.get("submission_id"):
            return await self.job(submission)
        if node := query.get("node_id"):
            return await self.holder("node", node)
        if (ip := query.get("node_ip")) and not is_this_machine(ip):
            # Addresses are used again, so the newest run with a node there is taken.
            if recent := await self._first(lambda run: any(node.ip == ip for node in run.summarised_nodes())):
                return recent
            raise RefError(
                f"None of the newest {RECENT_RUNS} runs has a node at {ip}. Name the node by its id."
            )
        for source in await self.runs():
            return source
        raise RefError("The archive holds no runs yet.")

    async def _first(self, holds: Callable[[Selection], bool]) -> ServedRun | None:
        for source in (await self.runs())[:RECENT_RUNS]:
            if await source.ask(holds):
                return source
        return None

    def _past(self, archive: Archive) -> ClusterHistory:
        heads: dict[RunKey, ArchivedHead] = {}
        listing = {
            key: found for key, found in archive.listing().items() if self.cluster in (None, key.cluster)
        }
        deleted = {one.key for found in listing.values() for one in found if f"/{DELETED_JOB}" in one.key}

        def noting_heads() -> Iterator[RunView]:
            for view in each_view(archive.store, listing):
                heads[view.key] = head_of(view.places, time.time())
                yield view

        jobs = [(RunKey(job.pop("cluster"), job.pop("run")), job) for job in jobs_in(noting_heads())]
        return ClusterHistory(jobs, heads, deleted)
