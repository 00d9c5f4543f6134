"""Carries a plan out. Whatever is to be removed is judged again after the processes have ended."""

from __future__ import annotations

import enum
import signal
from collections.abc import Callable, Collection, Iterator, Sequence
from dataclasses import dataclass, replace

from raykeeper.collect.discovery import signature_of
from raykeeper.doctor.leftovers import places, removal, usage
from raykeeper.doctor.leftovers.plan import Action, Request, Step, decide
from raykeeper.doctor.leftovers.records import AddressFile, Directory, LiveCluster, Orphan, Survey
from raykeeper.doctor.leftovers.saving import Saved, Saver
from raykeeper.errors import RaykeeperError
from raykeeper.host import processes
from raykeeper.host.processes import Process
from raykeeper.raycompat.layout import LOGS
from raykeeper.raycompat.lifecycle import stop_gracefully

_RUN_SECONDS = 30  # For `raykeeper run` to end its command and store the logs.
_KILL_SECONDS = 5
_MOST_ROUNDS = 3
_CHANGED = "It has changed since the plan was made."


class Result(enum.Enum):
    DONE = "done"
    SKIPPED = "skipped"  # At a second look it was no longer safe.
    FAILED = "failed"


@dataclass(frozen=True)
class Outcome:
    step: Step
    result: Result
    detail: str = ""
    saved: tuple[Saved, ...] = ()


@dataclass(frozen=True)
class Cleaner:
    request: Request
    look: Callable[[], Survey]
    saver: Saver
    stop_supervised: Callable[[str], None]

    def carry_out(self, plan: Sequence[Step]) -> Iterator[Outcome]:
        """One outcome for each step that does something."""
        steps = [step for step in plan if step.action is not Action.KEEP]
        for step in steps:
            if isinstance(step.target, LiveCluster):
                yield self._stop(step, step.target)
        orphans = {step.target.process: step for step in steps if isinstance(step.target, Orphan)}
        survivors = _kill(orphans)
        for process, step in orphans.items():
            yield _ended(step, [process] if process in survivors else [])
        second_look = {
            step.target.place.path: step
            for step in (self._look_again(steps) if steps else ())
            if isinstance(step.target, AddressFile | Directory)
        }
        for step in steps:
            if isinstance(step.target, AddressFile | Directory):
                yield self._remove(step, step.target, second_look.get(step.target.place.path))

    def _stop(self, step: Step, cluster: LiveCluster) -> Outcome:
        if cluster.supervised_as:
            try:
                self.stop_supervised(cluster.supervised_as)
            except (RaykeeperError, OSError) as error:
                return Outcome(step, Result.FAILED, str(error))
        # Left running, `raykeeper run` would start its node again.
        elif cluster.run_by and _kill(processes.terminate([cluster.run_by], _RUN_SECONDS)):
            return _ended(step, [cluster.run_by])
        stop_gracefully(cluster.processes)
        return _ended(step, _kill(cluster.processes))

    def _look_again(self, steps: Sequence[Step]) -> list[Step]:
        ended = [step.target for step in steps if isinstance(step.target, LiveCluster | Orphan)]
        sessions = {target.session for target in ended}
        stopped = frozenset(target.address for target in ended if isinstance(target, LiveCluster))
        # It names no cluster: one that has come up since is not the one that was meant.
        request = replace(self.request, addresses=frozenset(), stop_all=False, just_stopped=stopped)
        for _ in range(_MOST_ROUNDS):
            again = decide(self.look(), request)
            # A cluster forks until its last moment.
            late = [
                step.target.process
                for step in again
                if step.action is Action.KILL and isinstance(step.target, Orphan)
                if step.target.session in sessions
            ]
            if not late:
                break
            _kill(late)
        return again

    def _remove(self, step: Step, target: AddressFile | Directory, again: Step | None) -> Outcome:
        if again is None or not isinstance(again.target, AddressFile | Directory):
            is_gone = not target.place.path.exists()
            return Outcome(step, Result.DONE) if is_gone else Outcome(step, Result.SKIPPED, _CHANGED)
        if again.action is not Action.REMOVE:
            return Outcome(step, Result.SKIPPED, again.reason)
        if again.target.place != target.place:
            return Outcome(step, Result.SKIPPED, _CHANGED)
        try:
            if isinstance(again.target, Directory):
                return self._remove_directory(step, again.target)
            removal.remove_file(target.place)
        except FileNotFoundError:
            pass  # Another `clean` was quicker.
        except places.ReplacedError:
            return Outcome(step, Result.SKIPPED, _CHANGED)
        except OSError as error:
            where = error.filename if str(error.filename).startswith("/") else target.place.path
            return Outcome(
                step, Result.FAILED, f"Cannot remove {where}: {error.strerror}. Remove it by hand."
            )
        return Outcome(step, Result.DONE)

    def _remove_directory(self, step: Step, directory: Directory) -> Outcome:
        before = [signature_of(session.path / LOGS) for session in directory.sessions]
        saved, trouble = [], None
        for session in directory.sessions:
            try:
                saved.append(self.saver.save(session.path, directory))
            except (RaykeeperError, OSError) as error:
                trouble = error
        # Archiving takes time, in which a node may have taken the session up again.
        for session, signature in zip(directory.sessions, before, strict=True):
            with places.reopened(session) as folder:
                is_held = not places.is_on_shared_disk(folder) and usage.is_held(folder)
            if is_held or signature_of(session.path / LOGS) != signature:
                return Outcome(step, Result.SKIPPED, "Something is still using it.")
        if trouble:
            # Spilled objects may be what has filled the archive's disk.
            for session in directory.sessions:
                removal.remove_sockets_and_spilled_objects(session)
            return Outcome(step, Result.FAILED, f"Its logs stay, since they could not be archived. {trouble}")
        removal.remove_directory(directory.place)
        if directory.owner is None:
            removal.remove_links_into(directory.place)
        return Outcome(step, Result.DONE, saved=tuple(filter(None, saved)))


def _kill(doomed: Collection[Process]) -> list[Process]:
    """Give those that will not die."""
    for process in doomed:
        processes.send(process, signal.SIGKILL)
    return processes.wait_for_exit(doomed, _KILL_SECONDS)


def _ended(step: Step, survivors: Sequence[Process]) -> Outcome:
    if not survivors:
        return Outcome(step, Result.DONE)
    advice = "It may be waiting for a disk or a GPU. Try again later."
    return Outcome(step, Result.FAILED, f"Process {survivors[0].pid} does not die, even of SIGKILL. {advice}")
