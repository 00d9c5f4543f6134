"""Scans frames in the order that suits the store, and gives the scans in the order of files."""

from __future__ import annotations

import os
import pickle
from collections import deque
from collections.abc import Callable, Iterator
from typing import IO

from raykeeper.archive.fanout import FanOut
from raykeeper.errors import RaykeeperError
from raykeeper.history.search.plan import Address, SearchTarget, by_frame
from raykeeper.history.search.query import Query
from raykeeper.history.search.scan import Detail, ScanBatch, SliceScan, scan_batch

_MOST_FILES_A_BATCH = 2000
# Even a small frame takes a request, and those of one batch wait for each other.
_REQUEST_AS_BYTES = 1 << 20
MOST_IN_MEMORY = 32 << 20
_BLOCK_OVERHEAD = 180


class ScanBacklog:
    """Scans that wait for their file's turn, since files share frames and a frame is decompressed only once.

    Past a limit, they wait in a temporary file that has no name.
    """

    def __init__(self) -> None:
        self._held: dict[Address, tuple[SliceScan | None, int]] = {}
        self._size = 0
        self._spilled: dict[Address, int] = {}
        self._file: IO[bytes] | None = None

    def __contains__(self, address: Address) -> bool:
        return address in self._held or address in self._spilled

    def put(self, address: Address, scan: SliceScan | None) -> None:
        size = 0
        if scan is not None:
            size = len(scan.head) + len(scan.tail) + sum(len(b[2]) + _BLOCK_OVERHEAD for b in scan.blocks)
        if not self._held or self._size + size <= MOST_IN_MEMORY:
            self._held[address] = scan, size
            self._size += size
            return
        import tempfile  # Slow to import, and seldom needed.

        try:
            self._file = self._file or tempfile.TemporaryFile()  # noqa: SIM115
            self._spilled[address] = self._file.seek(0, os.SEEK_END)
            pickle.dump(scan, self._file)
            self._file.flush()
        except OSError as error:
            raise RaykeeperError(
                f"Cannot keep lines in a temporary file: {error.strerror}. "
                "Set TMPDIR to a folder with room, or search fewer files with --file."
            ) from None

    def pop(self, address: Address) -> SliceScan | None:
        if self._file is None or address not in self._spilled:
            scan, size = self._held.pop(address, (None, 0))
            self._size -= size
            return scan
        self._file.seek(self._spilled.pop(address))
        loaded: SliceScan | None = pickle.load(self._file)
        if not self._spilled:
            self.close()
        return loaded

    def close(self) -> None:
        if self._file is not None:
            self._file.close()
            self._file = None


class ScanPipeline:
    """Scans frames ahead of the reader, and gives each scan when its file's turn comes."""

    def __init__(
        self,
        fan_out: FanOut,
        query: Query,
        groups: Iterator[list[SearchTarget]],
        before_waiting: Callable[[], None],
        detail: Detail,
    ) -> None:
        self._before_waiting = before_waiting
        self.query, self.detail = query, detail
        self._planned: deque[SearchTarget] = deque()
        self._sent: deque[list[Address]] = deque()
        self._backlog = ScanBacklog()
        self._results = fan_out.map(scan_batch, self._batches(groups, fan_out.batch_size))

    def targets(self) -> Iterator[SearchTarget]:
        while self._planned or self._receive():
            if self._planned:
                target = self._planned.popleft()
                yield target
                target.is_done = True
                for number in range(len(target.cuts)):
                    self._backlog.pop((target, number))

    def scan_of(self, address: Address) -> SliceScan | None:
        while address not in self._backlog and self._receive():
            pass
        return self._backlog.pop(address)

    def close(self) -> None:
        self._results.close()
        self._backlog.close()

    def _receive(self) -> bool:
        self._before_waiting()
        if (scans := next(self._results, None)) is None:
            return False
        for address, found in zip(self._sent.popleft(), scans, strict=True):
            if not address[0].is_done:
                self._backlog.put(address, found)
        return True

    def _batches(self, groups: Iterator[list[SearchTarget]], batch_size: int) -> Iterator[ScanBatch]:
        batch = ScanBatch(self.query, self.detail, [])
        addresses: list[Address] = []
        size = files = 0

        def seal() -> ScanBatch:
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
