"""What to say of an exception, and to do about it, going only by what its traceback shows."""

from __future__ import annotations

import re

from raykeeper.diagnose.text.frames import StackFrame
from raykeeper.diagnose.text.tracebacks import PrintedException
from raykeeper.raycompat.stacks import PYTHON

_PASSING = ("ConnectionError", "ConnectionResetError", "ConnectionRefusedError", "Timeout", "TimeoutError")
_PASSING_WORDS = ("SlowDown", "Too Many Requests", "Service Unavailable", "Temporary failure")
# Errors for which the line that raised them is seldom at fault.
_KNOWN = (
    (
        r"^[\w.]{0,80}MemoryError|Cannot allocate memory|can't allocate memory|bad_alloc",
        "The process was refused memory. Hold less at once, or raise the limit: see `ulimit -v` and `free`.",
    ),
    (
        r"^FileNotFoundError",
        "Check that the path exists on the node that ran it. A relative one starts from that process's "
        "working directory.",
    ),
    (
        r"^KeyError: '[A-Z][A-Z0-9]{1,40}(?:_[A-Z0-9]{1,40}){1,8}'$",
        "If that is an environment variable, set it for the process that raised it. A submitted job and "
        "workers on other nodes do not have your shell's: `runtime_env={'env_vars': ...}` sends it.",
    ),
    (
        r"^ConnectionRefusedError|Connection refused|Name or service not known|No route to host",
        "Check that the service is up, and that the node that ran this can reach it. There `localhost` is "
        "that node.",
    ),
    (
        r"Too Many Requests|SlowDown|\b(?:HTTP|Error|[Ss]tatus)\W{1,3}429\b",
        "The service limits your rate. Send fewer requests at once, and wait before each retry.",
    ),
    (r"^PermissionError", "Check that the user who runs Ray on that node may use that path."),
    (
        r"NoCredentialsError|AccessDenied|ACCESS_DENIED|GatedRepoError|ExpiredToken",
        "Give credentials to the process that raised it. Workers on other nodes do not have your shell's "
        "environment: `runtime_env={'env_vars': ...}` sends it.",
    ),
    (
        r"assignment destination is read-only|buffer source array is read-only",
        "Arrays from Ray's object store are read-only. Call `.copy()` before changing one.",
    ),
)


def described(raised: PrintedException) -> str:
    """Who raised what, and where."""
    where = f" at {raised.where}" if raised.where else ""
    if library := raised.library:
        frame = raised.frames[-1]
        inside = f", inside {library} ({frame.within}:{frame.line})"
        where += "" if raised.where and library == PYTHON else inside
    became = f" That became {raised.became.rstrip('.')}." if raised.became else ""
    return f"{_raiser(raised)} raised {str(raised).rstrip('.')}{where}.{became}"


def name_of_raiser(raised: PrintedException) -> str | None:
    """As a REF, if it was one rank or deployment."""
    if raised.rank:
        return f"rank {raised.rank}" if raised.rank.isdecimal() else None
    if raised.remote.startswith("ServeReplica:"):
        return f"deployment {raised.remote.rpartition(':')[2].partition('.')[0]}"
    return None


def _raiser(raised: PrintedException) -> str:
    if raised.rank:
        return f"Rank{'s' if ',' in raised.rank else ''} {raised.rank}"
    if name := name_of_raiser(raised):
        return f"The {name}"
    return raised.remote or ("A background thread or task" if raised.aside else "The program")


def known_advice(error: str) -> str | None:
    return next((advice for words, advice in _KNOWN if re.search(words, error)), None)


def for_an_exception(raised: PrintedException) -> str:
    library = raised.library
    if raised.type == "FileNotFoundError" and raised.frames and raised.frames[-1].within == "subprocess.py":
        advice = "Check that the program is installed on the node that ran it, and on that process's PATH."
    elif known := known_advice(str(raised)):
        advice = known
    elif raised.where and library in ("", PYTHON):
        advice = f"Fix the code at {raised.where}, or what it was given."
    elif raised.where and raised.type in ("KeyError", "IndexError"):
        advice = f"Check that what {raised.where} looks up is in its data."
    elif not raised.where and raised.type.endswith("TimeoutError"):
        advice = "Something ran out of time, and the traceback does not say what. See which timeouts it sets."
    elif raised.where:
        advice = (
            f"Check what {raised.where} passes to {library}, which raised it. If the message does not "
            f"explain it, search {library}'s issues for that."
        )
    elif library:
        advice = (
            f"{library} raised it with none of your code on the stack, so the cause is not known from this "
            "text. Check the settings that the message names and what the same process logged before it, "
            "then search for the message."
        )
    else:
        advice = "The cause is not known from this text, which has no frames. Find the whole traceback."
    is_a_task = raised.remote.replace(".<locals>.", "_").isidentifier()
    may_pass = raised.type.endswith(_PASSING) or any(words in raised.message for words in _PASSING_WORDS)
    return advice + (
        " If it comes and goes, set `retry_exceptions=True` on the task." if is_a_task and may_pass else ""
    )


def for_a_crash(frame: StackFrame) -> str:
    place = f"in {frame.library}, at {frame.within}:{frame.line}" if frame.library else f"at {frame.place}"
    return (
        f"The native code was called {place}. Make the same call outside Ray with `python -X faulthandler`, "
        "and check that the binary packages that it uses were built for each other."
    )
