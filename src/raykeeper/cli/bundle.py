"""`raykeeper bundle`: writes one redacted file for support."""

from __future__ import annotations

import contextlib
import os
import signal
import sys
import time
from pathlib import Path
from typing import TYPE_CHECKING

import click

from raykeeper.cli.options.common import archive_option, json_option, within_option
from raykeeper.cli.options.kubernetes import KubeOptions, kube_options
from raykeeper.cli.options.quantities import SIZE
from raykeeper.cli.output.reports import print_json
from raykeeper.cli.output.terminal import ProgressLine, say
from raykeeper.host.escapes import one_line
from raykeeper.wording import counted, size_text

if TYPE_CHECKING:
    from raykeeper.bundle.model import BundleManifest

_LEAST_SIZE, _MOST_SIZE = 10**4, 4 * 10**9
_MOST_SHOWN = 5
_LONGEST_CALL = 15.0


def _size(_context: click.Context, _parameter: click.Parameter, text: str) -> int:
    if not _LEAST_SIZE <= (size := int(SIZE(text))) <= _MOST_SIZE:
        raise click.BadParameter("give a size from 10kB to 4GB, such as 50MB.")
    return size


def _seconds(_context: click.Context, _parameter: click.Parameter, value: float) -> float:
    if not 1 <= value <= 3600:
        raise click.BadParameter("give from 1 to 3600 seconds.")
    return value


@click.command("bundle", short_help="Write one redacted file for support.")
@click.argument("ref", required=False)
@click.option(
    "--output",
    "-o",
    metavar="FILE",
    type=click.Path(readable=False, path_type=Path),
    help="[default: raykeeper-bundle-TIME.tar.gz]",
)
@within_option
@archive_option
@click.option("--host/--no-host", default=None, help="Look at this host. [default: unless --kubernetes]")
@click.option(
    "--temp-dir",
    "temp_dirs",
    metavar="DIR",
    multiple=True,
    type=click.Path(exists=True, file_okay=False, path_type=Path),
    help="Where Ray writes on this host. [default: Ray's own, and that of any running Ray]",
)
@kube_options
@click.option(
    "--redact", "patterns", metavar="REGEX", multiple=True, help="Remove this too. It may be repeated."
)
@click.option(
    "--timeout",
    metavar="SECONDS",
    default=120.0,
    show_default=True,
    callback=_seconds,
    help="Pack what there is after this long.",
)
@click.option(
    "--max-size",
    metavar="SIZE",
    default="100MB",
    show_default=True,
    callback=_size,
    help="Before compression.",
)
@click.option(
    "--max-file-size",
    metavar="SIZE",
    default="10MB",
    show_default=True,
    callback=_size,
    help="A longer log loses its middle.",
)
@json_option
def command(
    ref: str | None,
    output: Path | None,
    within: str | None,
    archive: str | None,
    host: bool | None,
    temp_dirs: tuple[Path, ...],
    kube: KubeOptions | None,
    patterns: tuple[str, ...],
    timeout: float,
    max_size: int,
    max_file_size: int,
    as_json: bool,
) -> None:
    """Gather logs, objects, versions and doctor's and why's results into one tar.gz, without secrets.

    It takes this host or a Kubernetes namespace, and their runs from the archive. A REF chooses the run.
    It only reads. Whatever fails or is cut is listed in summary.txt.

    \b
    Examples:
      raykeeper bundle -o support.tar.gz
      raykeeper bundle raysubmit_7Yx2 --no-host --redact 'customer-[0-9]+'
      raykeeper bundle --kubernetes -n domino-compute --archive s3://logs/ray
    """
    if host is False and temp_dirs:
        raise click.UsageError("--temp-dir is on this host, which --no-host leaves out.")
    if output == Path("-"):
        raise click.UsageError("A bundle is not written to standard output. Give -o a file's name.")

    from raykeeper.bundle.build import BundleRequest, make_bundle
    from raykeeper.bundle.model import BundleLimits
    from raykeeper.history.archive import open_archive
    from raykeeper.node.supervised import supervised_nodes

    order = BundleRequest(
        limits=BundleLimits(timeout, max_size, max_file_size),
        patterns=patterns,
        archive=archive,
        selection=open_archive(archive).find(ref or "last", within) if ref or within else None,
        host=host if host is not None else kube is None or bool(temp_dirs),
        temp_dirs=temp_dirs,
        supervised=supervised_nodes,
        client=kube.connect(min(_LONGEST_CALL, timeout / 4)) if kube else None,
        ray_cluster=kube.ray_cluster if kube else None,
        platform_namespace=kube.platform_namespace if kube else None,
    )
    target = output or Path(time.strftime("raykeeper-bundle-%Y%m%d-%H%M%S.tar.gz"))
    signal.signal(signal.SIGTERM, lambda number, _: sys.exit(128 + number))  # So that nothing is left behind.
    with ProgressLine(after=0) as progress:
        manifest = make_bundle(order, target, progress.show)
    with contextlib.suppress(BrokenPipeError):
        _report(manifest, target, as_json)
        sys.stdout.flush()
    # A read that hangs would hang an orderly exit too.
    os._exit(0 if manifest.sources else 1)


def _report(manifest: BundleManifest, target: Path, as_json: bool) -> None:
    import msgspec

    from raykeeper.bundle.summary import CAVEAT

    failed = [one for one in manifest.omissions if one.reason == "failed"]
    for one in list({one.detail: one for one in failed}.values())[:_MOST_SHOWN]:
        say(one_line(f"Missing {one.subject}: {one.detail}"))
    cuts = sum(one.reason == "cut" for one in manifest.omissions)
    say(
        f"Wrote {one_line(str(target))} ({size_text(target.stat().st_size)}), with "
        f"{counted(len(failed), 'failure')} and {counted(cuts, 'cut')}. Start with its summary.txt."
    )
    say(f"Removed {counted(sum(manifest.redactions.values()), 'value')}. {CAVEAT}")
    if not manifest.sources:
        say("Nothing could be reached, so it holds only the reasons.")
    if as_json:
        print_json({"path": str(target), **msgspec.to_builtins(manifest)})
