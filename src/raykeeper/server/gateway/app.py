"""Stands before a live dashboard. Ray answers what it can, and the archive what Ray has lost."""

from __future__ import annotations

import asyncio
import contextlib
import json
import time
from collections.abc import AsyncIterator, Callable, Mapping
from functools import partial
from pathlib import Path
from urllib.parse import urlsplit

from aiohttp import web

from raykeeper.archive.keys import RunKey, check_cluster_name
from raykeeper.errors import UsageError
from raykeeper.json_codec import encode
from raykeeper.node.gateway_process import PROBE_PATH
from raykeeper.raycompat.api.front_end_patches import for_a_gateway
from raykeeper.raycompat.api.log_api import EMPTY_JOB_LOG, driver_log_name, lists_no_logs
from raykeeper.raycompat.api.state_api import is_empty_listing
from raykeeper.raycompat.state.schemas import Row, has_ended
from raykeeper.raycompat.state.submissions import placed
from raykeeper.raycompat.state.tasks import job_of
from raykeeper.server.api import cluster, jobs, libraries, logs, state
from raykeeper.server.api.routes import LIST, LOG, SUMMARY
from raykeeper.server.api.run_lookup import RunFinder
from raykeeper.server.api.served_run import ServedRun, json_reply, tag_in
from raykeeper.server.async_archive import AsyncArchive
from raykeeper.server.gateway.earlier_libraries import EarlierLibraries
from raykeeper.server.gateway.earlier_runs import EarlierRuns, HistoryCache, as_archived
from raykeeper.server.gateway.fallback import ArchiveFallback
from raykeeper.server.gateway.proxy import DashboardProxy, accept, hang_up, is_websocket, join, relay
from raykeeper.server.gateway.scope import ClusterScope
from raykeeper.server.gateway.viewed_jobs import ViewedJobs
from raykeeper.server.listener import listen, serve, with_port
from raykeeper.server.notices import plain_errors

PATIENCE = 15.0
_SHORT = 1000
_LARGEST_SUBMISSION = 16 << 20
_KEEP = {"Cache-Control": "private, max-age=86400"}


def create_gateway(
    url: str,
    archive: AsyncArchive,
    name: str | None,
    say: Callable[[str], None],
    selector: Mapping[str, str] | None = None,
) -> web.Application:
    """Call it on the loop that will serve it. `selector` places jobs that have no placement.

    A cluster with a `name` shows every run of that name. One without shows only what is provably its own.
    """
    cluster = name or "default"
    live, memory = DashboardProxy(url), HistoryCache(RunFinder(archive, cluster), say)
    gateway = _Gateway(ArchiveFallback(live, memory, is_named=bool(name)), cluster)

    async def lifetime(app: web.Application) -> AsyncIterator[None]:
        memory.refresh()
        yield
        memory.close()
        await live.close()

    app = web.Application(middlewares=[plain_errors], handler_args={"auto_decompress": False})
    app.cleanup_ctx.append(lifetime)
    for path, handler in {
        "api/jobs/": gateway.list_jobs,
        "api/jobs/{job}": gateway.get_job,
        "api/jobs/{job}/logs": gateway.job_log,
        "api/jobs/{job}/logs/tail": gateway.tail_job_log,
        "api/v0/logs": gateway.list_logs,
        LOG: gateway.get_log,
        "api/v0/placement_groups": gateway.viewed.placement_groups,
        "logical/actors": gateway.viewed.actors,
        r"static/js/{name:main\.\w+\.js}": gateway.script,
        LIST: gateway.state,
        SUMMARY: gateway.state,
        "api/v0/{kind:tasks}/timeline": gateway.state,
        libraries.DATASETS: gateway.libraries.datasets,
        libraries.SERVE: gateway.libraries.applications,
        "nodes/{node}": gateway.node_or_actor,
        "logical/actors/{actor}": gateway.node_or_actor,
    }.items():
        app.router.add_get(f"/{path}", handler, allow_head=False)
    app.router.add_delete("/api/jobs/{job}", gateway.delete_job)
    app.router.add_head(f"/{LOG}", _only_get)
    app.router.add_get(PROBE_PATH, _alive)
    if selector:
        app.router.add_post("/api/jobs/", partial(_submit, live, selector))
    app.router.add_route("*", "/{rest:.*}", live.forward)
    return app


async def _only_get(request: web.Request) -> web.Response:
    """Ray's own dashboard spins for good on a HEAD request for a log."""
    raise web.HTTPMethodNotAllowed(request.method, ["GET"])


async def _alive(request: web.Request) -> web.Response:
    return web.Response(status=204)


async def _submit(
    live: DashboardProxy, selector: Mapping[str, str], request: web.Request
) -> web.StreamResponse:
    if not 0 < (request.content_length or 0) <= _LARGEST_SUBMISSION:
        return await live.forward(request)
    body = await request.content.read()
    with contextlib.suppress(ValueError, RecursionError):  # Ray has its own words for that.
        if isinstance(submission := json.loads(body), dict):
            body = json.dumps(placed(submission, selector)).encode()
    async with await live.send(request, readable=True, body=body) as answer:
        return await relay(request, answer)


class _Gateway:
    def __init__(self, fallback: ArchiveFallback, cluster: str) -> None:
        self._fallback = fallback
        self._live, self._memory = fallback.live, fallback.memory
        self._cluster = cluster
        self._earlier = EarlierRuns(fallback.memory, cluster)
        self.viewed = ViewedJobs(fallback, self._earlier)
        self.libraries = EarlierLibraries(fallback, self._earlier)

    async def list_jobs(self, request: web.Request) -> web.Response:
        answer, live = await self._live.ask(request, request.rel_url.raw_path_qs)
        if not isinstance(live, list) or not (scope := await self._fallback.scope(request)):
            return answer
        listed = {_identity(job) for job in live}
        taken = {job["submission_id"] for job in live if job.get("submission_id")}
        for key, job in await self._memory.jobs(scope):
            # Of its own run Ray has the last word: a job that it does not list was deleted.
            if key.run != scope.session and _identity(job) not in listed:
                live.append(as_archived(job, key, taken))
                taken |= {job.get("submission_id")} - {None}
        return json_reply(await asyncio.to_thread(encode, live))

    async def get_job(self, request: web.Request) -> web.StreamResponse:
        name = request.match_info["job"]
        answer, _ = await self._live.ask(request, request.rel_url.raw_path_qs)
        if answer.status != 404:
            return answer

        async def recall(scope: ClusterScope) -> web.Response:
            source, job = await self._earlier.job(name, scope)
            taken = [job["submission_id"]] if name == source.tag(job.get("submission_id") or "") else []
            self.viewed.note(request, shown := as_archived(job, source.key, taken))
            return json_reply(shown)

        response = await self._fallback.archived(request, recall)
        return answer if response is None else response

    async def delete_job(self, request: web.Request) -> web.StreamResponse:
        """Ray is always asked, so that it is Ray that refuses a stranger or a browser."""
        name = request.match_info["job"]
        _, live = await self._fallback.live_job(request, name)
        async with await self._live.send(request, readable=True) as answer:
            scope = await self._fallback.scope(request) if answer.status in (200, 404) else None
            if scope and scope.session and live and answer.status == 200:
                run = RunKey(self._cluster, scope.session)
                await self._memory.recall(lambda: self._memory.delete(run, live))
            elif scope and answer.status == 404:
                found = await self._memory.recall(lambda: self._earlier.job(name, scope))
                if found and found[1].get("submission_id"):
                    await self._memory.delete(found[0].key, found[1])
                    return json_reply({"deleted": True})
            return await relay(request, answer)

    async def script(self, request: web.Request) -> web.StreamResponse:
        answer, _ = await self._live.ask(request, request.rel_url.raw_path_qs)
        if answer.status != 200 or not isinstance(answer.body, bytes):
            return answer
        script = await asyncio.to_thread(for_a_gateway, answer.body)
        return web.Response(body=script, content_type="text/javascript", headers=_KEEP)

    async def job_log(self, request: web.Request) -> web.StreamResponse:
        name = request.match_info["job"]
        job, lost = await self._standing(request, name)

        async def recall(scope: ClusterScope) -> web.StreamResponse:
            return await jobs.send_job_log(request, *await self._earlier.job_with_log(name, job, scope))

        if lost:
            return await self._fallback.archive_first(request, recall)
        if job is None:
            return await self._live.forward(request)
        # A new node on the old address finds no such file, and calls that an empty log.
        ended = has_ended("jobs", job)
        return await self._fallback.live_first(
            request, recall, lambda first: ended and first == EMPTY_JOB_LOG
        )

    async def tail_job_log(self, request: web.Request) -> web.StreamResponse:
        name = request.match_info["job"]
        if not is_websocket(request):
            return await self._live.forward(request)
        job, lost = await self._standing(request, name)

        async def archived() -> tuple[ServedRun, Row] | None:
            return await self._fallback.archived(
                request, lambda scope: self._earlier.job_with_log(name, job, scope)
            )

        if lost and (found := await archived()):
            return await jobs.tail_into(request, await accept(request), *found)
        socket = await self._live.connect(request)
        if isinstance(socket, web.Response):
            return socket
        client = await accept(request)
        said_nothing = not await join(client, socket) and not client.closed
        if said_nothing and job and not lost and (found := await archived()):
            return await jobs.tail_into(request, client, *found)
        await hang_up(request, client, socket.close_code)
        return client

    async def list_logs(self, request: web.Request) -> web.StreamResponse:
        async def recall(scope: ClusterScope) -> web.Response:
            return await logs.list_logs(request, await self._earlier.node(request.query, scope))

        # `ray logs` looks for a file by its name first, and that file may have been trimmed.
        return await self._fallback.live_first(request, recall, lists_no_logs)

    async def get_log(self, request: web.Request) -> web.StreamResponse:
        async def recall(scope: ClusterScope) -> web.StreamResponse:
            query = dict(request.query)
            if task := query.get("task_id"):
                source = await self._earlier.run_of(task, scope)
            elif actor := query.get("actor_id"):
                source = await self._earlier.holder("actor", actor, scope)
            elif name := query.get("submission_id"):
                status, job = await self._fallback.live_job(request, name)
                if status not in (200, 404):
                    raise jobs.no_such_job(name)
                source, job = await self._earlier.job_with_log(name, job, scope)
                if node := job.get("driver_node_id"):
                    query = {"node_id": node, "filename": driver_log_name(job["submission_id"])}
            else:
                source = await self._earlier.node(request.query, scope)
            return await logs.get_log(request, source, query)

        if tag_in(request.query.get("task_id", "")):
            return await self._fallback.archive_first(request, recall)
        return await self._fallback.live_first(request, recall)

    async def state(self, request: web.Request) -> web.StreamResponse:
        keys, values = (request.query.getall(f"filter_{part}", []) for part in ("keys", "values"))
        ids = [v for k, v in zip(keys, values, strict=False) if k in ("job_id", "task_id")]
        ids += request.query.getall("job_id", [])
        if not ids:
            return await self._live.forward(request)

        async def recall(scope: ClusterScope) -> web.Response:
            source = await self._earlier.run_of(ids[0], scope)
            if request.path.endswith("/timeline"):
                return await state.timeline(request, source)
            answer = state.summarise if request.path.endswith("/summarize") else state.list_rows
            return await answer(request, [source], [])

        if tag_in(ids[0]):
            return await self._fallback.archive_first(request, recall)
        async with await self._live.send(request, readable=True) as answer:
            first = await self._live.peek(answer)
            # A head that restarts with its state keeps its jobs, and forgets their tasks.
            if request.match_info["kind"] == "tasks" and is_empty_listing(first):
                job, lost = await self._standing(request, job_of(ids[0]))
                if job and lost and (response := await self._fallback.archived(request, recall)) is not None:
                    return response
            return await relay(request, answer, first)

    async def node_or_actor(self, request: web.Request) -> web.StreamResponse:
        ((kind, name),) = request.match_info.items()
        answer = cluster.node if kind == "node" else cluster.actor

        async def recall(scope: ClusterScope) -> web.Response:
            return await answer(request, await self._earlier.holder(kind, name, scope))

        def is_hollow(first: bytes) -> bool:
            """Asked for one that it does not know, Ray may give a short reply about nothing."""
            return len(first) < _SHORT and first.endswith(b"}") and name.encode() not in first

        return await self._fallback.live_first(request, recall, is_hollow)

    async def _standing(self, request: web.Request, name: str) -> tuple[Row | None, bool]:
        """The job as Ray has it, and whether Ray has lost it or its driver's node."""
        status, job = await self._fallback.live_job(request, name)
        if job is None:
            return None, status == 404
        return job, await self._fallback.has_lost(request, job.get("driver_node_id"))


def _identity(job: Row) -> tuple[object, ...]:
    return job.get("submission_id") or job.get("job_id"), job.get("start_time")


def serve_gateway(
    live: str,
    cluster: str | None,
    location: str | None,
    address: tuple[str, int],
    selector: dict[str, str],
    after: Path | None,
    say: Callable[[str], None],
    announce: Callable[[str], None] | None,
) -> None:
    """Listen once the file `after` exists, give `announce` the URL, and serve until a signal says stop."""
    target, archive = _host_and_port(live), AsyncArchive(location, PATIENCE)
    whose = f"the past of cluster {check_cluster_name(cluster)}" if cluster else "its own past"
    while after and not after.exists():
        time.sleep(0.1)
    with listen(*address) as listener:
        host, (bound, port) = address[0], listener.getsockname()[:2]
        if target[1] == port and target[0] in (host, bound, "localhost", "127.0.0.1"):
            raise UsageError(f"--live {live} is this server itself. Give the address of Ray's dashboard.")

        def ready() -> None:
            if announce:
                say(f"Serving {live}, with {whose} from {archive.location}.")
                announce(f"http://{with_port(host, port)}/")

        serve(lambda: create_gateway(live, archive, cluster, say, selector), listener, ready)


def _host_and_port(url: str) -> tuple[str, int | None]:
    """Credentials in the URL would let every client in as their owner."""
    try:
        parts = urlsplit(url)
        if parts.scheme in ("http", "https") and parts.hostname and not any(mark in url for mark in "@?#"):
            return parts.hostname, parts.port
    except ValueError:
        pass
    raise UsageError("--live takes a dashboard's URL without credentials, such as http://127.0.0.1:8265.")
