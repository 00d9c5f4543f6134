"""Real Slurm on test machines: a login node that is also the controller, and compute nodes.

To test another Slurm than the system's, put the --prefix that it was built with in TESTBED_SLURM.
It must not be under /opt, which slurmd's sandbox hides. Slurm 25.11 starts only steps of one node here:
the machines share one munged, which takes a second node's check of a credential for a replay.
"""

from __future__ import annotations

import contextlib
import os
import secrets
import stat
import sys
from collections.abc import Iterator, Mapping, Sequence
from pathlib import Path
from typing import Literal

from tests.testbed.docker_sandbox import child_cgroup
from tests.testbed.machines import UID, Machine, Network
from tests.testbed.tools import PROJECT, require_tool
from tests.testbed.waiting import wait_until

Tracking = Literal["linuxproc", "pgid", "cgroup"]
KILL_WAIT = 8
_NO_DRIVER = 60  # A device major number that Linux keeps for experiments.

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
TaskPlugin=task/{tasks}
MpiDefault=none
MailProg=/bin/true
SelectType=select/cons_tres
SelectTypeParameters=CR_CPU_Memory
DefMemPerCPU=500
SlurmdParameters=config_overrides
SchedulerParameters=batch_sched_delay=0,sched_interval=1
ReturnToService=2
KillWait={kill_wait}
{nodes}
PartitionName=all Nodes=ALL Default=YES State=UP
"""


class Slurm:
    """Jobs are submitted from `login`, in the shared directory, as the machines' user."""

    def __init__(
        self,
        network: Network,
        tracking: Tracking,
        cgroups: list[str],
        settings: str,
        gpus: Sequence[Sequence[str]],
        constrain_devices: bool,
        expose: Sequence[str],
    ) -> None:
        for program in ("munged", "slurmctld", "slurmd", "sbatch"):
            require_tool(program)
        self.network = network
        state = network.directory / "slurm"
        state.mkdir(mode=0o755)
        nodes = len(cgroups)
        #: Holds gpu0, gpu1 and so on. Opening one fails with EPERM if a cgroup denies it.
        self.devices = state
        configuration = _CONFIGURATION.format(
            state=state,
            tracking=tracking,
            tasks="cgroup" if constrain_devices else "none",
            kill_wait=KILL_WAIT,
            nodes=_gpu_nodes(state, gpus, constrain_devices)
            if gpus
            else f"NodeName=n[1-{nodes}] CPUs=8 RealMemory=8000",
        )
        (state / "slurm.conf").write_text(configuration + settings)
        constraint = "ConstrainDevices=yes\n" if constrain_devices else ""
        (state / "cgroup.conf").write_text(f"CgroupPlugin=cgroup/v1\n{constraint}")
        (state / "munge.key").touch(0o600)
        (state / "munge.key").write_bytes(secrets.token_bytes(128))
        network.env["SLURM_CONF"] = str(state / "slurm.conf")
        exposed = [state, *map(Path, expose)]
        if prefix := os.environ.get("TESTBED_SLURM"):
            network.env["PATH"] = f"{prefix}/bin:{prefix}/sbin:{network.env['PATH']}"
            exposed.append(Path(prefix))
        self.login = network.add("login", expose=exposed)
        self.nodes = [network.add(f"n{number + 1}", expose=exposed) for number in range(nodes)]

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


def _gpu_nodes(state: Path, gpus: Sequence[Sequence[str]], on_sockets: bool) -> str:
    """Make a device file for each GPU, write gres.conf, and return the nodes' lines of slurm.conf."""
    for index in range(max(map(len, gpus))):
        os.mknod(state / f"gpu{index}", stat.S_IFCHR, os.makedev(_NO_DRIVER, index))
        (state / f"gpu{index}").chmod(0o666)
    nodes, devices = ["GresTypes=gpu"], []
    for number, types in enumerate(gpus, start=1):
        gres = ",".join(f"gpu:{name}:{types.count(name)}" for name in dict.fromkeys(types))
        shape = "CPUs=8 Sockets=2 CoresPerSocket=4 ThreadsPerCore=1 RealMemory=8000"
        nodes.append(f"NodeName=n{number} {shape} {gres and f'Gres={gres}'}")
        for index, name in enumerate(types):
            cores = f"Cores={'0-3' if index < len(types) / 2 else '4-7'}" if on_sockets else ""
            devices.append(f"NodeName=n{number} Name=gpu Type={name} File={state}/gpu{index} {cores}\n")
    (state / "gres.conf").write_text("".join(devices))
    return "\n".join(nodes)


@contextlib.contextmanager
def slurm_cluster(
    directory: Path,
    nodes: int = 2,
    tracking: Tracking = "linuxproc",
    settings: str = "",
    *,
    gpus: Sequence[Sequence[str]] = (),
    constrain_devices: bool = False,
    expose: Sequence[str] = (),
) -> Iterator[Slurm]:
    """`gpus` lists the type of each GPU, for each node. They are device files with no driver.
    With `constrain_devices`, each belongs to one of two sockets, and a cgroup keeps other jobs from it.

    Each slurmd sees a cgroup of its own as the top, so that Slurm touches none of the host's.
    """
    with contextlib.ExitStack() as stack:
        cgroups = [stack.enter_context(child_cgroup()) for _ in range(len(gpus) or nodes)]
        network = stack.enter_context(Network(directory))
        yield Slurm(network, tracking, cgroups, settings, gpus, constrain_devices, expose)
