"""Whether the stacks of Ray's processes can be taken here, which is tried on a Python of our own."""

from __future__ import annotations

import os
import subprocess
import sys
from collections.abc import Mapping

from raykeeper.doctor.check import Check, passed, warning
from raykeeper.host import stacks

STACKS = "stack-access"
# It agrees to be read as a worker of `run` does, and ends with its input.
_SUBJECT = f"""
import ctypes, sys
ctypes.CDLL(None).prctl({stacks.PR_SET_PTRACER}, *map(ctypes.c_long, (int(sys.argv[1]), 0, 0, 0)))
print(flush=True)
sys.stdin.read()
"""
_NONE = "No stacks can be taken, so `why` cannot explain a hang."


def examine(environ: Mapping[str, str]) -> list[Check]:
    if stacks.py_spy() is None:
        return [
            warning(STACKS, f"py-spy is not installed beside raykeeper. {_NONE}", "Run `pip install py-spy`.")
        ]
    unasked = _trouble_reading(agrees=False)
    agreed = unasked and _trouble_reading(agrees=True)
    return [check_access(stacks.ptrace_scope(), unasked, agreed, in_pod=stacks.is_in_pod(environ))]


def check_access(scope: int, unasked: str, agreed: str, *, in_pod: bool) -> Check:
    """`unasked` and `agreed` are the trouble, if any, in reading a process without and with its consent."""
    more = stacks.way_past_denial(scope, in_pod=in_pod)
    if not unasked:
        despite = f" Yama's ptrace_scope is {scope}, but this user may trace any process." if scope else ""
        return passed(STACKS, f"py-spy can take the stacks of any Ray of this user.{despite}")
    if not agreed:
        return passed(
            STACKS,
            "py-spy can take the stacks of what `run` and `start` start, but not "
            f"of a Ray that `collect` only watches, or of a driver that joins from a shell. {more}",
        )
    if agreed.startswith(stacks.DENIED):
        return warning(STACKS, f"The kernel does not let py-spy read a process. {_NONE}", more)
    return warning(STACKS, f"{agreed.rstrip('.')}. {_NONE}", "Run `pip install -U py-spy`.")


def _trouble_reading(*, agrees: bool) -> str:
    argv = [sys.executable, "-I", "-S", "-c", _SUBJECT, str(os.getpid() if agrees else 0)]
    with subprocess.Popen(
        argv, stdin=subprocess.PIPE, stdout=subprocess.PIPE, stderr=subprocess.DEVNULL
    ) as child:
        assert child.stdout
        child.stdout.readline()
        try:
            stacks.read_threads(child.pid)
        except stacks.StackError as error:
            return str(error)
    return ""
