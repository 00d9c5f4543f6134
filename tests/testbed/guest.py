"""Debian's kernel under qemu, with Yama's `ptrace_scope` at 1. It has no network, and sees our files."""

from __future__ import annotations

import shlex
import shutil
import subprocess
from pathlib import Path

from tests.testbed.tools import PROJECT, Unavailable, require_tool

_KERNEL = PROJECT / ".tools/kernel"
# In the order of their dependencies. Which of them a kernel has built in varies.
_MODULES = (
    *("virtio_ring", "virtio", "virtio_pci_legacy_dev", "virtio_pci_modern_dev", "virtio_pci"),
    *("netfs", "fscache", "9pnet", "9pnet_virtio", "9p"),
)
_INIT = """#!/busybox sh
for module in {modules}; do /busybox insmod /$module; done
/busybox mkdir /host
/busybox mount -t 9p -o trans=virtio,version=9p2000.L,ro,cache=loose,msize=512000 host /host
/busybox mount -t proc proc /host/proc
/busybox mount -t devtmpfs dev /host/dev
/busybox mount -t tmpfs tmp /host/tmp
echo 1 > /host/proc/sys/kernel/yama/ptrace_scope
/busybox chroot /host /bin/sh -c {script}
/busybox poweroff -f
"""


def run_in_guest(scratch: Path, *argv: str, timeout: float = 280) -> str:
    """Run a command as the guest's root, in the project's folder, and give all that the console showed."""
    qemu, cpio, busybox = map(require_tool, ("qemu-system-x86_64", "cpio", "busybox"))
    if (kernel := next(_KERNEL.glob("boot/vmlinuz-*"), None)) is None:
        raise Unavailable("Debian's kernel is missing; `make test-long` fetches it")
    (root := scratch / "initrd").mkdir()
    modules = [file for name in _MODULES for file in _KERNEL.rglob(f"{name}.ko*")]
    for file in (Path(busybox), *modules):
        shutil.copy(file, root)
    script = shlex.quote(f"cd {shlex.quote(str(PROJECT))} && {shlex.join(argv)}")
    (root / "init").write_text(_INIT.format(modules=" ".join(file.name for file in modules), script=script))
    (root / "init").chmod(0o755)
    names = "\n".join(file.name for file in root.iterdir()).encode()
    packed = subprocess.run(
        [cpio, "-o", "-H", "newc"], input=names, cwd=root, capture_output=True, check=True
    )
    (initrd := scratch / "initrd.cpio").write_bytes(packed.stdout)
    command = [
        *(qemu, "-m", "1024", "-cpu", "max", "-nic", "none", "-nographic", "-no-reboot"),
        *("-kernel", str(kernel), "-initrd", str(initrd), "-append", "console=ttyS0 quiet panic=-1"),
        *("-virtfs", "local,path=/,mount_tag=host,security_model=none,readonly=on,multidevs=remap"),
    ]
    done = subprocess.run(command, stdin=subprocess.DEVNULL, capture_output=True, timeout=timeout)
    return (done.stdout + done.stderr).decode(errors="replace")
