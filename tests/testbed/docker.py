"""A real Docker engine on a test machine, with a stand-in for Ray's image."""

from __future__ import annotations

import contextlib
import subprocess
import sys
from collections.abc import Iterable, Iterator
from pathlib import Path
from typing import Any

from tests.testbed import docker_sandbox
from tests.testbed.docker_image import IMAGE_SETTINGS, write_root_file_system
from tests.testbed.machines import Argument, Machine, Network
from tests.testbed.tools import require_root, require_tool

BASE_IMAGE = "ray-stand-in:local"

# Docker gives each container a default route. This takes it away before the container's command starts.
_RUNC_WITHOUT_DEFAULT_ROUTE = """#!/bin/bash
set -e
if [ "${{@: -2:1}}" = start ]; then
    pid=$({runc} "${{@:1:$#-2}}" state "${{@: -1}}" | sed -n 's/.*"pid": *\\([0-9]*\\).*/\\1/p')
    nsenter --target "$pid" --net sh -c '[ -z "$(ip route show default)" ] || ip route delete default'
fi
exec {runc} "$@"
"""


class Engine:
    """The client's side. `machine` is the Docker host, where published ports appear."""

    def __init__(self, machine: Machine) -> None:
        self.machine = machine

    def docker(self, *argv: Argument, **options: Any) -> subprocess.CompletedProcess[str]:
        """Takes the options of `Machine.run`."""
        return self.machine.run("docker", *argv, root=True, **options)

    def import_base_image(self, programs: Iterable[str] = ()) -> None:
        """Make `BASE_IMAGE`, with these programs of the host besides the usual ones."""
        tarball = self.machine.path("/tmp/base.tar")
        try:
            write_root_file_system(tarball, programs)
            changes = [f"--change={setting}" for setting in IMAGE_SETTINGS]
            self.docker("import", *changes, "/tmp/base.tar", BASE_IMAGE)
        finally:
            tarball.unlink(missing_ok=True)


@contextlib.contextmanager
def docker_engine(directory: Path) -> Iterator[Engine]:
    """Images, containers and volumes all vanish at the end."""
    dockerd, runc = require_tool("dockerd"), require_tool("runc")
    require_tool("docker")
    require_root()
    with docker_sandbox.child_cgroup() as cgroup, Network(directory) as network:
        machine = network.add("docker")
        wrapper = machine.path("/tmp/runtime/runc")
        wrapper.parent.mkdir()
        wrapper.write_text(_RUNC_WITHOUT_DEFAULT_ROUTE.format(runc=runc))
        wrapper.chmod(0o755)
        daemon = machine.spawn(
            *(sys.executable, "-I", docker_sandbox.__file__, cgroup, dockerd),
            "--iptables=false",
            "--ip-masq=false",
            "--ip-forward=false",
            "--bridge=none",
            "--dns=127.0.0.1",  # else it falls back on public servers
            "--default-address-pool=base=10.74.0.0/16,size=24",
            "--exec-opt=native.cgroupdriver=cgroupfs",
            # `container` keeps it from loading an AppArmor profile into the host's kernel.
            env={"PATH": f"/tmp/runtime:{network.env['PATH']}", "container": "test"},
            root=True,
        )
        daemon.wait_for_output("API listen on")
        yield Engine(machine)
