"""When a writer hands over to the next, and which files that one need not know.

A standing cluster's node makes files without end. Handovers keep the collector's memory, the work of a
restart and that of finding one worker's log in step with what is active. A live run expires at them.
"""

from __future__ import annotations

import math
from collections.abc import Sequence
from dataclasses import dataclass

from raykeeper.collect.logs.tree import LogTree, TrackedFile
from raykeeper.host.files import has_writer
from raykeeper.raycompat.logs.layout import is_finished

DAY = 86400.0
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


def has_ended(tree: LogTree, file: TrackedFile, now: float, *, is_remote: bool) -> bool:
    """Whether nothing writes to a file any more."""
    descriptor = tree.descriptor_of(file)
    if descriptor is None:
        return False
    # NFS refuses leases for reasons of its own.
    if not is_remote and (is_written := has_writer(descriptor)) is not None:
        return not is_written
    is_cheap = file.size < _LARGE or is_finished(file.path)
    return now - file.modified_ns / 1e9 > (_SILENCE if is_cheap else _SILENCE_IF_LARGE)
