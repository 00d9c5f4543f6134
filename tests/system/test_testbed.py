"""The test bed does to its machines what it claims, so that other tests prove what they claim."""

import os
import signal
import socket
import subprocess
import sys
from pathlib import Path

import psutil
import pytest

from tests.testbed import rays
from tests.testbed.machines import HOME, UID, USER, Machine
from tests.testbed.minio import MachineMinio
from tests.testbed.processes import Process
from tests.testbed.tools import PROJECT
from tests.testbed.waiting import wait_until

LISTEN = """
import socket
server = socket.socket(type=socket.SOCK_DGRAM)
server.bind(("", 7000))
print("listening", flush=True)
while True:
    print(server.recv(100).decode(), flush=True)
"""
SEND = """
import socket, sys
socket.socket(type=socket.SOCK_DGRAM).sendto(sys.argv[2].encode(), (sys.argv[1], 7000))
"""
ACCEPT = """
import socket
server = socket.create_server(("", 7000))
print("listening", flush=True)
server.accept()[0].recv(1)
"""
CONNECT = """
import socket, sys
connection = socket.create_connection((sys.argv[1], 7000))
print("connected", flush=True)
connection.recv(1)
"""
TICK = "while :; do echo tick; sleep 0.01; done"


def listen(machine: Machine) -> Process:
    listener = machine.spawn("python", "-c", LISTEN)
    listener.wait_for_output("listening")
    return listener


def send(sender: Machine, receiver: Machine, word: str) -> None:
    sender.run("python", "-c", SEND, receiver.name, word)


def deliver(sender: Machine, receiver: Machine, listener: Process, word: str) -> None:
    """Send until it arrives: a link that has just come up may drop the first packets."""
    wait_until(lambda: send(sender, receiver, word) or word in listener.stdout, what=f"{word!r} to arrive")


def test_machines_have_their_own_names_files_and_processes(network):
    a, b = network.add("a"), network.add("b")
    private = ["/tmp/testbed-private", "/dev/shm/testbed-private", f"{HOME}/testbed-private"]
    a.run("touch", *private)
    sleeper = a.spawn("sleep", "600")

    assert [machine.run("uname", "-n").stdout for machine in (a, b)] == ["a\n", "b\n"]
    for path in private:
        assert b.run("test", "-e", path, check=False).returncode == 1
        assert not os.path.exists(path)
    assert a.path("/tmp/testbed-private").exists()
    assert [(entry.pid, entry.command) for entry in a.processes()] == [(sleeper.pid, "sleep 600")]
    assert b.processes() == []


def test_machines_know_each_other_and_have_no_way_out(network):
    a, b = network.add("a"), network.add("b")

    assert a.run("getent", "hosts", "b").stdout.split() == [b.ip, "b"]
    assert [route.split()[0] for route in a.run("ip", "route").stdout.splitlines()] == ["10.73.0.0/24"]
    assert a.run("cat", "/etc/resolv.conf").stdout == ""
    assert "bridge0" not in dict(socket.if_nameindex()).values()


def test_the_shared_directory_has_one_path_everywhere(network):
    note = network.shared / "note"
    network.add("a").run("tee", note, stdin="hello")

    assert network.add("b").run("cat", note).stdout == note.read_text() == "hello"


def test_commands_run_without_root_unless_asked(network):
    a = network.add("a")

    assert a.run("id").stdout == f"uid={UID}({USER}) gid={UID}({USER}) groups={UID}({USER})\n"
    assert a.run("id", "-u", root=True).stdout == "0\n"
    assert a.run("python", "-c", "import sys; print(sys.prefix)").stdout.strip() == sys.prefix
    a.run("raykeeper", "--version")


def test_a_path_inside_a_closed_directory_is_exposed_without_opening_it(network, tmp_path):
    closed = tmp_path / "closed"
    closed.mkdir(mode=0o700)
    (closed / "note").write_text("hello")
    (closed / "note").chmod(0o644)

    assert network.add("a", expose=[closed]).run("cat", closed / "note").stdout == "hello"
    assert closed.stat().st_mode & 0o777 == 0o700


def test_a_command_reports_how_it_ended(network):
    a = network.add("a")
    done = a.run("sh", "-c", "echo said; echo complained >&2; exit 3", check=False)
    sleeper = a.spawn("sleep", "600")
    sleeper.send_signal(signal.SIGTERM)

    assert (done.returncode, done.stdout, done.stderr) == (3, "said\n", "complained\n")
    assert sleeper.wait() == -signal.SIGTERM
    with pytest.raises(RuntimeError, match=r"err\| complained"):
        a.run("sh", "-c", "echo complained >&2; exit 3")
    with pytest.raises(FileNotFoundError):
        a.run("no-such-program")


def test_orphans_are_reaped(network):
    a = network.add("a")
    orphan = int(a.run("sh", "-c", "sleep 600 & echo $!").stdout)
    assert [(entry.pid, entry.parent) for entry in a.processes()] == [(orphan, 1)]

    a.kill(orphan)

    wait_until(lambda: not a.processes(), what="the orphan to be reaped")


def test_power_loss_gives_no_warning_and_keeps_only_the_disk(network):
    a, b = network.add("a"), network.add("b")
    a.run("touch", "/tmp/kept", "/dev/shm/lost")
    trapper = a.spawn("sh", "-c", f"trap 'touch /tmp/warned' TERM HUP INT; {TICK}")
    trapper.wait_for_output("tick")
    a.spawn("python", "-c", ACCEPT).wait_for_output("listening")
    b.spawn("python", "-c", CONNECT, a.name).wait_for_output("connected")

    a.power_off()

    assert trapper.poll() == -signal.SIGKILL
    assert not a.path("/tmp/warned").exists()
    assert a.ip in b.run("ss", "-Htn", "state", "established").stdout

    a.power_on()

    assert a.processes() == []
    a.run("test", "-e", "/tmp/kept", "-a", "!", "-e", "/dev/shm/lost", "-a", "-w", network.shared)
    deliver(b, a, listen(a), "back")

    a.power_off()
    a.power_on(wipe=True)

    assert not a.path("/tmp/kept").exists()


def test_a_partition_drops_packets_both_ways_until_it_heals(network):
    a, b = network.add("a"), network.add("b")
    on_a, on_b = listen(a), listen(b)
    deliver(a, b, on_b, "before")
    deliver(b, a, on_a, "before")

    b.partition()
    send(a, b, "during")
    send(b, a, "during")
    b.heal()

    deliver(a, b, on_b, "after")
    deliver(b, a, on_a, "after")
    assert "during" not in on_a.stdout + on_b.stdout


def test_a_one_way_partition_drops_one_direction(network):
    a, b = network.add("a"), network.add("b")
    on_a, on_b = listen(a), listen(b)

    a.drop_packets_to(b)
    send(a, b, "during")
    deliver(b, a, on_a, "during")
    a.heal()

    deliver(a, b, on_b, "after")
    assert "during" not in on_b.stdout


def test_a_frozen_machine_stands_still_while_others_run(network):
    a, b = network.add("a"), network.add("b")
    listener = listen(a)
    deliver(b, a, listener, "before")

    a.freeze()
    send(b, a, "during")

    assert [entry.state for entry in a.processes()] == ["T"]
    assert "during" not in listener.stdout

    a.thaw()

    listener.wait_for_output("during")


@pytest.mark.usefixtures("network")  # for its checks of root and tools
def test_nothing_outlives_a_test_process_that_is_killed(tmp_path):
    script = """
import pathlib, sys
from tests.testbed.machines import Network
network = Network(pathlib.Path(sys.argv[1]))
for name in "ab":
    network.add(name).spawn("sleep", "600")
network.machines["b"].freeze()
print("ready", flush=True)
sys.stdin.read()
"""
    command = [sys.executable, "-c", script, tmp_path / "doomed"]
    with subprocess.Popen(command, cwd=PROJECT, stdin=subprocess.PIPE, stdout=subprocess.PIPE) as owner:
        assert owner.stdout.readline() == b"ready\n"
        descendants = psutil.Process(owner.pid).children(recursive=True)
        assert [process.name() for process in descendants].count("sleep") == 2
        owner.kill()

    wait_until(lambda: all(map(has_ended, descendants)), what="the machines to vanish")
    assert str(tmp_path) not in Path("/proc/self/mounts").read_text()


def has_ended(process: psutil.Process) -> bool:
    try:
        return process.status() == psutil.STATUS_ZOMBIE  # a container's PID 1 may not reap
    except psutil.NoSuchProcess:
        return True


def test_minio_serves_other_machines_and_keeps_objects_over_a_restart(network):
    minio = MachineMinio(network)
    minio.start()
    a = network.add("a")
    store = f"import obstore.store; store = obstore.store.from_url({minio.url('prefix')!r})"

    a.run("python", "-c", f"{store}; store.put('key', b'value')", env=minio.env)
    minio.stop()
    minio.start()

    a.run("python", "-c", f"{store}; assert store.get('key').bytes() == b'value'", env=minio.env)


@pytest.mark.long
def test_ray_runs_a_task_on_another_machine(network):
    head, worker = network.add("head"), network.add("worker")
    rays.start_head(head)
    rays.start_worker(worker, head)
    driver = """
import ray, socket
ray.init(address="auto", log_to_driver=False)
print(ray.get(ray.remote(resources={"worker": 1})(lambda: socket.gethostname()).remote()))
"""

    assert head.run("python", "-c", driver).stdout.split()[-1] == "worker"
    assert head.processes("gcs_server")
    assert list(worker.path("/tmp/ray").glob("session_*/logs/raylet.out"))
