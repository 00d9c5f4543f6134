"""Passes requests to a live dashboard and its answers back, streamed in both directions."""

from __future__ import annotations

import asyncio
import contextlib
from collections.abc import AsyncIterator, Iterator, Mapping
from typing import Any

import aiohttp
from aiohttp import web
from multidict import CIMultiDict
from yarl import URL

from raykeeper.errors import RaykeeperError

_CONNECT = 5.0
_ASK = 30.0
_HOP_BY_HOP = frozenset(
    [
        "connection",
        "keep-alive",
        "proxy-authenticate",
        "proxy-authorization",
        "te",
        "trailer",
        "transfer-encoding",
        "upgrade",
        "expect",
        "sec-websocket-key",
        "sec-websocket-version",
        "sec-websocket-extensions",
        "sec-websocket-accept",
    ]
)
_ABOUT_THE_BODY = ("accept-encoding", "content-length", "range", "if-none-match", "if-modified-since")


class LiveDownError(RaykeeperError):
    """The live dashboard gave no answer."""


class DashboardProxy:
    """The gateway's connection to the live dashboard."""

    def __init__(self, url: str) -> None:
        self.url = url.rstrip("/")
        self._session = aiohttp.ClientSession(
            connector=aiohttp.TCPConnector(limit=0),
            cookie_jar=aiohttp.DummyCookieJar(),  # One client's login must never serve another.
            timeout=aiohttp.ClientTimeout(total=None, sock_connect=_CONNECT),
            auto_decompress=False,
            skip_auto_headers=("User-Agent", "Accept", "Accept-Encoding", "Content-Type"),
        )

    async def close(self) -> None:
        await self._session.close()

    async def send(
        self, request: web.Request, *, readable: bool = False, body: bytes | None = None
    ) -> aiohttp.ClientResponse:
        """The answer's head. `readable` asks for a whole, uncompressed body. The caller releases it."""
        with self._reaching():
            return await self._session.request(
                request.method,
                self._target(request.rel_url.raw_path_qs),
                headers=_end_to_end(request.headers, _ABOUT_THE_BODY if readable else ()),
                data=body or (request.content.iter_any() if request.body_exists else None),
                allow_redirects=False,
            )

    async def ask(self, request: web.Request, path: str) -> tuple[web.Response, Any]:
        """GET a path with the credentials of `request`. Gives the answer, and its JSON if it is a 200."""
        with self._reaching():
            async with self._session.get(
                self._target(path),
                headers=_end_to_end(request.headers, _ABOUT_THE_BODY),
                allow_redirects=False,
                timeout=aiohttp.ClientTimeout(total=_ASK, sock_connect=_CONNECT),
            ) as answer:
                body = await answer.read()
                response = web.Response(status=answer.status, body=body, headers=_end_to_end(answer.headers))
                with contextlib.suppress(ValueError, aiohttp.ContentTypeError):
                    return response, await answer.json() if answer.status == 200 else None
                return response, None

    async def peek(self, answer: aiohttp.ClientResponse) -> bytes:
        """The first bytes of a body. Hand them to `relay`."""
        with self._reaching():
            return await anext(_chunks(answer), b"")

    async def forward(self, request: web.Request) -> web.StreamResponse:
        if is_websocket(request):
            socket = await self.connect(request)
            if isinstance(socket, web.Response):
                return socket
            client = await accept(request, socket.protocol)
            await join(client, socket)
            await hang_up(request, client, socket.close_code)
            return client
        async with await self.send(request) as answer:
            return await relay(request, answer)

    async def connect(self, request: web.Request) -> aiohttp.ClientWebSocketResponse | web.Response:
        """The live end of a websocket, or the refusal to pass on."""
        protocols = [p.strip() for p in request.headers.get("Sec-WebSocket-Protocol", "").split(",") if p]
        with self._reaching():
            try:
                return await self._session.ws_connect(
                    self._target(request.rel_url.raw_path_qs),
                    headers=_end_to_end(request.headers, ("sec-websocket-protocol",)),
                    protocols=protocols,
                    max_msg_size=0,
                )
            except aiohttp.WSServerHandshakeError as error:
                return web.Response(status=error.status, text="Ray's dashboard refused the websocket.")

    def _target(self, path: str) -> URL:
        return URL(self.url + path, encoded=True)

    @contextlib.contextmanager
    def _reaching(self) -> Iterator[None]:
        try:
            yield
        except (aiohttp.ClientError, asyncio.TimeoutError) as error:
            raise LiveDownError(
                f"Ray's dashboard does not answer ({type(error).__name__}). It may be starting: try again. "
                "`raykeeper serve` and `raykeeper logs` read the archive without it."
            ) from None


def is_websocket(request: web.Request) -> bool:
    return request.headers.get("Upgrade", "").lower() == "websocket"


async def relay(
    request: web.Request, answer: aiohttp.ClientResponse, first: bytes = b""
) -> web.StreamResponse:
    response = web.StreamResponse(status=answer.status, headers=_end_to_end(answer.headers))
    await response.prepare(request)
    try:
        await response.write(first)
        async for chunk in _chunks(answer):
            await response.write(chunk)
    except (aiohttp.ClientError, ConnectionError):
        cut_off(request)
    return response


def cut_off(request: web.Request) -> None:
    """The only way left to tell a client that the body it has is not whole."""
    if request.transport is not None:
        request.transport.close()


async def accept(request: web.Request, protocol: str | None = None) -> web.WebSocketResponse:
    client = web.WebSocketResponse(protocols=[protocol] if protocol else (), compress=False)
    await client.prepare(request)
    return client


async def join(client: web.WebSocketResponse, live: aiohttp.ClientWebSocketResponse) -> int:
    """Pass messages until either end closes, and count those from Ray. The client's end stays open."""
    passed = 0

    async def upward() -> None:
        with contextlib.suppress(ConnectionError):
            async for message in client:
                await _pass_on(message, live)
        await live.close()

    uplink = asyncio.ensure_future(upward())
    try:
        with contextlib.suppress(ConnectionError):
            async for message in live:
                passed += await _pass_on(message, client)
    finally:
        uplink.cancel()
        await asyncio.wait([uplink])
        await live.close()
    return passed


async def hang_up(request: web.Request, client: web.WebSocketResponse, code: int | None) -> None:
    """Close as Ray closed. A connection that broke must not look like a log that ended."""
    if code == aiohttp.WSCloseCode.ABNORMAL_CLOSURE:
        cut_off(request)
    else:
        await client.close(code=code or aiohttp.WSCloseCode.OK)


async def _pass_on(
    message: aiohttp.WSMessage, to: web.WebSocketResponse | aiohttp.ClientWebSocketResponse
) -> bool:
    if message.type is aiohttp.WSMsgType.TEXT:
        await to.send_str(message.data)
    elif message.type is aiohttp.WSMsgType.BINARY:
        await to.send_bytes(message.data)
    else:
        return False
    return True


async def _chunks(answer: aiohttp.ClientResponse) -> AsyncIterator[bytes]:
    """HTTP chunks as Ray cut them: clients decode each by itself, and old ones read a status from each."""
    chunked = "chunked" in answer.headers.get("Transfer-Encoding", "")
    parts = []
    # Not `iter_chunks`: for a reply that has no body, such as a 304, it neither ends nor yields to the loop.
    while not answer.content.at_eof():
        data, ends_chunk = await answer.content.readchunk()
        parts.append(data)
        if (ends_chunk or not chunked) and any(parts):
            yield b"".join(parts)
            parts.clear()
    if any(parts):
        yield b"".join(parts)


def _end_to_end(headers: Mapping[str, str], without: tuple[str, ...] = ()) -> CIMultiDict[str]:
    dropped = _HOP_BY_HOP.union(without, ["host"])
    return CIMultiDict((name, value) for name, value in headers.items() if name.lower() not in dropped)
