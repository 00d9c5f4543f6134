"""How `start` and `collect` tell of a stall, short of real Ray."""

import json
import time
from types import SimpleNamespace

import pytest
from click.testing import CliRunner

from raykeeper.archive.keys import RunKey
from raykeeper.cli import collect
from raykeeper.collect.collector import Collector
from raykeeper.host import memory_pressure, processes
from raykeeper.node import service, stall_watch
from raykeeper.node.plan import make_plan
from raykeeper.node.slots import claim_slot
from raykeeper.node.status import metrics
from tests.node.test_outside import free_port, get
from tests.testbed.waiting import wait_until


def test_start_journals_posts_and_measures_a_stall(store, session, tmp_path, monkeypatch):
    found = {"cause": "hang", "certainty": "certain", "outcome": "unknown", "summary": "They wait."}
    found["driver_pid"] = 1
    found |= {"jobs": ["01000000"], "node": None, "stuck_since": time.time() - 100, "seen_at": time.time()}
    settings, posted, port = [], [], free_port()
    monkeypatch.setenv("RAYKEEPER_RUNTIME_DIR", str(tmp_path / "runtime"))
    monkeypatch.setattr(processes, "adopt_orphans", lambda: None)
    monkeypatch.setattr(stall_watch, "findings_of", lambda *_: [found])
    real = service.BackgroundCollector
    monkeypatch.setattr(
        service, "BackgroundCollector", lambda *given: settings.append(given[1]) or real(*given)
    )
    plan = make_plan(["--address=127.0.0.1:1"], cluster="c", state_dir=None)
    webhook = SimpleNamespace(post=posted.append, wait=lambda _: None)
    node = service.NodeService(plan, store.inner, None, ("127.0.0.1", port), webhook)

    def gauge():
        return float(get(port, "/metrics")[1].partition('raykeeper_stall_seconds{cluster="c"}')[2].split()[0])

    with node.recording(claim_slot(plan), service.StopEvent(), print, print) as (journal, collector, stalls):
        journal.session_dir = session.logs.parent
        node.serve_metrics(collector, SimpleNamespace(reporter=SimpleNamespace(status=None)), stalls)
        assert gauge() == 0
        settings[0].on_stall(RunKey("c", "run"), {1})
        (event,) = wait_until(lambda: posted, what="the stall to be posted")
        assert gauge() >= 100

    assert (event["event"], event["finding"], "They wait." in event["text"]) == ("stall", found, True)
    assert json.loads(next(session.logs.iterdir()).read_text())["finding"] == found


@pytest.mark.parametrize(
    ("options", "limit", "asks_why"),
    [([], None, False), (["--metrics-port=9"], None, True), (["--metrics-port=9"], 256 << 20, False)],
)
def test_collect_asks_why_only_for_metrics_and_with_room(
    store, session, monkeypatch, options, limit, asks_why
):
    settings, snapshots = [], []
    monkeypatch.setattr(memory_pressure, "memory_group", lambda _: SimpleNamespace(limit=lambda: limit))
    monkeypatch.setattr(metrics, "serve_metrics", lambda *given: snapshots.append(given[2]()))
    monkeypatch.setattr(
        collect, "StopSignals", lambda stop: SimpleNamespace(drain=lambda run, *_: stop.set() or run())
    )
    monkeypatch.setattr(
        "raykeeper.collect.collector.Collector", lambda *given: settings.append(given[1]) or Collector(*given)
    )

    arguments = [f"--temp-dir={session.temp_dir}", f"--archive={store.location}", *options]
    CliRunner().invoke(collect.command, arguments, catch_exceptions=False)

    assert (bool(settings[0].on_stall), any(one.stalls for one in snapshots)) == (asks_why, asks_why)
