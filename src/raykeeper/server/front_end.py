"""Ray's own front end under each run, with a banner that says which run it is."""

from __future__ import annotations

import asyncio
import html
from pathlib import Path

from aiohttp import web

from raykeeper.diagnose.briefs.reading import brief_of
from raykeeper.history.selection import Selection
from raykeeper.raycompat.api.front_end import PROFILERS
from raykeeper.raycompat.api.front_end_patches import for_an_archive
from raykeeper.server.api.routes import ONE_RUN
from raykeeper.server.async_archive import ARCHIVE
from raykeeper.server.notices import notice
from raykeeper.server.pages.links import run_url
from raykeeper.server.pages.rendering import clock
from raykeeper.version import VERSION

_KEEP = {"Cache-Control": "private, max-age=31536000"}  # The names hold a hash of the contents.
_NO_RAY = """<p>Ray's dashboard comes from the Ray that is installed beside raykeeper or on the PATH,
and there is none. Run <code>pip install 'ray[default]'</code>, and start the server again.</p>
<p><a href="{run}">This run's own page</a> and Ray's API work without it.</p>"""
_NO_PROFILE = """<p>An archive has no process to profile. <a href="{run}?show=stacks">The stacks that were
recorded</a> are on the run's page.</p>"""
# At the bottom, since Ray's own bar is fixed to the top.
_BANNER = """<div id="raykeeper" style="position:fixed;inset:auto 0 0;z-index:2000;padding:6px 16px;
background:#1b2028;color:#dde2e9;font:13px/20px system-ui,sans-serif">
<a href="{url}" style="color:#78b0ff">&larr; {name}</a> &middot; <b>{outcome}</b> &middot; {when}</div>
<div style="height:32px"></div></body>"""


def add_front_end(app: web.Application, build: Path | None) -> None:
    """`build` is the folder of Ray's built dashboard, if Ray is installed."""
    # Requests choose among these names, and never make a path.
    files = {p.relative_to(build).as_posix(): p for p in build.rglob("*") if p.is_file()} if build else {}

    async def index(request: web.Request) -> web.StreamResponse:
        banner = await request.app[ARCHIVE].in_run(
            request.match_info["cluster"], request.match_info["run"], _banner
        )
        if build is None:
            return notice("Ray is not installed", _NO_RAY.format(run=_own_page(request)), 501)
        text = await asyncio.to_thread(files["index.html"].read_text, "utf-8")
        # The script's name does not tell that we have changed it.
        text = text.replace('.js"', f'.js?raykeeper={VERSION}"').replace("</body>", banner)
        return web.Response(text=text, content_type="text/html")

    async def asset(request: web.Request) -> web.StreamResponse:
        path = files.get(request.match_info["name"])
        if path is None:
            raise web.HTTPNotFound
        if path.suffix != ".js":
            return web.FileResponse(path, headers=_KEEP)
        script = await asyncio.to_thread(lambda: for_an_archive(path.read_bytes()))
        return web.Response(body=script, content_type="text/javascript", headers=_KEEP)

    async def add_slash(request: web.Request) -> web.StreamResponse:
        raise web.HTTPFound("ray/")  # The front end's URLs are relative.

    async def no_profile(request: web.Request) -> web.StreamResponse:
        return notice("Nothing to profile", _NO_PROFILE.format(run=_own_page(request)), 200)

    app.router.add_get(ONE_RUN, index)
    app.router.add_get(ONE_RUN.rstrip("/"), add_slash)
    app.router.add_get(ONE_RUN + r"{name:static/.+|favicon\.ico}", asset)
    app.router.add_get(f"{ONE_RUN}{{profiler:{PROFILERS}}}", no_profile)


def _own_page(request: web.Request) -> str:
    return run_url(request.match_info["cluster"], request.match_info["run"])


def _banner(selection: Selection) -> str:
    brief, key = brief_of(selection.view), selection.view.key
    when = clock(brief.run.last_seen, "%Y-%m-%d %H:%M:%S %Z")
    return _BANNER.format(
        url=run_url(*key),
        name=html.escape(f"{key.cluster} / {key.run}"),
        outcome=brief.brief.outcome,
        when=f"From raykeeper's archive, as last recorded at {html.escape(when)}",
    )
