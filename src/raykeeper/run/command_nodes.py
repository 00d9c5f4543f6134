"""The Ray nodes that a command starts for itself: gives each its settings and a place in the run.

The requests come from `raycompat/shim/command_clusters.py`, one JSON line on each connection.
"""

from __future__ import annotations

import contextlib
import json
import math
import os
import socket
import struct
import threading
from collections.abc import Callable, Collection, Mapping
from dataclasses import dataclass
from pathlib import Path

import msgspec

from raykeeper.collect import run_names
from raykeeper.errors import RaykeeperError
from raykeeper.host import processes
from raykeeper.host.ports import PortClaim, taken_by_others
from raykeeper.host.processes import Process
from raykeeper.node.reported_nodes import ReportedNode, ReportedNodes
from raykeeper.raycompat import export_switch
from raykeeper.raycompat.logs.layout import LOGS, RUN_MARKER, default_temp_dir, new_session_name
from raykeeper.raycompat.process import environment, lifecycle
from raykeeper.raycompat.process.install import parse_version
from raykeeper.raycompat.process.options import StartOptions
from raykeeper.raycompat.process.ports import (
    DEFAULT_PORTS,
    ports_spoken_for,
    ports_to_choose,
    start_arguments,
)
from raykeeper.raycompat.process.recognition import is_ray_start
from raykeeper.raycompat.shim.command_clusters import ON_DEMAND
from raykeeper.run.launchers import is_below_a_launcher
from raykeeper.run.recording import RunRecording
from raykeeper.run.unshimmed import other_rays
from raykeeper.run.workspace import Workspace

_POLL_SECONDS = 0.1
_POLLS_TO_RESTORE = 2
# A command usually ends with its driver, and then its end is to be recorded before Ray's.
_ORPHAN_SECONDS = 0.3
_REQUEST_SECONDS = 5


class _Start(msgspec.Struct, tag="Start"):
    """A node is about to start. The reply has its number and its settings."""

    pid: int
    ends_with_its_starter: bool
    by_command: bool  # By `ray start`, and not by `ray.init()`.
    address: str | None  # None for a head.
    temp_dir: str | None
    system_config: list[str]  # The names alone.
    version: str
    environ: dict[str, str]
    ports: dict[str, int]  # Those that `ray start` listens on, by their fields in `RayParams`.


class _Daemon(msgspec.Struct, tag="Daemon"):
    node: int
    pid: int


class _Started(msgspec.Struct, tag="Started"):
    node: int
    session: str


class _Join(msgspec.Struct, tag="Join"):
    """A driver is about to connect. The reply has variables for it."""

    session: str


class _Stop(msgspec.Struct, tag="Stop"):
    """The command is about to stop a node, or all of them."""

    node: int | None = None


class _Leave(msgspec.Struct, tag="Leave"):
    """A process is exiting, and asks whether it may leave its node to us."""


class _Demand(msgspec.Struct, tag="Demand"):
    """A process has looked for a cluster in vain. The reply says how to start one, unless it is not to."""

    pid: int


_Request = _Start | _Daemon | _Started | _Join | _Stop | _Leave | _Demand


@dataclass(frozen=True)
class NodeOptions:
    """Fields of Ray's `RayParams`, and what else `run` decides for each node."""

    overrides: Mapping[str, object]
    defaults: Mapping[str, object]  # For what the command leaves open.
    keeps_temp_dir: bool  # `run` was told where, so the command has no say.
    ignored_signals: Collection[int]


class CommandNodes:
    """The keeper's end of the shim. `home` is the session dir that names the run, and has its output."""

    def __init__(
        self, workspace: Workspace, recording: RunRecording, options: NodeOptions, say: Callable[[str], None]
    ) -> None:
        self.home = workspace.temp_dir / new_session_name()
        self._workspace = workspace
        self._recording = recording
        self._options = options
        self._say = say
        self._clusters = 0
        self._demanded: PortClaim | None = None
        self._has_run_ray_start = False
        self._unshimmed: list[Path] = []
        self._moved: dict[int, int] = {}
        self._polls_without_files = 0
        self._serving, self._closed = threading.Lock(), threading.Event()
        try:
            self._token = workspace.token_file.read_text(errors="surrogateescape")
            self.home.mkdir()
            run_names.mark(self.home, self.home.name, 0)
            (self.home / LOGS).mkdir()
            run_names.mark(workspace.temp_dir, self.home.name, 0)
            self._listener = self._listen()
        except OSError as error:
            raise RaykeeperError(
                f"Cannot write in {workspace.root}: {error.strerror}. Name another place with --temp-dir."
            ) from error
        self.nodes = ReportedNodes(
            workspace.token_file, recording.last_look, workspace.adopt_socket_dirs, say
        )
        recording.hold(self.home)
        threading.Thread(target=self._serve, name="command-nodes", daemon=True).start()

    def take_in(self, gcs: Process, session: Path) -> None:
        """Record and clear up a cluster that the command has started with neither shim nor our temp dir."""
        with self._serving, contextlib.suppress(OSError):
            if self._workspace.root in session.parents or self.nodes.has(gcs) or self._closed.is_set():
                return
            if (session / RUN_MARKER).exists():
                return
            if run_names.withdraw_mark(self._workspace.temp_dir):
                run_names.mark(session, self.home.name, 0)
            self._workspace.adopt([session])
            self._recording.collector.follow(session)
            self._unshimmed.append(session)

    def stop(self, spare: Collection[Process], patience: float = math.inf) -> None:
        """End every Ray process that is left, but for the subtrees of `spare`."""
        self._closed.set()
        with self._serving:
            self._listener.close()
        self.nodes.stop(spare, patience)
        for session in self._unshimmed:
            # Left there, it would send the user's next `ray.init()` to a cluster that has gone.
            with contextlib.suppress(OSError):
                if (session.parent / "session_latest").samefile(session):
                    lifecycle.address_file_in(session.parent).unlink()

    def _listen(self) -> socket.socket:
        listener = socket.socket(socket.AF_UNIX)
        listener.bind(str(self._workspace.socket))
        listener.listen(socket.SOMAXCONN)
        listener.settimeout(_POLL_SECONDS)
        return listener

    def _restore_files(self) -> None:
        """Scripts begin with `rm -rf $RAY_TMPDIR`. That would fail if we put them back while it ran."""
        has_socket = self._workspace.socket.exists()
        is_whole = has_socket and self._workspace.temp_dir.exists() and self._workspace.token_file.exists()
        self._polls_without_files = 0 if is_whole else self._polls_without_files + 1
        if self._polls_without_files < _POLLS_TO_RESTORE or self._closed.is_set():
            return
        self._polls_without_files = 0
        self._workspace.restore(self._token)
        if not has_socket:
            old, self._listener = self._listener, self._listen()
            old.close()

    def _serve(self) -> None:
        while not self._closed.is_set():
            with self._serving, contextlib.suppress(OSError, msgspec.MsgspecError, RaykeeperError, KeyError):
                self.nodes.clear_up(_ORPHAN_SECONDS)
                with contextlib.suppress(OSError):
                    self._restore_files()
                with self._listener.accept()[0] as connection:
                    connection.settimeout(_REQUEST_SECONDS)
                    with connection.makefile("rb") as lines:
                        # Not msgspec's decoder, which refuses a path or a variable that is not UTF-8.
                        request = msgspec.convert(json.loads(lines.readline() or "null"), _Request)
                    reply = self._answer(request) if _is_within_reach(request, connection) else None
                    connection.sendall(json.dumps(reply).encode() + b"\n")

    def _answer(self, request: _Request) -> object:
        nodes = self.nodes.by_number
        match request:
            case _Start():
                return self._place(request)
            case _Daemon(node, pid):
                self.nodes.add_daemon(node, pid)
            case _Started(node, session):
                nodes[node].session = Path(session)
            case _Join(session):
                return export_switch.driver_variables(Path(session))
            case _Stop(node):
                self.nodes.note_stop(nodes.values() if node is None else [nodes[node]])
            case _Demand(pid):
                return self._how_to_start(pid)
        return True

    def _place(self, request: _Start) -> dict[str, object]:
        self.nodes.clear_up(0)
        node = ReportedNode(processes.observe(request.pid) if request.ends_with_its_starter else None)
        overrides: dict[str, object] = {}
        defaults: dict[str, object] = {}
        if request.address is None:
            overrides, defaults = (
                {**self._options.overrides, **self._session(request)},
                {**self._options.defaults},
            )
            if request.environ.get("CUDA_VISIBLE_DEVICES") != os.environ.get("CUDA_VISIBLE_DEVICES"):
                defaults.pop("num_gpus", None)
        if request.by_command:
            self._has_run_ray_start |= ON_DEMAND not in request.environ
            overrides = self._move_ports(request.ports, node) | overrides
        elif request.address is None:
            # `ray.init()` has no argument for this port, and a second cluster on the host could run no jobs.
            node.ports = PortClaim(1)
            overrides["dashboard_agent_listen_port"] = node.ports.ports[0]
        config = self._options.overrides.get("_system_config")
        names = [*request.system_config, *(config if isinstance(config, dict) else ())]
        words = [f"--system-config={json.dumps(dict.fromkeys(names))}", f"--address={request.address or ''}"]
        variables = export_switch.switch_variables(
            StartOptions(tuple(words)), request.environ, lambda: parse_version(request.version)
        )
        if "RAY_OVERRIDE_LABELS" not in request.environ and (
            labels := variables.pop("RAY_OVERRIDE_LABELS", "")
        ):
            given = overrides.get("labels")  # Of the variable, Ray would print a line.
            overrides["labels"] = {**(given if isinstance(given, dict) else {}), **json.loads(labels)}
        return {
            "node": self.nodes.add(node),
            "overrides": overrides,
            "defaults": defaults,
            "environ": variables,
            "ignored_signals": list(self._options.ignored_signals),
        }

    def _move_ports(self, wanted: Mapping[str, int], node: ReportedNode) -> dict[str, object]:
        """Bare, the script's `ray stop` would have freed the default ports that another Ray holds."""
        ours = [process.pid for process in processes.descendants()]
        taken = taken_by_others([port for port in wanted.values() if port in DEFAULT_PORTS], ours)
        if not taken or not other_rays():
            return {}
        node.ports = PortClaim(len(taken), avoid=ports_spoken_for(StartOptions(), os.environ))
        moved = dict(zip(taken, node.ports.ports, strict=True))
        if not self._moved and not self.nodes.by_number:
            # Whatever we cannot lead to the new ports, such as curl, must be refused at the old ones.
            self._token = self._workspace.set_token()
        self._moved |= moved
        Path(f"{self._workspace.socket}.ports").write_text(json.dumps(self._moved))
        places = ", ".join(f"{new} for {old}" for old, new in sorted(moved.items()))
        self._say(f"Another Ray has the usual ports, so the command's Ray uses {places}.")
        return {name: moved[port] for name, port in wanted.items() if port in moved}

    def _session(self, request: _Start) -> dict[str, object]:
        """Make a new cluster's session dir, and say how Ray is to find it."""
        ours = self._workspace.temp_dir
        is_forced = self._options.keeps_temp_dir and not request.by_command
        temp_dir = ours if is_forced else Path(request.temp_dir or default_temp_dir(request.environ))
        if lifecycle.keeps_its_session(request.environ, request.system_config):
            return {"temp_dir": str(temp_dir)}
        is_first = run_names.withdraw_mark(ours)
        session = self.home if is_first and temp_dir == ours else temp_dir / new_session_name()
        if session != self.home:
            self._clusters += not is_first
            session.mkdir(parents=True)
            run_names.mark(session, self.home.name, self._clusters)
        if temp_dir != ours:
            self._workspace.adopt([session])
        self._recording.collector.follow(session)
        return {"temp_dir": str(temp_dir), "session_name": session.name}

    def _how_to_start(self, pid: int) -> dict[str, object] | None:
        """A command that runs `ray start` itself is asking whether to, or waiting for that or for its end."""
        asker = processes.observe(pid)
        is_starting = any(is_ray_start(processes.arguments_of(one.pid)) for one in processes.descendants())
        if self._has_run_ray_start or is_starting or asker is None or self.nodes.has(asker):
            return None
        if is_below_a_launcher(asker):
            return None
        self._say("The command looks for a Ray cluster and has none, so one is started for it.")
        names = ports_to_choose(StartOptions(), os.environ)
        self._demanded = PortClaim(len(names))
        ports = dict(zip(names, self._demanded.ports, strict=True))
        return {
            "arguments": start_arguments(StartOptions(), str(self._workspace.temp_dir), ports),
            "environ": environment.head_environment({ON_DEMAND: "1"}, ports),
            "address_file": str(lifecycle.address_file_in(self._workspace.temp_dir)),
        }


def _is_within_reach(request: _Request, connection: socket.socket) -> bool:
    """We can end only our descendants, by pids that mean the same here. Others run Ray as without us."""
    if not isinstance(request, _Start | _Demand):
        return True
    pid = struct.unpack_from("i", connection.getsockopt(socket.SOL_SOCKET, socket.SO_PEERCRED, 12))[0]
    return pid == request.pid and any(process.pid == pid for process in processes.descendants())
