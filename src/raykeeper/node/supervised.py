"""This host's supervised nodes, as `stop`, `clean`, `doctor`, `bundle` and `--trim-local` see them."""

from __future__ import annotations

import os
from pathlib import Path

from raykeeper.cleanup.leftovers.model import SupervisedNode
from raykeeper.errors import RaykeeperError, UsageError
from raykeeper.node.process_tree import NodeProcesses
from raykeeper.node.slots import Slot, runtime_path
from raykeeper.node.status.overview import occupied_slots


def existing_slots() -> list[Slot]:
    # Looking would make the directory, and a plan changes nothing.
    if not os.path.lexists(runtime_path()):
        return []
    try:
        return occupied_slots()
    except RaykeeperError:
        return []  # `start` refuses such a directory too, and a node without a record is never stopped.


def supervised_nodes() -> list[SupervisedNode]:
    nodes = []
    for slot in existing_slots():
        node, status = slot.record.node, slot.read_status()
        supervisor = slot.record.supervisor if slot.is_supervised_here() else None
        nodes.append(
            SupervisedNode(
                slot.name,
                supervisor,
                processes=(
                    *filter(None, [supervisor]),
                    *(NodeProcesses(slot, node).family() if node else ()),
                ),
                session=Path(node.session_dir) if node and node.session_dir else None,
                address=(status and status.gcs_address) or "",
            )
        )
    return nodes


def slots_to_stop(name: str | None, cluster: str | None, *, every: bool) -> list[Slot]:
    slots = occupied_slots(None if name else cluster)
    names = ", ".join(slot.name for slot in slots)
    if name and slots and name not in (slot.name for slot in slots):
        raise RaykeeperError(f"No node named {name} runs on this host. There is: {names}.")
    # Under --peers, one supervisor has several slots.
    supervisors = {slot.record.supervisor or slot.name for slot in slots if name in (None, slot.name)}
    chosen = [slot for slot in slots if (slot.record.supervisor or slot.name) in supervisors]
    if len(supervisors) > 1 and not every:
        raise UsageError(f"This host has several nodes: {names}. Name one, or add --all.")
    # Workers first, so that their head is still there to hear that they are leaving.
    order = {"head": 1, "peer": 2}
    return sorted(chosen, key=lambda slot: order.get(slot.record.identity.partition(" ")[0], 0))
