"""What `start --peers` settles, or refuses, before any process starts."""

from __future__ import annotations

import dataclasses
import importlib.util
import ipaddress
import json
import os
import re
import shutil
import socket
import subprocess
import threading
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path

from raykeeper.archive.stores.permissions import explain_denial
from raykeeper.errors import RaykeeperError, UsageError
from raykeeper.failover.peers import PORTS_USED, Peering, key_from
from raykeeper.node.plan import NodePlan, make_plan
from raykeeper.raycompat import failover as ray
from raykeeper.raycompat.api.auth import find_token
from raykeeper.raycompat.logs.layout import default_temp_dir
from raykeeper.raycompat.process.install import find_ray, ray_version
from raykeeper.raycompat.process.options import StartOptions, worker_words
from raykeeper.raycompat.process.ports import DEFAULT_GCS_PORT, dashboard_endpoint

_SERVERS = ("valkey-server", "redis-server")
_VERSION_SECONDS = 30.0
_OLDEST_SERVER = (6, 2)
_SHORTEST_SECRET = 16
_INSTALL = "Run `apt-get install redis-server`, or without root `conda install -c conda-forge valkey-server`."
_NOT_WITH_PEERS = {
    "--head": "the peers choose their head",
    "--address": "every machine finds the head by itself",
    "--redis-password": "raykeeper runs a Redis of its own",
}

_MOST_PEERS = 9


@dataclass(frozen=True)
class PeerOptions:
    """What the user gave to `start --peers`."""

    names: Sequence[str]
    cluster: str
    ray_words: Sequence[str] = ()
    secret_file: Path | None = None
    state_dir: Path | None = None
    down_after: float = 2.0
    warm_standby: bool = True
    is_named: bool = False


@dataclass(frozen=True)
class PeerPlan:
    """All that one machine runs under `--peers`: its worker, and on a peer its head and Redis."""

    peering: Peering
    worker: NodePlan
    head: NodePlan | None = None  # None on a machine that is only a worker.
    server: str = ""
    state_dir: Path = Path()
    is_warm: bool = False


def make_peering(request: PeerOptions, ray_program: Path | None) -> Peering:
    options = StartOptions(tuple(request.ray_words))
    given = options.given()
    for name in given.keys() & _NOT_WITH_PEERS.keys():
        raise UsageError(f"Leave {name} out: with --peers, {_NOT_WITH_PEERS[name]}.")
    port = given.get("--port", str(DEFAULT_GCS_PORT))
    if not port.isdecimal() or not 0 < int(port) <= (1 << 16) - PORTS_USED:
        raise UsageError(
            f"With --peers, --port is the first of {PORTS_USED} fixed ports, and cannot be {port}."
        )
    if importlib.util.find_spec("redis") is None:
        raise RaykeeperError("--peers needs the Python package redis. Run `pip install 'redis>=5'`.")
    key = key_from(read_secret(request.secret_file, os.environ), request.cluster)
    peers, ip = resolve(request.names, given.get("--node-ip-address"))
    return Peering(
        cluster=request.cluster,
        peers=peers,
        ip=ip,
        port=int(port),
        key=key,
        down_after=request.down_after,
        dashboard=dashboard_endpoint(StartOptions(("--head", *options.words))),
        ray_version=".".join(map(str, (ray_program and ray_version(ray_program)) or ())),
    )


def plan_when_resolved(
    request: PeerOptions, stop: threading.Event, say: Callable[[str], None]
) -> PeerPlan | None:
    """None if told to stop first."""
    said = ""
    while True:
        try:
            return make_peer_plan(request)
        except UnresolvedPeerError as error:
            if said != (said := f"{error} Waiting for it."):
                say(said)
        if stop.wait(1):
            return None


def make_peer_plan(request: PeerOptions) -> PeerPlan:
    if os.environ.get("RAY_REDIS_ADDRESS"):
        raise UsageError("Unset RAY_REDIS_ADDRESS: with --peers, raykeeper runs a Redis of its own.")
    program = find_ray()
    peering, options = make_peering(request, program), StartOptions(tuple(request.ray_words))
    temp_dir = options.given().get("--temp-dir") or str(default_temp_dir())
    here = f"--node-ip-address={peering.ip}"
    # A worker that is given no temp dir takes its head's.
    joining = (f"--address={peering.address}", here, f"--temp-dir={temp_dir}", *worker_words(options))
    settings = ray.node_environment(os.environ, peering.ip)
    worker = make_plan(joining, cluster=request.cluster, state_dir=None).with_environment(settings)
    if not peering.is_peer:
        return PeerPlan(peering, worker)
    words = ray.head_words(
        options,
        port=peering.gcs_port,
        dashboard_port=peering.gateway_port,
        agent_port=peering.head_agent_port,
        temp_dir=f"{temp_dir.rstrip('/')}-head",
    )
    head = make_plan((*words, here), cluster=request.cluster, state_dir=None)
    hidden = ray.hidden_head_environment(head.environment, f"{peering.ip}:{peering.gcs_port}")
    head = head.with_environment(settings | hidden | ray.storage_environment(peering.door_port))
    head = dataclasses.replace(head, cluster_address=peering.address)
    if peering.dashboard:
        host, port = peering.dashboard
        selector = ray.selector_avoiding(peering.ip, ray_version(program))
        head = dataclasses.replace(
            head,
            is_named=request.is_named,
            gateway=True,
            gateway_address=f"{'127.0.0.1' if host in ('0.0.0.0', '::') else host}:{port}",
            gateway_options=(f"--place-jobs={json.dumps(selector)}",) if selector else (),
        )
    is_warm = request.warm_standby and ray.can_stand_by(program)
    return PeerPlan(peering, worker, head, find_server(), _prepare_state_dir(request, peering.ip), is_warm)


def read_secret(file: Path | None, environ: Mapping[str, str]) -> str:
    if file is None:
        secret = find_token({**environ, "RAY_AUTH_MODE": "token"})  # It serves even with Ray's auth off.
    elif file.stat().st_mode & 0o077:
        raise RaykeeperError(f"Other users can read the secret in {file}. Run `chmod 600` on it.")
    else:
        secret = file.read_text(errors="replace").strip()
    if not secret or len(secret) < _SHORTEST_SECRET:
        raise RaykeeperError(
            f"--peers needs a secret of at least {_SHORTEST_SECRET} characters, the same on every machine. "
            "Make one with `mkdir -p ~/.ray; (umask 077; openssl rand -hex 32 > ~/.ray/auth_token)` and copy "
            "it to the others. RAY_AUTH_TOKEN and --secret-file do too."
        )
    return secret


def find_server() -> str:
    found = next(filter(None, map(shutil.which, _SERVERS)), None)
    if found is None:
        raise RaykeeperError(
            f"A peer needs Redis or Valkey, and PATH has no {' or '.join(_SERVERS)}. {_INSTALL}"
        )
    try:
        said = subprocess.run(
            [found, "--version"], capture_output=True, text=True, errors="replace", timeout=_VERSION_SECONDS
        ).stdout
    except subprocess.TimeoutExpired:
        raise RaykeeperError(
            f"`{found} --version` did not answer in {_VERSION_SECONDS:g} s. "
            "Try it yourself, or put another Redis first on PATH."
        ) from None
    except OSError as error:
        raise RaykeeperError(f"Cannot run {found}: {error.strerror}. {_INSTALL}") from None
    version = re.search(r"v=(\d+)\.(\d+)", said)
    if not version or (int(version[1]), int(version[2])) < _OLDEST_SERVER:
        raise RaykeeperError(
            f"A peer needs Redis 6.2 or later, or Valkey, and {found} is neither. {_INSTALL}"
        )
    return os.path.abspath(found)


def _prepare_state_dir(request: PeerOptions, ip: str) -> Path:
    home = Path(os.environ.get("XDG_STATE_HOME") or os.path.expanduser("~/.local/state"), "raykeeper")
    # Peers may share a home, and must not share their state.
    path = (request.state_dir or home).absolute() / f"{request.cluster}-{ip}"
    try:
        path.mkdir(mode=0o700, parents=True, exist_ok=True)
        path.chmod(0o700)
    except PermissionError:
        raise RaykeeperError(explain_denial("write to", path, "--state-dir")) from None
    return path


class UnresolvedPeerError(RaykeeperError):
    """A name in --peers that has no address. That may pass: a container has no name until it has started."""


def peer_names(text: str) -> list[str]:
    names = list(dict.fromkeys(filter(None, map(str.strip, text.split(",")))))
    if bad := [name for name in names if not re.fullmatch(r"\w[\w.-]*", name, re.ASCII)]:
        raise UsageError(
            f"--peers takes host names or IPv4 addresses, not {bad[0]!r}. Ports follow from --port."
        )
    if len(names) < 3:
        raise UsageError(
            f"--peers needs at least three machines, not {len(names)}. Of two, neither can tell whether the "
            "other has died or is only cut off, so both could become the head. Add a third, however small, "
            "or use --head --state-dir to restart one head in place."
        )
    if len(names) > _MOST_PEERS:
        raise UsageError(
            f"--peers takes at most {_MOST_PEERS}. Further machines run the same line, as workers."
        )
    return names


def resolve(names: Sequence[str], own: str | None) -> tuple[dict[str, str], str]:
    """The peers' names by address, and this machine's address. `own` is the user's --node-ip-address."""
    found = {name: _address_of(name) for name in names}
    remote = [ip for ip in found.values() if not ipaddress.ip_address(ip).is_loopback]
    if not remote:
        raise UsageError("--peers names only this machine's loopback. Name three different machines.")
    # Debian maps a machine's own name to 127.0.1.1.
    peers = {ip if ip in remote else own or _source_towards(remote[0]): name for name, ip in found.items()}
    if len(peers) < len(names):
        raise UsageError(
            f"Some of --peers are one machine: {', '.join(f'{n} is {a}' for n, a in found.items())}."
        )
    here = own or next(filter(_is_local, peers), None) or _source_towards(remote[0])
    return dict(sorted(peers.items(), key=lambda peer: ipaddress.ip_address(peer[0]))), here


def _address_of(name: str) -> str:
    try:
        return socket.gethostbyname(name)
    except (OSError, UnicodeError):
        raise UnresolvedPeerError(
            f"The peer {name} has no IPv4 address. Check the name, or use its address."
        ) from None


def _is_local(ip: str) -> bool:
    try:
        return _source_towards(ip) == ip
    except UnresolvedPeerError:
        return False


def _source_towards(ip: str) -> str:
    with socket.socket(type=socket.SOCK_DGRAM) as probe:
        try:
            probe.connect((ip, 9))  # This sends nothing.
        except OSError:
            raise UnresolvedPeerError(f"This machine has no route to the peer {ip}.") from None
        return str(probe.getsockname()[0])
