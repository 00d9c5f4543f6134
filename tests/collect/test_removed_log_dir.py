"""A log directory that is removed or renamed, under a live Ray and after its end."""

import os
import shutil
import subprocess
import threading
from concurrent.futures import ThreadPoolExecutor

import pytest

from raykeeper.collect.collector import Collector
from raykeeper.collect.settings import CollectorSettings
from raykeeper.history.archive import Archive
from tests.doubles.recording import exported
from tests.testbed.waiting import wait_until

REMOVALS = {
    "logs removed": shutil.rmtree,
    "session removed": lambda logs: shutil.rmtree(logs.parent),
    "logs renamed": lambda logs: logs.rename(logs.with_name("logs.bak")),
    "session renamed": lambda logs: logs.parent.rename(f"{logs.parent}.bak"),
}


@pytest.fixture
def start(store, session, monkeypatch):
    """Starts a collector on a thread, and waits until it has stored something."""
    monkeypatch.setattr(Collector, "_discovery_pace", lambda *_: 0.02)
    stop = threading.Event()
    collector = Collector(
        store, CollectorSettings("c", (session.temp_dir,), 0.02, find_processes=False), print
    )
    with ThreadPoolExecutor() as pool:

        def start():
            pool.submit(collector.run, stop, 1)
            wait_until(lambda: store.entries("catalog") and collector.progress.sessions)
            return collector

        yield start
        stop.set()


def wait_for_a_look(collector):
    for _ in range(2):
        before = collector.progress
        wait_until(lambda before=before: collector.progress is not before)


def ended(store, collector):
    """The files and the reasons of the gaps, once the collector has let go by itself."""
    wait_until(lambda: not collector.progress.sessions, 10)
    assert [run.state for run in Archive(store).runs()] == ["ended"]
    files, gaps = exported(store)
    return files, [gap.reason for gap in gaps]


@pytest.mark.parametrize("removal", REMOVALS)
def test_open_files_outlive_their_directory(store, session, start, removal):
    with session.append("x.out", "before\n").open("ab", buffering=0) as file:
        collector = start()
        REMOVALS[removal](session.logs)
        wait_for_a_look(collector)
        file.write(b"after\n")

    assert ended(store, collector) == ({"x.out": b"before\nafter\n"}, ["removed"])


def test_a_write_shows_a_writer_that_the_kernel_does_not(store, session, start, monkeypatch):
    monkeypatch.setattr("raykeeper.collect.session.has_writer", lambda _: None, raising=False)
    with session.append("x.out", "before\n").open("ab", buffering=0) as file:
        collector = start()
        shutil.rmtree(session.logs)
        wait_for_a_look(collector)
        assert collector.progress.gaps == 0
        file.write(b"after\n")
        wait_until(lambda: collector.progress.gaps, 10)
    monkeypatch.setattr("raykeeper.collect.session_pool.QUIET_MEANS_ENDED", 0)

    assert ended(store, collector) == ({"x.out": b"before\nafter\n"}, ["removed"])


@pytest.mark.parametrize("is_live", [True, False])
def test_removal_is_a_gap_only_while_the_raylet_runs(store, session, start, tmp_path, monkeypatch, is_live):
    session.append("x.out", "all\n")
    program = shutil.copy(os.path.realpath("/bin/sh"), tmp_path / "raylet")
    words = [program, "-c", "read line", f"--log_dir={session.logs}"]
    with subprocess.Popen(words, stdin=subprocess.PIPE) as raylet:
        collector = start()
        if not is_live:
            raylet.communicate()
        shutil.rmtree(session.temp_dir)
        wait_for_a_look(collector)
    monkeypatch.setattr("raykeeper.collect.discovery._PROCESS_SCAN", 0)

    assert ended(store, collector) == ({"x.out": b"all\n"}, ["removed"] if is_live else [])
