"""`why`, `doctor`, `bundle` and pasted text give one cause for each of Kubernetes' reasons."""

import json
import time

import pytest

from raykeeper.bundle.model import DESCRIPTION, KUBERNETES, POD
from raykeeper.bundle.reader import pod_findings
from raykeeper.bundle.sources.pod_text import describe, pod_table
from raykeeper.collect.pods.pod_records import records_of
from raykeeper.diagnose.ends.pod_ends import explain_pod
from raykeeper.diagnose.evidence.pods import match_pods
from raykeeper.diagnose.why import why_text
from raykeeper.doctor.kubernetes.pod_faults import faults_of
from raykeeper.kube import pod_ends
from tests.doubles import pods
from tests.doubles.pods import container, disrupted, stamp, terminated

T = time.time() - 60
DELETED = {"deletionTimestamp": stamp(T + 30), "deletionGracePeriodSeconds": 30}
KILLED = container(state=terminated("Error", 137, T - 100, T))


def failed(reason, message="", **more):
    return pods.pod(
        "w", status={"phase": "Failed", "reason": reason, "message": message, **KILLED, **more}
    ), []


def removed(reason):
    return pods.pod("w", status=disrupted(reason, T), **DELETED), []


def told(reason):
    message = {
        "Preempted": "Preempted by pod 1f on node machine-1",
        "Evicted": pods.LOW_ON_MEMORY,
        "TaintManagerEviction": "Marking for deletion Pod ml/w",
    }[reason]
    return pods.pod("w", **DELETED), [pods.event("Pod", "w", reason, message, T)]


def waiting(reason):
    return pods.pod("w", status={"phase": "Pending", **container(state={"waiting": {"reason": reason}})}), []


def unscheduled(reason):
    condition = {"type": "PodScheduled", "status": "False", "reason": reason}
    return pods.pod("w", status={"phase": "Pending", "conditions": [condition]}), []


def stopped(reason):
    status = {"phase": "Failed", **container(state=terminated(reason, 137, T - 100, T))}
    return pods.pod("w", status=status), []


REASONS = [
    (removed, "preemption", "PreemptionByScheduler PreemptionByKubeScheduler"),
    (removed, "k8s-evicted", "EvictionByEvictionAPI TerminationByKubelet SomethingNew"),
    (removed, "k8s-evicted", "DeletionByTaintManager DeletionByDeviceTaintManager"),
    (removed, "node-lost", "DeletionByPodGC"),
    (failed, "preemption", "Preempting Terminated NodeShutdown Shutdown"),
    (failed, "k8s-evicted", "Evicted"),
    (failed, "k8s-deadline", "DeadlineExceeded"),
    (failed, "node-lost", "NodeLost"),
    (failed, "k8s-pending", "OutOfcpu OutOfmemory OutOfephemeral-storage OutOfpods UnexpectedAdmissionError"),
    (failed, "k8s-pending", "NodeAffinity NodePorts TopologyAffinityError SysctlForbidden PodOSNotSupported"),
    (told, "preemption", "Preempted"),
    (told, "k8s-evicted", "Evicted TaintManagerEviction"),
    (unscheduled, "k8s-unschedulable", "Unschedulable SchedulerError SchedulingGated"),
    (waiting, "k8s-crash-loop", "CrashLoopBackOff"),
    (waiting, "k8s-image-pull", "ErrImagePull ImagePullBackOff ErrImageNeverPull InvalidImageName"),
    (waiting, "k8s-image-pull", "ImageInspectError RegistryUnavailable SignatureValidationFailed"),
    (waiting, "k8s-pending", "CreateContainerConfigError CreateContainerError RunContainerError"),
    (waiting, "k8s-pending", "PreCreateHookError PreStartHookError PostStartHookError"),
    (stopped, "k8s-pending", "StartError ContainerCannotRun"),
    (stopped, "kernel-oom", "OOMKilled"),
]
CASES = {
    **{
        f"{make.__name__} {one}": (*make(one), cause) for make, cause, some in REASONS for one in some.split()
    },
    "no GPU left": (
        *failed("OutOfnvidia.com/gpu", "Pod was rejected: Node didn't have enough"),
        "k8s-pending",
    ),
    "a new admission check": (*failed("SomethingNew", "Pod was rejected: no"), "k8s-pending"),
    "a shutdown, with the kubelet's condition": (
        *failed("Terminated", **disrupted("TerminationByKubelet", T)),
        "preemption",
    ),
    "a disruption with no reason": (*removed(""), "k8s-evicted"),
}


def by_why(pod, events):
    _, (evidence,) = match_pods(records_of([pod], events, T + 60), ())
    return explain_pod(evidence)


def by_bundle(pod, events, root):
    folder = root / KUBERNETES / "ml/pods/w"
    folder.mkdir(parents=True)
    (folder / POD).write_text(json.dumps(pod))
    (folder / DESCRIPTION).write_text(describe(pod, events))
    (root / KUBERNETES / "ml/events.json").write_text(json.dumps({"items": events}))
    return pod_findings(root, (), [])


@pytest.mark.parametrize("case", CASES)
def test_every_reader_gives_the_same_cause(case, tmp_path):
    pod, events, cause = CASES[case]

    causes = {
        "why": [by_why(pod, events).cause],
        "doctor": [fault.cause for fault in faults_of(pod, events, T + 60)],
        "bundle": [found.cause for found in by_bundle(pod, events, tmp_path)],
        "text": [found.cause for found in why_text(describe(pod, events)).findings[:1]],
    }

    assert causes == {reader: [cause] for reader in causes}


def test_every_known_reason_has_a_case():
    known = {*pod_ends.STATUSES, *pod_ends.DISRUPTIONS, *pod_ends.EVENTS, *pod_ends.WAITS, *pod_ends.STOPS}

    assert known <= {reason for *_, some in REASONS for reason in some.split()}


@pytest.mark.parametrize("case", [case for case in CASES if case.startswith(("failed", "waiting"))])
def test_a_row_of_kubectl_get_pods_gives_it_too(case):
    pod, _, cause = CASES[case]

    assert why_text(pod_table([pod])).findings[0].cause == cause


@pytest.mark.parametrize("make", [removed, failed, waiting])
def test_an_unknown_reason_is_quoted_and_rules_nothing_out(make):
    pod, events = make("SomethingNew")

    found = by_why(pod, events)

    assert (found.certainty != "certain", found.ruled_out) == (True, ())
    assert "SomethingNew" in found.evidence[0].text
    (fault,) = faults_of(pod, events, T + 60)
    assert (fault.cause, "SomethingNew" in fault.detail) == (found.cause, True)


def test_an_eviction_that_is_only_meant_or_called_off_is_no_end():
    marked = pods.pod("w", status=disrupted("EvictionByEvictionAPI", T))
    called_off = [pods.event("Pod", "w", "TaintManagerEviction", "Cancelling deletion of Pod ml/w", T)]

    assert by_why(marked, called_off) is None
    assert not any(fault.is_fatal for fault in faults_of(marked, called_off, T + 60))
    assert why_text(describe(pods.pod("w"), called_off)).findings == ()


@pytest.mark.parametrize(
    "text", ["worker left, reason: shutdown", "Reason: Terminated", "rpc failed, reason: DeadlineExceeded"]
)
def test_common_words_are_not_a_pods_reason(text):
    assert why_text(text).findings == ()
