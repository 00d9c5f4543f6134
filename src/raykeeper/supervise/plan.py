"""Everything about a supervised node that can be settled, or refused, before any process starts."""

from __future__ import annotations

import os
import resource
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from pathlib import Path

from raykeeper.archive.keys import check_cluster_name
from raykeeper.archive.permissions import explain_denial
from raykeeper.errors import RaykeeperError, UsageError
from raykeeper.raycompat.auth import find_token
from raykeeper.raycompat.export_switch import with_exports
from raykeeper.raycompat.install import find_ray, ray_version
from raykeeper.raycompat.options import (
    EMBEDDED_STORE_SINCE,
    PROMPT_KEEPALIVE,
    StartOptions,
    embedded_store_environment,
    supervised_options,
    with_system_config,
)
from raykeeper.raycompat.ports import DEFAULT_GCS_PORT

# These are for raykeeper alone. Ray's workers would inherit them.
_OURS = ("NOTIFY_SOCKET", "WATCHDOG_USEC", "WATCHDOG_PID", "RAYKEEPER_NOTIFY")


@dataclass(frozen=True)
class NodePlan:
    cluster: str
    ray: Path
    options: StartOptions
    environment: Mapping[str, str]
    open_files: tuple[int, int]  # The user's limit, from before the collector raises it.
    gateway: bool = False  # Whether to put one before the dashboard, if there is a dashboard.
    own_exports: bool = False  # We have switched on Ray's export files.
    gateway_address: str = ""  # What clients are told, if not where it listens.
    gateway_options: tuple[str, ...] = ()
    program: tuple[str, ...] = ()  # To run in place of `ray`.

    @property
    def role(self) -> str:
        return "head" if "--head" in self.options.given() else "worker"

    @property
    def head_address(self) -> str | None:
        """Where a worker joins, unless Ray is left to find that out."""
        address = self.options.given().get("--address", "")
        return address if self.role == "worker" and ":" in address and "://" not in address else None

    @property
    def gcs_port(self) -> int | None:
        port = self.options.given().get("--port", str(DEFAULT_GCS_PORT))
        return (
            (int(port) or None) if self.role == "head" and port.isdecimal() and int(port) < 1 << 16 else None
        )

    @property
    def identity(self) -> str:
        """Two starts with the same identity mean the same node, whatever their other options."""
        given = self.options.given()
        where = self.gcs_port if self.role == "head" else given.get("--address")
        return f"{self.role} {where} {given.get('--temp-dir', '')} {given.get('--node-name', '')}"

    @property
    def argv(self) -> list[str]:
        return [*(self.program or [str(self.ray)]), "start", *self.options.words]

    def with_environment(self, more: Mapping[str, str]) -> NodePlan:
        return replace(self, environment={**self.environment, **more})

    def without_secrets(self, text: str) -> str:
        secrets = (
            self.options.given().get("--redis-password"),
            self.environment.get("RAY_REDIS_PASSWORD"),
            find_token(self.environment),
        )
        for secret in filter(None, secrets):
            text = text.replace(secret, "[secret]")
        return text


def make_plan(ray_words: Sequence[str], *, cluster: str | None, state_dir: Path | None) -> NodePlan:
    options = with_system_config(supervised_options(ray_words), PROMPT_KEEPALIVE, os.environ)
    name = check_cluster_name(cluster or "default")
    ray = find_ray()
    environment = {name: value for name, value in os.environ.items() if name not in _OURS}
    if environment.get("RAY_START_HOOK", "").startswith("raykeeper_hook."):
        del environment["RAY_START_HOOK"]  # It would start a second collector beside ours.
    if state_dir is not None:
        environment |= embedded_store_environment(_prepare_state_dir(state_dir, ray, options))
    exporting = with_exports(options, environment, ray) if "--head" in options.given() else None
    open_files = resource.getrlimit(resource.RLIMIT_NOFILE)
    return NodePlan(name, ray, exporting or options, environment, open_files, own_exports=bool(exporting))


def _prepare_state_dir(state_dir: Path, ray: Path, options: StartOptions) -> str:
    if "--head" not in options.given():
        raise UsageError("--state-dir is for the head. A worker has no state to keep.")
    if os.environ.get("RAY_REDIS_ADDRESS"):
        raise UsageError(
            "RAY_REDIS_ADDRESS is set, so the head keeps its state in Redis. Leave --state-dir out."
        )
    version = ray_version(ray)
    if version is not None and version < EMBEDDED_STORE_SINCE:
        raise RaykeeperError(
            f"--state-dir needs Ray {'.'.join(map(str, EMBEDDED_STORE_SINCE))} or later, and {ray} is "
            f"{'.'.join(map(str, version))}. Upgrade Ray, or keep the state in Redis with RAY_REDIS_ADDRESS."
        )
    path = state_dir.absolute()
    try:
        path.mkdir(mode=0o700, parents=True, exist_ok=True)
        if not os.access(path, os.W_OK | os.X_OK):
            raise PermissionError
    except PermissionError:
        raise RaykeeperError(explain_denial("write to", path, "--state-dir")) from None
    return str(path)
