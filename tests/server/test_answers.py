"""Ray's API over runs that were imported or are being recorded. No Ray runs here."""

import asyncio
import http.client
import json
import os
import re
import subprocess
import sys
from types import SimpleNamespace

import pytest
from aiohttp.test_utils import TestClient, TestServer

from raykeeper.raycompat.api.front_end import find_front_end, status_for_front_end
from raykeeper.raycompat.api.log_api import LogFramer, list_files
from raykeeper.raycompat.api.state_summaries import summarise_lineage
from raykeeper.server.access import AccessPolicy
from raykeeper.server.api.run_lookup import RECENT_RUNS
from raykeeper.server.async_archive import AsyncArchive
from raykeeper.server.listener import is_this_machine
from raykeeper.server.standalone import create_app
from tests.doubles.sessions import NODE, OTHER_NODE, SESSION, WORKER
from tests.server.serving import BEARER, add_run, session_name, write_job
from tests.testbed.waiting import wait_until

LOG = f"/api/v0/logs/file?node_id={NODE}&filename="
_LOSS = (
    f"Task ID: {'0' * 40}02000000 Worker ID: {WORKER} Node ID: {NODE} "
    "Worker IP address: 10.0.0.1 Worker port: 1 Worker PID: 7"
)
WORKER_DIED = json.dumps({"message": _LOSS, "timestamp": 1_700_000_000}) + "\n"
AWKWARD = 'é "quoted" \\ \x1b[31mred\x1b[0m 🙂\n' * 40_000


def test_the_root_spans_runs_and_the_newest_job_of_a_name_wins(serve, store, tmp_path):
    old = add_run(store, tmp_path, "c", 1, {"same": "old\n", "only-old": "x\n"})
    add_run(store, tmp_path, "d", 2, {"same": "new\n"}, OTHER_NODE)
    server = serve()

    listed = {
        (job["submission_id"], job["metadata"]["raykeeper.run"]) for job in server.get("/api/jobs/").json
    }
    first, second = f"c/{session_name(1)}", f"d/{session_name(2)}"
    assert listed == {("same", first), ("only-old", first), ("same", second)}
    assert server.get("/api/jobs/same/logs").json == {"logs": "new\n"}
    assert server.get(f"{old}/api/jobs/same/logs").json == {"logs": "old\n"}
    assert server.get(f"{LOG}job-driver-same.log").body == b"old\n"
    assert server.get("/api/v0/logs/file?submission_id=only-old&node_ip=127.0.0.2").body == b"x\n"
    assert server.get("/api/v0/nodes?limit=1").result["num_filtered"] == 2
    assert server.get("/api/jobs/never").status == 404


def test_at_the_root_an_id_gives_one_row_however_often_it_repeats_or_old_it_is(serve, store, tmp_path):
    nodes = [f"{day:056x}" for day in range(1, RECENT_RUNS + 2)]
    for day, node in enumerate(nodes, 1):
        add_run(
            store, tmp_path, "c", day, {}, node, {"events/event_RAYLET.log": WORKER_DIED.replace(NODE, node)}
        )
    server = serve()

    def nodes_of(kind, name):
        query = f"filter_keys={kind}_id&filter_predicates=%3D&filter_values={name}"
        return [row["node_id"] for row in server.get(f"/api/v0/{kind}s?{query}").result["result"]]

    assert nodes_of("worker", WORKER) == nodes_of("task", f"{'0' * 40}02000000") == [nodes[-1]]
    assert nodes_of("node", nodes[0]) == [nodes[0]]
    assert nodes_of("node", OTHER_NODE) == []


def test_at_the_root_an_address_means_the_newest_run_with_a_node_there(serve, store, tmp_path):
    add_run(store, tmp_path, "c", 1, {"j": "old\n"}, ip="10.0.0.7")
    add_run(store, tmp_path, "c", 2, {"j": "new\n"}, OTHER_NODE)
    server, log = serve(), "/api/v0/logs/file?filename=job-driver-j.log&node_ip="

    assert server.get(f"{log}10.0.0.7").body == b"old\n"
    assert server.get(f"{log}127.0.0.2").body == b"new\n"
    assert server.get(f"{log}10.0.0.8").status == 404


def test_a_server_off_loopback_knows_its_own_address(monkeypatch):
    monkeypatch.setattr("psutil.net_if_addrs", lambda: {"eth0": [SimpleNamespace(address="10.0.0.9")]})

    assert is_this_machine("10.0.0.9")
    assert not is_this_machine("10.0.0.8")


def test_a_cluster_status_that_would_blank_old_front_ends_is_left_out(serve, store, tmp_path):
    run = add_run(store, tmp_path, "c", 1, {})
    report = "Node status\n---\nActive:\n\nResources\n---\nUsage:"

    assert serve().get(f"{run}/api/cluster_status?format=1").json["data"] == {"clusterStatus": None}
    assert status_for_front_end("No cluster status. It may take a few seconds.") is None
    assert status_for_front_end(report) == report


def test_a_job_known_only_from_logs_has_what_rays_clients_insist_on(serve, store, tmp_path):
    run = add_run(store, tmp_path, "c", 1, {"j": "x\n"})
    server = serve()

    assert [server.get(f"{root}/api/jobs/").json[0]["entrypoint"] for root in ("", run)] == ["", ""]
    assert server.get(f"{run}/api/jobs/j").json["driver_node_id"] == NODE


def test_rays_client_accepts_rows_that_are_known_only_from_logs(serve, store, tmp_path):
    add_run(store, tmp_path, "c", 1, {"j": "x\n"}, files={"events/event_RAYLET.log": WORKER_DIED})
    script = """if True:
        import sys
        from ray.util import state
        for kind in ("jobs", "nodes", "workers", "tasks", "cluster_events"):
            assert getattr(state, f"list_{kind}")(sys.argv[1], detail=True), kind
    """

    environ = {**os.environ, "RAY_AUTH_MODE": "disabled"}
    subprocess.run([sys.executable, "-c", script, serve("--no-auth").url], env=environ, check=True)


def test_a_long_log_arrives_whole_by_every_route(serve, store, tmp_path):
    add_run(store, tmp_path, "c", 1, {"j": AWKWARD})
    server = serve()
    whole = f"{LOG}job-driver-j.log&lines=-1"

    assert server.get("/api/jobs/j/logs").json["logs"] == AWKWARD
    assert server.tail("/api/jobs/j/logs/tail") == (AWKWARD, 1000)
    assert server.get(whole).body.decode() == AWKWARD
    assert server.get(f"{whole}&filter_ansi_code=true").body.decode() == re.sub("\x1b.*?m", "", AWKWARD)
    assert server.get(f"{LOG}job-driver-j.log").body.count(b"\n") == 1000


def test_only_old_clients_get_the_status_byte(serve, store, tmp_path):
    add_run(store, tmp_path, "c", 1, {"j": "a\nb\nc\n"})
    server = serve()
    tail = f"{LOG}job-driver-j.log&lines=2"
    old_front_end = {**BEARER, "User-Agent": "Mozilla/5.0", "Accept": "application/json, text/plain"}

    assert server.get(f"{tail}&media_type=file").body == b"1b\nc\n"
    assert server.get(tail, old_front_end).body == b"1b\nc\n"
    assert server.get(f"{tail}&media_type=file&filter_ansi_code=False").body == b"b\nc\n"
    assert server.get(tail).body == b"b\nc\n"


def test_no_chunk_ends_inside_a_character_or_a_colour():
    framer = LogFramer("each", strip_colours=True)
    chunks = [framer.feed(bytes([byte])) for byte in "é\x1b[31m🙂".encode()] + [framer.finish()]

    assert [chunk.decode() for chunk in chunks if chunk] == ["1é", "1🙂"]


@pytest.mark.parametrize(
    ("glob", "expected"),
    [
        ("*", {"raylet": ["raylet.out"], "internal": ["events/"]}),
        ("events/*", {"internal": ["events/a.log"]}),
        ("**/*.log", {"internal": ["events/a.log"]}),
        ("*.log", {}),
    ],
)
def test_globs_stop_at_folders(glob, expected):
    assert list_files(["raylet.out", "events/a.log"], glob) == expected


def test_a_live_log_is_followed_until_its_run_ends(serve, session, record):
    write_job(session.start_node(head=True), "j", "first\n", status=None)
    recorder = record().catch_up()
    server = serve()

    with server.open(f"/runs/c/{SESSION}/ray/api/v0/logs/stream?submission_id=j") as response:
        assert response.readline() == b"first\n"
        session.append("job-driver-j.log", "second\n")
        recorder.catch_up()
        assert response.readline() == b"second\n"
        session.append("job-driver-j.log", "last\n")
        recorder.stop()
        assert response.read() == b"last\n"


def test_a_summary_keeps_up_with_its_run(serve, session, record):
    recorder = record(session.start_node(head=True)).catch_up()
    server = serve()

    def counted():
        return server.get(f"/runs/c/{SESSION}/ray/api/v0/tasks/summarize").result["num_filtered"]

    assert counted() == 0
    session.append("events/event_RAYLET.log", WORKER_DIED)
    recorder.catch_up()
    wait_until(lambda: counted() == 1)


def test_a_damaged_log_is_never_passed_off_as_whole(serve, store, tmp_path):
    add_run(store, tmp_path, "c", 1, {}, files={"big.log": os.urandom(9 << 20)})
    segment = max((tmp_path / "archive" / "runs").rglob("*.zst"), key=lambda path: path.stat().st_size)
    segment.chmod(0o600)
    with segment.open("r+b") as file:
        file.seek(6 << 20)
        file.write(b"damage")

    with pytest.raises(http.client.IncompleteRead):
        serve().get(f"{LOG}big.log&lines=-1")


def test_lineage_keeps_orphans_and_survives_any_depth():
    def task(number):
        parent = {"parent_task_id": str(number - 1)}
        return {"task_id": str(number), "name": "f", "type": "NORMAL_TASK", "state": "FINISHED", **parent}

    (top,) = summarise_lineage([task(number) for number in range(3000)], [])["summary"]

    assert top["state_counts"] == {"FINISHED": 3000}


def test_the_front_end_is_rays_own_with_a_banner_and_each_patch_fits_it(serve, store, tmp_path):
    run, build, server = add_run(store, tmp_path, "c", 1, {}), find_front_end(), serve()
    (script,) = build.glob("static/js/main.*.js")

    assert f'<a href="{run.removesuffix("/ray")}"' in server.get(f"{run}/").body.decode()
    served, own = server.get(f"{run}/static/js/{script.name}").body, script.read_bytes()
    marks = (b'"ALIVE"===', b".raykeeper_logs||", b'"From the archive"', b'"Browser Time"')
    assert [served.count(mark) - own.count(mark) for mark in marks] == [-1, 1, 1, 1]
    assert b"?show=stacks" in server.get(f"{run}/worker/traceback?pid=1").body
    assert server.get("/runs/c/session_none/ray/").status == 404


def test_without_ray_the_dashboard_says_how_to_get_it(store, tmp_path, serve):
    run = add_run(store, tmp_path, "c", 1, {})

    async def visit():
        async with TestClient(
            TestServer(create_app(AsyncArchive(store.location), AccessPolicy(None)))
        ) as client:
            return await (await client.get(f"{run}/")).text()

    assert "pip install 'ray[default]'" in asyncio.run(visit())
