"""Small Ray nodes on test machines. The option lists also suit anything that wraps `ray start`."""

from __future__ import annotations

import json
import uuid
from typing import Any

from tests.testbed.machines import Machine
from tests.testbed.processes import Process

GCS_PORT = 6379
_ANSWER = """
import json, pathlib
def answer(value): pathlib.Path({path!r}).write_text(json.dumps(value))
"""


def gcs_address(head: Machine) -> str:
    return f"[{head.ip}]:{GCS_PORT}" if ":" in head.ip else f"{head.ip}:{GCS_PORT}"


def node_options(machine: Machine) -> list[str]:
    """A small node. A task that asks for the resource named after the machine runs there."""
    return [
        f"--node-ip-address={machine.ip}",
        "--num-cpus=1",
        "--object-store-memory=100000000",
        f"--resources={json.dumps({machine.name: 100})}",
    ]


def head_options(machine: Machine, *, dashboard: bool = False) -> list[str]:
    """The dashboard is off unless asked for: it is most of a head's start-up time."""
    dashboard_option = "--dashboard-host=0.0.0.0" if dashboard else "--include-dashboard=false"
    return ["--head", f"--port={GCS_PORT}", dashboard_option, *node_options(machine)]


def worker_options(machine: Machine, head: Machine) -> list[str]:
    return [f"--address={gcs_address(head)}", *node_options(machine)]


def start_head(machine: Machine, *options: str, dashboard: bool = False) -> Process:
    """Run `ray start --block`, and return it once the node is up."""
    return _start(machine, *head_options(machine, dashboard=dashboard), *options)


def start_worker(machine: Machine, head: Machine, *options: str) -> Process:
    """Run `ray start --block`, and return it once the node has joined."""
    return _start(machine, *worker_options(machine, head), *options)


def ask(machine: Machine, driver: str, *arguments: str, timeout: float = 150) -> Any:
    """Run a driver, and give what it passed to `answer`. Its output will not do: Ray prints there too."""
    path = f"/tmp/answer-{uuid.uuid4().hex}"
    machine.run("python", "-c", _ANSWER.format(path=path) + driver, *arguments, timeout=timeout)
    return json.loads(machine.path(path).read_text())


def _start(machine: Machine, *options: str) -> Process:
    process = machine.spawn("ray", "start", "--block", *options, env={"PYTHONUNBUFFERED": "1"})
    process.wait_for_output("Ray runtime started", timeout=120)
    return process
