"""What needs real Ray on test machines, and so root."""

import statistics
import time
from pathlib import Path
from typing import Literal

from benchmarks.measuring import Figures
from tests.testbed.machines import Machine, Network
from tests.testbed.power_loss import lose_power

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
