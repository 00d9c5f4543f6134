"""Telling Ray's processes from their look-alikes, and a node that starts from one that runs."""

from __future__ import annotations

import os
import re
from collections.abc import Iterable, Mapping, Sequence
from pathlib import Path

from raykeeper.raycompat.logs.layout import LOGS, SESSION_NAME, default_temp_dir
from raykeeper.raycompat.process.options import StartOptions

GCS_PROGRAM, RAYLET_PROGRAM = "gcs_server", "raylet"
_TITLES = ("ray::", "ray-dashboard-")
_SCRIPT = re.compile(
    r".*/ray/(?:dashboard/(?:dashboard|agent)|autoscaler/(?:_private|v2)/monitor"
    r"|_private/(?:log_monitor|runtime_env/agent/main|workers/(?:default|setup)_worker))\.py"
    r"|ray\.util\.client\.server"
)
_RAY_START_COMMAND = re.compile(
    r"""(?mx) ^(?![ \t]*(?:echo|printf)[^|&;\n]*$) (?:[^#"'\n]|"[^"\n]*"|'[^'\n]*')*?
    (?: \bray\s+start\b | "?\$\{?RAY\w*\}?"?\s+start\b  # In a shell.
      | ["']ray["'],\s*["']start["'] | (?<!print)\(f?["']ray\ start\b  # In Python.
      | ["']start["'],\s*f?["']--(?:head|address)\b | \w\ start\ (?:-\S+\ )*--head\b  # Through a helper.
      | \bwhile\s+ray\s+(?:status|health-check)\b )  # It waits for Ray to go, so as to start its own.
    """
)
_IN_LOGS = re.compile(rf"(/(?:.*/)?{SESSION_NAME.pattern})/{LOGS}/.+", re.DOTALL)


def is_daemon_program(executable: str) -> bool:
    return executable.endswith((f"/ray/gcs/{GCS_PROGRAM}", f"/ray/raylet/{RAYLET_PROGRAM}"))


def looks_like_ray(arguments: Sequence[str]) -> bool:
    """Whether it is called as Ray's Python processes are. That alone proves nothing."""
    return any(word.startswith(_TITLES) for word in arguments[:1]) or (
        any(os.path.basename(word).lower().startswith("python") for word in arguments[:1])
        and any(_SCRIPT.fullmatch(word) for word in arguments[1:3])
    )


def session_logged_to(written: Iterable[str]) -> Path | None:
    """The one session whose logs are among the files that a process writes to."""
    sessions = {match[1] for match in map(_IN_LOGS.fullmatch, written) if match}
    return Path(sessions.pop()) if len(sessions) == 1 else None


def gcs_address_of(arguments: Sequence[str]) -> str:
    """From the command line of a raylet, or of a GCS that was told its port."""
    options = StartOptions(tuple(arguments)).given()
    ip, port = options.get("--node-ip-address", ""), options.get("--gcs_server_port", "")
    own = f"[{ip}]:{port}" if ":" in ip else f"{ip}:{port}"
    given = options.get("--gcs-address") or options.get("--gcs_address")  # A hidden head's.
    return given or (own if ip and port not in ("", "0") else "")


def is_head_raylet(arguments: Sequence[str]) -> bool:
    return "--head" in arguments


def is_ray_start(arguments: Sequence[str]) -> bool:
    for at, word in enumerate(arguments[:4]):
        if os.path.basename(word) == "ray" or word == "ray.scripts.scripts":
            return "start" in arguments[at + 1 : at + 4]
    return False


def has_ray_start(script: str) -> bool:
    """Whether it has that command, outside comments and messages."""
    return bool(_RAY_START_COMMAND.search(script))


def ray_stop_arguments(arguments: Sequence[str]) -> list[str] | None:
    """If this is the Python of a `ray stop`: the same command, without the interpreter's options."""
    if not arguments or not os.path.basename(arguments[0]).startswith("python"):
        return None
    for at, word in enumerate(arguments[:4]):
        is_ray = word.endswith("/ray") or word == "ray.scripts.scripts"
        if is_ray and "stop" in arguments[at + 1 : at + 4] and "job" not in arguments:
            return [arguments[0], "-m", "ray.scripts.scripts", *arguments[at + 1 :]]
    return None


def stays_after_start(arguments: Sequence[str]) -> bool:
    return "--block" in arguments


def temp_dir_of_start(arguments: Sequence[str], environ: Mapping[str, str]) -> Path:
    """Where `ray start` will work. A worker that names no place may follow its head's instead."""
    return Path(StartOptions(tuple(arguments)).given().get("--temp-dir") or default_temp_dir(environ))
