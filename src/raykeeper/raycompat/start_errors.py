"""Which failures of `ray start` retrying cannot cure."""

from __future__ import annotations

import re
from typing import NamedTuple


class Incurable(NamedTuple):
    cause: str
    fix: str
    sightings: int  # How many times in a row it must be seen to be believed.


BAD_OPTION = Incurable("bad-option", "Correct the option. `ray start --help` lists them.", 2)
_REJECTED = BAD_OPTION._replace(sightings=1)
_TOKEN_FIX = (
    "Give every node the head's token, in RAY_AUTH_TOKEN, RAY_AUTH_TOKEN_PATH or ~/.ray/auth_token, and the "
    "same RAY_AUTH_MODE. `ray get-auth-token --generate` makes one."
)
_RULES: tuple[tuple[str, Incurable | None], ...] = (
    # A head that restarted refuses its old clients as if their token were wrong.
    (r"WrongClusterID", None),
    (
        r"Version mismatch|Could not read 'temp_dir' from GCS",
        Incurable("version-mismatch", "Install the head's versions of Ray and Python on this node.", 2),
    ),
    (r"no authentication token was found", Incurable("token-auth", _TOKEN_FIX, 2)),
    (r"AuthenticationError|InvalidAuthToken|[Aa]uthentication token", Incurable("token-auth", _TOKEN_FIX, 3)),
    (
        r"^PermissionError|Read-only file system|^NotADirectoryError",
        Incurable("tmp-permission", "Give --temp-dir a directory that this user can write to.", 2),
    ),
    (
        r"AF_UNIX path length",
        Incurable("socket-path-too-long", "Give --temp-dir a shorter path, or a short link to it.", 1),
    ),
    (r"^Error: |should only be specified|is a required flag|Valid values look like", _REJECTED),
    (r"^Cannot run ", Incurable("ray-missing", "Check the program's #! line, or install Ray again.", 2)),
    (r"^(ValueError|TypeError|[\w.]*JSONDecodeError)", BAD_OPTION),
)


def classify(error: str) -> Incurable | None:
    """`error` is what `lifecycle.start_error` gives."""
    return next((verdict for pattern, verdict in _RULES if re.search(pattern, error, re.MULTILINE)), None)
