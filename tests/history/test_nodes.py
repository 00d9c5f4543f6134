"""The state and last-seen time of each node, in a log directory that outlives it."""

import os
import time

import pytest

from raykeeper.archive.catalog import ReceivedSummary
from raykeeper.archive.keys import RunKey
from raykeeper.archive.records import Seal, SiteSummary, WriterRecord
from raykeeper.archive.stores.directory import DirectoryStore
from raykeeper.history.overview import describe_nodes, group_by_directory, node_deaths, summarised_jobs
from tests.doubles.sessions import NODE, OTHER_NODE


def heard(started, last, nodes, *, at=None, seal=None, site="s", dead=None):
    life = WriterRecord(
        writer=f"{site}{started}",
        site=site,
        started=started,
        time=last,
        beat=10,
        nodes=[{"id": name.rstrip("+")} | ({"ended": "yes"} if "+" in name else {}) for name in nodes],
        seal=seal and Seal(last, seal),
    )
    rows = [{"node_id": node, "state": "DEAD", "end_time_ms": t * 1000} for node, t in (dead or {}).items()]
    return ReceivedSummary(SiteSummary(life=life, last_write=last, tables={"dead_nodes": rows}), at or last)


def described(lives, now):
    places = group_by_directory(lives)
    nodes = [n for one in places for n in describe_nodes(RunKey("c", "r"), one, node_deaths(places), now)]
    return {node.id: (node.state, node.last_seen) for node in nodes}


def test_a_copied_archive_reads_as_the_original():
    drained, back = heard(10, 30, ["a"], at=900.002, seal="ended"), heard(50, 90, ["a+", "b"], at=900.001)
    assert described([drained, back], now=1000)["b"] == ("silent", 90)


def test_the_stores_clock_orders_writers_after_theirs_was_set_back():
    before, after = heard(500, 520, ["a"], seal="ended"), heard(10, 40, ["a+", "b"], at=560)
    assert described([before, after], now=565)["b"] == ("live", 560)


@pytest.mark.parametrize(
    ("lives", "expected"),
    [
        ([heard(1, 995, ["a"])], ("ended", 55)),  # Drained, or dead beside a live GCS.
        ([heard(1, 50, ["a"]), heard(70, 995, ["a"])], ("ended", 55)),  # Its machine came back.
        ([heard(1, 50, ["a"]), heard(70, 90, ["a"])], ("ended", 55)),  # And was lost again.
        ([heard(1, 50, ["a"])], ("silent", 50)),  # It never came back.
    ],
)
def test_a_node_that_ray_marked_dead_is_not_live(lives, expected):
    head = heard(1, 999, ["head"], site="h", dead={"a": 55})
    assert described([*lives, head], now=1000) == {"a": expected, "head": ("live", 999)}


def test_an_ended_node_was_last_seen_when_it_last_wrote(session, record, find):
    long_ago = int(time.time()) - 3600
    os.utime(session.start_node().logs / "raylet.out", (long_ago, long_ago))
    record().stop()
    session.append("raykeeper-events-box.log", "{}\n")
    session.append(
        f"python-core-driver-01000000{'f' * 48}_7.log",
        f"Initializing worker at address: 10.0.0.1:1 node_id={NODE}\n",
    )
    session.start_node(OTHER_NODE, life=".1", pid=11)
    record().stop()
    seen = {node.id: node.last_seen for node in find().nodes()}
    assert seen[NODE] == long_ago
    assert seen[OTHER_NODE] > long_ago + 3000
    assert [node.id for node in find().nodes()] == [OTHER_NODE, NODE]


@pytest.mark.parametrize(
    ("scans", "sees_all", "state"),
    [
        ([[10], [10]], True, "live"),
        ([[10], []], False, "ended"),
        ([[], []], True, "ended"),  # After a reboot.
        ([[], []], False, "live"),  # From a sidecar.
        ([[]], True, "live"),  # The scan may be older than the raylet.
        ([[], [], [10]], True, "live"),
    ],
)
def test_a_collector_records_that_a_raylet_is_gone(session, record, find, scans, sees_all, state):
    recording = record(session.start_node(pid=10)).catch_up()
    for scanned_at, pids in enumerate(scans):
        for _ in range(2):
            recording.recorder.node_list.see_raylets("box", pids, scanned_at, sees_all=sees_all)
    recording.step(times=15)
    assert [node.state for node in find().nodes()] == [state]


@pytest.mark.parametrize(("neighbour", "state"), [("box", "ended"), ("far", "live")])
def test_a_raylet_that_never_logged_its_host_ends_unless_hosts_share_the_directory(
    session, record, find, neighbour, state
):
    session.append("raylet.out", f"[2026-01-02 03:04:05,678 I 9 9] (raylet) Setting node ID node_id={NODE}\n")
    recording = record(session.start_node(OTHER_NODE, life=".1", pid=11, host=neighbour)).catch_up()
    for scanned_at in range(2):
        recording.recorder.node_list.see_raylets("box", [11], scanned_at, sees_all=True)
    recording.step(times=15)
    assert {node.id: node.state for node in find().nodes()} == {NODE: state, OTHER_NODE: "live"}


def test_a_gap_of_a_reused_directory_names_its_newest_node(session, record, find, monkeypatch):
    session.start_node().start_node(OTHER_NODE, life=".1", pid=11)
    record().catch_up().kill()
    later = time.time() + 3600
    monkeypatch.setattr(time, "time", lambda: later)
    assert [(gap.reason, gap.node) for gap in find().gaps()] == [("silent", OTHER_NODE)]


@pytest.mark.parametrize(("is_recorded", "jobs"), [(True, ["01"]), (False, ["02", "01"])])
def test_a_driver_that_only_a_workers_log_names_is_no_job_where_jobs_are_recorded(is_recorded, jobs):
    head, worker = heard(1, 99, ["head"], site="h"), heard(1, 99, ["a"])
    worker.summary.tables["jobs"] = [{"type": "DRIVER", "job_id": id} for id in ("01", "02")]
    record = {"type": "DRIVER", "job_id": "01", "status": "RUNNING", "entrypoint": "python a.py"}
    head.summary.tables["jobs"] = [record] * is_recorded

    assert [job.row["job_id"] for job in summarised_jobs(group_by_directory([head, worker]), 100)] == jobs


def test_a_run_counts_the_gap_that_a_full_disk_keeps_its_collector_from_telling(
    session, record, find, monkeypatch
):
    session.start_node()
    record().catch_up()
    assert find().view.describe().gaps == 0

    monkeypatch.setattr(DirectoryStore, "is_full", lambda _: True)

    assert ([gap.reason for gap in find().gaps()], find().view.describe().gaps) == (["full"], 1)
