"""Options that several commands share."""

from __future__ import annotations

import contextlib
import math
from pathlib import Path
from typing import TYPE_CHECKING, Any

import click

from raykeeper.cli.output.terminal import say

if TYPE_CHECKING:
    from raykeeper.archive.fanout import FanOut
    from raykeeper.archive.stores.protocol import Store


class Seconds(click.FloatRange):
    """An option's number of seconds, in a range. It refuses `nan`, which compares as inside any."""

    def convert(self, value: Any, param: click.Parameter | None, ctx: click.Context | None) -> Any:
        seconds = super().convert(value, param, ctx)
        if math.isnan(seconds):
            self.fail(f"{value} is not a number.", param, ctx)
        return seconds


archive_option = click.option(
    "--archive",
    metavar="PATH_OR_URL",
    envvar="RAYKEEPER_ARCHIVE",
    help="A directory, or an s3://, gs:// or az:// URL. "
    "[default: $RAYKEEPER_ARCHIVE, else ~/.local/share/raykeeper]",
)

cluster_option = click.option(
    "--cluster",
    metavar="NAME",
    envvar="RAYKEEPER_CLUSTER",
    help="The cluster's name in the archive. It outlives restarts. Also $RAYKEEPER_CLUSTER.",
)

which_cluster_option = click.option(
    "--cluster",
    metavar="NAME",
    envvar="RAYKEEPER_CLUSTER",
    help="Which cluster, if this host has nodes of several. Also $RAYKEEPER_CLUSTER.",
)

within_option = click.option(
    "--in",
    "within",
    metavar="RUN",
    help="Look for REF only in this run or cluster. Job ids repeat across runs.",
)

flush_interval_option = click.option(
    "--flush-interval",
    metavar="SECONDS",
    type=Seconds(0.05, 3600),
    envvar="RAYKEEPER_FLUSH_INTERVAL",
    help="How often new output is stored, and so about what a power loss costs. "
    "Also $RAYKEEPER_FLUSH_INTERVAL. [default: 0.5 on a directory, 4 on an object store]",
)

json_option = click.option("--json", "as_json", is_flag=True, help="Print JSON.")

metrics_port_option = click.option(
    "--metrics-port",
    metavar="PORT",
    type=click.IntRange(1, 65535),
    envvar="RAYKEEPER_METRICS_PORT",
    help="Serve /metrics for Prometheus, /healthz and /readyz on this port. Also $RAYKEEPER_METRICS_PORT.",
)

metrics_host_option = click.option(
    "--metrics-host",
    metavar="HOST",
    default="0.0.0.0",
    show_default=True,
    help="The address to serve them on.",
)

peers_option = click.option(
    "--peers",
    metavar="A,B,C",
    envvar="RAYKEEPER_PEERS",
    help="Three or more machines, any of which can be the head. Every machine is given the same list. "
    "Also $RAYKEEPER_PEERS.",
)

secret_file_option = click.option(
    "--secret-file",
    metavar="FILE",
    type=click.Path(exists=True, dir_okay=False, path_type=Path),
    help="With --peers, the secret that the machines share. [default: Ray's auth token]",
)

ray_address_option = click.option(
    "--ray-address",
    metavar="ADDRESS",
    help="Do the work as Ray tasks, on the cluster at auto, HOST:PORT or ray://HOST:PORT. "
    "Its nodes need raykeeper and their own access to the archive.",
)


def fan_out_to(store: Store, ray_address: str | None) -> contextlib.AbstractContextManager[FanOut]:
    if ray_address is None:
        from raykeeper.archive.fanout import LocalFanOut

        return contextlib.nullcontext(LocalFanOut(store))
    from raykeeper.raycompat.fanout import on_ray

    return on_ray(store, ray_address, say)
