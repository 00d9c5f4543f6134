"""`raykeeper start`: starts a Ray node, records it and keeps it alive."""

from __future__ import annotations

import dataclasses
import os
import sys
from functools import partial
from pathlib import Path
from typing import TYPE_CHECKING

import click

from raykeeper.cli.options.common import (
    Seconds,
    archive_option,
    cluster_option,
    flush_interval_option,
    metrics_host_option,
    metrics_port_option,
    peers_option,
    secret_file_option,
)
from raykeeper.cli.options.upkeep import upkeep_options
from raykeeper.cli.output.terminal import say
from raykeeper.cli.recorders import mention_unsaved, require_linux, stop_on_signals
from raykeeper.errors import RaykeeperError, UsageError

if TYPE_CHECKING:
    from raykeeper.collect.settings import UpkeepPolicy


@click.command(
    "start",
    short_help="Start a Ray node, record it and keep it alive.",
    context_settings={"ignore_unknown_options": True},
)
@cluster_option
@archive_option
@flush_interval_option
@upkeep_options
@click.option(
    "--state-dir",
    metavar="DIR",
    type=click.Path(file_okay=False, readable=False, path_type=Path),
    help="Keep the head's jobs and detached actors here across restarts. Needs Ray 2.57, where it is alpha. "
    "With --peers it holds Redis's files. [default: none, or ~/.local/state/raykeeper with --peers]",
)
@peers_option
@secret_file_option
@click.option(
    "--failover-after",
    metavar="SECONDS",
    type=Seconds(0.5, 600),
    default=2.0,
    show_default=True,
    help="With --peers, how long the head's machine may be silent.",
)
@click.option(
    "--no-standby", is_flag=True, help="With --peers, keep no Ray imported and waiting to be the head."
)
@metrics_port_option
@metrics_host_option
@click.option(
    "--notify",
    metavar="URL",
    envvar="RAYKEEPER_NOTIFY",
    help="Post a JSON event here on each death and restart. If the URL is a secret, set $RAYKEEPER_NOTIFY.",
)
@click.option(
    "--no-gateway", is_flag=True, help="Leave the dashboard's port to Ray alone, with no memory of the past."
)
@click.option("--detach", is_flag=True, help="Go on in the background once the node is up, or is waiting.")
@click.argument("ray_words", nargs=-1, type=click.UNPROCESSED, metavar="[RAY START OPTIONS]")
def command(
    cluster: str | None,
    archive: str | None,
    flush_interval: float | None,
    upkeep: UpkeepPolicy,
    state_dir: Path | None,
    peers: str | None,
    secret_file: Path | None,
    failover_after: float,
    no_standby: bool,
    metrics_port: int | None,
    metrics_host: str,
    notify: str | None,
    no_gateway: bool,
    detach: bool,
    ray_words: tuple[str, ...],
) -> None:
    """Do what `ray start --block` does, keep the node's logs, and restart it when it fails.

    Options not listed here go to `ray start`. A worker waits for its head. SIGTERM or Ctrl-C stops the node.
    If raykeeper itself dies, Ray runs on, and the same command adopts it.

    \b
    Examples:
      raykeeper start --head --state-dir /var/lib/ray
      raykeeper start --address head:6379 --num-cpus 8
      raykeeper start --peers a,b,c
    """
    require_linux("start")

    from raykeeper.archive.keys import check_cluster_name
    from raykeeper.archive.stores.location import open_store
    from raykeeper.node.detach import detach as go_to_background
    from raykeeper.node.plan import make_plan
    from raykeeper.node.service import NodeService, StopEvent, start_warnings
    from raykeeper.node.slots import claim_slot
    from raykeeper.node.status.webhook import Webhook

    stop = StopEvent()
    if not detach:
        stop_on_signals(stop)
    webhook = Webhook(notify, say) if notify else None
    peer = None
    if peers is None:
        plan = make_plan(ray_words, cluster=cluster, state_dir=state_dir)
        plan = dataclasses.replace(plan, gateway=plan.role == "head" and not no_gateway)
        slot = claim_slot(plan)
    else:
        from raykeeper.failover.plan import PeerOptions, peer_names, plan_when_resolved

        if no_gateway:
            raise UsageError("With --peers, the gateway keeps jobs off the head. Leave --no-gateway out.")
        name = check_cluster_name(cluster or "default")
        request = PeerOptions(
            peer_names(peers),
            name,
            ray_words,
            secret_file,
            state_dir,
            failover_after,
            not no_standby,
            bool(cluster),
        )
        peer_plan = plan_when_resolved(request, stop, say) or sys.exit(0)

        from raykeeper.failover.service import PeerService

        peer = PeerService(peer_plan)
        plan, slot, state_dir = peer_plan.worker, peer.worker_slot, None
    for warning in start_warnings(plan, slot, peer.plan.head if peer else plan):
        say(warning)
    if detach:
        if (status := go_to_background(slot)) is not None:
            if status == 0:
                say(f"In the background, logging to {slot.log}. `raykeeper stop {slot.name}` ends it.")
            sys.exit(status)
        stop_on_signals(stop)
    store = open_store(archive)
    if state_dir:
        say(
            f"Keeping the head's state in {state_dir}, with Ray's embedded store. Ray calls that store alpha."
        )
    service = NodeService(
        plan, store, flush_interval, (metrics_host, metrics_port) if metrics_port else None, webhook, upkeep
    )
    status = 0
    try:
        run = partial(peer.run, service) if peer else partial(service.run, slot)
        run(stop, say, lambda outcome: mention_unsaved(outcome, plan.cluster, store.location))
    except RaykeeperError as error:
        say(str(error))
        status = error.exit_status
    except Exception as error:
        say(f"Supervision failed: {error!r}. Ray runs on, and the same command adopts it.")
        status = os.EX_SOFTWARE  # Unlike 1 and 2, this is worth a restart.
    os._exit(status)  # A store or a probe that hangs would hang an orderly exit too.
