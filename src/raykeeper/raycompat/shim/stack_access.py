"""Lets raykeeper read this process's stacks where Yama restricts that, as on Ubuntu.

The kernel's other checks still apply, so no other user gains anything. The grant survives `exec`.
"""

from __future__ import annotations

import ctypes
import os

_READER = "RAYKEEPER_STACK_READER"  # The pid whose descendants may read, or -1 for all of this user's.
_PR_SET_PTRACER = 0x59616D61


def patch(ray: object) -> None:
    if reader := os.environ.get(_READER):
        ctypes.CDLL(None).prctl(_PR_SET_PTRACER, *map(ctypes.c_long, (int(reader), 0, 0, 0)))
