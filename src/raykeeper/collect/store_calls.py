"""Store calls: when each is due, and making it off the collector's loop until it succeeds.

Jitter keeps collectors that started together from staying together.
"""

from __future__ import annotations

import random
import threading
from collections.abc import Callable

from raykeeper.backoff import backoff
from raykeeper.errors import RaykeeperError, StoreFullError, StoreRefusedError
from raykeeper.threads import in_background

Spawn = Callable[[Callable[[], None]], object]
_FIRST_PAUSE, _LONGEST_PAUSE = 0.25, 8.0
_QUICK_TRIES, _FURTHER_PAUSE, _MOST_FURTHER = 120, 4.0, 112.0
_GIVING_WAY = 1800.0
_TRIES_OUT_OF_PACE = 2
_RETRYING = "Ray is not affected. Retrying; its logs wait on this machine."
_REFUSED = "This will not pass until someone corrects it. Ray is not affected; its logs wait on this machine."
_PAUSED = "Recording is paused until there is room. Ray's logs wait on this machine."

_SHORTEST_SHARE = 0.8


class StoreCalls:
    """What a collector's store calls share. It tells the user when they fail, are refused, and work again."""

    def __init__(
        self, say: Callable[[str], None], spawn: Spawn = in_background, chance: random.Random | None = None
    ) -> None:
        self.spawn = spawn
        self.chance = chance or random.Random()
        self.finished = threading.Event()  # Set whenever an attempt ends, to wake the loop.
        self.hurry = False
        self.successes = 0
        self._say = say
        self._failing: dict[StoreCall, str] = {}
        self._refused: dict[StoreCall, str] = {}  # Those of the failing that wait for a person.
        self._has_told_refusal = False

    @property
    def trouble(self) -> str | None:
        return self.refusal or next(iter(self._failing.values()), None)

    @property
    def refusal(self) -> str | None:
        return next(iter(self._refused.values()), None)

    @property
    def urgent_work_fails(self) -> bool:
        return not all(call.can_wait for call in self._failing)

    def wait(self, seconds: float) -> None:
        """Sleep until an attempt ends, or for `seconds`."""
        self.finished.wait(seconds)
        self.finished.clear()

    def report(self, call: StoreCall, error: BaseException | None) -> None:
        self._refused.pop(call, None)
        self.successes += error is None
        if error is not None:
            message = str(error) if isinstance(error, RaykeeperError) else f"Storing logs failed: {error!r}."
            self._has_told_refusal &= bool(self._failing)
            if isinstance(error, StoreRefusedError):
                self._refused[call] = message
            if call in self._refused and not self._has_told_refusal:
                self._has_told_refusal = True
                self._say(f"{message} {_REFUSED}")
            elif not self._failing:
                self._say(f"{message} {_PAUSED if isinstance(error, StoreFullError) else _RETRYING}")
            self._failing[call] = message
        elif self._failing.pop(call, None) and not self._failing:
            self._say("The archive works again. Catching up.")

    def forget(self, call: StoreCall) -> None:
        self._refused.pop(call, None)
        self._failing.pop(call, None)


class StoreCall:
    """One call to the store at a time, made on a thread and repeated until it succeeds."""

    def __init__(self, store_calls: StoreCalls, *, can_wait: bool = False) -> None:
        self.failures = 0
        self.can_wait = can_wait
        self.pace = 0.0  # Seconds between such calls to a store that works. One that fails gets no more.
        self.found_full_at: float | None = None  # When the last attempt failed, if for want of room.
        self._store_calls = store_calls
        self._work: Callable[[], None] | None = None
        self._running = False
        self._ended = False
        self._error: BaseException | None = None
        self._failed_at = 0.0
        self._successes = 0  # Of all calls, by then.
        self._share = 0.0  # Of the longest pause that is allowed by now.

    @property
    def idle(self) -> bool:
        return self._work is None

    def start(self, work: Callable[[], None]) -> None:
        self._work = work
        self._attempt(work)

    def tend(self, now: float) -> bool:
        """Retry if it is time, and say whether the call has just succeeded."""
        if self._work is None or (self._running and not self._ended):
            return False
        if self._running:
            self._running = False
            self._store_calls.report(self, self._error)
            self.found_full_at = now if isinstance(self._error, StoreFullError) else None
            if self._error is None:
                self._work, self.failures = None, 0
                return True
            self.failures += 1
            self._failed_at, self._successes = now, self._store_calls.successes
            # Jitter keeps a thousand nodes from retrying in step.
            self._share = self._store_calls.chance.uniform(0.25, 1)
        elif (
            not 0 <= now - self._failed_at < max(self._share * self._longest_pause(), self._shortest_pause())
        ):
            self._attempt(self._work)
        return False

    def _shortest_pause(self) -> float:
        calls = self._store_calls
        is_down = self.failures >= _TRIES_OUT_OF_PACE and calls.successes == self._successes
        return self.pace * (1 + self._share / 4) if is_down and not calls.hurry else 0.0

    def _longest_pause(self) -> float:
        if self._store_calls.hurry:
            pause = backoff(1, _FIRST_PAUSE, _LONGEST_PAUSE)
        else:
            # In a long outage, it comes to make fewer requests than an idle collector does.
            further = min(_MOST_FURTHER, _FURTHER_PAUSE * max(0, self.failures - _QUICK_TRIES))
            pause = backoff(self.failures, _FIRST_PAUSE, _LONGEST_PAUSE) + further
        # A merge begins with many requests at once, which a store that is overloaded can do without.
        return _GIVING_WAY if self.can_wait and self._store_calls.urgent_work_fails else pause

    def _attempt(self, work: Callable[[], None]) -> None:
        def attempt() -> None:
            try:
                work()
            except BaseException as error:
                self._error = error.with_traceback(None)
            self._ended = True
            self._store_calls.finished.set()

        self._running, self._ended, self._error = True, False, None
        try:
            self._store_calls.spawn(attempt)
        except RuntimeError as error:  # The host is out of threads.
            self._error, self._ended = error, True


class JitteredTimer:
    """A timer that never waits longer than its period. It is due at once if the clock is set back."""

    def __init__(self, chance: random.Random, now: float) -> None:
        self._chance = chance
        self._since, self._share = now, 0.0

    def is_due(self, now: float, period: float) -> bool:
        return not 0 <= now - self._since < self._share * period

    def restart(self, now: float) -> None:
        self._since, self._share = now, self._chance.uniform(_SHORTEST_SHARE, 1)

    def scatter(self, now: float) -> None:
        """Be due at any time in the period. This is for moments that a whole cluster shares."""
        self._since, self._share = now, self._chance.random()
