"""All that the rules may know of a run, as frozen records."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from typing import Literal

from raykeeper.diagnose.model import Quote
from raykeeper.diagnose.passage import Passage
from raykeeper.history.pods import Event, Pod, Stop
from raykeeper.history.witnessed import Exit

JobOutcome = Literal["failed", "succeeded", "running", "cut off", "unknown"]
NOTHING = Passage("", ())
THE_COMMAND = "the command"  # The name of what `run` ran, if that never became a Ray job.


@dataclass(frozen=True)
class Said:
    """One thing that Ray or the supervisor stated."""

    text: str
    quote: Quote
    time: float | None = None
    kind: str = ""
    part: str = ""


@dataclass(frozen=True)
class PodEvidence:
    """One pod object. Another of the same name is another pod."""

    states: Sequence[Pod]  # Oldest first.
    events: Sequence[Event] = ()  # About it, or naming it.
    rescales: Sequence[Event] = ()  # Of its cluster.
    stop: Stop | None = None  # The end of the container that the node ran in.
    is_last: bool = True  # No later node ran in it.

    @property
    def last(self) -> Pod:
        return self.states[-1]

    @property
    def stops(self) -> list[Stop]:
        known = {stop for state in self.states for stop in state.stops}
        return sorted(known, key=lambda stop: (stop.finished, stop.started, stop.reason))

    @property
    def deleted(self) -> float | None:
        """When that was first asked for. Once the grace has run out, the kubelet's own deletion moves it."""
        return min((state.deleted for state in self.states if state.deleted is not None), default=None)

    @property
    def grace(self) -> int | None:
        """What was asked for. The kubelet ends every deletion with a second one, of no grace."""
        return max((state.grace for state in self.states if state.grace is not None), default=None)

    @property
    def was_forced(self) -> bool:
        """A pod that is not running gets no grace either."""
        return self.grace == 0 and self.last.phase == "Running"


@dataclass(frozen=True)
class NodeEvidence:
    id: str
    name: str  # For people.
    is_head: bool = False
    recorded: bool = True
    silent: bool = False  # Its collector stopped without a seal.
    last_write: float = 0.0
    gcs_verdict: Said | None = None  # Why the GCS took it for dead.
    raylet_log: Passage = NOTHING  # The warnings and errors at its end.
    raylet_stderr: Passage = NOTHING
    agent_log: Passage = NOTHING
    gcs_log: Passage = NOTHING
    exit_log: Passage = NOTHING
    gcs_last_write: float | None = None
    exits: Sequence[Exit] = ()  # Of its daemons.
    journal: Sequence[Said] = ()
    pod: PodEvidence | None = None


@dataclass(frozen=True)
class WorkerEvidence:
    """A worker whose death Ray held to be a failure."""

    id: str
    node: str | None
    pid: int | None
    job: str | None
    name: str  # Of its task or actor, if known.
    report: Said
    stderr: Passage = NOTHING
    exit: Exit | None = None
    kills_nearby: int = 1  # SIGKILLs on its host at about that time, its own included.


@dataclass(frozen=True)
class TaskFailure:
    """Failed tasks that have one name and one error."""

    name: str
    error_type: str
    error: Passage
    count: int
    time: float | None
    job: str | None
    node: str | None
    workers: tuple[str, ...]
    example: str
    retried: bool  # Each of them succeeded later.


@dataclass(frozen=True)
class JobEvidence:
    name: str
    ref: str
    id: str | None
    outcome: JobOutcome
    start: float | None = None
    end: float | None = None
    message: Passage = NOTHING
    output: Passage = NOTHING  # The end of it.
    node: str | None = None
    exit_status: int | None = None
    exit: Exit | None = None
    signal: int | None = None  # That killed the command under `run`.
    is_submitted: bool = False


@dataclass(frozen=True)
class Evidence:
    run: str
    nodes: Sequence[NodeEvidence] = ()
    workers: Sequence[WorkerEvidence] = ()
    tasks: Sequence[TaskFailure] = ()
    jobs: Sequence[JobEvidence] = ()
    memory_kills: Sequence[tuple[str | None, Said]] = ()  # Ray's memory monitor, by node.
    scheduling: Sequence[Said] = ()  # Ray's complaints that something cannot be placed.
    promotions: Sequence[Said] = ()  # A peer's word that it is starting the head.
    failed_starts: Sequence[Passage] = ()
    pods: Sequence[PodEvidence] = ()  # Those in which no node is known.
    facts: Mapping[str, str] = field(default_factory=dict)
