"""Types the manual's worked examples, as a new user on new machines, and compares the output."""

import json
import os
import re
import shutil
import subprocess
import sys

import pytest

from raykeeper.kube.platforms import KUBERAY
from tests.manual.transcripts import Transcript, example_of
from tests.system.test_bundle import KILLED
from tests.testbed import rays
from tests.testbed.pod_server import pod_server, ray_cluster, ray_labels
from tests.testbed.slurm import slurm_cluster
from tests.testbed.supervised import PARTS
from tests.testbed.tools import PROJECT, require_tool
from tests.testbed.waiting import wait_until

pytestmark = [pytest.mark.long, pytest.mark.timeout(600)]


class Reader:
    """`words` maps what the guide says to what stands for it here."""

    def __init__(self, network, *pages):
        self.page = Transcript("".join(map(example_of, pages)))
        self.words = {"/shared": str(network.shared)}
        self._network = network

    def types(self, start, status=0):
        step = self.page.take(start)
        done = self._machine(step).run("sh", "-c", self._script(step), check=False, timeout=180)
        assert done.returncode == status, done.stdout
        step.check(done.stdout)
        return done.stdout

    def repeats(self, start, until):
        step = self.page.take(start)

        def shown():
            output = self._machine(step).run("sh", "-c", self._script(step), check=False).stdout
            return output if re.search(until, output) else None

        output = wait_until(shown, 180, f"`{step.command}` to say {until!r}", interval=1)
        step.check(output)
        return output

    def leaves_running(self, start):
        step = self.page.take(start)
        return self._machine(step).spawn("sh", "-c", self._script(step, "exec "))

    def _machine(self, step):
        return self._network.machines.get(step.host) or self._network.add(step.host)

    def _script(self, step, prefix=""):
        command = step.command
        for said, meant in self.words.items():
            command = command.replace(said, meant)
        return f"exec 2>&1; {prefix}{command}"


def test_old_logs(network):
    del network.env["RAY_AUTH_MODE"], network.env["RAY_AUTH_TOKEN"]
    reader = Reader(network, "serve")
    reader.types("ray get-auth-token")
    for start in ("raykeeper start", "ray job submit", "raykeeper stop", "rm", "raykeeper start"):
        reader.types(start)
    for start in ("ray job logs", "raykeeper ls", "raykeeper logs"):
        reader.types(start)
    server = reader.leaves_running("raykeeper serve")
    server.wait_for_output("http://127.0.0.1:8266")
    assert reader.page.left == []


def test_a_dead_worker(network):
    reader = Reader(network, "why")
    head, worker = network.add("head"), network.add("worker")
    for _ in (head, worker):
        reader.leaves_running("raykeeper collect")
    rays.start_head(head, "--num-cpus=0", dashboard=True)
    rays.start_worker(worker, head)
    shutil.copy(PROJECT / "examples/crashing_worker.py", head.path("/home/tester"))
    reader.types("python", status=1)
    name, _, value = reader.page.take("export").command.removeprefix("export ").partition("=")
    network.env[name] = value.replace("/shared", str(network.shared))
    wait_until(lambda: "SIGSEGV" in head.run("raykeeper", "why").stdout, what="the crash to be stored")
    worker.power_off()

    reader.words["d02a46c1c0df"] = re.search(r"raykeeper logs (\w+)", reader.types("raykeeper why"))[1]
    reader.types("raykeeper logs")
    assert reader.page.left == []


def test_a_dead_node_and_a_dead_head(network):
    require_tool("redis-server")
    del network.env["RAY_AUTH_MODE"], network.env["RAY_AUTH_TOKEN"]
    reader = Reader(network, "start", "failover")
    a, b, c = map(network.add, "abc")
    reader.types("mkdir")
    for machine in (b, c):
        token = a.path("/home/tester/.ray/auth_token").read_text()
        machine.run("sh", "-c", "umask 077; mkdir .ray; cat > .ray/auth_token", stdin=token)

    nodes = [reader.leaves_running("raykeeper start") for _ in (a, b)]
    nodes[1].wait_for_output("Ray runtime started", timeout=180)
    (raylet,) = b.processes(PARTS["raylet"])
    reader.words["4711"] = str(raylet.pid)
    reader.types("kill")
    wait_until(lambda: nodes[1].stdout.count("Ray runtime started") == 2, what="the node to return")
    reader.repeats("raykeeper status", until=r"worker +up")
    for machine, node in zip((b, a), reversed(nodes), strict=True):
        machine.run("raykeeper", "stop")
        assert node.wait() == 0

    for _ in (a, b, c):
        reader.leaves_running("raykeeper start --peers")
    reader.repeats("raykeeper status", until=r"(?s)(worker +up.*){3}can lose any one")
    if json.loads(b.run("raykeeper", "status", "--json").stdout)["head"] != "a":
        b.run("raykeeper", "switchover", "--to", "a")
        wait_until(lambda: "can lose any one" in b.run("raykeeper", "status").stdout, what="three peers")
    a.power_off()
    shown = reader.repeats("raykeeper status", until=r"\b[bc] +head +up")
    assert not re.search(r"\ba +worker +up", shown), shown
    reader.repeats("raykeeper why", until="2 times")
    assert reader.page.left == []


def test_slurm_leftovers(tmp_path):
    with slurm_cluster(tmp_path / "network") as slurm:
        network, node = slurm.network, slurm.nodes[0]
        network.env["HOME"] = str(network.shared)
        reader = Reader(network, "slurm", "clean")
        node.run("ray", "start", *rays.head_options(node))
        del network.env["RAY_AUTH_MODE"], network.env["RAY_AUTH_TOKEN"]
        for part in ("GCS", "raylet"):
            node.kill(node.processes(PARTS[part])[0].pid)
        script = re.search(r"(?s)```bash\n(.*?)```", example_of("slurm"))
        (network.shared / "job.sh").write_text(script[1])
        shutil.copy(PROJECT / "examples/where.py", network.shared)
        reader.words["sbatch"] = "cd; sbatch"

        reader.words["4242"] = reader.types("sbatch").split()[-1]
        reader.types("raykeeper logs")
        reader.types("raykeeper why")
        reader.types("raykeeper doctor", status=3)
        for start in ("raykeeper clean", "raykeeper clean --yes", "raykeeper ls"):
            reader.types(start)
        assert not node.path("/tmp/ray/ray_current_cluster").exists()
        assert reader.page.left == []


def test_a_support_bundle(kube_api, tmp_path):
    page, space = Transcript(example_of("doctor")), kube_api.namespace()
    kube_api.create(ray_cluster(KUBERAY, "train"), space)
    env = os.environ | {
        "KUBECONFIG": str(kube_api.kubeconfig(space)),
        "PATH": os.pathsep.join([os.path.dirname(sys.executable), os.environ["PATH"]]),
    }
    with pod_server(kube_api, tmp_path / "pods") as pods:
        pods.add_pod(space, "train-head", ray_labels(KUBERAY, "train", "head"))
        pods.add_pod(space, "train-worker-x7k2p", ray_labels(KUBERAY, "train", "worker"), status=KILLED)
        for start, status in (
            ("raykeeper doctor", 3),
            ("raykeeper bundle", 0),
            ("tar", 0),
            ("raykeeper why", 0),
        ):
            step = page.take(start)
            script = f"exec 2>&1; {step.command.replace('-n ml', f'-n {space}')}"
            done = subprocess.run(["sh", "-c", script], env=env, cwd=tmp_path, capture_output=True, text=True)
            assert done.returncode == status, done.stdout
            step.check(done.stdout.replace(space, "ml"))
    assert page.left == []
