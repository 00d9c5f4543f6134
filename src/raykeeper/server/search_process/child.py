"""The searching process: it reads a request on standard input, and answers on standard output."""

from __future__ import annotations

import contextlib
import itertools
import math
import os
import random
import signal
import sys
from collections.abc import Iterator
from pathlib import Path

from raykeeper.archive.keys import RunKey
from raykeeper.errors import DamageError, RaykeeperError, UsageError
from raykeeper.history.archive import open_archive
from raykeeper.history.runview import RunView
from raykeeper.history.search.matcher import matcher_for
from raykeeper.history.search.query import Hit, Query
from raykeeper.history.search.search import Search, search
from raykeeper.history.selection import Selection
from raykeeper.json_codec import decode
from raykeeper.server.search_process.messages import (
    Answer,
    FileStart,
    FoundLine,
    SearchCoverage,
    SearchEnd,
    SearchRequest,
    encode,
)

_SHOWN_BYTES = 1000
_SHOWN_IN_ALL = 512 << 10
_SHOWN_BEFORE_MATCH = 200
_MOST_MARKED = 50
_MOST_NOTES = 5
_LONGEST_NOTE = 1000
_MOST_CORES = 4
_GRACE = 2


def main() -> None:
    order: SearchRequest = decode(sys.stdin.buffer.read(), SearchRequest)
    _give_way(order.seconds)
    with contextlib.suppress(BrokenPipeError):
        try:
            for answer in _answers(order):
                _send(answer)
        except RaykeeperError as error:
            _send(
                SearchEnd("usage" if isinstance(error, UsageError) else "error", str(error)[:_LONGEST_NOTE])
            )
    os._exit(0)  # Threads may still be scanning.


def _send(answer: Answer) -> None:
    sys.stdout.buffer.write(encode(answer))
    sys.stdout.buffer.flush()


def _give_way(seconds: float) -> None:
    """To the server and to Ray. And should the server be killed, the alarm ends this even inside a regex."""
    with contextlib.suppress(AttributeError, OSError):  # Other systems lack the later of these.
        signal.signal(signal.SIGALRM, signal.SIG_DFL)
        signal.alarm(math.ceil(seconds) + _GRACE)
        os.nice(5)
        cores = sorted(os.sched_getaffinity(0))
        os.sched_setaffinity(0, random.sample(cores, min(len(cores), _MOST_CORES)))
        Path("/proc/self/oom_score_adj").write_text("1000")


def _answers(order: SearchRequest) -> Iterator[Answer]:
    archive = open_archive(order.location)
    run = Selection("run", order.run[1], RunView(archive.store, RunKey(*order.run))) if order.run else None
    found = search(archive, Query(**order.query), run)
    hits, size, more, last = 0, 0, False, None
    with contextlib.suppress(DamageError):  # The coverage names it.
        for hit in found:
            in_same_file = last is not None and last.log is hit.log and last.path == hit.path
            follows = last is not None and in_same_file and last.offset + len(last.text) + 1 == hit.offset
            # The last hit keeps its context.
            is_full = hits == order.most_hits or size >= _SHOWN_IN_ALL
            if more := is_full and not (hit.is_context and follows):
                break
            if not in_same_file:
                log = hit.log
                yield _coverage(found)
                yield FileStart(log.cluster, log.run, log.place, log.name, log.node, hit.path, hit.generation)
            yield _shown(hit, found.query, follows=follows)
            size += min(len(hit.text), _SHOWN_BYTES)
            hits, last = hits + (not hit.is_context), hit
    yield _coverage(found)
    yield SearchEnd("hits" if more else None)


def _coverage(found: Search) -> SearchCoverage:
    gaps = [str(gap)[:_LONGEST_NOTE] for gap in found.gaps[:_MOST_NOTES]]
    damage = [problem[:_LONGEST_NOTE] for problem in found.damage[:_MOST_NOTES]]
    return SearchCoverage(found.found_files, len(found.gaps), gaps, damage)


def _shown(hit: Hit, query: Query, *, follows: bool) -> FoundLine:
    text = hit.text.removesuffix(b"\r")
    spans = iter(()) if hit.is_context or query.invert else matcher_for(query).spans(hit.text)
    first = list(itertools.islice(spans, 1))
    match_at = first[0][0] if first else 0
    is_long = len(text) > _SHOWN_BYTES
    start = _character_start(text, max(0, match_at - _SHOWN_BEFORE_MATCH)) if is_long else 0
    end = min(len(text), start + _SHOWN_BYTES)
    marked = [*first, *itertools.islice(spans, _MOST_MARKED - 1)]
    edges = [start, *(min(edge, end) for span in marked if span[0] < end for edge in span), end]
    cuts = [_character_start(text, edge) for edge in edges]
    pieces = [text[low:high].decode(errors="surrogateescape") for low, high in itertools.pairwise(cuts)]
    offset = hit.offset + (_character_start(text, match_at) if start else 0)
    return FoundLine(hit.line, offset, pieces, hit.is_context, follows, start > 0, end < len(text))


def _character_start(text: bytes, at: int) -> int:
    earlier = range(at, max(-1, at - 4), -1)
    return next((one for one in earlier if one >= len(text) or text[one] & 0xC0 != 0x80), at) if at else 0
