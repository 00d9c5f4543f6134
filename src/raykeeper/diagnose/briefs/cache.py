"""Keeps the causes of runs, so that a list need not work them out again.

An entry is named by a digest of the rules and of what the run held, so none can be out of date.
Whoever finishes writing a run leaves one in the archive. Readers keep theirs in the user's cache.
"""

from __future__ import annotations

import contextlib
import functools
import hashlib
import os
import shutil
import time
from collections.abc import Sequence
from pathlib import Path

import msgspec

from raykeeper import json_codec
from raykeeper.diagnose.briefs.model import BriefCause, Causes
from raykeeper.errors import MissingObjectError
from raykeeper.history.jobs import SettledJob
from raykeeper.history.runview import RunView
from raykeeper.host.files import write_atomically

_RULES = ("diagnose", "history", "raycompat", "redact")
_SETTLING = 120.0  # In a live run, evidence of a failure may still arrive for this long.
_KEPT = 30 * 86400
_CAUSES = msgspec.json.Decoder(dict[str, BriefCause])


def name_for(view: RunView, jobs: Sequence[SettledJob], now: float) -> str:
    """Of a live run only the jobs count, or each new line of output would make another entry."""
    ended = [job for job in jobs if job.end.outcome not in ("running", "succeeded")]
    basis: list[object] = [_rules(), sorted((job.name, job.end.outcome) for job in ended)]
    states = [place.state(now) for place in view.places]
    is_settling = any(now - (job.row["end_time"] or 0) / 1000 < _SETTLING for job in ended)
    if "live" not in states or is_settling:
        basis += [states, [sorted(place.promised.items()) for place in view.places]]
    else:
        basis += [view.key, [job.row["end_time"] for job in ended]]
    return hashlib.sha256(ascii(basis).encode()).hexdigest()[:32]


def recall(view: RunView, name: str) -> Causes | None:
    with contextlib.suppress(OSError, ValueError, msgspec.DecodeError):
        return _CAUSES.decode((_folder() / name).read_bytes())
    with contextlib.suppress(MissingObjectError, ValueError, msgspec.DecodeError):
        return _CAUSES.decode(view.store.get(view.key.causes(name)))
    return None


def keep_here(name: str, causes: Causes) -> None:
    with contextlib.suppress(OSError):  # A home may be read-only.
        _make_folder()
        write_atomically(_folder() / name, json_codec.encode_lossy(causes))


def forget_all_here() -> None:
    shutil.rmtree(_folder().parent, ignore_errors=True)


def keep_in_archive(view: RunView, name: str, causes: Causes) -> None:
    view.store.put(view.key.causes(name), json_codec.encode_lossy(causes))


@functools.cache
def _rules() -> str:
    digest, package = hashlib.sha256(), Path(__file__).parents[2]
    for path in sorted(path for name in _RULES for path in (package / name).rglob("*.py")):
        digest.update(path.read_bytes())
    return digest.hexdigest()[:16]


def _folder() -> Path:
    home = os.environ.get("XDG_CACHE_HOME") or os.path.expanduser("~/.cache")
    return Path(home, "raykeeper", "causes", _rules())


def _make_folder() -> None:
    """A new one is the sign of an upgrade, and so the time to remove those of rules no longer in use."""
    if not (folder := _folder()).is_dir():
        folder.mkdir(0o700, parents=True, exist_ok=True)
        for other in folder.parent.iterdir():
            if time.time() - other.stat().st_mtime > _KEPT:
                shutil.rmtree(other, ignore_errors=True)
