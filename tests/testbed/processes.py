"""Processes on a test machine, as the test sees them. Every pid is the one inside the machine."""

from __future__ import annotations

import contextlib
import signal
from dataclasses import dataclass
from pathlib import Path

from tests.testbed.namespaces import Boot
from tests.testbed.waiting import wait_until


@dataclass(frozen=True)
class ProcessEntry:
    """A line of `ps`."""

    pid: int
    parent: int
    state: str
    command: str


def list_processes(proc: Path) -> list[ProcessEntry]:
    entries = []
    for directory in proc.glob("[0-9]*"):
        with contextlib.suppress(FileNotFoundError, ProcessLookupError):  # it ended meanwhile
            state, parent = (directory / "stat").read_bytes().rpartition(b")")[2].split()[:2]
            command = (directory / "cmdline").read_text(errors="replace").replace("\0", " ").strip()
            entries.append(ProcessEntry(int(directory.name), int(parent), state.decode(), command))
    return sorted(entries, key=lambda entry: entry.pid)


class Process:
    """A command that a test started. Its output is in files, which outlive the machine."""

    def __init__(self, boot: Boot, argv: list[str], pid: int, streams: Path) -> None:
        self._boot = boot
        self._name = streams.name
        self._status: int | None = None
        self.argv = argv
        self.pid = pid
        self.stdout_path = streams.with_suffix(".out")
        self.stderr_path = streams.with_suffix(".err")

    def __str__(self) -> str:
        command = " ".join(self.argv).replace("\n", " ")
        return f"`{command[:160]}` (pid {self.pid})"

    @property
    def stdout(self) -> str:
        return self.stdout_path.read_text(errors="replace")

    @property
    def stderr(self) -> str:
        return self.stderr_path.read_text(errors="replace")

    def poll(self) -> int | None:
        """The exit status as `subprocess` gives it, or None while it runs. Power loss counts as SIGKILL."""
        if self._status is None:
            self._status = (
                -signal.SIGKILL if self._boot.has_ended else self._boot.call("poll", name=self._name)
            )
        return self._status

    def wait(self, timeout: float = 60) -> int:
        wait_until(lambda: self.poll() is not None, timeout, f"{self} to end", interval=0.01)
        return self._status

    def wait_for_output(self, text: str, timeout: float = 60) -> None:
        """Wait for `text` on either stream, and fail at once if the process ends without it."""

        def has_printed() -> bool:
            status = self.poll()  # first, so that the last words of a process are not missed
            if text in self.stdout or text in self.stderr:
                return True
            if status is not None:
                raise RuntimeError(f"{self} ended with {status} before it printed {text!r}\n{self.tail()}")
            return False

        wait_until(has_printed, timeout, f"{self} to print {text!r}")

    def send_signal(self, number: int) -> None:
        if self.poll() is None:
            self._boot.call("kill", pid=self.pid, number=number)

    def tail(self, lines: int = 20) -> str:
        streams = {"out": self.stdout, "err": self.stderr}
        return "\n".join(
            f"  {name}| {line}" for name, text in streams.items() for line in text.splitlines()[-lines:]
        )
