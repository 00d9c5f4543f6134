"""What the commands that record until they are stopped have in common."""

from __future__ import annotations

import shlex
import signal
import sys
import threading
from typing import TYPE_CHECKING

from raykeeper.cli.terminal import say
from raykeeper.errors import UsageError

if TYPE_CHECKING:
    from raykeeper.collect.records import Outcome


def require_linux(command: str) -> None:
    if sys.platform != "linux":
        raise UsageError(f"`{command}` needs Linux. Importing and reading logs work on any system.")


def stop_on_signals(stop: threading.Event) -> None:
    def on_signal(number: int, frame: object) -> None:
        if number == signal.SIGINT:
            signal.signal(signal.SIGINT, signal.SIG_DFL)  # A second Ctrl-C does not wait.
        # The main thread may be inside the event's lock, and this handler runs on it.
        threading.Thread(target=stop.set, daemon=True).start()

    for number in (signal.SIGTERM, signal.SIGINT, signal.SIGHUP):
        # Under nohup, a hang-up is to be ignored.
        if number != signal.SIGHUP or signal.getsignal(number) != signal.SIG_IGN:
            signal.signal(number, on_signal)


def mention_unsaved(outcome: Outcome, cluster: str, archive: str) -> None:
    if outcome.lost:
        say(f"Lost, since they were deleted before the archive took them: {', '.join(outcome.lost[:10])}.")
    if outcome.unsaved:
        words = [
            "raykeeper",
            "import",
            *map(str, outcome.unsaved),
            "--cluster",
            cluster,
            "--archive",
            archive,
        ]
        say(f"Some logs are not in the archive. Save them with: {shlex.join(words)}")
