"""Real failures on real Ray. Each verdict is asked for from another machine, after the cluster is gone."""

import json
import signal

import pytest

from tests.testbed import rays
from tests.testbed.supervised import PARTS
from tests.testbed.waiting import wait_until

_JOB = """
import ctypes, os, pathlib, signal, sys, time
import ray
name, machine = sys.argv[1:]
ray.init()

def healthy():
    for stream in (sys.stdout, sys.stderr):
        print("*** SIGSEGV received at time=1 ***\\nCUDA out of memory. OOMKilled", file=stream)
def exception(): raise ValueError("bad row 17")
def segfault(): ctypes.string_at(0)
def exits(): os._exit(3)
def killed(): os.kill(os.getpid(), signal.SIGKILL)
def oom():
    pathlib.Path("/tmp/pid").write_text(str(os.getpid()))
    while not os.path.exists("/tmp/confined"): time.sleep(0.1)
    hoard = []
    while len(hoard) < 40:
        hoard.append(b"x" * 10_000_000)
        time.sleep(0.2)
def full_disk():
    while True: print("x" * 100_000)
def waits():
    pathlib.Path("/tmp/busy").touch()
    time.sleep(600)
class Model:
    def __init__(self): raise RuntimeError("model file missing")
    def ping(self): pass

options = {"resources": {machine: 1}, "max_retries": 0}
if name == "constructor":
    ray.get(ray.remote(Model).remote().ping.remote())
elif name == "runtime_env":
    ray.get(ray.remote(runtime_env={"conda": "no-such-env"}, **options)(healthy).remote())
elif name == "unschedulable":
    ray.get(ray.remote(num_gpus=8)(healthy).remote(), timeout=12)
else:
    ray.get(ray.remote(**options)(globals().get(name, waits)).remote())
"""
# Ray's defaults take minutes to give up on a node.
_IMPATIENT = {
    "health_check_period_ms": 1000,
    "health_check_timeout_ms": 3000,
    "grpc_client_keepalive_time_ms": 5000,
    "grpc_client_keepalive_timeout_ms": 15000,
}


class Cluster:
    """Stock `ray start` with `collect` beside it, as on machines that raykeeper does not run."""

    def __init__(self, network):
        network.env["RAYKEEPER_ARCHIVE"] = str(network.shared / "archive")
        (network.shared / "job.py").write_text(_JOB)
        self.network = network
        self.head, self.reader = self._machine("head"), network.add("reader")
        options = (*rays.head_options(self.head, dashboard=True), f"--system-config={json.dumps(_IMPATIENT)}")
        self.head.run("ray", "start", *options, timeout=180)
        self.machines = [self.head]

    def _machine(self, name):
        machine = self.network.add(name)
        machine.spawn("raykeeper", "collect")
        return machine

    def join(self, name, *options, env=None):
        machine = self._machine(name)
        self.machines.append(machine)
        machine.run(
            "sh", "-c", "mkdir /tmp/small && mount -t tmpfs -o size=8m,mode=1777 none /tmp/small", root=True
        )
        machine.run(
            "ray", "start", *rays.worker_options(machine, self.head), *options, env=env or {}, timeout=180
        )
        return machine

    def submit(self, name, machine=None):
        job = ("python", self.network.shared / "job.py", name, (machine or self.head).name)
        return self.head.spawn("ray", "job", "submit", f"--submission-id={name}", "--", *job)

    def verdict(self, *ref):
        return json.loads(self.reader.run("raykeeper", "why", *ref, "--json").stdout)["findings"]

    def destroy(self, jobs):
        def archived():
            listed = json.loads(self.reader.run("raykeeper", "ls", "jobs", "--json").stdout)
            return {
                job["submission_id"] for job in listed if job["status"] in ("FAILED", "SUCCEEDED")
            } >= set(jobs)

        wait_until(archived, what="every job's outcome in the archive")
        for machine in self.machines:
            if machine.is_on:
                machine.power_off()

    def first_causes(self, jobs):
        return {job: next((found["cause"] for found in self.verdict(job)), None) for job in jobs}


def when_busy(machine):
    wait_until(machine.path("/tmp/busy").exists, 120, "the task to start")


@pytest.mark.timeout(600)
@pytest.mark.long
def test_failures_of_work(memory_cgroup, network):
    cluster = Cluster(network)
    head = cluster.head
    assert cluster.submit("healthy").wait(120) == 0
    assert cluster.verdict() == []
    expected = {
        "exception": "user-exception",
        "constructor": "actor-init-error",
        "segfault": "native-crash",
        "exits": "worker-called-exit",
        "killed": "worker-killed",
        "runtime_env": "runtime-env-setup",
        "unschedulable": "unschedulable",
    }
    for name in expected:
        cluster.submit(name).wait(180)

    job = cluster.submit("oom")
    pid = wait_until(
        lambda: head.path("/tmp/pid").exists() and head.path("/tmp/pid").read_text(), 120, "the task"
    )
    head.run("sh", "-c", f"echo {pid} > {memory_cgroup}/cgroup.procs", root=True)
    head.path("/tmp/confined").touch()
    job.wait(120)
    cluster.submit("monitor", cluster.join("tight", env={"RAY_memory_usage_threshold": "0.001"})).wait(180)
    cluster.submit("full_disk", cluster.join("cramped", "--temp-dir=/tmp/small/ray")).wait(180)
    expected |= {
        "oom": "kernel-oom",
        "monitor": "ray-memory-monitor",
        "full_disk": "disk-full",
        "healthy": None,
    }
    cluster.destroy(expected)

    assert cluster.first_causes(expected) == expected
    assert cluster.verdict()[0]["cause"] == "user-exception"  # It was the first.
    (exits,) = cluster.verdict("exits")
    assert (exits["certainty"], "status 3" in exits["summary"], "job exits" in exits["casualties"]) == (
        "certain",
        True,
        True,
    )
    pasted = network.shared / "pasted.txt"
    pasted.write_text(cluster.reader.run("raykeeper", "logs", "killed").stdout)
    assert cluster.verdict(pasted)[0]["cause"] == "worker-killed"


@pytest.mark.timeout(600)
@pytest.mark.long
def test_failures_of_nodes(network):
    cluster = Cluster(network)
    harms = {
        "agent-failure": ("dashboard agent", signal.SIGKILL),
        "raylet-died": ("raylet", signal.SIGKILL),
        "node-stopped": ("raylet", signal.SIGTERM),
        "node-lost": None,
    }
    for cause, harm in harms.items():
        machine = cluster.join(cause)
        job = cluster.submit(cause, machine)
        when_busy(machine)
        if harm:
            machine.kill(machine.processes(PARTS[harm[0]])[0].pid, harm[1])
        else:
            machine.power_off()
        job.wait(180)

    cluster.submit("gcs-died")
    when_busy(cluster.head)
    running = ("raykeeper", "ls", "jobs")
    wait_until(lambda: "gcs-died" in cluster.reader.run(*running).stdout, what="the last job in the archive")
    cluster.head.kill(cluster.head.processes(PARTS["GCS"])[0].pid)
    wait_until(
        lambda: any(found["cause"] == "gcs-died" for found in cluster.verdict()), what="the witness's word"
    )
    cluster.destroy(harms)

    causes = [*harms, "gcs-died"]
    assert cluster.first_causes(causes) == {cause: cause for cause in causes}
    assert [found["cause"] for found in cluster.verdict()][:5] == causes
