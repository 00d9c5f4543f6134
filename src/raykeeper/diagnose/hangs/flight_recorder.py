"""Finds, in the dumps of PyTorch's flight recorder, the collective that ranks waited in, and who did not."""

from __future__ import annotations

import math
from collections import defaultdict
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass, replace

from raykeeper.diagnose.ends.exits import capital, finding
from raykeeper.diagnose.evidence.model import JobEvidence
from raykeeper.diagnose.model import Finding, Quote
from raykeeper.errors import DamageError
from raykeeper.history.flight_dumps import flight_dumps, pickle_of
from raykeeper.history.logdir import LogDirectory
from raykeeper.history.model import Gap
from raykeeper.history.stack_report import frame_text, place_of, ranges_text
from raykeeper.raycompat.flight_recorder import (
    DEFAULT_GROUP,
    CollectiveCall,
    FlightTrace,
    members_of,
    read_trace,
)
from raykeeper.raycompat.logs.layout import parse_log_name
from raykeeper.records.flight_dumps import FlightDump
from raykeeper.records.stacks import STALL_SECONDS
from raykeeper.wording import counted, duration_text

MOST_READ = 64 << 20  # Of pickles, for one verdict.
_LEAST_COST = 32 << 10  # Since its parts are shared, a small one can be slow to go through.
_MOST_SUSPECTS = 64
_ABOUT_COLLECTIVES = ("hang", "nccl-error", "torch-distributed-timeout")
_ENDED_FROM_OUTSIDE = ("interrupted", "slurm-time-limit", "slurm-cancelled", "k8s-deadline")
_LAST_MINUTES = 600.0  # A job that lived longer after a dump may have got going again.
_SAME_CALLS = "Every rank must make the same collective calls in the same order. See why this one does not."
_THE_NETWORK = "Check the network between the ranks, and their GPUs. `NCCL_DEBUG=INFO` shows more."


@dataclass(frozen=True)
class RankTrace:
    """One rank's newest dump, and whose it is."""

    dump: FlightDump
    trace: FlightTrace
    node: str | None = None
    worker: str | None = None

    def quote(self, call: CollectiveCall, verb: str) -> Quote:
        line = f": {frame_text(call.frame)}" if call.frame else ""
        text = f"rank {self.dump.rank} {verb} {_name(call)}{line}"
        return Quote(f"{self.node or 'host'}/{self.dump.name}", None, text)


JobTraces = tuple[JobEvidence, Mapping[int, RankTrace | None]]  # By rank. None if it was not read.


@dataclass(frozen=True)
class StuckCollective:
    """A collective that some ranks waited in for long, and where the others of its group were."""

    call: CollectiveCall
    waiting: Sequence[RankTrace]
    differing: Sequence[RankTrace]  # They entered another under the same number.
    absent: Sequence[RankTrace]
    undumped: frozenset[int]
    written: float


def read_traces(
    directories: Sequence[LogDirectory], jobs: Sequence[JobEvidence]
) -> tuple[list[JobTraces], list[Gap]]:
    """Of each job that has dumps and did not succeed."""
    unsettled = {id: job for job in jobs if job.end.outcome != "succeeded" for id in job.ids}
    newest: dict[tuple[str, int], tuple[FlightDump, dict[str, str]]] = {}
    found = [pair for one in directories if unsettled for pair in _labelled_dumps(one)]
    for dump, labels in sorted(found, key=lambda pair: (pair[0].is_own, pair[0].time)):
        if job := unsettled.get(labels.get("job", "")):
            newest[job.ids[0], dump.rank] = dump, labels
    traces: dict[str, dict[int, RankTrace | None]] = defaultdict(dict)
    gaps, read, unread = [], 0, 0
    for (id, rank), (dump, labels) in newest.items():
        traces[id][rank] = None
        if read > MOST_READ:
            unread += 1
            continue
        try:
            read += _LEAST_COST
            read += len(pickle := pickle_of(dump))
            traces[id][rank] = RankTrace(
                dump, read_trace(pickle), labels["node"] or None, labels.get("worker")
            )
        except DamageError as error:
            detail = f"PyTorch's dump of rank {rank} was not read. {error}"
            gaps.append(Gap("damage", detail, labels["node"] or None, dump.name))
    if unread:
        detail = (
            f"{counted(unread, 'dump')} of PyTorch's flight recorder went unread. `export` writes them all."
        )
        gaps.append(Gap("limit", detail))
    return [(unsettled[id], its) for id, its in traces.items()], gaps


def _labelled_dumps(directory: LogDirectory) -> Iterator[tuple[FlightDump, dict[str, str]]]:
    dumps = flight_dumps(directory)
    owners = {
        name.pid: {**log.labels, "node": log.node or ""}
        for log in sorted(directory.logs if dumps else (), key=lambda log: log.modified)
        if "job" in log.labels and (name := parse_log_name(log.name)).pid
    }
    return ((dump, owners.get(str(dump.pid), {})) for dump in dumps)


def stuck_collective(traces: Mapping[int, RankTrace | None]) -> StuckCollective | None:
    """Of several, the one whose missing ranks wait in none of the others."""
    suspects = {
        (call.group, call.number): call for one in traces.values() if one for call in _long_waits(one)
    }
    earliest = sorted(suspects.values(), key=lambda call: call.time)[:_MOST_SUSPECTS]
    found = list(filter(None, (_compare(call, traces) for call in earliest)))
    waiting = {one.dump.rank for stuck in found for one in stuck.waiting}

    def is_an_effect(stuck: StuckCollective) -> tuple[bool, bool]:
        """Wholly, and in part."""
        absent = {one.dump.rank for one in stuck.absent}
        return absent <= waiting and not (stuck.differing or stuck.undumped), bool(absent & waiting)

    return min(found, key=is_an_effect, default=None)


def _long_waits(one: RankTrace) -> Iterator[CollectiveCall]:
    """A dump that was asked for finds healthy ranks in collectives too, but not for long."""
    groups = [list(its.values()) for its in one.trace.calls.values()]
    last = max((call for calls in groups for call in calls), key=lambda call: call.time, default=None)
    for calls in groups:
        waits = (call for call in calls if call.is_open or (call.is_open is None and call is last))
        call = min(waits, key=lambda call: call.number, default=None)
        if call and one.dump.time - call.time >= 0.9 * min(call.timeout, STALL_SECONDS):
            yield call


def _compare(call: CollectiveCall, traces: Mapping[int, RankTrace | None]) -> StuckCollective | None:
    # An older dump is of an earlier attempt, and cannot tell where its rank was.
    known = {rank: one for rank, one in traces.items() if one and one.dump.time >= call.time}
    inside = [one for one in known.values() if call.group in one.trace.calls]
    if not inside:
        return None
    members = {one.dump.rank for one in inside} | members_of(call, [one.trace for one in inside])
    if call.description == DEFAULT_GROUP:
        members |= traces.keys()
    alike: dict[tuple[str, str], list[RankTrace]] = defaultdict(list)
    absent = []
    for one in (known[rank] for rank in sorted(members & known.keys())):
        calls = one.trace.calls.get(call.group, {})
        if own := calls.get(call.number):
            alike[own.name, own.shape].append(one)
        elif max(calls, default=-1) < call.number:
            absent.append(one)
    if not alike:
        return None
    # Where as many are here as there, the first rank is the more likely to have a branch of its own.
    *odd, waiting = sorted(alike.values(), key=lambda some: (len(some), some[0].dump.rank))
    if not (call.is_open or odd or absent):
        return None
    unread = {rank for rank, one in traces.items() if one is None}
    return StuckCollective(
        waiting[0].trace.calls[call.group][call.number],
        waiting,
        [one for some in odd for one in some],
        absent,
        frozenset(members - known.keys() - unread),
        max(one.dump.time for one in waiting),
    )


def with_flight_recorder(
    findings: Sequence[Finding],
    jobs: Sequence[JobTraces],
    wanted: Callable[[Finding], bool],
) -> list[Finding]:
    """Add what the dumps say to a job's finding about a collective, or else make one of it."""
    ranked = list(findings)
    for job, traces in jobs:
        if (stuck := stuck_collective(traces)) is None:
            continue
        said = replace(_finding(stuck, is_whole=None not in traces.values()), jobs=job.ids)
        its = [one for one in ranked if not one.jobs or not set(one.jobs).isdisjoint(job.ids)]
        # A hang that began after the dump is another.
        about = (one for one in its if one.cause in _ABOUT_COLLECTIVES)
        if told := next((one for one in about if (one.stuck_since or 0) <= stuck.written), None):
            ranked[ranked.index(told)] = replace(
                told,
                summary=f"{told.summary} By PyTorch's flight recorder, {said.summary}",
                evidence=(*told.evidence[:2], *said.evidence, *told.evidence[2:]),
                where=told.where or said.where,
                fix=said.fix if told.cause != "hang" and (stuck.absent or stuck.differing) else told.fix,
            )
        elif wanted(said := replace(said, summary=capital(said.summary))):
            fatal = [one for one in its if one.outcome == "fatal"]
            is_last = (job.ended or job.end.told_at or math.inf) - stuck.written < _LAST_MINUTES
            if (
                is_last
                and said.certainty == "likely"
                and all(one.cause in _ENDED_FROM_OUTSIDE for one in fatal)
            ):
                ranked.insert(ranked.index(fatal[0]) if fatal else 0, replace(said, outcome="fatal"))
            else:
                ranked.append(replace(said, certainty="possible", stuck_since=None))
    return ranked


def _finding(stuck: StuckCollective, *, is_whole: bool) -> Finding:
    call, first = stuck.call, stuck.waiting[0]
    group = "the default group" if call.description == DEFAULT_GROUP else f"group {call.group}"
    if call.description not in (DEFAULT_GROUP, "undefined", ""):
        group += f" ({call.description})"
    parts, quotes, where = [], [], _where(call)
    if stuck.differing:
        other = stuck.differing[0].trace.calls[call.group][call.number]
        shapes = f" of shape {other.shape}, not {call.shape}," if other.name == call.name else ""
        like = f", like {counted(len(stuck.differing) - 1, 'other')}," if stuck.differing[1:] else ""
        parts.append(
            f"rank {stuck.differing[0].dump.rank}{like} entered {other.name}{shapes}{_at(other)} instead"
        )
        quotes.append(stuck.differing[0].quote(other, "entered"))
        where = _where(other) or where
    if stuck.absent:
        parts.append(f"{_ranks([one.dump.rank for one in stuck.absent])} never entered it")
        calls = (call for its in stuck.absent[0].trace.calls.values() for call in its.values())
        if last := max(calls, key=lambda call: call.time, default=None):
            quotes.append(stuck.absent[0].quote(last, "last entered"))
    if stuck.undumped:
        parts.append(f"no dump of {_ranks(stuck.undumped)} was found")
    lasted = duration_text(stuck.written - call.time, 2)
    summary = (
        f"{_ranks([one.dump.rank for one in stuck.waiting])} waited {lasted} in {_name(call)} of {group}"
        f"{_at(call)}. {capital(', and '.join(parts) or 'no rank that was read is missing from it')}."
    )
    guilty = next(iter((*stuck.differing, *stuck.absent)), None)
    everyone = (*stuck.differing, *stuck.absent, *stuck.waiting)
    is_sure = all(one.dump.is_own for one in everyone) and bool(parts or is_whole)
    subject = (
        f"rank {guilty.dump.rank}" if guilty else _ranks(stuck.undumped) if stuck.undumped else call.name
    )
    return replace(
        finding(
            "hang",
            "likely" if is_sure else "possible",
            subject,
            summary,
            *quotes,
            first.quote(call, "waited in"),
        ),
        fix=_SAME_CALLS
        if guilty
        else "See what became of the ranks without a dump."
        if parts
        else _THE_NETWORK,
        to_settle="A missing rank may only have been slow."
        if is_sure
        else "Whether all these dumps are this job's, and what any unread ones say.",
        time=call.time,
        stuck_since=call.time,
        node=guilty.node if guilty else None,
        pid=guilty.dump.pid if guilty and guilty.dump.is_own else None,
        workers=tuple(dict.fromkeys(one.worker for one in everyone if one.worker)),
        where=where,
    )


def _name(call: CollectiveCall) -> str:
    return f"{call.name} #{call.number}"


def _where(call: CollectiveCall) -> str | None:
    return place_of(call.frame) if call.frame else None


def _at(call: CollectiveCall) -> str:
    return f" at {where}" if (where := _where(call)) else ""


def _ranks(numbers: Sequence[int] | frozenset[int]) -> str:
    return f"{'rank' if len(numbers) == 1 else 'ranks'} {ranges_text(numbers)[:200]}"
