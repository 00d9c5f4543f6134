"""What kind of file system a path is on."""

from __future__ import annotations

import os
import re
from pathlib import Path

_NETWORKED = re.compile(
    r"nfs\d?|lustre|gpfs|mmfs|beegfs|panfs|cifs|smb3|ceph|afs|wekafs|dvs|9p"
    r"|fuse\.(glusterfs|sshfs|ceph-fuse|s3fs|gcsfuse|juicefs|daos|quobyte)"
)


def type_among(mounts: str, path: Path) -> str | None:
    """From the text of /proc/self/mountinfo: the deepest mount, and the last of those."""
    found = None
    for line in mounts.splitlines():
        mount, _, source = (part.split() for part in line.partition(" - "))
        if len(mount) > 4 and source:
            point = re.sub(r"\\([0-7]{3})", lambda escape: chr(int(escape[1], 8)), mount[4])
            if path.is_relative_to(point) and (found is None or not _is_above(point, found[0])):
                found = point, source[0]
    return found[1] if found else None


def _is_above(point: str, other: str) -> bool:
    return point != other and Path(other).is_relative_to(point)


def mount_table() -> str:
    """Anyone's mount may have a name that is not UTF-8."""
    return os.fsdecode(Path("/proc/self/mountinfo").read_bytes())


def filesystem_type(path: str | Path) -> str | None:
    """The path need not exist yet."""
    try:
        mounts = mount_table()
    except OSError:
        return None
    return type_among(mounts, Path(os.path.realpath(path)))


def is_networked(path: str | Path) -> bool:
    return bool(_NETWORKED.fullmatch(filesystem_type(path) or ""))
