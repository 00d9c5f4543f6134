from __future__ import annotations

import os
import threading
from pathlib import Path

import click

from raykeeper.cli.options import (
    archive_option,
    cluster_option,
    flush_interval_option,
    metrics_host_option,
    metrics_port_option,
)
from raykeeper.cli.recorders import mention_unsaved, require_linux, stop_on_signals
from raykeeper.cli.terminal import say
from raykeeper.errors import RaykeeperError

_LINGER = 3.0


@click.command("collect", short_help="Record a Ray that someone else started.")
@click.option(
    "--temp-dir",
    "temp_dirs",
    metavar="DIR",
    multiple=True,
    type=click.Path(file_okay=False, readable=False, path_type=Path),
    help="Follow the sessions in this temp dir, and no others. May be repeated. "
    "[default: Ray's own, and wherever your Ray processes log]",
)
@click.option("--once", is_flag=True, help="Store what is there now, then exit.")
@click.option("--poll", is_flag=True, help="Look for changes by polling instead of inotify.")
@cluster_option
@archive_option
@flush_interval_option
@metrics_port_option
@metrics_host_option
def command(
    temp_dirs: tuple[Path, ...],
    once: bool,
    poll: bool,
    cluster: str | None,
    archive: str | None,
    flush_interval: float | None,
    metrics_port: int | None,
    metrics_host: str,
) -> None:
    """Copy Ray's logs to the archive as they are written, until SIGTERM or Ctrl-C.

    Start one on each machine, before or after Ray. It never changes or signals anything of Ray's.

    \b
    Example:
      raykeeper collect --cluster training --archive s3://logs/ray
    """
    stop = threading.Event()
    stop_on_signals(stop)
    require_linux("collect")

    from raykeeper.archive.keys import check_cluster_name
    from raykeeper.archive.location import open_store, refuse_unwritable
    from raykeeper.collect.collector import Collector, Settings
    from raykeeper.raycompat.layout import default_temp_dir

    settings = Settings(
        cluster=check_cluster_name(cluster or "default"),
        temp_dirs=tuple(Path(os.path.realpath(path)) for path in temp_dirs or [default_temp_dir()]),
        flush_interval=flush_interval,
        find_processes=not temp_dirs,
        poll=poll,
        linger=0 if once else _LINGER,
    )
    store = open_store(archive)
    refuse_unwritable(store)
    where = ", ".join(map(str, settings.temp_dirs))
    if once:
        stop.set()
    else:
        say(f"Recording Ray's logs from {where} to {store.location}, as cluster {settings.cluster}.")
    collector = Collector(store, settings, say)
    if metrics_port:
        from raykeeper.supervise.metrics import Vitals, serve_metrics

        serve_metrics(metrics_host, metrics_port, lambda: Vitals(settings.cluster, collector.progress))
    outcome = collector.run(stop)
    mention_unsaved(outcome, settings.cluster, store.location)
    if outcome.unsaved:
        os._exit(1)  # A store call that hangs would hang an orderly exit too.
    if once and not outcome.runs:
        raise RaykeeperError(f"No Ray session in {where}. Name Ray's temp dir with --temp-dir.")
    say(f"Stored and sealed: {', '.join(outcome.runs[-3:]) or 'nothing, since no Ray ran'}.")
