"""Reads the recorded stacks of a run, asks a live run for new ones, and groups those that are equal."""

from __future__ import annotations

import contextlib
import math
import time
from collections import defaultdict
from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass
from functools import cached_property

import msgspec

from raykeeper.archive.stack_requests import ask_for_stacks
from raykeeper.archive.stores.protocol import Store
from raykeeper.errors import StoreError
from raykeeper.history.logdir import LogDirectory
from raykeeper.history.model import Gap
from raykeeper.history.outcomes import time_in
from raykeeper.history.overview import run_facts
from raykeeper.history.record_streams import StreamTail, decode_lines
from raykeeper.history.selection import Selection
from raykeeper.raycompat.logs import failures
from raykeeper.raycompat.logs.layout import parse_log_name
from raykeeper.raycompat.stacks import IDLE, guilty_frame, wait_in
from raykeeper.records import stacks as records
from raykeeper.records.stacks import ProcessSample, Stack, StackSnapshot, ThreadSample
from raykeeper.wording import counted, duration_text

AFTER_A_SIGNAL = 1.5  # Stacks this late were taken for it. Later ones show only the clearing up.
_BEFORE_A_SIGNAL = 3.0  # Slurm's can reach Ray this long before we learn of it.
_PATIENCE, _POLL = 15.0, 0.2
_RANKS_WITHIN = 1 << 20
_BLIND = (
    "Its collector cannot see Ray's processes, or is too old to take stacks. "
    "On Kubernetes, use `raykeeper inject --share-processes`."
)


@dataclass(frozen=True)
class ProcessStacks:
    """One worker's or driver's stacks at one time, and whose they are."""

    sample: ProcessSample
    snapshot: StackSnapshot
    node: str | None
    host: str
    worker: str | None
    job: str | None
    rank: int | None

    @property
    def name(self) -> str:
        sample = self.sample
        if sample.is_driver:
            return f"the driver of job {self.job}" if self.job else "a driver"
        title = "an idle worker" if sample.title == IDLE else sample.title
        return title if self.rank is None else f"rank {self.rank} ({title})"

    def threads(self) -> list[tuple[ThreadSample, Stack]]:
        stacks = self.snapshot.stacks
        return [(one, stacks[one.stack]) for one in self.sample.threads if 0 <= one.stack < len(stacks)]


@dataclass(frozen=True)
class StackGroup:
    """The threads that have one stack."""

    frames: Stack
    members: Sequence[tuple[ProcessStacks, ThreadSample]]


@dataclass(frozen=True)
class StackReport:
    """What was doing what. `time` is that of the newest stacks, and None if there are none."""

    time: float | None
    groups: Sequence[StackGroup]
    gaps: Sequence[Gap]
    is_fresh: bool = False


class _Heading(msgspec.Struct):
    time: float
    request: str = ""


class RecordedStacks:
    """The snapshots of one log directory. Each is decoded only when it is wanted."""

    def __init__(self, directory: LogDirectory, ranks: Callable[[], dict[tuple[str, int], str]]) -> None:
        self.directory = directory
        self._ranks = ranks
        self._lines = self._read(records.SNAPSHOTS)

    def has_answered(self, request: str) -> bool:
        headings = decode_lines(msgspec.json.Decoder(_Heading), b"\n".join(self._lines[-3:]))
        return any(one.request >= request for one in headings)

    def is_listening(self) -> bool | None:
        """None if no stacks can be taken there."""
        lines = b"\n".join(self._read(records.LISTENER))
        said = decode_lines(msgspec.json.Decoder(records.StackListener), lines)
        return max(said, key=lambda one: one.time).is_listening if said else None

    def newest_first(self, since: float = 0, until: float = math.inf) -> Iterator[list[ProcessStacks]]:
        for line in reversed(self._lines):
            with contextlib.suppress(msgspec.DecodeError, UnicodeDecodeError):
                if since <= msgspec.json.decode(line, type=_Heading).time <= until:
                    snapshot = msgspec.json.decode(line, type=StackSnapshot)
                    yield [self._named(sample, snapshot) for sample in snapshot.processes]

    def last_of(
        self, is_wanted: Callable[[ProcessStacks], bool], since: float = 0, signalled: float | None = None
    ) -> list[ProcessStacks]:
        """From the last snapshot that has any. Of those around a signal, the one that it disturbed least."""
        candidates = []
        for processes in self.newest_first(since, signalled + AFTER_A_SIGNAL if signalled else math.inf):
            if wanted := list(filter(is_wanted, processes)):
                candidates.append(wanted)
                if not signalled or wanted[0].snapshot.time < signalled - _BEFORE_A_SIGNAL:
                    break
        return max(candidates, key=_still_threads, default=[])

    def _read(self, name: str) -> list[bytes]:
        reader = self.directory.reader
        generations = sorted(reader.generations.get((records.CHANNEL, name), ()), key=lambda g: g.latest.time)
        return [
            line
            for one in generations
            for lines in StreamTail().news(reader, one)
            for line in lines.splitlines()
        ]

    @cached_property
    def _labels(self) -> dict[str, list[tuple[float, dict[str, str]]]]:
        """By pid, with the last write, oldest first. A pid may have had several workers."""
        found = defaultdict(list)
        for log in sorted(self.directory.logs, key=lambda log: log.modified):
            if (name := parse_log_name(log.name)).kind.startswith("core-"):
                found[name.pid].append((log.modified, {**log.labels, "node": log.node or ""}))
        return found

    def _named(self, sample: ProcessSample, snapshot: StackSnapshot) -> ProcessStacks:
        lives = self._labels.get(str(sample.pid), [(0.0, {})])
        labels = next((known for wrote, known in lives if wrote >= snapshot.time), lives[-1][1])
        node = self.directory.nodes[-1] if self.directory.nodes else {}
        rank = sample.rank
        if rank is None and failures.is_a_train_worker(sample.title):
            said = self._ranks().get((labels.get("ip") or node.get("ip", ""), sample.pid))
            rank = int(said) if said else None
        host = self.directory.place.facts.get("host", "")
        node_id = labels.get("node") or node.get("id")
        return ProcessStacks(sample, snapshot, node_id, host, labels.get("worker"), labels.get("job"), rank)


def recorded_stacks(directories: Sequence[LogDirectory]) -> list[RecordedStacks]:
    known: dict[tuple[str, int], str] = {}
    logs = [log for directory in directories for log in directory.logs]

    def ranks() -> dict[tuple[str, int], str]:
        """Train lists its workers in its driver's output, whatever its framework."""
        while logs:
            if parse_log_name((log := logs.pop()).name).kind == "driver-output" and log.generations:
                head = log.reader.read(log.generations[0], 0, min(log.generations[0].size, _RANKS_WITHIN))
                known.update(failures.ranks_in(b"".join(head).decode(errors="replace")))
        return known

    return [RecordedStacks(directory, ranks) for directory in directories]


def stacks_of(selection: Selection, store: Store | None = None) -> StackReport:
    """The last that were recorded. With the archive's `store`, a live run is first asked for new ones."""
    view, request, gaps = selection.view, "", []
    if store and any(place.state(time.time()) == "live" for place in view.places):
        try:
            request = ask_for_stacks(store, view.key, records.ASKED)
            _wait_for_answers(selection, request)
        except StoreError as error:
            gaps.append(Gap("stacks", f"These are the last recorded, as asking for new ones failed. {error}"))
    is_wanted = _filter_of(selection)
    signalled = None if request else time_in(run_facts(view.places), "signal_time")
    found: list[ProcessStacks] = []
    is_fresh = False
    for stored in _stacks_in(selection):
        is_live = request and stored.directory.place.state(time.time()) == "live"
        if is_live and stored.has_answered(request):
            is_fresh = True
            found += filter(is_wanted, next(stored.newest_first(), []))
        elif not is_live or stored.is_listening() is not False:
            if not request or stored.directory.place.state(time.time()) != "ended":
                found += stored.last_of(is_wanted, signalled=signalled)
            gaps += _why_not_fresh(stored, is_asked=bool(request))
    if not is_fresh:
        found, gaps = _of_one_time(found, gaps)
    newest = max((one.snapshot.time for one in found), default=time.time() if is_fresh else None)
    return StackReport(newest, grouped(found), [*gaps, *unread_among(found)], is_fresh)


def grouped(processes: Iterable[ProcessStacks]) -> list[StackGroup]:
    """The odd ones first, and the idle ones last. Threads that run only Ray's code are left out."""
    members: dict[Stack, list[tuple[ProcessStacks, ThreadSample]]] = defaultdict(list)
    for process in processes:
        threads = process.threads()
        own = [(thread, stack) for thread, stack in threads if guilty_frame(stack)]
        for thread, stack in own or [(thread, stack) for thread, stack in threads if thread.is_main]:
            members[stack].append((process, thread))
    groups = [
        StackGroup(stack, sorted(found, key=lambda one: (one[0].rank or 0, one[0].host, one[0].sample.pid)))
        for stack, found in members.items()
    ]

    def order(group: StackGroup) -> tuple[object, ...]:
        stack, is_driver = group.frames, group.members[0][0].sample.is_driver
        return not guilty_frame(stack), len(group.members), is_driver, wait_in(stack)[0] != "", stack

    return sorted(groups, key=order)


def unread_among(processes: Iterable[ProcessStacks]) -> list[Gap]:
    counts: dict[tuple[str | None, str], int] = defaultdict(int)
    for process in processes:
        if process.sample.error:
            counts[process.node, process.sample.error] += 1
    return [
        Gap("stacks", f"No stacks of {counted(count, 'worker')}. {error}", node)
        for (node, error), count in counts.items()
    ]


def _still_threads(processes: Sequence[ProcessStacks]) -> int:
    threads = (thread for one in processes for thread in one.threads())
    return sum(thread.still > 0 for thread, stack in threads if guilty_frame(stack))


def _stacks_in(selection: Selection) -> list[RecordedStacks]:
    view = selection.view
    is_wide = selection.kind in ("run", "job", "submission")
    return recorded_stacks(view.open(view.places) if is_wide else selection.directories())


def _wait_for_answers(selection: Selection, request: str) -> None:
    deadline = time.monotonic() + _PATIENCE
    while time.monotonic() < deadline and any(
        one.directory.place.state(time.time()) == "live"
        and one.is_listening()
        and not one.has_answered(request)
        for one in _stacks_in(selection)
    ):
        time.sleep(_POLL)
        selection.view.refresh()


def _why_not_fresh(stored: RecordedStacks, *, is_asked: bool) -> list[Gap]:
    directory = stored.directory
    if not directory.nodes or (is_asked and directory.place.state(time.time()) == "ended"):
        return []
    node = directory.nodes[-1]["id"]
    if stored.is_listening() is None:
        return [Gap("stacks", _BLIND, node)] if is_asked else []
    late = "Its collector did not answer, so any stacks of this node are the last that it recorded."
    return [Gap("stacks", late, node)] if is_asked else []


def _of_one_time(found: list[ProcessStacks], gaps: list[Gap]) -> tuple[list[ProcessStacks], list[Gap]]:
    times = {one.node: one.snapshot.time for one in found}
    newest = max(times.values(), default=0)
    older = [
        Gap("stacks", f"Its stacks are {duration_text(newest - when)} older than the others.", node)
        for node, when in times.items()
        if newest - when > records.STALL_SECONDS
    ]
    return found, [*gaps, *older]


def _filter_of(selection: Selection) -> Callable[[ProcessStacks], bool]:
    if selection.kind in ("run", "pod"):
        return lambda _: True
    if selection.kind == "node":
        return lambda one: one.node == selection.id
    if selection.kind in ("job", "submission"):
        by_job = selection.view.state().submissions_by_job()
        jobs = {selection.id, *(job for job, submission in by_job.items() if submission == selection.id)}
        return lambda one: one.job in jobs
    workers = {log.labels.get("worker") for log in selection.files()}
    workers |= {row.get("worker_id") for row in selection.rows()}
    return lambda one: one.worker is not None and one.worker in workers
