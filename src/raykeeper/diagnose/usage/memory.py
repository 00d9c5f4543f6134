"""Says how memory came to run out, on a node or on a GPU, and who held it. No I/O."""

from __future__ import annotations

import re
from collections.abc import Callable, Sequence
from dataclasses import replace

from raykeeper.diagnose.model import Finding
from raykeeper.diagnose.rules import CAUSES
from raykeeper.history.growth import growth_of
from raykeeper.history.usage import ConsumerUsage, consumers_in
from raykeeper.raycompat.node_metrics import OBJECT_STORE, OF_RAY
from raykeeper.records.witness import Consumer, GpuSample, GpuUser, HostSample, ProcessExit
from raykeeper.wording import duration_text, memory_text

OF_A_NODE, OF_A_GPU = ("kernel-oom", "ray-memory-monitor"), ("cuda-oom",)
IF_A_LEAK = "If it should not keep growing, find what it holds on to: more memory only puts this off."
_LATEST = 60.0  # A sample from longer before says nothing of the end.
_FAR_FROM_FULL, _A_JUMP, _FULL_GPU = 0.8, 0.1, 0.5
_NEARLY_FULL = 0.9
_LAST_SAMPLES, _MOST_NAMED = 3, 3
_SIGKILL = re.compile(r"killed by signal: Killed|SIGKILL|exit (?:code|status) (?:-9|137)\b")
_KILLED_CHILD = re.compile(rf"{_SIGKILL.pattern}|BrokenProcessPool|DataLoader worker .* exited unexpectedly")


def is_of_a_killed_child(found: Finding) -> bool:
    """Whether its error only says that a process which the program started got SIGKILL."""
    return found.cause in ("user-exception", "unknown") and bool(_KILLED_CHILD.search(found.error or ""))


def as_killed_child(found: Finding, has_run_out: bool) -> Finding:
    error, cause = (found.error or "").rstrip(". "), CAUSES["kernel-oom"]
    if not has_run_out and not _SIGKILL.search(error):
        return found  # A pool breaks when a process crashes, too.
    why = "when memory ran out" if has_run_out else "which is most often for lack of memory"
    return replace(
        found,
        cause=cause.id,
        certainty="likely" if has_run_out else "possible",
        summary=f"A process that {found.subject} had started was killed, {why}. It raised {error}.",
        fix=found.fix if found.outcome == "recovered" else cause.fix,
        to_settle=cause.to_settle,
    )


def has_run_out(samples: Sequence[HostSample], exits: Sequence[ProcessExit], when: float) -> bool:
    before = [one for one in samples if -_LATEST / 4 <= one.time - when <= 0 and one.memory_limit]
    return any(one.cgroup_ooms and abs(one.time - when) < _LATEST / 4 for one in exits) or any(
        (one.memory_peak or one.memory_used or 0) >= _NEARLY_FULL * (one.memory_limit or 0) for one in before
    )


def course_of_memory(samples: Sequence[HostSample], when: float) -> str | None:
    before = [one for one in samples if one.time <= when and one.consumers]
    # Ray reports a kill some time after it has freed the memory.
    recent = [one for one in before if when - one.time <= 5] or before[-1:]
    last = max(reversed(recent), key=lambda one: one.memory_used or 0, default=None)
    if not (last and last.memory_used and last.memory_limit) or when - last.time > _LATEST:
        return None
    held = [(one.time, _with_the_store(one)) for one in before if one.time <= last.time]
    present = [one for one in consumers_in(held) if one.memory[-1][0] == last.time]
    present.sort(key=lambda one: -one.memory[-1][1])
    largest = ", ".join(f"{_name(one)} {memory_text(one.memory[-1][1])}" for one in present[:_MOST_NAMED])
    grower, said = _grower(present, held, last.memory_limit), []
    if grower:
        said.append(f"{_name(grower)} {grower.growth}.")
    if last.memory_used < _FAR_FROM_FULL * last.memory_limit and not (grower and grower.growth.may_be_a_leak):
        ago, sizes = duration_text(max(1, when - last.time)), (last.memory_used, last.memory_limit)
        said.append(f"Memory jumped: {ago} before, {' of '.join(map(memory_text, sizes))} was in use.")
    elif not grower:
        whole = growth_of([(one.time, one.memory_used or 0) for one in before if one.time <= last.time])
        said.append(f"The node's memory {whole}, and no one actor or task accounts for that.")
    if (others := last.memory_used - (last.own_memory or last.memory_used)) > last.memory_limit / 4:
        said.append(f"{memory_text(others)} was held by no process of this Ray.")
    return " ".join([*said, f"Last seen largest: {largest}."])


def _with_the_store(sample: HostSample) -> tuple[Consumer, ...]:
    store = [Consumer(OBJECT_STORE, 0, 0, sample.store_used, 0)] if sample.store_used else []
    return (*sample.consumers, *store)


def _name(one: ConsumerUsage) -> str:
    return (
        f"{one.name} ({one.processes} processes)"
        if one.processes > 1 and one.name not in OF_RAY
        else one.name
    )


def _grower(
    present: Sequence[ConsumerUsage], held: Sequence[tuple[float, Sequence[Consumer]]], limit: int
) -> ConsumerUsage | None:
    """Whoever has just grown much, or else has gone on growing most."""
    earlier = {one.name: one.memory for one in held[max(0, len(held) - 1 - _LAST_SAMPLES)][1]}

    def lately(one: ConsumerUsage) -> int:
        return one.memory[-1][1] - earlier.get(one.name, 0)

    growing = [one for one in present if one.growth.kind != "none" and not one.growth.then]
    sudden = [one for one in growing if lately(one) >= _A_JUMP * limit and one.name not in OF_RAY]
    steady = [one for one in growing if one.growth.may_be_a_leak and one.growth.rise >= _A_JUMP * limit]
    return max(sudden, key=lately, default=None) or max(steady, key=lambda one: one.growth.rise, default=None)


def holders_of_gpu(
    samples: Sequence[HostSample], when: float, pid: int | None, name_of: Callable[[GpuUser], str]
) -> tuple[int, str] | None:
    """The GPU that a process was on, or else the fullest, and who held it."""
    near = [(one.time, gpu) for one in samples if -_LATEST <= one.time - when <= 3 for gpu in one.gpus]
    own = {gpu.index for _, gpu in near if any(user.pid == pid for user in gpu.users)}
    # The failed process may have let go by the next sample, and others may have done so long before.
    since = max((time for time, _ in near if time <= when), default=0)
    near = [(time, gpu) for time, gpu in near if time >= since and (gpu.index in own or not own)]
    time, gpu = max(near, key=lambda pair: _fullness(pair[1]), default=(0, None))
    if gpu is None or not (own or _fullness(gpu) >= _FULL_GPU):
        return None
    holders = [name_of(user) + (f" {memory_text(user.memory)}" if user.memory else "") for user in gpu.users]
    which = f"GPU {gpu.index}" if own or len({one.index for _, one in near}) == 1 else ""
    ago = f"{duration_text(when - time)} before" if when - time >= 1 else "then"
    sizes = f"{memory_text(gpu.memory or 0)} of {memory_text(gpu.total or 0)}"
    text = f"{which or f'The fullest GPU there, {gpu.index},'} had {sizes} in use {ago}"
    return gpu.index, text + (f": {', '.join(holders)}." if holders else ", by processes that are not known.")


def _fullness(gpu: GpuSample) -> float:
    return (gpu.memory or 0) / (gpu.total or 1)
