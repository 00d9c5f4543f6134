"""Sizes a node by what the job has on it. Left alone, Ray takes the whole machine."""

from __future__ import annotations

import os

from raykeeper.host.allowance import Allowance, allowance
from raykeeper.host.pressure import free_bytes
from raykeeper.raycompat.options import StartOptions

# Ray's own share and bounds for the object store.
_STORE_SHARE = 0.3
_SMALLEST_STORE, _LARGEST_STORE = 80 << 20, 200 * 10**9


def sized_by_allocation(options: StartOptions) -> StartOptions:
    return sized(options, allowance(os.environ), free_bytes("/dev/shm"))


def sized(options: StartOptions, allowed: Allowance, shm_free: int | None) -> StartOptions:
    given = options.given()
    store = min(int(allowed.memory * _STORE_SHARE), _LARGEST_STORE)
    if shm_free is not None and "--plasma-directory" not in given:
        store = min(store, int(shm_free * 0.95))
    store = max(store, _SMALLEST_STORE)
    if given.get("--object-store-memory", "").isdecimal():
        store = int(given["--object-store-memory"])
    ours = {
        "--num-cpus": max(1, int(allowed.cpus)),
        "--num-gpus": allowed.gpus,
        "--object-store-memory": store,
        "--memory": max(allowed.memory - store, allowed.memory // 10),
    }
    words = (f"{name}={value}" for name, value in ours.items() if name not in given and value is not None)
    return StartOptions((*words, *options.words))
