"""Where PyTorch's flight recorder writes its dumps, and what one of them says."""

from __future__ import annotations

import re
from collections.abc import Iterable, Mapping
from dataclasses import dataclass

from raykeeper.errors import DamageError
from raykeeper.raycompat.plain_pickle import load_plain
from raykeeper.raycompat.stacks import guilty_frame
from raykeeper.records.stacks import CodeFrame, Stack

GROUP_THREADS = ("pt_nccl_", "pt_gloo_")  # A process has such threads while it is in a process group.
DEFAULT_GROUP = "default_pg"
_MOST_GROUPS, _MOST_CALLS, _MOST_FRAMES, _MOST_SIZES = 32, 16, 100, 8
_LONGEST_NAME, _LONGEST_PATH, _LONGEST_LIST = 100, 500, 1 << 18
_RANK = re.compile(r"\d{1,9}")
# In the others, ranks may differ in what they pass.
_OF_ONE_SHAPE = ("all_reduce", "broadcast", "reduce", "_all_gather_base", "_reduce_scatter_base")


def dump_prefixes(environ: Mapping[str, str]) -> list[str]:
    """A rank appends its number. Which of these it uses depends on PyTorch's version."""
    home = f"{environ.get('HOME', '/tmp')}/.cache"
    given = (environ.get(name) for name in ("TORCH_FR_DUMP_TEMP_FILE", "TORCH_NCCL_DEBUG_INFO_TEMP_FILE"))
    return [
        *filter(None, given),
        f"{environ.get('XDG_CACHE_HOME', home)}/torch/comm_lib_trace_rank_",
        f"{home}/torch/nccl_trace_rank_",
        "/tmp/nccl_trace_rank_",
    ]


@dataclass(frozen=True)
class CollectiveCall:
    """One rank's entry into a collective."""

    group: str
    description: str  # Of the group.
    number: int  # In the group. Every member counts alike.
    name: str
    shape: str  # Of its input, where all ranks must agree on that.
    time: float
    timeout: float
    is_open: bool | None  # Gloo does not tell one that ended from one that failed.
    frame: CodeFrame | None  # The user's.


@dataclass(frozen=True)
class FlightTrace:
    """What matters of one dump."""

    calls: Mapping[str, Mapping[int, CollectiveCall]]  # By group and number: the last, and any still open.
    members: Mapping[str, str]  # By group, as text. Gloo lists only its newest, and under no name.


def members_of(call: CollectiveCall, traces: Iterable[FlightTrace]) -> set[int]:
    names = (call.group, "") if call.description == DEFAULT_GROUP else (call.group,)
    lists = (trace.members.get(name, "") for trace in traces for name in names)
    return set(map(int, _RANK.findall(max(lists, key=len, default=""))))


def read_trace(pickle: bytes) -> FlightTrace:
    dump = load_plain(pickle)
    if not isinstance(dump, dict) or not isinstance(dump.get("entries"), list):
        raise DamageError("It lists no collectives.")
    config = dump.get("pg_config")
    entries = [one for one in dump["entries"] if isinstance(one, dict) and one.get("is_p2p") is not True]
    kept: dict[str, dict[int, dict[str, object]]] = {}
    for entry in reversed(entries):
        match entry:
            case {"process_group": [str(group), str()], "collective_seq_id": int(number)}:
                its = kept.setdefault(group[:_LONGEST_NAME], {})
                if not its or _is_open(entry):
                    its.setdefault(number, entry)
                if len(its) > _MOST_CALLS:  # The last and the earliest say most.
                    del its[list(its)[1]]
                if len(kept) == _MOST_GROUPS:
                    break
    calls = {
        group: {call.number: call for call in map(_call, its.values()) if call} for group, its in kept.items()
    }
    if entries and not any(calls.values()):
        raise DamageError("Its entries have a form that is unknown.")
    members = {}
    for group in ("", *calls):
        match config.get(group) if isinstance(config, dict) else None:
            case {"ranks": str(ranks)}:
                members[group] = ranks[:_LONGEST_LIST]
    return FlightTrace({group: its for group, its in calls.items() if its}, members)


def _is_open(entry: Mapping[str, object]) -> bool:
    return entry.get("state") != "completed" and entry.get("retired") is not True


def _call(entry: dict[str, object]) -> CollectiveCall | None:
    match entry:
        case {
            "process_group": [str(group), str(description)],
            "collective_seq_id": int(number),
            "profiling_name": str(name),
            "time_created_ns": int(created),
        } if 0 <= created < 1 << 63 and 0 <= number < 1 << 63:
            backend, _, name = name[:_LONGEST_NAME].rpartition(":")
            timeout = entry.get("timeout_ms")
            return CollectiveCall(
                group[:_LONGEST_NAME],
                description[:_LONGEST_NAME],
                number,
                name,
                _shape(entry.get("input_sizes")) if name in _OF_ONE_SHAPE else "",
                created / 1e9,
                min(max(timeout, 0), 1 << 40) / 1000 if isinstance(timeout, int) else 600.0,
                _is_open(entry) or (None if backend == "gloo" else False),
                guilty_frame(_stack(entry.get("frames"))),
            )
    return None


def _shape(sizes: object) -> str:
    match sizes:
        case [list(first)] if all(type(size) is int for size in first[:_MOST_SIZES]):
            return str(first[:_MOST_SIZES])[:_LONGEST_NAME]
    return ""


def _stack(frames: object) -> Stack:
    """Of Python. With `TORCH_FR_CPP_STACK` there are others among them."""
    stack = []
    for frame in frames[:_MOST_FRAMES] if isinstance(frames, list) else ():
        match frame:
            case {"filename": str(file), "line": int(line), "name": str(name)} if file.endswith(".py"):
                stack.append(CodeFrame(file[-_LONGEST_PATH:], line % (1 << 31), name[:_LONGEST_NAME]))
    return tuple(stack)
