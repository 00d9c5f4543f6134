"""What ordinary logs say about jobs, workers and actors, for runs whose state nobody recorded."""

from __future__ import annotations

import re
from collections.abc import Collection, Iterable, Iterator, Mapping

from raykeeper.raycompat.logs.layout import is_dashboard_module_log, parse_log_name
from raykeeper.raycompat.state.schemas import Row
from raykeeper.raycompat.state.tasks import job_of

_ACTOR_CLASS = re.compile(rb"(?m)^:actor_name:([^\n]{1,300})\n")
_MARKERS = re.compile(rb"(?::(?:job_id|task_name):[^\n]*\n)*")


def rows_from_log(name: str, labels: Mapping[str, str], node: str | None) -> Iterator[tuple[str, Row]]:
    """(kind, what a log's name and labels say of one row)."""
    kind = parse_log_name(name).kind
    pid = int(labels["pid"]) if "pid" in labels else None
    if "worker" in labels:
        role = "DRIVER" if kind == "core-driver" else "WORKER"
        where = {"node_id": node, "ip": labels.get("ip"), "pid": pid}
        yield "workers", {"worker_id": labels["worker"], "is_alive": True, "worker_type": role, **where}
    if "actor" in labels:
        ids = {"actor_id": labels["actor"], "job_id": job_of(labels["actor"])}
        yield "actors", {**ids, "state": "ALIVE", "node_id": node, "pid": pid}
    if kind == "core-driver":
        driver = {"id": labels.get("job"), "node_ip_address": labels.get("ip"), "pid": labels.get("pid")}
        yield (
            "jobs",
            {"type": "DRIVER", "job_id": driver["id"], "driver_info": driver, "driver_node_id": node},
        )
    elif "submission" in labels:
        ids = {"submission_id": labels["submission"], "job_id": labels.get("job", "")}
        yield "jobs", {"type": "SUBMISSION", "driver_node_id": node, **{k: v for k, v in ids.items() if v}}


def drivers_in(logs: Iterable[tuple[str, Mapping[str, str], str | None]]) -> list[Row]:
    """The `job_id`, `node_id` and `pid` of each driver, from the name, labels and node of each log."""
    return [
        {"job_id": labels["job"], "node_id": node, "pid": labels.get("pid")}
        for name, labels, node in logs
        if "core-driver" in name and "job" in labels and node
    ]


def users_jobs(
    rows: Iterable[Row],
    logs: Iterable[tuple[str, Mapping[str, str]]],
    submitters: Collection[str | None],
    *,
    recorded: bool,
) -> list[Row]:
    """Ray's own services are drivers too. Where jobs are recorded, the records alone name the user's."""
    dashboards = {labels["job"] for name, labels in logs if "job" in labels and is_dashboard_module_log(name)}
    return [
        row
        for row in rows
        if row["type"] != "DRIVER"
        or not (recorded or row["driver_info"]["pid"] in submitters or row["job_id"] in dashboards)
    ]


def length_of_markers(head: bytes) -> int:
    """Of the lines that Ray puts in a worker's output before a task's own."""
    match = _MARKERS.match(head)
    return match.end() if match else 0


def actor_class_in(head: bytes) -> str | None:
    """From the first lines of a worker's output."""
    match = _ACTOR_CLASS.search(head)
    return match[1].decode(errors="replace") if match else None
