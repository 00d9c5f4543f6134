"""Outcomes, causes and their counts, in `ls` and in the cache."""

import json

import pytest

from raykeeper.diagnose.briefs import cache, reading
from raykeeper.diagnose.briefs.model import THE_RUN, Brief, BriefCause, brief_run
from raykeeper.diagnose.briefs.tally import count_causes, failing_hosts
from raykeeper.history.archive import Archive
from raykeeper.history.jobs import JobRecords, settle_jobs
from raykeeper.history.model import Run
from raykeeper.history.outcomes import NOT_STARTED, Cutoff
from raykeeper.records.witness import ProcessExit
from tests.doubles.sessions import Session
from tests.server.serving import session_name, write_job

_TOLD = {"signal": "SIGTERM", "signal_time": "50.000"}
_ENDED, _JUST_STOPS = Cutoff(99_000, ""), Cutoff(99_000, "", just_stops=True)


def _under_run(status, **facts):
    return {"command": "go.sh", "exit_status": str(status), "exit_time": "60.000", **facts}


def _outcomes(statuses, facts=None, ending=_ENDED, state="ended", cause=None, rays="SUCCEEDED", lines="abc"):
    """Of the run, and of a driver for each status. None is an exit that nobody saw."""
    rows = [
        {"job_id": f"0{n}", "status": rays, "start_time": n * 1000, "entrypoint": lines[n - 1]}
        | {"driver_node_id": "node", "driver_info": {"pid": n}}
        for n in range(1, len(statuses) + 1)
    ]
    exits = [ProcessExit(55 + n, n, "driver", one) for n, one in enumerate(statuses, 1) if one is not None]
    jobs = settle_jobs(JobRecords(rows, exits={"node": exits}, facts=facts or {}, ending=ending))
    run = Run("r", "c", state, 0, 99, 1, 0, 0, 0, 0, facts or {})
    brief = brief_run(run, jobs, (), dict.fromkeys(["01", THE_RUN], cause) if cause else {}, 100)
    for job in brief.jobs:
        assert (job.row["status"] == "FAILED") >= (job.brief.outcome == "failed" and cause is None)
    return " ".join([brief.brief.outcome + ":", *(job.brief.outcome for job in reversed(brief.jobs))])


@pytest.mark.parametrize(
    ("statuses", "known", "expected"),
    [
        ([], {"facts": _under_run(2)}, "failed:"),
        ([], {"facts": {"command": "a", "ended": NOT_STARTED}}, "failed:"),
        ([], {}, "unknown:"),
        ([1, 0], {"facts": _under_run(0)}, "failed: failed succeeded"),
        ([1, 0], {"facts": _under_run(0), "lines": "aa"}, "succeeded: failed succeeded"),
        ([0], {"facts": _under_run(3)}, "failed: succeeded"),
        ([-6, 1], {"facts": _under_run(143, **_TOLD)}, "interrupted: interrupted interrupted"),
        ([15], {"facts": _under_run(15, stall_timeout="1 min", **_TOLD)}, "failed: failed"),
        ([15], {"facts": _under_run(0, command="pool.py")}, "succeeded: interrupted"),
        ([0, -11], {"rays": "RUNNING"}, "failed: succeeded failed"),
        ([None], {}, "unknown: unknown"),
        ([None], {"rays": "RUNNING", "ending": _JUST_STOPS}, "unknown: unknown"),
        ([None], {"rays": "RUNNING", "state": "silent"}, "unknown: unknown"),
        ([None], {"rays": "RUNNING"}, "interrupted: interrupted"),
        ([None], {"rays": "RUNNING", "cause": BriefCause("gcs-died", "", is_fatal=True)}, "failed: failed"),
        ([1, None], {"rays": "RUNNING", "ending": None, "state": "live"}, "running: failed running"),
    ],
)
def test_the_outcome_of_a_run_and_its_jobs(statuses, known, expected):
    assert _outcomes(statuses, **known) == expected


def _failure(host, cause="cuda-error", likeness="", **more):
    return Brief("failed", 1, BriefCause(cause, "", likeness, host, **more), hosts=(host,))


def test_two_bugs_are_two_causes():
    briefs = [_failure("a", "user-exception", line) for line in ("x.py:1", "x.py:2", "x.py:2")]
    assert [(one.failures, one.example.likeness) for one in count_causes(briefs)] == [
        (2, "x.py:2"),
        (1, "x.py:1"),
    ]


@pytest.mark.parametrize(
    ("failures", "expected"),
    [
        ([_failure("a")] * 3, [("a", 3, 4)]),
        ([_failure("a")] * 2, []),
        ([_failure("a", is_of_a_node=True)] * 2, [("a", 2, 3)]),
        ([_failure("a"), _failure("b")] * 4, []),
    ],
)
def test_a_host_stands_out_only_if_it_is_worse_than_the_others(failures, expected):
    well = [Brief("succeeded", 1, hosts=(host,)) for host in "abbb"]
    assert failing_hosts([*failures, *well]) == expected


@pytest.fixture
def three_runs(tmp_path, cli, monkeypatch):
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path / "cache"))
    trace = "Traceback (most recent call last):\n  File \"/w/a.py\", line 3, in f\nKeyError: '\x1b]0;x'\n"
    for day, status in enumerate(("FAILED", "SUCCEEDED", "FAILED"), 1):
        session = Session(tmp_path / "ray", session_name(day)).start_node(f"{day}" * 56, head=True)
        write_job(session, "nightly", trace, status)
    cli("import", tmp_path / "ray")


def test_ls_filters_by_outcome_and_time_and_counts_causes(three_runs, cli):
    done = cli("ls", "--failed")
    assert done.stdout.count(b"user-exception: KeyError") == 2
    assert "2  user-exception: KeyError" in done.stderr
    assert b"\x1b" not in done.stdout

    def listed(*words):
        return [(one["outcome"], one["cause"]) for one in json.loads(cli("ls", *words, "--json").stdout)]

    assert listed("--outcome", "succeeded") == [("succeeded", None)]
    assert listed("jobs", "--failed") == [("failed", "user-exception")] * 2
    assert listed("jobs", "--since", "1h") == []
    assert len(listed("--since", "1h")) == 3
    assert "for runs and jobs" in cli("ls", "tasks", "--failed", status=2).stderr


def test_a_cause_is_worked_out_once_for_each_set_of_rules(three_runs, store, monkeypatch):
    examined, examine = [], reading._examine
    monkeypatch.setattr(reading, "_examine", lambda *known: examined.append(1) or examine(*known))

    def causes():
        return [one.brief.cause and one.brief.cause.id for one in reading.briefs_of(Archive(store).views())]

    before, objects = causes(), store.entries("")
    assert examined == []
    monkeypatch.setattr(cache, "_rules", lambda: "corrected")
    assert (causes(), causes(), len(examined)) == (before, before, 2)
    assert store.entries("") == objects
