"""Puts a session's logs in the archive before the session is removed."""

from __future__ import annotations

import os
from dataclasses import dataclass
from pathlib import Path

from raykeeper.archive.catalog import is_pruned
from raykeeper.archive.keys import RUNS, RunKey, is_valid_name
from raykeeper.archive.location import check_writable, open_store
from raykeeper.archive.store import Store
from raykeeper.collect.importing import import_log_dir
from raykeeper.doctor.leftovers.records import Directory
from raykeeper.errors import RaykeeperError, StoreError
from raykeeper.raycompat.layout import LOGS


@dataclass(frozen=True)
class Saved:
    archive: str
    cluster: str
    run: str


class Saver:
    """Logs go where their `raykeeper run` was putting them, and otherwise to `archive`.

    A user chooses what their owner record says. `trust_urls` is false where the credentials are not theirs.
    """

    def __init__(self, archive: str | None, cluster: str | None, *, trust_urls: bool = True) -> None:
        self._archive = open_store(archive) if archive else None
        self._cluster = cluster
        self._trust_urls = trust_urls
        self._tried: dict[str, StoreError | None] = {}

    def save(self, session: Path, directory: Directory) -> Saved | None:
        """None if there is nothing to save. Raises unless all of it is in the archive."""
        if not os.path.lexists(session / LOGS) or not os.listdir(session / LOGS):
            return None
        owner = directory.owner
        recorded = owner.archive if owner and (self._trust_urls or os.path.isabs(owner.archive)) else ""
        try:
            store = self._usable(
                open_store(recorded) if recorded else self._archive or open_store(), directory
            )
        except RaykeeperError:
            if not (recorded and self._archive):
                raise
            store = self._usable(self._archive, directory)
        named = owner.cluster if owner and is_valid_name(owner.cluster) else None
        cluster = named or _cluster_with(session.name, store) or self._cluster or "default"
        if is_pruned(store, RunKey(cluster, session.name)):
            return None
        done = import_log_dir(store, cluster, session / LOGS)
        for gap in done.gaps:
            is_skipped = gap.reason == "skipped" and not _holds_no_data(session / LOGS / gap.path)
            if is_skipped or gap.reason == "unreadable":
                raise RaykeeperError(f"{gap.path} was left out. {gap.detail}")
        return Saved(store.location, cluster, done.run)

    def _usable(self, store: Store, directory: Directory) -> Store:
        if not store.is_remote and Path(os.path.realpath(store.location)).is_relative_to(
            directory.place.path
        ):
            raise RaykeeperError(f"The archive {store.location} is inside it. Name another with --archive.")
        # Each archive is tried once, since one that is down is slow to say so.
        if store.location not in self._tried:
            self._tried[store.location] = None
            try:
                check_writable(store)
            except StoreError as error:
                self._tried[store.location] = error
        if failure := self._tried[store.location]:
            raise failure
        return store


def _holds_no_data(path: Path) -> bool:
    return path.is_symlink() or path.is_fifo() or path.is_socket()


def _cluster_with(run: str, store: Store) -> str | None:
    """A collector may have filed the run already. Under another name it would be stored twice."""
    return next((name for name in store.folders(RUNS) if store.folders(RunKey(name, run).segments)), None)
