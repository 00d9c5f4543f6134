"""What is true of a recorded program, as kept in the `truth.json` beside its archive."""

from __future__ import annotations

from pathlib import Path
from typing import Literal

import msgspec

FILE = "truth.json"


class Truth(msgspec.Struct, frozen=True, kw_only=True):
    """The right answer to one `raykeeper why`, given what the recorder could know.

    | `end` | Means |
    |---|---|
    | `failed` | It failed of one of `causes`, at `line` if the user's code has one |
    | `survived` | Something in it failed, and it went on to succeed |
    | `clean` | Nothing failed |
    | `unseen` | The recorder could not see how it ended. `causes` are the true ones, if it failed |
    | `stuck` | It hangs, of one of `causes` at `line` |
    | `stuck or slow` | The same, but nothing tells it from a slow one |
    | `slow` | It was healthy and still going |
    """

    name: str = ""
    end: Literal["failed", "survived", "clean", "unseen", "stuck", "stuck or slow", "slow"]
    causes: tuple[str, ...] = ()
    #: As `train.py:12`.
    line: str | None = None
    #: The folder, beside this file.
    archive: str = "archive"
    #: The submission to ask about, or None for the whole run.
    job: str | None = None
    about: str = ""
    #: How the program strayed from what was meant. Then nothing is known, and it is not scored.
    void: str | None = None


def write_truths(recording: Path, truths: list[Truth]) -> None:
    (recording / FILE).write_bytes(msgspec.json.format(msgspec.json.encode(truths)) + b"\n")


def read_truths(recording: Path) -> list[Truth]:
    return msgspec.json.decode((recording / FILE).read_bytes(), type=list[Truth])


def recordings_in(directory: Path) -> list[Path]:
    """The directory itself, if it is one recording, or else the recordings under it."""
    return sorted(file.parent for file in directory.rglob(FILE))
