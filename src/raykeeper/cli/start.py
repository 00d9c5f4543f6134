from __future__ import annotations

import dataclasses
import os
import sys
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


@click.command(
    "start",
    short_help="Start a Ray node, record it and keep it alive.",
    context_settings={"ignore_unknown_options": True},
)
@cluster_option
@archive_option
@flush_interval_option
@click.option(
    "--state-dir",
    metavar="DIR",
    type=click.Path(file_okay=False, readable=False, path_type=Path),
    help="Keep the head's jobs and detached actors here across restarts. Needs Ray 2.57, where it is alpha.",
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
    state_dir: Path | None,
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
    """
    require_linux("start")

    from raykeeper.archive.location import open_store
    from raykeeper.doctor.preflight import before_start
    from raykeeper.supervise.detach import detach as go_to_background
    from raykeeper.supervise.notify import Webhook
    from raykeeper.supervise.plan import make_plan
    from raykeeper.supervise.service import Service, Stop
    from raykeeper.supervise.slots import claim_slot

    stop = Stop()
    if not detach:
        stop_on_signals(stop)
    plan = make_plan(ray_words, cluster=cluster, state_dir=state_dir)
    plan = dataclasses.replace(plan, gateway=plan.role == "head" and not no_gateway)
    webhook = Webhook(notify, say) if notify else None
    slot = claim_slot(plan)
    if not slot.has_live_node():  # A node that is running has already taken its share.
        for check in before_start(plan.environment, plan.options):
            say(f"Warning: {check.as_line()}")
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
    service = Service(
        plan, store, flush_interval, (metrics_host, metrics_port) if metrics_port else None, webhook
    )
    status = 0
    try:
        service.run(slot, stop, say, lambda outcome: mention_unsaved(outcome, plan.cluster, store.location))
    except RaykeeperError as error:
        say(str(error))
        status = error.exit_status
    except Exception as error:
        say(f"Supervision failed: {error!r}. Ray runs on, and the same command adopts it.")
        status = os.EX_SOFTWARE  # Unlike 1 and 2, this is worth a restart.
    os._exit(status)  # A store or a probe that hangs would hang an orderly exit too.
