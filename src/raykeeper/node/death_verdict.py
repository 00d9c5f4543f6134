"""Asks `why` about a node that has died, once its last logs are in the archive."""

from __future__ import annotations

import contextlib
import json
import os
import queue
import subprocess
import threading
import time
from collections.abc import Iterator
from typing import Any

from raykeeper.host.python_call import python_call
from raykeeper.raycompat.process.daemons import Raylet

_ATTEMPTS, _PAUSE, _TIMEOUT = 4, 2.5, 60.0


class DeathVerdicts:
    """Asks `why` about dead nodes, and collects its findings."""

    def __init__(self, archive: str, cluster: str) -> None:
        self._archive = archive
        self._cluster = cluster
        self._ready: queue.SimpleQueue[dict[str, Any]] = queue.SimpleQueue()

    def ask_about(self, raylet: Raylet) -> None:
        with contextlib.suppress(RuntimeError):  # The host is out of threads.
            threading.Thread(target=self._ask, args=(raylet,), daemon=True).start()

    def ready(self) -> Iterator[dict[str, Any]]:
        """Findings, as `why --json` gives them."""
        while not self._ready.empty():
            yield self._ready.get()

    def _ask(self, raylet: Raylet) -> None:
        run = f"{self._cluster}/{os.path.basename(raylet.session_dir)}"
        for _ in range(_ATTEMPTS):
            time.sleep(_PAUSE)
            for finding in findings_of(self._archive, raylet.node_id, f"--in={run}") or ():
                if finding["level"] == "node":
                    self._ready.put(finding)
                    return


def findings_of(archive: str, *words: str) -> list[dict[str, Any]] | None:
    """Those of `why` with these arguments, or None if it fails.

    It runs in a process of its own, so that reading a large run costs this one no memory.
    """
    argv = [*python_call("raykeeper.cli.main"), "why", *words, f"--archive={archive}", "--json"]
    with contextlib.suppress(OSError, ValueError, KeyError, subprocess.TimeoutExpired):
        answer = subprocess.run(argv, stdin=subprocess.DEVNULL, capture_output=True, timeout=_TIMEOUT)
        return list(json.loads(answer.stdout)["findings"])
    return None
