"""The checks of `doctor --peers`."""

from __future__ import annotations

import asyncio
from collections.abc import Mapping, Sequence
from pathlib import Path

import msgspec

from raykeeper.doctor.check import Check, failure, passed, unknown, warning
from raykeeper.doctor.runner import CheckGroup
from raykeeper.errors import RaykeeperError
from raykeeper.failover.election.decisions import listed
from raykeeper.failover.election.peer_state import PeersView
from raykeeper.failover.peers import Peering
from raykeeper.failover.plan import PeerOptions, find_server, make_peering, peer_names
from raykeeper.failover.proxy import tunnel
from raykeeper.failover.proxy.tunnel import PeerSetup
from raykeeper.raycompat.process.install import find_ray

SETUP, PORTS, VERSIONS = IDS = ("peer-setup", "peer-ports", "peer-versions")
_SECONDS = 1.2


def peers_group(peers: str, cluster: str, ray_words: Sequence[str], secret_file: Path | None) -> CheckGroup:
    request = PeerOptions(peer_names(peers), cluster, ray_words, secret_file)
    return CheckGroup("the peers", IDS, lambda: examine(request))


def examine(request: PeerOptions) -> list[Check]:
    try:
        peering = make_peering(request, find_ray())
        server = f" It would use {find_server()}." if peering.is_peer else ""
    except RaykeeperError as error:
        summary, _, fix = str(error).partition(". ")
        return [
            failure(SETUP, f"{summary}.", fix or "Check the network."),
            *(unknown(name, "Not checked.") for name in IDS[1:]),
        ]
    view, descriptions = asyncio.run(_gather(peering))
    role = "a peer" if peering.is_peer else "not among the peers, so only a worker"
    return [
        passed(SETUP, f"This machine, {peering.ip}, is {role}.{server}"),
        check_ports(peering, view, descriptions),
        check_versions(tunnel.describe(peering), view, descriptions),
    ]


async def _gather(peering: Peering) -> tuple[PeersView, dict[str, PeerSetup]]:
    from raykeeper.failover.election.peer_monitor import look_once

    async def ask(ip: str) -> PeerSetup | None:
        try:
            return await asyncio.wait_for(tunnel.description_of(peering, ip), _SECONDS)
        except (OSError, asyncio.TimeoutError, msgspec.MsgspecError):
            return None

    looking = asyncio.ensure_future(asyncio.to_thread(look_once, peering, _SECONDS))
    answers = await asyncio.gather(*map(ask, peering.peers))
    return await looking, {ip: one for ip, one in zip(peering.peers, answers, strict=True) if one}


def check_ports(peering: Peering, view: PeersView, descriptions: Mapping[str, PeerSetup]) -> Check:
    def where(absence: str) -> list[str]:
        return [
            f"{view.name(ip)}:{port}"
            for ip, peer in view.peers.items()
            for port, seen in ((peering.redis_port, peer.redis), (peering.sentinel_port, peer.sentinel))
            if seen == absence
        ]

    ports = f"TCP ports {peering.gcs_port} to {peering.tunnel_port}"
    if strangers := where("stranger"):
        fix = "Give every machine the same secret and --cluster, or if the port is taken, another --port."
        return failure(PORTS, f"Our credentials are refused at {', '.join(strangers)}.", fix)
    if silent := where("silent"):
        return failure(
            PORTS, f"No answer at {', '.join(silent)}.", f"Switch the machine on, or open {ports}."
        )
    closed = where("refused") + [
        f"{view.name(ip)}:{peering.tunnel_port}" for ip in view.peers if ip not in descriptions
    ]
    if closed:
        return warning(
            PORTS,
            f"Nothing listens at {', '.join(closed)}.",
            f"Run `raykeeper start --peers` there, and open {ports}.",
        )
    return passed(PORTS, f"Redis, Sentinel and the tunnel answer on {listed(view, view.peers)}.")


def check_versions(own: PeerSetup, view: PeersView, descriptions: Mapping[str, PeerSetup]) -> Check:
    def gist(one: PeerSetup) -> str:
        return f"Ray {one.ray}, Python {one.python} and the peers {','.join(one.peers)}"

    if odd := [
        f"{view.name(ip)} has {gist(one)}." for ip, one in descriptions.items() if gist(one) != gist(own)
    ]:
        fix = "Install the same Ray and Python everywhere, and give every machine the same --peers."
        return failure(VERSIONS, " ".join([f"This machine has {gist(own)}.", *odd]), fix)
    if unasked := [ip for ip in view.peers if ip not in descriptions]:
        return unknown(VERSIONS, f"Could not ask {listed(view, unasked)}.")
    return passed(VERSIONS, f"Every peer has {gist(own)}.")
