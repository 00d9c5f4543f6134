"""The server of an archive alone: who may read it, how to reach it, and Ray's front end under each run."""

from __future__ import annotations

import contextlib
import ipaddress
import os
import secrets
import socket
from collections.abc import Callable, Iterable
from pathlib import Path
from typing import NamedTuple

from aiohttp import web

from raykeeper.errors import UsageError
from raykeeper.history.archive import open_archive
from raykeeper.raycompat.api.auth import find_token
from raykeeper.raycompat.api.front_end import find_front_end
from raykeeper.raycompat.api.gcs_stand_in import LOOPBACK_THAT_RAY_KEEPS, GcsStandIn
from raykeeper.server.access import ACCESS, AccessPolicy, guard
from raykeeper.server.api.routes import add_ray_api
from raykeeper.server.async_archive import ARCHIVE, AsyncArchive
from raykeeper.server.front_end import add_front_end
from raykeeper.server.listener import listen, serve, with_port
from raykeeper.server.notices import plain_errors
from raykeeper.server.pages import add_pages

_MOST_BODY = 4096  # Only the login form has a body.


class ServerAddresses(NamedTuple):
    """How to reach a server. `token` is one made up for it, which Ray's clients must be told.

    `keyed_url` holds a password, for clients that know no tokens. It is None if none is needed.
    """

    location: str
    url: str
    link: str
    gcs: str | None
    keyed_url: str | None
    token: str | None


def serve_archive(
    location: str | None,
    host: str,
    port: int,
    *,
    auth: bool,
    hosts: Iterable[str],
    announce: Callable[[ServerAddresses], None],
) -> None:
    open_archive(location)
    with listen(host, port) as listener, contextlib.ExitStack() as stack:
        bound, port = listener.getsockname()[:2]
        address = ipaddress.ip_address(bound)
        if not auth and not address.is_loopback:
            raise UsageError(
                f"--no-auth on {host} would show every log to the whole network. "
                "Leave it out, or leave --host out and use an SSH tunnel."
            )
        names = [host, *hosts, *([] if address.is_loopback else [socket.gethostname()])]
        rays = find_token(os.environ)
        made = secrets.token_hex(32) if auth and rays is None else None
        access = AccessPolicy(made or rays if auth else None, frozenset(name.lower() for name in names))
        reached = with_port(socket.gethostname() if address.is_unspecified else host, port)
        stand_in = _stand_in(LOOPBACK_THAT_RAY_KEEPS if address.is_loopback else bound, port, reached)
        gcs = None
        if stand_in is not None:
            stack.callback(stand_in.close)
            gcs = stand_in.address
            if address.is_unspecified:
                gcs = f"{socket.gethostname()}:{gcs.rpartition(':')[2]}"
        archive, url = AsyncArchive(location), f"http://{reached}"
        link = f"{url}/?token={access.key}" if auth else f"{url}/"
        keyed_url = f"http://key:{access.key}@{reached}" if auth else None
        addresses = ServerAddresses(archive.location, url, link, gcs, keyed_url, made)
        serve(lambda: create_app(archive, access, find_front_end()), listener, lambda: announce(addresses))


def _stand_in(host: str, port: int, dashboard: str) -> GcsStandIn | None:
    """On the next port, or any. macOS has no second loopback address, and there Ray keeps the first."""
    hosts = [host, "127.0.0.1"] if host == LOOPBACK_THAT_RAY_KEEPS else [host]
    for address in (with_port(one, number) for one in hosts for number in ((port + 1) % 65536, 0)):
        with contextlib.suppress(OSError):
            return GcsStandIn(address, dashboard)
    return None


def create_app(archive: AsyncArchive, access: AccessPolicy, front_end: Path | None = None) -> web.Application:
    """`front_end` is the folder of Ray's built dashboard, if Ray is installed."""
    app = web.Application(middlewares=[guard, plain_errors], client_max_size=_MOST_BODY)
    app[ARCHIVE], app[ACCESS] = archive, access
    app.on_response_prepare.append(_harden)
    add_front_end(app, front_end)
    add_ray_api(app)
    add_pages(app)
    return app


async def _harden(request: web.Request, response: web.StreamResponse) -> None:
    response.headers.setdefault("X-Content-Type-Options", "nosniff")
    response.headers.setdefault("X-Frame-Options", "DENY")
    response.headers.setdefault("Referrer-Policy", "no-referrer")
    response.headers.setdefault("Cache-Control", "no-store")
