"""`raykeeper compact`: merges an archive's small segments."""

from __future__ import annotations

import dataclasses

import click

from raykeeper.cli.options.common import archive_option, json_option
from raykeeper.cli.options.quantities import DURATION
from raykeeper.cli.output.reports import fail_on_damage, print_json
from raykeeper.cli.output.terminal import ProgressLine, say
from raykeeper.wording import counted, size_text


@click.command("compact", short_help="Merge what dead collectors left.")
@click.argument("ref", required=False)
@click.option(
    "--silent-for",
    type=DURATION,
    help="Take a collector for dead after so long without a word. [default: as soon as `ls` calls it silent]",
)
@archive_option
@json_option
def command(ref: str | None, silent_for: float | None, archive: str | None, as_json: bool) -> None:
    """Merge the small objects that dead collectors left, to make runs cheaper to keep and quicker to find.

    It works on the whole archive, a cluster, or the run that holds REF. No byte of a log changes.
    It is safe beside collectors, readers and `prune`, and may be stopped at any time.

    \b
    Example:
      raykeeper compact --archive s3://logs/ray
    """
    from raykeeper.archive.compaction import CompactionResult, compact_run, is_gathered
    from raykeeper.archive.stores.location import store_time
    from raykeeper.history.archive import open_archive

    opened = open_archive(archive)
    listing = opened.listing(ref)
    runs = sorted(
        key for key, listed in listing.items() if ref not in (None, key.cluster) or not is_gathered(listed)
    )
    now = store_time(opened.store) if runs else 0.0
    total = CompactionResult()
    with ProgressLine() as progress:
        for number, key in enumerate(runs, 1):
            progress.show(f"Compacting run {number} of {len(runs)}.")
            total.add(compact_run(opened.store, key, now, silent_for))
    if as_json:
        print_json({"runs": len(listing), **dataclasses.asdict(total)})
    done = (
        f"Replaced {counted(total.removed, 'object')} ({size_text(total.removed_size)}) "
        f"with {total.written} ({size_text(total.written_size)})."
        if total.removed or total.written
        else f"Nothing to merge in {counted(len(listing), 'run')}."
    )
    say(
        done + (f" Left {counted(total.live_writers, 'live collector')} alone." if total.live_writers else "")
    )
    fail_on_damage(total.damage)
