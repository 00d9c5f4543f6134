"""The private directory of one run: Ray's temp dir, the auth token and the shim."""

from __future__ import annotations

import contextlib
import os
import secrets
import shutil
import tempfile
from collections.abc import Collection, Mapping
from dataclasses import dataclass
from pathlib import Path

from raykeeper.errors import RaykeeperError, UsageError
from raykeeper.raycompat.environment import SHIM_SOURCE
from raykeeper.raycompat.layout import SELF_RECORDED_MARKER
from raykeeper.raycompat.lifecycle import MAX_TEMP_DIR_BYTES, temp_dir_in

_PREFIX = "rk-"
MAX_PARENT_BYTES = MAX_TEMP_DIR_BYTES - len(str(temp_dir_in(Path(f"/{_PREFIX}12345678"))))


@dataclass(frozen=True)
class Workspace:
    root: Path

    @property
    def temp_dir(self) -> Path:
        return temp_dir_in(self.root)

    @property
    def token_file(self) -> Path:
        return self.root / "token"

    @property
    def shim_dir(self) -> Path:
        return self.root / "shim"

    def remove(self, keep_logs_of: Collection[Path] = ()) -> None:
        """Remove everything but the logs of those session dirs, and the small files that name their nodes."""
        if not keep_logs_of:
            _remove(self.root)
            return
        kept = {session.name for session in keep_logs_of}
        doomed = [path for path in self.root.glob("*") if path != self.temp_dir]
        for path in self.temp_dir.glob("*"):
            if path.name in kept:
                doomed += [inner for inner in path.glob("*") if inner.name != "logs" and not inner.is_file()]
            else:
                doomed.append(path)
        for path in doomed:
            _remove(path)


def parents_to_try(requested: str | None, environ: Mapping[str, str]) -> list[str]:
    """Where the workspace may go, best first. Ray's sockets rule out a long path."""
    if requested is not None:
        parent = os.path.abspath(requested)
        if not _is_usable(parent):
            raise UsageError(
                f"--temp-dir {parent} cannot hold Ray's sockets: the path must be at most "
                f"{MAX_PARENT_BYTES} bytes long, with no colon. Use a shorter one, or a symlink to this one."
            )
        return [parent]
    wished = [environ.get("RAY_TMPDIR", ""), environ.get("TMPDIR", "")]
    return list(dict.fromkeys(filter(_is_usable, [*wished, "/tmp", "/var/tmp"])))


def create_workspace(requested: str | None, environ: Mapping[str, str]) -> Workspace:
    failures = []
    for parent in parents_to_try(requested, environ):
        try:
            if requested is not None:
                os.makedirs(parent, exist_ok=True)
            return _create_in(parent)
        except OSError as error:
            failures.append(f"{parent} ({error.strerror})")
    raise RaykeeperError(
        f"Could not make Ray's temp dir in {' or '.join(failures)}. "
        "Name a writable local directory with --temp-dir."
    )


def _is_usable(parent: str) -> bool:
    # A colon would split the shim's entry in PYTHONPATH.
    return os.path.isabs(parent) and len(os.fsencode(parent)) <= MAX_PARENT_BYTES and ":" not in parent


def _create_in(parent: str) -> Workspace:
    workspace = Workspace(Path(tempfile.mkdtemp(prefix=_PREFIX, dir=parent)))
    try:
        workspace.temp_dir.mkdir()
        (workspace.temp_dir / SELF_RECORDED_MARKER).touch()
        workspace.token_file.touch(0o600)
        workspace.token_file.write_text(secrets.token_hex(32))
        workspace.shim_dir.mkdir()
        shutil.copyfile(SHIM_SOURCE, workspace.shim_dir / "sitecustomize.py")
    except OSError:
        workspace.remove()
        raise
    return workspace


def _remove(path: Path) -> None:
    if path.is_symlink() or not path.is_dir():
        with contextlib.suppress(OSError):
            path.unlink()
        return
    shutil.rmtree(path, ignore_errors=True)
    # A runtime environment may hold read-only directories.
    for directory, names, _ in os.walk(path):
        for inner in (Path(directory), *(Path(directory, name) for name in names)):
            if not inner.is_symlink():
                with contextlib.suppress(OSError):
                    inner.chmod(0o700)
    shutil.rmtree(path, ignore_errors=True)
