"""From evidence to ranked findings, with no archive."""

import signal
from dataclasses import replace

import pytest

from raykeeper.diagnose.evidence.jobs import before_another_programs_error
from raykeeper.diagnose.evidence.model import THE_COMMAND, FailedStart, JobEvidence, RunEvidence, Statement
from raykeeper.diagnose.findings import VerdictScope, diagnose, ending_of
from raykeeper.diagnose.model import Quote
from raykeeper.diagnose.text.passage import Passage
from raykeeper.history.outcomes import JobEnd, end_of_command
from raykeeper.raycompat.logs import failures
from raykeeper.raycompat.process.daemons import AGENTS, GCS, RAYLET
from raykeeper.records.witness import DRIVER, ProcessExit
from tests.doubles.evidence import (
    ACTOR,
    CRASHED,
    DEAD,
    HEAD,
    KILL,
    NO_OOM,
    ONE,
    RAISED,
    TWO,
    actor_died,
    in_a_task,
    job,
    lost,
    node,
    said,
    stopped,
    tasks,
    traceback,
    worker,
)


def verdict(question=None, **evidence):
    return [
        (one.cause, one.certainty, one.outcome) for one in diagnose(RunEvidence("run", **evidence), question)
    ]


def causes(**evidence):
    return [found.cause for found in diagnose(RunEvidence("run", **evidence))]


@pytest.mark.parametrize(
    ("status", "seen", "cause", "certainty"),
    [
        (3, {}, "worker-called-exit", "certain"),
        (-signal.SIGSEGV, {}, "native-crash", "certain"),
        (KILL, {"cgroup_ooms": 1, "host_ooms": 1}, "kernel-oom", "certain"),
        (KILL, {"cgroup_ooms": 0, "host_ooms": 1}, "worker-killed", "likely"),
        (KILL, {"cgroup_ooms": 0, "host_ooms": 0}, "worker-killed", "certain"),
        (KILL, {}, "worker-killed", "likely"),
        (None, {}, "worker-vanished", "likely"),
    ],
)
def test_certainty_needs_the_alternatives_ruled_out(status, seen, cause, certainty):
    (found,) = diagnose(RunEvidence("run", workers=[worker(status, **seen)]))

    assert (found.cause, found.certainty) == (cause, certainty)
    assert (found.to_settle is None) == (certainty == "certain")


def test_an_agent_takes_its_raylet_its_tasks_and_the_job():
    blame = Passage.of("raylet", "The raylet exited immediately because one Ray agent failed, agent_name = x")
    dead = node(ONE, ProcessExit(99, 5, AGENTS[0], KILL), ProcessExit(99.2, 4, RAYLET, 1), raylet_log=blame)

    (found,) = diagnose(
        RunEvidence(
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

    (found,) = diagnose(RunEvidence("run", workers=workers))

    assert (found.count, found.time) == (200, 100)


def test_what_was_survived_ranks_below_what_was_fatal():
    findings = diagnose(
        RunEvidence(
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
    dead = node(ONE, ProcessExit(100 + skew, 4, RAYLET, KILL))

    assert causes(nodes=[dead], jobs=[job(CRASHED)]) == ["raylet-died"]


def test_each_job_gets_the_node_that_it_fell_with():
    nodes = [node(ONE, ProcessExit(95, 4, RAYLET, KILL)), lost(TWO, 110)]
    warning = f"(raylet) The node with node id: {ONE} has been marked dead"
    jobs = [job(CRASHED, end=97), job(CRASHED, id="03", start=100, end=130, before=warning)]
    failed = [tasks("WORKER_DIED", 96), tasks("NODE_DIED", 130, on=TWO, job="03")]

    findings = diagnose(RunEvidence("run", nodes=nodes, tasks=failed, jobs=jobs))

    assert [(found.cause, found.casualties[-1]) for found in findings] == [
        ("raylet-died", "job 02"),
        ("node-lost", "job 03"),
    ]


def test_switching_the_machines_off_afterwards_explains_nothing():
    off = node(HEAD, silent=True, last_write=105)

    assert causes(nodes=[off], workers=[worker(None)], jobs=[job(CRASHED)]) == ["worker-vanished"]
    assert causes(nodes=[off], jobs=[job()]) == []


def test_a_dead_head_takes_the_job_that_it_still_calls_running():
    head = node(HEAD, ProcessExit(100, 3, GCS, KILL))

    (found,) = diagnose(RunEvidence("run", nodes=[head], jobs=[job(outcome="running", end=None)]))

    assert (found.cause, found.casualties, found.outcome) == ("gcs-died", ("job 02",), "fatal")


@pytest.mark.parametrize(("dead", "found"), [(["raylet"], ["raylet-died"]), (["raylet", "gcs_server"], [])])
def test_a_gcs_that_ray_start_killed_after_its_raylet_is_no_forced_stop(dead, found):
    log = Passage.of("ray_process_exit.log", "".join(f"  {name} [exit code=-9]\n" for name in dead))
    head = node(HEAD, ProcessExit(100, 4, RAYLET, KILL), ProcessExit(100.2, 3, GCS, KILL), exit_log=log)

    assert causes(nodes=[head]) == found


@pytest.mark.parametrize("is_witnessed", [False, True])
@pytest.mark.parametrize(
    ("dead", "cause", "words"),
    [("gcs_server", "gcs-died", "The GCS of"), ("dashboard", "raylet-died", "The dashboard of")],
)
def test_the_daemon_that_ray_start_found_dead_is_the_cause(dead, cause, words, is_witnessed):
    exits = [ProcessExit(100, 3, GCS, KILL), ProcessExit(100.2, 4, RAYLET, KILL)] if is_witnessed else []
    head = node(
        HEAD,
        *exits,
        exit_log=Passage.of("ray_process_exit.log", f"  {dead} [exit code=-9 (signal 9)]\n"),
        agent_log=Passage.of("dashboard_agent.log", "Raylet is terminated. Termination is unexpected."),
    )

    (found,) = diagnose(RunEvidence("run", nodes=[head]))

    assert (found.cause, found.certainty) == (cause, "certain")
    assert found.summary.startswith(words)
    assert "SIGKILL" in found.summary


def test_the_stop_after_a_drivers_exit_is_not_its_cause_although_ray_dates_its_leaving_later():
    head = node(HEAD, raylet_log=Passage.of("raylet.out", "raylet received SIGTERM\n"), last_write=100.1)
    driver = JobEvidence("job 02", "run", "02", JobEnd("failed", 3, 99.9), left=100.999, node=HEAD)

    assert causes(nodes=[head], jobs=[driver], facts={"exit_time": "100.000"}) == ["unknown"]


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
        entry = Statement("...", Quote("events", 1, "..."), 100, kind, "node")
        return causes(nodes=[node(ONE, ProcessExit(100.1, 5, RAYLET, KILL), journal=[entry])])

    assert ended_for("head-replaced") == ["gcs-unreachable"]
    assert ended_for("marked-dead") == ["heartbeat-lag"]
    assert ended_for("obituary") == ["raylet-died"]


def test_a_node_that_a_new_head_marked_dead_is_not_told_to_tune_rays_health_checks():
    reason = said(f"Unexpected termination: raykeeper: {failures.STRUCK_OFF} c became the head.", 90)
    struck = node(ONE, gcs_verdict=reason, journal=[said("...", 100, "marked-dead")])

    (found,) = diagnose(RunEvidence("run", nodes=[struck]))

    assert "elected a new head" in found.summary
    assert ("--failover-after" in found.fix, "RAY_health" in found.fix) == (True, False)


@pytest.mark.parametrize("in_slurm", [True, False])
def test_a_silent_node_of_a_slurm_job_may_only_have_lost_its_step(in_slurm):
    (found,) = diagnose(RunEvidence("run", nodes=[replace(lost(ONE, 100), in_slurm=in_slurm)]))
    assert ("step was killed" in found.summary) is in_slurm


def test_an_error_of_ray_start_is_not_the_programs():
    error = "ValueError: Attempting to start raylet with 2 GPU, but CUDA_VISIBLE_DEVICES contains ['1']."
    start = FailedStart("n1", Passage.of("start", traceback(error)), [], [], 100)

    (found,) = diagnose(RunEvidence("run", failed_starts=[start]))

    assert (found.cause, found.summary) == ("unknown", f"Ray did not start on n1: {error}")


def test_asked_about_one_node_it_tells_of_that_one():
    evidence = RunEvidence("run", nodes=[lost(ONE, 100), lost(TWO, 200)])
    (found,) = diagnose(evidence, VerdictScope(wanted=lambda found: found.node == TWO))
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
    (found,) = diagnose(RunEvidence("run", nodes=[lost(HEAD, 100)], promotions=promotions))
    assert ("elected b" in found.summary) is is_told


@pytest.mark.parametrize(("elected_at", "is_told"), [(104, True), (120, False)])
def test_a_head_that_restarted_in_place_is_not_told_with_a_later_election(elected_at, is_told):
    promotions = [said("The peers have elected b.", elected_at)]
    (found,) = diagnose(
        RunEvidence("run", nodes=[node(HEAD, ProcessExit(100, 4, GCS, KILL))], promotions=promotions)
    )
    assert ("elected b" in found.summary) is is_told


def test_of_two_elections_a_node_is_told_with_the_one_that_marked_it_dead():
    promotions = [
        said("The peers have elected a, in round 2.", 99),
        said("The peers have elected c, again.", 112),
    ]
    reason = said(f"raykeeper: {failures.STRUCK_OFF} c became the head.", 113)

    (found,) = diagnose(
        RunEvidence("run", nodes=[replace(lost(ONE, 100), gcs_verdict=reason)], promotions=promotions)
    )

    assert "elected c" in found.summary


def test_a_node_that_went_down_with_its_machine_is_told_though_ray_never_missed_it():
    assert causes(nodes=[node(HEAD, silent=True, last_write=100)]) == []
    assert causes(nodes=[node(HEAD, journal=[said("...", 130, "host-restarted")])]) == ["node-lost"]


@pytest.mark.parametrize(("left", "first"), [(100.7, "unknown"), (102, "preemption")])
def test_a_drained_node_that_waited_for_a_job_did_not_end_it(left, first):
    reason = said("death reason = AUTOSCALER_DRAIN_PREEMPTED, death message = kernel patch", 101.8)
    driver = job(status=1, end=left, node=ONE)

    assert causes(nodes=[node(ONE, gcs_verdict=reason)], jobs=[driver])[0] == first


def test_a_job_that_was_stopped_is_not_blamed_on_a_request_that_may_be_anyones():
    complaint = said("Error: No available node types can fulfill resource request {'b': 0.01}.", 95)
    jobs = [job(outcome="stopped"), job(id="03", end=200)]

    assert verdict(VerdictScope("02"), scheduling=[complaint], jobs=jobs) == []


def test_a_task_fell_with_its_worker_and_not_with_the_stop_that_followed():
    died = tasks("WORKER_DIED", workers=(DEAD,))
    assert causes(nodes=[stopped(ONE, 102)], workers=[worker(-signal.SIGSEGV)], tasks=[died]) == [
        "native-crash"
    ]


@pytest.mark.parametrize("error", ["", "ModuleNotFoundError: No module named '{}'", "ValueError: {}"])
def test_jobs_that_never_reached_ray_each_keep_their_own_cause(error):
    def failed(name, start):
        said = job(error.format(name), id=name, start=start, end=start + 1, status=1)
        return replace(said, id=None, submission=name)

    evidence = RunEvidence("run", jobs=[failed("one", 90), failed("two", 95)])
    (found,) = diagnose(evidence, VerdictScope("two"))
    assert (found.subject, found.casualties) == ("job two", ())
    assert "two" in found.summary


@pytest.mark.parametrize("printed", ["Job 'sub' failed", ""])
def test_the_command_fails_with_the_job_that_it_submitted(printed):
    command = JobEvidence(
        THE_COMMAND, "run", None, JobEnd("failed", 1, 102), stdout=Passage.of("out", printed), is_command=True
    )
    evidence = RunEvidence("run", jobs=[job("ValueError: x", submission="sub"), command])
    (found,) = diagnose(evidence)
    assert (found.subject, found.casualties) == ("job 02", (THE_COMMAND,))


def test_the_signal_that_killed_the_command_is_surer_than_its_last_words():
    aborted = job("ValueError: handled", after="*** SIGABRT received at time=100 on cpu 0 ***\n", status=-6)
    assert verdict(jobs=[aborted]) == [("native-crash", "certain", "fatal")]


def test_another_submissions_crash_does_not_explain_a_script_that_failed_meanwhile():
    script = JobEvidence("job script", "script", None, JobEnd("failed", 3), 95, 101, submission="script")
    assert verdict(workers=[worker(-signal.SIGSEGV)], jobs=[job(submission="other"), script]) == [
        ("unknown", "possible", "fatal"),
        ("native-crash", "certain", "recovered"),
    ]


def test_a_handled_error_is_survived_and_the_drivers_own_is_the_cause():
    handled = tasks(RAISED, 95, error=in_a_task("ValueError: oops"))
    first, second = diagnose(RunEvidence("run", tasks=[handled], jobs=[job("ZeroDivisionError: by zero")]))
    assert (first.error, first.certainty, first.outcome) == ("ZeroDivisionError: by zero", "certain", "fatal")
    assert (second.error, second.outcome) == ("ValueError: oops", "recovered")


def test_the_task_whose_error_ended_the_job_is_not_also_listed_as_survived():
    error = in_a_task("KeyError: 'reward'")
    failed = [tasks(RAISED, error=error, count=3)]
    (found,) = diagnose(
        RunEvidence("run", tasks=failed, jobs=[job(f"ray.exceptions.RayTaskError(KeyError): {error}")])
    )
    assert (found.where, found.count, found.casualties) == ("a.py:4", 3, ("3 tasks train",))


@pytest.mark.parametrize(
    ("ending", "expected"),
    [
        ({}, ("user-exception", "certain")),
        ({"after": "giving up"}, ("user-exception", "likely")),
        ({"is_drowned": True}, ("user-exception", "likely")),
        ({"status": 3}, ("user-exception", "likely")),
        ({"status": 3, "after": "accuracy is too low"}, ("user-exception", "possible")),
        (
            {"after": "\n".join(f"2026-01-01 10:00:0{n},000 INFO epoch {n}" for n in range(3))},
            ("unknown", "possible"),
        ),
        ({"after": "trained\ncp: cannot stat 'model.pt'"}, ("unknown", "possible")),
        ({"after": "(raylet) The node has been marked dead\n\t(2) lagging"}, ("user-exception", "certain")),
        ({"went_on": True}, ("unknown", "possible")),
    ],
)
def test_a_traceback_is_certain_only_if_nothing_shows_that_it_was_caught(ending, expected):
    assert verdict(jobs=[job("ValueError: x", **ending)])[0][:2] == expected


def test_an_actor_is_found_by_its_id_and_not_by_nearness_in_time():
    named = worker(-signal.SIGSEGV, 91, actor=ACTOR)
    nearer = worker(KILL, 100.9, id="e5" * 28, actor="07" * 16, **NO_OOM)
    assert verdict(workers=[named, nearer], jobs=[job(actor_died())]) == [
        ("native-crash", "certain", "fatal"),
        ("worker-killed", "likely", "recovered"),
    ]


def test_an_actor_that_died_with_its_owner_leads_to_the_owner():
    owner = worker(-signal.SIGSEGV, 99, id="e5" * 28)
    child = replace(worker(None, actor=ACTOR), report=said(f"its owner has died. Owner Id: {owner.id}", 100))
    assert causes(workers=[owner, child], jobs=[job(actor_died())]) == ["native-crash"]


@pytest.mark.parametrize(
    ("source", "expected"), [("ray.get(load.remote())", "certain"), ("ray.get(refs)", "likely")]
)
def test_an_error_without_an_id_is_certain_only_with_one_suspect(source, expected):
    workers = [worker(3, 99, id="e5" * 28), worker(-signal.SIGSEGV, name="load")]
    failed = job(traceback(CRASHED, source=source))
    assert verdict(workers=workers, jobs=[failed])[0] == ("native-crash", expected, "fatal")


def test_a_rank_that_lost_its_peer_is_tied_to_it_by_time_and_so_never_certainly():
    echo = "RuntimeError: [gloo/transport/tcp/pair.cc:534] Connection closed by peer [10.0.0.1]:3"
    failed = job(f"ray.exceptions.RayTaskError(RuntimeError): {in_a_task(echo)}")
    killed = worker(KILL, actor=ACTOR, **NO_OOM)
    assert verdict(workers=[killed], jobs=[failed]) == [("worker-killed", "likely", "fatal")]


@pytest.mark.parametrize("stop", [{"exit_time": "101.500"}, {}])
def test_the_stop_that_follows_a_failure_is_never_its_cause(stop):
    found = verdict(
        nodes=[stopped(HEAD, 101.6)], workers=[worker(None, on=HEAD)], jobs=[job(CRASHED)], facts=stop
    )
    assert [cause for cause, *_ in found] == ["worker-vanished"]


@pytest.mark.parametrize(
    ("kind", "facts", "expected"),
    [
        ("stopping", {"exit_time": "99.000"}, []),
        ("stop-requested", {}, []),
        ("stopping", {}, ["node-stopped"]),
    ],
)
def test_work_that_an_intended_stop_cut_off_is_no_failure(kind, facts, expected):
    going = job(outcome="cut off", end=None)
    evidence = RunEvidence("run", [stopped(HEAD, 100, kind)], jobs=[going], facts=facts)
    assert [found.cause for found in diagnose(evidence)] == expected
    on_purpose = "Still going when the cluster was stopped on purpose: job 02."
    assert ending_of(evidence, VerdictScope(), diagnose(evidence)) == (None if expected else on_purpose)


def test_a_driver_that_ended_with_a_head_is_not_said_to_have_ended_with_the_cluster():
    ended = replace(job(end=100), end=JobEnd("cut off", with_its_node=True))
    evidence = RunEvidence("run", [stopped(HEAD, 100, "handed-over")], jobs=[ended])
    said = ending_of(evidence, VerdictScope(), diagnose(evidence))
    assert said == "Still going when its node was stopped on purpose: job 02."


def test_a_job_that_failed_of_an_intended_stop_still_has_its_finding():
    failed = job(f"ray.exceptions.NodeDiedError: Task failed because node {ONE} was dead")
    (found,) = diagnose(RunEvidence("run", [stopped(ONE, 100, "stop-requested")], jobs=[failed]))
    assert (found.outcome, found.summary) == ("fatal", f"`raykeeper stop` stopped node {ONE[:12]}.")


@pytest.mark.parametrize(("status", "expected"), [(0, []), (KILL, ["worker-killed"]), (1, ["unknown"])])
def test_a_scripts_own_ray_ends_with_it(status, expected):
    head = node(HEAD, ProcessExit(100, 4, RAYLET, KILL), ProcessExit(100, 3, GCS, KILL))
    exit = ProcessExit(100, 2, DRIVER, status, **NO_OOM)
    script = job(status=status, end=99.9, exit=exit, owns_ray=True, has_output=False)
    assert causes(nodes=[head], jobs=[script]) == expected


BANNER = "*** SIGTERM received at time=100 on cpu 0 ***"
TOLD = {"signal": "SIGTERM", "signal_time": "98.000", "exit_time": "101.000"}


@pytest.mark.parametrize(
    ("facts", "printed", "certainty", "words"),
    [
        ({"exit_status": "134", "exit_signal": "SIGABRT"}, BANNER, "certain", "cut short"),
        ({"exit_status": "134", "exit_signal": "SIGABRT", **TOLD}, "", "certain", "cut short"),
        ({"exit_status": "15"}, BANNER, "certain", "SIGTERM ended"),
        ({"exit_status": "15"}, "", "likely", "SIGTERM ended"),
        ({"exit_status": "1"}, traceback("KeyboardInterrupt"), "certain", "Ctrl-C"),
        ({"exit_status": "129", "exit_signal": "SIGHUP"}, "", "certain", "SIGHUP"),
        ({"exit_status": "1", **TOLD}, traceback("OSError: disk"), "likely", "after OSError: disk"),
        ({"ended": "raykeeper was killed"}, "", "certain", "itself was killed"),
    ],
)
def test_a_signal_from_outside_is_an_interruption_and_no_crash(facts, printed, certainty, words):
    command = replace(job(before=printed, is_command=True), end=end_of_command(facts))
    (found,) = diagnose(RunEvidence("run", jobs=[command]))
    assert (found.cause, found.certainty, words in found.summary) == ("interrupted", certainty, True)


@pytest.mark.parametrize(
    ("complaint", "first"),
    [
        ("Error: No available node types can fulfill resource request {'GPU': 1.0}.", "unschedulable"),
        ("The actor or task with ID 1 cannot be scheduled right now. It requires {CPU: 1}", "interrupted"),
    ],
)
def test_a_job_that_was_given_up_on_is_told_what_it_could_never_have(complaint, first):
    assert causes(scheduling=[said(complaint, 95)], jobs=[job(status=-signal.SIGINT)]) == [first]


def test_each_job_has_its_own_finding_and_one_that_succeeded_has_none():
    missing = "ModuleNotFoundError: No module named '{}'"
    jobs = [
        job(missing.format("torch"), id="01"),
        job(id="02"),
        job(missing.format("pandas"), id="03", end=110),
    ]
    evidence = RunEvidence("run", jobs=jobs)
    assert [(found.subject, found.count) for found in diagnose(evidence)] == [("job 01", 1), ("job 03", 1)]
    assert diagnose(evidence, VerdictScope("02")) == []


def test_a_nodes_death_is_fatal_to_one_job_and_survived_by_another():
    evidence = {
        "nodes": [node(ONE, ProcessExit(100, 4, RAYLET, KILL))],
        "tasks": [tasks("NODE_DIED"), tasks("NODE_DIED", job="03", retried=True)],
        "jobs": [job(CRASHED), job(id="03", end=200)],
    }
    assert verdict(VerdictScope("02"), **evidence) == [("raylet-died", "certain", "fatal")]
    assert verdict(VerdictScope("03"), **evidence) == [("raylet-died", "certain", "recovered")]


@pytest.mark.parametrize("outcome", ["running", "unknown"])
def test_an_error_that_may_have_been_caught_is_not_certain(outcome):
    raised = tasks(RAISED, error=in_a_task("ValueError: x"))
    assert verdict(tasks=[raised], jobs=[job(outcome=outcome)]) == [("user-exception", "likely", "unknown")]


def test_a_drain_is_told_with_its_reason_whatever_became_of_the_raylet():
    drain = said("death reason = AUTOSCALER_DRAIN_PREEMPTED, death message = spot notice node_id=1", 100)
    drained = node(ONE, ProcessExit(100.1, 4, RAYLET, -signal.SIGABRT), gcs_verdict=drain)
    (found,) = diagnose(RunEvidence("run", [drained]))
    assert (found.cause, found.summary.endswith("The reason given: spot notice")) == ("preemption", True)


def test_a_hosts_name_does_not_choose_the_log():
    dead = replace(node(ONE, ProcessExit(100, 4, RAYLET, KILL)), name="node b2 (k3s-agent-1)")
    (found,) = diagnose(RunEvidence("run", [dead]))
    assert (found.part, "'raylet*'" in found.more) == (RAYLET, True)


def test_a_failed_start_is_one_finding():
    log = Passage.of("raylet.out", "OSError: [Errno 28] No space left on device")
    start = FailedStart("gpu-1", log, [log, log], [HEAD])
    (found,) = diagnose(
        RunEvidence("run", [node(HEAD, ProcessExit(100, 4, RAYLET, 1))], failed_starts=[start])
    )
    assert (found.cause, found.count, found.outcome) == ("disk-full", 1, "fatal")


@pytest.mark.parametrize(
    ("stated", "status", "words"),
    [
        ("Worker exits with an exit code 5.", 0, "called `sys.exit`, with status 5"),
        ("Worker exits with an exit code 5.", KILL, "called `sys.exit`, with status 5"),
        ("Worker exits with an exit code 1. The process receives a SIGTERM.", 1, "got SIGTERM"),
    ],
)
def test_what_ray_caught_is_surer_than_the_status_that_followed(stated, status, words):
    (found,) = diagnose(RunEvidence("run", workers=[replace(worker(status), report=said(stated, 100))]))
    assert (found.certainty, words in found.summary) == ("certain", True)


def test_a_killed_driver_does_not_take_on_a_kill_that_it_survived():
    found = verdict(workers=[worker(KILL, 95, **NO_OOM)], jobs=[job(status=KILL)])
    assert [outcome for *_, outcome in found] == ["fatal", "recovered"]


def test_a_workers_line_that_cut_into_the_traceback_does_not_hide_it():
    relayed = "\x1b[36m(train pid=7)\x1b[0m batch 2\n"
    error = f"    ^^^{relayed}{relayed}^^^\nKeyError{relayed}: 'label'"
    (found,) = diagnose(RunEvidence("run", jobs=[job(error)]))
    assert (found.error, found.certainty) == ("KeyError: 'label'", "certain")


def test_what_run_ends_after_its_command_is_no_failure():
    ended = replace(worker(1, 103), report=said("The process receives a SIGTERM.", 103))
    assert causes(workers=[ended], facts={"exit_time": "101.000"}) == []


def test_a_driver_that_exited_with_0_is_not_blamed_for_the_shell_around_it():
    shell = job(
        before="cp: cannot stat 'x'", status=1, exit=ProcessExit(100.5, 2, DRIVER, 0), submission="sub"
    )
    assert verdict(workers=[worker(3)], jobs=[shell])[0] == ("unknown", "possible", "fatal")


def test_a_node_that_rays_broadcast_mentions_is_not_the_one_that_the_error_names():
    notice = f"(raylet) Raylet is terminated. Last lines:\n    [2026-01-01] IsAlive = 1 node_id={TWO}"
    nodes = [node(id, ProcessExit(100, 4, RAYLET, KILL)) for id in (ONE, TWO)]
    evidence = RunEvidence("run", nodes, jobs=[job(actor_died(), after=notice)], homes={ACTOR: ONE})
    assert diagnose(evidence)[0].node == ONE


def test_a_chain_is_no_surer_than_that_the_job_died_of_its_error():
    failed = job(traceback(CRASHED, top="main"), after="ERROR: giving up", status=4)
    assert verdict(workers=[worker(-signal.SIGSEGV)], jobs=[failed]) == [
        ("native-crash", "possible", "fatal")
    ]


@pytest.mark.parametrize(
    ("above", "last"),
    [
        (traceback("KeyError: 'x'"), "subprocess.CalledProcessError: Command 'b.py' returned 1."),
        ("Exception in thread T:\n" + traceback("KeyError: 'x'", top="run"), "_queue.Empty"),
        (
            "".join(f"(ServeReplica:a:D pid=3) {line}\n" for line in traceback("KeyError: 'x'").splitlines()),
            "urllib.error.HTTPError: HTTP Error 500: Internal Server Error",
        ),
    ],
    ids=["child", "thread", "replica"],
)
def test_an_error_that_only_reports_anothers_leads_to_that_one(above, last):
    (found,) = diagnose(RunEvidence("run", jobs=[job(last, before=above)]))
    assert (found.error, found.certainty) == ("KeyError: 'x'", "likely")


@pytest.mark.parametrize(("wants", "is_blamed"), [({"CPU"}, False), (set(), False), ({"CPU", "GPU"}, True)])
def test_a_request_that_cannot_be_placed_explains_only_the_job_that_made_it(wants, is_blamed):
    complaint = said(
        "Error: No available node types can fulfill resource request {'CPU': 1.0, 'GPU': 1.0}.", 95
    )
    jobs = [job("ray.exceptions.GetTimeoutError: Get timed out", wants=frozenset(wants)), job(id="03")]
    assert (causes(scheduling=[complaint], jobs=jobs)[0] == "unschedulable") is is_blamed


def test_a_command_that_ran_its_job_again_with_success_survived_it():
    jobs = [job("ValueError: x", was_retried=True), job(id="03", start=102, end=110, is_command=True)]
    assert verdict(jobs=jobs) == [("user-exception", "certain", "recovered")]
    assert ending_of(RunEvidence("run", jobs=jobs), VerdictScope()) == "Succeeded: the command."


@pytest.mark.parametrize(("died", "first"), [(92, "gcs-died"), (98.5, "interrupted")])
def test_a_command_that_was_interrupted_after_its_head_had_died_is_told_of_the_head(died, first):
    command = replace(job(is_command=True), end=end_of_command({"exit_status": "15", **TOLD}))
    assert causes(nodes=[node(HEAD, ProcessExit(died, 3, GCS, KILL))], jobs=[command])[0] == first


@pytest.mark.parametrize(
    ("error", "last_call", "expected"),
    [
        ("RuntimeError: 1 of 3 failed: ['WorkerCrashedError']", 100.5, ("native-crash", "likely")),
        ("RuntimeError: rollout worker failed", 99, ("native-crash", "likely")),
        ("RuntimeError: no result", 99, ("user-exception", "likely")),
        ("RuntimeError: no result", 100.5, ("user-exception", "certain")),
    ],
)
def test_a_death_that_the_program_retells_in_its_own_words_is_still_the_cause(error, last_call, expected):
    failed = job(traceback(error, source="raise RuntimeError(words) from None"), last_call=last_call)
    assert verdict(workers=[worker(-signal.SIGSEGV)], jobs=[failed])[0][:2] == expected


@pytest.mark.parametrize(("printed", "certainty"), [("", "likely"), ("step 1\n", "certain")])
def test_an_abort_may_be_rays_answer_to_sigterm_if_no_output_was_recorded(printed, certainty):
    assert verdict(jobs=[job(before=printed, status=-signal.SIGABRT)]) == [
        ("native-crash", certainty, "fatal")
    ]


def test_an_actor_that_is_named_without_a_traceback_is_followed():
    failed = job(before=actor_died().replace("ray.exceptions.ActorDiedError", "Error: training"), status=1)
    dead = worker(-signal.SIGSEGV, 91, actor=ACTOR)
    assert verdict(workers=[dead], jobs=[failed]) == [("native-crash", "likely", "fatal")]


@pytest.mark.parametrize("id", ["03", None])
def test_a_death_that_may_have_been_a_neighbours_is_not_told_of_a_healthy_submission(id):
    jobs = [replace(job(id=name, submission=name), id=id and name) for name in ("03", "04")]
    assert verdict(VerdictScope("03"), workers=[worker(-signal.SIGSEGV, job="09")], jobs=jobs) == []


def test_a_missing_command_is_told_by_the_shells_words_and_status():
    failed = job(before="preprocess ok\nrun.sh: line 3: upload: command not found", status=127)
    assert verdict(jobs=[failed]) == [("entrypoint-not-found", "certain", "fatal")]


def test_a_job_on_another_node_may_outlive_the_gcs():
    going = job(outcome="running", end=None, node=ONE)
    assert verdict(nodes=[node(HEAD, ProcessExit(100, 3, GCS, KILL))], jobs=[going])[0][2] == "unknown"


@pytest.mark.parametrize(
    ("status", "departures", "expected"),
    [(0, {}, []), (0, {"02": 100.4}, []), (1, {"02": 100.4}, ["unknown"])],
)
def test_a_worker_that_ray_clears_away_after_its_job_is_no_failure(status, departures, expected):
    ended = replace(worker(1, 100.5), report=said("The process receives a SIGTERM.", 100.5))
    assert causes(workers=[ended], jobs=[job(status=status)], departures=departures) == expected


def test_of_two_dead_nodes_the_one_that_died_after_the_job_is_not_its_cause():
    nodes = [node(ONE, ProcessExit(99, 4, RAYLET, KILL)), node(TWO, ProcessExit(115, 4, RAYLET, KILL))]
    failed = job("ray.exceptions.ObjectLostError: All copies of 1 have been lost due to node failure.")
    assert diagnose(RunEvidence("run", nodes, jobs=[failed]))[0].node == ONE


def test_rays_word_of_a_retry_is_not_the_jobs_error():
    notice = (
        "(raylet) Task f failed. There are 1 retries remaining, so the task will be retried. "
        'Error: User exception:\n  File "a.py", line 9, in f\n    raise OSError()\nOSError: busy\n'
    )
    (found,) = diagnose(RunEvidence("run", jobs=[job("KeyError: 'x'", after=notice)]))
    assert (found.error, found.certainty) == ("KeyError: 'x'", "certain")


def test_an_error_that_was_logged_as_a_warning_and_outlived_is_not_the_cause():
    failed = job(
        "ModuleNotFoundError: No module named 'flash_attn'",
        before="2026-01-01 10:00:00,000 WARNING using eager attention",
        after="2026-01-01 10:00:04,000 ERROR accuracy is below the gate",
        status=3,
    )
    assert causes(jobs=[failed]) == ["unknown"]


def test_what_a_job_printed_as_it_was_stopped_on_request_is_no_failure():
    cut_off = job(actor_died(), outcome="cut off", end=None)
    assert causes(nodes=[stopped(HEAD, 100, "stop-requested")], jobs=[cut_off]) == []


@pytest.mark.parametrize(
    ("end", "line", "expected"),
    [
        (JobEnd("failed", 1, outer=124), "timeout 14 python a.py", ("interrupted", "likely")),
        (JobEnd("failed", 124), "timeout -k 5 2h python a.py", ("interrupted", "likely")),
        (JobEnd("interrupted", -signal.SIGTERM, outer=124), "bash train.sh", ("interrupted", "certain")),
        (JobEnd("failed", 124), "python a.py", ("unknown", "possible")),
    ],
)
def test_the_status_of_timeout_is_a_time_limit(end, line, expected):
    (found,) = diagnose(RunEvidence("run", jobs=[replace(job(command_line=line), end=end)]))
    assert (found.cause, found.certainty) == expected
    assert "124" in found.evidence[0].text


def test_what_a_retry_made_good_gets_no_advice_to_retry():
    retried = [tasks("WORKER_DIED", workers=(DEAD,), retried=True)]
    (found,) = diagnose(RunEvidence("run", workers=[worker(KILL)], tasks=retried, jobs=[job()]))
    assert (found.outcome, "max_retries" in found.fix) == ("recovered", False)


TRIALS_FAILED = "2026-01-01 10:00:04,000\tERROR tune.py:1035 -- Trials did not complete: [obj_1, obj_2]\n"


@pytest.mark.parametrize(
    ("ending", "error", "certainty"),
    [
        (
            traceback("RuntimeError: No best trial found for the given metric: loss."),
            "KeyError: 'lr'",
            "likely",
        ),
        ("", "KeyError: 'lr'", "likely"),
        (traceback("KeyError: 'loss'"), "KeyError: 'loss'", "likely"),
    ],
)
def test_a_program_that_trips_over_failed_trials(ending, error, certainty):
    trials = tasks("TASK_EXECUTION_EXCEPTION", error=in_a_task("KeyError: 'lr'"), name="ImplicitFunc.train")
    failed = replace(job(status=1, last_call=100.5), output=Passage.of("out", TRIALS_FAILED + ending))

    first, *_ = diagnose(RunEvidence("run", tasks=[trials], jobs=[failed]))

    assert (first.error, first.certainty, first.outcome) == (error, certainty, "fatal")


def test_a_wait_that_ran_out_names_the_actor_that_got_no_node():
    waiting = replace(said("the actor Env, which asked for 1 CPU", 90), kind="actors")
    failed = job(
        "ray.exceptions.GetTimeoutError: Get timed out: some object(s) not ready.", unplaced=[waiting]
    )

    (found,) = diagnose(RunEvidence("run", jobs=[failed]))

    assert (found.cause, found.certainty, "Env" in found.summary) == ("unschedulable", "possible", True)


def test_an_earlier_switchover_does_not_make_a_later_end_intended():
    heads = [
        replace(stopped(HEAD, 50, "handed-over"), last_write=50),
        replace(node(ONE), is_head=True, last_write=90),
    ]
    evidence = RunEvidence("run", nodes=heads, jobs=[job(outcome="cut off", end=None)])

    assert "on purpose" not in ending_of(evidence, VerdictScope())


@pytest.mark.parametrize(
    ("reason", "words"),
    [
        ("No majority: 2 of the 3 peers are needed. No answer from a and b.", "too few of the other peers"),
        ("The peers have elected b.", "lost touch with the head"),
    ],
)
def test_a_head_that_lost_its_majority_is_not_blamed_for_it(reason, words):
    head = node(HEAD, journal=[said(f"Stopping the head here. {reason}", 50, "deposed")], last_write=50)

    assert [words in found.summary for found in diagnose(RunEvidence("run", nodes=[head]))] == [True]


@pytest.mark.parametrize(
    ("asked", "joined", "resources", "is_told"),
    [
        ("resource request {'CPU': 1.0, 'a': 0.01}.", 99, {"CPU": 2.0, "a": 1}, False),
        ("resource requests {'a': 0.01}*3.", 99, {"a": 1}, False),
        ("resource request {'CPU': 1.0, 'a': 0.01}.", 90, {"CPU": 2.0, "a": 1}, True),
        ("resource request {'CPU': 1.0, 'a': 0.01}.", 99, {"CPU": 2.0}, True),
        ("resource request {'memory': 1e+12}.", 99, {"memory": 1e9}, True),
        ("resource requests {'a': 0.01}*3, {'GPU': 1.0}*1.", 99, {"a": 1}, True),
        ("placement group requests {'a': 0.01}*3.", 99, {"a": 1}, True),
    ],
)
def test_a_request_that_a_later_node_has_room_for_is_not_told(asked, joined, resources, is_told):
    complaint = said(f"Error: No available node types can fulfill {asked} Add suitable node types.", 95)
    running = job(outcome="running", end=None)

    found = causes(scheduling=[complaint], arrivals=[(joined, resources)], jobs=[running])

    assert found == ["unschedulable"] * is_told


def own_raise(error):
    return f'Traceback (most recent call last):\n  File "a.py", line 9, in <module>\n    raise it\n{error}\n'


@pytest.mark.parametrize(
    "message",
    [
        "run gave up",
        "no success in 2 attempts",
        "max retries exceeded",
        "all 4 shards failed",
        "too many errors",
    ],
)
@pytest.mark.parametrize("is_logged", [True, False])
def test_a_retry_loop_that_gives_up_is_not_the_cause(message, is_logged):
    error = in_a_task("ModuleNotFoundError: No module named 'x'")
    failed = job(own_raise(f"RuntimeError: {message}"), before=error if is_logged else "", last_call=99)
    recorded = [] if is_logged else [tasks("TASK_EXECUTION_EXCEPTION", error=error)]

    assert verdict(tasks=recorded, jobs=[failed]) == [("import-error", "likely", "fatal")]


@pytest.mark.parametrize(("last_call", "certainty"), [(99, "likely"), (100.5, "certain")])
def test_an_error_over_missing_results_is_not_certainly_the_root(last_call, certainty):
    swallowed = tasks("TASK_EXECUTION_EXCEPTION", error=in_a_task("OSError: no weights"))
    failed = job("ZeroDivisionError: division by zero", last_call=last_call)

    first, second = diagnose(RunEvidence("run", tasks=[swallowed], jobs=[failed]))

    assert (first.error, first.certainty) == ("ZeroDivisionError: division by zero", certainty)
    assert ("got past" in second.fix) == (certainty == "certain")


@pytest.mark.parametrize(
    ("line", "cause"), [("auc is below 0.8", "unknown"), ("2 batches failed", "cuda-oom")]
)
def test_a_logged_error_that_work_followed_yields_to_another_reason(line, cause):
    error = in_a_task("RuntimeError: CUDA out of memory. Tried to allocate 2.00 GiB")
    handled = error.replace("in <module>", "in fit") + f"\n2026-01-01 10:00:04,000 ERROR [app] {line}\n"
    failed = replace(job(status=3, last_call=100.5), output=Passage.of("driver", handled))

    assert causes(tasks=[tasks("TASK_EXECUTION_EXCEPTION", error=error)], jobs=[failed])[0] == cause


def test_a_task_that_only_met_a_dead_actor_leads_to_that_actor():
    end_of_notice = (
        "on causes include: (1) the process was killed, (2) ray stop --force was called, or (3) it crashed."
    )
    failed = job(own_raise("RuntimeError: no progress after 3 attempts"), last_call=100.4)

    assert verdict(
        workers=[worker(KILL, actor=ACTOR, **NO_OOM)],
        tasks=[tasks(RAISED, 100.5, error=end_of_notice, name="step")],
        jobs=[failed],
    ) == [("worker-killed", "likely", "fatal")]


def test_nothing_is_certainly_survived_by_a_job_whose_end_is_not_proven():
    findings = diagnose(
        RunEvidence("run", workers=[worker(KILL, 92, **NO_OOM)], jobs=[job(status=3, last_call=99)])
    )

    (kill,) = [found for found in findings if found.cause == "worker-killed"]
    assert (kill.certainty, "got past" in kill.fix) == ("likely", False)


@pytest.mark.parametrize(
    ("error", "last_call", "cause"),
    [
        (own_raise("TimeoutError: could not reserve the workers"), None, "unschedulable"),
        (own_raise("ValueError: no such column"), None, "user-exception"),
        ("ray.exceptions.GetTimeoutError: Get timed out", 95, "hang"),
    ],
)
def test_a_placement_group_with_no_node_explains_only_a_wait_for_it(error, last_call, cause):
    group = replace(said("a placement group", 91), kind="placement_groups")

    assert causes(jobs=[job(error, unplaced=[group], wants=frozenset(), last_call=last_call)]) == [cause]


def test_a_wait_for_work_that_went_with_its_node():
    assert causes(
        nodes=[node(ONE, ProcessExit(95, 4, RAYLET, KILL))],
        tasks=[tasks("NODE_DIED", 96)],
        jobs=[job("ray.exceptions.GetTimeoutError: Get timed out")],
    ) == ["raylet-died"]


@pytest.mark.parametrize(
    "error",
    [
        "redis.exceptions.ConnectionError: Error 111 connecting to features:6379. Connection refused.",
        "_pickle.UnpicklingError: invalid load key, 'v'.",
    ],
)
def test_a_programs_own_redis_or_pickle_is_not_rays(error):
    assert causes(jobs=[job(error)]) == ["user-exception"]


def test_waiting_for_an_actor_that_the_program_killed_is_its_own_doing():
    error = f"{actor_died()}\nThe actor is dead because it was killed by `ray.kill`."
    assert causes(jobs=[job(error)]) == ["cancelled"]


def test_a_job_that_died_with_its_node_is_not_blamed_on_the_head_beside_it():
    message = Passage.of("state/jobs", f"Job supervisor actor died with node {ONE}.")
    failed = job(outcome="failed", end=120, node=ONE, message=message)

    found = diagnose(RunEvidence("run", nodes=[lost(HEAD, 100), lost(ONE, 101)], jobs=[failed]))

    assert [one.node for one in found if one.outcome == "fatal"] == [ONE]


def test_a_job_that_had_failed_is_not_blamed_on_its_machine_being_switched_off_later():
    failed = job(outcome="failed", end=120, node=ONE)

    assert causes(nodes=[node(ONE, silent=True, last_write=300)], jobs=[failed]) == ["unknown"]


def test_the_task_whose_error_ended_a_job_is_fatal_when_it_alone_is_asked_about():
    error = in_a_task("KeyError: 'label'")
    failed = [tasks(RAISED, error=traceback("KeyError: 'label'") + error, workers=(DEAD,))]
    evidence = {"tasks": failed, "jobs": [job(f"ray.exceptions.RayTaskError(KeyError): {error}")]}
    of_its_worker = VerdictScope(wanted=lambda found: DEAD in found.workers)
    assert (
        verdict(of_its_worker, **evidence) == verdict(**evidence) == [("user-exception", "certain", "fatal")]
    )


@pytest.mark.parametrize(
    ("between", "expected"),
    [
        ("", "OSError: first"),
        ("\nDuring handling of it, another exception occurred:\n\n", "KeyError: second"),
    ],
)
def test_a_script_is_not_given_the_error_of_the_next_one(between, expected):
    text = traceback("OSError: first") + between + traceback("KeyError: second").replace("a.py", "/b.py")
    own = before_another_programs_error(Passage.of("err", text), "python -u work/a.py --fast")
    assert own.last(1).lines[0].text == expected
