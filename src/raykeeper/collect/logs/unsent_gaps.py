"""Gaps that the archive has not taken yet, kept in a note beside the log directory.

An import or a later collector sees only the files that are left, so without the note it would find all whole.
"""

from __future__ import annotations

import contextlib
import os
from collections.abc import Sequence
from pathlib import Path

import msgspec

from raykeeper.archive.records import GapRecord
from raykeeper.host.files import in_folder, open_regular
from raykeeper.raycompat.logs.layout import LOGS

NOTE_PREFIX = ".raykeeper-gaps-"  # Cleaning takes `.raykeeper-*` for ours, and removes it with the logs.
_MOST_GAPS, _LARGEST_NOTE = 200, 4 << 20
_MORE = GapRecord("removed", "More files were deleted before the archive took them than can be listed.")
_UNREADABLE = GapRecord(
    "removed", "A collector left a note of what it had lost, and the note cannot be read."
)


def bounded(gaps: Sequence[GapRecord]) -> list[GapRecord]:
    return [*gaps[:_MOST_GAPS], _MORE] if len(gaps) > _MOST_GAPS else list(gaps)


class UnsentGapsFile:
    """The file in which one writer keeps its unsent gaps. It exists only while there are some."""

    def __init__(self, log_dir: Path, writer: str) -> None:
        self.gaps: list[GapRecord] = []
        self._session = log_dir.parent
        self._name = NOTE_PREFIX + writer

    def write(self, gaps: list[GapRecord]) -> None:
        """A session dir that is read-only, full or gone must not stop the recording."""
        if gaps == self.gaps:
            return
        with contextlib.suppress(OSError), in_folder(self._session) as folder:
            if gaps:
                self._replace(folder, msgspec.json.encode(gaps))
            else:
                os.unlink(self._name, dir_fd=folder)
            self.gaps = gaps

    def _replace(self, folder: int, data: bytes) -> None:
        draft = self._name.replace(NOTE_PREFIX, ".raykeeper-draft-")
        try:
            with open(
                os.open(draft, os.O_WRONLY | os.O_CREAT | os.O_EXCL, 0o644, dir_fd=folder), "wb"
            ) as file:
                file.write(data)
            os.replace(draft, self._name, src_dir_fd=folder, dst_dir_fd=folder)
        except OSError:
            os.unlink(draft, dir_fd=folder)
            raise


def noted_losses(log_dir: Path, *, but: str = "") -> list[GapRecord]:
    """What the notes of all writers, `but` one, say of a log directory."""
    gaps: list[GapRecord] = []
    with contextlib.suppress(OSError), in_folder(log_dir.parent) as folder:
        for name in sorted(os.listdir(folder)) if log_dir.name == LOGS else ():
            if name.startswith(NOTE_PREFIX) and name != NOTE_PREFIX + but:
                gaps += _read(name, folder)
    return list(dict.fromkeys(gaps))


def _read(name: str, folder: int) -> list[GapRecord]:
    try:
        with open(open_regular(name, folder), "rb") as file:
            return bounded(msgspec.json.decode(file.read(_LARGEST_NOTE), type=list[GapRecord]))
    except FileNotFoundError:
        return []  # Its writer has just caught up.
    except (OSError, ValueError, RecursionError, msgspec.DecodeError):
        return [_UNREADABLE]
