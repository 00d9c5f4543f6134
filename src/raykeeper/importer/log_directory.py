"""Takes an existing log directory into the archive. Only what the archive lacks is stored."""

from __future__ import annotations

import contextlib
import os
import socket
import time
from collections import Counter
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path

from msgspec.structs import replace

from raykeeper.archive.catalog import ID_PREFIX, is_pruned, read_summaries, summarise
from raykeeper.archive.erasure import equal_up_to
from raykeeper.archive.generations import Generation
from raykeeper.archive.keys import RunKey, cluster_name_from
from raykeeper.archive.reader import ArchiveReader
from raykeeper.archive.records import (
    ENDED,
    FILE_CHANNEL,
    IMPORTED,
    GapRecord,
    Seal,
    StreamRecord,
    WriterRecord,
    escape_path,
    unescape_path,
)
from raykeeper.archive.stores.protocol import Store
from raykeeper.archive.writer import ArchiveWriter
from raykeeper.collect.logs.erased_files import keep_erased
from raykeeper.collect.logs.follower import FileFollower, stream_gap
from raykeeper.collect.logs.inotify import InotifyWatcher
from raykeeper.collect.logs.missed_files import is_start_in_doubt
from raykeeper.collect.logs.node_list import NodeList
from raykeeper.collect.logs.pending_gaps import REMOVED_UNWATCHED, ROTATED_AWAY
from raykeeper.collect.logs.resume import copy_site, file_fingerprint, live_site, node_ids_in, resume_point
from raykeeper.collect.logs.tree import DescriptorBudget, LogTree, TrackedFile
from raykeeper.collect.logs.unsent_gaps import noted_losses
from raykeeper.collect.record_buffer import MemoryStream
from raykeeper.collect.run_names import run_name_of
from raykeeper.collect.state.export_events import ExportFileRecorder, stored_export_offsets
from raykeeper.errors import DamageError, RaykeeperError, StoreError, StoreFullError
from raykeeper.importer.history_events import HistoryEventReader
from raykeeper.importer.origins import UNKNOWN, ImportOrigin
from raykeeper.raycompat.logs.layout import (
    LOGS_THAT_NAME_THE_SESSION,
    SESSION_NAME,
    is_finished,
    is_session_name,
    logical_name,
)
from raykeeper.raycompat.logs.line_stamps import LOG_WITH_A_UNIX_TIME, last_stamp, utc_offset
from raykeeper.raycompat.logs.stderr_logging import NO_LOG_FILES, UNLOGGED, has_run_a_raylet, lacks_raylet_log
from raykeeper.records.removed_jobs import removed_jobs
from raykeeper.records.state import STATE_CHANNEL
from raykeeper.upkeep.job_removal import remove_job
from raykeeper.version import VERSION

_OPEN_AT_ONCE = 128
_TAIL = 128 << 10


@dataclass(frozen=True)
class ImportResult:
    """What the import of one log directory stored."""

    cluster: str
    run: str
    nodes: tuple[str, ...]
    files: int
    new_bytes: int
    gaps: tuple[GapRecord, ...]


def import_log_dir(
    store: Store,
    cluster: str,
    log_dir: Path,
    origin: ImportOrigin = UNKNOWN,
    progress: Callable[[int, int], None] = lambda done, total: None,
) -> ImportResult:
    """`progress` is told how many of the directory's bytes have been dealt with."""
    with contextlib.closing(
        LogTree(log_dir, InotifyWatcher(enabled=False), DescriptorBudget(_OPEN_AT_ONCE))
    ) as tree:
        changes = tree.look_at_all()
        files = _oldest_first(tree)
        node_ids = node_ids_in(tree) or ([origin.node["id"]] if origin.node else [])
        own_site = copy_site(node_ids[0]) if node_ids else _site_from_content(tree, files)
        run = RunKey(cluster, cluster_name_from(origin.run) if origin.run else _run_name(tree, own_site))
        if is_pruned(store, run):
            raise RaykeeperError(
                f"{run.run} was pruned from cluster {cluster}. Import it with another --cluster."
            )
        sites = _known_sites(store, run, tree, node_ids, own_site)
        writer = ArchiveWriter(store, run, sites[0])
        job = _Import(tree, ArchiveReader(store, run, sites), writer)
        for reason, paths in (("skipped", changes.skipped), ("unreadable", changes.denied)):
            for path, detail in paths.items():
                job.declare(reason, detail, path)
        if has_run_a_raylet(tree.files) and lacks_raylet_log(log_dir):
            job.declare(UNLOGGED, NO_LOG_FILES, "")
        for gap in origin.gaps:
            job.declare(gap.reason, gap.detail, gap.path)
        times = {} if origin.keeps_times else times_from_lines(tree)
        done, total = 0, sum(file.size for file in files)
        try:
            for file in _smallest_log_first(files):
                size, before = file.size, job.new_bytes
                for _ in job.take(file, times.get(file.path)):
                    progress(done + min(size, job.new_bytes - before), total)
                done += size
                progress(done, total)
            summaries = [one.summary for one in read_summaries(store, run) if one.summary.life.site in sites]
            job.declare_lost_starts()
            job.declare_losses(
                [*noted_losses(log_dir), *(gap for summary in summaries for gap in summary.lost)]
            )
            job.take_events(origin.event_files)
            job.seal(origin)
        except StoreFullError:
            with contextlib.suppress(StoreError):
                job.report_no_room(origin)
            raise
        for removed in (
            job.removed if job.new_bytes else ()
        ):  # Export files may have brought its records back.
            remove_job(store, run, removed)
        return ImportResult(cluster, run.run, tuple(node_ids), len(files), job.new_bytes, tuple(job.gaps))


def imported_sites(store: Store, run: RunKey, tree: LogTree) -> list[str]:
    """The sites in which an import of this directory looks for it."""
    node_ids = node_ids_in(tree)
    own = copy_site(node_ids[0]) if node_ids else _site_from_content(tree, _oldest_first(tree))
    return _known_sites(store, run, tree, node_ids, own)


def _facts_of(origin: ImportOrigin) -> dict[str, str]:
    return {key: escape_path(value) for key, value in origin.facts.items()}


def _oldest_first(tree: LogTree) -> list[TrackedFile]:
    return sorted(tree.files.values(), key=lambda file: (-logical_name(file.path)[1], file.path))


def _smallest_log_first(files: Sequence[TrackedFile]) -> list[TrackedFile]:
    """An archive that runs out of room then lacks the least. Each log's own files keep their order."""
    sizes: Counter[str] = Counter()
    for file in files:
        sizes[logical_name(file.path)[0]] += file.size
    return sorted(files, key=lambda file: sizes[logical_name(file.path)[0]])


def _site_from_content(tree: LogTree, files: Sequence[TrackedFile]) -> str:
    """With no node id, go by what does not change as the logs grow: the names and first lines."""
    return copy_site(*(f"{file.path}\n{tree.head_of(file).splitlines()[:1]}" for file in files))


def _run_name(tree: LogTree, site: str) -> str:
    if is_session_name(tree.root.parent.name):
        return run_name_of(tree.root.parent)
    for name in LOGS_THAT_NAME_THE_SESSION:
        if name in tree.files and (
            found := SESSION_NAME.search(tree.head_of(tree.files[name]).decode("latin-1"))
        ):
            return found[0]
    return f"session_unnamed_{site}"


def _known_sites(store: Store, run: RunKey, tree: LogTree, node_ids: Sequence[str], own: str) -> list[str]:
    """The sites that hold this directory already, or else the one to begin."""
    live = live_site(tree, socket.gethostname())
    lives = [heard.summary.life for heard in read_summaries(store, run)]
    nodeless = {life.site for life in lives} - {life.site for life in lives if life.nodes}
    sites = {life.site for life in lives if life.site in (live, own)}
    sites |= {life.site for life in lives if any(node.get("id") in node_ids for node in life.nodes)}
    sites |= {site for site in nodeless - sites if _shares_a_file(tree, ArchiveReader(store, run, [site]))}
    # With no node id to join them by, a later collector finds only the site that it would make itself.
    return sorted(sites) or [own if node_ids or not any(file.size for file in tree.files.values()) else live]


def _shares_a_file(tree: LogTree, reader: ArchiveReader) -> bool:
    for file in tree.files.values():
        stored = reader.generations.get((FILE_CHANNEL, escape_path(logical_name(file.path)[0])), ())
        descriptor = tree.descriptor_of(file) if file.size and stored else None
        if descriptor is not None and any(
            g.size and _agree(reader, g, descriptor, file.size) for g in stored
        ):
            return True
    return False


def _agree(reader: ArchiveReader, generation: Generation, descriptor: int, size: int) -> bool:
    """Whether the shorter of a stored generation and an open file is the start of the other."""
    shared = min(size, generation.size)
    whole = shared == generation.size
    stored = generation.longest.fingerprint if whole else reader.fingerprint_at(generation, shared)
    if stored == file_fingerprint(descriptor, shared):
        return True
    # Once bytes have been erased or have expired, only the others can tell.
    if (generation.erasures or generation.expired) and generation.expired < size <= generation.size:
        with contextlib.suppress(DamageError):
            return equal_up_to(reader, generation, descriptor, generation.expired, size) == size
    return False


def _is_intact(reader: ArchiveReader, generation: Generation) -> bool:
    try:
        return sum(map(len, reader.read(generation))) == generation.kept
    except DamageError:
        return False


def _with_known_node(nodes: list[dict[str, str]], known: Mapping[str, str]) -> list[dict[str, str]]:
    found = [{**known, **node} if node["id"] == known.get("id") else node for node in nodes]
    return found or ([dict(known)] if known else [])


class _Import:
    def __init__(self, tree: LogTree, reader: ArchiveReader, writer: ArchiveWriter) -> None:
        self.new_bytes = 0
        self.gaps: list[GapRecord] = []
        self._tree = tree
        self._reader = reader
        self._writer = writer
        self._started = time.time()
        writer.link.measure_room()
        self._builder = writer.new_segment()
        self._unclaimed = {name: list(found) for name, found in reader.generations.items()}
        self._streams = {g.longest.id: g.longest for found in reader.generations.values() for g in found}
        self._modified: dict[str, int] = {}  # Of each log's newest file so far.
        self._lost_starts: dict[str, GapRecord] = {}  # By log, until one of its files turns out to be stored.
        self._export_recorder = ExportFileRecorder(tree, writer.id)
        self.removed = removed_jobs(writer.link, writer.run)
        self._export_recorder.digest.leave_out(self.removed)
        self._export_recorder.done_before = stored_export_offsets(reader)

    def declare(self, reason: str, detail: str, path: str) -> None:
        gap = GapRecord(reason, escape_path(detail), escape_path(path))
        self.gaps.append(gap)
        if not any((known.reason, known.path) == (reason, gap.path) for known in self._reader.gaps):
            self._builder.gaps.append(gap)

    def declare_lost_starts(self) -> None:
        gaps = list(self._lost_starts.values())
        # A gap with a rank may yet be disproved, so it cannot stand for another.
        standing = {gap.path for gap in self._reader.gaps if gap.reason == "missed" and not gap.rank}
        self.gaps += gaps
        self._builder.gaps += [gap for gap in gaps if gap.path not in standing]

    def declare_losses(self, noted: Sequence[GapRecord]) -> None:
        """The seal ends the gaps that stood for all that was unstored, so name what has gone for good."""
        declared = {gap.stream for gap in (*noted, *self._reader.gaps)}
        vanished = [
            stream_gap(resume_point(generation), "removed", REMOVED_UNWATCHED)
            for generation in self._vanished()
            if declared.isdisjoint(generation.stream_ids)
        ]
        gaps = self._reader.lacks([*noted, *vanished])
        self.gaps += gaps
        self._builder.gaps += gaps

    def _vanished(self) -> Iterator[Generation]:
        """The files that a collector left unfinished in this very directory. A copy may just lack them."""
        site = live_site(self._tree, socket.gethostname())
        lives = [
            life
            for life in self._reader.lives.values()
            if life.site == site and not (life.seal and life.seal.reason == IMPORTED)
        ]
        last = max(lives, key=lambda life: life.time, default=None)
        if last is None or (last.seal and last.seal.reason == ENDED):
            return
        inodes, successor = {file.inode for file in self._tree.files.values()}, self._reader.last_successor
        for generation in (one for found in self._unclaimed.values() for one in found):
            stream = resume_point(generation)
            is_whole = stream.size == stream.seen and is_finished(stream.path) and not stream.held
            is_open = (
                site in generation.sites and stream.inode and not (stream.gone or stream.snapshot or is_whole)
            )
            if (
                is_open
                and generation.latest.writer >= successor
                and stream.inode not in inodes
                and not os.path.lexists(self._tree.root / unescape_path(stream.path))
            ):
                yield generation

    def take(self, file: TrackedFile, modified_ns: int | None) -> Iterator[None]:
        """Yields after each segment. Call with each log's oldest file first."""
        self._tree.find(file)
        descriptor = file.descriptor
        if descriptor is None:
            self.declare("removed", "It was removed during the import.", file.path)
            return
        while not self._export_recorder.take(file, descriptor, self._builder, time.time()):
            self._flush()
            yield
        if self._export_recorder.withholds(file):
            return
        name, rank = logical_name(file.path)
        is_oldest = name not in self._modified
        # Readers order a log's files by time, and a download gives them its own times, in any order.
        file.modified_ns = self._modified[name] = max(
            modified_ns or file.modified_ns, self._modified.get(name, 0)
        )
        file.born = time.time_ns()
        follower = FileFollower.begin(file, self._writer.id)
        follower.stream = fresh = replace(follower.stream, inode="")
        known = self._unclaimed.get((FILE_CHANNEL, fresh.name), [])
        if is_oldest and is_start_in_doubt(self._tree, file):
            gap = GapRecord("missed", ROTATED_AWAY, fresh.name)
            self._lost_starts[name] = gap if known else replace(gap, rank=rank, before=fresh.id)
        if twin := next(self._twins(known, fresh, descriptor, file.size), None):
            known.remove(twin)
            if min(twin.size, file.size):  # An empty file is the start of any other.
                self._lost_starts.pop(name, None)
            stream = resume_point(twin)
            moved_on = fresh.rank > stream.rank or (fresh.path != stream.path and stream.path == stream.name)
            if file.size < stream.size or (file.size == stream.size and not moved_on):
                return
            self._streams.pop(stream.id)
            follower.resume(replace(stream, seen=min(stream.seen, file.size)))
        elif fresh.snapshot and any(other.latest.modified > fresh.modified for other in known):
            return
        keep_erased(follower, descriptor, self.removed)
        while not follower.take(descriptor, self._builder, time.time()):
            self._flush()
            yield
        self._streams[follower.stream.id] = follower.stream

    def take_events(self, paths: Sequence[Path]) -> None:
        records = HistoryEventReader(self._export_recorder.masker, self._export_recorder.digest)
        for name, data in records.of(paths):
            if name not in self._export_recorder.done_before:
                MemoryStream(self._writer.id, STATE_CHANNEL, name).write(self._builder, data, time.time())
                if self._builder.is_full:
                    self._flush()
        if not records.is_whole:
            self.declare("unparsed", "Some of Ray's events could not be understood, and were left out.", "")

    def seal(self, origin: ImportOrigin) -> None:
        known = [_facts_of(origin).items() <= life.facts.items() for life in self._reader.lives.values()]
        if not self._builder and not self._writer.flushes and any(known):
            return
        life = self._sealed_life(origin)
        self._builder.lives.append(life)
        gaps = len(self._reader.gaps) + len(self._builder.gaps)
        self._flush()
        streams = list(self._streams.values())
        summary = summarise(life, streams, flushes=self._writer.flushes, gaps=gaps)
        if origin.node and "node" not in summary.ids:
            summary = replace(summary, ids={**summary.ids, "node": [origin.node["id"][:ID_PREFIX]]})
        self._writer.publish(self._export_recorder.digest.add_to(summary, streams))

    def report_no_room(self, origin: ImportOrigin) -> None:
        """Without a summary, readers would take what is stored for the work of a lost collector."""
        if self._writer.flushes:
            life = replace(self._sealed_life(origin), full_since=time.time())
            streams, gaps = list(self._streams.values()), len(self._reader.gaps)
            self._writer.publish(summarise(life, streams, flushes=self._writer.flushes, gaps=gaps))

    def _sealed_life(self, origin: ImportOrigin) -> WriterRecord:
        node_list = NodeList()
        node_list.learn(self._streams.values())
        now = time.time()
        return WriterRecord(
            writer=self._writer.id,
            site=self._writer.site,
            started=self._started,
            time=now,
            facts={**_facts_of(origin), "raykeeper_version": VERSION},
            nodes=_with_known_node(node_list.nodes, origin.node),
            seal=Seal(now, IMPORTED),
        )

    def _twins(
        self, known: Sequence[Generation], fresh: StreamRecord, descriptor: int, size: int
    ) -> Iterator[Generation]:
        """The stored generations that are this file at an earlier or a later time, likeliest first."""
        for other in sorted(known, key=lambda other: (other.size != size, other.latest.path != fresh.path)):
            if not min(size, other.size) and size != other.size and other.latest.path != fresh.path:
                continue
            if _agree(self._reader, other, descriptor, size) and _is_intact(self._reader, other):
                yield other

    def _flush(self) -> None:
        self._writer.append(self._builder.finish())
        self.new_bytes += self._builder.raw_size
        self._builder = self._writer.new_segment()
        while self._writer.wants_merge():
            self._writer.merge()


def times_from_lines(tree: LogTree) -> dict[str, int]:
    """Dates the files of a copy that has lost their times. `why` tells a lost node from a slow one by them.

    In nanoseconds, by path. A file with no stamp gets the directory's last, and none gets later.
    """
    agent = tree.files.get(LOG_WITH_A_UNIX_TIME)
    offset = utc_offset(tree.head_of(agent)) if agent else 0
    stamps = {}
    for path, file in list(tree.files.items()):
        descriptor = tree.descriptor_of(file)
        tail = b"" if descriptor is None else os.pread(descriptor, _TAIL, max(0, file.size - _TAIL))
        if (stamp := last_stamp(tail, offset)) and 0 < stamp * 1e9 <= file.modified_ns:
            stamps[path] = int(stamp * 1e9)
    if not stamps:
        return {}
    last = max(stamps.values())
    return {path: stamps.get(path, min(last, file.modified_ns)) for path, file in tree.files.items()}
