"""Asks the live dashboard first, and the archive if that fails.

This is the only way from a gateway's request to the archive. It opens only when
Ray has just accepted the credentials of that very request.
"""

from __future__ import annotations

import asyncio
from collections.abc import Awaitable, Callable
from typing import TypeVar
from urllib.parse import quote, urlencode, urlsplit

from aiohttp import ClientResponse, web

from raykeeper.raycompat.api.auth import offered_token
from raykeeper.raycompat.api.log_api import OLD_FAILURE
from raykeeper.raycompat.state.schemas import Row
from raykeeper.server.gateway.earlier_runs import HistoryCache
from raykeeper.server.gateway.proxy import DashboardProxy, relay
from raykeeper.server.gateway.scope import ClusterScope
from raykeeper.server.listener import is_this_machine

T = TypeVar("T")
Recall = Callable[[ClusterScope], Awaitable[T]]

_REFUSALS = (401, 403)
_STALLED = 5.0  # Ray waits 30 s and more for a node that has died and is not yet declared dead.


class ArchiveFallback:
    """Answers a request from the live dashboard or from the archive, whichever has it."""

    def __init__(self, live: DashboardProxy, memory: HistoryCache, *, is_named: bool) -> None:
        self.live = live
        self.memory = memory
        self._is_named = is_named
        host = urlsplit(live.url).hostname or ""
        self._is_local = host in ("localhost", "::1") or is_this_machine(host)

    async def scope(self, request: web.Request) -> ClusterScope | None:
        """None unless Ray accepts the request's credentials."""
        _, version = await self.live.ask(request, "/api/version")
        if not isinstance(version, dict) or "ray_version" not in version:
            return None
        session = version.get("session_name")
        if self._is_named:
            return ClusterScope(session)
        token = offered_token(request.headers, request.cookies)
        # Runs without a token are proven by their host, which is the live one's only if that is ours.
        return ClusterScope(session, (*([token] if token else []), *([None] if self._is_local else [])))

    async def archived(self, request: web.Request, recall: Recall[T]) -> T | None:
        scope = await self.scope(request)
        return await self.memory.recall(lambda: recall(scope)) if scope else None

    async def archive_first(
        self, request: web.Request, recall: Recall[web.StreamResponse]
    ) -> web.StreamResponse:
        """For what Ray is known not to have. If the archive lacks it too, Ray words the error."""
        response = await self.archived(request, recall)
        return await self.live.forward(request) if response is None else response

    async def live_first(
        self,
        request: web.Request,
        recall: Recall[web.StreamResponse],
        is_hollow: Callable[[bytes], bool] = lambda first: False,
    ) -> web.StreamResponse:
        """`is_hollow` knows, by its first bytes, a 200 that should have been an error."""
        opening = asyncio.ensure_future(self._open(request))
        try:
            # A followed log may just be quiet.
            await asyncio.wait([opening], timeout=None if request.path.endswith("/stream") else _STALLED)
            if opening.done():
                answer, first = opening.result()
                failed = answer.status >= 400 or first.startswith(OLD_FAILURE) or is_hollow(first)
                if not failed or answer.status in _REFUSALS:
                    return await relay(request, answer, first)
            response = await self.archived(request, recall)
            return await relay(request, *await opening) if response is None else response
        finally:
            if not opening.cancel() and not opening.cancelled() and opening.exception() is None:
                opening.result()[0].release()

    async def live_job(self, request: web.Request, name: str) -> tuple[int, Row | None]:
        answer, job = await self.live.ask(request, f"/api/jobs/{quote(name, safe='')}")
        return answer.status, job if isinstance(job, dict) else None

    async def has_lost(self, request: web.Request, node: str | None) -> bool:
        """Whether Ray says that a node is dead, or has never heard of it."""
        if not node:
            return False
        query = urlencode({"filter_keys": "node_id", "filter_predicates": "=", "filter_values": node})
        _, reply = await self.live.ask(request, f"/api/v0/nodes?{query}")
        try:
            return all(row["state"] == "DEAD" for row in reply["data"]["result"]["result"])
        except (LookupError, TypeError):
            return False

    async def _open(self, request: web.Request) -> tuple[ClientResponse, bytes]:
        answer = await self.live.send(request, readable=True)
        try:
            return answer, await self.live.peek(answer)
        except BaseException:
            answer.close()
            raise
