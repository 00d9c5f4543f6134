"""`raykeeper import`: takes existing log directories and tarballs into the archive."""

from __future__ import annotations

import contextlib
from functools import partial
from pathlib import Path

import click

from raykeeper.cli.options.common import archive_option, cluster_option, json_option
from raykeeper.cli.output.reports import note_gaps, print_json
from raykeeper.cli.output.terminal import ProgressLine, say
from raykeeper.errors import RaykeeperError, StoreError
from raykeeper.host.escapes import one_line
from raykeeper.wording import counted, size_text


@click.command("import", short_help="Take existing log directories and tarballs into the archive.")
@click.argument("paths", metavar="PATH...", nargs=-1, required=True, type=click.Path(readable=False))
@cluster_option
@archive_option
@json_option
def command(paths: tuple[str, ...], cluster: str | None, archive: str | None, as_json: bool) -> None:
    """Take in a Ray temp dir, a session dir, a bare logs/, a tree of several nodes, or tar or zip files.

    It also reads a support bundle, the output of `ray cluster-dump` and `kubectl ray log`, and a KubeRay
    History Server's bucket, by URL or as a copy. Without --cluster, these keep their cluster's own name.

    Only what the archive lacks is stored, so twice is the same as once.

    \b
    Examples:
      raykeeper import /tmp/ray worker-3.tar.gz --cluster training
      raykeeper import s3://ray-history/log
    """
    from raykeeper.archive.keys import RunKey, check_cluster_name, cluster_name_from
    from raykeeper.archive.stores.location import check_writable, open_store
    from raykeeper.bundle.reader import bundled_sources
    from raykeeper.bundle.restore import restore
    from raykeeper.bundle.tarball import is_bundle
    from raykeeper.diagnose.briefs.reading import store_causes
    from raykeeper.history.model import Gap
    from raykeeper.history.runview import RunView
    from raykeeper.importer.log_directory import import_log_dir
    from raykeeper.importer.sources import find_sources

    cluster = check_cluster_name(cluster) if cluster else None  # A bundle knows its own.
    store = open_store(archive)
    check_writable(store)
    problems: list[str] = []
    records: list[dict[str, object]] = []

    def complain(problem: str) -> None:
        problems.append(problem)
        say(one_line(problem))

    for path in paths:
        before = len(records), len(problems)
        bundled = is_bundle(Path(path))
        for source in bundled_sources(Path(path), complain) if bundled else find_sources(path, complain):
            name = cluster or cluster_name_from(source.origin.cluster or "default")
            try:
                if bundled:
                    done = restore(store, cluster, source.log_dir)
                else:
                    with ProgressLine() as line:
                        show = partial(_show_progress, line)
                        done = import_log_dir(store, name, source.log_dir, source.origin, show)
            except StoreError:
                raise
            except (RaykeeperError, OSError) as error:
                complain(f"{source.shown_as}: {error}")
                continue
            gaps = [Gap(gap.reason, gap.detail, file=gap.path) for gap in done.gaps]
            records.append(
                {"id": done.run, **vars(done), "gaps": list(map(vars, gaps)), "source": source.shown_as}
            )
            news = f"{size_text(done.new_bytes)} new" if done.new_bytes else "nothing new"
            run = done.run if cluster or not source.origin.cluster else f"{done.run} of cluster {name}"
            say(f"{one_line(source.shown_as)}: {counted(done.files, 'file')}, {news}, in run {run}.")
            note_gaps(gaps)
            problems += [gap.detail for gap in gaps if gap.reason == "unreadable"]
        if before == (len(records), len(problems)):
            complain(
                f"No Ray logs in {path}. Give a Ray temp dir, a session dir, its logs/, or a tar or zip."
            )
    for key in {RunKey(str(one["cluster"]), str(one["run"])) for one in records}:
        with contextlib.suppress(RaykeeperError):  # A reader then works them out.
            store_causes(RunView(store, key))
    if as_json:
        print_json(records)
    if problems:
        raise click.exceptions.Exit(1)


def _show_progress(line: ProgressLine, done: int, total: int) -> None:
    line.show(f"Importing: {size_text(done)} of {size_text(total)}")
