"""`serve --live`, before a double of Ray's dashboard."""

import asyncio
import hashlib
import math
import os
import threading

import aiohttp
import pytest

from raykeeper.archive.catalog import ReceivedSummary
from raykeeper.archive.keys import RunKey
from raykeeper.archive.records import SiteSummary, WriterRecord
from raykeeper.history.overview import DirectorySummary
from raykeeper.node.gateway_process import PROBE_PATH
from raykeeper.raycompat.api.fingerprint import FINGERPRINT, fingerprint
from raykeeper.server.api.run_lookup import ClusterHistory, RunFinder
from raykeeper.server.api.served_run import tag_of
from raykeeper.server.async_archive import AsyncArchive
from raykeeper.server.gateway.earlier_runs import HistoryCache
from raykeeper.server.gateway.scope import ArchivedHead, ClusterScope, head_of
from tests.doubles.sessions import NODE, OTHER_NODE
from tests.server.live_double import LIVE_NODE, LiveDouble
from tests.server.serving import BEARER, TOKEN, add_run, session_name
from tests.testbed.waiting import wait_until

FILE = "/api/v0/logs/file?node_id={}&filename=job-driver-{}.log"
ARCHIVED = ["/api/jobs/", "/api/jobs/old", "/api/jobs/old/logs", FILE.format(NODE, "old"), f"/nodes/{NODE}"]


@pytest.fixture
def live():
    with LiveDouble().running() as double:
        yield double


@pytest.fixture
def past(serve, store, tmp_path):
    add_run(store, tmp_path, "c", 1, {"old": "from the archive\n", "again": "the first time\n"})
    add_run(store, tmp_path, "other", 2, {"foreign": "not ours\n"}, OTHER_NODE)


@pytest.fixture
def gateway(serve, live, past):
    gateway = serve("--live", live.url, "--cluster", "c")
    wait_until(lambda: gateway.get("/api/jobs/").json)
    return gateway


def test_an_earlier_runs_job_is_listed_marked_and_read(gateway):
    job = gateway.get("/api/jobs/old").json

    assert job["metadata"] == {"raykeeper.run": f"c/{session_name(1)}"}
    assert job["message"].startswith("[archived]")
    assert gateway.get("/api/jobs/old/logs").json == {"logs": "from the archive\n"}
    assert gateway.tail("/api/jobs/old/logs/tail") == ("from the archive\n", 1000)
    assert gateway.get(FILE.format(job["driver_node_id"], "old")).body == b"from the archive\n"
    assert gateway.get("/api/v0/logs/file?submission_id=old&media_type=file").body == b"1from the archive\n"
    assert "raylet" in gateway.get(f"/api/v0/logs?node_id={NODE}").result


def test_the_live_job_wins_its_name_and_the_archived_one_stays_within_reach(gateway, live):
    live.add_job("again")

    names = [job["submission_id"] for job in gateway.get("/api/jobs/").json]
    (earlier,) = (name for name in names if name.startswith("again~"))
    assert sorted(names) == ["again", earlier, "old"]
    assert gateway.get("/api/jobs/again").json == live.jobs["again"]
    assert gateway.get("/api/jobs/again/logs").json == {"logs": "live\n"}
    assert gateway.tail("/api/jobs/again/logs/tail") == ("live\n", 1000)
    assert gateway.get(f"/api/jobs/{earlier}/logs").json == {"logs": "the first time\n"}
    assert gateway.get(FILE.format(NODE, earlier)).body == b"the first time\n"


def test_a_live_job_without_a_log_does_not_borrow_its_namesakes(gateway, live):
    live.add_job("again", node=None, status="FAILED")

    assert gateway.get("/api/jobs/again/logs").json == {"logs": ""}
    assert gateway.tail("/api/jobs/again/logs/tail")[0] == ""
    assert gateway.get("/api/v0/logs/file?submission_id=again").status == 500


@pytest.mark.parametrize("declared_dead", [True, False])
def test_a_job_that_ray_remembers_on_a_lost_node_has_its_log(gateway, live, declared_dead):
    live.add_job("old", node=NODE)
    live.alive |= set() if declared_dead else {NODE}

    assert gateway.get("/api/jobs/old/logs").json == {"logs": "from the archive\n"}
    assert gateway.tail("/api/jobs/old/logs/tail") == ("from the archive\n", 1000)
    assert gateway.get("/api/v0/logs/file?submission_id=old").body == b"from the archive\n"


def test_no_other_cluster_is_shown(gateway):
    assert b"foreign" not in gateway.get("/api/jobs/").body
    assert gateway.get("/api/jobs/foreign/logs").status == 404
    assert gateway.get(FILE.format(OTHER_NODE, "foreign")).status == 500
    assert gateway.get(f"/runs/other/{session_name(2)}/ray/api/jobs/").status == 404


@pytest.mark.parametrize(
    ("earlier", "name", "is_shown"),
    [
        (fingerprint(TOKEN, session_name(1)), None, True),
        (fingerprint(None, session_name(1)), None, True),  # This user's on this host, open to all.
        (fingerprint("another cluster's token", session_name(1)), None, False),
        (fingerprint(TOKEN, session_name(2)), None, False),
        (None, None, False),
        (None, "default", True),
    ],
    ids=["same token", "no token", "other token", "copied", "no proof", "named"],
)
def test_with_no_name_only_what_is_provably_its_own_is_shown(
    serve, live, store, tmp_path, earlier, name, is_shown
):
    facts = {FINGERPRINT: earlier} if earlier else {}
    add_run(store, tmp_path, "default", 1, {"old": "from the archive\n"}, facts=facts)
    add_run(
        store,
        tmp_path,
        "default",
        3,
        {"ours": ""},
        OTHER_NODE,
        facts={FINGERPRINT: fingerprint(TOKEN, session_name(3))},
    )
    gateway = serve("--live", live.url, *(["--cluster", name] if name else []))
    tagged = f"old~{tag_of(RunKey('default', session_name(1)))}"

    listed = wait_until(lambda: gateway.get("/api/jobs/").json)

    assert {job["submission_id"] for job in listed} == ({"ours", "old"} if is_shown else {"ours"})
    for path in (
        *ARCHIVED[1:],
        f"/api/jobs/{tagged}/logs",
        f"/api/v0/logs?node_id={NODE}",
        f"/api/v0/logs/file?submission_id={tagged}",
        f"/api/v0/tasks?filter_keys=job_id&filter_predicates=%3D&filter_values={tagged}",
    ):
        assert (gateway.get(path).status == 200) == is_shown, path


@pytest.mark.parametrize(
    ("others", "shown"),
    [
        ({"lost": ("old", 0, 990), "older": ("older", -900, -50)}, {"lost", "older"}),
        ({"restarted": ("here", 0, 1004)}, {"restarted"}),
        ({"beside": ("there", 0, math.inf)}, set()),
        ({"outlasted": ("there", 0, 1500), "later": ("here", 1100, 1200)}, set()),
        # Two clusters on a shared home, each restarted since.
        ({"mine": ("here", 0, 900), "theirs": ("there", 100, 800)}, {"mine"}),
        ({"theirs": ("there", 0, 950), "within": ("yonder", 10, 30), "mine": ("here", 500, 900)}, {"mine"}),
    ],
)
def test_clusters_that_share_a_token_are_told_apart_by_having_run_together(others, shown):
    heads = {
        RunKey("default", run): ArchivedHead(
            frozenset([fingerprint(TOKEN, run)]), frozenset([host]), started, ended
        )
        for run, (host, started, ended) in {"live": ("here", 1000, math.inf), **others}.items()
    }

    assert {key.run for key in ClusterScope("live", (TOKEN,)).admitted(heads)} == {"live", *shown}


@pytest.mark.parametrize(("last_heard", "is_in_doubt"), [(995, True), (1030, False)])
def test_the_jobs_of_a_head_that_was_up_a_moment_ago_are_in_doubt(last_heard, is_in_doubt):
    live, other = RunKey("default", "live"), RunKey("default", "other")
    heads = {
        live: ArchivedHead(frozenset(), frozenset(), 1000, math.inf, 1030),
        other: ArchivedHead(frozenset([fingerprint(TOKEN, "other")]), frozenset(), 0, math.inf, last_heard),
    }
    past, scope = ClusterHistory([(other, {})], heads), ClusterScope("live", (TOKEN,))

    assert (past.jobs_within(scope), bool(past.jobs_in_doubt(scope))) == ([], is_in_doubt)


def test_a_collector_that_reads_a_dead_session_after_a_reboot_does_not_revive_its_head():
    def heard(writer, started, at, **facts):
        life = WriterRecord(writer=writer, site="s", started=started, time=at, beat=10, facts=facts)
        return ReceivedSummary(SiteSummary(life=life), at)

    place = DirectorySummary((heard("before", 0, 100, **{FINGERPRINT: "f"}), heard("after", 110, 130)))

    assert head_of([place], now=131).ended == 100


def test_rays_dashboard_is_never_asked_for_the_head_of_a_log(gateway, live):
    reply = gateway.get(f"/api/v0/logs/stream?node_id={LIVE_NODE}&filename=x", method="HEAD")

    assert (reply.status, reply.headers["Allow"]) == (405, "GET")


def test_a_cluster_named_like_something_of_anothers_shows_nothing(serve, live, past):
    gateway = serve("--live", live.url, "--cluster", "foreign")

    assert gateway.get(FILE.format(OTHER_NODE, "foreign")).status == 500


def test_the_archive_opens_only_to_whom_ray_lets_in(gateway):
    gateway.get("/api/authenticate", method="POST")  # Someone else's login must not linger.

    for path in ARCHIVED:
        assert (gateway.get(path, {}).status, gateway.get(path).status) == (401, 200), path
    with pytest.raises(aiohttp.WSServerHandshakeError, match="401"):
        gateway.tail("/api/jobs/old/logs/tail", {})


def test_the_archive_stays_shut_when_ray_cannot_say_who_may_read(gateway, live):
    live.version_status = 500

    assert gateway.get(ARCHIVED[0]).json == []
    assert [gateway.get(path).status for path in ARCHIVED[1:]] == [404, 404, 500, 404]


def test_it_starts_before_ray_and_shows_nothing_until_ray_answers(serve, past):
    live = LiveDouble()
    gateway = serve("--live", live.url, "--cluster", "c")

    assert {gateway.get(path).status for path in ARCHIVED} == {502}
    assert gateway.get(PROBE_PATH, {}).status == 204
    with live.running():
        wait_until(lambda: gateway.get("/api/jobs/old").status == 200)


def test_uploads_paths_and_a_browsers_headers_pass_unchanged(gateway):
    package, path = os.urandom(20 << 20), "/api/packages/gcs/a%2Fb.zip?x=%3D"

    reply = gateway.get(path, {**BEARER, "Origin": "http://page.example"}, "PUT", package)

    assert reply.json == [hashlib.sha256(package).hexdigest(), path, "http://page.example"]


def test_replies_without_a_body_pass_again_and_again(gateway):
    for _ in range(3):
        head = gateway.get("/static/main.js", method="HEAD")
        assert (head.status, head.headers["Content-Length"], head.body) == (200, "4", b"")
        assert gateway.get("/static/main.js", {**BEARER, "If-None-Match": '"1"'}).status == 304
        assert gateway.get("/api/nothing").status == 204
        assert gateway.get("/api/unknown")[::2] == (404, b"")
        assert gateway.get("/api/v0/tasks?job_id=02000000").status == 404
        assert gateway.get("/static/main.js").body == b"code"


def test_a_followed_log_passes_as_it_comes(gateway):
    with gateway.open(f"/api/v0/logs/stream?node_id={LIVE_NODE}&filename=x") as response:
        assert response.readline() == b"live\n"


def test_a_broken_websocket_does_not_look_like_a_log_that_ended(gateway, live):
    live.add_job("cut", status="RUNNING")

    assert gateway.tail("/api/jobs/cut/logs/tail") == ("live\n", 1006)


def test_it_works_without_its_archive_and_finds_it_again(serve, live, past, tmp_path):
    live.add_job("now")
    archive = tmp_path / "archive"
    archive.rename(tmp_path / "away")
    gateway = serve("--live", live.url, "--cluster", "c")

    assert gateway.get("/api/jobs/").json == [live.jobs["now"]]
    assert gateway.get("/api/jobs/now/logs").json == {"logs": "live\n"}
    (tmp_path / "away").rename(archive)
    wait_until(lambda: gateway.get("/api/jobs/old").status == 200)


def test_an_archive_that_hangs_is_waited_for_once(tmp_path, monkeypatch):
    release = threading.Event()
    monkeypatch.setattr("raykeeper.server.async_archive.Archive", lambda store: release.wait())

    def without_waiting(coroutine):
        with pytest.raises(StopIteration) as returned:
            coroutine.send(None)
        return returned.value.value

    async def scenario():
        memory = HistoryCache(RunFinder(AsyncArchive(str(tmp_path), patience=1.5), "c"), lambda message: None)
        assert await memory.jobs(ClusterScope(None)) == []
        assert without_waiting(memory.jobs(ClusterScope(None))) == []
        await memory.refresh()
        assert without_waiting(memory.recall(memory.finder.jobs)) is None
        memory.close()

    try:
        asyncio.run(scenario())
    finally:
        release.set()
