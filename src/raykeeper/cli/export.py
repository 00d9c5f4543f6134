"""`raykeeper export`: writes archived logs out as files."""

from __future__ import annotations

import dataclasses

import click

from raykeeper.cli.options.common import archive_option, json_option, within_option
from raykeeper.cli.output.reports import fail_on_damage, note_gaps, print_json
from raykeeper.cli.output.terminal import ProgressLine, say
from raykeeper.errors import RaykeeperError
from raykeeper.wording import counted, size_text


@click.command("export", short_help="Write Ray's own log tree back.")
@click.argument("ref")
@click.argument("directory", metavar="DIR", type=click.Path(file_okay=False))
@click.option("--file", "pattern", metavar="GLOB", help="Only the files that match.")
@within_option
@archive_option
@json_option
def command(
    ref: str, directory: str, pattern: str | None, within: str | None, archive: str | None, as_json: bool
) -> None:
    """Write REF's files to DIR/<node>/session_*/logs/, byte for byte.

    \b
    Example:
      raykeeper export last ./ray-logs
    """
    from raykeeper.history.archive import open_archive
    from raykeeper.history.export import export

    selection = open_archive(archive).find(ref, within)
    with ProgressLine() as progress:
        exported = export(
            selection,
            directory,
            pattern,
            progress=lambda written, total: progress.show(
                f"Wrote {size_text(written)} of {size_text(total)}."
            ),
        )
    if pattern and not exported.files and not exported.damage:
        raise RaykeeperError(f"No file of {selection.kind} {selection.id} matches {pattern!r}.")
    if as_json:
        print_json(dataclasses.asdict(exported))
    say(f"Wrote {counted(exported.files, 'file')} ({size_text(exported.size)}) under {directory}.")
    if selection.state == "live":
        say("The run is still live, so there will be more.")
    note_gaps(exported.gaps)
    fail_on_damage(exported.damage)
