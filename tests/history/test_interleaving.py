"""`logs --merge`."""

import errno
import json
import os
import pty
import random
import subprocess
import tempfile
import tracemalloc
from datetime import datetime, timezone
from pathlib import Path

import pytest

from raykeeper.archive.stores.location import ensure_archive
from raykeeper.errors import RaykeeperError
from raykeeper.history import merge as merge_module
from raykeeper.history.merge import LogPart, MergedLogs
from raykeeper.history.state.run_state import TaskLog
from raykeeper.importer.log_directory import import_log_dir
from raykeeper.importer.unpack import unpack
from raykeeper.raycompat.logs.line_stamps import stamp_of
from tests.doubles.fixtures import RAYKEEPER
from tests.doubles.sessions import NODE, OTHER_NODE, Session
from tests.samples.folders import CASES

T = 1_767_323_045  # 2026-01-02 03:04:05 UTC
HOUR = 3600


@pytest.fixture(autouse=True)
def _archive(store):
    ensure_archive(store)


def stamp(seconds, hours=0):
    when = datetime.fromtimestamp(T + seconds + hours * HOUR, timezone.utc)
    return f"{when:%Y-%m-%d %H:%M:%S,%f}"[:-3]


def write(session, name, text, at):
    os.utime(session.append(name, text), (T + at, T + at))


def interleaving(selection, pattern="*.app"):
    return MergedLogs([LogPart.of_log(log) for log in selection.files(pattern)], selection.directories())


def last_words(merged):
    return " ".join(line.split()[-1].decode() for _, line in merged.lines())


@pytest.mark.parametrize(
    ("line", "seconds", "local"),
    [
        ("[2026-01-02 03:04:05,250 I 1 1] (raylet) main.cc:1: x", 0.25, True),
        ("2026-01-02 03:04:05,250\tINFO worker.py:1 -- x", 0.25, True),
        ("INFO 2026-01-02 03:04:05,250 controller 1 -- x", 0.25, True),
        ("[WARNING 2026-01-02 03:04:05,250] trainable.py: x", 0.25, True),
        ("[*** LOG ERROR #0001 ***] [2026-01-02 03:04:05] [ray_log_sink] x", 0, True),
        ("\x1b[36m(f pid=1, ip=10.0.0.1)\x1b[0m [2026-01-02 03:04:05,250 E 1 1] x", 0.25, True),
        ("2026-01-01T23:34:05.25-03:30 x", 0.25, False),
        (f"2026-01-02 12:04:05,250\tINFO a.py:1 -- x timestamp_ns={T}250000000", 0.25, False),
        (f"E0000 00:00:{T}.250000 1 grpc.cc:1] x", 0.25, False),
        (f"*** SIGSEGV received at time={T} on cpu 0 ***", 0, False),
        ('{"asctime":"2026-01-02 03:04:05,250","levelname":"I"}', 0.25, True),
        (f'{{"asctime": "2026-01-02 12:04:05,250", "timestamp_ns": {T}250000000}}', 0.25, False),
        (f'{{"event_data":{{"timestamp":1700000000}},"timestamp":{T}}}', 0, False),
        (f'{{"message": "x", "timestamp": "{T}"}}', 0, False),
        (f'{{"message": "raw\ttab", "time_stamp": "{T}.25"}}', 0.25, False),
        ('{"timestamp":"2026-01-02T03:04:05.250Z"}', 0.25, False),
        (f'{{"time": {T}.25, "event": "started"}}', 0.25, False),
    ],
)
def test_each_format_gives_its_time(line, seconds, local):
    found = stamp_of(f"{line}\n".encode())

    assert (round(found.seconds - T, 3), found.local) == (seconds, local)


@pytest.mark.parametrize(
    "line",
    [
        "    [2026-01-02 03:04:05,250 I 1 1] quoted",
        "due on 2026-01-02 03:04:05",
        "2026-13-45 03:04:05,250 x",
        '{"timestamp": null, "time": 12.5}',
        '{"a":' * 5000,
    ],
    ids=range(5),
)
def test_other_lines_give_none(line):
    assert stamp_of(line.encode()) is None


def test_nodes_in_three_zones_and_one_that_does_not_tell(store, tmp_path, find):
    for number, hours in enumerate((5.5, -8, 5.5, 5.5)):
        session = Session(tmp_path / str(number)).start_node(f"{number}a" * 28)
        text = f"{stamp(number, hours)} {number}\n{stamp(10 + number, hours)} 1{number}\n"
        write(session, "x.app", text, at=13 if number == 1 else 400)
        if number in (0, 2):
            agent = f"{stamp(0, hours)}\tINFO x.py:1 -- Monitor events logs modified after {T - 1800}.1\n"
            session.append("dashboard_agent.log", agent)
        os.utime(session.logs / "raylet.out", (T + 400, T + 400))
        import_log_dir(store, "c", session.logs)

    merged = interleaving(find())

    assert last_words(merged) == "0 1 2 3 10 11 12 13"
    assert merged.zones.guessed == {"3a" * 28}


@pytest.fixture
def live(session, record, find):
    """Record (file, text, time) one flush at a time, and give the last word of each merged line."""

    def merged(*writes):
        write(session, "raylet.out", f"[{stamp(0)} I 1 1] x\n", 0)
        recorder = record()
        for name, text, at in writes:
            write(session, f"{name}.app", text, at)
            recorder.step(times=2)
        recorder.stop()
        return last_words(interleaving(find()))

    return merged


def test_lines_without_stamps_go_by_their_marks(live):
    assert (
        live(
            ("a", "1\n", 1),
            ("b", f"{stamp(2)} 2\n", 2),
            ("a", f"{stamp(3)} 3\n", 3),
            ("b", "4\n", 4),
            ("a", "  5\n", 50),
            ("b", "Traceback (most recent call last): 6\n", 60),
        )
        == "1 2 3 4 5 6"
    )


def test_a_traceback_stays_whole_across_flushes(live):
    assert (
        live(
            ("b", f"{stamp(1)} failed\n", 1),
            ("a", f"{stamp(1.5)} 2\n{stamp(50)} 3\n", 50),
            ("b", "Traceback (most recent call last):\n", 2),
            ("b", "  frame\nValueError: boom\n", 90),
            ("b", "after\n", 95),
        )
        == "failed last): frame boom 2 3 after"
    )


@pytest.mark.parametrize("hours", [1, -1])
def test_the_clocks_change_during_the_run(live, hours):
    assert (
        live(
            ("a", f"{stamp(1)} 1\n", 1),
            ("b", "2\n", 2),
            ("a", f"{stamp(3, hours)} 3\n", 3),
            ("b", "4\n", 4),
            ("a", f"{stamp(5, hours)} 5\n", 5),
        )
        == "1 2 3 4 5"
    )


def test_neither_a_preamble_nor_a_far_date_holds_an_imported_log_back(store, session, find):
    write(session, "a.app", f":job_id: 0\n{stamp(1)} 1\n2099-01-01 00:00:00 2\n{stamp(4)} 4\n", 9)
    write(session, "b.app", f"{stamp(3)} 3\n{stamp(5.5)} 5\n{stamp(5.9)} 7\n", 5.9)
    write(session, "c.app", json.dumps({"timestamp": T + 5}) + " 6\n", 5.7)
    import_log_dir(store, "c", session.logs)

    assert last_words(interleaving(find())) == "0 1 2 3 4 5 6 7"


@pytest.mark.parametrize("seed", range(4))
def test_any_bytes_come_back_whole_and_in_their_order(store, session, find, monkeypatch, seed):
    for name, size in (("_WINDOW", 500), ("_PAGE", 70), ("_LONGEST_LINE", 150), ("_SPOOL_IN_MEMORY", 900)):
        monkeypatch.setattr(merge_module, name, size)
    chance, written = random.Random(seed), {}
    for name in ("a.app", "b.app", "c.app", "d.app"):
        starts = [f"\n{stamp(chance.randrange(99))} ".encode() for _ in range(40)] + [b"\n", b"\r", b""] * 9
        written[name] = b"".join(
            chance.choice(starts) + chance.randbytes(chance.choice((0, 9, 600))) for _ in range(60)
        )
        session.append(name, written[name])
    import_log_dir(store, "c", session.logs)

    read, unfinished = dict.fromkeys(written, b""), None
    for log, line in interleaving(find()).lines():
        assert unfinished in (None, log)
        read[log.name] += line
        unfinished = None if line.endswith(b"\n") else log

    assert read == {name: data.removesuffix(b"\n") + b"\n" for name, data in written.items()}


def test_a_tasks_slice_and_its_tail(store, session, find):
    session.append("a.app", "before\none\ntwo\nafter\n")
    import_log_dir(store, "c", session.logs)
    task = TaskLog(find().files()[0], 7, 15, is_slice=True)

    assert last_words(MergedLogs([LogPart.of_task(task)], [])) == "one two"
    assert last_words(MergedLogs([LogPart.of_task(task, 1)], [])) == "two"


def test_memory_holds_little_of_each_node(store, tmp_path, find, monkeypatch):
    monkeypatch.setattr(merge_module, "_SPOOL_IN_MEMORY", 1)
    for number in range(20):
        session = Session(tmp_path / str(number)).start_node(f"{number:02}" * 28)
        session.append("x.app", "".join(f"{stamp(line)} {'x' * 4000}\n" for line in range(250)))
        import_log_dir(store, "c", session.logs)
    merged = interleaving(find())

    tracemalloc.start()
    try:
        size, peak = sum(len(line) for _, line in merged.lines()), tracemalloc.get_traced_memory()[1]
    finally:
        tracemalloc.stop()

    assert size > 20e6
    assert peak < size / 2  # With a frame cached for each node, it would be all of it.


def test_a_full_temporary_disk_is_said_plainly(store, session, find, monkeypatch):
    def full(*_):
        raise OSError(errno.ENOSPC, "No space left on device")

    session.append("a.app", "x\n")
    import_log_dir(store, "c", session.logs)
    monkeypatch.setattr(tempfile.SpooledTemporaryFile, "write", full)

    with pytest.raises(RaykeeperError, match=r"No space left.*TMPDIR"):
        last_words(interleaving(find()))


def test_the_command_labels_tails_and_reports_damage(store, session, tmp_path, cli):
    other = Session(tmp_path / "other").start_node(OTHER_NODE)
    write(session.start_node(), "app.log", f"{stamp(0)} zero\n{stamp(1)} one\n", 1)
    session.rotate("app.log")
    write(session, "app.log", f"{stamp(3)} three", 3)
    write(other, "app.log", f"{stamp(2)} \x1b[31mtwo\x1b[2J\n", 2)
    other.append("big.bin", random.Random(0).randbytes(600_000))
    for one in (session, other):
        import_log_dir(store, "c", one.logs)

    assert cli("logs", "--merge", "--file", "app.log", "--tail", 2).stdout.decode().splitlines() == [
        f"{NODE[:12]}/app.log: {stamp(1)} one",
        f"{OTHER_NODE[:12]}/app.log: {stamp(2)} \x1b[31mtwo\x1b[2J",
        f"{NODE[:12]}/app.log: {stamp(3)} three",
    ]
    assert "cannot follow" in cli("logs", "--merge", "-f", status=2).stderr

    screen, terminal = pty.openpty()
    argv = [*RAYKEEPER, "logs", "--merge", "--file", "app.log", "--archive", store.location]
    subprocess.run(argv, stdout=terminal, check=True, env={**os.environ, "NO_COLOR": ""})
    assert b"\x1b[31mtwo\\x1b[2J\r\n\x1b[0m" in os.read(screen, 4096)
    os.close(screen), os.close(terminal)

    with max(Path(store.location).rglob("*.zst"), key=lambda path: path.stat().st_size).open(
        "r+b"
    ) as segment:
        segment.seek(300_000)
        segment.write(b"damage")
    damaged = cli("logs", "--merge", "--file", "*", status=1)
    assert "big.bin cannot be read" in damaged.stderr
    assert b"three\n" in damaged.stdout


def test_real_logs_of_two_nodes_come_out_whole_and_in_order(store, tmp_path, find):
    assert unpack(CASES / "node_hard_death.tar.gz", tmp_path, "the case") == []
    for logs in tmp_path.glob("**/session_2*/logs"):
        import_log_dir(store, "c", logs)
    merged = interleaving(find(), "*")

    lines = list(merged.lines())

    for log in {log for log, _ in lines}:
        assert b"".join(line for of, line in lines if of is log) == log.read().removesuffix(b"\n") + b"\n"
    daemons = [line for log, line in lines if log.name in ("raylet.out", "gcs_server.out")]
    stamps = [line[:24] for line in daemons if line.startswith(b"[20")]
    assert len(stamps) > 50
    assert stamps == sorted(stamps)
    assert not merged.zones.guessed
