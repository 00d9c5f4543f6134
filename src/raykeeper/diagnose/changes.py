"""Adds to a verdict what has changed since the last good run or job, where that bears on the cause."""

from __future__ import annotations

import difflib
import re
import shlex
import textwrap
from collections.abc import Iterator, Sequence
from dataclasses import replace

from raykeeper.archive.catalog import list_runs
from raykeeper.diagnose.briefs.reading import brief_of
from raykeeper.diagnose.differences import Difference, differences, setups_of
from raykeeper.diagnose.model import Finding
from raykeeper.diagnose.rules import AREAS
from raykeeper.history.jobs import SettledJob
from raykeeper.history.runview import RunView, each_view, newest_first

_MOST_RUNS, _MOST_CHANGES, _LONGEST_CHANGE = 30, 5, 120
_AREA_OF = {cause.id: area for area, causes in AREAS.items() for cause in causes}
_OF_GPUS = re.compile(
    r"(?:NCCL|GLOO|CUDA|TORCH|PYTORCH|VLLM)_|CUDA$|GPU|nvidia-|torch|vllm|sglang|triton|flash-"
)
_OF_BINARIES = re.compile(
    r"Python$|interpreter$|LD_|numpy$|pyarrow$|pandas$|ray$|grpcio$|protobuf$|\w*pickle$"
)
_OF_PYTHON = ("interpreter", "Python", "PYTHONPATH", "VIRTUAL_ENV")
_BY_THE_PROGRAM = ("cuda-oom", "cuda-error", "unschedulable", "worker-called-exit")
_SCRIPT = re.compile(r"\S+\.(?:py|sh)\b|-m \S+")


def with_changes(view: RunView, findings: Sequence[Finding]) -> list[Finding]:
    """Only the first finding is considered, and only if it ended something."""
    if not findings or (found := findings[0]).outcome != "fatal" or not _may_be_ours(found):
        return list(findings)
    is_a_command = "command" in view.describe().facts
    ended = (
        job
        for job in view.state().settled_jobs()
        if job.name in found.ended or job.row["job_id"] in found.jobs
    )
    job = None if is_a_command else next(ended, None)
    for good_view, good_job in _good_before(view, job) if job or is_a_command else ():
        bearing = [
            one for one in differences(*setups_of((good_view, good_job), (view, job))) if bears_on(one, found)
        ]
        changed = [textwrap.shorten(_in_words(one), _LONGEST_CHANGE, placeholder="...") for one in bearing]
        if changed[_MOST_CHANGES:]:
            changed[_MOST_CHANGES - 1 :] = [f"and {len(changed) - _MOST_CHANGES + 1} more"]
        good = f"{shlex.quote(good_job.name)} --in {good_view.key.run}" if good_job else good_view.key.run
        return [replace(found, changed=tuple(changed), last_good=good), *findings[1:]]
    return list(findings)


def bears_on(change: Difference, found: Finding) -> bool:
    area, cause = _AREA_OF.get(found.cause), found.cause
    if change.area in ("packages", "settings") and _is_named(change.name, found):
        return True
    may_be_a_gpus = area in ("GPU and collectives", "Inference engines") or cause.startswith(("cuda", "nccl"))
    if (may_be_a_gpus or cause in ("native-crash", "hang")) and _OF_GPUS.match(change.name):
        return True
    if cause in ("native-crash", "pickle-error", "library-version-skew", "version-mismatch"):
        return change.area == "code" or _OF_BINARIES.match(change.name) is not None
    if cause in ("import-error", "runtime-env-setup", "entrypoint-not-found"):
        return (
            change.name in _OF_PYTHON
            or change.area == "code"
            or change.name.startswith(("runtime_env", "directory"))
        )
    if cause == "unschedulable" and change.name.endswith("of a node"):
        return True
    is_the_programs = area in ("User code", "Command", "Memory") or cause in _BY_THE_PROGRAM
    return is_the_programs and change.area in ("command", "code")


def _may_be_ours(found: Finding) -> bool:
    """Unlike the loss of a machine, or an end that someone asked for."""
    return found.cause not in ("interrupted", "cancelled") and _AREA_OF.get(found.cause) not in (
        "Node",
        "Platform",
    )


def _is_named(name: str, found: Finding) -> bool:
    """As a module, a path or a variable, in the error or its evidence."""
    text = " ".join(
        [
            found.error or "",
            found.where or "",
            f"'{found.library}'",
            *(quote.text for quote in found.evidence),
        ]
    )
    if name.isupper():
        return re.search(rf"\b{re.escape(name)}\b", text) is not None
    module = "[-_.]".join(map(re.escape, name.removeprefix("python-").split("-")))
    return (
        re.search(rf"(?:['\"]|-packages/)(?:{module}|{module.removeprefix('py')})['\"/.]", text, re.I)
        is not None
    )


def _in_words(change: Difference) -> str:
    if change.name == "command" and change.good and change.bad:
        words = [word for word in difflib.ndiff(change.good.split(), change.bad.split()) if word[0] in "-+"]
        was, now = (" ".join(word[2:] for word in words if word[0] == sign) or "nothing" for sign in "-+")
        return f"the command has {now} in place of {was}"
    if change.name in ("script", "launcher", "working_dir"):
        return f"the {change.name} was edited"
    return "the uncommitted changes differ" if change.name == "uncommitted changes" else str(change)


def _good_before(view: RunView, job: SettledJob | None) -> Iterator[tuple[RunView, SettledJob | None]]:
    """Newest first: the cluster's runs that succeeded, or for a job those that ran the same script."""
    listing = list_runs(view.store)
    keys = sorted(key for key in listing if key.cluster == view.key.cluster and key < view.key)[-_MOST_RUNS:]
    for earlier in (view, *newest_first(each_view(view.store, {key: listing[key] for key in keys}))):
        if job is None:
            if earlier is not view and brief_of(earlier, lambda: False).brief.outcome == "succeeded":
                yield earlier, None
            continue
        jobs = earlier.settled_jobs()
        for other in jobs:
            is_before = earlier is not view or (other.row["start_time"] or 0) < (job.row["start_time"] or 0)
            if is_before and other.end.outcome == "succeeded" and _script_of(other) == _script_of(job):
                yield (
                    earlier,
                    next((one for one in earlier.state().settled_jobs() if one.name == other.name), other),
                )


def _script_of(job: SettledJob) -> str:
    line = job.row["entrypoint"] or ""
    return found[0] if (found := _SCRIPT.search(line)) else line.partition(" ")[0]
