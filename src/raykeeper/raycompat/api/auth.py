"""Ray's auth token: whether one is wanted, where Ray finds it, and how a request carries it."""

from __future__ import annotations

import contextlib
import os
import secrets
from collections.abc import Mapping
from pathlib import Path

MODES = ("token", "disabled")
_TOKENS_SINCE, _ON_BY_DEFAULT_SINCE = (2, 52), (2, 61)
TOKEN_COOKIE = "ray-authentication-token"
TOKEN_HEADERS = ("Authorization", "X-Ray-Authorization")
# Ray's clients and front end know these by their status, 401 and 403.
MISSING_TOKEN = "Unauthorized: Missing authentication token"
WRONG_TOKEN = "Forbidden: Invalid authentication token"
_BEARER = "bearer "


def auth_mode(environ: Mapping[str, str], version: tuple[int, ...] | None) -> str | None:
    """What that version of Ray would use, which may be none of MODES. None if it takes a version to tell."""
    if version and version < _TOKENS_SINCE:
        return "disabled"
    default = version and ("token" if version >= _ON_BY_DEFAULT_SINCE else "disabled")
    return environ.get("RAY_AUTH_MODE", "").lower() or default or None


def token_file(environ: Mapping[str, str]) -> Path:
    return Path(environ.get("RAY_AUTH_TOKEN_PATH") or os.path.expanduser("~/.ray/auth_token"))


def find_token(environ: Mapping[str, str]) -> str | None:
    if environ.get("RAY_AUTH_MODE", "").lower() == "disabled":
        return None
    if token := environ.get("RAY_AUTH_TOKEN", "").strip():
        return token
    try:
        return token_file(environ).read_text().strip() or None
    except (OSError, ValueError):
        return None


def users_token_file(environ: Mapping[str, str]) -> Path | None:
    """The file that has the user's token. If they have none, it is made, as `ray.init()` makes it."""
    if environ.get("RAY_AUTH_MODE", "").lower() == "disabled" or environ.get("RAY_AUTH_TOKEN"):
        return None
    path = token_file(environ).absolute()
    with contextlib.suppress(OSError):
        path.parent.mkdir(exist_ok=True)
        with open(os.open(path, os.O_WRONLY | os.O_CREAT | os.O_EXCL, 0o600), "w") as file:
            file.write(secrets.token_hex(32))
    return path if find_token(environ) else None


def offered_token(headers: Mapping[str, str], cookies: Mapping[str, str]) -> str | None:
    """The token of a request, from the first place that has one. A header of another scheme gives ""."""
    for name in TOKEN_HEADERS:
        if value := headers.get(name):
            return value[len(_BEARER) :].strip() if value.lower().startswith(_BEARER) else ""
    return cookies.get(TOKEN_COOKIE) or None
