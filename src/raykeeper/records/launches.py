"""What a command or a driver was started with. It holds no code, and is masked."""

from __future__ import annotations

import msgspec

CHANNEL, LAUNCHES = "launch", "launches"


class Checkout(msgspec.Struct, frozen=True, omit_defaults=True):
    """The git work tree that a program was in."""

    commit: str
    changes: str | None = None  # A digest of its uncommitted changes. Empty if clean, None if not known.


class Launch(msgspec.Struct, frozen=True, omit_defaults=True):
    """One start of a program. None is what could not be read."""

    time: float
    pid: int | None  # Of a driver. None for the command of `run`.
    command: str
    directory: str | None = None
    script: str | None = None  # A digest of it.
    checkout: Checkout | None = None
    python: str | None = None
    python_version: str | None = None
    packages: dict[str, str] | None = None
    variables: dict[str, str | None] | None = None  # A value is None unless it is known to be safe.
    cuda: str | None = None
