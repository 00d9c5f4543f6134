"""Hints from inotify about which names to look at. Nothing depends on them but speed."""

from __future__ import annotations

import contextlib
import os
import sys
from collections import Counter
from dataclasses import dataclass, field


@dataclass(eq=False)
class Hints:
    """What has happened in one tree since its owner last looked."""

    written: set[str] = field(default_factory=set)
    renamed: set[str] = field(default_factory=set)  # Also created and deleted.
    arrivals: Counter[str] = field(default_factory=Counter)  # Files in, less files renamed away.
    overflowed: bool = False
    partial: bool = False  # Some folder is not watched.

    def __bool__(self) -> bool:
        return bool(self.written or self.renamed or self.overflowed)


class Watcher:
    def __init__(self, *, enabled: bool = True) -> None:
        self._folders: dict[int, tuple[Hints, str]] = {}
        self._inotify = None
        if enabled and sys.platform == "linux":
            import inotify_simple

            self._flags = inotify_simple.flags
            with contextlib.suppress(OSError):
                self._inotify = inotify_simple.INotify()

    def watch(self, descriptor: int, folder: str, hints: Hints) -> None:
        if self._inotify is None:
            hints.partial = True
            return
        flags = self._flags
        mask = flags.MODIFY | flags.CREATE | flags.DELETE | flags.MOVED_FROM | flags.MOVED_TO
        try:
            self._folders[self._inotify.add_watch(f"/proc/self/fd/{descriptor}", mask)] = hints, folder
        except OSError:
            hints.partial = True

    def forget(self, hints: Hints) -> None:
        for watch in [watch for watch, (owner, _) in self._folders.items() if owner is hints]:
            del self._folders[watch]
            with contextlib.suppress(OSError):
                if self._inotify:
                    self._inotify.rm_watch(watch)

    def poll(self) -> bool:
        """Hand waiting events to their trees, and say whether any name came or went."""
        if self._inotify is None:
            return False
        flags, renamed = self._flags, False
        for watch, mask, _, name in _without_repeats(self._inotify.read(timeout=0), int(flags.MODIFY)):
            if mask & flags.Q_OVERFLOW:
                for hints, _ in self._folders.values():
                    hints.overflowed = True
            elif name and watch in self._folders:
                hints, folder = self._folders[watch]
                path = os.path.join(folder, name)
                if mask & flags.MODIFY:
                    hints.written.add(path)
                    continue
                renamed = True
                hints.renamed.add(path)
                if not mask & (flags.ISDIR | flags.DELETE):
                    hints.arrivals[path] += -1 if mask & flags.MOVED_FROM else 1
        return renamed

    def close(self) -> None:
        if self._inotify is not None:
            self._inotify.close()


_Event = tuple[int, int, int, str]


def _without_repeats(events: list[_Event], write_mask: int) -> list[_Event]:
    """A busy node writes thousands of times between polls, and once a file is enough."""
    return [e for e in events if e[1] != write_mask] + [e for e in set(events) if e[1] == write_mask]
