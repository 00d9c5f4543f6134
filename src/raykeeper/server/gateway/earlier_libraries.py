"""Answers for Serve and Data from the archive, where the live cluster has nothing to say."""

from __future__ import annotations

from aiohttp import web

from raykeeper.errors import RefError
from raykeeper.server.api import libraries
from raykeeper.server.api.served_run import ServedRun, json_reply, tag_in
from raykeeper.server.gateway.earlier_runs import EarlierRuns
from raykeeper.server.gateway.fallback import ArchiveFallback
from raykeeper.server.gateway.scope import ClusterScope
from raykeeper.server.gateway.viewed_jobs import is_from_a_browser

_MOST_RUNS = 3


class EarlierLibraries:
    """The gateway's routes of Serve and Data."""

    def __init__(self, fallback: ArchiveFallback, earlier: EarlierRuns) -> None:
        self._fallback, self._earlier = fallback, earlier

    async def datasets(self, request: web.Request) -> web.StreamResponse:
        job = request.match_info["job"]

        async def recall(scope: ClusterScope) -> web.Response:
            return await libraries.datasets(request, await self._earlier.run_of(job, scope))

        if tag_in(job):
            return await self._fallback.archive_first(request, recall)
        # Ray keeps them in one actor, and forgets them with it.
        return await self._fallback.live_first(request, recall, lambda first: first == b'{"datasets": []}')

    async def applications(self, request: web.Request) -> web.StreamResponse:
        """Only for a browser. `serve status` and KubeRay would take an old application for a live one."""
        if not is_from_a_browser(request):
            return await self._fallback.live.forward(request)

        async def recall(scope: ClusterScope) -> web.Response:
            memory = self._fallback.memory
            runs = dict.fromkeys(key for key, _ in await memory.jobs(scope) if key.run != scope.session)
            for key in list(runs)[:_MOST_RUNS]:
                details = await ServedRun(memory.finder.archive, key).ask(libraries.serve_details)
                for application in details["applications"].values():
                    application |= {"status": "ARCHIVED", "message": f"[archived] {application['message']}"}
                if details["applications"]:
                    return json_reply(details)
            raise RefError("No earlier run had an application.")

        answer, live = await self._fallback.live.ask(request, request.rel_url.raw_path_qs)
        if answer.status not in (200, 501) or (isinstance(live, dict) and live.get("applications")):
            return answer
        response = await self._fallback.archived(request, recall)
        return answer if response is None else response
