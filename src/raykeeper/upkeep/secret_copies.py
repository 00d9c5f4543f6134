"""Finds every copy of a secret in one log directory's files and records."""

from __future__ import annotations

import re
from collections import Counter
from collections.abc import Sequence

from raykeeper.archive.erasure import ErasureSet
from raykeeper.archive.generations import Generation
from raykeeper.archive.reader import ArchiveReader
from raykeeper.archive.records import FILE_CHANNEL, Erasure, unescape_path

GOING = ""  # In the place of a log, for the copies that go with the job.


def find_secrets(
    reader: ArchiveReader, secrets: Sequence[bytes], going: ErasureSet
) -> tuple[list[Erasure], Counter[str]]:
    """The copies that are not `going` anyway, and how many each log or kind of record has."""
    erasures, counts = list[Erasure](), Counter[str]()
    for (channel, name), generations in list(reader.generations.items()) if secrets else ():
        where = unescape_path(name) if channel == FILE_CHANNEL else f"records of {name.partition('/')[0]}"
        for part in generations:
            for start, end in _copies(reader, part, secrets):
                is_going = going.has(part.longest.id, start, end)
                counts[GOING if is_going else where] += 1
                if not is_going:
                    erasures += (Erasure(id, start, end) for id in part.stream_ids)
    return erasures, counts


def _copies(reader: ArchiveReader, part: Generation, secrets: Sequence[bytes]) -> set[tuple[int, int]]:
    """A number is not found inside a longer one, such as a time."""
    patterns = [
        re.compile(rb"%b(?<!\d%b)(?!\d)" % (one, one) if one.isdigit() else re.escape(one)) for one in secrets
    ]
    found, at, rest, longest = set[tuple[int, int]](), part.expired, b"", max(map(len, secrets)) + 1
    for chunk in reader.read(part):
        text = rest + chunk
        found |= {
            (at + one.start(), at + one.end()) for pattern in patterns for one in pattern.finditer(text)
        }
        rest = text[-longest:]
        at += len(text) - len(rest)
    return found
