"""`run`, `start` and `switchover` on real Ray, on hosts that are not as most are."""

import json
import signal
import subprocess
from pathlib import Path

import pytest

from tests.testbed import rays
from tests.testbed.machines import HOME
from tests.testbed.peers import Peers
from tests.testbed.supervised import SupervisedNode
from tests.testbed.tools import require_tool
from tests.testbed.waiting import wait_until

pytestmark = [pytest.mark.long, pytest.mark.timeout(600)]

ASCII_ONLY = {"LC_ALL": "C", "LANG": "C", "PYTHONUTF8": "0", "PYTHONCOERCECLOCALE": "0"}
_SMALL = ("--num-cpus=1", "--object-store-memory=100000000", "--include-dashboard=false")
# libfaketime 0.9.10 breaks the call that Python 3.11 sleeps with.
_SLEEP_BY_SELECT = "import select, time; time.sleep = lambda seconds: select.select([], [], [], seconds)"
# It also shifts monotonic timers. One of a raylet's that was overdue then never fires, and nor do the others.
_KERNELS_TIMERS = """
#include <sys/syscall.h>
#include <unistd.h>
int timerfd_settime(int fd, int flags, const void *wanted, void *old) {
    return syscall(SYS_timerfd_settime, fd, flags, wanted, old);
}
"""
_CRASH = r"""
import os, ray, signal
ray.init(log_to_driver=False)
def crash():
    os.write(1, b"caf\xc3\xa9 ferm\xc3\xa9\n")
    os.kill(os.getpid(), signal.SIGSEGV)
ray.get(ray.remote(max_retries=0)(crash).remote())
"""
_WHERE = """
import ray, socket, sys
ray.init(address="auto")
answer(ray.get(ray.remote(resources={sys.argv[1]: 1})(lambda: socket.gethostname()).remote(), timeout=90))
"""


def clock_off_by(offset, network):
    require_tool("faketime")
    (network.shared / "sitecustomize.py").write_text(_SLEEP_BY_SELECT)
    (library,) = Path("/usr/lib").glob("*/faketime/libfaketimeMT.so.1")
    if not (timers := network.shared / "timers.so").exists():
        build = [require_tool("gcc"), "-shared", "-fPIC", "-o", timers, "-xc", "-"]
        subprocess.run(build, input=_KERNELS_TIMERS, text=True, check=True)
    return {
        "LD_PRELOAD": f"{timers} {library}",
        "FAKETIME": offset,
        "FAKETIME_DONT_FAKE_MONOTONIC": "1",
        "PYTHONPATH": str(network.shared),
    }


def record_a_crash(machine, archive, env, *options):
    env = env | {"RAYKEEPER_ARCHIVE": archive}
    done = machine.run(
        "raykeeper", "run", *_SMALL, *options, "--", "python", "-c", _CRASH, env=env, check=False
    )
    assert done.returncode == 1, done.stderr
    assert machine.processes() == []
    for reader in (env, {"RAYKEEPER_ARCHIVE": archive}):
        assert "café fermé" in machine.run("raykeeper", "logs", "--file=worker-*.out", env=reader).stdout
        verdict = json.loads(machine.run("raykeeper", "why", "--json", env=reader).stdout)
        assert verdict["findings"][0]["cause"] == "native-crash"
        assert json.loads(machine.run("raykeeper", "ls", "gaps", "--json", env=reader).stdout) == []


def restart_a_worker(head, worker, seen_as="up", remark=""):
    before = worker.wait_for()
    (raylet,) = worker.pids("raylet")
    worker.machine.kill(raylet, signal.SIGKILL)
    after = worker.wait_for(restarts=1)
    assert worker.run_a_task() == after["id"] != before["id"]

    def is_seen():
        nodes = json.loads(
            head.machine.run("raykeeper", "status", "--json", env=head.env, check=False).stdout
        )["nodes"]
        return [(node["id"], node["health"]) for node in nodes[1:]] == [(after["id"], seen_as)]

    wait_until(is_seen, 30, "the head to see the new worker")
    assert remark in head.machine.run("raykeeper", "status", env=head.env, check=False).stdout
    for node in (worker, head):
        node.stop()
        assert node.machine.processes() == []
        node.assert_every_log_is_archived()


def test_run_with_accents_and_spaces_in_the_c_locale_and_a_read_only_home(network):
    machine = network.add("alone")
    machine.path(HOME).chmod(0o555)
    record_a_crash(machine, "/tmp/mes données/été", ASCII_ONLY)


@pytest.mark.parametrize("offset", ["-400d", "+400d"])
def test_run_with_a_wrong_clock(network, offset):
    record_a_crash(network.add("alone"), "/tmp/archive", clock_off_by(offset, network))


def test_run_on_ipv6(network):
    machine = network.add("alone")
    machine.use_only_ipv6()
    record_a_crash(machine, "/tmp/archive", {})


def test_start_with_accents_and_spaces_in_the_c_locale_and_a_read_only_home(network):
    first, second = network.add("head"), network.add("worker")
    for machine in (first, second):
        machine.path(HOME).chmod(0o555)
    odd = {"env": ASCII_ONLY | {"RAYKEEPER_RUNTIME_DIR": "/tmp/en cours é"}, "archive": "mes données"}
    restart_a_worker(
        SupervisedNode(first, *rays.head_options(first), **odd),
        SupervisedNode(second, *rays.worker_options(second, first), **odd),
    )


@pytest.mark.parametrize(
    ("offset", "seen_as", "remark"),
    [("-400d", "silent", "clock is behind"), ("+400d", "up", "clock is ahead")],
)
def test_start_with_a_wrong_clock_on_the_worker(network, offset, seen_as, remark):
    first, second = network.add("head"), network.add("worker")
    restart_a_worker(
        SupervisedNode(first, *rays.head_options(first)),
        SupervisedNode(second, *rays.worker_options(second, first), env=clock_off_by(offset, network)),
        seen_as,
        remark,
    )


def test_start_on_ipv6(network):
    first, second = network.add("head"), network.add("worker")
    for machine in (first, second):
        machine.use_only_ipv6()
    restart_a_worker(
        SupervisedNode(first, *rays.head_options(first)),
        SupervisedNode(second, *rays.worker_options(second, first)),
    )


def test_the_head_moves_between_peers_with_wrong_clocks_and_the_c_locale(network):
    cluster = Peers(network)
    network.env |= ASCII_ONLY | {"RAYKEEPER_ARCHIVE": str(network.shared / "mes données")}
    # Redis's allocator deadlocks with libfaketime, so Redis keeps the right time.
    redis = network.shared / "redis-server"
    redis.write_text(f'#!/bin/sh\nLD_PRELOAD= exec {require_tool("redis-server")} "$@"\n')
    redis.chmod(0o755)
    network.env["PATH"] = f"{network.shared}:{network.env['PATH']}"
    _, behind, ahead = cluster.peers
    cluster.env_of = {behind: clock_off_by("-400d", network), ahead: clock_off_by("+400d", network)}
    cluster.start_all()
    for heir in (behind, ahead):
        moved = heir.run("raykeeper", "switchover", "--to", heir.name, "--json", env=cluster.env_of[heir])
        assert json.loads(moved.stdout) == {"head": heir.name}
        wait_until(lambda: cluster.status()["failover"]["survives_a_failure"], 120, "the old head to follow")
        assert cluster.heads() == [heir]
        assert rays.ask(cluster.worker, _WHERE, heir.name) == heir.name
