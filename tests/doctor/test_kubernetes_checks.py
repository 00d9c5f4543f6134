"""Judging facts from Kubernetes: the cases that lie between healthy and plainly broken."""

import copy
import dataclasses
import time

import pytest

from raykeeper.doctor.kubernetes.checks.shared_memory import quantity
from raykeeper.doctor.kubernetes.checks.versions import read_tag
from raykeeper.doctor.kubernetes.container_probe import parse_answer
from raykeeper.doctor.kubernetes.facts import (
    ClusterFacts,
    ContainerFacts,
    NamespaceFacts,
    PlatformComponent,
    PlatformFacts,
)
from raykeeper.doctor.kubernetes.runner import judge
from raykeeper.kube.platforms import DOMINO, KUBERAY, PLATFORMS
from raykeeper.kube.resources import KubeError, name_of
from tests.doubles.kube_faults import FAULTS
from tests.doubles.kube_scene import Scene, ago, crash_loop, ended, main, set_image, set_state, thing

REFUSED = KubeError("refused", "You may not look.", "look")


def facts_of(scene, **changes):
    def component(pod):
        log = pod and "".join(f"{ago()} {line}\n" for line in scene.logs.get(name_of(pod), "").split("\n"))
        return PlatformComponent([pod], scene.events, {name_of(pod): log}) if pod else PlatformComponent([])

    pods = [pod for pod in [scene.head, *scene.workers] if pod]
    workspace = scene.workspace if scene.platform is DOMINO else None
    cluster = ClusterFacts(scene.platform, scene.name, scene.resource, pods, workspace)
    parts = ("dispatcher", "frontend") if scene.platform is DOMINO else ()
    nucleus = {part: component(scene.nucleus.get(part)) for part in parts}
    site = PlatformFacts(scene.platform, ["create"], [], pods, [cluster], component(scene.operator), nucleus)
    seen = {"events": scene.events, "services": scene.services, "policies": scene.policies}
    return dataclasses.replace(NamespaceFacts(time.time(), scene.namespace, sites=[site], **seen), **changes)


def check_of(scene, name, **changes):
    return next(check for check in judge(facts_of(scene, **changes)) if check.check == name)


@pytest.mark.parametrize("platform", PLATFORMS, ids=lambda platform: platform.id)
def test_a_fault_troubles_only_the_checks_that_it_should(platform):
    consequences = {"k8s-cluster", "version-mismatch"}
    for fault in (fault for fault in FAULTS if platform in fault.platforms):
        fault.set_up(scene := Scene(platform))
        troubled = {check.check for check in judge(facts_of(scene)) if check.is_trouble}
        assert troubled - (consequences - {fault.check}) == {fault.check}, fault.set_up.__name__


def test_many_pods_with_one_fault_make_one_sentence():
    scene = Scene(KUBERAY, workers=200)
    for worker in scene.workers:
        crash_loop(worker)

    summary = check_of(scene, "k8s-crash-loop").summary

    assert "and 197 more: the container ray-worker keeps exiting" in summary
    assert len(summary) < 250


def test_a_slow_start_is_a_warning_and_then_a_failure():
    scene = Scene(KUBERAY)
    set_state(scene.worker, {"waiting": {"reason": "ContainerCreating"}}, "Pending")

    for seconds, status in ((30, "warn"), (900, "fail")):
        scene.worker["metadata"]["creationTimestamp"] = ago(seconds)
        assert check_of(scene, "k8s-pending").status == status


@pytest.mark.parametrize(("seconds", "status"), [(60, "warn"), (7200, "pass")])
def test_a_kill_that_was_survived_is_told_for_an_hour(seconds, status):
    scene = Scene(KUBERAY)
    scene.worker["status"]["containerStatuses"][0] |= {
        "lastState": ended(137, "OOMKilled", seconds),
        "restartCount": 1,
    }

    assert check_of(scene, "kernel-oom").status == status


@pytest.mark.parametrize(
    ("item", "section", "change", "name", "status", "words"),
    [
        ("resource", "spec", {"suspend": True}, "k8s-cluster", "warn", "is suspended"),
        (
            "resource",
            "metadata",
            {"deletionTimestamp": ago(9000), "finalizers": ["a/b"]},
            "k8s-cluster",
            "fail",
            "a/b",
        ),
        ("resource", "status", {"state": "failed", "reason": "bad spec"}, "k8s-cluster", "fail", "bad spec"),
        (
            "worker",
            "metadata",
            {"labels": {"ray.io/node-type": "head"}},
            "k8s-cluster",
            "fail",
            "2 head pods",
        ),
        ("worker", "status", {"phase": "Unknown"}, "node-lost", "fail", "does not answer"),
        ("worker", "status", {"phase": "Failed", "reason": "Terminated"}, "preemption", "fail", "shut down"),
        ("worker", "status", {"phase": "Failed", "reason": "OutOfcpu"}, "k8s-pending", "fail", "OutOfcpu"),
    ],
)
def test_other_states(item, section, change, name, status, words):
    scene = Scene(KUBERAY)
    getattr(scene, item)[section] |= change

    check = check_of(scene, name)

    assert (check.status, words in check.summary) == (status, True), check


def test_old_events_and_those_of_other_clusters_are_ignored():
    scene = Scene(KUBERAY)
    scene.event(thing("Pod", "train-two-small-worker-abcde", "ml"), "Evicted", "low")
    scene.event(thing("Pod", "train-small-worker-abcde", "ml"), "Evicted", "low", seconds_ago=7200)

    assert check_of(scene, "k8s-evicted").status == "pass"


@pytest.mark.parametrize(
    ("line", "status"),
    [
        ("2024-01-01T00:00:00Z\tERROR\tcontrollers.RayCluster\tReconciler error", "warn"),
        ("E0101 00:00:00.1 1 leaderelection.go:330] error retrieving resource lock", "warn"),
        ("panic: runtime error: invalid memory address", "warn"),
        ('{"level":"error","error":"the object has been modified; please apply your changes"}', "pass"),
        ('{"level":"info","msg":"no error, and no ERROR either"}', "pass"),
    ],
)
def test_what_counts_as_an_operators_error(line, status):
    scene = Scene(KUBERAY)
    scene.logs["operator"] = line

    assert check_of(scene, "k8s-operator-log").status == status


def ports(*ranges):
    return [{"port": first, "endPort": last} for first, last in ranges]


TEAM = {"namespaceSelector": {"matchLabels": {"team": "ml"}}}
HEADS = {"matchExpressions": [{"key": "ray.io/node-type", "operator": "NotIn", "values": ["worker"]}]}


@pytest.mark.parametrize(
    ("spec", "labels", "status", "words"),
    [
        ({"ingress": [{}]}, {}, "pass", ""),
        ({"ingress": [{"ports": ports((6379, 12000), (12001, 20000))}]}, {}, "pass", ""),
        ({"ingress": [{"ports": ports((6379, 6379))}]}, {}, "fail", "pass between Ray's nodes"),
        ({"ingress": [{"ports": [{"protocol": "UDP"}]}]}, {}, "fail", "GCS"),
        ({"ingress": [{"from": [{"podSelector": HEADS}]}]}, {}, "fail", "GCS"),
        ({"ingress": [{"from": [{"ipBlock": {"cidr": "10.0.0.0/8"}}]}]}, {}, "pass", ""),
        (
            {"ingress": [{"from": [{"ipBlock": {"cidr": "10.0.0.0/8", "except": ["10.1.0.0/16"]}}]}]},
            {},
            "fail",
            "",
        ),
        ({"ingress": [{"from": [TEAM]}]}, {"team": "ml"}, "pass", ""),
        ({"ingress": [{"from": [TEAM]}]}, {"team": "web"}, "fail", "isolated by train-p"),
        ({"ingress": [{"from": [TEAM]}]}, REFUSED, "unknown", "You may not look."),
        ({"egress": [{"to": [{"podSelector": {}}]}]}, {}, "fail", "pass from the workers to DNS."),
        (
            {"egress": [{"to": [{"podSelector": {}}]}, {"ports": [{"port": 53, "protocol": "UDP"}]}]},
            {},
            "pass",
            "",
        ),
    ],
)
def test_network_policies(spec, labels, status, words):
    scene = Scene(KUBERAY)
    scene.head["status"]["podIP"], scene.worker["status"]["podIP"] = "10.1.0.1", "10.1.0.2"
    scene.policies = [scene.policy("p", **spec)]

    check = check_of(scene, "k8s-network-policy", namespace_labels=labels)

    assert (check.status, words in check.summary) == (status, True), check


@pytest.mark.parametrize(
    ("volume", "command", "memory", "status"),
    [
        ({"emptyDir": {"medium": "Memory", "sizeLimit": "2Gi"}}, "", "4Gi", "pass"),
        ({"emptyDir": {"medium": "Memory", "sizeLimit": "1Gi"}}, "", "4Gi", "warn"),
        (
            {"emptyDir": {"medium": "Memory", "sizeLimit": "1Gi"}},
            "--object-store-memory 900000000",
            "4Gi",
            "pass",
        ),
        (
            {"emptyDir": {"medium": "Memory", "sizeLimit": "1Gi"}},
            "--object-store-memory=20000000000",
            "64G",
            "fail",
        ),
        ({"emptyDir": {"medium": "Memory"}}, "--object-store-memory=5000000000", "4Gi", "fail"),
        ({"emptyDir": {}}, "", "4Gi", "warn"),
        ({"emptyDir": {}}, "--plasma-directory=/data", "4Gi", "pass"),
        ({"hostPath": {"path": "/dev/shm"}}, "", "4Gi", "unknown"),
    ],
)
def test_shared_memory(volume, command, memory, status):
    scene = Scene(KUBERAY)
    scene.head["spec"]["volumes"][0] = {"name": "shm", **volume}
    main(scene.head).update(
        args=[f"ulimit -n 65536; ray start {command}"], resources={"limits": {"memory": memory}}
    )

    assert check_of(scene, "shm-too-small").status == status


def test_quantities():
    sizes = {
        "2Gi": 2**31,
        "1.5M": 1_500_000,
        "1e9": 10**9,
        "1E": 10**18,
        "12k": 12000,
        "3000m": 3,
        "$X": None,
    }
    assert {text: quantity(text) for text in sizes} == sizes


@pytest.mark.parametrize(
    ("image", "ray", "python"),
    [
        ("rayproject/ray:1.6.0-py38-gpu", (1, 6, 0), (3, 8)),
        ("mirror:5000/rayproject/ray-ml:2.30.0.a464b6-py310-cu121@sha256:12", (2, 30, 0), (3, 10)),
        ("domino/env:ubuntu18-py3.8-r4.1-ray1.6.0-domino5.0", (1, 6, 0), (3, 8)),
        ("acme/trainer:3.2.1-xray2.0-numpy3.1", None, None),
        ("rayproject/ray:latest", None, None),
        ("registry:5000/ray", None, None),
    ],
)
def test_image_tags(image, ray, python):
    assert (read_tag(image).ray, read_tag(image).python) == (ray, python)


@pytest.mark.parametrize(
    ("workspace", "worker", "status"),
    [
        (ContainerFacts("3.10.9", "2.9.3"), ContainerFacts("3.10.1", "2.9.3"), "pass"),
        (ContainerFacts("3.10.1", "2.9.3"), ContainerFacts("3.10.9", "2.9.3"), "fail"),
        (ContainerFacts("3.10.1", "2.9.2"), REFUSED, "fail"),
        (ContainerFacts("3.10.1"), REFUSED, "warn"),
        (REFUSED, REFUSED, "pass"),
    ],
)
def test_only_a_workspace_may_have_another_patch_of_python(workspace, worker, status):
    scene = Scene(DOMINO)
    pods = map(name_of, (scene.head, scene.workspace, scene.worker))
    insides = dict(zip(pods, (ContainerFacts("3.10.1", "2.9.3"), workspace, worker), strict=True))

    assert check_of(scene, "version-mismatch", insides=insides).status == status


def test_tags_that_say_nothing_leave_only_the_digests():
    scene = Scene(KUBERAY)
    for pod in (scene.head, scene.worker):
        set_image(pod, "acme/trainer:latest")
    assert check_of(scene, "version-mismatch").status == "pass"

    scene.worker["status"]["containerStatuses"][0]["imageID"] = "newer"
    assert "stands for different images" in check_of(scene, "version-mismatch").summary

    set_image(scene.worker, "acme/trainer:gpu")
    check = check_of(scene, "version-mismatch", insides={name_of(scene.worker): REFUSED})
    assert (check.status, check.fix) == ("unknown", "Ask for the permission to look.")


def test_the_python_that_has_ray_answers():
    output = b'Welcome\xff\n[1]\n{"python": "3.6.9"}\n{"python": "3.10.1", "ray": "2.9.3"}\n'

    assert parse_answer(output) == ContainerFacts("3.10.1", "2.9.3")
    assert parse_answer(b"sh: python: not found") is None


@pytest.mark.parametrize("platform", PLATFORMS, ids=lambda platform: platform.id)
def test_no_missing_section_of_an_object_breaks_a_check(platform):
    healthy = Scene(platform)
    optional = {
        "head": ["status"],
        "workspace": ["status"],
        "operator": ["status"],
        "resource": ["spec", "status"],
    }
    for name, section in ((name, section) for name, sections in optional.items() for section in sections):
        for key in (None, *getattr(healthy, name)[section]):
            scene = copy.copy(healthy)
            setattr(scene, name, item := copy.deepcopy(getattr(healthy, name)))
            item[section].pop(key) if key else item.pop(section)
            assert not [check for check in judge(facts_of(scene)) if "raykeeper failed" in check.summary]
