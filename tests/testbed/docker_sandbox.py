"""What a Docker engine needs beyond a test machine to leave the host alone: cgroups, mounts and sysctls.

As a program, on a machine: `docker_sandbox CGROUP COMMAND...` confines itself and becomes the command.
"""

from __future__ import annotations

import contextlib
import ctypes
import os
import secrets
import subprocess
import sys
from collections.abc import Iterator
from pathlib import Path

_CLONE_NEWNS = 0x00020000
_CLONE_NEWCGROUP = 0x02000000

# No namespace covers these, and container engines write them.
_HOST_WIDE_SYSCTLS = [
    "vm/overcommit_memory",
    "vm/panic_on_oom",
    "kernel/panic",
    "kernel/panic_on_oops",
    "kernel/keys/root_maxkeys",
    "kernel/keys/root_maxbytes",
]
_WRITTEN_BY_DOCKER = ["/etc/docker", "/opt", "/var/lib"]

# It acts when its input closes, so also when the test is SIGKILLed. A cgroup is busy until it is empty.
_JANITOR = """
read -r _
for group; do
    for _ in $(seq 300); do
        [ -d "$group" ] || continue 2
        find "$group" -depth -type d -delete 2>/dev/null || sleep 0.1
    done
    exit 1
done
"""


@contextlib.contextmanager
def child_cgroup() -> Iterator[str]:
    """Make a cgroup below ours in each hierarchy, and yield its name. It must be empty by the end."""
    name = f"raykeeper-test-{secrets.token_hex(4)}"
    groups = [own / name for own in _own_cgroups().values()]
    janitor = subprocess.Popen(
        ["sh", "-c", _JANITOR, "janitor", *groups], stdin=subprocess.PIPE, start_new_session=True
    )
    try:
        for group in groups:
            group.mkdir()
            for setting in ("cpuset.cpus", "cpuset.mems"):  # in version 1, empty means that nothing may join
                if (group / setting).exists():
                    (group / setting).write_text((group.parent / setting).read_text())
        yield name
    finally:
        janitor.communicate()
    if janitor.returncode:
        raise RuntimeError(f"could not remove the cgroups called {name}")


def _own_cgroups() -> dict[Path, Path]:
    """This process's cgroup, by the mount point of each hierarchy."""
    memberships = [line.split(":", 2)[1:] for line in Path("/proc/self/cgroup").read_text().splitlines()]
    found = {}
    for line in Path("/proc/self/mountinfo").read_text().splitlines():
        fields = line.split()
        root, mount_point, kind, options = fields[3], Path(fields[4]), fields[-3], fields[-1].split(",")
        for controllers, path in memberships:
            if (kind, controllers) == ("cgroup2", "") or (
                kind == "cgroup" and controllers.split(",")[0] in options
            ):
                found[mount_point] = mount_point / Path(path).relative_to(root)
    return found


def _confine(cgroup: str) -> None:
    groups = {mount_point: own / cgroup for mount_point, own in _own_cgroups().items()}
    for group in groups.values():
        (group / "cgroup.procs").write_text(str(os.getpid()))
    libc = ctypes.CDLL(None, use_errno=True)
    if libc.unshare(_CLONE_NEWNS | _CLONE_NEWCGROUP):
        raise OSError(ctypes.get_errno(), "cannot make mount and cgroup namespaces")
    _mount("--make-rprivate", "/")
    for mount_point, group in groups.items():
        _mount("--bind", group, mount_point)
    for name in _HOST_WIDE_SYSCTLS:
        sysctl, mask = Path("/proc/sys", name), Path("/run/sysctl-masks", name)
        if sysctl.exists():
            mask.parent.mkdir(parents=True, exist_ok=True)
            mask.write_text(sysctl.read_text())
            _mount("--bind", mask, sysctl)
    # In memory, images go with the machine, and overlayfs works even if the host's disk is an overlay.
    for directory in filter(os.path.isdir, _WRITTEN_BY_DOCKER):
        _mount("-t", "tmpfs", "-o", "mode=755", "tmpfs", directory)
    _mount("--make-rshared", "/")


def _mount(*arguments: str | Path) -> None:
    subprocess.run(["mount", "--no-mtab", *arguments], check=True)


if __name__ == "__main__":
    _confine(sys.argv[1])
    os.execvp(sys.argv[2], sys.argv[2:])
