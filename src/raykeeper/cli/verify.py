"""`raykeeper verify`: checks the archive for damage."""

from __future__ import annotations

import dataclasses
from typing import TYPE_CHECKING

import click

from raykeeper.cli.options.common import archive_option, fan_out_to, json_option, ray_address_option
from raykeeper.cli.output.reports import print_json, print_line
from raykeeper.cli.output.terminal import ProgressLine, say
from raykeeper.errors import DamageError
from raykeeper.wording import counted, size_text

if TYPE_CHECKING:
    from raykeeper.upkeep.verify import Damage, Verified

_FOUND_A_FAILURE = 3


@click.command("verify", short_help="Check that the archive can be read.")
@click.argument("ref", required=False)
@click.option(
    "--quick", is_flag=True, help="Check only the structure: every index, and that nothing is missing."
)
@ray_address_option
@archive_option
@json_option
def command(
    ref: str | None, quick: bool, ray_address: str | None, archive: str | None, as_json: bool
) -> None:
    """Check every stored byte against its checksum, and name each file and range that is damaged.

    It checks the whole archive, a cluster, or the run that holds REF. Damage makes it exit with 3.

    \b
    Examples:
      raykeeper verify
      raykeeper verify training --quick
    """
    from raykeeper.history.archive import open_archive
    from raykeeper.upkeep.verify import verify

    try:
        opened = open_archive(archive)
    except DamageError as error:
        error.exit_status = _FOUND_A_FAILURE
        raise
    with fan_out_to(opened.store, ray_address) as fan_out, ProgressLine() as progress:
        result = verify(
            opened,
            ref,
            contents=not quick,
            fan_out=fan_out,
            progress=lambda so_far: progress.show(f"Checked {_extent(so_far)}."),
        )
    if as_json:
        print_json(dataclasses.asdict(result))
    else:
        for damage in result.damage:
            print_line(_describe(damage))
    say(_verdict(result) if result.runs else f"{opened.location} holds no runs, so nothing was checked.")
    if result.damage:
        raise click.exceptions.Exit(_FOUND_A_FAILURE)


def _extent(result: Verified) -> str:
    return f"{counted(result.runs, 'run')}, {counted(result.files, 'file')}, {size_text(result.size)} stored"


def _describe(damage: Damage) -> str:
    where = f"{damage.cluster}/{damage.run}" + (f" node {damage.node[:12]}" if damage.node else "")
    if damage.file is None:
        return f"{where}: {damage.detail}"
    return f"{where}: {damage.file}: bytes {damage.start}-{damage.end} cannot be read."


def _verdict(result: Verified) -> str:
    checked = f"Checked {'' if result.contents else 'the structure, not the contents, of '}{_extent(result)}."
    if result.damage:
        return (
            f"{checked} The archive is damaged. What is intact can still be read. "
            "A segment that is lost or has lost its index may have held more than is listed. "
            "Restore the objects named from a backup."
        )
    gaps = (
        f" `raykeeper ls gaps RUN` explains {counted(result.gaps, 'gap')} in the recording."
        if result.gaps
        else ""
    )
    return f"{checked} No damage.{gaps}"
