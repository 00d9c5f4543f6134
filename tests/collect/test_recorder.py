"""Each thing that happens to a log directory, one at a time."""

import os
import random
import shutil

import pytest

from raykeeper.archive import generations
from raykeeper.archive.keys import RunKey
from raykeeper.collect.logs import deleted_files
from raykeeper.collect.logs.follower import SNAPSHOT_INTERVAL
from raykeeper.history.archive import Archive
from tests.doubles.recording import exported
from tests.doubles.sessions import NODE, OTHER_NODE, OTHER_WORKER, SESSION, WORKER, Session, tree

both_ways = pytest.mark.parametrize("inotify", [True, False], ids=["inotify", "polling"])


def reasons(gaps):
    return [(gap.reason, gap.file) for gap in gaps]


@both_ways
def test_any_bytes_under_any_name_come_back(store, session, record, inotify):
    recorder = record(inotify=inotify).step()
    session.append("no newline", b"half a li")
    session.append("sub/deep/binary", bytes(range(256)) * 40_000)
    session.append(os.fsdecode(b"100% caf\xe9\n.log"), b"\xff\xfe")
    session.append("empty", b"")
    recorder.catch_up()
    assert exported(store) == (tree(session.logs), ())


@both_ways
def test_rotation_and_old_keep_rays_names_and_read_as_one_log(store, session, record, find, inotify):
    recorder = record(inotify=inotify)
    for number in range(5):
        session.append("w.out", f"early {number}\n")
        recorder.step()
        session.append("w.out", f"late {number}\n")
        session.rotate("w.out", backups=2)
        recorder.step()
    session.append("w.out", "last\n")
    session.move_to_old("w.out")
    recorder.stop()
    files, gaps = exported(store)
    assert files == {
        **tree(session.logs),
        **{f"w.out.{5 - n}": b"early %d\nlate %d\n" % (n, n) for n in range(3)},
    }
    assert find().files("w.out")[0].read(tail=4) == b"late 3\nearly 4\nlate 4\nlast\n"
    assert gaps == ()


def test_generations_with_equal_bytes_stay_apart_across_restarts(session, record, find):
    for _ in range(3):
        session.append("w.out", "same\n")
        record().catch_up().kill()
        session.rotate("w.out")
    assert find().files("w.out")[0].read() == b"same\n" * 3


@both_ways
def test_rotation_that_outruns_the_collector_is_a_gap(store, session, record, inotify):
    session.append("w.out", "0\n")
    recorder = record(inotify=inotify).catch_up()
    for number in range(1, 6):
        session.rotate("w.out", backups=2)
        session.append("w.out", f"{number}\n")
    recorder.stop()
    assert reasons(exported(store)[1]) == [("missed", "w.out")]


@pytest.mark.parametrize("regrown", [b"b\n", b"bbbb\n", b"b" * 100_000])
def test_truncation_keeps_both_lives_of_a_file(store, session, record, regrown):
    path = session.append("x.log", b"aaaa\n")
    recorder = record().catch_up()
    path.write_bytes(regrown)
    os.utime(path, (path.stat().st_mtime + 1,) * 2)
    recorder.stop()
    files, gaps = exported(store)
    assert files == {"x.log.1": b"aaaa\n", "x.log": regrown}
    assert reasons(gaps) == [("truncated", "x.log")]


def test_truncation_while_the_store_is_down_is_a_gap(store, session, record):
    store.go_down()
    path = session.append("x.log", b"never stored\n")
    recorder = record().catch_up()
    path.write_bytes(b"new\n")
    store.come_back()
    recorder.stop()
    assert reasons(exported(store)[1]) == [("truncated", "x.log")]


@pytest.mark.parametrize("name", ["debug_state.txt", "status.json"])
def test_a_rewritten_file_keeps_its_latest_version_at_a_bounded_rate(store, session, record, name):
    recorder = record()
    for version in range(120):
        (session.logs / name).write_text(f"same start, version {version:03d}, same end")
        os.utime(session.logs / name, (recorder.clock.now,) * 2)
        recorder.step()
    recorder.stop()
    files, _ = exported(store)
    assert files[name] == b"same start, version 119, same end"
    assert len(files) == (1 if name == "debug_state.txt" else 4)
    assert recorder.recorder._writer.flushes <= 6 + 120 / SNAPSHOT_INTERVAL


def test_a_deleted_directory_is_still_read_to_its_end(store, session, record):
    store.go_down()
    recorder = record().step()
    session.append("big.log", random.Random(0).randbytes(30 << 20))
    recorder.step()
    written = tree(session.logs)
    shutil.rmtree(session.logs.parent)
    recorder.step(times=3)
    store.come_back()
    recorder.stop()
    assert exported(store) == (written, ())


def test_deleted_files_are_not_held_without_limit_while_the_store_is_down(
    store, session, record, monkeypatch
):
    monkeypatch.setattr(deleted_files, "_MOST_PINNED", 10)
    path = session.append("x.log", b"12345")
    recorder = record().catch_up()
    store.go_down()
    session.append("other.log", b"fills the one segment in hand")
    recorder.step()
    session.append("x.log", b"6789012345")
    path.unlink()
    recorder.step(times=20)
    store.come_back()
    recorder.stop()
    assert [(gap.reason, gap.file, gap.start, gap.end) for gap in exported(store)[1]] == [
        ("removed", "x.log", 5, 15)
    ]


def test_an_outage_is_mentioned_once_and_loses_nothing(store, session, record):
    recorder = record().catch_up()
    store.go_down()
    for number in range(50):
        session.append("x.log", f"{number}\n")
        recorder.step()
    store.come_back()
    recorder.stop()
    assert exported(store) == (tree(session.logs), ())
    assert [said.split(".")[0] for said in recorder.said] == ["The store is down", "The archive works again"]


def test_a_backlog_that_was_never_stored_is_a_gap(store, session, record, find, monkeypatch):
    session.append("big.log", random.Random(0).randbytes(30 << 20))
    session.append("small.log", "news\n")
    recorder = record().step()
    recorder.kill()
    monkeypatch.setattr("time.time", lambda: recorder.clock.now + 3600)
    files, gaps = exported(store)
    assert files["small.log"] == b"news\n"
    assert [(gap.reason, gap.start, gap.end) for gap in gaps] == [
        ("behind", len(files["big.log"]), 30 << 20),
        ("silent", None, None),
    ]


def test_links_and_special_files_are_never_opened(store, session, record, tmp_path):
    (tmp_path / "outside").mkdir()
    (tmp_path / "outside/secret").write_text("secret")
    (session.logs / "file-link").symlink_to(tmp_path / "outside/secret")
    recorder = record().step()
    (session.logs / "folder-link").symlink_to(tmp_path / "outside")
    os.mkfifo(session.logs / "fifo")
    session.append("real", "x")
    recorder.catch_up().stop()
    files, gaps = exported(store)
    assert files == {"real": b"x"}
    assert sorted(reasons(gaps)) == [("skipped", name) for name in ("fifo", "file-link", "folder-link")]


def test_more_files_than_descriptors(store, session, record):
    recorder = record(descriptors=8)
    for _ in range(2):
        for number in range(40):
            session.append(f"{number}.log", f"{number}\n")
        recorder.step()
    recorder.stop()
    assert exported(store) == (tree(session.logs), ())


def test_a_restart_stores_only_what_is_new(store, session, record):
    session.append("x.log", random.Random(0).randbytes(1 << 20))
    record().catch_up().kill()
    session.append("x.log", "more")
    record().stop()
    assert exported(store) == (tree(session.logs), ())
    assert sum(entry.size for entry in store.entries("runs")) < 1.01 * (1 << 20)
    puts = store.calls["put"]
    record().stop()
    assert store.calls["put"] == puts


@pytest.mark.parametrize("second_host", ["box", "sidecar"])
def test_two_collectors_give_each_byte_once(store, session, record, second_host):
    session.start_node().append("w.out", "no newl")
    first = record().catch_up()
    second = record(host=second_host)
    for number in range(6):
        session.append("w.out", f"{number}\n" * 20_000)
        if number == 2:
            session.rotate("w.out")
        (first if number % 2 else second).catch_up()
    second.kill()
    first.stop()
    assert exported(store) == (tree(session.logs), ())


def test_one_directory_with_two_nodes(session, record, find):
    session.start_node(head=True).start_worker(says="first\n")
    session.start_node(OTHER_NODE, "10.0.0.2", life=".1").start_worker(OTHER_WORKER, OTHER_NODE, "10.0.0.2")
    record().stop()
    assert [(node.id, node.role, node.ip) for node in find().nodes()] == [
        (OTHER_NODE, "worker", "10.0.0.2"),
        (NODE, "head", "10.0.0.1"),
    ]
    assert [log.name for log in find(OTHER_NODE).output()] == ["raylet.1.out"]
    assert (find("10.0.0.1:100").id, find("10.0.0.2:100").id) == (WORKER, OTHER_WORKER)


def test_one_session_name_in_a_fresh_directory_is_one_run_with_two_nodes(store, session, record, find):
    record(session.start_node()).stop()
    shutil.rmtree(session.logs.parent)
    record(Session(session.temp_dir).start_node(OTHER_NODE)).stop()
    assert [(run.id, run.nodes, run.gaps) for run in Archive(store).runs()] == [(SESSION, 2, 0)]
    assert OTHER_NODE.encode() not in find(NODE).output()[0].read()


def test_a_pruned_run_is_not_uploaded_again(store, session, record):
    record(Session(session.temp_dir, "session_other")).stop()
    store.put(RunKey("c", SESSION).tombstone, b"{}")
    session.append("x.log", "x")
    record().stop()
    assert store.entries(RunKey("c", SESSION).segments) == []
    assert [run.id for run in Archive(store).runs()] == ["session_other"]


def test_an_hour_of_trickle_leaves_few_objects(store, session, record, monkeypatch):
    monkeypatch.setattr(os, "fsync", lambda descriptor: None)
    recorder = record()
    for second in range(3600):
        session.append("x.log", f"second {second}\n")
        recorder.step()
    recorder.catch_up()
    assert len(store.entries("")) <= 3 * 16
    assert exported(store) == (tree(session.logs), ())


def test_a_deleted_file_that_is_still_written_to_is_followed(store, session, record):
    with session.append("x.log", "").open("ab", buffering=0) as file:
        recorder = record().catch_up()
        (session.logs / "x.log").unlink()
        recorder.step(times=60)
        file.write(b"from beyond")
    recorder.stop()
    assert exported(store) == ({"x.log": b"from beyond"}, ())


def test_copy_and_truncate_doubles_nothing(store, session, record):
    path = session.append("x.log", "A\n")
    recorder = record().catch_up()
    session.append("x.log.1", "A\nunseen\n")
    path.write_text("B\n")
    recorder.stop()
    assert exported(store)[0] == tree(session.logs)


def test_a_large_snapshot_that_changes_only_in_its_middle(store, session, record):
    for time, middle in enumerate((b"OLD", b"NEW")):
        (session.logs / "debug_state.txt").write_bytes(bytes(40_000) + middle + bytes(40_000))
        os.utime(session.logs / "debug_state.txt", (1e9 + time,) * 2)
        record().stop()
    assert exported(store) == (tree(session.logs), ())


def test_a_number_at_the_end_of_a_name_is_not_always_a_rotation(session, record, find):
    session.append("trace.4242", "a")
    session.append("trace.4250", "b")
    record().stop()
    assert ([log.name for log in find().files()], find().gaps()) == (["trace.4242", "trace.4250"], [])


@pytest.mark.parametrize(
    "name", [f"worker-{WORKER}-01000000-7.err", "job-driver-a.log", "raylet.out", "dashboard.log"]
)
def test_output_that_is_truncated_again_and_again_is_all_kept_with_few_gaps(session, record, find, name):
    recorder = record()
    lines = [b"line %d\n" % number for number in range(12)]
    for number, line in enumerate(lines):
        (session.logs / name).write_bytes(line)
        os.utime(session.logs / name, (1e9 + number,) * 2)
        recorder.step()
    recorder.stop()
    assert find().files(name)[0].read() == b"".join(lines)
    assert reasons(find().gaps()) == [("truncated", name)] * 4


def test_reading_a_much_truncated_log_does_not_compare_every_pair_of_its_lives(
    session, record, find, monkeypatch
):
    monkeypatch.setattr(os, "fsync", lambda descriptor: None)
    lines = [b"line %03d\n" % number for number in range(120)]
    for half in (lines[:60], lines[60:]):
        recorder = record()
        for line in half:
            (session.logs / "w.err").write_bytes(line)
            recorder.step()
        recorder.stop()
    compared, compare = [], generations._may_be_twins
    monkeypatch.setattr(generations, "_may_be_twins", lambda *pair: compared.append(1) or compare(*pair))
    assert find().files("w.err")[0].read() == b"".join(lines)
    assert len(compared) < 10 * len(lines)
