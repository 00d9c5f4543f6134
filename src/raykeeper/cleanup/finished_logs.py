"""Removes dead processes' logs from a live session, each after it has been compared with the archive."""

from __future__ import annotations

import contextlib
import math
import os
from collections.abc import Callable, Iterator, Sequence
from itertools import chain, count
from typing import NamedTuple

from raykeeper.archive.erasure import equal_up_to
from raykeeper.archive.generations import Generation
from raykeeper.archive.keys import is_successor, parse_segment_key, time_of_id
from raykeeper.archive.reader import ArchiveReader
from raykeeper.archive.records import FILE_CHANNEL, unescape_path
from raykeeper.archive.stores.protocol import Store
from raykeeper.cleanup.proof import find_refusal
from raykeeper.collect.logs.recorder import DirectoryRecorder
from raykeeper.errors import DamageError
from raykeeper.host.files import (
    in_folder,
    inode_identity,
    may_change_size,
    open_folder,
    open_regular,
    walk_files,
)
from raykeeper.raycompat.logs.layout import is_of_a_process, rotated_path

_DIFFERS = "could not be matched with its copy in the archive"
_REOPENED = "has been opened for writing again"
_UNSEEN = "may still be written to: only its owner can tell, and not on NFS"


class Stint(NamedTuple):
    """The writers from one handover to the next, and when that was."""

    writers: tuple[str, ...]
    ended: float


def stints_of(writers: Sequence[str]) -> list[Stint]:
    """Those that have ended, oldest first."""
    stints, own = [], list[str]()
    for writer in sorted(writers):
        if is_successor(writer) and own:
            stints.append(Stint(tuple(own), time_of_id(writer)))
            own = []
        own.append(writer)
    return stints


class FinishedLogs:
    """Goes through one session's past a stint at a time, so that its memory follows what is active.

    `complain` hears of each file that stays, and why.
    """

    def __init__(
        self, store: Store, recorder: DirectoryRecorder, complain: Callable[[str, str], None]
    ) -> None:
        self._store, self._recorder, self._complain = store, recorder, complain
        self._root = recorder.planner.tree.root
        self._done = ""  # The last writer that was gone through.
        self._verified: dict[str, int] = {}  # By inode, how far each file that went on was found equal.

    def trim(self, before: float, most: float, is_stopped: Callable[[], bool] = lambda: False) -> None:
        """Remove what had finished by then, and more until the processes' logs take at most so many bytes."""
        store, run, site = self._store, self._recorder.run, self._recorder.site
        keys = (parse_segment_key(run, entry.key) for entry in store.entries(f"{run.segments}/{site}"))
        stints = stints_of(list({key.writer for key in keys if key and key.writer > self._done}))
        if not stints or find_refusal(store, run, self._root.parent):
            return
        size = sum(status.st_blocks * 512 for path, status in walk_files(self._root) if is_of_a_process(path))
        for stint in stints:
            if is_stopped() or (stint.ended >= before and size <= most):
                return
            size -= self._trim(stint, math.inf if stint.ended < before else size - most)
            if self._done != stint.writers[-1]:
                return

    def _trim(self, stint: Stint, wanted: float) -> int:
        """Free about so many bytes, and say how many."""
        run, site = self._recorder.run, self._recorder.site
        reader = ArchiveReader(self._store, run, [site], choose=lambda _: stint.writers)
        is_first = reader.writers[:1] == list(stint.writers[:1])
        copies = [
            copy
            for (channel, _), found in reader.generations.items()
            for copy in found
            if channel == FILE_CHANNEL and is_of_a_process(copy.latest.path) and not copy.latest.gone
        ]
        verified, freed = dict[str, int](), 0
        with in_folder(self._root) as root:
            places = {copy.latest.id: _place_of(root, copy) for copy in copies}
            chosen, taken = list[tuple[Generation, str]](), 0
            for copy in sorted(copies, key=lambda copy: copy.age_order):
                if place := places.pop(copy.latest.id):
                    chosen.append((copy, place.path))
                    taken += place.size if self._recorder.has_forgotten(place.path) else 0
                if taken >= wanted:
                    break
            # In the archive's order, since small files share a frame.
            chosen.sort(key=lambda pair: [(one.segment.key, one.piece.frame) for one in pair[0].extents[:1]])
            for copy, path in chosen:
                start = max(copy.dropped, self._verified.get(copy.latest.inode, copy.expired * is_first))
                if start >= copy.expired:
                    with contextlib.suppress(FileNotFoundError):
                        freed += self._examine(root, path, reader, copy, start, verified)
        if any(places.values()) and freed < taken:  # Some had to stay, so those after them have their turn.
            return freed + self._trim(stint, math.inf)
        if not any(places.values()):  # Otherwise the rest of it waits for the next time.
            self._done, self._verified = stint.writers[-1], verified
        return freed

    def _examine(
        self,
        root: int,
        path: str,
        reader: ArchiveReader,
        copy: Generation,
        start: int,
        verified: dict[str, int],
    ) -> int:
        with _opened(root, path) as (folder, descriptor):
            if (inode := inode_identity(descriptor)) not in copy.inodes:
                return 0
            if not _is_equal(reader, copy, descriptor, start):
                self._complain(path, _DIFFERS)
                return 0
            verified[inode] = copy.size
            if not self._recorder.has_forgotten(path):
                return 0
            if (may_change := may_change_size(descriptor, copy.size)) is not False:
                if os.fstat(descriptor).st_size == copy.size:  # Otherwise a later stint has more of it.
                    self._complain(path, _REOPENED if may_change else _UNSEEN)
                return 0
            size = os.fstat(descriptor).st_blocks * 512
            os.unlink(os.path.basename(path), dir_fd=folder)
            del verified[inode]
            return size


class _Place(NamedTuple):
    path: str
    size: int  # On the disk.


def _place_of(root: int, copy: Generation) -> _Place | None:
    """Ray may have rotated the file since, or moved it to old/."""
    record = copy.latest
    path, name = unescape_path(record.path), unescape_path(record.name)
    for number, place in enumerate(
        chain((path, f"old/{path}"), (rotated_path(name, rank) for rank in count(record.rank + 1)))
    ):
        try:
            with _opened(root, place) as (_, descriptor):
                if inode_identity(descriptor) in copy.inodes:
                    return _Place(place, os.fstat(descriptor).st_blocks * 512)
        except OSError:
            if number > 1:
                break
    return None


@contextlib.contextmanager
def _opened(root: int, path: str) -> Iterator[tuple[int, int]]:
    """The descriptors of a file's folder and of itself. No link is followed."""
    *folders, name = path.split("/")
    with contextlib.ExitStack() as stack:
        folder = root
        for inner in folders:
            stack.callback(os.close, folder := open_folder(inner, folder))
        stack.callback(os.close, descriptor := open_regular(name, folder))
        yield folder, descriptor


def _is_equal(reader: ArchiveReader, copy: Generation, descriptor: int, start: int) -> bool:
    with contextlib.suppress(DamageError):
        return equal_up_to(reader, copy, descriptor, start) == copy.size
    return False
