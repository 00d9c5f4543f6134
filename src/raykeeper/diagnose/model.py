"""The types of a verdict: its findings and their quotes."""

from __future__ import annotations

from dataclasses import dataclass
from typing import Literal

from raykeeper.history.model import Gap

Certainty = Literal["certain", "likely", "possible"]
CERTAINTIES: tuple[Certainty, ...] = ("certain", "likely", "possible")
# Whether a job failed of it, went on in spite of it, or nobody can tell.
Outcome = Literal["fatal", "unknown", "recovered"]


@dataclass(frozen=True)
class Quote:
    """A line of evidence.

    `source` is NODE/FILE for a log. `line` is None for a record, and deep in a very large file.
    """

    source: str
    line: int | None
    text: str


@dataclass(frozen=True)
class Finding:
    """One root cause: what failed, the evidence, and what to do about it."""

    cause: str
    certainty: Certainty
    subject: str
    summary: str
    evidence: tuple[Quote, ...]
    fix: str
    ruled_out: tuple[str, ...] = ()
    to_settle: str | None = None  # What would make it certain.
    casualties: tuple[str, ...] = ()  # What fell with it.
    outcome: Outcome = "unknown"
    count: int = 1
    time: float | None = None
    level: Literal["node", "work"] = "work"  # Whether it befell a whole node.
    node: str | None = None
    nodes: tuple[str, ...] = ()  # Each one that it befell, where there were several.
    workers: tuple[str, ...] = ()
    jobs: tuple[str, ...] = ()
    pid: int | None = None
    pod: str | None = None
    part: str | None = None  # The daemon, if the death of one began it.
    more: str | None = None  # The command that shows more.
    error: str | None = None  # The innermost exception, as "Type: message".
    where: str | None = None  # The user's own frame nearest to it, as FILE:LINE.
    library: str | None = None  # In which it was raised, if not in the user's code.
    stuck_since: float | None = None  # Of a hang, unless it may be computing.
    seen_at: float | None = None  # When the stacks that show a hang were taken.
    driver_pid: int | None = None  # Of the job that hangs.
    cycle: tuple[str, ...] = ()  # Who waits for whom. The last waits for the first.
    ended: tuple[str, ...] = ()  # The jobs that it ended, each by its submission's id or else its own.
    names: tuple[str, ...] = ()  # What people call its first worker, as "rank 1".
    memory: str | None = None  # Of running out of it: how it grew, and who held it.
    gpu: int | None = None  # As its node's driver numbers it.
    xid: int | None = None
    blame: str | None = None  # Of a GPU's fault: "hardware", "code" or "unknown".
    last_good: str | None = None  # The run or job that `changed` compares it with, as a REF.
    changed: tuple[str, ...] = ()  # What differs from that, of all that could bear on it.


@dataclass(frozen=True)
class Verdict:
    """The findings about a run or a text, root cause first.

    `gaps` is what could not be seen, so no findings with gaps does not mean that all was well.
    """

    findings: tuple[Finding, ...]
    gaps: tuple[Gap, ...] = ()
    run: str | None = None
    ending: str | None = None  # What became of the jobs that did not fail.


def least(*certainties: Certainty) -> Certainty:
    """A chain is as sure as its weakest link."""
    return max(certainties, key=CERTAINTIES.index)
