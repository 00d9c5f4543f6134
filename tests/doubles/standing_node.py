"""A node that stays up while workers come and go, on a clock that only the caller moves."""

import contextlib
import hashlib
import os
import random
from unittest import mock

from raykeeper.archive.stores.directory import DirectoryStore
from raykeeper.cleanup.live_upkeep import LiveUpkeep
from raykeeper.collect.settings import UpkeepPolicy
from raykeeper.errors import StoreError
from raykeeper.history.archive import Archive
from tests.doubles.recording import Clock, SteppedRecorder
from tests.doubles.sessions import NODE, Session
from tests.doubles.stores import WatchedStore


class DatedStore(DirectoryStore):
    """Its objects have the clock's time."""

    def __init__(self, location, clock):
        super().__init__(location)
        self._clock = clock

    def put(self, key, data):
        super().put(key, data)
        os.utime(os.path.join(self.location, key), (self._clock.now, self._clock.now))


def worker_id(number):
    return hashlib.sha224(str(number).encode()).hexdigest()


def files_of(number):
    """The five that Ray leaves for a worker, with what they hold."""
    worker, pid = worker_id(number), 1000 + number
    address = f"Initializing worker at address: 10.0.0.1:1234 worker_id={worker} node_id={NODE}\n"
    return {
        f"worker-{worker}-ffffffff-{pid}.out": f":job_id:02000000\nresult of {number}\n" * (1 + number % 7),
        f"worker-{worker}-ffffffff-{pid}.err": ":job_id:02000000\n",
        f"python-core-worker-{worker}_{pid}.log": f"[2026-01-02 03:04:05,678 I {pid} {pid}] {address}" * 5,
        f"events/event_CORE_WORKER_{pid}.log": "",
        f"runtime_env_setup-{number:08x}.log": "" if number % 10 else "installing\n",
    }


class StandingNode:
    """Use it as a context manager, within which `time.time` is its clock."""

    def __init__(self, folder, upkeep=None, *, seed=0, **options):
        self.clock, self.random, self.said = Clock(), random.Random(seed), []
        self.store = WatchedStore(DatedStore(folder / "archive", self.clock))
        self.session = Session(folder / "ray").start_node(head=True)
        self.policy = upkeep or UpkeepPolicy()
        self.options = {"handovers": self.policy.handovers, **options}
        self.born = []  # When each worker was.
        self.stepped = None
        self._stack = contextlib.ExitStack()

    def __enter__(self):
        self._stack.enter_context(mock.patch("time.time", self._now))
        self._stack.enter_context(mock.patch("time.time_ns", self._now_ns))
        # A jump of this clock stands for a time in which the collector was heard as usual.
        self._stack.enter_context(mock.patch("raykeeper.collect.logs.recorder.LONG_ABSENCE", 1e12))
        return self.start()

    def __exit__(self, *_):
        self.kill()
        self._stack.close()

    def _now(self):
        return self.clock.now

    def _now_ns(self):
        return int(self.clock.now * 1e9)

    def start(self):
        self.clock.now += 0.01
        self.stepped = SteppedRecorder(self.store, self.session, self.clock, **self.options)
        self._upkeep = LiveUpkeep(self.store, self.policy, self.said.append)
        return self

    def kill(self):
        if self.stepped:
            self.stepped.kill()
        self.stepped = None

    def stop(self):
        self.stepped.stop()
        self.stepped = None

    def write(self, name, text):
        os.utime(self.session.append(name, text), (self.clock.now, self.clock.now))

    def run_workers(self, count):
        for number in range(len(self.born), len(self.born) + count):
            self.born.append(self.clock.now)
            for name, text in files_of(number).items():
                self.write(name, text)
        self.write("raylet.out", f"{len(self.born)} workers so far\n")

    def move_to_old(self, number):
        for name in list(files_of(number))[:2]:
            with contextlib.suppress(FileNotFoundError):
                self.session.move_to_old(name)

    def wait(self, seconds):
        """What is there is stored first."""
        if self.stepped:
            self.stepped.step(times=3)
        self.clock.now += seconds
        if self.stepped:
            self.stepped.step(times=3)
            with contextlib.suppress(StoreError):
                self._upkeep.tend(self.stepped.recorder)

    def find(self, ref="last"):
        return Archive(self.store.inner).find(ref)

    def check(self, since=0.0):
        """Every byte of the workers that were born since then is in the archive, and nothing is amiss."""
        found = self.find()
        logs = {log.name: log for log in found.files() if log.node in (NODE, None)}
        for number, born in enumerate(self.born):
            for name, text in files_of(number).items() if born >= since else ():
                assert logs[name].read() == text.encode(), name
        raylet = logs["raylet.out"]
        assert (self.session.logs / "raylet.out").read_bytes()[
            raylet.generations[0].expired :
        ] == raylet.read()
        assert {gap.reason for gap in found.gaps()} <= {"expired", "stopped"}, found.gaps()
        assert (found.damage(), self.said) == ([], [])
