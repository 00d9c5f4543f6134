"""A driver's end, where only its raylet's log tells of it."""

import base64
import json
import os

import pytest
from msgspec.structs import replace

from raykeeper.collect.state.digest import StateDigest
from raykeeper.history.state import reader
from raykeeper.raycompat.logs.departures import DriverDepartures
from raykeeper.raycompat.logs.line_stamps import current_utc_offset
from tests.doubles.exports import job_event
from tests.doubles.sessions import NODE

MINUTE = 1_767_323_100  # 2026-01-02 03:05 in UTC.
EAST = 2 * 3600
FIRST, SECOND = "01000000", "02000000"
SIGTERM = "received SIGTERM. Existing local drain request = None"


def line(second, text):
    return f"[2026-01-02 03:05:{second:02},000 I 10 10] (raylet) main.cc:1: {text}\n"


def left(second, job=FIRST):
    return line(second, f"Driver (pid=7) is disconnected. worker_id={job}{'f' * 48} job_id={job}")


AS_JSON = json.dumps(
    {"asctime": "2026-01-02 03:05:10,000", "levelname": "I", "message": "Driver (pid=7) is disconnected."}
    | {"component": "raylet", "filename": "node_manager.cc", "lineno": 1, "job_id": FIRST}
)


@pytest.mark.parametrize(
    ("lines", "has_left"),
    [
        ([left(10), line(11, SIGTERM)], True),
        ([line(10, f"Driver (pid=7) is disconnected. job_id: {FIRST}")], True),
        ([AS_JSON + "\n"], True),
        ([line(9, "A worker said: received SIGTERM"), left(10)], True),
        ([left(10), line(50, "Failed to connect to GCS within 30 seconds.")], True),
        ([left(10), line(11, "Failed to connect to GCS within 30 seconds.")], False),
        ([line(9, SIGTERM), left(10)], False),
        ([line(9, "Raylet received SIGTERM, shutting down..."), left(10)], False),
        ([line(9, "Raylet graceful shutdown triggered with death info: x"), left(10)], False),
    ],
)
@pytest.mark.parametrize("order", [1, -1])
def test_only_a_driver_that_left_a_working_node_has_ended(lines, has_left, order):
    found = DriverDepartures()
    found.read("raylet.1.out", line(5, SIGTERM).encode(), lambda: 0)
    for text in lines[::order]:
        found.read("raylet.out", text.encode(), lambda: 0)
    assert found.rows() == [{"job_id": FIRST, "end_time": (MINUTE + 10) * 1000}] * has_left


@pytest.mark.parametrize(("zone", "expected"), [(0, 0), (3600, 3600), (5 * 3600, 0), (400, 0)])
def test_a_files_time_overrules_the_agent_only_for_summer_time(zone, expected):
    agent = f"2026-01-02 03:05:00,000 INFO Monitor events logs modified after {MINUTE - 1800}\n"
    assert current_utc_offset(agent.encode(), left(0).encode(), MINUTE - zone) == expected


@pytest.fixture
def two_drivers(session):
    """The first leaves, long before the log ends. The second is stopped with its node."""
    session.start_node(head=True)
    for job in (FIRST, SECOND):
        session.append(
            f"python-core-driver-{job}{'f' * 48}_7.log",
            line(0, f"Initializing worker at address: 10.0.0.1:1 node_id={NODE}"),
        )
    log = session.append("raylet.out", left(10) + "x\n" * 5000 + line(20, SIGTERM) + left(21, SECOND))
    os.utime(log, (MINUTE + 21 - EAST,) * 2)


def assert_that_only_the_first_ended(view, status="FAILED"):
    for jobs in (view.jobs(), view.state().rows("jobs").rows):
        second, first = jobs
        assert (first["status"], first["end_time"]) == ("SUCCEEDED", (MINUTE + 10 - EAST) * 1000)
        assert (second["status"], second["error_type"]) == (status, "RUN_ENDED")
    assert view.describe().outcomes == {"SUCCEEDED": 1, "CUT_OFF": 1}


@pytest.mark.parametrize("imported", [False, True])
def test_summaries_tell_who_left(two_drivers, session, record, cli, find, monkeypatch, imported):
    if imported:
        cli("import", session.temp_dir)
    else:
        record().stop()
    monkeypatch.setattr(reader, "_from_logs", pytest.fail)
    assert_that_only_the_first_ended(find().view, "STOPPED" if imported else "FAILED")


@pytest.mark.parametrize("imported", [False, True])
def test_the_dashboards_own_driver_is_no_job(session, record, cli, find, imported):
    session.start_node(head=True)
    connected = "2026-01-02 03:05:00,979\tINFO worker.py:2016 -- Connected to Ray cluster.\n"
    session.append("dashboard_ServeHead.log", connected)
    for job, second in ((FIRST, 1), (SECOND, 9)):
        session.append(f"python-core-driver-{job}{'f' * 48}_{second}.log", line(second, "x"))
    if imported:
        cli("import", session.temp_dir)
    else:
        record().stop()

    view = find().view
    for jobs in (view.jobs(), view.state().rows("jobs").rows):
        assert [job["job_id"] for job in jobs] == [SECOND]


def test_a_driver_ends_while_its_node_lives(session, record, find):
    session.start_node(head=True).append(f"python-core-driver-{FIRST}{'f' * 48}_7.log", line(0, "x"))
    stepped = record().catch_up()
    for half, status in ((left(10)[:70], "RUNNING"), (left(10)[70:], "SUCCEEDED")):
        session.append("raylet.out", half)
        stepped.step(times=10)
        assert find().view.describe().outcomes == {status: 1}


def test_a_submission_does_not_succeed_because_its_driver_left(session, record, find):
    session.start_node(head=True).append("events/event_JOBS.log", job_event("train"))
    connected = "2026-01-02 03:05:00,000\tINFO worker.py:1 -- Connected to Ray cluster\n"
    session.append("job-driver-train.log", connected)
    session.append(f"python-core-driver-{FIRST}{'f' * 48}_7.log", line(1, "x"))
    session.append("raylet.out", left(10))
    record().stop()
    assert find().view.describe().outcomes == {"CUT_OFF": 1}


def summarise_only(monkeypatch, jobs):
    """As a collector that kept no table of departures."""
    monkeypatch.setattr(StateDigest, "add_to", lambda _, summary, __: replace(summary, tables={"jobs": jobs}))


def test_an_earlier_archive_is_judged_by_its_raylets_log(two_drivers, record, find, monkeypatch):
    summarise_only(monkeypatch, [{"type": "DRIVER", "job_id": job} for job in (FIRST, SECOND)])
    record().stop()
    assert_that_only_the_first_ended(find().view)


def test_an_end_that_an_earlier_summary_lacks_is_taken_from_events(session, record, find, monkeypatch):
    summarise_only(monkeypatch, [{"type": "SUBMISSION", "submission_id": "train", "status": "PENDING"}])
    session.start_node(head=True).append("events/event_JOBS.log", job_event("train", "FAILED"))
    record().stop()
    assert find().view.describe().outcomes == {"FAILED": 1}


@pytest.mark.parametrize(
    ("job_ended", "lines", "status"),
    [
        (30, "", "FAILED"),
        (31, "", "FAILED"),
        (None, "", "FAILED"),
        (29, "", "SUCCEEDED"),
        (30, left(10), "SUCCEEDED"),
    ],
)
def test_a_driver_that_went_with_its_node_has_not_succeeded(session, record, find, job_ended, lines, status):
    session.start_node(head=True).append("raylet.out", lines)
    session.append(
        f"python-core-driver-{FIRST}{'f' * 48}_7.log",
        line(0, f"Initializing worker at address: 10.0.0.1:1 node_id={NODE}"),
    )
    job = {"job_id": "AQAAAA==", "is_dead": bool(job_ended), "start_time": 1}
    node = {"node_id": base64.b64encode(bytes.fromhex(NODE)).decode(), "state": "DEAD"}
    exports = {
        "DRIVER_JOB": job | {"end_time": (MINUTE + job_ended) * 1000 if job_ended else 0},
        "NODE": node | {"end_time_ms": (MINUTE + 30) * 1000},
    }
    for kind, data in exports.items():
        event = {"event_id": kind, "source_type": f"EXPORT_{kind}", "timestamp": MINUTE, "event_data": data}
        session.append(f"export_events/event_EXPORT_{kind}.log", json.dumps(event) + "\n")
    record().catch_up().step(times=10)

    view = find().view
    for (row,) in (view.jobs(), view.state().rows("jobs").rows):
        assert (row["status"], "node died" in (row["message"] or "")) == (status, status == "FAILED")
