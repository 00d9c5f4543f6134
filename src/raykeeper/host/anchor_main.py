"""The anchor: runs a command, and stays the ancestor of all that it leaves behind, daemons included.

Descent from the anchor proves whose a process is, even after whoever started the anchor has died.
It runs as a script with nothing but the standard library, and exits once it has no descendants.
"""

import contextlib
import ctypes
import marshal
import os
import resource
import signal
import sys

_PR_SET_CHILD_SUBREAPER = 36


def main() -> None:
    if os.getsid(0) != os.getpid():
        os.setsid()
    for number in (signal.SIGHUP, signal.SIGINT, signal.SIGTERM):
        signal.signal(number, signal.SIG_IGN)
    data = sys.stdin.buffer.read()
    if not data:
        return  # Our parent died before it had noted our pid.
    order = marshal.loads(data)  # From our parent, the same Python. JSON would cost 0.5 MiB for life.
    ctypes.CDLL(None).prctl(_PR_SET_CHILD_SUBREAPER, *map(ctypes.c_ulong, (1, 0, 0, 0)))
    resource.setrlimit(resource.RLIMIT_NOFILE, tuple(order["open_files"]))
    for descriptor in order["hold"]:
        os.set_inheritable(descriptor, False)

    def note(pid: int, status: int) -> None:
        with contextlib.suppress(OSError), open(order["exits"], "a") as exits:
            exits.write(f"{pid} {status}\n")

    try:
        command = os.posix_spawn(
            order["argv"][0],
            order["argv"],
            order["environment"],
            file_actions=[(os.POSIX_SPAWN_OPEN, 0, os.devnull, os.O_RDONLY, 0)],
            setsigmask=(),
            setsigdef=(signal.SIGHUP, signal.SIGINT, signal.SIGTERM, signal.SIGPIPE, signal.SIGXFSZ),
        )
    except OSError as error:
        print(f"Cannot run {order['argv'][0]}: {error.strerror}.", flush=True)
        note(os.getpid(), 127)
        return
    with contextlib.suppress(ChildProcessError):
        while True:
            pid, status = os.wait()
            note(pid, os.waitstatus_to_exitcode(status))
            if pid == command:
                note(os.getpid(), os.waitstatus_to_exitcode(status))
                command = 0


if __name__ == "__main__":
    main()
