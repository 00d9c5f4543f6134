"""A job runs, the head's machine is destroyed, and a new head on a new address shows the job's log."""

import pytest

from tests.testbed.stories import replace_the_heads_machine, start_head, submit
from tests.testbed.tools import require_tool
from tests.testbed.waiting import wait_until


def test_an_old_jobs_page_shows_its_log_to_its_own_cluster_alone(network):
    head = replace_the_heads_machine(network)
    machine = head.machine

    # With no --address, Ray's client learns the dashboard's from the GCS.
    for follow in ((), ("-f",)):
        assert "the answer is 42" in machine.run("ray", "job", "logs", *follow, "nightly").stdout
    submit(machine, 8)
    assert "the answer is 48" in machine.run("ray", "job", "logs", "nightly").stdout

    head.stop()
    network.env["RAY_AUTH_TOKEN"] = "the-token-of-another-cluster"
    start_head(machine)
    assert "nightly" not in machine.run("ray", "job", "list").stdout
    assert "does not exist" in machine.run("ray", "job", "logs", "nightly", check=False).stderr


@pytest.mark.long
def test_so_it_does_with_redis(network):
    store = network.add("redis")
    store.spawn(require_tool("redis-server"), "--protected-mode", "no").wait_for_output("Ready to accept")

    machine = replace_the_heads_machine(network, {"RAY_REDIS_ADDRESS": f"{store.ip}:6379"}).machine

    for follow in ((), ("-f",)):
        assert "the answer is 42" in machine.run("ray", "job", "logs", *follow, "nightly").stdout


@pytest.mark.long
def test_so_it_does_after_a_reboot_while_the_old_session_is_read_again(network):
    machine = network.add("head")
    head = start_head(machine)
    submit(machine, 7)
    archive = f"--archive={head.archive}"
    wait_until(lambda: "succeeded" in machine.run("raykeeper", "ls", "jobs", archive).stdout)
    machine.power_off()
    machine.power_on()

    start_head(machine)

    assert "the answer is 42" in machine.run("ray", "job", "logs", "nightly").stdout
    assert machine.run("raykeeper", "ls", archive).stdout.count(" live ") == 2


@pytest.mark.long
def test_without_a_token_the_past_is_that_of_the_same_host(network):
    network.env |= {"RAY_AUTH_MODE": "disabled", "RAY_AUTH_TOKEN": ""}
    machine, other = network.add("head"), network.add("other")
    head = start_head(machine)
    submit(machine, 7)
    head.stop()
    machine.power_off()
    machine.power_on(wipe=True)

    start_head(machine)
    stranger = start_head(other)

    assert "the answer is 42" in machine.run("ray", "job", "logs", "nightly").stdout
    assert "nightly" not in other.run("ray", "job", "list").stdout
    assert "--cluster" in stranger.supervisor.stderr
