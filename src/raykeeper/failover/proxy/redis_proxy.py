"""The GCS's only way to Redis. It holds a reply until the replicas have the write, and splits large values.

The commands that have arrived on a connection are passed on as one batch, and share one wait.
"""

from __future__ import annotations

import asyncio
import contextlib
import socket
from collections.abc import AsyncIterator, Awaitable, Callable, Iterator
from functools import partial

from raykeeper.failover.election.peer_monitor import BEAT
from raykeeper.failover.peers import majority_of
from raykeeper.failover.proxy import large_values
from raykeeper.failover.proxy.tcp_relay import HANDSHAKE_SECONDS, accept_all
from raykeeper.failover.redis.resp import CRLF, Reply, RespConnection, RespError, encode, number_in

# How long a replica may hold up a write, or a window of a large value, before it is left out.
PATIENCE_MS, BULK_PATIENCE_MS = 250, 2000
_PROBE_MS = 100
_PROBE = b"raykeeper:probe"

_MOST_COMMANDS, _MOST_BYTES = 256, 1 << 20  # In a batch.
_UPKEEP_INTERVAL = 1.0
# Any other command is taken for a write.
_READS = frozenset(b"PING INFO GET EXISTS SCAN HGET HMGET HEXISTS HSCAN HGETALL HKEYS HVALS HLEN".split())
_PUTS = (b"HSET", b"HSETNX")
# Among the strings of a reply: the first that is a value of a hash, and the step to the next.
_VALUES = {b"HGET": (0, 1), b"HMGET": (0, 1), b"HVALS": (0, 1), b"HGETALL": (1, 2), b"HSCAN": (2, 2)}


class ReplicaQuorum:
    """Runs commands on the primary, and waits for the replicas that must confirm them.

    That is all of them, so that it does not matter which one Sentinel promotes. One that is slow to confirm
    is left out until it has caught up. A majority of the peers must then have the write, and the lease must
    hold. Sentinel prefers the replica that has received the most.
    """

    def __init__(self, peers: int, has_lease: Callable[[], bool]) -> None:
        self._all = peers - 1
        self._fewest = majority_of(peers) - 1
        self._has_lease = has_lease
        self.in_step = self._fewest

    def forget(self) -> None:
        """A new head should not wait for the machine that the last one was lost with."""
        self.in_step = self._fewest

    async def execute(
        self,
        redis: RespConnection,
        commands: list[bytes],
        client: RespConnection,
        patience_ms: int = PATIENCE_MS,
    ) -> list[Reply]:
        """Give the replies once no failover can undo the commands. It waits for as long as `client` does."""
        await redis.send(b"".join([*commands, _wait(self.in_step, patience_ms)]))
        replies = [await redis.reply() for _ in commands]
        while (copies := await _copies(redis)) < self._all:
            if copies < self._fewest or not self._has_lease():
                client.require_open()
                await redis.send(_wait(self._all, _PROBE_MS))
            elif copies < self.in_step:
                self.in_step = copies
                # Should they all lose power now, only the beat will show which replica was left out.
                await redis.send(encode(b"INCR", BEAT.encode()) + _wait(copies, patience_ms))
                await redis.reply()
            else:
                break
        return replies

    async def readmit(self, redis: RespConnection) -> None:
        """Wait from now on for those that keep up again. `redis` is a connection that holds up no client."""
        if self.in_step < self._all:
            # WAIT is about the connection's own last write.
            await redis.call((b"INCR", _PROBE))
            await redis.send(_wait(self._all, _PROBE_MS))
            copies = await _copies(redis)
            self.in_step = max(self.in_step, min(copies, self._all))


async def _copies(redis: RespConnection) -> int:
    if (line := await redis.line()).startswith(b"-"):
        raise RespError(f"Redis is no longer the primary ({line[1:].decode(errors='replace')})")
    return number_in(line, b":")


def _wait(copies: int, milliseconds: int) -> bytes:
    return encode(b"WAIT", b"%d" % copies, b"%d" % milliseconds)


class _Underway:
    """Pieces of work that others can wait for."""

    def __init__(self) -> None:
        self._ends: set[asyncio.Future[None]] = set()

    @contextlib.contextmanager
    def one(self) -> Iterator[None]:
        self._ends.add(end := asyncio.get_running_loop().create_future())
        try:
            yield
        finally:
            self._ends.remove(end)
            end.set_result(None)

    async def wait(self) -> None:
        """For those that have begun by now."""
        if self._ends:
            await asyncio.wait(set(self._ends))


class RedisProxy:
    """Serves the GCS's connections to this peer's Redis."""

    def __init__(
        self,
        listener: socket.socket,
        admits: Callable[[socket.socket], Awaitable[bool]],
        log_in: Callable[[], Awaitable[socket.socket]],
        replicas: ReplicaQuorum,
        on_progress: Callable[[], None],
    ) -> None:
        """`on_progress` is called as a large value passes. The connection's other commands wait behind it."""
        self._on_progress = on_progress
        self._listener = listener
        self._admits = admits
        self._log_in = log_in
        self._replicas = replicas
        self._clients: set[RespConnection] = set()
        self._to_redis: set[RespConnection] = set()
        self._chores: list[asyncio.Task[None]] = []
        self._batches, self._writes = _Underway(), _Underway()
        self._cursor = b"0"

    async def serve(self) -> None:
        await accept_all(self._listener, self._serve_client)

    def cut_all(self) -> None:
        for connection in (*self._clients, *self._to_redis):
            connection.close()

    async def _serve_client(self, near: socket.socket) -> None:
        try:
            if not await asyncio.wait_for(self._admits(near), HANDSHAKE_SECONDS):
                raise PermissionError
            client = await RespConnection.over(near)
        except (OSError, asyncio.TimeoutError):
            near.close()
            return
        with self._attending(client), contextlib.suppress(OSError):
            async with self._redis() as redis:
                try:
                    while True:
                        await self._serve_batch(client, redis)
                except RespError as error:
                    print(f"Hanging up on the GCS: {error}.", flush=True)

    @contextlib.contextmanager
    def _attending(self, client: RespConnection) -> Iterator[RespConnection]:
        """The chores run only while there is a client: a handover waits for our connections to close."""
        if not self._clients:
            chores = (self._replicas.readmit, self._sweep)
            self._chores = [asyncio.create_task(self._repeat(chore)) for chore in chores]
        self._clients.add(client)
        try:
            yield client
        finally:
            client.close()
            self._clients.remove(client)
            if not self._clients:
                self._replicas.forget()
                for chore in self._chores:
                    chore.cancel()

    @contextlib.asynccontextmanager
    async def _redis(self) -> AsyncIterator[RespConnection]:
        self._to_redis.add(redis := await RespConnection.over(await self._log_in()))
        try:
            yield redis
        finally:
            redis.close()
            self._to_redis.remove(redis)

    async def _serve_batch(self, client: RespConnection, redis: RespConnection) -> None:
        first = await client.line()
        with self._batches.one():
            batch = [await self._read_command(first, client, redis)]
            size = sum(map(len, batch[0]))
            while client.has_command and len(batch) < _MOST_COMMANDS and size < _MOST_BYTES:
                batch.append(await self._read_command(await client.line(), client, redis))
                size += sum(map(len, batch[-1]))
            # What a GCS left unsent when it died must not land on top of its successor's writes.
            client.require_open()
            commands = [encode(*words) for words in batch]
            if all(words[0].upper() in _READS for words in batch):
                await redis.send(b"".join(commands))
                replies = [await redis.reply() for _ in commands]
            else:
                with self._writes.one():
                    replies = await self._replicas.execute(redis, commands, client)
            await self._writes.wait()  # The replies may show what another connection has just written.
            await _send_replies(batch, replies, redis, client, self._on_progress)

    async def _read_command(self, line: bytes, client: RespConnection, redis: RespConnection) -> list[bytes]:
        """A large value is stored as it arrives, and its reference takes its place."""
        if not line.startswith(b"*") and line.split():
            return line.split()
        if (count := number_in(line, b"*")) < 1:
            raise RespError("a command is empty")
        words: list[bytes] = []
        execute = partial(self._store_chunks, redis, client)
        for place in range(count):
            if (size := number_in(await client.line(), b"$")) < 0:
                raise RespError("a command lacks a word")
            is_value = place >= 3 and place % 2 == 1 and words[0].upper() in _PUTS
            if is_value and size >= large_values.LARGE:
                word = await large_values.store(
                    words[1], words[-1], size, lambda count, last: client.read(count, is_last=last), execute
                )
            else:
                word = await client.read(size)
                if is_value and large_values.is_reference(word):  # It must not be taken for one.
                    word = await large_values.store(words[1], words[-1], size, _giving(word), execute)
            words.append(word)
        return words

    async def _store_chunks(
        self, redis: RespConnection, client: RespConnection, commands: list[bytes]
    ) -> None:
        """No faster than the replicas take them, or Redis would have to keep them all a second time."""
        for ((line, _),) in await self._replicas.execute(redis, commands, client, BULK_PATIENCE_MS):
            number_in(line, b":")
        self._on_progress()

    async def _repeat(self, chore: Callable[[RespConnection], Awaitable[None]]) -> None:
        while True:
            with contextlib.suppress(OSError):
                async with self._redis() as redis:
                    while True:
                        await chore(redis)
                        await asyncio.sleep(_UPKEEP_INTERVAL)
            await asyncio.sleep(_UPKEEP_INTERVAL)

    async def _sweep(self, redis: RespConnection) -> None:
        """Delete the chunks of values that were replaced, deleted or never finished."""
        garbage: dict[bytes, bytes] = {}
        while True:
            self._cursor, entries = await large_values.index_page(redis, self._cursor)
            if entries:
                await self._batches.wait()  # One may be storing a value that nothing refers to yet.
            found = await large_values.unused(redis, entries)
            garbage |= found
            if self._cursor == b"0" or 4 * len(found) < len(entries):
                break
        if garbage:
            # Redis may have yet to read the last commands of a connection that was cut.
            await asyncio.sleep(_UPKEEP_INTERVAL)
            await self._batches.wait()  # One may be sending a value that has just been replaced.
            await large_values.delete(redis, list(await large_values.unused(redis, garbage)))


def _giving(value: bytes) -> Callable[[int, bool], Awaitable[bytes]]:
    return lambda *_: asyncio.sleep(0, value)


async def _send_replies(
    batch: list[list[bytes]],
    replies: list[Reply],
    redis: RespConnection,
    client: RespConnection,
    on_progress: Callable[[], None],
) -> None:
    pieces: list[bytes] = []
    for words, reply in zip(batch, replies, strict=True):
        first, step = _VALUES.get(words[0].upper(), (len(reply), 1))
        values = range(first, len(reply), step)
        place = -1
        for line, data in reply:
            place += line.startswith(b"$")
            if data is None:
                pieces += (line, CRLF)
            elif place in values and large_values.is_reference(data):
                await client.send(b"".join(pieces))
                pieces = []
                await large_values.send_value(data, redis, client, on_progress)
            else:
                pieces += (line, CRLF, data, CRLF)
    await client.send(b"".join(pieces))
