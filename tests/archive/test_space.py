"""How much a directory leaves free, and how a quota is read."""

import os

import pytest

from raykeeper.archive.stores import disk_reserve
from raykeeper.archive.stores.directory import DirectoryStore
from raykeeper.archive.stores.disk_reserve import SpaceLimit
from raykeeper.archive.stores.location import ensure_archive
from raykeeper.errors import StoreFullError

MIB, GIB = 1 << 20, 1 << 30


@pytest.mark.parametrize(
    ("total", "reserve"),
    [(64 * MIB, 16 * MIB), (2 * GIB, 256 * MIB), (20 * GIB, GIB), (10**16, 4 * GIB)],
)
def test_the_reserve_suits_the_disk(total, reserve):
    limit = SpaceLimit("disk", "bytes", total, reserve + 100)

    assert (limit.allows(100), limit.allows(101), limit.allows(MIB, is_record=True)) == (True, False, True)


@pytest.mark.parametrize(
    ("output", "limits"),
    [
        ("Disk quotas for user ann (uid 1000): none\n", None),
        ("  /lustre   12   0   0   -   3   0   0   -\n", []),
        ("/a/long/mount/point\n   30*  20  40  6d23h  7  0  9  -\n", [(20480, -10240), (9, 2)]),
    ],
)
def test_a_tools_output_is_read(output, limits):
    found = disk_reserve.parse_limits(output)

    assert (found and [(limit.total, limit.free) for limit in found]) == limits


@pytest.mark.parametrize(("kind", "tool"), [("nfs4", "quota"), ("lustre", "lfs")])
def test_a_quota_is_left_the_same_reserve_as_a_disk(tmp_path, monkeypatch, kind, tool):
    (tmp_path / tool).write_text("#!/bin/sh\necho 'server:/home  2048  0  4096  0  5  0  0  0'\n")
    (tmp_path / tool).chmod(0o755)
    monkeypatch.setenv("PATH", f"{tmp_path}:{os.environ['PATH']}")
    monkeypatch.setattr(disk_reserve, "find_mount", lambda path: disk_reserve.Mount("/home", kind, "rw"))
    store = DirectoryStore(tmp_path / "archive")
    ensure_archive(store)

    store.put("runs/a", bytes(MIB))
    with pytest.raises(StoreFullError, match="its quota"):
        store.put("runs/b", iter([b"x"]))
    store.put("catalog/a", b"x")

    assert os.listdir(tmp_path / "archive/runs") == ["a"]
