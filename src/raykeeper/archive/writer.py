"""One life of one writer, and the pace of its link to the store. Only this code adds to its prefix."""

from __future__ import annotations

import threading
import time
from collections import deque
from collections.abc import Iterable, Iterator, Sequence

from raykeeper.archive.keys import RunKey, SegmentKey, new_id, new_successor, summary_key
from raykeeper.archive.records import SiteSummary
from raykeeper.archive.segment import LARGEST_FLUSH, SegmentBuilder, pack, read_segment
from raykeeper.archive.segment_merge import (
    FAN_IN,
    FULL_SEGMENT,
    StoredSegment,
    plan_last_merge,
    plan_merge,
    store_merged,
)
from raykeeper.archive.stores.directory import DirectoryStore
from raykeeper.archive.stores.protocol import Store, StoreEntry, fetch_each, repeat_while_slow
from raykeeper.errors import DamageError, MissingObjectError, StoreError, StoreFullError

_FIRST_BUDGET, _LEAST_BUDGET = 64 << 10, 16 << 10
_MOST_GROWTH = 16
_SHORTEST_TARGET, _LONGEST_TARGET = 2.0, 12.0
_SMALL = 32 << 10  # A request of this size mostly measures the store's latency.
_LATENCIES_IN_TARGET = 3

_LAST_MERGE_BUDGET = 2 << 20


class Throughput:
    """An estimate of how fast a store moves bytes.

    The `budget` is the bytes that pass in about 2 s, or in a few round trips if those take longer.

    It starts small, and a fast link brings it to its ceiling in two requests.
    """

    def __init__(self) -> None:
        self.budget = _FIRST_BUDGET
        self._latencies: deque[float] = deque(maxlen=4)

    def observe(self, size: int, seconds: float) -> None:
        if size <= _SMALL:
            self._latencies.append(seconds)
        latency = min(self._latencies, default=0.0)
        target = min(_LONGEST_TARGET, max(_SHORTEST_TARGET, _LATENCIES_IN_TARGET * latency))
        fits = int(size * target / max(seconds, 1e-6))
        if seconds <= target:
            # A shaper lets a short burst through at any speed, so a small request proves little.
            self.budget = min(LARGEST_FLUSH, max(self.budget, min(fits, _MOST_GROWTH * size)))
        elif size > _LEAST_BUDGET:
            self.budget = max(_LEAST_BUDGET, min(self.budget, fits))


class MeteredStore:
    """A store that times its uploads, and keeps only as many downloads in flight as the link takes."""

    def __init__(self, store: Store) -> None:
        self.location, self.is_default, self.is_remote = store.location, store.is_default, store.is_remote
        self.downloaded = 0  # Bytes so far.
        self.wrote_at = 0.0  # When a put last succeeded.
        self._store = store
        self._up, self._down = Throughput(), Throughput()
        self._changed = threading.Condition()
        self._in_flight = 0
        self._is_closed = False
        self._room: int | None = None

    @property
    def budget(self) -> int:
        """How large the next upload should be."""
        most = self._up.budget if self.is_remote else LARGEST_FLUSH
        # Half, since a segment overshoots its budget and others write to the disk too.
        return most if self._room is None else min(most, max(_LEAST_BUDGET, self._room // 2))

    def measure_room(self) -> None:
        """Fit the budget to the disk, as each put does. It can hang like any call to the store."""
        if isinstance(self._store, DirectoryStore):
            self._room = self._store.room()

    def close(self) -> None:
        """Fail the downloads that wait, since the process cannot exit before their threads do."""
        with self._changed:
            self._is_closed = True
            self._changed.notify_all()

    def put(self, key: str, data: bytes | Iterable[bytes]) -> None:
        began, size, making = time.monotonic(), 0, 0.0

        def timed(chunks: Iterable[bytes]) -> Iterator[bytes]:
            nonlocal size, making
            asked = time.monotonic()
            for chunk in chunks:
                size, making = size + len(chunk), making + time.monotonic() - asked
                yield chunk
                asked = time.monotonic()

        if isinstance(data, bytes):
            size = len(data)
        elif isinstance(data, list | tuple):
            size = sum(len(chunk) for chunk in data)
        else:
            data = timed(data)
        self._store.put(key, data)
        self.wrote_at = time.time()
        with self._changed:
            self._up.observe(size, time.monotonic() - began - making)
        self.measure_room()

    def get(self, key: str, start: int = 0, end: int | None = None) -> bytes:
        if end is None or not self.is_remote:
            return self._store.get(key, start, end)
        size = end - start
        with self._changed:
            self._changed.wait_for(
                lambda: self._is_closed or not self._in_flight or self._in_flight + size <= self._down.budget
            )
            if self._is_closed:
                raise StoreError(f"Reading from {self.location} was given up.")
            self._in_flight += size
            began, before = time.monotonic(), self.downloaded
        data = b""
        try:
            data = self._store.get(key, start, end)
            return data
        finally:
            with self._changed:
                self._in_flight -= size
                self.downloaded += len(data)
                if data:  # Counted with all that shared the link meanwhile.
                    self._down.observe(self.downloaded - before, time.monotonic() - began)
                self._changed.notify_all()

    def entries(self, prefix: str) -> list[StoreEntry]:
        return self._store.entries(prefix)

    def folders(self, prefix: str) -> list[str]:
        return self._store.folders(prefix)

    def delete(self, keys: Sequence[str]) -> None:
        self._store.delete(keys)

    def sweep(self, prefix: str, before: float) -> None:
        self._store.sweep(prefix, before)


class ArchiveWriter:
    """Stores the segments and summaries of one site.

    `append`, `publish` and `merge` may each run on a thread of its own.

    A put that failed may still have landed. So a failed call is repeated with the same content,
    and a name never stands for two different objects.
    """

    def __init__(
        self, store: Store, run: RunKey, site: str, *, fan_in: int = FAN_IN, full: int = FULL_SEGMENT
    ) -> None:
        self.id = new_id()
        self.run = run
        self.site = site
        self.flushes = 0
        self.link = MeteredStore(store)
        self._fan_in = fan_in
        self._full = full
        self._lock = threading.Lock()
        self._segments: list[StoredSegment] = []
        self._merging: list[StoredSegment] = []
        self._merged_sources: list[str] = []
        self._revision = 0
        self._summaries: list[str] = []

    def successor(self, after: str = "") -> ArchiveWriter:
        """The next writer of this site, on the same link."""
        writer = ArchiveWriter(self.link, self.run, self.site, fan_in=self._fan_in, full=self._full)
        writer.id, writer.link = new_successor(max(after, self.id)), self.link
        return writer

    def new_segment(self) -> SegmentBuilder:
        """A builder that is full at what the link takes in a few seconds."""
        return SegmentBuilder(self.link.budget)

    def append(self, parts: Sequence[bytes]) -> None:
        """Store the next segment. After a failure, call again with the same parts."""
        key = SegmentKey(self.run, self.site, self.id, self.flushes + 1, self.flushes + 1)
        repeat_while_slow(lambda: self.link.put(str(key), parts))
        with self._lock:
            self._segments.append(StoredSegment(key, sum(map(len, parts))))
        self.flushes += 1

    def publish(self, summary: SiteSummary) -> None:
        """Replace this writer's summary."""
        self._revision += 1
        self._summaries.append(summary_key(self.run, self.site, self.id, self._revision))
        repeat_while_slow(lambda: self.link.put(self._summaries[-1], pack([summary])))
        if older := self._summaries[:-1]:
            self.link.delete(older)
            del self._summaries[:-1]

    def wants_merge(self) -> bool:
        return bool(self._merged_sources or self._merging or self._plan(last=False))

    def merge(self, *, last: bool = False, is_hurried: bool = True) -> None:
        """Do one merge, if one is due. Sources go only once their replacement is durable."""
        self._merging = sources = self._merging or self._plan(last=last, is_hurried=is_hurried)
        if sources:
            try:
                link = self.link
                segments = fetch_each(link, lambda one: read_segment(link, str(one.key), one.size), sources)
                merged = store_merged(link, sources[0].key._replace(last=sources[-1].key.last), segments)
            except (DamageError, MissingObjectError, StoreFullError) as error:
                # Leave them as they are, and go on merging what comes after.
                with self._lock:
                    del self._segments[: self._segments.index(sources[-1]) + 1]
                self._merging = []
                if isinstance(error, DamageError):
                    raise
                return  # A compactor took them while we were silent, or can once there is room.
            with self._lock:
                start = self._segments.index(sources[0])
                self._segments[start : start + len(sources)] = [merged]
            self._merged_sources += [str(source.key) for source in sources]
            self._merging = []
        if self._merged_sources:
            self.link.delete(self._merged_sources)
            self._merged_sources = []

    def _plan(self, *, last: bool, is_hurried: bool = True) -> list[StoredSegment]:
        budget = self.link.budget
        # On a slow link a backlog's segments are final, so that its bytes cross only once.
        full = self._full if budget >= LARGEST_FLUSH else min(self._full, budget // 2)
        with self._lock:
            if last:
                return plan_last_merge(
                    self._segments, min(budget, _LAST_MERGE_BUDGET) if is_hurried else full
                )
            return plan_merge(self._segments, fan_in=self._fan_in, full=full)
