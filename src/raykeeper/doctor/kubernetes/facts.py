"""What was read from Kubernetes. Where a read failed, its error stands in the place of its answer."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from typing import TypeAlias, TypeVar

from raykeeper.kube.platforms import KubePlatform
from raykeeper.kube.resources import KubeError, Object, name_of

_T = TypeVar("_T")
Seen: TypeAlias = _T | KubeError
Objects = Sequence[Object]


@dataclass(frozen=True)
class ContainerFacts:
    """What a container's Python says of itself. `archive` is a path, or only the scheme of a URL."""

    python: str
    ray: str | None = None
    has_hook: bool = False
    is_collecting: bool = False
    archive: str | None = None
    uid: int | None = None
    ptrace_scope: int | None = None


@dataclass(frozen=True)
class PlatformComponent:
    """A part of the platform, such as its operator. `logs` are the last lines of a few pods, by name."""

    pods: Objects
    events: Seen[Objects] = ()
    logs: Mapping[str, Seen[str]] = field(default_factory=dict)


@dataclass(frozen=True)
class ClusterFacts:
    """One Ray cluster's object and pods.

    `resource` is None if only the pods were found. `workspace` is the pod that connects as a client.
    """

    platform: KubePlatform
    name: str
    resource: Object | None
    pods: Objects = ()
    workspace: Seen[Object] | None = None

    @property
    def heads(self) -> Objects:
        return [pod for pod in self.pods if self.platform.role(pod) == "head"]

    @property
    def workers(self) -> Objects:
        return [pod for pod in self.pods if self.platform.role(pod) == "worker"]


@dataclass(frozen=True)
class PlatformFacts:
    """One platform, as seen from the namespace. `verbs` are its RayCluster's: none if that is absent."""

    platform: KubePlatform
    verbs: Seen[Sequence[str]]
    resources: Seen[Objects] = ()
    pods: Seen[Objects] = ()
    clusters: Sequence[ClusterFacts] = ()
    operator: Seen[PlatformComponent] | None = None
    nucleus: Mapping[str, Seen[PlatformComponent]] = field(default_factory=dict)


@dataclass(frozen=True)
class NamespaceFacts:
    """All that the checks know of a namespace.

    `sites` are the platforms in use here, or else those installed. The mappings are by pod name.
    """

    now: float
    namespace: str
    wanted: str | None = None
    sites: Sequence[PlatformFacts] = ()
    has_old_kuberay: bool = False
    events: Seen[Objects] = ()
    services: Seen[Objects] = ()
    policies: Seen[Objects] = ()
    namespace_labels: Seen[Mapping[str, str]] = field(default_factory=dict)
    insides: Mapping[str, Seen[ContainerFacts]] = field(default_factory=dict)
    crash_logs: Mapping[tuple[str, str], Seen[str]] = field(default_factory=dict)  # By pod and container.
    collector_logs: Mapping[str, Seen[str]] = field(default_factory=dict)

    @property
    def clusters(self) -> list[ClusterFacts]:
        return [cluster for site in self.sites for cluster in site.clusters]

    @property
    def pods(self) -> list[Object]:
        return [pod for cluster in self.clusters for pod in cluster.pods]

    def inside(self, pods: Objects) -> Seen[ContainerFacts] | None:
        """The answer from whichever of these pods was asked."""
        return next((self.insides[name] for name in map(name_of, pods) if name in self.insides), None)


def or_none(seen: Seen[Objects]) -> Objects:
    """For callers that do without. Another check tells of the failed read."""
    return () if isinstance(seen, KubeError) else seen
