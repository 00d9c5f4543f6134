"""Makes each fault of a GPU a finding, and the root of the errors that followed from it. No I/O."""

from __future__ import annotations

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from datetime import datetime

from raykeeper.diagnose.ends.exits import capital, finding
from raykeeper.diagnose.model import Certainty, Finding, Outcome, Quote, least
from raykeeper.records.gpus import HUNG, GpuEvent
from raykeeper.wording import counted

ONE_FAULT = 60.0  # The events of one GPU within this time.
_BY_WEIGHT = ("hardware", "code", "unknown", "wear", "consequence")
_OF_ITS_PROCESS = ("cuda-error", "gpu-fault", "native-crash", "worker-vanished", "worker-called-exit")
_OF_ITS_PEERS = ("nccl-error", "torch-distributed-timeout", "engine-dead", "engine-stall", "hang")
# A lost GPU is noticed at the next reading, and another node has another clock.
_EARLIEST = 15.0
_SOON, _LATEST = 120.0, 2400.0  # A collective can take half an hour to time out.
_BLAME = {
    "hardware": "The hardware or its driver is to blame, not your code.",
    "code": "Your code is most likely to blame, not the hardware.",
    "unknown": "Whether code or hardware is to blame is not known.",
}
_NOBODY = "No process of this Ray was seen on it."
_OF_CODE = (
    "Look for an index out of range. Run again with `CUDA_LAUNCH_BLOCKING=1` or under `compute-sanitizer` "
    "to get the true line. Suspect the GPU only if other programs fail on it too."
)


@dataclass(frozen=True)
class GpuFault:
    """One fault, as the weightiest of its events, and the workers and jobs that were on that GPU."""

    event: GpuEvent
    node: str
    host: str
    names: tuple[str, ...] = ()
    workers: tuple[str, ...] = ()
    jobs: tuple[str, ...] = ()
    earlier: int | None = None  # Faults of its hardware in the archive. None if they could not be counted.
    has_survived: bool = False  # All of those jobs succeeded.


def faults_among(events: Sequence[GpuEvent]) -> list[GpuEvent]:
    """The weightiest event of each burst on a GPU, unless that is only wear or a consequence."""
    bursts: list[list[GpuEvent]] = []
    latest: dict[int | None, list[GpuEvent]] = {}
    for event in sorted(events, key=lambda one: one.time):
        if event.index not in latest or event.time - latest[event.index][-1].time > ONE_FAULT:
            bursts.append([])
            latest[event.index] = bursts[-1]
        latest[event.index].append(event)
    leads = [
        min(burst, key=lambda one: (_BY_WEIGHT.index(one.meaning.blame), one.xid is None)) for burst in bursts
    ]
    return [lead for lead in leads if lead.meaning.blame in _BLAME]


def with_gpu_faults(
    findings: Sequence[Finding], faults: Sequence[GpuFault], wanted: Callable[[Finding], bool]
) -> list[Finding]:
    ranked = list(findings)
    # A fault of the GPU that a process was on explains its error better than one of an idle GPU.
    for fault in sorted(
        faults, key=lambda one: (not one.names, one.event.meaning.blame != "hardware", one.event.time)
    ):
        effects = [one for one in ranked if one.blame is None and _follows(one, fault)]
        is_telling = fault.event.meaning.blame == "hardware" or any(user.name for user in fault.event.users)
        found = _finding(fault, effects)
        if effects:
            ranked[ranked.index(effects[0])] = found
            ranked = [one for one in ranked if one not in effects]
        elif is_telling and wanted(found):
            before = [one for one in ranked if one.outcome == "fatal" or found.outcome == "recovered"]
            ranked.insert(len(before), found)
    return ranked


def _follows(found: Finding, fault: GpuFault) -> bool:
    event = fault.event
    delay = (found.time or math.inf) - event.time
    if not -_EARLIEST <= delay <= _LATEST or found.level == "node":
        return False
    is_its_job = not set(found.jobs).isdisjoint(fault.jobs)
    if found.cause in _OF_ITS_PEERS and is_its_job:
        return True
    # A process that has not started yet is on no GPU, and fails to find the one that is lost.
    is_unattributed = event.meaning.blame == "hardware" and not any(user.memory for user in event.users)
    if is_unattributed and found.node == fault.node and delay <= _SOON:
        return found.cause in ("cuda-error", "gpu-fault", "nccl-error")
    is_its_process = not set(found.workers).isdisjoint(fault.workers)
    is_a_gpus_error = found.cause in ("cuda-error", "gpu-fault")
    return delay <= _SOON and (
        (found.cause in _OF_ITS_PROCESS and is_its_process) or (is_a_gpus_error and is_its_job)
    )


def _finding(fault: GpuFault, effects: Sequence[Finding]) -> Finding:
    event, meaning = fault.event, fault.event.meaning
    gpu = "NVIDIA's driver" if event.index is None else f"GPU {event.index}"
    subject = f"{gpu} on {fault.host}"
    what = f"had {event.words}" if event.xid is not None else f"failed: {event.words}"
    users = f"{', '.join(fault.names)} {'was' if len(fault.names) == 1 else 'were'} on it."
    said = [f"{subject} {what}.", capital(users) if fault.names else _NOBODY]
    said.append(_BLAME[meaning.blame])
    if fault.earlier is not None and (fault.earlier or meaning.blame == "hardware"):
        count = counted(fault.earlier, "earlier fault") if fault.earlier else "no earlier fault"
        said.append(f"The archive has {count} of this GPU.")
    seen = f"{datetime.fromtimestamp(event.time):%H:%M:%S} {gpu} {event.model} {event.uuid}: {event.words}"
    found = finding("gpu-fault", "certain", subject, " ".join(said), Quote(f"{fault.node}/gpus", None, seen))
    outcome: Outcome = "recovered" if fault.has_survived or not fault.jobs else "unknown"
    found = replace(
        found,
        fix=_OF_CODE if meaning.blame == "code" else meaning.remedy,
        outcome=outcome,
        time=event.time,
        node=fault.node,
        workers=fault.workers,
        jobs=fault.jobs,
        names=fault.names,
        gpu=event.index,
        xid=event.xid,
        blame=meaning.blame,
    )
    return _with_effects(found, fault, effects) if effects else found


def _with_effects(found: Finding, fault: GpuFault, effects: Sequence[Finding]) -> Finding:
    lead = effects[0]
    is_proven = any(not set(one.workers).isdisjoint(fault.workers) for one in effects)
    is_soon = (lead.time or math.inf) - fault.event.time <= _SOON
    proof: Certainty = "certain" if is_proven and is_soon and fault.event.kind != HUNG else "likely"
    certainty = least(proof, "certain" if found.blame == "hardware" else "likely")
    fallen = [f"{one.subject} ({one.cause})" for one in effects]
    return replace(
        found,
        certainty=certainty,
        to_settle=None if certainty == "certain" else "`dmesg -T | grep Xid` on that host names the process.",
        evidence=(*found.evidence, *(quote for one in effects for quote in one.evidence[:2])),
        casualties=tuple(dict.fromkeys((*fallen, *(name for one in effects for name in one.casualties))))[:6],
        outcome=lead.outcome,
        workers=tuple(dict.fromkeys((*found.workers, *(id for one in effects for id in one.workers)))),
        jobs=tuple(dict.fromkeys((*found.jobs, *(id for one in effects for id in one.jobs)))),
        ended=tuple(dict.fromkeys(id for one in effects for id in one.ended)),
        more=lead.more,
        where=lead.where if found.blame == "code" else None,
        stuck_since=lead.stuck_since,
        seen_at=lead.seen_at,
        driver_pid=lead.driver_pid,
    )
