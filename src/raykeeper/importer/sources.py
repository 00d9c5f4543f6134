"""Finds the log directories in whatever a user hands to `import`."""

from __future__ import annotations

import os
import tempfile
from collections.abc import Callable, Iterator
from pathlib import Path

from raykeeper.archive.stores.permissions import explain_denial
from raykeeper.errors import RaykeeperError
from raykeeper.importer.history_server import in_bucket, in_copy, is_servers_session
from raykeeper.importer.origins import (
    POD_OUTPUT,
    ImportSource,
    dump_origin,
    is_node_dump,
    is_pod_folder,
    pod_origin,
)
from raykeeper.importer.unpack import SUFFIXES, UnpackLimit, unpack
from raykeeper.raycompat.logs.layout import LOGS, is_session_name, looks_like_log_dir

MAX_NESTING = 3


def find_sources(path: Path | str, complain: Callable[[str], None]) -> Iterator[ImportSource]:
    """The path itself may be a link, such as session_latest. No link below it is followed."""
    real = Path(os.path.realpath(path))
    if "://" in str(path):
        yield from in_bucket(str(path), complain)
    elif real.is_dir():
        yield from _in_tree(real, str(path), complain, 0, None)
    elif real.is_file() and looks_like_log_dir([real.name]):
        complain(f"{path} is a single log. Import the directory that holds it.")
    elif real.is_file():
        yield from _in_file(real, str(path), complain, 0, None)
    else:
        complain(f"{path} is not a directory or a file. Give a Ray temp dir, session dir, logs/, tar or zip.")


def _in_file(
    path: Path, shown_as: str, complain: Callable[[str], None], nesting: int, allowance: UnpackLimit | None
) -> Iterator[ImportSource]:
    allowance = allowance or UnpackLimit(path)
    if nesting >= MAX_NESTING:
        complain(f"{shown_as} is packed more than {MAX_NESTING} deep. Unpack it and import the directory.")
        return
    with tempfile.TemporaryDirectory(prefix="raykeeper-import-") as scratch:
        target = Path(os.path.realpath(scratch), "unpacked")
        target.mkdir()
        try:
            for problem in unpack(path, target, shown_as, allowance):
                complain(problem)
        except RaykeeperError as error:
            complain(str(error))
            return
        if is_node_dump(path.name) and not (target / LOGS).is_dir():
            complain(f"{shown_as} holds no logs. Ray's dump looks only in /tmp/ray/session_latest.")
        yield from _in_tree(target, shown_as, complain, nesting + 1, allowance)


def _names_beside(folder: Path) -> list[str]:
    try:
        return os.listdir(folder.parent)
    except OSError:
        return []


def _holds_sessions(folder: Path) -> bool:
    """A log that was copied beside them does not make a tree of nodes into one log directory."""
    return any(is_session_name(name) for _, folders, _ in os.walk(folder) for name in folders)


def _in_tree(
    root: Path, shown_as: str, complain: Callable[[str], None], nesting: int, allowance: UnpackLimit | None
) -> Iterator[ImportSource]:
    def unreadable(error: OSError) -> None:
        if isinstance(error, PermissionError):
            complain(explain_denial("read", Path(error.filename), option=None))
        else:
            complain(f"Cannot read {error.filename}: {error.strerror}.")

    for name, folders, files in os.walk(root, onerror=unreadable):
        folder = Path(name)
        shown = os.path.normpath(os.path.join(shown_as, folder.relative_to(root)))
        folders.sort()
        named = Path(os.path.abspath(shown))  # With the names of the tar files that it came through.
        if is_session_name(folder.name) and is_servers_session(folder, folders):
            folders.clear()
            yield from in_copy(folder, shown, complain)
        elif is_session_name(folder.name) and LOGS in folders:
            folders[:] = [LOGS]
        elif is_pod_folder(named.name, files) and looks_like_log_dir(files):
            folders.clear()
            yield ImportSource(folder, shown, pod_origin(named, _names_beside(folder)))
        elif is_pod_folder(named.name, files) and len(files) == 1 and not folders:
            complain(
                f"{shown} holds only {POD_OUTPUT}: the download broke off there. Read that file as it is."
            )
        elif (folder.name == LOGS and is_session_name(folder.parent.name)) or (
            looks_like_log_dir(files) and not _holds_sessions(folder)
        ):
            folders.clear()
            yield ImportSource(folder, shown, dump_origin(named))
        else:
            for file in sorted(files):
                packed = folder / file
                if file.endswith(SUFFIXES) and packed.is_file() and not packed.is_symlink():
                    yield from _in_file(packed, os.path.join(shown, file), complain, nesting, allowance)
