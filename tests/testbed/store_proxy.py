"""An HTTP proxy in front of a loopback MinIO: it counts requests, delays them, and makes them fail."""

from __future__ import annotations

import asyncio
import contextlib
import random
import re
import socket
import struct
import threading
from collections import Counter
from dataclasses import dataclass, field
from urllib.parse import parse_qs, urlsplit

from tests.testbed.minio import Minio

_HEAD_END = b"\r\n\r\n"
_BUFFER = 1 << 20
_SLOW_DOWN = b"<Error><Code>SlowDown</Code><Message>Please reduce your request rate.</Message></Error>"
_REFUSAL = b"HTTP/1.1 503 Service Unavailable\r\nContent-Length: %d\r\n\r\n%s" % (len(_SLOW_DOWN), _SLOW_DOWN)


@dataclass(frozen=True)
class Faults:
    """The share of requests that meet each fault."""

    refuse: float = 0.0  # a 503
    reset_before: float = 0.0  # the store never sees the request
    reset_after: float = 0.0  # the store has acted, and the client gets part of the reply or none
    stall: float = 0.0  # held, then passed on even if the client has given up or died
    longest_stall: float = 5.0

    def draw(self, chance: random.Random) -> str | None:
        roll = chance.random()
        for fault in ("refuse", "reset_before", "reset_after", "stall"):
            roll -= getattr(self, fault)
            if roll < 0:
                return fault
        return None


@dataclass
class Traffic:
    """By kind: GET, PUT, LIST, DELETE and multipart. Bytes are those of bodies."""

    requests: Counter[str] = field(default_factory=Counter)
    uploaded: Counter[str] = field(default_factory=Counter)
    downloaded: Counter[str] = field(default_factory=Counter)
    faults: Counter[str] = field(default_factory=Counter)
    most_at_once: int = 0


class StoreProxy:
    """Use it in `with`, and give clients its `env`. Set `latency`, `faults` and `down` at any time."""

    def __init__(self, minio: Minio, *, latency: float = 0.0, faults: Faults | None = None, seed: int = 0):
        self.latency = latency
        self.faults = faults or Faults()
        #: An outage: every request is reset.
        self.down = False
        self._store = urlsplit(minio.env["AWS_ENDPOINT_URL"])
        self._listener = socket.create_server(("127.0.0.1", 0), backlog=1024)
        self.env = {**minio.env, "AWS_ENDPOINT_URL": f"http://127.0.0.1:{self._listener.getsockname()[1]}"}
        self._chance = random.Random(seed)
        self._traffic = Traffic()
        self._counting = threading.Lock()
        #: Requests that are waiting now.
        self.at_once = 0
        self._tasks: set[asyncio.Task[None]] = set()
        self._loop = asyncio.new_event_loop()
        self._closing = asyncio.Event()
        self._thread = threading.Thread(
            target=lambda: self._loop.run_until_complete(self._run()), daemon=True
        )

    def __enter__(self) -> StoreProxy:
        self._thread.start()
        return self

    def __exit__(self, *_: object) -> None:
        self._loop.call_soon_threadsafe(self._closing.set)
        self._thread.join()
        self._loop.close()

    def take_traffic(self) -> Traffic:
        """What has passed since the last call. A request is counted before its reply is sent."""
        with self._counting:
            traffic, self._traffic = self._traffic, Traffic()
        return traffic

    async def _run(self) -> None:
        server = await asyncio.start_server(self._serve, sock=self._listener, backlog=1024, limit=_BUFFER)
        await self._closing.wait()
        server.close()
        while others := asyncio.all_tasks() - {asyncio.current_task()}:
            for task in others:
                task.cancel()
            await asyncio.wait(others)

    async def _serve(self, reader: asyncio.StreamReader, client: asyncio.StreamWriter) -> None:
        store = _Upstream(self._store.hostname, self._store.port)
        self._tasks.add(task := asyncio.current_task())  # asyncio forgets it once the client has gone.
        task.add_done_callback(self._tasks.discard)
        try:
            with contextlib.suppress(OSError, asyncio.IncompleteReadError, asyncio.CancelledError):
                while True:
                    head = await reader.readuntil(_HEAD_END)
                    body = await _read_body(reader, head)
                    self.at_once += 1
                    try:
                        await self._answer(head, body, store, client)
                    finally:
                        self.at_once -= 1
        finally:
            store.close()
            _reset(client)

    async def _answer(self, head: bytes, body: bytes, store: _Upstream, client: asyncio.StreamWriter) -> None:
        kind, faults = _kind(head), self.faults
        fault = "outage" if self.down else faults.draw(self._chance)
        with self._counting:
            self._traffic.requests[kind] += 1
            self._traffic.uploaded[kind] += len(body)
            self._traffic.faults.update([fault] if fault else [])
            self._traffic.most_at_once = max(self._traffic.most_at_once, self.at_once)
        stall = (
            faults.longest_stall * self._chance.random() ** 4 if fault == "stall" else 0
        )  # Most are short.
        if delay := self.latency + stall:
            await asyncio.sleep(delay)
        if fault in ("outage", "reset_before"):
            raise ConnectionResetError
        reply = _REFUSAL if fault == "refuse" else await store.ask(head, body)
        if fault == "reset_after":
            reply = reply[: self._chance.choice([0, self._chance.randrange(len(reply))])]
        with self._counting:
            self._traffic.downloaded[kind] += len(reply.partition(_HEAD_END)[2])
        client.write(reply)
        await client.drain()
        if fault == "reset_after":
            raise ConnectionResetError


class _Upstream:
    """One client's connection to the store."""

    def __init__(self, host: str, port: int) -> None:
        self._address = host, port
        self._reader: asyncio.StreamReader | None = None
        self._writer: asyncio.StreamWriter | None = None

    async def ask(self, head: bytes, body: bytes) -> bytes:
        if self._reader is None or self._reader.at_eof():
            self.close()
            self._reader, self._writer = await asyncio.open_connection(*self._address, limit=_BUFFER)
        self._writer.write(head + body)
        reply = await self._reader.readuntil(_HEAD_END)
        return reply if head.startswith(b"HEAD ") else reply + await _read_body(self._reader, reply)

    def close(self) -> None:
        if self._writer:
            self._writer.transport.abort()


async def _read_body(reader: asyncio.StreamReader, head: bytes) -> bytes:
    """The body as it is sent, with any chunk sizes."""
    if length := re.search(rb"(?i)\r\ncontent-length: *(\d+)", head):
        return await reader.readexactly(int(length[1]))
    chunks = []
    more = bool(re.search(rb"(?i)\r\ntransfer-encoding: *chunked", head))
    while more:
        line = await reader.readuntil(b"\r\n")
        size = int(line.partition(b";")[0], 16)
        chunks += [line, await reader.readexactly(size + 2)]
        more = size > 0
    return b"".join(chunks)


def _kind(head: bytes) -> str:
    method, target, _ = head.decode("latin-1").split(" ", 2)
    query = parse_qs(urlsplit(target).query, keep_blank_values=True)
    if "uploads" in query or "uploadId" in query:
        return "multipart"
    if "list-type" in query:
        return "LIST"
    if "delete" in query:  # a batch, which is a POST
        return "DELETE"
    return "GET" if method == "HEAD" else method


def _reset(client: asyncio.StreamWriter) -> None:
    with contextlib.suppress(OSError):
        linger_for_no_time = struct.pack("ii", 1, 0)
        client.get_extra_info("socket").setsockopt(socket.SOL_SOCKET, socket.SO_LINGER, linger_for_no_time)
    client.transport.abort()
