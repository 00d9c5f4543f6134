"""Takes a bundle's log directory into an archive, as it was known: its fate, its records and its gaps."""

from __future__ import annotations

import os
from functools import partial
from pathlib import Path
from typing import BinaryIO

from msgspec.structs import replace

from raykeeper.archive.catalog import is_pruned, read_summaries, summarise
from raykeeper.archive.keys import RunKey, cluster_name_from, new_id, summary_key
from raykeeper.archive.records import (
    FILE_CHANNEL,
    GapRecord,
    StreamRecord,
    fingerprint,
)
from raykeeper.archive.segment import pack
from raykeeper.archive.stores.protocol import Store
from raykeeper.archive.writer import ArchiveWriter
from raykeeper.bundle.model import LABEL, RAY, DirectoryLabel, load
from raykeeper.bundle.sources.picker import LATEST_TIME
from raykeeper.collect.logs.resume import copy_site
from raykeeper.errors import RaykeeperError
from raykeeper.importer.log_directory import ImportResult

# The fact that marks a directory as a bundle's copy. Its value is the bundle's id.
FROM_BUNDLE = "bundle"
REDACTED = "redacted"
_REDACTED = GapRecord(
    REDACTED, "This is a support bundle's copy: whatever looked like a secret was replaced."
)


def folders_in(root: Path) -> list[Path]:
    """The log directories of an unpacked bundle. No link leads out of it."""
    labels = sorted(root.glob(f"{RAY}/*/*/{LABEL}"))
    return [label.parent for label in labels if inside(root, str(label.relative_to(root)))]


def restore(store: Store, cluster: str | None, folder: Path, *, fresh: bool = False) -> ImportResult:
    """Without a cluster, the one that it had. `fresh` says that the store holds only this bundle."""
    label = load(folder / LABEL, DirectoryLabel)
    known, life = label.summary, label.summary.life
    times = [life.started, life.time, known.first_write, known.last_write, life.seal.time if life.seal else 0]
    times += [time for part in label.parts for time in (part.stream.modified, part.stream.time)]
    if not all(-LATEST_TIME <= time <= LATEST_TIME for time in times):
        raise RaykeeperError(f"The bundle's {LABEL} is damaged: a time is impossible. Ask for a new copy.")
    run = RunKey(cluster or cluster_name_from(label.cluster), cluster_name_from(label.run))
    site = copy_site(label.bundle, life.site, folder.parent.name)
    gaps = [_REDACTED, *label.gaps]
    new_bytes = (
        0
        if not fresh and _is_there(store, run, label, site)
        else _store(store, run, site, folder, label, gaps)
    )
    nodes = tuple(node["id"] for node in label.summary.life.nodes if "id" in node)
    files = sum(part.stream.channel == FILE_CHANNEL for part in label.parts)
    return ImportResult(run.cluster, run.run, nodes, files, new_bytes, tuple(gaps))


def _is_there(store: Store, run: RunKey, label: DirectoryLabel, site: str) -> bool:
    """Redacted bytes never join other copies of a run: each line would then be there twice."""
    lives = [heard.summary.life for heard in read_summaries(store, run)]
    if is_pruned(store, run) or any(
        life.facts.get(FROM_BUNDLE) != label.bundle for life in lives if life.time
    ):
        raise RaykeeperError(
            f"Cluster {run.cluster} has had another copy of {run.run}, and a bundle's redacted copy is not "
            "mixed with it. Import the bundle with another --cluster."
        )
    return any(life.site == site and life.time for life in lives)


def _store(
    store: Store, run: RunKey, site: str, folder: Path, label: DirectoryLabel, gaps: list[GapRecord]
) -> int:
    writer = ArchiveWriter(store, run, site)
    builder = writer.new_segment()
    streams: list[StreamRecord] = []
    for part in label.parts:
        path = inside(folder, part.file)
        if path is None:
            gaps.append(GapRecord("removed", "It is missing from the bundle.", part.stream.path))
            continue
        stream = replace(part.stream, id=os.urandom(8).hex(), writer=writer.id, base="", inode="")
        with path.open("rb") as file:
            size = 0
            while data := file.read(builder.frame_size):
                builder.add(stream.id, size, data, [(size + len(data), int(stream.modified * 1000))])
                size += len(data)
                if builder.is_full:
                    writer.append(builder.finish())
                    builder = writer.new_segment()
            mark = fingerprint(partial(_read_at, file), size)
        streams.append(replace(stream, size=size, seen=size, fingerprint=mark))
    known = label.summary
    life = replace(
        known.life, writer=writer.id, site=site, facts={**known.life.facts, FROM_BUNDLE: label.bundle}
    )
    builder.streams, builder.gaps, builder.lives = streams, gaps, [life]
    writer.append(builder.finish())
    counted = summarise(life, streams, flushes=writer.flushes, gaps=len(gaps))
    summary = replace(
        counted,
        first_write=known.first_write,
        last_write=known.last_write,
        prefixes=known.prefixes,
        tables=known.tables,
    )
    # Under the writer's own name, a summary would say that the node was last heard just now.
    store.put(summary_key(run, site, new_id(), 1), pack([summary]))
    return sum(stream.size for stream in streams)


def inside(folder: Path, name: str) -> Path | None:
    """A label comes from outside, so it may name only a plain file under its own folder."""
    try:
        path = (folder / name).resolve()
        return path if path.is_relative_to(folder.resolve()) and path.is_file() else None
    except (OSError, ValueError, RuntimeError):
        return None


def _read_at(file: BinaryIO, offset: int, length: int) -> bytes:
    file.seek(offset)
    return file.read(length)
