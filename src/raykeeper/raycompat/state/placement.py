"""Which actors and placement groups Ray never found a node for, going by their rows."""

from __future__ import annotations

from collections.abc import Mapping

from raykeeper.raycompat.state.schemas import Row
from raykeeper.wording import counted


def unplaced_request(kind: str, row: Row) -> str | None:
    """What it is and what it asked for, or None if it was placed or that is not known."""
    if kind == "actors":
        death = (row["death_cause"] or {}).get("actor_died_error_context") or {}
        is_waiting = row["state"] == "PENDING_CREATION" or death.get("never_started")
        if not is_waiting or row["node_id"] or not row["required_resources"]:
            return None
        return f"the actor {row['class_name']}, which asked for {resources_text(row['required_resources'])}"
    bundles, latency = row["bundles"] or [], (row["stats"] or {}).get("end_to_end_creation_latency_us")
    if not bundles or str(latency) != "0" or any(bundle.get("node_id") for bundle in bundles):
        return None
    total: dict[str, float] = {}
    for bundle in bundles:
        for name, amount in (bundle.get("unit_resources") or {}).items():
            total[name] = total.get(name, 0) + amount
    return f"a placement group, which asked for {resources_text(total)} in {counted(len(bundles), 'bundle')}"


def asked_at(row: Row) -> float | None:
    """Only a placement group's row tells."""
    nanoseconds = str((row.get("stats") or {}).get("creation_request_received_ns"))
    return int(nanoseconds) / 1e9 or None if nanoseconds.isdecimal() else None


def resources_text(resources: Mapping[str, float]) -> str:
    return " and ".join(f"{amount:g} {name}" for name, amount in sorted(resources.items()))
