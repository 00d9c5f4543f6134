"""The routes of the job API."""

from __future__ import annotations

import codecs
import contextlib
import time
from collections.abc import Iterable

from aiohttp import WSCloseCode, web

from raykeeper.archive.keys import RunKey
from raykeeper.errors import RaykeeperError, RefError, UsageError
from raykeeper.history.logfile import LogFile
from raykeeper.history.selection import LAST_LINES_LAG, Selection
from raykeeper.json_codec import encode
from raykeeper.raycompat.api.front_end_patches import LOG_TABS
from raykeeper.raycompat.api.log_api import driver_log_name
from raykeeper.raycompat.api.state_api import filled
from raykeeper.raycompat.logs.layout import COMMAND_ERR, COMMAND_OUT
from raykeeper.raycompat.state.schemas import Row, has_ended
from raykeeper.server.api.served_run import Chunks, ServedRun, follow, from_run, json_reply, send
from raykeeper.server.gateway.proxy import accept, cut_off

RUN_KEY = "raykeeper.run"


def pick(jobs: Iterable[Row], name: str) -> Row | None:
    return next((job for job in jobs if is_named(job, name)), None)


def is_named(job: Row, name: str) -> bool:
    return name in (job.get("submission_id"), job.get("job_id"))


def job_in(run: Selection, name: str) -> Row:
    job = pick(run.view.state().rows("jobs").rows, name)
    if job is None:
        raise no_such_job(name)
    tabs = [] if job["submission_id"] else _log_tabs(Selection("job", job["job_id"], run.view))
    return filled("jobs", _with_node(run, job)) | ({LOG_TABS: tabs} if tabs else {})


def _log_tabs(job: Selection) -> list[Row]:
    """Ray keeps no output of a plain driver. `run` does."""
    titles = {COMMAND_OUT: "stdout", COMMAND_ERR: "stderr"}
    return [
        {"title": titles[log.name], "nodeId": log.node or log.place, "filename": log.name}
        for log in sorted(job.output(), key=lambda log: not log.size)
        if log.name in titles
    ]


def _with_node(run: Selection, job: Row) -> Row:
    """The front end asks for a job's log by its node."""
    log = driver_log(run, job) if job.get("submission_id") and not job.get("driver_node_id") else None
    return {**job, "driver_node_id": log.node or log.place} if log else job


def no_such_job(name: str) -> RefError:
    return RefError(f"Job {name} does not exist")


def marked(job: Row, key: RunKey) -> Row:
    """A job among those of other runs names its own."""
    metadata = {**(job.get("metadata") or {}), RUN_KEY: "/".join(key)}
    return {**filled("jobs", job), "metadata": metadata}


def driver_log(run: Selection, job: Row) -> LogFile | None:
    if not job.get("submission_id"):
        raise UsageError("Can only get logs of submission type jobs")
    name = driver_log_name(job["submission_id"])
    submission = Selection("submission", job["submission_id"], run.view)
    logs = [log for log in submission.files() if log.name == name]
    # A deleted job's id can be used again on another node, and a job's manager writes such a file on its own.
    # The directory decides, since a file has no node where several have used that.
    homes = {
        one.name
        for one in submission.directories()
        if any(node["id"] == job.get("driver_node_id") for node in one.nodes)
    }
    return max(logs, key=lambda log: (log.place in homes, log.modified), default=None)


def in_place_of_a_log(run: Selection, job: Row) -> str:
    """Why a job has none, if it may have had one. An empty text would pass for no output."""
    name = driver_log_name(job["submission_id"])
    directories = Selection("submission", job["submission_id"], run.view).directories()
    if any(log.name == name for one in directories for log in one.dropped_logs):
        return "raykeeper: This job's log was removed on request.\n"
    if has_ended("jobs", job) and any(place.has_expired for place in run.view.places):
        return "raykeeper: This job's log is gone. The older part of its run has expired.\n"
    return ""


@from_run
def list_jobs(request: web.Request, source: ServedRun, run: Selection) -> list[Row]:
    return [filled("jobs", job) for job in run.view.state().rows("jobs").rows]


@from_run
def get_job(request: web.Request, source: ServedRun, run: Selection) -> Row:
    return job_in(run, request.match_info["job"])


async def job_log(request: web.Request, source: ServedRun) -> web.StreamResponse:
    name = source.untag(request.match_info["job"])
    return await send_job_log(request, source, await source.ask(lambda run: job_in(run, name)))


async def send_job_log(request: web.Request, source: ServedRun, job: Row) -> web.StreamResponse:
    """Ray gives a whole log as one JSON string. It is escaped piece by piece."""
    log = await source.ask(lambda run: driver_log(run, job))
    if log is None:
        return json_reply({"logs": await source.ask(lambda run: in_place_of_a_log(run, job))})

    async def pieces() -> Chunks:
        decoder, opening = _decoder(), b'{"logs": "'
        async with contextlib.aclosing(source.archive.stream(log)) as chunks:
            async for chunk in chunks:
                yield opening + encode(decoder.decode(chunk))[1:-1]
                opening = b""
        yield opening + encode(decoder.decode(b"", final=True))[1:] + b"}"

    return await send(request, web.StreamResponse(headers={"Content-Type": "application/json"}), pieces())


async def tail_job_log(request: web.Request, source: ServedRun) -> web.StreamResponse:
    name = source.untag(request.match_info["job"])
    job = await source.ask(lambda run: job_in(run, name))
    await source.ask(lambda run: driver_log(run, job))  # Refuses a plain driver while HTTP still can.
    return await tail_into(request, await accept(request), source, job)


async def tail_into(
    request: web.Request, socket: web.WebSocketResponse, source: ServedRun, job: Row
) -> web.WebSocketResponse:
    def look(run: Selection) -> tuple[LogFile | None, bool]:
        now = (
            job
            if has_ended("jobs", job)
            else pick(run.view.state().rows("jobs").rows, job["submission_id"]) or job
        )
        settled = has_ended("jobs", now) and time.time() - (now.get("end_time") or 0) / 1000 > LAST_LINES_LAG
        return driver_log(run, now), run.state == "live" and not settled

    decoder = _decoder()
    try:
        async with contextlib.aclosing(follow(source, look, 0)) as chunks:
            async for chunk in chunks:
                if text := decoder.decode(chunk):
                    await socket.send_str(text)
        await socket.close(code=WSCloseCode.OK)
    except (RaykeeperError, ConnectionError):
        cut_off(request)
    return socket


def _decoder() -> codecs.IncrementalDecoder:
    return codecs.getincrementaldecoder("utf-8")("replace")
