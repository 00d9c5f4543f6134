"""What to search for, and what is found."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import KW_ONLY, dataclass
from typing import Literal, NamedTuple

from raykeeper.errors import UsageError
from raykeeper.history.logfile import LogFile

Syntax = Literal["basic", "extended", "fixed"]


@dataclass(frozen=True)
class Query:
    """grep's pattern and flags. As in grep, a newline separates patterns of which any may match."""

    pattern: str
    _: KW_ONLY
    syntax: Syntax = "basic"
    ignore_case: bool = False
    whole_word: bool = False
    whole_line: bool = False
    invert: bool = False
    before: int = 0
    after: int = 0
    max_count: int | None = None  # For each file.
    files: Sequence[str] = ()  # Globs.
    nodes: Sequence[str] = ()  # Ids or their starts, hosts, IPs or pods.
    cluster: str | None = None  # When every run is searched.
    since: float | None = None
    until: float | None = None
    numbered: bool = True  # Counting lines costs time, and reading what comes before `since`.

    def __post_init__(self) -> None:
        for name in ("files", "nodes"):
            given = getattr(self, name)
            object.__setattr__(self, name, (given,) if isinstance(given, str) else tuple(given))
        if self.syntax not in ("basic", "extended", "fixed"):
            raise UsageError(f"A pattern's syntax is basic, extended or fixed, not {self.syntax!r}.")
        if min(self.before, self.after, self.max_count or 0) < 0:
            raise UsageError("A number of lines cannot be negative.")
        if self.since is not None and self.until is not None and self.since > self.until:
            raise UsageError("--since is later than --until, so nothing could match. Swap them.")

    @property
    def is_plain(self) -> bool:
        """Whether it asks for all the lines that match, and nothing about where they are."""
        return not (self.numbered or self.invert or self.before or self.after or self.max_count is not None)


class Hit(NamedTuple):
    """A line that was selected, or one of its context. `line` and `offset` count within `path`."""

    log: LogFile
    path: str  # The file as `export` names it: the log itself, or one of its rotations.
    line: int | None  # From 1. None unless the query is `numbered`.
    offset: int  # Of the line's first byte.
    text: bytes  # Without its newline.
    is_context: bool

    @property
    def generation(self) -> int:
        """The file's place in `log.generations`."""
        return self.log.paths.index(self.path)


class FileCount(NamedTuple):
    """How many lines of one file were selected."""

    log: LogFile
    path: str
    lines: int
