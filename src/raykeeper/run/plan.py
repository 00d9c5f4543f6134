"""Everything about a run that can be settled, or refused, before any process starts."""

from __future__ import annotations

import os
import sys
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path

from raykeeper.archive.keys import check_cluster_name, cluster_name_from
from raykeeper.archive.stores.location import open_store
from raykeeper.errors import RaykeeperError, UsageError
from raykeeper.raycompat.process.install import find_ray
from raykeeper.raycompat.process.node_settings import node_settings
from raykeeper.raycompat.process.options import (
    PROMPT_KEEPALIVE,
    StartOptions,
    private_head_options,
    with_system_config,
)
from raykeeper.run.command import Command, find_command, name_for_cluster, program_name
from raykeeper.run.slurm.allocation import Allocation, job_name

NODE_TIMEOUT = 300.0


@dataclass(frozen=True)
class RunDestination:
    """Where and how a run is recorded."""

    cluster: str
    archive: str | None
    flush_interval: float | None
    program: str


@dataclass(frozen=True)
class RunPlan:
    """What `run` has been asked to do, checked."""

    command: Command
    ray: Path | None  # To start a cluster with before the command. None if the command starts its own.
    ray_options: StartOptions
    destination: RunDestination
    temp_parent: str | None
    allocation: Allocation | None = None
    interface: str | None = None
    node_timeout: float = NODE_TIMEOUT
    stall_timeout: float | None = None


def make_plan(
    argv: Sequence[str],
    ray_words: Sequence[str],
    *,
    cluster: str | None,
    archive: str | None,
    flush_interval: float | None,
    temp_parent: str | None,
    allocation: Allocation | None = None,
    interface: str | None = None,
    node_timeout: float = NODE_TIMEOUT,
    start_first: bool = False,
    stall_timeout: float | None = None,
) -> RunPlan:
    if sys.platform != "linux":
        raise RaykeeperError("`run` needs Linux. Reading an archive works on any system.")
    options = private_head_options(ray_words)
    start_first |= node_settings(options) is None
    if allocation and len(allocation.nodes) > 1:
        start_first = True
        if "--node-ip-address" in options.given():
            raise UsageError("One --node-ip-address cannot serve several nodes. Use --interface instead.")
        options = with_system_config(options, PROMPT_KEEPALIVE, os.environ, is_head=True)
    open_store(archive)  # Refuses a bad URL.
    if cluster is None:
        cluster = cluster_name_from((allocation and job_name(os.environ)) or name_for_cluster(argv))
    check_cluster_name(cluster)
    command = find_command(argv)
    ray = find_ray(command.program) if start_first else None
    destination = RunDestination(cluster, archive, flush_interval, program_name(argv))
    return RunPlan(
        command, ray, options, destination, temp_parent, allocation, interface, node_timeout, stall_timeout
    )
