"""Everything that `doctor` looks at on a host. Callers may add groups of their own to the list."""

from __future__ import annotations

from collections.abc import Mapping
from pathlib import Path

from raykeeper.doctor.check import Check, failure
from raykeeper.doctor.host import (
    capacity,
    gpus,
    head,
    installation,
    node_ip,
    other_clusters,
    ports,
    proxies,
    redis,
    stack_access,
    storage,
    temp_dir,
)
from raykeeper.doctor.host.head import gather_head
from raykeeper.doctor.runner import CheckGroup
from raykeeper.errors import UsageError
from raykeeper.host.tcp_probe import Deadline
from raykeeper.raycompat.api.addresses import NOT_ADDRESSES, Endpoint, parse_address
from raykeeper.raycompat.logs.layout import default_temp_dir
from raykeeper.raycompat.process.options import StartOptions

_FORMS = "HOST:PORT, ray://HOST:PORT or http://HOST:PORT"


def host_groups(
    options: StartOptions,
    archive: str | None,
    environ: Mapping[str, str],
    deadline: Deadline,
    supervised: other_clusters.SupervisedNodes = tuple,
) -> list[CheckGroup]:
    """`options` describe the node that the user means to start. With --address it is a worker."""
    given = options.given()
    named = _head_address(given.get("--address", ""))
    if "--address" in given and named is None:
        raise UsageError(f"--address takes {_FORMS}, such as head.example.com:6379.")
    target = named or _head_address(environ.get("RAY_ADDRESS", ""))
    temp = Path(given.get("--temp-dir") or default_temp_dir())
    ip = given.get("--node-ip-address")

    def check_proxies() -> list[Check]:
        hosts = (ip or node_ip.outward_address(), target and target.host)
        return [proxies.check_proxies(environ, filter(None, hosts))]

    return [
        CheckGroup("Ray", [installation.RAY], installation.examine_ray),
        CheckGroup(
            "what other clusters have left",
            other_clusters.IDS,
            lambda: other_clusters.examine(given.get("--temp-dir"), named, environ, deadline, supervised),
        ),
        CheckGroup("the ports", [ports.PORTS], lambda: ports.examine(options, environ)),
        CheckGroup(str(temp), temp_dir.IDS, lambda: temp_dir.examine(temp)),
        CheckGroup("this host's limits", capacity.IDS, lambda: capacity.examine(options, environ)),
        CheckGroup("the lookup of this host's name", [node_ip.NODE_IP], lambda: node_ip.examine(ip)),
        CheckGroup("the proxy variables", [proxies.PROXY], check_proxies),
        CheckGroup("the taking of stacks", [stack_access.STACKS], lambda: stack_access.examine(environ)),
        CheckGroup("the GPUs", gpus.IDS, lambda: gpus.examine(environ)),
        CheckGroup("the archive", [storage.ARCHIVE], lambda: storage.examine(archive, environ)),
        *_head_groups(named, environ, deadline),
        *_redis_groups(given, environ, deadline),
    ]


def _head_address(text: str) -> Endpoint | None:
    endpoint = parse_address(text)
    return endpoint if endpoint and endpoint.scheme in ("", "ray", "http", "https") else None


def _head_groups(named: Endpoint | None, environ: Mapping[str, str], deadline: Deadline) -> list[CheckGroup]:
    text = environ.get("RAY_ADDRESS", "")
    inherited = _head_address(text)

    def check_variable() -> list[Check]:
        if inherited:
            return [head.check_ray_address(gather_head(inherited, environ, deadline))]
        return [failure(head.STALE, "RAY_ADDRESS is not an address.", f"Unset it, or make it {_FORMS}.")]

    groups = []
    if target := named or inherited:
        ids = [head.GCS if named else head.STALE, head.PORTS, head.VERSIONS, installation.TOKEN]
        groups.append(
            CheckGroup(str(target), ids, lambda: head.examine(target, environ, deadline, named=bool(named)))
        )
    else:
        groups.append(
            CheckGroup("the token", [installation.TOKEN], lambda: installation.examine_token(environ))
        )
    if text not in NOT_ADDRESSES and (inherited is None or inherited != target):
        groups.append(CheckGroup("RAY_ADDRESS", [head.STALE], check_variable))
    return groups


def _redis_groups(
    given: Mapping[str, str], environ: Mapping[str, str], deadline: Deadline
) -> list[CheckGroup]:
    if not (addresses := environ.get("RAY_REDIS_ADDRESS")):
        return []
    login = redis.RedisLogin(given.get("--redis-username", ""), given.get("--redis-password", ""))
    return [CheckGroup("Redis", redis.IDS, lambda: redis.examine(addresses, login, environ, deadline))]
