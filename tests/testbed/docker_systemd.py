"""The host's systemd as PID 1 of a container, with none of the host's units.

The container, unlike a bare test machine, keeps systemd from the host's devices and kernel settings.
"""

from __future__ import annotations

import subprocess
from typing import Any

from tests.testbed.docker import Engine
from tests.testbed.waiting import wait_until

#: What the image needs from the host.
PROGRAMS = ["/lib/systemd/systemd", "systemctl", "systemd-analyze", "ln", "mount"]

_BOOT = """
for hierarchy in /sys/fs/cgroup /sys/fs/cgroup/*/; do mount -o remount,bind,rw "$hierarchy"; done
install -d /etc/systemd/system
for target in sysinit basic multi-user network-online remote-fs shutdown; do
    echo '[Unit]' > /etc/systemd/system/$target.target
done
exec /lib/systemd/systemd --unit=multi-user.target
"""


class SystemdHost:
    def __init__(self, engine: Engine, image: str, network: str) -> None:
        self._engine = engine
        self._container = engine.docker(
            *("run", "--detach", "--tty", "--user=0", f"--network={network}", "--env=container=docker"),
            *("--cgroupns=private", "--cap-add=SYS_ADMIN", "--tmpfs=/run", "--shm-size=200m"),
            *(image, "sh", "-c", _BOOT),
        ).stdout.strip()
        wait_until(
            lambda: self.run("systemctl", "is-active", "multi-user.target", check=False).returncode == 0,
            30,
            "systemd to boot",
        )

    def run(self, *argv: str, user: str = "root", **options: Any) -> subprocess.CompletedProcess[str]:
        """Takes the options of `Machine.run`."""
        return self._engine.docker(
            "exec", "--interactive", f"--user={user}", self._container, *argv, **options
        )

    def write(self, path: str, text: str, owner: str = "root", mode: str = "644") -> None:
        self.run("install", "-D", "-o", owner, "-m", mode, "/dev/stdin", path, stdin=text)

    def show(self, unit: str, name: str) -> str:
        return self.run("systemctl", "show", "--value", f"--property={name}", unit).stdout.strip()

    def remove(self) -> None:
        self._engine.docker("rm", "--force", self._container)
