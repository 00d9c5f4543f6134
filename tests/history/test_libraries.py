"""Serve, Data and Train, from the real logs of one job, against what its dashboard said."""

import json
import shutil

import pytest

from raykeeper.collect.state.serve_details import ServeRecorder
from raykeeper.raycompat.libraries import data, serve, train
from raykeeper.raycompat.libraries.entries import entries_in
from raykeeper.redact.masker import RecordMasker
from tests.samples.folders import LIBRARY_LOGS


def live(name):
    return json.loads((LIBRARY_LOGS / f"replies/{name}.json").read_text())


@pytest.fixture
def recorder(session, record):
    shutil.copytree(LIBRARY_LOGS, session.start_node(head=True).logs, dirs_exist_ok=True)
    return record().catch_up()


def cut(session, pattern, words):
    """As if the machine had lost power just before those words."""
    (path,) = session.logs.glob(pattern)
    text = path.read_text()
    path.write_text(text[: text.rindex("\n", 0, text.index(words)) + 1])


@pytest.mark.parametrize(
    ("kind", "column", "expected"),
    [
        ("applications", "application", [("shop", "DELETED")]),
        ("deployments", "deployment", [("shop:Model", "DELETED")]),
        ("replicas", "pid", [(600, "STOPPED"), (533, "STOPPED")]),
        ("datasets", "rows", [(0, "FAILED"), (500, "FINISHED")]),
        ("operators", "tasks", [(0, "FINISHED"), (0, "FAILED"), (0, "FINISHED"), (4, "FINISHED")]),
        ("train-runs", "name", [("exp1", "FINISHED")]),
        ("train-attempts", "number", [(2, "FINISHED"), (1, "ERRORED")]),
        ("train-workers", "rank", [(0, "FINISHED"), (1, "FINISHED"), (0, "ABORTED"), (1, "ERRORED")]),
    ],
)
def test_each_kind_is_listed(recorder, cli, kind, column, expected):
    recorder.stop()
    assert [(row[column], row["status"]) for row in json.loads(cli("ls", kind, "--json").stdout)] == expected
    assert cli("ls", kind).stdout.count(b"\n") == len(expected) + 1


@pytest.mark.parametrize(
    ("end", "decision", "expected"),
    [(None, "RETRY", "FINISHED"), (-1, "RAISE", "ERRORED"), (-1, "RETRY", "RESTARTING")],
)
def test_trains_status_is_known_without_its_state_tracking(end, decision, expected):
    (path,) = LIBRARY_LOGS.glob("train/*")
    text = path.read_text().replace("] RETRY", f"] {decision}")
    lines = [line for line in text.splitlines() if "[State Transition]" not in line]
    if end:
        del lines[max(at for at, line in enumerate(lines) if "Attempting to start" in line) :]
    rows = train.rows_of_controller("id", entries_in("\n".join(lines).encode(), 0))
    assert [row["status"] for row in rows["train_runs"]] == [expected]
    assert rows["train_attempts"][-1]["status"] == ("ERRORED" if end else "FINISHED")


def test_changes_and_errors_are_kept(recorder, find):
    state = find("last").view.state()
    (deployment,) = state.rows("deployments").rows
    changes = [change["status"] for change in deployment["changes"]]
    assert changes == ["UPDATING", "HEALTHY", "UNHEALTHY", "HEALTHY", "DELETING", "DELETED"]
    assert "crashed" in deployment["changes"][2]["message"]
    assert state.rows("datasets").rows[0]["message"].endswith("ValueError: bad row")
    assert state.rows("train_workers").rows[-1]["message"].endswith("RuntimeError: flaky")


def test_datasets_and_training_are_answered_as_live(recorder, find):
    rows = {
        kind: find("last").view.state().rows(kind).rows for kind in ("datasets", "operators", *train.KINDS)
    }

    def progress(reply):
        keys = ("dataset", "operator", "progress", "total", "total_rows")
        return [
            [[one.get(key) for key in keys] for one in (row, *row["operators"])] for row in reply["datasets"]
        ]

    def ranks(reply):
        (run,) = reply["train_runs"]
        workers = [
            [(one["world_rank"], one["pid"]) for one in attempt["workers"]] for attempt in run["attempts"]
        ]
        return run["id"], run["status"], [attempt["status"] for attempt in run["attempts"]], workers

    assert progress(data.datasets_reply(rows["datasets"], rows["operators"])) == progress(live("data"))
    assert ranks(train.runs_reply(rows)) == ranks(live("train"))


def test_what_the_end_cut_short_is_not_left_running(session, record, find):
    shutil.copytree(LIBRARY_LOGS, session.start_node(head=True).logs, dirs_exist_ok=True)
    cut(session, "serve/*", "Deleting app")
    cut(session, "train/*", "RUNNING -> SHUTTING_DOWN")
    cut(session, "ray-data/*Bj*", "Operator TaskPoolMapOperator")
    recorder = record().catch_up()
    ServeRecorder(recorder.recorder.notes, RecordMasker()).record(live("serve"))
    recorder.stop()

    state = find("last").view.state()
    last = {kind: state.rows(kind).rows[-1]["status"] for kind in ("applications", "datasets", "train_runs")}
    assert last == {"applications": "STOPPED", "datasets": "ABORTED", "train_runs": "ABORTED"}
    expected = json.loads(
        json.dumps(live("serve")).replace("hf_plantedsecret1234567890abcdefghij", "[secret]")
    )
    del expected["controller_health_metrics"]
    rows = {kind: state.rows(kind).rows for kind in serve.KINDS}
    assert serve.details_of(rows, state.document("serve"), "") == expected


def test_a_constructor_that_fails_fails_its_application():
    ids = "deployment='Model', app='shop'"
    messages = [
        "Deploying new version of Deployment(name='Model', app='shop') (initial target replicas: 1).",
        f"Starting Replica(id='a', {ids}).",
        f"Exception in Replica(id='a', {ids}), the replica will be stopped.\nOSError: no weights",
        f"Replica(id='a', {ids}) is stopped.",
        "Failed to update the deployments ['Model'].",
    ]
    lines = (json.dumps({"message": one, "timestamp_ns": 1798865256 * 10**9}) for one in messages)
    history = serve.ServeHistory()
    for entry in entries_in("\n".join(lines).encode(), 0):
        history.read(entry)
    application = history.rows["applications"]["shop"]
    assert (application["status"], application["message"][-10:]) == ("DEPLOY_FAILED", "no weights")
