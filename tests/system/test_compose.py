"""deploy/compose.yaml and deploy/Dockerfile on a real Docker engine."""

import json
import time

import pytest

from tests.testbed.docker import BASE_IMAGE, docker_engine
from tests.testbed.tools import PROJECT, require_tool
from tests.testbed.waiting import wait_until

pytestmark = pytest.mark.long

NODES = ["ray-head-1", "ray-worker-1", "ray-worker-2"]
_SETTINGS = {
    "BASE_IMAGE": BASE_IMAGE,
    "OBJECT_STORE_BYTES": "100000000",
    "HEAD_OPTIONS": "--num-cpus=0",
    "WORKER_OPTIONS": "--num-cpus=1",
}
_JOB = """
import ray, socket
ray.init()
print("nodes:", sum(node["Alive"] for node in ray.nodes()))
print("ran on", ray.get(ray.remote(lambda: socket.gethostname()).remote()))
"""


@pytest.fixture
def engine(tmp_path):
    require_tool("docker-compose")
    with docker_engine(tmp_path / "docker") as engine:
        engine.import_base_image()
        yield engine
        print(compose(engine, "logs", "--tail=40", check=False).stdout)  # shown if the test failed


def compose(engine, *words, **options):
    file = f"--file={PROJECT}/deploy/compose.yaml"
    return engine.machine.run("docker-compose", file, *words, env=_SETTINGS, root=True, **options)


def on_head(engine, *argv):
    return compose(engine, "exec", "-T", "head", *argv).stdout


def down(engine):
    """Returns the exit status of each node, which is 137 where Docker lost patience."""
    since = time.time()
    compose(engine, "down")
    window = f"--since={since}", f"--until={time.time()}"
    events = engine.docker("events", *window, "--filter=event=die", "--format={{json .Actor.Attributes}}")
    return {event["name"]: int(event["exitCode"]) for event in map(json.loads, events.stdout.splitlines())}


def assert_token_is_needed_and_private(engine):
    token = on_head(engine, "cat", "/var/lib/raykeeper/auth/token").strip()
    ask = "import http.client as h; c = h.HTTPConnection('127.0.0.1', 8265); c.request('GET', '/api/jobs/')"
    assert engine.machine.run("python", "-c", f"{ask}; print(c.getresponse().status)").stdout == "401\n"
    assert compose(engine, "port", "head", "8265").stdout == "127.0.0.1:8265\n"
    assert len(token) == 64
    assert not engine.machine.processes(token)
    assert token not in engine.docker("inspect", "raykeeper:local", "ray-token-1", *NODES).stdout
    assert token not in compose(engine, "logs").stdout


def assert_image_only_adds_packages(engine):
    before, after = (
        set(engine.docker("run", "--rm", image, "python", "-m", "pip", "freeze").stdout.splitlines())
        for image in (BASE_IMAGE, "raykeeper:local")
    )
    assert before < after


def test_a_jobs_log_outlives_down_and_up_and_the_cluster_a_kill(engine):
    compose(engine, "up", "--build", "--wait", timeout=200)
    assert on_head(engine, "python", "-c", "import os; print(os.getuid())") == "1000\n"
    assert_image_only_adds_packages(engine)
    assert_token_is_needed_and_private(engine)
    workers = engine.docker("inspect", "--format={{.Config.Hostname}}", *NODES[1:]).stdout.split()

    on_head(engine, "ray", "job", "submit", "--submission-id=first", "--", "python", "-c", _JOB)
    assert down(engine) == dict.fromkeys(NODES, 0)
    compose(engine, "up", "--wait")

    log = on_head(engine, "raykeeper", "logs", "first").splitlines()
    assert "nodes: 3" in log
    assert any(f"ran on {worker}" in log for worker in workers)
    assert "succeeded" in on_head(engine, "ray", "job", "status", "first")

    def states():
        return sorted(n["state"] for n in json.loads(on_head(engine, "raykeeper", "ls", "nodes", "--json")))

    wait_until(lambda: len(states()) == 6, what="the new nodes in the archive")
    assert states() == ["ended"] * 3 + ["live"] * 3

    # As after a power cut: the same containers start again, with stale records and addresses in /tmp.
    compose(engine, "kill")
    compose(engine, "up", "--wait")
    assert "nodes: 3" in on_head(engine, "ray", "job", "submit", "--", "python", "-c", _JOB)
