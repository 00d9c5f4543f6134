"""Reads back the dumps of PyTorch's flight recorder."""

from __future__ import annotations

import zstandard

from raykeeper.errors import DamageError
from raykeeper.history.logdir import LogDirectory
from raykeeper.history.record_streams import records_in
from raykeeper.records.flight_dumps import CHANNEL, DUMPS, LARGEST_DUMP, FlightDump


def flight_dumps(directory: LogDirectory) -> list[FlightDump]:
    """Oldest first."""
    return sorted(records_in([directory], CHANNEL, DUMPS, FlightDump), key=lambda dump: dump.time)


def pickle_of(dump: FlightDump) -> bytes:
    try:
        if 0 <= zstandard.frame_content_size(dump.pickle) <= LARGEST_DUMP:
            return zstandard.decompress(dump.pickle)
    except zstandard.ZstdError:
        pass
    raise DamageError(f"The archive's copy of {dump.name} is damaged.")
