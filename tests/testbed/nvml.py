"""GPUs that are files, behind a stand-in for NVIDIA's library that the real binding loads."""

from __future__ import annotations

import subprocess
from pathlib import Path

from tests.testbed.tools import require_tool

TOTAL = 80 << 30


class StandInGpus:
    """`environ` makes a process see them. Any user may add to `gpuN.procs` and `xids` in `folder`."""

    def __init__(self, folder: Path, count: int = 2) -> None:
        folder.mkdir()
        folder.chmod(0o777)
        self.folder = folder
        self.environ = {"LD_LIBRARY_PATH": str(folder), "NVML_STAND_IN": str(folder)}
        source, library = Path(__file__).with_suffix(".c"), folder / "libnvidia-ml.so.1"
        subprocess.run([require_tool("gcc"), "-shared", "-fPIC", "-o", library, source], check=True)
        for index in range(count):
            self.set(index)

    def set(self, index, *, use=0, used=0, reasons=0, errors=0, is_lost=False, hangs=False) -> None:
        draft = self.folder / "draft"
        draft.write_text(f"{use} {used} {TOTAL} {reasons} {errors} {int(is_lost)} {int(hangs)}")
        draft.replace(self.folder / f"gpu{index}")

    def hold(self, index: int, *holders: tuple[int, int]) -> None:
        (self.folder / f"gpu{index}.procs").write_text("".join(f"{pid} {size}\n" for pid, size in holders))

    def raise_xid(self, index: int, xid: int) -> None:
        with (self.folder / "xids").open("a") as events:
            events.write(f"{index} {xid}\n")
