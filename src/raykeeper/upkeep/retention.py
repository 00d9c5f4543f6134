"""Which runs a policy expires. No I/O."""

from __future__ import annotations

from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Literal

from raykeeper.archive.keys import RunKey
from raykeeper.errors import UsageError

Reason = Literal["age", "count", "size", "live", "silent", "newest", "failed"]
DAY = 86400.0


@dataclass(frozen=True)
class RetentionPolicy:
    """Which runs to keep. Times are in seconds, and the size in bytes."""

    older_than: float | None = None
    keep_last: int | None = None
    max_size: int | None = None
    keep_failed_for: float | None = None
    silent_for: float = DAY
    expire_live: float | None = None  # The age at which parts of a live run go.

    def __post_init__(self) -> None:
        if not self.prunes_runs and self.expire_live is None:
            raise UsageError(
                "Say what to expire, with --older-than, --keep-last, --max-size or --expire-live."
            )

    @property
    def prunes_runs(self) -> bool:
        return (self.older_than, self.keep_last, self.max_size) != (None, None, None)


@dataclass(frozen=True)
class RetentionFacts:
    """What a policy needs to know of a run. Times are by the store's clock."""

    key: RunKey
    started: float
    ended: float
    is_live: bool = False
    unsettled_since: float | None = None  # When it was last heard, if its Ray may still be running.
    has_failed: bool = False
    size: int = 0  # Bytes stored.


@dataclass(frozen=True)
class RetentionDecision:
    """Whether one run expires, and why."""

    run: RetentionFacts
    expires: bool
    reason: Reason


def activity(run: RetentionFacts, policy: RetentionPolicy, now: float) -> Reason | None:
    """Why a run may still be written to."""
    if run.is_live:
        return "live"
    if run.unsettled_since is not None and max(0.0, now - run.unsettled_since) < policy.silent_for:
        return "silent"
    return None


def decide(runs: Sequence[RetentionFacts], policy: RetentionPolicy, now: float) -> list[RetentionDecision]:
    """The runs that expire, and those that would but are spared. Oldest first."""
    by_age = sorted(runs, key=lambda run: (run.started, run.key))
    newer = Counter(run.key.cluster for run in runs)
    fates: dict[RunKey, RetentionDecision] = {}
    shields: dict[RunKey, Reason | None] = {}

    def condemn(run: RetentionFacts, reason: Reason) -> None:
        fates[run.key] = RetentionDecision(run, shields[run.key] is None, shields[run.key] or reason)

    for run in by_age if policy.prunes_runs else ():
        newer[run.key.cluster] -= 1
        is_newest = newer[run.key.cluster] < (policy.keep_last or 0)
        is_kept_as_failed = run.has_failed and max(0.0, now - run.ended) < (policy.keep_failed_for or 0)
        shields[run.key] = activity(run, policy, now) or (
            "newest" if is_newest else "failed" if is_kept_as_failed else None
        )
        if policy.older_than is not None:
            if now - run.ended > policy.older_than:
                condemn(run, "age")
        elif policy.max_size is None and not is_newest:
            condemn(run, "count")
    if policy.max_size is not None:
        left = [run for run in by_age if run.key not in fates or not fates[run.key].expires]
        excess = sum(run.size for run in left) - policy.max_size
        for run in left:
            if excess > 0:
                condemn(run, "size")
                excess -= run.size if fates[run.key].expires else 0
    return [fates[run.key] for run in by_age if run.key in fates]
