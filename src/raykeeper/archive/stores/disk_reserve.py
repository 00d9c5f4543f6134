"""The reserve that an archive leaves on its disk, so that the user's job is never the one to fill it.

The user's and the group's quotas count too, as far as they can be known without root.
"""

from __future__ import annotations

import contextlib
import ctypes
import errno
import math
import os
import re
import stat
import subprocess
import tempfile
import threading
import time
from collections.abc import Iterable
from typing import Literal, NamedTuple

from raykeeper.host.filesystems import Mount, find_mount
from raykeeper.wording import counted, size_text

Unit = Literal["bytes", "files"]

# These enforce a quota only under a mount option that says so.
_LOCAL_KINDS = ("ext2", "ext3", "ext4", "xfs", "tmpfs", "ramfs", "overlay")
# Both tools print use, soft limit, hard limit and grace: for KiB, then for inodes.
_ROW = re.compile(r"\s(\d+)\*?\s+(\d+)\s+(\d+)\s+\S+\s+(\d+)\*?\s+(\d+)\s+(\d+)\s+\S+")
_TOOL_SECONDS = 3
_ASK_EVERY, _ASK_EVERY_WITHOUT_QUOTA, _ASK_AFTER_BYTES = 30.0, 600.0, 8 << 20
_LEAST_HEADROOM, _MOST_HEADROOM = 16 << 20, 256 << 20


class _Bounds(NamedTuple):
    least: int
    most: int
    last: int  # What even a summary leaves.


_BOUNDS = {"bytes": _Bounds(256 << 20, 4 << 30, 1 << 20), "files": _Bounds(1000, 20_000, 64)}


class SpaceLimit(NamedTuple):
    """One bound on what can be written: the bytes or the files that a disk or a quota allows."""

    source: Literal["disk", "quota"]
    unit: Unit
    total: int
    free: int

    @property
    def reserve(self) -> int:
        """A twentieth, within bounds that suit a job, and never more than a quarter."""
        bounds = _BOUNDS[self.unit]
        return min(self.total // 4, max(bounds.least, min(bounds.most, self.total // 20)))

    def allows(self, size: int, *, is_record: bool = False) -> bool:
        """`is_record` is for the small objects that tell readers of the stop. They may use the reserve."""
        kept = min(self.reserve // 16, _BOUNDS[self.unit].last) if is_record else self.reserve
        return self.free - (size if self.unit == "bytes" else 1) >= kept

    def explain(self) -> str:
        free, reserve = (
            size_text(count) if self.unit == "bytes" else counted(count, "inode")
            for count in (max(0, self.free), self.reserve)
        )
        return f"its {self.source} has {free} left, and raykeeper leaves {reserve} for other programs"


def disk_limits(path: str) -> list[SpaceLimit]:
    """On most file systems these show a directory's own quota too. A total of 0 means no limit."""
    try:
        status = os.statvfs(path)
    except OSError:
        return []  # The write itself will say what is wrong.
    limits = [
        SpaceLimit("disk", "bytes", status.f_blocks * status.f_frsize, status.f_bavail * status.f_frsize),
        SpaceLimit("disk", "files", status.f_files, status.f_favail),
    ]
    return [limit for limit in limits if limit.total > 0]


def find_room(limits: Iterable[SpaceLimit]) -> int | None:
    """How many more bytes may be written, or None if no limit says."""
    return min((one.free - one.reserve for one in limits if one.unit == "bytes"), default=None)


def find_shortage(limits: Iterable[SpaceLimit], size: int, *, is_record: bool = False) -> str | None:
    """Why so many more bytes may not be written, or None."""
    return next((one.explain() for one in limits if not one.allows(size, is_record=is_record)), None)


class Quota:
    """The quotas on one directory.

    It asks the file system's own tool. Where none answers, it proves headroom by allocating some.
    """

    def __init__(self, folder: str) -> None:
        self._folder = folder
        self._lock = threading.Lock()
        self._limits: list[SpaceLimit] = []
        self._needs_trials = False
        self._asked_at = self._refused_at = -math.inf
        self._written = self._written_when_asked = self._proven = 0

    def take(self, size: int) -> str | None:
        """Count so many bytes as written, or else say why they may not be."""
        with self._lock:
            now, since = time.monotonic(), self._written - self._written_when_asked
            period = _ASK_EVERY if self._limits else _ASK_EVERY_WITHOUT_QUOTA
            if now - self._asked_at >= period or (self._limits and since >= _ASK_AFTER_BYTES):
                self._ask()
                self._asked_at, self._written_when_asked, since = now, self._written, 0
            if self._needs_trials:
                shortage = self._prove_headroom(size, now)
            else:
                shortage = find_shortage(self._limits, since + size)
            self._written += 0 if shortage else size
            return shortage

    def limits(self) -> list[SpaceLimit]:
        """The known limits, less what has been written since they were read."""
        self.take(0)
        with self._lock:
            since = self._written - self._written_when_asked
            return [one._replace(free=one.free - since) for one in self._limits if one.unit == "bytes"]

    def _ask(self) -> None:
        mount = find_mount(self._folder)
        if mount is None or not may_have_quota(mount):
            return
        limits = parse_limits("".join(map(_output_of, _commands(mount, self._folder))))
        # What is allocated on a tmpfs is the job's memory.
        self._needs_trials = limits is None and mount.kind != "tmpfs"
        self._limits = limits or []

    def _prove_headroom(self, size: int, now: float) -> str | None:
        if self._written + size <= self._proven:
            return None
        headroom = max(_LEAST_HEADROOM, min(_MOST_HEADROOM, self._written // 4))
        ahead = max(size, headroom // 4)
        # A trial that fails may take all that is left for an instant, so it is seldom repeated.
        if now - self._refused_at >= _ASK_EVERY:
            if not _exceeds_quota(self._folder, headroom + ahead):
                self._proven = self._written + ahead
                return None
            self._refused_at = now
        return f"its quota is nearly used up, and raykeeper leaves {size_text(headroom)} for other programs"


def may_have_quota(mount: Mount) -> bool:
    return mount.kind not in _LOCAL_KINDS or bool(re.search(r"(?<!no)quota", mount.options))


def parse_limits(output: str) -> list[SpaceLimit] | None:
    """None if the output has no row. A soft limit counts, since it turns hard when its grace ends."""
    rows = [list(map(int, row)) for row in _ROW.findall(output)]
    limits = []
    for row in rows:
        counts: dict[Unit, list[int]] = {"bytes": [1024 * kib for kib in row[:3]], "files": row[3:]}
        for unit, (used, soft, hard) in counts.items():
            if total := min(soft or hard, hard or soft):
                limits.append(SpaceLimit("quota", unit, total, total - used))
    return limits if rows else None


def _commands(mount: Mount, folder: str) -> list[list[str]]:
    group = os.getegid()
    with contextlib.suppress(OSError):
        if (status := os.stat(folder)).st_mode & stat.S_ISGID:
            group = status.st_gid
    owners = [["-u", str(os.geteuid())], ["-g", str(group)]]
    if mount.kind == "lustre":
        return [["lfs", "quota", "-q", *owner, mount.point] for owner in owners]
    options = ["--verbose", "--no-wrap", "--raw-grace", f"--filesystem={mount.point}"]
    return [["quota", *options, *owner] for owner in owners]


def _output_of(command: list[str]) -> str:
    """Whatever its status, which is 1 for a user who is over a limit."""
    try:
        done = subprocess.run(
            command, stdin=subprocess.DEVNULL, capture_output=True, timeout=_TOOL_SECONDS, check=False
        )
    except (OSError, subprocess.TimeoutExpired):
        return ""
    return os.fsdecode(done.stdout)


def _exceeds_quota(folder: str, size: int) -> bool:
    """Allocates an unnamed file. Not with `os.posix_fallocate`, which writes where it cannot allocate."""
    libc = ctypes.CDLL(None, use_errno=True)
    allocate = getattr(libc, "fallocate64", None) or getattr(libc, "fallocate", None)
    try:
        with tempfile.TemporaryFile(dir=folder, prefix=".", buffering=0) as file:
            failed = allocate and allocate(file.fileno(), 0, ctypes.c_int64(0), ctypes.c_int64(size))
            return bool(failed) and ctypes.get_errno() == errno.EDQUOT
    except OSError as error:
        return error.errno == errno.EDQUOT
