import json
import os
import time
from collections import Counter
from datetime import datetime

import pytest

from raykeeper import DamageError, Query, open_archive, search
from raykeeper.archive.fanout import LocalFanOut
from raykeeper.archive.segment import Segment
from raykeeper.archive.stores.location import open_store
from raykeeper.history.search import plan, scan
from raykeeper.host.moments import parse_moment
from tests.doubles.recording import Clock, SteppedRecorder
from tests.doubles.sessions import NODE, OTHER_NODE, WORKER, Session

EARLIER_SESSION = "session_2026-01-01_00-00-00_000000_7"


def recording(tmp_path, session, host="box"):
    return SteppedRecorder(open_store(tmp_path / "archive"), session, Clock(), host=host)


def noise(lines):
    """It does not compress, so its frames are too large to come along with the index."""
    return b"".join(os.urandom(100).hex().encode() + b"\n" for _ in range(lines))


@pytest.fixture
def archive(tmp_path):
    earlier = Session(tmp_path / "earlier", EARLIER_SESSION).start_node()
    head = Session(tmp_path / "head").start_node()
    worker = Session(tmp_path / "worker").start_node(OTHER_NODE, "10.0.0.2", host="other")
    earlier.append("x.log", "boom long ago\n")
    head.append("x.log", b"quiet\nboom \x1b]0;title\x07 \xff\n")
    worker.start_worker(node=OTHER_NODE, says="boom in a worker\n")
    for session, host in ((earlier, "box"), (head, "box"), (worker, "other")):
        recording(tmp_path, session, host).stop()
    return tmp_path / "archive"


@pytest.fixture
def decompressed(monkeypatch):
    frames, original = Counter(), Segment.frame

    def frame(segment, store, number):
        frames[segment.key, segment.starts[number], segment.body] += 1
        return original(segment, store, number)

    monkeypatch.setattr(Segment, "frame", frame)
    return frames


def test_a_ref_a_node_or_a_glob_chooses_the_files(archive, ours):
    def found(*words):
        return sorted(ours(archive, "-ho", r"boom [a-z]*", *words).stdout.split("\n")[:-1])

    assert found() == ["boom ", "boom in"]
    assert found("--all") == found("--all", "c") == ["boom ", "boom in", "boom long"]
    assert found(EARLIER_SESSION) == ["boom long"]
    assert found("--file", "x.*", "--file", "*.log") == ["boom "]
    for words in ([WORKER[:8]], ["--node", "b2b2"], ["--node", "other"], ["--node", "10.0.0.2"]):
        assert found(*words) == ["boom in"]
    assert ours(archive, "-l", "ago", "--all").stdout == f"c/{EARLIER_SESSION}/{NODE[:12]}/x.log\n"


@pytest.mark.parametrize(
    ("words", "message"),
    [
        (["x", "no-such-ref"], "no-such-ref"),
        (["x", "--file", "nothing*"], "Nothing was searched"),
        (["x", "--node", "nobody"], "Nothing was searched"),
        (["x", "--since", "soon"], "not a time"),
        (["x", "--since", "1h", "--until", "2h"], "Swap them"),
        (["x", "d", "--all"], "no files of a cluster named"),
        (["-E", r"\d+"], "[0-9]"),
        (["-E", "((a{1000}){1000}){1000}"], "too large"),
        (["-E", "a" + "?" * 5000], "not valid"),
        (["x", "--ray-address", "http://localhost:8265"], "HOST:PORT"),
        ([], "Give one PATTERN"),
    ],
)
def test_trouble_is_explained_with_status_2(archive, ours, words, message):
    result = ours(archive, *words)

    assert (result.exit_code, result.stdout) == (2, "")
    assert message in result.stderr


def test_escapes_stay_text_wherever_a_terminal_may_see_them(archive, ours):
    words = ["-h", "boom", "--file", "x.log"]

    assert ours(archive, "--color", *words).stdout_bytes == b"boom \x1b]0;title\x07 \xff\n"
    assert ours(archive, "--color=always", *words).stdout == "\x1b[1;31mboom\x1b[m \\x1b]0;title\\x07 \\xff\n"
    (hit,) = json.loads(ours(archive, "--json", *words).stdout)
    assert (hit["node"], hit["file"], hit["line"], hit["offset"]) == (NODE, "x.log", 2, 6)
    assert (hit["text"], hit["matches"]) == ("boom \x1b]0;title\x07 \\xff", ["boom"])


def test_a_frame_that_files_share_is_decompressed_once(tmp_path, decompressed):
    session = Session(tmp_path / "ray").start_node()
    recorder = recording(tmp_path, session)
    for step in range(6):
        for name in "abcde":
            session.append(f"{name}.log", f"hit {step}\n")
        recorder.step()
    recorder.kill()
    decompressed.clear()

    hits = [(hit.path, hit.line) for hit in search(open_archive(tmp_path / "archive"), "^hit")]

    assert hits == [(f"{name}.log", line) for name in "abcde" for line in range(1, 7)]
    assert len(decompressed) >= 6
    assert set(decompressed.values()) == {1}


def test_until_finds_lines_that_waited_in_the_backlog_of_a_growing_file(tmp_path):
    session, start = Session(tmp_path / "ray").start_node(), int(time.time())
    path = session.append("x.log", (b"x" * 1023 + b"\n") * 70_000 + b"early\n")
    os.utime(path, (start, start))
    recorder = recording(tmp_path, session).step()  # The first flush has no room for all of it.
    os.utime(session.append("x.log", "late\n"), (start + 600, start + 600))
    recorder.stop()
    hits = search(open_archive(tmp_path / "archive"), Query("early", files="x.log", until=start - 1))
    assert [hit.text for hit in hits] == [b"early"]


def test_times_choose_flushes_and_skip_the_others(tmp_path, decompressed, monkeypatch):
    monkeypatch.setattr(plan, "_MARGIN", 4)
    session, start = Session(tmp_path / "ray").start_node(), int(time.time())
    recorder = recording(tmp_path, session)
    for minute in range(9):
        path = session.append("x.log", f"{'ne' if minute else ''}\nminute {minute}\nli")
        os.utime(path, (start + 60 * minute,) * 2)
        recorder.step(15, times=4)
    recorder.kill()

    def found(pattern, **flags):
        decompressed.clear()
        hits = search(open_archive(tmp_path / "archive"), Query(pattern, files="x.log", **flags))
        return [(hit.line, hit.text.decode()) for hit in hits]

    window = {"since": start + 170, "until": start + 250}
    assert found("minute", **window) == [(8, "minute 3"), (10, "minute 4"), (12, "minute 5")]
    assert found("^li", **window, numbered=False) == [(None, "line")] * 4
    assert len(decompressed) == 5
    assert found("", since=start + 600) == found("", until=0) == []
    assert not decompressed


def test_all_that_is_intact_is_searched_before_damage_is_reported(tmp_path, ours):
    session = Session(tmp_path / "ray").start_node()
    recorder = recording(tmp_path, session).step()
    for number in range(3):
        session.append("x.log", noise(600) + b"hit %d\nhi" % number)
        session.append("y.log", b"hit y%d\n" % number)
        recorder.step()
    recorder.kill()
    large = [
        path for path in sorted((tmp_path / "archive/runs").rglob("*.zst")) if path.stat().st_size > 50_000
    ]
    with large[1].open("r+b") as file:
        file.seek(1000)
        file.write(b"rot")

    result = ours(tmp_path / "archive", "-h", "^hit")

    assert (result.exit_code, result.stdout) == (2, "hit 0\nhit 2\nhit y0\nhit y2\n")
    assert "of x.log cannot be read" in result.stderr
    assert len(json.loads(ours(tmp_path / "archive", "--json", "^hit").stdout)) == 4
    assert ours(tmp_path / "archive", "-q", "^hit").exit_code == 0
    with pytest.raises(DamageError, match=r"y\.log"):
        list(search(open_archive(tmp_path / "archive"), "absent"))


def test_a_merge_during_the_search_loses_nothing(tmp_path, monkeypatch):
    monkeypatch.setattr(LocalFanOut, "batch_size", 1)
    session = Session(tmp_path / "ray").start_node()
    recorder = recording(tmp_path, session)
    for number in range(10):
        session.append("x.log", b"t\n" + noise(800) + b"%d hi" % number)
        recorder.step()
    before = set((tmp_path / "archive/runs").rglob("*.zst"))

    class MergingFirst(LocalFanOut):
        def map(self, work, items):
            planned = list(items)
            recorder.stop()
            return super().map(work, planned)

    archive = open_archive(tmp_path / "archive")
    hits = [hit.text for hit in search(archive, "hit$", fan_out=MergingFirst(archive.store))]

    assert not any(path.exists() for path in before)
    assert hits == [b"%d hit" % number for number in range(9)]


def test_gaps_are_noted_and_do_not_change_the_status(tmp_path, ours, monkeypatch):
    recording(tmp_path, Session(tmp_path / "ray").start_node()).catch_up().kill()
    later = time.time() + 3600
    monkeypatch.setattr(time, "time", lambda: later)

    result = ours(tmp_path / "archive", "raylet")

    assert result.exit_code == 0
    assert "went silent" in result.stderr


def test_a_line_too_long_to_hold_is_searched_in_parts_and_noted(tmp_path, monkeypatch):
    monkeypatch.setattr(scan, "LONGEST_LINE", 10)
    session = Session(tmp_path / "ray").start_node()
    recorder = recording(tmp_path, session)
    for part in ("hit, and on it goes", " and on, hit\nhit\n"):
        session.append("x.log", part)
        recorder.catch_up()
    recorder.kill()

    results = search(open_archive(tmp_path / "archive"), "hit")

    assert [(hit.line, hit.offset) for hit in results] == [(1, 0), (1, 19), (2, 32)]
    assert [(gap.reason, gap.start) for gap in results.gaps] == [("long-line", 19)]


def test_work_is_taken_only_a_little_ahead_of_its_results(archive):
    taken = []
    fan_out = LocalFanOut(open_store(archive))
    results = fan_out.map(lambda store, item: 10 // (2 - item), (taken.append(n) or n for n in range(10**6)))

    assert [next(results), next(results)] == [5, 10]
    assert len(taken) < 100
    with pytest.raises(ZeroDivisionError):
        next(results)


def test_times_as_people_type_them():
    now = datetime(2026, 1, 2, 3, 0).timestamp()

    assert parse_moment("90m", now) == now - 5400
    assert parse_moment("2:30", now) == parse_moment("2026-01-02 02:30:00,000", now) == now - 1800
    assert parse_moment("23:00", now) == now - 4 * 3600
    assert parse_moment("1970-01-02T00:00Z", now) == parse_moment("@86400", now) == 86400
