"""What is made of a node's samples and its GPUs' events, with no cluster."""

import json
import math
import random
from dataclasses import replace

import pytest

from raykeeper.collect.usage.shortage import MEMORY, ShortageWatch
from raykeeper.diagnose.ends.exits import finding
from raykeeper.diagnose.usage import memory
from raykeeper.diagnose.usage.gpu_faults import GpuFault, faults_among, with_gpu_faults
from raykeeper.diagnose.usage.memory import course_of_memory, holders_of_gpu
from raykeeper.history.growth import growth_of
from raykeeper.records import gpus, witness
from raykeeper.records.gpus import GpuEvent
from raykeeper.records.witness import Consumer, GpuSample, GpuUser, HostSample, ProcessExit
from tests.doubles.sessions import SESSION, Session

_GIB = 1 << 30
_LIMIT = 100 * _GIB


@pytest.mark.parametrize(
    ("percent", "notice"),
    [
        (lambda t: 20 + t / 100, 280),
        (lambda t: 20 + t, 7),
        (lambda t: 20 + t // 10 * 2, 20),  # In steps.
        (lambda t: 20 + t / 20 + t % 7, 20),  # Under memory that comes and goes.
        (lambda t: min(80, 10 + 2 * t), None),
        (lambda t: min(80, 10 + t / 30), None),
        (lambda t: 93 - 80 * math.exp(-t / 40), None),
        (lambda t: 20 if t < 100 else 93, None),
        (lambda t: 60 + t % 25, None),
    ],
)
def test_a_warning_comes_once_and_only_for_what_runs_out(percent, notice):
    watch, noise, warned = ShortageWatch(MEMORY, "Memory"), random.Random(1), []
    for second in range(2500 if notice is None else 9000):
        used = int((percent(second) + noise.random() / 20) * _GIB)
        if used > 0.95 * _LIMIT:
            break
        if second % 10 == 0:
            watch.see_shares(second, {"Cache": used - 10 * _GIB, "Model": 10 * _GIB})
        if found := watch.see(second, used, _LIMIT):
            warned.append((second, watch.warning(found).grower))
    assert [grower for _, grower in warned] == ([] if notice is None else ["Cache"])
    assert all(notice <= second - when <= 330 for when, _ in warned)


@pytest.mark.parametrize(
    ("size", "kind", "then"),
    [
        (lambda t: 1 + t / 100, "steady", ""),
        (lambda t: min(t, 10) + t / 500, "steady", ""),  # After a start that is larger.
        (lambda t: 1 + min(t, 300) / 100, "uneven", "levelled off"),
        (lambda t: 1 + max(0, min(t, 970) - 720) / 10, "steady", ""),  # It stalls at the limit.
        (lambda t: 1 if t < 990 else 9, "jump", ""),
        (lambda t: 9 if 500 < t < 600 else 1, "jump", "fell"),
        (lambda t: 5 + t % 20 / 1000, "none", ""),
    ],
)
def test_how_a_size_grew(size, kind, then):
    growth = growth_of([(t, int(size(t) * _GIB)) for t in range(0, 991, 10)])
    assert (growth.kind, growth.then) == (kind, then)


def _samples(cache):
    def sample(time):
        consumers = (
            Consumer("Model", 1, 1, 40 * _GIB, 0),
            Consumer("Cache", 1, 2, int(cache(time) * _GIB), 0),
        )
        return HostSample(time, sum(one.memory for one in consumers), _LIMIT, consumers=consumers)

    return list(map(sample, range(1000, 1601, 30)))


@pytest.mark.parametrize(
    ("cache", "words"),
    [
        (lambda t: (t - 990) / 11, "Cache grew steadily from"),
        (lambda t: 55 if t == 1600 else 1, "Cache jumped from 1.0 GiB to 55.0 GiB"),
        (lambda t: 1, "Memory jumped: 2 s before, 41.0 GiB of 100.0 GiB was in use"),
    ],
)
def test_how_memory_ran_out(cache, words):
    assert course_of_memory(_samples(cache), 1602).startswith(words)
    assert course_of_memory(_samples(cache), 5000) is None


def test_a_process_that_was_never_seen_is_taken_to_have_met_the_fullest_gpu():
    cards = (
        GpuSample(0, 0, _GIB, 80 * _GIB),
        GpuSample(1, 0, 79 * _GIB, 80 * _GIB, "", (GpuUser(9, "", _GIB),)),
    )
    index, text = holders_of_gpu([HostSample(100, gpus=cards)], 101, 7, lambda user: f"pid {user.pid}")
    assert (index, text.partition(" had")[0], text[-15:]) == (
        1,
        "The fullest GPU there, 1,",
        " pid 9 1.0 GiB.",
    )


def _event(xid, time=100, index=1):
    return GpuEvent(time, gpus.XID, index, f"GPU-{index}", xid=xid, users=(GpuUser(100, "Learner", _GIB),))


def test_a_burst_is_one_fault_and_a_kill_is_none():
    events = [_event(45, 99), _event(31), _event(48, 101), _event(45, index=0), _event(13, 500)]
    assert [one.xid for one in faults_among(events)] == [48, 13]


@pytest.mark.parametrize(
    ("xid", "cause", "more", "expected"),
    [
        (79, "cuda-error", {"workers": ("w",)}, [("gpu-fault", "certain", "fatal")]),
        (31, "cuda-error", {"workers": ("w",)}, [("gpu-fault", "likely", "fatal")]),
        (79, "nccl-error", {"time": 700}, [("gpu-fault", "likely", "fatal")]),
        (79, "nccl-error", {"time": 50}, None),
        (79, "nccl-error", {"jobs": ("03",)}, None),
        (79, "user-exception", {"workers": ("w",)}, None),
    ],
)
def test_a_fault_takes_only_what_followed_from_it(xid, cause, more, expected):
    other = replace(
        finding(cause, "certain", "", ""), **{"time": 101, "jobs": ("02",), "outcome": "fatal"} | more
    )
    fault = GpuFault(_event(xid), "node", "host", ("rank 1",), ("w",), ("02",))
    found = with_gpu_faults([other], [fault], lambda _: True)
    apart = [(cause, "certain", "fatal"), ("gpu-fault", "certain", "unknown")]
    assert [(one.cause, one.certainty, one.outcome) for one in found] == (expected or apart)


def test_a_fault_of_an_idle_gpu_does_not_take_the_error_of_another():
    error = replace(
        finding("cuda-error", "certain", "task", "It failed."), time=102, node="node", workers=("w",)
    )
    idle = GpuFault(GpuEvent(99, gpus.XID, 0, xid=79), "node", "host", (), (), ())
    own = GpuFault(_event(31), "node", "host", ("rank 1",), ("w",), ("02",))
    assert with_gpu_faults([replace(error, outcome="fatal")], [idle, own], lambda _: True)[0].xid == 31


def test_earlier_faults_are_counted_across_runs(tmp_path, record, cli):
    for number, events in enumerate(
        ([_event(48), _event(79, 101)], [_event(79, 900, 0)], [_event(79, 1000)])
    ):
        recorder = record(Session(tmp_path / "ray", f"{SESSION}{number}").start_node()).catch_up()
        for event in events:
            recorder.recorder.notes.append(gpus.CHANNEL, gpus.EVENTS, event)
            recorder.recorder.planner.export_recorder.digest.see_gpu_event(event)
        recorder.stop()
    (found,) = json.loads(cli("why", f"{SESSION}2", "--json").stdout)["findings"]
    assert found["summary"].endswith("The archive has 1 earlier fault of this GPU.")


@pytest.mark.parametrize(
    ("error", "has_run_out", "expected"),
    [
        (
            "RuntimeError: DataLoader worker (pid 9) is killed by signal: Killed.",
            True,
            ("kernel-oom", "likely"),
        ),
        ("CalledProcessError: 'sort' died with <Signals.SIGKILL: 9>.", False, ("kernel-oom", "possible")),
        ("BrokenProcessPool: A process was terminated abruptly", False, ("user-exception", "certain")),
    ],
)
def test_a_killed_child_is_no_fault_of_the_code(error, has_run_out, expected):
    found = replace(finding("user-exception", "certain", "task", "It raised."), error=error)
    assert memory.is_of_a_killed_child(found)
    found = memory.as_killed_child(found, has_run_out)
    assert (found.cause, found.certainty) == expected


def test_what_a_stopping_raylet_kills_is_not_put_down_to_the_kernel(session, record, cli):
    recorder = record(session.start_node()).catch_up()
    notes = recorder.recorder.notes
    for sample in _samples(lambda t: 1):
        notes.append(witness.CHANNEL, witness.SAMPLES, sample)
    for exit in (ProcessExit(1000, 7, "worker", -9, cgroup_ooms=1), ProcessExit(1000.1, 8, "raylet", 0)):
        notes.append(witness.CHANNEL, witness.EXITS, exit)
    recorder.stop()
    assert cli("usage").stdout.count(b"The kernel killed") == cli("usage").stdout.count(b"some process") == 1


def test_samples_cost_a_bucket_no_request_of_their_own(store, session, record, cli):
    store.is_remote = True
    recorder = record(session.start_node()).catch_up()
    before = recorder.recorder._writer.flushes
    for sample in _samples(lambda t: (t - 990) / 20):
        recorder.recorder.notes.append(witness.CHANNEL, witness.SAMPLES, sample, can_wait=True)
        recorder.step()
    assert recorder.recorder._writer.flushes == before
    recorder.stop()
    assert b"Cache on " in (text := cli("usage").stdout)
    assert b"may leak: it grew steadily" in text
