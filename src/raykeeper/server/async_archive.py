"""The archive, for many requests at once. Nothing here blocks the event loop.

History's objects are for one thread at a time. So touch a `Selection`, or read a `LogFile`, only inside
a function given to `AsyncArchive`. A `LogFile` may be carried out, to be handed to `read` or `stream`.
"""

from __future__ import annotations

import asyncio
import contextlib
import time
import weakref
from collections import OrderedDict
from collections.abc import AsyncGenerator, Awaitable, Callable, Hashable
from dataclasses import dataclass, field
from typing import Any, TypeVar, cast

from aiohttp import web

from raykeeper.archive.catalog import is_pruned
from raykeeper.archive.keys import RunKey, is_valid_name
from raykeeper.archive.stores.location import open_store
from raykeeper.errors import RefError, StoreError
from raykeeper.history.archive import Archive
from raykeeper.history.logfile import LogFile
from raykeeper.history.model import Run
from raykeeper.history.overview import group_by_directory
from raykeeper.history.runview import RunView
from raykeeper.history.selection import Selection
from raykeeper.threads import in_background

T = TypeVar("T")

PATIENCE = 60.0
MOST_DOWNLOADS = 32
_THREADS = 4
_OPEN_RUNS = 8
_ANSWERS = 32
_FRESH_LIVE = 0.5
_FRESH_ENDED = 2.0  # A head that restarts with its state brings an ended run back.
_FRESH_LISTS = 1.0
_WRITE = 256 << 10


@dataclass
class _Opened:
    lock: asyncio.Lock
    selection: Selection | None = None
    live: bool = False
    stale_at: float = 0.0


@dataclass
class _Answer:
    lock: asyncio.Lock = field(default_factory=asyncio.Lock)
    value: Any = None
    stale_at: float = 0.0


class AsyncArchive:
    """An archive that is read on threads, with a cache and a time limit.

    Calls raise `RefError` for what is not there, and `StoreError` for a store that fails or hangs.
    """

    def __init__(self, location: str | None = None, patience: float = PATIENCE) -> None:
        self._store = open_store(location)
        self.location = self._store.location
        self.as_given = location  # For another process. The default archive need not exist yet.
        self._patience = patience
        self._threads = asyncio.Semaphore(_THREADS)
        self._downloads = asyncio.Semaphore(MOST_DOWNLOADS)
        self._opened: OrderedDict[RunKey, _Opened] = OrderedDict()
        self._answers: OrderedDict[Hashable, _Answer] = OrderedDict()
        # A download outlives its run's place in the cache, and must keep the same lock.
        self._locks: weakref.WeakValueDictionary[RunKey, asyncio.Lock] = weakref.WeakValueDictionary()

    async def runs(self) -> list[Run]:
        """Newest first. The list is shared: do not change it."""
        return await self.cached("runs", lambda archive: archive.runs())

    async def cached(self, key: Hashable, question: Callable[[Archive], T]) -> T:
        """Ask the whole archive. Callers with the same key share one answer for a second."""
        answer = _touch(self._answers, key, _Answer, _ANSWERS)

        def work() -> T:
            if time.monotonic() >= answer.stale_at:
                answer.value = question(Archive(self._store))
                answer.stale_at = time.monotonic() + _FRESH_LISTS
            return cast("T", answer.value)

        return await self._call(work, answer.lock)

    async def ask(self, question: Callable[[Archive], T]) -> T:
        """Ask the whole archive, which is opened for this call alone, so no lock is needed."""
        return await self._call(lambda: question(Archive(self._store)))

    async def resolve(self, ref: str, question: Callable[[Selection], T], within: str | None = None) -> T:
        """Call `question` on what a REF names."""
        return await self.ask(lambda archive: question(archive.find(ref, within)))

    async def in_run(self, cluster: str, run: str, question: Callable[[Selection], T]) -> T:
        """Call `question` on a whole run, which stays open and up to date between calls."""
        key = RunKey(cluster, run)
        if not (is_valid_name(cluster) and is_valid_name(run)):
            raise self._no_such_run(key)
        opened = _touch(self._opened, key, lambda: _Opened(self._lock(key)), _OPEN_RUNS)
        return await self._call(lambda: question(self._current(key, opened)), opened.lock)

    async def read(self, log: LogFile, reading: Callable[[LogFile], T]) -> T:
        """Call `reading` on a log that an earlier call gave."""
        return await self._call(lambda: reading(log), self._lock(RunKey(log.cluster, log.run)))

    async def stream(
        self, log: LogFile, start: int = 0, end: int | None = None
    ) -> AsyncGenerator[bytes, None]:
        """A byte range, counted through all rotations. It holds one frame at a time, and no lock between."""
        await self._in_time(
            self._downloads.acquire(), f"{MOST_DOWNLOADS} logs are being sent. Try again later."
        )
        try:
            pieces = log.chunks(start, end)
            while piece := await self.read(log, lambda _: next(pieces, b"")):
                for at in range(0, len(piece), _WRITE):
                    yield piece[at : at + _WRITE]
                del piece
        finally:
            self._downloads.release()

    def _current(self, key: RunKey, opened: _Opened) -> Selection:
        if opened.selection is not None and time.monotonic() < opened.stale_at:
            return opened.selection
        if is_pruned(self._store, key):
            raise self._no_such_run(key)
        if opened.selection is None:
            Archive(self._store)  # Refuses a format that we do not know.
            view = RunView(self._store, key)
            if not view.places:
                raise self._no_such_run(key)
            opened.selection = Selection("run", key.run, view)
        # A refresh makes the run work its tables out again, so spare one that has stopped.
        elif (
            opened.live
            or group_by_directory(opened.selection.view.catalog.read()) != opened.selection.view.places
        ):
            opened.selection.view.refresh()
        opened.live = opened.selection.state == "live"
        opened.stale_at = time.monotonic() + (_FRESH_LIVE if opened.live else _FRESH_ENDED)
        return opened.selection

    def _lock(self, key: RunKey) -> asyncio.Lock:
        return self._locks.setdefault(key, asyncio.Lock())

    async def _call(self, work: Callable[[], T], *locks: asyncio.Lock) -> T:
        late = f"{self.location} did not answer within {self._patience:g} s. Check its store, and try again."
        return await self._in_time(in_thread(work, *locks, self._threads), late)

    async def _in_time(self, waiting: Awaitable[T], message: str) -> T:
        try:
            return await asyncio.wait_for(waiting, self._patience)
        except asyncio.TimeoutError:
            raise StoreError(message) from None

    def _no_such_run(self, key: RunKey) -> RefError:
        return RefError(f"The archive holds no run {'/'.join(key)!r}. `raykeeper ls` lists the runs.")


_K = TypeVar("_K")


def _touch(cache: OrderedDict[_K, T], key: _K, make: Callable[[], T], most: int) -> T:
    entry = cache[key] = cache.pop(key) if key in cache else make()
    if len(cache) > most:
        cache.popitem(last=False)
    return entry


ARCHIVE = web.AppKey("archive", AsyncArchive)


async def in_thread(work: Callable[[], T], *guards: asyncio.Lock | asyncio.Semaphore) -> T:
    """Run `work` while holding `guards`, which stay held until it ends even if the caller gives up."""
    loop, ended = asyncio.get_running_loop(), asyncio.Event()

    def settle() -> None:
        held.close()
        ended.set()

    def wake(_call: object) -> None:
        with contextlib.suppress(RuntimeError):  # The loop has closed.
            loop.call_soon_threadsafe(settle)

    with contextlib.ExitStack() as taken:
        for guard in guards:
            await guard.acquire()
            taken.callback(guard.release)
        call = in_background(work)
        held = taken.pop_all()
    call.add_done_callback(wake)
    await ended.wait()
    return call.result()
