"""Whether this host's GPUs can be seen, are healthy, and are free of leftovers."""

from __future__ import annotations

import contextlib
import os
from collections.abc import Mapping, Sequence
from typing import NamedTuple

from raykeeper.collect.usage.gpu_reader import GpuReading, GpuReport, ReportPipe, has_driver, start_reader
from raykeeper.doctor.check import Check, failure, passed, unknown, warning
from raykeeper.host import processes
from raykeeper.raycompat.process.daemons import RAYLET
from raykeeper.raycompat.stacks import title_of
from raykeeper.wording import counted, memory_text

VISIBLE, HEALTHY, HELD = IDS = ("gpu-visible", "gpu-fault", "gpu-held")
_PATIENCE = 5.0
_UNCLAIMED = 0.1  # Of a GPU's memory. The driver itself reserves less.
_NOT_LOADED = "Driver Not Loaded"


class GpuHolder(NamedTuple):
    """A process on a GPU."""

    gpu: int
    pid: int
    memory: int
    name: str
    is_leftover: bool  # A worker of Ray's, or an engine of one, with no raylet above it.


def examine(environ: Mapping[str, str]) -> list[Check]:
    """Nothing on a host with no NVIDIA driver."""
    if not has_driver():
        return []
    reader, report = start_reader(), None
    try:
        with contextlib.suppress(EOFError):
            report = ReportPipe(reader).next(_PATIENCE)
    finally:
        reader.kill()
    gpus = report.gpus if report else ()
    holders = [_holder(gpu.index, pid, size or 0) for gpu in gpus for pid, size in gpu.holders or ()]
    return check_gpus(report, holders, environ.get("CUDA_VISIBLE_DEVICES"))


def check_gpus(report: GpuReport | None, holders: Sequence[GpuHolder], chosen: str | None) -> list[Check]:
    if report is None:
        summary = f"The NVIDIA driver gave no answer in {_PATIENCE:.0f} s."
        return [unknown(id, summary, "See whether `nvidia-smi` hangs too.") for id in IDS]
    if report.error == _NOT_LOADED and chosen is None and not os.path.exists("/dev/nvidiactl"):
        return []  # A machine without GPUs, which shares its software with those that have some.
    if report.error:
        return [failure(VISIBLE, f"The NVIDIA driver cannot be used: {report.error}.", "Run `nvidia-smi`.")]
    gpus = report.gpus
    if not gpus or chosen in ("", "-1"):
        why = "CUDA_VISIBLE_DEVICES hides every GPU." if gpus else "The NVIDIA driver shows no GPU."
        return [warning(VISIBLE, why, "If you need one, ask your scheduler for it, and unset that variable.")]
    return [_visible(gpus, chosen), _healthy(gpus), _held(gpus, holders)]


def _visible(gpus: Sequence[GpuReading], chosen: str | None) -> Check:
    models = ", ".join(dict.fromkeys(gpu.model for gpu in gpus if gpu.model))
    summary = f"The driver shows {counted(len(gpus), 'GPU')} ({models})."
    if absent := [one for one in (chosen or "").split(",") if one.isdecimal() and int(one) >= len(gpus)]:
        summary += f" CUDA_VISIBLE_DEVICES names {', '.join(absent)}, which it does not have."
        return warning(VISIBLE, summary, "They count from 0, also in a container or a Slurm job.")
    return passed(VISIBLE, summary)


def _healthy(gpus: Sequence[GpuReading]) -> Check:
    broken, worn = [], []
    for gpu in gpus:
        if gpu.is_lost:
            broken.append(f"GPU {gpu.index} is lost to the driver.")
        elif gpu.has_failed_remap:
            broken.append(f"GPU {gpu.index} could not retire a bad row of memory.")
        elif gpu.uncorrected:
            worn.append(f"GPU {gpu.index} has had {counted(gpu.uncorrected, 'uncorrectable memory error')}.")
        elif gpu.awaits_remap:
            worn.append(f"GPU {gpu.index} needs a reset to retire a bad row of memory.")
        elif gpu.throttled not in ("", "power cap"):
            worn.append(f"GPU {gpu.index} is throttled: {gpu.throttled}.")
    if broken or worn:
        return (failure if broken else warning)(HEALTHY, " ".join((*broken, *worn)))
    if silent := [str(gpu.index) for gpu in gpus if gpu.total is None]:
        return unknown(HEALTHY, f"The driver tells nothing of GPU {', '.join(silent)}.")
    return passed(HEALTHY, "No GPU is lost or throttled, or reports an error of memory.")


def _held(gpus: Sequence[GpuReading], holders: Sequence[GpuHolder]) -> Check:
    def listed(some: Sequence[GpuHolder]) -> str:
        return "; ".join(
            f"pid {one.pid} ({one.name}) holds {memory_text(one.memory)} of GPU {one.gpu}" for one in some[:8]
        )

    if leftovers := [one for one in holders if one.is_leftover]:
        fix = "`raykeeper clean` lists what is yours to end. For the rest, ask its owner."
        return warning(HELD, f"Left by a Ray that has gone: {listed(leftovers)}.", fix)
    for gpu in gpus:
        if not any(one.name for one in holders if one.gpu == gpu.index) and (
            (gpu.memory or 0) > _UNCLAIMED * (gpu.total or 0)
        ):
            summary = f"{memory_text(gpu.memory or 0)} of GPU {gpu.index} is held by no process in sight."
            return unknown(HELD, summary, "Run `nvidia-smi` on the host, outside any container.")
    known = [one for one in holders if one.name]
    return passed(
        HELD, f"In use, but by no leftover of Ray's: {listed(known)}." if known else "No process holds one."
    )


def _holder(gpu: int, pid: int, memory: int) -> GpuHolder:
    lineage: list[processes.Process] = []
    while process := processes.observe(lineage[-1].parent if lineage else pid):
        lineage.append(process)
    if not lineage:
        return GpuHolder(gpu, pid, memory, "", False)
    titles = [title for one in lineage if (title := title_of(processes.arguments_of(one.pid)))]
    is_an_orphaned_engine = lineage[0].name.startswith(("VLLM::", "sglang::")) and lineage[0].parent == 1
    is_leftover = (bool(titles) or is_an_orphaned_engine) and all(one.name != RAYLET for one in lineage)
    return GpuHolder(gpu, pid, memory, f"ray::{titles[0]}" if titles else lineage[0].name, is_leftover)
