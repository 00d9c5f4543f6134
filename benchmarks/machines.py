"""What needs real Ray on test machines, and so root."""

import re
import statistics
import time
from pathlib import Path
from typing import Literal

from benchmarks.measuring import Figures
from tests.testbed import rays
from tests.testbed.machines import Machine, Network
from tests.testbed.power_loss import lose_power
from tests.testbed.slurm import slurm_cluster

_JOB = "import ray; ray.init(); assert ray.get(ray.remote(lambda: 1).remote()) == 1"
_SMALL = ("--num-cpus=1", "--object-store-memory=100000000")


def _seconds(machine: Machine, *commands: tuple[str, ...]) -> float:
    started = time.perf_counter()
    for command in commands:
        machine.run(*command)
    return time.perf_counter() - started


def run_overhead(scratch: Path) -> Figures:
    job = ("python", "-c", _JOB)
    with Network(scratch / "network") as network:
        machine = network.add("host")
        pairs = [
            (
                _seconds(machine, ("ray", "start", "--head", *_SMALL), job, ("ray", "stop")),
                _seconds(machine, ("raykeeper", "run", *_SMALL, "--", *job)),
            )
            for _ in range(5)
        ]
    bare, ours = map(statistics.median, zip(*pairs, strict=True))
    yield "ray start --head, a trivial job, ray stop", f"{bare:.1f} s"
    yield "raykeeper run -- the same job", f"{ours:.1f} s, {ours / bare:.2f}x"


def slurm_ready(scratch: Path) -> Figures:
    """From the batch script's first line to the command's, with both nodes in the cluster."""
    command = "date +ready=%s.%N"
    symmetric = "ray symmetric-run --address $(hostname -i):6379 --min-nodes 2"
    scripts = {
        "srun ray symmetric-run": f"srun {symmetric} {' '.join(_SMALL)} -- {command}",
        "raykeeper run": f"raykeeper run {' '.join(_SMALL)} -- {command}",
    }
    seconds: dict[str, list[float]] = {name: [] for name in scripts}
    with slurm_cluster(scratch / "network") as slurm:
        for _ in range(5):
            for name, script in scripts.items():
                job = slurm.submit(f"date +began=%s.%N; {script}", "--nodes=2")
                job.wait()
                began, ready = map(float, re.findall(r"^(?:began|ready)=(\S+)", job.output, re.MULTILINE))
                seconds[name].append(ready - began)
    theirs, ours = map(statistics.median, seconds.values())
    yield "two Slurm nodes ready, by srun ray symmetric-run", f"{theirs:.1f} s"
    yield "by raykeeper run", f"{ours:.1f} s, {ours / theirs:.2f}x"


def power_loss(scratch: Path) -> Figures:
    # Lines after a flush, at 20 a second, chosen to land just before the next one.
    cuts: dict[Literal["directory", "minio"], tuple[int, ...]] = {
        "directory": (1, 3, 5, 7, 9),
        "minio": (30, 45, 55, 65),
    }
    for store, further_lines in cuts.items():
        losses = []
        for lines in further_lines:
            with Network(scratch / f"{store}-{lines}") as network:
                losses.append(lose_power(network, store, further_lines=lines).seconds_lost)
        yield f"output lost with the power, on {store}", f"{max(losses):.2f} s at worst in {len(losses)} cuts"


def doctor(scratch: Path) -> Figures:
    with Network(scratch / "network") as network:
        head, machine = network.add("head"), network.add("host")
        head.run("ray", "start", *rays.head_options(head, dashboard=True))

        def timed(*options: str, **env: str) -> str:
            times = []
            for _ in range(5):
                started = time.perf_counter()
                done = machine.run("raykeeper", "doctor", *options, env=env, check=False)
                times.append(time.perf_counter() - started)
            counts = done.stdout.splitlines()[-1]
            return f"{statistics.median(times):.2f} s, at worst {max(times):.2f} s: {counts}"

        joining = f"--address={rays.gcs_address(head)}"
        yield "raykeeper doctor", timed()
        yield "with --address, of a live head", timed(joining)
        head.freeze()
        yield "the head hangs", timed(joining)
        machine.drop_packets_to(head)
        machine.run("sh", "-c", f"mkdir /tmp/ray; echo {head.ip}:1 > /tmp/ray/ray_current_cluster")
        everything = {"RAY_ADDRESS": f"{head.ip}:2", "RAY_REDIS_ADDRESS": f"{head.ip}:3"}
        yield "head, address file, RAY_ADDRESS, Redis: all black holes", timed(joining, **everything)
