"""The client, against a real API server."""

from __future__ import annotations

import pytest

from raykeeper.errors import UsageError
from raykeeper.kube.client import connect
from raykeeper.kube.platforms import PLATFORMS
from raykeeper.kube.resources import PODS, KubeError, KubeResource


def pod(name, **labels):
    spec = {"containers": [{"name": "main", "image": "box"}]}
    return {"apiVersion": "v1", "kind": "Pod", "metadata": {"name": name, "labels": labels}, "spec": spec}


def failure_of(call):
    with pytest.raises(KubeError) as caught:
        call()
    return caught.value


def test_lists_are_paged_and_selected(kube_api, monkeypatch):
    monkeypatch.setattr("raykeeper.kube.client._PAGE", 2)
    namespace = kube_api.namespace()
    for number in range(5):
        kube_api.create(pod(f"p{number}", odd=str(number % 2)), namespace)
    client = connect(kube_api.kubeconfig(namespace))

    def names(**selectors):
        return [item["metadata"]["name"] for item in client.list(PODS, **selectors)]

    assert names() == ["p0", "p1", "p2", "p3", "p4"]
    assert names(labels="odd=0", fields="metadata.name!=p2") == ["p0", "p4"]
    assert client.list(PODS)[0] == client.get(PODS, "p0")


def test_a_refusal_names_the_permission(kube_api):
    namespace = kube_api.namespace()
    client = connect(kube_api.user(namespace, "get pods"))

    assert all(client.serves(platform.clusters) for platform in PLATFORMS)
    assert failure_of(lambda: client.get(PODS, "absent")).kind == "not-found"
    for permission, call in {
        "list pods": lambda: client.list(PODS),
        "get pods/log": lambda: list(client.log("p")),
        "get and create pods/exec": lambda: list(client.exec("p", ["true"])),
    }.items():
        error = failure_of(call)
        assert (error.kind, str(error)) == ("refused", f"You may not {permission} in namespace {namespace}.")


def test_secrets_are_never_read(kube_api):
    client = connect(kube_api.kubeconfig())

    for call in (
        lambda: client.list(KubeResource("secrets")),
        lambda: client.get(KubeResource("secrets"), "token"),
        lambda: client.get(PODS, "../secrets/token"),
    ):
        with pytest.raises(UsageError):
            call()
