"""Hangs on real Ray, as an ordinary user: told, shown, explained and ended."""

import json
import random
import signal

import pytest

from tests.testbed.machines import HOME
from tests.testbed.slurm import slurm_cluster
from tests.testbed.tools import libraries
from tests.testbed.waiting import wait_until
from tests.verdicts.hangs import NEED_TORCH, WAITS, start_programs, write_program
from tests.verdicts.scoring import judge

_RUN = ("raykeeper", "run", "--object-store-memory=100000000", "--include-dashboard=false")
_GLOO = """\
import queue
import ray, torch, torch.distributed as dist
from ray.train import RunConfig, ScalingConfig, get_context
from ray.train.torch import TorchConfig, TorchTrainer
def loop():
    for step in range(5):
        if get_context().get_world_rank() == 1 and step == 2:
            queue.Queue().get()
        dist.all_reduce(torch.ones(4))
scaling = ScalingConfig(num_workers=2, placement_strategy="STRICT_SPREAD")
TorchTrainer(loop, scaling_config=scaling, torch_config=TorchConfig(backend="gloo")).fit()
"""


def _json(machine, *words):
    return json.loads(machine.run("raykeeper", *words, "--json").stdout)


def _start(host, name, *options):
    text, truth = write_program(name, random.Random(1))
    host.run("tee", f"{name}.py", stdin=text)
    run = host.spawn(*_RUN, *options, "--", "python", f"{name}.py")
    run.wait_for_output("WAITING")
    return run, truth


def test_a_deadlock_is_told_shown_and_ended(network):
    network.env["RAYKEEPER_STALL_SECONDS"] = "6"
    host = network.add("host")
    run, truth = _start(host, "cycle", "--stall-timeout=15s")
    wait_until(lambda: "is stuck" in run.stderr, 60, "the notice")

    (gcs,) = (one for one in host.processes("gcs_server") if one.command.split()[0].endswith("gcs_server"))
    host.kill(gcs.pid, signal.SIGSTOP)
    stacks = _json(host, "stacks")
    host.kill(gcs.pid, signal.SIGCONT)

    own = {
        group["workers"][0]["name"]: next(one["function"] for one in group["frames"] if one["user"])
        for group in stacks["groups"]
    }
    assert own.items() >= {"Server.pull": "Server.pull", "Trainer.step": "Trainer.step"}.items()
    assert stacks["gaps"] == []
    assert run.wait(60) == 124
    assert run.stderr.count("is stuck") == 1
    assert "'-- Trainer.version is queued behind Trainer.step" in run.stderr
    first = _json(host, "why")["findings"][0]
    assert (first["cause"], first["certainty"], first["outcome"]) == ("hang", "certain", "fatal")
    assert first["where"].endswith(truth.line)
    assert "`--stall-timeout` then ended it" in first["summary"]


@pytest.mark.long
@pytest.mark.parametrize("to_group", [True, False])
def test_a_signal_leaves_the_stacks_behind(network, to_group):
    host = network.add("host")
    run, truth = _start(host, "threaded_actor")
    wait_until(lambda: "Loader.next" in host.run("raykeeper", "stacks").stdout, 60, "the call to begin")
    before = _json(host, "stacks", "--recorded")["time"]

    host.kill(-run.pid if to_group else run.pid, signal.SIGINT if to_group else signal.SIGTERM)
    run.wait(60)

    stacks = _json(host, "stacks")
    places = [f"{one['file']}:{one['line']}" for group in stacks["groups"] for one in group["frames"]]
    assert f"{HOME}/{truth.line}" in places
    assert stacks["time"] >= before
    assert _json(host, "why")["findings"][0]["cause"] == "interrupted"


@pytest.mark.long
@pytest.mark.timeout(600)
def test_hangs_are_named_in_90_s_and_after_a_power_loss_and_slow_jobs_are_not(network):
    network.env.update(PYTHONPATH=libraries(), RAYKEEPER_ARCHIVE=str(network.shared / "archive"))
    host, laptop = network.add("host", expose=[libraries()]), network.add("laptop")
    # Those that are healthy first, so that they have had their 90 s too.
    truths = start_programs(host, sorted(WAITS, key=lambda name: WAITS[name].cause is not None), seed=1)
    assert set(NEED_TORCH) < {truth.name for truth in truths}

    def miss(truth):
        return judge(truth, _json(laptop, "why", truth.job)["findings"])

    wait_until(lambda: not miss(truths[-1]), 90, "the last hang to be named", interval=3)
    assert {truth.name: miss(truth) for truth in truths} == dict.fromkeys(WAITS)
    host.power_off()
    wait_until(lambda: _json(laptop, "ls")[0]["state"] == "silent", 120, "the silence", interval=3)
    assert {truth.name: miss(truth) for truth in truths} == dict.fromkeys(WAITS)


@pytest.mark.long
@pytest.mark.timeout(600)
def test_the_rank_that_skipped_a_collective_is_named_after_slurms_time_limit(tmp_path):
    with slurm_cluster(tmp_path / "network", expose=[libraries()]) as slurm:
        slurm.network.env.update(
            PYTHONPATH=libraries(), RAYKEEPER_ARCHIVE=str(slurm.network.shared / "archive")
        )
        (slurm.network.shared / "train.py").write_text(_GLOO)
        job = slurm.submit(
            "raykeeper run -- python train.py", "--nodes=2", "--cpus-per-task=2", "--mem=4000", "--time=10"
        )
        job.wait_for_output("is stuck", 240)
        slurm.login.run("scontrol", "update", f"JobId={job.id}", "EndTime=now+1", root=True)
        assert job.wait() == "TIMEOUT"

        hang, limit = json.loads(slurm.ask("raykeeper", "why", "--json", f"slurm:{job.id}"))["findings"]

        assert (hang["cause"], limit["cause"]) == ("hang", "slurm-time-limit")
        assert hang["subject"].startswith("rank 1 ")
        assert hang["where"].endswith("train.py:8")
        assert "Slurm's time limit then ended it" in hang["summary"]
        assert "rank 0 " in slurm.ask("raykeeper", "stacks", f"slurm:{job.id}")
