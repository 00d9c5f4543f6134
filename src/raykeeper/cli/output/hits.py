"""Prints what `grep` finds: as grep does, or as JSON."""

from __future__ import annotations

import json
import sys
from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from typing import TYPE_CHECKING

from raykeeper.cli.output.terminal import encoded
from raykeeper.host.escapes import one_line, plain

if TYPE_CHECKING:
    from raykeeper.history.logfile import LogFile
    from raykeeper.history.search.query import FileCount, Hit
    from raykeeper.history.search.search import Search

_NAME, _NUMBER, _MATCH = b"35", b"32", b"1;31"
_BLOCK = 64 << 10


@dataclass(frozen=True)
class HitStyle:
    """How `grep` shows its hits as text."""

    names: bool
    runs: bool  # Names begin with the run.
    offsets: bool
    only_matching: bool
    separators: bool
    colour: bool
    escaped: bool  # The output may reach a terminal, which a log must not drive.


class BufferedOutput:
    """Standard output, in blocks even under PYTHONUNBUFFERED, which Ray's images and jobs often set."""

    def __init__(self) -> None:
        self._waiting = bytearray()

    def __enter__(self) -> BufferedOutput:
        return self

    def __exit__(self, *failure: object) -> None:
        self.flush()

    def write_all(self, texts: Iterable[bytes]) -> None:
        waiting = self._waiting
        for text in texts:
            waiting += text
            if len(waiting) >= _BLOCK:
                self.flush()

    def flush(self) -> None:
        while self._waiting:
            del self._waiting[: sys.stdout.buffer.write(self._waiting)]
            sys.stdout.buffer.flush()


class TextHits:
    """Prints hits and counts as grep does."""

    def __init__(self, search: Search, style: HitStyle) -> None:
        self._search, self._style = search, style

    def hits(self) -> Iterator[bytes]:
        style, search = self._style, self._search
        is_bare = not (style.offsets or style.only_matching or style.colour or style.escaped)
        if is_bare and search.query.is_plain and not style.separators:
            return self._in_bulk(search.texts())
        return self._one_by_one(search, is_bare=is_bare)

    def _in_bulk(self, hits: Iterable[Hit]) -> Iterator[bytes]:
        for hit in hits:
            prefix = self._name(hit.log, hit.path) + b":" if self._style.names else b""
            yield from (prefix, hit.text.replace(b"\n", b"\n" + prefix), b"\n")

    def _one_by_one(self, hits: Iterable[Hit], *, is_bare: bool) -> Iterator[bytes]:
        style = self._style
        last_log, last_path, next_offset = None, None, 0
        prefixes = b"", b""
        for hit in hits:
            log, path, line, offset, text, is_context = hit
            is_new_file = log is not last_log or path != last_path
            if style.separators and last_log is not None and (is_new_file or offset != next_offset):
                yield b"--\n"
            if is_new_file:
                last_log, last_path, name = log, path, self._name(log, path)
                prefixes = (name + b":", name + b"-") if style.names else prefixes
            next_offset = offset + len(text) + 1
            prefix, mark = prefixes[is_context], b"-" if is_context else b":"
            if line is not None:
                prefix += self._painted(b"%d" % line, _NUMBER) + mark
            if is_bare:
                yield b"%b%b\n" % (prefix, text)
                continue
            for start, shown in self._parts(hit):
                where = self._painted(b"%d" % (offset + start), _NUMBER) + mark if style.offsets else b""
                yield prefix + where + shown + b"\n"

    def counts(self, counts: Iterable[FileCount], *, numbers: bool) -> Iterator[bytes]:
        for log, path, lines in counts:
            name = [self._name(log, path)] if self._style.names or not numbers else []
            yield b":".join([*name, b"%d" % lines] if numbers else name) + b"\n"

    def _parts(self, hit: Hit) -> list[tuple[int, bytes]]:
        text, style = hit.text, self._style
        has_matches = hit.is_context == self._search.query.invert
        spans = self._search.spans(hit) if has_matches and (style.colour or style.only_matching) else []
        matches = [(start, self._painted(self._shown(text[start:end]), _MATCH)) for start, end in spans]
        if style.only_matching:
            return matches
        parts, at = [], 0
        for (start, match), (_, end) in zip(matches, spans, strict=True):
            parts += [self._shown(text[at:start]), match]
            at = end
        return [(0, b"".join([*parts, self._shown(text[at:])]))]

    def _name(self, log: LogFile, path: str) -> bytes:
        run = f"{log.cluster}/{log.run}/" if self._style.runs else ""
        # A directory in which no node started is named by its host.
        node = log.node or log.place
        name = one_line(f"{run}{node if '-' in node else node[:12]}/{path}")
        return self._painted(encoded(name), _NAME)

    def _shown(self, text: bytes) -> bytes:
        if not self._style.escaped:
            return text
        return encoded(plain(_text(text)))

    def _painted(self, text: bytes, colour: bytes) -> bytes:
        return b"\x1b[%bm%b\x1b[m" % (colour, text) if self._style.colour else text


class JsonHits:
    """Prints hits and counts as JSON.

    A list with an item on each line. It streams, and it is whole even if the search fails.
    """

    def __init__(self, search: Search) -> None:
        self._search = search

    def hits(self) -> Iterator[bytes]:
        return _listed(
            {
                **_file(hit.log, hit.path),
                "line": hit.line,
                "offset": hit.offset,
                "text": _text(hit.text),
                "context": hit.is_context,
                "matches": [_text(hit.text[start:end]) for start, end in self._search.spans(hit)],
            }
            for hit in self._search
        )

    def counts(self, counts: Iterable[FileCount], *, numbers: bool) -> Iterator[bytes]:
        return _listed(
            _file(log, path) | ({"count": lines} if numbers else {}) for log, path, lines in counts
        )


def _file(log: LogFile, path: str) -> dict[str, object]:
    return {"cluster": log.cluster, "run": log.run, "node": log.node, "file": path}


def _text(data: bytes) -> str:
    return data.decode("utf-8", "backslashreplace")


def _listed(items: Iterable[object]) -> Iterator[bytes]:
    yield b"["
    try:
        for number, item in enumerate(items):
            yield (b",\n" if number else b"\n") + json.dumps(item).encode()
    except Exception:
        yield b"\n]\n"
        raise
    yield b"\n]\n"
