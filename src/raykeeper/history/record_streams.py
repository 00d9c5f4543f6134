"""Reads the streams of records that are stored beside the logs: pods, exits, host samples and state."""

from __future__ import annotations

import contextlib
from collections.abc import Iterable, Iterator
from operator import attrgetter
from typing import NamedTuple, TypeVar

import msgspec

from raykeeper.archive.generations import Generation
from raykeeper.archive.reader import ArchiveReader
from raykeeper.errors import DamageError
from raykeeper.history.logdir import LogDirectory
from raykeeper.records import kubernetes, witness

_Record = TypeVar("_Record")

_LONGEST_LINE = 64 << 20


class StreamTail:
    """Remembers how far each stream has been read, so that no line of a live run is read twice."""

    def __init__(self) -> None:
        self.damage: list[str] = []
        self._positions: dict[str, int] = {}  # By stream id.

    def news(self, reader: ArchiveReader, generation: Generation) -> Iterator[bytes]:
        """Blocks of whole lines that no earlier call gave."""
        ids = generation.stream_ids
        position = max(generation.expired, *(self._positions.get(stream, 0) for stream in ids))
        rest = b""
        is_too_long = False
        try:
            for chunk in reader.read(generation, position) if position < generation.size else ():
                data = rest + chunk
                end = data.rfind(b"\n") + 1
                rest, position = data[end:], position + end
                start = data.find(b"\n") + 1 if is_too_long else 0
                is_too_long &= not end
                if len(rest) > _LONGEST_LINE and not is_too_long:
                    is_too_long = True
                    self.damage.append(
                        f"A line of {generation.latest.path} is over {_LONGEST_LINE >> 20} MiB, "
                        "and was passed over."
                    )
                if is_too_long:
                    rest, position = b"", position + len(rest)
                self._positions.update(dict.fromkeys(ids, position))
                if end > start:
                    yield data[start:end]
        except DamageError as error:
            self.damage.append(str(error))
            self._positions.update(dict.fromkeys(ids, generation.size))


class RecordedExits(NamedTuple):
    """The exits that were recorded for one log directory, oldest first."""

    exits: list[witness.ProcessExit]
    visibility: witness.OomVisibility | None  # None if no witness saw these processes.


def recorded_exits(directory: LogDirectory) -> RecordedExits:
    visibility = records_in([directory], witness.CHANNEL, witness.VISIBILITY, witness.OomVisibility)
    exits = records_in([directory], witness.CHANNEL, witness.EXITS, witness.ProcessExit)
    return RecordedExits(_by_time(exits), visibility[-1] if visibility else None)


def host_samples(directory: LogDirectory) -> list[witness.HostSample]:
    return _by_time(records_in([directory], witness.CHANNEL, witness.SAMPLES, witness.HostSample))


def pod_records(directories: Iterable[LogDirectory]) -> kubernetes.PodRecords:
    opened, channel = list(directories), kubernetes.CHANNEL
    return kubernetes.PodRecords(
        _by_time(records_in(opened, channel, kubernetes.PODS, kubernetes.PodState)),
        _by_time(records_in(opened, channel, kubernetes.EVENTS, kubernetes.KubeEvent)),
        _by_time(records_in(opened, channel, kubernetes.VISIBILITY, kubernetes.PodVisibility)),
    )


def records_in(
    directories: Iterable[LogDirectory], channel: str, name: str, schema: type[_Record]
) -> list[_Record]:
    decoder = msgspec.json.Decoder(schema)
    return [
        record
        for reader in (directory.reader for directory in directories)
        for generation in reader.generations.get((channel, name), ())
        for lines in StreamTail().news(reader, generation)
        for record in decode_lines(decoder, lines)
    ]


def _by_time(records: list[_Record]) -> list[_Record]:
    return sorted(records, key=attrgetter("time"))


def decode_lines(decoder: msgspec.json.Decoder[_Record], lines: bytes) -> list[_Record]:
    """A line that damage has cut, or that has a shape unknown to us, costs only itself."""
    with contextlib.suppress(msgspec.DecodeError, UnicodeDecodeError, RecursionError):
        return decoder.decode_lines(lines)
    records = []
    for line in lines.split(b"\n"):
        with contextlib.suppress(msgspec.DecodeError, UnicodeDecodeError, RecursionError):
            records.append(decoder.decode(line))
    return records
