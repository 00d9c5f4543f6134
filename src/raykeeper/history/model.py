"""What an archive holds, as readers see it. Times are seconds since the epoch."""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Literal

# "silent": its collector stopped without a seal. The machine died, or is cut off from the archive.
State = Literal["live", "ended", "silent"]
EXPIRED, ERASED = "expired", "erased"  # The reasons of gaps that were asked for.


@dataclass(frozen=True)
class Run:
    """One Ray session of a cluster."""

    id: str
    cluster: str
    state: State
    started: float
    last_seen: float
    nodes: int
    silent_nodes: int
    files: int
    size: int
    gaps: int
    facts: Mapping[str, str]
    jobs: int = 0
    outcomes: Mapping[str, int] = field(default_factory=dict)  # Jobs by Ray's status, or CUT_OFF.


@dataclass(frozen=True)
class Node:
    """One life of a raylet."""

    id: str
    run: str
    cluster: str
    state: State
    role: str | None
    host: str | None
    ip: str | None
    started: float
    last_seen: float
    facts: Mapping[str, str]


@dataclass(frozen=True)
class Gap:
    """Something known to be missing. `end` is None where nobody can know how much."""

    reason: str
    detail: str
    node: str | None = None
    file: str | None = None
    start: int | None = None
    end: int | None = None

    def __str__(self) -> str:
        where = [f"node {self.node[:8]}"] if self.node else []
        if self.file:
            where.append(self.file)
        if self.start is not None:
            where.append(f"after byte {self.start}" if self.end is None else f"bytes {self.start}-{self.end}")
        return f"{', '.join(where)}: {self.detail}" if where else self.detail
