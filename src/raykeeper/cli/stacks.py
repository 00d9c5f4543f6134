"""`raykeeper stacks`: shows what every worker and driver is doing."""

from __future__ import annotations

import click

from raykeeper.cli.options.common import archive_option, json_option, within_option
from raykeeper.cli.output.reports import print_json, print_line, time_text
from raykeeper.cli.output.terminal import finish_output, say
from raykeeper.host.escapes import one_line

_NONE_RECORDED = (
    "No stacks were recorded. They are kept when work stands still, when a signal ends `run`, "
    "and when you ask for those of a live run."
)


@click.command("stacks", short_help="Show what every worker and driver is doing.")
@click.argument("ref", default="last")
@within_option
@archive_option
@click.option("--recorded", is_flag=True, help="Show the last that were recorded, even of a live run.")
@click.option("--all-frames", is_flag=True, help="Also print the frames of Ray and other libraries.")
@json_option
def command(
    ref: str, within: str | None, archive: str | None, recorded: bool, all_frames: bool, as_json: bool
) -> None:
    """Show the Python stacks of every worker and driver, on all nodes.

    Equal stacks are grouped, and the odd ones come first. A live run is asked through its archive, so
    this works from any machine that can write there, even if Ray itself hangs. Of a run that has ended,
    it shows the last that were recorded. Give a REF as for `logs`.

    \b
    Examples:
      raykeeper stacks
      raykeeper stacks slurm:4242
    """
    from raykeeper.history import stack_report
    from raykeeper.history.archive import open_archive
    from raykeeper.history.stacks import stacks_of

    opened = open_archive(archive)
    selection = opened.find(ref, within)
    report = stacks_of(selection, None if recorded else opened.store)
    if as_json:
        print_json(stack_report.as_json(report))
        return
    if report.groups:
        when = "now" if report.is_fresh else f"as last recorded, at {time_text(report.time or 0)}"
        print_line(f"Stacks of {selection.view.key.run}, {when}. Innermost call first; > marks your code.")
    else:
        print_line("No worker or driver is running." if report.time and not report.gaps else _NONE_RECORDED)
    for line in stack_report.as_lines(report, whole=all_frames):
        print_line(line)
    finish_output()
    for gap in report.gaps:
        say(f"Gap: {one_line(str(gap))}")
