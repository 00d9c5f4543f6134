"""Ray's JSON logs read as its plain ones do. The samples are lines of Ray 2.61, from like runs."""

import json
import re
import shutil
from pathlib import Path

import pytest

from raykeeper.diagnose.text.passage import Passage
from raykeeper.diagnose.why import why_text
from raykeeper.raycompat.logs import failures
from raykeeper.raycompat.logs.json_logs import plain_text
from raykeeper.raycompat.logs.labels import describe_log, link_drivers, nodes_in
from raykeeper.raycompat.logs.line_stamps import last_stamp, stamp_of
from raykeeper.raycompat.process.daemons import describe_raylet
from raykeeper.raycompat.process.start_errors import start_error

SAMPLES = Path(__file__).parent / "samples"
# Of the head's raylet and the worker's.
PIDS = {"json": ["325", "523"], "plain": ["327", "528"]}
both = pytest.mark.parametrize("form", PIDS)


def labels(form, *patterns):
    paths = [path for pattern in patterns for path in sorted((SAMPLES / form).glob(pattern))]
    described = {path.name: describe_log(path.name, path.read_bytes()) for path in paths}
    return {name: ids | others for name, (ids, others) in described.items()}


def nodes(form):
    return nodes_in(labels(form, "raylet*", "gcs*", "runtime_env*").items())


def without_numbers(text):
    return re.sub(r"[0-9a-f]{32,}|\d+", "N", re.sub(r"0x\w+", "", text))


@pytest.mark.parametrize("name", ["raylet.out", "gcs_server.out", "job-driver-sub1.log", "crash.err"])
def test_a_record_becomes_the_line_that_ray_would_have_written(name):
    made, real = plain_text((SAMPLES / "json" / name).read_text()), (SAMPLES / "plain" / name).read_text()

    assert without_numbers(made) == without_numbers(real)


@both
def test_nodes_are_found(form):
    found = [(one["role"], one["host"], one["ip"], one["pid"], one.get("ray_version")) for one in nodes(form)]

    assert found == [
        ("head", "vm", "127.0.0.1", PIDS[form][0], "2.61.0"),
        ("worker", "vm", "127.0.0.1", PIDS[form][1], None),
    ]


def test_a_raylet_is_not_given_the_pid_of_anothers_agent():
    logs = labels("json", "raylet*", "runtime_env_agent.log")

    assert [node.get("pid") for node in nodes_in(logs.items())] == [None, None]


@both
def test_a_raylets_process_finds_its_log(form, tmp_path):
    shutil.copytree(SAMPLES / form, tmp_path / "logs")

    raylets = [describe_raylet(int(pid), [f"--session_dir={tmp_path}"]) for pid in PIDS[form]]

    assert [raylet.node_id for raylet in raylets] == [node["id"] for node in nodes(form)]
    assert raylets[1].log_tail() == (SAMPLES / form / "raylet.1.out").read_text()


@both
def test_a_worker_has_its_labels_and_a_drivers_output_its_job(form):
    (worker,) = labels(form, "python-core-worker*").values()

    assert set(worker) == {"worker", "node", "actor", "ip", "pid"}
    assert link_drivers(labels(form, "job-driver*", "python-core-driver*")) == {
        "job-driver-sub1.log": "03000000"
    }


def test_a_half_written_record_gives_no_wrong_label():
    data = (SAMPLES / "json/raylet.out").read_bytes()
    ids, others = describe_log("raylet.out", data)

    for end in range(len(data)):
        some_ids, some = describe_log("raylet.out", data[:end])
        assert (some_ids | some).items() <= (ids | others).items()


@both
def test_a_log_is_dated_by_its_last_line(form):
    data = (SAMPLES / form / "gcs_server.out").read_bytes()

    assert last_stamp(data, 0) == pytest.approx(stamp_of(data.splitlines()[-1]).seconds, abs=0.001, rel=0)


@both
def test_the_lines_of_a_failure_are_picked(form):
    gcs, crash = (
        (SAMPLES / form / name).read_bytes().splitlines() for name in ("gcs_server.out", "crash.err")
    )

    dead = [failures.node_in(line.decode()) for line in gcs if failures.NODE_DEATH_LINE.search(line)]

    assert dead == [nodes(form)[1]["id"]] * 2
    assert [bool(failures.NOTABLE_LINE.search(line)) for line in (gcs[0], *crash)] == [
        False,
        True,
        True,
        True,
    ]


def record(**fields):
    heading = {"asctime": "2026-01-02 03:04:05,250", "levelname": "ERROR", "message": "It failed"}
    return json.dumps(heading | {"filename": "main.py", "lineno": 8} | fields)


def test_a_logged_traceback_is_read_and_keeps_its_lines_number():
    traceback = "Traceback (most recent call last):\n  File \"/app/main.py\", line 7, in step\nKeyError: 'lr'"
    text = "first\n(step pid=7) " + record(process=7, job_id="01000000", exc_text=traceback)

    (found,) = why_text(text).findings

    assert "KeyError: 'lr' at /app/main.py:7" in found.summary
    assert {quote.line for quote in found.evidence} == {2}


def test_a_daemons_fatal_record_is_why_ray_did_not_start():
    fatal = record(levelname="C", component="raylet", message="Check failed: no port\n*** StackTrace")

    assert start_error("", fatal) == "Check failed: no port"


@pytest.mark.parametrize(
    "text", ['{"asctime":', '{"asctime": 1}', '{"asctime":' + "[" * 100_000, record()[:-9], '{"loss": 1}']
)
def test_what_is_no_record_stays(text):
    assert plain_text(text) == text


def test_a_record_can_always_be_printed():
    assert (
        Passage.of("", record(message="\ud800 \x1b[2J\x1b[31mred")).lines[0].shown.encode().endswith(b"? red")
    )
