"""`start --peers` on three real machines and a worker. `make faults` runs many more faults."""

import json
import signal

import pytest

from raykeeper.failover.peers import load_peering
from tests.testbed.machines import UID
from tests.testbed.peers import Peers
from tests.testbed.supervised import let_helpers_spin
from tests.testbed.waiting import wait_until

_JOBS = """
import json
from ray.job_submission import JobSubmissionClient
client = JobSubmissionClient()
names = ("free", "tied", "tied-retry1")
jobs = {job.submission_id: job for job in client.list_jobs() if job.submission_id in names}
print(json.dumps({name: [job.status, client.get_job_logs(name)] for name, job in jobs.items()}))
"""
_KNOCK = """
import socket, sys
with socket.create_connection((sys.argv[1], int(sys.argv[2])), 30) as line:
    line.sendall(b"INFO server\\r\\n" + b" " * 40)
    try:
        print(line.recv(4096))
    except ConnectionResetError:
        print("hung up")
"""
_WHERE = ("sh", "-c", "echo on $(hostname) now; sleep 100000")


def jobs(cluster):
    done = cluster.worker.run("python", "-c", _JOBS, check=False)
    return json.loads(done.stdout.splitlines()[-1]) if done.returncode == 0 else {}


def assert_closed_to_strangers(cluster, head):
    (folder,) = head.path("/tmp").glob("raykeeper-*/default-peer")
    peering = load_peering(folder)
    passwords = [peering.password(purpose) for purpose in ("keeper", "peer", "gcs", "sentinel")]
    commands = " ".join(process.command for process in head.processes())
    assert not any(secret in commands for secret in (*passwords, cluster.network.env["RAY_AUTH_TOKEN"]))
    private = [folder / "peering.json", *head.path("/home/tester/.local/state").rglob("*.conf")]
    assert [path.stat().st_mode & 0o077 for path in private] == [0, 0, 0]
    for port in (peering.redis_port, peering.sentinel_port, peering.tunnel_port):
        assert "redis_version" not in cluster.worker.run("python", "-c", _KNOCK, head.ip, port).stdout
    door = ("python", "-c", _KNOCK, "127.0.0.1", peering.door_port)
    another_user = ("setpriv", f"--reuid={UID + 1}")
    assert "redis_version" not in head.run(*another_user, *door, root=True).stdout
    assert "redis_version" in head.run(*door).stdout


@pytest.mark.timeout(900)
@pytest.mark.parametrize(
    "later_faults", [(), pytest.param(("unsupervised partition", "SIGTERM"), marks=pytest.mark.long)]
)
def test_the_head_moves_and_work_goes_on(network, later_faults):
    cluster = Peers(network)
    cluster.start_all()
    cluster.start_workload()
    (first,) = cluster.heads()
    assert_closed_to_strangers(cluster, first)
    checks = json.loads(
        cluster.worker.run(
            "raykeeper", "doctor", "--peers=a,b,c", "--timeout=20", "--json", check=False
        ).stdout
    )
    assert [one["status"] for one in checks["checks"] if one["check"].startswith("peer-")] == ["pass"] * 3

    submit = ("ray", "job", "submit", "--no-wait", "--submission-id")
    cluster.peers[2].run(*submit, "free", "--", *_WHERE)
    tied = (f'--entrypoint-resources={{"{first.name}": 1}}', '--metadata-json={"raykeeper.resubmit": "1"}')
    cluster.worker.run(*submit, "tied", *tied, "--", *_WHERE)
    wait_until(lambda: sum(" now\n" in log for _, log in jobs(cluster).values()) == 2, 120, "the jobs to run")
    assert f"on {first.name} now" not in jobs(cluster)["free"][1]
    wait_until(lambda: "now\n" in cluster.worker.run("raykeeper", "logs", "tied", check=False).stdout)

    cluster.suffer("wiped disk", first)
    after = wait_until(lambda: len(found := jobs(cluster)) == 3 and found, 120, "the lost job's second try")
    assert (after["free"][0], after["tied"][0]) == ("RUNNING", "FAILED")
    assert f"on {first.name} now" in after["tied"][1]
    findings = json.loads(cluster.worker.run("raykeeper", "why", "--json").stdout)["findings"]
    assert any("The peers have elected" in found["summary"] for found in findings), findings

    for fault in later_faults:
        cluster.suffer(fault, *cluster.heads())

    (last,) = cluster.heads()
    for machine in cluster.peers:
        if machine is not last:
            machine.power_off()
    wait_until(lambda: not cluster.heads(), what="the head in the minority to stop")
    status = cluster.status(last)
    assert (status["head"], "No majority" in status["failover"]["summary"]) == (None, True)
    cluster.supervisors[last].send_signal(9)
    cluster.supervisors[last].wait()
    last.run("raykeeper", "stop")
    wait_until(lambda: not last.processes(), what="every process to have gone")


@pytest.mark.long
@pytest.mark.timeout(900)
def test_plain_ray_start_serves_as_well_and_state_outlives_all_power(network):
    cluster = Peers(network, "--no-standby")
    cluster.start_all()
    cluster.start_workload()
    assert not any(cluster.pids(machine, "standby") for machine in cluster.peers)
    for fault in ("power loss", "switchover", "loss of all power"):
        print(cluster.suffer(fault, *cluster.heads()))


@pytest.mark.long
@pytest.mark.timeout(600)
@pytest.mark.parametrize("absence", ["power loss", "partition"])
def test_a_peer_that_was_away_is_not_elected_though_it_is_the_first_back(network, absence):
    cluster = Peers(network)
    cluster.start_all()
    cluster.start_workload()
    (head,) = cluster.heads()
    stale, fresh = (peer for peer in cluster.peers if peer is not head)

    def boot(machine):
        machine.power_on()
        cluster.start(machine)

    (stale.power_off if absence == "power loss" else stale.partition)()
    wait_until(lambda: not cluster.status()["failover"]["survives_a_failure"], what="it to be missed")
    head.power_off()
    fresh.power_off()
    boot(stale) if absence == "power loss" else stale.heal()
    wait_until(lambda: "No majority" in cluster.supervisors[stale].stderr, what="it to be alone")
    boot(fresh)

    assert wait_until(cluster.heads, 90, "a head") == [fresh]
    boot(head)
    cluster.wait_until_healed()
    cluster.audit()


@pytest.mark.long
def test_a_forwarder_that_spins_is_restarted(network):
    let_helpers_spin(network)
    cluster = Peers(network)
    cluster.start_all()
    (spinning,) = cluster.pids(cluster.worker, "forwarder")

    cluster.worker.kill(spinning, signal.SIGUSR2)

    wait_until(lambda: "has not answered" in cluster.supervisors[cluster.worker].stderr, what="the complaint")
    cluster.wait_until_healed()
    assert spinning not in cluster.pids(cluster.worker, "forwarder")
    cluster.start_workload()
