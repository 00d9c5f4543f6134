"""The kinds of state, of Ray itself and of its libraries: their columns, their ends, and their filters."""

from __future__ import annotations

from collections.abc import Callable, Iterable
from typing import Any, NamedTuple

from raykeeper.errors import UsageError

Row = dict[str, Any]
Filter = tuple[str, str, object]
_TEXTS = (
    "job_id submission_id node_id actor_id worker_id placement_group_id driver_node_id creator_job_id type "
    "status state name class_name entrypoint message state_message exit_detail exit_type worker_type node_ip "
    "ip node_name error_type error_message formatted_exception_string node_ip_address"
)
_NUMBERS = "start_time end_time start_time_ms end_time_ms driver_exit_code"
_OBJECTS = "driver_info death_cause metadata labels resources_total required_resources"
_TYPES: dict[str, type | tuple[type, ...]] = {
    **dict.fromkeys(_TEXTS.split(), str),
    **dict.fromkeys(_NUMBERS.split(), (int, float)),
    **dict.fromkeys(_OBJECTS.split(), dict),
    "pid": (int, str),
}
_LARGEST = 1 << 64


class StateSchema(NamedTuple):
    """What is known of one kind of Ray's state."""

    columns: list[str]  # The id comes first.
    brief: list[str]  # The columns of a list without `detail`.
    blanks: Row  # Ray's clients refuse a whole list if one row lacks one of these, as a row from logs may.
    status: str
    ends: tuple[object, ...]  # The values of `status` that nothing follows.
    cut_off: Callable[[int, str, str], Row]  # The changes that end a row, from a time, a reason and a type.
    started: str = ""  # The column that orders rows.
    library: str = ""  # That of `raycompat.libraries` which gives it, unless Ray's State API does.

    @property
    def id(self) -> str:
        return self.columns[0]


def _words(text: str) -> list[str]:
    return text.split()


def _of_library(library: str, brief: str, more: str, ends: str) -> StateSchema:
    """`brief` is what a table shows. What is cut off gets the first of `ends`."""
    return StateSchema(
        columns=list(dict.fromkeys(_words(f"{brief} {more} job_id start_time_ms end_time_ms message"))),
        brief=_words(brief),
        blanks={},
        status="status",
        ends=tuple(ends.split()),
        cut_off=lambda at, why, _: {"status": ends.partition(" ")[0], "message": why, "end_time_ms": at},
        started="start_time_ms",
        library=library,
    )


#: Every kind of state. A dashboard is polled for those of the State API in this order.
SCHEMAS = {
    "jobs": StateSchema(
        columns=_words(
            "job_id submission_id type driver_info status entrypoint message error_type start_time end_time "
            "metadata runtime_env driver_agent_http_address driver_node_id driver_exit_code"
        ),
        brief=_words("job_id submission_id entrypoint type status message error_type driver_info"),
        blanks={"entrypoint": ""},
        status="status",
        ends=("SUCCEEDED", "FAILED", "STOPPED"),
        cut_off=lambda at, why, error: {
            "status": "FAILED",
            "message": why,
            "error_type": error,
            "end_time": at,
        },
        started="start_time",
    ),
    "actors": StateSchema(
        columns=_words(
            "actor_id class_name state job_id name node_id pid ray_namespace serialized_runtime_env "
            "required_resources death_cause is_detached placement_group_id repr_name num_restarts "
            "num_restarts_due_to_lineage_reconstruction num_restarts_due_to_node_preemption call_site "
            "label_selector fallback_strategy"
        ),
        brief=_words("actor_id class_name state job_id name node_id pid ray_namespace"),
        blanks={
            "class_name": "",
            "job_id": "",
            "num_restarts": 0,
            "num_restarts_due_to_lineage_reconstruction": 0,
            "num_restarts_due_to_node_preemption": 0,
        },
        status="state",
        ends=("DEAD",),
        cut_off=lambda _, why, __: {
            "state": "DEAD",
            "death_cause": {"actor_died_error_context": {"error_message": why}},
        },
    ),
    "workers": StateSchema(
        columns=_words(
            "worker_id is_alive worker_type exit_type node_id ip pid exit_detail worker_launch_time_ms "
            "worker_launched_time_ms start_time_ms end_time_ms debugger_port num_paused_threads"
        ),
        brief=_words("worker_id is_alive worker_type exit_type node_id ip pid"),
        blanks={"is_alive": False, "worker_type": "WORKER", "node_id": "", "ip": "", "pid": 0},
        status="is_alive",
        ends=(False,),
        cut_off=lambda at, why, _: {"is_alive": False, "exit_detail": why, "end_time_ms": at},
        started="start_time_ms",
    ),
    "nodes": StateSchema(
        columns=_words(
            "node_id node_ip is_head_node state state_message node_name resources_total labels "
            "start_time_ms end_time_ms"
        ),
        brief=_words("node_id node_ip is_head_node state state_message node_name resources_total labels"),
        blanks={"node_ip": "", "node_name": "", "is_head_node": False, "resources_total": {}, "labels": {}},
        status="state",
        ends=("DEAD",),
        cut_off=lambda at, why, _: {"state": "DEAD", "state_message": why, "end_time_ms": at},
        started="start_time_ms",
    ),
    "placement_groups": StateSchema(
        columns=_words(
            "placement_group_id name creator_job_id state bundles is_detached stats topology_strategy "
            "topology_assignments"
        ),
        brief=_words("placement_group_id name creator_job_id state"),
        blanks={"name": "", "creator_job_id": ""},
        status="state",
        ends=("REMOVED",),
        cut_off=lambda *_: {"state": "REMOVED"},
    ),
    "tasks": StateSchema(
        columns=_words(
            "task_id attempt_number name state job_id actor_id type func_or_class_name parent_task_id "
            "node_id worker_id worker_pid error_type language required_resources runtime_env_info "
            "placement_group_id events profiling_data creation_time_ms start_time_ms end_time_ms "
            "task_log_info error_message is_debugger_paused call_site label_selector fallback_strategy"
        ),
        brief=_words(
            "task_id attempt_number name state job_id actor_id type func_or_class_name parent_task_id "
            "node_id worker_id worker_pid error_type"
        ),
        blanks={
            "name": "",
            "job_id": "",
            "type": "NORMAL_TASK",
            "func_or_class_name": "",
            "parent_task_id": "",
        },
        status="state",
        ends=("FINISHED", "FAILED"),
        cut_off=lambda at, why, error: {
            "state": "FAILED",
            "error_type": error,
            "error_message": why,
            "end_time_ms": at,
        },
        started="creation_time_ms",
    ),
    "applications": _of_library(
        "serve", "application status start_time_ms changes message", "", "STOPPED DELETED DEPLOY_FAILED"
    ),
    "deployments": _of_library(
        "serve",
        "deployment status target start_time_ms changes message",
        "application name",
        "STOPPED DELETED DEPLOY_FAILED",
    ),
    "replicas": _of_library(
        "serve",
        "replica deployment status node_id pid start_time_ms end_time_ms message",
        "application actor_id changes",
        "STOPPED",
    ),
    "datasets": _of_library(
        "data",
        "dataset status job_id rows blocks start_time_ms plan message",
        "node_id",
        "ABORTED FINISHED FAILED",
    ),
    "operators": _of_library(
        "data",
        "operator name status rows blocks tasks failed_tasks message",
        "dataset index queued_blocks spilled_bytes",
        "ABORTED FINISHED FAILED",
    ),
    "train_runs": _of_library(
        "train",
        "train_run name status job_id attempts start_time_ms end_time_ms message",
        "actor_id node_id changes",
        "ABORTED FINISHED ERRORED",
    ),
    "train_attempts": _of_library(
        "train",
        "attempt name status workers start_time_ms end_time_ms message",
        "train_run number",
        "ABORTED FINISHED ERRORED",
    ),
    "train_workers": _of_library(
        "train",
        "train_worker name rank status ip pid worker_id message",
        "train_run attempt local_rank node_rank node_id actor_id",
        "ABORTED FINISHED ERRORED",
    ),
}
#: Those of the State API.
LISTED = tuple(kind for kind, schema in SCHEMAS.items() if not schema.library)
_BOOLEANS = {"true": True, "1": True, "false": False, "0": False}


def schema_of(kind: str) -> StateSchema:
    if kind not in SCHEMAS:
        raise UsageError(f"Ray has no table of {kind!r}. Choose one of {', '.join(SCHEMAS)}.")
    return SCHEMAS[kind]


def id_of(kind: str, row: Row) -> str:
    return str(row.get("submission_id") or row.get(SCHEMAS[kind].id) or "")


def has_ended(kind: str, row: Row) -> bool:
    return row.get(SCHEMAS[kind].status) in SCHEMAS[kind].ends


def complete(kind: str, row: Row) -> Row:
    return {**dict.fromkeys(SCHEMAS[kind].columns), **row}


def fold(kind: str, rows: Iterable[Row]) -> Row:
    """One row from several accounts of it, the most trusted last. What has ended stays ended."""
    folded: Row = {}
    for row in rows:
        known = {key: value for key, value in row.items() if value is not None}
        stale = has_ended(kind, folded) and not has_ended(kind, row)
        folded = {**known, **folded} if stale else {**folded, **known}
    return folded


def compile_filter(kind: str, condition: Filter) -> tuple[str, Callable[[object], bool]]:
    """The column and a test of its value. As in Ray, case is ignored and text stands for numbers too."""
    key, predicate, wanted = condition
    column, columns = key.lower(), schema_of(kind).columns
    if column not in columns:
        raise UsageError(f"Cannot filter {kind} by {key!r}. Choose one of {', '.join(columns)}.")
    if predicate not in ("=", "!="):
        raise UsageError(f"Cannot filter {kind} with {predicate!r}. Use = or !=.")
    text, equal = str(wanted).lower(), predicate == "="

    def passes(value: object) -> bool:
        if isinstance(value, bool):
            return (value is _BOOLEANS.get(text)) == equal
        return (value is not None and str(value).lower() == text) == equal

    return column, passes


def well_typed(row: Row) -> Row:
    """Rows come from files that anyone may have written. A value of the wrong type counts as unknown."""
    kept = _fitting(row)
    if driver := kept.get("driver_info"):
        kept["driver_info"] = _fitting(driver)
    if cause := kept.get("death_cause"):
        kept["death_cause"] = {k: _fitting(v) if isinstance(v, dict) else v for k, v in cause.items()}
    return kept


def is_number(value: object) -> bool:
    return isinstance(value, int | float) and -_LARGEST <= value <= _LARGEST


def _fitting(row: Row) -> Row:
    return {column: value if _fits(column, value) else None for column, value in row.items()}


def _fits(column: str, value: object) -> bool:
    if isinstance(value, int | float) and not is_number(value):
        return False
    return isinstance(value, _TYPES.get(column, object))
