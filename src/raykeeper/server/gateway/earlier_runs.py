"""What a gateway remembers of its cluster's runs, and how it finds things in them.

A sick archive must not hold up a healthy Ray.
"""

from __future__ import annotations

import asyncio
import time
from collections.abc import Awaitable, Callable, Collection, Mapping
from dataclasses import replace
from typing import TypeVar

from raykeeper.archive.keys import RunKey
from raykeeper.errors import RaykeeperError, RefError, UsageError
from raykeeper.raycompat.state.schemas import Row
from raykeeper.server.api import jobs
from raykeeper.server.api.jobs import marked
from raykeeper.server.api.run_lookup import ClusterHistory, RunFinder, deletion_key
from raykeeper.server.api.served_run import ServedRun, tag_in, tag_of
from raykeeper.server.gateway.scope import ClusterScope

T = TypeVar("T")

_PROMPT = 1.0

_JOB_IDS = ("job_id", "submission_id")
_LONGEST_DOUBT = 50.0


class HistoryCache:
    """A gateway's last knowledge of its cluster's runs.

    An archive that was slow last time is not waited for, and one that failed is not asked.
    Either is tried again in the background, whenever a request would have used it.
    """

    def __init__(self, finder: RunFinder, say: Callable[[str], None]) -> None:
        self.finder = finder
        self._say = say
        self._past = ClusterHistory([], {})
        self._deleted: set[str] = set()  # By this gateway. A reading that was under way lacks them.
        self._reading: asyncio.Task[None] | None = None
        self._slow = self._down = False

    def refresh(self) -> asyncio.Task[None]:
        if self._reading is None or self._reading.done():
            self._reading = asyncio.ensure_future(self._read())
        return self._reading

    def close(self) -> None:
        if self._reading is not None:
            self._reading.cancel()

    async def jobs(self, scope: ClusterScope) -> list[tuple[RunKey, Row]]:
        """Newest first: as they are now if the archive is prompt, else as they last were."""
        reading = self.refresh()
        if not (self._slow or self._down):
            await asyncio.wait([reading], timeout=_PROMPT)
            self._slow = self._slow or not reading.done()
        return self._known().jobs_within(scope)

    def jobs_in_doubt(self, scope: ClusterScope) -> list[tuple[RunKey, Row]]:
        return self._known().jobs_in_doubt(scope)

    async def delete(self, run: RunKey, job: Row) -> None:
        """No gateway shows it from now on. The archive keeps its logs."""
        key = deletion_key(run, job)
        await self.finder.archive.ask(lambda archive: archive.store.put(key, b""))
        self._deleted.add(key)

    def _known(self) -> ClusterHistory:
        return self._past._replace(deleted={*self._past.deleted, *self._deleted})

    async def recall(self, attempt: Callable[[], Awaitable[T]]) -> T | None:
        """None if the archive does not hold it, or cannot be asked."""
        if self._down:
            self.refresh()
            return None
        try:
            return await attempt()
        except (RefError, UsageError):
            return None
        except (RaykeeperError, OSError) as error:
            self._failed(error)
            return None

    async def _read(self) -> None:
        started = time.monotonic()
        try:
            self._past = await self.finder.past()
        except (RaykeeperError, OSError) as error:
            self._failed(error)
        else:
            if self._down:
                self._say("The archive answers again.")
            self._down, self._slow = False, time.monotonic() - started > _PROMPT

    def _failed(self, error: Exception) -> None:
        if not self._down:
            self._say(f"Only the live cluster is shown until the archive answers. {error}")
        self._down = True


def as_archived(job: Row, key: RunKey, taken: Collection[str] = ()) -> Row:
    """A job of an earlier run, named so that it cannot be taken for a live one."""
    tag, submission = f"~{tag_of(key)}", job.get("submission_id")
    return {
        **marked(job, key),
        "job_id": job.get("job_id") and job["job_id"] + tag,
        "submission_id": f"{submission}{tag}" if submission in taken else submission,
        "message": f"[archived] {job.get('message') or ''}".rstrip(),
    }


class EarlierRuns:
    """Finds things in the archived runs of a gateway's cluster.

    Each method raises `RefError` if this cluster's runs do not hold it.
    """

    def __init__(self, memory: HistoryCache, cluster: str) -> None:
        self._memory = memory
        self._finder = memory.finder
        self._cluster = cluster

    async def run_of(self, name: str, scope: ClusterScope) -> ServedRun:
        """The run that a tagged id names, or else the live one."""
        tag = tag_in(name)
        if scope.session and not tag:
            return ServedRun(self._finder.archive, RunKey(self._cluster, scope.session))
        for key, _ in (await self._finder.past()).jobs_within(scope):
            if tag in (None, tag_of(key)):
                return ServedRun(self._finder.archive, key, tagged=bool(tag))
        raise RefError(f"No run of cluster {self._cluster} holds {name}.")

    async def holder(self, kind: str, name: str, scope: ClusterScope) -> ServedRun:
        source = await self._finder.holder(kind, name)
        key = source.key
        if not (scope.needs_no_proof(key) or key in scope.admitted((await self._finder.past()).heads)):
            raise RefError(f"No run of this cluster holds {name}.")
        return replace(source, tagged=source.key.run != scope.session)

    async def node(self, query: Mapping[str, str], scope: ClusterScope) -> ServedRun:
        """Addresses are used again, so one is looked for in the live run only."""
        if node := query.get("node_id"):
            return await self.holder("node", node, scope)
        return await self.run_of("", scope)

    async def job(self, name: str, scope: ClusterScope) -> tuple[ServedRun, Row]:
        """A job that Ray does not know. Scripts ask that often, so a sick archive is not waited for."""

        def named_among(found: list[tuple[RunKey, Row]]) -> ServedRun | None:
            for key, job in found:
                source = ServedRun(self._finder.archive, key, tagged=True)
                # A bare job id always means the live run's, which may be yet to come.
                names = [job.get("submission_id"), *(source.tag(job[k]) for k in _JOB_IDS if job.get(k))]
                if key.run != scope.session and name in names:
                    return source
            return None

        deadline = time.monotonic() + _LONGEST_DOUBT
        while (source := named_among(await self._memory.jobs(scope))) is None:
            # Just after a head was lost, "does not exist" would be false. Its silence soon tells.
            if time.monotonic() > deadline or not named_among(self._memory.jobs_in_doubt(scope)):
                raise jobs.no_such_job(name)
            await asyncio.sleep(1)
        untagged = source.untag(name)
        return source, await source.ask(lambda run: jobs.job_in(run, untagged))

    async def job_with_log(self, name: str, live: Row | None, scope: ClusterScope) -> tuple[ServedRun, Row]:
        """For a job that Ray knows, only its driver's node will do: the name may have been used before."""
        if live is None:
            source, job = await self.job(name, scope)
        elif live.get("driver_node_id"):
            source, job = await self.holder("node", live["driver_node_id"], scope), live
        else:
            raise jobs.no_such_job(name)
        known = await source.ask(lambda run: jobs.driver_log(run, job) or jobs.in_place_of_a_log(run, job))
        if not known and live is not None:
            raise jobs.no_such_job(name)
        return source, job
