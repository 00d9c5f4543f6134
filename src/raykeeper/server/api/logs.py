"""The routes that list and send log files."""

from __future__ import annotations

import contextlib
import re
import sys
from collections.abc import Mapping
from typing import NamedTuple

from aiohttp import web

from raykeeper.errors import RefError, UsageError
from raykeeper.history.logfile import LogFile
from raykeeper.history.selection import Selection
from raykeeper.raycompat.api.log_api import DEFAULT_LINES, LogFramer, list_files, status_bytes
from raykeeper.raycompat.api.state_api import reply
from raykeeper.raycompat.logs.layout import logical_name, parse_log_name
from raykeeper.server.api.jobs import driver_log, job_in
from raykeeper.server.api.served_run import Chunks, ServedRun, flag, follow, number, send
from raykeeper.server.listener import is_this_machine

_MOST_GLOB = 256


class _Wanted(NamedTuple):
    log: LogFile
    start: int = 0
    end: int | None = None


async def list_logs(request: web.Request, source: ServedRun) -> web.Response:
    glob = source.untag(request.query.get("glob") or "*")
    if len(glob) > _MOST_GLOB or glob.startswith("/") or ".." in glob.split("/"):
        raise UsageError(f"A glob is a relative path of at most {_MOST_GLOB} characters, without '..'.")
    query = dict(request.query)
    return await source.answer(
        lambda run: reply(result=list_files((log.name for log in _node_logs(run, query)), glob))
    )


async def get_log(
    request: web.Request, source: ServedRun, query: Mapping[str, str] | None = None
) -> web.StreamResponse:
    """`query` says which log, in place of the request's own."""
    asked = {key: source.untag(value) for key, value in (query or request.query).items()}
    lines = number(request, "lines", DEFAULT_LINES, -1, sys.maxsize) or DEFAULT_LINES
    wanted = await source.ask(lambda run: _find(run, asked))
    starts = (
        await source.archive.read(wanted.log, lambda log: log.starts(lines, end=wanted.end))
        if lines > 0
        else []
    )
    start = max(wanted.start, sum(starts))

    def look(run: Selection) -> tuple[LogFile, bool]:
        return _find(run, asked).log, run.state == "live"

    following = request.match_info["how"] == "stream" and wanted.end is None
    chunks = (
        follow(source, look, start) if following else source.archive.stream(wanted.log, start, wanted.end)
    )
    framer = LogFramer(
        status_bytes(request.query, request.headers), strip_colours=flag(request, "filter_ansi_code")
    )
    name = re.sub(r"[^A-Za-z0-9_.-]", "_", wanted.log.name.rpartition("/")[2])
    headers = {
        "Content-Type": "text/plain; charset=utf-8",
        "Content-Disposition": f'attachment; filename="{name}"',
        "X-Content-Type-Options": "nosniff",
    }
    return await send(request, web.StreamResponse(headers=headers), _framed(chunks, framer))


async def _framed(chunks: Chunks, framer: LogFramer) -> Chunks:
    async with contextlib.aclosing(chunks):
        async for chunk in chunks:
            yield framer.feed(chunk)
    yield framer.finish()


def _find(run: Selection, query: Mapping[str, str]) -> _Wanted:
    suffix = query.get("suffix", "out")
    if suffix not in ("out", "err"):
        raise UsageError(f"Suffix {suffix} is not supported. Use out or err.")
    if task := query.get("task_id"):
        return _task_log(run, task, query.get("attempt_number", "0"), suffix)
    if actor := query.get("actor_id"):
        what, log = f"actor {actor}", _worker_output(Selection("actor", actor, run.view).files(), suffix)
    elif submission := query.get("submission_id"):
        what, log = f"job {submission}", driver_log(run, job_in(run, submission))
    elif pid := query.get("pid"):
        what, log = f"process {pid}", _worker_output(_node_logs(run, query), suffix, pid)
    elif name := query.get("filename"):
        logs = [log for log in _node_logs(run, query) if log.name in (name, logical_name(name)[0])]
        what, log = f"that name, {name!r}, on that node", next(iter(logs), None)
    else:
        raise UsageError("Name a log by filename, submission_id, actor_id, task_id or pid.")
    if log is None:
        raise RefError(f"Run {run.id} holds no log of {what}. `raykeeper ls files {run.id}` lists its logs.")
    return _Wanted(log)


def _task_log(run: Selection, task: str, attempt: str, suffix: str) -> _Wanted:
    state = run.view.state()
    attempts = state.get("tasks", task)
    row = next((row for row in attempts if str(row.get("attempt_number")) == attempt), None)
    found = row and state.task_log(row, "out" if suffix == "out" else "err")
    if not found:
        raise RefError(f"Run {run.id} holds no log of task {task}, attempt {attempt}.")
    log, start, end, is_slice = found
    return _Wanted(log, start, end if is_slice else None)


def _worker_output(logs: list[LogFile], suffix: str, pid: str | None = None) -> LogFile | None:
    named = ((log, parse_log_name(log.name)) for log in logs if log.name.endswith(f".{suffix}"))
    own = [log for log, name in named if name.kind == "worker-output" and pid in (None, name.pid)]
    return max(own, key=lambda log: log.modified, default=None)


def _node_logs(run: Selection, query: Mapping[str, str]) -> list[LogFile]:
    """Like Ray, all of the node's directory, which earlier lives of the node may have shared."""
    node = query.get("node_id") or _node_at(run, query.get("node_ip"))
    directories = Selection("node", node, run.view).directories()
    if not directories:
        raise RefError(f"Run {run.id} holds no logs of node {node}. Was a collector running on it?")
    return [log for directory in directories for log in directory.logs]


def _node_at(run: Selection, ip: str | None) -> str:
    if not ip:
        raise UsageError("Give a node_id or a node_ip.")
    nodes = run.summarised_nodes()
    # For "the head", `ray logs` sends the address that it was given, which is this server's.
    found = [n for n in nodes if n.ip == ip] or [n for n in nodes if n.role == "head" and is_this_machine(ip)]
    if not found:
        raise RefError(f"Run {run.id} has no node at {ip}. `raykeeper ls nodes {run.id}` lists its nodes.")
    return found[0].id
