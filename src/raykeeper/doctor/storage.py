"""Whether the archive takes writes. Unlike a collector, this does not begin an archive where none is."""

from __future__ import annotations

import re
import tempfile
from collections.abc import Mapping
from dataclasses import dataclass
from pathlib import Path

from raykeeper.archive.keys import PROBES, new_id
from raykeeper.archive.location import holds_archive, open_store
from raykeeper.archive.permissions import explain_denial
from raykeeper.archive.store import Store
from raykeeper.doctor.model import Check, failure, passed, size, unknown, warning
from raykeeper.doctor.temp_dir import gather_disk, nearest_existing
from raykeeper.errors import RaykeeperError

ARCHIVE = "archive"
_LITTLE = 100 * 10**6
# By a URL's first letter. Without one of these, the client asks the cloud's metadata service for keys.
_CREDENTIALS = {
    "s": re.compile(r"AWS_ACCESS_KEY_ID"),
    "g": re.compile(r"GOOGLE_(SERVICE_ACCOUNT\w*|APPLICATION_CREDENTIALS)"),
    "a": re.compile(r"AZURE_\w*(_KEY|_SECRET|_TOKEN)"),
}


@dataclass(frozen=True)
class Trial:
    location: str
    error: str | None = None
    was_tried: bool = True
    exists: bool = False
    free: int | None = None


def gather_trial(location: str | None, environ: Mapping[str, str]) -> Trial:
    try:
        store = open_store(location)
        if store.is_remote:
            wanted = _CREDENTIALS[store.location[0]]
            if not any(wanted.fullmatch(name) and value for name, value in environ.items()):
                return Trial(store.location, was_tried=False)
        return _try_bucket(store) if store.is_remote else _try_directory(store)
    except RaykeeperError as error:
        return Trial("", str(error))


def _try_bucket(store: Store) -> Trial:
    exists = holds_archive(store)
    probe = f"{PROBES}/{new_id()}"
    store.put(probe, b"")
    store.delete([probe])
    store.entries(PROBES)
    return Trial(store.location, exists=exists)


def _try_directory(store: Store) -> Trial:
    path, exists = Path(store.location), holds_archive(store)
    try:
        with tempfile.TemporaryFile(dir=nearest_existing(path), prefix=".", buffering=0) as probe:
            probe.write(b"\n")
    except PermissionError:
        return Trial(store.location, explain_denial("write to", path))
    except OSError as error:
        return Trial(store.location, f"Cannot write to the archive {path}: {error.strerror}.")
    return Trial(store.location, exists=exists, free=gather_disk(path).free)


def check_archive(trial: Trial) -> Check:
    elsewhere = "name another archive with `--archive` or `RAYKEEPER_ARCHIVE`."
    if trial.error:
        # The store's own messages say what happened, and then what to do.
        what, _, remedy = trial.error.partition(". ")
        return failure(ARCHIVE, f"{what.rstrip('.')}.", remedy or f"Mend that, or {elsewhere}")
    if not trial.was_tried:
        return unknown(
            ARCHIVE,
            f"{trial.location} was not tried: the environment has no keys for it, and doctor does not ask "
            "the cloud for any.",
            "Set its keys, or rely on this machine's role: `start` and `collect` try that when they begin.",
        )
    if trial.free is not None and trial.free < _LITTLE:
        summary = f"The archive {trial.location} has only {size(trial.free)} free."
        return warning(ARCHIVE, summary, f"Free some space, or {elsewhere}")
    state = "is writable" if trial.exists else "can be made"
    return passed(ARCHIVE, f"The archive {trial.location} {state}.")


def examine(location: str | None, environ: Mapping[str, str]) -> list[Check]:
    return [check_archive(gather_trial(location, environ))]
