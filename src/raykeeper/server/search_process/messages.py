"""What the server asks of a searching process, and the lines with which that answers."""

from __future__ import annotations

from typing import Any, Literal

import msgspec

from raykeeper import json_codec


class SearchRequest(msgspec.Struct, frozen=True):
    """What to search for, where, and within which limits."""

    location: str | None
    run: tuple[str, str] | None  # Its cluster and name. None for every run.
    query: dict[str, Any]  # The fields of a `Query`.
    most_hits: int
    seconds: float


class FileStart(msgspec.Struct, frozen=True, tag=True):
    """The start of a file's hits. The lines that follow are this file's."""

    cluster: str
    run: str
    place: str
    name: str
    node: str | None
    path: str
    generation: int


class FoundLine(msgspec.Struct, frozen=True, tag=True):
    """As much of a line as is shown. Every second piece is a match."""

    number: int | None
    offset: int  # Of its start, or of its first match if the start is left out.
    pieces: list[str]
    is_context: bool
    follows: bool  # No line lies between it and the one before.
    cut_before: bool
    cut_after: bool


class SearchCoverage(msgspec.Struct, frozen=True, tag=True):
    """What was searched so far, and what could not be. The lists hold only the first few."""

    found_files: bool = False
    gap_count: int = 0
    gaps: list[str] = []
    damage: list[str] = []


class SearchEnd(msgspec.Struct, frozen=True, tag=True):
    """The last message of a search."""

    cut: Literal["hits", "usage", "error"] | None = None
    error: str = ""


Answer = FileStart | FoundLine | SearchCoverage | SearchEnd


def encode(message: msgspec.Struct) -> bytes:
    return json_codec.encode(message) + b"\n"
