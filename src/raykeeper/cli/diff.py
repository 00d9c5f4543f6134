"""`raykeeper diff`: shows what differs between two runs or jobs."""

from __future__ import annotations

import dataclasses

import click

from raykeeper.cli.options.common import archive_option, json_option, within_option
from raykeeper.cli.output.reports import note_gaps, print_json, print_line, print_table

_WIDEST_CELL = 48


@click.command("diff", short_help="Show what differs between two runs or jobs.")
@click.argument("good")
@click.argument("bad", default="last")
@within_option
@archive_option
@json_option
def command(good: str, bad: str, within: str | None, archive: str | None, as_json: bool) -> None:
    """Compare two runs or jobs: their outcomes, commands, code, packages, settings and hosts.

    GOOD and BAD are REFs, and BAD is the last run by default. Only what differs is shown.

    \b
    Examples:
      raykeeper diff slurm:4241 slurm:4242
      raykeeper diff nightly-17 nightly-18
      raykeeper diff '02000000 --in train' '02000000 --in eval'
    """
    from raykeeper.diagnose.comparison import compare
    from raykeeper.history.archive import open_archive

    opened = open_archive(archive)
    found = compare(opened.find_quoted(good, within), opened.find_quoted(bad, within))
    if as_json:
        print_json(dataclasses.asdict(found))
        return
    print_line(f"Good: {found.good}")
    print_line(f"Bad:  {found.bad}")
    print_line("")
    rows, long = [], []
    for one in found.differences:
        is_long = max(len(one.good or ""), len(one.bad or "")) > _WIDEST_CELL
        long += [one] if is_long else []
        rows += [] if is_long else [(one.area, one.name, one.good, one.bad)]
    if rows:
        print_table(("AREA", "WHAT", "GOOD", "BAD"), rows)
    for one in long:
        for line in (
            "",
            f"{one.area}: {one.name}",
            f"  good  {one.good or '-'}",
            f"  bad   {one.bad or '-'}",
        ):
            print_line(line)
    if not found.differences:
        print_line("Nothing that is on record differs.")
    note_gaps(found.gaps)
