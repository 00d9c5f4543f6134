"""Our calls of `srun`."""

from __future__ import annotations

import os
import shutil
import signal
import tempfile
from collections.abc import Mapping, Sequence
from typing import IO, NoReturn

from raykeeper.errors import RaykeeperError
from raykeeper.host.python_call import python_call
from raykeeper.launch.slurm import controller
from raykeeper.launch.slurm.allocation import SENT_FOR_NODES, Allocation

# With all that the job has on each node, beside the user's own steps, and whatever becomes of other tasks.
_WHOLE_NODES = (
    "--overlap",
    "--whole",
    "--mpi=none",
    "--export=ALL",
    "--ntasks-per-node=1",
)
_INDEPENDENT = ("--no-kill", "--kill-on-bad-exit=0", "--wait=0", "--input=all", "--quiet")
# srun reads these as options. They shape the job's own tasks, and would not fit ours.
_SHAPING = (
    "SLURM_CPU_BIND",
    "SLURM_CPUS_PER_",
    "SLURM_DISTRIBUTION",
    "SLURM_EXACT",
    "SLURM_EXCLUSIVE",
    "SLURM_GPU_BIND",
    "SLURM_GPUS_PER_TASK",
    "SLURM_HINT",
    "SLURM_HOSTFILE",
    "SLURM_MEM_BIND",
    "SLURM_NPROCS",
    "SLURM_NTASKS",
    "SLURM_PTY_",
    "SLURM_TRES_BIND",
    "SLURM_TRES_PER_TASK",
    "SRUN_CPUS_PER_TASK",
    "SRUN_ERROR",
    "SRUN_OUTPUT",
)


def step_environment(environ: Mapping[str, str]) -> dict[str, str]:
    return {
        name: value
        for name, value in environ.items()
        if not name.startswith(_SHAPING) and name != "SLURM_GPUS"  # That one counts the whole job's.
    }


def start_members(nodes: Sequence[str], invitation: bytes) -> int:
    """Start a step with a member on each node. Return the pid of its srun, whose talk goes to our stderr."""
    arguments = [*_srun(nodes), *_INDEPENDENT, *python_call("raykeeper.launch.slurm.member")]
    with _nameless_file() as file:
        file.write(invitation)
        file.seek(0)
        return os.posix_spawn(
            arguments[0],
            arguments,
            step_environment(os.environ),
            file_actions=[(os.POSIX_SPAWN_DUP2, file.fileno(), 0), (os.POSIX_SPAWN_DUP2, 2, 1)],
            setsigmask=(),
            setsigdef=(signal.SIGPIPE, signal.SIGXFSZ, signal.SIGTERM),
        )


def go_to_first_node(allocation: Allocation, arguments: Sequence[str]) -> NoReturn:
    """Run this same command line there: a driver has to be on one of its cluster's nodes."""
    terminal = ["--pty"] if os.isatty(0) and os.isatty(1) else ["--unbuffered"]
    argv = [*_srun(allocation.nodes[:1]), *terminal, *python_call("raykeeper.cli.main"), *arguments]
    listed = os.environ.get("SLURM_JOB_NODELIST") or os.environ["SLURM_NODELIST"]
    signal.signal(signal.SIGPIPE, signal.SIG_DFL)
    os.execve(argv[0], argv, {**step_environment(os.environ), SENT_FOR_NODES: listed})


def has_srun() -> bool:
    return shutil.which("srun") is not None


def _nameless_file() -> IO[bytes]:
    if hasattr(os, "memfd_create"):  # Conda's Python is built without it.
        return open(os.memfd_create("invitation"), "w+b", buffering=0)
    return tempfile.TemporaryFile(buffering=0)


def _srun(nodes: Sequence[str]) -> list[str]:
    srun = shutil.which("srun")
    if srun is None:
        raise RaykeeperError(
            "This is a Slurm job, but `srun` is not on PATH, so its nodes cannot be started. "
            "In a container, put `srun` before the container's command. For this host alone, pass --one-host."
        )
    where = [f"--nodes={len(nodes)}", f"--ntasks={len(nodes)}", f"--nodelist={','.join(nodes)}"]
    # Where Slurm binds nothing, srun complains of the option.
    unbound = ["--cpu-bind=none"] if controller.binds_cpus() else []
    return [srun, "--job-name=raykeeper", *where, *unbound, *_WHOLE_NODES]
