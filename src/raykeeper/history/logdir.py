"""A run's log directories, opened: their logs, whose they are, and what is missing."""

from __future__ import annotations

import time
from collections import defaultdict
from collections.abc import Iterable, Mapping, Sequence
from datetime import datetime
from operator import attrgetter

from raykeeper.archive import records
from raykeeper.archive.catalog import ID_PREFIX, RunCatalog
from raykeeper.archive.generations import Generation
from raykeeper.archive.keys import RunKey
from raykeeper.archive.reader import ArchiveReader
from raykeeper.archive.records import FILE_CHANNEL, unescape_path
from raykeeper.archive.stores.directory import DirectoryStore
from raykeeper.archive.stores.protocol import Store, StoreEntry, fetch_each
from raykeeper.history.logfile import LogFile, extent_of
from raykeeper.history.model import ERASED, EXPIRED, Gap, Node
from raykeeper.history.overview import (
    DirectoryCounts,
    DirectorySummary,
    describe_nodes,
    group_by_directory,
    node_deaths,
)
from raykeeper.raycompat.logs.labels import link_drivers, nodes_in
from raykeeper.raycompat.logs.layout import COMMAND_OUT, is_of_a_process, parse_log_name
from raykeeper.raycompat.state.events import is_event_log
from raykeeper.records.names import ARTIFACT_CHANNEL

FEW_PLACES = 16
_MOST_IN_PART, _MANY_FILES = 4, 500
_LONGEST_PID = 10
_ERASED = "A job was removed on request, so the entries about it are blank."
_DISK_IS_FULL = (
    "The archive's disk is full, so a collector can store nothing, nor show that it is alive. "
    "If it is, newer output waits on its node until there is room."
)


class LogDirectory:
    """One log directory of a run, with its indexes read.

    With the start of a `worker`'s id, only that worker's logs are sure to be there and whole.
    """

    def __init__(self, store: Store, key: RunKey, place: DirectorySummary, worker: str = "") -> None:
        self.place = place
        self.key = key
        self._store = store
        skipped = place.writers_without("worker", worker) if worker else frozenset()

        def wants(stream: records.StreamRecord) -> bool:
            return stream.ids.get("worker", "").startswith(worker) or not is_of_a_process(stream.name)

        self.reader = ArchiveReader(
            store, key, place.sites, place.promised, lambda all: set(all) - skipped, wants if worker else None
        )
        self._index()

    def refresh(self, place: DirectorySummary) -> None:
        self.place = place
        if self.reader.refresh():
            self._index()

    def gaps(self) -> list[Gap]:
        node = self.nodes[-1]["id"] if self.nodes else None
        owners = {path: log.node for log in self.logs for path in log.paths} if len(self.nodes) > 1 else {}
        recorded = self._recorded_gaps()
        gaps = [
            Gap(
                gap.reason,
                unescape_path(gap.detail),
                owners.get(unescape_path(gap.path)) or node,
                unescape_path(gap.path) or None,
                gap.start,
                gap.end,
            )
            for gap in recorded
        ]
        if self.reader.expired_before:
            until = f"{datetime.fromtimestamp(self.reader.expired_before):%Y-%m-%d %H:%M:%S}"
            what = f"What was recorded before {until}" if self.reader.writers else "All that was recorded"
            gaps.append(Gap(EXPIRED, f"{what} has expired.", node))
        gaps += [Gap(ERASED, _ERASED, log.node, log.name) for log in self._erased]
        if any(log.name == COMMAND_OUT for log in self.dropped_logs):
            gaps.append(Gap(ERASED, "The output of `run`'s command was removed on request.", node))
        state = self.place.state(time.time())
        if state != "live":
            explained = _explained(recorded)
            last_successor = self.reader.last_successor
            behind = [
                (log, part, path)
                for log in self._odd
                for part, path in zip(log.generations, log.paths, strict=True)
                if part.seen > part.size and explained.isdisjoint(part.stream_ids)
            ]
            gaps += [
                Gap("behind", "The collector never caught up with it.", log.node, path, part.size, part.seen)
                for log, part, path in behind
                if not _was_displaced(part, path, log)
            ]
            declared = {gap.stream for gap in recorded} - {
                i for _, part, _ in behind for i in part.stream_ids
            }
            gaps += [
                Gap("removed", "It was replaced while nothing watched it.", log.node, path, part.size)
                for log in self._odd
                for part, path in zip(log.generations, log.paths, strict=True)
                if _was_displaced(part, path, log) and declared.isdisjoint(part.stream_ids)
                if part.latest.writer >= last_successor
            ]
        last = max(self.place.last_seen, self._last_write)
        when = f"{datetime.fromtimestamp(last):%Y-%m-%d %H:%M:%S}"
        if state == "ended" and self.place.left_early:
            gaps.append(
                Gap("stopped", f"Recording was stopped at {when}, while Ray was still running.", node)
            )
        if self.place.full_since:
            since = f"{datetime.fromtimestamp(self.place.full_since):%Y-%m-%d %H:%M:%S}"
            detail = f"The archive ran out of room at {since}. What was not stored by then is missing."
            gaps.append(Gap("full", detail, node))
        elif is_muted_by_a_full_disk(self._store, self.place, time.time()):
            gaps.append(Gap("full", _DISK_IS_FULL, node))
        if state == "silent":
            gaps.append(
                Gap("silent", f"Its collector went silent at {when}. Anything later is missing.", node)
            )
        return gaps

    def last_writes(self) -> dict[str, float]:
        """By node, of the logs that name it. A driver and our journal can go on writing after its end."""
        written: dict[str, float] = {}
        own = (log for log in self.logs if log.kind != "core-driver")
        for stream in (part.latest for log in own for part in log.generations):
            if node := stream.ids.get("node"):
                written[node] = max(stream.modified, written.get(node, 0.0))
        return written

    def counts(self) -> DirectoryCounts:
        size = sum(log.size for log in self.logs)
        return DirectoryCounts(
            len(self.logs), size, sum(gap.reason not in (EXPIRED, ERASED) for gap in self.gaps())
        )

    def backlog(self, logs: Iterable[LogFile]) -> int:
        """Bytes of these logs that a live collector has seen and not stored yet. Later they are a gap."""
        if self.place.state(time.time()) != "live":
            return 0
        explained = _explained(self._recorded_gaps())
        return sum(
            max(0, part.seen - part.size)
            for log in logs
            for part in log.generations
            if explained.isdisjoint(part.stream_ids)
        )

    def _recorded_gaps(self) -> list[records.GapRecord]:
        lost = (gap for heard in self.place.heard for gap in heard.summary.lost)
        return self.reader.gaps + self.reader.lacks(lost)

    def _index(self) -> None:
        found = {
            unescape_path(name): generations
            for (channel, name), generations in self.reader.generations.items()
            if channel in (FILE_CHANNEL, ARTIFACT_CHANNEL)
        }
        labels = {name: _labels(generations) for name, generations in found.items()}
        _share_among_workers(labels)
        for name, job in link_drivers(labels).items():
            labels[name]["job"] = job
        self.nodes = nodes_in(labels.items()) or self.place.node_records
        host = self.place.facts.get("host", "unknown")
        self.name = self.nodes[0]["id"] if self.nodes else f"{host}-{min(self.place.sites)[:8]}"
        logs = [
            LogFile(
                name,
                self.key.run,
                self.key.cluster,
                self._node_of(name, own),
                self.name,
                own,
                generations,
                self.reader,
                parse_log_name(name).kind,
                *extent_of(generations),
            )
            for (name, generations), own in zip(found.items(), labels.values(), strict=True)
        ]
        self._sort_out(logs)

    def _sort_out(self, logs: list[LogFile]) -> None:
        """They are sorted last, since going through many in the order of their making is quicker."""
        erased = (
            [log for log in logs if any(part.erasures for part in log.generations)]
            if self.reader.erasures
            else []
        )
        self.dropped_logs = [log for log in erased if all(part.is_dropped for part in log.generations)]
        if dropped := set(self.dropped_logs):
            logs = [log for log in logs if log not in dropped]
        # A later job may have taken the name of a removed one's log.
        erased = [
            log for log in erased if any(part.erasures and not part.is_dropped for part in log.generations)
        ]
        events = [log for log in logs if log.size and "events/" in log.name and is_event_log(log.name)]
        odd = [log for log in logs if not _is_plain(log)]
        self._last_write = max((log.modified for log in logs), default=0.0)
        self.logs, self.event_logs, self._erased, self._odd = (
            sorted(some, key=attrgetter("name")) for some in (logs, events, erased, odd)
        )

    def _node_of(self, name: str, labels: Mapping[str, str]) -> str | None:
        if "node" in labels:
            return labels["node"]
        if len(self.nodes) == 1:
            return self.nodes[0]["id"]
        parsed = parse_log_name(name)
        if parsed.kind == "raylet":
            return next((node["id"] for node in self.nodes if node.get("life") == parsed.life), None)
        return None


class RunDirectories:
    """The log directories of one run. Their summaries are read at once, and each is opened when needed."""

    def __init__(
        self,
        store: Store,
        key: RunKey,
        listed: Sequence[StoreEntry] | None = None,
        catalog: RunCatalog | None = None,
    ) -> None:
        self.key = key
        self.catalog = catalog or RunCatalog(store, key)
        self.places = group_by_directory(self.catalog.read(listed))
        self._deaths: dict[str, float] | None = None
        self.revision = 0  # Counts refreshes.
        self._store = store
        self._opened: dict[frozenset[str], LogDirectory] = {}
        self._in_part: dict[tuple[frozenset[str], str], LogDirectory] = {}  # By sites and worker.

    def logs_of_worker(self, worker: str) -> list[LogFile]:
        few = len(self.places) <= FEW_PLACES
        places = [place for place in self.places if few or place.ids_starting("worker", worker[:ID_PREFIX])]
        return [
            log for one in self.open(places, worker) for log in one.logs if log.labels.get("worker") == worker
        ]

    def nodes(self, places: Sequence[DirectorySummary]) -> list[Node]:
        """From the summaries, which time a directory and not each node that has used it."""
        if (deaths := self._deaths) is None:
            deaths = self._deaths = node_deaths(self.places)
        now = time.time()
        return [node for place in places for node in describe_nodes(self.key, place, deaths, now)]

    def last_writes(self, places: Sequence[DirectorySummary]) -> dict[str, float]:
        """When each ended node last wrote a log, where its directory may have been used since."""
        now = time.time()
        reused = [
            place
            for place in places
            if (len(place.heard) > 1 or len(place.node_records) > 1 or place.state(now) != "ended")
            and any(node.state == "ended" for node in self.nodes([place]))
        ]
        return {node: when for one in self.open(reused) for node, when in one.last_writes().items()}

    def open(self, places: Sequence[DirectorySummary], worker: str = "") -> list[LogDirectory]:
        """With the start of a `worker`'s id, only that worker's logs are sure to be there and whole."""

        def open_one(place: DirectorySummary) -> LogDirectory:
            start = worker[:ID_PREFIX] if place.newest.files > _MANY_FILES else ""
            directory = LogDirectory(self._store, self.key, place, start)
            if not start:
                return self._opened.setdefault(place.sites, directory)
            if len(self._in_part) >= _MOST_IN_PART:
                self._in_part = {}
            self._in_part[place.sites, start] = directory
            return directory

        known = [self._known(place, worker) for place in places]
        fresh = [place for place, one in zip(places, known, strict=True) if one is None]
        opened = iter(fetch_each(self._store, open_one, fresh))
        return [one or next(opened) for one in known]

    def opened(self, places: Sequence[DirectorySummary], worker: str = "") -> list[LogDirectory]:
        return [one for place in places if (one := self._known(place, worker))]

    def _known(self, place: DirectorySummary, worker: str) -> LogDirectory | None:
        return self._in_part.get((place.sites, worker[:ID_PREFIX])) or self._opened.get(place.sites)

    def refresh(self, *, summaries: bool = True) -> None:
        self.revision += 1
        if summaries:
            self.places = group_by_directory(self.catalog.read()) or self.places
            self._deaths = None
        places = {place.sites: place for place in self.places}
        opened = [
            one for one in (*self._opened.values(), *self._in_part.values()) if one.place.sites in places
        ]
        fetch_each(self._store, lambda one: one.refresh(places[one.place.sites]), opened)


def _explained(gaps: Iterable[records.GapRecord]) -> set[str]:
    """The streams whose unstored bytes a gap stands for already. A `removed` with no end is all the rest."""
    return {gap.stream for gap in gaps if gap.end is not None or gap.reason == "removed"}


def is_muted_by_a_full_disk(store: Store, place: DirectorySummary, now: float) -> bool:
    """Whether its collector, if it still runs, has no room even to say that the archive is full."""
    return place.state(now) != "ended" and isinstance(store, DirectoryStore) and store.is_full()


def _is_plain(log: LogFile) -> bool:
    """One file, wholly stored, as nearly all are."""
    return len(log.generations) == 1 and log.generations[0].seen <= log.size


def _was_displaced(generation: Generation, path: str, log: LogFile) -> bool:
    """A newer generation has the path or the inode with which a collector last saw this one."""
    if generation.latest.gone or not generation.inodes:
        return False
    heirs = [other for other in log.generations if other.inodes & generation.inodes]
    return unescape_path(generation.latest.path) != path or heirs[-1] is not generation


def _labels(generations: list[Generation]) -> dict[str, str]:
    labels: dict[str, str] = {}
    for generation in reversed(generations):
        record = generation.longest
        labels |= record.labels
        labels |= record.ids
    if not ((pid := labels.get("pid", "0")).isdecimal() and len(pid) <= _LONGEST_PID):
        del labels["pid"]
    return labels


def _share_among_workers(labels: dict[str, dict[str, str]]) -> None:
    """A worker's output knows its job, and its core log knows its node and address."""
    by_worker: dict[str, dict[str, str]] = defaultdict(dict)
    for known in labels.values():
        if "worker" in known:
            by_worker[known["worker"]].update(known)
    for known in labels.values():
        if "worker" in known:
            known.update(by_worker[known["worker"]])
