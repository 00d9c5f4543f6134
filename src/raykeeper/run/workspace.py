"""The private directory of one run: Ray's temp dir, the auth token, and the shim's socket and wrapper."""

from __future__ import annotations

import contextlib
import os
import secrets
import stat
import tempfile
from collections.abc import Callable, Collection, Iterable, Mapping
from dataclasses import dataclass
from functools import partial
from pathlib import Path

from raykeeper.cleanup import inventory, places, removal
from raykeeper.cleanup.inventory import KeptFile
from raykeeper.cleanup.places import PinnedPath
from raykeeper.cleanup.sessions import SessionRemains, remove_private_dir, remove_session
from raykeeper.errors import RaykeeperError, UsageError, error_text
from raykeeper.host.filesystems import is_networked
from raykeeper.host.owner import PRIVATE_PREFIX, mark_as_ours
from raykeeper.host.ports import socket_files
from raykeeper.host.processes import observe
from raykeeper.raycompat.logs.layout import SELF_RECORDED_MARKER
from raykeeper.raycompat.process.environment import (
    private_environment,
    ray_wrapper,
    usage_stats_enabled_in_config,
)
from raykeeper.raycompat.process.lifecycle import (
    MAX_TEMP_DIR_BYTES,
    session_dirs,
    stray_directories,
    temp_dir_in,
)

_NODE_FILE, _ADOPTED, _ADOPTED_SESSION = "node", "adopted-pymp-", "adopted-session_"
_UNPROVEN = "They were not compared with the archive."
MAX_PARENT_BYTES = MAX_TEMP_DIR_BYTES - len(str(temp_dir_in(Path(f"/{PRIVATE_PREFIX}12345678"))))


@dataclass(frozen=True)
class Workspace:
    """The private directory of one run on one host."""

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

    @property
    def socket(self) -> Path:
        return self.shim_dir / "socket"

    @property
    def is_in_use(self) -> bool:
        """False once `remove` has been called, even if it kept some logs."""
        return self.shim_dir.exists()

    def environment(self, environ: Mapping[str, str]) -> dict[str, str]:
        """`environ`, changed so that a Ray which starts in it works here and keeps to itself."""
        usage_stats = usage_stats_enabled_in_config(environ)
        return private_environment(
            environ, root=self.root, token_file=self.token_file, usage_stats=usage_stats
        )

    def set_token(self, token: str = "") -> str:
        """By default a new one."""
        token = token or secrets.token_hex(32)
        self.token_file.unlink(missing_ok=True)  # It may be a link to the user's.
        self.token_file.touch(0o600)
        self.token_file.write_text(token, errors="surrogateescape")
        return token

    def share_token(self, path: Path) -> None:
        """By a link, since a script may write a token of its own there before it starts Ray."""
        self.token_file.unlink()
        self.token_file.symlink_to(path)

    def restore(self, token: str) -> None:
        """Put our files back, after the command has cleared what it takes for Ray's scratch directory."""
        self.root.mkdir(0o700, exist_ok=True)
        status = self.root.lstat()
        if status.st_uid != os.geteuid() or not stat.S_ISDIR(status.st_mode):
            raise PermissionError(f"{self.root} is now someone else's")
        self.root.chmod(0o700)
        _write_own_files(self, token, front=os.getppid())

    def adopt(self, directories: Collection[Path]) -> None:
        """Have `remove` take these session or socket dirs too, in whichever process it is called."""
        for directory in directories:
            with contextlib.suppress(OSError):
                (self.root / f"adopted-{directory.name}").symlink_to(directory)

    def adopt_socket_dirs(self, pids: Iterable[int]) -> None:
        """Adopt those that these processes of Ray's have made outside its temp dir."""
        self.adopt(stray_directories(socket_files(pids)))

    def sessions_elsewhere(self) -> list[Path]:
        """Those for which the command chose a temp dir of its own."""
        return sorted(link.readlink() for link in self.root.glob(f"{_ADOPTED_SESSION}*"))

    def remove(self, prove: Callable[[Path], str | None] = lambda session: _UNPROVEN) -> list[SessionRemains]:
        """Remove our own files, Ray's scratch, and the logs of each session for which `prove` gives None.

        Otherwise it gives the reason to keep them. The result is what stays.
        """
        for link in self.root.glob(f"{_ADOPTED}*"):
            with contextlib.suppress(OSError):
                removal.remove(inventory.of_sockets_dir(places.find(link.readlink())), [])
        with contextlib.suppress(OSError):
            self.token_file.unlink()  # Whatever goes wrong below.
        remove_logs = partial(remove_session, prove=lambda found: prove(found.place.path))
        sessions = (*session_dirs(self.temp_dir), *self.sessions_elsewhere())
        remains = [_attempt(remove_logs, session) for session in sessions]
        return [rest for rest in (*remains, _attempt(remove_private_dir, self.root)) if rest.everything]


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


def create_workspace(requested: str | None, environ: Mapping[str, str], token: str = "") -> Workspace:
    failures = []
    # Sockets and busy logs do badly on NFS and its kin.
    for parent in sorted(parents_to_try(requested, environ), key=is_networked):
        try:
            if requested is not None:
                os.makedirs(parent, exist_ok=True)
            return _furnish(Path(tempfile.mkdtemp(prefix=PRIVATE_PREFIX, dir=parent)), token)
        except OSError as error:
            failures.append(f"{parent} ({error.strerror})")
    raise RaykeeperError(
        f"Could not make Ray's temp dir in {' or '.join(failures)}. "
        "Name a writable local directory with --temp-dir."
    )


def workspace_like(leaders: Path, node: str, requested: str | None, token: str) -> Workspace:
    """A worker's workspace. It has the leader's path if it can, since older Ray puts it there regardless."""
    with contextlib.suppress(OSError):
        try:
            leaders.mkdir(0o700)
            (leaders / _NODE_FILE).write_text(node)
        except FileExistsError:
            status = leaders.lstat()
            is_private = (status.st_uid, status.st_mode) == (os.geteuid(), stat.S_IFDIR | 0o700)
            # Either this node's earlier life left it, or the nodes share the directory.
            if not is_private or (leaders / _NODE_FILE).read_text() != node:
                raise
        return _furnish(leaders, token)
    return create_workspace(requested, os.environ, token)


def _is_usable(parent: str) -> bool:
    # A colon would split the wrapper's entry in PATH.
    return os.path.isabs(parent) and len(os.fsencode(parent)) <= MAX_PARENT_BYTES and ":" not in parent


def _furnish(root: Path, token: str) -> Workspace:
    workspace = Workspace(root)
    try:
        _write_own_files(workspace, token, front=os.getpid())
    except OSError:
        workspace.remove()
        raise
    return workspace


def _write_own_files(workspace: Workspace, token: str, front: int) -> None:
    # A keeper that takes the directory over blocks signals, so `clean` must send its own to this process.
    mark_as_ours(workspace.root, front=observe(front))
    workspace.temp_dir.mkdir(exist_ok=True)
    (workspace.temp_dir / SELF_RECORDED_MARKER).touch()
    workspace.set_token(token)
    workspace.shim_dir.mkdir(exist_ok=True)
    (workspace.shim_dir / "ray").write_bytes(os.fsencode(ray_wrapper()))
    (workspace.shim_dir / "ray").chmod(0o700)


def _attempt(remove: Callable[[PinnedPath], SessionRemains], path: Path) -> SessionRemains:
    try:
        return remove(places.find(path))
    except FileNotFoundError:
        return SessionRemains()
    except OSError as error:
        return SessionRemains((KeptFile(path, f"Not all of it could be removed. {error_text(error)}"),))
