"""Archives a workspace while its run lasts, then removes what is safe to remove."""

from __future__ import annotations

import contextlib
import os
import shlex
import threading
from collections.abc import Callable, Sequence
from pathlib import Path

from raykeeper.archive.location import open_store
from raykeeper.collect.collector import Collector
from raykeeper.collect.records import Settings
from raykeeper.host.owner import mark_as_ours
from raykeeper.launch.plan import Destination
from raykeeper.launch.workspace import Workspace
from raykeeper.raycompat.environment import private_environment
from raykeeper.raycompat.lifecycle import session_dirs

_DRAIN_SECONDS = 20
_QUIET_SECONDS = 3
_LAST_LOOK_SECONDS = 3


class Recording:
    def __init__(self, destination: Destination, workspace: Workspace, say: Callable[[str], None]) -> None:
        self._cluster = destination.cluster
        self._workspace = workspace
        self._say = say
        store = open_store(destination.archive)
        self._store = store
        self._archive = None if store.is_default else store.location
        with contextlib.suppress(OSError):
            mark_as_ours(workspace.root, cluster=destination.cluster, archive=store.location)
        settings = Settings(
            cluster=destination.cluster,
            temp_dirs=(workspace.temp_dir,),
            flush_interval=destination.flush_interval,
            find_processes=False,
            own_exports=destination.own_exports,
            environ=private_environment(
                os.environ, root=workspace.root, token_file=workspace.token_file, usage_stats=False
            ),
        )
        self._collector = Collector(store, settings, say=say)
        self._collector.describe(command=destination.program)
        self._stop = threading.Event()
        self._result: tuple[Sequence[str], Sequence[Path]] | None = None
        self._thread = threading.Thread(target=self._collect, name="collector", daemon=True)
        self._thread.start()

    def describe(self, **facts: str) -> None:
        self._collector.describe(**facts)

    def last_look(self) -> None:
        """Note Ray's state while there is still a Ray to ask."""
        self._collector.last_look(_LAST_LOOK_SECONDS)

    def finish(self, interrupted: Callable[[], bool]) -> str | None:
        """Drain, remove the workspace, and return what to tell the user. Nothing may still write there.

        `interrupted` says whether the user has pressed Ctrl-C since it was last asked.
        """
        self._stop.set()
        self._thread.join(_QUIET_SECONDS)
        if self._thread.is_alive():
            interrupted()  # Presses so far were meant for the command.
            self._say("Still saving the logs. Ctrl-C leaves them on this host instead.")
            while self._thread.is_alive() and not interrupted():
                self._thread.join(0.1)
        # Without the collector's word for it, nothing counts as saved.
        runs, unsaved = self._result or ((), session_dirs(self._workspace.temp_dir))
        self._workspace.remove(keep_logs_of=unsaved)
        if unsaved:
            return how_to_import(self._workspace.root, self._workspace.temp_dir, self._cluster, self._archive)
        return how_to_read(max(runs), self._archive) if runs else None

    def say_why(self) -> None:
        """After `finish`, and once every node's logs are in."""
        runs, unsaved = self._result or ((), ())
        if unsaved or not runs:
            return
        from raykeeper.diagnose.telling import as_text
        from raykeeper.diagnose.why import why
        from raykeeper.history.archive import Archive

        # The command's status must reach the user, whatever becomes of this.
        with contextlib.suppress(Exception):
            findings = why(Archive(self._store).find(f"{self._cluster}/{max(runs)}")).findings
            # That the command exited with an error of its own is no news.
            if findings and (findings[0].cause, findings[0].certainty) != ("user-exception", "possible"):
                options = f" --archive {shlex.quote(self._archive)}" if self._archive else ""
                self._say(f"Why it failed:\n{as_text(findings[:1], options=options)}")

    def _collect(self) -> None:
        try:
            outcome = self._collector.run(self._stop, drain_seconds=_DRAIN_SECONDS)
        except Exception as error:
            self._say(f"Recording stopped: {error!r}. The command runs on, and its logs stay on this host.")
        else:
            self._result = outcome.runs, outcome.unsaved


def how_to_read(run: str, archive: str | None) -> str:
    return f"Read the logs with: {_command_line(['logs', run], archive)}"


def how_to_import(root: Path, temp_dir: Path, cluster: str, archive: str | None) -> str:
    command = _command_line(["import", str(temp_dir), "--cluster", cluster], archive)
    return f"Some logs are not in the archive, so {root} stays until you remove it. Save them with: {command}"


def _command_line(words: list[str], archive: str | None) -> str:
    return shlex.join(["raykeeper", *words, *(["--archive", archive] if archive else [])])
