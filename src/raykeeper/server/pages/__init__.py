"""raykeeper's own pages: rendered on the server, and usable with neither Ray nor JavaScript."""

from __future__ import annotations

from aiohttp import web

from raykeeper.server.pages.diff import diff_page
from raykeeper.server.pages.files import files_page, output_redirect
from raykeeper.server.pages.find import find_page
from raykeeper.server.pages.indexes import cluster_redirect, jobs_page, runs_page
from raykeeper.server.pages.rendering import asset, with_error_page
from raykeeper.server.pages.run import run_page
from raykeeper.server.pages.search import search_page
from raykeeper.server.pages.viewer import log_page
from raykeeper.server.search_process.searcher import SEARCHER, Searcher, SearchLimits

_RUN = "/runs/{cluster}/{run}"
_PAGES = {
    "/": runs_page,
    "/jobs": jobs_page,
    "/find": find_page,
    "/search": search_page,
    "/diff": diff_page,
    "/runs{_:/?}": cluster_redirect,
    "/runs/{cluster}{_:/?}": cluster_redirect,
    _RUN: run_page,
    _RUN + "/": run_page,
    _RUN + "/search": search_page,
    _RUN + "/files": files_page,
    _RUN + "/files/output": output_redirect,
    _RUN + r"/files/{place}/{name:[\s\S]+}": log_page,
}


def add_pages(app: web.Application, limits: SearchLimits | None = None) -> None:
    """`app[ARCHIVE]` gives them the archive."""
    app[SEARCHER] = Searcher(limits or SearchLimits())
    app.on_shutdown.append(app[SEARCHER].stop)
    app.router.add_get("/assets/{name}", asset)
    for path, handler in _PAGES.items():
        app.router.add_get(path, with_error_page(handler))
