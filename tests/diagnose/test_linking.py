"""From evidence to ranked findings, with no archive."""

import signal
from dataclasses import replace

import pytest

from raykeeper.diagnose.evidence import (
    THE_COMMAND,
    Evidence,
    JobEvidence,
    NodeEvidence,
    Said,
    TaskFailure,
    WorkerEvidence,
)
from raykeeper.diagnose.linking import diagnose
from raykeeper.diagnose.model import Quote
from raykeeper.diagnose.passage import Passage
from raykeeper.history.witnessed import WORKER, Exit
from raykeeper.raycompat import failures
from raykeeper.raycompat.daemons import AGENTS, GCS, RAYLET

HEAD, ONE, TWO = "a1" * 28, "b2" * 28, "c3" * 28
KILL = -signal.SIGKILL
CRASHED = "ray.exceptions.WorkerCrashedError: The worker died unexpectedly while executing this task."


def said(text, time):
    return Said(text, Quote("log", 1, text), time)


def node(id, *exits, **more):
    return NodeEvidence(id, f"node {id[:12]}", is_head=id == HEAD, exits=exits, **more)


def lost(id, time):
    return node(id, silent=True, last_write=time, gcs_verdict=said("health check failed", time + 20))


def worker(status, time=100, *, id="d4" * 28, on=ONE, job="02", **seen):
    exit = Exit(time, 7, WORKER, status, **seen) if status is not None else None
    return WorkerEvidence(id, on, 7, job, "train", said("A worker died", time), exit=exit)


def tasks(error_type, time=100, *, error="", count=1, on=ONE, job="02", workers=(), retried=False):
    return TaskFailure(
        "train", error_type, Passage.of("state", error), count, time, job, on, workers, "ref", retried
    )


def job(error=None, *, id="02", start=90, end=101, before="", outcome=None):
    output = f'{before}\nTraceback (most recent call last):\n  File "a.py", line 1, in f\n{error}\n'
    return JobEvidence(
        f"job {id}",
        id,
        id,
        outcome or ("failed" if error else "succeeded"),
        start,
        end,
        output=Passage.of("driver", output if error else before),
        node=HEAD,
    )


def causes(**evidence):
    return [found.cause for found in diagnose(Evidence("run", **evidence))]


@pytest.mark.parametrize(
    ("status", "seen", "cause", "certainty"),
    [
        (3, {}, "worker-called-exit", "certain"),
        (-signal.SIGSEGV, {}, "native-crash", "certain"),
        (KILL, {"cgroup_ooms": 1, "host_ooms": 1}, "kernel-oom", "certain"),
        (KILL, {"cgroup_ooms": 0, "host_ooms": 1}, "kernel-oom", "likely"),
        (KILL, {"cgroup_ooms": 0, "host_ooms": 0}, "worker-killed", "certain"),
        (KILL, {}, "worker-killed", "likely"),
        (None, {}, "worker-vanished", "likely"),
    ],
)
def test_certainty_needs_the_alternatives_ruled_out(status, seen, cause, certainty):
    (found,) = diagnose(Evidence("run", workers=[worker(status, **seen)]))

    assert (found.cause, found.certainty) == (cause, certainty)
    assert (found.to_settle is None) == (certainty == "certain")


def test_an_agent_takes_its_raylet_its_tasks_and_the_job():
    blame = Passage.of("raylet", "The raylet exited immediately because one Ray agent failed, agent_name = x")
    dead = node(ONE, Exit(99, 5, AGENTS[0], KILL), Exit(99.2, 4, RAYLET, 1), raylet_log=blame)

    (found,) = diagnose(
        Evidence(
            "run",
            nodes=[node(HEAD), dead],
            workers=[worker(1, 99.5)],
            tasks=[tasks("NODE_DIED", count=500)],
            jobs=[job(f"ray.exceptions.NodeDiedError: Task failed because node {ONE} was dead")],
        )
    )

    assert (found.cause, found.outcome) == ("agent-failure", "fatal")
    assert found.casualties[-2:] == ("500 tasks train", "job 02")


def test_many_deaths_of_one_cause_are_one_finding():
    workers = [worker(-signal.SIGSEGV, 100 + n, id=f"{n:056x}") for n in range(200)]

    (found,) = diagnose(Evidence("run", workers=workers))

    assert (found.count, found.time) == (200, 100)


def test_what_was_survived_ranks_below_what_was_fatal():
    findings = diagnose(
        Evidence(
            "run",
            workers=[worker(-signal.SIGSEGV, 10, job="01"), worker(3, id="e5" * 28)],
            jobs=[job(id="01", start=5, end=20), job(CRASHED)],
        )
    )

    assert [(found.cause, found.outcome) for found in findings] == [
        ("worker-called-exit", "fatal"),
        ("native-crash", "recovered"),
    ]


@pytest.mark.parametrize("skew", [-20, 0, 20])
def test_a_node_whose_clock_is_off_still_explains_the_job(skew):
    dead = node(ONE, Exit(100 + skew, 4, RAYLET, KILL))

    assert causes(nodes=[dead], jobs=[job(CRASHED)]) == ["raylet-died"]


def test_each_job_gets_the_node_that_it_fell_with():
    nodes = [node(ONE, Exit(95, 4, RAYLET, KILL)), lost(TWO, 110)]
    warning = f"(raylet) The node with node id: {ONE} has been marked dead"
    jobs = [job(CRASHED, end=97), job(CRASHED, id="03", start=100, end=130, before=warning)]
    failed = [tasks("WORKER_DIED", 96), tasks("NODE_DIED", 130, on=TWO, job="03")]

    findings = diagnose(Evidence("run", nodes=nodes, tasks=failed, jobs=jobs))

    assert [(found.cause, found.casualties[-1]) for found in findings] == [
        ("raylet-died", "job 02"),
        ("node-lost", "job 03"),
    ]


def test_switching_the_machines_off_afterwards_explains_nothing():
    off = node(HEAD, silent=True, last_write=105)

    assert causes(nodes=[off], workers=[worker(None)], jobs=[job(CRASHED)]) == ["worker-vanished"]
    assert causes(nodes=[off], jobs=[job()]) == []


def test_a_dead_head_takes_the_job_that_it_still_calls_running():
    head = node(HEAD, Exit(100, 3, GCS, KILL))

    (found,) = diagnose(Evidence("run", nodes=[head], jobs=[job(outcome="running", end=None)]))

    assert (found.cause, found.casualties, found.outcome) == ("gcs-died", ("job 02",), "fatal")


@pytest.mark.parametrize(("dead", "found"), [(["raylet"], ["raylet-died"]), (["raylet", "gcs_server"], [])])
def test_a_gcs_that_ray_start_killed_after_its_raylet_is_no_forced_stop(dead, found):
    log = Passage.of("ray_process_exit.log", "".join(f"  {name} [exit code=-9]\n" for name in dead))
    head = node(HEAD, Exit(100, 4, RAYLET, KILL), Exit(100.2, 3, GCS, KILL), exit_log=log)

    assert causes(nodes=[head]) == found


def test_what_a_healthy_job_prints_is_not_evidence():
    assert causes(nodes=[node(HEAD)], jobs=[job(before="*** SIGSEGV received\nCUDA out of memory.")]) == []


@pytest.mark.parametrize(
    ("message", "intended"),
    [
        ("Task: TaskID(c2668a65) was cancelled. ", True),
        ("Exited because worker reached max_calls=1 for this method.", True),
        ("The actor is dead because it was killed by `ray.kill`.", True),
        ("The actor never ran - it was cancelled before it started running.", False),
        ("Failed to set up the environment max_calls_test", False),
    ],
)
def test_only_an_end_that_was_asked_for_is_intended(message, intended):
    assert failures.is_intended(message) == intended


def test_a_node_that_the_supervisor_killed_is_not_blamed_for_it():
    def ended_for(kind):
        entry = Said("...", Quote("events", 1, "..."), 100, kind, "node")
        return causes(nodes=[node(ONE, Exit(100.1, 5, RAYLET, KILL), journal=[entry])])

    assert ended_for("head-replaced") == ["gcs-unreachable"]
    assert ended_for("marked-dead") == ["heartbeat-lag"]
    assert ended_for("obituary") == ["raylet-died"]


def test_asked_about_one_node_it_tells_of_that_one():
    evidence = Evidence("run", nodes=[lost(ONE, 100), lost(TWO, 200)])
    (found,) = diagnose(evidence, lambda found: found.node == TWO)
    assert (TWO[:12] in found.summary, found.count) == (True, 1)


def test_slurms_end_explains_the_kills_that_followed_and_not_an_earlier_crash():
    facts = {"slurm_job": "7", "slurm_end": "time-limit", "slurm_end_time": "500"}
    workers = [worker(-signal.SIGSEGV, 100), worker(KILL, 501, id="e5" * 28)]
    assert causes(workers=workers, nodes=[lost(TWO, 502)], facts=facts) == [
        "slurm-time-limit",
        "native-crash",
    ]


@pytest.mark.parametrize(("elected_at", "is_told"), [(104, True), (80, False), (200, False)])
def test_a_lost_head_is_told_with_the_election_that_followed(elected_at, is_told):
    promotions = [said("The peers have elected b.", elected_at)]
    (found,) = diagnose(Evidence("run", nodes=[lost(HEAD, 100)], promotions=promotions))
    assert ("elected b" in found.summary) is is_told


def test_a_task_fell_with_its_worker_and_not_with_the_stop_that_followed():
    stopped = node(
        ONE, journal=[Said("Told to stop.", Quote("events", 1, ""), 102, "stopping")], last_write=102
    )
    died = tasks("WORKER_DIED", workers=("d4" * 28,))
    assert causes(nodes=[stopped], workers=[worker(-signal.SIGSEGV)], tasks=[died]) == ["native-crash"]


@pytest.mark.parametrize("error", ["", "ModuleNotFoundError: No module named '{}'", "ValueError: {}"])
def test_jobs_that_never_reached_ray_each_keep_their_own_cause(error):
    def failed(name, start):
        said = job(error.format(name), id=name, start=start, end=start + 1, outcome="failed")
        return replace(said, id=None, exit_status=1)

    evidence = Evidence("run", jobs=[failed("one", 90), failed("two", 95)])
    (found,) = diagnose(evidence, lambda found: "job two" in (found.subject, *found.casualties))
    assert (found.subject, found.casualties) == ("job two", ())
    assert "two" in found.summary


def test_the_command_fails_with_the_job_that_it_submitted():
    command = JobEvidence(THE_COMMAND, "run", None, "failed", end=102, exit_status=1)
    (found,) = diagnose(Evidence("run", jobs=[job("ValueError: x"), command]))
    assert (found.subject, found.casualties) == ("job 02", (THE_COMMAND,))


def test_the_signal_that_killed_the_command_is_surer_than_its_last_words():
    aborted = job(before="*** SIGABRT received at time=100 on cpu 0 ***\n", outcome="failed")
    (found,) = diagnose(Evidence("run", jobs=[replace(aborted, signal=signal.SIGABRT)]))
    assert (found.cause, found.certainty) == ("native-crash", "certain")


@pytest.mark.parametrize(("is_submitted", "casualties"), [(True, ()), (False, ("job script",))])
def test_another_submissions_crash_does_not_explain_a_script_that_failed_meanwhile(is_submitted, casualties):
    other = replace(job(), is_submitted=is_submitted)
    script = JobEvidence("job script", "script", None, "failed", 95, 101, exit_status=3, is_submitted=True)
    findings = diagnose(Evidence("run", workers=[worker(-signal.SIGSEGV)], jobs=[other, script]))
    assert [found.casualties for found in findings if found.cause == "native-crash"] == [casualties]
