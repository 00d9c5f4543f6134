"""A stand-in for `rayproject/ray`, made from this host's Python and Ray, since tests have no registry.

Like the real one it has the user `ray`, who owns a Python environment in /home/ray/anaconda3 with Ray and
pip but without raykeeper. Its pip installs from a folder of wheels.
"""

from __future__ import annotations

import io
import os
import re
import subprocess
import sys
import sysconfig
import tarfile
from collections.abc import Iterable, Iterator
from importlib import metadata
from pathlib import Path

from packaging.requirements import Requirement

from tests.testbed.tools import PROJECT, Unavailable, require_tool

UID, GID = 1000, 100
HOME = Path("/home/ray")
ENVIRONMENT = HOME / "anaconda3"
IMAGE_SETTINGS = [
    f"USER {UID}",
    f"WORKDIR {HOME}",
    f"ENV HOME={HOME} LANG=C.UTF-8 PATH={ENVIRONMENT}/bin:/usr/bin:/bin",
    "ENV PIP_NO_INDEX=1 PIP_FIND_LINKS=/wheels",
]

_WHEELS = PROJECT / ".tools" / "wheels"
_PROGRAMS = ["sh", "bash", "cat", "env", "install", "rm", "uname"]
_SCRIPT = "#!{python}\nimport sys\nfrom {module} import main\nsys.exit(main())\n"


def write_root_file_system(tarball: Path, programs: Iterable[str] = ()) -> None:
    if not _WHEELS.is_dir():
        raise Unavailable(f"{_WHEELS} is missing; `make test-system` fills it")
    with tarfile.open(tarball, "w", format=tarfile.GNU_FORMAT, copybufsize=2**20) as tar:
        image = _Image(tar)
        image.add_directory(Path("/tmp"), 0o1777)
        image.write(Path("/etc/passwd"), f"root:x:0:0::/root:/bin/sh\nray:x:{UID}:{GID}::{HOME}:/bin/bash\n")
        image.write(Path("/etc/group"), f"root:x:0:\nusers:x:{GID}:\n")
        for program in [*_PROGRAMS, *programs]:
            image.mirror(Path(require_tool(program)))
        image.mirror(Path("/bin/sh"))
        for wheel in _WHEELS.iterdir():
            image.copy(wheel, Path("/wheels", wheel.name))
        _add_python(image)
        image.add_libraries()


def _add_python(image: _Image) -> None:
    interpreter = Path(sys.executable).resolve()
    image.mirror(interpreter)
    for folder, subfolders, names in os.walk(sysconfig.get_path("stdlib")):
        subfolders[:] = [name for name in subfolders if not re.match("site-packages|test$|config-", name)]
        for file in (Path(folder, name) for name in names if ".opt-" not in name):
            if file.exists():
                image.mirror(file)

    python = ENVIRONMENT / "bin" / "python"
    image.link(python, interpreter)
    image.write(ENVIRONMENT / "pyvenv.cfg", f"home = {interpreter.parent}\n")
    image.write(python.with_name("ray"), _SCRIPT.format(python=python, module="ray.scripts.scripts"), 0o755)
    packages = ENVIRONMENT / "lib" / f"python{sysconfig.get_python_version()}" / "site-packages"
    for distribution in _with_dependencies("ray[default]", "pip"):
        for file in distribution.files:
            if ".." not in file.parts and (source := Path(file.locate())).exists():
                image.copy(source, packages / file)


def _with_dependencies(*requirements: str) -> Iterator[metadata.Distribution]:
    pending, seen = [Requirement(text) for text in requirements], set()
    while pending:
        wanted = pending.pop()
        if (key := (wanted.name, *sorted(wanted.extras))) not in seen:
            seen.add(key)
            yield (distribution := metadata.distribution(wanted.name))
            for need in map(Requirement, distribution.requires or ()):
                if not need.marker or any(need.marker.evaluate({"extra": e}) for e in wanted.extras or [""]):
                    pending.append(need)


class _Image:
    """Adds each path once, after its parents. All is readable, so that a Python under /root works."""

    def __init__(self, tar: tarfile.TarFile) -> None:
        self._tar = tar
        self._present = {Path("/")}
        self._binaries: list[Path] = []

    def add_directory(self, path: Path, mode: int = 0o755) -> None:
        self._add(path, None, type=tarfile.DIRTYPE, mode=mode)

    def link(self, path: Path, target: Path) -> None:
        self._add(path, None, type=tarfile.SYMTYPE, linkname=str(target))

    def write(self, path: Path, text: str, mode: int = 0o644) -> None:
        self._add(path, io.BytesIO(text.encode()), size=len(text.encode()), mode=mode)

    def copy(self, source: Path, path: Path) -> None:
        status = source.stat()
        with source.open("rb") as content:
            if content.read(4) == b"\x7fELF":
                self._binaries.append(source)
            content.seek(0)
            mode = 0o755 if status.st_mode & 0o100 else 0o644
            # With its time, or Python would distrust its bytecode.
            self._add(path, content, size=status.st_size, mode=mode, mtime=int(status.st_mtime))

    def mirror(self, path: Path) -> None:
        """Copy a file of the host to the same place, with the links that lead to it."""
        for step in [*reversed(path.parents), path]:
            if step.is_symlink():
                self.link(step.parent.resolve() / step.name, step.resolve())
        self.copy(path, path.resolve())

    def add_libraries(self) -> None:
        listing = subprocess.run(["ldd", *self._binaries], capture_output=True, text=True).stdout
        for library in set(re.findall(r"(/\S+) \(0x", listing)):
            if "site-packages" not in library:  # those came with their wheels
                self.mirror(Path(library))

    def _add(self, path: Path, content: io.BufferedIOBase | None, **attributes: object) -> None:
        if path in self._present:
            return
        self.add_directory(path.parent)
        self._present.add(path)
        entry = tarfile.TarInfo(str(path).lstrip("/"))
        if path.is_relative_to(HOME):
            entry.uid, entry.gid = UID, GID
        for name, value in attributes.items():
            setattr(entry, name, value)
        self._tar.addfile(entry, content)
