"""A collector's end: storing the last lines, and saying what was left unsaved and why."""

from __future__ import annotations

import os
import time
from collections.abc import Callable

from raykeeper.archive.cloud.credentials import awaited_login
from raykeeper.archive.records import STOPPED
from raykeeper.collect.discovery import (
    log_dirs_under,
)
from raykeeper.collect.session_pool import SessionPool
from raykeeper.collect.settings import CollectorOutcome
from raykeeper.collect.store_calls import StoreCalls

_TICK = 0.02
_QUIET_AT_STOP = 0.5
_SILENT = 15.0  # Seconds. On a slow link that works, an upload takes less.


class FinalDrain:
    """Empties a pool of sessions into the archive at `location`."""

    def __init__(self, pool: SessionPool, store_calls: StoreCalls, location: str) -> None:
        self.is_cut_short = False
        self._pool = pool
        self._store_calls = store_calls
        self._location = location

    def linger(self, seconds: float, turn: Callable[[], None]) -> None:
        """Go on recording for up to `seconds`, until the logs are quiet."""
        pool = self._pool
        deadline = time.monotonic() + seconds
        quiet_from = time.time()
        while time.monotonic() < deadline and pool.followed and not self.is_cut_short:
            turn()
            for followed in pool.followed.values():
                followed.recorder.planner.look(time.time(), closely=True)
                quiet_from = max(quiet_from, followed.recorder.planner.changed_at)
            if time.time() - quiet_from >= _QUIET_AT_STOP:
                return

    def seal(self, patience: float) -> None:
        """End every session and store the rest, unless the backlog stands for `patience` seconds."""
        pool = self._pool
        self._store_calls.hurry = True
        pool.watcher.poll()
        # One that is already sealing has stopped looking, so it may have to be opened once more.
        again = {found: one.log_dir for found, one in pool.followed.items() if one.recorder.ending}
        pool.discover(time.time(), thorough=True)
        progress_at = time.time()
        while (pool.followed or pool.queued) and time.time() - progress_at < patience:
            if self.is_cut_short:
                pool.queued += again.items()
                return
            pool.open_queued(now := time.time())
            for found, followed in pool.followed.items():
                if followed.has_looked(now):
                    followed.end(STOPPED, now, early=bool(pool.discovery.daemons_in(found)))
                progress_at = max(progress_at, followed.recorder.progress_at)
            pool.step(now)
            pool.queued += [(found, again.pop(found)) for found in again.keys() - pool.followed.keys()]
            if pool.followed:
                if all(followed.recorder.is_out_of_room for followed in pool.followed.values()):
                    return
                self._store_calls.wait(_TICK)

    def outcome(self) -> CollectorOutcome:
        pool = self._pool
        unsaved = [one for one in pool.followed.values() if not one.recorder.saved]
        log_dirs = [*(one.log_dir for one in unsaved), *(log_dir for _, log_dir in pool.queued)]
        sessions = [*(log_dir.parent for log_dir in log_dirs), *pool.denied, *pool.discovery.refused]
        lost = [path for one in unsaved for path in one.recorder.deleted_and_unsaved()]
        return CollectorOutcome(
            tuple(pool.gaps), tuple(dict.fromkeys(sessions)), tuple(lost), tuple(pool.pruned), self._cause()
        )

    def nothing_saved(self) -> CollectorOutcome:
        """The outcome to assume when there is no other: every session there is may be unsaved."""
        pool = self._pool
        sessions = list(pool.runs.copy())
        for temp_dir in pool.discovery.temp_dirs:
            try:
                sessions += [log_dir.parent for log_dir in log_dirs_under(temp_dir)]
            except OSError:
                sessions.append(temp_dir)
        return CollectorOutcome(
            (), tuple(dict.fromkeys(filter(os.path.lexists, sessions))), cause=self._cause()
        )

    def _cause(self) -> str:
        """What holds the backlog up, where no request has failed and said so."""
        waiting = [one.recorder for one in self._pool.followed.copy().values() if not one.recorder.saved]
        if not waiting or self._store_calls.trouble:
            return ""
        if login := awaited_login():
            return f"No credentials have come from {login.name}, which does not answer. {login.fix}"
        archive = f"The archive {self._location}"
        silence = time.time() - max(recorder.progress_at for recorder in waiting)
        if silence >= _SILENT:
            return f"{archive} has not answered for {silence:.0f} s. Check that it is up and can be reached."
        return f"{archive} had not taken everything when the wait for it was cut short."
