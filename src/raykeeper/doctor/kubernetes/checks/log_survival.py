"""Whether Ray's logs would outlive their pod: how it is set up, and what its collector's log proves."""

from __future__ import annotations

from collections.abc import Iterator

from raykeeper.doctor.check import Check, failure, passed, unknown, warning
from raykeeper.doctor.kubernetes import pod_fields as read
from raykeeper.doctor.kubernetes.checks.versions import read_tag
from raykeeper.doctor.kubernetes.facts import (
    ClusterFacts,
    ContainerFacts,
    NamespaceFacts,
    Objects,
    PlatformComponent,
    Seen,
)
from raykeeper.doctor.kubernetes.messages import named, quoted, remedy, unseen_pods, with_pod_names
from raykeeper.kube.platforms import DOMINO, KUBERAY
from raykeeper.kube.pod_ends import ROUTINE_WAITS
from raykeeper.kube.resources import KubeError, Object, dig, name_of
from raykeeper.kube.temp_dir import DEFAULT_TEMP_DIR, temp_dir_of
from raykeeper.raycompat.logs.stderr_logging import logs_to_stderr
from raykeeper.records.collector_status import INTERVAL, CollectorStatus, parse_status
from raykeeper.wording import counted, duration_text

SURVIVAL = "k8s-log-survival"
IDS = (SURVIVAL,)
_ARCHIVE = "RAYKEEPER_ARCHIVE"
_GOES_WITH_THE_POD = {"emptyDir", "ephemeral"}
_INJECT = "Add the collector to the manifest with `raykeeper inject`."
_HOOK = (
    "Put the collector and its start hook in the cluster's compute environment: see `raykeeper hook --help`."
)
_MOVE_ARCHIVE = f"Set {_ARCHIVE} to a bucket, or to a path on a volume claim."
_RECENT = 3 * INTERVAL
_NOT_RECORDING = "raykeeper: Not recording"  # From the sidecar's shell, when the collector has exited.
_CORRECT = "Correct that. The collector tries again by itself, but a change to its variables takes a new pod."
_MORE_MEMORY = (
    "It most likely ran out of memory, which it needs for each of Ray's log files. "
    "Raise the memory in the `resources` of the collector's container."
)


def judge(facts: NamespaceFacts) -> Iterator[Check]:
    yield from unseen_pods(SURVIVAL, "whether the logs would survive", facts)
    alike: dict[Check, list[str]] = {}
    proven = collecting = 0
    for cluster in facts.clusters:
        for kind in read.kinds(cluster):
            check, has_collector = _of_kind(cluster, kind, facts)
            alike.setdefault(check, []).extend(map(name_of, kind))
            if not has_collector:
                continue
            collecting += len(kind)
            for proof, pod in (*_stopped(cluster, kind), *proofs(cluster, kind, facts)):
                if proof.status == "pass":
                    proven += 1
                else:
                    alike.setdefault(proof, []).append(name_of(pod))
    yield from with_pod_names(alike)
    if proven:
        rest = f" The other {collecting - proven} were not checked." if collecting > proven else ""
        yield passed(SURVIVAL, f"In {counted(proven, 'pod')} it has written there in the last minutes.{rest}")


def _of_kind(cluster: ClusterFacts, kind: Objects, facts: NamespaceFacts) -> tuple[Check, bool]:
    """How these pods are set up, and whether they have a collector, whose writes must then be proven."""
    pod, inside = kind[0], facts.inside(kind)
    ray = cluster.platform.ray_container(pod)
    settings = read.variables(ray)
    # A worker with no temp dir of its own takes the head's.
    containers = (ray, *map(cluster.platform.ray_container, cluster.heads))
    collector = read.collector_of(pod, ray)
    # RAY_TMPDIR may come from the image or a ConfigMap. Whether the collector finds a session settles that.
    assumed = (collector and read.option(collector, "--temp-dir")) or DEFAULT_TEMP_DIR
    temp_dir = next(filter(None, map(_own_temp_dir, containers)), assumed)
    _, volume = read.mount_at(pod, ray, temp_dir)
    if collector:
        return _with_sidecar(pod, ray, collector, temp_dir), True
    if isinstance(inside, ContainerFacts) and inside.is_collecting:
        return _archive(pod, ray, read.option(ray, "--archive") or inside.archive), True
    if isinstance(inside, ContainerFacts) and inside.has_hook:
        fix = "Read /tmp/raykeeper-hook-*.log in the pod, and the start of the pod's own log."
        return warning(SURVIVAL, "the start hook is set, but no collector runs.", fix), False
    if not isinstance(inside, ContainerFacts) and read.starts_collector(ray):
        archive = _archive(pod, ray, _archive_of(ray))
        if _ARCHIVE in settings or read.option(ray, "--archive"):
            return archive, True
        summary = f"set up for the collector, but where its archive is could not be seen. {inside or ''}"
        return unknown(SURVIVAL, summary.strip(), remedy(inside)), True
    check = _without_collector(cluster, pod, volume, temp_dir, inside)
    if check.fix == _INJECT and _has_kuberay_without_sidecars(facts):
        check = warning(SURVIVAL, check.summary, f"Upgrade KubeRay and its CRDs to 1.1 or later. {_INJECT}")
    return check, False


def _own_temp_dir(ray: Object) -> str | None:
    path = temp_dir_of(read.command_line(ray), read.variables(ray))
    return None if path and "$" in path else path


def _has_kuberay_without_sidecars(facts: NamespaceFacts) -> bool:
    operators = [site.operator for site in facts.sites if site.platform is KUBERAY]
    pods = [pod for operator in operators if isinstance(operator, PlatformComponent) for pod in operator.pods]
    versions = (read_tag(KUBERAY.operator_container(pod).get("image", "")).leading for pod in pods)
    return any(version and version < (1, 1) for version in versions)


def _stopped(cluster: ClusterFacts, kind: Objects) -> Iterator[tuple[Check, Object]]:
    for pod in kind:
        collector = read.collector_of(pod, cluster.platform.ray_container(pod)) or {}
        state = read.status_of(pod, collector).get("state") or {}
        if "terminated" in state or dig(state, "waiting", "reason") not in (None, *ROUTINE_WAITS):
            fix = f"Read `kubectl logs --previous -c {collector['name']}` of the pod."
            yield warning(SURVIVAL, "the collector is not running.", fix), pod


def _mounts(container: Object, volume: Object) -> bool:
    return any(mount["name"] == volume.get("name") for mount in container.get("volumeMounts") or ())


def _with_sidecar(pod: Object, ray: Object, collector: Object, temp_dir: str) -> Check:
    _, volume = read.mount_at(pod, ray, temp_dir)
    if not _mounts(collector, volume):
        return warning(SURVIVAL, f"the collector does not share the volume at Ray's {temp_dir}.", _INJECT)
    if logs_to_stderr(read.variables(ray)):
        summary = "RAY_LOG_TO_STDERR is set, so Ray writes no log files for the collector to keep."
        return warning(SURVIVAL, summary, "Remove that variable from Ray's container.")
    if (archive := _archive(pod, collector, _archive_of(collector))).status != "pass":
        return archive
    if collector in pod["spec"]["containers"]:
        summary = "the collector is stopped together with Ray, and may miss its last lines."
        return warning(SURVIVAL, summary, "Make it a native sidecar, as `raykeeper inject` does.")
    autoscaler = next((each for each in pod["spec"]["containers"] if each["name"] == "autoscaler"), None)
    if autoscaler and read.mount_at(pod, autoscaler, temp_dir)[1] != volume:
        summary = f"the autoscaler does not share Ray's {temp_dir}, so monitor.log is not recorded."
        return warning(SURVIVAL, summary, "Pass the manifest through `raykeeper inject` again.")
    return archive


def _archive_of(container: Object) -> str | None:
    """None if it comes from a Secret or a ConfigMap, and empty if it is not set."""
    otherwise = None if container.get("envFrom") else ""
    return read.option(container, "--archive") or read.variables(container).get(_ARCHIVE, otherwise)


def _archive(pod: Object, container: Object, archive: str | None) -> Check:
    if archive is None and _archive_of(container) is None:
        return unknown(
            SURVIVAL, "the collector's archive is named in a Secret or a ConfigMap, which is not read."
        )
    path = (archive or "").removeprefix("file://")
    if "://" in path:
        return passed(SURVIVAL, "The collector keeps the logs in a bucket.")
    _, volume = read.mount_at(pod, container, path)
    if not volume or _GOES_WITH_THE_POD & set(volume):
        return warning(
            SURVIVAL, "the collector's archive is inside the pod, and goes with it.", _MOVE_ARCHIVE
        )
    if "hostPath" in volume:
        return warning(SURVIVAL, "the collector's archive is on the node, and goes with that.", _MOVE_ARCHIVE)
    return passed(SURVIVAL, "The collector keeps the logs on a volume that outlives the pod.")


def _without_collector(
    cluster: ClusterFacts, pod: Object, volume: Object, temp_dir: str, inside: Seen[ContainerFacts] | None
) -> Check:
    fix = _HOOK if cluster.platform is DOMINO else _INJECT
    ray = cluster.platform.ray_container(pod)
    sidecars = [each for each in read.containers(pod) if each.get("restartPolicy") == "Always"]
    readers = [
        each["name"]
        for each in [*pod["spec"]["containers"], *sidecars]
        if each is not ray and each["name"] != "autoscaler" and _mounts(each, volume)
    ]
    if "ray-history-collector" in readers:
        summary = "KubeRay's history collector uploads logs as the pod ends, so a lost node loses them."
    elif readers:
        return unknown(SURVIVAL, f"{named(readers)} can read Ray's logs. Whether it keeps them is not known.")
    elif not volume:
        summary = f"{temp_dir} is on no volume, so even a restart of the container erases Ray's logs."
    elif _GOES_WITH_THE_POD & set(volume):
        summary = "nothing collects Ray's logs, so they go with the pod."
    elif "hostPath" in volume:
        summary = "Ray's logs stay on the node, and go with that."
    elif cluster.platform is DOMINO and _is_clusters_own(pod, volume):
        summary = "Ray's logs are on a volume claim that Domino deletes with the cluster."
    else:
        return passed(SURVIVAL, "Ray writes its logs to a volume that outlives the pod.")
    if isinstance(inside, KubeError) and cluster.platform is DOMINO:
        summary += f" A collector in the image would not show here. {inside}"
    return warning(SURVIVAL, summary, fix)


def _is_clusters_own(pod: Object, volume: Object) -> bool:
    """A StatefulSet names each claim after its template and its pod."""
    return str(dig(volume, "persistentVolumeClaim", "claimName")).endswith(f"-{name_of(pod)}")


def proofs(cluster: ClusterFacts, kind: Objects, facts: NamespaceFacts) -> Iterator[tuple[Check, Object]]:
    """A check for each pod whose log was read."""
    found = [
        (_of_pod(cluster, pod, facts.collector_logs[name_of(pod)], facts.now), pod)
        for pod in kind
        if name_of(pod) in facts.collector_logs
    ]
    if not found:
        summary = "no collector's log was read, so no write to the archive is proven."
        fix = "Try again once the pods run. `--ray-cluster` checks one cluster alone."
        yield from ((unknown(SURVIVAL, summary, fix), pod) for pod in kind)
    yield from found


def _of_pod(cluster: ClusterFacts, pod: Object, log: Seen[str], now: float) -> Check:
    if isinstance(log, KubeError):
        return unknown(
            SURVIVAL, f"the collector is set up, but its log could not be read. {log}", remedy(log)
        )
    status, said_at, words, exit_reason = None, "", "", None
    for stamp, text in read.log_lines(log):
        if parsed := parse_status(text):
            status, said_at, exit_reason = parsed, stamp, None
        elif text.startswith(_NOT_RECORDING):
            exit_reason = words or text
        else:
            words = text
    if status and status.state == "refused":
        return failure(SURVIVAL, f"the collector is refused: {_trouble(status)}", _CORRECT)
    if exit_reason:
        summary = f"the collector is not recording. Its log says: {quoted(exit_reason)}"
        return failure(SURVIVAL, summary, _MORE_MEMORY if "Killed" in exit_reason.split() else _CORRECT)
    if status is None:
        summary = "the end of the collector's log has no status line, so no write to the archive is proven."
        fix = "If the pod has only just started, try again. Otherwise upgrade raykeeper in its image."
        return unknown(SURVIVAL, summary, fix)
    silence = read.age(said_at, now)
    if abs(silence) > _RECENT:
        when = f"{duration_text(silence)} old" if silence > 0 else "dated in the future"
        fix = "See whether the collector hangs, and whether this machine's clock agrees with the node's."
        return warning(SURVIVAL, f"the collector's last status line is {when}.", fix)
    return _of_status(status, _ray_uptime(cluster, pod, now) - silence)


def _of_status(status: CollectorStatus, ray_uptime: float) -> Check:
    reach = "Check that the archive is up, and that the pod can reach it."
    never = " It has stored nothing since it started." if status.last_write is None else ""
    if status.state == "failing":
        fix = "Check that the archive is up and has room, and that the pod can reach it."
        return warning(SURVIVAL, f"the collector cannot write: {_trouble(status)}{never}", fix)
    if status.state == "waiting":
        summary = f"the collector is waiting for the archive to answer.{never}"
        return unknown(SURVIVAL, summary, f"Try again in a minute. {reach}")
    if status.last_write is None or status.last_write > _RECENT:
        return warning(SURVIVAL, f"the collector has not written lately.{never}", reach)
    if status.lag > _RECENT:
        return warning(SURVIVAL, f"the collector is {duration_text(status.lag)} behind Ray's logs.", reach)
    if status.has_seen_ray:
        return passed(SURVIVAL, "")
    summary = "the collector can write, but has found no session of Ray's, and so has stored no logs."
    if ray_uptime <= _RECENT:
        return unknown(SURVIVAL, summary, "Try again once Ray has started.")
    fix = "If Ray runs there, see where it logs, and name that with `inject --temp-dir`."
    return warning(SURVIVAL, summary, fix)


def _trouble(status: CollectorStatus) -> str:
    """A quote is short, so the advice at its end gets one of its own."""
    problem, _, advice = status.trouble.partition(". ")
    return f"{quoted(problem + '.')} {quoted(advice)}" if advice else quoted(problem)


def _ray_uptime(cluster: ClusterFacts, pod: Object, now: float) -> float:
    """That of Ray's container, or 0 if it is not running."""
    ray = cluster.platform.ray_container(pod)
    started = dig(read.status_of(pod, ray), "state", "running", "startedAt")
    return read.age(started, now) if started else 0
