"""The run that an answer comes from, and what every answer needs: parameters, JSON and streamed logs."""

from __future__ import annotations

import asyncio
import contextlib
import hashlib
import re
from collections.abc import AsyncGenerator, Awaitable, Callable
from dataclasses import dataclass
from typing import Any, TypeVar

from aiohttp import web

from raykeeper.archive.keys import RunKey
from raykeeper.errors import RaykeeperError, UsageError
from raykeeper.history.logfile import LogFile
from raykeeper.history.selection import Selection
from raykeeper.json_codec import encode
from raykeeper.server.async_archive import AsyncArchive
from raykeeper.server.gateway.proxy import cut_off

T = TypeVar("T")

_TAGGED = re.compile(r"(.+)~([0-9a-f]{8})", re.DOTALL)

JsonAnswer = Callable[[web.Request, "ServedRun"], Awaitable[web.Response]]
Chunks = AsyncGenerator[bytes, None]
_POLL = 0.5


@dataclass(frozen=True)
class ServedRun:
    """One archived run that answers requests.

    Job and task ids repeat across runs. Beside a live Ray's own, they are `tagged`: 02000000~1a2b3c4d.
    """

    archive: AsyncArchive
    key: RunKey
    tagged: bool = False

    async def ask(self, question: Callable[[Selection], T]) -> T:
        return await self.archive.in_run(*self.key, question)

    async def answer(self, question: Callable[[Selection], Any]) -> web.Response:
        """Large answers take long to encode, so that too stays off the event loop."""
        return json_reply(await self.ask(lambda run: encode(question(run))))

    def tag(self, name: str) -> str:
        return f"{name}~{tag_of(self.key)}" if self.tagged else name

    def untag(self, name: str) -> str:
        return name.replace(f"~{tag_of(self.key)}", "")


def from_run(question: Callable[[web.Request, ServedRun, Selection], Any]) -> JsonAnswer:
    """Makes a route of a function that reads the open run. That is called on the archive's thread."""
    return lambda request, source: source.answer(lambda run: question(request, source, run))


def tag_of(key: RunKey) -> str:
    return hashlib.sha256("/".join(key).encode()).hexdigest()[:8]


def tag_in(name: str) -> str | None:
    match = _TAGGED.fullmatch(name)
    return match[2] if match else None


def json_reply(value: Any) -> web.Response:
    body = value if isinstance(value, bytes) else encode(value)
    return web.Response(body=body, content_type="application/json")


def number(request: web.Request, name: str, default: int, least: int, most: int) -> int:
    text = request.query.get(name, str(default))
    if not re.fullmatch(r"-?[0-9]{1,18}", text) or not least <= int(text) <= most:
        raise UsageError(f"{name} must be a whole number from {least} to {most}, not {text[:40]!r}.")
    return int(text)


def flag(request: web.Request, name: str) -> bool:
    return request.query.get(name, "").lower() in ("1", "true")


async def send(request: web.Request, response: web.StreamResponse, chunks: Chunks) -> web.StreamResponse:
    """An error before the first chunk is raised. After it, the client sees the connection break."""
    async with contextlib.aclosing(chunks):
        first = await anext(chunks, b"")
        try:
            await response.prepare(request)
            await response.write(first)
            async for chunk in chunks:
                await response.write(chunk)
        except (RaykeeperError, ConnectionError):
            cut_off(request)
    return response


async def follow(
    source: ServedRun, look: Callable[[Selection], tuple[LogFile | None, bool]], start: int
) -> Chunks:
    """`look` gives the log as it is now, and whether more may come. An empty chunk marks each wait."""
    while True:
        log, growing = await source.ask(look)
        if log is not None and log.size > start:
            async with contextlib.aclosing(source.archive.stream(log, start)) as chunks:
                async for chunk in chunks:
                    start += len(chunk)
                    yield chunk
        if not growing:
            return
        yield b""
        await asyncio.sleep(_POLL)
