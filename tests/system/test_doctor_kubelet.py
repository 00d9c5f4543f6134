"""`doctor --kubernetes` on a real kubelet, which writes the statuses, serves the logs and runs exec."""

import json
import platform
from importlib.metadata import version

import pytest

from raykeeper.kube.platforms import DOMINO
from tests.testbed.kubelet import kubernetes, pod
from tests.testbed.waiting import wait_until

pytestmark = pytest.mark.long

MISLABELLED = "localhost/ray:2.0.0-py38"
OLDER_RAY = (
    "mkdir -p /tmp/old/ray-2.9.3.dist-info; "
    "printf 'Name: ray\\nVersion: 2.9.3\\n' >/tmp/old/ray-2.9.3.dist-info/METADATA; echo up; sleep 999"
)
HOOKED = (
    "mkdir /tmp/hook; raykeeper hook >/tmp/hook/raykeeper_hook.py; "
    "PYTHONPATH=/tmp/hook python -c 'import raykeeper_hook; raykeeper_hook.start()'; echo up; sleep 999"
)


def member(cluster, name, script="echo up; sleep 999", **container):
    labels = dict(term.split("=") for term in DOMINO.selector(cluster).split(","))
    labels[DOMINO.role_label] = "head" if name == "head" else "worker"
    return pod(f"{cluster}-{name}", script, labels=labels, **container)


@pytest.fixture(scope="module")
def cluster(tmp_path_factory):
    with kubernetes(tmp_path_factory.mktemp("kubelet"), image_names=[MISLABELLED]) as cluster:
        yield cluster


def doctor(cluster, name, *options):
    done = cluster.raykeeper(
        "doctor", "--ray-cluster", name, "--json", "--timeout=120", *options, check=False
    )
    assert done.stdout, done.stderr
    return {check["check"]: check for check in json.loads(done.stdout)["checks"]}


def test_exec_tells_the_real_versions_whatever_the_tags_say(cluster):
    older = pod("client", OLDER_RAY, env=[{"name": "PYTHONPATH", "value": "/tmp/old"}])
    cluster.apply(member("a", "head"), member("a", "worker", image=MISLABELLED), older)
    for name in ("a-head", "a-worker", "client"):
        cluster.kubectl("wait", f"pod/{name}", "--for=condition=Ready", "--timeout=50s")
        cluster.wait_for_log(name, "up")
    real = f"Ray {version('ray')} on Python {platform.python_version()}"

    agreed = doctor(cluster, "a")["version-mismatch"]
    assert agreed["status"] == "pass"
    assert agreed["summary"].startswith(f"a has {real}: by exec in the head and the workers.")

    differing = doctor(cluster, "a", "--workspace", "client")["version-mismatch"]
    assert differing["status"] == "fail"
    assert (
        f"The workspace: Ray 2.9.3 on Python {platform.python_version()} (by exec in client)"
        in differing["summary"]
    )
    assert f"The head: {real} (by exec in a-head)" in differing["summary"]


def test_exec_finds_a_collector_that_came_with_the_image(cluster):
    hook = {"name": "RAY_START_HOOK", "value": "raykeeper_hook.start"}
    cluster.apply(member("b", "head", HOOKED, env=[hook]), member("b", "worker", env=[hook]))
    expected = (
        "b-head: the collector's archive is inside the pod",
        "b-worker: the start hook is set, but no",
    )

    def is_told():
        return all(words in doctor(cluster, "b")["k8s-log-survival"]["summary"] for words in expected)

    cluster.wait_for_log("b-head", "up")
    wait_until(is_told, 60, "doctor to tell the two apart", interval=1)


def test_faults_as_a_real_kubelet_and_scheduler_report_them(cluster):
    crashing = member("c", "head", "ray start --head --gcs-server-port=2386")
    crashing["spec"]["restartPolicy"] = "Always"
    secret = {"name": "TOKEN", "valueFrom": {"secretKeyRef": {"name": "absent", "key": "token"}}}
    cluster.apply(
        crashing,
        member("c", "greedy", "exec python -c 'b\"x\" * 2**28'", resources={"limits": {"memory": "48Mi"}}),
        member("c", "huge", resources={"requests": {"cpu": "4000"}}),
        member("c", "unpulled", image="localhost/absent:1", imagePullPolicy="Never"),
        member("c", "secretless", env=[secret]),
        member("c", "unready", readinessProbe={"exec": {"command": ["false"]}, "periodSeconds": 1}),
    )
    expected = {
        "k8s-crash-loop": "This image's Ray has no option --gcs-server-port",
        "kernel-oom": "c-greedy: the container ray was OOMKilled",
        "k8s-unschedulable": "Insufficient cpu",
        "k8s-image-pull": "c-unpulled: cannot pull localhost/absent:1",
        "k8s-pending": 'secret "absent" not found',
        "k8s-probe": "Readiness probe failed",
        "shm-too-small": "/dev/shm has 67 MB",
    }

    def all_were_named():
        for name, check in doctor(cluster, "c").items():
            print(check)
            if name in expected and expected[name] in f"{check['summary']} {check['fix']}":
                del expected[name]
        return not expected

    wait_until(all_were_named, 90, "doctor to name each fault", interval=2)


def test_in_a_pod_it_uses_the_service_account(cluster):
    cluster.kubectl("create", "role", "lister", "--verb=list", "--resource=pods")
    cluster.kubectl("create", "rolebinding", "lister", "--role=lister", "--serviceaccount=default:default")
    cluster.apply(member("d", "head", "raykeeper doctor --ray-cluster d --timeout 120; echo status $?"))

    said = " ".join(cluster.wait_for_log("d-head", "status 3").split())

    assert "Checking namespace default in this pod's cluster." in said
    assert "There are pods of Domino here" in said
    assert "You may not list services in namespace default." in said
