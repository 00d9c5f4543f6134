"""What Ray says of a node's use: the raylet in a file, and the agent as Prometheus metrics."""

from __future__ import annotations

import contextlib
import itertools
import re
from collections import defaultdict
from collections.abc import Mapping
from pathlib import Path
from typing import NamedTuple

from msgspec.structs import replace

from raykeeper.host.files import in_folder, open_regular
from raykeeper.raycompat.logs.layout import DEBUG_STATE
from raykeeper.records.witness import Consumer, GpuSample, HostSample

_STORE = (
    re.compile(rb"- pinned objects size: (\d{1,18})"),
    re.compile(rb'"total": ?\{[^}]*?object_store_memory"?: \[(\d{1,20}?)0000\]'),
    re.compile(rb"- num bytes currently spilled: (\d{1,18})"),
)
_METHOD = re.compile(r"\.\w+(?:\(\))?$")
_WANTED = (b"ray_node_cpu_", b"ray_node_mem_", b"ray_node_cgroup_", b"ray_node_g", b"ray_component_")
_MOST_LINES, _LONGEST_LINE, _TIMEOUT = 200_000, 1 << 16, 5
IDLE_WORKERS, RAY_ITSELF, DRIVER = "idle workers", "Ray itself", "driver"
OBJECT_STORE = "the object store"
OF_RAY = (IDLE_WORKERS, RAY_ITSELF)


class StoreUse(NamedTuple):
    """An object store's bytes. `used` is of the objects whose first copy it holds."""

    used: int | None = None
    size: int | None = None
    spilled: int | None = None


def _start_of(folder: Path, name: str) -> bytes:
    with contextlib.suppress(OSError), in_folder(folder) as fd, open(open_regular(name, fd), "rb") as file:
        return file.read(256 << 10)
    return b""


def store_use(log_dir: Path) -> StoreUse:
    text = _start_of(log_dir, DEBUG_STATE)
    return StoreUse(*(int(found[1]) if (found := pattern.search(text)) else None for pattern in _STORE))


def consumer_name(title: str) -> str:
    """An actor's title changes with the method that it runs."""
    if title.startswith("IDLE") and not title[4:5].isalnum():
        return IDLE_WORKERS
    return _METHOD.sub("", title).removesuffix("()") or title


class AgentMetrics:
    """The metrics of the node that started last in a session dir, from its agent on this host."""

    def __init__(self, session_dir: Path, environ: Mapping[str, str]) -> None:
        self._session_dir, self._environ = session_dir, environ
        self._wants_token = False

    def scrape(self) -> str:
        """The lines of interest, or none."""
        with contextlib.suppress(OSError, ValueError, OverflowError):
            files = {path: path.lstat() for path in self._session_dir.glob("metrics_export_port_*")}
            newest = max(files, key=lambda path: files[path].st_mtime)
            return self._get(int(_start_of(self._session_dir, newest.name)), files[newest].st_uid)
        return ""

    def _get(self, port: int, owner: int) -> str:
        import http.client  # Only a sidecar needs HTTP and TLS in its memory.

        from raykeeper.raycompat.api.dashboard import DashboardAddress, token_for

        address = DashboardAddress("127.0.0.1", port, owner)
        token = token_for(address, self._environ) if self._wants_token else None
        connection = http.client.HTTPConnection(address.host, port, timeout=_TIMEOUT)
        with contextlib.suppress(http.client.HTTPException), contextlib.closing(connection):
            connection.request(
                "GET", "/metrics", headers={"Authorization": f"Bearer {token}"} if token else {}
            )
            reply = connection.getresponse()
            self._wants_token |= reply.status == http.HTTPStatus.UNAUTHORIZED
            lines = itertools.islice(iter(lambda: reply.readline(_LONGEST_LINE), b""), _MOST_LINES)
            return b"".join(line for line in lines if line.startswith(_WANTED)).decode(errors="replace")
        return ""


def with_metrics(sample: HostSample, text: str, session: str) -> HostSample | None:
    """None unless they are that session's, since another Ray may have the port by now."""
    from prometheus_client.parser import text_string_to_metric_families

    node: dict[str, float] = {}
    gpus: dict[str, dict[str, int]] = defaultdict(dict)
    parts: dict[str, dict[str, float]] = defaultdict(lambda: defaultdict(float))
    with contextlib.suppress(ValueError):
        for one in (one for family in text_string_to_metric_families(text) for one in family.samples):
            if one.labels.get("SessionName") != session or not 0 <= one.value < 1 << 62:
                continue
            if name := one.labels.get("Component", "") if one.name.startswith("ray_component") else "":
                title = name.removeprefix("ray::")
                is_rays = title == name or title.endswith(("DashboardAgent", "RuntimeEnvAgent"))
                if name != "agent":  # It is also listed by its title.
                    parts[RAY_ITSELF if is_rays else consumer_name(title)][one.name] += one.value
            elif one.labels.get("GpuIndex", "").isdecimal():
                gpus[one.labels["GpuIndex"]][one.name] = int(one.value)
            else:
                node[one.name.removeprefix("ray_node_")] = one.value
    if "mem_used" not in node or "mem_total" not in node:
        return None
    cpus = node.get("cpu_count")
    consumers = [
        Consumer(
            name[:200],
            0,
            0,
            int(one["ray_component_uss_bytes"] or one["ray_component_uss_mb"] * 1e6),
            round(one["ray_component_cpu_percentage"] / 100, 2),
        )
        for name, one in parts.items()
    ]
    return replace(
        sample,
        memory_used=int(node["mem_used"]),
        memory_limit=int(node["mem_total"]),
        is_confined=node["mem_total"] < node.get("mem_total_host", 0),
        cpu=cpus and round(node.get("cpu_utilization", 0) * cpus / 100, 2),
        cpus=cpus,
        consumers=tuple(one for one in consumers if one.memory),
        gpus=tuple(_gpu(int(index), one) for index, one in sorted(gpus.items())),
    )


def _gpu(index: int, metrics: dict[str, int]) -> GpuSample:
    """Ray calls them bytes, and gives MiB."""
    used, free = (metrics.get(f"ray_node_gram_{name}", 0) << 20 for name in ("used", "available"))
    return GpuSample(index, metrics.get("ray_node_gpus_utilization"), used, used + free)
