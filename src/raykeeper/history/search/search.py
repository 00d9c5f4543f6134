"""A search from start to end: plan by the index, scan frames side by side, and give lines in order.

It opens a few directories at a time, so that a large run is never open at once.
"""

from __future__ import annotations

import contextlib
import dataclasses
from collections import deque
from collections.abc import Callable, Generator, Iterator, Sequence
from functools import partial
from typing import NamedTuple

from raykeeper.archive.catalog import list_runs
from raykeeper.archive.fanout import FanOut, LocalFanOut
from raykeeper.archive.generations import Generation
from raykeeper.archive.stores.protocol import Store, fetch_each
from raykeeper.errors import DamageError
from raykeeper.history.archive import Archive
from raykeeper.history.logdir import LogDirectory
from raykeeper.history.logfile import LogFile
from raykeeper.history.model import Gap
from raykeeper.history.overview import DirectorySummary
from raykeeper.history.refs import LAST
from raykeeper.history.runview import RunView
from raykeeper.history.search.matcher import Span, matcher_for
from raykeeper.history.search.pipeline import ScanPipeline
from raykeeper.history.search.plan import SearchTarget, plan_file, run_not_begun_before
from raykeeper.history.search.query import FileCount, Hit, Query
from raykeeper.history.search.scan import LONGEST_LINE, Detail, FrameSlice, ScanJoiner, scan
from raykeeper.history.selection import Selection, matching_part
from raykeeper.raycompat.logs.layout import logical_name

_SPLIT = f"A line over {LONGEST_LINE >> 20} MiB was searched in parts. A match across this point is missed."

_OPENED_TOGETHER_IN_A_BUCKET = 32


def search(
    archive: Archive, query: Query | str, ref: Selection | str | None = LAST, *, fan_out: FanOut | None = None
) -> Search:
    """Search what a REF stands for, or with None every run. A bad pattern raises `UsageError` at once."""
    query = Query(query) if isinstance(query, str) else query
    matcher_for(query)
    selection = archive.find(ref) if isinstance(ref, str) else ref
    return Search(archive, query, selection, fan_out or LocalFanOut(archive.store))


class Search:
    """A search of archived logs.

    Iterate for hits: file by file, each in order. All that is intact comes before any `DamageError`.

    `gaps`, `damage`, `selected` (a count of lines) and `found_files` fill as it goes.
    `found_files` stays false if the REF, `files` and `nodes` left nothing to search at any time.
    """

    def __init__(self, archive: Archive, query: Query, selection: Selection | None, fan_out: FanOut) -> None:
        self.query = query
        self.gaps: list[Gap] = []
        self.damage: list[str] = []
        self.selected = 0
        self.found_files = False
        self.before_waiting: Callable[[], None] = lambda: None  # The moment to flush what was printed.
        self._store, self._selection, self._fan_out = archive.store, selection, fan_out

    def __iter__(self) -> Generator[Hit, None, None]:
        with contextlib.closing(self._files(self.query, "hits")) as files:
            for _, _, hits in files:
                yield from hits

    def counts(self) -> Generator[FileCount, None, None]:
        """How many lines of each file are selected, also where none is."""
        query = dataclasses.replace(self.query, before=0, after=0, numbered=False)
        with contextlib.closing(self._files(query, "counts")) as files:
            for target, joiner, hits in files:
                deque(hits, maxlen=0)
                yield FileCount(target.log, target.path, joiner.selected)

    def texts(self) -> Generator[Hit, None, None]:
        """Hits that may each have many lines and have no offset. Only for a query that `is_plain`."""
        with contextlib.closing(self._files(self.query, "texts")) as files:
            for _, _, hits in files:
                yield from hits

    def spans(self, hit: Hit) -> list[Span]:
        """Where the pattern matches in a hit's text."""
        return list(matcher_for(self.query).spans(hit.text))

    def _files(
        self, query: Query, detail: Detail
    ) -> Generator[tuple[SearchTarget, ScanJoiner, Iterator[Hit]], None, None]:
        self.gaps, self.damage, self.selected = [], [], 0
        pipeline = ScanPipeline(self._fan_out, query, self._targets(query), self.before_waiting, detail)
        with contextlib.closing(pipeline):
            for target in pipeline.targets():
                joiner = ScanJoiner(query, target.log, target.path, target.window, detail)
                yield target, joiner, self._hits(target, joiner, pipeline)
                self.selected += joiner.selected
                self.gaps += [
                    Gap("long-line", _SPLIT, target.log.node, target.path, at) for at in joiner.split_at
                ]
        if self.damage:
            raise DamageError("\n".join(dict.fromkeys(self.damage)))

    def _targets(self, query: Query) -> Iterator[list[SearchTarget]]:
        for share in directory_scopes(self._store, self._selection, query):
            self.gaps += share.gaps
            self.damage += share.damage
            self.found_files |= bool(share.files or share.unopened)
            yield [target for file in share.files if (target := plan_file(*file, query))]

    def _hits(self, target: SearchTarget, joiner: ScanJoiner, pipeline: ScanPipeline) -> Iterator[Hit]:
        for number, (cut, extent) in enumerate(target.cuts):
            if joiner.is_done:
                return
            if extent is not None and (found := pipeline.scan_of((target, number))):
                yield from joiner.feed(found, cut.offset, cut.offset + cut.length)
            else:
                yield from self._read_again(target, cut, joiner, pipeline)
        yield from joiner.interrupt()

    def _read_again(
        self, target: SearchTarget, cut: FrameSlice, joiner: ScanJoiner, pipeline: ScanPipeline
    ) -> Iterator[Hit]:
        """The reader follows a merge, tries other copies, and names what is lost."""
        at = cut.offset
        try:
            for chunk in target.log.reader.read(target.generation, at, at + cut.length):
                found = scan(
                    pipeline.query,
                    chunk,
                    FrameSlice(at, len(chunk), 0, cut.window),
                    pipeline.detail,
                )
                yield from joiner.feed(found, at, at + len(chunk))
                at += len(chunk)
        except DamageError as error:
            self.damage.append(str(error))
        else:
            if at < cut.offset + cut.length:
                self.damage.append(f"Bytes {at}-{cut.offset + cut.length} of {target.path} left the archive.")
        if at < cut.offset + cut.length:
            yield from joiner.interrupt()


class DirectoryScope(NamedTuple):
    """One directory's part of a search. A file is a log, one of its generations, and that one's path."""

    files: list[tuple[LogFile, Generation, str]]
    gaps: list[Gap]
    damage: list[str]
    unopened: int = 0  # Directories that were left shut, since they are of another time.


def directory_scopes(store: Store, selection: Selection | None, query: Query) -> Iterator[DirectoryScope]:
    """Of what a REF stands for, or of every run, newest first."""
    if selection is not None and selection.kind != "run":
        logs = selection.files()
        for directory in selection.directories():
            own = [log for log in logs if log.reader is directory.reader]
            if not query.nodes or _nodes_named(directory.place, query.nodes):
                yield _share(directory, own, query, narrowed=selection.kind not in ("node", "pod"))
        return
    together = _OPENED_TOGETHER_IN_A_BUCKET if store.is_remote else 1
    for view in _views(store, query.cluster) if selection is None else [selection.view]:
        wanted = [place for place in view.places if not query.nodes or _nodes_named(place, query.nodes)]
        places = [place for place in wanted if not _is_outside_its_time(view.key.run, place, query)]
        yield DirectoryScope([], [], [], unopened=len(wanted) - len(places))
        for first in range(0, len(places), together):
            batch = places[first : first + together]
            for directory in fetch_each(store, partial(LogDirectory, store, view.key), batch):
                yield _share(directory, directory.logs, query, narrowed=False)


def _views(store: Store, cluster: str | None) -> Iterator[RunView]:
    for key in sorted(list_runs(store), key=lambda key: (key.run, key.cluster), reverse=True):
        if cluster in (None, key.cluster):
            yield RunView(store, key)


def _is_outside_its_time(run: str, place: DirectorySummary, query: Query) -> bool:
    """An unsealed writer's summary may be behind its segments."""
    summaries = [one.summary for one in place.heard]
    if query.until is not None and query.until < min(run_not_begun_before(run), place.started):
        return True
    return query.since is not None and all(s.life.seal and 0 < s.last_write < query.since for s in summaries)


def _nodes_named(place: DirectorySummary, names: Sequence[str]) -> set[str | None]:
    """None stands for the files that are no single node's."""
    whole = any(place.facts.get(fact) in names for fact in ("host", "pod"))
    found: set[str | None] = {
        node["id"]
        for node in place.node_records
        if whole
        or node["id"].startswith(tuple(names))
        or node.get("host") in names
        or node.get("ip") in names
    }
    return found | {None} if found or whole else set()


def _share(
    directory: LogDirectory, logs: Sequence[LogFile], query: Query, *, narrowed: bool
) -> DirectoryScope:
    if query.nodes:
        nodes = _nodes_named(directory.place, query.nodes)
        logs = [log for log in logs if log.node in nodes]
    files = [(log, *part) for log in logs for part in _generations_matching(log, query.files)]
    gaps = directory.gaps()
    if narrowed or query.files:
        names = {log.name for log, _, _ in files}
        gaps = [gap for gap in gaps if (logical_name(gap.file)[0] in names if gap.file else names)]
    return DirectoryScope(files, gaps, directory.reader.damage)


def _generations_matching(log: LogFile, globs: Sequence[str]) -> list[tuple[Generation, str]]:
    parts = [part for glob in globs if (part := matching_part(log, glob))] if globs else [log]
    wanted = {id(generation) for part in parts for generation in part.generations}
    return [pair for pair in zip(log.generations, log.paths, strict=True) if id(pair[0]) in wanted]
