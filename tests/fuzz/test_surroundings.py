"""A wrong clock, IPv6 and a full disk."""

import os
import socket
import subprocess
import time
from unittest import mock

import pytest

from tests.doubles.fixtures import RAYKEEPER
from tests.doubles.sessions import Session
from tests.server.serving import serving


@pytest.mark.parametrize("now", [5.0, 4_200_000_000.0], ids=["1970", "2103"])
def test_a_wrong_clock(scene, trials, tmp_path, now):
    with mock.patch.multiple(time, time=lambda: now, time_ns=lambda: int(now * 1e9)):
        trials.run("import", scene.session.temp_dir, "--archive", tmp_path / "archive")
        assert "bad row 17" in trials.read(scene.archive)
    assert "bad row 17" in trials.read(tmp_path / "archive")
    trials.check()


def test_ipv6(trials, tmp_path):
    Session(tmp_path / "ray").start_node(ip="[fd00::7]").start_worker(ip="[fd00::7]", says="hello\n")
    trials.run("import", tmp_path / "ray", "--archive", tmp_path / "archive")
    for ref in ("[fd00::7]:100", "fd00::7:100"):
        assert "hello" in trials.run("logs", ref, "--archive", tmp_path / "archive")
    try:
        socket.create_server(("::1", 0), family=socket.AF_INET6).close()
    except OSError:
        pytest.skip("This host has no IPv6.")
    with serving(tmp_path / "archive", tmp_path / "said", "--host", "::1") as server:
        assert server.address.startswith("[::1]:")
        assert server.get("/").status == 200


@pytest.mark.parametrize("unbuffered", ["", "1"])
@pytest.mark.parametrize(
    "words", ["--help", "hook", "ls", "ls --json", "why", "grep -c e", "logs --file=*", "verify --json"]
)
def test_output_to_a_full_disk(scene, words, unbuffered):
    env = os.environ | {"PYTHONUNBUFFERED": unbuffered, "RAYKEEPER_ARCHIVE": str(scene.archive)}
    with open("/dev/full", "w") as full:
        argv = [*RAYKEEPER, *words.split()]
        done = subprocess.run(argv, stdout=full, stderr=subprocess.PIPE, text=True, env=env)
    assert done.returncode == (2 if words.startswith("grep") else 1)
    assert done.stderr.endswith("Free some space, or choose another disk.\n")
    assert done.stderr.count("No space left") == 1
