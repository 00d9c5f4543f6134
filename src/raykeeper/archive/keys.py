"""Where each object lives in an archive."""

from __future__ import annotations

import math
import os
import re
import time
import unicodedata
from typing import NamedTuple

from raykeeper.errors import UsageError

FORMAT = 1
MARKER = "raykeeper.json"
CATALOG = "catalog"
RUNS = "runs"
PROBES = "probes"
TOMBSTONE = "pruned"
DELETED_JOB = "deleted-job."
_COMPACTOR, _SUCCESSOR = "_c", "_s"

_NAME = re.compile(r"[A-Za-z0-9][A-Za-z0-9_.-]{0,99}")
_EXPIRY = re.compile(r"(\w+)/expired-before\.(\w+)")
_REVISION = re.compile(r"\.[0-9a-f]{21}_(\d{1,12})\.zst\Z")
_SEGMENT = re.compile(r"(\w+)/(\w+)/(\d{10})-(\d{10})(?:\.(\w+))?\.zst")


class RunKey(NamedTuple):
    """The cluster and the name of a run, from which the keys of its objects follow."""

    cluster: str
    run: str

    @property
    def segments(self) -> str:
        return f"{RUNS}/{self.cluster}/{self.run}"

    @property
    def catalog(self) -> str:
        return f"{CATALOG}/{self.cluster}/{self.run}"

    @property
    def stack_request(self) -> str:
        return f"{self.catalog}/stacks-wanted"

    def causes(self, name: str) -> str:
        return f"{self.catalog}/causes.{name}"

    def deleted_job(self, name: str) -> str:
        return f"{self.catalog}/{DELETED_JOB}{name}"

    @property
    def removed_jobs(self) -> str:
        return f"{self.catalog}/removed-jobs"

    @property
    def tombstone(self) -> str:
        return f"{self.catalog}/{TOMBSTONE}"


class SegmentKey(NamedTuple):
    """The parts of a segment's key. It holds the flushes `first` to `last` of one writer, counted from 1."""

    run: RunKey
    site: str
    writer: str
    first: int
    last: int
    revision: str = ""  # Of a segment from which something was erased. It replaces those that sort before it.

    def __str__(self) -> str:
        name = f"{self.first:010d}-{self.last:010d}{self.revision and '.'}{self.revision}.zst"
        return f"{self.run.segments}/{self.site}/{self.writer}/{name}"

    def includes(self, other: SegmentKey) -> bool:
        return self.writer == other.writer and self.first <= other.first and other.last <= self.last


def parse_segment_key(run: RunKey, key: str) -> SegmentKey | None:
    match = _SEGMENT.fullmatch(key, len(run.segments) + 1)
    return (
        SegmentKey(run, match[1], match[2], int(match[3]), int(match[4]), match[5] or "") if match else None
    )


def expiry_key(run: RunKey, site: str, first_kept: str) -> str:
    """It says that the writers which sort before `first_kept` have expired."""
    return f"{run.segments}/{site}/expired-before.{first_kept}"


def parse_expiry_key(run: RunKey, key: str) -> tuple[str, str] | None:
    """Its site, and the first writer that is kept."""
    match = _EXPIRY.fullmatch(key, len(run.segments) + 1)
    return (match[1], match[2]) if match else None


def summary_key(run: RunKey, site: str, writer: str, revision: int) -> str:
    return f"{run.catalog}/{site}.{writer}.{revision:010d}.zst"


def gathered_summaries_key(run: RunKey) -> str:
    """It sorts after every site, so a listing that misses the summaries that it replaces still meets it."""
    return f"{run.catalog}/summaries.{new_id()}.zst"


def new_revision(after: str, stored_at: float) -> str:
    """It says when the original was stored, which is when it is to expire."""
    return f"{new_id(after)}_{max(0, math.ceil(stored_at))}"


def first_stored_at(key: str, modified: float) -> float:
    """Of an object that may be a revision."""
    revision = _REVISION.search(key)
    return float(revision[1]) if revision else modified


def revised_summary_key(key: str, stored_at: float) -> str:
    """For an object that replaces this one. No writer would give its own summary that name."""
    return f"{key.rsplit('.', 2)[0]}.{new_revision('', stored_at)}.zst"


def writer_of_summary(key: str) -> str | None:
    """None for an object that gathers the summaries of many."""
    parts = key.rpartition("/")[2].split(".")
    return parts[1] if len(parts) == 4 else None


def new_id(after: str = "") -> str:
    """Unique without coordination, and sorted by time. It sorts after `after` even if a clock is wrong."""
    earliest = round(time_of_id(after) * 1000) + 1
    return f"{max(earliest, time.time_ns() // 1_000_000):011x}{os.urandom(5).hex()}"


def just_after(id: str) -> str:
    """It sorts before any writer that begins later."""
    return f"{round(time_of_id(id) * 1000) + 1:011x}"


def time_of_id(id: str) -> float:
    """When it was made, or 0 if it does not say."""
    return int(id[:11], 16) / 1000 if re.match("[0-9a-e][0-9a-f]{10}", id) else 0.0


def new_compactor(after: str) -> str:
    """It sorts last, so a listing that misses its sources still meets it."""
    return new_id(after) + _COMPACTOR


def is_compactor(writer: str) -> bool:
    return writer.endswith(_COMPACTOR)


def new_successor(after: str) -> str:
    """A writer whose first segment describes every file that is still followed."""
    return new_id(after) + _SUCCESSOR


def is_successor(writer: str) -> bool:
    return writer.endswith(_SUCCESSOR)


def is_valid_name(name: str) -> bool:
    return _NAME.fullmatch(name) is not None


def check_cluster_name(name: str) -> str:
    if not is_valid_name(name):
        raise UsageError(
            f"{name!r} cannot name a cluster. Use up to 100 letters, digits, dots, dashes and underscores, "
            f"starting with a letter or digit, such as {cluster_name_from(name)!r}."
        )
    return name


def cluster_name_from(text: str) -> str:
    unaccented = "".join(c for c in unicodedata.normalize("NFKD", text) if not unicodedata.combining(c))
    return re.sub(r"[^A-Za-z0-9_.-]+", "-", unaccented).strip("_.-")[:100] or "default"
