"""Whether each sidecar can take the stacks of Ray's processes, by the pod's spec and its node's Yama."""

from __future__ import annotations

from collections.abc import Iterator

from raykeeper.doctor.check import Check, passed, unknown, warning
from raykeeper.doctor.kubernetes import pod_fields as read
from raykeeper.doctor.kubernetes.facts import ContainerFacts, NamespaceFacts, Seen
from raykeeper.doctor.kubernetes.messages import remedy, with_pod_names
from raykeeper.host.stacks import way_past_denial
from raykeeper.kube.inject.stack_access import CONSENT_MOUNT
from raykeeper.kube.resources import Object, dig, name_of

STACKS = "k8s-stacks"
IDS = (STACKS,)
_NONE = "so it takes no stacks, and `why` cannot explain a hang."
_INJECT = "Inject the original manifest with `--allow-stacks`."


def judge(facts: NamespaceFacts) -> Iterator[Check]:
    alike: dict[Check, list[str]] = {}
    for cluster in facts.clusters:
        for kind in read.kinds(cluster):
            ray = cluster.platform.ray_container(kind[0])
            if collector := read.collector_of(kind[0], ray):
                check = _access(kind[0], ray, collector, facts.inside(kind))
                alike.setdefault(check, []).extend(map(name_of, kind))
    yield from with_pod_names(alike)


def _access(pod: Object, ray: Object, collector: Object, inside: Seen[ContainerFacts] | None) -> Check:
    if not (dig(pod, "spec", "shareProcessNamespace") or dig(pod, "spec", "hostPID")):
        risk = "Code in Ray can then read the collector's keys."
        return warning(STACKS, f"the collector cannot see Ray's processes, {_NONE}", f"{_INJECT} {risk}")
    rays, ours = (_security(pod, one) for one in (ray, collector))
    # Where the spec names no user, it is the image's, which should be the same in both.
    seen = inside if isinstance(inside, ContainerFacts) else None
    user = rays.get("runAsUser", seen.uid if seen else None)
    own_user = ours.get("runAsUser", None if "runAsUser" in rays else user)
    may_trace = own_user == 0 and bool(_added(ours) & {"SYS_PTRACE", "ALL"})
    if not may_trace and None not in (user, own_user) and user != own_user:
        return warning(STACKS, f"the collector is another user than Ray, {_NONE}", _INJECT)
    if not may_trace and user == 0 and not _added(rays) <= _added(ours):
        return warning(STACKS, f"the collector lacks Ray's privileges, {_NONE}", _INJECT)
    if seen is None or seen.ptrace_scope is None:
        summary = f"whether the node's Yama lets the collector take stacks could not be seen. {inside or ''}"
        return unknown(
            STACKS, summary.strip(), None if isinstance(inside, ContainerFacts) else remedy(inside)
        )
    agrees = CONSENT_MOUNT in (read.variables(ray).get("PYTHONPATH") or "").split(":")
    if (scope := seen.ptrace_scope) > (2 if may_trace else 1 if agrees else 0):
        summary = f"the node's Yama shuts the collector out, {_NONE}"
        return warning(STACKS, summary, way_past_denial(scope, in_pod=True))
    return passed(STACKS, "The pods and their nodes let the collector take stacks.")


def _security(pod: Object, container: Object) -> Object:
    return {**(dig(pod, "spec", "securityContext") or {}), **(container.get("securityContext") or {})}


def _added(security: Object) -> set[str]:
    return {"ALL"} if security.get("privileged") else set(dig(security, "capabilities", "add") or ())
