"""Counts failures by their cause, and finds the hosts that keep failing. No I/O."""

from __future__ import annotations

from collections import Counter, defaultdict
from collections.abc import Sequence
from typing import NamedTuple

from raykeeper.diagnose.briefs.model import Brief, BriefCause

_OFTEN, _OFTEN_FOR_A_NODE = 3, 2
_TIMES_THE_OTHERS = 2


class CauseCount(NamedTuple):
    """Failures with one cause, and the first of them in the list."""

    failures: int
    example: BriefCause


class FailingHost(NamedTuple):
    """A host, the failures that began there, and the runs or jobs that it had a part in."""

    host: str
    failures: int
    uses: int


def count_causes(briefs: Sequence[Brief]) -> list[CauseCount]:
    """The commonest first."""
    groups: dict[tuple[str, str], list[BriefCause]] = defaultdict(list)
    for cause in _failures(briefs):
        groups[cause.id, cause.likeness].append(cause)
    return sorted((CauseCount(len(its), its[0]) for its in groups.values()), key=lambda one: -one.failures)


def failing_hosts(briefs: Sequence[Brief]) -> list[FailingHost]:
    """Those that fail far more often than the others do. The worst first."""
    uses = Counter(host for brief in briefs for host in brief.hosts)
    failures = Counter(cause.host for cause in _failures(briefs) if cause.host)
    deaths = Counter(cause.host for cause in _failures(briefs) if cause.is_of_a_node)
    found = []
    for host, count in failures.most_common():
        own, others = max(uses[host], count), uses.total() - uses[host]
        is_worse = others and count / own >= _TIMES_THE_OTHERS * (failures.total() - count) / others
        if (count >= _OFTEN and is_worse) or (deaths[host] >= _OFTEN_FOR_A_NODE and (is_worse or not others)):
            found.append(FailingHost(host, count, own))
    return found


def _failures(briefs: Sequence[Brief]) -> list[BriefCause]:
    return [brief.cause for brief in briefs if brief.outcome == "failed" and brief.cause]
