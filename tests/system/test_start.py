"""`raykeeper start` on real Ray, with each of its parts killed and frozen in turn."""

import json
import signal

import pytest

from tests.testbed import rays
from tests.testbed.supervised import SupervisedNode, let_helpers_spin
from tests.testbed.waiting import wait_until

KILL_AND_FREEZE = {signal.SIGKILL: "died", signal.SIGSTOP: "frozen"}
# Ray's default takes a minute to give up on a node.
IMPATIENT_GCS = {"RAY_health_check_period_ms": "1000", "RAY_health_check_timeout_ms": "2000"}

_WEBHOOK = """
import http.server
class Handler(http.server.BaseHTTPRequestHandler):
    def do_POST(self):
        print(self.rfile.read(int(self.headers["Content-Length"])).decode(), flush=True)
        self.send_response(204); self.end_headers()
http.server.HTTPServer(("127.0.0.1", 9999), Handler).serve_forever()
"""
_OTHER_PYTHON = """
import collections, sys
Version = collections.namedtuple("Version", "major minor micro releaselevel serial")
sys.version_info = Version(*sys.version_info[:2], 99, "final", 0)
"""
_GET = "import sys, urllib.request as u; print(u.urlopen(sys.argv[1]).read().decode())"
_NODES = "import ray; ray.init(address='auto'); answer(ray.nodes())"


def cluster_nodes(machine):
    return {node["NodeID"]: node for node in rays.ask(machine, _NODES)}


def strike(node, part, number):
    """Harm one part, and wait until the supervisor has dealt with it."""
    before = node.wait_for()
    (pid,) = wait_until(lambda: node.pids(part), what=f"the {part}")
    node.machine.kill(pid, number)
    after = node.wait_for(restarts=before["restart_count"] + 1)
    death = [event for event in node.events() if event["event"] == "death"][-1]
    assert (death["part"], death["kind"]) == (part, KILL_AND_FREEZE[number]), death["reason"]
    assert after["restart_count"] == before["restart_count"] + 1
    assert pid not in node.pids(part)
    assert len(node.pids("raylet")) == len(node.pids("log monitor")) == 1
    return before, after


def finish(*nodes):
    for node in nodes:
        node.stop()
        assert node.machine.processes() == []
        assert not node.machine.path("/tmp/ray/ray_current_cluster").exists()
        node.assert_every_log_is_archived()


def test_a_killed_worker_and_a_killed_head_come_back(network):
    head_machine, machine = network.add("head"), network.add("worker")
    head = SupervisedNode(head_machine, *rays.head_options(head_machine))
    worker = SupervisedNode(machine, *rays.worker_options(machine, head_machine))

    before, after = strike(worker, "raylet", signal.SIGKILL)
    assert worker.run_a_task() == after["id"] != before["id"]
    before, after = strike(head, "GCS", signal.SIGKILL)
    rejoined = worker.wait_for(restarts=2)

    assert (worker.run_a_task(), rejoined["run"]) == (rejoined["id"], after["run"])
    assert after["run"] != before["run"]
    finish(worker, head)


@pytest.mark.timeout(600)
@pytest.mark.long
def test_a_worker_comes_back_from_every_fault(network):
    head_machine, machine = network.add("head"), network.add("worker")
    webhook = machine.spawn("python", "-c", _WEBHOOK)
    options = ("--block", "--metrics-port=9100", "--notify=http://127.0.0.1:9999/hook")
    worker = SupervisedNode(machine, *rays.worker_options(machine, head_machine), *options)
    worker.wait_for("waiting")
    head = SupervisedNode(head_machine, *rays.head_options(head_machine), env=IMPATIENT_GCS)

    for part in ("raylet", "dashboard agent", "runtime env agent"):
        for number in KILL_AND_FREEZE:
            before, after = strike(worker, part, number)
            assert worker.run_a_task() == after["id"] != before["id"]
            if (part, number) == ("raylet", signal.SIGKILL):
                assert "SIGKILL" in cluster_nodes(head_machine)[before["id"]]["DeathReasonMessage"]

    machine.partition()
    wait_until(lambda: not cluster_nodes(head_machine)[after["id"]]["Alive"], 120, "the GCS to give up on it")
    machine.heal()
    healed = worker.wait_for(restarts=7)
    assert worker.run_a_task() == healed["id"] != after["id"]

    metrics = machine.run("python", "-c", _GET, "http://127.0.0.1:9100/metrics").stdout
    assert 'raykeeper_restarts_total{cluster="c",role="worker"} 7.0' in metrics
    assert machine.run("python", "-c", _GET, "http://127.0.0.1:9100/readyz").stdout.startswith("ok")
    wait_until(lambda: webhook.stdout.count("\n") == 21, what="every event at the webhook")
    posted = [json.loads(line) for line in webhook.stdout.splitlines()]
    assert [event["event"] for event in posted if event["event"] != "verdict"] == ["death", "restarted"] * 7
    causes = [event["finding"]["cause"] for event in posted if event["event"] == "verdict"]
    assert causes == ["raylet-died"] * 2 + ["agent-failure"] * 4 + ["heartbeat-lag"]
    overview = json.loads(head_machine.run("raykeeper", "status", "--json").stdout)
    assert (overview["head"], [node["host"] for node in overview["nodes"]]) == ("head", ["head", "worker"])
    assert head.status()["restart_count"] == 0
    webhook.send_signal(signal.SIGKILL)
    webhook.wait()
    finish(worker, head)


@pytest.mark.timeout(600)
@pytest.mark.long
def test_a_head_comes_back_and_its_worker_rejoins(network):
    head_machine, machine = network.add("head"), network.add("worker")
    head = SupervisedNode(head_machine, *rays.head_options(head_machine, dashboard=True))
    worker = SupervisedNode(machine, *rays.worker_options(machine, head_machine))
    worker.wait_for()

    for number in KILL_AND_FREEZE:
        untouched = head.pids("GCS"), head.pids("raylet"), worker.pids("raylet")
        strike(head, "dashboard", number)
        submit = ("ray", "job", "submit", "--address=http://127.0.0.1:8265", "--", "echo", "submitted")
        wait_until(lambda s=submit: head_machine.run(*s, check=False).returncode == 0, 120, "a job to run")
        assert (head.pids("GCS"), head.pids("raylet"), worker.pids("raylet")) == untouched
        assert len(head_machine.processes("ray-dashboard-JobHead")) == 1

    for count, number in enumerate(KILL_AND_FREEZE, 1):
        before, after = strike(head, "GCS", number)
        assert after["run"] != before["run"]
        rejoined = worker.wait_for(restarts=count)
        assert (worker.run_a_task(), rejoined["run"]) == (rejoined["id"], after["run"])
    finish(worker, head)


def test_ray_outlives_its_supervisor_and_is_adopted(network):
    machine = network.add("head")
    head = SupervisedNode(machine, *rays.head_options(machine))
    node = head.wait_for()["id"]
    second = machine.run("raykeeper", "start", *rays.head_options(machine), check=False)
    assert (second.returncode, "already supervised" in second.stderr) == (1, True)

    head.supervisor.send_signal(signal.SIGSTOP)
    assert head.run_a_task() == node
    head.wait_for("silent")
    head.supervisor.send_signal(signal.SIGCONT)
    assert head.wait_for()["restart_count"] == 0

    # As `pkill -9 -f raykeeper` would, take the anchor too.
    for process in machine.processes("raykeeper"):
        if "bin/raykeeper" in process.command or "anchor_main" in process.command:
            machine.kill(process.pid)
    head.supervisor.wait()
    assert head.status()["health"] == "unsupervised"
    assert head.run_a_task() == node
    head.start()
    assert head.wait_for()["id"] == node
    strike(head, "raylet", signal.SIGKILL)
    head.run_a_task()
    finish(head)


@pytest.mark.long
def test_a_host_that_is_only_busy_is_left_alone(network):
    machine = network.add("head")
    head = SupervisedNode(machine, *rays.head_options(machine, dashboard=True))
    node = head.wait_for()["id"]
    # Longer than a hung part is given. The spinners end by themselves.
    spin = "for n in $(seq $((16 * $(nproc)))); do setsid timeout 45 sh -c 'while :; do :; done' & done; wait"
    machine.run("sh", "-c", spin, timeout=180)
    status = head.wait_for()
    assert (status["id"], status["restart_count"]) == (node, 0)


@pytest.mark.long
def test_a_gateway_that_spins_is_restarted(network):
    let_helpers_spin(network)
    machine = network.add("head")
    head = SupervisedNode(machine, *rays.head_options(machine, dashboard=True))
    node = head.wait_for()["id"]

    machine.kill(*head.pids("dashboard gateway"), signal.SIGUSR2)

    assert head.wait_for("degraded")["detail"] == "The dashboard gateway does not answer."
    assert head.wait_for(restarts=1)["id"] == node
    (death,) = (event for event in head.events() if event["event"] == "death")
    assert (death["part"], death["kind"]) == ("dashboard gateway", "hung")
    machine.run("ray", "job", "list")


def test_a_start_that_keeps_failing_shows_its_error_and_is_archived(network):
    machine = network.add("head")
    no_redis = {"RAY_REDIS_ADDRESS": "127.0.0.1:1", "RAY_redis_db_connect_retries": "1"}
    head = SupervisedNode(machine, *rays.head_options(machine), env=no_redis)

    logs = ("raykeeper", "logs", f"--archive={head.archive}")
    wait_until(
        lambda: "Check failed" in machine.run(*logs, check=False).stdout, what="the error in the archive"
    )

    first, *rest = head.supervisor.stderr.partition("`ray start` failed: ")[2].splitlines()
    assert (first.startswith("Check failed"), "127.0.0.1:1" in first) == (True, True), first
    assert not any("[0x" in line for line in rest)


@pytest.mark.long
@pytest.mark.parametrize("is_given_up_on", [False, True])
def test_the_logs_of_a_gcs_that_died_at_once_are_archived(network, is_given_up_on):
    machine = network.add("head")
    head = SupervisedNode(machine, *rays.head_options(machine), '--system-config={"no_such_setting": 1}')

    if is_given_up_on:
        logs = machine.path("/tmp/ray")
        wait_until(
            lambda: any(b"no_such_setting" in log.read_bytes() for log in logs.glob("session_2*/logs/gcs*"))
        )
        head.stop()
    else:
        assert head.supervisor.wait(120) == 2
        # Nothing comes between: `ray start` was not left to time out on the dead GCS.
        assert "unexpected config parameter no_such_setting\nTrying again" in head.supervisor.stderr

    grep = ("raykeeper", "grep", "-l", "no_such_setting", "--all", f"--archive={head.archive}")
    assert "gcs_server" in machine.run(*grep).stdout


def test_detach_returns_and_stop_ends_that_node_alone(network):
    machine = network.add("head")
    machine.run("raykeeper", "start", "--detach", *rays.head_options(machine), timeout=120)
    (head_raylet,) = machine.processes("raylet/raylet --")
    ports = ("--dashboard-agent-listen-port=0", "--min-worker-port=20000", "--max-worker-port=20100")
    machine.run("raykeeper", "start", "--detach", *rays.worker_options(machine, machine), *ports, timeout=120)
    assert "default-head, default-worker" in machine.run("raykeeper", "stop", check=False).stderr

    machine.run("raykeeper", "stop", "default-worker")
    assert [process.pid for process in machine.processes("raylet/raylet --")] == [head_raylet.pid]
    assert machine.path("/tmp/ray/ray_current_cluster").exists()
    machine.run("raykeeper", "status", "--check")

    (supervisor,) = machine.processes("--detach")
    machine.kill(supervisor.pid)
    machine.run("raykeeper", "stop")
    wait_until(lambda: not machine.processes(), what="every process to have gone")
    assert [run["state"] for run in json.loads(machine.run("raykeeper", "ls", "--json").stdout)] == ["ended"]


@pytest.mark.long
def test_what_retrying_cannot_cure_ends_with_one_message(network):
    head_machine, machine = network.add("head"), network.add("worker")
    joining = rays.worker_options(machine, head_machine)

    def refusal(*options, env=None):
        done = machine.run("raykeeper", "start", *options, env=env or {}, check=False, timeout=120)
        assert (done.stderr.count("raykeeper: "), "Traceback" in done.stderr) == (1, False), done.stderr
        assert machine.processes() == []
        return done.returncode, done.stderr

    status, message = refusal(*joining, "--num-cpu=1")  # With no head yet.
    assert (status, "No such option" in message) == (2, True)
    status, message = refusal("--head", env={"RAY_AUTH_TOKEN": ""})
    assert (status, message.count("no authentication token"), "http://" in message) == (1, 1, False), message
    rays.start_head(head_machine)
    status, message = refusal(*joining, env={"RAY_AUTH_TOKEN": "wrong-token-0123456789"})
    assert (status, "the head's token" in message, "wrong-token" in message) == (1, True, False)
    status, message = refusal(*joining, "--temp-dir=/usr/ray")
    assert (status, "--temp-dir" in message) == (1, True)
    machine.run("mkdir", "/tmp/old")
    machine.path("/tmp/old/sitecustomize.py").write_text(_OTHER_PYTHON)
    status, message = refusal(*joining, env={"PYTHONPATH": "/tmp/old"})
    assert (status, "Version mismatch" in message) == (1, True)
    assert "Version mismatch" in machine.run("raykeeper", "logs", "--file", "raykeeper-events-*").stdout
