"""Where Ray finds its auth token."""

from __future__ import annotations

import os
from collections.abc import Mapping
from pathlib import Path


def find_token(environ: Mapping[str, str]) -> str | None:
    if environ.get("RAY_AUTH_MODE", "").lower() == "disabled":
        return None
    if token := environ.get("RAY_AUTH_TOKEN", "").strip():
        return token
    path = environ.get("RAY_AUTH_TOKEN_PATH") or os.path.expanduser("~/.ray/auth_token")
    try:
        return Path(path).read_text().strip() or None
    except (OSError, ValueError):
        return None
