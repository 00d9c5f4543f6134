"""How a process ended, learnt without being its parent and without root."""

from __future__ import annotations

import contextlib
import fcntl
import os
import struct
from pathlib import Path

from raykeeper.host.processes import Process, observe

_PIDFD_GET_INFO = 0xC040FF0B
_INFO_EXIT, _INFO_SIZE, _INFO_STATUS_AT = 8, 64, 60
_EXIT_CODE_FIELD = 49  # Of /proc/PID/stat, counted from the state.


def open_pidfd(process: Process) -> int | None:
    """A handle on this life of the pid. It has to be taken before the death."""
    try:
        pidfd = os.pidfd_open(process.pid)
    except (AttributeError, OSError):
        return None
    if observe(process.pid) not in (process, None):
        os.close(pidfd)
        return None
    return pidfd


def exit_status(process: Process, pidfd: int | None) -> int | None:
    """Negative for a signal. A zombie tells on any kernel; one that is reaped, from Linux 6.15."""
    with contextlib.suppress(OSError, ValueError, IndexError):
        fields = Path(f"/proc/{process.pid}/stat").read_bytes().rpartition(b") ")[2].split()
        is_ours = os.geteuid() in (0, os.stat(f"/proc/{process.pid}").st_uid)
        # Without the right to trace it, the field reads as 0.
        if (
            fields[0] == b"Z"
            and int(fields[19]) == process.started
            and (is_ours or int(fields[_EXIT_CODE_FIELD]))
        ):
            return os.waitstatus_to_exitcode(int(fields[_EXIT_CODE_FIELD]))
    if pidfd is not None:
        info = bytearray(struct.pack("Q", _INFO_EXIT).ljust(_INFO_SIZE, b"\0"))
        with contextlib.suppress(OSError, ValueError):
            fcntl.ioctl(pidfd, _PIDFD_GET_INFO, info)
            if struct.unpack_from("Q", info)[0] & _INFO_EXIT:
                return os.waitstatus_to_exitcode(struct.unpack_from("i", info, _INFO_STATUS_AT)[0])
    return None
