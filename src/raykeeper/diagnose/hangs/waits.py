"""Finds who waits for whom in a job: in a cycle, in a collective, or for one call. No I/O."""

from __future__ import annotations

import graphlib
from collections import Counter, defaultdict
from collections.abc import Sequence
from dataclasses import replace

from raykeeper.diagnose.ends.exits import finding
from raykeeper.diagnose.hangs.model import NEARLY, OpenTask, Party, Standstill, sentence
from raykeeper.diagnose.model import Certainty, Finding
from raykeeper.history.stack_report import ranges_text
from raykeeper.raycompat.stacks import QUEUE_ACTOR, is_at_rays_queue, is_event_loop, owner_of, python_waits_in
from raykeeper.raycompat.state.tasks import creation_of
from raykeeper.wording import counted

_MAY_BE_SLOW = "It may only be slow. See whether `raykeeper stacks` still shows this in a few minutes."
_MAY_BE_WOKEN = "Something outside the job may yet wake it."
_SHORTEST_CYCLE = 2.0  # Tasks are recorded a little after the fact.
_NEVER_IDLE = {"Queue.join", "Queue.put", "Future.result", "Barrier.wait", "Semaphore.acquire"}
_DOING = {
    "lock": "waits on a lock, queue or event at {where}",
    "call": "is in one call at {where}",
    "busy": "is computing at {where}",
    "ray": "waits in {call} at {where}",
    "collective": "is in {call} at {where}",
    "idle": "has returned from its work",
}


def hang(
    certainty: Certainty, guilty: Party, summary: str, others: Sequence[Party], **more: object
) -> Finding:
    """A finding about `guilty`, with one stack of each kind as its evidence."""
    quotes = {guilty.stack: guilty.quote()}
    for party in others:
        quotes.setdefault(party.stack, party.quote())
    still = guilty.still or max(party.still for party in others)
    waited = min([still, *(party.still for party in others if party.doing != "idle")])
    since = guilty.process.snapshot.time - waited
    return replace(
        finding("hang", certainty, guilty.name, sentence(summary), *quotes.values()),
        time=since,
        stuck_since=None if guilty.may_be_working else since,
        seen_at=guilty.process.snapshot.time,
        node=guilty.process.node,
        pid=guilty.process.sample.pid,
        workers=tuple(party.process.worker for party in (guilty, *others) if party.process.worker),
        where=guilty.where or next((party.where for party in others), None),
        **more,  # type: ignore[arg-type]
    )


def find_cycle(job: Standstill) -> Finding | None:
    """A task in `ray.get` waits for its open children, and a queued call for those that occupy its actor."""
    waiting = {party.process.worker: party for party in job.parties if party.doing == "ray"}
    open_tasks = [_behind_its_loop(task, waiting.get(task.worker)) for task in job.tasks]
    oldest = max(job.stall_seconds * NEARLY, _SHORTEST_CYCLE)
    tasks = {task.id: task for task in open_tasks if job.time - task.since >= oldest}
    children: dict[str | None, list[str]] = defaultdict(list)
    occupants: dict[str | None, list[str]] = defaultdict(list)
    for task in open_tasks:
        children[task.parent].append(task.id)
        if task.state == "running" and task.actor:
            occupants[task.actor].append(task.id)
    for task in open_tasks:
        if task.actor and occupants[task.actor] == [task.id]:
            children[task.id] += children[creation_of(task.actor)]  # Ray's parent of a coroutine's calls.
    waits_for = {
        task.id: occupants[task.actor] if task.state == "queued" else children[task.id]
        for task in tasks.values()
        if task.state == "queued" or (task.state == "running" and task.worker in waiting)
    }
    # An actor with several threads is free again once any of them is.
    while free := [id for id, its in waits_for.items() if _may_go_on(tasks[id], its, waits_for)]:
        for id in free:
            del waits_for[id]
    try:
        graphlib.TopologicalSorter(waits_for).prepare()
    except graphlib.CycleError as error:
        ring = [tasks[id] for id in reversed(error.args[1][1:])]
    else:
        return None
    first = min(range(len(ring)), key=lambda at: (ring[at].state != "running", ring[at].since))
    ring = ring[first:] + ring[:first]
    parties = [waiting[task.worker] for task in ring if task.state == "running"]
    namesakes = Counter(task.name for task in ring)
    actors = list(dict.fromkeys(task.actor for task in ring if task.actor))
    called = {
        task.id: f"{task.name} of actor {actors.index(task.actor) + 1}"
        if namesakes[task.name] > 1 and task.actor
        else task.name
        for task in ring
    }
    steps = [
        f"{called[task.id]} waits at {waiting[task.worker].where} for {called[after.id]}"
        if task.state == "running"
        else f"{called[task.id]} is queued behind {called[after.id]}"
        for task, after in zip(ring, [*ring[1:], ring[0]], strict=True)
    ]
    is_proven = all(party.call == "ray.get" for party in parties) and all(
        task.state == "queued" or len(children[task.id]) == 1 for task in ring
    )
    running = [task for task in ring if task.state == "running"]
    names = list(dict.fromkeys(f"{called[task.id]} ({waiting[task.worker].where})" for task in running))
    summary = (
        f"{' and '.join(names)} wait for each other"
        if len(names) > 1
        else f"{names[0]} waits for its own actor"
    )
    return hang(
        "certain" if is_proven else "likely",
        parties[-1],
        f"{summary}, so {called[ring[-1].id]} can never start.",
        parties[:-1],
        cycle=tuple(steps),
        fix="Do not wait for an actor that is waiting for you. Pass the value as an argument, return the "
        "reference instead of getting it, or give the actor `max_concurrency`.",
        to_settle=None
        if is_proven
        else "One of them has other calls open, and may be waiting only for those.",
    )


def _behind_its_loop(task: OpenTask, waiter: Party | None) -> OpenTask:
    """An async actor has begun all its calls. But while one blocks the loop, the others are queued."""
    if waiter is None or not (waiter.thread and is_event_loop(waiter.thread.name)):
        return task
    method = task.name.rpartition(".")[2]
    is_its_own = any(
        frame.function.rpartition(".")[2] == method for frame in waiter.stack if not owner_of(frame.file)[0]
    )
    return task if is_its_own else replace(task, state="queued")


def _may_go_on(task: OpenTask, needs: Sequence[str], stuck: dict[str, list[str]]) -> bool:
    are_stuck = [id in stuck for id in needs]
    return not (are_stuck and (all if task.state == "queued" else any)(are_stuck))


def find_absent_rank(job: Standstill) -> Finding | None:
    """The one that is elsewhere while the others wait in a collective."""
    has_culprit = any(party.doing == "lock" and party.process.rank is not None for party in job.parties)
    waiters = [party for party in job.parties if _waits_for_peers(party, job, has_culprit)]
    ranked = [party for party in job.parties if party.process.rank is not None]
    if not waiters and {party.doing for party in ranked} == {"lock", "idle"}:
        # The `wait` of an asynchronous collective has no frame, and looks like a lock.
        waiters = [party for party in ranked if party.doing == "lock" and not python_waits_in(party.stack)]
    if not waiters:
        return None
    kinds = {_kind(party) for party in waiters}
    peers = [party for party in job.parties if not party.process.sample.is_driver and _kind(party) in kinds]
    ranks = {party.process.rank for party in peers} - {None}
    absent = [party for party in peers if not any(party is one for one in waiters)]
    if any(party.doing in ("moving", "collective") for party in absent):
        return None  # As while one rank evaluates, or saves a checkpoint.
    places: dict[tuple[str | None, str], list[Party]] = defaultdict(list)
    for party in waiters:
        places[party.where, party.call].append(party)
    # Where as many are here as there, the first rank is the more likely to have a branch of its own.
    odd, *rest = sorted(
        places.values(), key=lambda some: (len(some), -min(p.process.rank or 0 for p in some))
    )
    fix = "Every rank must make the same collective calls in the same order. See why this one does not."
    if absent:
        order = ("busy", "call", "lock", "ray", "idle")
        guilty = min(absent, key=lambda party: (order.index(party.doing), party.process.rank or 0))
        alike = [party for party in absent if party.stack == guilty.stack]
        is_stuck = guilty.doing == "lock" or (
            guilty.doing == "idle" and bool(ranks or len(alike) == len(absent))
        )
        too = f", like {counted(len(alike) - 1, 'other')}," if len(alike) > 1 else ""
        summary = f"{guilty.name}{too} {_doing(guilty)}, while {_waiting(rest[-1] if rest else odd)}."
        doubt = _MAY_BE_WOKEN if is_stuck else _MAY_BE_SLOW
        fix = fix if is_stuck else "The others cannot go on until it joins them. See what that line is doing."
        return hang("likely" if is_stuck else "possible", guilty, summary, waiters, fix=fix, to_settle=doubt)
    if rest:
        summary = f"{odd[0].name} {_doing(odd[0])}, while {_waiting(rest[-1])}."
        doubt = "They may belong to different groups, each waiting for something else."
        return hang("likely", odd[0], summary, rest[-1], fix=fix, to_settle=doubt)
    return hang(
        "likely" if all(party.is_asleep for party in odd) else "possible",
        odd[0],
        f"{_waiting(odd)}, and no other rank is to be seen.",
        odd,
        fix="Check that every rank has started, that all agree on the world size and the tensors' shapes, "
        "and that the network between them passes traffic.",
        to_settle="Whether a rank runs where no stacks are taken.",
    )


def _waits_for_peers(party: Party, job: Standstill, has_culprit: bool) -> bool:
    """Seen there each time, it may still be going round a loop. That would wake it, or make new tasks."""
    if party.doing == "collective":
        is_in_ray = party.call in ("report", "barrier", "broadcast_from_rank_zero") and party.is_silent
        has_no_tasks = job.last_progress is not None and not job.has_progress
        is_in_a_rendezvous = party.call == "init_process_group"  # That polls.
        return party.is_asleep or party.is_spinning or ((is_in_ray or is_in_a_rendezvous) and has_no_tasks)
    # NCCL's calls return at once, so its ranks wait wherever they next need the result.
    is_held = party.doing in ("busy", "call") and (party.is_spinning or party.is_asleep)
    return has_culprit and is_held and party.process.rank is not None


def _kind(party: Party) -> str:
    return "" if party.process.rank is not None else party.process.sample.title.partition(".")[0]


def _doing(party: Party) -> str:
    return _DOING[party.doing].format(where=party.where, call=party.call)


def _waiting(parties: Sequence[Party]) -> str:
    first, ranks = parties[0], [party.process.rank for party in parties if party.process.rank is not None]
    place = f"{f'in {first.call} ' if first.call else ''}at {first.where}"
    if len(parties) == 1:
        return f"{first.name} waits {place}"
    return f"{f'ranks {ranges_text(ranks)}' if ranks else counted(len(parties), 'worker')} wait {place}"


def find_blocked_call(job: Standstill) -> Finding | None:
    """The one call that the rest of a job waits for, when nothing else in it moves."""
    workers = [party for party in job.parties if not party.process.sample.is_driver]
    waiters = [party for party in job.parties if party.doing == "ray"]
    if job.has_progress or any(party.doing in ("moving", "collective") for party in workers):
        return None
    blocked = [party for party in workers if party.doing in ("busy", "call", "lock")]
    if any(not (party.is_asleep or (party.is_silent and job.last_progress is not None)) for party in blocked):
        return None  # It prints, or may be going from task to task.
    is_awaited = any(party.process.sample.is_driver for party in waiters)
    if blocked and (is_awaited or all(party.doing == "lock" for party in blocked)):
        guilty = min(blocked, key=lambda party: (not party.may_be_working, party.doing == "lock"))
        is_stuck = guilty.doing == "lock" and is_awaited
        alike = sum(party.stack == guilty.stack for party in blocked) - 1
        too = f", like {counted(alike, 'other')}," if alike else ""
        waits = f", while {waiters[0].name} {_doing(waiters[0])}" if waiters else ""
        actors = {task.actor for task in job.tasks if task.worker == guilty.process.worker} - {None}
        queued = [task.name for task in job.tasks if task.state == "queued" and task.actor in actors]
        behind = f" A call of {queued[0]} is queued behind it." if queued else ""
        found = hang(
            "likely" if is_stuck else "possible",
            guilty,
            f"{guilty.name}{too} {_doing(guilty)}{waits}.{behind}",
            [*waiters, *blocked],
            fix="See what that line waits for, and give it a timeout.",
            to_settle=_MAY_BE_WOKEN if is_stuck else _MAY_BE_SLOW,
        )
        drivers = [party for party in job.parties if party.process.sample.is_driver]
        is_for_a_call = actors and not queued and python_waits_in(guilty.stack)
        return _unless_fed(found, drivers) if is_for_a_call else found
    if blocked:
        return None
    if not is_awaited:
        return _driver_alone(job)
    return (waiting := _all_wait(job, waiters)) and _unless_fed(waiting, job.parties)


def _unless_fed(found: Finding, parties: Sequence[Party]) -> Finding:
    """What waits on a queue or an event may be fed by a thread that runs no task."""
    feeder = next((party for party in parties if party.has_other_work), None)
    if feeder is None:
        return found
    doubt = sentence(f"{feeder.name} is still at work, and may yet wake it.")
    return replace(found, certainty="possible", stuck_since=None, to_settle=doubt)


def _driver_alone(job: Standstill) -> Finding | None:
    """A driver that only keeps its actors alive waits on an event, and one that serves waits for a queue."""
    driver = next((party for party in job.parties if party.process.sample.is_driver), None)
    if driver is None or driver.doing != "lock" or job.tasks or job.unread:
        return None
    calls = python_waits_in(driver.stack)
    if calls and not calls & _NEVER_IDLE:
        return None
    summary = f"{driver.name} {_doing(driver)}, and nothing else in the job runs."
    fix = "See which of its threads should end that wait, and give the call a timeout."
    return hang("likely", driver, summary, [driver], fix=fix, to_settle=_MAY_BE_WOKEN)


def _all_wait(job: Standstill, waiters: Sequence[Party]) -> Finding | None:
    """Nothing computes, so nothing can end a wait. But Ray may be installing an environment."""
    seen = {party.process.worker: party for party in job.parties}
    running = [task for task in job.tasks if task.state == "running"]
    if not running or any(
        task.state == "unplaced" or task.worker not in seen
        for task in job.tasks
        if task.state in ("running", "unplaced")
    ):
        return None
    awaiting = [task for task in running if seen[task.worker].doing == "idle"]
    at_queues = [party for party in waiters if is_at_rays_queue(party.stack)]
    if at_queues and all(task.name.startswith(QUEUE_ACTOR) for task in awaiting):
        guilty = min(at_queues, key=lambda party: party.process.sample.is_driver)
        summary = f"{guilty.name} waits on a `ray.util.queue` at {guilty.where}, and no other task runs."
        fix = "See what became of whatever should fill or empty that queue, and give the call a timeout."
        return hang("likely", guilty, summary, waiters, fix=fix, to_settle=_MAY_BE_WOKEN)
    if awaiting:
        waiter = f"{waiters[0].name} {_doing(waiters[0])}"
        summary = f"{awaiting[0].name} awaits something and runs no code, while {waiter}."
        fix = "Look at each `await` in it: a coroutine that waits has no stack to show."
        return hang("possible", seen[awaiting[0].worker], summary, waiters, fix=fix, to_settle=_MAY_BE_SLOW)
    guilty = min(waiters, key=lambda party: (party.process.sample.is_driver, party.still))
    summary = f"{guilty.name} {_doing(guilty)}, and all that still runs in the job waits too."
    fix = "See which of them should produce what the others wait for."
    return hang(
        "likely", guilty, summary, waiters, fix=fix, to_settle="Another job's actor may be working on it."
    )
