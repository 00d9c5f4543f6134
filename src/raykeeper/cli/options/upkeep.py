"""The options with which `collect` and `start` keep a standing node's disk and archive from filling."""

from __future__ import annotations

import functools
from collections.abc import Callable
from typing import Any

import click

from raykeeper.cli.options.quantities import DURATION, SIZE

_SHORTEST_EXPIRY = 600.0  # A live node is heard from far more often, so it cannot pass for one that has gone.


def expiry(_context: click.Context, _parameter: click.Parameter, seconds: float | None) -> float | None:
    """An option's callback."""
    if seconds is not None and seconds < _SHORTEST_EXPIRY:
        raise click.BadParameter("give 10m or more.")
    return seconds


_OPTIONS = (
    click.option(
        "--trim-local",
        is_flag=True,
        help="Remove ended sessions and dead workers' logs from this node, once verified in the archive.",
    ),
    click.option(
        "--trim-after",
        type=DURATION,
        help="Trim dead workers' logs at this age. It implies --trim-local. [default: 1d]",
    ),
    click.option(
        "--trim-above",
        type=SIZE,
        help="Trim sooner, oldest first, while workers' logs take more. It implies --trim-local. "
        "[default: 1GB]",
    ),
    click.option(
        "--expire-after",
        type=DURATION,
        callback=expiry,
        help="Delete from the archive what the live run recorded longer ago. [default: never]",
    ),
)


def upkeep_options(command: Callable[..., None]) -> Callable[..., None]:
    """The command gets them as one `upkeep`."""

    @functools.wraps(command)
    def with_policy(
        trim_local: bool,
        trim_after: float | None,
        trim_above: float | None,
        expire_after: float | None,
        **rest: Any,
    ) -> None:
        from raykeeper.collect.settings import UpkeepPolicy

        limits = {"trim_after": trim_after, "trim_above": trim_above, "expire_after": expire_after}
        trims = trim_local or trim_after is not None or trim_above is not None
        command(upkeep=UpkeepPolicy(trims, **{k: v for k, v in limits.items() if v is not None}), **rest)

    return functools.reduce(lambda inner, option: option(inner), reversed(_OPTIONS), with_policy)
