"""Archives a workspace while its run lasts, then removes what is safe to remove."""

from __future__ import annotations

import contextlib
import math
import os
import resource
import shlex
import signal
import threading
import time
from collections.abc import Callable, Collection, Iterable, Mapping, Sequence
from pathlib import Path

from raykeeper.archive.stores.location import open_store
from raykeeper.archive.stores.protocol import Store
from raykeeper.cleanup.proof import PRUNED
from raykeeper.cleanup.sessions import SessionRemains, name_each, prove_recorded
from raykeeper.collect.background import BackgroundCollector
from raykeeper.collect.launches import StartedProgram
from raykeeper.collect.run_names import run_name_of
from raykeeper.collect.settings import CollectorOutcome, CollectorSettings
from raykeeper.host.owner import mark_as_ours
from raykeeper.node.stall_watch import StallWatch
from raykeeper.raycompat.logs.stderr_logging import logs_to_stderr
from raykeeper.run.plan import RunDestination
from raykeeper.run.workspace import Workspace

_ENDING = frozenset((signal.SIGTERM, signal.SIGHUP))
# Slurm and Kubernetes kill 30 s after their SIGTERM, and send no second one.
_SECONDS_AFTER_SIGTERM = 22
_LEAST_DRAIN_SECONDS = 5
_GIVING_UP_SECONDS = 0.5
_QUIET_SECONDS = 3
_LAST_LOOK_SECONDS = 3
_POLL_SECONDS = 0.1
_UNSAVED = "They are not all in the archive."


class RunRecording:
    """The collector of one workspace, and the clearing up that follows it."""

    def __init__(
        self,
        destination: RunDestination,
        workspace: Workspace,
        say: Callable[[str], None],
        stalls: Callable[[Store], StallWatch] | None = None,
    ) -> None:
        self.cluster = destination.cluster
        self._workspace = workspace
        self._say = say
        store = open_store(destination.archive)
        self._store, self.location = store, store.location
        self.users_open_files = resource.getrlimit(resource.RLIMIT_NOFILE)  # The collector raises the limit.
        self._archive = None if store.is_default else store.location
        with contextlib.suppress(OSError):
            mark_as_ours(workspace.root, cluster=destination.cluster, archive=store.location)
        settings = CollectorSettings(
            cluster=destination.cluster,
            temp_dirs=(workspace.temp_dir, *workspace.sessions_elsewhere()),
            flush_interval=destination.flush_interval,
            find_processes=False,
            owns_nodes=True,
            echo=logs_to_stderr(os.environ),
            environ=workspace.environment(os.environ),
            on_stall=stalls(store).stir if stalls else None,
        )
        self.collector = BackgroundCollector(store, settings, say, command=destination.program)
        self._outcome = CollectorOutcome((), ())
        self._home = ""
        self.patience = DrainDeadline(workspace.root, say)

    def describe(self, **facts: str) -> None:
        self.collector.describe(**facts)

    def hold(self, session_dir: Path) -> None:
        """Keep the run's own session open to the end, with or without a Ray in it."""
        self._home = session_dir.name
        self.collector.hold(session_dir)

    def record_command(self, session_dir: Path, argv: Sequence[str], environ: Mapping[str, str]) -> None:
        with contextlib.suppress(OSError):  # The working directory may have gone.
            program = StartedProgram(time.time(), None, argv, environ, os.getcwd())
            self.collector.record_command(session_dir, program)

    def last_look(self) -> None:
        """Note Ray's state while there is still a Ray to ask."""
        self.collector.last_look(_LAST_LOOK_SECONDS)

    def finish(self, signals: Callable[[], Collection[int]]) -> str | None:
        """Drain, remove the workspace, and return what to tell the user. Nothing may still write there.

        `signals` gives those that have come since it was last asked.
        """

        def should_leave() -> bool:
            return self.patience.has_run_out(signals())

        while not self.collector.is_finished and not should_leave():
            self.collector.finish(_POLL_SECONDS)
        self.collector.give_up()
        self._outcome = outcome = self.collector.finish(_GIVING_UP_SECONDS)
        if outcome.lost:
            self._say(outcome.what_was_lost)
        unsaved = {session.name for session in outcome.unsaved}

        def prove(session: Path) -> str | None:
            if session.name in unsaved:
                return _UNSAVED
            return prove_recorded(self._store, self.cluster, session, should_leave)

        remains = self._workspace.remove(prove)
        lines = name_each([one for rest in remains for one in rest.everything if one.reason != _UNSAVED])
        if outcome.cause:
            lines.append(outcome.cause)
        if outcome.unsaved:
            root, temp_dir = self._workspace.root, self._workspace.temp_dir
            elsewhere = [session for session in outcome.unsaved if root not in session.parents]
            lines += [how_to_import(session, session, self.cluster, self._archive) for session in elsewhere]
            lines.append(how_to_import(root, temp_dir, self.cluster, self._archive))
        elif runs := set(outcome.runs) - set(outcome.pruned) - _pruned_among(remains):
            lines += [how_to_read(run, self._archive) for run in sorted(runs, key=self._home.__eq__)]
        return "\n".join(lines) or None

    def say_why(self, signals: Callable[[], Collection[int]]) -> None:
        """After `finish`, and once every node's logs are in. It reads the archive, which may be slow."""
        telling = threading.Thread(target=self._say_why, name="why", daemon=True)
        telling.start()
        while telling.is_alive() and self.patience.seconds_left() != 0:
            telling.join(_POLL_SECONDS)
            self.patience.note(signals())

    def _say_why(self) -> None:
        runs = self._outcome.runs
        if self._outcome.unsaved or not runs:
            return
        from raykeeper.diagnose.briefs.reading import store_causes
        from raykeeper.diagnose.report import as_text
        from raykeeper.diagnose.why import why
        from raykeeper.history.archive import Archive

        # The command's status must reach the user, whatever becomes of this.
        with contextlib.suppress(Exception):
            run = Archive(self._store).find(f"{self.cluster}/{self._home or max(runs)}")
            findings = (verdict := why(run)).findings
            # That the command exited with a status of its own is no news.
            if findings and findings[0].outcome == "fatal" and findings[0].cause != "unknown":
                options = f" --archive {shlex.quote(self._archive)}" if self._archive else ""
                self._say(f"Why it failed:\n{as_text(findings[:1], options=options)}")
            store_causes(run.view, verdict)


def drain_deadline(signalled: float, began: float) -> float:
    """When a drain must end, given the times of a SIGTERM and of its own start."""
    limit = signalled + _SECONDS_AFTER_SIGTERM
    if began > limit:  # The command has outlived the usual grace, so this sender allows more.
        return began + _SECONDS_AFTER_SIGTERM
    return max(limit, began + _LEAST_DRAIN_SECONDS)


class DrainDeadline:
    """How long the end of a run may wait for the archive: until Ctrl-C, or until soon after a SIGTERM."""

    def __init__(self, root: Path, say: Callable[[str], None]) -> None:
        self._root, self._say = root, say
        self._signalled: list[float] = []
        self._began: float | None = None
        self._limit = math.inf
        self._has_spoken = self._is_interrupted = False

    def note(self, signals: Collection[int], at: float | None = None) -> None:
        """A SIGTERM or SIGHUP among them starts the clock. `at` is monotonic, and by default now."""
        if _ENDING.intersection(signals):
            self._signalled.append(time.monotonic() if at is None else at)

    def limit_to(self, seconds: float) -> None:
        self._limit = min(self._limit, time.monotonic() + seconds)

    def seconds_left(self) -> float | None:
        """None if nothing has set a limit."""
        now = time.monotonic()
        deadline = min([self._limit, *(drain_deadline(at, self._began or now) for at in self._signalled)])
        return None if deadline == math.inf else max(0.0, deadline - now)

    def has_run_out(self, signals: Collection[int]) -> bool:
        """The drain begins with the first call. `signals` have come since the last."""
        now = time.monotonic()
        self._began = self._began or now
        self.note(signals)
        if self._has_spoken:  # Any Ctrl-C before that was meant for the command.
            self._is_interrupted |= signal.SIGINT in signals
        elif now >= self._began + _QUIET_SECONDS:
            self._has_spoken = True
            # It names the place now, since Slurm's SIGKILL may come before the farewell.
            self._say(f"Still saving the logs. Ctrl-C leaves them in {self._root} instead.")
        return self._is_interrupted or self.seconds_left() == 0


def _pruned_among(remains: Iterable[SessionRemains]) -> set[str]:
    return {
        run_name_of(rest.logs.path.parent) for rest in remains if rest.logs and rest.logs.reason == PRUNED
    }


def how_to_read(run: str, archive: str | None) -> str:
    return f"Read the logs with: {_command_line(['logs', run], archive)}"


def how_to_import(root: Path, temp_dir: Path, cluster: str, archive: str | None) -> str:
    command = _command_line(["import", str(temp_dir), "--cluster", cluster], archive)
    return f"Some logs are not in the archive, so {root} stays until you remove it. Save them with: {command}"


def _command_line(words: list[str], archive: str | None) -> str:
    return shlex.join(["raykeeper", *words, *(["--archive", archive] if archive else [])])
