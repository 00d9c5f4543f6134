"""What `why` says of a run, with links to its evidence. It is worked out once for each revision."""

from __future__ import annotations

import logging
import weakref
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field

from raykeeper.diagnose.ends.node_deaths import ORDINARY_ENDS
from raykeeper.diagnose.model import Finding, Quote, Verdict
from raykeeper.diagnose.report import where
from raykeeper.diagnose.why import why
from raykeeper.history.logdir import LogDirectory
from raykeeper.history.logfile import LogFile
from raykeeper.history.model import Gap
from raykeeper.history.record_streams import host_samples, recorded_exits
from raykeeper.history.runview import RunView
from raykeeper.history.selection import Selection
from raykeeper.raycompat.process.daemons import DASHBOARD
from raykeeper.server.pages.charts import MemoryPlot, plot_memory
from raykeeper.server.pages.links import log_url

MOST_FINDINGS = 10
_NO_DEATHS = (*ORDINARY_ENDS, "preemption", "interrupted", "slurm-time-limit", "slurm-cancelled")

_log = logging.getLogger(__name__)


@dataclass(frozen=True)
class EvidenceLink:
    """A quoted line, and the link to its place in the log."""

    where: str
    text: str
    url: str | None


@dataclass(frozen=True)
class ShownFinding:
    """A finding with its links and its plot."""

    finding: Finding
    evidence: Sequence[EvidenceLink]
    plot: MemoryPlot | None


@dataclass(frozen=True)
class ShownVerdict:
    """A verdict, as a run's page shows it.

    `unseen` has the gaps that only `why` knows of: the page lists the others.
    """

    findings: Sequence[ShownFinding] = ()
    left_out: int = 0
    unseen: Sequence[Gap] = ()
    error: str | None = None
    deaths: Mapping[str, str] = field(default_factory=dict)  # How each node died, of those that did.
    whole: Verdict | None = None


# An entry goes when the archive closes its run, so it must not refer to that run.
_known: weakref.WeakKeyDictionary[RunView, tuple[int, ShownVerdict]] = weakref.WeakKeyDictionary()


def explain(selection: Selection) -> ShownVerdict:
    """Never raises: the rest of the page is most needed when the diagnosis fails."""
    view = selection.view
    if view not in _known or _known[view][0] != view.revision:
        try:
            _known[view] = view.revision, _explain(selection)
        except Exception as error:
            _log.exception("Could not diagnose %s", view.key.run)
            # Not remembered, since the store may answer next time.
            return ShownVerdict(error=f"{type(error).__name__}: {error}")
    return _known[view][1]


def _explain(selection: Selection) -> ShownVerdict:
    verdict = why(selection)
    if not verdict.findings:
        return ShownVerdict(whole=verdict)
    directories = selection.view.open(selection.view.places)
    logs = {log.id: log for directory in directories for log in directory.logs}
    findings = [
        ShownFinding(found, [_cite(quote, logs) for quote in found.evidence], _plot(found, directories))
        for found in verdict.findings[:MOST_FINDINGS]
    ]
    listed = set(selection.gaps())
    unseen = [gap for gap in verdict.gaps if gap not in listed and gap.reason != "damage"]
    deaths = {
        node: found.summary
        for found in reversed(verdict.findings)
        if found.level == "node" and found.cause not in _NO_DEATHS and found.part != DASHBOARD
        for node in (found.node, *found.nodes)
        if node
    }
    return ShownVerdict(findings, len(verdict.findings) - len(findings), unseen, deaths=deaths, whole=verdict)


def _cite(quote: Quote, logs: Mapping[str, LogFile]) -> EvidenceLink:
    log = logs.get(quote.source)
    # A quote without a number is from near the end, which is where a log opens.
    url = log_url(log, line=quote.line) + ("#here" if quote.line else "") if log else None
    return EvidenceLink(where(quote), quote.text, url)


def _plot(found: Finding, directories: Sequence[LogDirectory]) -> MemoryPlot | None:
    """Of a process that died, which one that hangs has not."""
    for directory in directories:
        if found.pid and not found.seen_at and any(node["id"] == found.node for node in directory.nodes):
            return plot_memory(
                found.pid, found.time, recorded_exits(directory).exits, host_samples(directory)
            )
    return None
