"""The process that gives a machine one address for the head, wherever that is. It outlives its supervisor.

On a peer it is also the GCS's only way to Redis. That keeps the password off Ray's command lines, lets
a write wait for the replicas, and means that a head cannot outlive both this process and its supervisor.
"""

from __future__ import annotations

import asyncio
import contextlib
import importlib
import os
import re
import socket
import sys
import threading
import time
from collections.abc import Callable
from functools import partial
from pathlib import Path

import redis

from raykeeper.failover.election import decisions
from raykeeper.failover.election.fence import HeadFence
from raykeeper.failover.election.lease import PrimaryLease
from raykeeper.failover.election.peer_monitor import CLUSTER_ID, LONGEST_ROUND, PeerMonitor, redis_of
from raykeeper.failover.peers import FIXED_HOST, Peering, load_peering
from raykeeper.failover.proxy import tunnel
from raykeeper.failover.proxy.redis_proxy import RedisProxy, ReplicaQuorum
from raykeeper.failover.proxy.tcp_relay import TcpRelay, connect, peek, receive, send
from raykeeper.failover.redis.configs import GCS
from raykeeper.host.files import raise_open_file_limit
from raykeeper.host.ports import user_of_caller
from raykeeper.host.tcp_probe import Deadline, probe
from raykeeper.node.health.probes import TRANSFER_MARK
from raykeeper.raycompat.api.gcs import Gcs, GcsError

_TICK, _KNOCK = 0.25, 0.03
_MOST_FILES = 65536
_LONGEST_TURN = 10.0
_RENEW_AHEAD = 1.0
_LOG_TAIL = re.compile(rb"(?is)GET /api/jobs/[^/?\s]+/logs/tail HTTP/1\.1\r\n.*\bupgrade: *websocket")


class Forwarder:
    """Listens on a machine's fixed ports, and relays each connection to the elected head."""

    def __init__(self, peering: Peering, head_slot: Path | None) -> None:
        self._peering = peering
        self._head_slot = head_slot
        self._fence = HeadFence(peering, head_slot) if head_slot else None
        self._elected: str | None = None
        self._checked: str | None = None  # The same, once its GCS has shown the cluster's id.
        self._is_deposed = True
        self._complaint = ""
        self._turned_at: dict[str, float] = {}  # For each thread's loop.
        # The second is for drivers that are given a machine's name, or `localhost`, which Ray turns into it.
        hosts = dict.fromkeys((FIXED_HOST, peering.ip))
        self._to_the_head = [TcpRelay(_listen(host, peering.port), self._reach_gcs) for host in hosts]
        if peering.dashboard:
            self._to_the_head.append(TcpRelay(_listen(*peering.dashboard), self._reach_dashboard))
        self._lease = PrimaryLease(peering, LONGEST_ROUND)
        self._as_a_peer: list[RedisProxy | TcpRelay] = []
        if peering.is_peer:
            door = _listen("127.0.0.1", peering.door_port)
            replicas = ReplicaQuorum(len(peering.peers), lambda: self._lease.holds(time.monotonic()))
            self._as_a_peer = [
                RedisProxy(door, self._admits, self._log_in, replicas, self._mark_transfer),
                TcpRelay(_listen(peering.ip, peering.tunnel_port), partial(tunnel.admit, peering)),
            ]

    async def run(self) -> None:
        loop = asyncio.get_running_loop()
        ended = loop.create_future()

        def guarded(work: Callable[[asyncio.AbstractEventLoop], None]) -> None:
            try:
                work(loop)
            except BaseException as error:
                loop.call_soon_threadsafe(ended.set_exception, error)

        for work in (self._follow_elections, self._check_heads):
            threading.Thread(target=guarded, args=(work,), daemon=True).start()
        await asyncio.start_unix_server(self._answer_probe, self._peering.probe_socket)
        await asyncio.gather(ended, *(one.serve() for one in [*self._as_a_peer, *self._to_the_head]))

    def _answer_probe(self, _: asyncio.StreamReader, writer: asyncio.StreamWriter) -> None:
        if all(time.monotonic() - at < _LONGEST_TURN for at in self._turned_at.copy().values()):
            writer.write(b"+")
        writer.close()

    def _follow_elections(self, loop: asyncio.AbstractEventLoop) -> None:
        monitor = PeerMonitor(self._peering)
        while True:
            self._turned_at["elections"] = time.monotonic()
            monitor.changed.wait(min(_TICK, self._peering.down_after / 8))
            monitor.changed.clear()
            view = monitor.view()
            if view.elected and view.elected.primary != self._elected:
                self._elected, self._checked = view.elected.primary, None
                for relay in self._to_the_head:
                    loop.call_soon_threadsafe(relay.cut_all)
            if self._fence:
                self._lease.renew(view, now := time.monotonic())
                if self._elected == self._peering.ip and not self._lease.holds(now + _RENEW_AHEAD):
                    monitor.be_alert()
                mandate = decisions.mandate(view, self._peering.ip)
                self._is_deposed = mandate.verdict == "revoke"
                if self._fence.turn(mandate, view):
                    loop.call_soon_threadsafe(self._as_a_peer[0].cut_all)

    def _check_heads(self, _: asyncio.AbstractEventLoop) -> None:
        """A raylet that reaches a GCS of another cluster, or an empty one, ends itself."""
        Gcs("", {})  # Imports gRPC, which should not happen during a failover.
        while True:
            self._turned_at["heads"] = time.monotonic()
            ip = self._elected
            if ip and ip != self._checked and self._is_the_clusters(ip):
                self._checked = ip
            time.sleep(_KNOCK if ip != self._checked else _TICK / 5)

    def _is_the_clusters(self, ip: str) -> bool:
        peering = self._peering
        if probe(ip, peering.gcs_port, Deadline.after(0.5)) != "open":
            return False
        try:
            with contextlib.closing(Gcs(f"{ip}:{peering.gcs_port}", os.environ, 1)) as gcs:
                shown = gcs.cluster_id()
            with contextlib.closing(redis_of(peering, ip)) as store:
                if (known := store.call("GET", CLUSTER_ID)) is None:
                    _, known = store.together(("SETNX", CLUSTER_ID, shown), ("GET", CLUSTER_ID))
        except (OSError, GcsError, redis.RedisError):
            return False
        if known != shown and self._complaint != shown:
            self._complaint = shown
            print(
                f"The GCS on {peering.name_of(ip)} is of cluster {shown}, not {known}. Not using it.",
                flush=True,
            )
        return bool(known == shown)

    async def _reach_gcs(self, _: socket.socket) -> socket.socket:
        """Callers are held until there is a head."""
        while True:
            ip = self._checked
            if ip is None or ip != self._elected:
                await asyncio.sleep(_KNOCK)
                continue
            try:
                far = await connect(ip, self._peering.gcs_port)
            except OSError:
                self._checked = None  # Whatever listens there next has to show its id again.
                continue
            if ip == self._elected:
                return far
            far.close()

    async def _reach_dashboard(self, near: socket.socket) -> socket.socket | None:
        if await takes_log_tail(near):
            return None
        return await tunnel.enter(self._peering, self._elected, tunnel.DASHBOARD) if self._elected else None

    def _mark_transfer(self) -> None:
        """Tells the head's supervisor that a GCS which does not answer it is at work."""
        if self._head_slot:
            with contextlib.suppress(OSError):
                (self._head_slot / TRANSFER_MARK).touch()

    async def _admits(self, near: socket.socket) -> bool:
        if user_of_caller(near) != os.geteuid():
            return False
        while self._is_deposed:  # The supervisor may have heard of the election a moment before us.
            await asyncio.sleep(_KNOCK)
        return True

    async def _log_in(self) -> socket.socket:
        far = await connect(self._peering.ip, self._peering.redis_port)
        try:
            await send(far, f"AUTH {GCS} {self._peering.password(GCS)}\r\n".encode())
            if await receive(far, 5) != b"+OK\r\n":
                raise ConnectionRefusedError
        except BaseException:
            far.close()
            raise
        return far


async def takes_log_tail(near: socket.socket) -> bool:
    """Serve the connection, on a descriptor of its own, if it asks to follow a job's log."""
    if not _LOG_TAIL.match(await peek(near, 4096)):
        return False
    # The import takes long enough to hold up the GCS's writes.
    tails = await asyncio.to_thread(importlib.import_module, "raykeeper.failover.proxy.log_tails")
    host, port = near.getsockname()[:2]
    dashboard = f"http://[{host}]:{port}" if ":" in host else f"http://{host}:{port}"
    await asyncio.get_running_loop().connect_accepted_socket(partial(tails.protocol, dashboard), near.dup())
    return True


def _listen(host: str, port: int) -> socket.socket:
    try:
        family = socket.AF_INET6 if ":" in host else socket.AF_INET
        return socket.create_server((host, port), family=family, backlog=socket.SOMAXCONN)
    except OSError as error:
        sys.exit(
            f"Cannot listen on {host}:{port}: {os.strerror(error.errno or 0)}. Free it, or choose another."
        )


def main() -> None:
    own, *head = map(Path, sys.argv[1:])
    peering = load_peering(own) or sys.exit(f"Cannot read the settings in {own}.")
    raise_open_file_limit(_MOST_FILES)
    asyncio.run(Forwarder(peering, head[0] if head else None).run())
