"""Finds all that one log directory holds of one job: its own logs, and what others say of it."""

from __future__ import annotations

from collections import Counter, defaultdict
from collections.abc import Callable, Collection, Iterable, Iterator
from dataclasses import dataclass

import msgspec

from raykeeper.archive.erasure import ErasureSet
from raykeeper.archive.generations import Generation
from raykeeper.archive.reader import ArchiveReader
from raykeeper.archive.records import MAX_FRAME, Erasure, escape_path
from raykeeper.history.line_times import utc_offset_of
from raykeeper.history.logdir import LogDirectory
from raykeeper.history.logfile import LogFile
from raykeeper.history.record_streams import decode_lines
from raykeeper.history.search.plan import window_of
from raykeeper.raycompat.libraries import serve
from raykeeper.raycompat.logs.layout import is_rewritten_in_place
from raykeeper.raycompat.logs.line_stamps import time_of
from raykeeper.raycompat.logs.mentions import (
    CLIENT_PROXY_LOGS,
    EntrySplitter,
    JobMentions,
    is_about_an_environment,
)
from raykeeper.raycompat.logs.routine import is_routine
from raykeeper.raycompat.state.schemas import LISTED, Row
from raykeeper.records import launches
from raykeeper.records.removed_jobs import ErasedFile, digest_of, quotations, record_without
from raykeeper.records.state import DOCUMENTS, STATE_CHANNEL, StateRecord
from raykeeper.upkeep.job_signs import JobSigns, is_own
from raykeeper.upkeep.secret_copies import find_secrets

_CLOCK_ERROR, _SLACK, _POLLING = 3600.0, 2.0, 10.0
_SAMPLE = 256 << 10
_ANY_RECORD = msgspec.json.Decoder(Row)
_STAMP = 200  # Bytes of an entry in which its time is.

Splitter = Callable[[bytes], Iterable[tuple[int, int]]]


@dataclass(frozen=True)
class JobTraces:
    """What one log directory holds of a job."""

    erasures: list[Erasure]
    files: int
    size: int
    entries: dict[str, int]  # By shared log.
    records: int
    secrets: Counter[str]  # The copies of those that were given, by log or kind of record.
    erased_files: frozenset[ErasedFile]
    quoting: list[tuple[str, set[str]]]  # Other rows that have a secret, and in which columns.


def find_traces(directory: LogDirectory, signs: JobSigns) -> JobTraces:
    """With what was erased before, since an interrupted removal may have left another copy of that."""
    job, reader = signs.job, directory.reader
    own = [log for log in (*directory.logs, *directory.dropped_logs) if is_own(log, job)]
    parts = [part for found in reader.generations.values() for part in found]
    known = [
        Erasure(id, one.start, one.end, one.is_dropped)
        for part in parts
        for one in part.erasures
        for id in part.stream_ids
    ]
    erasures = list(_all_of(reader, own))
    erasures += _documents_of_serve(reader, signs)
    entries, shared = dict[str, int](), set(directory.logs).difference(own)
    mentions, offset = JobMentions(job), utc_offset_of(directory)
    for log in sorted((log for log in shared if _may_quote(log, signs)), key=lambda log: log.name):
        is_its = _test_of_entries(log, signs, mentions, offset)
        entries_of = EntrySplitter(log.sample(_SAMPLE))
        for part in log.generations:
            start, _ = window_of(log, part, job.started - _CLOCK_ERROR, None)
            if found := _matching(reader, part, start, entries_of, is_its):
                entries[log.name] = entries.get(log.name, 0) + len(found)
                erasures += (Erasure(id, *one) for one in found for id in part.stream_ids)
    records = list(
        _records(reader, signs, {log.labels.get("pid") for log in own if log.kind == "core-driver"})
    )
    erasures += (Erasure(id, *one) for part, one in records for id in part.stream_ids)
    left = [log for log in own if not all(part.is_dropped for part in log.generations)]
    size = sum(part.kept for log in left for part in log.generations)
    copies, secrets = find_secrets(reader, signs.secrets, ErasureSet(erasures))
    erasures += copies
    workers = {log for log in own if "worker" in log.labels}
    files = _erased_files(set(directory.logs) - workers, erasures)
    quoting = list(quotations(_rows_that_quote(reader, signs), signs.secrets))
    return JobTraces(known + erasures, len(left), size, entries, len(records), secrets, files, quoting)


def _rows_that_quote(reader: ArchiveReader, signs: JobSigns) -> Iterator[Row]:
    def quotes(line: bytes) -> bool:
        return any(secret in line for secret in signs.secrets)

    for (channel, name), generations in reader.of_records.items():
        # The records of an export file have a stream of their own, under their kind.
        for part in generations if channel == STATE_CHANNEL and name.partition("/")[0] in LISTED else ():
            for start, end in _matching(reader, part, 0, _lines_of, quotes):
                records = decode_lines(_ANY_RECORD, b"".join(reader.read(part, start, end)))
                rows = (record.get("row", record) for record in records)
                yield from (row for row in rows if not signs.job.owns(row))


def _erased_files(logs: Iterable[LogFile], erasures: Iterable[Erasure]) -> frozenset[ErasedFile]:
    ranges: dict[str, list[tuple[int, int, bool]]] = defaultdict(list)
    for one in erasures:
        ranges[one.stream].append((one.start, one.end, one.is_dropped))
    records = ((log, part.longest) for log in logs for part in log.generations)
    return frozenset(
        ErasedFile(digest_of(log.name), one.size, one.fingerprint, tuple(ranges[one.id]))
        for log, one in records
        if one.id in ranges and one.size
    )


def _all_of(reader: ArchiveReader, logs: Collection[LogFile]) -> Iterator[Erasure]:
    """Also the versions that a later one has superseded, which no generation has."""
    sizes = {id: part.size for log in logs for part in log.generations for id in part.stream_ids}
    names = {escape_path(log.name) for log in logs}
    for record in (one for segment in reader.segments for one in segment.contents.streams):
        if record.name in names:
            sizes[record.id] = max(record.size, sizes.get(record.id, 0))
    return (Erasure(id, 0, size, True) for id, size in sizes.items())


def _documents_of_serve(reader: ArchiveReader, signs: JobSigns) -> Iterator[Erasure]:
    for record in (one for segment in reader.segments for one in segment.contents.streams):
        is_its = signs.job.started <= record.time <= signs.served_until + _POLLING
        if is_its and (record.channel, record.name) == (STATE_CHANNEL, f"{DOCUMENTS}/{serve.DOCUMENT}"):
            yield Erasure(record.id, 0, record.size, True)


def _may_quote(log: LogFile, signs: JobSigns) -> bool:
    is_anothers = log.labels.get("job") in signs.other_jobs or log.name in signs.others_logs
    is_recent = log.modified >= signs.job.started - _CLOCK_ERROR
    is_never = log.kind in ("driver-output", "supervisor") or is_rewritten_in_place(log.name)
    return bool(log.size) and is_recent and not (is_anothers or is_never)


def _test_of_entries(
    log: LogFile, signs: JobSigns, mentions: JobMentions, utc_offset: int | None
) -> Callable[[bytes], bool]:
    """Some entries do not say whose they are, so that only their time can tell."""
    job, is_of_serve = signs.job, log.name.startswith("serve/") and signs.served_until > 0
    is_unsigned = is_of_serve or (log.name.startswith("ray-data/") and bool(job.ids))
    is_unsigned |= signs.is_a_client and log.name in CLIENT_PROXY_LOGS
    until = signs.served_until if is_of_serve else job.ended
    first = log.generations[0].longest
    is_too_young = bool(first.inode) and first.born / 1e9 > until + _POLLING  # An import does not know.
    overlaps = log.modified >= job.started - _SLACK and not is_too_young

    def is_of_its_time(entry: bytes) -> bool:
        when = time_of(entry[:_STAMP].decode(errors="replace"), utc_offset)
        return not entry.isspace() and (
            overlaps if when is None else job.started - _SLACK <= when <= until + _SLACK
        )

    def is_its(entry: bytes) -> bool:
        may_be = is_unsigned or (log.kind != "worker-output" and is_about_an_environment(log.name, entry))
        return (mentions.is_in(entry) or (may_be and is_of_its_time(entry))) and not is_routine(entry)

    return is_its


def _records(
    reader: ArchiveReader, signs: JobSigns, drivers: Collection[str | None]
) -> Iterator[tuple[Generation, tuple[int, int]]]:
    job = signs.job

    def is_its_row(line: bytes) -> bool:
        return not record_without(line, [job])

    def is_of_its_serve(line: bytes) -> bool:
        times = (one.time for one in decode_lines(msgspec.json.Decoder(StateRecord), line))
        return is_its_row(line) or any(job.started <= time <= signs.served_until + _POLLING for time in times)

    def is_its_launch(line: bytes) -> bool:
        try:
            launch = msgspec.json.decode(line, type=launches.Launch)
        except (msgspec.DecodeError, UnicodeDecodeError):
            return False
        return str(launch.pid) in drivers and job.started - _CLOCK_ERROR <= launch.time <= job.ended + _SLACK

    tests = {STATE_CHANNEL: is_its_row, launches.CHANNEL: is_its_launch}
    for (channel, name), generations in reader.of_records.items():
        for part in generations if channel in tests and not name.startswith(DOCUMENTS) else ():
            is_its = is_of_its_serve if name in serve.KINDS else tests[channel]
            yield from ((part, one) for one in _matching(reader, part, 0, _lines_of, is_its))


def _matching(
    reader: ArchiveReader, part: Generation, start: int, split: Splitter, is_its: Callable[[bytes], bool]
) -> list[tuple[int, int]]:
    """The ranges of those of a stream's entries that pass a test."""
    found, at, rest = [], max(start, part.expired), b""
    for chunk in reader.read(part, at):
        text = rest + chunk
        *spans, (last, _) = split(text)
        if len(text) - last > MAX_FRAME:  # No entry is so long. This log has no times.
            spans, last = [*spans, (last, len(text))], len(text)
        found += [(at + low, at + high) for low, high in spans if is_its(text[low:high])]
        at, rest = at + last, text[last:]
    return [*found, (at, at + len(rest))] if rest and is_its(rest) else found


def _lines_of(text: bytes) -> Iterator[tuple[int, int]]:
    start = 0
    while end := text.find(b"\n", start) + 1:
        yield start, end
        start = end
    yield start, len(text)
