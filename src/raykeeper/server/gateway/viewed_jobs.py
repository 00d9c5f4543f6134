"""Adds an earlier job's actors and placement groups to Ray's lists, while a browser has its page open.

That page asks for those of the whole cluster, and picks its own. To add those of every earlier job would
swamp the Actors tab.
"""

from __future__ import annotations

import asyncio
import time
from collections.abc import Sequence
from functools import partial
from typing import Any

from aiohttp import web

from raykeeper.history.selection import Selection
from raykeeper.json_codec import encode
from raykeeper.raycompat.api.state_api import filled
from raykeeper.raycompat.state.schemas import Row
from raykeeper.server.api.cluster import actors_in
from raykeeper.server.api.served_run import ServedRun, json_reply
from raykeeper.server.gateway.earlier_runs import EarlierRuns
from raykeeper.server.gateway.fallback import ArchiveFallback
from raykeeper.server.gateway.scope import ClusterScope

_OPEN_FOR = 15.0  # The page asks for its job every 4 s.


class ViewedJobs:
    """The earlier jobs whose pages are open, and the two lists that they add to."""

    def __init__(self, fallback: ArchiveFallback, earlier: EarlierRuns) -> None:
        self._fallback, self._earlier = fallback, earlier
        self._asked_at: dict[str, float] = {}  # By tagged job id.

    def note(self, request: web.Request, job: Row) -> None:
        if is_from_a_browser(request) and job.get("job_id"):
            self._asked_at = {**self._open(), job["job_id"]: time.monotonic()}

    async def actors(self, request: web.Request) -> web.StreamResponse:
        return await self._with_more(request, ("data", "actors"))

    async def placement_groups(self, request: web.Request) -> web.StreamResponse:
        return await self._with_more(request, ("data", "result", "result"))

    def _open(self) -> dict[str, float]:
        return {job: when for job, when in self._asked_at.items() if time.monotonic() - when < _OPEN_FOR}

    async def _with_more(self, request: web.Request, path: Sequence[str]) -> web.StreamResponse:
        if not (is_from_a_browser(request) and (jobs := self._open())):
            return await self._fallback.live.forward(request)
        answer, reply = await self._fallback.live.ask(request, request.rel_url.raw_path_qs)
        listed: Any = reply
        for key in path:
            listed = listed.get(key) if isinstance(listed, dict) else None

        async def recall(scope: ClusterScope) -> web.Response:
            for job in jobs:
                source = await self._earlier.run_of(job, scope)
                if isinstance(listed, dict):
                    listed.update(await source.ask(partial(_actors, source=source, job=job)))
                else:
                    listed.extend(await source.ask(partial(_groups, source=source, job=job)))
            return json_reply(await asyncio.to_thread(encode, reply))

        response = await self._fallback.archived(request, recall) if isinstance(listed, dict | list) else None
        return answer if response is None else response


def _actors(run: Selection, source: ServedRun, job: str) -> dict[str, Any]:
    return actors_in(run, source, [("job_id", "=", source.untag(job))])


def _groups(run: Selection, source: ServedRun, job: str) -> list[Row]:
    rows = run.view.state().rows("placement_groups", [("creator_job_id", "=", source.untag(job))]).rows
    return [{**filled("placement_groups", row), "creator_job_id": job} for row in rows]


def is_from_a_browser(request: web.Request) -> bool:
    return request.headers.get("User-Agent", "").startswith("Mozilla")
