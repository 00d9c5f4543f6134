"""Records from memory, from export files and from a dashboard."""

import json
import threading

import pytest

from raykeeper.archive.stores.location import ensure_archive
from raykeeper.collect.collector import Collector
from raykeeper.collect.logs.handover import HandoverPolicy
from raykeeper.collect.record_buffer import MOST_WAITING
from raykeeper.collect.settings import CollectorSettings, UpkeepPolicy
from raykeeper.collect.state.poll_schedule import PollSchedule
from raykeeper.importer.log_directory import import_log_dir
from raykeeper.raycompat.api.dashboard import RowStream
from raykeeper.raycompat.state.export_files import EXPORTS_LABEL, OWN_EXPORTS_MARKER
from tests.doubles.exports import JOB, TASK_FILE, spans_line, stored_bytes, task_id, task_line
from tests.doubles.sessions import NODE, WORKER
from tests.doubles.standing_node import StandingNode


def stored_records(selection, channel, name):
    (directory,) = selection.directories()
    generations = directory.reader.generations.get((channel, name), ())
    data = b"".join(chunk for one in generations for chunk in directory.reader.read(one))
    return [json.loads(line) for line in data.splitlines()]


def test_an_urgent_note_is_stored_before_the_interval_is_up(session, record, find):
    stepped = record(session.start_node()).catch_up()
    notes = stepped.recorder.notes
    notes.append("host", "exits", {"pid": 1, "name": "\udc80"})
    stepped.step(0.001)
    assert stored_records(find(), "host", "exits") == []

    notes.flush_soon()
    stepped.step(0.001)

    assert stored_records(find(), "host", "exits") == [{"pid": 1, "name": "?"}]


def test_notes_past_the_bound_are_dropped_with_one_gap(session, record, find):
    stepped = record(session.start_node()).catch_up()
    taken = [stepped.recorder.notes.append("host", "big", "x" * (MOST_WAITING // 3)) for _ in range(4)]
    stepped.stop()

    assert taken == [True, True, False, False]
    assert len(stored_records(find(), "host", "big")) == 2
    assert [gap.reason for gap in find().view.state().gaps()] == ["dropped"]


@pytest.mark.parametrize("how", ["collect", "import"])
@pytest.mark.parametrize(
    ("head", "marked", "kept"), [(True, True, False), (False, False, False), (True, False, True)]
)
def test_export_files_are_kept_in_clear_only_if_they_are_surely_the_users(
    store, session, record, find, how, head, marked, kept
):
    session.start_node(head=head).append(TASK_FILE, task_line(1, "PENDING", "FINISHED", env={"A": "hunter2"}))
    if marked:
        session.append(OWN_EXPORTS_MARKER, "")

    if how == "collect":
        record().stop()
    else:
        ensure_archive(store)
        import_log_dir(store, "c", session.logs)

    assert (b"hunter2" in stored_bytes(store.location)) is kept
    assert [row["state"] for row in find().view.state().rows("tasks").rows] == ["FINISHED"]
    assert find().gaps() == []


def test_a_tasks_error_has_no_colours_as_in_rays_api(session, record, find):
    error = "\x1b[36mray::work()\x1b[39m failed"
    session.start_node().append(TASK_FILE, task_line(1, "PENDING", "FAILED", error=error))
    record().stop()

    assert [row["error_message"] for row in find().view.state().rows("tasks").rows] == ["ray::work() failed"]


def test_an_export_file_is_recorded_once_through_half_lines_restarts_and_imports(
    store, session, record, find
):
    second = task_line(2, "PENDING", "FINISHED")
    session.start_node().append(TASK_FILE, task_line(1, "PENDING", "FINISHED") + second[:50])
    record().catch_up().kill()
    path = session.append(TASK_FILE, second[50:] + "not JSON\n")
    path.rename(path.with_suffix(".1.log"))
    record().stop()

    assert import_log_dir(store, "c", session.logs).new_bytes == 0
    stored = stored_bytes(store.location)
    assert [stored.count(task_id(number).encode()) for number in (1, 2)] == [1, 1]
    assert [gap.reason for gap in find().gaps()] == ["unparsed"]


class Cluster:
    """Stands in for a dashboard, and surveys itself."""

    def __init__(self, stepped):
        self.tables = {"jobs": [{"job_id": JOB, "type": "DRIVER", "status": "RUNNING"}], "tasks": []}
        self.asked, self.cap, self._stepped = [], 10_000, stepped
        recorder = stepped.recorder
        self._schedule = PollSchedule(
            recorder.notes, recorder.planner.export_recorder, lambda: stepped.clock.now
        )

    def rows(self, kind, **equal):
        self.asked.append((kind, *equal.values()))
        rows = [
            row
            for row in self.tables.get(kind, ())
            if all((row[k] == v.lstrip("!")) != v.startswith("!") for k, v in equal.items())
        ]
        page = rows[: self.cap]
        return RowStream(
            iter([json.dumps({"total": len(rows), "num_after_truncation": len(page), "result": page})])
        )

    def document(self, name):
        return {"asked": len(self.asked)}

    def has_tasks(self, *states):
        self.tables["tasks"] = [
            {"task_id": task_id(number), "attempt_number": 0, "job_id": JOB, "state": state}
            for number, state in enumerate(states)
        ]
        return self

    def survey(self, rounds=1, *, stirred=True, last=False):
        for _ in range(rounds):
            for question in self._schedule.questions(stirred=stirred, last=last):
                question(self)
            self._stepped.step(2)
        return self


@pytest.fixture
def cluster(session, record):
    return Cluster(record(session.start_node(head=True)).catch_up())


def test_only_changes_are_stored_and_of_a_document_the_latest_counts(cluster, find):
    cluster.survey(5).tables["jobs"][0]["status"] = "SUCCEEDED"
    cluster.survey(5).survey(last=True)

    assert [one["row"]["status"] for one in stored_records(find(), "state", "jobs")] == [
        "RUNNING",
        "SUCCEEDED",
    ]
    assert find().view.state().document("cluster_status")["asked"] >= len(cluster.asked) - 1
    assert find().run.outcomes == {"SUCCEEDED": 1}


def test_a_quiet_cluster_is_left_alone(cluster):
    cluster.tables["jobs"] = []
    cluster.survey().asked.clear()
    assert cluster.survey(14, stirred=False).asked == []
    assert ("jobs",) in cluster.survey(stirred=False).asked


def test_a_task_that_stops_running_has_finished_unless_it_failed(cluster, find):
    cluster.has_tasks("RUNNING", "RUNNING", "RUNNING").survey()
    cluster.has_tasks("FINISHED", "FAILED", "RUNNING").survey()

    state = find().view.state()
    assert [state.get("tasks", task_id(n))[0]["state"] for n in range(3)] == ["FINISHED", "FAILED", "RUNNING"]
    assert ("tasks",) not in cluster.asked


def test_a_failure_beyond_the_cap_is_recorded_and_so_is_the_truncation(cluster, find):
    cluster.cap = 5
    cluster.has_tasks(*["FINISHED"] * 9, "FAILED").survey(4)

    state = find().view.state()
    assert [row["task_id"] for row in state.rows("tasks", [("state", "=", "FAILED")]).rows] == [task_id(9)]
    assert [gap.reason for gap in state.gaps()] == ["truncated"]


def test_tasks_that_a_long_list_showed_as_pending_do_not_stay_so(cluster, find):
    cluster.has_tasks(*["PENDING_NODE_ASSIGNMENT"] * 3000).survey(3)
    assert len(find().view.state().task_briefs()) == 3000
    cluster.has_tasks("FAILED", *["FINISHED"] * 2999).survey(2)

    states = [task.state for task in find().view.state().task_briefs()]
    assert (states.count("FAILED"), states.count("FINISHED")) == (1, 2999)


def test_a_flood_of_tasks_is_not_listed_and_leaves_none_running(cluster, find):
    cluster.has_tasks(*["RUNNING"] * 300).survey()
    cluster.has_tasks(*["FINISHED"] * 300).survey(20)

    state = find().view.state()
    assert {task.state for task in state.task_briefs()} == {"FINISHED"}
    assert not {("tasks",), ("tasks", JOB)} & set(cluster.asked)
    assert [gap.reason for gap in state.gaps()] == ["sampled"]


def our_head(session, record):
    session.start_node(head=True).append(OWN_EXPORTS_MARKER, "")
    session.append(TASK_FILE, task_line(0, "PENDING", "FINISHED"))
    return Cluster(record(session).catch_up())


@pytest.mark.parametrize(
    ("driver", "labels", "is_polled"),
    [(7, {EXPORTS_LABEL: "on"}, False), (8, {EXPORTS_LABEL: "on"}, True), (7, {}, True)],
    ids=["all write export files", "a driver from a shell", "a plain node"],
)
def test_tasks_are_polled_where_our_export_files_cannot_hold_them_all(
    session, record, find, driver, labels, is_polled
):
    cluster = our_head(session, record)
    cluster.tables["jobs"][0]["driver_info"] = {"pid": str(driver)}
    cluster.tables["nodes"] = [{"node_id": NODE, "state": "ALIVE", "labels": labels}]
    cluster.survey(4).has_tasks("FINISHED", "RUNNING").survey()

    assert bool(find().view.state().get("tasks", task_id(1))) is is_polled


def test_a_task_ends_as_its_worker_saw_it_unless_its_owner_tells(session, record, find):
    lines = [spans_line(1), spans_line(2, raised="ValueError: x"), spans_line(3), task_line(4, "RUNNING")]
    session.start_node().append(TASK_FILE, "".join([*lines, task_line(3, "PENDING", "FAILED", error="lost")]))
    record().stop()

    rows = [find().view.state().get("tasks", task_id(number))[0] for number in (1, 2, 3, 4)]
    assert [(row["state"], row["error_type"]) for row in rows] == [
        ("FINISHED", None),
        ("FAILED", "TASK_EXECUTION_EXCEPTION"),
        ("FAILED", "TASK_EXECUTION_EXCEPTION"),
        ("FAILED", "RUN_ENDED"),
    ]
    assert [row["error_message"] for row in rows[:3]] == [None, "ValueError: x", "lost"]
    assert (rows[0]["name"], rows[0]["worker_id"], rows[0]["end_time_ms"]) == ("work", WORKER, 2000)
    state = find().view.state()
    state.rows("tasks")
    assert any(gap.detail.startswith("Only workers have told of 2 tasks") for gap in state.gaps())


@pytest.mark.parametrize(
    ("marked", "owns_nodes", "end", "is_emptied"),
    [
        (True, True, "", True),
        (False, True, "", False),
        (True, False, "", False),
        (True, True, "half a li", False),
        (True, True, "not JSON\n", False),
    ],
)
def test_only_our_own_export_files_are_emptied_and_only_once_archived(
    store, session, find, marked, owns_nodes, end, is_emptied
):
    path = session.start_node(head=True).append(TASK_FILE, task_line(1, "PENDING", "FINISHED") + end)
    if marked:
        session.append(OWN_EXPORTS_MARKER, "")
    stop = threading.Event()
    stop.set()
    settings = CollectorSettings("c", (session.temp_dir,), find_processes=False, owns_nodes=owns_nodes)

    assert Collector(store, settings, print).run(stop).unsaved == ()

    assert (path.read_bytes() == b"") is is_emptied
    assert [row["state"] for row in find().view.state().rows("tasks").rows] == ["FINISHED"]


@pytest.mark.parametrize("ours", [True, False])
def test_an_unparsable_export_file_is_kept_only_if_it_is_the_users_and_its_gap_says_so(
    store, session, record, find, ours
):
    session.start_node(head=True).append(TASK_FILE, '{"env_vars": {"A": "hunter2"}, broken\n')
    if ours:
        session.append(OWN_EXPORTS_MARKER, "")
    record().stop()

    (gap,) = find().gaps()
    assert (b"hunter2" in stored_bytes(store.location)) is not ours
    assert ("left out" in gap.detail, "are stored" in gap.detail) == (ours, not ours)


def test_a_node_whose_resources_come_in_another_order_has_not_changed(session, record, find):
    cluster = Cluster(record(session.start_node(head=True)).catch_up())
    for resources in ({"CPU": 1, "GPU": 2}, {"GPU": 2, "CPU": 1}):
        cluster.tables["nodes"] = [{"node_id": NODE, "state": "ALIVE", "resources_total": resources}]
        cluster.survey(40)
    assert cluster.asked.count(("nodes",)) > 1
    assert len(stored_records(find(), "state", "nodes")) == 1


def test_what_goes_on_is_recorded_again_after_a_handover(session, record, find):
    cluster = Cluster(record(session.start_node(head=True), handovers=HandoverPolicy(seconds=100)).catch_up())
    cluster.tables["actors"] = [{"actor_id": "a", "state": "ALIVE"}, {"actor_id": "b", "state": "DEAD"}]
    cluster.survey(70)
    assert [one["row"]["actor_id"] for one in stored_records(find(), "state", "actors")] == ["a", "b", "a"]


@pytest.mark.parametrize("is_asked_first", [False, True])
def test_a_restart_does_not_record_again_what_has_expired(tmp_path, is_asked_first):
    with StandingNode(tmp_path, UpkeepPolicy(expire_after=2000)) as node:
        began = node.clock.now
        for _ in range(10):
            node.run_workers(1)
            node.wait(400)
        node.kill()
        cluster = Cluster(node.start().stepped)
        cluster.tables["workers"] = [
            {"worker_id": name, "is_alive": False, "end_time_ms": int(1000 * ended)}
            for name, ended in (("old", began), ("new", node.clock.now))
        ]
        cluster.has_tasks("FAILED", "FAILED")
        for task, ended in zip(cluster.tables["tasks"], (began, node.clock.now), strict=True):
            task |= {"end_time_ms": 1000 * ended, "events": [{"state": "FAILED", "created_ms": 1000 * ended}]}
        if not is_asked_first:
            node.wait(5)
        cluster.survey(5)
        assert [one["row"]["worker_id"] for one in stored_records(node.find(), "state", "workers")] == ["new"]
        assert {one["task_id"] for one in stored_records(node.find(), "state", "tasks")} == {task_id(1)}
