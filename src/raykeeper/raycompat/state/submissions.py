"""Job submissions: where a driver goes, when a job is lost, and making it again. No I/O."""

from __future__ import annotations

import json
import re
from collections.abc import Collection, Mapping
from typing import Any

RESUBMIT = "raykeeper.resubmit"
SUPERVISORS = "SUPERVISOR_ACTOR_RAY_NAMESPACE"
SUPERVISOR = "_ray_internal_job_actor_"
_DIED, _NOT_FOUND = "JOB_SUPERVISOR_ACTOR_DIED", "JOB_SUPERVISOR_ACTOR_START_FAILURE"
_NEVER_STARTED = "The head that accepted this job ended before it had started it."
# Ray does not give a job's entrypoint options back, so they are kept in its metadata.
_KEPT = "raykeeper.entrypoint"
_SELECTOR = "entrypoint_label_selector"
_OWN_PLACEMENT = (_SELECTOR, "entrypoint_resources", "entrypoint_num_gpus")


def placed(request: Mapping[str, Any], selector: Mapping[str, str]) -> dict[str, Any]:
    changed, metadata = dict(request), request.get("metadata")
    if isinstance(metadata, dict) and RESUBMIT in metadata:
        wishes = {name: value for name, value in request.items() if name.startswith("entrypoint_") and value}
        changed["metadata"] = {**metadata, _KEPT: json.dumps(wishes)}
    if not any(request.get(name) for name in _OWN_PLACEMENT):
        changed[_SELECTOR] = dict(selector)
    return changed


def supervisor_of(submission: str) -> tuple[str, str]:
    """The namespace and name of the actor that runs a job's entrypoint."""
    return SUPERVISORS, SUPERVISOR + submission


def supervised_by(actor_name: str) -> str | None:
    return actor_name.removeprefix(SUPERVISOR) if actor_name.startswith(SUPERVISOR) else None


def has_finished(job: Mapping[str, Any]) -> bool:
    return job.get("status") in ("SUCCEEDED", "STOPPED") or job.get("driver_exit_code") is not None


def is_unchanged(record: Mapping[str, Any], job: Mapping[str, Any]) -> bool:
    """The time tells a job from a later one of the same name."""
    return all(record.get(key) == job.get(key) for key in ("status", "start_time"))


def failure(job: Mapping[str, Any], alive: Collection[str], now: float) -> dict[str, Any]:
    """What changes in the record of a job that has no supervisor to run it, in the terms of Ray's monitor."""
    node = job.get("driver_node_id")
    if node is None:
        message = _NEVER_STARTED
    else:
        message = (
            "Job supervisor actor died." if node in alive else f"Job supervisor actor died with node {node}."
        )
    return {
        "status": "FAILED",
        "error_type": _DIED,
        "message": f"{message} Marked as failed by raykeeper.",
        "end_time": int(now * 1000),
    }


def how_lost(job: Mapping[str, Any], alive: Collection[str]) -> str:
    name, node = job["submission_id"], job.get("driver_node_id")
    if node and node not in alive:
        return f"The driver of job {name} died with node {node[:12]}."
    if node:
        return f"The supervisor of job {name} died, on node {node[:12]}."
    if (job.get("message") or "").startswith(_NEVER_STARTED):
        return f"Job {name} had not started when the head that accepted it ended."
    return f"The supervisor of job {name} died before it had started the job."


def was_lost(job: Mapping[str, Any], alive: Collection[str]) -> bool:
    """A driver that failed by itself has an exit code."""
    if not job.get("submission_id") or job.get("status") != "FAILED" or has_finished(job):
        return False
    node, error = job.get("driver_node_id"), job.get("error_type")
    return error == _DIED or bool(node and (node not in alive or error == _NOT_FOUND))


def resubmission(job: Mapping[str, Any]) -> dict[str, Any] | None:
    metadata = dict(job.get("metadata") or {})
    if not (left := _tries_left(job)):
        return None
    try:
        wishes = dict(json.loads(metadata.pop(_KEPT, "{}")))
    except (ValueError, TypeError):
        wishes = {}
    earlier = re.fullmatch(r"(.*)-retry(\d{1,9})", job["submission_id"], re.DOTALL)
    return {
        **wishes,
        "submission_id": f"{earlier[1]}-retry{int(earlier[2]) + 1}"
        if earlier
        else f"{job['submission_id']}-retry1",
        "entrypoint": job["entrypoint"],
        "runtime_env": job.get("runtime_env"),
        "metadata": {**metadata, RESUBMIT: str(left - 1)},
    }


def packages_to_keep(job: Mapping[str, Any]) -> list[str]:
    """Ray deletes a job's uploads when it ends, unless they were pinned in the last ten minutes."""
    environment = job.get("runtime_env") or {}
    if job.get("status") not in ("PENDING", "RUNNING") or not _tries_left(job):
        return []
    uris = [environment.get("working_dir"), *(environment.get("py_modules") or ())]
    names = (re.fullmatch(r"gcs://([\w.-]+)", uri, re.ASCII) for uri in uris if isinstance(uri, str))
    return [name[1] for name in names if name]


def _tries_left(job: Mapping[str, Any]) -> int:
    count = str((job.get("metadata") or {}).get(RESUBMIT, ""))
    return int(count) if re.fullmatch(r"[0-9]{1,6}", count) else 0
