"""Runs programs on a test machine under one of the recorders, and keeps the archive with the truth."""

from __future__ import annotations

import contextlib
import shutil
import signal
import sys
import tempfile
from collections.abc import Iterator
from dataclasses import dataclass
from functools import partial
from pathlib import Path

from msgspec.structs import replace

from tests.testbed.machines import HOME, Machine, Network
from tests.testbed.old_kernel import OLD_KERNEL
from tests.testbed.processes import Process
from tests.testbed.waiting import wait_until
from tests.verdicts.truths import Truth, write_truths

#: `submit` is `collect` beside `ray start`; `script` is `collect` beside a script that starts its own Ray.
RECORDERS = ("run", "start", "submit", "script")

_ARCHIVE, _IMPORTED = f"{HOME}/archive", f"{HOME}/imported"
_DASHBOARD = "--address=http://127.0.0.1:8265"
_PATIENCE = 150
_JOBS_AT_ONCE = 2
# Tracebacks and command lines name these paths, so a recording says nothing of where the project lies.
_MOVE_IN = r"""
set -e
venv=$1 libraries=$2 new=$HOME/venv
mkdir $new $new/lib $HOME/raykeeper $HOME/libraries
cp -a $venv/bin $new
grep -v '^command' $venv/pyvenv.cfg >$new/pyvenv.cfg
sed -i "1s|.*|#!$new/bin/python|" $new/bin/ray $new/bin/raykeeper $new/bin/pytest
mount --bind $venv/lib $new/lib
link=$(echo $new/lib/python*/site-packages/_*raykeeper*.pth)
mount --bind "$(cat $link)" $HOME/raykeeper
[ -z "$libraries" ] || mount --bind $libraries $HOME/libraries
printf '%s\n' $HOME/raykeeper $HOME/libraries >$new/paths
mount --bind $new/paths $link
"""


@dataclass(frozen=True)
class Program:
    """A user's program, with what shows that it did what was meant."""

    name: str
    files: dict[str, str]
    command: tuple[str, ...]
    truth: Truth
    #: The truth for an import of Ray's logs, if one is to be scored.
    imported: Truth | None = None
    fails: bool = False
    #: Each must be in its output.
    markers: tuple[str, ...] = ()
    #: A file in its home that it makes on reaching its fault.
    trace: str | None = None
    #: Sent once the trace is there. SIGKILL goes to the raylet, SIGINT to the group, others to the command.
    signal: int | None = None
    submit_options: tuple[str, ...] = ()
    #: A cluster has one Serve, and a program that ends well shuts it down.
    uses_serve: bool = False


@dataclass(frozen=True)
class Session:
    """One cluster and its recorder. Only `start` and `submit` take several programs, which overlap."""

    name: str
    recorder: str
    programs: tuple[Program, ...]
    old_kernel: bool = False

    @property
    def cpus(self) -> int:
        return 2 * min(len(self.programs), _JOBS_AT_ONCE)


@contextlib.contextmanager
def users_network(venv: Path = Path(sys.prefix)) -> Iterator[Network]:
    """A network whose machines run the raykeeper that is installed, editable, in `venv`."""
    with tempfile.TemporaryDirectory(prefix="verdicts-") as scratch:
        Path(scratch).chmod(0o755)
        with Network(Path(scratch), venv / "bin/python") as network:
            network.env.update(PATH=f"{HOME}/venv/bin:/usr/bin:/bin", RAYKEEPER_ARCHIVE=_ARCHIVE)
            yield network


def add_machine(network: Network, name: str, libraries: Path | None = None) -> Machine:
    venv = network.python.parents[1]
    machine = network.add(name, expose=[venv.parent, *([libraries] if libraries else [])])
    machine.run("sh", "-c", _MOVE_IN, "sh", venv, libraries or "", root=True)
    return machine


def record(session: Session, directory: Path, venv: Path, libraries: Path | None) -> Path:
    """Run the session, and give the folder under `directory` that holds all that came of it."""
    recording = directory / session.name
    shutil.rmtree(recording, ignore_errors=True)
    recording.mkdir(parents=True)
    with users_network(venv) as network:
        machine = add_machine(network, "gpu-1", libraries)
        for program in session.programs:
            for name, text in program.files.items():
                machine.path(f"{HOME}/{name}").write_text(text)
                machine.path(f"{HOME}/{name}").chmod(0o644)
                (recording / name).write_text(text)
        try:
            voids = _run_session(machine, session, recording)
        except (TimeoutError, RuntimeError) as error:
            (recording / "trouble.txt").write_text(f"{error}\n{network.report()}")
            voids = [f"the cluster failed: {str(error).splitlines()[0]}"] * len(session.programs)
        machine.power_off()
        for archive in map(machine.path, (_ARCHIVE, _IMPORTED)):
            if archive.exists():
                shutil.copytree(archive, recording / archive.name)
    truths = []
    for program, void in zip(session.programs, voids, strict=True):
        job = program.name if session.recorder in {"start", "submit"} else None
        truths.append(replace(program.truth, name=program.name, job=job, void=void))
        if program.imported:
            name = f"{program.name}-imported"
            truths.append(replace(program.imported, name=name, job=job, void=void, archive="imported"))
    write_truths(recording, truths)
    return recording


def _run_session(machine: Machine, session: Session, recording: Path) -> list[str | None]:
    size = (f"--num-cpus={session.cpus}", "--object-store-memory=200000000")
    raykeeper = (*(OLD_KERNEL if session.old_kernel else ()), "raykeeper")
    recorder = None
    if session.recorder == "start":
        recorder = machine.spawn(*raykeeper, "start", "--head", *size)
        wait_until(lambda: _takes_jobs(machine), _PATIENCE, "the dashboard", interval=0.5)
    elif session.recorder != "run":
        recorder = machine.spawn(*raykeeper, "collect")
    if session.recorder == "submit":
        machine.run("ray", "start", "--head", *size)
    started: list[tuple[Program, Process]] = []
    for program in session.programs:
        wait_until(partial(_has_room, started, program), _PATIENCE, "an earlier job's end")
        submit = ("ray", "job", "submit", _DASHBOARD, *program.submit_options)
        launcher = {"run": (*raykeeper, "run", *size, "--"), "script": ()}.get(
            session.recorder, (*submit, f"--submission-id={program.name}", "--")
        )
        started.append((program, machine.spawn(*launcher, *program.command)))
    voids = []
    for program, process in started:
        voids.append(_see_through(machine, program, process))
        (recording / f"{program.name}.out").write_text(process.stdout + process.stderr)
    if session.recorder == "submit":
        machine.run("ray", "stop", "--grace-period=3", check=False)
    if recorder:
        recorder.send_signal(signal.SIGTERM)
        recorder.wait(_PATIENCE)
    if any(program.imported for program in session.programs):
        machine.run("raykeeper", "import", "/tmp/ray", "--archive", _IMPORTED)
    return voids


def _has_room(started: list[tuple[Program, Process]], program: Program) -> bool:
    running = [other for other, process in started if process.poll() is None]
    return len(running) < _JOBS_AT_ONCE and not (program.uses_serve and any(p.uses_serve for p in running))


def _takes_jobs(machine: Machine) -> bool:
    has_agent = any(machine.path("/tmp/ray").glob("session_2*/dashboard_agent_listen_port_*"))
    return has_agent and machine.run("ray", "job", "list", _DASHBOARD, check=False).returncode == 0


def _see_through(machine: Machine, program: Program, process: Process) -> str | None:
    """Wait for the program's end, and say how it strayed from what was meant, if it did."""
    trace = machine.path(f"{HOME}/{program.trace or ''}")
    try:
        wait_until(lambda: trace.exists() or process.poll() is not None, _PATIENCE, "its fault")
        if program.signal and process.poll() is None:
            _send(machine, process, program.signal)
        status = process.wait(_PATIENCE)
    except TimeoutError as error:
        process.send_signal(signal.SIGKILL)
        return str(error)
    if not trace.exists():
        return f"it ended with {status} before its fault"
    if bool(status) != program.fails:
        return f"it ended with {status}"
    output = process.stdout + process.stderr
    return next((f"it never printed {marker!r}" for marker in program.markers if marker not in output), None)


def _send(machine: Machine, process: Process, number: int) -> None:
    if number == signal.SIGKILL:
        (raylet,) = (p for p in machine.processes("raylet") if p.command.split()[0].endswith("/raylet"))
        machine.kill(raylet.pid)
    else:
        machine.kill(-process.pid if number == signal.SIGINT else process.pid, number)
