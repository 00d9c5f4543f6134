"""Whether Ray's logs would still be there after their pod has gone."""

from __future__ import annotations

import re
from collections.abc import Iterator

from raykeeper.doctor.kubernetes import pod_reading as read
from raykeeper.doctor.kubernetes.facts import Facts, Inside, Objects, RayCluster, Seen
from raykeeper.doctor.kubernetes.wording import named, quoted, remedy, unseen
from raykeeper.doctor.model import Check, passed, unknown, warning
from raykeeper.kube.platforms import DOMINO
from raykeeper.kube.resources import KubeError, Object, dig, name_of

SURVIVAL = "k8s-log-survival"
IDS = (SURVIVAL,)
_ARCHIVE = "RAYKEEPER_ARCHIVE"
_NOT_RECORDING = "raykeeper: Not recording"
_GOES_WITH_THE_POD = {"emptyDir", "ephemeral"}
_INJECT = "Add the collector to the manifest with `raykeeper inject`."
_HOOK = (
    "Put the collector and its start hook in the cluster's compute environment: see `raykeeper hook --help`."
)
_MOVE_ARCHIVE = f"Set {_ARCHIVE} to a bucket, or to a path on a volume claim."


def judge(facts: Facts) -> Iterator[Check]:
    for site in facts.sites:
        if isinstance(site.pods, KubeError):
            yield unseen(SURVIVAL, "whether the logs would survive", site.pods)
    alike: dict[Check, list[str]] = {}
    for cluster in facts.clusters:
        for kind in read.kinds(cluster):
            alike.setdefault(_of_kind(cluster, kind, facts), []).extend(map(name_of, kind))
    for check, pods in alike.items():
        lead = "" if check.status == "pass" else f"{named(pods)}: "
        yield Check(SURVIVAL, check.status, lead + check.summary, check.fix)


def _of_kind(cluster: RayCluster, kind: Objects, facts: Facts) -> Check:
    pod, inside = kind[0], facts.inside(kind)
    ray = cluster.platform.ray_container(pod)
    settings = read.variables(ray)
    temp_dir = read.option(ray, "--temp-dir") or f"{(settings.get('RAY_TMPDIR') or '/tmp').rstrip('/')}/ray"
    _, volume = read.mount_at(pod, ray, temp_dir)
    if collector := read.collector_of(pod, ray):
        check = _with_sidecar(pod, collector, volume, temp_dir)
        return check if check.is_trouble else _complaint(facts, kind) or check
    if isinstance(inside, Inside) and inside.is_collecting:
        return _archive(pod, ray, read.option(ray, "--archive") or inside.archive)
    if isinstance(inside, Inside) and inside.has_hook:
        fix = "Read /tmp/raykeeper-hook-*.log in the pod, and the start of the pod's own log."
        return warning(SURVIVAL, "the start hook is set, but no collector runs.", fix)
    has_hook = "raykeeper" in (settings.get("RAY_START_HOOK") or "") or _ARCHIVE in settings
    if not isinstance(inside, Inside) and (
        has_hook or re.search(r"raykeeper start\b", read.command_line(ray))
    ):
        if (archive := _archive(pod, ray, _archive_of(ray))).is_trouble and _ARCHIVE in settings:
            return archive
        summary = f"set up for the collector, but whether that runs could not be seen. {inside or ''}"
        return unknown(SURVIVAL, summary.strip(), remedy(inside))
    return _without_collector(cluster, pod, volume, temp_dir, inside)


def _mounts(container: Object, volume: Object) -> bool:
    return any(mount["name"] == volume.get("name") for mount in container.get("volumeMounts") or ())


def _with_sidecar(pod: Object, collector: Object, volume: Object, temp_dir: str) -> Check:
    if not _mounts(collector, volume):
        return warning(SURVIVAL, f"the collector does not share the volume at Ray's {temp_dir}.", _INJECT)
    if (archive := _archive(pod, collector, _archive_of(collector))).status != "pass":
        return archive
    if dig(read.status_of(pod, collector), "state", "waiting", "reason") not in (None, "PodInitializing"):
        fix = f"Read `kubectl logs --previous -c {collector['name']}` of the pod."
        return warning(SURVIVAL, "the collector is not running.", fix)
    if collector.get("restartPolicy") != "Always":
        summary = "the collector is stopped together with Ray, and may miss its last lines."
        return warning(SURVIVAL, summary, "Make it a native sidecar, as `raykeeper inject` does.")
    return archive


def _complaint(facts: Facts, kind: Objects) -> Check | None:
    """The sidecar stays up when its collector cannot start, and says so again and again."""
    log = facts.collector_logs.get(name_of(kind[0]), "")
    if isinstance(log, KubeError):
        return unknown(
            SURVIVAL, f"the collector is set up, but its log could not be read. {log}", remedy(log)
        )
    lines = [text for stamp, text in read.log_lines(log) if read.age(stamp, facts.now) < 60]
    if not any(_NOT_RECORDING in line for line in lines):
        return None
    reason = next((line for line in reversed(lines) if _NOT_RECORDING not in line), lines[-1])
    summary = f"the collector is not recording. Its log says: {quoted(reason)}"
    return warning(SURVIVAL, summary, "Correct that. The collector tries again by itself.")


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
        return passed(SURVIVAL, "The collector is set to keep the logs in a bucket.")
    _, volume = read.mount_at(pod, container, path)
    if not volume or _GOES_WITH_THE_POD & set(volume):
        return warning(
            SURVIVAL, "the collector's archive is inside the pod, and goes with it.", _MOVE_ARCHIVE
        )
    if "hostPath" in volume:
        return warning(SURVIVAL, "the collector's archive is on the node, and goes with that.", _MOVE_ARCHIVE)
    return passed(SURVIVAL, "The collector is set to keep the logs on a volume that outlives the pod.")


def _without_collector(
    cluster: RayCluster, pod: Object, volume: Object, temp_dir: str, inside: Seen[Inside] | None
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
