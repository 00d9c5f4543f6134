"""The files of a run or of one thing in it, and which of them to open first."""

from __future__ import annotations

from collections.abc import Iterable
from typing import Literal, get_args

from aiohttp import web

from raykeeper.diagnose.briefs.reading import brief_of
from raykeeper.history.logfile import LogFile
from raykeeper.history.selection import Kind, Selection
from raykeeper.raycompat.logs.layout import COMMAND_OUT
from raykeeper.server.pages.links import files_url, log_url
from raykeeper.server.pages.log_text import LogText
from raykeeper.server.pages.rendering import page
from raykeeper.server.pages.requests import in_run, mentions, paged

_KINDS_BY_INTEREST = ("driver-output", "raylet", "gcs_server", "worker-output")
_STREAMS: tuple[Literal["err", "out"], ...] = ("err", "out")
# A worker's streams begin with a few lines of Ray's, such as ":job_id:", whatever it prints.
_PREAMBLE_BYTES = 512


async def files_page(request: web.Request) -> web.Response:
    def show(run: Selection) -> web.Response:
        subject, hosts, words = _subject(request, run), machines(run), request.query.get("q", "")
        is_output = request.query.get("only") == "output"
        found = subject.output() if is_output else subject.files()
        logs = [log for log in found if mentions(words, log.id, hosts.get(log.node or log.place))]
        files = paged(request, by_interest(logs))
        return page(
            request,
            "files.html",
            run=run.run,
            kind=subject.kind,
            id=subject.id,
            files=files,
            machines=hosts,
            is_output=is_output,
        )

    return await in_run(request, show)


async def output_redirect(request: web.Request) -> web.Response:
    def address(run: Selection) -> str:
        subject = _subject(request, run)
        if subject.kind == "task" and (url := _task_output(subject, request.query.get("attempt"))):
            return url
        logs = subject.output()
        # The viewer offers a process's other logs. Among several processes, only the user can choose.
        if len({(log.place, log.name.rpartition(".")[0]) for log in logs}) == 1:
            # A command's stderr always has Ray's greeting, so it comes first only if the command failed.
            is_well = logs[0].name == COMMAND_OUT and not _has_failed(subject)
            return f"{log_url(_most_telling(logs[::-1] if is_well else logs))}#end"
        own = {} if subject is run else {subject.kind: subject.id}
        return files_url(run.run, only="output" if logs else None, **own)

    raise web.HTTPSeeOther(await in_run(request, address))


def machines(run: Selection) -> dict[str, str | None]:
    return {node.id: node.host or node.ip for node in run.summarised_nodes()}


def by_interest(logs: Iterable[LogFile]) -> list[LogFile]:
    ranks = {kind: rank for rank, kind in enumerate(_KINDS_BY_INTEREST)}
    return sorted(logs, key=lambda log: (not log.size, ranks.get(log.kind, len(ranks)), log.name))


def _subject(request: web.Request, run: Selection) -> Selection:
    for kind in get_args(Kind):
        if kind != "run" and request.query.get(kind):
            # Summaries trail a live run, and may never have named a worker whose machine died.
            sites = frozenset(site for one in run.view.opened(run.view.places) for site in one.place.sites)
            also_in = sites if kind == "worker" else frozenset()
            return Selection(kind, request.query[kind], run.view, also_in)
    return run


def _has_failed(subject: Selection) -> bool:
    run = brief_of(subject.view, may_examine=lambda: False)
    own = (job for job in run.jobs if job.row["job_id"] == subject.id)
    return next((job.brief for job in own), run.brief).outcome == "failed"


def _task_output(task: Selection, attempt: str | None) -> str | None:
    row = next((row for row in task.rows() if attempt in (None, str(row["attempt_number"]))), None)
    parts = [part for stream in _STREAMS if row and (part := task.view.state().task_log(row, stream))]
    if not parts:
        return None
    part = next((part for part in parts if _says_something(part.log, part.start, part.end)), parts[-1])
    if not part.is_slice:
        return f"{log_url(part.log)}#end"
    # A task that printed nothing is shown by the line before it.
    return f"{log_url(part.log, at=max(0, min(part.start, part.end - 1)))}#here"


def _most_telling(logs: list[LogFile]) -> LogFile:
    """`logs` has standard error last. That is where a crash is, but it is usually blank."""
    return next((log for log in reversed(logs) if _says_something(log, 0, log.size)), logs[0])


def _says_something(log: LogFile, start: int, end: int) -> bool:
    if end - start > _PREAMBLE_BYTES:
        return True
    lines = LogText(log).after(start).lines
    return any(line.start < end and not line.data.startswith(b":") for line in lines)
