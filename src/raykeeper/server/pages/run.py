"""One run. Each list shows its first rows, and `?show=NAME` gives that one alone, in full."""

from __future__ import annotations

import time
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Generic, TypeVar

from aiohttp import web

from raykeeper.diagnose.briefs.reading import brief_of
from raykeeper.errors import UsageError
from raykeeper.history.launches import launch_of
from raykeeper.history.outcomes import RUN_ENDED
from raykeeper.history.overview import run_ending
from raykeeper.history.selection import Selection
from raykeeper.history.stacks import StackReport
from raykeeper.history.state.cells import cells_of, titles_of
from raykeeper.history.state.run_state import RunState
from raykeeper.history.timeline import TimelineEvent, timeline, with_deaths
from raykeeper.raycompat.state.schemas import SCHEMAS, Row, has_ended
from raykeeper.records.launches import Launch
from raykeeper.server.pages import table_rows
from raykeeper.server.pages.charts import lay_out
from raykeeper.server.pages.files import by_interest, machines
from raykeeper.server.pages.rendering import page
from raykeeper.server.pages.requests import PAGE_ROWS, ListPage, in_run, number_in, paged
from raykeeper.server.pages.stacks import last_stacks, shown_group
from raykeeper.server.pages.table_rows import EndedRow
from raykeeper.server.pages.usage import shown_usage
from raykeeper.server.pages.verdict import explain

T = TypeVar("T")

FIRST_ROWS = 10
_OF_LIBRARIES = [kind for kind, schema in SCHEMAS.items() if schema.library]
_LISTS = ("events", "jobs", "tasks", "actors", "workers", "gaps", "nodes", "stacks", "usage", *_OF_LIBRARIES)


@dataclass(frozen=True)
class _List(Generic[T]):
    rows: Sequence[T]
    total: int
    notable: int  # How many of them are worth a place on the run's page.
    page: ListPage[T] | None = None


async def run_page(request: web.Request) -> web.Response:
    return await in_run(request, lambda selection: _show(request, selection))


def _show(request: web.Request, selection: Selection) -> web.Response:
    show = request.query.get("show")
    if show is not None and show not in _LISTS:
        raise UsageError(f"`show` must be one of {', '.join(_LISTS)}, not {show!r}.")

    def listed(
        name: str, rows: Sequence[T], first: Sequence[T] | None = None, total: int | None = None
    ) -> _List[T]:
        if name == show:
            whole = paged(request, rows, total)
            return _List(whole.rows, whole.total, whole.total, whole)
        notable = rows if first is None else first
        return _List([] if show else notable[:FIRST_ROWS], total or len(rows), total or len(notable))

    key, state, story = selection.view.key, selection.view.state(), timeline(selection)
    verdict = explain(selection)
    brief = brief_of(selection.view, jobs=state.settled_jobs(), verdict=verdict.whole)
    story = with_deaths(story, verdict.deaths)
    jobs = list(map(table_rows.job, brief.jobs))
    needed = (number_in(request, "page") or 1) * PAGE_ROWS if show == "tasks" else FIRST_ROWS
    failed = state.rows("tasks", [("state", "=", "FAILED"), ("error_type", "!=", RUN_ENDED)], needed)
    cut_off = state.rows("tasks", [("error_type", "=", RUN_ENDED)], needed - len(failed.rows))
    tasks = [table_rows.failed_task(*key, row) for row in (*failed.rows, *cut_off.rows)]
    ending = run_ending(selection.view.places, time.time())
    ended = ending.reason if ending else ""
    actors = [table_rows.dead_actor(*key, row, ended) for row in _ended(state, "actors")]
    dead = _ended(state, "workers")
    # There may be a hundred thousand, and the run's own page shows only those that failed.
    shown = dead if show == "workers" else [row for row in dead if not table_rows.is_intended_end(row, ended)]
    workers = [table_rows.dead_worker(*key, row, ended) for row in shown]
    files = selection.files()
    recorded = last_stacks(selection) if show in (None, "stacks") else StackReport(None, (), ())
    groups = listed("stacks", recorded.groups)
    usage, usage_nodes = (
        shown_usage(selection, story, whole=bool(show)) if show in (None, "usage") else (None, [])
    )
    return page(
        request,
        "run.html",
        run=selection.run,
        show=show,
        brief=brief.brief,
        launch=None if show else launch_of(selection.view, None) or _last_launch(selection),
        verdict=None if show else verdict,
        chart=lay_out(story),
        machines={**machines(selection), **{life.node: life.host or life.ip for life in story.lives}},
        damage=state.damage(),
        task_count=failed.total,
        events=listed("events", story.moments, _weightiest(story.moments), len(story.moments)),
        jobs=listed("jobs", jobs),
        tasks=listed("tasks", tasks, total=failed.matched + cut_off.matched),
        actors=listed("actors", _unintended_first(actors), [one for one in actors if not one.intended]),
        workers=listed("workers", _unintended_first(workers))
        if show == "workers"
        else _List([] if show else workers[:FIRST_ROWS], len(dead), len(workers)),
        gaps=listed("gaps", selection.gaps()),
        nodes=listed("nodes", sorted(story.lives, key=lambda life: life.ending not in ("died", "silent"))),
        libraries=[
            (kind, table_rows.library_title(kind), titles_of(kind), listed(kind, state.rows(kind).rows))
            for kind in _OF_LIBRARIES
            if show in (None, kind)
        ],
        cells_of=cells_of,
        usage=usage,
        usage_nodes=usage_nodes,
        stacks=groups,
        stack_report=recorded,
        stack_groups=[shown_group(group, whole=bool(show)) for group in groups.rows],
        files=_List([] if show else by_interest(files)[:FIRST_ROWS], len(files), len(files)),
    )


def _last_launch(selection: Selection) -> Launch | None:
    """Only if it is the run's one job: the page lists the commands of several."""
    jobs = selection.view.state().settled_jobs()
    return launch_of(selection.view, jobs[0]) if len(jobs) == 1 else None


def _ended(state: RunState, kind: str) -> list[Row]:
    return [row for row in state.rows(kind).rows if has_ended(kind, row)]


def _unintended_first(casualties: Sequence[EndedRow]) -> list[EndedRow]:
    return sorted(casualties, key=lambda casualty: casualty.intended)


def _weightiest(moments: Sequence[TimelineEvent]) -> list[TimelineEvent]:
    """The first failure is often the cause, and the last ones are why somebody is looking."""
    failures = [moment for moment in moments if moment.severity == "failure"]
    others = [moment for moment in moments if moment.severity != "failure"]
    chosen = [*failures[:1], *reversed(failures[1:]), *reversed(others)][:FIRST_ROWS]
    return sorted(chosen, key=lambda moment: moment.time)
