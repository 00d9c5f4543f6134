"""What a test needs from the host. Its absence skips the test, except in CI, where a skip would hide it."""

from __future__ import annotations

import os
import shutil
from pathlib import Path

PROJECT = Path(__file__).resolve().parents[2]


class Unavailable(Exception):
    """The host lacks something. `tests/conftest.py` turns this into a skip; benchmarks can catch it."""


def in_ci() -> bool:
    return os.environ.get("CI", "").lower() in {"true", "1"}


def installed_tool_folders() -> list[str]:
    """Where `make test-system` has put programs."""
    return sorted(str(folder) for folder in PROJECT.glob(".tools/*/bin"))


def find_tool(name: str) -> str | None:
    folders = [*installed_tool_folders(), *os.get_exec_path(), "/usr/sbin", "/sbin"]
    return shutil.which(name, path=os.pathsep.join(folders))


def require_tool(name: str) -> str:
    """Return the path of the program `name`."""
    path = find_tool(name)
    if path is None:
        raise Unavailable(f"{name} is not installed; `make test-system` installs it")
    return path


def require_root() -> None:
    if os.geteuid() != 0:
        raise Unavailable("making test machines or acting as another user needs root")


def libraries() -> str:
    """The folder with torch, and with what Ray's libraries need."""
    if not ((folder := PROJECT / ".tools/verdicts/libraries") / "torch").exists():
        raise Unavailable("torch is not installed. Run `make .tools/verdicts/libraries`.")
    return str(folder.resolve())
