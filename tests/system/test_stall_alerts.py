"""A real deadlock under `start`, as its webhook, its metrics, a `collect` beside it and a bundle tell it."""

import json
import re
import signal

import pytest

from tests.system.test_start import _GET, _WEBHOOK
from tests.testbed import rays
from tests.testbed.supervised import SupervisedNode
from tests.testbed.waiting import wait_until

IMPATIENT = {"RAYKEEPER_STALL_SECONDS": "12"}
_DEADLOCK = """
import ray
ray.init(address="auto")
@ray.remote(num_cpus=0)
class Server:
    def pull(self, trainer): return ray.get(trainer.version.remote())
@ray.remote(num_cpus=0)
class Trainer:
    def version(self): return 1
    def step(self, server, me): return ray.get(server.pull.remote(me))
server, trainer = Server.remote(), Trainer.remote()
ray.get(trainer.step.remote(server, trainer))
"""


@pytest.mark.long
def test_a_deadlock_is_posted_measured_and_bundled_while_it_lasts(network):
    machine = network.add("head")
    webhook = machine.spawn("python", "-c", _WEBHOOK)
    options = ("--metrics-port=9100", "--notify=http://127.0.0.1:9999/hook")
    head = SupervisedNode(machine, *rays.head_options(machine, dashboard=True), *options, env=IMPATIENT)
    machine.spawn("raykeeper", "collect", "--archive=/tmp/beside", "--metrics-port=9101", env=IMPATIENT)
    head.wait_for()

    def stuck_for(port):
        metrics = machine.run("python", "-c", _GET, f"http://127.0.0.1:{port}/metrics").stdout
        return float(re.search(r"^raykeeper_stall_seconds\S+ (.+)", metrics, re.MULTILINE)[1])

    assert stuck_for(9100) == 0
    machine.path("/tmp/deadlock.py").write_text(_DEADLOCK)
    driver = machine.spawn("python", "/tmp/deadlock.py")

    wait_until(lambda: "\n" in webhook.stdout, what="the stall at the webhook")
    (posted,) = map(json.loads, webhook.stdout.splitlines())
    assert (posted["event"], posted["finding"]["cause"]) == ("stall", "hang")
    assert "Server.pull" in posted["text"]
    assert [event["finding"] for event in head.events() if event["event"] == "stall"] == [posted["finding"]]
    assert stuck_for(9100) >= 12
    wait_until(lambda: stuck_for(9101) >= 12, what="the stall in the metrics of `collect`", interval=1)

    for ref in ([], ["last"]):
        machine.run("raykeeper", "bundle", *ref, "-o", "/tmp/b.tgz", f"--archive={head.archive}")
        first = json.loads(machine.run("raykeeper", "why", "/tmp/b.tgz", "--json").stdout)["findings"][0]
        assert (first["cause"], first["cycle"]) == ("hang", posted["finding"]["cycle"])

    driver.send_signal(signal.SIGKILL)
    wait_until(lambda: stuck_for(9100) == 0, 120, "the gauge to fall", interval=1)
    head.stop()
