"""What Slurm's variables say about the job, and this process's part in it. No I/O."""

from __future__ import annotations

import enum
import itertools
import re
from collections.abc import Mapping
from dataclasses import dataclass

from raykeeper.errors import RaykeeperError

# Set for a leader that we sent from a login node, whose step would otherwise pass for all there is.
SENT_FOR_NODES = "RAYKEEPER_SLURM_NODES"
# The batch script, the shell of `salloc` and an SSH login have step ids from here up.
_FIRST_SPECIAL_STEP = 0xFFFFFFF0
_MOST_NODES = 100_000
_NAMES_THAT_SAY_NOTHING = ("", "wrap", "sbatch", "interactive", "bash", "sh", "zsh", "env", "raykeeper")


class Role(enum.Enum):
    OUTSIDE = enum.auto()  # On a login node, under salloc.
    LAUNCHER = enum.auto()  # Runs the head and the command, and starts the other nodes with srun.
    FIRST_TASK = enum.auto()  # The same, but the user's srun has started the others.
    WORKER = enum.auto()  # One of those others.
    SPARE = enum.auto()  # A second task on its node.


@dataclass(frozen=True)
class Allocation:
    job: str
    restart: int
    step: str
    nodes: tuple[str, ...]
    here: str
    role: Role

    @property
    def others(self) -> tuple[str, ...]:
        return tuple(node for node in self.nodes if node != self.here)


def find_allocation(environ: Mapping[str, str], *, one_host: bool = False) -> Allocation | None:
    job, here = environ.get("SLURM_JOB_ID", ""), environ.get("SLURMD_NODENAME", "")
    listed = environ.get("SLURM_JOB_NODELIST") or environ.get("SLURM_NODELIST")
    # Inside another run, the allocation is taken.
    if not job.isdecimal() or not listed or "RAYKEEPER_RUN_ADDRESS" in environ:
        return None
    step, restart = environ.get("SLURM_STEP_ID", ""), environ.get("SLURM_RESTART_COUNT", "")
    is_task = step.isdecimal() and int(step) < _FIRST_SPECIAL_STEP and "SLURM_PTY_PORT" not in environ
    if one_host and not here:
        return None
    if one_host:
        role, listed = Role.FIRST_TASK if is_task else Role.LAUNCHER, here
    elif SENT_FOR_NODES in environ:
        role, listed = Role.LAUNCHER, environ[SENT_FOR_NODES]
    elif not here:
        role = Role.OUTSIDE
    elif not is_task:
        role = Role.LAUNCHER
    else:
        listed = environ.get("SLURM_STEP_NODELIST", here)
        if environ.get("SLURM_LOCALID", "0") != "0":
            role = Role.SPARE
        else:
            role = Role.FIRST_TASK if environ.get("SLURM_PROCID", "0") == "0" else Role.WORKER
    return Allocation(job, int(restart) if restart.isdecimal() else 0, step, expand(listed), here, role)


def job_name(environ: Mapping[str, str]) -> str | None:
    """Unless it is one that Slurm made up from a shell's name or ours."""
    name = re.sub(r"(?<=.)\.(sh|sbatch|slurm|job)$", "", environ.get("SLURM_JOB_NAME", ""))
    return None if name in _NAMES_THAT_SAY_NOTHING or name.startswith("python") else name


def expand(hostlist: str) -> tuple[str, ...]:
    """`gpu[08-10],r[1-2]n[1,3]`. `scontrol` could do it, but a container may lack that."""
    names: list[str] = []
    for pattern in re.split(r",(?![^\[]*\])", hostlist):
        pieces = re.split(r"\[([\d,-]+)\]", pattern)
        choices = [_numbers(piece) if position % 2 else [piece] for position, piece in enumerate(pieces)]
        names += map("".join, itertools.islice(itertools.product(*choices), _MOST_NODES + 1))
    if not 0 < len(names) <= _MOST_NODES or not all(re.fullmatch(r"\w[\w.-]*", name) for name in names):
        raise RaykeeperError(
            f"Cannot read Slurm's list of nodes, {hostlist[:200]!r}. To use this node alone, pass --one-host."
        )
    return tuple(dict.fromkeys(names))


def _numbers(ranges: str) -> list[str]:
    numbers = []
    for span in ranges.split(","):
        if not (match := re.fullmatch(r"(\d{1,18})(?:-(\d{1,18}))?", span)):
            return ["?"]
        first, last = int(match[1]), int(match[2] or match[1])
        numbers += [str(n).zfill(len(match[1])) for n in range(first, min(last, first + _MOST_NODES) + 1)]
    return numbers
