"""Real Slurm on test machines: a login node that is also the controller, and compute nodes."""

from __future__ import annotations

import contextlib
import secrets
import sys
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import Literal

from tests.testbed.docker_sandbox import child_cgroup
from tests.testbed.machines import UID, Machine, Network
from tests.testbed.tools import PROJECT, require_tool
from tests.testbed.waiting import wait_until

Tracking = Literal["linuxproc", "pgid", "cgroup"]
KILL_WAIT = 8

_CONFIGURATION = """\
ClusterName=test
SlurmctldHost=login
SlurmUser=root
AuthType=auth/munge
AuthInfo=socket={state}/munge.socket
StateSaveLocation={state}
SlurmdSpoolDir=/tmp/slurmd
SlurmctldPidFile=/run/slurmctld.pid
SlurmdPidFile=/run/slurmd.pid
ProctrackType=proctrack/{tracking}
TaskPlugin=task/none
MpiDefault=none
MailProg=/bin/true
SelectType=select/cons_tres
SelectTypeParameters=CR_CPU_Memory
DefMemPerCPU=500
SlurmdParameters=config_overrides
SchedulerParameters=batch_sched_delay=0,sched_interval=1
ReturnToService=2
KillWait={kill_wait}
NodeName=n[1-{nodes}] CPUs=8 RealMemory=8000
PartitionName=all Nodes=ALL Default=YES State=UP
"""


class Slurm:
    """Jobs are submitted from `login`, in the shared directory, as the machines' user."""

    def __init__(
        self, network: Network, nodes: int, tracking: Tracking, cgroups: list[str], settings: str = ""
    ) -> None:
        for program in ("munged", "slurmctld", "slurmd", "sbatch"):
            require_tool(program)
        self.network = network
        state = network.directory / "slurm"
        state.mkdir(mode=0o755)
        (state / "slurm.conf").write_text(
            _CONFIGURATION.format(state=state, tracking=tracking, kill_wait=KILL_WAIT, nodes=nodes) + settings
        )
        (state / "cgroup.conf").write_text("CgroupPlugin=cgroup/v1\n")
        (state / "munge.key").touch(0o600)
        (state / "munge.key").write_bytes(secrets.token_bytes(128))
        network.env["SLURM_CONF"] = str(state / "slurm.conf")
        self.login = network.add("login", expose=[state])
        self.nodes = [network.add(f"n{number + 1}", expose=[state]) for number in range(nodes)]

        munge = [f"--key-file={state}/munge.key", f"--socket={state}/munge.socket"]
        files = ["--pid-file=/run/munged.pid", "--seed-file=/run/munged.seed"]
        self.login.spawn("munged", "--foreground", "--force", *munge, *files, root=True)
        wait_until((state / "munge.socket").exists, 30, "munge to listen")
        self.login.spawn("slurmctld", "-D", root=True).wait_for_output("Running as primary controller")
        for node, cgroup in zip(self.nodes, cgroups, strict=True):
            confined = [sys.executable, "-m", "tests.testbed.docker_sandbox", cgroup]
            node.spawn("env", "-C", PROJECT, *confined, "slurmd", "-D", root=True)
        wait_until(lambda: self.ask("sinfo", "-h", "-o", "%t %D") == f"idle {nodes}", 60, "idle nodes")

    def ask(self, *argv: str) -> str:
        return self.login.run(*argv).stdout.strip()

    def submit(self, script: str, *options: str, env: Mapping[str, str] | None = None) -> Job:
        arguments = ["--parsable", f"--chdir={self.network.shared}", "--output=%j.out", *options]
        number = self.login.run("sbatch", *arguments, stdin=f"#!/bin/bash\n{script}\n", env=env).stdout
        return Job(self, number.strip())

    def leftovers(self, node: Machine) -> list[str]:
        """The user's processes on a node, and their files in its /tmp and /dev/shm."""
        processes = node.run("ps", "-o", "args=", "-u", UID, root=True, check=False).stdout.splitlines()
        unshared = ("-mindepth", 1, "-path", self.network.shared, "-prune", "-o")
        files = node.run("find", "/tmp", "/dev/shm", *unshared, "-uid", UID, "-prune", "-print", root=True)
        return processes + files.stdout.splitlines()


class Job:
    def __init__(self, slurm: Slurm, number: str) -> None:
        self.id = number
        self._slurm = slurm
        self._output = Path(slurm.network.shared, f"{number}.out")

    @property
    def output(self) -> str:
        return self._output.read_text(errors="replace") if self._output.exists() else ""

    def field(self, name: str) -> str:
        words = self._slurm.ask("scontrol", "-o", "show", "job", self.id).split()
        return dict(word.partition("=")[::2] for word in words)[name]

    def has_ended(self) -> bool:
        return self.field("JobState") not in ("PENDING", "CONFIGURING", "RUNNING", "COMPLETING")

    def wait_for_output(self, text: str, timeout: float = 120) -> None:
        wait_until(lambda: text in self.output or self.has_ended(), timeout, repr(text), interval=0.3)
        assert text in self.output, self.output

    def wait(self, timeout: float = 120) -> str:
        """Return its state."""
        wait_until(self.has_ended, timeout, f"job {self.id} to end", interval=0.3)
        return self.field("JobState")


@contextlib.contextmanager
def slurm_cluster(
    directory: Path, nodes: int = 2, tracking: Tracking = "linuxproc", settings: str = ""
) -> Iterator[Slurm]:
    """Each slurmd sees a cgroup of its own as the top, so that Slurm touches none of the host's."""
    with contextlib.ExitStack() as stack:
        cgroups = [stack.enter_context(child_cgroup()) for _ in range(nodes)]
        yield Slurm(stack.enter_context(Network(directory)), nodes, tracking, cgroups, settings)
