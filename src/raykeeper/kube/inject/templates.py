"""Adds the collector, and the volumes that it needs, to each pod template of a cluster."""

from __future__ import annotations

import itertools
from collections.abc import Callable
from dataclasses import dataclass

from raykeeper.kube.inject.fields import mapping, mappings, named, switch, text, with_named
from raykeeper.kube.inject.ray_container import (
    borrowed,
    mount_over,
    own_temp_dir,
    ray_container,
    token_of,
)
from raykeeper.kube.inject.settings import InjectSettings
from raykeeper.kube.inject.sidecar import ACCOUNT_MOUNT, ARCHIVE_MOUNT, NAME, sidecar
from raykeeper.kube.inject.stack_access import with_consent, with_ptrace
from raykeeper.kube.inject.volumes import (
    ARCHIVE_VOLUME,
    claims_volume,
    is_shared_with_other_pods,
    lasting_mount,
    note_kept_group,
    with_claim,
    with_log_volume,
    with_shared_temp_dir,
    without_claim,
)
from raykeeper.kube.inject.yaml_nodes import BareScalar, ManifestError
from raykeeper.kube.resources import Object
from raykeeper.kube.temp_dir import DEFAULT_TEMP_DIR

_ACCOUNT = "raykeeper-collector"  # The volume, and the Secret that collector-rbac.yaml makes.
_NO_REQUESTS = {"cpu": "0", "memory": "0"}  # Left out, they would default to the limits.
_GRACE_SECONDS = 45  # A busy Ray drains for 30 s, which is all of Kubernetes' default.


@dataclass(frozen=True)
class InjectTarget:
    """One cluster's spec, and all that is needed to add the collector to it."""

    spec: Object  # A RayCluster's, or that part of a RayJob or RayService.
    cluster: str  # The name to file runs under.
    kuberay_name: str | None  # The RayCluster's name, unless KubeRay will make one up.
    settings: InjectSettings
    note: Callable[[str], None]
    is_gang: bool = False
    maps_a_temp_dir: bool = False  # A ConfigMap or Secret in the same file sets one.


def with_collectors(target: InjectTarget) -> Object:
    """A new spec. Nothing is changed in place, since aliases make parts of a manifest one object."""
    spec = target.spec
    head = mapping(spec, "headGroupSpec")
    changed = {"headGroupSpec": _group(target, head, "headGroupSpec", is_head=True)}
    workers = [
        _group(target, group, f"workerGroupSpecs[{index}]", is_head=False)
        for index, group in enumerate(mappings(spec, "workerGroupSpecs"))
    ]
    if target.settings == InjectSettings():
        _refuse_a_split([head, *mappings(spec, "workerGroupSpecs")], [changed["headGroupSpec"], *workers])
    spec = spec | changed | ({"workerGroupSpecs": workers} if workers else {})
    if text(mapping(spec, "authOptions"), "secretName"):
        target.note(
            "authOptions.secretName needs KubeRay 1.6. With an earlier one the collector gets no token."
        )
    if not _autoscales(target):
        return spec
    return with_shared_temp_dir(spec, _heads_temp_dir(spec["headGroupSpec"]), target.note)


def _refuse_a_split(before: list[Object], after: list[Object]) -> None:
    earlier = [found for group in before if (found := _destination(group))]
    if earlier and any(_destination(group) not in earlier for group in after):
        raise ManifestError(
            "some groups have a collector, and the others would not get the same image, archive or "
            "cluster name. Give the options of the first injection again."
        )


def _destination(group: Object) -> Object | None:
    """What a group's collector runs in, unless that is Ray's image, and where it records."""
    pod = group["template"]["spec"]
    if (collector := named(mappings(pod, "initContainers"), NAME)) is None:
        return None
    image, variables = collector.get("image"), mappings(collector, "env")
    mount = mount_over(collector, text(named(variables, "RAYKEEPER_ARCHIVE") or {}, "value")) or {}
    volume = named(mappings(pod, "volumes"), text(mount, "name")) or {}
    return {
        "image": None if image == ray_container(group).get("image") else image,
        "claim": volume.get("persistentVolumeClaim"),
        **{name: named(variables, name) for name in ("RAYKEEPER_ARCHIVE", "RAYKEEPER_CLUSTER")},
    }


def _heads_temp_dir(head: Object) -> str:
    """As its collector has it, which may come from an earlier injection's --temp-dir."""
    words = (named(mappings(head["template"]["spec"], "initContainers"), NAME) or {}).get("args")
    pairs = itertools.pairwise(words if isinstance(words, list) else ())
    return next((str(value) for flag, value in pairs if flag == "--temp-dir"), DEFAULT_TEMP_DIR)


def _group(target: InjectTarget, group: Object, where: str, *, is_head: bool) -> Object:
    try:
        ray_container(group)
        template = group["template"] | {"spec": _pod(target, group, is_head=is_head)}
        if target.settings.allow_stacks:
            template = with_consent(template, target.note)
        return group | {"template": template}
    except ManifestError as error:
        raise ManifestError(f"{where}: {error}") from None


def _pod(target: InjectTarget, group: Object, *, is_head: bool) -> Object:
    pod: Object = group["template"]["spec"]
    settings = target.settings
    earlier = named(mappings(pod, "initContainers"), NAME)
    if earlier and settings == InjectSettings():
        return pod
    if named(mappings(pod, "containers"), NAME):
        raise ManifestError(
            f"a container is already called {NAME}, as the collector's is. Remove or rename it."
        )

    had_claim = named(mappings(earlier or {}, "volumeMounts"), ARCHIVE_VOLUME)
    if had_claim:
        note_kept_group(pod, settings, target.note)
    temp_dirs = _temp_dirs(target, group)
    is_shared = (is_head and _autoscales(target)) or bool(mapping(target.spec, "historyServerOptions"))
    for temp_dir in temp_dirs:
        pod = with_log_volume(pod, temp_dir, kuberay_shares_it=is_shared)
        if is_shared_with_other_pods(pod, temp_dir):
            target.note(
                f"{temp_dir} is on a volume that other pods may use, and the collector stores every session "
                "there as this cluster's. Give it a mount of its own, with the pod's name as `subPathExpr`."
            )
    ray = pod["containers"][0]
    token = token_of(ray, mapping(target.spec, "authOptions"), target.kuberay_name)
    if token.is_unknown:
        target.note(
            "KubeRay will name the token's Secret after a cluster that does not exist yet, so the "
            "collector can record logs but cannot ask the dashboard. Make a Secret with the key auth_token, "
            "and name it in authOptions.secretName, which needs KubeRay 1.6."
        )
    if token.env_from and settings.is_bucket:
        target.note(
            "The collector gets Ray's envFrom, which may hold Ray's token. Any cloud keys in there come "
            "before the account's role, and mix with those of --secret. To avoid that, "
            "give Ray's container RAY_AUTH_TOKEN itself."
        )
    logs = [*filter(None, (mount_over(ray, temp_dir) for temp_dir in temp_dirs))]
    mounts = [borrowed(mount) | {"readOnly": BareScalar("true")} for mount in (*logs, *token.mounts)]
    if settings.trims:
        mounts += map(borrowed, logs)  # These replace the ones that are read-only.
    if settings.archive_claim:
        pod = with_claim(pod, settings, target.note)
        volume = claims_volume(pod, settings.archive_claim)
        mounts.append({"name": volume, "mountPath": settings.archive or ARCHIVE_MOUNT})
    elif settings.archive and not settings.is_bucket:
        mounts.append(lasting_mount(pod, settings.archive))
    account = {"name": _ACCOUNT, "secret": {"secretName": _ACCOUNT, "optional": BareScalar("true")}}
    if not named(mappings(pod, "volumes"), _ACCOUNT):
        pod = pod | {"volumes": [*mappings(pod, "volumes"), account]}
    mounts.append({"name": _ACCOUNT, "mountPath": ACCOUNT_MOUNT, "readOnly": BareScalar("true")})
    mounts = list({text(mount, "mountPath"): mount for mount in mounts}.values())

    container = sidecar(ray, settings, target.cluster, temp_dirs, mounts, token)
    if settings.allow_stacks:
        container = with_ptrace(container, pod, target.note)
    wanted = mapping(earlier or {}, "resources") or container["resources"]
    container["resources"] = _fitted(wanted, pod, target)
    if earlier and container != earlier:
        target.note(
            "Its collector was replaced, and only `resources` was kept. Give `--archive`, `--secret` and "
            "the other options again, or they fall back to their defaults."
        )
    if had_claim and not named(mounts, ARCHIVE_VOLUME):
        pod = without_claim(pod)
    # Last, so that it starts after whatever prepares the volumes, and ends before a service mesh's proxy.
    pod = pod | {"initContainers": with_named(mappings(pod, "initContainers"), container)}
    return pod | _pod_settings(pod, target)


def _fitted(resources: Object, pod: Object, target: InjectTarget) -> Object:
    """The collector's resources, where the pod's size is fixed without regard to it."""
    if target.is_gang:
        target.note(
            "KubeRay sizes a gang without its sidecars, so the collector requests no CPU or memory. "
            "A pod that was Guaranteed becomes Burstable, and a LimitRange may refuse it."
        )
        resources = resources | {"requests": _NO_REQUESTS}
    if not (shared := _sized(pod)):
        return resources
    target.note(
        f"The pod sets its own {' and '.join(sorted(shared))}, so the collector requests none and shares it. "
        "A LimitRange may refuse that: then give the collector `resources`, and add them to the pod's."
    )
    # Where no container names a resource, even a request of 0 would become the pod's, in place of its limit.
    unnamed = shared.difference(*map(_sized, pod["containers"]))
    requests = mapping(resources, "requests") | dict.fromkeys(sorted(shared), "0")
    parts = {"requests": requests, "limits": mapping(resources, "limits")}
    return {part: {key: one[key] for key in one if key not in unnamed} for part, one in parts.items()}


def _sized(holder: Object) -> set[str]:
    """Those of CPU and memory for which a pod or a container has a request or a limit."""
    resources = mapping(holder, "resources")
    return _NO_REQUESTS.keys() & {*mapping(resources, "requests"), *mapping(resources, "limits")}


def _autoscales(target: InjectTarget) -> bool:
    return bool(switch(target.spec, "enableInTreeAutoscaling"))


def _temp_dirs(target: InjectTarget, group: Object) -> list[str]:
    """A worker takes the head's temp dir or its own, depending on the version of Ray."""
    if target.settings.temp_dir:
        return [target.settings.temp_dir]
    if target.maps_a_temp_dir and ray_container(group).get("envFrom") and not own_temp_dir(group):
        raise ManifestError("Ray's temp dir may come through `envFrom`. Name it with --temp-dir.")
    heads = own_temp_dir(target.spec["headGroupSpec"]) or DEFAULT_TEMP_DIR
    return list(dict.fromkeys([heads, own_temp_dir(group) or heads]))


def _pod_settings(pod: Object, target: InjectTarget) -> Object:
    settings, changes = target.settings, {}
    shares = settings.share_processes or settings.allow_stacks
    if shares and not switch(pod, "shareProcessNamespace") and not switch(pod, "hostPID"):
        changes["shareProcessNamespace"] = BareScalar("true")
    if not shares and switch(pod, "shareProcessNamespace"):
        target.note(
            "Pods keep shareProcessNamespace, so code in Ray can read the collector's keys and token. "
            "If an earlier `inject` set it, remove it by hand."
        )
    if pod.get("terminationGracePeriodSeconds") is None:
        changes["terminationGracePeriodSeconds"] = BareScalar(_GRACE_SECONDS)
    account = text(pod, "serviceAccountName") or text(pod, "serviceAccount")
    if settings.service_account and account not in ("", settings.service_account):
        target.note(f"Pods keep their service account, {account}.")
    if settings.service_account and not account:
        target.note(
            f"Ray now runs as {settings.service_account}, without the pull secrets and the cloud role of the "
            "account that it had. The collector needs no --service-account to watch pods."
        )
        return changes | {"serviceAccountName": settings.service_account}
    return changes
