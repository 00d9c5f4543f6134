"""The application that serves an archive by itself."""

from __future__ import annotations

from aiohttp import web

from raykeeper.server.access import ACCESS, Access, guard
from raykeeper.server.library import LIBRARY, Library
from raykeeper.server.notices import plain_errors

_MOST_BODY = 4096  # Only the login form has a body.


def create_app(library: Library, access: Access) -> web.Application:
    app = web.Application(middlewares=[guard, plain_errors], client_max_size=_MOST_BODY)
    app[LIBRARY], app[ACCESS] = library, access
    app.on_response_prepare.append(_harden)
    return app


async def _harden(request: web.Request, response: web.StreamResponse) -> None:
    response.headers.setdefault("X-Content-Type-Options", "nosniff")
    response.headers.setdefault("X-Frame-Options", "DENY")
    response.headers.setdefault("Referrer-Policy", "no-referrer")
    response.headers.setdefault("Cache-Control", "no-store")
