"""The volumes under Ray's temp dir and under the archive, and who mounts them.

The autoscaler needs the head's temp dir for its monitor.log to be recorded. KubeRay itself shares only a
volume called `ray-logs`, and its Helm chart's is called `log-volume`.
"""

from __future__ import annotations

import itertools
import posixpath
import re
from collections.abc import Callable
from pathlib import PurePosixPath

from raykeeper.kube.inject.fields import mapping, mappings, named, switch, text, with_named
from raykeeper.kube.inject.ray_container import (
    borrowed,
    mount_over,
    ray_container,
    references_in,
    variables_behind,
)
from raykeeper.kube.inject.settings import DEFAULT_FS_GROUP, InjectSettings
from raykeeper.kube.inject.sidecar import NAME
from raykeeper.kube.inject.yaml_nodes import BareScalar, ManifestError
from raykeeper.kube.resources import Object
from raykeeper.kube.temp_dir import DEFAULT_TEMP_DIR

_HOME = re.compile(r"/root|/home(?:/[^/]+)?")
_OPEN_TO_THE_JOB = re.compile(r"/home/[^/]+|/tmp|/var/tmp|/dev/shm")
_GO_WITH_THE_POD = {"emptyDir", "ephemeral", "configMap", "secret", "projected", "downwardAPI", "image"}

#: KubeRay mounts the volume of this name at /tmp/ray in the autoscaler, unless something is mounted there.
LOG_VOLUME = "ray-logs"

ARCHIVE_VOLUME = "raykeeper-archive"
_FOLLOW_FS_GROUP = (
    *("persistentVolumeClaim", "csi", "awsElasticBlockStore", "gcePersistentDisk", "azureDisk", "cinder"),
    *("vsphereVolume", "portworxVolume", "iscsi", "fc", "rbd", "flexVolume"),
)
_WITH_MODES = ("secret", "configMap", "downwardAPI", "projected")
_GROUP_MAY_READ = 0o040


def with_log_volume(pod: Object, temp_dir: str, *, kuberay_shares_it: bool) -> Object:
    ray, *others = pod["containers"]
    mount = mount_over(ray, temp_dir)
    # For its autoscaler or history server, KubeRay would mount a volume over this one, and hide the logs.
    needs_its_own = kuberay_shares_it and temp_dir == DEFAULT_TEMP_DIR
    if mount and (mount["mountPath"] == temp_dir or not needs_its_own):
        return pod
    if mount and mount["mountPath"].rstrip("/") == temp_dir:  # KubeRay compares the paths as text.
        mounts = [one | {"mountPath": temp_dir} if one is mount else one for one in ray["volumeMounts"]]
        return pod | {"containers": [ray | {"volumeMounts": mounts}, *others]}
    if not mount and _could_harm(PurePosixPath(temp_dir), text(ray, "workingDir")):
        raise ManifestError(
            f"a volume at Ray's temp dir, {temp_dir}, could hide the image's files, or give a directory "
            "above it to root. Mount a volume of your own there or above it, or move the temp dir to /tmp."
        )
    volumes = mappings(pod, "volumes")
    numbered = (f"ray-temp-{number}" for number in itertools.count(1))
    names = itertools.chain([LOG_VOLUME] if temp_dir == DEFAULT_TEMP_DIR else [], numbered)
    taken = {text(volume, "name") for volume in volumes}
    # KubeRay would give Ray a volume of its name that is there already, which a log shipper may read.
    is_declared = (
        needs_its_own and LOG_VOLUME in taken and not named(mappings(ray, "volumeMounts"), LOG_VOLUME)
    )
    name = LOG_VOLUME if is_declared else next(name for name in names if name not in taken)
    added = [] if is_declared else [{"name": name, "emptyDir": {}}]
    ray = ray | {"volumeMounts": [*mappings(ray, "volumeMounts"), {"name": name, "mountPath": temp_dir}]}
    return pod | {"containers": [ray, *others], "volumes": [*volumes, *added]}


def _could_harm(mount: PurePosixPath, working_dir: str) -> bool:
    """The runtime makes a mount's missing parents as root, where the job would have made them its own."""
    code = PurePosixPath(working_dir)
    if _HOME.fullmatch(str(mount)) or code.is_relative_to(mount):
        return True
    above_its_parent = list(mount.parents)[1:-1]
    return any(one == code or _OPEN_TO_THE_JOB.fullmatch(str(one)) for one in above_its_parent)


def is_shared_with_other_pods(pod: Object, path: str) -> bool:
    mount = mount_over(pod["containers"][0], path) or {}
    volume = named(mappings(pod, "volumes"), text(mount, "name"))
    is_per_pod = "subPathExpr" in mount or "$(" in path
    return bool(volume and not volume.keys() & _GO_WITH_THE_POD and not is_per_pod)


def lasting_mount(pod: Object, archive: str) -> Object:
    mount = mount_over(pod["containers"][0], archive)
    volume = named(mappings(pod, "volumes"), text(mount, "name")) if mount else None
    if mount is None or volume is None or volume.keys() & _GO_WITH_THE_POD:
        raise ManifestError(
            f"the archive {archive} would go with the pod, since Ray mounts no lasting volume there. "
            "Add --claim NAME, or give a bucket's URL as --archive."
        )
    return borrowed(mount)


def with_shared_temp_dir(spec: Object, temp_dir: str, note: Callable[[str], None]) -> Object:
    """`spec` is a cluster's, whose head has its temp dir on a volume."""
    ray, options = ray_container(spec["headGroupSpec"]), mapping(spec, "autoscalerOptions")
    if (rays := mount_over(ray, temp_dir)) is None:
        return spec
    wanted = borrowed(rays)
    by_kuberay = {"name": LOG_VOLUME, "mountPath": DEFAULT_TEMP_DIR}
    mounts = mappings(options, "volumeMounts")
    users = next((one for one in mounts if one.get("mountPath") == wanted["mountPath"]), None)
    if wanted == (borrowed(users) if users else by_kuberay):
        return spec
    if users:
        note(
            f"autoscalerOptions mounts another volume than Ray's at {wanted['mountPath']}, "
            "so monitor.log will not be recorded. Remove that mount."
        )
        return spec
    changes = {"volumeMounts": [*mounts, wanted]}
    own = mappings(options, "env")
    behind = variables_behind(ray, [text(wanted, "subPathExpr")])
    unset = references_in(text(wanted, "subPathExpr")) - {text(one, "name") for one in (*own, *behind)}
    if unset and not _has_rays_env_from(options, ray):  # The kubelet would refuse the autoscaler.
        raise ManifestError(
            f"the mount at {wanted['mountPath']} uses $({min(unset)}), which the autoscaler would not have. "
            "Set it in the `env` of Ray's container."
        )
    if temp_dir != DEFAULT_TEMP_DIR and temp_dir.endswith("/ray"):  # An older Ray does not ask the head.
        behind.append({"name": "RAY_TMPDIR", "value": posixpath.dirname(temp_dir)})
    if lacking := [one for one in behind if not named(own, one["name"])]:
        changes["env"] = [*own, *lacking]
    return spec | {"autoscalerOptions": options | changes}


def _has_rays_env_from(options: Object, ray: Object) -> bool:
    sources = mappings(ray, "envFrom")
    return bool(sources) and all(source in mappings(options, "envFrom") for source in sources)


def claims_volume(pod: Object, claim: str) -> str:
    """The pod's own volume for the claim, if it has one. With two, the kubelet may never start the pod."""
    for volume in mappings(pod, "volumes"):
        source = mapping(volume, "persistentVolumeClaim")
        if source.get("claimName") != claim:
            continue
        if switch(source, "readOnly"):
            raise ManifestError(
                f"the volume {text(volume, 'name')} has the claim {claim} read-only, and a pod cannot have "
                "it twice. Move `readOnly` from the volume to its mounts, or choose another --claim."
            )
        return text(volume, "name")
    return ARCHIVE_VOLUME


def with_claim(pod: Object, settings: InjectSettings, note: Callable[[str], None]) -> Object:
    volumes = mappings(pod, "volumes")
    volume = {"name": ARCHIVE_VOLUME, "persistentVolumeClaim": {"claimName": settings.archive_claim}}
    if claims_volume(pod, settings.archive_claim or "") == ARCHIVE_VOLUME:
        pod = pod | {"volumes": with_named(volumes, volume)}
    security = mapping(pod, "securityContext")
    if settings.fs_group is None or security.get("fsGroup") is not None:
        return pod
    touched = [text(one, "name") for one in volumes if _follows_fs_group(one) or _has_private_files(one)]
    if touched:
        effect = f"change the group and mode of the files on the volume {', '.join(touched)}"
        if settings.fs_group == "auto":
            note(
                f"Some pods get no fsGroup, which could {effect}. Unless Ray runs as root, give the "
                "archive claim's root to Ray's user, or choose --fs-group 100."
            )
            return pod
        note(f"fsGroup {settings.fs_group} may also {effect}.")
    group = DEFAULT_FS_GROUP if settings.fs_group == "auto" else settings.fs_group
    # Otherwise each new pod would wait for a walk over the whole archive.
    ours = {"fsGroup": BareScalar(group), "fsGroupChangePolicy": "OnRootMismatch"}
    return pod | {"securityContext": ours | {key: one for key, one in security.items() if one is not None}}


def without_claim(pod: Object) -> Object:
    others = [one for one in (*pod["containers"], *pod["initContainers"]) if one.get("name") != NAME]
    if any(named(mappings(one, "volumeMounts"), ARCHIVE_VOLUME) for one in others):
        return pod
    return pod | {"volumes": [one for one in mappings(pod, "volumes") if one.get("name") != ARCHIVE_VOLUME]}


def note_kept_group(pod: Object, settings: InjectSettings, note: Callable[[str], None]) -> None:
    """For a pod that had the claim. Its fsGroup may be ours or the user's, so it is never changed."""
    kept = mapping(pod, "securityContext").get("fsGroup")
    if kept is not None and not (settings.archive_claim and str(settings.fs_group) in ("auto", str(kept))):
        note(f"Pods keep their fsGroup, {kept}. If an earlier `inject` set it, remove it by hand.")


def _follows_fs_group(volume: Object) -> bool:
    sources = [mapping(volume, kind) for kind in _FOLLOW_FS_GROUP if kind in volume]
    return volume.get("name") != ARCHIVE_VOLUME and any(not switch(one, "readOnly") for one in sources)


def _has_private_files(volume: Object) -> bool:
    sources = [mapping(volume, kind) for kind in _WITH_MODES]
    for projection in mappings(mapping(volume, "projected"), "sources"):
        sources += [mapping(projection, kind) for kind in _WITH_MODES]
    modes = [one.get("defaultMode") for one in sources]
    modes += [item.get("mode") for one in sources for item in mappings(one, "items")]
    return any(_is_private(str(mode)) for mode in modes if mode is not None)


def _is_private(mode: str) -> bool:
    try:
        # kubectl reads YAML 1.1, where a leading zero means octal.
        number = int(mode, 8 if mode.isdigit() and mode.startswith("0") else 0)
    except ValueError:
        return False  # The API server refuses it.
    return not number & _GROUP_MAY_READ
