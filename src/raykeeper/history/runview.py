"""One run: its summaries at once, and its log directories only as they are needed."""

from __future__ import annotations

import time
from collections.abc import Sequence

from raykeeper.archive.catalog import read_summaries
from raykeeper.archive.keys import RunKey
from raykeeper.archive.store import Entry, Store, fetch_each
from raykeeper.history.logdir import LogDirectory
from raykeeper.history.model import Node, Run
from raykeeper.history.overview import Place, describe_nodes, describe_run, group_places


class RunView:
    def __init__(self, store: Store, key: RunKey, listed: Sequence[Entry] | None = None) -> None:
        self.key = key
        self.places = group_places(read_summaries(store, key, listed))
        self._store = store
        self._opened: dict[frozenset[str], LogDirectory] = {}

    def describe(self) -> Run:
        return describe_run(self.key, self.places, time.time())

    def nodes(self, places: Sequence[Place]) -> list[Node]:
        now = time.time()
        return [node for place in places for node in describe_nodes(self.key, place, now)]

    def open(self, places: Sequence[Place]) -> list[LogDirectory]:
        fresh = [place for place in places if place.sites not in self._opened]
        for directory in fetch_each(self._store, lambda p: LogDirectory(self._store, self.key, p), fresh):
            self._opened[directory.place.sites] = directory
        return [self._opened[place.sites] for place in places]

    def opened(self, places: Sequence[Place]) -> list[LogDirectory]:
        return [self._opened[place.sites] for place in places if place.sites in self._opened]

    def refresh(self, *, summaries: bool = True) -> None:
        if summaries:
            self.places = group_places(read_summaries(self._store, self.key)) or self.places
        opened = [place for place in self.places if place.sites in self._opened]
        fetch_each(self._store, lambda place: self._opened[place.sites].refresh(place), opened)
