"""What a bundle says of itself. Fields may be added, with defaults; readers ignore unknown ones."""

from __future__ import annotations

from pathlib import Path
from typing import Literal, TypeVar

import msgspec
from msgspec import Struct

from raykeeper.archive.records import GapRecord, SiteSummary, StreamRecord
from raykeeper.archive.segment import is_too_dense
from raykeeper.errors import RaykeeperError

_Record = TypeVar("_Record")

FORMAT = 1
ROOT = "raykeeper-bundle"
SUMMARY, MANIFEST, DOCTOR, WHY = "summary.txt", "bundle.json", "doctor.json", "why.json"
STACKS = "stacks.txt"
RAY, HOST, KUBERNETES = "ray", "host", "kubernetes"
# In each pod's folder.
POD, DESCRIPTION = "pod.json", "describe.txt"
# Beside each logs/ folder.
LABEL, RECORDS = "raykeeper-bundle.json", "records"
_MOST_JSON = 256 << 20
_TAKEN_AS_STORED = 400_000  # Its compressed size is not known here. This allows about 200,000 files.

# Something could not be read; only part of it was kept; it is kept out of every bundle.
Reason = Literal["failed", "cut", "withheld"]


class BundleLimits(Struct, frozen=True):
    """How long a bundle may take, and how large it may be. Sizes are bytes, before compression."""

    seconds: float
    size: int
    file_size: int


class Omission(Struct, frozen=True, order=True):
    """Something that a bundle lacks, and why."""

    reason: Reason
    subject: str
    detail: str


class BundleSubject(Struct, frozen=True):
    """What the bundle was asked about: a run, or something in it."""

    run: str
    id: str | None = None


class BundleManifest(Struct, frozen=True, kw_only=True):
    """What a bundle holds and lacks, and where that came from."""

    format: int
    id: str
    time: float
    raykeeper_version: str
    limits: BundleLimits
    sources: list[str]
    versions: list[str] = []
    subject: BundleSubject | None = None
    files: int = 0
    size: int = 0
    redactions: dict[str, int] = {}
    omissions: list[Omission] = []


class BundledFile(Struct, frozen=True):
    """A file of the bundle, relative to its label, and what the archive is to know of it."""

    file: str
    stream: StreamRecord


class DirectoryLabel(Struct, frozen=True, kw_only=True):
    """All that the archive knows of a log directory apart from its bytes."""

    format: int
    bundle: str
    cluster: str
    run: str
    summary: SiteSummary
    parts: list[BundledFile]
    gaps: list[GapRecord]


class _Versioned(Struct):
    format: int


def load(path: Path, kind: type[_Record]) -> _Record:
    with path.open("rb") as file:
        data = file.read(min(path.stat().st_size, _MOST_JSON))
    if is_too_dense(data, _TAKEN_AS_STORED):
        raise RaykeeperError(f"The bundle's {path.name} holds impossibly many values. Ask for a new copy.")
    try:
        if (version := msgspec.json.decode(data, type=_Versioned).format) != FORMAT:
            raise RaykeeperError(
                f"The bundle is in format {version}, and this raykeeper knows only format {FORMAT}. "
                "Upgrade raykeeper."
            )
        return msgspec.json.decode(data, type=kind)
    except (msgspec.MsgspecError, UnicodeDecodeError, RecursionError) as error:
        raise RaykeeperError(f"The bundle's {path.name} is damaged: {error}. Ask for a new copy.") from None
