"""`collect --trim-local`: removes the sessions that its collector has sealed, once they have ended."""

from __future__ import annotations

import contextlib
import itertools
import os
import random
import threading
import time
from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path

from raykeeper.archive.keys import RunKey
from raykeeper.archive.stores.protocol import Store
from raykeeper.cleanup import inventory, places
from raykeeper.cleanup.inventory import DirectoryInventory, FileKind
from raykeeper.cleanup.leftovers import in_use
from raykeeper.cleanup.leftovers.model import HostSurvey, RayDirectory, SupervisedNode, Usage
from raykeeper.cleanup.leftovers.survey import survey
from raykeeper.cleanup.places import PinnedPath
from raykeeper.cleanup.proof import find_refusal, find_shortfall
from raykeeper.cleanup.sessions import CHANGED, name_each, remove_session
from raykeeper.collect.collector import Collector
from raykeeper.errors import RaykeeperError, error_text
from raykeeper.raycompat.logs.layout import LOGS
from raykeeper.raycompat.process.running import running_daemons

_SIDECAR = "A Ray that cannot be seen from here has worked in the same temp dir, so nothing there is proven."
_VOLUME = (
    "It is on a volume that other containers may share, and no Ray has worked there in this one's sight. "
    "Share the process namespace with Ray, or run `raykeeper clean` beside it."
)
_HOST_PID_NAMESPACE = 0xEFFFFFFC  # The kernel fixes this number.
_TICK, _SECOND_TRY = 1.0, 600.0


class EndProofs:
    """Proves that sessions have ended, as `clean` does, and with more care for other containers."""

    def __init__(self, supervised: Callable[[], Sequence[SupervisedNode]]) -> None:
        self._supervised = supervised
        self._in_sight: frozenset[Path] = frozenset()  # Temp dirs whose Ray has run in our PID namespace.
        self._out_of_sight: set[Path] = set()  # Temp dirs.

    def doubts(self, sessions: Sequence[Path]) -> dict[Path, str | None]:
        """For each session, why it may still be in use, or None if it is proven to have ended."""
        if not sessions:
            return {}
        self.watch()
        found = survey({session.parent for session in sessions}, supervised=self._supervised(), patience=0.1)
        self._out_of_sight |= {one.place.path.parent for one in found.directories if _is_used_unseen(one)}
        return {session: self._doubt(session, found) for session in sessions}

    def watch(self) -> frozenset[Path]:
        """Note what can be learnt only while Ray runs. The result changes when `doubts` may have."""
        if _is_in_a_container():
            used = (daemon.log_dir.parent.parent for daemon in running_daemons())
            self._in_sight |= {Path(os.path.realpath(temp_dir)) for temp_dir in used}
        return self._in_sight

    def _doubt(self, session: Path, found: HostSurvey) -> str | None:
        path = places.real_path(session)
        directory = next((one for one in found.directories if one.place.path == path), None)
        if directory is None:
            return "It is not a plain session dir of Ray's. `raykeeper clean` may know more."
        if directory.state is not Usage.ABANDONED:
            return directory.reason
        if path.parent in self._out_of_sight:
            return _SIDECAR
        if orphan := next((one for one in found.orphans if one.session == path), None):
            return f"Process {orphan.process.pid} is left of it. `raykeeper clean` ends that."
        try:
            if (
                path.parent not in self._in_sight
                and _is_in_a_container()
                and _is_on_a_volume(directory.place)
            ):
                return _VOLUME
            if name := _log_being_written(directory.place):
                return f"Something has {name} open for writing."
        except OSError as error:
            return f"It could not be examined: {error.strerror}."
        return None


def _is_in_a_container() -> bool:
    try:
        return os.stat("/proc/self/ns/pid").st_ino != _HOST_PID_NAMESPACE
    except OSError:
        return True


def _is_on_a_volume(session: PinnedPath) -> bool:
    with places.reopened(session) as folder, places.opened("/", flags=os.O_PATH) as root:
        return places.mount_of(folder) != places.mount_of(root)


def _is_used_unseen(directory: RayDirectory) -> bool:
    if directory.state is Usage.UNKNOWN:
        with contextlib.suppress(OSError), places.reopened(directory.place) as folder:
            return in_use.is_held(folder)
    return False


def _log_being_written(session: PinnedPath) -> str | None:
    """A driver or a worker in another container can outlive its raylet."""
    with contextlib.suppress(FileNotFoundError), places.reopened(session) as folder:
        for _, _, names, parent in os.fwalk(LOGS, dir_fd=folder):
            for name in names:
                if in_use.is_being_written(name, parent):
                    return name
    return None


@dataclass(frozen=True)
class TrimStep:
    """What is to become of one session."""

    session: Path
    run: RunKey
    keep_because: str | None  # Of all of it.
    keep_logs_because: str | None = None
    place: PinnedPath | None = None
    version: str = ""  # Of its logs, from before they were compared.


class Trimmer:
    """Removes a collector's ended sessions, once the archive is proven to hold their logs."""

    def __init__(
        self, store: Store, collector: Collector, proofs: EndProofs, say: Callable[[str], None]
    ) -> None:
        self._store = store
        self._collector = collector
        self._proofs = proofs
        self._say = say
        self._said: set[str] = set()
        self._shortfalls: dict[Path, TrimStep] = {}  # Reading a session back is costly, so once is enough.

    def run(self, stop: threading.Event) -> None:
        """Trim whenever a session comes or goes, and now and then for those that had to stay."""
        known: object = None
        again_at = 0.0
        while not stop.wait(_TICK * random.uniform(0.5, 1.5)):
            sessions = self._collector.sessions(), self._proofs.watch()
            if sessions != known or time.monotonic() >= again_at:
                known, again_at = sessions, time.monotonic() + _SECOND_TRY * random.uniform(0.5, 1)
                try:
                    self.carry_out(itertools.takewhile(lambda _: not stop.is_set(), self.plan()))
                except (RaykeeperError, OSError) as error:
                    self._say(
                        f"Could not look for sessions to remove, and will try again. {error_text(error)}"
                    )

    def plan(self) -> Iterator[TrimStep]:
        """It changes nothing."""
        sessions = self._collector.sessions()
        doubts = self._proofs.doubts(list(sessions))
        for session, run in sessions.items():
            if run is not None:
                doubt = doubts[session]
                yield TrimStep(session, run, doubt) if doubt else self._examine(session, run)

    def carry_out(self, plan: Iterable[TrimStep]) -> None:
        for step in plan:
            try:
                reason = step.keep_because or self._remove(step)
            except (RaykeeperError, OSError) as error:
                reason = error_text(error)
            if reason:
                self._say_once(f"Keeping {step.session}. {reason}")

    def _say_once(self, message: str) -> None:
        if message not in self._said:
            self._said.add(message)
            self._say(message)

    def _examine(self, session: Path, run: RunKey) -> TrimStep:
        try:
            found = inventory.of_session(places.find(session))
            version, reason = found.logs_version(), None
            if (known := self._shortfalls.get(session)) and known.version == version:
                return known
            if found.has(FileKind.LOG):
                reason = find_shortfall(self._store, run, found.place.path / LOGS, self._collector.host)
        except (RaykeeperError, OSError) as error:
            return TrimStep(session, run, f"It could not be checked. {error_text(error)}")
        step = TrimStep(session, run, None, reason, found.place, version)
        if reason:
            self._shortfalls[session] = step
        return step

    def _remove(self, step: TrimStep) -> str | None:
        """Comparing takes time, so all else is asked again. Gives the reason if nothing may go."""
        had_logs = False

        def prove(found: DirectoryInventory) -> str | None:
            nonlocal had_logs
            had_logs = True
            if found.logs_version() != step.version:
                return CHANGED
            return step.keep_logs_because or find_refusal(self._store, step.run, found.place.path)

        with self._collector.set_aside(step.session) as is_at_rest:
            if doubt := self._proofs.doubts([step.session])[step.session]:
                return doubt
            if not is_at_rest or step.place is None:
                return CHANGED
            remains = remove_session(step.place, prove)
        if not remains.everything:
            self._say(f"Removed {step.session}, which has ended and is verified in the archive.")
        elif had_logs and not remains.logs:
            self._say(f"Removed the logs of {step.session}, which has ended and is verified in the archive.")
        for line in name_each(remains.everything):
            self._say_once(line)
        return None
