"""What a log's name and first lines say about whose log it is."""

from __future__ import annotations

import math
import os
import re
import sys
from collections.abc import Iterable, Mapping
from datetime import datetime
from itertools import zip_longest

from raykeeper.raycompat.logs.json_logs import plain_bytes
from raykeeper.raycompat.logs.layout import (
    COMMAND_ERR,
    COMMAND_OUT,
    is_dashboard_module_log,
    is_of_a_process,
    parse_log_name,
)

_ID = rb"[0-9a-f]{40,56}"
_TIME = rb"\d{4}-\d\d-\d\d \d\d:\d\d:\d\d,\d{3}"
_ADDRESS = rb"\[?(?P<ip>[\w.:%-]{1,253}?)\]?:\d+"
_CORE = (
    rb"Initializing worker at address: " + _ADDRESS + rb"[ ,]",
    rb"Initializing worker at address: [^\n]{0,400}?(?:node_id=|raylet )(?P<node>" + _ID + rb")\s",
)
# Each pattern ends past the value, so that a line that is half written does not match.
_PATTERNS_BY_KIND = {
    "worker-output": (rb"(?m)^:job_id:(?P<job>[0-9a-f]{8})$",),
    "core-worker": (
        *_CORE,
        rb"(?:Creating actor actor_id=|task finished[^\n]{0,90} actor_id: )(?P<actor>[0-9a-f]{32})\W",
    ),
    "core-driver": (*_CORE, rb"\A\[(?P<started>" + _TIME + rb")"),
    "driver-output": (rb"(?P<connected>" + _TIME + rb")\s+INFO worker\.py:\d+ -- Connected to Ray cluster",),
    "raylet": (
        rb"\A\[" + _TIME + rb" \w (?P<pid>[1-9]\d*) ",
        rb"(?:Setting node ID (?:node_id=|to: )|Raylet of id, )(?P<node>" + _ID + rb")\s",
        rb"node_manager address: " + _ADDRESS + rb" ",
        rb"object_manager address: \S{1,300} hostname: (?P<host>[\w.-]{1,253})\s",
    ),
    "gcs_server": (rb"ray_version=(?P<ray_version>[\w.+-]{1,40})\s",),
    "agent": (rb"Parent raylet pid is (?P<raylet_pid>\d{1,9})\s",),
    "debug-state": (rb"\ANodeManager:\nNode ID: (?P<node>" + _ID + rb")\n",),
}
_COMPILED = {kind: [re.compile(p) for p in patterns] for kind, patterns in _PATTERNS_BY_KIND.items()}
# A raylet's JSON lines do not give its pid. This agent's log does.
_AGENT_LOG = re.compile(r"runtime_env_agent(?:\.(\d+))?\.log")
_IDS = ("node", "worker", "job", "submission", "actor")
_SHARED = ("node", "job", "ip")
_CONNECT_TO_START = 2.0
_RIVAL = 10


def describe_log(name: str, head: bytes) -> tuple[dict[str, str], dict[str, str]]:
    """Give (ids that a user may look the log up by, other labels)."""
    parsed = parse_log_name(name)
    found = {key: getattr(parsed, key) for key in ("worker", "job", "submission", "pid")}
    found["submission"] = os.fsencode(parsed.submission).decode(errors="replace")  # Whatever the locale.
    kind = "driver-output" if is_dashboard_module_log(name) else parsed.kind
    patterns = _COMPILED.get("agent" if _AGENT_LOG.fullmatch(name) else kind, ())
    # In a worker's output, only Ray's own marks count, and those are never JSON.
    if patterns and parsed.kind != "worker-output":
        head = plain_bytes(head)
    for pattern in patterns:
        if match := pattern.search(head):
            for key, value in match.groupdict().items():
                found[key] = found.get(key) or value.decode("ascii")
    # Thousands of logs name the same job and node.
    known = {key: sys.intern(value) if key in _SHARED else value for key, value in found.items() if value}
    return (
        {key: value for key, value in known.items() if key in _IDS},
        {key: value for key, value in known.items() if key not in _IDS},
    )


def tells_of_a_node(name: str) -> bool:
    """Whether `nodes_in` has a use for this log."""
    return bool(parse_log_name(name).kind or _AGENT_LOG.fullmatch(name))


def nodes_in(logs: Iterable[tuple[str, Mapping[str, str]]]) -> list[dict[str, str]]:
    """The nodes that wrote to one directory, in the order they started, from (name, ids and labels)."""
    # Thousands of processes' logs say the same.
    logs = {
        (one.get("node"), one.get("ip")) if is_of_a_process(name) else name: (name, one) for name, one in logs
    }.values()
    parsed = sorted(
        ((parse_log_name(name), labels) for name, labels in logs),
        key=lambda log: (log[0].kind != "raylet", int(log[0].life or 0)),
    )
    pids = _raylet_pids(logs, {name.life for name, _ in parsed if name.kind == "raylet"})
    heads = {name.life: labels for name, labels in parsed if name.kind == "gcs_server" and labels}
    head_lives = {name.life for name, _ in parsed if name.kind == "gcs_server"}
    nodes: dict[str, dict[str, str]] = {}
    for name, labels in parsed:
        if "node" not in labels:
            continue
        node = nodes.setdefault(labels["node"], {"id": labels["node"]})
        wanted = ("ip", "host", "pid") if name.kind == "raylet" else ("ip",)
        node.update({key: labels[key] for key in wanted if key in labels and key not in node})
        if name.kind == "raylet":
            node["life"] = name.life
            if name.life in pids:
                node.setdefault("pid", pids[name.life])
            node["role"] = "head" if name.life in head_lives else "worker"
            node.update(heads.get(name.life, {}))
    return list(nodes.values())


def _raylet_pids(logs: Iterable[tuple[str, Mapping[str, str]]], lives: set[str]) -> dict[str, str]:
    """By life. After a raylet that died before its agent started, the logs' numbers no longer pair up."""
    agents = {match[1] or "": labels for name, labels in logs if (match := _AGENT_LOG.fullmatch(name))}
    if agents.keys() != lives:
        return {}
    return {life: labels["raylet_pid"] for life, labels in agents.items() if "raylet_pid" in labels}


def link_drivers(logs: Mapping[str, Mapping[str, str]]) -> dict[str, str]:
    """The job id of each driver's output in one directory, where that is beyond doubt.

    No log states it. But a driver prints "Connected" just before its core log begins.
    """
    connected = [
        (_seconds(one["connected"]), False, name) for name, one in logs.items() if "connected" in one
    ]
    started = [
        (_seconds(one["started"]), True, one["job"])
        for one in logs.values()
        if {"started", "job"} <= one.keys()
    ]
    events = sorted(event for event in (*connected, *started) if not math.isnan(event[0]))
    linked: dict[str, str] = {}
    waiting: list[tuple[float, str]] = []
    for (time, is_a_start, name), following in zip_longest(events, events[1:]):
        if not is_a_start:
            waiting.append((time, name))
            continue
        waiting = [one for one in waiting if time - one[0] <= _CONNECT_TO_START]
        # Another driver that starts about as soon after that line may be the one that printed it.
        has_a_rival = (
            waiting and following and following[1] and following[0] - time < _RIVAL * (time - waiting[0][0])
        )
        if len(waiting) == 1 and not has_a_rival:
            linked[waiting[0][1]] = name
        waiting = []
    if COMMAND_ERR in linked and COMMAND_OUT in logs:
        linked[COMMAND_OUT] = linked[COMMAND_ERR]
    return linked


def _seconds(stamp: str) -> float:
    try:
        return datetime.fromisoformat(stamp.replace(",", ".")).timestamp()
    except ValueError:
        return math.nan
