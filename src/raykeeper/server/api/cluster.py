"""The routes that only Ray's front end asks, and the version that every client asks first."""

from __future__ import annotations

from datetime import datetime
from typing import Any

from aiohttp import web

from raykeeper.errors import RefError
from raykeeper.history.selection import Selection
from raykeeper.raycompat.api.front_end import (
    actor_for_front_end,
    camel_case,
    events_by_job,
    node_for_front_end,
    status_for_front_end,
    workers_by_process,
)
from raykeeper.raycompat.api.state_api import reply
from raykeeper.raycompat.state.schemas import Filter, Row
from raykeeper.server.api.served_run import ServedRun, from_run

# Clients refuse a server that names no version, or one from before the job API.
UNKNOWN_VERSION = {"version": "4", "ray_version": "2.9.0", "ray_commit": ""}


@from_run
def version(request: web.Request, source: ServedRun, run: Selection) -> Row:
    named = {"ray_version": known} if (known := run.run.facts.get("ray_version")) else {}
    recorded = _document(run, "version")
    return {**UNKNOWN_VERSION, **named, "session_name": run.id, **recorded}


@from_run
def metadata(request: web.Request, source: ServedRun, run: Selection) -> Row:
    recorded = _document(run, "cluster_metadata")
    return reply(**{"rayVersion": run.run.facts.get("ray_version"), **camel_case(recorded)})


@from_run
def status(request: web.Request, source: ServedRun, run: Selection) -> Row:
    recorded = run.view.state().dated_document("cluster_status")
    if recorded is None:
        return reply(clusterStatus=None)
    text = recorded.row.get("clusterStatus")
    return reply(clusterStatus=status_for_front_end(text, as_of(run, recorded.time)))


def as_of(run: Selection, time: float) -> str | None:
    """Dates a report, unless it still holds."""
    if (state := run.state) == "live":
        return None
    when = f"{datetime.fromtimestamp(time).astimezone():%Y-%m-%d %H:%M:%S %Z}"
    return f"As of {when}. The cluster has since {'ended' if state == 'ended' else 'gone silent'}."


@from_run
def events(request: web.Request, source: ServedRun, run: Selection) -> Row:
    job = request.query.get("job_id")
    grouped = events_by_job(run.view.state().events())
    return reply(events=grouped) if job is None else reply(jobId=job, events=grouped[source.untag(job)])


@from_run
def nodes(request: web.Request, source: ServedRun, run: Selection) -> Row:
    resources = _document(run, "node_summary").get("nodeLogicalResources", {})
    return reply("From the archive.", summary=_nodes(run, []), nodeLogicalResources=resources)


@from_run
def node(request: web.Request, source: ServedRun, run: Selection) -> Row:
    own: list[Filter] = [("node_id", "=", request.match_info["node"])]
    for found in _nodes(run, own):
        return reply("From the archive.", detail={**found, "actors": actors_in(run, source, own)})
    raise RefError(f"Run {run.id} has no node {request.match_info['node']}.")


@from_run
def actors(request: web.Request, source: ServedRun, run: Selection) -> Row:
    return reply("From the archive.", actors=actors_in(run, source, []))


@from_run
def actor(request: web.Request, source: ServedRun, run: Selection) -> Row:
    for found in actors_in(run, source, [("actor_id", "=", request.match_info["actor"])]).values():
        return reply("From the archive.", detail=found)
    raise RefError(f"Run {run.id} has no actor {request.match_info['actor']}.")


def _document(run: Selection, name: str) -> Row:
    return run.view.state().document(name) or {}


def _nodes(run: Selection, filters: list[Filter]) -> list[dict[str, Any]]:
    state = run.view.state()
    summary = _document(run, "node_summary").get("summary", ())
    statistics = {entry.get("raylet", {}).get("nodeId"): entry for entry in summary}
    hosts = {node.id: node.host for node in run.summarised_nodes()}
    return [
        node_for_front_end(row, hosts.get(row["node_id"]), statistics.get(row["node_id"], {}))
        for row in state.rows("nodes", filters).rows
    ]


def actors_in(run: Selection, source: ServedRun, filters: list[Filter]) -> dict[str, Any]:
    state = run.view.state()
    workers = workers_by_process(state.rows("workers").rows)
    return {
        row["actor_id"]: {**actor_for_front_end(row, workers), "jobId": source.tag(row.get("job_id") or "")}
        for row in state.rows("actors", filters).rows
    }
