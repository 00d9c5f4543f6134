"""Ray Data's datasets and their operators, from the log that it keeps of each dataset.

A process writes to one such log at a time, so a log may also tell of the datasets that ran beside its own.
"""

from __future__ import annotations

import re
from collections.abc import Iterable, Sequence

from raykeeper.raycompat.libraries.entries import LogEntry, as_message
from raykeeper.raycompat.state.schemas import Row

LOG = re.compile(r"ray-data/ray-data-(?!errors\.log)(.+)\.log")
ERROR_LOGS = ("ray-data/ray-data-errors.log", "ray-data/ray-data.log")  # The first that there is.
_PLAN = re.compile(r"Execution plan of Dataset (.+?): (.+)")
_OPERATOR = re.compile(r"\w+\[(.*?)\](?= -> |, |$)")
_END = re.compile(r"Shutting down executor for dataset (.+?) \((completed|failed with )(.*)\)", re.DOTALL)
_TOLD_END = re.compile(r"\W{0,8}Dataset (.+?) execution (finished|failed)")
_COMPLETED = re.compile(r"Operator \w+\[(.*)\] completed\. Operator Metrics:\n")
_RAISED = re.compile(r'An exception was raised from a task of operator "(.*)"\. Dataset execution will now')
_METRICS = {
    "row_outputs_taken": "rows",
    "num_outputs_taken": "blocks",
    "num_tasks_finished": "tasks",
    "num_tasks_failed": "failed_tasks",
    "num_external_inqueue_blocks": "queued_blocks",
    "obj_store_mem_spilled": "spilled_bytes",
}
_METRIC = re.compile(rf"'({'|'.join(_METRICS)})': (\d{{1,18}})")
_INPUT = "Input"
_TRACE, _TRACE_WITHIN_MS = "Full stack trace:\n", 10_000
# Live, these come from Prometheus, and are 0 without it.
_GAUGES = ("current_bytes", "cpu_usage_cores", "gpu_usage_cores", "memory_usage_bytes")


class DataHistory:
    """The datasets of one node, by id, each with its `operators`."""

    def __init__(self) -> None:
        self.datasets: dict[str, Row] = {}
        self._open: dict[str, Row] = {}

    def read(self, own: str, entries: Iterable[LogEntry]) -> None:
        """One log, of the dataset `own`. Give the logs in the order of their starts."""
        for when, text, _ in entries:
            if plan := _PLAN.match(text):
                self._begin(plan[1], _OPERATOR.findall(plan[2]), when)
            elif text.startswith("Operator Metrics:\n"):
                lines = [line.partition(": {'") for line in text.split("\n")[1:] if line]
                for (_, _, metrics), operator in zip(
                    lines, self._all(own, [one[0] for one in lines]), strict=False
                ):
                    operator.update(_numbers(metrics))
            elif completed := _COMPLETED.match(text):
                self._first(own, completed[1]).update(_numbers(text), status="FINISHED", end_time_ms=when)
            elif raised := _RAISED.match(text):
                self._first(own, raised[1]).update(status="FAILED", end_time_ms=when)
            elif end := _END.match(text):
                self._end(end[1], when, None if end[2] == "completed" else end[3])
            elif end := _TOLD_END.match(text):
                self._end(end[1], when, None if end[2] == "finished" else "")

    def read_errors(self, entries: Iterable[LogEntry]) -> None:
        """A dataset's own log has only the type of its error."""
        operators = (one for dataset in self.datasets.values() for one in dataset["operators"])
        failed = [one for one in operators if one["status"] == "FAILED"]
        for when, text, _ in (entry for entry in entries if entry.message.startswith(_TRACE)):
            for one in failed:
                if (
                    0 <= when - one["end_time_ms"] < _TRACE_WITHIN_MS
                    and one["name"] in text
                    and "message" not in one
                ):
                    error = text.removeprefix(_TRACE).partition("\nThe above exception was the direct cause")[
                        0
                    ]
                    one["message"] = self.datasets[one["dataset"]]["message"] = as_message(error)

    def _begin(self, id: str, names: Sequence[str], when: int) -> None:
        common = {"dataset": id, "status": "RUNNING", "start_time_ms": when}
        operators = [
            {**common, "operator": f"{id}/{index}", "index": index, "name": name}
            for index, name in enumerate(names)
        ]
        plan = " -> ".join(name for name in names if name != _INPUT)
        self.datasets[id] = self._open[id] = {**common, "plan": plan, "operators": operators}

    def _candidates(self, own: str) -> list[Row]:
        return sorted(self._open.values(), key=lambda one: (one["dataset"] != own, -one["start_time_ms"]))

    def _all(self, own: str, names: Sequence[str]) -> list[Row]:
        plans = (one["operators"] for one in self._candidates(own))
        return next((one for one in plans if [operator["name"] for operator in one] == names), [])

    def _first(self, own: str, name: str) -> Row:
        operators = (operator for one in self._candidates(own) for operator in one["operators"])
        return next((one for one in operators if (one["name"], one["status"]) == (name, "RUNNING")), {})

    def _end(self, id: str, when: int, error: str | None) -> None:
        if dataset := self._open.pop(id, None):
            status = "FINISHED" if error is None else "FAILED"
            dataset.update(status=status, end_time_ms=when, message=as_message(error or ""))
            for operator in dataset["operators"]:
                if operator["status"] == "RUNNING":
                    operator.update(status="FINISHED" if error is None else "ABORTED", end_time_ms=when)


def _numbers(text: str) -> Row:
    """Blocks that wait to be taken have been made all the same."""
    numbers: Row = {_METRICS[name]: int(value) for name, value in _METRIC.findall(text)}
    for name, column in (("rows_task_outputs_generated", "rows"), ("num_task_outputs_generated", "blocks")):
        if made := re.search(rf"'{name}': (\d{{1,18}})", text):
            numbers[column] = max(numbers.get(column, 0), int(made[1]))
    return numbers


def output_of(dataset: Row) -> Row:
    """A write gives one row for each task. And what its reader leaves early is not counted in the log."""
    last = dataset["operators"][-1] if dataset["operators"] else {}
    is_uncounted = last.get("status") == "FINISHED" and not (last.get("tasks") or last.get("rows"))
    is_unknown = is_uncounted or last.get("name", "").endswith("Write")
    return {key: None if is_unknown else last.get(key) for key in ("rows", "blocks")}


def datasets_reply(datasets: Sequence[Row], operators: Sequence[Row]) -> Row:
    """As `/api/data/datasets/JOB` gives them."""
    own: dict[str, list[Row]] = {dataset["dataset"]: [] for dataset in datasets}
    for operator in sorted(operators, key=lambda one: one["index"]):
        named = {"operator": f"{operator['name']}_{operator['index']}", "name": operator["name"]}
        queued = {"queued_blocks": operator["queued_blocks"] or 0}
        own.get(operator["dataset"], []).append({**named, **_progress(operator), **queued})
    return {
        "datasets": [
            {
                "dataset": one["dataset"],
                "job_id": one["job_id"],
                **_progress(one),
                "start_time": one["start_time_ms"] / 1000,
                "end_time": one["end_time_ms"] and one["end_time_ms"] / 1000,
                "operators": own[one["dataset"]],
            }
            for one in datasets
        ]
    }


def _progress(row: Row) -> Row:
    """The total is not logged until the end."""
    is_whole, blocks = row["status"] == "FINISHED", row["blocks"] or 0
    rows = None if row.get("name") == _INPUT else row["rows"] or 0
    return {
        "state": "FAILED" if row["status"] == "ABORTED" else row["status"],
        "progress": blocks,
        "total": blocks if is_whole else 0,
        "total_rows": rows,
        "ray_data_output_rows": {"max": rows or 0},
        "ray_data_spilled_bytes": {"max": row.get("spilled_bytes") or 0},
        **{f"ray_data_{name}": {"value": 0, "max": 0} for name in _GAUGES},
    }
