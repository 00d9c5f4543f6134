"""Lends `collect --trim-local` the proofs and the careful removal of `clean`."""

from __future__ import annotations

import contextlib
import os
from collections.abc import Sequence
from pathlib import Path

from raykeeper.cli.clean import supervised_nodes
from raykeeper.doctor.leftovers import places, removal, usage
from raykeeper.doctor.leftovers.records import Directory, State, Survey
from raykeeper.doctor.leftovers.sightings import Place
from raykeeper.doctor.leftovers.survey import survey
from raykeeper.raycompat.layout import LOGS

_SIDECAR = "A Ray that cannot be seen from here has worked in the same temp dir, so nothing there is proven."


class HostProofs:
    def __init__(self) -> None:
        self._ended: dict[Path, Place] = {}
        self._out_of_sight: set[Path] = set()  # Temp dirs.

    def doubts(self, sessions: Sequence[Path]) -> dict[Path, str | None]:
        if not sessions:
            return {}
        found = survey({session.parent for session in sessions}, supervised=supervised_nodes(), patience=0.1)
        self._out_of_sight |= {one.place.path.parent for one in found.directories if _is_used_unseen(one)}
        return {session: self._doubt(session, found) for session in sessions}

    def remove(self, session: Path) -> None:
        place = self._ended.pop(session)
        removal.remove_directory(place)
        removal.remove_links_into(place)

    def _doubt(self, session: Path, found: Survey) -> str | None:
        self._ended.pop(session, None)
        path = Path(os.path.realpath(session.parent), session.name)
        directory = next((one for one in found.directories if one.place.path == path), None)
        if directory is None:
            return "It is not a plain session dir of Ray's. `raykeeper clean` may know more."
        if directory.state is not State.ABANDONED:
            return directory.reason
        if path.parent in self._out_of_sight:
            return _SIDECAR
        if orphan := next((one for one in found.orphans if one.session == path), None):
            return f"Process {orphan.process.pid} is left of it. `raykeeper clean` ends that."
        try:
            if name := _log_being_written(directory.place):
                return f"Something has {name} open for writing."
        except OSError as error:
            return f"It could not be examined: {error.strerror}."
        self._ended[session] = directory.place
        return None


def _is_used_unseen(directory: Directory) -> bool:
    if directory.state is State.UNKNOWN:
        with contextlib.suppress(OSError), places.reopened(directory.place) as folder:
            return usage.is_held(folder)
    return False


def _log_being_written(session: Place) -> str | None:
    """A driver or a worker in another container can outlive its raylet."""
    with places.reopened(session) as folder:
        for _, _, names, parent in os.fwalk(LOGS, dir_fd=folder):
            for name in names:
                if usage.is_being_written(name, parent):
                    return name
    return None
