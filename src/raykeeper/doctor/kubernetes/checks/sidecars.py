"""Whether the collector's sidecar came through KubeRay as `inject` wrote it, and fits the pod around it."""

from __future__ import annotations

import re
from collections.abc import Iterator

from raykeeper.doctor.check import Check, failure, passed, warning
from raykeeper.doctor.kubernetes import pod_fields as read
from raykeeper.doctor.kubernetes.facts import NamespaceFacts
from raykeeper.doctor.kubernetes.messages import with_pod_names
from raykeeper.kube.resources import Object, dig, labels_of, name_of

SIDECAR = "k8s-sidecar"
IDS = (SIDECAR,)
# What KubeRay puts on the pods of a gang: for Volcano, YuniKorn and scheduler-plugins.
_GANG_MARKS = {
    "scheduling.k8s.io/group-name",
    "yunikorn.apache.org/task-group-name",
    "scheduling.x-k8s.io/pod-group",
}


def judge(facts: NamespaceFacts) -> Iterator[Check]:
    alike: dict[Check, list[str]] = {}
    for cluster in facts.clusters:
        for kind in read.kinds(cluster):
            ray = cluster.platform.ray_container(kind[0])
            if collector := read.collector_of(kind[0], ray):
                yield passed(SIDECAR, "The collector's sidecar fits its pods.")
                for check in _faults(kind[0], ray, collector):
                    alike.setdefault(check, []).extend(map(name_of, kind))
    yield from with_pod_names(alike)


def _faults(pod: Object, ray: Object, collector: Object) -> Iterator[Check]:
    is_init = collector in (dig(pod, "spec", "initContainers") or ())
    if is_init and collector.get("restartPolicy") != "Always":
        yield failure(
            SIDECAR,
            "the collector has lost its `restartPolicy`, so Ray waits for it to end and never starts.",
            "Upgrade to Kubernetes 1.29, and to KubeRay 1.1 with its CRDs. Until then, remove the collector.",
        )
    rays, ours = _token_secret(ray), _token_secret(collector)
    if rays and ours != rays:
        yield warning(
            SIDECAR,
            f"the collector lacks Ray's token, from the Secret {rays}, so Ray's state is not recorded.",
            "Name a Secret in `authOptions.secretName`, which needs KubeRay 1.6 and its CRDs, or give Ray's "
            "container RAY_AUTH_TOKEN yourself. Then inject again.",
        )
    marks = {*labels_of(pod), *(dig(pod, "metadata", "annotations") or ())}
    requests = dig(collector, "resources", "requests") or {}
    if is_init and marks & _GANG_MARKS and any(re.search("[1-9]", str(one)) for one in requests.values()):
        yield warning(
            SIDECAR,
            "KubeRay has sized the gang without the collector's requests, so it reserves too little.",
            "Inject the original manifest with `--gang-scheduled`, or set the collector's requests to 0.",
        )


def _token_secret(container: Object) -> str | None:
    entries = [entry for entry in container.get("env") or () if entry["name"] == "RAY_AUTH_TOKEN"]
    return dig(entries[-1], "valueFrom", "secretKeyRef", "name") if entries else None
