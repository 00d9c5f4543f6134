"""The flight recorder and watchman for Ray clusters. See docs/python.md."""

from __future__ import annotations

import importlib
from typing import TYPE_CHECKING

from raykeeper.version import VERSION as __version__

if TYPE_CHECKING:
    from raykeeper.diagnose.model import Finding, Quote, Verdict
    from raykeeper.diagnose.why import why, why_text
    from raykeeper.errors import DamageError, RaykeeperError, RefError, StoreError
    from raykeeper.history.archive import Archive, open_archive
    from raykeeper.history.exporting import Exported, export
    from raykeeper.history.following import follow
    from raykeeper.history.logfile import LogFile
    from raykeeper.history.model import Gap, Node, Run
    from raykeeper.history.search.query import FileCount, Hit, Query
    from raykeeper.history.search.searching import Search, search
    from raykeeper.history.selection import Selection
    from raykeeper.history.state import Page, RunState, TaskLog
    from raykeeper.history.verifying import Damage, Verified, verify
    from raykeeper.launch.private import PrivateCluster, private_cluster

__all__ = [
    "Archive",
    "Damage",
    "DamageError",
    "Exported",
    "FileCount",
    "Finding",
    "Gap",
    "Hit",
    "LogFile",
    "Node",
    "Page",
    "PrivateCluster",
    "Query",
    "Quote",
    "RaykeeperError",
    "RefError",
    "Run",
    "RunState",
    "Search",
    "Selection",
    "StoreError",
    "TaskLog",
    "Verdict",
    "Verified",
    "__version__",
    "export",
    "follow",
    "open_archive",
    "private_cluster",
    "search",
    "verify",
    "why",
    "why_text",
]

# Imported on first use, so that the command line starts quickly.
_MODULES = {
    "diagnose.model": ("Finding", "Quote", "Verdict"),
    "diagnose.why": ("why", "why_text"),
    "errors": ("DamageError", "RaykeeperError", "RefError", "StoreError"),
    "history.archive": ("Archive", "open_archive"),
    "history.exporting": ("Exported", "export"),
    "history.following": ("follow",),
    "history.logfile": ("LogFile",),
    "history.model": ("Gap", "Node", "Run"),
    "history.search.query": ("FileCount", "Hit", "Query"),
    "history.search.searching": ("Search", "search"),
    "history.selection": ("Selection",),
    "history.state": ("Page", "RunState", "TaskLog"),
    "history.verifying": ("Damage", "Verified", "verify"),
    "launch.private": ("PrivateCluster", "private_cluster"),
}


def __getattr__(name: str) -> object:
    for module, names in _MODULES.items():
        if name in names:
            return getattr(importlib.import_module(f"raykeeper.{module}"), name)
    raise AttributeError(f"module 'raykeeper' has no attribute {name!r}")
