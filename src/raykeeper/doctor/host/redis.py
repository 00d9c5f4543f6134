"""Whether the Redis that holds a head's state would do. It is only read, and needs no client library."""

from __future__ import annotations

import socket
import ssl
from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import BinaryIO

from raykeeper.doctor.check import Check, failure, passed, unknown, warning
from raykeeper.host.tcp_probe import Deadline, connect, described
from raykeeper.raycompat.api.addresses import Endpoint, parse_address
from raykeeper.redact.names import MASK

CONNECTION, AUTH = IDS = ("redis-connection", "redis-auth")
_LONGEST_LINE, _LONGEST_REPLY = 300, 1 << 20


@dataclass(frozen=True)
class RedisLogin:
    """The user name and password for a Redis."""

    username: str = ""
    password: str = field(default="", repr=False)


@dataclass(frozen=True)
class RedisFacts:
    """What a Redis said of itself, or why it said nothing."""

    endpoint: Endpoint
    trouble: str | None = None  # Why there was no conversation.
    refusal: str | None = None  # Its own words, if it would not let us in.
    info: Mapping[str, str] = field(default_factory=dict)


class _ErrorReply(Exception):
    pass


def gather_redis(
    endpoint: Endpoint, login: RedisLogin, environ: Mapping[str, str], deadline: Deadline
) -> RedisFacts:
    if isinstance(connection := connect(endpoint.host, endpoint.port, deadline), str):
        return RedisFacts(endpoint, described(endpoint, connection))
    try:
        with connection, _secured(connection, endpoint, environ) as line, line.makefile("rb") as replies:
            line.settimeout(deadline.left())
            if login.password:
                _ask(line, replies, "AUTH", *filter(None, (login.username, login.password)))
            rows = (row.partition(":") for row in _ask(line, replies, "INFO").splitlines())
            return RedisFacts(endpoint, info={name: value for name, _, value in rows})
    except _ErrorReply as reply:
        # Redis may quote a command that it does not know.
        words = (str(reply).replace(login.password, MASK) if login.password else str(reply)).rstrip(".")
        words = words.partition(", with args")[0]
        if words.startswith(("NOAUTH", "WRONGPASS", "NOPERM")) or "password" in words[:60]:
            return RedisFacts(endpoint, refusal=words)
        return RedisFacts(endpoint, f"Redis at {endpoint} says: {words}.")
    except (ssl.SSLError, FileNotFoundError, PermissionError) as error:
        reason = getattr(error, "verify_message", None) or getattr(error, "reason", None) or error.strerror
        return RedisFacts(
            endpoint, f"TLS with {endpoint} failed ({reason}). See the RAY_REDIS_CA_CERT variables."
        )
    except (OSError, ValueError):
        return RedisFacts(endpoint, f"{endpoint} takes connections, but does not answer as Redis does.")


def _secured(connection: socket.socket, endpoint: Endpoint, environ: Mapping[str, str]) -> socket.socket:
    if endpoint.scheme != "rediss":
        return connection
    context = ssl.create_default_context(
        cafile=environ.get("RAY_REDIS_CA_CERT") or None, capath=environ.get("RAY_REDIS_CA_PATH") or None
    )
    context.check_hostname = False  # Like Ray's client, which verifies the chain alone.
    if certificate := environ.get("RAY_REDIS_CLIENT_CERT"):
        context.load_cert_chain(certificate, environ.get("RAY_REDIS_CLIENT_KEY") or None)
    return context.wrap_socket(connection, server_hostname=environ.get("RAY_REDIS_SERVER_NAME") or None)


def _ask(line: socket.socket, replies: BinaryIO, *words: str) -> str:
    encoded = [word.encode(errors="surrogateescape") for word in words]
    line.sendall(b"*%d\r\n" % len(words) + b"".join(b"$%d\r\n%s\r\n" % (len(word), word) for word in encoded))
    first = replies.readline(_LONGEST_LINE).decode(errors="replace").strip()
    if first.startswith("-"):
        raise _ErrorReply(first[1:])
    if first.startswith("+"):
        return first[1:]
    if not first.startswith("$") or not 0 <= int(first[1:]) <= _LONGEST_REPLY:
        raise ValueError("not a reply of Redis")
    return replies.read(int(first[1:]) + 2).decode(errors="replace")


def check_connection(redis: RedisFacts) -> Check:
    where, info = f"Redis at {redis.endpoint}", redis.info
    if redis.trouble:
        return failure(CONNECTION, redis.trouble)
    if redis.refusal:
        return unknown(CONNECTION, f"{where} answers, but tells nothing before a login.")
    mode = info.get("redis_mode") or info.get("server_mode")
    if mode in ("sentinel", "cluster"):
        return unknown(CONNECTION, f"{where} answers, in {mode} mode. The primary behind it was not tried.")
    if info.get("role") != "master":
        primary = f"{info.get('master_host', '?')}:{info.get('master_port', '?')}"
        return failure(CONNECTION, f"{where} is a replica of {primary}, and takes no writes.")
    policy = info.get("maxmemory_policy", "")
    if policy.startswith("allkeys") and info.get("maxmemory", "0") != "0":
        summary = f"{where} evicts keys when it is full ({policy}), which would lose the cluster's state."
        return warning(CONNECTION, summary, "Set `maxmemory-policy noeviction`.")
    return passed(CONNECTION, f"{where} answers, and is a primary.")


def check_login(redis: RedisFacts, login: RedisLogin) -> Check:
    if redis.trouble:
        return unknown(AUTH, "The login was not tried: Redis did not answer.")
    if redis.refusal:
        return failure(AUTH, f"Redis at {redis.endpoint} says: {redis.refusal}.")
    return passed(AUTH, "Redis accepts the password." if login.password else "Redis wants no password.")


def examine(addresses: str, login: RedisLogin, environ: Mapping[str, str], deadline: Deadline) -> list[Check]:
    """`addresses` is RAY_REDIS_ADDRESS, of which Ray's GCS uses the first."""
    endpoint = parse_address(addresses.partition(",")[0])
    if endpoint is None or endpoint.scheme not in ("", "redis", "rediss") or endpoint.path:
        return [
            failure(
                CONNECTION,
                "Ray cannot read RAY_REDIS_ADDRESS. It is not shown here, since it may hold a password.",
                "Write HOST:PORT, redis://HOST:PORT or rediss://HOST:PORT. Give the login to the head as "
                "`--redis-username` and `--redis-password`.",
            )
        ]
    redis = gather_redis(endpoint, login, environ, deadline)
    return [check_connection(redis), check_login(redis, login)]
