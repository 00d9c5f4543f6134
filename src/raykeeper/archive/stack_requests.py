"""The one object through which a run's collectors are asked for stacks. It needs no Ray and no open port."""

from __future__ import annotations

from raykeeper.archive.keys import RunKey, new_id
from raykeeper.archive.stores.protocol import Store
from raykeeper.errors import MissingObjectError

_LONGEST_ID = 64


def ask_for_stacks(store: Store, run: RunKey, reason: str) -> str:
    """Returns the request. It replaces any earlier one, and sorts after it."""
    request = f"{new_id(latest_request(store, run))} {reason}"
    store.put(run.stack_request, request.encode())
    return request


def latest_request(store: Store, run: RunKey) -> str:
    if not store.is_remote:
        store.folders(run.catalog)  # NFS would otherwise answer from its cache for up to a minute.
    try:
        return store.get(run.stack_request)[:_LONGEST_ID].decode("ascii", "replace")
    except MissingObjectError:
        return ""
