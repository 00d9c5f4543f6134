"""What differs between two runs or jobs."""

from __future__ import annotations

from aiohttp import web

from raykeeper.diagnose.comparison import Comparison, compare
from raykeeper.history.archive import Archive
from raykeeper.server.async_archive import ARCHIVE
from raykeeper.server.pages.rendering import page


async def diff_page(request: web.Request) -> web.Response:
    good, bad = (request.query.get(name, "").strip() for name in ("good", "bad"))

    def read(archive: Archive) -> Comparison:
        return compare(archive.find_quoted(good), archive.find_quoted(bad))

    return page(request, "diff.html", found=await request.app[ARCHIVE].ask(read) if good and bad else None)
