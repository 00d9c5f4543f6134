"""Who may read: the Host header, the token, and logging a browser in."""

from __future__ import annotations

import base64
import hashlib
import hmac
import ipaddress
import re
from dataclasses import dataclass

from aiohttp import web
from aiohttp.typedefs import Handler

from raykeeper.raycompat.api.auth import MISSING_TOKEN, WRONG_TOKEN, offered_token
from raykeeper.server.notices import notice

_HOST = re.compile(r"(?:\[([0-9A-Fa-f:.]+)\]|([\w.-]+))(?::\d{1,5})?")
_OPEN = re.compile(r"(?:/runs/[^/]+/[^/]+/ray)?/api/(authentication_mode|authenticate)")
_LOCAL_PATH = re.compile(r"/(?![/\\])[!-~]*")
_COOKIE_LIFE = 30 * 24 * 3600
# It is sent to the page's own address, since only then does a browser keep what follows the "#".
_FORM = """<p>{hint}</p>
<form method="post">
<input type="password" name="token" aria-label="Token" placeholder="Token" autofocus required>
<button>Log in</button>
</form>"""


@dataclass(frozen=True)
class AccessPolicy:
    """Who may read from a server.

    `token` is None for no authentication. `hosts` are names allowed besides localhost and addresses.
    """

    token: str | None
    hosts: frozenset[str] = frozenset()

    @property
    def key(self) -> str:
        """What links and cookies hold in place of the token.

        Ray's token runs code on clusters. Links get pasted, and cookies go to every port of a host.
        """
        return hmac.new(_bytes(self.token or ""), b"raykeeper serve", hashlib.sha256).hexdigest()[:40]

    @property
    def cookie(self) -> str:
        """Servers with different tokens on one host must not log each other out."""
        return f"raykeeper-{hashlib.sha256(self.key.encode()).hexdigest()[:8]}"

    def accepts(self, offered: str) -> bool:
        return any(hmac.compare_digest(_bytes(offered), _bytes(s)) for s in (self.token, self.key) if s)

    def knows_host(self, header: str) -> bool:
        """A page that points its own name at this server still sends that name. An address is safe."""
        match = _HOST.fullmatch(header)
        if match is None:
            return False
        name = (match[1] or match[2]).lower().rstrip(".")
        try:
            ipaddress.ip_address(name)
        except ValueError:
            return name == "localhost" or name in self.hosts
        return True


ACCESS = web.AppKey("access", AccessPolicy)


@web.middleware
async def guard(request: web.Request, handler: Handler) -> web.StreamResponse:
    access = request.app[ACCESS]
    host = request.headers.get("Host", "")
    if not access.knows_host(host):
        raise web.HTTPMisdirectedRequest(
            text=f"This server does not answer to {host!r}. If that is its name, start it with --allow-host."
        )
    if route := _OPEN.fullmatch(request.path):
        if route[1] == "authenticate":
            return _authenticate(request, access)
        return web.json_response({"authentication_mode": "token" if access.token else "disabled"})
    if access.token is None:
        return await handler(request)
    is_a_form = request.method == "POST" and request.content_type == "application/x-www-form-urlencoded"
    if is_a_form and "token" in (form := await request.post()):
        target = "/" if "token" in request.query else request.raw_path
        return _log_in(request, access, str(form["token"]).strip(), target)
    if request.method == "GET" and request.path == "/" and "token" in request.query:
        return _log_in(request, access, request.query["token"], "/")
    offered = _password(request) or offered_token(request.headers, request.cookies)
    if access.accepts(request.cookies.get(access.cookie, "")) or access.accepts(offered or ""):
        return await handler(request)
    if "text/html" in request.headers.get("Accept", ""):
        return _login_form(401)
    return _refusal(offered)


def _password(request: web.Request) -> str | None:
    """Ray's clients from before tokens can still send this, from their address or a netrc file."""
    scheme, _, credentials = request.headers.get("Authorization", "").partition(" ")
    try:
        return base64.b64decode(credentials).decode().partition(":")[2] if scheme.lower() == "basic" else None
    except ValueError:
        return None


def _authenticate(request: web.Request, access: AccessPolicy) -> web.Response:
    """What the token dialog of Ray's front end calls."""
    offered = offered_token(request.headers, {})
    if access.token is None or not access.accepts(offered or ""):
        return _refusal(offered)
    response = web.json_response({"status": "authenticated", "message": "Token is valid"})
    return _with_cookie(response, request, access)


def _log_in(request: web.Request, access: AccessPolicy, offered: str, target: str) -> web.Response:
    target = target if _LOCAL_PATH.fullmatch(target) else "/"
    if not access.accepts(offered):
        return _login_form(403)
    return _with_cookie(web.Response(status=303, headers={"Location": target}), request, access)


def _with_cookie(response: web.Response, request: web.Request, access: AccessPolicy) -> web.Response:
    # Lax lets a link from a chat open a log. Nothing here changes anything.
    response.set_cookie(
        access.cookie, access.key, max_age=_COOKIE_LIFE, httponly=True, samesite="Lax", secure=request.secure
    )
    return response


def _login_form(status: int) -> web.Response:
    hint = "That token is wrong. " if status == 403 else ""
    hint += "Open the link that <code>raykeeper serve</code> printed, or paste your Ray token."
    return notice("Log in", _FORM.format(hint=hint), status)


def _refusal(offered: str | None) -> web.Response:
    if offered is None:
        return web.Response(status=401, text=MISSING_TOKEN)
    return web.Response(status=403, text=WRONG_TOKEN)


def _bytes(text: str) -> bytes:
    return text.encode(errors="backslashreplace")
