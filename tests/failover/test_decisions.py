"""The rules of failover, with no Redis."""

from dataclasses import replace
from pathlib import Path

import pytest

from raykeeper.errors import RaykeeperError, UsageError
from raykeeper.failover.checks import check_ports, check_versions
from raykeeper.failover.election.decisions import first_election, mandate, store_step
from raykeeper.failover.election.handover import choose_heirs
from raykeeper.failover.election.peer_state import (
    PeerState,
    PeersView,
    RedisState,
    ReplicaState,
    SentinelState,
)
from raykeeper.failover.peers import Peering
from raykeeper.failover.plan import find_server, peer_names, read_secret
from raykeeper.failover.proxy.tunnel import PeerSetup
from raykeeper.failover.redis import configs
from raykeeper.failover.redis.configs import Election
from raykeeper.failover.status import failover_status
from raykeeper.raycompat.state import submissions

GONE = PeerState("silent", "silent")
PEERING = Peering(cluster="c", peers={name: name for name in "abc"}, ip="a", port=6379, key="k")


def primary(*replicas, beat=500, lag=0):
    return RedisState(True, beat=beat, replicas=tuple(ReplicaState(ip, 0, lag) for ip in replicas))


def replica(of, beat=500, **more):
    return RedisState(**{"is_open": True, "follows": of, "is_linked": True, "beat": beat, **more})


def closed(beat, follows=None, **more):
    return RedisState(False, follows, beat=beat, **more)


def view(a, b, c, elected="a", minority_for=0.0, **sentinel):
    word = SentinelState(elected, **sentinel) if elected else "refused"
    peers = {
        ip: one if isinstance(one, PeerState) else PeerState(one, word)
        for ip, one in zip("abc", (a, b, c), strict=True)
    }
    return PeersView(peers, minority_for=minority_for)


HEALTHY = view(primary("b", "c"), replica("a"), replica("a"))
ADRIFT = replica("a", is_linked=False)


@pytest.mark.parametrize(
    ("seen", "action"),
    [
        pytest.param(view(closed(0), closed(0), closed(0)), "lead", id="a new cluster"),
        pytest.param(view(closed(0), ADRIFT, ADRIFT), "wait", id="the primary returns wiped"),
        pytest.param(view(closed(0), closed(0), GONE), "wait", id="two are wiped and one is away"),
        pytest.param(view(closed(9), ADRIFT, GONE), "wait", id="it returns from an old backup"),
        pytest.param(view(closed(500), ADRIFT, GONE), "lead", id="it returns whole"),
        pytest.param(view(closed(500), GONE, GONE), "wait", id="it returns alone"),
        pytest.param(view(closed(500), ADRIFT, ADRIFT, is_failing_over=True), "wait", id="mid-election"),
        pytest.param(view(closed(500), primary("c"), replica("b"), "b"), "follow", id="it was replaced"),
        pytest.param(view(closed(0, "b"), GONE, replica("b"), "b"), "wait", id="an empty replica"),
        pytest.param(view(closed(9, "b"), GONE, replica("b"), "b"), "wait", id="a stale replica"),
        pytest.param(view(closed(500, "b"), GONE, replica("b"), "b"), "open", id="a fresh replica"),
        pytest.param(view(closed(0, "b", is_linked=True), primary(), GONE, "b"), "open", id="a copy"),
        pytest.param(view(primary(), primary("c", beat=600), replica("b"), "b"), "follow", id="deposed"),
        pytest.param(view(primary(), primary("c"), replica("b"), "b"), "none", id="being promoted"),
        pytest.param(view(replica("b", unlinked_for=60), GONE, closed(0), "b"), "relink", id="long adrift"),
        pytest.param(view(closed(500, "b"), GONE, GONE, "b"), "wait", id="a replica returns alone"),
        pytest.param(view(closed(500, "b", is_linked=True), GONE, GONE, "b"), "wait", id="it stays alone"),
        pytest.param(view(replica("b"), GONE, GONE, "b"), "close", id="a replica is cut off"),
        pytest.param(view(replica("b"), GONE, closed(501, "b"), "b"), "close", id="a fresher one returns"),
        pytest.param(
            view(replica("b"), GONE, replica("b", 501, is_linked=False), "b"), "close", id="and has opened"
        ),
        pytest.param(view(replica("b"), closed(600), GONE, "b"), "close", id="a fresher primary returns"),
        pytest.param(view(replica("b"), closed(501), replica("b"), "b"), "none", id="a handover"),
        pytest.param(view(replica("b"), GONE, replica("b", 501), "b"), "none", id="offsets will tell"),
        pytest.param(HEALTHY, "none", id="healthy"),
    ],
)
def test_a_redis_is_opened_only_when_electing_it_is_safe(seen, action):
    assert store_step(seen, "a").action == action


@pytest.mark.parametrize("asked", ["a", None])
def test_a_planned_move_tells_of_no_lost_write_and_no_return(asked):
    closing = view(closed(500, handing_over=asked), ADRIFT, ADRIFT)
    replaced = view(replace(primary(), handing_over=asked), primary("c", beat=600), replica("b"), "b")
    lead, follow = store_step(closing, "a"), store_step(replaced, "a")
    assert (lead.action, follow.action) == ("lead", "follow")
    assert ["Going on" in lead.reason, "Discarding" in follow.reason] == [not asked] * 2


@pytest.mark.parametrize(
    ("seen", "verdict"),
    [
        (HEALTHY, "grant"),
        (view(primary("b"), replica("a"), GONE), "grant"),
        (view(primary("b", beat=0), replica("a"), GONE), "keep"),
        (view(primary("b", lag=9), replica("a"), GONE), "keep"),
        (view("silent", replica("a"), replica("a")), "keep"),
        (view(primary("b"), GONE, GONE, minority_for=0.2), "keep"),
        (view(primary("b"), GONE, GONE, minority_for=2), "revoke"),
        (view(primary("c"), PeerState(primary(), SentinelState("b", 1)), replica("a")), "revoke"),
        (view(replace(primary("b", "c"), handing_over="a"), replica("a"), replica("a")), "revoke"),
        (view(replace(primary("b", "c"), handing_over="b"), replica("a"), replica("a")), "grant"),
    ],
)
def test_the_head_needs_the_latest_election_and_a_majority(seen, verdict):
    assert mandate(seen, "a").verdict == verdict


def test_a_sentinel_starts_from_the_latest_election_or_with_everybody_present():
    assert first_election(view(closed(0), closed(0), GONE, None), None) is None
    assert first_election(view(closed(0), closed(7), closed(0), None), None) == Election("b")
    assert first_election(view(closed(0), GONE, GONE, None), Election("c", 4)) == Election("c", 4)
    assert first_election(view(closed(0), primary(), GONE, "b", epoch=5), Election("c", 4)) == Election(
        "b", 5
    )


def test_a_restarted_sentinel_keeps_its_votes():
    earlier = "sentinel current-epoch 9\nsentinel leader-epoch ray 8\n"
    config = configs.sentinel_config(PEERING, Path('/a "b"\n'), Election("b", 7), earlier)
    assert configs.election_in(config) == Election("b", 7)
    assert {*earlier.splitlines(), 'dir "/a \\x22b\\x22\\x0a"'} <= set(config.splitlines())


@pytest.mark.parametrize(
    ("seen", "head", "survives", "words"),
    [
        (HEALTHY, "a", True, "any one"),
        (view(primary("b"), replica("a"), GONE), "a", False, "Not ready: c"),
        (
            view(primary("b", "c"), replica("a"), PeerState(replica("a"), "refused")),
            "a",
            False,
            "Not ready: c",
        ),
        (view(primary(), GONE, PeerState("stranger", "stranger")), None, False, "refused by c"),
        (view(closed(0), closed(0), GONE, None), None, False, "needs every peer"),
    ],
)
def test_status_says_whether_a_failure_could_be_survived(seen, head, survives, words):
    standing = failover_status(seen, "a")
    assert (standing.primary, standing.survives_a_failure, words in standing.summary) == (
        head,
        survives,
        True,
    )


def test_a_switchover_needs_a_majority_without_the_old_head():
    assert (choose_heirs(HEALTHY, "a", None), choose_heirs(HEALTHY, "a", "c")) == (
        ("a", ["b", "c"]),
        ("a", ["c"]),
    )
    with pytest.raises(RaykeeperError, match=r"stays on a.* on c\."):
        choose_heirs(view(primary("b"), replica("a"), GONE), "a", "b")
    with pytest.raises(UsageError, match="a, b and c"):
        choose_heirs(HEALTHY, "a", "d")


def test_doctor_names_the_port_and_the_version():
    own = PeerSetup("2.61.0", "3.11.7", "1", ("a", "b", "c"))
    same = dict.fromkeys("abc", own)
    assert (check_ports(PEERING, HEALTHY, same).status, check_versions(own, HEALTHY, same).status) == (
        "pass",
        "pass",
    )
    blocked = check_ports(PEERING, view(primary(), replica("a"), PeerState(ADRIFT, "silent")), same)
    assert (blocked.status, "c:6382" in blocked.summary) == ("fail", True)
    assert (
        "b has Ray 2.60.0"
        in check_versions(own, HEALTHY, {"b": PeerSetup("2.60.0", "3.11.7", "1", ())}).summary
    )
    assert check_versions(own, HEALTHY, {"a": own}).status == "unknown"


def test_what_is_refused_before_anything_starts(tmp_path, monkeypatch):
    with pytest.raises(UsageError, match="at least three"):
        peer_names("a,b,a")
    with pytest.raises(RaykeeperError, match="openssl rand"):
        read_secret(None, {"RAY_AUTH_TOKEN_PATH": str(tmp_path / "none")})
    assert read_secret(None, {"RAY_AUTH_MODE": "disabled", "RAY_AUTH_TOKEN": "x" * 16}) == "x" * 16
    (tmp_path / "secret").write_text("x" * 16)
    (tmp_path / "secret").chmod(0o644)
    with pytest.raises(RaykeeperError, match="chmod 600"):
        read_secret(tmp_path / "secret", {})
    monkeypatch.setenv("PATH", str(tmp_path))
    with pytest.raises(RaykeeperError, match="apt-get install"):
        find_server()


@pytest.mark.parametrize(
    ("program", "message"), [("#!/bin/sh\nexec /bin/sleep 5\n", "did not answer"), ("\0", "Cannot run")]
)
def test_a_redis_that_hangs_or_cannot_run_is_named(tmp_path, monkeypatch, program, message):
    monkeypatch.setattr("raykeeper.failover.plan._VERSION_SECONDS", 0.1)
    monkeypatch.setenv("PATH", str(tmp_path))
    (tmp_path / "redis-server").write_text(program)
    (tmp_path / "redis-server").chmod(0o755)
    with pytest.raises(RaykeeperError, match=message):
        find_server()


def test_a_job_is_kept_off_the_head_unless_it_says_where_it_goes():
    away = {"machine": "!a"}
    assert submissions.placed({"entrypoint_num_cpus": 1}, away)["entrypoint_label_selector"] == away
    for own in (
        {"entrypoint_resources": {"x": 1}},
        {"entrypoint_label_selector": {"k": "v"}},
        {"entrypoint_num_gpus": 1},
    ):
        assert submissions.placed(own, away) == own


def test_only_a_lost_job_that_asked_is_submitted_again_and_only_so_often():
    request = {"entrypoint": "x", "entrypoint_num_cpus": 2, "metadata": {"raykeeper.resubmit": "2"}}
    names = []
    while request:
        metadata = submissions.placed(request, {"machine": "!a"})["metadata"]
        assert request["entrypoint_num_cpus"] == 2
        names.append(request.get("submission_id", "j"))
        job = {
            "submission_id": names[-1],
            "entrypoint": "x",
            "metadata": metadata,
            "status": "FAILED",
            "driver_node_id": "n",
        }
        request = submissions.resubmission(job)
    assert names == ["j", "j-retry1", "j-retry2"]
    assert submissions.resubmission({**job, "metadata": None}) is None
    assert [submissions.was_lost(job, alive) for alive in ([], ["n"])] == [True, False]
    assert not submissions.was_lost({**job, "driver_exit_code": 1}, [])
