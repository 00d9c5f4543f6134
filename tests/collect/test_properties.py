"""Whatever happens, in whatever order, an export equals what was written or declares its gap."""

import contextlib
import os
import random
import time

import pytest

from raykeeper.archive.compaction import compact_run
from raykeeper.archive.keys import RunKey
from raykeeper.errors import RaykeeperError, StoreError
from raykeeper.history.archive import Archive
from tests.doubles.recording import exported
from tests.doubles.sessions import tree
from tests.doubles.stores import fail

SEEDS = int(os.environ.get("PROPERTY_SEEDS", "150"))
NAMES = [f"worker-{digit * 56}-01000000-{digit}.out" for digit in "123"]


class World:
    def __init__(self, seed, store, session, record):
        self.random = random.Random(seed)
        self.store, self.session, self.record = store, session, record
        self.options = {"inotify": seed % 3 > 0, "fan_in": 3, "full": 50_000}
        self.hosts = ["box", "sidecar"] if seed % 4 == 0 else ["box"]
        # Without these, nothing is ever destroyed, so no gap has an excuse.
        self.destructive = seed % 2 == 0
        self.written = {name: [] for name in NAMES}  # Each log's generations.
        self.harmed = set()
        self.retired = set()
        self.recorders = []
        session.start_node()
        for name in NAMES:
            self.written[name].append(b"")
            self.write(name, b":job_id:01000000\n")

    def write(self, name, data):
        self.session.append(name, data)
        self.written[name][-1] += data

    def append(self, name):
        size = self.random.choice([1, 20, 500, 40_000])
        self.write(
            name, self.random.randbytes(8) + self.random.choice([b"x" * size, self.random.randbytes(size)])
        )

    def rotate(self, name):
        backups = 2 if self.destructive else 60
        if (self.session.logs / f"{name}.{backups}").exists():
            self.harmed.add(name)
        self.session.rotate(name, backups)
        self.written[name].append(b"")

    def truncate(self, name):
        if self.may_destroy(name):
            os.truncate(self.session.logs / name, 0)
            self.written[name].append(b"")

    def delete(self, name):
        if self.may_destroy(name):
            (self.session.logs / name).unlink()
            self.written[name].append(b"")
            self.session.append(name, b"")

    def move_to_old(self, name):
        if self.random.random() < 0.2:
            self.session.move_to_old(name)
            self.retired.add(name)

    def may_destroy(self, name):
        """Bytes that come and go in a file of which nothing was ever stored leave no trace to declare."""
        current = self.written[name][-1]
        try:
            (log,) = Archive(self.store.inner).find().files(name)
            stored = b"".join(log.reader.read(log.generations[-1]))
        except (RaykeeperError, ValueError):
            return False
        if self.destructive and stored and current.startswith(stored):
            self.harmed.add(name)
            return True
        return False

    def step(self, _):
        if not self.recorders or (len(self.recorders) == 1 and self.random.random() < 0.1):
            self.recorders.append(self.record(host=self.random.choice(self.hosts), **self.options))
        self.random.choice(self.recorders).step(self.random.choice([0.1, 1, 6]), self.random.randint(1, 3))

    def kill(self, _):
        if self.recorders:
            self.recorders.pop(self.random.randrange(len(self.recorders))).kill()

    def compact(self, _):
        """Beside live writers too, and cut short whenever the weather is bad."""
        with contextlib.suppress(StoreError):
            compact_run(self.store, RunKey("c", self.session.logs.parent.name), time.time(), silent_for=0)

    def change_weather(self, _):
        def flaky(method, key):
            if self.random.random() < 0.4:
                fail(method, key)

        self.store.come_back()
        # A failure after the call is a request that landed and whose reply was lost.
        when, how = self.random.choice(
            [("before", fail), ("before", flaky), ("after", flaky), *[(None, None)] * 3]
        )
        if when:
            setattr(self.store, when, how)

    def play(self):
        weights = {"append": 30, "step": 30, "rotate": 7, "truncate": 3, "delete": 2, "move_to_old": 2}
        weights |= {"kill": 4, "change_weather": 6, "compact": 4}
        for action in self.random.choices(list(weights), list(weights.values()), k=150):
            name = self.random.choice(NAMES)
            if name not in self.retired or action in ("step", "kill", "change_weather", "compact"):
                getattr(self, action)(name)
        self.store.come_back()
        for recorder in self.recorders or [self.record(**self.options)]:
            recorder.stop()


def explain(log, generations):
    stored = [
        f"{(r.writer[-4:], r.id[:4], r.base[:4], r.inode[-5:], r.size, r.seen, r.gone, r.modified % 1)}"
        for generation in log.generations
        for r in generation.records
    ]
    sizes = [generation.size for generation in log.generations]
    return "\n".join([f"wrote {list(map(len, generations))}, stored {sizes}", *stored])


@pytest.mark.parametrize("seed", range(SEEDS))
def test_an_export_equals_what_was_written_or_declares_its_gap(
    seed, store, session, record, find, monkeypatch
):
    monkeypatch.setattr(os, "fsync", lambda descriptor: None)
    random.seed(seed)  # The collector's own jitter.
    world = World(seed, store, session, record)
    world.play()

    files, gaps = exported(store)
    for path, content in tree(session.logs).items():
        assert files[path] == content, f"{path} differs from the file on disk"
    for name, generations in world.written.items():
        (log,) = find().files(name)
        stored = [files[path] for path in log.paths if files[path]]
        remaining = iter(generations)
        in_order = all(any(true.startswith(part) for true in remaining) for part in stored)
        assert in_order, f"bytes were invented, doubled or reordered: {explain(log, generations)}"
        declared = [gap for gap in gaps if gap.file and name in gap.file]
        assert log.read() == b"".join(generations) or declared, f"lost: {explain(log, generations)}"
        assert name in world.harmed or not declared, "a gap was declared where nothing was destroyed"
