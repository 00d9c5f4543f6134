"""Twenty runs with mixed ends, in the terminal, the JSON, Ray's routes, and the pages in Chromium."""

import json
import re
import tempfile
from collections import defaultdict
from pathlib import Path
from types import SimpleNamespace

import pytest

import raykeeper
from raykeeper.history.launches import launch_of
from tests.run.runs import Runs
from tests.server.serving import TOKEN, serving
from tests.testbed.night import ENDS, SECRETS, End, record_commands, start_submitting
from tests.testbed.tools import libraries, require_tool

pytestmark = [pytest.mark.long, pytest.mark.timeout(900)]
_RAYS_WORDS = {"succeeded": {"SUCCEEDED"}, "failed": {"FAILED"}, "interrupted": {"FAILED", "STOPPED"}}


@pytest.fixture(scope="module")
def night(tmp_path_factory):
    from playwright.sync_api import sync_playwright

    home = tmp_path_factory.mktemp("night").resolve()
    with tempfile.TemporaryDirectory(prefix="t", dir="/tmp") as temp_parent, sync_playwright() as playwright:
        runs = Runs(home, Path(temp_parent))
        try:
            record_commands(runs, libraries())
            cluster = start_submitting(runs)
            with serving(runs.archive, home / "serve.err") as server:
                browser = playwright.chromium.launch(executable_path=require_tool("chromium"))
                page = browser.new_page(viewport={"width": 1400, "height": 1100})
                page.set_default_timeout(20_000)
                page.goto(server.link)
                followed = _follow_to_its_end(page, server, home)
                cluster.communicate(timeout=120)
                listed = json.loads(runs.raykeeper("ls", "--json"))
                urls = {
                    run["cluster"]: f"{server.url}/runs/{run['cluster']}/{run['id']}" for run in listed[::-1]
                }
                yield SimpleNamespace(
                    runs=runs,
                    server=server,
                    browser=browser,
                    page=page,
                    listed=listed,
                    urls=urls,
                    followed=followed,
                )
        finally:
            runs.close()


def _follow_to_its_end(page, server, home):
    page.goto(f"{server.url}/find?ref=slow+--in+submits")
    page.get_by_role("button", name="Follow").click()
    before = page.inner_text("#state")
    (home / "go").touch()
    page.get_by_text("The log has ended.").wait_for(timeout=60_000)
    return before, page.inner_text("#state"), page.inner_text("#size"), page.inner_text("#log").split()[-1]


def _text(night, *words):
    return night.runs.raykeeper(*words).decode()


def _json(night, *words):
    return json.loads(_text(night, *words, "--json"))


def _column(page, number):
    return page.locator(f"main > .card:not(.tally) tbody td:nth-child({number})").all_inner_texts()


def _shoot(night, name):
    """They stay in pytest's temporary folder, to be looked at."""
    for scheme in ("dark", "light"):
        night.page.emulate_media(color_scheme=scheme)
        night.page.screenshot(path=night.runs.home / f"{name}-{scheme}.png")


def test_every_view_has_the_same_outcomes(night):
    page, ends, jobs = night.page, defaultdict(list), _json(night, "ls", "jobs", "--since", "1d")
    for run in reversed(night.listed):
        own = _json(night, "ls", "jobs", f"{run['cluster']}/{run['id']}")
        ends[run["cluster"]].append(End(run["outcome"], run["cause"], tuple(j["outcome"] for j in own[::-1])))
        brief = {
            job["id"]: job["outcome"]
            for job in jobs
            if (job["cluster"], job["run"]) == (run["cluster"], run["id"])
        }
        assert brief == {job["id"]: job["outcome"] for job in own}
        rays = night.server.get(f"/runs/{run['cluster']}/{run['id']}/ray/api/jobs/").json
        for job, row in zip(own, rays, strict=True):
            assert row["status"] in _RAYS_WORDS.get(job["outcome"], {"SUCCEEDED", "STOPPED"}), job
    assert dict(ends) == ENDS
    assert len(night.listed) == 20

    outcomes = [run["outcome"] for run in night.listed]
    assert [line.split()[3] for line in _text(night, "ls").splitlines()[1:]] == outcomes
    assert _json(night, "ls", "--failed") == [run for run in night.listed if run["outcome"] == "failed"]
    page.goto(night.server.url)
    _shoot(night, "runs")
    assert _column(page, 2) == outcomes
    page.select_option("[name=outcome]", "failed")
    page.get_by_role("button", name="Filter").click()
    assert _column(page, 2) == ["failed"] * outcomes.count("failed")
    page.locator("#causes a").first.click()
    assert {text.split()[0] for text in _column(page, 3)} == {"import-error"}
    page.goto(f"{night.server.url}/jobs")
    _shoot(night, "jobs")
    assert _column(page, 2) == [job["outcome"] for job in jobs]


def test_following_ends_with_the_job(night):
    before, after, size, last = night.followed
    assert (before, after, last) == ("live", "ended", "1000")
    assert size.endswith("kB")


def test_ranks_trials_replicas_actors_and_tasks_have_their_names(night):
    assert {*re.findall(r"hello from \d", _text(night, "logs", "ranks", "--rank", "1"))} == {"hello from 1"}
    merged = re.findall(
        r"(?m)^\d\d:\d\d:\d\d rank (\d): hello from (\d)$", _text(night, "logs", "ranks", "--merge")
    )
    assert set(merged) == {("0", "0"), ("1", "1")}
    assert _json(night, "ls", "ranks")[0]["summary"].startswith("rank 1: ValueError")

    (trial,) = _json(night, "why", "sweep")["findings"]
    (name,) = re.findall(r"trial (objective_\w{5}_00001)", trial["summary"])
    failed = _text(night, "logs", name)
    assert "trying 5" in failed
    assert "/error.txt <==\nFailure # 1" in failed
    assert "trying 0.1" in _text(night, "logs", name[-11:-1] + "0")

    assert "loading" in _text(night, "logs", "Ranker")
    assert "Ranker" in _json(night, "why", "app")["findings"][0]["summary"]
    for ref in ("features", "Cache", "actor:features"):
        assert "cache is back" in _text(night, "logs", ref)
    assert "decoding" in _text(night, "logs", "decode")
    assert _json(night, "why", "decode")["findings"][0]["cause"] == "native-crash"


def test_diff_and_why_say_what_changed_and_no_secret_is_recorded(night):
    bad, good = (run["id"] for run in night.listed if run["cluster"] == "fit")

    found = {one["name"]: (one["good"], one["bad"]) for one in _json(night, "diff", good, bad)["differences"]}

    names = {"outcome", "cause", "command", "uncommitted changes", "tinymath", "OMP_NUM_THREADS"}
    assert (found.keys(), found["tinymath"]) == (names, ("1.0", "2.0"))
    assert found["command"][1] == "python fit.py 64 --hf=[secret] --password [secret] [secret]"
    assert "tinymath 1.0 -> 2.0" in _json(night, "why", bad)["findings"][0]["changed"]
    view = raykeeper.open_archive(night.runs.archive).find(bad).view
    for launch in (launch_of(view, None), launch_of(view, view.settled_jobs()[0])):
        assert launch.variables["MY_API_KEY"] is None
        assert not any(secret in repr(launch) for secret in SECRETS)
    night.page.goto(night.urls["fit"])
    _shoot(night, "run")
    night.page.get_by_text("All that differs").click()
    _shoot(night, "diff")
    assert set(_column(night.page, 2)) == names


def test_links_find_and_search_lead_to_what_was_meant(night):
    page, url = night.page, night.server.url

    def heading(address):
        page.goto(address)
        return page.inner_text("h1")

    assert heading(f"{night.urls['sweep']}/files/output?job=01000000") == "raykeeper-command.out"
    assert heading(f"{night.urls['submits']}/files/output") == "Output"
    assert len(_column(page, 1)) == 6
    assert (heading(f"{url}/runs/fit"), len(_column(page, 1))) == ("Runs", 2)
    driver = _json(night, "ls", "jobs", "sweep")[0]["driver_info"]
    assert heading(f"{url}/find?ref={driver['node_ip_address']}:{driver['pid']}") == "raykeeper-command.out"
    heading(f"{url}/find?ref=01000000+--in+fit")
    assert (_column(page, 2), _column(page, 3)) == (["job"] * 2, ["failed", "succeeded"])
    assert heading(f"{url}/find?ref={'ab' * 24}") == "Search every run"
    heading(f"{url}/find?ref=too+large")
    page.get_by_text("Search the logs for it").click()
    page.get_by_text("TypeError: too large").first.wait_for()

    heading(f"{night.urls['fit']}/search?q=loss+is+low")
    assert page.locator(".hit").count() == 2
    heading(f"{url}/search?syntax=extended&q=(")
    assert "choose Plain text" in page.inner_text("[role=status]")


def test_an_orderly_end_has_no_dead_workers(night):
    night.page.goto(night.urls["submits"])
    assert "died" not in night.page.inner_text("main")


def test_rays_dashboard_says_which_run_and_when_and_has_every_log(night):
    page, crash = night.page, f"{night.urls['crash']}/ray/#"
    tasks = _json(night, "ls", "tasks", "crash")
    assert {task["state"] for task in tasks if task["name"].endswith("Cache.__init__")} == {"FINISHED"}

    page.goto(f"{night.urls['submits']}/ray/#/overview")
    page.get_by_text("The cluster has since ended").first.wait_for()
    _shoot(night, "overview")
    assert not re.search("Active:|just now", page.inner_text("body"))
    assert page.locator("input[placeholder^=GMT]").count() == 1
    page.locator("#raykeeper a").click()
    assert page.url == night.urls["submits"]

    (decode,) = (task for task in tasks if task["name"] == "decode")
    page.goto(f"{crash}/jobs/01000000/tasks/{decode['task_id']}")
    page.get_by_text("SIGSEGV received").first.wait_for(state="attached")

    stranger = night.browser.new_page(viewport={"width": 1400, "height": 1600})
    stranger.goto(f"{crash}/jobs/01000000")
    stranger.get_by_label("Token").fill(TOKEN)
    stranger.get_by_role("button", name="Log in").click()
    stranger.get_by_text("cache is back").first.wait_for(state="attached")
    assert stranger.url == f"{crash}/jobs/01000000"
