"""The state of real Ray, read after the cluster has gone."""

import json

import pytest

import raykeeper
from raykeeper.errors import RaykeeperError
from tests.doubles.exports import stored_bytes
from tests.testbed import rays
from tests.testbed.waiting import wait_until

SECRET = "planted-5f0c1e9b7a"
_TASKS, _FAILING = 15_000, (3, 5_000, 11_111, 14_999)
# The secret is read from a file, so that it is on no command line.
_DRIVER = f"""
import pathlib, ray, time
ray.init(runtime_env={{"env_vars": {{"INNOCENT": pathlib.Path("secret").read_text()}}}})
@ray.remote(max_retries=0)
def work(number):
    if number in {_FAILING}:
        print("about to fail", number)
        raise ValueError(f"bad number {{number}}")
@ray.remote
class Keeper:
    def speak(self): print("said by the actor")
keeper = Keeper.remote()
ray.get(keeper.speak.remote())
ray.wait([work.remote(number) for number in range({_TASKS})], num_returns={_TASKS})
print("all have ended", flush=True)
time.sleep(600)
"""


def _has_a_head(archive):
    try:
        return raykeeper.open_archive(archive).find().view.state().document("version")
    except RaykeeperError:
        return None


def _has_caught_up(archive, finished):
    state = raykeeper.open_archive(archive).find().view.state()

    def count(*filters):
        return state.rows("tasks", filters, 0).matched

    failures = count(("error_type", "=", "TASK_EXECUTION_EXCEPTION"))
    ends = count(("name", "=", "work"), ("state", "=", "FINISHED"))
    return failures == len(_FAILING) and ends >= finished and state.document("cluster_metadata")


@pytest.mark.parametrize("source", ["export files", pytest.param("polling alone", marks=pytest.mark.long)])
def test_four_failures_among_15000_tasks_outlive_the_machine_and_the_secret_does_not(network, source):
    archive = network.env["RAYKEEPER_ARCHIVE"] = str(network.shared / "archive")
    host = network.add("host")
    host.run("sh", "-c", "cat > secret", stdin=SECRET)
    host.run("sh", "-c", "cat > driver.py", stdin=_DRIVER)
    if source == "export files":
        driver = host.spawn("raykeeper", "run", *rays.node_options(host), "--", "python", "driver.py")
    else:
        host.run("ray", "get-auth-token", "--generate")
        host.spawn("raykeeper", "collect")
        rays.start_head(host, dashboard=True)
        wait_until(lambda: _has_a_head(archive), what="the dashboard to be polled", interval=0.5)
        driver = host.spawn("python", "driver.py")
    driver.wait_for_output("all have ended", timeout=240)
    ended = _TASKS - len(_FAILING) if source == "export files" else 0
    wait_until(lambda: _has_caught_up(archive, ended), 120, "the tasks' ends in the archive", interval=1)
    host.power_off()

    selection = raykeeper.open_archive(archive).find()
    state = selection.view.state()
    failed = state.rows("tasks", [("error_type", "=", "TASK_EXECUTION_EXCEPTION")]).rows
    numbers = [int(row["error_message"].rpartition("bad number ")[2].split()[0]) for row in failed]
    assert sorted(numbers) == list(_FAILING)
    finished = state.rows("tasks", [("name", "=", "work"), ("state", "=", "FINISHED")], 0).matched
    if source == "export files":
        assert finished == _TASKS - len(_FAILING)
        assert state.rows("tasks", [("state", "!=", "FINISHED")], 0).matched == len(_FAILING)
        assert not selection.files("event_EXPORT_TASK*")
    else:
        assert {"sampled", "truncated"} & {gap.reason for gap in state.gaps()}
    assert state.document("cluster_metadata")["rayVersion"] == state.document("version")["ray_version"]

    (job,) = state.rows("jobs").rows
    assert job["runtime_env"]["env_vars"] == {"INNOCENT": "[secret]"}
    assert "INNOCENT" in failed[0]["runtime_env_info"]["serialized_runtime_env"]
    in_rays_logs = sum(
        log.read().count(SECRET.encode()) for log in selection.files() if "export" not in log.name
    )
    stored = stored_bytes(archive)
    assert b"INNOCENT" in stored
    # A merge that the power cut short leaves two copies, of logs too.
    assert stored.count(SECRET.encode()) <= 2 * in_rays_logs
    for directory in selection.directories():
        for (channel, _), generations in directory.reader.generations.items():
            records = b"".join(chunk for one in generations for chunk in directory.reader.read(one))
            assert channel == "file" or SECRET.encode() not in records

    reader = network.add("reader")
    assert f"about to fail {numbers[0]}\n" in reader.run("raykeeper", "logs", failed[0]["task_id"]).stdout
    (actor,) = json.loads(reader.run("raykeeper", "ls", "actors", "--json").stdout)
    assert "said by the actor" in reader.run("raykeeper", "logs", actor["id"][:10]).stdout
