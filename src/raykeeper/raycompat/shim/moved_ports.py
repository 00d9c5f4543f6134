"""Leads Ray's clients to the dashboard of the command's own `ray start`, if `run` has moved its port."""

from __future__ import annotations

import sys
from typing import Any


def patch(utils: Any) -> None:
    find = utils.get_address_for_submission_client

    def get_address_for_submission_client(address: str | None) -> Any:
        # `command_clusters.py` sets it, perhaps after this module has been imported.
        moved = getattr(sys.modules["ray"], "_raykeeper_moved", None)
        return moved(find(address)) if moved else find(address)

    utils.get_address_for_submission_client = get_address_for_submission_client
