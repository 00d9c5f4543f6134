"""From what was seen to what is done, with no process and no file."""

from dataclasses import replace
from pathlib import Path

import pytest

from raykeeper.cleanup.leftovers.decisions import judge
from raykeeper.cleanup.leftovers.model import (
    HostObservations,
    ObservedAddress,
    ObservedPrivateDir,
    ObservedSession,
    SessionProcess,
    StartingProcess,
    SupervisedNode,
    Usage,
)
from raykeeper.cleanup.leftovers.plan import CleanAction, CleanRequest, decide, jobs_to_ask_about
from raykeeper.cleanup.leftovers.planner import read_squeue
from raykeeper.cleanup.leftovers.report import kind_of
from raykeeper.cleanup.places import PinnedPath
from raykeeper.host.owner import DirectoryOwner, OwnerState
from raykeeper.host.processes import Process
from raykeeper.raycompat.process import recognition
from tests.doubles.sessions import SESSION

ME, OTHER, NOW = 1000, 1001, 10_000.0
ADDRESS = "10.0.0.1:6379"
TEMP_DIR = Path("/tmp/ray")
PRIVATE = Path("/tmp/rk-12345678")
ALL, NAMED = CleanRequest(stop_all=True), CleanRequest(addresses=frozenset([ADDRESS]))
EVERYTHING = {("stop", "cluster"), ("remove", "address-file"), ("remove", "directory")}


def process(pid, parent=1):
    return Process(pid, started=pid, name=f"p{pid}", parent=parent, group=1, session=1, exited=False)


def member(pid, daemon="", *, parent=1, uid=ME, temp_dir=TEMP_DIR, **facts):
    address = ADDRESS if daemon else ""
    return SessionProcess(process(pid, parent), uid, temp_dir / SESSION, daemon, address, **facts)


def head(**facts):
    return (
        member(10, "gcs_server", **facts),
        member(11, "raylet", is_head=True, **facts),
        member(12, **facts),
    )


def session(temp_dir=TEMP_DIR, uid=ME, **facts):
    return ObservedSession(PinnedPath(temp_dir / SESSION, uid, "1"), **facts)


def address_file(answer="refused", uid=ME, address=ADDRESS, **facts):
    return ObservedAddress(PinnedPath(TEMP_DIR / "ray_current_cluster", uid, "2"), address, answer, **facts)


def private_dir(fate, **facts):
    owner = DirectoryOwner(host="box", pid_space="b/1/1", process=process(5), slurm_job="7")
    return ObservedPrivateDir(PinnedPath(PRIVATE, ME, "3"), owner, fate, **facts)


def host(*ray_processes, **facts):
    """By default it has a session dir and an address file."""
    facts = {"sessions": (session(),), "addresses": (address_file(),), **facts}
    return HostObservations(ME, NOW, ray_processes, **facts)


def run_host(fate, *ray_processes, **facts):
    sessions = (session(PRIVATE / "ray", on_shared_disk=facts.get("on_shared_disk", False)),)
    return host(*ray_processes, sessions=sessions, addresses=(), private_dirs=(private_dir(fate, **facts),))


def steps(seen, request=None):
    return [
        step for step in decide(judge(seen), request or CleanRequest()) if step.action is not CleanAction.KEEP
    ]


def done(seen, request=None):
    return {(step.action.value, kind_of(step.target)) for step in steps(seen, request)}


def test_all_that_a_dead_cluster_left_goes():
    assert done(host(member(12))) == {
        ("kill", "process"),
        ("remove", "address-file"),
        ("remove", "directory"),
    }


def test_a_live_cluster_stays_unless_it_is_named():
    assert done(host(*head())) == set()
    assert done(host(*head()), CleanRequest(addresses=frozenset(["10.0.0.1:6380"]))) == set()
    assert done(host(*head()), NAMED) == done(host(*head()), ALL) == EVERYTHING


def test_a_raylet_without_its_gcs_is_dead_on_a_head_and_may_be_waiting_on_a_worker():
    assert ("kill", "process") in done(host(member(11, "raylet", is_head=True)))
    assert done(host(member(11, "raylet"))) == set()
    assert done(host(member(10, "gcs_server"))) == set()


@pytest.mark.parametrize(
    "seen",
    [
        pytest.param(host(*head(uid=OTHER), sessions=(session(uid=OTHER),)), id="another user's, live"),
        pytest.param(
            host(member(12, uid=OTHER), sessions=(session(uid=OTHER),), addresses=(address_file(uid=OTHER),)),
            id="another user's, dead",
        ),
        pytest.param(host(member(11, "raylet", uid=OTHER)), id="another user's node in our session"),
        pytest.param(
            host(member(11, "raylet", temp_dir=Path("/moved"), uid=OTHER), member(12), sessions=()),
            id="a live session that has two paths",
        ),
        pytest.param(host(*head(is_proven=False)), id="known by name only"),
        pytest.param(host(*head(), ancestors=frozenset([process(12)])), id="we run inside it"),
        pytest.param(host(*head(is_anchored=True)), id="supervised, with its records elsewhere"),
        pytest.param(
            host(*head(parent=9), starters=(StartingProcess(process(9), ME, TEMP_DIR, NOW),)),
            id="ray start runs",
        ),
        pytest.param(
            host(starters=(StartingProcess(process(9), ME, TEMP_DIR, NOW),)), id="ray start has just begun"
        ),
        pytest.param(
            host(member(10, "gcs_server"), sessions=(session(has_run=False, modified=NOW),)),
            id="ray.init() has only its GCS",
        ),
        pytest.param(host(sessions=(session(has_run=False, modified=NOW),), addresses=()), id="just made"),
        pytest.param(host(sessions=(session(is_held=True),)), id="live in a container"),
        pytest.param(host(sessions=(session(on_shared_disk=True),), addresses=()), id="on NFS"),
        pytest.param(host(sessions=(session(holders=(process(50),)),), addresses=()), id="open in a shell"),
        pytest.param(host(sessions=(session(trouble="Permission denied"),), addresses=()), id="unreadable"),
        pytest.param(run_host(OwnerState.RUNNING), id="run is starting or draining"),
        pytest.param(run_host(OwnerState.OUT_OF_SIGHT), id="run in a container"),
        pytest.param(run_host(OwnerState.REBOOTED, on_shared_disk=True), id="run on a host of the same name"),
        pytest.param(run_host(OwnerState.ENDED, holders=(process(6),)), id="run's keeper is still draining"),
        pytest.param(run_host(OwnerState.ENDED, trouble="Could not look."), id="run's sessions are unknown"),
    ],
)
def test_even_all_leaves_alone(seen):
    assert done(seen, ALL) == set()


def test_a_start_that_failed_long_ago_is_abandoned():
    assert done(host(sessions=(session(has_run=False),), addresses=())) == {("remove", "directory")}


@pytest.mark.parametrize(
    ("sighting", "state"),
    [
        (address_file("refused"), Usage.STALE),
        (address_file("silent"), Usage.STALE),
        (address_file("malformed", address=""), Usage.STALE),
        (address_file("refused", on_shared_disk=True), Usage.STALE),
        (address_file("open"), Usage.IN_USE),
        (address_file("untried"), Usage.UNKNOWN),
        (address_file("no-dns"), Usage.UNKNOWN),
        (address_file("no-route", on_shared_disk=True), Usage.UNKNOWN),
        (address_file("silent", on_shared_disk=True), Usage.UNKNOWN),
        (address_file(address="127.0.0.1:6379", on_shared_disk=True), Usage.UNKNOWN),
        (address_file(trouble="not a regular file"), Usage.UNKNOWN),
    ],
)
def test_an_address_file_that_no_ray_here_uses(sighting, state):
    assert judge(host(addresses=(sighting,))).address_files[0].state is state


def test_a_live_cluster_does_not_shelter_another_address():
    seen = host(*head(), addresses=(address_file(address="10.0.0.9:6379"),))
    assert done(seen) == {("remove", "address-file")}


def test_a_stopped_worker_loses_its_address_file_although_the_head_answers():
    seen = host(sessions=(), addresses=(address_file("open"),))
    assert done(seen) == set()
    assert done(seen, CleanRequest(just_stopped=frozenset([ADDRESS]))) == {("remove", "address-file")}


@pytest.mark.parametrize(
    ("scope", "is_stopped"),
    [
        ({"running_jobs": {"7": True}}, False),
        ({"running_jobs": {"7": None}}, False),
        ({}, False),
        ({"own_job": "8", "running_jobs": {"7": True}}, False),
        ({"only_job": "8", "running_jobs": {"7": False}}, False),
        ({"running_jobs": {"7": False}}, True),
        ({"own_job": "7"}, True),
        ({"only_job": "7"}, True),
    ],
)
@pytest.mark.parametrize("naming", [ALL, NAMED])
def test_the_cluster_of_a_slurm_job(naming, scope, is_stopped):
    assert done(host(*head(slurm_job="7")), replace(naming, **scope)) == (EVERYTHING if is_stopped else set())


def test_slurm_is_asked_only_about_clusters_that_are_named():
    found = judge(host(*head(slurm_job="7")))
    assert (
        jobs_to_ask_about(found, CleanRequest())
        == jobs_to_ask_about(found, replace(ALL, only_job="7"))
        == set()
    )
    assert jobs_to_ask_about(found, ALL) == {"7"}


def test_of_two_jobs_in_one_session_only_the_named_one_is_stopped():
    seen = host(member(11, "raylet", slurm_job="7"), member(21, "raylet", slurm_job="8"), member(22))
    (step,) = steps(seen, replace(ALL, only_job="7"))
    assert step.target.processes == (process(11),)


def test_a_job_scope_spares_other_jobs_and_live_clusters_of_no_job():
    scope = replace(ALL, only_job="8")
    assert done(host(member(12, slurm_job="7"), member(13), addresses=()), scope) == set()
    assert done(run_host(OwnerState.ENDED), scope) == done(host(*head()), scope) == set()
    assert done(host(), scope) == {("remove", "address-file"), ("remove", "directory")}


def test_a_supervisor_is_a_live_cluster_while_its_node_is_down():
    node = SupervisedNode("c-head", process(5), (process(5), process(12)), TEMP_DIR / SESSION, ADDRESS)
    seen = host(member(5), member(12), supervised=(node,))
    assert done(seen) == set()
    assert steps(seen, ALL)[0].target.supervised_as == "c-head"


def test_ray_that_outlived_its_supervisor_is_one_live_cluster():
    node = SupervisedNode("c-head", None, tuple(one.process for one in head()), TEMP_DIR / SESSION)
    (cluster,) = judge(host(*head(is_anchored=True), supervised=(node,))).clusters
    assert (cluster.supervised_as, cluster.address) == ("c-head", ADDRESS)


def test_ray_that_outlived_its_run_is_abandoned():
    ray = head(temp_dir=PRIVATE / "ray")
    assert done(run_host(OwnerState.ENDED, *ray)) == {("kill", "process"), ("remove", "directory")}
    assert done(run_host(OwnerState.REBOOTED)) == {("remove", "directory")}
    assert done(run_host(OwnerState.RUNNING, *ray)) == set()
    assert steps(run_host(OwnerState.RUNNING, *ray), ALL)[0].target.run_by == process(5)


@pytest.mark.parametrize(
    ("reply", "is_running"),
    [
        ((0, "RUNNING\n", ""), True),
        ((0, "COMPLETING\n", ""), True),
        ((0, "COMPLETED\nRUNNING\n", ""), True),
        ((0, "CANCELLED\n", ""), False),
        ((1, "", "slurm_load_jobs error: Invalid job id specified\n"), False),
        ((1, "", "slurm_load_jobs error: Unable to contact slurm controller\n"), None),
        ((0, "", ""), None),
    ],
)
def test_what_squeue_says(reply, is_running):
    assert read_squeue(*reply) is is_running


@pytest.mark.parametrize(
    ("command", "is_like"),
    [
        ("python -u /venv/ray/autoscaler/_private/monitor.py", True),
        ("python3.12 -m ray.util.client.server", True),
        ("ray::IDLE", True),
        ("python monitor.py", False),
        ("python /home/me/dashboard/agent.py", False),
        ("vim /venv/ray/dashboard/agent.py", False),
    ],
)
def test_what_looks_like_ray(command, is_like):
    assert recognition.looks_like_ray(command.split()) is is_like
