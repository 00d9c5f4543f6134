"""How long a file that was deleted is held open, and whether its end may be missing."""

from __future__ import annotations

import contextlib
import os
from collections.abc import Iterator

from raykeeper.archive.records import GapRecord, StreamRecord
from raykeeper.collect.logs.follower import FileFollower, stream_gap
from raykeeper.collect.logs.tree import LogTree, TrackedFile
from raykeeper.host.files import has_writer
from raykeeper.raycompat.logs.layout import is_finished

# A deleted file is held while its writer has it open. Where that cannot be told, small ones are held to
# the end, and others until they are quiet.
_AFTERLIFE = 5.0
_SMALL_FILE, _MOST_LINGERING = 4 << 20, 256
_MOST_PINNED = 1 << 30


class DeletedFiles:
    """Judges the files that have left one log directory."""

    def __init__(self, tree: LogTree) -> None:
        self.has_lost_events = False
        self.presumed_whole: set[str] = set()  # Those whose writers could not be seen.
        self._tree = tree

    def is_over(self, follower: FileFollower, now: float) -> bool:
        """Whether one that has been read to its end need not be held any longer."""
        file = follower.file
        if file.descriptor is None:
            return True
        if 0 <= now - follower.changed_at < _AFTERLIFE:
            return False
        if (is_written := _is_still_written(file.descriptor, file.size)) is not None:
            return not is_written
        cheap_to_hold = file.size < _SMALL_FILE and len(self._tree.adrift) < _MOST_LINGERING
        return is_finished(file.path) or not cheap_to_hold

    def beyond_the_limit(self) -> Iterator[TrackedFile]:
        """The oldest of those that are held, until the rest pin little of the user's disk."""
        held = sorted((f for f in self._tree.adrift if f.descriptor is not None), key=lambda f: f.modified_ns)
        excess = sum(file.size for file in held) - min(_MOST_PINNED, self._tree.free_space()) if held else 0
        for file in held:
            if excess <= 0:
                return
            excess -= file.size
            yield file

    def gap_at_the_end(
        self, follower: FileFollower, stream: StreamRecord, *, is_behind: bool, last: bool
    ) -> GapRecord | None:
        """Of one that is being let go. None if it is whole."""
        file = follower.file
        if file.descriptor is None:
            is_written = file.path in self._tree.hints.written_late or file.may_grow
            is_written = True if is_written is None and self.has_lost_events else is_written
        else:
            is_written = not last and _is_still_written(file.descriptor, file.size)
        may_grow = not is_finished(file.path) if is_written is None else is_written
        if is_written is None and not may_grow:
            self.presumed_whole.add(file.path)
        if is_behind:
            end = file.size if follower.backlog else None
            return stream_gap(stream, "removed", "It was deleted before its end was stored.", end)
        return stream_gap(stream, "removed", "It was deleted, and may have had more.") if may_grow else None


def _is_still_written(descriptor: int, size: int) -> bool | None:
    """Whether a deleted file may grow past `size`, or None if that cannot be told."""
    with contextlib.suppress(OSError):
        is_open = has_writer(descriptor)
        status = os.fstat(descriptor)  # Second, since its writer may write once more and then close it.
        # NFS refuses leases for reasons of its own. There a deleted file keeps a hidden name.
        if is_open is not None and not (is_open and status.st_nlink):
            return is_open or status.st_size > size
    return None
