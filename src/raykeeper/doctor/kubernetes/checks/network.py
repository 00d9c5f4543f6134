"""Whether workers and clients could reach the head: its services, and the network policies."""

from __future__ import annotations

import ipaddress
from collections.abc import Iterator, Mapping
from dataclasses import dataclass

from raykeeper.doctor.check import Check, failure, passed, warning
from raykeeper.doctor.kubernetes import pod_fields as read
from raykeeper.doctor.kubernetes.checks.clusters import is_at_rest
from raykeeper.doctor.kubernetes.facts import ClusterFacts, NamespaceFacts, Objects
from raykeeper.doctor.kubernetes.messages import named, unseen, unseen_pods
from raykeeper.kube.platforms import DOMINO
from raykeeper.kube.resources import KubeError, Object, dig, labels_of, name_of

Ports = tuple[int, int]
_DNS: Ports = (53, 53)

SERVICES, POLICIES = IDS = ("k8s-services", "k8s-network-policy")
# The ports that Ray's workers take unless told otherwise.
_WORKER_PORTS: Ports = (10002, 19999)
_RESTORE = "Correct the service, or delete it and let the operator make it anew."


def selects(selector: Object | None, labels: Mapping[str, str]) -> bool:
    """An empty selector takes everything."""
    selector = selector or {}
    if any(labels.get(key) != value for key, value in (selector.get("matchLabels") or {}).items()):
        return False
    for term in selector.get("matchExpressions") or ():
        asks_for_key = term["operator"] in ("Exists", "DoesNotExist")
        holds = term["key"] in labels if asks_for_key else labels.get(term["key"]) in term.get("values", ())
        if holds != (term["operator"] in ("In", "Exists")):
            return False
    return True


@dataclass(frozen=True)
class NetworkPolicies:
    """A namespace's NetworkPolicies.

    Each question is answered with the names of the policies that isolate a pod, or none if it may pass.
    """

    policies: Objects
    namespace_labels: Mapping[str, str]

    def blocking(self, source: Object, target: Object, ports: Ports) -> list[str]:
        """`ports` are the first and last of a range over TCP, all of which must be open."""
        names: list[str] = []
        for pod, peer, direction, key in (
            (source, target, "Egress", "to"),
            (target, source, "Ingress", "from"),
        ):
            isolating = self._isolating(pod, direction)
            rules = [
                rule
                for rule in _rules(isolating, direction)
                if not rule.get(key) or any(self._is_peer(entry, peer) for entry in rule[key])
            ]
            if not _open(rules, ports, "TCP", target):
                names += map(name_of, isolating)
        return names

    def blocking_dns(self, pod: Object) -> list[str]:
        """Where the cluster's DNS runs is not known, so any way out of the namespace is taken to reach it."""
        isolating = self._isolating(pod, "Egress")
        rules = [
            rule
            for rule in _rules(isolating, "Egress")
            if not rule.get("to") or any(set(entry) - {"podSelector"} for entry in rule["to"])
        ]
        resolver = {"spec": {"containers": [{"ports": [{"name": "dns", "containerPort": 53}]}]}}
        return [] if _open(rules, _DNS, "UDP", resolver) else list(map(name_of, isolating))

    def _isolating(self, pod: Object, direction: str) -> Objects:
        if dig(pod, "spec", "hostNetwork"):
            return []
        return [
            policy
            for policy in self.policies
            if direction in (dig(policy, "spec", "policyTypes") or ["Ingress"])
            and selects(dig(policy, "spec", "podSelector"), labels_of(pod))
        ]

    def _is_peer(self, entry: Object, pod: Object) -> bool:
        if block := entry.get("ipBlock"):
            if not (address := dig(pod, "status", "podIP")):
                return True  # It has no address yet, and may get one in the block.
            inside = [
                ipaddress.ip_address(address) in ipaddress.ip_network(network, strict=False)
                for network in (block["cidr"], *block.get("except", ()))
            ]
            return inside[0] and not any(inside[1:])
        return selects(entry.get("namespaceSelector"), self.namespace_labels) and selects(
            entry.get("podSelector"), labels_of(pod)
        )


def _rules(policies: Objects, direction: str) -> Objects:
    return [rule for policy in policies for rule in dig(policy, "spec", direction.lower()) or ()]


def _open(rules: Objects, ports: Ports, protocol: str, target: Object) -> bool:
    ranges = []
    for entry in (entry for rule in rules for entry in rule.get("ports") or [{"protocol": protocol}]):
        if entry.get("protocol", "TCP") != protocol:
            continue
        if "port" not in entry:
            return True
        if (first := read.port_number(target, entry["port"])) is not None:
            ranges.append((first, entry.get("endPort", first)))
    needed = ports[0]
    for first, last in sorted(ranges):
        needed = max(needed, last + 1) if first <= needed else needed
    return needed > ports[1]


@dataclass(frozen=True)
class _Path:
    words: str
    source: Object
    target: Object
    ports: Ports


def judge(facts: NamespaceFacts) -> Iterator[Check]:
    yield from unseen_pods(SERVICES, "where the services lead", facts)
    yield from unseen_pods(POLICIES, "what the network policies let through", facts)
    clusters = [cluster for cluster in facts.clusters if not is_at_rest(cluster)]
    if clusters and isinstance(facts.services, KubeError):
        yield unseen(SERVICES, "the services", facts.services)
    if clusters and isinstance(facts.policies, KubeError):
        yield unseen(POLICIES, "the network policies", facts.policies)
    for cluster in clusters:
        if not isinstance(facts.services, KubeError):
            yield from _services(cluster, facts.services)
        if not isinstance(facts.policies, KubeError):
            yield from _policies(cluster, facts.policies, facts)
        yield from _mesh(cluster)


def _head(cluster: ClusterFacts) -> Object | None:
    return next(filter(read.is_live, cluster.heads), None)


def _port(cluster: ClusterFacts, option: str, field: str, default: int) -> int:
    """By the head's command, or else by Domino's field for it."""
    given = read.option(cluster.platform.ray_container(_head(cluster) or {}), option) or ""
    return int(given) if given.isdecimal() else dig(cluster.resource, "spec", field) or default


def _gcs_port(cluster: ClusterFacts) -> int:
    return _port(cluster, "--port", "port", 6379)


def _client_port(cluster: ClusterFacts) -> int:
    return _port(cluster, "--ray-client-server-port", "clientServerPort", 10001)


def _expected(cluster: ClusterFacts, services: Objects) -> Iterator[tuple[str, str, int]]:
    """Each service's name, who needs it, and the head's port that it must lead to."""
    if cluster.platform is DOMINO:
        yield f"{cluster.name}-ray-head", "workers", _gcs_port(cluster)
        yield f"{cluster.name}-ray-client", "the workspace", _client_port(cluster)
        return
    marks = {"ray.io/cluster": cluster.name, "ray.io/node-type": "head"}
    labelled = (
        name_of(service) for service in services if selects({"matchLabels": marks}, labels_of(service))
    )
    name = (
        dig(cluster.resource, "status", "head", "serviceName")
        or dig(cluster.resource, "spec", "headGroupSpec", "headService", "metadata", "name")
        or next(labelled, f"{cluster.name}-head-svc")
    )
    yield name, "workers", _gcs_port(cluster)


def _services(cluster: ClusterFacts, services: Objects) -> Iterator[Check]:
    head = _head(cluster)
    for name, who, port in _expected(cluster, services):
        loss = f"so {who} cannot reach the head"
        spec = next((service["spec"] for service in services if name_of(service) == name), None)
        if spec is None:
            fix = "The operator makes it. See whether that runs, and what its log says."
            yield failure(SERVICES, f"The service {name} is missing, {loss}.", fix)
        elif head is None:
            continue
        elif not spec.get("selector") or not selects({"matchLabels": spec["selector"]}, labels_of(head)):
            summary = f"The service {name} does not select {name_of(head)}, {loss}."
            yield failure(SERVICES, summary, _RESTORE)
        elif spec.get("clusterIP") != "None" and port not in _targets(spec, head):
            # A headless service only gives out addresses, so its ports do not matter.
            yield failure(SERVICES, f"The service {name} does not lead to port {port}, {loss}.", _RESTORE)
        else:
            yield passed(SERVICES, "The services select the head, and lead to its ports.")


def _targets(service: Object, head: Object) -> list[int | None]:
    return [read.port_number(head, port.get("targetPort", port["port"])) for port in service.get("ports", ())]


def _paths(cluster: ClusterFacts, head: Object) -> Iterator[_Path]:
    gcs, client = _gcs_port(cluster), _client_port(cluster)
    workers = [kind[0] for kind in read.kinds(cluster) if kind[0] in cluster.workers]
    for worker in workers:
        yield _Path(f"from the workers to the head's GCS on port {gcs}", worker, head, (gcs, gcs))
    pairs = [pair for worker in workers for pair in ((worker, head), (head, worker))]
    for source, target in pairs + [(one, other) for one in workers for other in workers]:
        for ports in _node_ports(cluster, target):
            yield _Path("between Ray's nodes, on the ports of raylets and workers", source, target, ports)
    if isinstance(workspace := cluster.workspace, dict):
        yield _Path(
            f"from {name_of(workspace)} to the head on port {client}", workspace, head, (client, client)
        )


def _node_ports(cluster: ClusterFacts, pod: Object) -> list[Ports]:
    container = cluster.platform.ray_container(pod)

    def numbers(*options: str) -> list[int]:
        words = ",".join(read.option(container, option) or "" for option in options).split(",")
        return [int(word) for word in words if word.isdecimal()]

    listed = numbers("--worker-port-list")
    lowest = min(numbers("--min-worker-port"), default=_WORKER_PORTS[0])
    highest = max(numbers("--max-worker-port"), default=_WORKER_PORTS[1])
    fixed = [(port, port) for port in numbers("--node-manager-port", "--object-manager-port") + listed]
    return fixed if listed else [*fixed, (lowest, highest)]


def _blocked(cluster: ClusterFacts, head: Object, policies: NetworkPolicies) -> dict[str, list[str]]:
    answers = [
        (path.words, policies.blocking(path.source, path.target, path.ports))
        for path in _paths(cluster, head)
    ]
    # Workers find the head by name.
    workers = (kind[0] for kind in read.kinds(cluster) if kind[0] in cluster.workers)
    answers += [("from the workers to DNS", policies.blocking_dns(worker)) for worker in workers]
    return {words: names for words, names in answers if names}


def _policies(cluster: ClusterFacts, policies: Objects, facts: NamespaceFacts) -> Iterator[Check]:
    if (head := _head(cluster)) is None:
        return
    labels: Mapping[str, str]
    if isinstance(facts.namespace_labels, KubeError):
        labels = {"kubernetes.io/metadata.name": facts.namespace}
    else:
        labels = facts.namespace_labels
    blocked = _blocked(cluster, head, NetworkPolicies(policies, labels))
    if isinstance(facts.namespace_labels, KubeError):
        lenient = _blocked(
            cluster, head, NetworkPolicies([_in_any_namespace(each) for each in policies], labels)
        )
        if lenient != blocked:
            yield unseen(POLICIES, "a policy that goes by the namespace's labels", facts.namespace_labels)
        blocked = lenient
    if blocked:
        isolating = named(name for names in blocked.values() for name in names)
        summary = f"In {cluster.name}, no network policy lets traffic pass {', nor '.join(blocked)}."
        fix = "Allow all ports between a cluster's pods, DNS, and clients to the head's client port."
        yield failure(POLICIES, f"{summary} The pods are isolated by {isolating}.", fix)
    else:
        yield passed(POLICIES, "No network policy stands between Ray's pods.")


def _in_any_namespace(value: Object) -> Object:
    """The same, as if the namespace had whichever labels are asked of it. Its name is known all the same."""

    def lenient(key: str, item: object) -> object:
        if key == "namespaceSelector" and "kubernetes.io/metadata.name" not in repr(item):
            return {}
        if isinstance(item, list):
            return [lenient("", each) for each in item]
        return _in_any_namespace(item) if isinstance(item, dict) else item

    return {key: lenient(key, item) for key, item in value.items()}


def _mesh(cluster: ClusterFacts) -> Iterator[Check]:
    is_meshed = any(each["name"] == "istio-proxy" for pod in cluster.pods for each in read.containers(pod))
    spec = dig(cluster.resource, "spec")
    if cluster.platform is DOMINO and is_meshed and spec and not spec.get("workerPorts"):
        summary = (
            f"{cluster.name} is in an Istio mesh, which routes only listed ports, and has no workerPorts."
        )
        yield warning(SERVICES, summary, "Have Domino's administrator list the ports of Ray's workers.")
