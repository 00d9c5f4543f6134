"""What Ray keeps beside its logs, and has no use for once the session has ended.

Anything that is not listed here may be the user's. Train and Tune run a trial in `artifacts/`, and a job
runs in its unpacked `working_dir`, so a relative path in the user's code leads into the session dir.
Tune writes its files there first, and copies them to its storage path as it goes.
"""

from __future__ import annotations

import re
from collections.abc import Iterable
from datetime import datetime, timezone
from pathlib import Path
from typing import NamedTuple

from raykeeper.raycompat.logs.layout import SPILLED_PREFIX

RUNTIME_ENV_LOG = "runtime_env_agent.log"

_DISCOVERY = r"(?:tmp_)?prom_metrics_service_discovery\.json(?:\.tmp)?"
# The user's own code, unpacked: a `working_dir`, or a folder among the `py_modules`.
_PACKAGE = re.compile(r"runtime_resources/(?:working_dir_files/|py_modules_files/(?=_ray_pkg_))([^/]+)/")
# A job that writes to `../out.pt` or `../../out/` lands beside these.
_RUNTIME_ENVS = (
    rf"(?!{_PACKAGE.pattern})runtime_resources/(?:(?:pip|uv|conda|py_modules_files|java_jars_files)/.+"
    r"|working_dir_files/(?:[^/]+\.lock|(?:_ray_pkg|s3|gs|https?|file|azure|abfss)_[^/]+))"
)
_METRICS = (
    r"metrics/(?:prometheus/prometheus\.yml|grafana/(?:grafana\.ini|provisioning/\w+/default\.yml"
    r"|dashboards/\w+_grafana_dashboard\.json))"
)
_SPILLED_OBJECT = re.compile(r"[0-9a-f]+-multi-\d+")
_IN_SESSION = re.compile(
    rf"{SPILLED_PREFIX}\w*(?:/{_SPILLED_OBJECT.pattern})?|{_METRICS}|{_RUNTIME_ENVS}"
    rf"|{_PACKAGE.pattern}(?:.+/)?__pycache__/[^/]+"
    r"|\w+_port_[0-9a-f]{40,56}(?:\.tmp\S*)?|(?:ports_by_node|node_ip_address)\.json(?:\.lock)?"
    rf"|usage_stats\.json(?:\.tmp)?|{_DISCOVERY}",
    re.DOTALL,
)
_IN_TMPDIR = re.compile(rf"_ray_lockfiles/\w+\.lock|ray/(?:ray_current_cluster|session_latest|{_DISCOVERY})")

_LOG_TIME = re.compile(r"\d{4}-\d\d-\d\d \d\d:\d\d:\d\d,\d{3}")
_CREATED = "-- Successfully created runtime env: "
_NAMES_A_PACKAGE = re.compile(r"/working_dir_files/([^/\"']+)|://(_ray_pkg_\w+)")
_SMALLEST_ZONE_STEP = 900
_ROUNDING = 0.02
_NODE = re.compile(r"(?:Setting node ID.{0,20}?|Raylet of id, )([0-9a-f]{56})")
_FALLBACK = re.compile(r"Starting object store with directory .*, fallback (/.*), and huge page")

_STAGED = re.compile(
    r"(?P<folder>artifacts/[\d_-]{19}/(?P<experiment>.+)/driver_artifacts)/(?P<name>.+)", re.DOTALL
)
_SNAPSHOT = re.compile(r"experiment_state-[\d_-]{19}\.json")
# A snapshot holds a pickle, in hex. This finds one string in it, so that nothing has to be unpickled.
_STORAGE_PATH = re.compile(b"storage_fs_path".hex().encode() + rb"94(?:8c([0-9a-f]{2})|58([0-9a-f]{8}))")


def is_scratch(path: str) -> bool:
    """`path` is relative to a session dir."""
    return _IN_SESSION.fullmatch(path) is not None


def is_scratch_in_tmpdir(path: str) -> bool:
    """`path` is relative to RAY_TMPDIR."""
    return _IN_TMPDIR.fullmatch(path) is not None


def is_spilled_object(name: str) -> bool:
    return _SPILLED_OBJECT.fullmatch(name) is not None


def package_of(path: str) -> str | None:
    """The name of the unpacked package that holds a path of the session dir."""
    return match[1] if (match := _PACKAGE.match(path)) else None


def unpacking_times(lines: Iterable[str], modified: float) -> dict[str, float]:
    """When each package was first ready, from `RUNTIME_ENV_LOG`. What is newer there, the job wrote.

    The log is in Ray's local time, whose zone may not be ours. Its time of modification tells.
    """
    ready: dict[str, str] = {}
    last = ""
    for line in lines:
        if stamp := _LOG_TIME.match(line):
            last = stamp[0]
            for names in _NAMES_A_PACKAGE.findall(line.partition(_CREATED)[2]):
                ready.setdefault("".join(names), last)
    try:
        times = {name: _parse_time(text) for name, text in ready.items()}
        if not times or abs(_parse_time(last).timestamp() - modified) < _SMALLEST_ZONE_STEP / 2:
            return {name: time.timestamp() + _ROUNDING for name, time in times.items()}
        ahead = _as_utc(_parse_time(last)) - modified
    except (ValueError, OverflowError):
        return {}
    zone = round(ahead / _SMALLEST_ZONE_STEP) * _SMALLEST_ZONE_STEP
    if abs(ahead - zone) > _SMALLEST_ZONE_STEP / 10:
        return {}  # Something else has touched the log.
    return {name: _as_utc(time) - zone + _ROUNDING for name, time in times.items()}


def spill_dir_in(raylet_log: str) -> Path | None:
    """The folder that only this node spilled to, from the start of its raylet's log."""
    node, fallback = _NODE.search(raylet_log), _FALLBACK.search(raylet_log)
    if node and fallback and "\0" not in fallback[1]:
        return Path(fallback[1], f"{SPILLED_PREFIX}_{node[1]}")
    return None


def _parse_time(text: str) -> datetime:
    return datetime.fromisoformat(text.replace(",", "."))


def _as_utc(time: datetime) -> float:
    return time.replace(tzinfo=timezone.utc).timestamp()


class StagedTuneFile(NamedTuple):
    """Where a file that Tune staged belongs, and where Tune copies it."""

    folder: str  # Of its experiment, relative to the session dir. It holds the snapshots.
    copy: str  # Relative to the experiment's storage path.


def staged(path: str) -> StagedTuneFile | None:
    """`path` is relative to a session dir."""
    match = _STAGED.fullmatch(path)
    return StagedTuneFile(match["folder"], f"{match['experiment']}/{match['name']}") if match else None


def is_snapshot(name: str) -> bool:
    return _SNAPSHOT.fullmatch(name) is not None


def storage_path_in(snapshot: bytes) -> str | None:
    """From the start of a snapshot. None if it names none, or names a bucket."""
    if match := _STORAGE_PATH.search(snapshot):
        length = int.from_bytes(bytes.fromhex((match[1] or match[2]).decode()), "little")
        digits = snapshot[match.end() : match.end() + 2 * length]
        if re.fullmatch(rb"2f(?:(?!00)[0-9a-f]{2})*", digits):
            return bytes.fromhex(digits.decode()).decode(errors="replace")
    return None
