"""PID 1 of a test machine: starts commands, signals them and reaps orphans.

It answers one JSON request a line on standard input. When that pipe closes, however the test process
ended, it exits, and the kernel SIGKILLs the rest of the machine. Commands start here and not through
`nsenter`, which stops itself when its child is stopped and would then outlive the machine.
"""

from __future__ import annotations

import contextlib
import json
import os
import select
import signal
import socket
import subprocess
import sys

from tests.testbed.mounts import build_file_system


class Init:
    def __init__(self) -> None:
        self._streams = -1
        self._started: dict[str, subprocess.Popen[bytes]] = {}
        self._running: dict[int, subprocess.Popen[bytes]] = {}

    def boot(self, hostname: str, streams: str, private: dict[str, str], exposed: list[str]) -> None:
        socket.sethostname(hostname)
        self._streams = os.open(streams, os.O_PATH)
        build_file_system(private, exposed)

    def spawn(self, name: str, argv: list[str], env: dict[str, str], cwd: str, uid: int) -> int:
        with contextlib.ExitStack() as stack:

            def stream(suffix: str, flags: int) -> int:
                descriptor = os.open(f"{name}.{suffix}", flags | os.O_CREAT, 0o644, dir_fd=self._streams)
                stack.callback(os.close, descriptor)
                os.fchown(descriptor, uid, uid)  # so that the command can open /dev/stdout
                return descriptor

            process = subprocess.Popen(
                argv,
                stdin=stream("in", os.O_RDONLY),
                stdout=stream("out", os.O_WRONLY | os.O_APPEND),
                stderr=stream("err", os.O_WRONLY | os.O_APPEND),
                env=env,
                cwd=cwd,
                user=uid,
                group=uid,
                extra_groups=[],
                start_new_session=True,
            )
        self._started[name] = self._running[process.pid] = process
        return process.pid

    def poll(self, name: str) -> int | None:
        return self._started[name].returncode

    def kill(self, pid: int, number: int) -> None:
        with contextlib.suppress(ProcessLookupError):
            os.kill(pid, number)

    def reap(self) -> None:
        with contextlib.suppress(ChildProcessError):
            while (ended := os.waitpid(-1, os.WNOHANG))[0]:
                if process := self._running.pop(ended[0], None):
                    process.returncode = os.waitstatus_to_exitcode(ended[1])

    def halt(self) -> None:
        os._exit(0)


def main() -> None:
    if os.getpid() != 1:
        sys.exit("this mounts over /tmp and signals every process: it runs only as a test machine's PID 1")
    os.umask(0o022)
    # A background job of a shell inherits these as ignored, and would pass that on to every command.
    for number in (signal.SIGINT, signal.SIGQUIT, signal.SIGHUP):
        signal.signal(number, signal.SIG_DFL)
    woken, wake = os.pipe2(os.O_NONBLOCK | os.O_CLOEXEC)
    signal.set_wakeup_fd(wake)
    signal.signal(signal.SIGCHLD, lambda *_: None)
    init = Init()
    while True:
        ready = select.select([woken, sys.stdin], [], [])[0]
        if woken in ready:
            os.read(woken, 4096)
        init.reap()
        if sys.stdin in ready:
            if not (line := sys.stdin.readline()):
                return
            method, arguments = json.loads(line)
            try:
                reply = {"result": getattr(init, method)(**arguments)}
            except OSError as error:
                reply = {"error": [error.errno, error.strerror, error.filename]}
            print(json.dumps(reply), flush=True)


if __name__ == "__main__":
    main()
