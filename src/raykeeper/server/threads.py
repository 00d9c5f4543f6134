"""Blocking work, off the event loop."""

from __future__ import annotations

import asyncio
import contextlib
import threading
from collections.abc import Callable
from typing import TypeVar

T = TypeVar("T")


async def in_thread(work: Callable[[], T], *guards: asyncio.Lock | asyncio.Semaphore) -> T:
    """Run `work` while holding `guards`, which stay held until it ends even if the caller gives up.

    The thread is a daemon, unlike an executor's: a hung file system must not keep the process alive.
    """
    loop = asyncio.get_running_loop()
    outcome: asyncio.Future[T] = loop.create_future()

    def settle(report: Callable[[], None]) -> None:
        held.close()
        if not outcome.done():
            report()

    def run() -> None:
        try:
            result = work()
        except Exception as caught:
            error = caught
            report = lambda: outcome.set_exception(error)  # noqa: E731
        else:
            report = lambda: outcome.set_result(result)  # noqa: E731
        with contextlib.suppress(RuntimeError):  # The loop has closed.
            loop.call_soon_threadsafe(settle, report)

    with contextlib.ExitStack() as taken:
        for guard in guards:
            await guard.acquire()
            taken.callback(guard.release)
        threading.Thread(target=run, daemon=True).start()
        held = taken.pop_all()
    return await outcome
