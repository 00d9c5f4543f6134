"""Walks back from an error to the failure that it reports. No I/O.

An error names an actor, a worker or a node, and that names its own end. Where Ray's error has no id, the
only suspects are the same job's unretried failures.
"""

from __future__ import annotations

import math
import re
from collections import Counter
from collections.abc import Collection, Sequence
from dataclasses import dataclass

from raykeeper.diagnose.ends.node_deaths import CLOCK_SKEW
from raykeeper.diagnose.evidence.model import RunEvidence
from raykeeper.diagnose.failure_graph import (
    PASSIVE,
    CauseLink,
    LinkedFailure,
    came_first,
    in_order,
    named_in,
)
from raykeeper.diagnose.model import Finding
from raykeeper.diagnose.text.passage import Passage
from raykeeper.diagnose.text.tracebacks import exceptions_in, innermost
from raykeeper.diagnose.text.wrappers import is_giving_up
from raykeeper.raycompat.logs import failures
from raykeeper.raycompat.stacks import PYTHON

# What a process reports when a node has gone, whatever the reason.
OF_A_NODE = (
    *("node-lost", "node-stopped", "raylet-died", "agent-failure", "gcs-died", "gcs-unreachable"),
    *("heartbeat-lag", "preemption", "idle-scale-down"),
)
# Or when any process has.
_OF_A_DEATH = (
    *PASSIVE,
    *("owner-died", "object-lost", "job-supervisor-died", "actor-unavailable", "ray-memory-monitor"),
)
# Or when a process that it works with, outside Ray's own calls, has failed.
OF_A_PEER = ("torch-distributed-timeout", "nccl-error", "engine-dead", "engine-stall")
SYMPTOMS = (*OF_A_NODE, *_OF_A_DEATH, *OF_A_PEER)
_RAISE = re.compile(r"(?:^|\s)(?:raise|assert) ")
_RAYS_DEATHS = re.compile(
    r"(?:WorkerCrashed|ActorDied|RayActor|ActorUnavailable|NodeDied|OwnerDied|ObjectLost|OutOfMemory)Error"
    r"|(?:worker|actor) died unexpectedly"
)
_A_DEATH_IN_WORDS = re.compile(
    r"(?i)\b(?:worker|actor|replica|rank|shard|task|node|trial)s?\b.{0,80}?\b(?:fail|die|dead|crash|lost|kill)"
    r"|\b(?:died|is dead|crashed|was killed|went away)\b"
    r"|\b(?:never|not) (?:became|become|came|come|get|got) (?:ready|up|healthy)"
    r"|\bfailed to start|\bafter \d{1,6} (?:attempts|retries|tries)"
)
# What code trips over when results that it counted on are missing, or are errors.
_OF_NO_RESULTS = re.compile(
    r"^ZeroDivisionError|^IndexError: (?:list|tuple) index|^UnboundLocalError|^StatisticsError|NoneType"
    r"|empty (?:sequence|iterable)|argument is empty|No objects to concatenate|need at least one array"
    r"|expects a non-empty|not enough values to unpack|RayTaskError|ActorDiedError|WorkerCrashedError"
)
_OF_WAITING = re.compile(
    r"(?i)time(?:d |d_)?out|reserv|resource|placement|schedul|\bgpus?\b|capacity|\bready\b|\.wait\(|allocat"
)
# A script that says nothing fails this soon after an error. Ray's libraries take longer to give up.
_SOON_AFTER_AN_ERROR, SOON_AFTER_A_DEATH = 2.5, 30.0
# Ray reports a death before the witness or the GCS has stamped it.
LAG = 0.5


@dataclass(frozen=True)
class ReportedError:
    """An error as one process saw it."""

    words: Passage
    own: Finding
    jobs: Collection[str]
    last_call: float | None = None

    @property
    def time(self) -> float | None:
        return self.own.time

    def names(self, failure: LinkedFailure) -> bool:
        """Whether the name of its task is in the source lines of the traceback."""
        name = re.escape(failure.name.rpartition(".")[2])
        call = re.compile(rf"\b{name}\.(?:remote|options)\b|ray::[\w.<>]{{0,200}}?\b{name}\(")
        return bool(name) and any(call.search(line.text) for line in self.words.lines)

    def went_on_after(self, failure: LinkedFailure) -> bool:
        return (self.last_call or 0) > (failure.time or math.inf) + LAG / 10


def link_to_cause(
    report: ReportedError, known: Sequence[LinkedFailure], evidence: RunEvidence
) -> CauseLink | None:
    """None if the error is its own root."""
    raised = innermost(report.words)
    is_echo = report.own.cause in OF_A_PEER or (raised is not None and raised.is_echo)
    is_empty = raised is None and any(one.is_wrapper for one in exceptions_in(report.words))
    if report.own.cause in (*OF_A_NODE, *_OF_A_DEATH):
        return by_id(report, known, evidence) or _by_its_tasks(report, known)
    if is_echo or (is_empty and report.own.cause in ("user-exception", "unknown")):
        return by_id(report, known, evidence) or by_peers(report, known)
    # Ray's error may quote how the worker ended, which its own evidence tells better.
    return by_id(report, known, evidence) if report.own.cause == "native-crash" else None


def by_id(report: ReportedError, known: Sequence[LinkedFailure], evidence: RunEvidence) -> CauseLink | None:
    for id, quote in named_in(report.words).items():
        workers = [
            one
            for one in known
            if one.kind == "worker"
            and id in (one.actor, *one.finding.workers)
            and one.is_not_after(report.time, LAG if one.finding.node == report.own.node else CLOCK_SKEW)
            and (report.own.cause != "ray-memory-monitor" or one.root.finding.cause == report.own.cause)
        ]
        if workers:
            return CauseLink(_last_before(workers, report), quote=quote)
        for node in (one for one in known if one.kind == "node" and report.own.cause != "ray-memory-monitor"):
            # Ray names a node only when that has gone, so then another machine's clock may be ahead.
            is_named = id == node.finding.node != report.own.node and not node.intended
            if (is_named and node.is_not_after(report.time, CLOCK_SKEW)) or (
                node.finding.node in (id, evidence.homes.get(id, "")) and _was_gone(node, report)
            ):
                return CauseLink(node, quote=quote)
    return None


def _last_before(suspects: Sequence[LinkedFailure], report: ReportedError) -> LinkedFailure:
    """Only where none came before the error may another machine's clock be to blame."""
    ordered = in_order(suspects)
    return next((one for one in reversed(ordered) if one.is_not_after(report.time, LAG)), ordered[0])


def _was_gone(node: LinkedFailure, report: ReportedError) -> bool:
    """A machine that was only switched off afterwards is silent too, but nothing has missed it."""
    is_own = node.finding.cause == "node-lost" and node.finding.node == report.own.node
    # A job's message comes from the head, so it can tell of the job's own node.
    is_missed = report.own.cause == "job-supervisor-died" and node.finding.node in named_in(report.words)
    return (is_missed or not is_own) and came_first(node, report.time, report.own.node)


def _before(report: ReportedError, known: Sequence[LinkedFailure]) -> list[LinkedFailure]:
    """The job's failures that no retry made good, oldest first."""
    return [
        one
        for one in in_order(known)
        if one.kind != "node"
        and one.is_of(report.jobs)
        and not one.retried
        and one.is_not_after(report.time, LAG if one.finding.node == report.own.node else CLOCK_SKEW)
        and not (one.root.is_hollow or (one.root.intended and one.root.kind == "worker"))
    ]


def _by_its_tasks(report: ReportedError, known: Sequence[LinkedFailure]) -> CauseLink | None:
    """For an error that says a task's worker died, or an object was lost, and does not say which."""
    is_memory = report.own.cause == "ray-memory-monitor"
    suspects = [
        one
        for one in _before(report, known)
        if (one.kind == "worker" or one.is_hollow or one.finding.cause == "ray-memory-monitor")
        and is_memory == (one.root.finding.cause == "ray-memory-monitor")
        # An actor's death is reported with its id, so it would have been named.
        and not (one.actor and "workercrashederror" in report.words.flat)
    ]
    # Its tasks' records may have gone with the node, or with the driver.
    nodes = [
        one
        for one in known
        if one.kind == "node"
        and not (is_memory or one.intended)
        and one.finding.node
        and _was_gone(one, report)
    ]
    fresh = [one for one in suspects if report.names(one) or not report.went_on_after(one)]
    late = [one for one in nodes if not report.went_on_after(one)]
    if report.own.cause in OF_A_NODE:
        fresh = [one for one in fresh if one.root.kind == "node"]
    if not fresh:
        others = late or (in_order([*suspects, *nodes]) if report.own.cause not in OF_A_NODE else nodes)
        return CauseLink(_last_before(others, report), "likely") if others else None
    named = [one for one in fresh if report.names(one)] or fresh
    is_plain = len({(one.root.finding.cause, one.name) for one in named}) == 1
    return CauseLink(_last_before(named, report), "certain" if is_plain else "likely")


def by_peers(report: ReportedError, known: Sequence[LinkedFailure]) -> CauseLink | None:
    """Gloo and NCCL know no ids of Ray's. The first of the group to fail is what the others noticed."""
    suspects = [
        one
        for one in _before(report, known)
        if one.root.finding.cause not in (*OF_A_PEER, "unknown")
        and one.is_not_after(report.time)
        and not _is_an_echo(one.root)
        and (report.names(one) or (one.actor and not report.went_on_after(one)) or _is_last(one, report))
    ]
    if not suspects:
        return None
    latest = suspects[-1].time or 0
    return CauseLink(
        next(one for one in suspects if (one.time or 0) >= latest - _SOON_AFTER_AN_ERROR), "likely"
    )


def _is_an_echo(failure: LinkedFailure) -> bool:
    return failure.kind == "task" and failure.finding.cause in SYMPTOMS


def _is_last(failure: LinkedFailure, report: ReportedError) -> bool:
    has_died = failure.root.kind != "task"
    return has_died and (report.time or 0) - (failure.time or 0) < SOON_AFTER_A_DEATH


def by_rewording(report: ReportedError, known: Sequence[LinkedFailure]) -> CauseLink | None:
    """For an error that the program raised in its own words, after it had caught one of Ray's."""
    message = report.own.error or ""
    for one in reversed(_before(report, known)) if _is_the_programs_own(report) else ():
        has_died = one.root.kind != "task"
        kind = (one.finding.error or "").partition(":")[0].rpartition(".")[2]
        is_named = (
            bool(_RAYS_DEATHS.search(message))
            if has_died
            else bool(kind) and kind in message.partition(":")[2]
        )
        is_meant = has_died and _A_DEATH_IN_WORDS.search(message) and _is_just_before(one, report)
        has_given_up = is_giving_up(message) and _is_just_before(one, report)
        if is_named or is_meant or has_given_up:
            return CauseLink(one, "likely")
    return None


def by_lost_work(report: ReportedError, known: Sequence[LinkedFailure]) -> CauseLink | None:
    """For a wait that ran out: work that went with its node, and had not been done again."""
    lost = [one for one in _before(report, known) if one.root.kind == "node" and not one.root.intended]
    return CauseLink(lost[-1], "likely") if lost else None


def is_a_timeout(report: ReportedError) -> bool:
    """Whether the driver's own error says that something did not come in time."""
    raised = innermost(report.words)
    if raised is None or raised.remote or report.own.cause != "user-exception":
        return False
    source = " ".join(
        line.text for line in report.words.lines[max(raised.start, raised.line - 3) : raised.line]
    )
    is_its_own = _is_the_programs_own(report) and _OF_WAITING.search(f"{raised} {source}")
    return bool(is_its_own) or (raised.type.endswith("TimeoutError") and raised.library in ("", PYTHON))


def by_its_trials(report: ReportedError, known: Sequence[LinkedFailure]) -> CauseLink | None:
    """`Tuner.fit` returns although its trials have failed, and the program then trips over the results."""
    trials = [one for one in _before(report, known) if one.kind == "worker" or failures.is_a_trial(one.name)]
    roots = Counter((one.root.finding.cause, one.root.finding.where) for one in trials)
    usual = max(trials, key=lambda one: roots[one.root.finding.cause, one.root.finding.where], default=None)
    return CauseLink(usual, "likely") if usual else None


def may_reword(report: ReportedError, known: Sequence[LinkedFailure]) -> bool:
    """Whether the driver's own error may only answer a failure that it had just caught."""
    before, raised = _before(report, known), innermost(report.words)
    if raised and not raised.remote and _OF_NO_RESULTS.search(str(raised)):
        return any(_is_just_before(one, report, _SOON_AFTER_AN_ERROR) for one in before)
    deaths = [one for one in before if one.root.kind != "task"]
    return _is_the_programs_own(report) and any(_is_just_before(one, report) for one in deaths)


def _is_just_before(
    failure: LinkedFailure, report: ReportedError, within: float = SOON_AFTER_A_DEATH
) -> bool:
    return (report.time or 0) - (failure.time or 0) < within and not report.went_on_after(failure)


def _is_the_programs_own(report: ReportedError) -> bool:
    """Whether a `raise` or an `assert` in the driver's own code made it."""
    raised = innermost(report.words)
    if report.own.cause != "user-exception" or raised is None or raised.remote or raised.library:
        return False
    source = report.words.lines[max(raised.start, raised.line - 2) : raised.line]
    return any(_RAISE.search(line.text) for line in source)


def by_time(report: ReportedError, known: Sequence[LinkedFailure]) -> CauseLink | None:
    """For a job that left no error: the failure after which it did no more, if it ended soon after that."""
    for one in reversed(_before(report, known)):
        has_died = one.root.kind != "task"
        wait = (report.time or math.inf) - (one.time or 0)
        if wait < _SOON_AFTER_AN_ERROR and not report.went_on_after(one):
            return CauseLink(one, "likely")
        if has_died and wait < SOON_AFTER_A_DEATH and (report.last_call or 0) < (one.time or 0) + wait / 2:
            return None if report.went_on_after(one) else CauseLink(one, "possible")
    return None
