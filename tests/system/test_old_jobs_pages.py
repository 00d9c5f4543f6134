"""In Chromium: a node's death in a bucket's pages, and an earlier run's jobs behind the gateway."""

import json

import pytest

from tests.testbed import rays
from tests.testbed.browser import browse, read_pages
from tests.testbed.minio import MachineMinio
from tests.testbed.stories import start_head
from tests.testbed.waiting import wait_until

pytestmark = [pytest.mark.long, pytest.mark.timeout(600)]
_JOB = """
import ray
ray.get(ray.util.placement_group([{"CPU": 0.1}], name="shards").ready())
ray.get(ray.remote(num_cpus=0)(type("Indexer", (), {})).remote().__ray_ready__.remote())
"""


def test_a_node_that_died_is_dead_on_the_page_too(network):
    store = MachineMinio(network)
    store.start()
    network.env |= {**store.env, "RAYKEEPER_ARCHIVE": store.url("night")}
    head, worker = network.add("head"), network.add("worker")
    rays.start_head(head)
    rays.start_worker(worker, head)
    collectors = [machine.spawn("raykeeper", "collect") for machine in (head, worker)]

    def ask(*words):
        return json.loads(head.run("raykeeper", *words, "--json", check=False).stdout or "[]")

    wait_until(lambda: len(ask("ls", "nodes")) == 2, 60, "both nodes' record")
    head.kill(head.processes("raylet/raylet --")[0].pid)
    wait_until(lambda: ask("why")["findings"], 60, "the verdict")
    for collector in collectors:
        collector.send_signal(15)
        collector.wait()
    server = head.spawn("raykeeper", "serve", "--no-auth")
    server.wait_for_output("http://")

    verdict, nodes = read_pages(head, "http://127.0.0.1:8266/find?ref=last", "#verdict", "#nodes")

    assert "raylet-died" in verdict
    (row,) = (line for line in nodes.split("\n") if "\thead\t" in line)
    assert "\tdied\t" in row


def test_a_deleted_job_stays_deleted_and_an_old_one_is_whole(network):
    machine, worker = network.add("head"), network.add("worker")
    head = start_head(machine)
    for name, line in (("kept", ("python", "-c", _JOB)), ("early", ("true",)), ("late", ("true",))):
        machine.run("ray", "job", "submit", f"--submission-id={name}", "--", *line, timeout=180)
    machine.run("ray", "job", "delete", "early")
    head.stop()
    head = start_head(machine)
    network.env["RAYKEEPER_ARCHIVE"] = str(head.archive)
    rays.start_worker(worker, machine)
    worker.run("ray", "stop")

    assert "deleted" in machine.run("ray", "job", "delete", "late").stdout

    listed = machine.run("ray", "job", "list").stdout
    assert [name for name in ("kept", "early", "late") if f"'{name}'" in listed] == ["kept"]
    assert len(json.loads(machine.run("raykeeper", "ls", "jobs", "--since=1h", "--json").stdout)) == 3
    visits = [
        ("/#/jobs", "kept", "Actor Table"),
        (None, "Actor Table", "Indexer"),
        (None, "Placement Group Table", "shards"),
        ("/#/logs", None, worker.ip),
    ]
    browse(machine, "http://127.0.0.1:8265", *visits)
