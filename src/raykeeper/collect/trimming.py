"""`collect --trim-local`: removes the session dirs that have ended and that the archive is proven to hold."""

from __future__ import annotations

import itertools
import os
import random
import stat
import threading
import time
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Protocol

from raykeeper.archive.catalog import is_pruned
from raykeeper.archive.keys import RunKey
from raykeeper.archive.store import Store
from raykeeper.collect.collector import Collector
from raykeeper.collect.comparing import PRUNED, find_shortfall
from raykeeper.errors import RaykeeperError
from raykeeper.raycompat.layout import LOGS
from raykeeper.raycompat.session_scratch import is_scratch

_TICK, _SECOND_TRY = 1.0, 600.0
_CHANGED = "It changed while it was being checked."


class Proofs(Protocol):
    def doubts(self, sessions: Sequence[Path]) -> Mapping[Path, str | None]:
        """For each session, why it may still be in use, or None if it is proven to have ended."""

    def remove(self, session: Path) -> None:
        """Remove the very directory that the last `doubts` found to have ended."""


@dataclass(frozen=True)
class Step:
    session: Path
    run: RunKey
    keep_because: str | None
    version: int = 0  # Of its files, from before they were compared.


class Trimmer:
    def __init__(
        self, store: Store, collector: Collector, proofs: Proofs, say: Callable[[str], None]
    ) -> None:
        self._store = store
        self._collector = collector
        self._proofs = proofs
        self._say = say
        self._said: set[tuple[Path, str]] = set()
        self._shortfalls: dict[Path, Step] = {}  # Reading a session back is costly, so once is enough.

    def run(self, stop: threading.Event) -> None:
        """Trim whenever a session comes or goes, and now and then for those that had to stay."""
        known: object = None
        again_at = 0.0
        while not stop.wait(_TICK * random.uniform(0.5, 1.5)):
            sessions = self._collector.sessions()
            if sessions != known or time.monotonic() >= again_at:
                known, again_at = sessions, time.monotonic() + _SECOND_TRY * random.uniform(0.5, 1)
                try:
                    self.carry_out(itertools.takewhile(lambda _: not stop.is_set(), self.plan()))
                except (RaykeeperError, OSError) as error:
                    self._say(f"Could not look for sessions to remove, and will try again. {_explain(error)}")

    def plan(self) -> Iterator[Step]:
        """It changes nothing."""
        sessions = self._collector.sessions()
        doubts = self._proofs.doubts(list(sessions))
        for session, run in sessions.items():
            if run is not None:
                doubt = doubts[session]
                yield Step(session, run, doubt) if doubt else self._examine(session, run)

    def carry_out(self, plan: Iterable[Step]) -> None:
        for step in plan:
            try:
                reason = step.keep_because or self._remove(step)
            except (RaykeeperError, OSError) as error:
                reason = _explain(error)
            if reason is None:
                self._say(f"Removed {step.session}, which has ended and is verified in the archive.")
            elif (step.session, reason) not in self._said:
                self._said.add((step.session, reason))
                self._say(f"Keeping {step.session}. {reason}")

    def _examine(self, session: Path, run: RunKey) -> Step:
        try:
            version = _version_of(session)
            if (known := self._shortfalls.get(session)) and known.version == version:
                return known
            reason = self._obstacle_in(session) or find_shortfall(
                self._store, run, session / LOGS, self._collector.host
            )
        except (RaykeeperError, OSError) as error:
            return Step(session, run, f"It could not be checked. {_explain(error)}")
        step = Step(session, run, reason, version)
        if reason:
            self._shortfalls[session] = step
        return step

    def _obstacle_in(self, session: Path) -> str | None:
        archive = Path(os.path.realpath(self._store.location))
        if not self._store.is_remote and archive.is_relative_to(os.path.realpath(session)):
            return "The archive is inside it."
        for path, status in _contents(session):
            if stat.S_ISREG(status.st_mode) and status.st_size and not path.is_relative_to(session / LOGS):
                return f"{path.relative_to(session)} is not a log, so it is not archived."
        return None

    def _remove(self, step: Step) -> str | None:
        """Comparing takes time, so all else is asked again."""
        with self._collector.set_aside(step.session) as is_at_rest:
            if is_pruned(self._store, step.run):
                return PRUNED
            if doubt := self._proofs.doubts([step.session])[step.session]:
                return doubt
            if not is_at_rest or _version_of(step.session) != step.version:
                return _CHANGED
            try:
                self._proofs.remove(step.session)
            except OSError as error:
                return f"Not all of it could be removed. {_explain(error)}"
        return None


def _contents(session: Path) -> Iterator[tuple[Path, os.stat_result]]:
    """All but Ray's scratch. No link is followed."""
    waiting = [session / name for name in os.listdir(session) if not is_scratch(name)]
    while waiting:
        path = waiting.pop()
        yield path, (status := path.lstat())
        if stat.S_ISDIR(status.st_mode):
            waiting += path.iterdir()


def _version_of(session: Path) -> int:
    """Unlike the time of modification, that of change cannot be set back."""
    return hash(frozenset((path, s.st_ino, s.st_size, s.st_ctime_ns) for path, s in _contents(session)))


def _explain(error: Exception) -> str:
    if isinstance(error, OSError):
        return f"{error.filename}: {error.strerror}." if error.filename else f"{error.strerror}."
    return str(error)
