"""Finds the processes of Ray on this host, and who has which files open."""

from __future__ import annotations

import contextlib
import os
import re
import stat
from collections.abc import Iterable, Iterator, Mapping
from dataclasses import dataclass, replace
from itertools import islice
from pathlib import Path

from raykeeper.cleanup.leftovers.model import SessionProcess, StartingProcess, SupervisedNode
from raykeeper.cleanup.places import real_path
from raykeeper.host.anchor import is_anchor
from raykeeper.host.cgroups import cgroups_of
from raykeeper.host.processes import Process, all_processes, arguments_of, observe, start_time
from raykeeper.raycompat.logs.layout import SESSION_NAME
from raykeeper.raycompat.process import recognition as ray
from raykeeper.raycompat.process.running import parse_daemon

_DAEMONS = (ray.GCS_PROGRAM, ray.RAYLET_PROGRAM)
_LIKELY = ("ray", "python", *_DAEMONS)
_JOB_CGROUP = re.compile(r"slurm.*?/job_(\d+)(?:/|$)", re.MULTILINE)


@dataclass(frozen=True)
class _Entry:
    process: Process
    uid: int
    arguments: tuple[str, ...]
    executable: str  # Empty if we may not look.
    files: tuple[str, ...]  # Open ones, and the working directory.
    written: tuple[str, ...]


class ProcessScan:
    """One reading of this host's processes.

    Processes in other PID namespaces are left out: their paths are not ours.
    """

    def __init__(self) -> None:
        entries = filter(None, (_examine(process) for process in all_processes() if not process.exited))
        self._entries = {entry.process.pid: entry for entry in entries}
        self.ancestors = frozenset(entry.process for entry in self._lineage(os.getpid()))

    def members(self, supervised: Iterable[SupervisedNode] = ()) -> list[SessionProcess]:
        found = {pid: member for pid, entry in self._entries.items() if (member := _identify(entry))}
        for node in supervised:
            for entry in self._entries.values():
                if node.session and entry.process in node.processes:
                    found.setdefault(entry.process.pid, _member(entry, real_path(node.session)))
        for daemon in [member for member in found.values() if member.daemon]:
            parent = self._parent_of(self._entries[daemon.process.pid])
            if parent and ray.is_ray_start(parent.arguments):
                found[parent.process.pid] = _member(parent, daemon.session)
            if any(is_anchor(entry.arguments) for entry in islice(self._lineage(daemon.process.pid), 3)):
                found[daemon.process.pid] = replace(daemon, is_anchored=True)
        return [*found.values(), *self._offspring(found)]

    def starters(
        self, members: Iterable[SessionProcess], supervised: Iterable[SupervisedNode] = ()
    ) -> list[StartingProcess]:
        with_raylet = {member.process.parent for member in members if member.daemon == ray.RAYLET_PROGRAM}
        idle = {node.supervisor for node in supervised if not node.session}
        return [
            StartingProcess(
                entry.process,
                entry.uid,
                _temp_dir_of(entry),
                start_time(entry.process),
                is_supervisor=entry.process in idle,
            )
            for pid, entry in self._entries.items()
            if entry.process in idle or ray.is_ray_start(entry.arguments)
            if not (pid in with_raylet and ray.stays_after_start(entry.arguments))
        ]

    def locate(self, node: SupervisedNode) -> SupervisedNode:
        """Add what its processes say, and name its session as theirs is named."""
        jobs = (slurm_job_of(process.pid) for process in filter(None, (node.supervisor, *node.processes)))
        session = node.session and real_path(node.session)
        return replace(node, session=session, slurm_job=next(filter(None, jobs), ""))

    def holders_of(self, directory: Path) -> tuple[Process, ...]:
        prefix = f"{directory}/"
        return tuple(
            entry.process
            for entry in self._entries.values()
            if any(f"{file}/".startswith(prefix) for file in entry.files)
        )

    def _offspring(self, members: Mapping[int, SessionProcess]) -> Iterator[SessionProcess]:
        # A task may have started another cluster. What keeps that one alive is no part of the task's.
        keepers = {e.process for pid, one in members.items() if one.daemon for e in self._lineage(pid)}
        for pid, entry in self._entries.items():
            for above in () if pid in members else self._lineage(pid):
                if member := members.get(above.process.pid):
                    if member.is_proven and member.uid == entry.uid and not ray.is_ray_start(above.arguments):
                        yield SessionProcess(
                            entry.process, entry.uid, member.session, slurm_job=member.slurm_job
                        )
                    break
                if above.process in keepers:
                    break

    def _parent_of(self, entry: _Entry) -> _Entry | None:
        parent = self._entries.get(entry.process.parent)
        # A parent younger than its child is a later life of the pid.
        return parent if parent and parent.process.started <= entry.process.started else None

    def _lineage(self, pid: int) -> Iterator[_Entry]:
        """The process, its parent, and so on."""
        entry = self._entries.get(pid)
        for _ in self._entries:
            if entry is None:
                return
            yield entry
            entry = self._parent_of(entry)


def slurm_job_of(pid: int) -> str:
    """The cgroup is Slurm's own word. Without one, the environment tells."""
    match = _JOB_CGROUP.search(cgroups_of(pid))
    return match[1] if match else _environment_of(pid).get("SLURM_JOB_ID", "")


def _identify(entry: _Entry) -> SessionProcess | None:
    logged_to = ray.session_logged_to(entry.written)
    daemon = parse_daemon(entry.process.pid, entry.arguments)
    is_proven = ray.is_daemon_program(entry.executable)
    if daemon and (is_proven or not entry.executable) and SESSION_NAME.fullmatch(daemon.log_dir.parent.name):
        named, program = daemon.log_dir.parent, daemon.program
        # Another user's path may lead anywhere, such as into a file system that hangs.
        session = logged_to or (real_path(named) if entry.uid == os.geteuid() else named)
    elif logged_to and entry.process.name in _DAEMONS:
        session, program = logged_to, entry.process.name  # Under an emulator, for one.
    else:
        return _member(entry, logged_to) if logged_to and ray.looks_like_ray(entry.arguments) else None
    return replace(
        _member(entry, session),
        daemon=program,
        address=ray.gcs_address_of(entry.arguments),
        is_head=ray.is_head_raylet(entry.arguments),
        is_proven=is_proven,
    )


def _member(entry: _Entry, session: Path) -> SessionProcess:
    return SessionProcess(entry.process, entry.uid, session, slurm_job=slurm_job_of(entry.process.pid))


def _temp_dir_of(entry: _Entry) -> Path:
    named = ray.temp_dir_of_start(entry.arguments, _environment_of(entry.process.pid))
    return Path(os.path.realpath(named)) if entry.uid == os.geteuid() else named


def _examine(process: Process) -> _Entry | None:
    folder = f"/proc/{process.pid}"
    try:
        with open(f"{folder}/status", "rb") as status:
            fields = {name: rest.split() for name, _, rest in (line.partition(b":") for line in status)}
    except OSError:
        return None
    if len(fields.get(b"NSpid", ())) > 1 or b"Uid" not in fields:
        return None
    uid, executable = int(fields[b"Uid"][0]), ""
    with contextlib.suppress(OSError):
        executable = os.readlink(f"{folder}/exe").removesuffix(" (deleted)")
    # Reading a command line can block on a process that is stuck, so only likely ones are read.
    is_likely = any(name.startswith(_LIKELY) for name in (process.name, os.path.basename(executable)))
    arguments = tuple(arguments_of(process.pid)) if is_likely else ()
    files, written = _open_files(folder) if executable and process.pid != os.getpid() else ((), ())
    # All of that must be about one life of the pid.
    return (
        _Entry(process, uid, arguments, executable, files, written)
        if observe(process.pid) == process
        else None
    )


def _open_files(folder: str) -> tuple[tuple[str, ...], tuple[str, ...]]:
    files, written = [], []
    with contextlib.suppress(OSError):
        files.append(os.readlink(f"{folder}/cwd"))
        for number in os.listdir(f"{folder}/fd"):
            with contextlib.suppress(OSError):
                if (target := os.readlink(f"{folder}/fd/{number}")).startswith("/"):
                    files.append(target)
                    # The link's own mode shows how the file was opened.
                    if os.lstat(f"{folder}/fd/{number}").st_mode & stat.S_IWUSR:
                        written.append(target)
    return tuple(files), tuple(written)


def _environment_of(pid: int) -> dict[str, str]:
    try:
        pairs = os.fsdecode(Path(f"/proc/{pid}/environ").read_bytes()).split("\0")
    except OSError:
        return {}
    return {name: value for name, _, value in (pair.partition("=") for pair in pairs)}
