"""A job runs, the head's machine is destroyed, and a new head on a new address shows the job's log."""

import pytest

from tests.testbed import rays
from tests.testbed.browser import browse
from tests.testbed.supervised import SupervisedNode
from tests.testbed.tools import require_tool
from tests.testbed.waiting import wait_until

# The entrypoint is on the page too, so the output must not appear in it.
_JOB = "import ray; ray.init(); print('the answer is', ray.get(ray.remote(lambda: 6 * {}).remote()))"


def submit(machine, factor):
    machine.run(
        "ray",
        "job",
        "submit",
        "--submission-id=nightly",
        "--",
        "python",
        "-c",
        _JOB.format(factor),
        timeout=180,
    )


@pytest.mark.parametrize(
    "with_redis", [False, pytest.param(True, marks=pytest.mark.long)], ids=["without-redis", "with-redis"]
)
def test_an_old_jobs_page_shows_its_log(network, with_redis):
    env = {}
    if with_redis:
        store = network.add("redis")
        store.spawn(require_tool("redis-server"), "--protected-mode", "no").wait_for_output("Ready to accept")
        env = {"RAY_REDIS_ADDRESS": f"{store.ip}:6379"}
    old_machine, machine = network.add("old"), network.add("new")
    old = SupervisedNode(old_machine, *rays.head_options(old_machine, dashboard=True), env=env)
    old.wait_for()
    submit(old_machine, 7)
    jobs = ("raykeeper", "ls", "jobs", f"--archive={old.archive}")
    wait_until(lambda: "SUCCEEDED" in machine.run(*jobs).stdout, what="the job's outcome in the archive")
    old_machine.power_off()

    SupervisedNode(machine, *rays.head_options(machine, dashboard=True), env=env).wait_for()

    seen = browse(machine, f"http://{machine.ip}:8265", ("/#/jobs", "nightly", "the answer is 42"))
    assert "Failed to load" not in seen
    # With no --address, Ray's client learns the dashboard's from the GCS.
    for follow in ((), ("-f",)):
        assert "the answer is 42" in machine.run("ray", "job", "logs", *follow, "nightly").stdout
    if not with_redis:
        submit(machine, 8)
        assert "the answer is 48" in machine.run("ray", "job", "logs", "nightly").stdout
