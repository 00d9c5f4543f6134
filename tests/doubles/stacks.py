"""Recorded stacks, as a collector would have stored them."""

import time

from raykeeper.records import stacks
from raykeeper.records.stacks import CodeFrame, ProcessSample, StackSnapshot, ThreadSample
from raykeeper.records.state import STATE_CHANNEL

JOB = "02000000"
WAIT = CodeFrame("/usr/lib/python3.11/threading.py", 320, "wait")
RAY = CodeFrame("/venv/site-packages/ray/_private/worker.py", 1067, "main_loop")


def stack_at(line, file="/home/me/train.py", function="step"):
    return WAIT, CodeFrame(file, line, function), RAY


def snapshot(*own_stacks, title="Trainer.step", error=""):
    """A worker for each stack, from pid 100, which has slept on a lock for two minutes."""
    processes = (
        ProcessSample(
            100 + number,
            title=title,
            threads=() if error else (ThreadSample(number, "MainThread", True, 120, 120, True),),
            silent=120,
            error=error,
        )
        for number in range(len(own_stacks))
    )
    return StackSnapshot(time.time(), stacks.STALL, tuple(processes), own_stacks)


def record_stacks(session, record, *snapshots):
    """Of a job that was still running when its collector was stopped."""
    session.start_node(head=True).start_worker(job=JOB)
    stepped, began = record(), time.time() - 600
    job = {"job_id": JOB, "type": "DRIVER", "status": "RUNNING", "start_time": int(began * 1000)}
    stepped.recorder.notes.append(STATE_CHANNEL, "jobs", {"time": began, "row": job})
    for one in snapshots:
        stepped.recorder.notes.append(stacks.CHANNEL, stacks.SNAPSHOTS, one)
        stepped.catch_up()
    stepped.stop()
