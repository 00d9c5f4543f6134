"""What is installed for a Python, going by its files. Nothing is run, since it may be another user's."""

from __future__ import annotations

import contextlib
import glob
import json
import os
import re
from collections.abc import Iterable, Mapping
from pathlib import Path

_PACKAGE = re.compile(r"(.+?)-(\d[^-]*)(?:-py[\d.]+)?\.(?:dist|egg)-info")
_SITE = re.compile(r" (/.+?/(?:site|dist)-packages)/")
_VERSION = re.compile(r'(?:^version(?:_info)? ?= ?|#define PY_VERSION\s+")(\d+\.\d+\.\d+)', re.MULTILINE)
_SHARES_THE_SYSTEMS = re.compile(r"^include-system-site-packages ?= ?true", re.MULTILINE)
_CUDA_RUNTIME = re.compile(r"nvidia-cuda-runtime(?:-cu\d+)?")


class PythonInstall:
    """One interpreter, as it was called. `root` is where its process's `/` is seen from here."""

    def __init__(self, python: str, environ: Mapping[str, str], root: str = "") -> None:
        self._root, self._environ = root, environ
        self._prefix = os.path.dirname(os.path.dirname(python))
        self._config = self._text(f"{self._prefix}/pyvenv.cfg")
        real = Path(os.path.realpath(root + python))
        named = re.fullmatch(r"python(\d\.\d+t?)", real.name)
        self._series, self._base = named[1] if named else "3*", str(real.parent.parent).removeprefix(root)

    def version(self) -> str | None:
        header = self._text(f"{self._base}/include/python{self._series}/patchlevel.h")
        found = _VERSION.search(header) or _VERSION.search(self._config)
        return found[1] if found else None if "*" in self._series else self._series

    def packages(self, mapped: str = "") -> dict[str, str] | None:
        """By name. `mapped` is a process's list of mapped files, which shows where it really imports from."""
        found: dict[str, str] = {}
        for folder in dict.fromkeys((*self._path(), *_SITE.findall(mapped))):
            with contextlib.suppress(OSError):
                for match in filter(None, map(_PACKAGE.fullmatch, sorted(os.listdir(self._root + folder)))):
                    found.setdefault(re.sub(r"[-_.]+", "-", match[1]).lower(), match[2])
        return dict(sorted(found.items())) if found or self._config else None

    def cuda(self, packages: Mapping[str, str]) -> str | None:
        """That of the packages, or else of the toolkit."""
        for name in filter(_CUDA_RUNTIME.fullmatch, packages):
            return packages[name]
        home = self._environ.get("CUDA_HOME") or "/usr/local/cuda"
        with contextlib.suppress(ValueError, LookupError, TypeError):
            return str(json.loads(self._text(f"{home}/version.json"))["cuda"]["version"])
        return None

    def _path(self) -> Iterable[str]:
        """In the order that Python searches it."""
        yield from filter(os.path.isabs, self._environ.get("PYTHONPATH", "").split(os.pathsep))
        prefixes = [self._prefix] if self._config else []
        if not self._config or _SHARES_THE_SYSTEMS.search(self._config):
            if not self._environ.get("PYTHONNOUSERSITE"):
                prefixes.append(self._environ.get("PYTHONUSERBASE") or f"{self._environ.get('HOME')}/.local")
            prefixes += [f"{self._base}/local", self._base]
        for prefix in prefixes:
            for series in (self._series, "3"):
                pattern = f"{glob.escape(self._root + prefix)}/lib*/python{series}/*-packages"
                yield from (folder.removeprefix(self._root) for folder in sorted(glob.glob(pattern)))

    def _text(self, path: str) -> str:
        with contextlib.suppress(OSError):
            if (file := Path(self._root + path)).is_file():
                return file.read_text(errors="replace")
        return ""
