"""Options of the commands that read Kubernetes. Those that kubectl has mean the same here."""

from __future__ import annotations

import functools
import re
from collections.abc import Callable
from dataclasses import dataclass, fields
from pathlib import Path
from typing import TYPE_CHECKING, Any

import click

if TYPE_CHECKING:
    from raykeeper.kube.client import KubeClient

_NAME = re.compile(r"[a-z0-9]([-a-z0-9.]{0,251}[a-z0-9])?")


@dataclass(frozen=True)
class KubeOptions:
    """The Kubernetes cluster, namespace and Ray cluster that the user named."""

    kubeconfig: Path | None
    context: str | None
    namespace: str | None
    ray_cluster: str | None
    platform_namespace: str | None

    def connect(self, timeout: float = 10) -> KubeClient:
        from raykeeper.kube.client import connect

        return connect(self.kubeconfig, self.context, self.namespace, timeout=timeout)


def kubernetes_name(_context: click.Context, _parameter: click.Parameter, value: str | None) -> str | None:
    if value is not None and not _NAME.fullmatch(value):
        raise click.BadParameter("names in Kubernetes are made of lower-case letters, digits, '-' and '.'.")
    return value


_OPTIONS = (
    click.option(
        "--kubernetes", is_flag=True, help="Look at KubeRay or Domino. Each Kubernetes option implies it."
    ),
    click.option(
        "--kubeconfig",
        metavar="FILE",
        type=click.Path(exists=True, dir_okay=False, path_type=Path),
        help="[default: $KUBECONFIG, else ~/.kube/config, else the pod's service account]",
    ),
    click.option("--context", metavar="NAME", help="[default: the kubeconfig's current context]"),
    click.option(
        "--namespace",
        "-n",
        metavar="NAME",
        callback=kubernetes_name,
        help="Where Ray runs. [default: the context's]",
    ),
    click.option(
        "--ray-cluster",
        metavar="NAME",
        callback=kubernetes_name,
        help="Only this RayCluster. [default: all in the namespace]",
    ),
    click.option(
        "--platform-namespace",
        metavar="NAME",
        callback=kubernetes_name,
        help="On Domino, where Nucleus runs. [default: X-platform beside X-compute, else domino-platform]",
    ),
)


def kube_options(command: Callable[..., None]) -> Callable[..., None]:
    """Gives `command` one argument, `kube`: its `KubeOptions`, or None if Kubernetes was not asked for."""

    @functools.wraps(command)
    def with_choice(*arguments: Any, kubernetes: bool, **options: Any) -> None:
        given = {field.name: options.pop(field.name) for field in fields(KubeOptions)}
        wanted = kubernetes or any(value is not None for value in given.values())
        command(*arguments, kube=KubeOptions(**given) if wanted else None, **options)

    decorated: Callable[..., None] = with_choice
    for option in reversed(_OPTIONS):
        decorated = option(decorated)
    return decorated
