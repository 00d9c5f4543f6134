"""Shows a process's rank in PyTorch's default group, as the name of an empty file that it holds in memory."""

from __future__ import annotations

import contextlib
import ctypes
import os
from typing import Any

_CLOSE_ON_EXEC = 1


def patch(c10d: Any) -> None:
    update = c10d._update_default_pg
    held: list[int] = []

    def _update_default_pg(group: Any) -> None:
        update(group)
        with contextlib.suppress(Exception):
            while held:
                os.close(held.pop())
            # Not `os.memfd_create`, which conda's Python lacks.
            name = b"raykeeper-rank-%d" % group.rank()
            if (descriptor := ctypes.CDLL(None).memfd_create(name, _CLOSE_ON_EXEC)) >= 0:
                held.append(descriptor)

    c10d._update_default_pg = _update_default_pg
