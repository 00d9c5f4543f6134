"""The witness, on real processes that are not its children."""

import os
import signal
import subprocess
import sys
import threading
import time
from pathlib import Path
from types import SimpleNamespace

import pytest

from raykeeper.collect import witness as witness_module
from raykeeper.collect.witness import ExitWitness
from raykeeper.host.cgroups import find_group
from raykeeper.host.filesystems import parse_mounts
from raykeeper.host.memory_pressure import MemoryCgroup
from raykeeper.records.witness import ProcessExit
from tests.testbed.reaping_parent import REAPING_PARENT, is_awaiting_an_exit
from tests.testbed.waiting import wait_until

# Like a raylet, it has a child. It never reaps it, so the status is readable on any kernel.
_RAYLET = """
import os, sys, time
if (pid := os.fork()) == 0:
    os._exit(int(sys.stdin.readline() or 0))
print(pid, flush=True)
time.sleep(300)
"""


class Notes(list):
    flushes = 0

    def append(self, channel, name, record):
        super().append(record)

    def flush_soon(self):
        self.flushes += 1


@pytest.mark.parametrize("status", [0, 3, -signal.SIGKILL, -signal.SIGTERM])
def test_it_records_how_a_worker_ended(status, tmp_path):
    notes = Notes()
    witness = ExitWitness(tmp_path, notes)

    def exits():
        witness.step(time.time())
        return [record for record in notes if isinstance(record, ProcessExit)]

    with subprocess.Popen([sys.executable, "-c", _RAYLET], stdin=-1, stdout=-1, bufsize=0) as raylet:
        try:
            worker = int(raylet.stdout.readline())
            witness.meet([SimpleNamespace(pid=raylet.pid, program="raylet")])
            assert exits() == []
            if status < 0:
                os.kill(worker, -status)
            else:
                raylet.stdin.write(b"%d\n" % status)
            (exit,) = wait_until(exits, what="the worker's exit")
        finally:
            raylet.kill()
            witness.close()

    assert (exit.pid, exit.part, exit.status) == (worker, "worker", status)
    assert bool(notes.flushes) == bool(exit.memory) == (status != 0)
    if status:
        assert {pid for pid, _ in exit.host.largest} == {raylet.pid, worker}
        assert 0 < exit.host.memory_used <= exit.host.memory_limit


@pytest.mark.parametrize(("switch", "status"), [("", 3), ("0", None)])
def test_with_no_pidfd_and_no_zombie_only_a_watch_gives_the_status(switch, status, tmp_path, monkeypatch):
    monkeypatch.setenv("RAYKEEPER_WATCH_EXITS", switch)
    monkeypatch.setattr(witness_module, "open_pidfd", lambda process: None)
    notes = Notes()
    witness = ExitWitness(tmp_path, notes)

    def exits():
        witness.step(time.time())
        return [(record.pid, record.status) for record in notes if isinstance(record, ProcessExit)]

    with subprocess.Popen(REAPING_PARENT, stdin=-1, stdout=-1, bufsize=0) as raylet:
        try:
            worker = int(raylet.stdout.readline())
            witness.meet([SimpleNamespace(pid=raylet.pid, program="raylet")])
            assert exits() == []
            watches = [one for one in threading.enumerate() if one.name == f"exit-watch-{worker}"]
            assert len(watches) == (switch != "0")
            wait_until(lambda: all(map(is_awaiting_an_exit, watches)), what="the watch to sleep")
            raylet.stdin.write(b"os._exit(3)\n")

            assert wait_until(exits, what="the worker's exit") == [(worker, status)]
        finally:
            raylet.kill()
            witness.close()


def test_an_oom_kill_explains_one_death_and_not_a_later_one():
    counter = witness_module._OomCounter(7)
    counter.note(8, now=100)

    assert counter.kills_at(100.1, 1) == 1  # An exit by the code cannot be the kill.
    assert counter.kills_at(102, -signal.SIGKILL) == 1
    assert counter.kills_at(102.5, -signal.SIGKILL) == 1  # Either may be the victim.
    assert counter.kills_at(105, -signal.SIGKILL) == 0


@pytest.mark.parametrize(
    ("membership", "mount", "expected"),
    [
        ("0::/a/b\n", "/ /cg rw - cgroup2 cgroup2 rw", ("/cg/a/b", 2)),
        ("4:memory:/a\n0::/z\n", "/ /cg/memory rw - cgroup cgroup rw,memory", ("/cg/memory/a", 1)),
        ("4:memory:/docker/x\n", "/docker/x /cg rw - cgroup cgroup rw,memory", ("/cg", 1)),
        ("4:memory:/elsewhere\n", "/docker/x /cg rw - cgroup cgroup rw,memory", None),
        ("", "/ /cg rw - cgroup2 cgroup2 rw", None),
    ],
)
def test_a_process_is_placed_in_either_version_of_cgroups(membership, mount, expected):
    group = find_group("memory", membership, parse_mounts(f"30 20 0:26 {mount}\n"))

    assert (group and (group.path, group.version)) == (expected and (Path(expected[0]), expected[1]))


def test_the_limit_is_the_tightest_above(tmp_path):
    (tmp_path / "job/step").mkdir(parents=True)
    (tmp_path / "job/memory.max").write_text("1000\n")
    (tmp_path / "job/step/memory.max").write_text("max\n")
    (tmp_path / "job/step/memory.events").write_text("oom 5\noom_kill 2\noom_group_kill 0\n")
    group = MemoryCgroup(tmp_path / "job/step", tmp_path, 2)

    assert (group.limit(), group.oom_kills(), group.used()) == (1000, 2, None)
