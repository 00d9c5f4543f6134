"""Templates and their filters, the policy that every page is sent with, and error pages.

Times are in the server's zone, like those of the command line.
"""

from __future__ import annotations

import functools
import time
from datetime import datetime
from importlib import resources

import jinja2
from aiohttp import web
from aiohttp.typedefs import Handler
from markupsafe import Markup

from raykeeper.errors import RaykeeperError, RefError, StoreError, UsageError
from raykeeper.history.state.cells import gist
from raykeeper.server.pages import links
from raykeeper.server.pages.ansi import painted, spelled
from raykeeper.wording import counted, duration_text, memory_text, size_text

_TONES = {
    "good": ("succeeded", "finished", "healthy"),
    "busy": ("live", "running"),
    "warn": ("silent", "interrupted", "warning", "unhealthy", "aborted"),
    "bad": ("failed", "died", "failure", "errored", "deploy_failed"),
}

_POLICY = (
    "default-src 'none'; style-src 'self'; script-src 'self'; img-src 'self'; connect-src 'self'; "
    "form-action 'self'; base-uri 'none'; frame-ancestors 'none'"
)
_ASSETS = {"pages.css": "text/css", "follow.js": "text/javascript", "icon.svg": "image/svg+xml"}
_FAILURES = (
    (RefError, 404, "Not in the archive"),
    (UsageError, 400, "That address is not right"),
    (StoreError, 503, "The archive cannot be reached"),
    (RaykeeperError, 500, "The archive cannot be read"),
)


def clock(seconds: float | None, pattern: str = "%Y-%m-%d %H:%M:%S") -> str:
    try:
        return datetime.fromtimestamp(seconds).astimezone().strftime(pattern) if seconds else ""
    except (ValueError, OverflowError, OSError):
        return ""


def duration(seconds: float) -> str:
    return duration_text(seconds, most_units=2)


def ago(seconds: float) -> str:
    return f"{duration_text(time.time() - seconds)} ago" if seconds else ""


def tone(state: str) -> str:
    return next((name for name, states in _TONES.items() if state.lower() in states), "plain")


def _as_text(value: object) -> object:
    if isinstance(value, str) and not isinstance(value, Markup):
        return spelled(value)
    return "" if value is None else value


_TEMPLATES = jinja2.Environment(
    loader=jinja2.PackageLoader(__package__),
    autoescape=True,
    finalize=_as_text,
    undefined=jinja2.StrictUndefined,
    trim_blocks=True,
    lstrip_blocks=True,
    auto_reload=False,
)
_TEMPLATES.globals.update(links=links, zone=lambda: time.strftime("%Z"))
_TEMPLATES.filters.update(
    ago=ago,
    clock=clock,
    counted=counted,
    duration=duration,
    gist=gist,
    memory=memory_text,
    painted=painted,
    size=size_text,
    thousands="{:,}".format,
    tone=tone,
)


def render(template: str, **values: object) -> str:
    return _TEMPLATES.get_template(template).render(values)


def page(request: web.Request, template: str, status: int = 200, **values: object) -> web.Response:
    return web.Response(
        status=status,
        text=render(template, path=request.rel_url.raw_path, query=request.query, **values),
        content_type="text/html",
        headers={"Content-Security-Policy": _POLICY},
    )


def with_error_page(handler: Handler) -> Handler:
    @functools.wraps(handler)
    async def handle(request: web.Request) -> web.StreamResponse:
        try:
            return await handler(request)
        except RaykeeperError as error:
            status, title = next(failure[1:] for failure in _FAILURES if isinstance(error, failure[0]))
            return page(request, "error.html", status, title=title, message=str(error))

    return handle


async def asset(request: web.Request) -> web.Response:
    name = request.match_info["name"]
    if name not in _ASSETS:
        raise web.HTTPNotFound
    body = (resources.files(__package__) / "assets" / name).read_bytes()
    return web.Response(body=body, content_type=_ASSETS[name], charset="utf-8")
