"""Finds what is not yet stored in a directory that has too many files to follow them all."""

from __future__ import annotations

import contextlib
from collections.abc import Callable, Generator
from itertools import islice

from raykeeper.collect.logs.tree import LogTree
from raykeeper.host.filesystems import is_networked
from raykeeper.raycompat.logs.layout import is_of_a_process

_QUIET = 10.0  # Covers a file system's coarse times, and events that are still on their way.
_NAMES_A_STEP = 20_000
_REST_FOR_A_NAME = 1e-4  # Seconds between passes, where inotify does not tell all.


class CrowdScan:
    """Goes through a crowded tree's names, some at a time.

    Every process's log that was here and last written before `settled` is either followed or wholly stored.
    Storing a file again does no harm, so in any doubt that time is set back.
    """

    def __init__(self, tree: LogTree, is_always_followed: Callable[[str], bool]) -> None:
        self.settled = 0  # Nanoseconds.
        self.is_remote = is_networked(tree.root)
        self._tree = tree
        self._is_always_followed = is_always_followed
        self._pass: Generator[str, None, None] | None = None
        self._will_settle = 0  # Once this pass is over.
        self._is_asked = True
        self._names, self._ended_at = 0, 0.0

    @property
    def is_unfinished(self) -> bool:
        return self._tree.is_crowded and (self._is_wanted or self._pass is not None)

    @property
    def _is_wanted(self) -> bool:
        return self._is_asked or bool(self._tree.unscanned)

    @property
    def is_blind(self) -> bool:
        return self._tree.hints.partial or self.is_remote

    def ask(self) -> None:
        """Have a pass begin after now."""
        self._is_asked = True

    def is_stored(self, path: str) -> bool:
        """Of a file that is not followed."""
        if not self.settled or not is_of_a_process(path) or self._is_always_followed(path):
            return False
        return self._tree.is_older(path, self.settled)

    def unstored(self, paths: set[str]) -> set[str]:
        """Ray moves a dead worker's output to old/, perhaps long after it was forgotten here."""
        files = self._tree.files
        return {
            path
            for path in paths
            if not path.startswith("old/")
            or path in files
            or path.removeprefix("old/") in files
            or not self.is_stored(path)
        }

    def next_paths(self, room: int, now: float) -> list[str]:
        """At most so many that are to be followed. They must be, before anything else is asked."""
        if now * 1e9 < self.settled:  # The clock was set back, and new files may pass for old ones.
            self.close()
            self.settled, self._is_asked = 0, True
        is_due = self.is_blind and not 0 <= now - self._ended_at < self._names * _REST_FOR_A_NAME
        if self._pass is None and self._tree.is_crowded and (self._is_wanted or is_due):
            self._pass, self._will_settle = self._tree.unknown_paths(everywhere=True), self._quiet_since(now)
            self._is_asked, self._names = False, 0
        if self._pass is None or room <= 0:
            return []
        found, before = list[str](), self._names
        try:
            for path in islice(self._pass, _NAMES_A_STEP):
                self._names += 1
                if not self.is_stored(path):
                    found.append(path)
                if len(found) >= room:
                    return found
        except OSError:
            self.close()
            self._is_asked = True
            return found
        if self._names - before < _NAMES_A_STEP and found:
            self._pass = self._tree.unknown_paths(everywhere=False)  # Some of them may be folders.
        elif self._names - before < _NAMES_A_STEP:
            self._pass, self._ended_at, self.settled = None, now, max(self.settled, self._will_settle)
        return found

    def may_forget_before(self, now: float) -> int:
        """Call it just after a close look. A file written since would be found and stored again."""
        if self._pass is not None:
            return max(self.settled, self._will_settle)
        if not self._tree.is_crowded or not (self._is_wanted or self.is_blind):
            self.settled = max(self.settled, self._quiet_since(now))
        return self.settled

    def close(self) -> None:
        with contextlib.suppress(OSError):
            if self._pass is not None:
                self._pass.close()
        self._pass = None

    def _quiet_since(self, now: float) -> int:
        """A server dates files by its own clock."""
        if self.is_remote:
            now = min(now, max((file.modified_ns / 1e9 for file in self._tree.files.values()), default=0))
        return int((now - _QUIET) * 1e9)
