"""Ray's routes: all of them under each run, and at the root those that clients use, spanning runs."""

from __future__ import annotations

import asyncio
import contextlib
from collections.abc import Awaitable, Callable, Sequence
from typing import Any

from aiohttp import web
from aiohttp.typedefs import Handler

from raykeeper.archive.keys import RunKey
from raykeeper.errors import RefError, UsageError
from raykeeper.json_codec import encode
from raykeeper.raycompat.api.front_end import FIXED_REPLIES
from raykeeper.raycompat.api.state_api import LISTS, id_asked_for
from raykeeper.server.api import cluster, jobs, libraries, logs, state
from raykeeper.server.api.run_lookup import RECENT_RUNS, RunFinder
from raykeeper.server.api.served_run import ServedRun, json_reply
from raykeeper.server.async_archive import ARCHIVE

Answer = Callable[[web.Request, ServedRun], Awaitable[web.StreamResponse]]
Spanning = Callable[[web.Request, Sequence[ServedRun], Sequence[str]], Awaitable[web.Response]]

ONE_RUN = "/runs/{cluster}/{run}/ray/"
LOG = "api/v0/logs/{how:file|stream}"
LIST = f"api/v0/{{kind:{'|'.join(LISTS)}}}"
SUMMARY = "api/v0/{kind:tasks|actors}/summarize"

_OF_A_JOB: dict[str, Answer] = {
    "api/jobs/{job}/logs": jobs.job_log,
    "api/jobs/{job}/logs/tail": jobs.tail_job_log,
}
_OF_A_LOG: dict[str, Answer] = {"api/v0/logs": logs.list_logs, LOG: logs.get_log}
_OF_STATE: dict[str, Spanning] = {LIST: state.list_rows, SUMMARY: state.summarise}
_OF_A_RUN: dict[str, Answer] = {
    "api/version": cluster.version,
    "api/jobs/": jobs.list_jobs,
    "api/jobs/{job}": jobs.get_job,
    "api/v0/tasks/timeline": state.timeline,
    "api/v0/cluster_metadata": cluster.metadata,
    "api/cluster_status": cluster.status,
    "events": cluster.events,
    "nodes": cluster.nodes,
    "nodes/{node}": cluster.node,
    "logical/actors": cluster.actors,
    "logical/actors/{actor}": cluster.actor,
    libraries.SERVE: libraries.applications,
    libraries.DATASETS: libraries.datasets,
    "api/data/datasets": libraries.datasets,
    libraries.TRAIN: libraries.train_runs,
}


def add_ray_api(app: web.Application) -> None:
    def get(path: str, handler: Handler) -> None:
        app.router.add_get(path, handler, allow_head=False)

    root = _Root(RunFinder(app[ARCHIVE]))
    for path, answer in {**_OF_A_RUN, **_OF_A_JOB, **_OF_A_LOG}.items():
        get(ONE_RUN + path, _with_source(answer, _named_run))
    for path, value in FIXED_REPLIES.items():
        get(ONE_RUN + path, _fixed(value))
    for path, spanning in _OF_STATE.items():
        get(ONE_RUN + path, _with_source(_alone(spanning), _named_run))
        get(f"/{path}", root.spanning(spanning))
    for path, answer in _OF_A_JOB.items():
        get(f"/{path}", _with_source(answer, lambda request: root.finder.job(request.match_info["job"])))
    for path, answer in _OF_A_LOG.items():
        get(f"/{path}", _with_source(answer, lambda request: root.finder.log(request.query)))
    get("/api/version", root.version)
    get("/api/jobs/", root.list_jobs)
    get("/api/jobs/{job}", root.get_job)
    for prefix in ("/", ONE_RUN):
        get(prefix + "api/v0/{kind:objects|runtime_envs}{rest:(?:/summarize)?}", _not_recorded)
        app.router.add_route("*", prefix + "api/{rest:.*}", _not_served)


class _Root:
    def __init__(self, finder: RunFinder) -> None:
        self.finder = finder

    async def version(self, request: web.Request) -> web.Response:
        known = (run.facts.get("ray_version") for run in await self.finder.archive.runs())
        newest = next(filter(None, known), cluster.UNKNOWN_VERSION["ray_version"])
        return json_reply({**cluster.UNKNOWN_VERSION, "ray_version": newest})

    async def list_jobs(self, request: web.Request) -> web.Response:
        found = await self.finder.jobs()
        return json_reply(await asyncio.to_thread(lambda: encode([jobs.marked(j, key) for key, j in found])))

    async def get_job(self, request: web.Request) -> web.Response:
        name = request.match_info["job"]
        source = await self.finder.job(name)
        return await source.answer(lambda run: jobs.marked(jobs.job_in(run, name), source.key))

    def spanning(self, answer: Spanning) -> Handler:
        async def handler(request: web.Request) -> web.Response:
            kind = request.match_info["kind"]
            if name := id_asked_for(kind, state.filters_of(request)):
                # `ray get` fails on a second row, and even drivers' worker ids repeat across runs.
                with contextlib.suppress(RefError):
                    return await answer(request, [await self.finder.row(kind, name)], [])
            runs = await self.finder.runs()
            note = (
                f"Only the newest {RECENT_RUNS} of {len(runs)} runs were read. "
                "For one run, add /runs/CLUSTER/RUN/ray to the address."
            )
            return await answer(request, runs[:RECENT_RUNS], [note] if runs[RECENT_RUNS:] else [])

        return handler


async def _named_run(request: web.Request) -> ServedRun:
    return ServedRun(request.app[ARCHIVE], RunKey(request.match_info["cluster"], request.match_info["run"]))


def _with_source(answer: Answer, find: Callable[[web.Request], Awaitable[ServedRun]]) -> Handler:
    async def handler(request: web.Request) -> web.StreamResponse:
        return await answer(request, await find(request))

    return handler


def _alone(answer: Spanning) -> Answer:
    return lambda request, source: answer(request, [source], [])


def _fixed(value: Any) -> Handler:
    async def handler(request: web.Request) -> web.Response:
        return json_reply(value)

    return handler


async def _not_recorded(request: web.Request) -> web.Response:
    raise UsageError(f"An archive holds no {request.match_info['kind']}. Ask a live cluster.")


async def _not_served(request: web.Request) -> web.Response:
    if request.method in ("GET", "HEAD"):
        raise web.HTTPNotFound(text="An archive does not answer that.")
    message = "This is raykeeper's archive, which cannot run or change anything. Send that to a live cluster."
    raise web.HTTPMethodNotAllowed(request.method, ["GET"], text=message)
