"""A file that still exists under any name is stored whole, once and with no gap. A lost one has its gap."""

import contextlib
import os
import random
import time

import inotify_simple
import pytest

from raykeeper.collect.logs import tree as log_tree
from raykeeper.history.archive import Archive
from tests.doubles.recording import exported
from tests.doubles.sessions import tree

SEEDS = int(os.environ.get("PROPERTY_SEEDS", "64"))
_CLOCK_REALTIME_COARSE = 5
both_ways = pytest.mark.parametrize("inotify", [True, False], ids=["inotify", "polling"])


class Writer:
    """Plays Ray: workers print, rotate and die, and the log monitor moves their files to `old/`."""

    def __init__(self, chance, session, *, deletes):
        self.chance, self.session, self.deletes = chance, session, deletes
        self.written = {}  # Each log's bytes.
        self.paths = {}  # Where each living worker's file is.
        self.harmed = set()
        self.is_seen = lambda name: True
        self._pinned = []
        self.lingering = {}  # Files in `old/` that a child of their worker still has open.
        (session.logs / "old").mkdir()

    def act(self):
        weights = {"start": 4, "say": 6, "rotate": 2, "die": 4, "rename": 0.5, "delete": self.deletes}
        weights["linger"] = self.deletes
        (action,) = self.chance.choices(list(weights), list(weights.values()))
        if action == "start" or not self.paths:
            self.start()
        else:
            getattr(self, action)(self.chance.choice(list(self.paths)))

    def start(self):
        number = len(self.written)
        name = f"worker-{number:056x}-01000000-{number}.out"
        self.paths[name], self.written[name] = name, b":job_id:01000000\n"
        self.session.append(name, self.written[name])
        self.say(name)

    def say(self, name):
        line = f"{name} {len(self.written[name])}\n".encode()
        self.session.append(self.paths[name], line)
        self.written[name] += line

    def rotate(self, name):
        backups = 2 if self.deletes else 30
        if (self.session.logs / f"{name}.{backups}").exists():
            self._destroy(name, f"{name}.{backups}")
        self.session.rotate(name, backups)
        self.say(name)

    def die(self, name):
        self.session.move_to_old(self.paths.pop(name))

    def linger(self, name):
        """The last such child writes once more, and its file is deleted. This worker leaves the next."""
        for other in list(self.lingering):
            with self.lingering.pop(other) as file:
                if not (self.session.logs / f"{other}.1").exists() and self.is_seen(other):
                    line = f"{other} late\n".encode()
                    file.write(line)
                    self.written[other] += line
                    self._destroy(other, f"old/{other}")
        self.lingering[name] = (self.session.logs / self.paths[name]).open("ab", buffering=0)
        self.die(name)

    def rename(self, name):
        (self.session.logs / self.paths.pop(name)).rename(self.session.logs / f"{name}.saved")

    def delete(self, name):
        """A file of which nothing was stored, and that goes while nothing watches, leaves no trace."""
        if not (self.session.logs / f"{name}.1").exists() and self.is_seen(name):
            self._destroy(name, self.paths.pop(name))

    def _destroy(self, name, path):
        # Files are told apart by number and birth time, so no number is used twice in one tick.
        tick = time.clock_gettime_ns(_CLOCK_REALTIME_COARSE)
        if self._pinned and self._pinned[-1][0] != tick:
            self.close()
        self._pinned.append((tick, os.open(self.session.logs / path, os.O_RDONLY)))
        (self.session.logs / path).unlink()
        self.harmed.add(name)

    def close(self):
        while self._pinned:
            os.close(self._pinned.pop()[1])


@contextlib.contextmanager
def interleaved(monkeypatch, chance, act):
    """Let `act` happen between any two of the collector's calls on the log directory."""
    busy = []

    def racing(call):
        def race(*arguments, **options):
            if not busy and ("dir_fd" in options or isinstance(arguments[0], int)) and chance.random() < 0.03:
                busy.append(True)
                act()
                busy.clear()
            return call(*arguments, **options)

        return race

    with monkeypatch.context() as patch:
        for name in ("stat", "listdir", "scandir", "open"):
            patch.setattr(log_tree.os, name, racing(getattr(os, name)))
        yield


def overflow_above(monkeypatch, most):
    """As the kernel does: drop the events that do not fit, and say so."""
    read = inotify_simple.INotify.read
    notice = inotify_simple.Event(-1, inotify_simple.flags.Q_OVERFLOW, 0, "")

    def short_read(self, **options):
        events = read(self, **options)
        return events if len(events) <= most else [*events[:most], notice]

    monkeypatch.setattr(inotify_simple.INotify, "read", short_read)


@pytest.mark.parametrize("seed", range(SEEDS))
def test_only_what_is_lost_is_a_gap(seed, store, session, record, find, monkeypatch):
    monkeypatch.setattr(os, "fsync", lambda descriptor: None)
    chance = random.Random(seed)
    ray = Writer(chance, session, deletes=seed % 2)
    options = {"inotify": chance.random() < 0.7, "descriptors": chance.choice([4, 8, 1000])}
    overflows, restarts = chance.random() < 0.3, chance.random() < 0.5
    if overflows:
        overflow_above(monkeypatch, 10)
        ray.rename = ray.die  # With its events lost, nothing ties an unopened file to an unrelated name.
    if overflows or restarts or not options["inotify"]:
        stored = set()
        ray.is_seen = stored.__contains__
    else:
        stored = None
    recorder = record(**options).step()
    with interleaved(monkeypatch, chance, ray.act):
        for _ in range(12):
            for _ in range(chance.choice([0, 1, 5, 20])):
                ray.act()
            store.go_down() if chance.random() < 0.2 else store.come_back()
            if restarts and chance.random() < 0.3:
                recorder.kill()
                recorder = record(**options)
            recorder.step(chance.choice([0.1, 1, 6]), chance.randint(1, 2))
            if stored is not None and ray.deletes:
                with contextlib.suppress(Exception):
                    stored.update(log.name for log in find().files())
    store.come_back()
    # Once the last look is over, files still move.
    recorder._watcher.poll()
    recorder.recorder.end("stopped", recorder.clock.now)
    for name in list(ray.paths)[::2]:
        ray.die(name)
    recorder.stop()
    ray.close()
    for file in ray.lingering.values():
        file.close()

    files, gaps = exported(store)
    lines = [line for content in files.values() for line in content.splitlines() if line.startswith(b"w")]
    assert len(lines) == len(set(lines)), "a line was stored twice"
    assert set(tree(session.logs).values()) <= set(files.values()), "a file that exists is not whole"
    for name, written in ray.written.items():
        declared = [gap for gap in gaps if name in gap.file]
        assert name in ray.harmed or not declared, f"a false gap under {options}: {declared}"
        assert set(written.splitlines()[1:]) <= set(lines) or declared, f"{name} was lost with no gap"


@both_ways
@pytest.mark.parametrize("restart", [False, True], ids=["running", "restarted"])
def test_a_stored_file_that_rotation_deletes_is_no_gap(store, session, record, find, inotify, restart):
    recorder = record(inotify=inotify, descriptors=1)
    for number in range(6):
        session.append("w.out", f"{number}\n")
        recorder.catch_up()
        if restart:
            recorder.kill()
        session.rotate("w.out", backups=2)
        recorder = record(inotify=inotify, descriptors=1) if restart else recorder
    recorder.stop()
    assert (find().files("w.out")[0].read(), exported(store)[1]) == (b"0\n1\n2\n3\n4\n5\n", ())


def test_a_large_deleted_file_is_followed_for_as_long_as_its_writer_has_it(store, session, record):
    before = bytes(5 << 20)
    with session.append("x.log", before).open("ab", buffering=0) as file:
        recorder = record().catch_up()
        (session.logs / "x.log").unlink()
        recorder.step(times=60)
        file.write(b"after a pause")
    recorder.step(times=20)
    assert not recorder.recorder.planner.tree.adrift, "it still takes room on the disk"
    recorder.stop()
    assert exported(store) == ({"x.log": before + b"after a pause"}, ())


def test_a_large_deleted_file_whose_writer_cannot_be_seen_is_a_gap(store, session, record, monkeypatch):
    monkeypatch.setattr(
        "raykeeper.collect.logs.deleted_files.has_writer", lambda descriptor: None, raising=False
    )
    path = session.append("x.log", bytes(5 << 20))
    recorder = record().catch_up()
    path.unlink()
    recorder.step(times=20).stop()
    assert [(gap.reason, gap.file, gap.start) for gap in exported(store)[1]] == [
        ("removed", "x.log", 5 << 20)
    ]


def crowd_out(session, recorder):
    """Make a recorder with few descriptors close the files that it has."""
    for number in range(12):
        session.append(f"busy-{number}.log", "x")
    recorder.catch_up()


def hide_writers(monkeypatch):
    """As for a collector that does not own the files."""
    for module in ("collect.logs.follower", "collect.logs.deleted_files", "host.files"):
        monkeypatch.setattr(f"raykeeper.{module}.has_writer", lambda descriptor: None)


@both_ways
@pytest.mark.parametrize("writers", ["seen", "hidden"])
@pytest.mark.parametrize("written", ["before", "after"])
@pytest.mark.parametrize("path", ["old/w.out", "w.out.1"])
def test_a_closed_file_that_is_written_to_and_deleted_is_a_gap_under_any_name(
    store, session, record, monkeypatch, inotify, writers, written, path
):
    if writers == "hidden":
        hide_writers(monkeypatch)
    (session.logs / "old").mkdir()
    with session.append("w.out", "stored\n").open("ab", buffering=0) as file:
        recorder = record(inotify=inotify, descriptors=4).catch_up()
        (session.logs / "w.out").rename(session.logs / path)
        crowd_out(session, recorder.catch_up())
        file.write(b"late\n" if written == "before" else b"")
        (session.logs / path).unlink()
        recorder.catch_up()
        file.write(b"late\n" if written == "after" else b"")
    recorder.catch_up().stop()
    files, gaps = exported(store)
    assert b"stored\nlate\n" in files.values() or "removed" in [g.reason for g in gaps if "w.out" in g.file]


@pytest.mark.parametrize(("inotify", "writers"), [(True, "seen"), (False, "seen"), (True, "hidden")])
def test_a_closed_file_in_old_that_is_deleted_after_its_writer_has_gone_is_no_gap(
    store, session, record, monkeypatch, inotify, writers
):
    if writers == "hidden":
        hide_writers(monkeypatch)
    with session.append("w.out", "stored\n").open("ab"):
        recorder = record(inotify=inotify, descriptors=4).catch_up()
        session.move_to_old("w.out")
        crowd_out(session, recorder.catch_up())
    crowd_out(session, recorder.catch_up())
    (session.logs / "old/w.out").unlink()
    recorder.step(times=10).stop()
    assert exported(store)[1] == ()


@pytest.mark.parametrize("restart", [False, True], ids=["running", "restarted"])
@pytest.mark.parametrize(("backups", "unseen", "gaps"), [(2, 1, 0), (1, 2, 1), (2, 3, 1)])
def test_a_log_that_rotates_before_the_first_poll_has_a_gap_only_if_it_lost_a_file(
    store, session, record, backups, unseen, gaps, restart
):
    name = f"worker-{0:056x}-01000000-7.out"
    recorder = record(inotify=False).catch_up()
    for number in range(unseen + 3):
        session.append(name, f"{number}\n")
        session.rotate(name, backups)
        if number + 1 >= unseen:
            recorder.catch_up()
            if restart:
                recorder.kill()
                recorder = record(inotify=False).catch_up()
    recorder.stop()
    assert (len(exported(store)[1]), Archive(store).runs()[0].gaps) == (gaps, gaps)


def test_a_file_in_old_that_had_a_writer_and_goes_while_no_collector_runs_is_a_gap(store, session, record):
    with session.append("w.out", "stored\n").open("ab") as file:
        session.move_to_old("w.out")
        record().catch_up().kill()
        file.write(b"late\n")
    (session.logs / "old/w.out").unlink()
    record().stop()
    assert [(gap.reason, gap.start) for gap in exported(store)[1]] == [("removed", 7)]
