"""`grep` and `verify` with `--ray-address`, on a real cluster of two nodes."""

import json
import os

import pytest

from tests.doubles.sessions import Session
from tests.testbed import rays
from tests.testbed.minio import MachineMinio
from tests.testbed.waiting import wait_until


def test_two_nodes_find_what_one_machine_does_or_say_why_they_cannot(network):
    head, worker = network.add("head"), network.add("worker")
    session = Session(network.shared / "ray").start_node()
    lines = b"".join(b"%d of many lines, %s\n" % (n, b"padded " * 30) for n in range(20_000))
    for number in range(20):
        session.append(f"{number}.log", lines + b"no newline after 777")
    shared = str(network.shared / "archive")
    head.run("raykeeper", "import", str(session.temp_dir), "--archive", shared)
    rays.start_head(head, "--num-cpus=0")
    rays.start_worker(worker, head)

    def grep(archive, *words):
        return head.run("raykeeper", "grep", "-nC1", "777", "--archive", archive, *words, check=False)

    alone, spread = grep(shared), grep(shared, "--ray-address", rays.gcs_address(head))
    assert (alone.returncode, spread.returncode) == (0, 0), spread.stderr
    assert alone.stdout.count("no newline") == 20
    assert spread.stdout == alone.stdout

    # Only the worker has a CPU, and the head's /tmp is not the worker's.
    head.run("cp", "-r", shared, "/tmp/private")
    refused = grep("/tmp/private", "--ray-address", "auto")
    assert (refused.returncode, refused.stdout) == (2, "")
    assert "The Ray node worker cannot read the archive. It has none at /tmp/private." in refused.stderr

    nobody = grep(shared, "--ray-address", f"{worker.ip}:1")
    assert nobody.returncode == 2
    assert "Ray does not answer" in nobody.stderr

    segment = max((network.shared / "archive/runs").rglob("*.zst"), key=lambda path: path.stat().st_size)
    segment.write_bytes(b"?" + segment.read_bytes()[1:])
    alone, spread = (
        head.run("raykeeper", "verify", "--json", "--archive", shared, *words, check=False)
        for words in ([], ["--ray-address=auto"])
    )
    assert (alone.returncode, spread.returncode, spread.stdout) == (3, 3, alone.stdout), spread.stderr
    assert json.loads(alone.stdout)["damage"][0]["file"].endswith(".log")


@pytest.mark.long
def test_nodes_read_a_bucket_with_their_own_credentials_and_their_own_raykeeper(network):
    store = MachineMinio(network)
    store.start()
    head, laptop = network.add("head"), network.add("laptop")
    session = Session(network.shared / "ray").start_node()
    session.append("x.log", os.urandom(1 << 20).hex() + "\nboom\n")
    archive = ["--archive", store.url("a")]
    head.run("raykeeper", "import", session.temp_dir, *archive, env=store.env)
    (network.shared / "shadow").mkdir()
    (network.shared / "shadow/raykeeper.py").write_text("raise ImportError('not installed')")

    def grep_with_a_cluster_that_has(environment, *, client=False):
        options = [*rays.head_options(head), "--ray-client-server-port=10001"]
        # With gRPC's fork handlers, the server that Ray forks for a client often dies before it starts.
        settings = {"PYTHONUNBUFFERED": "1", "GRPC_ENABLE_FORK_SUPPORT": "0"}
        node = head.spawn("ray", "start", "--block", *options, env=environment | settings)
        node.wait_for_output("Ray runtime started", timeout=120)
        knock = ["python", "-c", f"import socket; socket.create_connection(({head.ip!r}, 10001))"]
        wait_until(lambda: laptop.run(*knock, check=False).returncode == 0, 60, "Ray's client server")
        machine, address = (laptop, f"ray://{head.ip}:10001") if client else (head, "auto")
        words = ["grep", "-hn", "boom", *archive, "--ray-address", address]
        result = machine.run("raykeeper", *words, env=store.env, check=False)
        head.power_off()
        head.power_on(wipe=True)
        return result

    found = grep_with_a_cluster_that_has(store.env, client=True)
    assert (found.returncode, found.stdout) == (0, "2:boom\n"), found.stderr

    denied = grep_with_a_cluster_that_has({**store.env, "AWS_SECRET_ACCESS_KEY": "another"})
    assert denied.returncode == 2
    assert "The Ray node head cannot read the archive" in denied.stderr

    bare = grep_with_a_cluster_that_has({**store.env, "PYTHONPATH": str(network.shared / "shadow")})
    assert bare.returncode == 2
    assert "The Ray node head cannot import raykeeper" in bare.stderr
