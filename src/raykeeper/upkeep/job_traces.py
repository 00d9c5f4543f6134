"""Finds all that one log directory holds of one job: its own logs, and what others say of it."""

from __future__ import annotations

from collections.abc import Callable, Collection, Iterable, Iterator
from dataclasses import dataclass

import msgspec

from raykeeper.archive.generations import Generation
from raykeeper.archive.reader import ArchiveReader
from raykeeper.archive.records import MAX_FRAME, Erasure, escape_path
from raykeeper.history.line_times import utc_offset_of
from raykeeper.history.logdir import LogDirectory
from raykeeper.history.logfile import LogFile
from raykeeper.history.search.plan import window_of
from raykeeper.raycompat.logs.layout import COMMAND_ERR, COMMAND_OUT, is_rewritten_in_place
from raykeeper.raycompat.logs.line_stamps import time_of
from raykeeper.raycompat.logs.mentions import JobMentions, entries_of, is_unsigned
from raykeeper.raycompat.logs.routine import is_routine
from raykeeper.records import launches
from raykeeper.records.removed_jobs import RemovedJob
from raykeeper.records.state import DOCUMENTS, STATE_CHANNEL

_CLOCK_ERROR, _SLACK = 3600.0, 2.0
_STAMP = 200  # Bytes of an entry in which its time is.

Splitter = Callable[[bytes], Iterable[tuple[int, int]]]


@dataclass(frozen=True)
class JobSigns:
    """What tells a job's logs and records from those of the others."""

    job: RemovedJob
    workers: Collection[str]
    own_logs: Collection[str]  # Those that have no id in their name or their first lines.
    others_logs: Collection[str]
    other_jobs: Collection[str]  # The ids of the user's.


@dataclass(frozen=True)
class JobTraces:
    """What one log directory holds of a job."""

    erasures: list[Erasure]
    files: int
    size: int
    entries: dict[str, int]  # By shared log.
    records: int


def is_own(log: LogFile, job: RemovedJob) -> bool:
    if log.name in (COMMAND_OUT, COMMAND_ERR):
        return job.is_of_the_command
    if "submission" in log.labels:
        return log.labels["submission"] == job.submission
    return log.labels.get("job") in job.ids and log.kind != ""


def find_traces(directory: LogDirectory, signs: JobSigns) -> JobTraces:
    """With what was erased before, since an interrupted removal may have left another copy of that."""
    job, reader = signs.job, directory.reader
    own = [
        log
        for log in (*directory.logs, *directory.dropped_logs)
        if is_own(log, job) or log.name in signs.own_logs or log.labels.get("worker") in signs.workers
    ]
    parts = [part for found in reader.generations.values() for part in found]
    erasures = [
        Erasure(id, one.start, one.end, one.is_dropped)
        for part in parts
        for one in part.erasures
        for id in part.stream_ids
    ]
    erasures += _all_of(reader, own)
    entries, shared = dict[str, int](), set(directory.logs).difference(own)
    mentions, offset = JobMentions(job.ids, job.submission, signs.workers), utc_offset_of(directory)
    for log in sorted((log for log in shared if _may_quote(log, signs)), key=lambda log: log.name):
        is_its = _test_of_entries(log, job, mentions, offset)
        for part in log.generations:
            start, _ = window_of(log, part, job.started - _CLOCK_ERROR, None)
            if found := _matching(reader, part, start, entries_of, is_its):
                entries[log.name] = entries.get(log.name, 0) + len(found)
                erasures += (Erasure(id, *one) for one in found for id in part.stream_ids)
    records = list(_records(reader, job, {log.labels.get("pid") for log in own if log.kind == "core-driver"}))
    erasures += (Erasure(id, *one) for part, one in records for id in part.stream_ids)
    left = [log for log in own if not all(part.is_dropped for part in log.generations)]
    size = sum(part.kept for log in left for part in log.generations)
    return JobTraces(erasures, len(left), size, entries, len(records))


def _all_of(reader: ArchiveReader, logs: Collection[LogFile]) -> Iterator[Erasure]:
    """Also the versions that a later one has superseded, which no generation has."""
    sizes = {id: part.size for log in logs for part in log.generations for id in part.stream_ids}
    names = {escape_path(log.name) for log in logs}
    for record in (one for segment in reader.segments for one in segment.contents.streams):
        if record.name in names:
            sizes[record.id] = max(record.size, sizes.get(record.id, 0))
    return (Erasure(id, 0, size, True) for id, size in sizes.items())


def _may_quote(log: LogFile, signs: JobSigns) -> bool:
    is_anothers = log.labels.get("job") in signs.other_jobs or log.name in signs.others_logs
    is_recent = log.modified >= signs.job.started - _CLOCK_ERROR
    is_never = log.kind in ("driver-output", "supervisor") or is_rewritten_in_place(log.name)
    return bool(log.size) and is_recent and not (is_anothers or is_never)


def _test_of_entries(
    log: LogFile, job: RemovedJob, mentions: JobMentions, utc_offset: int | None
) -> Callable[[bytes], bool]:
    def is_of_its_time(entry: bytes) -> bool:
        when = time_of(entry[:_STAMP].decode(errors="replace"), utc_offset)
        is_possible = when is None or job.started - _SLACK <= when <= job.ended + _SLACK
        return (is_possible and not entry.isspace()) or names_it(entry)

    def names_it(entry: bytes) -> bool:
        return mentions.is_in(entry) and not is_routine(entry)

    return is_of_its_time if is_unsigned(log.name) else names_it


def _records(
    reader: ArchiveReader, job: RemovedJob, drivers: Collection[str | None]
) -> Iterator[tuple[Generation, tuple[int, int]]]:
    def is_its_launch(line: bytes) -> bool:
        try:
            launch = msgspec.json.decode(line, type=launches.Launch)
        except (msgspec.DecodeError, UnicodeDecodeError):
            return False
        return str(launch.pid) in drivers and job.started - _CLOCK_ERROR <= launch.time <= job.ended + _SLACK

    tests = {STATE_CHANNEL: job.owns_record, launches.CHANNEL: is_its_launch}
    for (channel, name), generations in reader.of_records.items():
        for part in generations if channel in tests and not name.startswith(DOCUMENTS) else ():
            yield from ((part, one) for one in _matching(reader, part, 0, _lines_of, tests[channel]))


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
