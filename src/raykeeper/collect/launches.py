"""Records what a command or a driver was started with. The slow parts are read on a thread."""

from __future__ import annotations

import contextlib
import hashlib
import os
import re
import shutil
import time
from collections.abc import Mapping, Sequence
from concurrent.futures import Future, wait
from dataclasses import dataclass
from pathlib import Path

import psutil

from raykeeper.collect.record_buffer import RecordBuffer
from raykeeper.host import checkouts, processes
from raykeeper.host.processes import Process
from raykeeper.host.python_installs import PythonInstall
from raykeeper.raycompat.process.environment import users_own
from raykeeper.raycompat.stacks import is_rays_own_driver
from raykeeper.records.launches import CHANNEL, LAUNCHES, Checkout, Launch
from raykeeper.redact.launches import masked_command, masked_variables
from raykeeper.threads import in_background

_LAST_WAIT = 0.5
_LARGEST_SCRIPT = 4 << 20
_PYTHON = re.compile(r"python[\d.]*t?")
_SHEBANG = re.compile(rb"#! ?(/\S+/python[\d.]*t?)\s")


@dataclass(frozen=True)
class StartedProgram:
    """What must be read while a process lives, unmasked."""

    time: float
    pid: int | None
    argv: Sequence[str]
    environ: Mapping[str, str] | None = None
    directory: str | None = None
    root: str = ""  # Where its `/` is seen from here.
    mapped: str = ""


class LaunchRecorder:
    """Records the programs of one session."""

    def __init__(self, notes: RecordBuffer) -> None:
        self._notes = notes
        self._reading: list[Future[None]] = []

    def meet_driver(self, process: Process) -> None:
        argv = processes.arguments_of(process.pid)
        if not argv or is_rays_own_driver(argv):
            return
        program, proc = StartedProgram(time.time(), process.pid, argv), Path(f"/proc/{process.pid}")
        with contextlib.suppress(OSError, psutil.Error):
            # From a sidecar, its files are seen through its parent, which outlives it.
            root = "" if os.path.samefile(proc / "root", "/") else f"/proc/{process.parent}/root"
            environ, directory = psutil.Process(process.pid).environ(), os.readlink(proc / "cwd")
            mapped = (proc / "maps").read_text(errors="replace")
            program = StartedProgram(
                program.time, process.pid, argv, environ or None, directory, root, mapped
            )
        self.meet(program)

    def meet(self, program: StartedProgram) -> None:
        with contextlib.suppress(RuntimeError):  # The host is out of threads.
            going = [one for one in self._reading if not one.done()]
            self._reading = [*going, in_background(self._record, program)]

    def close(self) -> None:
        wait(self._reading, _LAST_WAIT)

    def _record(self, program: StartedProgram) -> None:
        """Twice if git is asked for changes, which in a large tree can outlast the program."""
        launch, folder = describe(program)
        self._notes.append(CHANNEL, LAUNCHES, launch)
        if launch.checkout and folder:
            checkout = Checkout(launch.checkout.commit, checkouts.changes_in(folder))
            self._notes.append(CHANNEL, LAUNCHES, Launch(launch.time, launch.pid, "", checkout=checkout))


def describe(program: StartedProgram) -> tuple[Launch, str | None]:
    """With the folder that holds its code, as seen from here."""
    environ, directory, root = program.environ, program.directory, program.root
    command = masked_command(program.argv, environ or {})
    if environ is None or directory is None:
        return Launch(program.time, program.pid, command), None
    paths = (root + os.path.join(directory, word) for word in program.argv if word.endswith((".py", ".sh")))
    script = next(filter(os.path.isfile, paths), None)
    folder = os.path.dirname(script) if script else root + directory
    commit, python = checkouts.commit_in(folder), _python_of(program, environ, directory)
    install = PythonInstall(python, environ, root) if python else None
    packages = install.packages(program.mapped) if install else None
    launch = Launch(
        program.time,
        program.pid,
        command,
        directory,
        _digest(script) if script else None,
        Checkout(commit) if commit else None,
        python,
        install.version() if install else None,
        packages,
        masked_variables(users_own(environ)),
        install.cuda(packages or {}) if install else None,
    )
    return launch, folder


def _python_of(program: StartedProgram, environ: Mapping[str, str], directory: str) -> str | None:
    """By the name that it was called by, since a link in an environment leads out of it."""
    root = program.root
    path = os.pathsep.join(root + os.path.join(directory, one) for one in os.get_exec_path(environ))

    def find(name: str) -> str | None:
        found = shutil.which(root + os.path.join(directory, name) if "/" in name else name, path=path)
        return found and os.path.normpath(found.removeprefix(root))

    first = find(program.argv[0])
    if first and _PYTHON.fullmatch(os.path.basename(first)):
        return first
    with contextlib.suppress(OSError), open(root + (first or ""), "rb") as file:
        if named := _SHEBANG.match(file.read(300)):
            return os.fsdecode(named[1])
    return find("python") or find("python3")


def _digest(path: str) -> str | None:
    with contextlib.suppress(OSError), open(path, "rb") as file:
        return hashlib.sha256(file.read(_LARGEST_SCRIPT)).hexdigest()[:12]
    return None
