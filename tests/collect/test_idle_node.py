"""What an idle node asks of a bucket, and what any node asks of one that fails."""

import pytest

from raykeeper.raycompat.logs.routine import is_routine

STAMP = "[2026-01-02 03:04:05,678 I 3 4] (raylet)"
DUMP = (
    f"{STAMP} store.cc:573: Plasma store debug dump: \nCurrent usage: 0 / 0.2 GB\n"
    f"{STAMP} node_manager.cc:532: [state-dump] NodeManager:\n[state-dump] Node ID: 1\n"
)
REQUEST = (
    "2026-01-02 03:04:05,678\tINFO web_log.py:229 -- 127.0.0.1 [02/Jan/2026:03:04:05 +0000] '{} / HTTP/1.1'\n"
)
WORKERS = "- num PYTHON workers: {}\n- num PYTHON drivers: 1\n- num idle workers: 2\n"
WARNING = "[2026-01-02 03:04:05,678 W 3 4] (raylet) memory_monitor.cc:1: Node memory usage above threshold\n"


@pytest.fixture
def node(store, session, record):
    store.is_remote = True
    session.start_node().append("debug_state.txt", "0")
    return record(interval=4).catch_up()


def pass_minutes(node, session, minutes, says="", workers=2):
    for minute in range(minutes):
        session.append("raylet.out", DUMP)
        for tick in range(30):
            (session.logs / "debug_state.txt").write_text(f"{minute} {tick // 5}\n" + WORKERS.format(workers))
            session.append("x.log", says)
            node.step(2)


@pytest.mark.parametrize(
    ("text", "expected"),
    [
        (DUMP + REQUEST.format("GET"), True),
        (REQUEST.format("POST"), False),
        (DUMP + WARNING + DUMP, False),
        (DUMP.replace(" I ", " E "), False),
        ("Segmentation fault\n" + DUMP, False),
    ],
)
def test_only_what_ray_logs_on_a_timer_is_routine(text, expected):
    assert is_routine(text.encode()) is expected


def test_an_idle_node_costs_under_a_cent_a_day_and_loses_nothing(node, store, session, find):
    pass_minutes(node, session, 5)
    store.calls.clear()
    pass_minutes(node, session, 60)
    assert 24 * (store.calls["put"] * 0.005 + store.calls["get"] * 0.0004) / 1000 < 0.01
    node.stop()
    assert find().files("raylet.out")[0].read() == (session.logs / "raylet.out").read_bytes()


def test_other_news_does_not_wait_and_takes_the_routine_along(node, session, find):
    pass_minutes(node, session, 5)
    assert find().view.places[0].newest.life.beat == 90
    session.append("raylet.out", DUMP + WARNING)
    node.step(times=5)
    assert find().files("raylet.out")[0].read() == (session.logs / "raylet.out").read_bytes()
    node.step(times=5)
    assert find().view.places[0].newest.life.beat == 32


def test_a_node_whose_work_prints_nothing_is_not_idle(node, session, find):
    pass_minutes(node, session, 5, workers=3)
    assert find().view.places[0].newest.life.beat == 32
    assert find().files("raylet.out")[0].read() == (session.logs / "raylet.out").read_bytes()


@pytest.mark.parametrize("says", ["", "work\n"])
def test_a_store_that_fails_gets_fewer_requests_from_the_start(node, store, session, says):
    pass_minutes(node, session, 5, says)
    counts = []
    for change in (store.come_back, store.go_down):
        change()
        store.calls.clear()
        pass_minutes(node, session, 10, says)
        counts.append(store.calls.total())
    assert counts[1] < counts[0]
    store.come_back()
    session.append("x.log", "news\n")
    assert node.step(times=20).said[-1].startswith("The archive works again")
