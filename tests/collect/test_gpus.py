"""The watch over GPUs and `doctor`'s checks, through the real binding and a stand-in for its library."""

import os
import subprocess
import sys

import pytest

from raykeeper.collect.record_buffer import RecordBuffer
from raykeeper.collect.usage import gpu_watch
from raykeeper.collect.usage.gpu_reader import has_driver
from raykeeper.doctor.host import gpus as checks
from raykeeper.records.witness import DRIVER, GpuUser
from tests.testbed.nvml import TOTAL, StandInGpus
from tests.testbed.waiting import wait_until

pytestmark = pytest.mark.system


@pytest.fixture
def gpus(tmp_path, monkeypatch):
    made = StandInGpus(tmp_path / "gpus")
    for name, value in made.environ.items():
        monkeypatch.setenv(name, value)
    return made


def test_use_xids_errors_a_lost_gpu_and_a_hang_are_all_seen(gpus, monkeypatch):
    monkeypatch.setattr(gpu_watch, "HUNG_AFTER", 4.0)
    gpus.set(1, use=97, used=50 * 10**9, reasons=0x41)
    gpus.hold(1, (os.getpid(), 40 * 10**9), (1, 10**10))
    gpus.raise_xid(1, 79)  # From before our time.
    notes, events = RecordBuffer("writer", lambda: None), []
    watch = gpu_watch.GpuWatch(notes, lambda: {os.getpid(): DRIVER}, events.append)
    try:
        _, sample = wait_until(lambda: watch.samples)
        users = (GpuUser(os.getpid(), "driver", 40 * 10**9), GpuUser(1, "", 10**10))
        assert (sample.use, sample.total, sample.throttled, sample.users) == (97, TOTAL, "heat", users)

        for _ in range(100):
            gpus.raise_xid(1, 48)
        wait_until(lambda: notes.urgent)
        assert (events[0].uuid, events[0].users) == ("GPU-stand-in-1", users)

        gpus.set(0, errors=2)
        gpus.set(1, is_lost=True)
        wait_until(lambda: len(events) == 3)
        gpus.set(0, errors=2, hangs=True)
        gpus.raise_xid(0, 119)
        wait_until(lambda: len(events) == 5)
    finally:
        watch.close()
    seen = {(one.kind, one.index, one.xid) for one in events}
    assert seen == {
        ("xid", 1, 48),
        ("ecc", 0, None),
        ("lost", 1, None),
        ("xid", 0, 119),
        ("hung", None, None),
    }
    assert watch.samples == ()


def test_a_gpu_that_is_lost_just_before_the_end_is_seen(gpus, monkeypatch):
    monkeypatch.setattr(gpu_watch, "_LAST_READING", 30)
    events = []
    watch = gpu_watch.GpuWatch(RecordBuffer("writer", lambda: None), dict, events.append)
    wait_until(lambda: watch.samples)
    gpus.set(1, is_lost=True)
    watch.close()
    assert [(one.kind, one.index) for one in events] == [("lost", 1)]


def test_doctor_tells_of_sick_and_held_gpus(gpus, monkeypatch):
    def statuses(**environ):
        return {one.check: one.status for one in checks.examine(environ)}

    assert has_driver() or statuses() == {}
    monkeypatch.setattr(checks, "has_driver", lambda: True)  # This process began without the library's path.
    assert statuses() == dict.fromkeys(checks.IDS, "pass")
    assert statuses(CUDA_VISIBLE_DEVICES="") == {"gpu-visible": "warn"}
    assert statuses(CUDA_VISIBLE_DEVICES="3")["gpu-visible"] == "warn"

    waits = ["ray::Trainer", "-c", "input()"]
    with subprocess.Popen(
        waits, executable=os.path.realpath(sys.executable), stdin=subprocess.PIPE
    ) as orphan:
        gpus.hold(0, (orphan.pid, 30 << 30))
        gpus.set(1, is_lost=True)
        _, health, held = checks.examine({})
        orphan.kill()
    assert (health.status, health.summary) == ("fail", "GPU 1 is lost to the driver.")
    assert f"pid {orphan.pid} (ray::Trainer) holds 30.0 GiB of GPU 0" in held.summary
    assert held.status == "warn"

    gpus.set(0, used=30 << 30)
    assert statuses()["gpu-held"] == "unknown"
    gpus.set(0, hangs=True)
    monkeypatch.setattr(checks, "_PATIENCE", 1)
    assert statuses() == dict.fromkeys(checks.IDS, "unknown")
