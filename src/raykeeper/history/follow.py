"""Follows logs as their collectors store more."""

from __future__ import annotations

import time
from collections.abc import Callable, Iterator, Sequence

from raykeeper.errors import RefError, StoreError, StoreRefusedError
from raykeeper.history.archive import Archive
from raykeeper.history.logfile import LogFile
from raykeeper.history.selection import Selection

_POLL = 0.25
_POLLS_A_SUMMARY = 8
_FIRST_FLUSH_PATIENCE = 10.0


def find_soon(archive: Archive, ref: str, within: str | None) -> Selection:
    """`archive.find`, with patience: what has only just started is a flush away from the archive."""
    deadline = time.monotonic() + _FIRST_FLUSH_PATIENCE
    while True:
        try:
            return archive.find(ref, within)
        except RefError as error:
            if error.candidates or time.monotonic() > deadline:
                raise
        time.sleep(0.5)


def follow(
    selection: Selection,
    pattern: str | None = None,
    tail: int | None = None,
    note: Callable[[str], None] = lambda message: None,
    poll: float = _POLL,
) -> Iterator[tuple[LogFile, bytes]]:
    """Give bytes until the logs have ended. A silent collector may come back, so that is not an end."""
    positions: dict[str, int] = {}  # By stream id.
    for log in selection.output(pattern):
        for generation, start in zip(log.generations, log.starts(tail), strict=True):
            positions.update(dict.fromkeys(generation.stream_ids, start))
    polls, said = 0, ""
    while True:
        try:
            selection.view.refresh(summaries=polls % _POLLS_A_SUMMARY == 0)
            state = selection.state
            yield from _news(selection.output(pattern), positions, waiting=state == "live")
            if state == "ended":
                return
            news = "Its collector has gone silent. Waiting for it to return." if state == "silent" else ""
        except StoreRefusedError:
            raise
        except StoreError as error:
            news = said or f"{error} Trying again."
        if news and news != said:
            note(news)
        polls, said = polls + 1, news
        time.sleep(poll)


def _news(
    logs: Sequence[LogFile], positions: dict[str, int], *, waiting: bool
) -> Iterator[tuple[LogFile, bytes]]:
    for log in logs:
        for generation in log.generations:
            ids = generation.stream_ids
            position = max(generation.expired, *(positions.get(stream, 0) for stream in ids))
            for chunk in log.reader.read(generation, position) if position < generation.size else ():
                position += len(chunk)
                positions.update(dict.fromkeys(ids, position))
                yield log, chunk
            lost = any(gap.stream in ids for gap in log.reader.gaps)
            if waiting and generation.seen > generation.size and not lost:
                break  # The rest of this generation comes before the next.
