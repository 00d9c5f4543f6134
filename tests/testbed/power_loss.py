"""A worker machine loses power while a task prints, and a third machine reads the task's log."""

from __future__ import annotations

import re
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Literal, NamedTuple

from tests.testbed import rays
from tests.testbed.machines import Machine, Network
from tests.testbed.minio import MachineMinio
from tests.testbed.waiting import wait_until

LINES_PER_SECOND = 20

_WORKER_ID_FILE = "/tmp/worker-id"
_DRIVER = f"""
import itertools, pathlib, time
import ray

@ray.remote(resources={{"worker": 1}}, max_retries=0)
def count():
    pathlib.Path("{_WORKER_ID_FILE}").write_text(ray.get_runtime_context().get_worker_id())
    for number in itertools.count():
        print(f"line {{number}} at {{time.time():.3f}}", flush=True)
        time.sleep(1 / {LINES_PER_SECOND})

ray.init(address="auto", log_to_driver=False)
ray.get(count.remote())
"""


class Line(NamedTuple):
    number: int
    time: float


@dataclass(frozen=True)
class PowerLoss:
    written: list[Line]  # in the dead machine's own file
    archived: list[Line]  # what `raykeeper logs` printed after the loss
    followed: list[Line]  # what `raykeeper logs -f` had shown before it
    awaited: Line  # printed, and then seen in the archive, before the loss

    @property
    def seconds_lost(self) -> float:
        return self.written[-1].time - self.archived[-1].time


def lose_power(
    network: Network,
    store: Literal["directory", "minio"],
    *,
    further_lines: int = 5,
    collect_options: Sequence[str] = (),
) -> PowerLoss:
    """Play the scenario on an empty network.

    The power goes `further_lines` after the awaited line was seen in the archive, which is just after a
    flush. To measure the worst loss, vary it over a whole flush interval.
    """
    archive = _make_archive(network, store)
    head, worker, reader = (network.add(name) for name in ("head", "worker", "reader"))
    for machine in (head, worker):
        machine.spawn("raykeeper", "collect", "--archive", archive, "--cluster", "c", *collect_options)
    worker_id = _start_task(head, worker)

    def written() -> list[Line]:
        files = worker.path("/tmp/ray").glob(f"session_2*/logs/worker-{worker_id}-*.out")
        return _parse("".join(file.read_text() for file in files))

    logs = ["raykeeper", "logs", worker_id, "--file", "*.out", "--archive", archive]
    wait_until(lambda: _parse(reader.run(*logs, check=False).stdout), 60, "the task's log in the archive")
    follower = reader.spawn(*logs, "-f")
    follower.wait_for_output("line ")
    # A line that did not exist yet, so that the follower can show it only by following.
    awaited_number = len(written())
    follower.wait_for_output(f"line {awaited_number + 1} at")  # so the awaited one is whole
    followed = _parse(follower.stdout)
    enough = len(written()) + further_lines
    timeout = 60 + further_lines / LINES_PER_SECOND
    wait_until(lambda: len(written()) >= enough, timeout, "the task to print on", interval=0.01)

    worker.power_off()

    return PowerLoss(written(), _parse(reader.run(*logs).stdout), followed, written()[awaited_number])


def _make_archive(network: Network, store: Literal["directory", "minio"]) -> str:
    if store == "directory":
        return str(network.shared / "archive")
    minio = MachineMinio(network)
    minio.start()
    network.env.update(minio.env)
    return minio.url("power-loss")


def _start_task(head: Machine, worker: Machine) -> str:
    """Start Ray and the printing task, and return the id of the task's worker."""
    rays.start_head(head)
    rays.start_worker(worker, head)
    head.spawn("python", "-c", _DRIVER)
    report = worker.path(_WORKER_ID_FILE)
    return wait_until(lambda: report.exists() and report.read_text(), 120, "the task to start")


def _parse(text: str) -> list[Line]:
    # Only whole lines count: a flush or the power loss may fall inside one.
    return [Line(int(number), float(time)) for number, time in re.findall(r"line (\d+) at ([\d.]+)\n", text)]
