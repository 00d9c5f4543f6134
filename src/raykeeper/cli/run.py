"""raykeeper run: a private, recorded Ray cluster for one command."""

from __future__ import annotations

import click

from raykeeper.cli.options.common import Seconds, archive_option, cluster_option, flush_interval_option
from raykeeper.cli.options.quantities import DURATION
from raykeeper.cli.output.terminal import say

_ARGV = "raykeeper.run.argv"


class SplitAtDashes(click.Command):
    """Sets aside what follows `--`. Click would mix it with the options that it does not know."""

    def parse_args(self, ctx: click.Context, args: list[str]) -> list[str]:
        cut = args.index("--") if "--" in args else len(args)
        ctx.meta[_ARGV] = args[cut + 1 :]
        return super().parse_args(ctx, args[:cut])


@click.command("run", cls=SplitAtDashes, context_settings={"ignore_unknown_options": True})
@archive_option
@cluster_option
@flush_interval_option
@click.option(
    "--temp-dir",
    metavar="DIR",
    help="Where to make the run's private temp dir. [default: $RAY_TMPDIR or $TMPDIR if short, else /tmp]",
)
@click.option(
    "--interface",
    metavar="NAME_OR_NETWORK",
    envvar="RAYKEEPER_INTERFACE",
    help="The network for Ray, as ib0, 'ib*' or 10.1.0.0/16. Also $RAYKEEPER_INTERFACE. "
    "[default: the fastest that the nodes share]",
)
@click.option(
    "--node-timeout",
    metavar="SECONDS",
    type=Seconds(min=0, min_open=True),
    default=300,
    show_default=True,
    help="Under Slurm, how long to wait for all nodes to join.",
)
@click.option("--one-host", is_flag=True, help="Under Slurm, use only this node.")
@click.option(
    "--start-first",
    is_flag=True,
    help="Start the cluster before CMD, and set $RAY_ADDRESS, so that all of CMD's drivers share it.",
)
@click.option(
    "--stall-timeout",
    type=DURATION,
    help="End CMD with status 124 once its job has been stuck so long, such as 20m, and at the soonest "
    "after a minute. [default: never]",
)
@click.argument("ray_words", nargs=-1, type=click.UNPROCESSED, metavar="[RAY START OPTIONS] -- CMD...")
@click.pass_context
def command(
    ctx: click.Context,
    archive: str | None,
    cluster: str | None,
    flush_interval: float | None,
    temp_dir: str | None,
    interface: str | None,
    node_timeout: float,
    one_host: bool,
    start_first: bool,
    stall_timeout: float | None,
    ray_words: tuple[str, ...],
) -> None:
    """Run a command that uses Ray, keep its logs, and clean up.

    On one host, CMD starts Ray as it always does, apart from your other clusters. In a Slurm job of
    several nodes, one cluster spans them. Ray ends with CMD, and the exit status is CMD's. Options
    not listed here are those of `ray start`, and win over CMD's own.

    \b
    Examples:
      raykeeper run -- python train.py
      sbatch --nodes 4 --wrap 'raykeeper run -- python train.py'
      raykeeper run --num-cpus 4 --archive s3://logs/ray -- python -m pkg.train --epochs 3
    """
    if not ctx.meta[_ARGV]:
        raise click.UsageError("Put the command after `--`, as in: raykeeper run -- python train.py")

    from raykeeper.run.plan import make_plan
    from raykeeper.run.slurm.roles import lead_or_exit

    allocation = lead_or_exit(node_timeout, say, one_host=one_host)
    plan = make_plan(
        ctx.meta[_ARGV],
        ray_words,
        cluster=cluster,
        archive=archive,
        flush_interval=flush_interval,
        temp_parent=temp_dir,
        allocation=allocation,
        interface=interface,
        node_timeout=node_timeout,
        start_first=start_first,
        stall_timeout=stall_timeout,
    )

    # Only now is the system known to be Linux, which this import needs.
    from raykeeper.run.front import exit_like, run

    exit_like(run(plan, say))
