"""Proves that the archive holds a log directory, by reading it back and comparing every byte."""

from __future__ import annotations

import contextlib
import os
from pathlib import Path

from raykeeper.archive.catalog import is_pruned
from raykeeper.archive.erasure import equal_up_to
from raykeeper.archive.generations import Generation
from raykeeper.archive.keys import RunKey
from raykeeper.archive.reader import ArchiveReader, StreamFilter
from raykeeper.archive.records import FILE_CHANNEL, escape_path
from raykeeper.archive.stores.protocol import Store
from raykeeper.collect.logs.inotify import InotifyWatcher
from raykeeper.collect.logs.resume import live_site, node_ids_in, read_directory
from raykeeper.collect.logs.tree import DescriptorBudget, LogTree, TrackedFile
from raykeeper.collect.state.export_events import UNREADABLE, records_name, stored_export_offsets, whole_lines
from raykeeper.errors import DamageError
from raykeeper.importer.log_directory import imported_sites
from raykeeper.raycompat.logs.layout import is_of_a_process, logical_name
from raykeeper.raycompat.state.export_files import OWN_EXPORTS_MARKER, exported_kind
from raykeeper.records.state import STATE_CHANNEL

PRUNED = "Its run was pruned, so the archive does not have it."
_OPEN_AT_ONCE = 32


def find_refusal(store: Store, run: RunKey, session: Path) -> str | None:
    """Why this archive cannot stand in for a session's logs, whatever is stored in it."""
    if not store.is_remote and Path(os.path.realpath(store.location)).is_relative_to(
        os.path.realpath(session)
    ):
        return f"The archive {store.location} is inside it."
    return PRUNED if is_pruned(store, run) else None


def find_shortfall(store: Store, run: RunKey, log_dir: Path, host: str | None = None) -> str | None:
    """The first thing that the archive lacks, as a sentence. Raises where that cannot be found out.

    It reads what a collector on `host` stored, or with no host what an import did.
    """
    if refusal := find_refusal(store, run, log_dir.parent):
        return refusal
    with contextlib.closing(
        LogTree(log_dir, InotifyWatcher(enabled=False), DescriptorBudget(_OPEN_AT_ONCE))
    ) as tree:
        changes = tree.look_at_all()
        for path, reason in (changes.skipped | changes.denied).items():
            if not _holds_no_data(log_dir / path):
                return f"{path} is not archived. {reason}"
        wants = _is_needed_for(tree)
        if host is None:
            reader = ArchiveReader(store, run, imported_sites(store, run, tree), wants=wants)
        else:
            reader = read_directory(store, run, live_site(tree, host), node_ids_in(tree), wants=wants)
        if reader.damage:
            return reader.damage[0]
        try:
            # A prune that began meanwhile is about to delete what was read.
            return _first_missing(reader, tree) or find_refusal(store, run, log_dir.parent)
        except DamageError as error:
            return str(error).partition("\n")[0]


def _is_needed_for(tree: LogTree) -> StreamFilter:
    """A node that stayed up for a year has stored a million files that have long been trimmed."""
    names = {escape_path(logical_name(path)[0]) for path in tree.files}
    for file in list(tree.files.values()):
        if (kind := exported_kind(file.path)) and (descriptor := tree.descriptor_of(file)) is not None:
            names.add(records_name(kind, whole_lines(descriptor, 0)))
    return lambda one: one.name in names or (one.channel == FILE_CHANNEL and not is_of_a_process(one.name))


def _first_missing(reader: ArchiveReader, tree: LogTree) -> str | None:
    is_ours = OWN_EXPORTS_MARKER in tree.files
    lacks_lines = any(gap.reason == UNREADABLE.reason for gap in reader.gaps)
    export_offsets = {} if lacks_lines and not is_ours else stored_export_offsets(reader)
    copies = {file: _copies_of(reader, file) for file in tree.files.values()}
    claimed: set[str] = set()  # Two files with equal bytes need two copies.
    # In the archive's order, since small files share a frame.
    for file in sorted(copies, key=lambda file: _position(copies[file])):
        descriptor = tree.descriptor_of(file)
        if descriptor is None:
            return f"{file.path} cannot be read."
        free = (copy for copy in copies[file] if copy.longest.id not in claimed)
        if equal := next((copy for copy in free if _is_equal(reader, copy, descriptor)), None):
            claimed.add(equal.longest.id)
        elif not _is_transcribed(reader, export_offsets, file, descriptor, is_ours=is_ours):
            return (
                f"{file.path} {'differs from its copy' if copies[file] else 'is not whole'} in the archive."
            )
    return None


def _copies_of(reader: ArchiveReader, file: TrackedFile) -> list[Generation]:
    stored = reader.generations.get((FILE_CHANNEL, escape_path(logical_name(file.path)[0])), [])
    return sorted(
        (one for one in stored if one.size == file.size), key=lambda one: file.inode not in one.inodes
    )


def _position(copies: list[Generation]) -> tuple[str, int]:
    extents = copies[0].extents if copies else []
    return (extents[0].segment.key, extents[0].piece.frame) if extents else ("", 0)


def _is_equal(reader: ArchiveReader, copy: Generation, descriptor: int) -> bool:
    """What the user has had expire is not asked for."""
    return equal_up_to(reader, copy, descriptor, copy.expired) == os.fstat(descriptor).st_size


def _is_transcribed(
    reader: ArchiveReader,
    export_offsets: dict[str, int],
    file: TrackedFile,
    descriptor: int,
    *,
    is_ours: bool,
) -> bool:
    """An export file is archived as masked records. They must cover it to its end, and be readable.

    One that raykeeper switched on exists only to be read, so it is not kept for a line that cannot be.
    """
    kind = exported_kind(file.path)
    if kind is None or not file.size:
        return kind is not None
    name = records_name(kind, whole_lines(descriptor, 0))
    end = export_offsets.get(name, 0)
    is_covered = end == file.size or (is_ours and end < file.size and not whole_lines(descriptor, end))
    return is_covered and all(
        sum(map(len, reader.read(records))) == records.size
        for records in reader.generations.get((STATE_CHANNEL, name), ())
    )


def _holds_no_data(path: Path) -> bool:
    return path.is_symlink() or path.is_fifo() or path.is_socket()
