"""Workers that come and go on real Ray, with trimming and expiry. SOAK_SECONDS=3600 makes it an hour."""

import json
import os
import re
import signal
import time

import pytest

from raykeeper.host.files import walk_files
from tests.system.test_usage import confined
from tests.testbed import rays
from tests.testbed.supervised import SupervisedNode
from tests.testbed.waiting import wait_until

pytestmark = pytest.mark.long
_SECONDS, _KEPT = int(os.environ.get("SOAK_SECONDS", "180")), 600
_SHORT_LIVES = """
import ray, sys, time
ray.init(address="auto", log_to_driver=False)
@ray.remote(max_calls=1)
def work(number):
    print(f"line {number} " * 2000)
    return ray.get_runtime_context().get_worker_id()
end, number = time.time() + float(sys.argv[1]), 0
while (began := time.time()) < end:
    print(number, began, ray.get(work.remote(number)), flush=True)
    number += 1
"""


def _count(folder):
    return sum(1 for _ in walk_files(folder))


@pytest.mark.timeout(_SECONDS + 600)
def test_a_collector_in_256_mib_keeps_up_through_restarts(memory_cgroup, network):
    host, archive = network.add("host"), network.shared / "archive"
    rays.start_head(host, dashboard=True)
    logs = host.path("/tmp/ray") / host.path("/tmp/ray/session_latest").readlink().name / "logs"
    collect = ("raykeeper", "collect", f"--archive={archive}", "--trim-after=40s", f"--expire-after={_KEPT}s")
    driver, figures = host.spawn("python", "-c", _SHORT_LIVES, str(_SECONDS)), []
    for part in range(6):
        collector = confined(host, memory_cgroup, *collect, limit=256 << 20)
        time.sleep(_SECONDS / 6)
        assert collector.poll() is None, collector.stderr
        peak = re.search(r"VmHWM:\s+(\d+)", host.run("cat", f"/proc/{collector.pid}/status").stdout)[1]
        held = len(host.run("ls", f"/proc/{collector.pid}/fd").stdout.split())
        stored = sum(status.st_size for _, status in walk_files(archive))
        figures.append((int(peak) >> 10, held, _count(logs), stored >> 10))
        print("{} MiB, {} open files, {} files on the node, {} KiB archived".format(*figures[-1]))
        assert "Keeping" not in collector.stderr.replace(f"Keeping /tmp/ray/{logs.parent.name}.", "")
        collector.send_signal(signal.SIGKILL if part % 2 else signal.SIGTERM)
        collector.wait(60)
    assert driver.wait(120) == 0
    host.run("raykeeper", "collect", f"--archive={archive}", "--once")

    workers = re.findall(r"(?m)^(\d+) ([\d.]+) (\w+)$", driver.stdout)  # Ray prints its warnings there too.
    print(len(workers), "workers")
    assert max(memory for memory, *_ in figures) < 128
    assert figures[-1][2] < 3 * len(workers)
    found = host.run(
        "raykeeper", "grep", "-F", "line ", "--file=worker-*.out", "--json", f"--archive={archive}"
    )
    lines = [(hit["file"].split("-")[1], hit["text"]) for hit in json.loads(found.stdout)]
    since = float(workers[-1][1]) - _KEPT + 30
    kept = [(worker, f"line {number} " * 2000) for number, began, worker in workers if float(began) > since]
    assert {lines.count(line) for line in kept} == {1}
    host.run("raykeeper", "verify", f"--archive={archive}")
    if _SECONDS > 5 * _KEPT:
        assert len(lines) < len(workers) / 2
        for values in zip(*figures, strict=True):
            assert values[-1] < 1.5 * max(values[1:3])


def test_the_dashboard_still_shows_a_log_that_was_trimmed(network):
    head = network.add("head")
    node = SupervisedNode(head, *rays.head_options(head, dashboard=True), "--trim-after=1s")
    node.wait_for()
    _, _, worker = head.run("python", "-c", _SHORT_LIVES, "0.01").stdout.split()
    logs = head.path("/tmp/ray") / head.path("/tmp/ray/session_latest").readlink().name / "logs"
    (path,) = logs.rglob(f"worker-{worker}-*.out")

    wait_until(lambda: not list(logs.rglob(f"*{worker}*")), 90, "its logs to go")

    assert "line 0 line 0" in head.run("ray", "logs", "cluster", path.name).stdout
    node.stop()
