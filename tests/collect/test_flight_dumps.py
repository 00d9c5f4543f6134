"""Finding the flight recorder's dumps, beside real processes that look like ranks."""

import os
import subprocess
import sys
import time

import pytest

from raykeeper.collect.stacks import flight_dumps
from raykeeper.collect.stacks.flight_dumps import DumpWatch
from raykeeper.history.flight_dumps import pickle_of
from raykeeper.host.processes import observe
from tests.doubles.flight_dumps import gloo_pickle

DUMP = gloo_pickle("skip", 0)
_RANK = """
import ctypes, sys
if sys.argv[1].isdecimal():
    ctypes.CDLL(None).memfd_create(b"raykeeper-rank-" + sys.argv[1].encode(), 0)
else:
    ctypes.CDLL(None).prctl(15, sys.argv[1].encode(), 0, 0, 0)
print(flush=True)
sys.stdin.read()
"""


class Scene:
    def __init__(self, home):
        self.home, self.dumps, self.gaps, self.members, self.children = home, [], [], [], []
        self.has_room, self.ranks = True, []
        self.watch = DumpWatch(self, lambda: list(self.members))

    def append(self, channel, name, record):
        (self.ranks if name == "ranks" else self.dumps).extend([record] * self.has_room)
        return self.has_room

    def declare(self, reason, detail):
        self.gaps.append(detail)

    def flush_soon(self):
        pass

    def start(self, sign="3", **env):
        """`sign` is the rank as the shim shows it, or else the name of a thread."""
        argv, env = [sys.executable, "-S", "-c", _RANK, sign], {"HOME": str(self.home), **env}
        self.children.append(child := subprocess.Popen(argv, stdin=-1, stdout=-1, env=env, cwd=self.home))
        child.stdout.readline()
        self.members.append(observe(child.pid))
        self.look()

    def write(self, name=".cache/torch/comm_lib_trace_rank_3", data=DUMP, age=-1):
        (path := self.home / name).parent.mkdir(parents=True, exist_ok=True)
        path.write_bytes(data)
        os.utime(path, (time.time() - age,) * 2)
        return path

    def look(self, now=0):
        self.watch.look(now)
        return [pickle_of(dump) for dump in self.dumps]

    def end(self):
        self.members.clear()
        while self.children:
            self.children.pop().communicate()


@pytest.fixture
def scene(tmp_path):
    yield (scene := Scene(tmp_path))
    scene.end()


@pytest.mark.parametrize(
    ("env", "name"),
    [
        ({}, ".cache/torch/comm_lib_trace_rank_3"),
        ({}, ".cache/torch/nccl_trace_rank_3"),
        ({"XDG_CACHE_HOME": "other"}, "other/torch/comm_lib_trace_rank_3"),
        ({"TORCH_FR_DUMP_TEMP_FILE": "traces/new-"}, "traces/new-3"),
        ({"TORCH_NCCL_DEBUG_INFO_TEMP_FILE": "traces/"}, "traces/3"),
    ],
)
def test_the_dump_of_a_rank_that_has_just_died_is_stored_whole(scene, env, name):
    scene.start(**env)
    scene.write(name)
    scene.write(name[:-1] + "4", b"\x80 of another node's rank.")
    scene.end()

    assert scene.look() == scene.look() == [DUMP]
    assert (scene.dumps[0].rank, scene.dumps[0].is_own) == (3, True)


@pytest.mark.parametrize(
    ("sign", "env", "found"),
    [
        ("pt_nccl_watchdg", {"RANK": "3"}, [(3, True)]),
        ("pt_gloo_runloop", {}, [(3, False), (4, False)]),
        ("python", {"RANK": "3"}, []),
    ],
)
def test_without_the_shim_a_rank_is_known_by_its_threads(scene, sign, env, found):
    scene.start(sign, **env)
    for end in ("3", "4", "4.bak"):
        scene.write(f".cache/torch/comm_lib_trace_rank_{end}")
    scene.look()

    assert sorted((dump.rank, dump.is_own) for dump in scene.dumps) == found


@pytest.mark.parametrize("flaw", ["old", "symlink", "hard link", "fifo", "foreign", "no pickle"])
def test_only_a_new_regular_file_of_ours_is_taken(scene, flaw, monkeypatch):
    scene.start()
    path = scene.write(data=b"a secret." if flaw == "no pickle" else DUMP, age=60 if flaw == "old" else -1)
    if flaw in ("symlink", "hard link", "fifo"):
        target = path.rename(scene.home / "elsewhere")
        {"symlink": os.symlink, "hard link": os.link, "fifo": lambda _, at: os.mkfifo(at)}[flaw](target, path)
    if flaw == "foreign":
        monkeypatch.setattr(os, "geteuid", lambda: path.stat().st_uid + 1)
    scene.end()

    assert scene.look() == []


def test_a_dump_that_is_too_large_is_a_gap(scene, monkeypatch):
    monkeypatch.setattr(flight_dumps, "LARGEST_DUMP", 100)
    scene.start()
    path = scene.write()

    assert (scene.look(), scene.gaps) == ([], [f"PyTorch's dump {path} was too large to keep."])


def test_half_a_dump_is_stored_only_once_no_more_can_come(scene):
    scene.start()
    scene.write(data=DUMP[:9])
    assert scene.look() == []
    scene.end()
    assert scene.look() == [DUMP[:9]]


def test_a_rewritten_dump_is_stored_once_a_minute_and_at_the_end(scene):
    scene.start()
    for now in (0, 30, 61, 62):
        scene.write(data=b"\x80%d." % now, age=-1 - now)
        scene.look(now)
    scene.watch.close()

    assert scene.look() == [b"\x800.", b"\x8061.", b"\x8062."]


def test_a_dump_for_which_there_was_no_room_is_tried_again(scene):
    scene.start()
    scene.write()
    scene.has_room = False
    assert scene.look() == []
    scene.has_room = True
    assert scene.look() == [DUMP]


def test_a_rank_is_recorded_once(scene):
    scene.start("3")
    scene.look()
    assert [(one.pid, one.rank) for one in scene.ranks] == [(scene.children[0].pid, 3)]
