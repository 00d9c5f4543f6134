"""One job at the time of its stacks: what each of its processes was doing, and the work that was open."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from typing import Literal

from raykeeper.diagnose.ends.exits import capital
from raykeeper.diagnose.model import Quote
from raykeeper.history.stack_report import frame_text, place_of
from raykeeper.history.stacks import ProcessStacks
from raykeeper.raycompat.stacks import (
    guilty_frame,
    is_a_loop_of_the_users,
    is_in_a_library,
    is_in_a_task,
    is_in_an_executor,
    is_in_backward,
    may_wait_for_a_child,
    python_waits_in,
    wait_in,
)
from raykeeper.records.stacks import BUSY, Stack, ThreadSample

# `lock` has slept on a lock of the user's throughout. `call` is any other one call that uses no CPU.
Doing = Literal["moving", "busy", "call", "lock", "ray", "collective", "idle"]
# Nodes sample at different moments, so one may not yet have counted the whole stall that another has.
NEARLY = 0.7
_SPINNING = 0.5
_FOR_A_THREAD = {"Future.result", "Thread.join", "as_completed"}


@dataclass(frozen=True)
class Party:
    """A process, and its thread that says most of what it is doing."""

    process: ProcessStacks
    long: float  # The seconds that count as a stall.
    doing: Doing
    thread: ThreadSample | None = None
    stack: Stack = ()
    call: str = ""  # What it waits in, if that is Ray or a collective.
    has_a_helper: bool = False  # It waits on a lock, while another thread of the program wakes now and then.

    @property
    def name(self) -> str:
        return self.process.name

    @property
    def still(self) -> float:
        return self.thread.still if self.thread else self.process.sample.quiet

    @property
    def where(self) -> str | None:
        frame = guilty_frame(self.stack)
        return place_of(frame) if frame else None

    @property
    def is_asleep(self) -> bool:
        """Then it cannot have gone round a loop between samples."""
        return self.thread is not None and self.thread.asleep >= self.long

    @property
    def may_be_working(self) -> bool:
        """It computes, or wakes now and then, as in a loop that is always met at its slowest line."""
        return self.doing == "busy" or self.has_a_helper or (self.doing == "call" and not self.is_asleep)

    @property
    def has_other_work(self) -> bool:
        """A thread that runs no task is neither stuck nor waiting for Ray, and may yet call an actor."""
        is_at_work = self.process.sample.is_driver and self.doing in ("moving", "busy", "call")
        return is_at_work or any(
            thread is not self.thread
            and _is_users(stack)
            and wait_in(stack)[0] != "ray"
            and not (thread.on_lock and thread.asleep >= self.long)
            for thread, stack in self.process.threads()
        )

    @property
    def is_silent(self) -> bool:
        return self.process.sample.silent >= self.long

    @property
    def is_spinning(self) -> bool:
        """As a rank does that waits for NCCL."""
        return self.thread is not None and self.thread.cpu >= _SPINNING and self.is_silent

    def quote(self) -> Quote:
        guilty, process = guilty_frame(self.stack), self.process
        text = frame_text(guilty) if guilty else "not read" if process.sample.error else "none of your code"
        if guilty and self.call:
            text += f", in {self.call}"
        elif guilty and self.stack[0] != guilty:
            text += f", which called {frame_text(self.stack[self.stack.index(guilty) - 1])}"
        return Quote(
            f"{process.node or process.host}/stacks", None, f"{self.name}, pid {process.sample.pid}: {text}"
        )


@dataclass(frozen=True)
class OpenTask:
    """A task that had not ended."""

    id: str
    name: str
    state: Literal["running", "unplaced", "queued", "arguments"]  # `queued` is at its actor.
    since: float
    job: str | None = None
    parent: str | None = None
    actor: str | None = None
    worker: str | None = None


@dataclass(frozen=True)
class Claim:
    """Resources that a task, an actor or a placement group asks for or holds."""

    kind: Literal["task", "actor", "placement group"]
    name: str
    bundles: Sequence[Mapping[str, float]]
    job: str | None = None
    place: str | None = None  # The node, or the placement group, that it has or wants them in.
    worker: str | None = None


@dataclass(frozen=True)
class Standstill:
    """What is known of one job at `time`."""

    ref: str
    ids: Sequence[str]
    time: float
    stall_seconds: float
    parties: Sequence[Party]
    tasks: Sequence[OpenTask] = ()
    last_progress: float | None = None  # When a task last began or ended. None if tasks are not on record.
    requests: Sequence[Claim] = ()
    holdings: Sequence[Claim] = ()  # Of any job.
    capacity: Mapping[str, Mapping[str, float]] = field(default_factory=dict)  # By node, and by group.
    nodes: Sequence[str] = ()
    is_fixed: bool = False  # No autoscaler can add a node.
    until: float = 0.0  # No move was seen up to then.
    driver_pid: int | None = None
    is_brief: bool = False  # It has not lasted a whole stall, and `stall_seconds` is what it has.
    has_ended: bool = False
    has_failed: bool = False
    was_interrupted: bool = False
    was_timed_out: bool = False  # By `run --stall-timeout`.
    unread: Sequence[Party] = ()  # Their stacks could not be taken.

    @property
    def has_progress(self) -> bool:
        return self.last_progress is not None and self.time - self.last_progress < self.stall_seconds * NEARLY


def sentence(text: str) -> str:
    """With a capital, unless it begins with the name of a task."""
    return capital(text) if text.startswith(("the ", "a ", "an ", "rank ", "ranks ")) else text


def party_of(process: ProcessStacks, stall_seconds: float) -> Party:
    long = stall_seconds * NEARLY
    threads = [(thread, stack) for thread, stack in process.threads() if guilty_frame(stack)]
    if process.sample.is_driver:
        working = [one for one in threads if one[0].is_main or wait_in(one[1])[0] == "ray"]
    else:
        working = [
            (thread, stack)
            for thread, stack in threads
            if is_in_a_task(stack, thread.name) or wait_in(stack)[0] == "collective"
        ]
        # Ray Data calls a class there, and so does `asyncio.to_thread`. A title with a dot is a method's.
        if not working and "." in process.sample.title:
            working = [one for one in threads if is_in_an_executor(one[1])]
    parties = [_party(process, long, thread, stack, threads) for thread, stack in working]
    order: Sequence[Doing] = ("collective", "moving", "busy", "call", "ray", "lock")
    # Of threads that wait for one lock, the one that holds it has come further than the others.
    party = min(
        parties,
        key=lambda one: (order.index(one.doing), -_depth(one) if one.doing == "lock" else 0),
        default=Party(process, long, "idle"),
    )
    if party.doing == "lock" and python_waits_in(party.stack) & _FOR_A_THREAD:
        # Its other threads are all stuck too, and the one that is deepest in the program says more.
        others = [_party(process, long, *one, threads) for one in threads if one[0] is not party.thread]
        locked = [one for one in others if one.doing == "lock" and _is_users(one.stack)]
        return max(locked, key=_depth, default=party)
    return party


def _party(
    process: ProcessStacks,
    long: float,
    thread: ThreadSample,
    stack: Stack,
    threads: Sequence[tuple[ThreadSample, Stack]],
) -> Party:
    wait, call = wait_in(stack)
    doing: Doing = "call"
    if thread.still < long or (wait == "transfer" and thread.asleep < long):
        doing = "moving"
    elif wait in ("ray", "collective"):
        doing = "ray" if wait == "ray" else "collective"
    elif max(thread.cpu, process.sample.cpu) >= BUSY:
        doing = "busy"
    elif is_in_backward(stack) and process.rank is not None and thread.asleep >= long:
        doing, call = "collective", "backward"
    elif (
        may_wait_for_a_child(stack) and (children := process.sample.children) is not None and children < long
    ):
        doing = "busy"
    elif thread.on_lock and thread.asleep >= long:
        # It may be waiting for one of the process's other threads.
        awake = [(one, its) for one, its in threads if not (one.on_lock and one.asleep >= long)]
        if any(wait_in(its)[0] == "transfer" and one.asleep < long and one.cpu for one, its in awake):
            doing = "moving"
        elif any(
            one.asleep < long and (_is_users(its) or is_a_loop_of_the_users(its, one.name))
            for one, its in process.threads()
        ):
            return Party(process, long, doing, thread, stack, call, has_a_helper=True)
        elif not is_in_a_library(stack) and not any(_is_users(its) for _, its in awake):
            doing = "lock"
    return Party(process, long, doing, thread, stack, call)


def _depth(party: Party) -> int:
    return sum(_is_users((frame,)) for frame in party.stack)


def _is_users(stack: Stack) -> bool:
    """Unlike a library's monitor, such as tqdm's."""
    frame = guilty_frame(stack)
    return frame is not None and not is_in_a_library((frame,))
