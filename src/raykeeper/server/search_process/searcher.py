"""Starts searching processes, and holds them to their limits."""

from __future__ import annotations

import asyncio
import contextlib
import dataclasses
import sys
from dataclasses import dataclass, field
from typing import Literal

import psutil
from aiohttp import web

from raykeeper.errors import RaykeeperError
from raykeeper.history.search.query import Query
from raykeeper.json_codec import decode
from raykeeper.server.search_process.messages import (
    Answer,
    FileStart,
    FoundLine,
    SearchCoverage,
    SearchRequest,
    encode,
)

# With -m, a file in the server's working directory could stand in for a module.
_START = (
    "import sys; sys.path[:] = sys.argv[1:]; from raykeeper.server.search_process.child import main; main()"
)
_LONGEST_ANSWER = 1 << 20
_WEIGH_EVERY = 0.1


@dataclass(frozen=True)
class SearchLimits:
    """How many searches may run at once, and what each may take."""

    at_once: int = 2
    wait: float = 2.0  # For a turn. A browser starts a new search as it drops the old one.
    seconds: float = 30.0
    memory: int = 1 << 30
    hits: int = 500


@dataclass
class SearchResults:
    """The hits of one search. `cut` says why they are not all that there is."""

    files: list[tuple[FileStart, list[FoundLine]]] = field(default_factory=list)
    coverage: SearchCoverage = field(default_factory=SearchCoverage)
    cut: Literal["hits", "time", "memory", "busy", "usage", "error"] | None = None
    error: str = ""

    @property
    def hits(self) -> int:
        return sum(not line.is_context for _, lines in self.files for line in lines)


class Searcher:
    """Runs each search in a process of its own."""

    def __init__(self, limits: SearchLimits) -> None:
        self.limits = limits
        self._turns = asyncio.Semaphore(limits.at_once)
        self._children: set[asyncio.subprocess.Process] = set()
        self._stopping = False

    async def stop(self, _: web.Application) -> None:
        """As the server stops, while its loop can still reap them."""
        self._stopping = True
        for child in self._children:
            _kill(child)
        await asyncio.gather(*(child.wait() for child in self._children))

    async def search(self, location: str | None, run: tuple[str, str] | None, query: Query) -> SearchResults:
        """The pattern is not even compiled here. Cancelling this kills the process."""
        try:
            await asyncio.wait_for(self._turns.acquire(), self.limits.wait)
        except asyncio.TimeoutError:
            return SearchResults(cut="busy")
        try:
            order = SearchRequest(
                location, run, dataclasses.asdict(query), self.limits.hits, self.limits.seconds
            )
            return await self._carry_out(order)
        finally:
            self._turns.release()

    async def _carry_out(self, order: SearchRequest) -> SearchResults:
        results, pipe = SearchResults(), asyncio.subprocess.PIPE
        if self._stopping:
            return SearchResults(cut="error", error="The server is stopping.")
        try:
            # In its own session, so that Ctrl-C reaches only the server.
            child = await asyncio.create_subprocess_exec(
                sys.executable,
                "-c",
                _START,
                *sys.path,
                stdin=pipe,
                stdout=pipe,
                limit=_LONGEST_ANSWER,
                start_new_session=True,
            )
        except OSError as error:
            raise RaykeeperError(f"Cannot start a search: {error.strerror}. Try again later.") from None
        self._children.add(child)
        weighing = asyncio.ensure_future(self._weigh(child, results))
        try:
            await asyncio.wait_for(_converse(child, order, results), self.limits.seconds)
        except asyncio.TimeoutError:
            results.cut = results.cut or "time"
        finally:
            weighing.cancel()
            self._children.remove(child)
            _kill(child)
            await child.communicate()
        return results

    async def _weigh(self, child: asyncio.subprocess.Process, results: SearchResults) -> None:
        """A limit on address space would count what threads and allocators only reserve."""
        with contextlib.suppress(psutil.Error):
            process = psutil.Process(child.pid)
            while process.memory_info().rss <= self.limits.memory:
                await asyncio.sleep(_WEIGH_EVERY)
            results.cut = "memory"
            _kill(child)


async def _converse(child: asyncio.subprocess.Process, order: SearchRequest, results: SearchResults) -> None:
    assert child.stdin
    assert child.stdout
    child.stdin.write(encode(order))  # Not an argument: people search for secrets.
    child.stdin.close()
    while (line := await child.stdout.readline()).endswith(b"\n"):
        answer: Answer = decode(line, Answer)
        if isinstance(answer, FileStart):
            results.files.append((answer, []))
        elif isinstance(answer, FoundLine):
            results.files[-1][1].append(answer)
        elif isinstance(answer, SearchCoverage):
            results.coverage = answer
        else:
            results.cut, results.error = answer.cut or results.cut, answer.error
            return
    if results.cut is None:
        results.cut, results.error = "error", f"Its process ended with status {await child.wait()}."


def _kill(child: asyncio.subprocess.Process) -> None:
    # `child.kill` would poll, and so could take the exit status that asyncio is waiting for.
    if child.returncode is None:
        with contextlib.suppress(psutil.Error):
            psutil.Process(child.pid).kill()


SEARCHER = web.AppKey("searcher", Searcher)
