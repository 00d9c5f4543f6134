"""The web front end inside the user's Ray, found without importing Ray, and the replies that it wants.

Its nodes, actors and events are not shaped as the State API gives them.
"""

from __future__ import annotations

import contextlib
import importlib.util
import re
from collections import defaultdict
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

from raykeeper.errors import RaykeeperError
from raykeeper.raycompat.api.state_api import reply
from raykeeper.raycompat.process.install import find_ray
from raykeeper.raycompat.state.schemas import Row

_BUILD = "dashboard/client/build"

# What the front end asks of services that an archive does not have. Each answer makes it show "none".
FIXED_REPLIES: Mapping[str, Any] = {
    "api/grafana_health": {"result": False, "msg": "An archive holds no metrics.", "data": {}},
    "api/prometheus_health": {"result": False, "msg": "An archive holds no metrics.", "data": {}},
    "api/profiling_enabled": reply(profilingEnabled=False),
    "api/v0/runtime_env_redaction": reply(redactionEnabled=True),
    "timezone": None,  # It then takes the browser's.
    "usage_stats_enabled": reply(usageStatsEnabled=False, usageStatsPromptEnabled=False),
}
# Older front ends link to these whether or not profiling is on.
PROFILERS = "(?:worker|task)/(?:traceback|cpu_profile|gpu_profile)|memory_profile"
# The front end fails on a node that lacks these.
_NO_STATISTICS = {
    "cpu": 0,
    "loadAvg": [None, None],
    "networkSpeed": [0, 0],
    "cmdline": [],
    "gpus": [],
    "workers": [],
}


def find_front_end() -> Path | None:
    """The folder with index.html: of the Ray beside raykeeper, else of the `ray` on PATH."""
    spec = importlib.util.find_spec("ray")
    packages = [Path(folder) for folder in (spec.submodule_search_locations or ())] if spec else []
    with contextlib.suppress(RaykeeperError):
        packages += find_ray().resolve().parent.parent.glob("lib/python*/*-packages/ray")
    return next((p / _BUILD for p in packages if (p / _BUILD / "index.html").is_file()), None)


def node_for_front_end(row: Row, host: str | None, statistics: Row) -> dict[str, Any]:
    """`statistics` is the node's entry in the last summary that a dashboard gave, or empty."""
    resources = row.get("resources_total") or {}
    raylet = {
        "objectStoreUsedMemory": 0,
        "objectStoreAvailableMemory": resources.get("object_store_memory", 0),
        **statistics.get("raylet", {}),
        "nodeId": row["node_id"],
        "state": row["state"],
        "stateMessage": row.get("state_message"),
        "isHeadNode": bool(row.get("is_head_node")),
        "nodeManagerAddress": row.get("node_ip"),
        "resourcesTotal": resources,
        "labels": row.get("labels") or {},
        "startTimeMs": row.get("start_time_ms"),
        "endTimeMs": row.get("end_time_ms"),
    }
    known = {
        "hostname": host or row.get("node_name") or "",
        "bootTime": (row.get("start_time_ms") or 0) / 1000,
    }
    return {**_NO_STATISTICS, **known, **statistics, "ip": row.get("node_ip") or "", "raylet": raylet}


def workers_by_process(workers: Sequence[Row]) -> dict[tuple[Any, Any], Row]:
    """A State API actor names its node and pid, but not its worker."""
    return {(worker.get("node_id"), worker.get("pid")): worker for worker in workers}


def actor_for_front_end(row: Row, workers: Mapping[tuple[Any, Any], Row]) -> dict[str, Any]:
    worker = workers.get((row.get("node_id"), row.get("pid")), {})
    causes = [cause for cause in (row.get("death_cause") or {}).values() if isinstance(cause, Mapping)]
    messages = [c.get("error_message") or c.get("formatted_exception_string") for c in causes]
    return {
        "actorId": row["actor_id"],
        "jobId": row.get("job_id"),
        "state": row["state"],
        "name": row.get("name") or "",
        "className": row.get("class_name") or "",
        "actorClass": row.get("class_name") or "",
        "reprName": row.get("repr_name") or "",
        "pid": row.get("pid"),
        "address": {
            "nodeId": row.get("node_id") or "",
            "ipAddress": worker.get("ip") or "",
            "workerId": worker.get("worker_id") or "",
        },
        "workerId": worker.get("worker_id") or "",
        "placementGroupId": row.get("placement_group_id"),
        "numRestarts": str(row.get("num_restarts") or 0),
        "startTime": worker.get("start_time_ms") or 0,
        "endTime": worker.get("end_time_ms") or 0,
        "exitDetail": next(filter(None, messages), "-"),
        "requiredResources": row.get("required_resources") or {},
        "labelSelector": row.get("label_selector") or {},
        "callSite": row.get("call_site"),
        "gpus": [],
        "processStats": None,
    }


def status_for_front_end(text: str | None, as_of: str | None = None) -> str | None:
    """Old front ends cut the autoscaler's report at its headings, and go blank if one is missing.

    `as_of` says when a report was made that may no longer hold.
    """
    if not (text and "Node status" in text.partition("Resources")[0] and "Resources" in text):
        return None
    if as_of is None:
        return text
    text = text.replace("Node status", f"Node status\n{as_of}", 1).replace(
        "Resources", f"Resources\n{as_of}", 1
    )
    return re.sub(r"(?m)^(Active|Idle|Healthy|Pending):$", lambda found: f"Then {found[1].lower()}:", text)


def with_its_log(task: Row, is_recorded: bool) -> Row:
    """The front end offers a task's log only if Ray noted where that is, as it does not of a quick crash."""
    return {**task, "task_log_info": {}} if is_recorded and task["task_log_info"] is None else task


def events_by_job(events: Sequence[Row]) -> dict[str, list[Any]]:
    grouped: dict[str, list[Any]] = defaultdict(list, {"global": []})
    for event in events:
        grouped[(event.get("custom_fields") or {}).get("job_id") or "global"].append(camel_case(event))
    return grouped


def camel_case(value: Any) -> Any:
    if not isinstance(value, Mapping):
        return value
    return {_camel(key): camel_case(inner) for key, inner in value.items()}


def _camel(key: str) -> str:
    first, *rest = key.split("_")
    return first + "".join(word.title() for word in rest)
