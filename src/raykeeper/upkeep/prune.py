"""Plans what a policy expires, and carries the plan out."""

from __future__ import annotations

import dataclasses
import time
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, field

from raykeeper.archive.catalog import is_pruned, purge, standing_and_unpurged, store_tombstone
from raykeeper.archive.expiry import SiteExpiry, expire, plan_expiry
from raykeeper.archive.keys import CATALOG, RunKey, is_compactor, parse_segment_key
from raykeeper.archive.stores.directory import DirectoryStore
from raykeeper.archive.stores.location import store_time
from raykeeper.archive.stores.protocol import Store, StoreEntry, fetch_each
from raykeeper.errors import PrunedError, RefError, StoreFullError, StoreRefusedError
from raykeeper.history.outcomes import end_of_command
from raykeeper.history.overview import DirectorySummary, describe_run
from raykeeper.history.runview import RunView, run_batches
from raykeeper.upkeep.retention import RetentionDecision, RetentionFacts, RetentionPolicy, activity, decide

_GOOD_OUTCOMES = {"SUCCEEDED", "STOPPED"}
_RUNS_AT_ONCE = 8


@dataclass(frozen=True)
class PrunePlan:
    """Which runs `prune` would delete and which it would keep."""

    policy: RetentionPolicy
    now: float
    fates: tuple[RetentionDecision, ...]
    unfinished: tuple[RunKey, ...]  # Pruned already, and not yet wholly deleted.
    runs: int
    size: int | None  # Of all those runs. Known only if the policy needed it.
    parts: Mapping[RunKey, Sequence[SiteExpiry]] = field(default_factory=dict)  # Of live runs.


def plan_pruning(store: Store, policy: RetentionPolicy, cluster: str | None = None) -> PrunePlan:
    standing, half_purged = standing_and_unpurged(store)
    listing = {key: found for key, found in standing.items() if cluster in (None, key.cluster)}
    unfinished = tuple(key for key in half_purged if cluster in (None, key.cluster))
    if cluster and not listing and not store.folders(f"{CATALOG}/{cluster}"):
        raise RefError(f"{store.location} has no cluster {cluster!r}. `raykeeper ls` lists them.")
    now = _cautious_time(store) if listing else time.time()
    sized = policy.max_size is not None

    def observe(view: RunView) -> RetentionFacts | None:
        return _observe(store, view, now, listing[view.key] if sized else None)

    runs = [
        run for batch in run_batches(store, listing) for run in fetch_each(store, observe, batch.views) if run
    ]
    fates = decide(runs, policy, now)

    def with_size(fate: RetentionDecision) -> RetentionDecision:
        size = _size([*listing[fate.run.key], *store.entries(fate.run.key.segments)])
        return dataclasses.replace(fate, run=dataclasses.replace(fate.run, size=size))

    total = sum(run.size for run in runs) if sized else None
    fates = fates if sized else fetch_each(store, with_size, fates)
    live = [run.key for run in runs if run.is_live and policy.expire_live is not None]
    parts = {
        key: found for key in live if (found := plan_expiry(store, key, now - (policy.expire_live or 0)))
    }
    return PrunePlan(policy, now, tuple(fates), unfinished, len(runs), total, parts)


def carry_out(store: Store, plan: PrunePlan) -> Iterator[RetentionDecision]:
    """Give each fate as it turned out. A run that has stirred since the plan is spared."""

    def settle(fate: RetentionDecision) -> RetentionDecision:
        key = fate.run.key
        if not fate.expires:
            return fate
        fresh = _observe(store, RunView(store, key), plan.now, None)
        if fresh and (reason := activity(fresh, plan.policy, plan.now)):
            return RetentionDecision(fate.run, False, reason)
        if fresh and fresh.ended > plan.now >= fate.run.ended:
            return RetentionDecision(fate.run, False, "live")
        if not is_pruned(store, key):
            store_tombstone(store, key, plan.now, fate.reason)
        purge(store, key)
        return fate

    def settle_if_there_is_room(fate: RetentionDecision) -> RetentionDecision | None:
        try:
            return settle(fate)
        except StoreFullError:
            put_off.append(fate)  # Its tombstone needs room that the other runs will give.
            return None

    put_off: list[RetentionDecision] = []
    for parts in plan.parts.values():
        expire(store, parts)
    for key in plan.unfinished:
        purge(store, key)
    for start in range(0, len(plan.fates), _RUNS_AT_ONCE):
        settled = fetch_each(store, settle_if_there_is_room, plan.fates[start : start + _RUNS_AT_ONCE])
        yield from filter(None, settled)
    for fate in put_off:
        try:
            yield settle(fate)
        except StoreFullError:
            raise StoreFullError(
                f"{store.location} has no room to mark {'/'.join(fate.run.key)} as pruned, so it is kept. "
                "Free a few small files on that disk, and prune again."
            ) from None


def _cautious_time(store: Store) -> float:
    """The earlier of two clocks, so that one which runs ahead expires nothing."""
    try:
        return min(store_time(store), time.time())
    except StoreFullError:
        if isinstance(store, DirectoryStore):
            return min(store.time(), time.time())
        raise
    except StoreRefusedError:
        return time.time()  # Whoever may only read can still see the plan.


def _observe(
    store: Store, view: RunView, now: float, catalog: Sequence[StoreEntry] | None
) -> RetentionFacts | None:
    """None if it has been pruned. With its `catalog` objects, its size is measured."""
    try:
        if not view.places:
            return None
        run = describe_run(view.key, view.places, view.jobs(), now)
    except PrunedError:
        return None
    open_ended = [place for place in view.places if place.state(now) == "silent" or place.left_early]
    segments = store.entries(view.key.segments) if open_ended or catalog is not None else []
    last_put = max(
        (
            e.modified
            for e in segments
            if (k := parse_segment_key(view.key, e.key)) and not (is_compactor(k.writer) or k.revision)
        ),
        default=0.0,
    )
    # A node that was lost along the way does not keep a run that went on to a proper end.
    last = max(view.places, key=lambda place: place.heard[-1].at)
    command = end_of_command(run.facts)
    is_unsettled = any(place is last or last_put > last.heard[-1].at for place in open_ended)
    return RetentionFacts(
        key=view.key,
        started=run.started,
        ended=max(map(_end_of, view.places)) or last_put,
        is_live=run.state == "live",
        unsettled_since=max(last_put, last.heard[-1].at) if is_unsettled else None,
        has_failed=bool(
            run.outcomes.keys() - _GOOD_OUTCOMES
            or run.state == "silent"
            or run.silent_nodes
            or (command and command.outcome != "succeeded")
            or "slurm_end" in run.facts
        ),
        size=0 if catalog is None else _size([*catalog, *segments]),
    )


def _end_of(place: DirectorySummary) -> float:
    """A node whose clock is behind would make its run look old. The store's clock shows by how much."""
    summary, at = place.heard[-1]
    return min(at, place.last_seen + max(0.0, at - summary.life.time))


def _size(entries: Sequence[StoreEntry]) -> int:
    return sum(entry.size for entry in entries)
