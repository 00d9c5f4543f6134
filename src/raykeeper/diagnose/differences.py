"""What ran, as named settings, and what differs between two runs or jobs."""

from __future__ import annotations

import json
import re
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import Literal, get_args

from raykeeper.errors import UsageError
from raykeeper.history.jobs import SettledJob
from raykeeper.history.launches import launch_of
from raykeeper.history.runview import RunView
from raykeeper.history.selection import Selection
from raykeeper.records.launches import Launch

Area = Literal["outcome", "command", "code", "packages", "settings", "hosts"]
AREAS: tuple[Area, ...] = get_args(Area)
Setup = Mapping[Area, Mapping[str, str]]  # An area that was not recorded is absent.
HIDDEN = "(set)"

_OF_HOSTS = {"host": "hosts", "kernel": "kernel", "gpu_driver": "GPU driver", "ray_version": "Ray"}
_SAME_EVERY_TIME = re.compile(r"/rk-\w+|/session_[\d_-]+")
_UPLOAD = re.compile(r"/runtime_resources/working_dir_files/_ray_pkg_(\w+)")
_SIZES = ("CPU", "GPU")


@dataclass(frozen=True)
class Difference:
    """One thing that differs. None means that a side did not have it."""

    area: Area
    name: str
    good: str | None
    bad: str | None

    def __str__(self) -> str:
        if self.good is None or self.bad is None:
            what = self.name if HIDDEN in (self.good, self.bad) else f"{self.name} {self.good or self.bad}"
            return f"{what} is {'new' if self.good is None else 'gone'}"
        return f"{self.name} {self.good} -> {self.bad}"


def job_named(selection: Selection) -> SettledJob | None:
    """None for a run."""
    if selection.kind == "run":
        return None
    jobs = selection.view.state().settled_jobs() if selection.kind in ("job", "submission") else []
    for job in jobs:
        if selection.id in (job.row["job_id"], job.row["submission_id"]):
            return job
    raise UsageError(f"{selection.id} is no run or job. `raykeeper ls` and `raykeeper ls jobs` list those.")


def setups_of(*sides: tuple[RunView, SettledJob | None]) -> list[Setup]:
    """Of runs or jobs. A run's is that of its last job, with the command of `run` if it had one.

    If one never got as far as a driver, all are taken from their commands, so that like meets like.
    """
    drivers = [job or _main_job(view) for view, job in sides]
    owns = [launch_of(view, job) if job else None for (view, _), job in zip(sides, drivers, strict=True)]
    commands = [launch_of(view, None) for view, _ in sides]
    if all(commands) and not all(owns) and not any(job for _, job in sides):
        owns = commands
    return [
        _setup(view, job, driver, own, command)
        for (view, job), driver, own, command in zip(sides, drivers, owns, commands, strict=True)
    ]


def _main_job(view: RunView) -> SettledJob | None:
    jobs = view.state().settled_jobs()
    return next((one for one in jobs if one.command), None) or next(iter(jobs), None)


def _setup(
    view: RunView,
    job: SettledJob | None,
    driver: SettledJob | None,
    own: Launch | None,
    command: Launch | None,
) -> Setup:
    launch = own if own and own.variables is not None else command if not job or job.command else None
    setup: dict[Area, dict[str, str]] = {"hosts": dict(_hosts(view))}
    row = driver.row if driver else {}
    typed = command if command and not job else None if row.get("submission_id") else own or launch
    if line := typed.command if typed else row.get("entrypoint"):
        setup["command"] = {"command": line}
    if launch:
        for area, name, value in _launched(launch, None if job else command):
            setup.setdefault(area, {}).update({name: _SAME_EVERY_TIME.sub("/...", value)} if value else {})
    if asked := dict(_flat("runtime_env", row.get("runtime_env") or {})):
        setup["command"] = setup.get("command", {}) | asked
    return setup


def differences(good: Setup, bad: Setup) -> list[Difference]:
    return [
        Difference(area, name, good[area].get(name), bad[area].get(name))
        for area in AREAS
        if area in good and area in bad
        for name in {**good[area], **bad[area]}
        if good[area].get(name) != bad[area].get(name)
        # Of a run in which Ray never started, less is known.
        and (area != "hosts" or name == "GPU driver" or (name in good[area] and name in bad[area]))
    ]


def _launched(launch: Launch, command: Launch | None) -> Iterator[tuple[Area, str, str | None]]:
    upload = _UPLOAD.search(launch.directory or "")
    yield "command", "directory", None if upload else launch.directory
    yield "code", "working_dir", upload[1] if upload else None
    yield "code", "script", launch.script
    yield "code", "launcher", command.script if command and command.script != launch.script else None
    if checkout := launch.checkout or (command and command.checkout):
        yield "code", "commit", checkout.commit[:12]
        yield "code", "uncommitted changes", "not known" if checkout.changes is None else checkout.changes
    if launch.packages is not None:
        yield "packages", "interpreter", launch.python
        yield "packages", "Python", launch.python_version
        yield "packages", "CUDA", launch.cuda
        yield from (("packages", name, version) for name, version in launch.packages.items())
    for name, value in (launch.variables or {}).items():
        yield "settings", name, HIDDEN if value is None else value or "(empty)"


def _hosts(view: RunView) -> Iterator[tuple[str, str]]:
    facts = [node.facts for node in view.nodes(view.places)] or [place.facts for place in view.places]
    for fact, name in _OF_HOSTS.items():
        if values := sorted({known[fact] for known in facts if fact in known}):
            yield name, ", ".join(values)
    rows = [row for row in view.state().rows("nodes").rows if row["resources_total"]]
    for name in _SIZES:
        if sizes := sorted(
            {str(row["resources_total"].get(name, 0)).removesuffix(".0") for row in rows} - {"0"}
        ):
            yield f"{name}s of a node", ", ".join(sizes)


def _flat(name: str, value: object) -> Iterator[tuple[str, str]]:
    if isinstance(value, Mapping):
        for key, inner in value.items():
            # Ray adds keys of its own, and an upload is told by the digest of its files.
            if not str(key).startswith("_") and key != "working_dir":
                yield from _flat(f"{name}.{key}", inner)
    elif value is not None and not (isinstance(value, Sequence) and not value):
        yield name, value if isinstance(value, str) else json.dumps(value)
