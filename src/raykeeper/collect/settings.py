"""A collector's settings, and its reports of progress and outcome."""

from __future__ import annotations

import math
import os
from collections import Counter
from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from pathlib import Path

from raykeeper.archive.keys import RunKey
from raykeeper.collect.logs.handover import DAY, HandoverPolicy
from raykeeper.collect.usage.shortage import Shortage
from raykeeper.host.identity import SERVICE_ACCOUNT

_SHARE = 4  # So many handovers in a limit, which is therefore passed by a quarter at most.


@dataclass(frozen=True)
class UpkeepPolicy:
    """With `trims`, dead processes' logs leave the node at that age in seconds, or beyond that size."""

    trims: bool = False
    trim_after: float = DAY
    trim_above: float = 1e9
    expire_after: float = math.inf

    def __bool__(self) -> bool:
        return self.trims or self.expire_after < math.inf

    def words(self) -> list[str]:
        """As options of `collect`."""
        trimming = [f"--trim-after={self.trim_after:.0f}s", f"--trim-above={self.trim_above:.0f}B"]
        return trimming * self.trims + [f"--expire-after={self.expire_after:.0f}s"] * (
            self.expire_after < math.inf
        )

    @property
    def handovers(self) -> HandoverPolicy:
        seconds = min(DAY, self.expire_after / _SHARE)
        if not self.trims:
            return HandoverPolicy(seconds=seconds)
        return HandoverPolicy(
            size=max(1, self.trim_above / _SHARE), seconds=seconds, seconds_if_any=self.trim_after / _SHARE
        )


@dataclass(frozen=True)
class CollectorSettings:
    """What a collector is to record, and how."""

    cluster: str
    temp_dirs: tuple[Path, ...]
    flush_interval: float | None = None
    find_processes: bool = True  # Also follow this user's Ray processes that log elsewhere.
    poll: bool = False  # Do without inotify.
    linger: float = 0.0  # Once told to stop, wait up to this long for a stopping Ray's last lines.
    owns_nodes: bool = False  # It belongs to the command that started them.
    echo: bool = False  # Also print the logs on standard error.
    logs_status: bool = False  # In a pod, say each minute whether the archive takes writes.
    environ: Mapping[str, str] = field(default_factory=lambda: os.environ, repr=False)  # For Ray's token.
    service_account: Path = SERVICE_ACCOUNT
    upkeep: UpkeepPolicy = field(default_factory=UpkeepPolicy)
    # Called when any node of a run has seen a thread stand still, with the pids of this one's drivers.
    on_stall: Callable[[RunKey, set[int]], None] | None = None
    on_shortage: Callable[[Shortage], None] | None = None  # By default it is said.


@dataclass(frozen=True)
class CollectorOutcome:
    """What a collector has saved and lost by the time that it ends."""

    runs: tuple[str, ...]
    unsaved: tuple[Path, ...]  # Session directories that are not wholly in the archive.
    lost: tuple[str, ...] = ()  # Deleted files that were never stored.
    pruned: tuple[str, ...] = ()  # Those of the runs that the archive no longer takes.
    cause: str = ""  # Why some are unsaved, unless the user has been told.

    @property
    def what_was_lost(self) -> str:
        counts = Counter(self.lost)  # Rotation deletes each generation under the same name.
        names = [path if count == 1 else f"{path} ({count} files)" for path, count in counts.items()]
        more = f" and {len(names) - 10} more" if len(names) > 10 else ""
        return f"Lost, since they were deleted before the archive took them: {', '.join(names[:10])}{more}."


@dataclass(frozen=True)
class CollectorProgress:
    """How recording is going."""

    time: float
    sessions: int = 0
    lag: float = 0.0  # The age of the oldest output that may not be stored yet.
    backlog: int = 0
    gaps: int = 0
    trouble: str | None = None
