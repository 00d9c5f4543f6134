"""The command's process, forked early and held until the cluster is ready.

The command must be the keeper's child, so that the keeper can find all that it leaves behind. It must
also be in the user's session and process group, so that the terminal treats it as their job. A process
cannot join another session, so the keeper forks it first, and only then leaves that session itself.
"""

from __future__ import annotations

import contextlib
import errno
import json
import os
import signal
from collections.abc import Callable, Collection, Mapping
from typing import NoReturn

import psutil

from raykeeper.host.processes import die_with_parent
from raykeeper.run.command import Command, CommandNotExecutableError, CommandNotFoundError


class CommandProcess:
    """The process that becomes the command once `begin` is called. `signal_mask` is the command's own.

    Make it before any thread starts, with signals blocked.
    """

    def __init__(
        self,
        command: Command,
        *,
        stdout: int,
        stderr: int,
        signal_mask: Collection[int],
        say: Callable[[str], None],
    ) -> None:
        waiting, self._opener = os.pipe()
        self.pid = os.fork()
        if self.pid == 0:
            try:
                die_with_parent()
                os.close(self._opener)
                with open(waiting, "rb") as pipe:
                    environ = json.load(pipe)
                os.dup2(stdout, 1)
                os.dup2(stderr, 2)
                _restore_signals(signal_mask)
                _restore_locale(environ)
                _become(command, environ, say)
            finally:
                os._exit(1)
        os.close(waiting)

    def begin(self, environ: Mapping[str, str]) -> None:
        # If someone has killed the waiting process, its exit status will say so.
        with contextlib.suppress(BrokenPipeError), open(self._opener, "w") as pipe:
            json.dump(dict(environ), pipe)


def _restore_signals(mask: Collection[int]) -> None:
    """Undo what Python and we have done. What the user ignores, as under nohup, stays ignored."""
    signal.signal(signal.SIGPIPE, signal.SIG_DFL)
    signal.signal(signal.SIGXFSZ, signal.SIG_DFL)
    if signal.getsignal(signal.SIGINT) != signal.SIG_IGN:
        signal.signal(signal.SIGINT, signal.SIG_DFL)
    signal.pthread_sigmask(signal.SIG_SETMASK, mask)


def _restore_locale(environ: dict[str, str]) -> None:
    """In the C locale, Python has set this variable for itself."""
    environ.pop("LC_CTYPE", None)
    environ |= {name: value for name, value in psutil.Process().environ().items() if name == "LC_CTYPE"}


def _become(command: Command, environ: Mapping[str, str], say: Callable[[str], None]) -> NoReturn:
    try:
        os.execve(command.program, command.argv, environ)
    except OSError as error:
        if error.errno == errno.ENOEXEC:
            # Shells run a script that has no #! line themselves.
            os.execve("/bin/sh", ["sh", str(command.program), *command.argv[1:]], environ)
        if error.errno == errno.ENOENT:
            say(f"Cannot run {command.argv[0]}: its interpreter is missing. Check its #! line.")
            os._exit(CommandNotFoundError.exit_status)
        say(f"Cannot run {command.argv[0]}: {error.strerror}.")
        os._exit(CommandNotExecutableError.exit_status)
