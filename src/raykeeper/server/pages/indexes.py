"""The lists of runs and of jobs, with their outcomes and causes."""

from __future__ import annotations

import math
import time
from collections.abc import Sequence
from typing import Any, NamedTuple, get_args

from aiohttp import web

from raykeeper.diagnose.briefs.model import OUTCOMES, Brief, RunBrief
from raykeeper.diagnose.briefs.reading import briefs_of
from raykeeper.diagnose.briefs.tally import count_causes, failing_hosts
from raykeeper.errors import RefError, UsageError
from raykeeper.history.archive import Archive
from raykeeper.history.model import State
from raykeeper.history.overview import status_of
from raykeeper.host.moments import parse_moment
from raykeeper.server.async_archive import ARCHIVE
from raykeeper.server.pages import table_rows
from raykeeper.server.pages.links import run_url, with_query
from raykeeper.server.pages.rendering import page
from raykeeper.server.pages.requests import mentions, paged

_WITH_FAILED_JOBS = "with failed jobs"
_AGES = ("1h", "12h", "1d", "7d", "30d")
_SEARCHED_COLUMNS = ("submission_id", "job_id", "entrypoint", "message")
_SECONDS_FOR_CAUSES = 5.0


class _Briefs(NamedTuple):
    runs: Sequence[RunBrief]
    unexamined: int


async def runs_page(request: web.Request) -> web.Response:
    runs, unexamined = await request.app[ARCHIVE].cached("briefs", _read)
    cluster, state, words = (request.query.get(name, "") for name in ("cluster", "state", "q"))
    since, outcome = _since(request), _outcome(request)
    found = [
        one
        for one in runs
        if cluster in ("", one.run.cluster)
        and one.run.last_seen >= since
        and mentions(words, one.run.cluster, one.run.id, *_words(one.brief), *one.run.facts.values())
    ]
    chosen = [
        one
        for one in found
        if outcome in ("", one.brief.outcome)
        and (_has_a_failure(one) if state == _WITH_FAILED_JOBS else state in ("", one.run.state))
    ]
    return page(
        request,
        "runs.html",
        runs=paged(request, chosen),
        clusters=sorted({one.run.cluster for one in runs}),
        states=(*get_args(State), _WITH_FAILED_JOBS),
        location=request.app[ARCHIVE].location,
        **_tally(request, [one.brief for one in found], [one.brief for one in chosen], unexamined),
    )


async def jobs_page(request: web.Request) -> web.Response:
    runs, unexamined = await request.app[ARCHIVE].cached("briefs", _read)
    cluster, status, words = (request.query.get(name, "") for name in ("cluster", "status", "q"))
    since, outcome = _since(request), _outcome(request)
    found = [
        job
        for one in runs
        for job in one.jobs
        if cluster in ("", job.cluster)
        and job.time >= since
        and mentions(words, job.cluster, job.run, *_words(job.brief), *map(job.row.get, _SEARCHED_COLUMNS))
    ]
    found.sort(key=lambda job: (job.row["start_time"] or 0) / 1000 or job.time, reverse=True)
    chosen = [
        job
        for job in found
        if outcome in ("", job.brief.outcome) and status.upper().replace(" ", "_") in ("", status_of(job.row))
    ]
    shown = paged(request, chosen)
    return page(
        request,
        "jobs.html",
        jobs=shown,
        rows=list(map(table_rows.job, shown.rows)),
        clusters=sorted({one.run.cluster for one in runs if one.jobs}),
        **_tally(request, [job.brief for job in found], [job.brief for job in chosen], unexamined),
    )


async def cluster_redirect(request: web.Request) -> web.Response:
    """What is left of a run's address when its end is cut off: a cluster, or else a run's own name."""
    name = request.match_info.get("cluster", "")
    runs = await request.app[ARCHIVE].runs()
    if not name or any(run.cluster == name for run in runs):
        raise web.HTTPSeeOther(with_query("/", cluster=name))
    for run in (run for run in runs if run.id == name):
        raise web.HTTPSeeOther(run_url(run.cluster, run.id))
    raise RefError(f"The archive holds no cluster or run called {name!r}.")


def _read(archive: Archive) -> _Briefs:
    """A page must answer soon. What it has no time for, the next one goes on with."""
    deadline, skipped = time.monotonic() + _SECONDS_FOR_CAUSES, list[bool]()

    def may_examine() -> bool:
        skipped.append(is_late := time.monotonic() > deadline)
        return not is_late

    return _Briefs(briefs_of(archive.views(), may_examine=may_examine), sum(skipped))


def _tally(
    request: web.Request, found: Sequence[Brief], chosen: Sequence[Brief], unexamined: int
) -> dict[str, Any]:
    counts = count_causes(chosen)
    return {
        "outcomes": OUTCOMES,
        "ages": tuple(dict.fromkeys(filter(None, (*_AGES, request.query.get("since"))))),
        "causes": counts if any(one.failures > 1 for one in counts) else [],
        "hosts": failing_hosts(found),
        "unexamined": unexamined,
    }


def _words(brief: Brief) -> tuple[str | None, ...]:
    return brief.summary, *brief.hosts, *((brief.cause.id, brief.cause.likeness) if brief.cause else ())


def _has_a_failure(run: RunBrief) -> bool:
    return run.brief.outcome == "failed" or any(job.brief.outcome == "failed" for job in run.jobs)


def _outcome(request: web.Request) -> str:
    if (outcome := request.query.get("outcome", "")) not in ("", *OUTCOMES):
        raise UsageError(f"`outcome` must be one of {', '.join(OUTCOMES)}, not {outcome!r}.")
    return outcome


def _since(request: web.Request) -> float:
    text = request.query.get("since", "")
    try:
        return parse_moment(text, time.time()) if text else -math.inf
    except (ValueError, OverflowError, OSError):
        raise UsageError(
            f"`since` must be an age such as 12h, or a time such as 03:10, not {text!r}."
        ) from None
