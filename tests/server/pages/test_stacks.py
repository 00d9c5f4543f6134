"""A hang and its stacks on a run's page."""

import pytest

from raykeeper.diagnose.model import Finding, Verdict
from raykeeper.server.pages import verdict
from tests.doubles.sessions import SESSION, tree
from tests.doubles.stacks import record_stacks, snapshot, stack_at
from tests.server.pages.visiting import section

RUN = f"/runs/c/{SESSION}"
MARKUP = "<img src=x>"


@pytest.fixture
def recorded(session, record):
    return lambda *snapshots: record_stacks(session, record, *snapshots)


def test_the_last_stacks_follow_a_hang_s_verdict_with_the_user_s_frames_marked(recorded, get):
    recorded(snapshot(stack_at(1)), snapshot(stack_at(7)))

    page = get(RUN)

    assert "hang" in section(page, "verdict").text
    assert page.html.partition('id="verdict"')[2].partition("<section ")[2].startswith('id="stacks"')
    shown = section(page, "stacks")
    assert "as last recorded, at 20" in shown.text
    assert (
        '<code>threading.py:320 in wait</code><code class="own">/home/me/train.py:7 in step</code>'
        in shown.html
    )
    assert "main_loop" not in shown.text
    assert "main_loop" in get(*shown.links("Show all frames")).text


def test_the_page_of_a_live_run_asks_for_nothing(session, record, store, get):
    session.start_node(head=True)
    record().catch_up()
    before = tree(store.location)

    assert 'id="stacks"' not in get(RUN).html
    assert "None were recorded" in get(f"{RUN}?show=stacks").text
    assert tree(store.location) == before


def test_a_cycle_and_all_names_stay_text(recorded, get, monkeypatch):
    found = Finding("hang", "certain", "a job", "They wait.", (), "Do not.", cycle=(MARKUP, "b waits for a"))
    monkeypatch.setattr(verdict, "why", lambda _: Verdict((found,), ()))
    recorded(snapshot(stack_at(7, MARKUP, "\x1b\u202e" + "f" * 10**5), title=MARKUP))

    page = get(RUN)

    assert f"Cycle {MARKUP} b waits for a" in section(page, "verdict").text
    assert section(page, "stacks").text.count(MARKUP) == 2
    assert [text for text in (MARKUP, "\x1b", "\u202e", "f" * 500) if text in page.html] == []


def test_why_there_are_no_stacks_is_said(recorded, get):
    recorded(snapshot(stack_at(7), error=f"Denied. {MARKUP}"))

    assert f"No stacks of 1 worker. Denied. {MARKUP}" in section(get(RUN), "stacks").text


def test_ten_thousand_stacks_come_in_pages(recorded, get):
    recorded(snapshot(*map(stack_at, range(10_000))))

    first = section(get(RUN), "stacks")
    rest = get(*first.links("Show all 10,000"))

    assert [page.html.count('class="stack"') for page in (first, rest)] == [10, 100]
    assert rest.links("Next →")
