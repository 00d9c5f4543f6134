import re
import subprocess
import sys

import pytest

from raykeeper.history.timeline import NodeLifetime, Timeline, TimelineEvent
from raykeeper.server.pages import requests
from raykeeper.server.pages.charts import MOST_LANES, lay_out
from tests.doubles.sessions import NODE, OTHER_WORKER, SESSION, WORKER, Session
from tests.server.pages.visiting import section, write_state

MARKUP = "<script>alert(1)</script>"
TASK, ACTOR = "e5" * 24, "f6" * 16


@pytest.fixture
def two_clusters(tmp_path, store, take):
    for number, (cluster, status) in enumerate([("train", "FAILED"), ("tune", "SUCCEEDED")]):
        session = Session(tmp_path / cluster, f"{SESSION}{number}").start_node(f"{number}a" * 28, head=True)
        session.append(f"job-driver-{cluster}-job.log", f"output of {cluster}\n")
        session.append("job-driver-nightly.log", f"nightly of {cluster}\n")
        job = {"submission_id": f"{cluster}-job", "status": status, "entrypoint": f"python {cluster}.py"}
        write_state(store, session, cluster, f"{number}a" * 28, jobs=[job])
        take(session, cluster)


@pytest.fixture
def troubled(session, store, take):
    """The address of a run in which one of everything went wrong, among things that did not."""
    session.start_node(head=True)
    out = session.start_worker()
    err = session.append(out.replace(".out", ".err"), "earlier task\nthis task\n").name
    session.start_worker(OTHER_WORKER, pid=101, says="the actor's last words\n")
    session.append("job-driver-a b/c.log", "the driver's output\n")
    where = {"node_id": NODE, "worker_id": WORKER}
    failure = {"state": "FAILED", "error_type": "TASK_EXECUTION_EXCEPTION", "error_message": MARKUP}
    offsets = {"stderr_file": err, "stderr_start": 13, "stderr_end": 23}

    def actor(name, id, why):
        cause = {"actor_died_error_context": {"error_message": why}}
        known = {"class_name": name, "state": "DEAD", "node_id": NODE, "pid": 101, "death_cause": cause}
        return {"actor_id": id, **known}

    write_state(
        store,
        session,
        jobs=[{"submission_id": "a b/c", "status": "FAILED", "entrypoint": MARKUP, "end_time": 1.7e12}],
        tasks=[
            {"task_id": TASK, "name": "boom", **where, **failure, "task_log_info": offsets},
            {"task_id": "01" * 24, "name": "fine", "state": "FINISHED"},
            *({"task_id": f"{n:048}", "name": "unfinished", "creation_time_ms": 9} for n in range(150)),
        ],
        actors=[actor("Crasher", ACTOR, "Segfault"), actor("Retiree", "07" * 16, "killed by `ray.kill`")],
        workers=[{**where, "pid": 100, "is_alive": False, "exit_type": "SYSTEM_ERROR", "exit_detail": "EOF"}],
    )
    return take()


def test_an_empty_archive_says_how_to_fill_it(get):
    assert "raykeeper import" in get("/").text
    assert "No jobs yet" in get("/jobs").text
    assert "Nothing matches" in get("/find?ref=last", 404).text


@pytest.mark.usefixtures("two_clusters")
def test_runs_are_filtered_and_paged(get, monkeypatch):
    def clusters(page):
        return [cluster for cluster in ("train", "tune") if page.links(cluster)]

    assert clusters(get("/")) == ["train", "tune"]
    assert clusters(get("/?cluster=train")) == ["train"]
    assert clusters(get("/?q=TUNE+2.61")) == ["tune"]
    assert "No runs match" in get("/?state=live").text

    monkeypatch.setattr(requests, "PAGE_ROWS", 1)
    first = get("/?state=ended")
    assert first.links("Next →") == ["/?state=ended&page=2"]
    assert clusters(first) + clusters(get(first.links("Next →")[0])) == ["tune", "train"]


@pytest.mark.usefixtures("two_clusters")
def test_jobs_are_filtered_and_lead_to_their_output(get):
    def jobs(url):
        return [job for job in ("train-job", "tune-job") if get(url).links(job)]

    assert jobs("/jobs?status=succeeded") == jobs("/jobs?cluster=tune") == ["tune-job"]
    assert jobs("/jobs?q=train-job") == ["train-job"]
    assert get(get("/jobs").links("tune-job")[0]).lines == [("1", "output of tune")]


@pytest.mark.usefixtures("two_clusters")
def test_an_ambiguous_ref_lists_links_that_each_lead_to_one_thing(get):
    links = get("/find?ref=nightly").links("nightly")
    assert [get(link).lines[0][1] for link in links] == ["nightly of tune", "nightly of train"]
    assert get("/find?ref=session_2026").links(f"{SESSION}0") == [f"/runs/train/{SESSION}0"]
    assert get("/find?ref=+train+").url == f"/runs/train/{SESSION}0"


def test_each_failure_leads_to_the_log_that_tells_of_it(troubled, get):
    page = get(troubled)
    logs = {name: get(section(page, name).links("Log")[0]) for name in ("jobs", "tasks", "actors", "workers")}
    assert logs["jobs"].lines == [("1", "the driver's output")]
    assert logs["tasks"].chosen == ("2", "this task")
    assert logs["actors"].lines[-1] == ("2", "the actor's last words")
    assert logs["workers"].lines[0] == ("1", "earlier task")
    assert get(logs["workers"].links("stdout 17 B")[0]).lines == [("1", ":job_id:02000000")]
    assert section(page, "jobs").links("Dashboard") == [f"{troubled}/ray/#/jobs/a%20b%2Fc"]
    assert get(f"/find?ref={TASK}").chosen == ("2", "this task")


def test_what_failed_by_itself_comes_before_what_merely_ended(troubled, get):
    page = get(troubled)
    assert re.findall("<b>(.*?)</b>", section(page, "tasks").html) == ["boom"] + ["unfinished"] * 9
    assert get(f"{troubled}?show=tasks&page=2").html.count("<b>unfinished") == 51
    assert re.findall("Crasher|Retiree", page.text) == ["Crasher"]
    assert re.findall("Crasher|Retiree", get(f"{troubled}?show=actors").text) == ["Crasher", "Retiree"]


def test_a_job_that_ended_with_its_run_is_not_counted_as_failed(session, store, take, get):
    write_state(store, session.start_node(head=True), jobs=[{"submission_id": "long", "status": "RUNNING"}])
    take()
    assert "unknown How it ended is not on record" in get("/").text
    assert "1 failed job" not in get("/").text
    assert "No runs match" in get("/?state=with+failed+jobs").text
    assert get("/jobs?status=cut+off").links("long")
    assert not get("/jobs?status=failed").links("long")


def test_gaps_are_shown_on_the_run_and_on_its_logs(session, take, get):
    session.start_node().append("app.log.5", "the oldest that is left\n")
    run = take()
    assert "app.log" in section(get(run), "gaps").text
    assert "Gap." in get(f"{run}/files/{NODE}/app.log").text
    assert "Gap." not in get(f"{run}/files/{NODE}/raylet.out").text


def test_a_worker_without_logs_is_said_to_have_none(troubled, get):
    assert "no log of this worker" in get(f"{troubled}/files/output?worker=99").text


def test_pages_hold_no_markup_of_the_user_and_nothing_that_their_policy_forbids(troubled, get):
    log = f"{troubled}/files/{NODE}/raylet.out"
    for url in (f"/?q={MARKUP}", "/jobs", troubled, f"{troubled}/files?job={MARKUP}", log):
        page = get(url)
        policy = page.headers["Content-Security-Policy"]
        assert policy.startswith("default-src 'none'")
        assert "unsafe" not in policy
        assert not re.search(r"<script(?! src)|<style| style=| on\w+=|https?://", page.html)
        for asset in re.findall(r'"(/assets/[^"]+)"', page.html):
            assert get(asset).body
    for name in ("jobs", "tasks"):
        assert MARKUP in section(get(troubled), name).text


def test_the_pages_do_not_import_ray():
    code = "import sys, raykeeper.server.pages; sys.exit('ray' in sys.modules)"
    assert subprocess.run([sys.executable, "-c", code]).returncode == 0


def test_lives_share_a_lane_unless_they_overlap_and_trouble_is_never_left_out():
    def life(node, host, start, end, ending="ended"):
        return NodeLifetime(node, "worker", host, None, 1000 + start, 1000 + end, ending)

    quiet = [life(f"n{number}", f"quiet{number}", 0, 100) for number in range(MOST_LANES)]
    lives = [*quiet, life("a", "box", 0, 40, "died"), life("b", "box", 10, 20), life("c", "box", 50, 100)]
    chart = lay_out(Timeline(1000, 1100, lives, [TimelineEvent(1040, "death", "failure", "", "a")]))

    assert [(bar.life.node, bar.left, bar.width) for bar in chart.lanes[0].bars] == [
        ("a", 0, 40),
        ("c", 50, 50),
    ]
    assert list(chart.lanes[0].marks) == [40]
    assert chart.left_out == 2
