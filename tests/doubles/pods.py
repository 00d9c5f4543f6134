"""Pods, statuses and events, worded as Kubernetes and the operators word them."""

from datetime import datetime, timezone

KUBERAY_LABELS = {"ray.io/cluster": "demo"}
DOMINO_LABELS = {
    "app.kubernetes.io/name": "ray",
    "app.kubernetes.io/managed-by": "distributed-compute-operator",
    "app.kubernetes.io/instance": "demo",
}
LOW_ON_MEMORY = "The node was low on resource: memory. Threshold quantity: 100Mi, available: 8Mi."


def stamp(seconds):
    return datetime.fromtimestamp(int(seconds), timezone.utc).strftime("%Y-%m-%dT%H:%M:%SZ")


def pod(name, labels=KUBERAY_LABELS, status=None, **metadata):
    container = {
        "name": "ray",
        "image": "box",
        "env": [{"name": "PLAIN", "value": "planted-in-env"}],
        "resources": {"limits": {"memory": "2Gi"}},
    }
    return {
        "apiVersion": "v1",
        "kind": "Pod",
        "metadata": {"name": name, "labels": labels, **metadata},
        "spec": {"nodeName": "machine-1", "containers": [container]},
        "status": {"phase": "Running", **(status or {})},
    }


def container(name="ray", **states):
    fixed = {"name": name, "image": "box", "imageID": "", "ready": False, "restartCount": 0}
    return {"containerStatuses": [fixed | states]}


def terminated(reason, code, started, finished, **more):
    times = {"startedAt": stamp(started), "finishedAt": stamp(finished)}
    return {"terminated": {"reason": reason, "exitCode": code, **times, **more}}


def disrupted(reason, time):
    condition = {"type": "DisruptionTarget", "status": "True", "reason": reason}
    return {"conditions": [condition | {"lastTransitionTime": stamp(time)}]}


def event(kind, name, reason, message, time, namespace="ml"):
    return {
        "apiVersion": "v1",
        "kind": "Event",
        "metadata": {"generateName": "event-", "namespace": namespace},
        "involvedObject": {"kind": kind, "name": name, "namespace": namespace},
        "reason": reason,
        "message": message,
        "lastTimestamp": stamp(time),
    }
