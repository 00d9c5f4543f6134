"""The box that takes any REF."""

from __future__ import annotations

import re
from dataclasses import dataclass

from aiohttp import web

from raykeeper.diagnose.briefs.reading import brief_of
from raykeeper.errors import RefError
from raykeeper.history.archive import Archive
from raykeeper.history.refs import AmbiguousRefError
from raykeeper.history.selection import Selection
from raykeeper.server.async_archive import ARCHIVE
from raykeeper.server.pages.links import output_url, run_url, with_query
from raykeeper.server.pages.rendering import page
from raykeeper.server.pages.requests import paged

# The ids of actors, placement groups, tasks, objects and leases.
_WHOLE_ID = re.compile(r"[0-9a-fA-F]{32,80}")


@dataclass(frozen=True)
class _Candidate:
    id: str
    kind: str
    status: str
    cluster: str
    run: str
    started: float
    url: str


async def find_page(request: web.Request) -> web.Response:
    text = request.query.get("ref", "").strip()
    ref = text.partition(" --in ")[0].strip()
    search = with_query("/search", q=ref)

    def find(archive: Archive) -> web.Response:
        found = []
        try:
            if ref:
                raise web.HTTPSeeOther(_address(archive.find_quoted(text)))
        except AmbiguousRefError as error:
            found = list(error.found)
        except RefError:
            if _WHOLE_ID.fullmatch(ref):  # Ray printed it, so the logs have it even if no table does.
                raise web.HTTPSeeOther(search) from None
        shown = paged(request, found)
        rows = list(map(_candidate, shown.rows))
        status = 404 if ref and not found else 200
        return page(request, "find.html", status, ref=ref, candidates=shown, rows=rows, search=search)

    return await request.app[ARCHIVE].ask(find)


def _address(found: Selection) -> str:
    if found.kind == "run":
        return run_url(*found.view.key)
    return output_url(*found.view.key, **{found.kind: found.id})


def _candidate(found: Selection) -> _Candidate:
    brief = brief_of(found.view, may_examine=lambda: False)
    if found.kind in ("run", "job", "submission"):
        jobs = (job for job in brief.jobs if found.id in (job.row["job_id"], job.row["submission_id"]))
        status: str = (
            brief.brief.outcome if found.kind == "run" else next((j.brief.outcome for j in jobs), "")
        )
    elif found.kind in ("task", "actor"):
        status = next((row["state"] for row in found.rows()), "")
    else:
        status = found.state
    return _Candidate(found.id, found.kind, status, *found.view.key, brief.run.started, _address(found))
