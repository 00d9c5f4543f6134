"""One row a job, from accounts that know it by its submission id, its job id, or both."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Iterable

from raykeeper.raycompat.state.schemas import Row, fold

_BRIEF_TEXT = 300


def fold_jobs(accounts: Iterable[Row]) -> list[Row]:
    """`accounts` come with the most trusted last."""
    rows = list(accounts)
    submissions = submissions_by_job(rows)
    grouped: dict[tuple[bool, str], list[Row]] = defaultdict(list)
    for row in rows:
        submission = row.get("submission_id") or submissions.get(row.get("job_id") or "")
        if submission and not row.get("submission_id"):
            # To Ray a driver that has exited has succeeded. Only its submission knows better.
            row = {key: row.get(key) for key in ("job_id", "driver_info", "driver_node_id")}
        grouped[bool(submission), str(submission or row.get("job_id"))].append(row)
    return [_with_status(fold("jobs", group)) for group in grouped.values()]


def submissions_by_job(accounts: Iterable[Row]) -> dict[str, str]:
    """An entrypoint may run several drivers, of which its row names only one."""
    return {row["job_id"]: row["submission_id"] for row in accounts if _knows_both_ids(row)}


def brief_job(row: Row) -> Row:
    """What a list of jobs shows: small enough for a summary."""
    return {
        key: value[:_BRIEF_TEXT] if key in ("entrypoint", "message") else value
        for key, value in row.items()
        if value is not None and key not in ("runtime_env", "metadata", "driver_agent_http_address")
    }


def _with_status(job: Row) -> Row:
    """A job whose driver has joined the cluster runs, even if the last word of it was that it waited."""
    if job.get("status") == "PENDING" and job.get("job_id"):
        return {**job, "status": "RUNNING"}
    return {"status": "RUNNING", **job}


def _knows_both_ids(row: Row) -> bool:
    return bool(row.get("job_id") and row.get("submission_id"))
