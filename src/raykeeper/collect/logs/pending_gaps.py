"""The gaps of one log directory that wait for a segment, and those that need not be declared again."""

from __future__ import annotations

from raykeeper.archive.records import GapRecord, escape_path, unescape_path
from raykeeper.collect.logs.resume import ResumeState
from raykeeper.raycompat.logs.layout import logical_name

ROTATED_AWAY = "Rotation may have deleted parts of it before they were read."
DELETED_UNSTORED = "It was deleted before the archive had taken all of it."
REMOVED_UNWATCHED = "It was removed while no collector was watching, and may have had more."


class PendingGaps:
    """Gaps on their way to the archive."""

    def __init__(self) -> None:
        self.waiting: list[GapRecord] = []
        self.disproved = 0  # Doubts. Whoever counts gaps clears it.
        self._declared: set[tuple[str, str]] = set()
        self._doubts: dict[str, int] = {}  # The rank of each log's gap that a further rotation disproves.

    def resume(self, resumed: ResumeState) -> None:
        self._declared |= resumed.gaps
        self._doubts |= {unescape_path(name): rank for name, rank in resumed.doubts.items()}
        self.waiting = [gap for gap in self.waiting if (gap.reason, gap.path) not in resumed.gaps]
        self.waiting += resumed.lost

    def declare(self, reason: str, detail: str, path: str) -> None:
        """Once for each reason and path."""
        gap = GapRecord(reason, escape_path(detail), escape_path(path))
        if (reason, gap.path) not in self._declared:
            self._declared.add((reason, gap.path))
            self.waiting.append(gap)

    def declare_lost_start(self, oldest: str, stream: str, *, known: bool) -> None:
        """Of a new log it is only a doubt: if a file ever gets a higher rank, none had been deleted yet."""
        name, rank = logical_name(oldest)
        if known:
            self.declare("missed", ROTATED_AWAY, name)
        elif name not in self._doubts and ("missed", escape_path(name)) not in self._declared:
            self._doubts[name] = rank
            self.waiting.append(
                GapRecord("missed", ROTATED_AWAY, escape_path(name), rank=rank, before=stream)
            )

    def see(self, path: str) -> None:
        """A file has this name now, which may disprove a doubt."""
        if self._doubts:
            name, rank = logical_name(path)
            if rank > self._doubts.get(name, rank):
                del self._doubts[name]
                self.disproved += 1

    def take(self) -> list[GapRecord]:
        taken, self.waiting = self.waiting, []
        return taken
