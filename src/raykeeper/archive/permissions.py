"""Says why a path is off limits, and how to change that."""

from __future__ import annotations

import os
import shlex
import stat
from pathlib import Path


def user_name(uid: int) -> str:
    try:
        import pwd

        return f"{pwd.getpwuid(uid).pw_name} (uid {uid})"
    except (ImportError, KeyError):
        return f"uid {uid}"


def explain_denial(action: str, path: Path, option: str | None = "--archive") -> str:
    """Blame the deepest part of the path that we can see: whatever is below it is hidden or unmade."""
    blocker = next(part for part in (path, *path.parents) if os.path.exists(part))
    status = blocker.stat()
    me = os.geteuid()
    quoted = shlex.quote(str(blocker))
    if status.st_uid == me:
        fix = f"Run `chmod u+rwX {quoted}`"
    else:
        rights = "rX" if action == "read" else "rwX"
        fix = f"Ask its owner to run `setfacl -R -m u:{me}:{rights} {quoted}`, or run raykeeper as that owner"
    elsewhere = f" Or choose another place with {option}." if option else ""
    return (
        f"User {user_name(me)} may not {action} {path}: {blocker} belongs to {user_name(status.st_uid)} "
        f"and has mode {stat.S_IMODE(status.st_mode):04o} ({stat.filemode(status.st_mode)}). "
        f"{fix}.{elsewhere}"
    )
