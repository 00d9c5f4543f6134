"""One log: a page of it, what has been added to it, or all of it as a download."""

from __future__ import annotations

import contextlib
import os
import posixpath
import time
from collections.abc import Sequence
from dataclasses import dataclass
from urllib.parse import quote, unquote_to_bytes

from aiohttp import web
from markupsafe import Markup

from raykeeper.errors import RaykeeperError, RefError
from raykeeper.history.logdir import LogDirectory
from raykeeper.history.logfile import LogFile
from raykeeper.history.model import State
from raykeeper.history.selection import LAST_LINES_LAG, Selection
from raykeeper.raycompat.logs.layout import logical_name, parse_log_name
from raykeeper.server.async_archive import ARCHIVE
from raykeeper.server.pages.ansi import AnsiRenderer
from raykeeper.server.pages.links import log_url, with_query
from raykeeper.server.pages.log_text import PAGE_BYTES, LogPage, LogText
from raykeeper.server.pages.rendering import clock, page, render
from raykeeper.server.pages.requests import in_run, number_in
from raykeeper.wording import size_text

_PARTS_BEFORE_PLACE = ("/", "runs", "cluster", "run", "files")
_MOST_RELATED = 6
_ROLES = {"core-worker": "Ray's core log", "core-driver": "Ray's core log", "supervisor": "Job supervisor"}


@dataclass(frozen=True)
class _Row:
    href: str
    number: int | None
    html: Markup
    chosen: bool
    unfinished: bool


async def log_page(request: web.Request) -> web.StreamResponse:
    if "download" in request.query:
        return await _download(request)
    if "since" in request.query:
        return web.json_response(await in_run(request, lambda run: _news(request, run)))
    return await in_run(request, lambda run: _show(request, run))


def _find(request: web.Request, run: Selection) -> tuple[LogDirectory, LogFile]:
    # The raw path, because a file's name need not be UTF-8.
    parts = request.rel_url.raw_parts[len(_PARTS_BEFORE_PLACE) :]
    place, *folders = (os.fsdecode(unquote_to_bytes(part)) for part in parts)
    name = "/".join(folders)
    likely = [one for one in run.view.places if any(node["id"] == place for node in one.node_records)]
    for directory in run.view.open(likely or run.view.places):
        if likely or directory.name == place:
            for log in directory.logs:
                if log.name == name:
                    return directory, log
    raise RefError(f"This run has no file {name!r} on node {place[:12]}.")


def _show(request: web.Request, run: Selection) -> web.Response:
    directory, log = _find(request, run)
    text = LogText(log)
    excerpt, chosen, missed = _choose(request, text)
    at_end = excerpt.end >= text.size
    earlier = log_url(log, before=text.mark(excerpt.start), line=excerpt.first_number)
    later = log_url(log, after=text.mark(excerpt.end), line=excerpt.next_number)
    return page(
        request,
        "log.html",
        run=run.run,
        log=log,
        node=next((node for node in run.view.nodes([directory.place]) if node.id == log.node), None),
        state=_state_of(run, directory, log),
        related=_related(log, directory.logs),
        gaps=[gap for gap in directory.gaps() if gap.file is None or logical_name(gap.file)[0] == log.name],
        damage=list(dict.fromkeys(text.damage)),
        excerpt=excerpt,
        rows=_rows(text, excerpt, chosen),
        missed=missed,
        searched=text.searchable,
        earlier=earlier if excerpt.start else None,
        later=None if at_end else later,
        news=_next_news(log, text, excerpt) if at_end else None,
    )


def _choose(request: web.Request, text: LogText) -> tuple[LogPage, int | None, int | None]:
    """The excerpt, the offset to highlight, and a line that was asked for in vain.

    Beside a position, `line` only says which line is there, which saves counting.
    """
    query, line = request.query, number_in(request, "line")
    if "after" in query:
        return text.after(text.locate(query["after"]), line), None, None
    if "before" in query:
        return text.before(text.locate(query["before"]), line), None, None
    chosen = text.locate(query["at"]) if "at" in query else text.start_of_line(line) if line else None
    if chosen is None:
        return text.before(text.size), None, line
    return text.around(chosen, line), chosen, None


def _news(request: web.Request, run: Selection) -> dict[str, object]:
    directory, log = _find(request, run)
    text = LogText(log)
    excerpt = text.after(text.locate(request.query["since"]), number_in(request, "line"))
    return {
        "html": render("rows.html", rows=_rows(text, excerpt)),
        "next": _next_news(log, text, excerpt),
        "more": excerpt.end < text.size,
        "state": _state_of(run, directory, log),
        "size": size_text(log.size),
        "written": clock(log.modified),
    }


def _state_of(run: Selection, directory: LogDirectory, log: LogFile) -> State:
    """A log ends with its job or its worker, which may be long before its node does."""
    state = directory.place.state(time.time())
    if state != "live":
        return state
    if "submission" in log.labels:
        return Selection("submission", log.labels["submission"], run.view).state
    rows = run.view.state().get("workers", log.labels["worker"]) if "worker" in log.labels else []
    ends = [row["end_time_ms"] / 1000 for row in rows if not row["is_alive"] and row["end_time_ms"]]
    is_over = ends and time.time() - ends[0] > LAST_LINES_LAG and not directory.backlog([log])
    return "ended" if is_over else state


def _next_news(log: LogFile, text: LogText, excerpt: LogPage) -> str:
    resent = _resent(text, excerpt)
    return log_url(log, since=text.mark(excerpt.end if resent is None else resent), line=excerpt.next_number)


def _resent(text: LogText, excerpt: LogPage) -> int | None:
    """Where a last line without its end begins. It is sent again until it ends or is too long for that."""
    last = excerpt.unfinished
    return last.start if last and excerpt.end >= text.size and len(last.data) < PAGE_BYTES // 2 else None


def _rows(text: LogText, excerpt: LogPage, chosen: int | None = None) -> list[_Row]:
    painter, resent = AnsiRenderer(), _resent(text, excerpt)
    return [
        _Row(
            href=with_query("", at=text.mark(line.start), line=line.number),
            number=line.number,
            html=painter.paint(line.text),
            chosen=chosen is not None and line.start <= chosen < line.start + len(line.data),
            unfinished=line.start == resent,
        )
        for line in excerpt.lines
    ]


def _related(log: LogFile, logs: Sequence[LogFile]) -> list[tuple[str, LogFile]]:
    """The logs of the same process or submission, this one included, each with a short title."""
    stem = posixpath.splitext(log.name)[0]
    shared = [(kind, log.labels[kind]) for kind in ("worker", "submission") if kind in log.labels]
    related = [
        other
        for other in logs
        if other.name in (log.name, f"{stem}.out", f"{stem}.err")
        or any(other.labels.get(kind) == value for kind, value in shared)
    ]
    return sorted(((_title(other.name), other) for other in related[:_MOST_RELATED]), key=_streams_first)


def _title(name: str) -> str:
    streams = {".out": "stdout", ".err": "stderr"}
    kind = parse_log_name(name).kind
    fallback = "Driver output" if kind == "driver-output" else _ROLES.get(kind, name)
    return streams.get(posixpath.splitext(name)[1], fallback)


def _streams_first(titled: tuple[str, LogFile]) -> tuple[bool, bool, str]:
    return titled[0] != "stdout", titled[0] != "stderr", titled[0]


async def _download(request: web.Request) -> web.StreamResponse:
    _, log = await in_run(request, lambda run: _find(request, run))
    name = quote(posixpath.basename(log.name), safe="", errors="replace")
    response = web.StreamResponse(headers={"Content-Disposition": f"attachment; filename*=UTF-8''{name}"})
    response.content_type = "application/octet-stream"
    response.content_length = sum(part.kept for part in log.generations)
    await response.prepare(request)
    try:
        if request.method != "HEAD":
            async with contextlib.aclosing(request.app[ARCHIVE].stream(log)) as chunks:
                async for chunk in chunks:
                    await response.write(chunk)
    except (RaykeeperError, ConnectionError):
        # The status has been sent. Closing short of the promised length is what marks a download as failed.
        response.force_close()
    return response
