"""The routes of the State API. Each takes one run, or several to be read as one, newest first."""

from __future__ import annotations

import asyncio
from collections.abc import Sequence
from functools import partial
from typing import Any
from weakref import WeakKeyDictionary

from aiohttp import web
from msgspec.structs import asdict

from raykeeper.errors import UsageError
from raykeeper.history.runview import RunView
from raykeeper.history.selection import Selection
from raykeeper.history.state.run_state import Page
from raykeeper.json_codec import encode
from raykeeper.raycompat.api import state_summaries
from raykeeper.raycompat.api.front_end import with_its_log
from raykeeper.raycompat.api.state_api import (
    DEFAULT_LIMIT,
    MOST_ROWS,
    brief,
    event_rows,
    filled,
    id_asked_for,
    listing,
    parse_filters,
)
from raykeeper.raycompat.state.schemas import Filter, Row, compile_filter
from raykeeper.raycompat.state.tasks import BRIEF_COLUMNS
from raykeeper.server.api.served_run import ServedRun, flag, json_reply, number

_REPEATING_IDS = ("job_id", "task_id", "creator_job_id")
_MOST_IN_A_TIMELINE = 100_000
_MOST_SUMMARIES = 16
_summaries: WeakKeyDictionary[RunView, dict[str, tuple[int, bytes]]] = WeakKeyDictionary()


async def list_rows(request: web.Request, sources: Sequence[ServedRun], notes: Sequence[str]) -> web.Response:
    kind, limit = request.match_info["kind"], number(request, "limit", DEFAULT_LIMIT, 0, MOST_ROWS)
    total, matched, rows = 0, 0, list[Row]()
    for source in sources:
        filters = _filters(request, source)
        page = await source.ask(partial(_page, kind=kind, filters=filters, limit=limit - len(rows)))
        total, matched = total + page.total, matched + page.matched
        rows += [_tagged(row, source) for row in page.rows] if source.tagged else page.rows

    def work() -> bytes:
        whole = [filled(kind, row) for row in rows]
        return encode(
            listing(whole if flag(request, "detail") else brief(kind, whole), total, matched, notes)
        )

    return json_reply(await asyncio.to_thread(work))


async def summarise(request: web.Request, sources: Sequence[ServedRun], notes: Sequence[str]) -> web.Response:
    """The front end asks again every few seconds, so one run's answer is kept until the run changes."""
    if len(sources) != 1:
        return json_reply(await _summary(request, sources, notes))
    view, revision = await sources[0].ask(lambda run: (run.view, run.view.revision))
    known, question = _summaries.setdefault(view, {}), request.raw_path
    if question not in known or known[question][0] != revision:
        known[question] = revision, await _summary(request, sources, notes)
    answer = known[question][1]
    if len(known) > _MOST_SUMMARIES:
        del known[next(iter(known))]
    return json_reply(answer)


async def _summary(request: web.Request, sources: Sequence[ServedRun], notes: Sequence[str]) -> bytes:
    kind, by = request.match_info["kind"], request.query.get("summary_by")
    if kind == "tasks" and by not in (None, "func_name", "task_name", "lineage"):
        raise UsageError('summary_by must be one of "func_name", "task_name", or "lineage".')
    rows, actors = list[Row](), list[Row]()
    for source in sources:
        rows += await source.ask(partial(_briefs, kind=kind, filters=_filters(request, source)))
        if by == "lineage":
            actors += await source.ask(partial(_briefs, kind="actors", filters=[]))

    def work() -> bytes:
        if kind == "actors":
            summary = state_summaries.summarise_actors(rows)
        elif by == "lineage":
            summary = state_summaries.summarise_lineage(rows, actors, sources[0].tag if sources else str)
        else:
            summary = state_summaries.summarise_tasks(rows)
        return encode(listing({"node_id_to_summary": {"cluster": summary}}, len(rows), len(rows), notes))

    return await asyncio.to_thread(work)


async def timeline(request: web.Request, source: ServedRun) -> web.Response:
    job = source.untag(request.query.get("job_id", ""))
    filters = [("job_id", "=", job)] if job else []
    response = await source.answer(
        lambda run: state_summaries.timeline(_page(run, "tasks", filters, _MOST_IN_A_TIMELINE).rows)
    )
    if flag(request, "download"):
        response.headers["Content-Disposition"] = 'attachment; filename="timeline.json"'
    return response


def filters_of(request: web.Request) -> list[Filter]:
    return parse_filters(*(request.query.getall(f"filter_{x}", []) for x in ("keys", "predicates", "values")))


def _filters(request: web.Request, source: ServedRun) -> list[Filter]:
    return [(key, predicate, source.untag(str(value))) for key, predicate, value in filters_of(request)]


def _page(run: Selection, kind: str, filters: Sequence[Filter], limit: int) -> Page:
    state = run.view.state()
    if kind == "cluster_events":
        events = state.events()
        rows = event_rows(events, filters)
        return Page(len(events), len(rows), list(rows[:limit]))
    page = state.rows(kind, filters, limit)
    if kind == "tasks" and id_asked_for(kind, filters):
        return page._replace(
            rows=[with_its_log(row, state.task_log(row, "err") is not None) for row in page.rows]
        )
    return page


def _briefs(run: Selection, kind: str, filters: Sequence[Filter]) -> Sequence[Row]:
    state = run.view.state()
    tests = [compile_filter(kind, condition) for condition in filters]
    if kind != "tasks" or any(column not in BRIEF_COLUMNS for column, _ in tests):
        return state.rows(kind, filters).rows
    tasks = state.task_briefs()
    for column, passes in tests:
        tasks = [task for task in tasks if passes(getattr(task, column))]
    return [asdict(task) for task in tasks]


def _tagged(row: Row, source: ServedRun) -> dict[str, Any]:
    return {**row, **{key: source.tag(row[key]) for key in _REPEATING_IDS if row.get(key)}}
