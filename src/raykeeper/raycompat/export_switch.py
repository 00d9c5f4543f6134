"""Switches on Ray's export files, which hold every task. Polling cannot see past 10,000.

They also hold `env_vars` in clear, so they go on node by node, where the shim has closed their folder.
The head's system config would reach more drivers, but also the nodes on which nothing of ours runs.
"""

from __future__ import annotations

import contextlib
import json
from collections.abc import Callable, Iterable, Mapping
from pathlib import Path

from raykeeper.raycompat.api.gcs import Gcs, GcsError
from raykeeper.raycompat.logs.layout import LOGS
from raykeeper.raycompat.process.environment import path_with_shim
from raykeeper.raycompat.process.install import ray_version
from raykeeper.raycompat.process.options import StartOptions
from raykeeper.raycompat.state.export_files import EXPORTS_DIR, EXPORTS_LABEL, OWN_EXPORTS_MARKER

EXPORTS_SINCE = (2, 42)
_ORDER = "RAYKEEPER_EXPORT_ORDER"
_VARIABLE = "RAY_enable_export_api_write_config"
# Ray passes over the last name. It tells our setting from the user's, where it has been inherited.
_VALUE = "EXPORT_TASK,EXPORT_ACTOR,EXPORT_NODE,EXPORT_DRIVER_JOB,RAYKEEPER"
# With the aggregator on as well, export files come out empty, and that could break the user's pipeline.
_THEIRS = ("enable_export_api_write", "enable_ray_event", "ray_event_to_aggregator", "events_export_addr")
_HEAD_PATIENCE = 5.0


def start_environment(options: StartOptions, environ: Mapping[str, str], ray: Path) -> dict[str, str]:
    """The environment for a `ray start` that is about to run."""
    return {**_without_ours(environ), **switch_variables(options, environ, lambda: ray_version(ray))}


def switch_variables(
    options: StartOptions, environ: Mapping[str, str], version: Callable[[], tuple[int, ...] | None]
) -> dict[str, str]:
    """Those that switch the files on for a node. None if the user has had a say, here or on its head."""
    given = options.given()
    if (
        _has_a_say(name for name in _without_ours(environ) if name.startswith("RAY_"))
        or not _leaves_them_to_us(given.get("--system-config", "{}"))
        or (version() or ()) < EXPORTS_SINCE
        or (given.get("--address") and not _head_allows(given["--address"], environ))
    ):
        return {}
    variables = {"PYTHONPATH": path_with_shim(environ), _ORDER: _order(switch_on=True)}
    with contextlib.suppress(ValueError, TypeError):  # Ray says what is wrong with the user's labels.
        labels = json.loads(environ.get("RAY_OVERRIDE_LABELS", "{}"))
        variables["RAY_OVERRIDE_LABELS"] = json.dumps({**labels, EXPORTS_LABEL: "on"})
    return variables


def driver_variables(session_dir: Path) -> dict[str, str]:
    """What makes a driver write export files too, if its node's are ours. It must have the shim loaded."""
    is_ours = (session_dir / LOGS / OWN_EXPORTS_MARKER).exists()
    return {_VARIABLE: _VALUE, _ORDER: _order(switch_on=False)} if is_ours else {}


def _order(*, switch_on: bool) -> str:
    """Without `switch_on`, the shim only closes the folder of a node that has inherited the switch."""
    order = {"folder": EXPORTS_DIR, "marker": OWN_EXPORTS_MARKER, "variable": _VARIABLE, "value": _VALUE}
    return json.dumps({**order, "switch_on": switch_on})


def _without_ours(environ: Mapping[str, str]) -> dict[str, str]:
    return {name: value for name, value in environ.items() if (name, value) != (_VARIABLE, _VALUE)}


def _has_a_say(names: Iterable[str]) -> bool:
    return any(setting in name.lower() for name in names for setting in _THEIRS)


def _leaves_them_to_us(system_config: str) -> bool:
    try:
        config = json.loads(system_config)
    except ValueError:
        return False  # Ray says what is wrong with it.
    return isinstance(config, dict) and not _has_a_say(config)


def _head_allows(address: str, environ: Mapping[str, str]) -> bool:
    """False too if it cannot be asked, as with `--address=auto`."""
    if ":" not in address or "://" in address:
        return False
    with contextlib.suppress(GcsError), contextlib.closing(Gcs(address, environ, _HEAD_PATIENCE)) as gcs:
        return _leaves_them_to_us(gcs.system_config() or "{}")
    return False
