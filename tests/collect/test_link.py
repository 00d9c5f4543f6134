"""Uploads on a link whose speed is simulated by the clock that times them."""

import random
import time

import pytest

from raykeeper.collect.logs import deleted_files
from tests.doubles.recording import exported
from tests.doubles.sessions import tree

MBIT = 125_000


@pytest.fixture
def link(store, monkeypatch):
    """Makes `store` remote. Give it a `rate` and a `latency`, and read the `uploads` of segments."""

    class Simulated:
        rate, latency, now, uploads = 0, 0.05, 0.0, []

    def put(key, data):
        data = data if isinstance(data, bytes) else b"".join(data)
        seconds = Simulated.latency + len(data) / Simulated.rate
        Simulated.now += seconds
        if key.startswith("runs/"):
            Simulated.uploads.append((len(data), seconds))
        store.inner.put(key, data)

    monotonic = time.monotonic
    monkeypatch.setattr(time, "monotonic", lambda: monotonic() + Simulated.now)
    store.is_remote, store.put = True, put
    return Simulated


@pytest.mark.parametrize(("rate", "size"), [(2 * MBIT, 14 << 20), (MBIT / 8, 1 << 20)])
def test_a_backlog_goes_up_once_in_short_uploads_behind_fresh_lines(store, session, record, link, rate, size):
    link.rate = rate
    session.append("big.log", random.Random(0).randbytes(size))
    recorder = record().step(times=4)
    session.append("small.log", "fresh\n")

    recorder.step()

    files, _ = exported(store)
    assert files["small.log"] == b"fresh\n"
    assert len(files["big.log"]) < size
    recorder.step(times=100).stop()
    assert exported(store) == (tree(session.logs), ())
    assert max(seconds for _, seconds in link.uploads) < 8
    assert sum(size for size, _ in link.uploads) < 1.2 * size


@pytest.mark.parametrize(("latency", "requests"), [(0.05, 3), (3, 8)])
def test_a_fast_link_soon_has_whole_segments(session, record, link, latency, requests):
    link.rate, link.latency = 1000 * MBIT, latency
    recorder = record().catch_up()
    link.uploads.clear()
    session.append("big.log", random.Random(0).randbytes(30 << 20))

    recorder.step(times=requests)

    assert max(size for size, _ in link.uploads) >= 12 << 20


def test_deleted_files_are_not_held_without_limit_behind_a_slow_link(
    store, session, record, link, monkeypatch
):
    monkeypatch.setattr(deleted_files, "_MOST_PINNED", 10)
    link.rate, uploads = MBIT / 8, []
    path = session.append("big.log", random.Random(0).randbytes(2 << 20))
    recorder = record(spawn=uploads.append).step()
    path.unlink()

    for _ in range(20):  # The store takes a segment every few seconds.
        recorder.step(times=4)
        while uploads:
            uploads.pop()()

    assert not recorder.recorder.planner.tree.adrift
    assert [gap.reason for gap in exported(store)[1]] == ["removed"]
