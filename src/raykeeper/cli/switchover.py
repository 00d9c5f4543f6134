from __future__ import annotations

import click

from raykeeper.cli.options import json_option, which_cluster_option
from raykeeper.cli.recorders import require_linux
from raykeeper.cli.reports import print_json
from raykeeper.cli.terminal import say
from raykeeper.errors import RaykeeperError, UsageError

_HEAD_SECONDS = 60


@click.command("switchover", short_help="Move the head to another peer.")
@click.option("--to", metavar="HOST", help="The peer to move it to. [default: any]")
@which_cluster_option
@json_option
def command(to: str | None, cluster: str | None, as_json: bool) -> None:
    """Move the head of a --peers cluster, losing no write. Run it on any of the cluster's machines.

    \b
    Example:
      raykeeper switchover --to b
    """
    require_linux("switchover")

    from raykeeper.failover.standing import local_peerings

    peerings = local_peerings(cluster)
    if not peerings:
        raise RaykeeperError(
            "`raykeeper start --peers` is not running on this machine. Run this on one where it is."
        )
    if len(peerings) > 1:
        raise UsageError(f"Choose with --cluster: {', '.join(one.cluster for one in peerings)}.")

    from raykeeper.failover.handover import await_head, hand_over

    (peering,) = peerings
    say(
        "Moving the head."
        + (" Sentinel takes up to 10 s to learn the choice, while all runs on." if to else "")
    )
    heir = hand_over(peering, to)
    await_head(peering, heir, _HEAD_SECONDS)
    if as_json:
        print_json({"head": peering.name_of(heir)})
    else:
        say(f"The head is on {peering.name_of(heir)}.")
