"""Where in its cluster's runs a gateway finds something. `session` names the live run, if Ray tells."""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import replace

from raykeeper.archive.keys import RunKey
from raykeeper.errors import RefError
from raykeeper.raycompat.state import Row
from raykeeper.server.answers import jobs
from raykeeper.server.answers.source import Source, tag_in, tag_of
from raykeeper.server.memory import Memory

_JOB_IDS = ("job_id", "submission_id")


class Earlier:
    """Each method raises `RefError` if this cluster's runs do not hold it."""

    def __init__(self, memory: Memory, cluster: str) -> None:
        self._memory = memory
        self._finder = memory.finder
        self._cluster = cluster

    async def run_of(self, name: str, session: str | None) -> Source:
        """The run that a tagged id names, or else the live one."""
        tag = tag_in(name)
        if session and not tag:
            return Source(self._finder.library, RunKey(self._cluster, session))
        for key, _ in await self._finder.jobs():
            if tag in (None, tag_of(key)):
                return Source(self._finder.library, key, tagged=bool(tag))
        raise RefError(f"No run of cluster {self._cluster} holds {name}.")

    async def holder(self, kind: str, name: str, session: str | None) -> Source:
        source = await self._finder.holder(kind, name)
        return replace(source, tagged=source.key.run != session)

    async def node(self, query: Mapping[str, str], session: str | None) -> Source:
        """Addresses are used again, so one is looked for in the live run only."""
        if node := query.get("node_id"):
            return await self.holder("node", node, session)
        return await self.run_of("", session)

    async def job(self, name: str, session: str | None) -> tuple[Source, Row]:
        """A job that Ray does not know. Scripts ask that often, so a sick archive is not waited for."""
        for key, job in await self._memory.jobs():
            source = Source(self._finder.library, key, tagged=True)
            # A bare job id always means the live run's, which may be yet to come.
            names = [job.get("submission_id"), *(source.tag(job[k]) for k in _JOB_IDS if job.get(k))]
            if key.run != session and name in names:
                return source, await source.ask(lambda run: jobs.job_in(run, source.untag(name)))  # noqa: B023
        raise jobs.no_such_job(name)

    async def job_with_log(self, name: str, live: Row | None, session: str | None) -> tuple[Source, Row]:
        """For a job that Ray knows, only its driver's node will do: the name may have been used before."""
        if live is None:
            source, job = await self.job(name, session)
        elif live.get("driver_node_id"):
            source, job = await self.holder("node", live["driver_node_id"], session), live
        else:
            raise jobs.no_such_job(name)
        if await source.ask(lambda run: jobs.driver_log(run, job)) is None and live is not None:
            raise jobs.no_such_job(name)
        return source, job
