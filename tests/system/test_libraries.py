"""A job that used Serve, Data and Train, after its machine has lost power."""

import json
import sys

import pytest

from tests.testbed.browser import browse, read_pages
from tests.testbed.stories import start_head
from tests.testbed.tools import libraries
from tests.testbed.waiting import wait_until

pytestmark = [pytest.mark.long, pytest.mark.timeout(600)]
_SECRET = "hf_planted0123456789abcdefghijklmnop"
_JOB = f"""
import os, ray
from ray import serve
from ray.train import FailureConfig, RunConfig, ScalingConfig
from ray.train.v2.api.data_parallel_trainer import DataParallelTrainer
ray.init(address="auto")
environment = {{"env_vars": {{"HF_TOKEN": "{_SECRET}"}}}}
@serve.deployment(ray_actor_options={{"num_cpus": 0, "runtime_env": environment}})
class Ranker:
    def __call__(self, request): return "ok"
serve.run(Ranker.bind(), name="shop")
def double(row): return {{"id": 2 * row["id"]}}
ray.data.range(1000, override_num_blocks=4).map(double).filter(lambda row: row["id"] % 4 == 0).take_all()
def loop():
    if ray.train.get_context().get_world_rank() == 1 and not os.path.exists("/tmp/once"):
        open("/tmp/once", "w")
        raise RuntimeError("flaky disk")
scaling = ScalingConfig(num_workers=2, resources_per_worker={{"CPU": 0.4}})
config = RunConfig(name="finetune", storage_path="/tmp/results", failure_config=FailureConfig(max_failures=1))
DataParallelTrainer(loop, scaling_config=scaling, run_config=config).fit()
"""
_GET = """
import os, sys, urllib.request as u
headers = {"Authorization": f"Bearer {os.environ['RAY_AUTH_TOKEN']}"}
print(u.urlopen(u.Request(sys.argv[1], headers=headers)).read().decode())
"""
_VOLATILE = ("time", "message", "ray_data_", "attempt_id", "metrics", "HF_TOKEN", "queued_blocks")


def _differences(live, archived, path=""):
    """Wherever the archive has a value, but for times and for what only Prometheus knows."""
    if isinstance(archived, dict) and isinstance(live, dict):
        keys = (key for key in archived if not any(word in key for word in _VOLATILE))
        return [one for key in keys for one in _differences(live.get(key), archived[key], f"{path}/{key}")]
    if isinstance(archived, list) and isinstance(live, list) and len(live) == len(archived):
        return [one for pair in zip(live, archived, strict=True) for one in _differences(*pair, path)]
    return [] if (live.strip() if isinstance(live, str) else live) == archived else [(path, live, archived)]


def test_all_three_are_shown_and_answered_as_they_were_live(network):
    network.env.update(PYTHONPATH=libraries(), RAYKEEPER_ARCHIVE=str(network.shared / "archive"))
    machine, laptop = network.add("head", expose=[libraries()]), network.add("laptop")
    start_head(machine)
    # With this Ray keeps a record of its own to compare with. Ours does not need it.
    machine.run("python", "-c", _JOB, env={"RAY_TRAIN_ENABLE_STATE_TRACKING": "1"}, timeout=300)

    def listed(kind):
        return json.loads(laptop.run("raykeeper", "ls", kind, "--json").stdout)

    def replies(host, base):
        routes = ("api/serve/applications/", f"api/data/datasets/{job}", "api/train/v2/runs/v1")
        return {
            route: json.loads(host.run(sys.executable, "-c", _GET, base + route).stdout) for route in routes
        }

    wait_until(lambda: [one["status"] for one in listed("train-runs")] == ["FINISHED"], what="the last lines")
    job = listed("train-runs")[0]["job_id"]
    live = replies(machine, "http://127.0.0.1:8265/")
    machine.power_off()
    run = wait_until(lambda: [one for one in listed("runs") if one["state"] == "silent"], 120, interval=2)[0]
    laptop.spawn("raykeeper", "serve").wait_for_output("http://")
    base = f"http://127.0.0.1:8266/runs/{run['cluster']}/{run['id']}/ray/"

    archived = replies(laptop, base)
    assert _differences(live, archived) == []
    assert (
        live["api/serve/applications/"].keys() - {"controller_health_metrics"}
        <= archived["api/serve/applications/"].keys()
    )
    assert _SECRET in json.dumps(live)
    assert _SECRET not in json.dumps(archived)
    assert [(one["rank"], one["status"]) for one in listed("train-workers")] == [
        *((0, "FINISHED"), (1, "FINISHED"), (0, "ABORTED"), (1, "ERRORED"))
    ]
    (replica,) = listed("replicas")
    assert [one["status"] for one in replica["changes"]] == ["STARTING", "RUNNING"]
    assert replica["status"] == "STOPPED"

    laptop.spawn("raykeeper", "serve", "--no-auth", "--port=8300").wait_for_output("http://")
    own = f"http://127.0.0.1:8300/runs/{run['cluster']}/{run['id']}"
    sections = ("#applications", "#datasets", "#train_workers", "#usage")
    for text, wanted in zip(
        read_pages(laptop, own, *sections), ("shop", "Map(double)", "flaky disk", "Memory"), strict=True
    ):
        assert wanted in text
    for path, selector in (
        ("serve", "text=Ranker"),
        (f"serve/applications/shop/Ranker/{replica['replica']}", "text=Finished initializing"),
        (f"jobs/{job}", "text=Ray Data Overview"),
        ("overview", "a[href='../?show=usage']"),
    ):
        assert read_pages(laptop, f"{own}/ray/#/{path}", selector)

    machine.power_on(wipe=True)
    start_head(machine)
    visits = [
        ("/#/serve", None, "Ranker"),
        ("/#/jobs", job, "Ray Data Overview"),
        ("/#/overview", None, "raykeeper usage"),
    ]
    browse(machine, "http://127.0.0.1:8265", *visits)
    assert (
        "shop"
        not in machine.run(sys.executable, "-c", _GET, "http://127.0.0.1:8265/api/serve/applications/").stdout
    )
