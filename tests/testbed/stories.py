"""Stories on test machines that are told on more than one Python."""

from __future__ import annotations

from tests.testbed import rays
from tests.testbed.browser import browse
from tests.testbed.machines import Machine, Network
from tests.testbed.supervised import SupervisedNode
from tests.testbed.waiting import wait_until

# The entrypoint is on the page too, so the output must not appear in it.
_JOB = "import ray; ray.init(); print('the answer is', ray.get(ray.remote(lambda: 6 * {}).remote()))"
_ADDRESS_ONCE_OPEN = """
import socket, sys, time
from ray._raylet import GcsClient
while socket.socket().connect_ex((sys.argv[1], 8265)):
    time.sleep(0.02)
print(GcsClient(f"{sys.argv[1]}:6379").internal_kv_get(b"dashboard", b"dashboard").decode())
"""


def submit(machine: Machine, factor: int) -> None:
    job = ("python", "-c", _JOB.format(factor))
    machine.run("ray", "job", "submit", "--submission-id=nightly", "--", *job, timeout=180)


def start_head(machine: Machine, env: dict[str, str] | None = None) -> SupervisedNode:
    """With a dashboard, and with no name."""
    head = SupervisedNode(machine, *rays.head_options(machine, dashboard=True), env=env, cluster=None)
    head.wait_for()
    return head


def replace_the_heads_machine(network: Network, env: dict[str, str] | None = None) -> SupervisedNode:
    """A browser logs in, a job runs, the machine is lost, and the browser reads the log on the new one."""
    laptop, old_machine, machine = map(network.add, ("laptop", "old", "new"))
    old = start_head(old_machine, env)
    browse(laptop, f"http://{old_machine.ip}:8265")
    submit(old_machine, 7)
    jobs = ("raykeeper", "ls", "jobs", f"--archive={old.archive}")
    wait_until(lambda: "succeeded" in laptop.run(*jobs).stdout, what="the job's outcome in the archive")
    assert old.status()["restart_count"] == 0
    old_machine.power_off()

    head = SupervisedNode(machine, *rays.head_options(machine, dashboard=True), env=env, cluster=None)
    # A script that waits only for the port is sent to the gateway too.
    assert (
        machine.run("python", "-c", _ADDRESS_ONCE_OPEN, machine.ip).stdout.split()[-1] == f"{machine.ip}:8265"
    )
    head.wait_for()

    seen = browse(laptop, f"http://{machine.ip}:8265", ("/#/jobs", "nightly", "the answer is 42"))
    assert "Failed to load" not in seen
    return head
