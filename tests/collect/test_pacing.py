"""A fleet of recorders that start in the same instant, on one clock, and what the store sees of them."""

import math
import threading
from collections import Counter
from concurrent.futures import ThreadPoolExecutor

import pytest

from raykeeper.archive.keys import RunKey
from raykeeper.collect.collector import Collector
from raykeeper.collect.logs import housekeeping
from raykeeper.collect.logs.housekeeping import PRUNE_CHECK
from raykeeper.collect.settings import CollectorSettings
from raykeeper.errors import MissingObjectError, StoreError
from tests.doubles.recording import Clock, SteppedRecorder
from tests.doubles.sessions import SESSION, Session
from tests.testbed.waiting import wait_until

NODES, INTERVAL, TICK = 60, 4.0, 0.25


class Fleet:
    """It is also the store, which keeps objects in memory and notes when each kind of request came."""

    location, is_default, is_remote = "memory", False, False

    def __init__(self, tmp_path):
        self.clock, self.down, self.stalled = Clock(), False, None
        self.requests, self._objects, self._began = [], {}, self.clock.now
        self._session = Session(tmp_path)
        options = {"inotify": False, "interval": INTERVAL, "spawn": self._spawn}
        self.nodes = [
            SteppedRecorder(self, self._session, self.clock, host=f"n{seed}", seed=seed, **options)
            for seed in range(NODES)
        ]

    def run(self, seconds):
        """Give the requests of that time."""
        self.requests = []
        for _ in range(round(seconds / TICK)):
            self._session.append("x.log", "x\n")
            self.clock.now += TICK
            for node in self.nodes:
                node.step(0)
        return self.requests

    def release(self):
        waiting, self.stalled = self.stalled, None
        for work in waiting:
            work()

    def put(self, key, data):
        first, _, last = key.rpartition("/")[2].removesuffix(".zst").partition("-")
        self._note("summary" if key.startswith("catalog") else "flush" if first == last else "merge", key)
        self._objects[key] = data if isinstance(data, bytes) else b"".join(data)

    def get(self, key, start=0, end=None):
        self._note("check" if key.endswith("pruned") else "get", key)
        if key not in self._objects:
            raise MissingObjectError(key)
        return self._objects[key][start:end]

    def entries(self, prefix):
        return []

    def delete(self, keys):
        for key in keys:
            self._objects.pop(key, None)

    def _spawn(self, work):
        work() if self.stalled is None else self.stalled.append(work)

    def _note(self, kind, key):
        if key != "raykeeper.json":
            self.requests.append((kind, self.clock.now - self._began))
        if self.down:
            raise StoreError("The store is down.")


@pytest.fixture
def fleet(tmp_path):
    fleet = Fleet(tmp_path)
    yield fleet
    for node in fleet.nodes:
        node.kill()


def crowd(requests, kind, window):
    """The largest share of the fleet that asks for one thing within a window of so many seconds."""
    counts = Counter(math.ceil(time / window) for what, time in requests if what == kind)
    assert counts.total() >= NODES / 2
    return max(counts.values()) / NODES


def test_collectors_that_start_together_do_nothing_together(fleet):
    first = fleet.run(INTERVAL + 1)
    assert crowd(first, "check", 0.5) < 0.3
    assert crowd(first, "flush", 0.5) < 0.3
    later = fleet.run(125)
    assert crowd(later, "flush", 0.5) < 0.35
    assert crowd(later, "summary", 4) < 0.35
    assert crowd(later, "merge", 4) < 0.25
    assert crowd(later, "check", 4) < 0.15


def test_collectors_come_back_one_by_one_after_an_outage(fleet):
    fleet.run(6)
    fleet.down = True
    fleet.run(20)
    assert crowd(fleet.run(8), "flush", 0.5) < 0.3
    fleet.down = False
    assert crowd(fleet.run(12), "flush", 0.5) < 0.45  # Each sends what waited, then what came since.
    assert all(node.said[-1].startswith("The archive works again") for node in fleet.nodes)


def test_merges_wait_while_the_store_takes_no_flush(fleet):
    fleet.run(90)
    fleet.down = True
    fleet.run(40)
    attempts = Counter(kind for kind, _ in fleet.run(30))
    assert attempts["get"] < attempts["flush"] / 10  # On a bucket, each such get is sixteen.
    fleet.down = False
    assert sum(kind == "merge" for kind, _ in fleet.run(12)) > NODES / 3


def test_a_stalled_store_that_answers_all_at_once_does_not_bring_them_into_step(fleet):
    fleet.run(6)
    fleet.stalled = []
    fleet.run(45)
    fleet.release()
    after = fleet.run(32)
    assert crowd(after, "flush", 0.5) < 0.35
    assert crowd(after, "summary", 4) < 0.35


def test_a_flush_that_all_make_out_of_turn_does_not_bring_them_into_step(fleet):
    fleet.run(6)
    for node in fleet.nodes:
        node.recorder.notes.flush_soon()
    assert crowd(fleet.run(TICK), "flush", 0.5) == 1
    assert crowd(fleet.run(8), "flush", 0.5) < 0.35


@pytest.mark.parametrize("busy", [True, False])
def test_a_run_that_is_pruned_while_it_is_recorded_is_let_go(store, session, record, busy):
    session.append("x.log", "x\n")
    node, run = record().catch_up(), RunKey("c", SESSION)
    store.put(run.tombstone, b"{}")
    store.delete([entry.key for entry in store.entries(run.segments)])
    for _ in range(int(PRUNE_CHECK) + 1):
        session.append("x.log", "x\n" * busy)
        if node.step().recorder.done:
            break
    assert node.recorder.pruned
    assert node.said == []  # The segments that a merge misses are no fault of the store's.
    store.calls.clear()
    session.append("x.log", "more\n")
    node.step(times=30)
    assert not store.calls


def test_a_collector_says_once_that_its_run_was_pruned(store, session, monkeypatch):
    monkeypatch.setattr(housekeeping, "PRUNE_CHECK", 0.05)
    session.append("x.log", "x\n")
    said, stop, run = [], threading.Event(), RunKey("c", SESSION)
    collector = Collector(
        store, CollectorSettings("c", (session.temp_dir,), 0.05, find_processes=False), said.append
    )
    with ThreadPoolExecutor() as pool:
        outcome = pool.submit(collector.run, stop)
        try:
            wait_until(lambda: store.entries(run.catalog), 30, "a summary")
            store.put(run.tombstone, b"{}")
            wait_until(lambda: said, 30, "the collector to notice")
            session.append("x.log", "more\n")
        finally:
            stop.set()
    assert (outcome.result().pruned, outcome.result().unsaved) == ((SESSION,), ())
    assert [f"{SESSION} was pruned" in message for message in said] == [True]
