"""The commit of a git work tree, and whether it has been changed."""

from __future__ import annotations

import contextlib
import hashlib
import os
import re
import subprocess
from collections.abc import Callable

_PATIENCE = 10.0
_SAFE = ("--no-optional-locks", "-c", "core.fsmonitor=false")
_PLAIN_DIFF = ("diff", "--no-ext-diff", "--no-textconv", "--full-index", "--no-color", "HEAD")
# `run` and `start` reap every child, so a status is no guide. Git's last word is.
_SCRIPT = 'git "$@" && echo done'


def commit_in(folder: str) -> str | None:
    """Git refuses a repository of another user's, whose settings could run programs."""
    said = _git(folder, lambda text: text.decode(errors="replace").strip(), "rev-parse", "--verify", "HEAD")
    return said if said and re.fullmatch("[0-9a-f]{40,64}", said) else None


def changes_in(folder: str) -> str | None:
    """A digest of the changes to tracked files. Empty if there are none."""
    return _git(folder, lambda text: hashlib.sha256(text).hexdigest()[:12] if text else "", *_PLAIN_DIFF)


def _git(folder: str, reduce: Callable[[bytes], str], *words: str) -> str | None:
    with contextlib.suppress(OSError, subprocess.TimeoutExpired):
        said = subprocess.run(
            ["/bin/sh", "-c", _SCRIPT, "sh", *_SAFE, "-C", folder, *words],
            env={name: value for name, value in os.environ.items() if not name.startswith("GIT_")},
            stdin=subprocess.DEVNULL,
            stdout=subprocess.PIPE,
            stderr=subprocess.DEVNULL,
            timeout=_PATIENCE,
        ).stdout
        if said.endswith(b"done\n"):
            return reduce(said.removesuffix(b"done\n"))
    return None
