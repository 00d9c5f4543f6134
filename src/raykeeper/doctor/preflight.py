"""The checks that `run` and `start` make first: no threads, no processes, no network, and no exceptions.

They leave out whatever `ray start` itself refuses in plain words.
"""

from __future__ import annotations

import contextlib
from collections.abc import Callable, Mapping
from pathlib import Path

from raykeeper.doctor.check import Check
from raykeeper.doctor.host import capacity, temp_dir
from raykeeper.doctor.host.proxies import check_proxies
from raykeeper.raycompat.api.addresses import parse_address
from raykeeper.raycompat.logs.layout import default_temp_dir
from raykeeper.raycompat.process.options import StartOptions


def before_run(
    temp_parent: Path, environ: Mapping[str, str], ray_options: StartOptions, *, starts_ray: bool = True
) -> list[Check]:
    """What warns or fails for a private cluster. `run` settles its ports, token, proxies and CPUs itself."""

    def limits() -> list[Check]:
        host = capacity.gather_capacity(ray_options, environ)
        # A command that starts Ray itself may choose any size for the object store.
        knows_size = starts_ray or "--object-store-memory" in ray_options.given()
        checks = capacity.check_limits(host, environ, others_join=False)
        return [check for check in checks if knows_size or check.check != "shm-too-small"]

    return _trouble(lambda: temp_dir.examine_disk(temp_parent), limits)


def before_start(environ: Mapping[str, str], ray_options: StartOptions) -> list[Check]:
    """What warns or fails for a supervised node."""
    given = ray_options.given()

    def limits() -> list[Check]:
        host = capacity.gather_capacity(ray_options, environ)
        # Whoever passes --num-cpus has decided, and may mean to oversubscribe.
        cpus = [capacity.check_cpus(host)] if host.cpus_given is None else []
        return [*capacity.check_limits(host, environ, others_join="--head" in given), *cpus]

    return _trouble(
        lambda: temp_dir.examine_disk(Path(given.get("--temp-dir") or default_temp_dir())),
        limits,
        lambda: [check_proxies(environ, hosts_named(ray_options))],
    )


def hosts_named(options: StartOptions) -> list[str]:
    given = options.given()
    head = parse_address(given.get("--address", ""))
    return list(filter(None, (given.get("--node-ip-address"), head and head.host)))


def _trouble(*looks: Callable[[], list[Check]]) -> list[Check]:
    found: list[Check] = []
    for look in looks:
        with contextlib.suppress(Exception):  # Advice must never cost the user a start.
            found += look()
    return [check for check in found if check.is_trouble]
