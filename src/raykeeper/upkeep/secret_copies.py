"""Finds every copy of a secret in one log directory's files and records."""

from __future__ import annotations

from collections import Counter
from collections.abc import Sequence

from raykeeper.archive.erasure import ErasureSet
from raykeeper.archive.generations import Generation
from raykeeper.archive.reader import ArchiveReader
from raykeeper.archive.records import FILE_CHANNEL, Erasure, unescape_path


def find_secrets(
    reader: ArchiveReader, secrets: Sequence[bytes], going: ErasureSet
) -> tuple[list[Erasure], Counter[str]]:
    """The copies that are not `going` anyway, and how many each log or kind of record has."""
    erasures, counts = list[Erasure](), Counter[str]()
    for (channel, name), generations in list(reader.generations.items()) if secrets else ():
        where = unescape_path(name) if channel == FILE_CHANNEL else f"records of {name.partition('/')[0]}"
        for part in generations:
            for start, end in _copies(reader, part, secrets):
                if not going.has(part.longest.id, start, end):
                    counts[where] += 1
                    erasures += (Erasure(id, start, end) for id in part.stream_ids)
    return erasures, counts


def _copies(reader: ArchiveReader, part: Generation, secrets: Sequence[bytes]) -> set[tuple[int, int]]:
    found, at, rest, longest = set(), part.expired, b"", max(map(len, secrets))
    for chunk in reader.read(part):
        text = rest + chunk
        for secret in secrets:
            position = -1
            while (position := text.find(secret, position + 1)) >= 0:
                found.add((at + position, at + position + len(secret)))
        rest = text[-longest:]
        at += len(text) - len(rest)
    return found
