"""Ray and Python across the workspace, the head and the workers, and the least that Domino supports."""

from __future__ import annotations

import itertools
import re
from collections.abc import Iterator, Sequence
from dataclasses import dataclass

from raykeeper.doctor.check import Check, failure, passed, unknown, warning
from raykeeper.doctor.host.installation import dotted
from raykeeper.doctor.kubernetes import pod_fields as read
from raykeeper.doctor.kubernetes.facts import (
    ClusterFacts,
    ContainerFacts,
    NamespaceFacts,
    Objects,
    PlatformFacts,
)
from raykeeper.doctor.kubernetes.messages import named, remedy, unseen
from raykeeper.kube.platforms import DOMINO, NUCLEUS_CONTAINERS, container_named, workspace_container
from raykeeper.kube.resources import KubeError, Object, labels_of, name_of

VERSIONS, MINIMUMS, RELEASE = "version-mismatch", "domino-minimum-versions", "domino-version"
IDS = (VERSIONS,)
_LEAST_RAY, _LEAST_PYTHON, _LEAST_DOMINO = (1, 3), (3, 8), (4, 5)
_WORKSPACE = "the workspace"
_SAME_EVERYWHERE = (
    "Use images with the same Ray and the same Python for the workspace, the head and the workers."
)

Version = tuple[int, ...]

# Only in Ray's own images, and mirrors of them, is a leading number Ray's version.
_RAYS_OWN = ("ray", "ray-ml", "ray-llm")
_LEADING = re.compile(r"v?(\d+\.\d+\.\d+)(?!\d)")
_RAY = re.compile(r"(?<![a-z])ray[-_]?v?(\d+\.\d+(?:\.\d+)?)")
_PYTHON = re.compile(r"(?<![a-z])py(?:thon)?[-_]?([23])\.?(\d{1,2})(?:\.(\d+))?(?!\d)")


@dataclass(frozen=True)
class PodVersions:
    """The versions in one kind of pod. If it was not asked they are its tag's, and `obstacle` may say why."""

    role: str
    pod: str
    image: str
    digest: str | None
    ray: Version | None
    python: Version | None
    was_asked: bool
    obstacle: KubeError | None = None
    is_relaxed: bool = False

    @property
    def is_known(self) -> bool:
        return bool(self.ray and self.python)

    def findings(self) -> str:
        ray = f"Ray {dotted(self.ray)}" if self.ray else "no Ray" if self.was_asked else "an unknown Ray"
        python = f"Python {dotted(self.python)}" if self.python else "an unknown Python"
        return f"{ray} on {python}"

    def __str__(self) -> str:
        source = f"by exec in {self.pod}" if self.was_asked else f"from the image tag {self.image}"
        return f"{self.role}: {self.findings()} ({source})"


def judge(facts: NamespaceFacts) -> Iterator[Check]:
    for site in facts.sites:
        if isinstance(site.pods, KubeError):
            ids = (VERSIONS, MINIMUMS) if site.platform is DOMINO else (VERSIONS,)
            yield from (unseen(name, "the versions", site.pods) for name in ids)
        for cluster in site.clusters:
            if isinstance(cluster.workspace, KubeError):
                yield unseen(VERSIONS, "the workspace", cluster.workspace)
            if members := list(_members(cluster, facts)):
                yield from _compare(cluster, members)
                if site.platform is DOMINO:
                    yield _minimums(cluster, members)
        if site.platform is DOMINO:
            yield _release(site)


def _members(cluster: ClusterFacts, facts: NamespaceFacts) -> Iterator[PodVersions]:
    if isinstance(workspace := cluster.workspace, dict):
        yield _member(_WORKSPACE, [workspace], workspace_container(workspace), facts)
    for kind in read.kinds(cluster):
        role, group = cluster.platform.role(kind[0]), labels_of(kind[0]).get("ray.io/group")
        title = "the head" if role == "head" else f"the workers of {group}" if group else "the workers"
        yield _member(title, kind, cluster.platform.ray_container(kind[0]), facts)


def _member(role: str, pods: Objects, container: Object, facts: NamespaceFacts) -> PodVersions:
    image, inside = container.get("image", ""), facts.inside(pods)
    pod = next((pod for pod in pods if name_of(pod) in facts.insides), pods[0])
    common = role, name_of(pod), image, read.status_of(pod, container).get("imageID") or None
    is_relaxed = read.variables(container).get("RAY_DEFAULT_PYTHON_VERSION_MATCH_LEVEL") == "minor"
    if isinstance(inside, ContainerFacts):
        return PodVersions(*common, numbers(inside.ray), numbers(inside.python), True, None, is_relaxed)
    tag = read_tag(image)
    return PodVersions(*common, tag.ray, tag.python, False, inside, is_relaxed)


def _differ(one: Version | None, other: Version | None, depth: int = 3) -> bool:
    """As far as both are known: a tag seldom has Python's patch number."""
    return any(a != b for a, b in zip((one or ())[:depth], other or (), strict=False))


def _clash(one: PodVersions, other: PodVersions) -> bool:
    # Ray Client, which a workspace uses, accepts another patch of Python. A node does so only if told to.
    is_lenient = _WORKSPACE in (one.role, other.role) or all(
        member.is_relaxed for member in (one, other) if member.role != "the head"
    )
    return _differ(one.ray, other.ray) or _differ(one.python, other.python, 2 if is_lenient else 3)


def _compare(cluster: ClusterFacts, members: Sequence[PodVersions]) -> Iterator[Check]:
    obstacle = next((member.obstacle for member in members if member.obstacle), None)
    no_exec = f" Exec did not work. {obstacle}" if obstacle else ""
    pairs = list(itertools.combinations(members, 2))
    if clashing := [member for pair in pairs if _clash(*pair) for member in pair]:
        summary = f"The versions in {cluster.name} differ. {_listed(clashing)}{no_exec}"
        yield failure(VERSIONS, summary, _SAME_EVERYWHERE)
    elif lacking := [member for member in members if member.was_asked and not member.ray]:
        yield warning(VERSIONS, f"Ray was not found in {cluster.name}. {_listed(lacking)}", _SAME_EVERYWHERE)
    elif moved := [one.image for one, other in pairs if _has_moved(one, other)]:
        summary = f"In {cluster.name}, {named(moved)} stands for different images on different nodes."
        yield warning(
            VERSIONS, summary + no_exec, "Use a tag that never moves, or a digest, and restart the pods."
        )
    elif len(members) > 1 and all(member.is_known for member in members):
        yield passed(VERSIONS, f"{cluster.name} has {_agreed(members)}{_no_workspace(cluster)}{no_exec}")
    elif len(members) > 1 and len({member.digest for member in members}) == 1 and members[0].digest:
        summary = f"All of {cluster.name} runs one image, by its digest: {members[0].image}."
        yield passed(VERSIONS, summary + _no_workspace(cluster) + no_exec)
    elif len(members) == 1:
        summary = f"{cluster.name} has nothing to compare yet. {_listed(members)}{no_exec}"
        yield unknown(VERSIONS, summary, remedy(obstacle))
    else:
        summary = f"Could not compare the versions in {cluster.name}. {_listed(members)}{no_exec}"
        yield unknown(VERSIONS, summary, remedy(obstacle))


def _has_moved(one: PodVersions, other: PodVersions) -> bool:
    is_unseen = not (one.was_asked and other.was_asked) and not read_tag(one.image).ray
    return is_unseen and one.image == other.image and len({one.digest, other.digest} - {None}) == 2


def _listed(members: Sequence[PodVersions]) -> str:
    distinct = {(member.role, member.findings()): member for member in reversed(members)}
    told = [str(member) for member in dict.fromkeys(members) if member in distinct.values()]
    return " ".join(f"{text[0].upper()}{text[1:]}." for text in told[:6])


def _agreed(members: Sequence[PodVersions]) -> str:
    best = max(members, key=lambda member: (member.was_asked, member.role != _WORKSPACE))
    ways = {
        way: named(member.role for member in members if member.was_asked == was_asked)
        for way, was_asked in (("by exec in", True), ("from the image tags of", False))
    }
    return f"{best.findings()}: {'; '.join(f'{way} {who}' for way, who in ways.items() if who)}."


def _no_workspace(cluster: ClusterFacts) -> str:
    is_missed = cluster.platform is DOMINO and cluster.workspace is None
    return " Its workspace was not found: name that with `--workspace`." if is_missed else ""


def _minimums(cluster: ClusterFacts, members: Sequence[PodVersions]) -> Check:
    least = f"Ray {dotted(_LEAST_RAY)} and Python {dotted(_LEAST_PYTHON)}"
    if old := [
        member
        for member in members
        if (member.ray or _LEAST_RAY) < _LEAST_RAY or (member.python or _LEAST_PYTHON) < _LEAST_PYTHON
    ]:
        summary = f"Domino needs at least {least}, and {cluster.name} has less. {_listed(old)}"
        return failure(
            MINIMUMS, summary, "Choose newer compute environments for the workspace and the cluster."
        )
    if unread := [member for member in members if not member.is_known]:
        obstacle = next((member.obstacle for member in unread if member.obstacle), None)
        summary = (
            f"Could not tell whether {cluster.name} has at least {least}. {_listed(unread)} {obstacle or ''}"
        )
        return unknown(MINIMUMS, summary.strip(), remedy(obstacle))
    way = "by exec" if all(member.was_asked for member in members) else "going by image tags"
    return passed(MINIMUMS, f"The pods have at least {least}, {way}.")


def _release(site: PlatformFacts) -> Check:
    for part, component in site.nucleus.items():
        if isinstance(component, KubeError):
            return unseen(RELEASE, "Domino's version", component)
        for pod in filter(read.is_live, component.pods):
            image = container_named(pod, NUCLEUS_CONTAINERS[part]).get("image", "")
            if version := read_tag(image).leading:
                found = f"This is Domino {dotted(version)}, from the image tag {image}."
                if version >= _LEAST_DOMINO:
                    return passed(RELEASE, found)
                return failure(RELEASE, f"{found} Ray needs {dotted(_LEAST_DOMINO)}.", "Upgrade Domino.")
    return unknown(RELEASE, "Could not check Domino's version: no pod of Nucleus has it in its image tag.")


@dataclass(frozen=True)
class TagVersions:
    """The versions that an image's tag names."""

    ray: Version | None
    python: Version | None
    leading: Version | None


def numbers(text: str | None) -> Version | None:
    match = re.match(r"\d+(\.\d+)*", text or "")
    return tuple(map(int, match[0].split("."))) if match else None


def read_tag(image: str) -> TagVersions:
    name, _, tag = image.partition("@")[0].rpartition("/")[2].lower().partition(":")

    def version(match: re.Match[str] | None) -> Version | None:
        return numbers(".".join(filter(None, match.groups()))) if match else None

    leading = version(_LEADING.match(tag))
    ray = version(_RAY.search(tag)) or (leading if name in _RAYS_OWN else None)
    return TagVersions(ray, version(_PYTHON.search(tag)), leading)
