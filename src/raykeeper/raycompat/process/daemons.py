"""The processes that make up a node, and what their command lines say about it."""

from __future__ import annotations

import contextlib
import os
import re
import shutil
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path

from raykeeper.host.files import tail_of
from raykeeper.host.processes import all_processes, arguments_of
from raykeeper.raycompat.logs.labels import describe_log, nodes_in
from raykeeper.raycompat.logs.layout import LOGS, SPILLED_PREFIX, parse_log_name
from raykeeper.raycompat.logs.stop_requests import StopRequests, stop_requests_in
from raykeeper.raycompat.process.lifecycle import ADDRESS_FILE
from raykeeper.raycompat.process.running import running_daemons

GCS, RAYLET, DASHBOARD = "GCS", "raylet", "dashboard"
DASHBOARD_AGENT, RUNTIME_ENV_AGENT = "dashboard agent", "runtime env agent"
AGENTS = (DASHBOARD_AGENT, RUNTIME_ENV_AGENT)
# A node works without these.
HELPERS = (LOG_MONITOR, AUTOSCALER, CLIENT_SERVER) = ("log monitor", "autoscaler", "client server")

_PROGRAMS = {
    "/gcs_server": GCS,
    "/raylet/raylet": RAYLET,
    "/dashboard/dashboard.py": DASHBOARD,
    "/dashboard/agent.py": DASHBOARD_AGENT,
    "ray::DashboardAgent": DASHBOARD_AGENT,
    "/runtime_env/agent/main.py": RUNTIME_ENV_AGENT,
    "ray::RuntimeEnvAgent": RUNTIME_ENV_AGENT,
    "/log_monitor.py": LOG_MONITOR,
    "/monitor.py": AUTOSCALER,
    "ray.util.client.server": CLIENT_SERVER,
}
_LOG_TAIL = 64 << 10


def part_of(arguments: Sequence[str]) -> str | None:
    """Which part of a node a process is. Ask only about processes that are proven to be the node's."""
    programs = [word.strip() for word in arguments[:3] if not word.startswith("-")]
    part = next((part for end, part in _PROGRAMS.items() for word in programs if word.endswith(end)), None)
    # With the dashboard off, its process only reports usage, and may end.
    unwanted = part == DASHBOARD and not {"--disable-frontend", "--minimal"}.isdisjoint(arguments)
    return None if unwanted else part


def _options(arguments: Sequence[str]) -> dict[str, str]:
    pairs = (word[2:].partition("=") for word in arguments if word.startswith("--"))
    return {name.replace("_", "-"): value for name, _, value in pairs}


def session_dir_of(arguments: Sequence[str]) -> str | None:
    options = _options(arguments)
    return options.get("session-dir") or os.path.dirname(options.get("log-dir", "")) or None


@dataclass(frozen=True)
class Raylet:
    """A running raylet, as its command line describes it."""

    pid: int
    node_id: str
    ip: str
    gcs_address: str
    cluster_id: str
    session_dir: str
    sockets: tuple[str, ...]
    agent_ports: Mapping[str, int]  # 0 where the agent chooses.

    def agent_address(self, agent: str) -> tuple[str, int] | None:
        port = self.agent_ports.get(agent, 0)
        name = "dashboard_agent_listen" if agent == DASHBOARD_AGENT else "runtime_env_agent"
        with contextlib.suppress(OSError, ValueError):
            port = int(Path(self.session_dir, f"{name}_port_{self.node_id}").read_text())
        return (self.ip, port) if port > 0 else None

    def log(self) -> Path | None:
        return _log_of(self.session_dir, self.pid)

    def log_tail(self) -> str:
        if path := self.log():
            with contextlib.suppress(OSError), path.open("rb") as log:
                return tail_of(log.fileno(), _LOG_TAIL).decode(errors="replace")
        return ""

    def orders(self) -> StopRequests:
        """A drain can wait for days of work, so this reads the whole log."""
        if path := self.log():
            with contextlib.suppress(OSError), path.open("rb") as log:
                return stop_requests_in(log)
        return StopRequests()


def describe_raylet(pid: int, arguments: Sequence[str]) -> Raylet:
    options = _options(arguments)
    session_dir = session_dir_of(arguments) or ""
    node_id = options.get("node-id", "")
    if not node_id and (log := _log_of(session_dir, pid)):
        node_id = describe_log(log.name, _head_of(log))[0].get("node", "")
    listen = re.search(
        r"--listen-port=(\d+)", options.get("dashboard-agent-command", "") or options.get("agent-command", "")
    )
    return Raylet(
        pid=pid,
        node_id=node_id,
        ip=options.get("node-ip-address", ""),
        gcs_address=options.get("gcs-address", ""),
        cluster_id=options.get("cluster-id", ""),
        session_dir=session_dir,
        sockets=tuple(
            options[name] for name in ("raylet-socket-name", "store-socket-name") if name in options
        ),
        agent_ports={
            DASHBOARD_AGENT: int(listen[1]) if listen else 0,
            RUNTIME_ENV_AGENT: int(options.get("runtime-env-agent-port") or 0),
        },
    )


def dashboard_address(arguments: Sequence[str]) -> tuple[str, int]:
    options = _options(arguments)
    host = options.get("host", "")
    return {"0.0.0.0": "127.0.0.1", "": "127.0.0.1", "::": "::1"}.get(host, host), int(options.get("port", 0))


def agent_blamed_in(raylet_log: str) -> str | None:
    match = re.search(r"Ray agent failed, agent_name = (dashboard|runtime_env)_agent", raylet_log)
    return None if match is None else DASHBOARD_AGENT if match[1] == "dashboard" else RUNTIME_ENV_AGENT


def remove_leftovers(raylet: Raylet) -> None:
    """Remove what only this dead node used. Its logs stay."""
    session_dir = Path(raylet.session_dir)
    for socket in map(Path, raylet.sockets):
        with contextlib.suppress(OSError):
            if socket.is_socket():
                socket.unlink()
    if raylet.node_id:
        shutil.rmtree(session_dir / f"{SPILLED_PREFIX}_{raylet.node_id}", ignore_errors=True)


def remove_address_file(raylet: Raylet) -> None:
    """Remove the one that this dead node's `ray start` wrote, unless a Ray still runs in its temp dir."""
    temp_dir = Path(raylet.session_dir).parent
    if any(daemon.log_dir.parent.parent == temp_dir for daemon in running_daemons()):
        return
    address_file = temp_dir / ADDRESS_FILE
    with contextlib.suppress(OSError, ValueError):
        if address_file.is_file() and address_file.read_text().strip() == raylet.gcs_address:
            address_file.unlink()


def has_local_raylet(gcs_address: str) -> bool:
    """Whether any user's raylet on this host belongs to the head at that address."""
    raylets = (arguments_of(process.pid) for process in all_processes() if process.name == RAYLET)
    return any(_options(arguments).get("gcs-address") == gcs_address for arguments in raylets)


def _head_of(path: Path) -> bytes:
    with contextlib.suppress(OSError):
        if path.is_file():
            with path.open("rb") as log:
                return log.read(_LOG_TAIL)
    return b""


def _log_of(session_dir: str, pid: int) -> Path | None:
    """A directory has a raylet log for each start. The newest that this pid wrote is its own."""
    folder, logs = Path(session_dir, LOGS), []
    for log in (*folder.glob("raylet*.out"), *folder.glob("runtime_env_agent*.log")):
        ids, labels = describe_log(log.name, _head_of(log))
        logs.append((log.name, ids | labels))
    lives = [parse_log_name(name).life for name, labels in logs if labels.get("pid") == str(pid)]
    lives += [node["life"] for node in nodes_in(logs) if node.get("pid") == str(pid)]
    life = max(lives, key=lambda life: int(life or 0), default=None)
    return None if life is None else folder / (f"raylet.{life}.out" if life else "raylet.out")
