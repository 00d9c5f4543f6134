"""Ray Train's runs, their attempts and their workers, from the log of each run's controller.

Train's own record of these is off by default, and takes one more actor and the driver's consent. Only
with that does the controller log its transitions, so they are otherwise told from what it does.
"""

from __future__ import annotations

import re
from collections.abc import Iterable, Mapping, Sequence

from raykeeper.raycompat.libraries.entries import LogEntry, as_message, note_change
from raykeeper.raycompat.state.schemas import Row

LOG = re.compile(r"train/ray-train-sys-controller-(\w+)\.log")
KINDS = ("train_runs", "train_attempts", "train_workers")
_TRANSITION = re.compile(r"\[State Transition\] \w+ -> (\w+)")
_RUN_ID = re.compile(r"\brun_id=([0-9a-f]{32})")
_ATTEMPT = re.compile(r"Attempting to start training worker group of size (\d{1,9})")
_WORKER = re.compile(
    r"\(ip=(\S+?), pid=(\d{1,9})\) world_rank=(\d{1,9}), local_rank=(\d{1,9}), node_rank=(\d{1,9})"
)
_OF_A_RANK = re.compile(r"\[Rank ([\d, ]{1,9000})[^\]\n]*\]:?\n(.*?)(?=\[Rank \d|\Z)", re.DOTALL)
_OF_WORKERS = "Training failed due to worker errors:\n"
_ENDS = ("FINISHED", "ERRORED", "ABORTED")


def rows_of_controller(controller: str, entries: Iterable[LogEntry]) -> dict[str, list[Row]]:
    """By kind. `controller` is the id of its worker, which names a run that has not logged its own."""
    run: Row = {"train_run": controller[:32]}
    attempts: list[Row] = []
    shut_down = None  # When its workers were, if no others were started since.
    for when, text, source in entries:
        if "status" not in run:
            run |= {key: getattr(source, key) for key in ("job_id", "node_id", "actor_id")}
            note_change(run, when, "INITIALIZING")
        run["name"] = run.get("name") or source.run_name
        if id := text.startswith("PlacementGroupCleaner") and _RUN_ID.search(text):
            run["train_run"] = id[1]
        elif size := _ATTEMPT.match(text):
            _end_last(attempts, when, "FINISHED")  # As when a group is resized.
            note_change(run, when, "SCHEDULING")
            shut_down = None
            attempts.append(
                {"status": "PENDING", "workers": int(size[1]), "start_time_ms": when, "ranks": []}
            )
        elif text.startswith("Started training worker group") and attempts:
            attempts[-1].update(status="RUNNING", ranks=_WORKER.findall(text))
            note_change(run, when, "RUNNING")
        elif text.startswith("Worker group shutdown successful"):
            shut_down = when
        elif text.startswith("[FailurePolicy]"):
            run["error"] = (text.partition("Error: ")[2] or text).removeprefix(_OF_WORKERS)
            if text.startswith("[FailurePolicy] RAISE"):
                _change(run, attempts, when, "ERRORED")
            elif run["status"] == "RUNNING":
                note_change(run, when, "RESTARTING")
            _end_last(attempts, when, "ERRORED", run["error"])
        elif (transition := _TRANSITION.match(text)) and transition[1] != "SHUTTING_DOWN":
            _change(run, attempts, when, transition[1])
    if shut_down and run["status"] == "RUNNING":
        _change(run, attempts, shut_down, "FINISHED")
    run["attempts"] = len(attempts)
    common = {key: run.get(key) for key in ("train_run", "name", "job_id")}
    for number, attempt in enumerate(attempts, 1):
        attempt |= {**common, "number": number, "attempt": f"{run['train_run'][:12]}/{number}"}
    workers = [{**common, **row} for attempt in attempts for row in _workers(attempt)]
    return dict(zip(KINDS, ([run] if "status" in run else [], attempts, workers), strict=True))


def _change(run: Row, attempts: Sequence[Row], when: int, status: str) -> None:
    error = run.get("error", "") if status == "ERRORED" else ""
    note_change(run, when, status, as_message(error))
    if status in _ENDS:
        run["end_time_ms"] = when
        _end_last(attempts, when, status, error)


def _end_last(attempts: Sequence[Row], when: int, status: str, error: str = "") -> None:
    if attempts and attempts[-1]["status"] not in _ENDS:
        attempts[-1].update(status=status, end_time_ms=when, message=as_message(error), error=error)


def _workers(attempt: Row) -> Iterable[Row]:
    """When one rank fails, Train ends the others."""
    errors = {
        rank: as_message(error)
        for ranks, error in _OF_A_RANK.findall(attempt.get("error", ""))
        for rank in re.findall(r"\d+", ranks)
    }
    for ip, pid, rank, local, node in attempt["ranks"]:
        is_spared = attempt["status"] == "ERRORED" and rank not in errors
        yield {
            "train_worker": f"{attempt['attempt']}/{rank}",
            **{key: attempt.get(key) for key in ("attempt", "start_time_ms", "end_time_ms")},
            "ip": ip,
            "pid": int(pid),
            "rank": int(rank),
            "local_rank": int(local),
            "node_rank": int(node),
            "status": "ABORTED" if is_spared else attempt["status"],
            "message": errors.get(rank),
        }


def runs_reply(rows: Mapping[str, Sequence[Row]]) -> Row:
    """As `/api/train/v2/runs/v1` gives them, less the settings, which are not logged."""

    def course(row: Row) -> Row:
        times = {
            f"{end}_time_ns": row[f"{end}_time_ms"] and row[f"{end}_time_ms"] * 10**6
            for end in ("start", "end")
        }
        return {"status": row["status"], "status_detail": row["message"] or None, **times}

    def workers(attempt: Row) -> list[Row]:
        return [
            {
                **{key: one[key] for key in ("local_rank", "node_rank", "actor_id", "node_id", "pid")},
                "world_rank": one["rank"],
                "node_ip": one["ip"],
                "status": "DEAD" if one["status"] in _ENDS else "ALIVE",
            }
            for one in sorted(rows["train_workers"], key=lambda one: one["rank"])
            if one["attempt"] == attempt["attempt"]
        ]

    return {
        "train_runs": [
            {
                "id": run["train_run"],
                "name": run["name"],
                "job_id": run["job_id"],
                "controller_actor_id": run["actor_id"],
                **course(run),
                "attempts": [
                    {
                        "run_id": run["train_run"],
                        "attempt_id": one["attempt"],
                        **course(one),
                        "workers": workers(one),
                    }
                    for one in reversed(rows["train_attempts"])
                    if one["train_run"] == run["train_run"]
                ],
            }
            for run in rows["train_runs"]
        ]
    }
