"""Waiting for a condition, so that no test has to guess how long something takes."""

from __future__ import annotations

import time
from collections.abc import Callable
from typing import TypeVar

T = TypeVar("T")


def wait_until(
    condition: Callable[[], T | None],
    timeout: float = 60,
    what: str = "a condition",
    *,
    interval: float = 0.05,
) -> T:
    """Return the first true value of `condition`. `what` completes "waiting for ..."."""
    deadline = time.monotonic() + timeout
    while not (value := condition()):
        if time.monotonic() > deadline:
            raise TimeoutError(f"gave up after {timeout:g} s of waiting for {what}")
        time.sleep(interval)
    return value
