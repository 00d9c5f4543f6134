"""Switches on Ray's export files, which hold every task. Polling cannot see past 10,000."""

from __future__ import annotations

import json
from collections.abc import Mapping
from pathlib import Path

from raykeeper.raycompat.install import ray_version
from raykeeper.raycompat.options import StartOptions

EXPORTS_SINCE = (2, 42)
_OPTION = "--system-config"
# With the aggregator on as well, export files come out empty, and that could break the user's pipeline.
_THEIRS = ("enable_export_api_write", "enable_ray_event", "ray_event_to_aggregator", "events_export_addr")


def with_exports(options: StartOptions, environ: Mapping[str, str], ray: Path) -> StartOptions | None:
    """A head's options with export files on. None if the user has had a say in that, or Ray has none.

    It takes the system config: a variable would not reach drivers that are started from another shell.
    """
    try:
        config = json.loads(options.given().get(_OPTION, "{}"))
    except ValueError:
        return None  # Ray says what is wrong with it.
    if not isinstance(config, dict):
        return None
    names = [*config, *(name for name in environ if name.startswith("RAY_"))]
    if any(setting in name.lower() for name in names for setting in _THEIRS):
        return None
    if (ray_version(ray) or ()) < EXPORTS_SINCE:
        return None
    # The last one wins.
    return StartOptions((*options.words, f"{_OPTION}={json.dumps({**config, _THEIRS[0]: True})}"))
