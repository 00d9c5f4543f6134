"""A small client of Ray's GCS. It imports no Ray, and works with every version from 2.9 on."""

from __future__ import annotations

import json
import os
from collections.abc import Mapping
from pathlib import Path
from typing import Any, NamedTuple

from raykeeper.errors import RaykeeperError
from raykeeper.raycompat.api.auth import find_token
from raykeeper.raycompat.api.protobuf import ProtobufMessage, encode
from raykeeper.raycompat.process.install import parse_version

_NODES, _KV, _ACTORS = "NodeInfoGcsService", "InternalKVGcsService", "ActorInfoGcsService"
_JOBS, _JOB_KEY = b"job", "_ray_internal_job_info_"
_NAMESPACE = b"raykeeper"
_UNEXPECTED_TERMINATION = 2
_ALIVE_ACTOR = 2
# Older versions take addresses in CheckAlive, and newer ones abort on anything but an id.
_CHECKS_BY_ID = (2, 52)
_PORT_FIELDS = {"raylet": 5, "object manager": 6, "job agent": 31}
_CHANNEL_OPTIONS = [
    ("grpc.enable_http_proxy", 0),
    ("grpc.use_local_subchannel_pool", 1),
    ("grpc.max_receive_message_length", 256 << 20),
]


class GcsError(RaykeeperError):
    """The GCS did not answer."""


class GcsRefusedError(GcsError):
    """The GCS is there, and does not accept our token or the request."""


class GcsTokenError(GcsRefusedError):
    """The GCS does not accept our token, or its absence."""


class GcsHeadNode(NamedTuple):
    """The head's node, as the GCS knows it."""

    ip: str
    ports: dict[str, int]  # By service. Older versions do not name the agent's.
    id: str = ""


class GcsActor(NamedTuple):
    """A live actor, as the GCS knows it."""

    id: str
    node: str
    class_name: str
    name: str
    namespace: str
    will_restart: bool
    owners_node: str = ""


class GcsDriver(NamedTuple):
    """A job's driver, as the GCS knows it."""

    job: str
    node: str
    pid: int
    namespace: str
    submission: str


class GcsNode(NamedTuple):
    """A node, alive or dead, as the GCS knows it."""

    id: str
    ip: str
    port: int
    is_alive: bool


class Gcs:
    """A client of one GCS, for one thread at a time."""

    def __init__(self, address: str, environ: Mapping[str, str], timeout: float = 2.0) -> None:
        # Left alone, gRPC writes its own notes to standard error, and restarts its threads around a fork.
        os.environ.setdefault("GRPC_VERBOSITY", "NONE")
        os.environ.setdefault("GRPC_ENABLE_FORK_SUPPORT", "0")
        import grpc

        self.address = address
        self._grpc = grpc
        self._environ = environ
        self._timeout = timeout
        self._channel: grpc.Channel | None = None
        self._version: tuple[int, ...] = ()
        self._send_token = True

    def cluster_id(self) -> str:
        return self._call(_NODES, "GetClusterId").string(2).hex()

    def is_alive(self, node_id: str) -> bool:
        """False for a node that is marked dead, and for one that this cluster has never known."""
        node = bytes.fromhex(node_id)
        self._version = (
            self._version or parse_version(self._call(_NODES, "CheckAlive").string(2).decode()) or (0,)
        )
        if self._version >= _CHECKS_BY_ID:
            return self._call(_NODES, "CheckAlive", encode((1, node))).string(3) == b"\x01"
        return any(known.id == node_id and known.is_alive for known in self.nodes())

    def versions(self) -> tuple[str, str] | None:
        """Of Ray and Python, which every node and driver must match. A head writes them as it starts."""
        try:
            metadata = json.loads(self._get(b"cluster", b"CLUSTER_METADATA"))
            return str(metadata["ray_version"]), str(metadata["python_version"])
        except (ValueError, LookupError, TypeError):
            return None

    def system_config(self) -> str:
        """The head's --system-config, as JSON."""
        return self._call(_KV, "GetInternalConfig").string(2).decode(errors="replace")

    def dashboard(self) -> str:
        """Its HOST:PORT, or nothing."""
        return self._get(b"dashboard", b"dashboard").decode(errors="replace")

    def head_node(self) -> GcsHeadNode | None:
        nodes = map(ProtobufMessage, self._call(_NODES, "GetAllNodeInfo").strings[2])
        # The newest first: a head that has restarted may not have marked its former self dead yet.
        for info in sorted(nodes, key=lambda info: -info.numbers[23]):
            if info.numbers[25] and info.numbers[7] == 0:
                ports = {name: info.numbers[field] for name, field in _PORT_FIELDS.items()}
                valid = {name: port for name, port in ports.items() if 0 < port < 1 << 16}
                return GcsHeadNode(info.string(2).decode(errors="replace"), valid, info.string(1).hex())
        return None

    def nodes(self) -> list[GcsNode]:
        known = map(ProtobufMessage, self._call(_NODES, "GetAllNodeInfo").strings[2])
        return [
            GcsNode(info.string(1).hex(), info.string(2).decode(), info.numbers[5], info.numbers[7] == 0)
            for info in known
        ]

    def live_actors(self) -> list[GcsActor]:
        request = encode((3, encode((3, _ALIVE_ACTOR))))  # Older versions pass over the filter.
        rows = map(ProtobufMessage, self._call(_ACTORS, "GetAllActorInfo", request).strings[2])
        return [_actor(row) for row in rows if row.numbers[6] == _ALIVE_ACTOR]

    def actor_names(self, namespace: str) -> list[str]:
        """Of the actors that are not dead, which includes those that wait to be placed."""
        rows = self._call(_ACTORS, "ListNamedActors", encode((2, namespace.encode()))).strings[2]
        return [_text(ProtobufMessage(row), 2) for row in rows]

    def named_actor(self, namespace: str, name: str) -> GcsActor:
        request = encode((1, name.encode()), (2, namespace.encode()))
        return _actor(ProtobufMessage(self._call(_ACTORS, "GetNamedActorInfo", request).string(2)))

    def kill_actor(self, actor_id: str) -> None:
        self._call(_ACTORS, "KillActorViaGcs", encode((1, bytes.fromhex(actor_id)), (2, 1), (3, 1)))

    def job(self, submission: str) -> dict[str, Any]:
        """The record that Ray's job API answers from. Empty if there is none."""
        try:
            return dict(json.loads(self._get(_JOBS, (_JOB_KEY + submission).encode())))
        except (ValueError, TypeError):
            return {}

    def put_job(self, submission: str, record: Mapping[str, Any]) -> None:
        self.put(_JOB_KEY + submission, json.dumps(record).encode(), _JOBS)

    def live_drivers(self) -> list[GcsDriver]:
        request = encode((3, 1), (4, 1))  # Or the GCS would call every driver first.
        rows = map(ProtobufMessage, self._call("JobInfoGcsService", "GetAllJobInfo", request).strings[2])
        return [_driver(row) for row in rows if not row.numbers[2]]

    def mark_dead(self, node_id: str, reason: str) -> None:
        node = bytes.fromhex(node_id)
        death = encode((1, _UNEXPECTED_TERMINATION), (2, reason.encode(errors="replace")))
        try:
            self._call(_NODES, "UnregisterNode", encode((1, node), (2, death)))
        except GcsRefusedError:
            # Before there was UnregisterNode, draining a node removed it.
            self._call(_NODES, "DrainNode", encode((1, encode((1, node)))))

    def put(self, key: str, value: bytes, namespace: bytes = _NAMESPACE) -> None:
        self._call(_KV, "InternalKVPut", encode((1, key.encode()), (2, value), (3, 1), (4, namespace)))

    def announce_dashboard(self, address: str) -> None:
        """Clients that are given no address, and drivers that print one, take it from here."""
        for key in ("dashboard", "webui:url"):
            self.put(key, address.encode(), b"dashboard")

    def delete(self, key: str) -> None:
        self._call(_KV, "InternalKVDel", encode((1, key.encode()), (2, _NAMESPACE)))

    def values(self, prefix: str) -> list[bytes]:
        keys = self._call(_KV, "InternalKVKeys", encode((1, prefix.encode()), (2, _NAMESPACE))).strings[2]
        request = encode(*((1, key) for key in keys), (2, _NAMESPACE))
        entries = self._call(_KV, "InternalKVMultiGet", request).strings[2] if keys else []
        return [ProtobufMessage(entry).string(2) for entry in entries]

    def close(self) -> None:
        if self._channel is not None:
            self._channel.close()
        # Whatever answers next may be another version.
        self._channel, self._version = None, ()

    def _get(self, namespace: bytes, key: bytes) -> bytes:
        """Unlike a plain get, this does not make an error of a missing key."""
        entries = self._call(_KV, "InternalKVMultiGet", encode((1, key), (2, namespace))).strings[2]
        return ProtobufMessage(entries[0]).string(2) if entries else b""

    def _call(self, service: str, method: str, request: bytes = b"") -> ProtobufMessage:
        try:
            return self._try(service, method, request)
        except GcsRefusedError:
            # A cluster with auth off may refuse a token just as one with auth on refuses its absence.
            self._send_token = not self._send_token
            return self._try(service, method, request)

    def _try(self, service: str, method: str, request: bytes) -> ProtobufMessage:
        grpc = self._grpc
        token = find_token(self._environ) if self._send_token else None
        metadata = [("authorization", f"Bearer {token}")] if token else []
        try:
            self._channel = self._channel or self._connect()
            call = self._channel.unary_unary(f"/ray.rpc.{service}/{method}")
            reply = ProtobufMessage(call(request, timeout=self._timeout, metadata=metadata))
            status = ProtobufMessage(reply.string(1))
        except grpc.RpcError as error:
            code = error.code()
            if code in (grpc.StatusCode.UNAUTHENTICATED, grpc.StatusCode.UNIMPLEMENTED):
                refusal = GcsTokenError if code == grpc.StatusCode.UNAUTHENTICATED else GcsRefusedError
                raise refusal(f"The GCS at {self.address} refuses us: {error.details()}") from None
            # A fresh channel looks the name up again and does not back off.
            self.close()
            raise GcsError(f"The GCS at {self.address} does not answer.") from None
        except (ValueError, OSError, KeyError) as error:
            raise GcsRefusedError(
                f"Cannot talk to the GCS at {self.address}: {type(error).__name__}."
            ) from None
        if status.numbers[1]:
            raise GcsRefusedError(
                f"The GCS at {self.address} says: {status.string(2).decode(errors='replace')}"
            )
        return reply

    def _connect(self) -> Any:
        if self._environ.get("RAY_USE_TLS", "0").lower() not in ("1", "true"):
            return self._grpc.insecure_channel(self.address, _CHANNEL_OPTIONS)
        names = ("RAY_TLS_CA_CERT", "RAY_TLS_SERVER_KEY", "RAY_TLS_SERVER_CERT")
        credentials = self._grpc.ssl_channel_credentials(
            *(Path(self._environ[n]).read_bytes() for n in names)
        )
        return self._grpc.secure_channel(self.address, credentials, _CHANNEL_OPTIONS)


def _text(message: ProtobufMessage, number: int) -> str:
    return message.string(number).decode(errors="replace")


def _actor(row: ProtobufMessage) -> GcsActor:
    # A `max_restarts` of -1 reads as the largest number. Two kinds of restart do not count against it.
    restarts = row.numbers[8] - row.numbers[33] - row.numbers[36]
    node, owners_node = (ProtobufMessage(row.string(address)).string(1).hex() for address in (9, 10))
    names = _text(row, 23), _text(row, 12), _text(row, 19)
    return GcsActor(row.string(1).hex(), node, *names, restarts < row.numbers[7], owners_node)


def _driver(row: ProtobufMessage) -> GcsDriver:
    config, node = ProtobufMessage(row.string(6)), ProtobufMessage(row.string(12)).string(1).hex()
    metadata = {_text(entry, 1): _text(entry, 2) for entry in map(ProtobufMessage, config.strings[6])}
    submission = metadata.get("job_submission_id", "")
    return GcsDriver(row.string(1).hex(), node, row.numbers[5], _text(config, 5), submission)
