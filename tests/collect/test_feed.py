"""`collect --stdout`."""

import json
import os
import random
import signal
import subprocess

import pytest

from raykeeper.collect.stdout import feed as feeding
from raykeeper.collect.stdout.feed import HALF_LINE_WAIT, LONGEST_LINE, LogFeed
from raykeeper.errors import RefError
from tests.doubles.fixtures import RAYKEEPER
from tests.doubles.sessions import NODE, OTHER_NODE, OTHER_WORKER, SESSION
from tests.testbed.waiting import wait_until


class Agent:
    """A stepped recorder with a feed. It is also that feed's output."""

    error = None

    def __init__(self, node):
        self.node, self.has_room, self.records, self.said = node, True, [], []
        self.feed = LogFeed(self, self.said.append)
        self.feed.follow(node.recorder, "box")

    def put(self, data, weight=0):
        assert self.has_room
        assert data.isascii()
        self.records += map(json.loads, data.splitlines())

    def step(self, times=3, seconds=1.0):
        for _ in range(times):
            self.feed.step(self.node.step(seconds).clock.now)
        return self

    def text(self, file):
        mine = (record for record in self.records if record.get("file") == file)
        return "".join(record["message"] + "\n" * ("partial" not in record) for record in mine)


@pytest.fixture
def agent(record):
    return Agent(record()).step()


def test_lines_say_whose_they_are(session, agent):
    name = session.start_node().start_worker(says="hello\n")
    session.append("job-driver-raysubmit_1.log", "driving\n")
    session.append("debug_state.txt", "rewritten\n")
    session.append("export_events/event_EXPORT_ACTOR.log", '{"secret": 1}\n')
    by_text = {record["message"]: record for record in agent.step().records}
    whose = {"cluster": "c", "run": SESSION, "host": "box", "node": NODE, "job": "02000000", "file": name}
    assert by_text["hello"] == {**whose, "offset": 17, "message": "hello"}
    assert (by_text["driving"]["job"], by_text["driving"]["node"]) == ("raysubmit_1", NODE)
    assert not {"rewritten", '{"secret": 1}'} & by_text.keys()

    session.start_node(OTHER_NODE, life=".1").start_worker(OTHER_WORKER, OTHER_NODE, says="other\n")
    session.append(name, "again\n")
    session.append("monitor.log", "whose\n")
    nodes = {record["message"]: record["node"] for record in agent.step().records}
    assert (nodes["again"], nodes["other"], nodes["whose"]) == (NODE, OTHER_NODE, None)


def test_half_a_line_waits_for_its_end_but_not_for_ever(session, agent):
    session.append("x.log", "half")
    assert agent.step(2).records == []
    session.append("x.log", " and half\n50%")
    assert agent.step(2).text("x.log") == "half and half\n"
    assert agent.step(2, HALF_LINE_WAIT).records[-1]["partial"]
    assert agent.text("x.log") == "half and half\n50%"


def test_odd_bytes_huge_lines_and_floods_of_empty_ones(session, agent):
    huge = "x" + "€" * LONGEST_LINE + "\n" + "y" * LONGEST_LINE + "\n" + "\n" * 4100
    session.append("huge.log", huge)
    session.append(os.fsdecode(b"caf\xe9.log"), b'\xff\x00\x1b[2J"\r\n')
    agent.step(12)
    assert agent.text("huge.log") == huge
    assert max(len(record["message"].encode()) for record in agent.records) == LONGEST_LINE
    assert agent.text("caf%E9.log") == '\\xff\x00\x1b[2J"\r\n'


@pytest.mark.parametrize("seed", range(6))
def test_each_line_comes_once_and_in_order_whatever_the_reader_and_the_archive_do(
    store, session, record, seed
):
    chance, written = random.Random(seed), ""
    agent = Agent(record(inotify=seed % 2)).step()
    for number in range(60):
        session.append("x.log", line := f"{number} {'x' * chance.randrange(300)}\n")
        written += line
        if chance.random() < 0.3:
            session.rotate("x.log", backups=2)
        chance.choice([store.go_down, store.come_back])()
        agent.has_room = chance.random() < 0.2
        agent.step(1)
    agent.has_room = True
    store.go_down()
    assert agent.step(30).text("x.log") == written
    assert agent.said == []


@pytest.mark.parametrize("second", ["b\n", "bbbb\n", "bbbbbbbb\n"])
def test_a_truncated_file_is_read_from_its_start(session, agent, second):
    path = session.append("x.log", "aaaa\n")
    agent.step()
    path.write_text(second)
    os.utime(path, (1, 1))
    assert agent.step().text("x.log") == "aaaa\n" + second


def test_what_is_deleted_before_a_blocked_reader_gets_it_is_counted(session, agent, find, monkeypatch):
    monkeypatch.setattr(feeding, "_MOST_HELD_FILES", 1)
    agent.has_room = False
    paths = [session.append(f"{name}.log.1", "123456789\n") for name in "abc"]
    agent.step()
    for path in paths:
        path.unlink()
    agent.step(10)
    assert [log.read() for log in find().files()] == [b"123456789\n"] * 3
    assert len(agent.said) == 1
    assert "lacks 20 bytes" in agent.said[0]
    agent.has_room = True
    assert [record.get("dropped") or record["message"] for record in agent.step().records] == [
        20,
        "123456789",
    ]


def test_a_restart_goes_on_after_what_was_stored(store, session, record):
    session.append("x.log", "one\n")
    session.append("rewritten.log", "old\n")
    record().catch_up().kill()
    session.append("x.log", "two\n")
    session.rotate("x.log")
    session.append("x.log", "three\n")
    (session.logs / "rewritten.log").write_text("new and longer\n")
    store.go_down()
    agent = Agent(record()).step()
    assert agent.records == []
    store.come_back()
    assert agent.step(10).text("x.log") == "two\nthree\n"
    assert agent.text("rewritten.log") == "new and longer\n"


def test_once_prints_a_backlog_that_outlasts_its_archiving(session, cli):
    lines = [f"line {number}" for number in range(20_000)]
    session.append("x.log", "\n".join(lines))
    options = ("--once", "--stdout", "--temp-dir", session.temp_dir)
    assert [json.loads(line)["message"] for line in cli("collect", *options).stdout.splitlines()] == lines
    assert cli("collect", *options).stdout == b""


@pytest.mark.parametrize(
    "reader",
    [
        "closed",
        pytest.param("blocked", marks=pytest.mark.system),
        pytest.param("2>&1", marks=[pytest.mark.system, pytest.mark.long]),
    ],
)
def test_a_reader_that_does_not_read_never_holds_up_the_archive(store, session, find, reader):
    def is_stored():
        try:
            return [log.size for log in find().files()] == [path.stat().st_size]
        except RefError:
            return False

    path = session.append("x.log", "line\n" * 100_000)
    argv = [*RAYKEEPER, "collect", "--stdout", "--temp-dir", session.temp_dir, "--archive", store.location]
    stderr = subprocess.STDOUT if reader == "2>&1" else subprocess.PIPE
    store.put("raykeeper.json", b'{"format": 1}')
    with subprocess.Popen([*argv, "--flush-interval=0.05"], stdout=subprocess.PIPE, stderr=stderr) as process:
        try:
            if reader == "closed":
                process.stdout.close()
            for _ in range(2):
                session.append("x.log", "more\n")
                wait_until(is_stored, 60, "the archive to have it all")
            process.send_signal(signal.SIGTERM)
            assert process.wait(60) == 0
        finally:
            process.kill()
        if process.stderr:
            complaint = b"Broken pipe" if reader == "closed" else b"was not read in time"
            assert process.stderr.read().count(complaint) == 1


def test_files_that_move_after_their_session_was_left_are_not_dropped(session, agent):
    agent.has_room = False
    session.append("dead.out", "moved\n")
    session.append("busy.out", "rotated\n")
    agent.step()
    agent.feed.leave(agent.node.recorder)
    agent.node.stop()
    session.move_to_old("dead.out")
    session.rotate("busy.out")
    agent.has_room = True
    for _ in range(3):
        agent.feed.step(agent.node.clock.now)
    assert (agent.text("dead.out"), agent.text("busy.out"), agent.said) == ("moved\n", "rotated\n", [])
