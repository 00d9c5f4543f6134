"""Which run a session belongs to. That is the session's own name, unless `run` has marked it otherwise."""

from __future__ import annotations

import contextlib
import os
from pathlib import Path

from raykeeper.archive.keys import cluster_name_from
from raykeeper.host.files import open_folder, open_regular
from raykeeper.raycompat.logs.layout import RUN_MARKER, SESSION_NAME

_LONGEST_MARKER = 100


def run_name_of(session: Path) -> str:
    with contextlib.suppress(OSError), contextlib.ExitStack() as opened:
        opened.callback(os.close, folder := open_folder(str(session)))
        opened.callback(os.close, marker := open_regular(RUN_MARKER, folder))
        name = os.read(marker, _LONGEST_MARKER).partition(b" ")[0].decode("latin-1")
        if SESSION_NAME.fullmatch(name):
            return name
    return cluster_name_from(session.name)


def mark(directory: Path, run: str, earlier_clusters: int) -> None:
    """Mark a session dir as the run's. In a temp dir, the mark waits there for `take_mark`."""
    (directory / RUN_MARKER).write_text(f"{run} {earlier_clusters}")


def take_mark(session: Path) -> bool:
    """Give a session the mark that waits in its temp dir, if it has none.

    A Ray that has not loaded the shim counts its jobs from 1, so only one such session can join a run.
    """
    try:
        if os.path.lexists(session / RUN_MARKER):
            return False
        os.rename(session.parent / RUN_MARKER, session / RUN_MARKER)
    except OSError:
        return False
    return True


def withdraw_mark(temp_dir: Path) -> bool:
    """Whether the mark was still waiting."""
    try:
        (temp_dir / RUN_MARKER).unlink()
    except OSError:
        return False
    return True
