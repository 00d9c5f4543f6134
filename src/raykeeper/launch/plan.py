"""Everything about a run that can be settled, or refused, before any process starts."""

from __future__ import annotations

import os
import sys
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path

from raykeeper.archive.keys import check_cluster_name, cluster_name_from
from raykeeper.archive.location import open_store
from raykeeper.errors import RaykeeperError
from raykeeper.launch.command import Command, find_command, name_for_cluster
from raykeeper.raycompat.export_switch import with_exports
from raykeeper.raycompat.install import find_ray
from raykeeper.raycompat.options import StartOptions, private_head_options


@dataclass(frozen=True)
class Plan:
    command: Command
    ray: Path
    ray_options: StartOptions
    cluster: str
    archive: str | None
    flush_interval: float | None
    temp_parent: str | None
    own_exports: bool = False  # We have switched on Ray's export files.


def make_plan(
    argv: Sequence[str],
    ray_words: Sequence[str],
    *,
    cluster: str | None,
    archive: str | None,
    flush_interval: float | None,
    temp_parent: str | None,
) -> Plan:
    if sys.platform != "linux":
        raise RaykeeperError("`run` needs Linux. Reading an archive works on any system.")
    ray_options = private_head_options(ray_words)
    open_store(archive)  # Refuses a bad URL.
    if cluster is None:
        cluster = cluster_name_from(name_for_cluster(argv))
    check_cluster_name(cluster)
    command = find_command(argv)
    ray = find_ray(command.program)
    exporting = with_exports(ray_options, os.environ, ray)
    return Plan(
        command, ray, exporting or ray_options, cluster, archive, flush_interval, temp_parent, bool(exporting)
    )
