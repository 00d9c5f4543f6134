"""What `--allow-stacks` changes beyond sharing processes.

SYS_PTRACE does nothing for a sidecar that is not root. So, under Yama, Ray's processes must agree to be read.
Ray's image need not hold raykeeper, so the code that agrees travels in an annotation, mounted as a file.
"""

from __future__ import annotations

from collections.abc import Callable

from raykeeper.host.stacks import PR_SET_PTRACER
from raykeeper.kube.inject.fields import mapping, mappings, named, switch, text, with_named
from raykeeper.kube.inject.yaml_nodes import BareScalar, ManifestError
from raykeeper.kube.resources import Object

CONSENT_MOUNT = "/var/run/raykeeper-stacks"
_VOLUME = "raykeeper-stacks"
_ANNOTATION = "raykeeper-sitecustomize"
# It then steps aside for the sitecustomize that it hides. If there is none, Python ignores the ImportError.
_CONSENT = (
    "import ctypes, os, sys; "
    f"ctypes.CDLL(None).prctl({PR_SET_PTRACER:#x}, *map(ctypes.c_long, (-1, 0, 0, 0))); "
    "sys.path[:] = [one for one in sys.path if one != os.path.dirname(__file__)]; "
    "del sys.modules[__name__]; import sitecustomize"
)


def with_consent(template: Object, note: Callable[[str], None]) -> Object:
    """A pod template in which each Python of Ray's container lets its user's other processes read it."""
    pod, metadata = template["spec"], mapping(template, "metadata")
    ray, *others = pod["containers"]
    mount = {"name": _VOLUME, "mountPath": CONSENT_MOUNT, "readOnly": BareScalar("true")}
    ray = ray | {
        "env": with_named(mappings(ray, "env"), _python_path(ray, note)),
        "volumeMounts": with_named(mappings(ray, "volumeMounts"), mount),
    }
    file = {"path": "sitecustomize.py", "fieldRef": {"fieldPath": f"metadata.annotations['{_ANNOTATION}']"}}
    volumes = with_named(mappings(pod, "volumes"), {"name": _VOLUME, "downwardAPI": {"items": [file]}})
    return template | {
        "metadata": metadata | {"annotations": mapping(metadata, "annotations") | {_ANNOTATION: _CONSENT}},
        "spec": pod | {"containers": [ray, *others], "volumes": volumes},
    }


def with_ptrace(collector: Object, pod: Object, note: Callable[[str], None]) -> Object:
    """The kernel hides a process from one that lacks its capabilities. Only root's are in effect."""
    rays = mapping(pod, "securityContext") | mapping(pod["containers"][0], "securityContext")
    is_root = not switch(rays, "runAsNonRoot") and text(rays, "runAsUser") in ("", "0")
    if not (is_root and (switch(rays, "privileged") or mapping(rays, "capabilities").get("add"))):
        return collector
    note("Ray has added privileges, so the collector gets SYS_PTRACE, which Pod Security may refuse.")
    context = collector["securityContext"]
    capabilities = mapping(context, "capabilities") | {"add": ["SYS_PTRACE"]}
    return collector | {"securityContext": context | {"capabilities": capabilities}}


def _python_path(ray: Object, note: Callable[[str], None]) -> Object:
    given = named(mappings(ray, "env"), "PYTHONPATH")
    if given is None:
        note(
            "Ray's container gets a PYTHONPATH, which hides any from its image or `envFrom`. "
            "If it has one there, repeat it in the container's `env`, and inject the original again."
        )
    elif "valueFrom" in given:
        raise ManifestError(
            "--allow-stacks must add to PYTHONPATH. Give that a `value` instead of `valueFrom`."
        )
    path = text(given or {}, "value")
    if CONSENT_MOUNT not in path.split(":"):
        path = ":".join(filter(None, [CONSENT_MOUNT, path]))
    return {"name": "PYTHONPATH", "value": path}
