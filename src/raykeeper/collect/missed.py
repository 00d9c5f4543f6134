"""Notices files that came and went without ever being opened."""

from __future__ import annotations

from collections import Counter
from collections.abc import Iterable, Mapping

from raykeeper.collect.tree import Changes, LogFile
from raykeeper.raycompat.layout import logical_name


class ArrivalLedger:
    """Balances, for each log, the files that inotify saw arrive against those that were opened.

    Either can come first by one look, so a difference counts only once it has lasted through two.
    """

    def __init__(self) -> None:
        self._carried: Counter[str] = Counter()

    def __bool__(self) -> bool:
        return bool(self._carried)

    def settle(self, arrivals: Mapping[str, int], changes: Changes) -> list[str]:
        """Give the logs that have lost a file."""
        fresh: Counter[str] = Counter()
        for path, count in arrivals.items():
            fresh[logical_name(path)[0]] += count
        for path in (*(file.path for file in changes.opened), *changes.skipped, *changes.denied):
            fresh[logical_name(path)[0]] -= 1
        for old_path, file in changes.moved:
            fresh[logical_name(old_path)[0]] += 1
            fresh[logical_name(file.path)[0]] -= 1
        lost = []
        for name, carried in self._carried.items():
            if carried * fresh[name] < 0:
                cancelled = min(abs(carried), abs(fresh[name])) * (1 if carried > 0 else -1)
                carried -= cancelled
                fresh[name] += cancelled
            if carried > 0:
                lost.append(name)
        self._carried = Counter({name: count for name, count in fresh.items() if count})
        return lost


def broken_chains(opened: Iterable[LogFile], older: Iterable[LogFile]) -> set[str]:
    """Without inotify: the logs that rotated so far that no file from the last look is left."""
    rotated = {name for name, rank in (logical_name(file.path) for file in opened) if rank}
    return rotated - {logical_name(file.path)[0] for file in older} if rotated else rotated
