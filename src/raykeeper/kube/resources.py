"""The kinds of object that raykeeper reads, and how a read can fail."""

from __future__ import annotations

from dataclasses import dataclass
from typing import Any, Literal
from urllib.parse import quote

from raykeeper.errors import RaykeeperError, UsageError

#: An object as the API server sends it. Every text in it is untrusted.
Object = dict[str, Any]

#: `refused` is RBAC's answer, and `signed-out` means that the credentials were not accepted.
#: `unreachable` covers running out of time. `failed` is any other answer.
Trouble = Literal["refused", "signed-out", "not-found", "unreachable", "failed"]


class KubeError(RaykeeperError):
    """A call to Kubernetes failed. If it was refused, `permission` reads "list pods in namespace ml"."""

    def __init__(self, kind: Trouble, message: str, permission: str | None = None) -> None:
        super().__init__(message)
        self.kind = kind
        self.permission = permission


@dataclass(frozen=True)
class KubeResource:
    """A kind of Kubernetes object, and its paths in the API."""

    plural: str
    group: str = ""
    version: str = "v1"
    namespaced: bool = True

    def __str__(self) -> str:
        """As kubectl takes it. The group matters: both platforms call their resource `rayclusters`."""
        return f"{self.plural}.{self.group}" if self.group else self.plural

    @property
    def api_version(self) -> str:
        return f"{self.group}/{self.version}" if self.group else self.version

    @property
    def root(self) -> str:
        return f"/apis/{self.api_version}" if self.group else f"/api/{self.api_version}"

    def path(self, namespace: str | None, name: str | None = None, part: str | None = None) -> str:
        steps = ["namespaces", namespace] if namespace and self.namespaced else []
        steps += [step for step in (self.plural, name, part) if step is not None]
        for step in steps:
            if step in ("", ".", "..") or "/" in step or "%" in step:
                raise UsageError(f"{step!r} cannot be the name of anything in Kubernetes.")
        return "/".join([self.root, *(quote(step, safe="", errors="replace") for step in steps)])

    def permission(self, verb: str, namespace: str | None, part: str | None = None) -> str:
        what = f"{verb} {self}/{part}" if part else f"{verb} {self}"
        if not self.namespaced:
            return what
        return f"{what} in namespace {namespace}" if namespace else f"{what} in all namespaces"


PODS = KubeResource("pods")
EVENTS = KubeResource("events")
SERVICES = KubeResource("services")
VOLUME_CLAIMS = KubeResource("persistentvolumeclaims")
NODES = KubeResource("nodes", namespaced=False)
NAMESPACES = KubeResource("namespaces", namespaced=False)
STATEFUL_SETS = KubeResource("statefulsets", "apps")
NETWORK_POLICIES = KubeResource("networkpolicies", "networking.k8s.io")
AUTOSCALERS = KubeResource("horizontalpodautoscalers", "autoscaling", "v2")
CRDS = KubeResource("customresourcedefinitions", "apiextensions.k8s.io", namespaced=False)


def dig(value: Any, *keys: str) -> Any:
    """`dig(pod, "status", "phase")`, or None if any step is missing."""
    for key in keys:
        value = value.get(key) if isinstance(value, dict) else None
    return value


def name_of(item: Object) -> str:
    return str(dig(item, "metadata", "name") or "")


def namespace_of(item: Object) -> str:
    return str(dig(item, "metadata", "namespace") or "")


def labels_of(item: Object) -> dict[str, str]:
    return dig(item, "metadata", "labels") or {}


def last_seen(event: Object) -> str | None:
    """When an event last happened. Which field says so depends on who wrote it."""
    times = (dig(event, "series", "lastObservedTime"), event.get("lastTimestamp"), event.get("eventTime"))
    return next(filter(None, (*times, dig(event, "metadata", "creationTimestamp"))), None)
