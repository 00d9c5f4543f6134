"""Handovers, trimming and expiry: a node that stays up while workers come and go."""

import json
import os
import random
import socket
from dataclasses import replace

import pytest

from raykeeper.archive.compaction import compact_run
from raykeeper.archive.expiry import expire, plan_expiry
from raykeeper.archive.keys import RunKey
from raykeeper.cleanup import proof
from raykeeper.cleanup.live_upkeep import LiveUpkeep
from raykeeper.collect.logs import recorder
from raykeeper.collect.logs.handover import DAY, HandoverPolicy
from raykeeper.collect.settings import UpkeepPolicy
from raykeeper.errors import RefError
from raykeeper.history.archive import Archive
from raykeeper.importer.log_directory import import_log_dir
from raykeeper.raycompat.logs.layout import COMMAND_OUT
from raykeeper.raycompat.state.export_files import OWN_EXPORTS_MARKER, task_file_of
from raykeeper.records.state import STATE_CHANNEL, StateRecord
from raykeeper.run import output
from raykeeper.upkeep.verify import verify
from tests.doubles.exports import job_event, task_line
from tests.doubles.recording import SteppedRecorder
from tests.doubles.sessions import NODE, OTHER_NODE, SESSION, Session
from tests.doubles.standing_node import StandingNode, files_of, worker_id
from tests.server.pages.visiting import serving
from tests.server.serving import serving as serving_api

SEEDS = int(os.environ.get("PROPERTY_SEEDS", "12"))
RUN, OFTEN = RunKey("c", SESSION), HandoverPolicy(files=20)


@pytest.fixture(autouse=True)
def _every_directory_counts_as_large(monkeypatch):
    monkeypatch.setattr("raykeeper.history.logdir._MANY_FILES", 0)


def live_for(node, rounds, seconds=60):
    for _ in range(rounds):
        node.run_workers(5)
        node.wait(seconds)


def on_disk(node):
    return [
        number for number in range(len(node.born)) if (node.session.logs / min(files_of(number))).exists()
    ]


@pytest.mark.parametrize("seed", range(SEEDS))
def test_whatever_happens_every_byte_that_has_not_expired_comes_back(tmp_path, seed):
    dice = random.Random(seed)
    policy = UpkeepPolicy(seed % 2 > 0, 300, expire_after=2000 if seed % 4 > 1 else float("inf"))
    options = {"inotify": seed % 3 > 0, "descriptors": dice.choice([30, 1000]), "fan_in": 3}
    with StandingNode(tmp_path, policy, handovers=OFTEN, **options) as node:
        for _ in range(40):
            action = dice.random()
            if action < 0.5:
                node.run_workers(dice.choice([1, 3, 30]))
            elif action < 0.65 and node.born:
                node.move_to_old(dice.randrange(len(node.born)))
            elif action < 0.8:
                node.kill() if node.stepped else node.start()
            elif action < 0.85:
                node.store.go_down()
                node.wait(15)
                node.store.come_back()
            elif action < 0.9 and node.stepped:
                node.stop()
            if dice.random() < 0.7:
                node.wait(dice.choice([0, 15, 400]))
            elif node.stepped:
                node.stepped.step()
        node.stepped or node.start()
        node.stop()
        node.check(since=node.clock.now - policy.expire_after)
        assert verify(Archive(node.store.inner)).damage == []
        for number in dice.sample(range(len(node.born)), min(5, len(node.born))):
            if node.born[number] >= node.clock.now - policy.expire_after:
                logs = {log.name: log.read().decode() for log in node.find(worker_id(number)).files()}
                assert logs == dict(list(files_of(number).items())[:3])


@pytest.mark.parametrize("inotify", [True, False])
def test_only_active_files_are_known_and_none_is_stored_twice(tmp_path, inotify):
    with StandingNode(tmp_path, handovers=OFTEN, inotify=inotify) as node:
        for _ in range(3):
            live_for(node, 10)
            node.move_to_old(len(node.born) - 40)
            node.wait(60)
            assert node.stepped.recorder.planner.known < 40
            node.kill()
            node.store.calls.clear()
            node.start().wait(0)
            assert node.stepped.recorder.planner.known < 40
            assert node.store.calls["get"] < 10
        node.stop()
        node.check()
        logs = node.find().files()
        assert {len(part.stream_ids) for log in logs for part in log.generations if "worker" in log.name} <= {
            1,
            2,
        }
        stored = sum(one.piece.length for log in logs for part in log.generations for one in part.extents)
        assert stored == sum(log.size for log in logs) == node.find().run.size


def test_a_backlog_is_taken_a_part_at_a_time(tmp_path):
    with StandingNode(tmp_path, handovers=OFTEN) as node:
        node.kill()
        node.run_workers(100)
        node.wait(60)
        node.start()
        assert max(node.stepped.step().recorder.planner.known for _ in range(150)) < 70
        node.kill()
        node.start().stop()
        node.check()
        assert {len(log.generations[0].stream_ids) for log in node.find().files("worker-*")} <= {1, 2}


def test_a_collector_that_stops_just_after_a_backlog_does_not_store_it_again(tmp_path):
    with StandingNode(tmp_path, handovers=OFTEN) as node:
        node.kill()
        for _ in range(43):
            node.run_workers(1)
            node.wait(20)
        node.start().stop()
        node.start().stop()
        node.check()
        assert {len(log.generations[0].extents) for log in node.find().files("worker-*")} == {1}


def test_a_file_that_is_open_is_followed_and_one_that_grows_again_comes_back(tmp_path):
    with StandingNode(tmp_path, UpkeepPolicy(True, trim_after=1000), handovers=OFTEN) as node:
        node.run_workers(2)
        held, woken = (next(iter(files_of(number))) for number in (0, 1))
        with (node.session.logs / held).open("a") as still_open:
            live_for(node, 5)
            node.write(woken, "again\n")
            live_for(node, 30)
            assert held in node.stepped.recorder.planner.tree.files
            assert (os.fstat(still_open.fileno()).st_nlink, (node.session.logs / woken).exists()) == (
                1,
                False,
            )
        live_for(node, 30)
        assert not (node.session.logs / held).exists()
        assert node.find(worker_id(1)).files(woken)[0].read().decode() == files_of(1)[woken] + "again\n"


@pytest.mark.parametrize("inotify", [True, False])
def test_a_log_that_rotates_stays_whole_while_it_lives_and_goes_whole_afterwards(tmp_path, inotify):
    with StandingNode(tmp_path, UpkeepPolicy(True, trim_after=150), handovers=OFTEN, inotify=inotify) as node:
        node.run_workers(1)
        name = next(iter(files_of(0)))
        for number in range(8):
            with (node.session.logs / name).open("a"):
                live_for(node, 2)
                node.write(name, f"part {number}\n")
            node.session.rotate(name, backups=20)
            node.write(name, "")
        assert len(list(node.session.logs.glob(f"{name}*"))) == 9
        live_for(node, 8)
        assert list(node.session.logs.glob(f"{name}*")) == []
        node.stop()
        (log,) = node.find().files(name)
        assert log.read().decode() == files_of(0)[name] + "".join(f"part {number}\n" for number in range(8))
        assert sum(one.piece.length for part in log.generations for one in part.extents) == log.size
        assert (node.said, node.find().gaps()) == ([], [])


def test_of_one_large_stint_only_what_is_over_the_limit_is_trimmed(tmp_path):
    with StandingNode(tmp_path, UpkeepPolicy(True, trim_above=200_000)) as node:
        node.kill()
        for _ in range(40):
            node.run_workers(1)
            node.wait(20)
        node.start()
        for _ in range(3):
            node.wait(DAY / 8)
        assert on_disk(node) == list(range(on_disk(node)[0], 40))
        assert 10 < len(on_disk(node)) < 20


def test_a_file_from_after_the_clock_was_set_back_is_not_taken_for_an_old_one(tmp_path):
    with StandingNode(tmp_path, handovers=OFTEN) as node:
        live_for(node, 5)
        node.kill()
        node.clock.now -= 3600
        node.run_workers(1)
        node.start().wait(60)
        node.stop()
        node.check()


@pytest.mark.parametrize("reboots", [False, True])
def test_nor_if_that_clock_has_caught_up_before_a_collector_starts(tmp_path, monkeypatch, reboots):
    with StandingNode(tmp_path, handovers=OFTEN) as node:
        booted = node.clock.now - 5000
        monkeypatch.setattr("time.clock_gettime", lambda _: node.clock.now - booted)
        live_for(node, 8, 600)
        node.kill()
        node.clock.now -= 3600
        booted = node.clock.now if reboots else booted - 3600
        if reboots:
            monkeypatch.setattr("raykeeper.collect.logs.resume.boot_id", lambda: "another")
        node.clock.now += 30
        node.run_workers(1)
        node.wait(7200)
        node.start().stop()
        node.check()


def test_a_copy_that_has_kept_its_old_time_is_stored(tmp_path):
    with StandingNode(tmp_path, handovers=HandoverPolicy(seconds=1)) as node:
        node.wait(0)  # The kernel's clock is then still ahead of the time that it hands over.
        assert node.stepped.recorder.planner.tree.is_crowded
        node.kill()
        node.run_workers(1)
        for name in files_of(0):
            os.utime(node.session.logs / name, (1, 1))
        node.start().stop()
        node.check()


def test_one_worker_is_found_without_reading_the_others(tmp_path):
    with StandingNode(tmp_path, handovers=OFTEN) as node:
        live_for(node, 30)
        node.stop()
        assert compact_run(node.store, RUN, node.clock.now).removed == 0
        read = set()
        node.store.before = lambda method, key: method == "get" and read.add(key.rpartition("/")[0])
        (log, _) = Archive(node.store).find(worker_id(70)).output()
        assert b"result of 70\n" in log.read()
        assert len(read) <= 6 < len(log.reader.writers) / 4


def test_trimming_goes_oldest_first_and_spares_what_differs(tmp_path):
    with StandingNode(tmp_path, UpkeepPolicy(True, trim_above=400_000), handovers=OFTEN) as node:
        live_for(node, 3)
        changed = node.session.logs / next(iter(files_of(1)))
        times = changed.stat()
        node.kill()
        changed.write_text(changed.read_text().upper())
        os.utime(changed, ns=(times.st_atime_ns, times.st_mtime_ns))
        node.start()
        live_for(node, 20)
        kept = on_disk(node)
        assert kept[5:] == list(range(kept[5], len(node.born)))  # Five at a time are of one age.
        assert 15 < len(kept) < 45
        assert changed.exists()
        assert "could not be matched" in node.said.pop()
        node.check()


def test_a_file_is_trimmed_although_a_later_handover_is_on_its_way(tmp_path):
    with StandingNode(tmp_path, handovers=OFTEN) as node:
        live_for(node, 3)
        upkeep = LiveUpkeep(node.store.inner, UpkeepPolicy(True, trim_after=0), node.said.append)
        recorder, writer = node.stepped.recorder, node.stepped.recorder.stored_writer

        def trim_meanwhile(method, key):
            if method == "put" and recorder.stored_writer is None:
                upkeep.tend(recorder)

        node.store.before = trim_meanwhile
        live_for(node, 3)
        assert recorder.stored_writer != writer
        assert 0 not in on_disk(node)
        node.check()


def test_a_job_whose_output_has_expired_is_not_said_to_have_none(tmp_path, cli):
    with StandingNode(tmp_path, UpkeepPolicy(expire_after=2000), handovers=OFTEN) as node:
        node.write("job-driver-old.log", "its output\n")
        live_for(node, 10, 400)
        job = {"type": "SUBMISSION", "submission_id": "old", "status": "FAILED", "job_id": None}
        node.stepped.recorder.planner.export_recorder.digest.see_row("jobs", job)
        node.stepped.recorder.notes.append(STATE_CHANNEL, "jobs", StateRecord(node.clock.now, job))
        node.stop()
    assert "may have expired" in cli("logs", "old", status=1).stderr
    with serving_api(node.store.location, tmp_path / "said") as server:
        assert "has expired" in server.get("/api/jobs/old/logs").json["logs"]


def test_an_import_takes_no_trimmed_file_for_a_lost_one(tmp_path):
    with StandingNode(tmp_path, UpkeepPolicy(True, 100), handovers=OFTEN, host=socket.gethostname()) as node:
        live_for(node, 6)
        assert len(on_disk(node)) < 20
        node.kill()
        import_log_dir(node.store, "c", node.session.logs)
        node.check()


def test_the_proof_for_an_ended_session_loads_only_what_is_still_on_the_disk(tmp_path, monkeypatch):
    with StandingNode(tmp_path, UpkeepPolicy(True, 100), handovers=OFTEN) as node:
        live_for(node, 20)
        node.stop()
        loaded, check = [], proof._first_missing
        monkeypatch.setattr(proof, "_first_missing", lambda *given: loaded.append(given[0]) or check(*given))
        assert proof.find_shortfall(node.store, RUN, node.session.logs, "box") is None
        assert len({one.id for part in loaded[0].segments for one in part.contents.streams}) < 100


def test_an_import_beside_a_collector_doubles_no_line_once_the_start_has_expired(tmp_path):
    with StandingNode(tmp_path, UpkeepPolicy(expire_after=2000), host=socket.gethostname()) as node:
        for _ in range(3):
            live_for(node, 5, 400)
            node.write("raylet.out", "not yet stored\n")
            import_log_dir(node.store, "c", node.session.logs)
            live_for(node, 3, 400)
            (raylet,) = node.find().files("raylet.out")
            assert (node.session.logs / "raylet.out").read_bytes().endswith(raylet.read())


def test_a_restart_does_not_list_a_job_again_that_has_expired(tmp_path):
    with StandingNode(tmp_path, UpkeepPolicy(expire_after=2000)) as node:
        ended = job_event("old", at=node.clock.now) + job_event("old", "FAILED", at=node.clock.now)
        node.write("events/event_JOBS.log", ended + job_event("going", at=node.clock.now))
        live_for(node, 10, 400)
        node.kill()
        live_for(node.start(), 1)
        assert [row["submission_id"] for row in node.find().view.jobs()] == ["going"]


def test_a_job_whose_end_has_expired_is_never_shown_as_running(tmp_path):
    with StandingNode(tmp_path, UpkeepPolicy(expire_after=2000)) as node:
        node.write(
            "events/event_JOBS.log",
            job_event("a", at=node.clock.now) + job_event("a", "FAILED", at=node.clock.now),
        )
        node.write("job-driver-a.log", "output\n")
        with (node.session.logs / "job-driver-a.log").open("a"):
            live_for(node, 3, 400)
        for _ in range(8):
            live_for(node, 1, 400)
            view = node.find().view
            assert {row["status"] for row in (*view.jobs(), *view.state().rows("jobs").rows)} <= {"FAILED"}


def test_a_stop_is_no_gap_once_recording_has_resumed(session, record, find):
    for _ in range(2):
        stepped = record(session.start_node()).catch_up()
        assert find().gaps() == []
        stepped.recorder.notes.declare("stopped", "Anything later is missing.")
        stepped.stop()
        assert [gap.reason for gap in find().gaps()] == ["stopped"]


def test_without_a_policy_nothing_is_deleted(tmp_path):
    with StandingNode(tmp_path) as node:
        live_for(node, 5, DAY)
        assert len(on_disk(node)) == 25
        node.check()


def test_readers_say_expired_and_never_damaged(tmp_path, cli, monkeypatch):
    monkeypatch.setattr(
        "raykeeper.collect.logs.tree.birth_ns", lambda _: 1
    )  # The kernel's clock cannot go back.
    with StandingNode(tmp_path) as node:
        node.clock.now -= 20 * DAY
        os.utime(node.session.logs / "gcs_server.out", (node.clock.now, node.clock.now))
        gone = Session(tmp_path / "gone").start_node(OTHER_NODE, "10.0.0.2")
        SteppedRecorder(node.store, gone, node.clock, host="gone").catch_up().stop()
        node.kill()
        node.start()
        live_for(node, 20, DAY)
        node.wait(0)
        plan = json.loads(cli("prune", "--expire-live", "10d", "--json").stdout)
        assert (plan["runs"], [one["id"] for one in plan["live"]]) == ([], [SESSION])
        node.check()
        cli("prune", "--expire-live", "10d", "--yes")
        node.check(since=node.clock.now - 10 * DAY)
        with pytest.raises(RefError, match="may have expired"):
            node.find(worker_id(0))
    assert json.loads(cli("prune", "--expire-live", "10d", "--json").stdout)["live"] == []
    raylet = ("logs", "a1a1a1a1", "--file", "raylet.out")
    for command in (
        raylet,
        (*raylet, "--tail", "500"),
        (*raylet, "--merge"),
        ("grep", "-n", "workers so far"),
    ):
        done = cli(*command)
        assert b"100 workers so far" in done.stdout
        assert b"25 workers" not in done.stdout
        assert "has expired" in done.stderr
    for command in (("why",), ("verify",), ("ls",), ("export", "last", str(tmp_path / "out"))):
        assert "damaged" not in cli(*command).stderr
    assert not list((tmp_path / "out").rglob("gcs_server.out"))  # All of it has expired.
    with serving(node.store.location) as get:
        page = f"/runs/c/{SESSION}/files/{NODE}/raylet.out"
        kept = get(f"{page}?download").body
        assert kept.endswith(b"\n100 workers so far\n")
        assert kept.partition(b"\n")[0].decode() in get(page).html
    assert "has expired" in cli("logs", "b2b2b2b2", status=1).stderr


def test_a_collector_that_was_cut_off_for_longer_than_the_limit_loses_nothing_new(tmp_path, monkeypatch):
    with StandingNode(tmp_path) as node:
        monkeypatch.setattr(recorder, "LONG_ABSENCE", 300)
        live_for(node, 2)
        node.clock.now += 5000
        expire(node.store, plan_expiry(node.store, RUN, node.clock.now - 600))
        since = node.clock.now
        live_for(node, 2)
        node.check(since)
        monkeypatch.undo()


def test_our_export_files_take_no_room_once_they_are_stored(tmp_path):
    with StandingNode(tmp_path, handovers=replace(OFTEN, files=5)) as node:
        node.write(OWN_EXPORTS_MARKER, "ours")
        path = node.session.logs / task_file_of(7)
        path.parent.mkdir()
        with path.open("a"):
            for batch in range(4):
                node.write(
                    task_file_of(7), "".join(task_line(2000 * batch + n, "RUNNING") for n in range(2000))
                )
                live_for(node, 1)
                node.kill()
                node.start().wait(0)
            assert path.stat().st_blocks * 512 < 20_000 < path.stat().st_size / 50
        live_for(node, 2)
        assert not path.exists()
        node.check()
        assert node.find().view.state().rows("tasks", limit=0).total == 8000


def test_the_copy_of_a_commands_output_leaves_the_disk_once_it_is_stored(session, record, find, monkeypatch):
    monkeypatch.setattr(output, "LARGEST_LOG", 1000)
    stepped, log = record(session).catch_up(), output.OutputLog(session.logs / COMMAND_OUT, print)
    lines = [b"%99d\n" % number for number in range(300)]
    for number, line in enumerate(lines):
        log.append(line[:50])
        log.append(line[50:])
        stepped.step(times=number % 7 == 0)
    log.close()
    stepped.catch_up().stop()
    assert [path.name for path in session.logs.iterdir()] == [COMMAND_OUT]
    (stored,) = find().files()
    assert (stored.read(), find().gaps()) == (b"".join(lines), [])


def test_a_store_that_fails_gets_fewer_requests_than_one_that_works(store, session, record):
    stepped, counts = record(session.start_node(), interval=4).catch_up(), []
    for change in (store.come_back, store.go_down):
        change()
        for _ in range(2):  # The second hour counts.
            store.calls.clear()
            for _ in range(120):
                session.append("raylet.out", "idle\n")
                stepped.step(times=30)
        counts.append(store.calls.total())
    assert counts[1] < counts[0] / 4
