"""`raykeeper usage`: shows what each node used over time."""

from __future__ import annotations

import click

from raykeeper.cli.options.common import archive_option, json_option, within_option
from raykeeper.cli.output.reports import fail_on_damage, note_gaps, print_json, print_line
from raykeeper.cli.output.terminal import finish_output

_MOST_DETAILS = 20_000  # Seven nodes for a day. Beyond that, consumers and GPUs come from fewer samples.


@click.command("usage", short_help="Show CPU, memory, disk, network and GPUs over time.")
@click.argument("ref", default="last")
@within_option
@archive_option
@json_option
def command(ref: str, within: str | None, archive: str | None, as_json: bool) -> None:
    """Show what each node used over time, which actors and tasks used most, and whether any kept growing.

    REF is as for `logs`. A job narrows the time to its own, and a node, actor or task the nodes.

    \b
    Examples:
      raykeeper usage
      raykeeper usage slurm:4242 --json
    """
    from raykeeper.cli.output import usage
    from raykeeper.history.archive import open_archive
    from raykeeper.history.usage_report import usage_report

    selection = open_archive(archive).find(ref, within)
    report = usage_report(selection, most_details=None if as_json else _MOST_DETAILS)
    if as_json:
        print_json(usage.as_json(report))
    elif report.nodes:
        usage.print_report(report)
    else:
        print_line(f"No usage was recorded for {selection.kind} {selection.id}.")
    finish_output()
    note_gaps(report.gaps)
    fail_on_damage(selection.view.state().damage())
