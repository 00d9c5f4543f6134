"""Finds a log directory's past in the archive: its name there, and where recording resumes."""

from __future__ import annotations

import hashlib
import os
from collections.abc import Collection, Iterable, Sequence
from dataclasses import dataclass, field

from msgspec.structs import replace

from raykeeper.archive.catalog import is_pruned
from raykeeper.archive.generations import Generation
from raykeeper.archive.keys import RunKey, is_successor
from raykeeper.archive.reader import ArchiveReader, StreamFilter, WriterChoice, since_last_handover
from raykeeper.archive.records import FILE_CHANNEL, STOPPED, GapRecord, Handover, StreamRecord, fingerprint
from raykeeper.archive.stores.location import ensure_archive
from raykeeper.archive.stores.protocol import Store
from raykeeper.collect.logs.tree import LogTree
from raykeeper.collect.state.export_events import stored_export_offsets
from raykeeper.host.boot import boot_id, booted_at
from raykeeper.raycompat.logs.labels import describe_log
from raykeeper.raycompat.logs.layout import logical_name, parse_log_name

_INODE_PART, _HOST_PART = 10, 6
_MOST_RELATIVES = 16
_CLOCK_NOISE, _TELLING = 1.0, 60.0


@dataclass(frozen=True)
class ResumeState:
    """What earlier writers stored of one log directory."""

    pruned: bool = False
    streams: dict[str, list[StreamRecord]] = field(default_factory=dict)  # By name, oldest first.
    gaps: frozenset[tuple[str, str]] = frozenset()  # Reason and path.
    doubts: dict[str, int] = field(default_factory=dict)  # The rank of each gap that has one, by log.
    lost: tuple[GapRecord, ...] = ()  # What they knew to be missing, and could not store.
    export_offsets: dict[str, int] = field(default_factory=dict)
    handover: Handover | None = None  # The latest, with the gaps since then added.
    last_writer: str = ""
    expired_before: float = 0.0
    told_before: float = 0.0  # Jobs that ended earlier are in summaries that are to expire.
    sealed: bool = False
    ended: bool = False  # Sealed because nothing was writing any more.


def read_resume_state(
    store: Store, run: RunKey, site: str, nodes: Collection[str], noted: Sequence[GapRecord] = ()
) -> ResumeState:
    ensure_archive(store)
    if is_pruned(store, run):
        return ResumeState(pruned=True)
    reader = read_directory(store, run, site, nodes, since_last_handover)
    handover = next((life.handover for life in reader.lives.values() if life.handover), None)
    if any(map(is_successor, reader.writers)) and (handover is None or reader.damage):
        handover = replace(handover or Handover(), settled=0)
    handover = handover and by_this_clock(handover, boot_id(), booted_at())
    last = max(reader.lives.values(), key=lambda life: life.time, default=None)
    seal = last.seal if last else None
    gaps = [gap for gap in reader.gaps if gap.reason != STOPPED]  # To resume is to close such a one.
    return ResumeState(
        streams={
            name: [resume_point(generation) for generation in generations]
            for (channel, name), generations in reader.generations.items()
            if channel == FILE_CHANNEL
        },
        gaps=frozenset((gap.reason, gap.path) for gap in gaps if not gap.rank),
        doubts={gap.path: gap.rank for gap in reader.gaps if gap.rank},
        lost=tuple(reader.lacks(noted)),
        export_offsets=stored_export_offsets(reader),
        handover=handover and replace(handover, gaps=handover.gaps + len(gaps)),
        last_writer=max(reader.writers, default=""),
        expired_before=reader.expired_before,
        told_before=handover.settled / 1e9 - _TELLING if handover and reader.expired_before else 0.0,
        sealed=seal is not None,
        ended=seal is not None and seal.reason != STOPPED,
    )


def by_this_clock(handover: Handover, boot: str, booted: float) -> Handover:
    """With `settled` before any file that has come since, even if the clock was set back meanwhile."""
    if boot != handover.boot:
        settled = min(handover.settled, int(booted * 1e9))
    else:
        step = handover.booted - booted
        settled = handover.settled - (int(step * 1e9) if step > _CLOCK_NOISE else 0)
    return replace(handover, settled=max(0, settled), boot=boot, booted=booted)


def read_directory(
    store: Store,
    run: RunKey,
    site: str,
    nodes: Collection[str],
    choose: WriterChoice | None = None,
    wants: StreamFilter | None = None,
) -> ArchiveReader:
    """A site, with those that hosts of other names made of the same directory."""
    same = [
        other
        for other in (relatives(site, store.folders(run.segments)) if nodes else ())
        if any(
            node.get("id") in nodes
            for life in ArchiveReader(store, run, [other], choose=since_last_handover).lives.values()
            for node in life.nodes
        )
    ]
    return ArchiveReader(store, run, [site, *same], choose=choose, wants=wants)


def resume_point(generation: Generation) -> StreamRecord:
    """The longest copy, since only that one can be continued without a hole, under the newest name."""
    latest = generation.latest
    return replace(
        generation.longest, path=latest.path, rank=latest.rank, gone=latest.gone, whole=latest.whole
    )


def file_fingerprint(descriptor: int, size: int) -> int:
    return fingerprint(lambda offset, length: os.pread(descriptor, length, offset), size)


def find_stream(
    candidates: Sequence[StreamRecord], inode: str, descriptor: int | None
) -> StreamRecord | None:
    """The stream that a file continues.

    The file's own stream is returned even when the bytes differ, so that the truncation is noticed.
    A stream without an inode was imported, and only its bytes can tell.
    """
    own = [stream for stream in reversed(candidates) if stream.inode == inode]
    imported = [stream for stream in reversed(candidates) if not stream.inode and stream.size]
    # A truncated generation stays ended, even if the file has since grown the same bytes again.
    current = [stream for stream in own if not stream.gone] or [stream for stream in own if stream.whole]
    for stream in current + imported:
        if descriptor is not None and file_fingerprint(descriptor, stream.size) == stream.fingerprint:
            return stream
    return current[0] if current else None


def live_site(tree: LogTree, host: str) -> str:
    """Machines made from one image can agree on an inode, so the host is part of the name."""
    return _digest(tree.inode)[:_INODE_PART] + _digest(host)[:_HOST_PART]


def copy_site(*content: str) -> str:
    return _digest("\0".join(content))[: _INODE_PART + _HOST_PART]


def relatives(site: str, others: Iterable[str]) -> list[str]:
    """The sites that may be the same directory, seen from a host of another name."""
    found = [other for other in others if other != site and other[:_INODE_PART] == site[:_INODE_PART]]
    return found[:_MOST_RELATIVES]


def node_ids_in(tree: LogTree) -> list[str]:
    """The first raylet's node comes first, so that copies of a directory agree."""
    names = {path: logical_name(path)[0] for path in tree.files}
    for kinds in (("raylet", "debug-state"), ("core-worker", "core-driver")):
        paths = [path for path in tree.files if parse_log_name(names[path]).kind in kinds]
        paths.sort(key=lambda path: (not path.startswith("raylet"), len(path), path))
        found = (describe_log(names[path], tree.head_of(tree.files[path]))[0].get("node") for path in paths)
        if nodes := [node for node in dict.fromkeys(found) if node]:
            return nodes
    return []


def _digest(text: str) -> str:
    return hashlib.sha256(text.encode(errors="replace")).hexdigest()
