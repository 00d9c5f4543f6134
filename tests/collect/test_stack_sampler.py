"""The sampler, on real processes and py-spy, with no Ray."""

import json
import subprocess
import sys

import msgspec
import pytest

from raykeeper.archive.keys import MARKER, RunKey
from raykeeper.archive.stack_requests import ask_for_stacks
from raykeeper.archive.stores.location import open_store
from raykeeper.collect.settings import CollectorSettings
from raykeeper.collect.stacks.sampler import StackSampler
from raykeeper.collect.stacks.stillness import ProcessReading, follow
from raykeeper.host import processes
from raykeeper.host.stacks import ThreadReading
from raykeeper.records.stacks import SNAPSHOTS
from tests.testbed.waiting import wait_until

_PROGRAM = """\
import sys, threading
def blocked(password="hunter2"):
    threading.Event().wait()
threading.Thread(target=blocked, name="loader", daemon=True).start()
print("ready", flush=True)
sys.stdin.readline()
sys.stdin.readline()
"""
_RUN = RunKey("cluster", "run")


class _Notes:
    def __init__(self):
        self.snapshots = []

    def append(self, channel, name, record):
        assert name == SNAPSHOTS
        self.snapshots.append(record)

    def replace(self, channel, name, record):
        pass

    def flush_soon(self):
        pass

    def wait_for(self, reason):
        return wait_until(lambda: next((one for one in self.snapshots if one.reason == reason), None))


@pytest.fixture
def driver(tmp_path):
    (tmp_path / "job.py").write_text(_PROGRAM)
    command = [sys.executable, tmp_path / "job.py", "--key=hunter2"]
    with subprocess.Popen(command, stdin=subprocess.PIPE, stdout=subprocess.PIPE) as process:
        process.stdout.readline()
        yield process
        process.kill()


@pytest.fixture
def sampling(request, driver, tmp_path):
    store, notes, stalls = open_store(tmp_path / "archive"), _Notes(), []
    store.put(MARKER, b"{}")
    settings = CollectorSettings(
        "c",
        (),
        environ={"RAYKEEPER_STALL_SECONDS": request.param},
        on_stall=lambda *told: stalls.append(told),
    )
    members = {processes.observe(driver.pid): True}
    sampler = StackSampler(store, _RUN, notes, lambda: members, settings)
    yield store, notes, stalls
    sampler.close()


@pytest.mark.parametrize("sampling", ["1"], indirect=True)
def test_a_stall_is_stored_and_told_and_so_is_the_next_move(driver, sampling):
    _, notes, stalls = sampling

    snapshot = notes.wait_for("stall")

    threads = {thread.name: thread for thread in snapshot.processes[0].threads}
    assert (threads["loader"].on_lock, threads["MainThread"].on_lock) == (True, False)
    assert threads["loader"].asleep > 0
    assert [frame.line for frame in snapshot.stacks[threads["loader"].stack] if "job.py" in frame.file] == [3]
    assert "hunter2" not in json.dumps(msgspec.to_builtins(snapshot))
    wait_until(lambda: stalls)
    driver.stdin.write(b"\n")
    driver.stdin.flush()
    moved = notes.wait_for("moved")
    assert [moved.stacks[one.stack][0].line for one in moved.processes[0].threads if one.is_main] == [7]


@pytest.mark.parametrize("sampling", ["0"], indirect=True)
def test_a_request_is_answered_even_with_sampling_off(driver, sampling):
    store, notes, stalls = sampling

    request = ask_for_stacks(store, _RUN, "asked")

    assert notes.wait_for("asked").request == request
    assert (len(notes.snapshots), stalls) == (1, [])
    assert not processes.observe(driver.pid).stopped


def test_a_driver_that_cannot_be_read_stands_still_while_it_uses_no_cpu():
    track, stalled = None, []
    for now, cpu_seconds in ((0, 5.0), (30, 5.3), (60, 5.6), (90, 20.0), (120, 20.3)):
        track = follow(track, ProcessReading(now, 1, True, "", cpu_seconds=cpu_seconds, error="Denied."))
        stalled.append(bool(track.still_for(60)))
    assert stalled == [False, False, True, False, False]


@pytest.mark.parametrize(("turns", "is_still"), [((5, 5, 5), True), ((5, 9, 14), False)])
def test_a_consumer_that_is_fed_moves_although_it_is_always_met_at_its_queue(turns, is_still):
    track = None
    for now, count in zip((0, 30, 60), turns, strict=True):
        thread = ThreadReading(1, "", True, (("/work/a.py", 3, "f"),), count, 0.0, on_lock=True)
        track = follow(track, ProcessReading(now, 1, False, "train", (thread,)))
    assert bool(track.still_for(60)) is is_still
