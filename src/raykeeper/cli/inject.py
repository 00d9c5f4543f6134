"""`raykeeper inject`: adds the collector to a KubeRay manifest."""

from __future__ import annotations

import posixpath
import re
from typing import TYPE_CHECKING, Any

import click

from raykeeper.cli.options.kubernetes import kubernetes_name
from raykeeper.cli.options.upkeep import upkeep_options
from raykeeper.cli.output.terminal import say
from raykeeper.errors import UsageError

if TYPE_CHECKING:
    from raykeeper.collect.settings import UpkeepPolicy

_VARIABLE = re.compile(r"([A-Za-z_]\w*)=(.*)", re.ASCII | re.DOTALL)


def _variables(_context: click.Context, _parameter: click.Parameter, given: tuple[str, ...]) -> Any:
    matches = [_VARIABLE.fullmatch(one) for one in given]
    if not all(matches):
        raise click.BadParameter("write NAME=VALUE.")
    return tuple((match[1], match[2]) for match in matches if match)


def _group(_context: click.Context, _parameter: click.Parameter, given: str) -> int | str | None:
    if given == "auto":
        return given
    if not re.fullmatch(r"none|[0-9]{1,10}", given) or (given != "none" and int(given) >= 1 << 31):
        raise click.BadParameter("give a group's number, or `none`.")
    return None if given == "none" else int(given)


def _directory(_context: click.Context, _parameter: click.Parameter, given: str | None) -> str | None:
    if given is not None and not (given.startswith("/") and given.strip("/")):
        raise click.BadParameter("give an absolute path below /, as the pod sees it.")
    return given and posixpath.normpath(given)


def _archive(context: click.Context, parameter: click.Parameter, given: str | None) -> str | None:
    from raykeeper.archive.stores.location import is_bucket_url

    if given and is_bucket_url(given):
        return given
    return _directory(context, parameter, given and given.removeprefix("file://"))


@click.command("inject", short_help="Add the collector to a KubeRay manifest.")
@click.argument("file", type=click.Path(exists=True, dir_okay=False, allow_dash=True), default="-")
@click.option(
    "--archive",
    metavar="PATH_OR_URL",
    envvar="RAYKEEPER_ARCHIVE",
    callback=_archive,
    help="A bucket's URL, or a directory on a volume that Ray mounts. With --claim, where to mount it. "
    "Also $RAYKEEPER_ARCHIVE.",
)
@click.option(
    "--claim",
    metavar="NAME",
    callback=kubernetes_name,
    help="The volume claim that holds the archive. [default: without --archive, raykeeper-archive]",
)
@click.option(
    "--secret",
    metavar="NAME",
    callback=kubernetes_name,
    help="A Secret whose keys become the collector's variables, such as AWS_ACCESS_KEY_ID.",
)
@click.option(
    "--service-account",
    metavar="NAME",
    callback=kubernetes_name,
    help="For a cloud role, in pods that name no account. Ray runs as it too.",
)
@click.option(
    "--env",
    metavar="NAME=VALUE",
    multiple=True,
    callback=_variables,
    help="A variable for the collector, such as AWS_REGION. May be repeated. Not for secrets.",
)
@click.option(
    "--image",
    metavar="IMAGE",
    help="An image with raykeeper and sh on its PATH, the same user as Ray's, and CA certificates "
    "if the archive is a bucket. [default: Ray's container's]",
)
@click.option("--cluster", metavar="NAME", help="The name to file runs under. [default: the resource's]")
@click.option(
    "--temp-dir", metavar="DIR", callback=_directory, help="Where Ray logs. [default: what the manifest says]"
)
@click.option(
    "--share-processes",
    is_flag=True,
    help="Let each pod's containers see one another's processes, so that exits and memory are recorded.",
)
@click.option(
    "--allow-stacks",
    is_flag=True,
    help="As --share-processes, and let the collector take Ray's stacks even under Yama, as on Ubuntu.",
)
@click.option(
    "--gang-scheduled",
    is_flag=True,
    help="Request no CPU or memory: KubeRay sizes a gang without sidecars. [default: by the labels]",
)
@click.option(
    "--fs-group",
    metavar="GID|none",
    default="auto",
    callback=_group,
    help="The group that is given the claim, in pods that set no fsGroup. "
    "[default: 100, or none where it could change other files]",
)
@upkeep_options
def command(file: str, upkeep: UpkeepPolicy, **options: Any) -> None:
    """Print FILE with the collector added to each RayCluster, RayJob, RayCronJob and RayService.

    Comments, layout and other documents stay as they are, and injecting twice is the same as once.
    Without FILE, or with -, it reads standard input. It needs Kubernetes 1.29 and KubeRay 1.1.

    \b
    Example:
      raykeeper inject ray.yaml --claim raykeeper-archive | kubectl apply -f -
      raykeeper inject ray.yaml --archive s3://logs/ray --secret s3-keys --image my/raykeeper:1
    """
    from raykeeper.kube.inject.manifest import MOST_BYTES, inject
    from raykeeper.kube.inject.settings import InjectSettings

    settings = InjectSettings(**options, upkeep=tuple(upkeep.words()), trims=upkeep.trims)
    with click.open_file(file, "rb") as stream:
        if stream.isatty():
            raise UsageError("Name a manifest, or pipe one in: raykeeper inject ray.yaml")
        content = stream.read(MOST_BYTES + 1)
    result = inject(content, "Standard input" if file == "-" else file, settings)
    click.echo(result.text.encode(), nl=False)
    for note in result.notes:
        say(note)
    if not result.changed:
        say("The collector is already there. Nothing was changed.")
        return
    say(f"Added the collector to {', '.join(result.changed)}.")
    say(
        "It needs Kubernetes 1.29 and KubeRay 1.1: with earlier ones Ray does not start. "
        "Once the pods run, check it with `raykeeper doctor --kubernetes`."
    )
    if not settings.image:
        say("It runs in Ray's image, and records nothing unless raykeeper is installed there. See --image.")
    if claim := settings.archive_claim:
        say(f"The pods will wait until the claim {claim} exists. For several nodes it must be ReadWriteMany.")
