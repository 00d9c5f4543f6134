"""Decides from observations what is dead. Nothing is abandoned or stale without proof; doubt is `UNKNOWN`."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path

from raykeeper.cleanup.leftovers.model import (
    AddressFile,
    HostObservations,
    HostSurvey,
    LiveCluster,
    ObservedAddress,
    ObservedPrivateDir,
    ObservedSession,
    OrphanProcess,
    RayDirectory,
    SessionProcess,
    Usage,
)
from raykeeper.host.owner import OwnerState
from raykeeper.host.processes import Process
from raykeeper.raycompat.logs.layout import QUIET_MEANS_ENDED
from raykeeper.raycompat.process.recognition import GCS_PROGRAM, RAYLET_PROGRAM

_Verdict = tuple[Usage, str]
_HIDDEN = "A process that cannot be seen from here is using it, perhaps in a container."
_SHARED = "It is on a shared file system, so a Ray on another host may be using it."


def judge(seen: HostObservations) -> HostSurvey:
    by_session: defaultdict[Path, list[SessionProcess]] = defaultdict(list)
    for member in seen.members:
        by_session[member.session].append(member)
    clusters: list[LiveCluster] = []
    orphans: list[OrphanProcess] = []
    for session, members in by_session.items():
        if death := _why_dead(session, members, seen):
            orphans += [
                OrphanProcess(member.process, member.uid, _job_of(member, members), session, death)
                for member in members
                if member.is_proven and member.process not in seen.ancestors
            ]
        else:
            clusters += _clusters_in(session, members, seen)
    clusters = _with_supervisors(clusters, seen)
    sessions = [_judge_session(found, clusters, orphans, seen) for found in seen.sessions]
    return HostSurvey(
        uid=seen.uid,
        address_files=tuple(_judge_address(found, clusters, seen) for found in seen.addresses),
        clusters=tuple(clusters),
        orphans=tuple(orphans),
        directories=(
            *(found for found in sessions if not _private_dir_of(found.place.path, seen)),
            *(_judge_private_dir(found, sessions, clusters, orphans) for found in seen.private_dirs),
        ),
        problems=seen.problems,
    )


def _why_dead(session: Path, members: Sequence[SessionProcess], seen: HostObservations) -> str | None:
    # By name, since a directory that was moved or mounted elsewhere has more than one path.
    daemons = [member for member in seen.members if member.daemon and member.session.name == session.name]
    private = _private_dir_of(session, seen)
    if private and private.fate is OwnerState.RUNNING:
        return None
    if private and private.fate is OwnerState.ENDED and all(member.is_proven for member in members):
        return "The `raykeeper run` that it belonged to has ended."
    if any(node.supervisor and node.session == session for node in seen.supervised):
        return None
    if _is_starting(members, seen):
        return None
    if not daemons:
        return "Its session has no raylet and no GCS any more."
    # A worker node's raylet may be waiting for a head that will return. A head's has no such hope.
    if all(daemon.daemon == RAYLET_PROGRAM and daemon.is_head and daemon.is_proven for daemon in daemons):
        return "The GCS of its head node has ended."
    return None


def _is_starting(members: Sequence[SessionProcess], seen: HostObservations) -> bool:
    related = {pid for member in members for pid in (member.process.pid, member.process.parent)}
    return any(starter.process.pid in related for starter in seen.starters)


def _job_of(member: SessionProcess, members: Sequence[SessionProcess]) -> str:
    """A process that sets its title overwrites its environment, so ask its fellows."""
    jobs = {other.slurm_job for other in members if other.uid == member.uid and other.slurm_job}
    daemon_jobs = {other.slurm_job for other in members if other.uid == member.uid and other.daemon}
    if member.slurm_job or member.daemon or "" in daemon_jobs or len(jobs) != 1:
        return member.slurm_job
    return jobs.pop()


def _clusters_in(
    session: Path, members: Sequence[SessionProcess], seen: HostObservations
) -> list[LiveCluster]:
    """Nodes of several jobs or users can share a session dir, and each is stopped apart."""
    groups: defaultdict[tuple[int, str], list[SessionProcess]] = defaultdict(list)
    for member in members:
        groups[member.uid, _job_of(member, members)].append(member)
    private = _private_dir_of(session, seen)
    run_by = None
    if private and private.owner and private.fate is OwnerState.RUNNING:
        run_by = private.front or private.owner.process
    has_run = any(member.daemon == RAYLET_PROGRAM for member in members) or all(
        found.has_run or seen.now - found.modified > QUIET_MEANS_ENDED
        for found in seen.sessions
        if found.place.path == session
    )
    clusters = []
    for (uid, job), group in groups.items():
        # The raylet's word comes first: it is the one that an address file holds.
        daemons = sorted((m for m in group if m.daemon), key=lambda m: m.daemon == GCS_PROGRAM)
        processes = tuple(member.process for member in group)
        if daemons:
            clusters.append(
                LiveCluster(
                    address=next((daemon.address for daemon in daemons if daemon.address), ""),
                    uid=uid,
                    slurm_job=job,
                    session=session,
                    processes=processes,
                    is_starting=not has_run or _is_starting(group, seen),
                    is_proven=all(member.is_proven for member in group),
                    contains_us=not seen.ancestors.isdisjoint([*processes, run_by]),
                    is_anchored=any(daemon.is_anchored for daemon in daemons),
                    run_by=run_by if uid == seen.uid else None,
                )
            )
    return clusters


def _with_supervisors(clusters: Sequence[LiveCluster], seen: HostObservations) -> list[LiveCluster]:
    """A supervisor would bring its node back, so it is a live cluster whatever state the node is in."""
    unsupervised, supervised = list(clusters), []
    for node in seen.supervised:
        ours = [cluster for cluster in clusters if not set(node.processes).isdisjoint(cluster.processes)]
        if not ours and not node.supervisor:
            continue
        has_starter = any(one.process in node.processes and not one.is_supervisor for one in seen.starters)
        supervised.append(
            LiveCluster(
                address=next((cluster.address for cluster in ours if cluster.address), node.address),
                uid=seen.uid,
                slurm_job=node.slurm_job,
                session=node.session,
                processes=node.processes,
                is_starting=has_starter or any(cluster.is_starting for cluster in ours),
                contains_us=not seen.ancestors.isdisjoint(node.processes),
                is_anchored=True,
                supervised_as=node.name,
            )
        )
        unsupervised = [rest for cluster in unsupervised if (rest := _without(cluster, node.processes, seen))]
    return [*unsupervised, *supervised]


def _without(cluster: LiveCluster, taken: Sequence[Process], seen: HostObservations) -> LiveCluster | None:
    rest = tuple(process for process in cluster.processes if process not in taken)
    has_daemon = any(member.daemon and member.process in rest for member in seen.members)
    return replace(cluster, processes=rest) if has_daemon else None


def _private_dir_of(session: Path, seen: HostObservations) -> ObservedPrivateDir | None:
    return next((found for found in seen.private_dirs if found.place.path == session.parent.parent), None)


def _judge_session(
    found: ObservedSession,
    clusters: Sequence[LiveCluster],
    orphans: Sequence[OrphanProcess],
    seen: HostObservations,
) -> RayDirectory:
    path = found.place.path
    used_by = tuple(cluster for cluster in clusters if cluster.session == path)
    left = [orphan for orphan in orphans if orphan.session == path]
    jobs = {one.slurm_job for one in used_by} | {one.slurm_job for one in left}
    state, reason = _in_use_by(used_by) if used_by else _state_of_session(found, left, seen)
    job = jobs.pop() if len(jobs) == 1 else ""
    return RayDirectory(found.place, state, reason, (found.place,), job, used_by=used_by)


def _state_of_session(
    found: ObservedSession, orphans: Sequence[OrphanProcess], seen: HostObservations
) -> _Verdict:
    path = found.place.path
    private = _private_dir_of(path, seen)
    is_ownerless = private is not None and private.fate is OwnerState.ENDED
    if found.trouble:
        return Usage.UNKNOWN, f"It could not be examined: {found.trouble}."
    if held := _held_open(found.holders, orphans):
        return held
    if found.is_held and not orphans:
        return Usage.UNKNOWN, _HIDDEN
    if is_ownerless:
        return Usage.ABANDONED, "Its owner has ended."
    if found.on_shared_disk:
        return Usage.UNKNOWN, _SHARED
    if starting := _starting_in(path.parent, seen, found.modified):
        return starting
    if not found.has_run and seen.now - found.modified <= QUIET_MEANS_ENDED:
        return Usage.UNKNOWN, f"A node may be starting in it. Try again in {QUIET_MEANS_ENDED:.0f} s."
    return Usage.ABANDONED, "Its cluster has ended on this host."


def _judge_private_dir(
    found: ObservedPrivateDir,
    sessions: Sequence[RayDirectory],
    clusters: Sequence[LiveCluster],
    orphans: Sequence[OrphanProcess],
) -> RayDirectory:
    root, owner = found.place.path, found.owner
    inside = [session for session in sessions if session.place.path.parent.parent == root]
    used_by = tuple(one for one in clusters if one.temp_dir and one.temp_dir.parent == root)
    doubts = [(one.state, one.reason) for one in inside if one.state is not Usage.ABANDONED]
    if owner is None:
        verdict = Usage.UNKNOWN, "It has no record of its owner."
    elif found.fate is OwnerState.RUNNING:
        verdict = Usage.IN_USE, f"Its owner, process {owner.process.pid}, is running."
    elif found.fate is OwnerState.OUT_OF_SIGHT:
        verdict = Usage.UNKNOWN, f"Its owner is on {owner.host}, in a PID namespace other than this one."
    elif found.fate is OwnerState.REBOOTED and found.on_shared_disk:
        verdict = Usage.UNKNOWN, _SHARED  # Two hosts can have one name.
    elif found.trouble:
        verdict = Usage.UNKNOWN, found.trouble
    elif doubt := _held_open(found.holders, orphans) or next(iter(doubts), None):
        verdict = doubt
    elif found.fate is OwnerState.REBOOTED:
        verdict = Usage.ABANDONED, "The host has restarted since `raykeeper run` made it."
    else:
        verdict = Usage.ABANDONED, f"Its owner, process {owner.process.pid}, has ended."
    places = tuple(session.place for session in inside)
    return RayDirectory(found.place, *verdict, places, owner.slurm_job if owner else "", owner, used_by)


def _judge_address(
    found: ObservedAddress, clusters: Sequence[LiveCluster], seen: HostObservations
) -> AddressFile:
    used_by = tuple(cluster for cluster in clusters if found.address and cluster.address == found.address)
    verdict = _in_use_by(used_by) if used_by else _state_of_address(found, seen)
    return AddressFile(found.place, found.address, *verdict, used_by)


def _state_of_address(found: ObservedAddress, seen: HostObservations) -> _Verdict:
    temp_dir = found.place.path.parent
    if found.trouble:
        return Usage.UNKNOWN, f"It could not be read: {found.trouble}."
    if starting := _starting_in(temp_dir, seen):
        return starting
    if found.answer == "open":
        return Usage.IN_USE, f"No Ray on this host uses it, but {found.address} answers."
    if found.answer in ("untried", "no-dns"):
        return Usage.UNKNOWN, f"Could not find out whether {found.address} answers."
    if found.answer == "malformed":
        return Usage.STALE, "It holds no address."
    if found.on_shared_disk and (found.answer != "refused" or found.address.startswith("127.")):
        return Usage.UNKNOWN, _SHARED
    # A hidden Ray may have a network of its own, where the address does answer.
    visible = {member.session for member in seen.members}
    hidden = (one.place.path for one in seen.sessions if one.is_held and one.place.path not in visible)
    if any(session.parent == temp_dir for session in hidden):
        return Usage.UNKNOWN, "A Ray that cannot be seen from here works in the same temp dir."
    return Usage.STALE, f"No Ray on this host uses it, and {found.address} does not answer."


def _in_use_by(clusters: Sequence[LiveCluster]) -> _Verdict:
    return Usage.IN_USE, f"The live cluster {clusters[0].address or 'that is starting'} uses it."


def _held_open(holders: Sequence[Process], orphans: Sequence[OrphanProcess]) -> _Verdict | None:
    doomed = {orphan.process for orphan in orphans}
    holder = next((process for process in holders if process not in doomed), None)
    return (Usage.IN_USE, f"Process {holder.pid} ({holder.name}) has it open.") if holder else None


def _starting_in(temp_dir: Path, seen: HostObservations, modified: float = 0.0) -> _Verdict | None:
    """A node that starts may take up an old session again, and a worker may do so in its head's temp dir."""
    for starter in seen.starters:
        is_touched = starter.uid == seen.uid and not starter.is_supervisor and modified >= starter.since
        if starter.temp_dir == temp_dir or is_touched:
            return Usage.UNKNOWN, f"Process {starter.process.pid} is starting a node, and may use it."
    return None
