"""Doctor's checks of a namespace: `gather` reads the facts, and `judge` decides without a call or a clock."""

from __future__ import annotations

from raykeeper.doctor.check import Check, one_for_each_id, unknown
from raykeeper.doctor.kubernetes.checks import (
    clusters,
    components,
    definitions,
    log_survival,
    network,
    pods,
    shared_memory,
    sidecars,
    stack_access,
    versions,
)
from raykeeper.doctor.kubernetes.fact_reader import gather
from raykeeper.doctor.kubernetes.facts import NamespaceFacts
from raykeeper.doctor.kubernetes.messages import condensed
from raykeeper.errors import error_text
from raykeeper.kube.client import KubeClient

_MODULES = (
    definitions,
    components,
    clusters,
    pods,
    network,
    shared_memory,
    log_survival,
    sidecars,
    stack_access,
    versions,
)


def examine(
    client: KubeClient,
    cluster: str | None = None,
    *,
    platform_namespace: str | None = None,
    workspace: str | None = None,
    seconds: float = 20,
) -> list[Check]:
    """Check the Ray clusters in the client's namespace, or the one called `cluster`, within `seconds`.

    `workspace` names the pod that connects to them. A read that fails or is late makes its checks unknown.
    KubeError is raised only if the API server cannot be asked at all.
    """
    return judge(
        gather(client, cluster, platform_namespace=platform_namespace, workspace=workspace, seconds=seconds)
    )


def judge(facts: NamespaceFacts) -> list[Check]:
    """One check for each id."""
    checks: list[Check] = []
    for module in _MODULES if facts.sites else (definitions,):
        try:
            checks += module.judge(facts)
        except Exception as error:
            # An object of an unforeseen shape costs only these checks.
            reason = f"Could not finish this check: {error_text(error)}"
            checks += [unknown(name, reason) for name in module.IDS]
    return one_for_each_id(checks, condensed)
