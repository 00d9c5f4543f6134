"""The dumps of PyTorch's flight recorder, each kept whole."""

from __future__ import annotations

import msgspec

CHANNEL, DUMPS = "torch", "dumps"
LARGEST_DUMP = 16 << 20


class FlightDump(msgspec.Struct, frozen=True):
    """One version of one rank's file."""

    time: float  # When it was written.
    name: str
    rank: int
    pid: int  # Of the process for which it was found.
    is_own: bool  # That process was known to have this rank. Otherwise another job may have written it.
    pickle: bytes  # One zstd frame.
