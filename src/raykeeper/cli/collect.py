"""`raykeeper collect`: records a Ray that someone else started."""

from __future__ import annotations

import dataclasses
import math
import os
import sys
import threading
from collections.abc import Callable
from pathlib import Path
from typing import TYPE_CHECKING

import click

from raykeeper.cli.options.common import (
    archive_option,
    cluster_option,
    flush_interval_option,
    metrics_host_option,
    metrics_port_option,
)
from raykeeper.cli.options.upkeep import upkeep_options
from raykeeper.cli.output.terminal import say
from raykeeper.cli.recorders import StopSignals, mention_unsaved, require_linux
from raykeeper.errors import RaykeeperError
from raykeeper.host.escapes import one_line, plain

if TYPE_CHECKING:
    from raykeeper.archive.stores.protocol import Store
    from raykeeper.collect.settings import UpkeepPolicy
    from raykeeper.collect.stdout.feed import LogFeed
    from raykeeper.node.stall_watch import StallWatch

_LINGER = 3.0
_ROOM_FOR_WHY = 1 << 30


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
@click.option("--stdout", is_flag=True, help="Also print each line of the logs as JSON, for a log agent.")
@upkeep_options
@cluster_option
@archive_option
@flush_interval_option
@metrics_port_option
@metrics_host_option
def command(
    temp_dirs: tuple[Path, ...],
    once: bool,
    poll: bool,
    stdout: bool,
    upkeep: UpkeepPolicy,
    cluster: str | None,
    archive: str | None,
    flush_interval: float | None,
    metrics_port: int | None,
    metrics_host: str,
) -> None:
    """Copy Ray's logs to the archive as they are written, until SIGTERM or Ctrl-C.

    Start one on each machine, before or after Ray. It never signals Ray, and without --trim-local
    it changes nothing of Ray's.

    \b
    Examples:
      raykeeper collect --cluster training --archive s3://logs/ray
      raykeeper collect --stdout --trim-local
    """
    stop = threading.Event()
    signals = StopSignals(stop)
    require_linux("collect")

    from raykeeper.archive.keys import check_cluster_name
    from raykeeper.archive.stores.location import open_store, refuse_unwritable
    from raykeeper.collect.collector import Collector
    from raykeeper.collect.pods.status_log import has_status_log
    from raykeeper.collect.settings import CollectorSettings
    from raykeeper.raycompat.logs.layout import default_temp_dir
    from raykeeper.records.collector_status import CollectorStatus

    settings = CollectorSettings(
        cluster=check_cluster_name(cluster or "default"),
        temp_dirs=tuple(Path(os.path.realpath(path)) for path in temp_dirs or [default_temp_dir()]),
        flush_interval=flush_interval,
        find_processes=not temp_dirs,
        poll=poll,
        linger=0 if once else _LINGER,
        logs_status=not once,
        upkeep=upkeep,
    )
    store = open_store(archive)
    try:
        refuse_unwritable(store, needs_role_now=True)
    except RaykeeperError as error:
        if has_status_log(settings.environ):
            say(CollectorStatus("refused", trouble=str(error)).line())
        raise
    where = ", ".join(map(str, settings.temp_dirs))
    if once:
        stop.set()
    else:
        say(f"Recording Ray's logs from {where} to {store.location}, as cluster {settings.cluster}.")
    feed, talk = _open_feed() if stdout else (None, say)
    stalls = _watch_stalls(store, talk) if metrics_port and not once else None
    collector = Collector(
        store, dataclasses.replace(settings, on_stall=stalls.stir if stalls else None), talk, feed
    )
    if metrics_port:
        from raykeeper.node.status.metrics import MetricsSnapshot, serve_metrics

        serve_metrics(
            metrics_host,
            metrics_port,
            lambda: MetricsSnapshot(settings.cluster, collector.progress, stalls=stalls),
        )
    threads = None
    if upkeep:
        from raykeeper.node.upkeep_threads import UpkeepThreads

        threads = UpkeepThreads(store, collector, upkeep, stop, talk)
    outcome = signals.drain(lambda: collector.run(stop), collector.give_up, talk)
    if feed:
        feed.finish(math.inf if once else _LINGER)
    if threads:
        threads.finish(_LINGER, trims_once_more=once)
    if feed and talk is not say:
        feed.output.wait_until_empty(_LINGER)
        if not feed.output.is_empty:
            os._exit(bool(outcome.unsaved))  # Last words would block, and nobody reads them.
    mention_unsaved(outcome, settings.cluster, store.location)
    if outcome.unsaved:
        os._exit(1)  # A store call that hangs would hang an orderly exit too.
    if once and not outcome.runs:
        raise RaykeeperError(f"No Ray session in {where}. Name Ray's temp dir with --temp-dir.")
    stored = [run for run in outcome.runs if run not in outcome.pruned]
    nothing = "nothing, since " + ("its runs were pruned" if outcome.pruned else "no Ray ran")
    say(f"Stored and sealed: {', '.join(stored[-3:]) or nothing}.")


def _watch_stalls(store: Store, talk: Callable[[str], None]) -> StallWatch | None:
    """`why` needs memory for each of a run's tasks. In a small container, the collector would die with it."""
    from raykeeper.host.cgroups import cgroups_of
    from raykeeper.host.memory_pressure import memory_group
    from raykeeper.node.stall_watch import StallWatch, stall_text

    group = memory_group(cgroups_of(os.getpid()))
    if group and (group.limit() or math.inf) < _ROOM_FOR_WHY:
        talk("/metrics has no raykeeper_stall_seconds, which needs a memory limit of 1 GiB or more.")
        return None
    return StallWatch(store, lambda stall: talk(one_line(stall_text(stall))))


def _open_feed() -> tuple[LogFeed, Callable[[str], None]]:
    """Also gives the way to talk to the user. After `2>&1`, plain talk would wait for the same reader."""
    from raykeeper.collect.stdout.feed import LogFeed
    from raykeeper.collect.stdout.nonblocking_writer import NonblockingWriter

    output = NonblockingWriter(sys.stdout.fileno())

    def say_in_turn(message: str) -> None:
        output.put(f"raykeeper: {plain(message)}\n".encode())

    is_shared = sys.stderr and os.path.sameopenfile(sys.stdout.fileno(), sys.stderr.fileno())
    talk = say_in_turn if is_shared else say
    return LogFeed(output, talk), talk
