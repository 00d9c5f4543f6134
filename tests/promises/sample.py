"""Small archives that released versions wrote, each beside an account of what it holds.

`python -m tests.promises.sample NAME` adds one. Never change or remove one that has been released.
"""

import hashlib
import json
import os
import shutil
import sys
import tempfile
import time
from pathlib import Path

import raykeeper
from raykeeper.archive.catalog import store_tombstone
from raykeeper.archive.compaction import compact_run
from raykeeper.archive.keys import RunKey
from raykeeper.archive.stores.directory import DirectoryStore
from raykeeper.history.record_streams import recorded_exits
from raykeeper.records.witness import CHANNEL, EXITS, ProcessExit
from tests.doubles.exports import TASK_FILE, job_event, task_line
from tests.doubles.recording import Clock, SteppedRecorder
from tests.doubles.sessions import OTHER_NODE, OTHER_WORKER, SESSION, Session, tree

SAMPLES = Path(__file__).parent / "archives"
COMPACTED, PRUNED = SESSION.replace("_42", "_41"), SESSION.replace("_42", "_40")
_LONG_AGO = 1_700_000_000


def copy_of(sample, target):
    """A checkout gives each file the present time, which would make an unsealed collector look alive."""
    shutil.copytree(sample, target)
    for path in Path(target).rglob("*"):
        os.utime(path, (_LONG_AGO, _LONG_AGO))
    return target


def account_of(location):
    archive = raykeeper.open_archive(location)
    account = {}
    for run in archive.runs():
        selection = archive.find(run.id)
        with tempfile.TemporaryDirectory() as target:
            exported = raykeeper.export(selection, target)
            files = {
                name: hashlib.sha256(data).hexdigest()[:16] for name, data in sorted(tree(target).items())
            }
        account[run.id] = {
            "files": files,
            "damage": list(exported.damage),
            "gaps": sorted([gap.reason, gap.file or ""] for gap in exported.gaps),
            "nodes": sorted([node.id, node.state, node.role] for node in selection.nodes()),
            "jobs": [[row["submission_id"], row["status"]] for row in selection.table("jobs").rows],
            "tasks": [[row["task_id"], row["state"]] for row in selection.table("tasks").rows],
            "exits": [
                [one.pid, one.status]
                for place in selection.directories()
                for one in recorded_exits(place).exits
            ],
        }
    return account


def _record_a_run(store, scratch, name):
    """Rotation, truncation, odd names, a restarted collector, records, and a node that went silent."""
    clock = Clock()
    head = Session(scratch / "head", name).start_node(head=True)
    output = head.start_worker(says="first\n")
    head.append("events/event_JOBS.log", job_event("train") + job_event("train", "FAILED"))
    head.append("job-driver-train.log", "ValueError: bad row 17\n")
    head.append(TASK_FILE, task_line(1, "PENDING", "RUNNING", "FINISHED"))
    head.append(os.fsdecode(b"odd/100% caf\xe9.bin"), bytes(range(256)) * 20_000)
    recorder = SteppedRecorder(store, head, clock, fan_in=4).catch_up()
    for number in range(6):
        head.append(output, f"line {number}\n")
        (head.logs / "debug_state.txt").write_text(f"state {number}")
        head.append("cut.log", f"{number}\n")
        recorder.step()
        if number == 2:
            head.rotate(output)
            (head.logs / "cut.log").write_bytes(b"")
    recorder.kill()
    head.append(output, "after the restart\n")
    recorder = SteppedRecorder(store, head, clock, facts={"command": "python train.py"}).catch_up()
    recorder.recorder.notes.append(CHANNEL, EXITS, ProcessExit(clock.now, 100, "worker", -11))
    recorder.stop()
    worker = Session(scratch / "worker", name).start_node(OTHER_NODE, "10.0.0.2", host="other")
    worker.start_worker(OTHER_WORKER, OTHER_NODE, "10.0.0.2", says="cut off in mid")
    SteppedRecorder(store, worker, clock, host="other").catch_up().kill()


def _add(name):
    with tempfile.TemporaryDirectory() as folder:
        scratch = Path(folder)
        store = DirectoryStore(scratch / "archive")
        _record_a_run(store, scratch, COMPACTED)
        for path in Path(store.location).rglob("*"):
            os.utime(path, (_LONG_AGO, _LONG_AGO))
        compact_run(store, RunKey("c", COMPACTED), time.time())
        _record_a_run(store, scratch, SESSION)
        store_tombstone(store, RunKey("c", PRUNED), time.time(), "age")
        shutil.copytree(store.location, SAMPLES / name)
        account = account_of(copy_of(SAMPLES / name, scratch / "copy"))
    (SAMPLES / f"{name}.json").write_text(json.dumps(account, indent=1) + "\n")


if __name__ == "__main__":
    _add(sys.argv[1])
