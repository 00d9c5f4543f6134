"""Finds the work that waits for resources, and what holds them. No I/O."""

from __future__ import annotations

from collections import Counter
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import replace

from raykeeper.diagnose.ends.exits import finding
from raykeeper.diagnose.hangs.model import Claim, Standstill, sentence
from raykeeper.diagnose.model import Certainty, Finding, Quote
from raykeeper.raycompat.state.placement import resources_text
from raykeeper.wording import counted

_MOST_HOLDERS = 4
_ROUNDING = 1e-4
_TOO_MUCH = "Ask for less, or give the cluster a node that has it. `ray status` shows what there is."
_HELD = (
    "Release what holds them, ask for less, or add nodes. An actor keeps its resources for as long as it "
    "lives, and a placement group until it is removed."
)


def find_unplaced(job: Standstill) -> Finding | None:
    waiters = sorted(
        (p for p in job.parties if p.doing == "ray"), key=lambda p: (p.process.sample.is_driver, p.still)
    )
    waiters = waiters or [party for party in job.parties if party.doing == "collective"]
    waiters = waiters or [party for party in job.unread if party.still >= party.long]
    if not waiters or job.has_progress:
        return None
    # What waits inside a group that was never placed is told with that group.
    requests = sorted(job.requests, key=lambda claim: claim.kind != "placement group")
    for request in (one for one in requests if one.place is None or one.place in job.capacity):
        if judged := _judge(request, job):
            certainty, why, fix, doubt = judged
            alike = sum((one.kind, one.name) == (request.kind, request.name) for one in requests) - 1
            what = f"the {request.kind} {request.name}" + (
                f", like {counted(alike, 'other')}," if alike else ""
            )
            total, bundles = _sum(request.bundles), len(request.bundles)
            asks = resources_text(total) + (f" in {bundles} bundles" if bundles > 1 else "")
            waiter, state = waiters[0], Quote("state", None, f"{what} is waiting for a node")
            doing = f"waits at {waiter.where}" if waiter.where else "is idle, and its stack could not be read"
            summary = f"{sentence(what)} asks for {asks}, {why}. {sentence(waiter.name)} {doing}."
            if certainty == "certain" and not waiter.where:
                certainty, doubt = "likely", "Whether that is what the driver waits for."
            since = waiter.process.snapshot.time - waiter.still
            return replace(
                finding("unschedulable", certainty, what.partition(",")[0], summary, waiter.quote(), state),
                time=since,
                stuck_since=since if certainty != "possible" else None,
                seen_at=waiter.process.snapshot.time,
                where=waiter.where,
                node=waiter.process.node,
                fix=fix,
                to_settle=doubt,
            )
    return None


def _judge(request: Claim, job: Standstill) -> tuple[Certainty, str, str, str | None] | None:
    places = [request.place] if request.place else job.nodes
    totals = {place: dict(job.capacity[place]) for place in places}
    sure: tuple[Certainty, str | None] = ("certain", None)
    if not job.is_fixed and not request.place:
        sure = "likely", "Whether an autoscaler is bringing a node for it: see `ray status`."
    wanted = _sum(request.bundles)
    if not totals:
        return None
    if not _fits(request.bundles, totals):
        most = {name: max(total.get(name, 0) for total in totals.values()) for name in wanted}
        if request.place:
            why = f"but its placement group has {resources_text(most)}"
        elif len(request.bundles) > 1:
            everything = {name: _sum(totals.values()).get(name, 0) for name in wanted}
            why = f"but the cluster has {resources_text(everything)} on {counted(len(totals), 'node')}"
        else:
            why = (
                f"but no node has more than {resources_text(most)}"
                if any(most.values())
                else "which no node has"
            )
        return sure[0], why, _TOO_MUCH, sure[1]
    doing = {party.process.worker: party.doing for party in job.parties}
    holders = []
    for held in (one for one in job.holdings if one.place in totals):
        if held.kind == "task" and doing.get(held.worker) not in ("ray", "collective"):
            continue  # It may end, and what waits for that is a queue.
        # A task lends its CPUs while it waits in Ray.
        lends = held.kind == "task" and doing.get(held.worker) == "ray"
        amounts = {
            name: n for name, n in held.bundles[0].items() if name in wanted and not (lends and name == "CPU")
        }
        holders += [replace(held, bundles=[amounts])] if amounts else []
        for name, amount in amounts.items():
            totals[held.place or ""][name] = totals[held.place or ""].get(name, 0) - amount
    is_working = any(
        party.doing in ("moving", "busy", "call", "lock")
        for party in job.parties
        if not party.process.sample.is_driver
    )
    unread = {party.process.worker for party in job.unread if not party.process.sample.is_driver}
    is_working |= any(task.state == "running" and task.worker in unread for task in job.tasks)
    if _fits(request.bundles, totals) or is_working:
        return None
    short = {
        name for name in wanted if not _fits([{name: one.get(name, 0)} for one in request.bundles], totals)
    }
    holders = [one for one in holders if short & one.bundles[0].keys()] or holders
    why = f"but {_holders_text(holders)}"
    if any(one.job not in job.ids for one in holders):
        return "possible", why, _HELD, "Another job holds some of it, and may yet finish."
    return sure[0], why, _HELD, sure[1]


def _fits(bundles: Sequence[Mapping[str, float]], room: Mapping[str, Mapping[str, float]]) -> bool:
    """Each bundle goes to the first place with room for it, the largest first."""
    left = [dict(one) for one in room.values()]
    for bundle in sorted(bundles, key=lambda one: -sum(one.values())):
        place = next(
            (one for one in left if all(one.get(k, 0) + _ROUNDING >= n for k, n in bundle.items())), None
        )
        if place is None:
            return False
        place.update({name: place.get(name, 0) - amount for name, amount in bundle.items()})
    return True


def _holders_text(holders: Sequence[Claim]) -> str:
    texts = []
    for (kind, name), count in Counter((one.kind, one.name) for one in holders).most_common():
        held = resources_text(_sum(one.bundles[0] for one in holders if (one.kind, one.name) == (kind, name)))
        is_one = count == 1 or kind == "placement group"
        texts.append(f"the {kind} {name} holds {held}" if is_one else f"{count} {name} {kind}s hold {held}")
    more = f", and {len(texts) - _MOST_HOLDERS} others hold more" if len(texts) > _MOST_HOLDERS else ""
    return " and ".join(texts[:_MOST_HOLDERS]) + more


def _sum(bundles: Iterable[Mapping[str, float]]) -> dict[str, float]:
    total: dict[str, float] = {}
    for bundle in bundles:
        for name, amount in bundle.items():
            total[name] = total.get(name, 0) + amount
    return total
