"""When a writer hands over to the next, and which files that one need not know.

A standing cluster's node makes files without end. Handovers keep the collector's memory, the work of a
restart and that of finding one worker's log in step with what is active. A live run expires at them.
"""

from __future__ import annotations

import math
from collections.abc import Sequence
from dataclasses import dataclass
from typing import TYPE_CHECKING

from raykeeper.collect.logs.tree import LogTree, TrackedFile
from raykeeper.host.files import has_writer
from raykeeper.raycompat.logs.layout import is_finished

if TYPE_CHECKING:
    from raykeeper.collect.logs.segment_planner import SegmentPlanner

DAY = 86400.0
_CHECK, _CHECK_A_FILE = 2.0, 5e-4  # Seconds between checks.
LONG_ABSENCE = 300.0  # Half the least age at which anything can be made to expire.
# Where a file's writers cannot be seen, only silence tells. If it grows after all, it is stored again.
_SILENCE, _SILENCE_IF_LARGE, _LARGE = 120.0, DAY, 1 << 20


@dataclass(frozen=True)
class HandoverPolicy:
    """A handover is due at so many finished files, or bytes of them, or after so many seconds."""

    files: int = 2000
    size: float = math.inf
    seconds: float = DAY
    seconds_if_any: float = DAY  # If any file has finished.

    @property
    def crowd(self) -> int:
        """More names than this in one folder are not all opened at once."""
        return 3 * self.files

    def is_due(self, sizes: Sequence[int], age: float) -> bool:
        is_old = age >= self.seconds or (bool(sizes) and age >= self.seconds_if_any)
        return is_old or len(sizes) >= self.files or sum(sizes) >= self.size


class HandoverSchedule:
    """Says when one recorder is to hand over, and how many more files it may take up until then."""

    def __init__(self, policy: HandoverPolicy, planner: SegmentPlanner, now: float) -> None:
        self.was_absent = False  # For so long that its writer may have been expired, as one that has gone.
        self._policy, self._planner = policy, planner
        self._began = self._checked_at = now
        self._active = 0  # Files that could not be forgotten at the last check.
        self.is_unsettled = False  # Files were forgotten during a pass. A restart would store them again.

    @property
    def room(self) -> int:
        return self._active + self._policy.files - self._planner.known

    def begin(self, now: float) -> None:
        """A successor has."""
        self._began, self._active, self.was_absent = now, self._planner.known, False

    def due(self, now: float, *, is_free: bool, is_ending: bool, is_behind: bool) -> list[TrackedFile] | None:
        """The files to forget, or None if it is not time. Call it just after a close look."""
        planner, policy, age = self._planner, self._policy, now - self._began
        is_scanning = planner.scan.is_unfinished
        is_full = is_scanning and self.room <= 0
        pause = _CHECK + planner.known * _CHECK_A_FILE
        is_time = not is_behind if is_full else not (is_ending or 0 <= now - self._checked_at < pause)
        is_owed = self.was_absent or (self.is_unsettled and not is_scanning and not planner.has_old_news)
        if not (is_owed or (is_time and is_free)):
            return None
        self._checked_at = now
        retired, (before, quiet) = planner.retired_sizes(), planner.quiet_files(now)
        if not (is_full or is_owed or policy.is_due([*retired, *(file.size for file in quiet)], age)):
            return None
        quiet = [one for one in quiet if planner.tree.is_older(one.path, before)]
        ended = [one for one in quiet if _has_ended(planner.tree, one, now, is_remote=planner.scan.is_remote)]
        ended = planner.whole_logs_among(ended)
        sizes = [*retired, *(file.size for file in ended)]
        if is_owed or policy.is_due(sizes, age) or (is_full and len(sizes) > policy.files // 2):
            self.is_unsettled = is_scanning
            return ended
        self._active = planner.known
        return None


def _has_ended(tree: LogTree, file: TrackedFile, now: float, *, is_remote: bool) -> bool:
    """Whether nothing writes to a file any more."""
    descriptor = tree.descriptor_of(file)
    if descriptor is None:
        return False
    # NFS refuses leases for reasons of its own.
    if not is_remote and (is_written := has_writer(descriptor)) is not None:
        return not is_written
    is_cheap = file.size < _LARGE or is_finished(file.path)
    return now - file.modified_ns / 1e9 > (_SILENCE if is_cheap else _SILENCE_IF_LARGE)
