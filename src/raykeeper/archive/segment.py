"""The bytes of a segment: zstd frames, then an index inside a frame that zstd skips."""

from __future__ import annotations

import struct
import threading
from collections.abc import Container, Iterable, Sequence
from itertools import accumulate
from typing import NamedTuple, TypeVar

import msgspec
import zstandard

from raykeeper import json_codec
from raykeeper.archive.keys import FORMAT
from raykeeper.archive.records import (
    MAX_FRAME,
    Erasure,
    FlushRange,
    FrameRecord,
    GapRecord,
    Piece,
    SegmentIndex,
    StreamRecord,
    WriterRecord,
    plausible_index,
)
from raykeeper.archive.stores.protocol import Store
from raykeeper.errors import DamageError

_Record = TypeVar("_Record")

MAX_INDEX = 256 << 20
_SKIPPABLE = struct.Struct("<II")
_SKIPPABLE_MAGIC = 0x184D2A5B
_FOOTER = struct.Struct("<II8s")
_FOOTER_MAGIC = b"raykeep\n"
_FIRST_READ = 64 << 10
# Below this, files share a frame: small frames compress badly.
OWN_FRAME = 512 << 10
# At its own size, level 9 has 16 MiB of tables, which glibc then keeps for each thread that has merged.
_TIGHT = zstandard.ZstdCompressionParameters.from_level(9, hash_log=18, chain_log=17, write_checksum=True)
LARGEST_FLUSH = 12 << 20
_MOST_RAW = 64 << 20

ALWAYS_ALLOWED, MOST_FOR_A_STORED_BYTE = 4_000_000, 20


class _Codecs(threading.local):
    """A zstd context is costly to make and cannot be shared between threads."""

    def __init__(self) -> None:
        self.compressor = zstandard.ZstdCompressor(level=3, write_checksum=True)
        self.decompressor = zstandard.ZstdDecompressor()


_codecs = _Codecs()


def _decompress(data: bytes, limit: int, where: str) -> bytes:
    try:
        if not 0 <= zstandard.frame_content_size(data) <= limit:
            raise DamageError(f"{where} is damaged: a frame claims an impossible size.")
        return _codecs.decompressor.decompress(data)
    except zstandard.ZstdError as error:
        raise DamageError(f"{where} is damaged: {error}.") from None


def pack(record: object, *, tightly: bool = False) -> bytes:
    # Half a character in a label or a message must not stop the recording. Paths are escaped before this.
    text = json_codec.encode_lossy(record)
    if tightly:
        return zstandard.ZstdCompressor(compression_params=_TIGHT).compress(text)
    return _codecs.compressor.compress(text)


def unpack(data: bytes, kind: type[_Record], where: str) -> _Record:
    text = _decompress(data, MAX_INDEX, where)
    if is_too_dense(text, len(data)):
        raise DamageError(f"{where} is damaged: it holds impossibly many values for its size.")
    try:
        return msgspec.json.decode(text, type=kind)
    except (msgspec.MsgspecError, UnicodeDecodeError, RecursionError) as error:
        raise DamageError(f"{where} is damaged: {error}.") from None


class SegmentBuilder:
    """Builds a segment from bytes and records. Take it in parts with `drain`, then `finish`.

    It is full at `budget` stored bytes. Adding `frame_size` at a time overshoots that by half at most.
    """

    def __init__(self, budget: int = LARGEST_FLUSH) -> None:
        self.frame_size = min(MAX_FRAME, budget // 2)
        self._budget = budget
        self.streams: list[StreamRecord] = []
        self.gaps: list[GapRecord] = []
        self.lives: list[WriterRecord] = []
        self.covers: list[FlushRange] = []
        self.erased: list[Erasure] = []
        self.raw_size = 0
        self.stored_size = 0
        self._frames: list[FrameRecord] = []
        self._pieces: list[Piece] = []
        self._output: list[bytes] = []
        self._shared: list[tuple[Piece, bytes]] = []
        self._shared_size = 0

    def __bool__(self) -> bool:
        return bool(self.raw_size or self.streams or self.gaps or self.lives)

    @property
    def is_full(self) -> bool:
        return self.raw_size >= _MOST_RAW or self.stored_size + self._shared_size >= self._budget

    def add(self, stream: str, offset: int, data: bytes, marks: list[tuple[int, int]]) -> None:
        """Add up to `MAX_FRAME` bytes of a stream."""
        self.raw_size += len(data)
        if len(data) >= OWN_FRAME:
            self.add_frame(
                _codecs.compressor.compress(data), len(data), [Piece(stream, offset, len(data), 0, 0, marks)]
            )
            return
        if self._shared_size + len(data) > self.frame_size:
            self._close_shared_frame()
        self._shared.append((Piece(stream, offset, len(data), 0, self._shared_size, marks), data))
        self._shared_size += len(data)

    def add_frame(self, stored: bytes, raw_size: int, pieces: Iterable[Piece]) -> None:
        self._pieces += [msgspec.structs.replace(piece, frame=len(self._frames)) for piece in pieces]
        self._frames.append(FrameRecord(len(stored), raw_size))
        self._output.append(stored)
        self.stored_size += len(stored)

    @property
    def stream_ids(self) -> set[str]:
        """The streams of which a finished segment holds bytes."""
        return {piece.stream for piece in self._pieces}

    def size_of(self, streams: Container[str]) -> int:
        """The bytes of some streams that a finished segment holds."""
        return sum(piece.length for piece in self._pieces if piece.stream in streams)

    def drain(self) -> list[bytes]:
        output, self._output = self._output, []
        return output

    def finish(self, *, tightly: bool = False) -> list[bytes]:
        """`tightly` spends more time on the index, which is much of a short run's size."""
        self._close_shared_frame()
        contents = SegmentIndex(
            self._frames, self._pieces, self.streams, self.gaps, self.lives, self.covers, self.erased
        )
        index = pack(contents, tightly=tightly)
        header = _SKIPPABLE.pack(_SKIPPABLE_MAGIC, len(index) + _FOOTER.size)
        return [*self.drain(), header + index + _FOOTER.pack(len(index), FORMAT, _FOOTER_MAGIC)]

    def _close_shared_frame(self) -> None:
        if self._shared:
            pieces, parts = zip(*self._shared, strict=True)
            self.add_frame(_codecs.compressor.compress(b"".join(parts)), self._shared_size, pieces)
            self._shared, self._shared_size = [], 0


class Segment(NamedTuple):
    """A stored segment whose index has been read."""

    key: str
    contents: SegmentIndex
    starts: Sequence[int]  # Where each frame begins, and where the last one ends.
    body: bytes | None  # The frames, when the read that fetched the index brought them all along.
    size: int

    def stored_frame(self, store: Store, number: int) -> bytes:
        start, end = self.starts[number], self.starts[number + 1]
        return store.get(self.key, start, end) if self.body is None else self.body[start:end]

    def frame(self, store: Store, number: int) -> bytes:
        where = f"{store.location}/{self.key}"
        content = _decompress(self.stored_frame(store, number), MAX_FRAME, where)
        if len(content) != self.contents.frames[number].raw:
            raise DamageError(f"{where} is damaged: frame {number} has the wrong size.")
        return content

    def check_frames(self, store: Store) -> None:
        for number in range(len(self.contents.frames)):
            self.frame(store, number)

    def check_seam(self, store: Store) -> None:
        """The header before the index has no checksum. Only the `zstd` tool needs it."""
        start = self.starts[-1]
        expected = _SKIPPABLE.pack(_SKIPPABLE_MAGIC, self.size - start - _SKIPPABLE.size)
        if store.get(self.key, start, start + _SKIPPABLE.size) != expected:
            raise DamageError(f"{store.location}/{self.key} is damaged: the header of its index is wrong.")


def read_segment(store: Store, key: str, size: int) -> Segment:
    """Fetch and check a segment's index. `size` comes from the listing."""
    where = f"{store.location}/{key}"
    if size < _SKIPPABLE.size + _FOOTER.size:
        raise DamageError(f"{where} is damaged: it is too short to be a segment.")
    tail = store.get(key, max(0, size - _FIRST_READ), size)
    if len(tail) < _FOOTER.size or not tail.endswith(_FOOTER_MAGIC):
        raise DamageError(f"{where} is damaged: its end is missing.")
    index_size, version, _ = _FOOTER.unpack(tail[-_FOOTER.size :])
    if version != FORMAT:
        raise DamageError(
            f"{where} says that it is in archive format {version}, and this raykeeper knows only format "
            f"{FORMAT}. Upgrade raykeeper. If no newer one has written here, it is damaged."
        )
    index_end = size - _FOOTER.size
    frames_end = index_end - index_size - _SKIPPABLE.size
    if frames_end < 0 or not 0 < index_size <= MAX_INDEX:
        raise DamageError(f"{where} is damaged: its index has an impossible size.")
    if index_size + _FOOTER.size <= len(tail):
        packed = tail[-_FOOTER.size - index_size : -_FOOTER.size]
    else:
        packed = store.get(key, index_end - index_size, index_end)
    index = plausible_index(unpack(packed, SegmentIndex, where))
    starts = list(accumulate((frame.stored for frame in index.frames), initial=0))
    if starts[-1] != frames_end or not all(_fits(piece, index.frames) for piece in index.pieces):
        raise DamageError(f"{where} is damaged: its index does not describe its frames.")
    return Segment(key, index, starts, tail[:frames_end] if len(tail) == size else None, size)


def _fits(piece: Piece, frames: Sequence[FrameRecord]) -> bool:
    return piece.frame < len(frames) and piece.at + piece.length <= frames[piece.frame].raw


def is_too_dense(text: bytes, stored_size: int = 0) -> bool:
    """Whether JSON would cost far more memory than its stored size suggests.

    `{},` is three bytes of text, next to none compressed, and about 70 once decoded.
    Real records hold ids and times, which do not compress, so they have about one value for a stored byte.
    """
    most = max(ALWAYS_ALLOWED, MOST_FOR_A_STORED_BYTE * stored_size)
    return len(text) > most and sum(map(text.count, (b",", b"[", b":", b"\n"))) > most
