"""Keeps up with which nodes have written to a log directory."""

from __future__ import annotations

from collections.abc import Iterable

from raykeeper.archive.records import StreamRecord
from raykeeper.raycompat.logs.labels import nodes_in, tells_of_a_node
from raykeeper.raycompat.logs.layout import is_of_a_process


class NodeList:
    """The nodes that have written to one log directory, and which of them have ended."""

    def __init__(self) -> None:
        self._logs: dict[str, dict[str, str]] = {}
        self._located: set[str] = set()
        self._ended: set[str] = set()
        self._known_since: dict[str, float] = {}  # By node: the latest scan when it was first known.
        self._seen: set[str] = set()  # The nodes whose raylet has been visible.
        self._nodes: list[dict[str, str]] = []

    @property
    def nodes(self) -> list[dict[str, str]]:
        return [{**node, "ended": "yes"} if node["id"] in self._ended else node for node in self._nodes]

    def learn(self, streams: Iterable[StreamRecord]) -> None:
        changed = False
        for stream in streams:
            node = stream.ids.get("node")
            if "worker" in stream.ids:
                # One worker's word is enough to place a node whose raylet log is lost.
                if not node or node in self._located:
                    continue
                self._located.add(node)
            elif not tells_of_a_node(stream.name) or is_of_a_process(stream.name):
                continue
            labels = {**self._logs.get(stream.name, {}), **stream.ids, **stream.labels}
            changed |= self._logs.get(stream.name) != labels
            self._logs[stream.name] = labels
        if changed:
            self._nodes = nodes_in(self._logs.items())

    def see_raylets(self, host: str, pids: Iterable[int], scanned_at: float, *, sees_all: bool) -> None:
        """Take in the directory's raylets as of a scan of processes. `sees_all` if none can be hidden.

        If one of them has been visible, any other from this host would be too.
        """
        visible = set(map(str, pids))
        # A raylet that dies as it starts has not logged its host yet.
        unnamed = host if {node["host"] for node in self._nodes if "host" in node} == {host} else None
        local = [node for node in self._nodes if node.get("host", unnamed) == host and "pid" in node]
        self._ended &= {node["id"] for node in local}
        running = set({node["pid"]: node["id"] for node in local if node["pid"] in visible}.values())
        self._seen |= running
        for node in (node["id"] for node in local):
            # A scan that was made before a node was known may have been made before it started.
            is_scanned = self._known_since.setdefault(node, scanned_at) != scanned_at
            if node in running:
                self._ended.discard(node)
            elif is_scanned and (sees_all or self._seen):
                self._ended.add(node)
