"""The collector's container."""

from __future__ import annotations

from collections.abc import Sequence

from raykeeper.kube.in_pod import ACCOUNT_VARIABLE
from raykeeper.kube.inject.fields import mapping, text
from raykeeper.kube.inject.ray_container import TokenSource, references_in, variables_behind
from raykeeper.kube.inject.settings import InjectSettings
from raykeeper.kube.inject.yaml_nodes import BareScalar, ManifestError
from raykeeper.kube.resources import Object

NAME = "raykeeper"
ARCHIVE_MOUNT = "/var/lib/raykeeper/archive"
ACCOUNT_MOUNT = "/var/run/secrets/raykeeper"

# A sidecar that exits keeps Ray from starting, or takes the pod out of its services. So this one never does.
# Stopped between two tries, it makes a last one: the logs are about to go with the pod.
_KEEP_RUNNING = (
    """trap 'kill $!; wait $!; [ -z "$down" ] || "$@" --once; exit' TERM; """
    'while :; do down=; "$@" & wait $!; down=yes; '
    "echo raykeeper: Not recording. Trying again in 10 s. >&2; sleep 10 & wait $!; done"
)
# Unless requests equal limits, a Guaranteed pod would become Burstable, and be evicted sooner.
_RESOURCES = {"cpu": "250m", "memory": "256Mi"}
# How the variables begin that KubeRay gives to Ray's container alone.
_KUBERAYS = ("RAY_", "KUBERAY_", "FQ_RAY_")
_IDENTITY = {
    "POD_NAME": "metadata.name",
    "POD_NAMESPACE": "metadata.namespace",
    "POD_UID": "metadata.uid",
    "POD_IP": "status.podIP",
    "NODE_NAME": "spec.nodeName",
}


def sidecar(
    ray: Object,
    settings: InjectSettings,
    cluster: str,
    temp_dirs: Sequence[str],
    mounts: list[Object],
    token: TokenSource,
) -> Object:
    image = settings.image or text(ray, "image")
    if not image:
        raise ManifestError("Ray's container names no image. Give the collector's with --image.")
    options = [word for temp_dir in temp_dirs for word in ("--temp-dir", temp_dir)]
    secret = (
        [{"secretRef": {"name": settings.secret, "optional": BareScalar("true")}}] if settings.secret else []
    )
    container = {
        "name": NAME,
        "image": image,
        "imagePullPolicy": None if settings.image else ray.get("imagePullPolicy"),
        "restartPolicy": "Always",  # Among initContainers: it starts before Ray, and is stopped after it.
        "command": ["sh", "-c", _KEEP_RUNNING, "sh"],
        "args": ["raykeeper", "collect", *options, *settings.upkeep],
        "env": _environment(ray, settings, cluster, mounts, token),
        "envFrom": [*token.env_from, *secret],
        "volumeMounts": mounts,
        "resources": {"requests": _RESOURCES, "limits": _RESOURCES},
        "securityContext": _security(mapping(ray, "securityContext")),
    }
    return {key: value for key, value in container.items() if value}


def _environment(
    ray: Object, settings: InjectSettings, cluster: str, mounts: list[Object], token: TokenSource
) -> list[Object]:
    ours = {
        "RAYKEEPER_CLUSTER": cluster,
        "RAYKEEPER_ARCHIVE": settings.archive or ARCHIVE_MOUNT,
        ACCOUNT_VARIABLE: ACCOUNT_MOUNT,
    }
    texts = [*(text(one, "value") for one in token.env), *(text(one, "subPathExpr") for one in mounts)]
    texts.append(settings.temp_dir or "")
    variables = [
        *({"name": name, "valueFrom": {"fieldRef": {"fieldPath": path}}} for name, path in _IDENTITY.items()),
        *variables_behind(ray, texts),
        *token.env,
        *({"name": name, "value": value} for name, value in (ours | dict(settings.env)).items()),
    ]
    by_name = {variable["name"]: variable for variable in variables}
    for mount in mounts:
        unset = references_in(text(mount, "subPathExpr")) - by_name.keys()
        # The kubelet would refuse the sidecar, and Ray would wait for it.
        if lacking := sorted(name for name in unset if not token.env_from or name.startswith(_KUBERAYS)):
            raise ManifestError(
                f"the mount at {text(mount, 'mountPath')} uses $({lacking[0]}), which the collector would "
                "not have. Set it in the `env` of Ray's container, or with --env."
            )
    return list(by_name.values())


def _security(rays: Object) -> Object:
    """Ray's user, who can read its files and processes, and Ray's restrictions, without its privileges."""
    context = {key: value for key, value in rays.items() if key not in ("privileged", "capabilities")}
    dropped = mapping(rays, "capabilities").get("drop")
    capabilities = {"capabilities": {"drop": dropped}} if dropped else {}
    return context | capabilities | {"allowPrivilegeEscalation": BareScalar("false")}
