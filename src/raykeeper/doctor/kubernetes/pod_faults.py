"""What is wrong with one pod, by its status. Ray's pods and the platform's own are read alike."""

from __future__ import annotations

from collections.abc import Iterator
from dataclasses import dataclass

from raykeeper.doctor.kubernetes import pod_reading as read
from raykeeper.doctor.kubernetes.facts import Objects
from raykeeper.doctor.kubernetes.wording import quoted, span
from raykeeper.kube.resources import Object, dig
from raykeeper.wording import counted

UNSCHEDULABLE, IMAGE_PULL, PENDING = "k8s-unschedulable", "k8s-image-pull", "k8s-pending"
CRASH_LOOP, OOM, PROBE = "k8s-crash-loop", "kernel-oom", "k8s-probe"
EVICTED, PREEMPTED, NODE_LOST = "k8s-evicted", "preemption", "node-lost"

#: How long a pod may take to start, in seconds. Ray's images are large, and nodes may have to boot.
PATIENCE = 600
_PULL_FAILURES = (
    "ErrImagePull",
    "ImagePullBackOff",
    "InvalidImageName",
    "ErrImageNeverPull",
    "ImageInspectError",
    "RegistryUnavailable",
    "SignatureValidationFailed",
)
_START_FAILURES = ("CreateContainerConfigError", "CreateContainerError", "RunContainerError")
_OBSTACLES = (
    "Failed",
    "FailedMount",
    "FailedAttachVolume",
    "FailedMapVolume",
    "FailedCreatePodSandBox",
    "FailedCreatePodContainer",
    "NetworkNotReady",
)
_DISRUPTIONS = {
    "PreemptionByScheduler": (PREEMPTED, "preempted"),
    "PreemptionByKubeScheduler": (PREEMPTED, "preempted"),
    "EvictionByEvictionAPI": (EVICTED, "evicted, as when a node is drained"),
    "TerminationByKubelet": (EVICTED, "evicted"),
    "DeletionByTaintManager": (NODE_LOST, "removed from a node that is tainted or silent"),
    "DeletionByPodGC": (NODE_LOST, "on a node that is gone"),
}


@dataclass(frozen=True)
class Fault:
    """`what` is the same for pods with the same fault. `detail` may differ, and is a whole sentence."""

    cause: str
    what: str
    detail: str = ""
    is_fatal: bool = True


def faults_of(pod: Object, events: Objects, now: float) -> list[Fault]:
    """`events` are this pod's recent ones, the newest first."""
    # How its containers ended then follows from that, and is no crash.
    if removal := _removal(pod):
        return [removal]
    if dig(pod, "metadata", "deletionTimestamp"):
        return []
    faults = [fault for status in read.statuses(pod) for fault in _of_container(pod, status, events, now)]
    if dig(pod, "status", "phase") == "Failed" and not faults:
        reason = dig(pod, "status", "message") or dig(pod, "status", "reason")
        return [Fault(PENDING, "refused or ended by the node", _said("The kubelet", reason))]
    if dig(pod, "status", "phase") == "Pending" and not faults:
        return list(_waiting(pod, events, now))
    return faults + list(_probe(pod, events, now, is_explained=any(fault.is_fatal for fault in faults)))


def _said(who: str, message: object) -> str:
    return f"{who} says: {quoted(message)}" if message else ""


def _removal(pod: Object) -> Fault | None:
    reason, message = dig(pod, "status", "reason"), dig(pod, "status", "message")
    disruption = read.condition(pod, "DisruptionTarget")
    if reason == "Evicted":
        return Fault(EVICTED, "evicted", _said("The kubelet", message))
    if reason == "Preempting":
        return Fault(PREEMPTED, "preempted", _said("The kubelet", message))
    if reason in ("Shutdown", "NodeShutdown", "Terminated"):
        return Fault(PREEMPTED, "ended as the node shut down", _said("The kubelet", message))
    if reason == "NodeLost" or dig(pod, "status", "phase") == "Unknown":
        return Fault(NODE_LOST, f"on the node {dig(pod, 'spec', 'nodeName')}, which does not answer")
    if disruption.get("status") == "True":
        cause, what = _DISRUPTIONS.get(disruption.get("reason", ""), (EVICTED, "evicted"))
        return Fault(cause, what, _said("Kubernetes", disruption.get("message")))
    return None


def _of_container(pod: Object, status: Object, events: Objects, now: float) -> Iterator[Fault]:
    name = status.get("name")
    spec = next((container for container in read.containers(pod) if container["name"] == name), {})
    waiting = dig(status, "state", "waiting") or {}
    if waiting.get("reason") in _PULL_FAILURES:
        # While it backs off, only the event has the registry's answer.
        answers = (each["message"] for each in events if each.get("message", "").startswith("Failed to pull"))
        message = next(answers, waiting.get("message") or waiting["reason"])
        yield Fault(IMAGE_PULL, f"cannot pull {spec.get('image')}", _said("The kubelet", message))
    elif waiting.get("reason") in _START_FAILURES:
        message = waiting.get("message") or waiting["reason"]
        yield Fault(PENDING, f"the container {name} cannot be started", _said("The kubelet", message))
    elif read.has_crashed(status, now) and (crash := _crash(pod, spec, status)):
        yield crash


def _crash(pod: Object, spec: Object, status: Object) -> Fault | None:
    ended, restarts = read.last_ending(status), status.get("restartCount") or 0
    is_down = dig(status, "state", "running") is None
    is_looping = dig(status, "state", "waiting", "reason") == "CrashLoopBackOff"
    container = f"the container {status.get('name')}"
    again = f"It has restarted {counted(restarts, 'time')}." if restarts else ""
    if ended.get("reason") == "OOMKilled":
        limit = dig(spec, "resources", "limits", "memory")
        under = f"at its memory limit of {limit}" if limit else "with no memory limit, so the node ran out"
        return Fault(OOM, f"{container} was OOMKilled {under}", again, is_down or restarts >= 3)
    # Kubernetes itself stops the sidecars of a pod whose work is done.
    if not read.is_live(pod) and spec.get("restartPolicy") == "Always":
        return None
    how = f" with status {ended['exitCode']}" if "exitCode" in ended else ""
    detail = " ".join(filter(None, [again, _said("The kubelet", ended.get("message"))]))
    if is_looping or (restarts >= 3 and not status.get("ready")):
        return Fault(CRASH_LOOP, f"{container} keeps exiting{how}", detail)
    return Fault(
        CRASH_LOOP, f"{container} exited{how}{'' if is_down else ', and runs again'}", detail, is_down
    )


def _waiting(pod: Object, events: Objects, now: float) -> Iterator[Fault]:
    scheduled = read.condition(pod, "PodScheduled")
    waited = read.age_of(pod, now)
    if scheduled.get("status") == "False":
        message = _said("The scheduler", scheduled.get("message") or scheduled.get("reason"))
        is_gated = scheduled.get("reason") == "SchedulingGated"
        what = "held back by a scheduling gate" if is_gated else "pending, since no node fits"
        yield Fault(UNSCHEDULABLE, what, message, not is_gated)
    elif event := next((each for each in events if each.get("reason") in _OBSTACLES), None):
        yield Fault(PENDING, "cannot start", _said("Kubernetes", event.get("message")), waited > PATIENCE)
    else:
        inits = dig(pod, "status", "initContainerStatuses") or ()
        busy = [each["name"] for each in inits if dig(each, "state", "running") is not None]
        if not dig(pod, "spec", "nodeName"):
            what = "pending, and no scheduler has answered"
        elif "wait-gcs-ready" in busy:
            what = "waiting to reach the head's GCS"
        else:
            what = f"waiting for the init container {busy[-1]}" if busy else "still starting"
        yield Fault(PENDING, what, f"It was made {span(waited)} ago.", waited > PATIENCE)


def _probe(pod: Object, events: Objects, now: float, *, is_explained: bool) -> Iterator[Fault]:
    complaints = [each.get("message", "") for each in events if each.get("reason") == "Unhealthy"]
    has_restarted = any(read.has_crashed(status, now) for status in read.statuses(pod))
    # Probes also fail, harmlessly, while Ray starts.
    if has_restarted and (fatal := [text for text in complaints if not text.startswith("Readiness")]):
        yield Fault(PROBE, "restarted, and has failed a probe", _said("The kubelet", fatal[0]), is_explained)
    elif read.is_live(pod) and not read.is_ready(pod) and not is_explained:
        waited = read.age(read.condition(pod, "Ready").get("lastTransitionTime"), now)
        if any(each.get("reason") == "NodeNotReady" for each in events):
            yield Fault(NODE_LOST, f"on the node {dig(pod, 'spec', 'nodeName')}, which is not ready")
        else:
            detail = _said("The kubelet", complaints[0]) if complaints else ""
            yield Fault(PROBE, "running, but not ready", detail, waited > PATIENCE)
