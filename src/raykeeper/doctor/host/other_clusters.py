"""What earlier and other clusters mean for the next `ray.init()`: address files, live clusters, orphans."""

from __future__ import annotations

import os
import shlex
from collections.abc import Callable, Collection, Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path

from raykeeper.archive.stores.permissions import user_name
from raykeeper.cleanup.leftovers.model import AddressFile, HostSurvey, SupervisedNode, Usage
from raykeeper.cleanup.leftovers.survey import spellings_of, survey
from raykeeper.doctor.check import Check, failure, passed, unknown, warning
from raykeeper.host.tcp_probe import Deadline
from raykeeper.raycompat.api.addresses import Endpoint
from raykeeper.raycompat.logs.layout import default_temp_dir

STALE, LEFTOVER, ORPHANS = IDS = ("stale-cluster-address", "leftover-cluster", "orphan-processes")
_MOST_NAMED = 5
# The survey needs the rest, to look at processes and to look names up.
_SHARE_FOR_WAITING = 0.7

SupervisedNodes = Callable[[], Sequence[SupervisedNode]]  # Lists the nodes of `raykeeper start` on this host.


@dataclass(frozen=True)
class ClusterLookup:
    """Where the user's next driver will look for a cluster."""

    temp_dirs: Collection[Path]  # Without links, as the survey names them.
    reads_file: bool = True  # RAY_ADDRESS overrides it.
    meant: Collection[str] = ()  # The spellings of --address.
    clean: str = "raykeeper clean"  # The command, with what it needs to look in the same places.


def _files_read(found: HostSurvey, intent: ClusterLookup) -> list[AddressFile]:
    return [
        file
        for file in found.address_files
        if intent.reads_file and file.place.path.parent in intent.temp_dirs
    ]


def check_address_files(found: HostSurvey, intent: ClusterLookup) -> list[Check]:
    read = _files_read(found, intent)
    checks = [unknown(STALE, problem) for problem in found.problems[:_MOST_NAMED]]
    for file in found.address_files:
        path = file.place.path
        if file.state is Usage.UNKNOWN and file in read:
            checks.append(unknown(STALE, f"{path} may be stale. {file.reason}"))
        elif file.state is Usage.STALE:
            is_ours = file.place.uid == found.uid
            owner = user_name(file.place.uid)
            fix = (
                f"Run `{intent.clean} --yes`"
                if is_ours
                else f"Have {owner} remove it, set `RAY_ADDRESS=local`"
            )
            say, effect = (
                (failure, "`ray.init()` would hang on it for minutes, or fail.")
                if file in read
                else (warning, "Ray does not read it in this environment.")
            )
            summary = f"{path} is stale. {file.reason} {effect}"
            checks.append(say(STALE, summary, f"{fix}, or use `raykeeper run`, which never reads it."))
    return checks or [passed(STALE, "No address file is stale.")]


def check_leftover(found: HostSurvey, intent: ClusterLookup) -> Check:
    read = _files_read(found, intent)
    for file in read:
        if file.state is Usage.UNKNOWN:
            return unknown(LEFTOVER, f"Could not tell whether {file.place.path} leads to a live cluster.")
        if file.state is Usage.IN_USE:
            return _check_joined(file, found.uid, intent)
    running = [f"{one.address or 'one that is starting'} of {user_name(one.uid)}" for one in found.clusters]
    if running:
        return passed(LEFTOVER, f"No address file leads `ray.init()` to what runs here: {_some(running)}.")
    return passed(LEFTOVER, "No Ray is running that can be seen from here.")


def _check_joined(file: AddressFile, uid: int, intent: ClusterLookup) -> Check:
    cluster = next(iter(file.used_by), None)
    if file.address in intent.meant or (cluster and cluster.contains_us):
        return passed(LEFTOVER, f"`ray.init()` would join {file.address}, the cluster in question.")
    avoid = "set `RAY_ADDRESS=local`, or use `raykeeper run`."
    summary = (
        f"`ray.init()` would join {file.address} rather than start a cluster: {file.place.path} says so."
    )
    if cluster is None:
        return warning(LEFTOVER, f"{summary} {file.reason}", f"Unless you mean to join it, {avoid}")
    job = f", in Slurm job {cluster.slurm_job}" if cluster.slurm_job else ""
    stop = f"stop it with `{intent.clean} --cluster-address {shlex.quote(file.address)} --yes`, "
    return warning(
        LEFTOVER,
        f"{summary} It runs here as {user_name(cluster.uid)}{job}.",
        f"Unless you mean to join it, {stop if cluster.uid == uid else ''}{avoid}",
    )


def check_orphans(found: HostSurvey, intent: ClusterLookup) -> Check:
    if not found.orphans:
        return passed(ORPHANS, "This user can see no process of a dead cluster.")
    named = _some([f"{orphan.process.name} (pid {orphan.process.pid})" for orphan in found.orphans])
    others = sorted({orphan.uid for orphan in found.orphans} - {found.uid})
    theirs = f" For those of {_some([user_name(uid) for uid in others])}, add `--user`." if others else ""
    fix = f"`{intent.clean}` shows what it would end, and `--yes` does it.{theirs}"
    return warning(ORPHANS, f"Still running, although their cluster is dead: {named}.", fix)


def _some(names: Sequence[str]) -> str:
    more = f" and {len(names) - _MOST_NAMED} more" if len(names) > _MOST_NAMED else ""
    return ", ".join(names[:_MOST_NAMED]) + more


def examine(
    temp_dir: str | None,
    head: Endpoint | None,
    environ: Mapping[str, str],
    deadline: Deadline,
    supervised: SupervisedNodes,
) -> list[Check]:
    named = [Path(os.path.abspath(temp_dir))] if temp_dir else []
    found = survey(named, environ=environ, patience=deadline.left() * _SHARE_FOR_WAITING)
    # A node that is being restarted looks dead. Asking costs an import, so only then.
    if found.orphans and (nodes := supervised()):
        found = survey(
            named, environ=environ, supervised=nodes, patience=deadline.left() * _SHARE_FOR_WAITING
        )
    is_any_live = any(file.state is Usage.IN_USE for file in found.address_files)
    intent = ClusterLookup(
        temp_dirs=[Path(os.path.realpath(path)) for path in (default_temp_dir(), *named)],
        reads_file=environ.get("RAY_ADDRESS", "") in ("", "auto"),
        meant=spellings_of(str(head)) if head and not head.scheme and is_any_live else (),
        clean=shlex.join(["raykeeper", "clean", *(f"--temp-dir={path}" for path in named)]),
    )
    return [*check_address_files(found, intent), check_leftover(found, intent), check_orphans(found, intent)]
