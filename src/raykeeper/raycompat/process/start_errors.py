"""What `ray start` complains of, and which of its failures retrying cannot cure."""

from __future__ import annotations

import contextlib
import errno
import os
import re
from pathlib import Path
from typing import NamedTuple

from raykeeper.host.escapes import uncoloured
from raykeeper.host.files import in_folder, open_regular, tail_of
from raykeeper.raycompat.logs.json_logs import plain_text
from raykeeper.raycompat.logs.layout import LOGS

_LOG_PREFIX = re.compile(r"^\d{4}-\d\d-\d\d [\d:,]+\s+(?P<level>[A-Z]+) \S+ -- ")
_NATIVE_PREFIX = re.compile(r"\[\d{4}-\d\d-\d\d [\d:,]+ (?P<level>[A-Z]) \d+ \d+\] (?:\(\w+\) )?\S+:\d+: +")
_NATIVE_FRAME = re.compile(r"\) \[0x[0-9a-f]+\]|^(?:PC: | +)@ |^\*\*\* StackTrace Information")
# Ray says this of every failed check, also of a Redis that is down.
_BLAMES_A_BUG = re.compile(r"An unexpected system state has occurred\..*?(?=Check failed)")
_TRACEBACK = "Traceback (most recent call last):"
_CHATTER = (
    "Usage stats collection",
    "Local node IP",
    "Usage: ray start",
    "Try 'ray start",
    "Token authentication is disabled",
)
_DAEMON_LOG = re.compile(r"(?:raylet|gcs_server)(?:\.\d+)?\.(?:out|err)")
_LOG_TAIL = 64 << 10
_MOST_LINES = 15


class PermanentStartError(NamedTuple):
    """A failure of `ray start` that retrying cannot cure, and what to do about it."""

    cause: str
    fix: str
    sightings: int  # How many times in a row it must be seen to be believed.


BAD_OPTION = PermanentStartError("bad-option", "Correct the option. `ray start --help` lists them.", 2)
_REJECTED = BAD_OPTION._replace(sightings=1)
_BAD_TEMP_DIR = PermanentStartError(
    "tmp-permission", "Give --temp-dir a directory that this user can write to.", 2
)
_BAD_PATH = "|".join(map(str, (errno.ENOENT, errno.EEXIST, errno.ELOOP, errno.ENAMETOOLONG)))
_CANNOT_BE_MADE = re.compile(rf"^\w+: \[Errno (?:{_BAD_PATH})\] [^:]+: ['\"](/.*)['\"]$", re.MULTILINE)
_TOKEN_FIX = (
    "Give every node the head's token, in RAY_AUTH_TOKEN, RAY_AUTH_TOKEN_PATH or ~/.ray/auth_token, and the "
    "same RAY_AUTH_MODE. `ray get-auth-token --generate` makes one."
)
_RULES: tuple[tuple[str, PermanentStartError | None], ...] = (
    # A head that restarted refuses its old clients as if their token were wrong.
    (r"WrongClusterID", None),
    (
        r"Version mismatch|Could not read 'temp_dir' from GCS",
        PermanentStartError(
            "version-mismatch", "Install the head's versions of Ray and Python on this node.", 2
        ),
    ),
    (r"no authentication token was found", PermanentStartError("token-auth", _TOKEN_FIX, 2)),
    (
        r"AuthenticationError|InvalidAuthToken|[Aa]uthentication token",
        PermanentStartError("token-auth", _TOKEN_FIX, 3),
    ),
    (
        r"^PermissionError|Read-only file system|^NotADirectoryError",
        _BAD_TEMP_DIR,
    ),
    (
        r"AF_UNIX path length",
        PermanentStartError(
            "socket-path-too-long", "Give --temp-dir a shorter path, or a short link to it.", 1
        ),
    ),
    (r"^Error: |should only be specified|is a required flag|Valid values look like", _REJECTED),
    (r"Received unexpected config parameter", _REJECTED),
    (
        r"^Cannot run ",
        PermanentStartError("ray-missing", "Check the program's #! line, or install Ray again.", 2),
    ),
    (r"^(ValueError|TypeError|[\w.]*JSONDecodeError)", BAD_OPTION),
)


def start_warnings(output: str) -> list[str]:
    """What a `ray start` that succeeded had to complain about, such as a dashboard that did not."""
    matches = map(_LOG_PREFIX.match, _lines(output))
    return [
        match.string[match.end() :].strip()
        for match in matches
        if match and match["level"] in ("WARNING", "ERROR")
    ]


def start_error(output: str, logs: str = "") -> str:
    """Ray's own words for why `ray start` failed, without stack frames and greetings.

    Fatal lines of Ray's C++ code come first. They may be in the daemons' `logs` alone: of a raylet that
    died, `ray start` says only that it timed out.
    """
    lines: list[str] = []
    in_frames = False
    for line in _lines(output):
        native = _NATIVE_PREFIX.search(line)
        line = _without_prefix(line)
        if _NATIVE_FRAME.search(line) or (native and native["level"] in "DIWC"):
            continue
        if line == _TRACEBACK:
            # Of chained exceptions, the last is the one that ended the program.
            lines, in_frames = [], True
        elif line and not (in_frames and line.startswith(" ")) and not line.startswith(_CHATTER):
            # Ray logs some errors and click repeats them. Its C++ code prints each line twice.
            if not (lines and line == f"Error: {lines[-1]}") and not (native and line in lines):
                lines.append(line)
            in_frames = False
    rest = lines[:_MOST_LINES] if _TRACEBACK in output else lines[-_MOST_LINES:]
    return "\n".join([*_fatal_lines(f"{logs}\n{output}")[:_MOST_LINES], *rest])


def daemon_logs(session_dir: Path | None, since: float) -> str:
    """The ends of the raylet's and the GCS's logs, of those that were written to since then."""
    tails = []
    if session_dir:
        with contextlib.suppress(OSError), in_folder(session_dir / LOGS) as folder:
            for name in sorted(filter(_DAEMON_LOG.fullmatch, os.listdir(folder))):
                with contextlib.suppress(OSError), open(open_regular(name, folder), "rb") as log:
                    if os.fstat(log.fileno()).st_mtime >= since:
                        tails.append(tail_of(log.fileno(), _LOG_TAIL).decode(errors="replace"))
    return "\n".join(tails)


def _lines(text: str) -> list[str]:
    return uncoloured(plain_text(text)).splitlines()


def _fatal_lines(text: str) -> list[str]:
    natives = ((line, _NATIVE_PREFIX.search(line)) for line in _lines(text))
    fatal = (_without_prefix(line).strip() for line, native in natives if native and native["level"] == "C")
    return list(dict.fromkeys(fatal))


def _without_prefix(line: str) -> str:
    return _BLAMES_A_BUG.sub("", _NATIVE_PREFIX.sub("", _LOG_PREFIX.sub("", line))).rstrip()


def classify(error: str, temp_dir: Path) -> PermanentStartError | None:
    """`error` is what `start_error` gives."""
    # Of any other path, such as a file in the session, the same error may pass.
    if any(temp_dir.is_relative_to(path) for path in _CANNOT_BE_MADE.findall(error)):
        return _BAD_TEMP_DIR
    return next((verdict for pattern, verdict in _RULES if re.search(pattern, error, re.MULTILINE)), None)
