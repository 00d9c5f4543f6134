"""A head that keeps its state, and a cluster that loses a machine."""

import json
import signal

import pytest

from tests.testbed import rays
from tests.testbed.supervised import SupervisedNode
from tests.testbed.tools import require_tool
from tests.testbed.waiting import wait_until

_COUNT = """
import ray
ray.init(address="auto", namespace="test", log_to_driver=False)
@ray.remote(resources={"worker": 1}, num_cpus=0)
class Counter:
    count = 0
    def next(self):
        self.count += 1
        return self.count
counter = Counter.options(name="counter", lifetime="detached", get_if_exists=True).remote()
answer([ray.get(counter.next.remote(), timeout=90), ray.get_runtime_context().get_job_id()])
"""


def count(machine):
    """The detached actor's next number, and the job id, which a GCS with no past would start again."""
    number, job = rays.ask(machine, _COUNT)
    return number, int(job[:2], 16)


def cluster(network, *head_options, env=None, dashboard=False):
    head_machine, machine = network.add("head"), network.add("worker")
    options = (*rays.head_options(head_machine, dashboard=dashboard), *head_options)
    head = SupervisedNode(head_machine, *options, env=env)
    worker = SupervisedNode(machine, *rays.worker_options(machine, head_machine))
    worker.wait_for()
    assert count(machine) == (1, 1)
    return head, worker


@pytest.mark.long
def test_the_embedded_store_keeps_jobs_and_actors_through_a_kill_and_a_power_loss(network):
    head, worker = cluster(network, "--state-dir=/tmp/state")
    run = head.status()["run"]
    head.machine.kill(*head.pids("GCS"))
    assert head.wait_for(restarts=1)["run"] == run
    assert count(worker.machine) == (2, 2)

    head.machine.power_off()
    head.machine.power_on()
    head.start()
    assert head.wait_for(restarts=2)["run"] == run
    assert count(worker.machine) == (3, 3)
    assert worker.status()["restart_count"] == 0


@pytest.mark.timeout(400)
@pytest.mark.long
@pytest.mark.parametrize("options", [(), ("--no-gateway",)], ids=["gateway", "none"])
def test_jobs_from_before_a_heads_restart_fail_when_they_are_lost(network, options):
    head, worker = cluster(network, "--state-dir=/tmp/state", *options, dashboard=True)

    def listed():
        jobs = head.machine.run("raykeeper", "ls", "jobs", "--json", f"--archive={head.archive}").stdout
        return {job["submission_id"]: job["status"] for job in json.loads(jobs) if job["submission_id"]}

    def expect(**statuses):
        wait_until(lambda: listed() == statuses, 90, f"the jobs to be {statuses}", interval=1)

    for name in ("head", "worker"):
        job = (f"--submission-id={name}", f"--entrypoint-resources={json.dumps({name: 1})}")
        head.machine.run("ray", "job", "submit", "--no-wait", *job, "--", "sleep", "9999")
    expect(head="RUNNING", worker="RUNNING")

    head.machine.power_off()
    head.machine.power_on()
    head.start()
    expect(head="FAILED", worker="RUNNING")
    worker.machine.kill(*worker.pids("raylet"))
    expect(head="FAILED", worker="FAILED")

    assert [event["job"] for event in head.events() if event["event"] == "job-lost"] == ["head", "worker"]


@pytest.mark.timeout(400)
@pytest.mark.long
def test_the_gcs_is_restarted_when_redis_restarts_or_hangs_under_it(network):
    server = require_tool("redis-server")
    store = network.add("redis")
    argv = (
        server,
        "--protected-mode",
        "no",
        "--appendonly",
        "yes",
        "--appendfsync",
        "always",
        "--dir",
        "/tmp",
    )
    redis = store.spawn(*argv)
    redis.wait_for_output("Ready to accept")
    head, worker = cluster(network, env={"RAY_REDIS_ADDRESS": f"{store.ip}:6379"})

    redis.send_signal(signal.SIGKILL)
    redis.wait()
    redis = store.spawn(*argv)
    head.wait_for(restarts=1)
    assert count(worker.machine) == (2, 2)

    # After a power loss Redis's old connections are not closed. They just never answer.
    restarts = head.status()["restart_count"]
    redis.send_signal(signal.SIGSTOP)
    wait_until(
        lambda: head.status()["restart_count"] > restarts, 120, "the hung GCS to be noticed", interval=1
    )
    assert "has not answered" in head.status()["restarts"][-restarts - 1]["reason"]
    redis.send_signal(signal.SIGCONT)
    head.wait_for()
    worker.wait_for()
    assert count(worker.machine)[1] == 3
