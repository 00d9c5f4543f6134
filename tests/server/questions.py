"""Run as a script: asks one address through Ray's own clients, and writes the answers as JSON.

questions.py HTTP_ADDRESS GCS_ADDRESS FILE
"""

import asyncio
import json
import os
import sys
from pathlib import Path

import requests
from ray.job_submission import JobSubmissionClient
from ray.util import state


def ask(http, gcs):
    client = JobSubmissionClient(http)
    jobs = {job.submission_id: job for job in client.list_jobs() if job.submission_id}
    own = [("job_id", "=", jobs["good"].job_id)]

    def rows(lister, key, **options):
        found = lister(address=http, **options)
        return {f"{row[key]}/{row.get('attempt_number')}": row.asdict() for row in found}

    def log(**which):
        return "".join(state.get_log(address=gcs, **which))

    async def follow(name):
        return "".join([lines async for lines in client.tail_job_logs(name)])

    tasks = rows(state.list_tasks, "task_id", filters=own, detail=True)
    actors = rows(state.list_actors, "actor_id", filters=own, detail=True)
    (failed,) = state.list_tasks(address=http, filters=[*own, ("state", "=", "FAILED")])
    (actor,) = actors.values()
    node = jobs["good"].driver_node_id
    # Only the front end asks for this.
    lineage = requests.get(
        f"{http}/api/v0/tasks/summarize?summary_by=lineage"
        f"&filter_keys=job_id&filter_predicates=%3D&filter_values={jobs['good'].job_id}",
        headers={"Authorization": f"Bearer {os.environ.get('RAY_AUTH_TOKEN')}"},
    ).json()["data"]["result"]["result"]["node_id_to_summary"]
    return {
        "jobs": jobs,
        "status": {name: client.get_job_status(name) for name in jobs},
        "job by its other id": client.get_job_info(jobs["good"].job_id).submission_id,
        "job logs": {name: client.get_job_logs(name) for name in jobs},
        "followed job log": asyncio.run(follow("bad")),
        "list jobs": rows(state.list_jobs, "submission_id", filters=[("type", "=", "SUBMISSION")]),
        "tasks": rows(state.list_tasks, "task_id", filters=own),
        "task errors": {key: task["error_message"] for key, task in tasks.items()},
        "get task": state.get_task(failed.task_id, address=http).error_type,
        "actors": actors,
        "worker": rows(state.list_workers, "worker_id", filters=[("pid", "=", actor["pid"])], detail=True),
        "nodes": [(n.node_id, n.node_ip, n.is_head_node, n.resources_total) for n in state.list_nodes(http)],
        "groups": rows(state.list_placement_groups, "placement_group_id"),
        "task summary": state.summarize_tasks(http)["cluster"]["summary"]["square"],
        "actor summary": state.summarize_actors(http),
        "lineage": _outline(lineage["cluster"]["summary"]),
        "log of a job": log(submission_id="good", node_id=node),
        "log of a task": log(task_id=failed.task_id),
        "log of an actor": log(actor_id=actor["actor_id"]),
        "log of a process": log(node_id=node, pid=actor["pid"], suffix="err"),
        "tail of a file": log(node_id=node, filename="job-driver-good.log", tail=2),
        "log files": {g: sorted(n) for g, n in state.list_logs(gcs, node, glob_filter="job*").items()},
    }


def _outline(branches):
    return sorted(
        [b["name"], b["type"], sorted(b["state_counts"].items()), _outline(b["children"])] for b in branches
    )


if __name__ == "__main__":
    Path(sys.argv[3]).write_text(json.dumps(ask(*sys.argv[1:3]), default=vars))
