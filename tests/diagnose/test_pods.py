"""Kubernetes' account against Ray's own, from objects to findings, with no server."""

import random

import pytest

from raykeeper.archive.stores.location import open_store
from raykeeper.collect.pods.pod_records import event_record, pod_record, records_of
from raykeeper.collect.pods.pod_watch import pause_after
from raykeeper.diagnose.evidence.model import JobEvidence, NodeEvidence, RunEvidence, Statement, TaskFailure
from raykeeper.diagnose.evidence.pods import NodePodHints, match_pods
from raykeeper.diagnose.findings import VerdictScope, diagnose
from raykeeper.diagnose.model import Quote
from raykeeper.diagnose.text.passage import Passage
from raykeeper.diagnose.why import why
from raykeeper.history.archive import Archive
from raykeeper.history.outcomes import JobEnd
from raykeeper.records.kubernetes import CHANNEL, PODS, PodRecords
from tests.doubles import pods
from tests.doubles.pods import container, disrupted, event, stamp, terminated
from tests.doubles.recording import Clock, SteppedRecorder
from tests.doubles.sessions import NODE, OTHER_NODE, Session

T = 1_800_000_000
SIGTERM = {"raylet_log": Passage.of("raylet.out", "received SIGTERM. Existing local drain request = None\n")}
OOM = container(state=terminated("OOMKilled", 137, T - 100, T))


def verdict(text, time):
    return {"gcs_verdict": Statement(text, Quote("gcs_server.out", 1, text), time)}


def lost(time):
    return {"silent": True, **verdict("health check failed", time)}


def state(status=None, *, deleted=None, grace=30, uid="u1", created=T - 200, seen=T, gone=False):
    metadata = {"uid": uid, "creationTimestamp": stamp(created)}
    if deleted:
        metadata |= {"deletionTimestamp": stamp(deleted + grace), "deletionGracePeriodSeconds": grace}
    return pod_record(pods.pod("w", status=status, **metadata), seen, gone=gone)


def records(states, events=()):
    return PodRecords(list(states), [event_record(one, T) for one in events], [])


def findings(states, events=(), own=SIGTERM, *, every_pod=True, **more):
    matched, _ = match_pods(records(states, events), [NodePodHints(NODE, T - 50, "w")])
    node = NodeEvidence(NODE, "node", last_write=T - 1, pod=matched[NODE], **own)
    return diagnose(RunEvidence("run", [node], **more), VerdictScope(every_pod=every_pod))


def removed(message):
    return [event("RayCluster", "demo", "DeletedWorkerPod", message, T)]


def series(first, last, message="Deleted pod ml/w2"):
    """As KubeRay 1.7 writes it, through events.k8s.io."""
    times = {"eventTime": stamp(first), "series": {"count": 2, "lastObservedTime": stamp(last)}}
    return [removed(message)[0] | times | {"lastTimestamp": None}]


PROBE = [event("Pod", "w", "Killing", "Container ray failed liveness probe, will be restarted", T - 30)]
IDLE = verdict("death reason = AUTOSCALER_DRAIN_IDLE", T - 3)
CASES = {
    "scaled down": ([state(deleted=T)], removed("Deleted pod ml/w"), SIGTERM, "idle-scale-down", "likely"),
    **{
        f"scaled down, {how}": ([state(deleted=T)], removed(message), SIGTERM, "idle-scale-down", "likely")
        for how, message in {
            "among many": "(combined from similar events): Deleted pod ml/w",
            "with its other hosts": "Deleted worker Pod ml/w for group tpu: scaling down",
            "by request": "Deleted worker Pod ml/w for group tpu: autoscaler scale-down request",
        }.items()
    },
    "cleaned up, in a group whose name misleads": (
        [state(deleted=T)],
        removed("Deleted worker Pod ml/w for group scale-down: cleanup of incomplete multi-host group"),
        SIGTERM,
        "node-stopped",
        "certain",
    ),
    **{
        f"in a series of deletions that {how}": ([state(deleted=T, grace=grace)], events, SIGTERM, *verdict)
        for how, (events, grace, verdict) in {
            "names another pod": (series(T - 1, T - 1), 30, ("idle-scale-down", "likely")),
            "took long": (series(T - 90, T + 30), 30, ("idle-scale-down", "likely")),
            "had ended": (series(T - 30, T - 20), 30, ("node-stopped", "certain")),
            "had not begun": (series(T + 10, T + 11), 30, ("node-stopped", "certain")),
            "used no force": (series(T - 1, T + 1), 0, ("node-stopped", "certain")),
            "removed failed pods": (
                series(T, T, "Deleted worker Pod ml/x; Failed"),
                30,
                ("node-stopped", "certain"),
            ),
        }.items()
    },
    "another pod was scaled down": (
        [state(deleted=T)],
        removed("Deleted pod ml/w2"),
        SIGTERM,
        "node-stopped",
        "certain",
    ),
    "deleted, which Ray itself calls a preemption": (
        [state(deleted=T)],
        [],
        verdict(
            "death reason = AUTOSCALER_DRAIN_PREEMPTED, "
            "death message = Node received SIGTERM; draining before shutdown.",
            T + 30,
        ),
        "node-stopped",
        "certain",
    ),
    "drained for a real preemption, and then deleted": (
        [state(deleted=T)],
        [],
        verdict("death reason = AUTOSCALER_DRAIN_PREEMPTED, death message = spot notice", T - 3),
        "preemption",
        "likely",
    ),
    "drained as idle": ([state(deleted=T)], [], IDLE, "idle-scale-down", "likely"),
    "OOMKilled, and deleted by the operator in the same second": (
        [state(OOM), state(OOM, deleted=T)],
        removed("Deleted worker Pod ml/w; Pod status: Failed"),
        lost(T + 20),
        "kernel-oom",
        "certain",
    ),
    "deleted, and OOMKilled only for a task long before": (
        [state(deleted=T - 30), state(OOM, deleted=T - 30)],
        [],
        SIGTERM,
        "node-stopped",
        "certain",
    ),
    "OOMKilled with Ray's own exit code": (
        [state(container(state=terminated("OOMKilled", 1, T - 100, T)))],
        [],
        lost(T),
        "kernel-oom",
        "likely",
    ),
    "scaled down, and deleted again by the kubelet after its grace ran out": (
        [
            state(deleted=T - 90),
            state(container(state=terminated("Error", 137, T - 100, T)), deleted=T + 2, grace=0),
        ],
        [event("RayCluster", "demo", "DeletedWorkerPod", "Deleted pod ml/w", T - 90)],
        SIGTERM,
        "idle-scale-down",
        "likely",
    ),
    "killed at the end of its grace": (
        [state(container(state=terminated("Error", 137, T - 100, T)), deleted=T - 30)],
        [],
        lost(T + 20),
        "node-stopped",
        "certain",
    ),
    "evicted, and only the event was seen": (
        [state()],
        [event("Pod", "w", "Evicted", pods.LOW_ON_MEMORY, T)],
        SIGTERM,
        "k8s-evicted",
        "certain",
    ),
    "evicted, and told after the kill": (
        [
            state(
                {
                    "phase": "Failed",
                    "reason": "Evicted",
                    **disrupted("TerminationByKubelet", T + 3),
                    **container(state=terminated("Error", 137, T - 100, T)),
                }
            )
        ],
        [],
        lost(T + 20),
        "k8s-evicted",
        "certain",
    ),
    "an eviction that never happened": (
        [state(disrupted("EvictionByEvictionAPI", T))],
        [],
        SIGTERM,
        "node-stopped",
        "certain",
    ),
    "its machine was shut down": (
        [state({"phase": "Failed", "reason": "Terminated", **disrupted("TerminationByKubelet", T)})],
        [],
        SIGTERM,
        "preemption",
        "likely",
    ),
    "its machine died minutes before the eviction": (
        [state(disrupted("DeletionByTaintManager", T + 300), deleted=T + 300)],
        [],
        lost(T + 20),
        "node-lost",
        "likely",
    ),
    "its machine died, and someone cleared the pod away": (
        [state(deleted=T + 60, grace=0, gone=True)],
        [],
        lost(T + 20),
        "node-lost",
        "likely",
    ),
    "deleted by force": ([state(deleted=T, grace=0, gone=True)], [], lost(T + 20), "node-stopped", "certain"),
    "its probe failed": (
        [state(container(lastState=terminated("Error", 137, T - 100, T)))],
        PROBE,
        SIGTERM,
        "k8s-probe",
        "likely",
    ),
    "the container exited and took the collector along": (
        [state(container(lastState=terminated("Error", 1, T - 100, T)))],
        [],
        lost(T + 20),
        "raylet-died",
        "possible",
    ),
}


@pytest.mark.parametrize("case", CASES)
def test_what_came_first_is_the_cause(case):
    *evidence, cause, certainty = CASES[case]

    (found,) = findings(*evidence)

    assert (found.cause, found.certainty, found.node, found.pod) == (cause, certainty, NODE, "w")


@pytest.mark.parametrize(
    "status",
    [
        container(lastState=terminated("OOMKilled", 137, T - 190, T - 100)),
        container("sidecar", state=terminated("OOMKilled", 137, T - 100, T)),
        container(state=terminated("OOMKilled", 0, T - 100, T)),
    ],
)
def test_another_containers_or_processs_oom_kill_is_not_the_nodes(status):
    assert findings([state(status)], own={}) == []


def test_a_scale_down_is_told_of_a_run_only_if_it_cost_work():
    scaled = [state(deleted=T)], removed("Deleted pod ml/w")
    task = TaskFailure("train", "NODE_DIED", Passage.of("state", ""), 1, T + 1, "02", NODE, (), "ref", False)
    job = JobEvidence("job 02", "02", "02", JobEnd("failed"), T - 40, T + 2)

    assert findings(*scaled, every_pod=False) == []
    (found,) = findings(*scaled, every_pod=False, tasks=[task], jobs=[job])
    assert (found.cause, found.casualties) == ("idle-scale-down", ("task train", "job 02"))


def test_a_name_that_is_used_again_is_another_pod():
    first = state(disrupted("PreemptionByScheduler", T), deleted=T, gone=True)
    second = state(uid="u2", created=T + 5, seen=T + 6)
    nodes = [NodePodHints(OTHER_NODE, T + 30, "w"), NodePodHints(NODE, T - 1, "w")]

    matched, empty = match_pods(records([first, second]), nodes)

    assert ({node: pod.last.uid for node, pod in matched.items()}, empty) == (
        {NODE: "u1", OTHER_NODE: "u2"},
        [],
    )


@pytest.mark.parametrize(
    ("status", "causes"),
    [
        (container(state={"waiting": {"reason": "ImagePullBackOff"}}), ["k8s-image-pull"]),
        (container(state={"waiting": {"reason": "ContainerCreating"}}), []),
        (container(state=terminated("Error", 1, T - 5, T)), ["k8s-crash-loop"]),
        (container(state=terminated("Completed", 0, T - 5, T)), []),
        (
            {"conditions": [{"type": "PodScheduled", "status": "False", "reason": "Unschedulable"}]},
            ["k8s-unschedulable"],
        ),
    ],
)
@pytest.mark.parametrize("is_deleted", [False, True])
def test_a_pod_in_which_ray_never_ran(status, causes, is_deleted):
    killed = container(state=terminated("Error", 137, T + 55, T + 61))
    deletion = [state(killed, deleted=T + 60, seen=T + 62, gone=True)] if is_deleted else []
    _, empty = match_pods(records([state(status), *deletion]), [])
    done = JobEvidence("job 02", "run", "02", JobEnd("succeeded"))

    def found(*jobs, every_pod=False):
        evidence = RunEvidence("run", jobs=jobs, pods=empty)
        return [one.cause for one in diagnose(evidence, VerdictScope(every_pod=every_pod))]

    assert found() == causes
    assert found(done) == ([] if is_deleted else causes)
    assert found(done, every_pod=True) == (causes or ["node-stopped"] * is_deleted)


def test_records_hold_no_secret_and_are_bounded():
    said = "x" * 990 + " https://me:planted@store/ " + "y" * 5000
    status = {
        "reason": "Evicted",
        "message": said,
        **container(state=terminated("Error", 1, T, T, message=said)),
    }
    told = [event("Pod", "w", "Failed", "--token planted", T), event("Pod", "w", "Pulled", "routine", T)]

    made = records_of([pods.pod("w", status=status), {}], told, T)

    assert "plant" not in repr(made)
    assert len(made.pods[0].status.message) < 1100
    assert [one.reason for one in made.events] == ["Failed"]


def test_pauses_grow_to_a_limit_and_differ():
    random.seed(1)

    assert pause_after(0) <= 0.5 < pause_after(3) < 30 <= pause_after(10_000) <= 60
    assert 300 <= pause_after(10_000, refused=True) <= 600
    assert len({pause_after(5) for _ in range(10)}) == 10


def test_a_head_that_died_with_its_collector_is_explained_by_the_next_run(tmp_path, monkeypatch):
    store, clock = open_store(tmp_path / "archive"), Clock()
    now = clock.now
    killed = container(lastState=terminated("OOMKilled", 137, now - 100, now + 20))
    for run, node, status in (("session_1", NODE, None), ("session_2", OTHER_NODE, killed)):
        session = Session(tmp_path / run, run).start_node(node, head=True)
        stepped = SteppedRecorder(store, session, clock, facts={"pod": "w"})
        stepped.recorder.notes.append(CHANNEL, PODS, state(status, created=now - 200, seen=clock.now))
        stepped.catch_up().kill()
    monkeypatch.setattr("time.time", lambda: now + 1000)

    assert [found.cause for found in why(Archive(store).find("session_1")).findings] == ["kernel-oom"]


def test_a_worker_whose_container_exits_after_the_gcs_died_fell_with_it():
    exited = state(container(state=terminated("Error", 1, T - 100, T)))
    matched, _ = match_pods(records([exited]), [NodePodHints(NODE, T - 50, "w")])
    worker = NodeEvidence(NODE, "worker", pod=matched[NODE])
    log = Passage.of("ray_process_exit.log", "  gcs_server [exit code=-9]\n")

    def causes(died):
        head = NodeEvidence(OTHER_NODE, "head", is_head=True, exit_log=log, gcs_last_write=died)
        return [found.cause for found in diagnose(RunEvidence("run", [head, worker]))]

    assert (causes(T - 60), causes(T - 600)) == (["gcs-died"], ["gcs-died", "raylet-died"])


@pytest.mark.parametrize(("created", "causes"), [(-600, []), (1, ["k8s-evicted"])])
def test_a_pod_that_was_evicted_before_the_run_is_not_its_failure(tmp_path, created, causes):
    store, clock = open_store(tmp_path / "archive"), Clock()
    stepped = SteppedRecorder(store, Session(tmp_path / "ray").start_node(head=True), clock)
    evicted = state({"phase": "Failed", "reason": "Evicted"}, created=clock.now + created, seen=clock.now + 2)
    stepped.recorder.notes.append(CHANNEL, PODS, evicted)
    stepped.catch_up().stop()

    assert [found.cause for found in why(Archive(store).find()).findings] == causes


def test_a_pod_whose_container_restarted_is_one_ref(tmp_path):
    store = open_store(tmp_path / "archive")
    session = Session(tmp_path / "ray").start_node().start_node(OTHER_NODE, life=".1")
    SteppedRecorder(store, session, Clock(), facts={"pod": "w"}).catch_up().stop()

    found = Archive(store).find("pod/w")

    assert {node.id for node in found.nodes()} == {NODE, OTHER_NODE}
    assert {row["node_id"] for row in found.table("nodes").rows} == {NODE, OTHER_NODE}
    assert {log.name for log in found.output()} == {"raylet.out", "raylet.1.out"}
    assert "unwatched" in {gap.reason for gap in why(found).gaps}


def test_a_head_pod_that_restarted_into_a_new_run_is_one_ref(tmp_path):
    store, clock = open_store(tmp_path / "archive"), Clock()
    first = Session(tmp_path / "ray").start_node()
    first.append("ray_process_exit.log", "  gcs_server [exit code=-9 (signal 9)]\n")
    second = Session(tmp_path / "ray", "session_2031-01-01_00-00-00_000000_1").start_node(OTHER_NODE)
    for session in (first, second):
        SteppedRecorder(store, session, clock, facts={"pod": "head"}).catch_up().stop()

    found = Archive(store).find("head")

    assert [[node.id for node in one.nodes()] for one in (found, *found.earlier)] == [[OTHER_NODE], [NODE]]
    assert [(one.cause, one.node) for one in why(found).findings] == [("gcs-died", NODE)]
    assert Archive(store).find("head", within=found.earlier[0].run.id).id == NODE


def test_a_pod_whose_head_never_came_up_is_found_and_its_logs_explain_its_exit(tmp_path):
    store, session = open_store(tmp_path / "archive"), Session(tmp_path / "ray")
    session.append(
        "gcs_server.out", "[2026-01-02 03:04:05,678 C 9 9] Check failed: Failed to connect to Redis\n"
    )
    stepped = SteppedRecorder(store, session, Clock(), facts={"pod": "w"})
    stepped.recorder.notes.append(CHANNEL, PODS, state(container(state=terminated("Error", 1, T - 5, T))))
    stepped.catch_up().stop()

    assert [found.cause for found in why(Archive(store).find("w")).findings] == ["redis-connection"]
