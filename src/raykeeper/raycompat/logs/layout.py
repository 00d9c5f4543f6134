"""Where Ray puts its logs, and what their names say."""

from __future__ import annotations

import os
import re
from collections.abc import Iterable, Mapping
from datetime import datetime
from pathlib import Path
from typing import NamedTuple

LOGS = "logs"
GCS_LOG, DASHBOARD_LOG = "gcs_server.out", "dashboard.log"  # Only a head has these.
DEBUG_STATE = "debug_state.txt"  # The raylet rewrites it every 10 s.
EXIT_LOG = "ray_process_exit.log"  # The daemons that `ray start --block` found dead, on newer Ray.
SOCKETS = "sockets"
SPILLED_PREFIX = "ray_spilled_objects"
# Files that raykeeper adds to a log directory.
COMMAND_OUT = "raykeeper-command.out"
COMMAND_ERR = "raykeeper-command.err"
COMMAND_BACKUPS = 16
ROTATED_COMMAND_LOGS = [
    f"{name}.{rank}" for name in (COMMAND_OUT, COMMAND_ERR) for rank in range(1, COMMAND_BACKUPS + 1)
]
RAY_START_LOG = "raykeeper-ray-start.log"
EVENTS_LOG = "raykeeper-events-{host}.log"
STOPPED_BY_COMMAND = "command-stopped"  # Its event for a node that the command of `run` has stopped.
RUN_MARKER = ".raykeeper-run"  # In a session dir: the run's name, and how many of its clusters came before.
# In a temp dir: whoever started this Ray also records it.
SELF_RECORDED_MARKER = ".raykeeper-recorded"

SESSION_NAME = re.compile(r"session_(\d{4}-\d\d-\d\d_\d\d-\d\d-\d\d_\d{1,6})_\d{1,10}")
# Logs whose first lines hold the path of their session.
LOGS_THAT_NAME_THE_SESSION = ("raylet.out", "dashboard_agent.log", "dashboard.log", "monitor.log")
# A live raylet rewrites debug_state.txt every 10 s.
QUIET_MEANS_ENDED = 90.0

_ROTATED = re.compile(r"(.+\.(?:log|out|err|txt))\.([1-9]\d{0,3})", re.DOTALL)
# C++ components rotate x.log to x.1.log. Daemons are left out: there the number counts restarts.
_ROTATED_INSIDE = re.compile(
    r"(python-core-\w+-[0-9a-f]+_\d+|(?:export_)?events/event_\w+)\.([1-9]\d{0,3})(\.log)"
)
_REWRITTEN = re.compile(r"debug_state\w*\.txt")
_WORKER_OUTPUT = re.compile(r"worker-([0-9a-f]{40,56})(?:-([0-9a-f]{8}))?-(\d+)\.(?:out|err)")
_CORE_LOG = re.compile(r"\w+-core-(worker|driver)-([0-9a-f]{40,56})_(\d+)\.log")
_SUBMISSION = re.compile(r"(job-driver-|jobs/supervisor-)(.+)\.log", re.DOTALL)
_RUNTIME_ENV_SETUP = re.compile(r"runtime_env_setup-([0-9a-f]{8})\.log")
_DAEMON = re.compile(r"(raylet|gcs_server)(?:\.(\d+))?\.(?:out|err)")
_DASHBOARD_MODULE = re.compile(r"dashboard(?:_\w+Head)?(?:\.\d+)?\.log")
_OF_PROCESSES = (
    *(
        "worker-",
        "io-worker-",
        "python-core-",
        "java-core-",
        "cpp-core-",
        "job-driver-",
        "runtime_env_setup-",
    ),
    *("old/", "jobs/", "train/", "ray-data/", "serve/replica_"),
    *("events/event_CORE_WORKER_", "export_events/event_EXPORT_TASK_"),
)
_OTHER_OWN_LOGS = ("dashboard_agent.log", "log_monitor.log", RAY_START_LOG)
MARKERS = (b":job_id:", b":actor_name:", b":task_name:")  # Ray's own lines in a worker's output.
NO_JOB = "ffffffff"


class LogName(NamedTuple):
    """What a log's name says. `kind` is empty for a name that says nothing."""

    kind: str = ""
    worker: str = ""
    job: str = ""
    pid: str = ""
    submission: str = ""
    life: str = ""  # Which start of a daemon in this directory: "" for the first, then "1", "2".


def starter_of(session: str) -> str:
    """The pid of the process that began a session: `ray start`, or a driver whose `ray.init` did."""
    return session.rpartition("_")[2]


def default_temp_dir(environ: Mapping[str, str] = os.environ) -> Path:
    return Path(environ.get("RAY_TMPDIR") or environ.get("TMPDIR") or "/tmp", "ray")


def new_session_name() -> str:
    return f"session_{datetime.now():%Y-%m-%d_%H-%M-%S_%f}_{os.getpid()}"


def is_session_name(name: str) -> bool:
    return name.startswith("session_") and name != "session_latest"


def looks_like_log_dir(names: Iterable[str]) -> bool:
    return any(parse_log_name(logical_name(name)[0]).kind or name in _OTHER_OWN_LOGS for name in names)


def logical_name(path: str) -> tuple[str, int]:
    """The log that a file belongs to, and how many rotations old the file is."""
    path = path.removeprefix("old/")
    if inside := _ROTATED_INSIDE.fullmatch(path):
        return inside[1] + inside[3], int(inside[2])
    rotated = _ROTATED.fullmatch(path)
    return (rotated[1], int(rotated[2])) if rotated else (path, 0)


def rotated_path(name: str, rank: int) -> str:
    """Where Ray puts a log's file that is so many rotations old."""
    inside = f"{name.removesuffix('.log')}.{rank}.log"
    return inside if logical_name(inside) == (name, rank) else f"{name}.{rank}"


def is_dashboard_module_log(name: str) -> bool:
    """A module becomes a driver when a request needs that. In older Ray all share one process and log."""
    return _DASHBOARD_MODULE.fullmatch(name) is not None


def is_finished(path: str) -> bool:
    """Whether Ray writes no more to a file: it has been rotated, or its worker has died."""
    return path.startswith("old/") or logical_name(path)[1] > 0


def is_of_a_process(path: str) -> bool:
    """Whether Ray makes such a file for each worker, driver or job, so that there is no end to them."""
    return path.startswith(_OF_PROCESSES)


def is_rewritten_in_place(name: str) -> bool:
    return _REWRITTEN.fullmatch(name) is not None


def is_output(name: str) -> bool:
    """Whether a file holds what a process printed or logged, so that no part of it replaces another."""
    return name.endswith((".log", ".out", ".err"))


def parse_log_name(name: str) -> LogName:
    if match := _WORKER_OUTPUT.fullmatch(name):
        job = match[2] if match[2] and match[2] != NO_JOB else ""
        return LogName("worker-output", match[1], job, match[3])
    if "-core-" in name and (match := _CORE_LOG.fullmatch(name)):
        job = match[2][:8] if match[1] == "driver" else ""
        return LogName(f"core-{match[1]}", match[2], job, match[3])
    if name.startswith("events/"):
        return LogName()
    if match := _SUBMISSION.fullmatch(name):
        return LogName("driver-output" if match[1] == "job-driver-" else "supervisor", submission=match[2])
    if match := _RUNTIME_ENV_SETUP.fullmatch(name):
        return LogName("runtime-env-setup", job=match[1])
    if match := _DAEMON.fullmatch(name):
        return LogName(match[1], life=match[2] or "")
    if name in (COMMAND_OUT, COMMAND_ERR):
        return LogName("driver-output")
    return LogName("debug-state" if name == "debug_state.txt" else "")
