"""The pages that span runs: the lists of runs and of jobs, and the box that takes any REF."""

from __future__ import annotations

import shlex
from dataclasses import dataclass
from typing import get_args

from aiohttp import web

from raykeeper.errors import RefError
from raykeeper.history.model import State
from raykeeper.history.overview import outcome_of
from raykeeper.history.selection import Selection
from raykeeper.server.async_archive import ARCHIVE
from raykeeper.server.pages import table_rows
from raykeeper.server.pages.links import output_url, run_url, with_query
from raykeeper.server.pages.rendering import page
from raykeeper.server.pages.requests import mentions, paged

_JOB_STATUSES = ("failed", "cut off", "running", "succeeded", "stopped", "pending")
_WITH_FAILED_JOBS = "with failed jobs"
_SEARCHED_COLUMNS = ("submission_id", "job_id", "entrypoint", "message", "cluster", "run")


async def runs_page(request: web.Request) -> web.Response:
    archive = request.app[ARCHIVE]
    runs = await archive.runs()
    cluster, state, words = (request.query.get(name, "") for name in ("cluster", "state", "q"))
    chosen = [
        run
        for run in runs
        if cluster in ("", run.cluster)
        and (run.outcomes.get("FAILED") if state == _WITH_FAILED_JOBS else state in ("", run.state))
        and mentions(words, run.cluster, run.id, *run.facts.values())
    ]
    return page(
        request,
        "runs.html",
        runs=paged(request, chosen),
        clusters=sorted({run.cluster for run in runs}),
        states=(*get_args(State), _WITH_FAILED_JOBS),
        location=archive.location,
    )


async def jobs_page(request: web.Request) -> web.Response:
    jobs = await request.app[ARCHIVE].cached("jobs page", lambda archive: archive.jobs())
    cluster, status, words = (request.query.get(name, "") for name in ("cluster", "status", "q"))
    chosen = [
        job
        for job in jobs
        if cluster in ("", job["cluster"])
        and status.upper().replace(" ", "_") in ("", outcome_of(job))
        and mentions(words, *(job.get(column) for column in _SEARCHED_COLUMNS))
    ]
    shown = paged(request, chosen)
    rows = [table_rows.job(job["cluster"], job["run"], job) for job in shown.rows]
    return page(
        request,
        "jobs.html",
        jobs=shown,
        rows=rows,
        clusters=sorted({job["cluster"] for job in jobs}),
        statuses=_JOB_STATUSES,
    )


@dataclass(frozen=True)
class _Candidate:
    ref: str
    cluster: str
    run: str
    url: str


async def find_page(request: web.Request) -> web.Response:
    # As on the command line, so that a candidate printed there can be pasted.
    ref, _, within = (part.strip() for part in request.query.get("ref", "").partition(" --in "))
    candidates: list[_Candidate] = []
    if ref:
        try:
            target = await request.app[ARCHIVE].resolve(ref, _address, within or None)
        except RefError as error:
            candidates = [_candidate(arguments) for arguments in error.candidates]
        else:
            raise web.HTTPSeeOther(target)
    status = 404 if ref and not candidates else 200
    return page(request, "find.html", status, ref=ref, candidates=paged(request, candidates))


def _address(found: Selection) -> str:
    if found.kind == "run":
        return run_url(*found.view.key)
    return output_url(*found.view.key, **{found.kind: found.id})


def _candidate(arguments: str) -> _Candidate:
    """From `CLUSTER/RUN`, or `ID --in CLUSTER/RUN`."""
    first, *rest = shlex.split(arguments)
    cluster, _, run = (rest[-1] if rest else first).partition("/")
    if not rest:
        return _Candidate(run, cluster, run, run_url(cluster, run))
    return _Candidate(first, cluster, run, with_query("/find", ref=f"{first} --in {cluster}/{run}"))
