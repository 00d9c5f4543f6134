"""`why` is replaced in most of these, so that they hold whatever its rules say."""

from dataclasses import replace

import pytest

from raykeeper.archive.stores.location import ensure_archive
from raykeeper.diagnose.model import Finding, Quote, Verdict
from raykeeper.history.archive import Archive
from raykeeper.history.model import Gap
from raykeeper.records.witness import HostSample, ProcessExit
from raykeeper.server.pages import verdict
from raykeeper.server.pages.charts import WINDOW, plot_memory
from tests.doubles.sessions import NODE, SESSION
from tests.server.pages.visiting import section, write_state, write_witness

GIB, DEATH = 1 << 30, 1_700_000_000.0
MARKUP = "<img src=x>"
FOUND = Finding("kernel-oom", "certain", "a worker", "It was killed.", (), "Raise `memory`.", time=DEATH)
KILLED = ProcessExit(
    DEATH,
    100,
    "worker",
    memory=((DEATH - 30, GIB), (DEATH - 1, 3 * GIB)),
    host=HostSample(DEATH, 4 * GIB, 4 * GIB),
)


@pytest.fixture
def finds(monkeypatch, session):
    session.start_node(head=True)
    return lambda *findings, gaps=(): monkeypatch.setattr(verdict, "why", lambda _: Verdict(findings, gaps))


def test_a_real_verdict_leads_to_the_line_that_proves_it(session, store, take, get):
    trace = 'Traceback (most recent call last):\n  File "a.py", line 1, in <module>\nValueError: bad row\n'
    session.start_node(head=True).append("job-driver-j.log", trace)
    write_state(store, session, jobs=[{"submission_id": "j", "status": "FAILED"}])
    (link,) = section(get(take()), "verdict").links(f"{NODE[:12]}/job-driver-j.log:3")
    assert get(link).chosen == ("3", "ValueError: bad row")


def test_a_healthy_run_has_no_verdict(session, take, get):
    assert "verdict" not in get(take(session.start_node(head=True))).text.lower()


def test_the_root_cause_comes_first_and_only_logs_are_linked(finds, take, get):
    quotes = (Quote(f"{NODE}/raylet.out", None, "deep"), Quote(f"{NODE}/witness", None, "seen"))
    root = replace(FOUND, evidence=quotes, casualties=("job j",), ruled_out=("a crash",))
    others = [replace(FOUND, cause="other", outcome="recovered", count=3)] * verdict.MOST_FINDINGS
    finds(root, *others, gaps=(Gap("limit", "Only 50 were examined."),))
    shown = section(get(take()), "verdict")
    words = ["1 more finding", "kernel-oom certain", "It took job j", "Ruled out a crash", "Raise memory"]
    places = [shown.text.index(one) for one in (*words, "3 times · not fatal", "Only 50")]
    assert places == sorted(places)
    assert get(shown.links(f"{NODE[:12]}/raylet.out")[0]).lines
    assert shown.html.count("<a ") == 1


def test_every_part_of_a_finding_stays_text(finds, take, get):
    quote, many = Quote(MARKUP, 1, f"\x1b[31m{MARKUP}\udcff"), (MARKUP,)
    finds(Finding(MARKUP, "likely", "", MARKUP, (quote,), f"`{MARKUP}`", many, MARKUP, many, more=MARKUP))
    shown = section(get(take()), "verdict")
    assert MARKUP not in shown.html
    assert shown.text.count(MARKUP) == 9


def test_a_failing_diagnosis_leaves_the_rest_of_the_page(session, take, get, monkeypatch):
    monkeypatch.setattr(verdict, "why", lambda _: 1 / 0)
    page = get(take(session.start_node()))
    assert "ZeroDivisionError" in page.text
    assert page.links("raylet.out")


def test_a_verdict_is_worked_out_once_for_each_revision(finds, store, take):
    ensure_archive(store)
    finds(FOUND)
    take()
    run = Archive(store).find(SESSION)
    first = verdict.explain(run)
    finds()
    assert verdict.explain(run) is first
    run.view.refresh()
    assert not verdict.explain(run).findings


def test_memory_is_plotted_only_where_it_was_witnessed(finds, session, store, take, get):
    finds(replace(FOUND, node=NODE, pid=100))
    run = take()
    assert "<svg" not in section(get(run), "verdict").html
    write_witness(store, session, exits=[KILLED], samples=[HostSample(DEATH - 30, 2 * GIB, 4 * GIB)])
    shown = section(get(run), "verdict")
    assert shown.html.count("<polyline") == 2
    assert all(words in shown.text for words in ("Process 100, last 3.0 GiB", "Limit 4.0 GiB", "Died"))


def test_a_plot_ends_at_the_death_of_the_right_process():
    namesake = ProcessExit(DEATH + 100, 100, "worker", memory=((DEATH + 98, 1), (DEATH + 99, 1)))
    samples = [HostSample(DEATH + at, GIB, largest=((100, 5), (7, 9))) for at in (-WINDOW - 1, -60, 30)]
    plot = plot_memory(100, DEATH + 2, [KILLED, namesake], samples)
    assert [x for x, _ in plot.process.points] == [0, 50, 98.33]
    assert [x for x, _ in plot.node.points] == [0, 100]
    assert plot.node.points[-1][1] == plot.level_y
    assert (plot.death, plot.level, plot.is_limit) == (DEATH, 4 * GIB, True)


def test_a_plot_makes_do_with_what_was_seen():
    assert not plot_memory(100, None, [ProcessExit(DEATH, 100, "worker", memory=KILLED.memory)], []).is_limit
    assert plot_memory(100, DEATH, [], [HostSample(DEATH - 40, 0), HostSample(DEATH - 10, 0)]).process is None
    assert plot_memory(100, DEATH, [ProcessExit(DEATH, 100, "worker", host=KILLED.host)], []) is None
    assert plot_memory(100, DEATH + 2 * WINDOW, [KILLED], []) is None
    assert plot_memory(100, None, [], []) is None
