"""This boot of the machine, by which a step of its clock can be told."""

from __future__ import annotations

import contextlib
import time
from pathlib import Path


def boot_id() -> str:
    """Empty where the system has none."""
    with contextlib.suppress(OSError):
        return Path("/proc/sys/kernel/random/boot_id").read_text().strip()
    return ""


def booted_at() -> float:
    """By the clock as it is now. It changes only when that is set."""
    return time.time() - time.clock_gettime(getattr(time, "CLOCK_BOOTTIME", time.CLOCK_MONOTONIC))
