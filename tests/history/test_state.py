"""Reading state: rows, ends, REFs and a task's own lines."""

import json
import shutil
import time
from pathlib import Path

import pytest

from raykeeper.history.archive import Archive
from raykeeper.raycompat.state.schemas import SCHEMAS
from tests.doubles.exports import JOB, TASK_FILE, job_event, task_id, task_line
from tests.doubles.sessions import NODE, OTHER_NODE, OTHER_WORKER, SESSION, WORKER, Session

LEASE = "00000000" + JOB + "f" * 48


def test_what_was_going_on_ends_with_its_run(session, record, find):
    session.start_node(head=True).start_worker()
    session.append(
        "events/event_JOBS.log",
        job_event("old") + job_event("old", "SUCCEEDED") + job_event("new", at=1_700_000_009),
    )
    session.append(TASK_FILE, task_line(1, "PENDING", "RUNNING") + task_line(2, "PENDING"))
    stepped = record().catch_up()
    view = find().view
    state = view.state()
    assert [job["status"] for job in state.rows("jobs").rows] == ["PENDING", "SUCCEEDED"]
    assert [task.state for task in state.task_briefs()] == ["PENDING_ARGS_AVAIL", "RUNNING"]

    session.append(TASK_FILE, task_line(2, "FINISHED"))
    stepped.stop()
    view.refresh()

    (job,) = state.get("jobs", "new")
    assert (job["status"], job["message"]) == ("FAILED", "Its cluster ended while this was still going.")
    assert [(task.state, task.error_type) for task in state.task_briefs()] == [
        ("FINISHED", None),
        ("FAILED", "RUN_ENDED"),
    ]
    assert [row["is_alive"] for row in state.rows("workers").rows] == [False]
    assert view.describe().outcomes == {"CUT_OFF": 1, "SUCCEEDED": 1}
    for kind in ("jobs", "nodes", "workers", "tasks"):
        assert list(state.rows(kind).rows[0]) == SCHEMAS[kind].columns


def test_a_silent_runs_job_says_so(session, record, find, monkeypatch):
    session.start_node().append("events/event_JOBS.log", job_event("j"))
    record().catch_up().kill()
    later = time.time() + 1000
    monkeypatch.setattr(time, "time", lambda: later)
    assert "went silent" in find().view.state().get("jobs", "j")[0]["message"]


def test_the_workers_of_a_dead_node_are_not_alive(session, record, find):
    session.start_node(head=True).start_worker()
    session.start_worker(OTHER_WORKER, OTHER_NODE, pid=101)
    removed = {
        "label": "RAY_NODE_REMOVED",
        "message": "x",
        "timestamp": 5,
        "custom_fields": {"node_id": OTHER_NODE},
    }
    session.append("events/event_GCS.log", f"[]\n{json.dumps(removed)}\n")
    record().catch_up()

    state = find().view.state()
    assert [row["worker_id"] for row in state.rows("workers", [("is_alive", "=", "true")]).rows] == [WORKER]
    assert [(event["timestamp"], event["label"]) for event in state.events()] == [(5.0, "RAY_NODE_REMOVED")]


@pytest.fixture
def worked(session, record):
    """Tasks 1 and 2 are quick, so Ray lost their start offsets. Task 3 has no offsets, and is retried."""
    name = session.start_node(head=True).start_worker(
        job=JOB, says=":task_name:work\none\ntwo\nmore\nlater\n"
    )
    start = (session.logs / name).read_text().index("one")
    session.append(
        TASK_FILE,
        task_line(1, "PENDING", "RUNNING", "FINISHED", offsets={"stdout_end": start + 4})
        + task_line(2, "PENDING", "RUNNING", "FINISHED", offsets={"stdout_end": start + 13})
        + task_line(3, "PENDING", "RUNNING", "FAILED", error="boom")
        + task_line(3, "PENDING", "FINISHED", attempt=1),
    )
    died = {"message": f"A worker died. Lease ID: {LEASE} Worker ID: {WORKER} ", "timestamp": 1}
    session.append("events/event_RAYLET.log", json.dumps(died) + "\n")
    record().stop()


def test_logs_of_a_task_are_its_slice_or_say_that_they_are_not(worked, cli):
    assert cli("logs", task_id(1)).stdout == b"one\n"
    assert cli("logs", task_id(2)[:6]).stdout == b"two\nmore\n"
    assert cli("logs", task_id(2), "--tail", 1).stdout == b"more\n"
    whole = cli("logs", task_id(3))
    assert b"one\ntwo\nmore\nlater" in whole.stdout
    assert "whole worker" in whole.stderr


def test_ls_filters_and_keeps_to_its_ref(worked, cli):
    def listed(*words):
        return [
            (row["id"], row.get("attempt_number")) for row in json.loads(cli("ls", *words, "--json").stdout)
        ]

    assert listed("tasks", "--filter", "state!=finished") == [(task_id(3), 0)]
    assert listed("tasks", "--filter", "error_message=boom") == [(task_id(3), 0)]
    assert listed("tasks", task_id(3)) == [(task_id(3), 1), (task_id(3), 0)]
    assert listed("workers", LEASE) == listed("workers", task_id(1)) == [(WORKER, None)]
    assert "newest 1 of 4" in cli("ls", "tasks", NODE, "--limit", 1).stderr
    assert "Cannot filter tasks by 'colour'" in cli("ls", "tasks", "--filter", "colour=red", status=2).stderr


def test_a_task_is_found_without_opening_every_node(tmp_path, record, find):
    for number in range(20):
        node = Session(tmp_path / str(number)).start_node(f"{number:056x}")
        node.append(TASK_FILE, task_line(number + 1, "PENDING"))
        record(node).stop()

    found = find(task_id(7))

    assert (found.kind, found.id) == ("task", task_id(7))
    assert len(found.view.opened(found.view.places)) == 1


@pytest.mark.parametrize("removed", ["runs", "catalog"])
def test_jobs_across_runs_need_only_summaries_and_survive_their_loss(tmp_path, store, record, removed):
    for number, name in enumerate(("first", "second")):
        node = Session(tmp_path / name, f"{SESSION}{number}").start_node()
        node.append("events/event_JOBS.log", job_event(name, at=100 + number) + job_event(name, "STOPPED"))
        record(node).stop()
    shutil.rmtree(Path(store.location, removed))

    jobs = Archive(store.inner).jobs("c")

    assert [(job["submission_id"], job["status"], job["run"]) for job in jobs] == [
        ("second", "STOPPED", f"{SESSION}1"),
        ("first", "STOPPED", f"{SESSION}0"),
    ]
    assert Archive(store.inner).jobs("other") == []
