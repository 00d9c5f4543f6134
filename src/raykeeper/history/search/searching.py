"""A search from start to end: plan by the index, scan frames side by side, and give lines in order."""

from __future__ import annotations

import contextlib
import dataclasses
from collections import deque
from collections.abc import Generator, Iterator

from raykeeper.archive.fanout import FanOut, LocalFanOut
from raykeeper.errors import DamageError
from raykeeper.history.archive import Archive
from raykeeper.history.model import Gap
from raykeeper.history.refs import LAST
from raykeeper.history.search.backlog import Backlog
from raykeeper.history.search.matcher import Span, matcher_for
from raykeeper.history.search.planning import Address, Target, by_frame, plan_file
from raykeeper.history.search.query import Hit, Query, Tally
from raykeeper.history.search.scanning import Batch, Cut, Scan, scan, scan_batch
from raykeeper.history.search.scope import shares
from raykeeper.history.search.stitching import Stitcher
from raykeeper.history.selection import Selection

_MOST_FILES_A_BATCH = 2000
# Even a small frame takes a request, and those of one batch wait for each other.
_REQUEST_AS_BYTES = 1 << 20


def search(
    archive: Archive, query: Query | str, ref: Selection | str | None = LAST, *, fan_out: FanOut | None = None
) -> Search:
    """Search what a REF stands for, or with None every run. A bad pattern raises `UsageError` at once."""
    query = Query(query) if isinstance(query, str) else query
    matcher_for(query)
    selection = archive.find(ref) if isinstance(ref, str) else ref
    return Search(archive, query, selection, fan_out or LocalFanOut(archive.store))


class Search:
    """Iterate for hits: file by file, each in order. All that is intact comes before any `DamageError`.

    `gaps`, `damage`, `selected` (a count of lines) and `found_files` fill as it goes.
    `found_files` stays false if the REF, `files` and `nodes` left nothing to search at any time.
    """

    def __init__(self, archive: Archive, query: Query, selection: Selection | None, fan_out: FanOut) -> None:
        self.query = query
        self.gaps: list[Gap] = []
        self.damage: list[str] = []
        self.selected = 0
        self.found_files = False
        self._store, self._selection, self._fan_out = archive.store, selection, fan_out

    def __iter__(self) -> Generator[Hit, None, None]:
        with contextlib.closing(self._files(self.query, counting=False)) as files:
            for _, _, hits in files:
                yield from hits

    def counts(self) -> Generator[Tally, None, None]:
        """How many lines of each file are selected, also where none is."""
        query = dataclasses.replace(self.query, before=0, after=0, numbered=False)
        with contextlib.closing(self._files(query, counting=True)) as files:
            for target, stitcher, hits in files:
                deque(hits, maxlen=0)
                yield Tally(target.log, target.path, stitcher.selected)

    def spans(self, hit: Hit) -> list[Span]:
        """Where the pattern matches in a hit's text."""
        return list(matcher_for(self.query).spans(hit.text))

    def _files(
        self, query: Query, *, counting: bool
    ) -> Generator[tuple[Target, Stitcher, Iterator[Hit]], None, None]:
        self.gaps, self.damage, self.selected = [], [], 0
        with contextlib.closing(_Pipeline(self._fan_out, query, self._targets(query), counting)) as pipeline:
            for target in pipeline.targets():
                stitcher = Stitcher(query, target.log, target.path, target.window, counting=counting)
                yield target, stitcher, self._hits(target, stitcher, pipeline)
                self.selected += stitcher.selected
        if self.damage:
            raise DamageError("\n".join(dict.fromkeys(self.damage)))

    def _targets(self, query: Query) -> Iterator[list[Target]]:
        for share in shares(self._store, self._selection, query):
            self.gaps += share.gaps
            self.damage += share.damage
            self.found_files |= bool(share.files or share.unopened)
            yield [target for log, number in share.files if (target := plan_file(log, number, query))]

    def _hits(self, target: Target, stitcher: Stitcher, pipeline: _Pipeline) -> Iterator[Hit]:
        for number, (cut, extent) in enumerate(target.cuts):
            if stitcher.is_done:
                return
            if extent is not None and (found := pipeline.scan_of((target, number))):
                yield from stitcher.feed(found, cut.offset, cut.offset + cut.length)
            else:
                yield from self._read_again(target, cut, stitcher, pipeline)
        yield from stitcher.interrupt()

    def _read_again(self, target: Target, cut: Cut, stitcher: Stitcher, pipeline: _Pipeline) -> Iterator[Hit]:
        """The reader follows a merge, tries other copies, and names what is lost."""
        at = cut.offset
        try:
            for chunk in target.log.reader.read(target.generation, at, at + cut.length):
                found = scan(
                    pipeline.query, chunk, Cut(at, len(chunk), 0, cut.window), counting=pipeline.counting
                )
                yield from stitcher.feed(found, at, at + len(chunk))
                at += len(chunk)
        except DamageError as error:
            self.damage.append(str(error))
        else:
            if at < cut.offset + cut.length:
                self.damage.append(f"Bytes {at}-{cut.offset + cut.length} of {target.path} left the archive.")
        if at < cut.offset + cut.length:
            yield from stitcher.interrupt()


class _Pipeline:
    """Frames are scanned in the order that suits the store. This gives the scans in the order of files."""

    def __init__(self, fan_out: FanOut, query: Query, groups: Iterator[list[Target]], counting: bool) -> None:
        self.query, self.counting = query, counting
        self._planned: deque[Target] = deque()
        self._sent: deque[list[Address]] = deque()
        self._backlog = Backlog()
        self._results = fan_out.map(scan_batch, self._batches(groups, fan_out.batch_size))

    def targets(self) -> Iterator[Target]:
        while self._planned or self._receive():
            if self._planned:
                target = self._planned.popleft()
                yield target
                target.is_done = True
                for number in range(len(target.cuts)):
                    self._backlog.pop((target, number))

    def scan_of(self, address: Address) -> Scan | None:
        while address not in self._backlog and self._receive():
            pass
        return self._backlog.pop(address)

    def close(self) -> None:
        self._results.close()
        self._backlog.close()

    def _receive(self) -> bool:
        if (scans := next(self._results, None)) is None:
            return False
        for address, found in zip(self._sent.popleft(), scans, strict=True):
            if not address[0].is_done:
                self._backlog.put(address, found)
        return True

    def _batches(self, groups: Iterator[list[Target]], batch_size: int) -> Iterator[Batch]:
        batch = Batch(self.query, self.counting, [])
        addresses: list[Address] = []
        size = files = 0

        def seal() -> Batch:
            nonlocal batch, addresses, size, files
            self._sent.append(addresses)
            full, batch = batch, batch._replace(frames=[])
            addresses, size, files = [], 0, 0
            return full

        for targets in groups:
            self._planned += targets
            files += len(targets)
            for segment, wanted in by_frame(targets):
                batch.frames.append((segment, [target.cuts[number][0] for target, number in wanted]))
                addresses += wanted
                size += max(segment.contents.frames[0].raw, _REQUEST_AS_BYTES if segment.body is None else 0)
                if size >= batch_size:
                    yield seal()
            if files >= _MOST_FILES_A_BATCH:
                yield seal()
        yield seal()
