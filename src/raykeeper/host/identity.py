"""Which machine, pod or Slurm job this process is in."""

from __future__ import annotations

import contextlib
import os
import socket
from collections.abc import Mapping
from pathlib import Path

SERVICE_ACCOUNT = Path("/var/run/secrets/kubernetes.io/serviceaccount")
_OF_A_POD = {
    "pod": "POD_NAME",
    "namespace": "POD_NAMESPACE",
    "pod_uid": "POD_UID",
    "kubernetes_node": "NODE_NAME",
}
_FROM_ENVIRONMENT = {
    "slurm_job": "SLURM_JOB_ID",
    "slurm_array_job": "SLURM_ARRAY_JOB_ID",
    "slurm_array_task": "SLURM_ARRAY_TASK_ID",
    "slurm_restart": "SLURM_RESTART_COUNT",
}


def host_facts(
    environment: Mapping[str, str] = os.environ, account: Path = SERVICE_ACCOUNT
) -> dict[str, str]:
    facts = {"host": socket.gethostname(), "ip": environment.get("POD_IP") or _first_address()}
    facts["gpu_driver"] = _gpu_driver()
    facts.update(pod_facts(environment, account))
    facts.update({fact: environment[name] for fact, name in _FROM_ENVIRONMENT.items() if name in environment})
    return {fact: value for fact, value in facts.items() if value}


def pod_facts(environment: Mapping[str, str], account: Path) -> dict[str, str]:
    facts = {}
    if "KUBERNETES_SERVICE_HOST" in environment:
        facts["pod"] = socket.gethostname().partition(".")[0]
        with contextlib.suppress(OSError, ValueError):
            facts["namespace"] = (account / "namespace").read_text().strip()
    return facts | {fact: environment[name] for fact, name in _OF_A_POD.items() if environment.get(name)}


def _gpu_driver() -> str:
    for module in ("nvidia", "amdgpu"):
        with contextlib.suppress(OSError, ValueError):
            return f"{module} {Path('/sys/module', module, 'version').read_text().strip()}"
    return ""


def _first_address() -> str:
    """A guess that sends nothing. The address that Ray chose is read from its logs, and wins."""
    import psutil

    with contextlib.suppress(OSError):
        for addresses in psutil.net_if_addrs().values():
            for address in addresses:
                if address.family == socket.AF_INET and not address.address.startswith("127."):
                    return address.address
    return ""
