"""Adds what Kubernetes said to a run's evidence: which pod, and which life of it, each node ran in.

A StatefulSet uses a pod's name again, addresses are used again, and a restarted container is a new node.
"""

from __future__ import annotations

import re
from collections import defaultdict
from collections.abc import Sequence
from dataclasses import replace
from typing import NamedTuple

from raykeeper.diagnose.ends.node_deaths import CLOCK_SKEW
from raykeeper.diagnose.evidence.model import NodeEvidence, PodEvidence, RunEvidence
from raykeeper.history.logdir import LogDirectory
from raykeeper.history.model import Gap
from raykeeper.history.record_streams import pod_records
from raykeeper.history.runview import RunView
from raykeeper.history.state.run_state import RunState
from raykeeper.records.kubernetes import KubeEvent, PodRecords, PodState, PodVisibility

_ROUNDING = 2.0
_LINGERING = 60.0  # Ray can outlive the object of a pod that was deleted by force.
_POD_IN_MESSAGE = re.compile(r"\b[Pp]od (?:[a-z0-9-]{1,63}/)?([a-z0-9.-]{1,253})")


def with_pods(
    evidence: RunEvidence, view: RunView, directories: Sequence[LogDirectory], state: RunState
) -> tuple[RunEvidence, list[Gap]]:
    records = pod_records(directories)
    heads = [one for one in directories if one.place.has_head]
    gaps = unseen(pod_records(heads).visibility or records.visibility)
    if not records.pods:
        if not records.visibility and any("pod" in one.place.facts for one in directories):
            gaps.append(Gap("unwatched", "Nothing that Kubernetes said of its pods was recorded."))
        return evidence, gaps
    own = {pod.uid for pod in records.pods}
    if any(node.is_head and node.silent for node in evidence.nodes) and (later := view.successor()):
        # The collector died with the head's container. The next one saw how that had ended.
        sequel = pod_records(later.open([place for place in later.places if place.has_head]))
        ours = {one.place.facts.get("pod") for one in heads}
        records.pods.extend(pod for pod in sequel.pods if pod.uid in own and pod.name in ours)
        records.events.extend(sequel.events)
    matched, empty = match_pods(records, _whereabouts(evidence.nodes, directories, state))
    elsewhere = {place.facts.get("pod") for place in view.places} - {
        one.place.facts.get("pod") for one in directories
    }
    began = view.places[0].started - CLOCK_SKEW
    # Kubernetes keeps pods that failed before this run, and tells of them too.
    fresh = [pod for pod in empty if not _ended_before(pod, began)]
    nodes = [replace(node, pod=matched.get(node.id)) for node in evidence.nodes]
    return replace(evidence, nodes=nodes, pods=[p for p in fresh if p.last.name not in elsewhere]), gaps


def _ended_before(pod: PodEvidence, time: float) -> bool:
    """An evicted pod may have no time for its container's end."""
    was_found_ended = pod.states[0].phase in ("Failed", "Succeeded") and pod.last.created < time
    return pod.stop.finished < time if pod.stop and pod.stop.finished else was_found_ended


def _whereabouts(
    nodes: Sequence[NodeEvidence], directories: Sequence[LogDirectory], state: RunState
) -> list[NodePodHints]:
    found = []
    for directory in directories:
        facts = directory.place.facts
        raylets = {
            log.node: log for log in directory.logs if log.name.endswith(".out") and log.kind == "raylet"
        }
        for node in directory.nodes:
            log = raylets.get(node["id"])
            name = facts.get("pod") or node.get("host", "")
            # A directory on a volume claim outlives its pod, and has the newest one's facts.
            uid = facts.get("pod_uid", "") if len(directory.nodes) == 1 else ""
            alive = log.modified if log else directory.place.last_seen
            found.append(NodePodHints(node["id"], alive, name, uid, node.get("ip", "")))
    unrecorded = {node.id for node in nodes if not node.recorded}
    found += [
        NodePodHints(row["node_id"], row["start_time_ms"] / 1000, ip=row["node_ip"] or "")
        for row in state.rows("nodes").rows
        if row["node_id"] in unrecorded and row["start_time_ms"]
    ]
    return found


class NodePodHints(NamedTuple):
    """What a node's own records say about the pod that it ran in."""

    node: str
    alive: float  # A time at which it was running.
    name: str = ""
    uid: str = ""
    ip: str = ""


def match_pods(
    records: PodRecords, nodes: Sequence[NodePodHints]
) -> tuple[dict[str, PodEvidence], list[PodEvidence]]:
    """Each node's pod, and the pods in which no node is known."""
    pods = _pods(records)
    known_as: dict[str, list[PodEvidence]] = defaultdict(list)
    for pod in pods:
        for key in {pod.last.uid, pod.last.name, *(state.ip for state in pod.states)} - {""}:
            known_as[key].append(pod)
    tenants: dict[str, list[NodePodHints]] = defaultdict(list)
    for node in sorted(nodes, key=lambda node: node.alive):
        candidates = known_as.get(node.uid or node.name or node.ip, [])
        if fitting := [pod for pod in candidates if node.uid or _was_there(pod, node.alive)]:
            tenants[max(fitting, key=lambda pod: pod.last.created).last.uid].append(node)
    matched = {}
    for pod in pods:
        inside = tenants.get(pod.last.uid, [])
        stops = {
            node.node: next(
                (one for one in pod.stops if one.started <= node.alive <= one.finished + _ROUNDING), None
            )
            for node in inside
        }
        # Under `raykeeper start`, a container holds one node after another. Only the last ends with it.
        last_of = {stop: node for node, stop in stops.items()}
        for stop, node_id in last_of.items():
            matched[node_id] = replace(pod, stop=stop, is_last=node_id == inside[-1].node)
    empty = [pod for pod in pods if pod.last.uid not in tenants]
    return matched, [replace(pod, stop=pod.stops[-1] if pod.stops else None) for pod in empty]


def unseen(visibility: Sequence[PodVisibility]) -> list[Gap]:
    """What could still not be read when recording ended."""
    last = {one.what: one for one in visibility}
    return [
        Gap(
            "unwatched",
            f"Kubernetes' {one.what} could not be read, so a pod's end may be unexplained. {one.trouble}",
        )
        for one in last.values()
        if one.trouble
    ]


def _was_there(pod: PodEvidence, time: float) -> bool:
    return pod.last.created <= time + _ROUNDING and not (pod.last.gone and pod.last.time + _LINGERING < time)


def _pods(records: PodRecords) -> list[PodEvidence]:
    states: dict[str, list[PodState]] = defaultdict(list)
    for state in records.pods:
        states[state.uid].append(state)
    events: dict[str, list[KubeEvent]] = defaultdict(list)
    rescales = [
        event
        for event in records.events
        if event.reason == "SuccessfulRescale" or (event.reason == "DeletedWorkerPod" and event.since)
    ]
    for event in records.events:
        for name in [event.name] if event.kind == "Pod" else _POD_IN_MESSAGE.findall(event.message)[:1]:
            events[name].append(event)
    pods = []
    for seen in states.values():
        # Collectors have different clocks, and a worker's own answer may come from a cache that trails.
        seen.sort(key=lambda state: (state.gone, state.deleted is not None))
        own = [event for event in events[seen[-1].name] if _is_about(event, seen[-1])]
        pods.append(PodEvidence(seen, own, rescales))
    return pods


def _is_about(event: KubeEvent, pod: PodState) -> bool:
    if event.kind == "Pod" and event.uid:
        return event.uid == pod.uid
    return pod.created <= event.time and not (pod.gone and pod.time + _LINGERING < event.time)
