"""Removes what was examined and nothing else: no link is followed and no mount is entered."""

from __future__ import annotations

import contextlib
import errno
import os
import stat
from collections.abc import Iterable
from pathlib import Path

from raykeeper.doctor.leftovers import places
from raykeeper.doctor.leftovers.sightings import Place
from raykeeper.host.owner import OWNER_FILE
from raykeeper.raycompat.layout import SOCKETS, SPILLED_PREFIX

_DEEPEST = 200


def remove_file(place: Place) -> None:
    with places.opened(place.path.parent) as parent:
        places.require_same(place, places.place_of(place.path, parent))
        os.unlink(place.path.name, dir_fd=parent)


def remove_directory(place: Place) -> None:
    """Removes all that it may, then raises the first `OSError`."""
    with places.reopened(place) as folder:
        # The owner's record goes last, so that what is left can still be proven abandoned.
        _remove_each([name for name in os.listdir(folder) if name != OWNER_FILE], folder, place.path)
        _remove_each([OWNER_FILE], folder, place.path)
    with places.opened(place.path.parent) as parent:
        os.rmdir(place.path.name, dir_fd=parent)


def remove_links_into(session: Place) -> None:
    """Ray keeps some beside its sessions, such as `session_latest`."""
    with places.opened(session.path.parent) as parent:
        for name in os.listdir(parent):
            with contextlib.suppress(OSError):
                target = session.path.parent / os.readlink(name, dir_fd=parent)
                is_ours = os.lstat(name, dir_fd=parent).st_uid == session.uid
                if is_ours and Path(os.path.realpath(target)).is_relative_to(session.path):
                    os.unlink(name, dir_fd=parent)


def remove_sockets_and_spilled_objects(session: Place) -> None:
    with places.reopened(session) as folder:
        names = [name for name in os.listdir(folder) if name == SOCKETS or name.startswith(SPILLED_PREFIX)]
        _remove_each(names, folder, session.path)


def _remove_each(names: Iterable[str], folder: int, path: Path) -> None:
    first: OSError | None = None
    for name in names:
        try:
            _remove(path / name, folder)
        except FileNotFoundError:
            pass
        except OSError as error:
            is_named = os.path.isabs(str(error.filename))
            first = first or (error if is_named else OSError(error.errno, error.strerror, str(path / name)))
    if first:
        raise first


def _remove(path: Path, parent: int) -> None:
    handle = os.open(path.name, os.O_PATH | os.O_NOFOLLOW, dir_fd=parent)
    try:
        status = os.fstat(handle)
        # Ray's directories are open to all, so the kernel would let us remove anyone's files.
        if status.st_uid != os.geteuid() and not stat.S_ISLNK(status.st_mode):
            raise OSError(errno.EPERM, "it is another user's")
        if not stat.S_ISDIR(status.st_mode):
            os.unlink(path.name, dir_fd=parent)
            return
        if places.mount_of(handle) != places.mount_of(parent):
            raise OSError(errno.EBUSY, "something is mounted there")
        if len(path.parts) > _DEEPEST:
            raise OSError(errno.ELOOP, "it is nested too deeply")
        if status.st_mode & stat.S_IRWXU != stat.S_IRWXU:
            os.chmod(f"/proc/self/fd/{handle}", stat.S_IRWXU)  # A runtime environment may be read-only.
        with places.opened(".", handle) as folder:
            _remove_each(os.listdir(folder), folder, path)
        os.rmdir(path.name, dir_fd=parent)
    finally:
        os.close(handle)
