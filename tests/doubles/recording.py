"""A recorder that is stepped by hand: no threads, and a clock that only the test moves."""

import random
import tempfile
import time

import raykeeper
from raykeeper.archive.keys import RunKey
from raykeeper.archive.records import STOPPED
from raykeeper.archive.writer import ArchiveWriter
from raykeeper.collect.logs.handover import HandoverPolicy
from raykeeper.collect.logs.inotify import InotifyWatcher
from raykeeper.collect.logs.recorder import DirectoryRecorder
from raykeeper.collect.logs.resume import live_site
from raykeeper.collect.logs.tree import DescriptorBudget, LogTree
from raykeeper.collect.store_calls import StoreCalls
from raykeeper.history.archive import Archive
from tests.doubles.sessions import tree


class Clock:
    def __init__(self):
        self.now = time.time()


class SteppedRecorder:
    def __init__(
        self,
        store,
        session,
        clock,
        *,
        host="box",
        inotify=True,
        descriptors=1000,
        facts=None,
        interval=0.5,
        seed=0,
        spawn=lambda work: work(),
        handovers=None,
        **merging,
    ):
        self.said = []
        self.clock = clock
        self._watcher = InotifyWatcher(enabled=inotify)
        log_tree = LogTree(session.logs, self._watcher, DescriptorBudget(descriptors))
        writer = ArchiveWriter(
            store, RunKey("c", session.logs.parent.name), live_site(log_tree, host), **merging
        )
        store_calls = StoreCalls(self.said.append, spawn, random.Random(seed))
        self.recorder = DirectoryRecorder(
            store,
            writer,
            log_tree,
            store_calls,
            interval=interval,
            now=clock.now,
            handovers=handovers or HandoverPolicy(),
        )
        self.recorder.facts = facts or {}

    def step(self, seconds=1.0, times=1):
        for _ in range(times):
            self.clock.now += seconds
            self._watcher.poll()
            self.recorder.step(self.clock.now)
        return self

    def catch_up(self):
        return self.step(times=4)

    def stop(self):
        self._watcher.poll()
        self.recorder.end(STOPPED, self.clock.now)
        for _ in range(1000):
            if self.step().recorder.done:
                return self.kill()
        raise AssertionError("the recorder never finished")

    def kill(self):
        self.recorder.close()
        self._watcher.close()
        return self


def exported(store, ref="last"):
    """The one log directory that an export gives, and its gaps."""
    with tempfile.TemporaryDirectory() as target:
        result = raykeeper.export(Archive(store).find(ref), target)
        assert result.damage == ()
        (log_dir,) = result.log_dirs
        return tree(log_dir), result.gaps
