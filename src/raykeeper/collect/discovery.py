"""Finds Ray's log directories, and tells whether one that was finished with has changed."""

from __future__ import annotations

import contextlib
import os
import stat
from collections.abc import Iterable
from pathlib import Path
from typing import NamedTuple

from raykeeper.raycompat.layout import LOGS, SELF_RECORDED_MARKER, is_session_name
from raykeeper.raycompat.running import Daemon


class Found(NamedTuple):
    """A log directory, known by its inode: one session name can be used again in a fresh directory."""

    device: int
    inode: int


def identify(log_dir: Path) -> Found | None:
    try:
        status = os.lstat(log_dir)
    except OSError:
        return None
    return Found(status.st_dev, status.st_ino) if stat.S_ISDIR(status.st_mode) else None


def log_dirs_under(temp_dir: Path) -> list[Path]:
    """Newest first. A session directory stands for itself."""
    if is_session_name(temp_dir.name) and (temp_dir / LOGS).is_dir():
        return [temp_dir / LOGS]
    try:
        with os.scandir(temp_dir) as entries:
            names = [e.name for e in entries if is_session_name(e.name) and e.is_dir(follow_symlinks=False)]
    except (FileNotFoundError, NotADirectoryError):
        return []
    return [temp_dir / name / LOGS for name in sorted(names, reverse=True)]


def log_dirs_of(daemons: Iterable[Daemon]) -> set[Path]:
    return {
        daemon.log_dir
        for daemon in daemons
        if is_session_name(daemon.log_dir.parent.name)
        and not os.path.exists(daemon.log_dir.parent.parent / SELF_RECORDED_MARKER)
    }


class Signature(NamedTuple):
    files: int
    size: int
    modified: float


def signature_of(log_dir: Path) -> Signature:
    files = size = 0
    modified = 0.0
    for folder, _, names in os.walk(log_dir):
        for name in (".", *names):
            with contextlib.suppress(OSError):
                status = os.lstat(os.path.join(folder, name))
                files, size, modified = files + 1, size + status.st_size, max(modified, status.st_mtime)
    return Signature(files, size, modified)
