"""Usage, leaks and faults of GPUs on real Ray, as an ordinary user."""

import json
import shlex

import pytest

from tests.system.test_start import _WEBHOOK
from tests.testbed import rays
from tests.testbed.nvml import StandInGpus
from tests.testbed.supervised import SupervisedNode
from tests.testbed.waiting import wait_until

_RUN = ("raykeeper", "run", "--object-store-memory=100000000", "--include-dashboard=false", "--num-cpus=1")
_LIMIT = 1500 << 20
_GROWS = """
import sys, time, ray
ray.init()
@ray.remote
class Cache:
    kept = []
    def add(self):
        self.kept.append(b"x" * (4 << 20))
        time.sleep(0.15)  # Its work.
        return len(self.kept)
    def serve(self): time.sleep(15)
cache = Cache.remote()
while ray.get(cache.add.remote()) < int(sys.argv[1]): pass
ray.get(cache.serve.remote())
"""
_ON_GPUS = """
import os, sys, time, ray
folder = os.environ["NVML_STAND_IN"]
ray.init()
@ray.remote(num_cpus=0)
class Learner:
    def load(self, gpu, size):
        print(os.getpid(), size << 30, file=open(f"{folder}/gpu{gpu}.procs", "a"))
    def fail(self, error, xid=""):
        print(xid, end="", file=open(f"{folder}/xids", "a"))
        raise RuntimeError(error)
first, second = (Learner.options(name=name).remote() for name in ("policy", "critic"))
ray.get([first.load.remote(0, 8), second.load.remote(int(sys.argv[1]), 70)])
input("loaded\\n")
if sys.argv[2]:
    ray.wait([second.fail.remote("CUDA error: unspecified launch failure", sys.argv[2])])
ray.get(first.fail.remote(sys.argv[3]))
"""


def _json(machine, *words):
    return json.loads(machine.run("raykeeper", *words, "--json").stdout)


def confined(host, cgroup, *command, limit=_LIMIT):
    """Started once it is in the cgroup, which an ordinary user cannot enter."""
    (cgroup / ("memory.max" if (cgroup / "memory.max").exists() else "memory.limit_in_bytes")).write_text(
        str(limit)
    )
    wait = f"until [ -e /tmp/confined ]; do sleep 0.05; done; rm /tmp/confined; exec {shlex.join(command)}"
    process = host.spawn("sh", "-c", wait)
    host.run(
        "sh",
        "-c",
        f"echo {process.pid} > {cgroup}/cgroup.procs; touch /tmp/confined; chown --reference=. /tmp/confined",
        root=True,
    )
    return process


@pytest.mark.long
def test_a_leak_is_foretold_and_named_and_a_job_that_levels_off_is_not(memory_cgroup, network):
    host = network.add("host")
    host.run("tee", "grows.py", stdin=_GROWS)

    run = confined(host, memory_cgroup, *_RUN, "--", "python", "grows.py", "9999")

    assert run.wait(150) == 1
    warning, _, rest = run.stderr.partition("The grower is Cache")
    assert "on course to run out" in warning
    assert "on course" not in rest
    assert "Traceback" in rest
    assert "Traceback" not in warning
    usage = _json(host, "usage")
    assert [one["name"] for one in usage["nodes"][0]["largest"] if one["may_leak"]] == ["Cache"]
    assert usage["memory_to_ask"] is None
    assert "Cache on host may leak" in host.run("raykeeper", "usage").stdout
    found = _json(host, "why")["findings"][0]
    assert found["cause"] in ("kernel-oom", "ray-memory-monitor")
    assert found["memory"].startswith("Cache grew steadily")

    run = confined(host, memory_cgroup, *_RUN, "--", "python", "grows.py", "130")

    assert run.wait(150) == 0
    assert "on course" not in run.stderr
    usage = _json(host, "usage")
    (node,) = usage["nodes"]
    assert not any(one["may_leak"] for one in node["largest"])
    assert 520 << 20 < node["series"]["memory"]["peak"] < usage["memory_to_ask"]
    assert (node["scope"], node["series"]["memory"]["limit"]) == ("cgroup", _LIMIT)
    assert node["series"]["object_store"]["limit"] == 100000000


@pytest.mark.long
def test_a_disk_that_fills_is_posted_and_a_sidecar_samples_through_the_agent(network):
    machine = network.add("head")
    machine.run(
        "sh", "-c", "mkdir /tmp/small && mount -t tmpfs -o size=300m,mode=1777 t /tmp/small", root=True
    )
    webhook = machine.spawn("python", "-c", _WEBHOOK)
    options = ("--temp-dir=/tmp/small/ray", "--notify=http://127.0.0.1:9999/hook")
    head = SupervisedNode(machine, *rays.head_options(machine, dashboard=True), *options)
    head.wait_for()
    beside = ("raykeeper", "collect", "--archive=/tmp/beside", "--temp-dir=/tmp/small/ray")
    machine.spawn("unshare", "--pid", "--fork", "--mount-proc", "--kill-child", *beside, root=True)

    machine.spawn(
        "sh", "-c", "for _ in $(seq 280); do head -c 1M /dev/zero; sleep .1; done > /tmp/small/filler"
    )

    wait_until(lambda: "\n" in webhook.stdout, what="the warning at the webhook")
    (posted,) = map(json.loads, webhook.stdout.splitlines())
    assert (posted["event"], posted["grower"]) == ("low-disk", None)
    (node,) = json.loads(
        machine.run("raykeeper", "usage", "--archive=/tmp/beside", "--json", root=True).stdout
    )["nodes"]
    assert {"cpu", "memory", "object_store", "disk", "network_in"} <= node["series"].keys()
    assert "Ray itself" in [one["name"] for one in node["largest"]]


def _fail_on_gpus(host, gpus, *arguments):
    for index in (0, 1):
        (gpus.folder / f"gpu{index}.procs").unlink(missing_ok=True)
    command = shlex.join((*_RUN, "--", "python", "gpus.py", *arguments))
    run = host.spawn("sh", "-c", f"(until [ -e /tmp/go ]; do sleep .05; done; echo) | {command}")
    run.wait_for_output("loaded")
    gpus.set(0, used=(78 if arguments[0] == "0" else 8) << 30)

    def held():
        largest = (one for node in _json(host, "usage")["nodes"] for one in node["largest"])
        return any(one["peak_gpu_memory"] > 77 << 30 for one in largest)

    wait_until(held, 60, "a sample of the GPUs", interval=0.5)
    host.run("touch", "/tmp/go")
    assert run.wait(60) == 1
    return _json(host, "why")["findings"][0]


def _host_with_gpus(network):
    gpus = StandInGpus(network.shared / "gpus")
    network.env |= gpus.environ
    host = network.add("host")
    host.run("tee", "gpus.py", stdin=_ON_GPUS)
    return host, gpus


def test_an_xid_is_the_root_of_the_nccl_error_that_ends_a_job(network):
    host, gpus = _host_with_gpus(network)

    found = _fail_on_gpus(
        host, gpus, "1", "1 79\n", "NCCL error: remote process exited or there was a network error"
    )

    assert (found["cause"], found["outcome"]) == ("gpu-fault", "fatal")
    assert (found["gpu"], found["xid"], found["blame"]) == (1, 79, "hardware")
    assert found["summary"].startswith("GPU 1 on host had Xid 79")
    assert "Actor critic (Learner) was on it" in found["summary"]
    assert "no earlier fault" in found["summary"]


@pytest.mark.long
def test_who_held_a_full_gpu_is_told(network):
    host, gpus = _host_with_gpus(network)

    found = _fail_on_gpus(host, gpus, "0", "", "CUDA out of memory. Tried to allocate 4.00 GiB")

    assert (found["cause"], found["gpu"]) == ("cuda-oom", 0)
    assert "GPU 0 had 78.0 GiB of 80.0 GiB in use" in found["memory"]
    assert found["memory"].index("critic") < found["memory"].index("policy")
