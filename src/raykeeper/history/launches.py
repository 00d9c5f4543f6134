"""Reads back what a run's command and its drivers were started with."""

from __future__ import annotations

from msgspec.structs import replace

from raykeeper.history.jobs import SettledJob
from raykeeper.history.record_streams import records_in
from raykeeper.history.runview import RunView
from raykeeper.records.launches import CHANNEL, LAUNCHES, Launch


def launch_of(view: RunView, job: SettledJob | None) -> Launch | None:
    """A job's own, or with no job that of the run's command."""
    if job is None:
        places = [
            place
            for place in view.places
            if "command" in place.facts and (place.has_head or not place.node_records)
        ]
    else:
        places = [
            place for place in view.places if any(node["id"] == job.node for node in place.node_records)
        ]
    wanted = job.pid if job else str(None)
    found = [
        one for one in records_in(view.open(places), CHANNEL, LAUNCHES, Launch) if str(one.pid) == wanted
    ]
    began = (job.row["start_time"] or 0) / 1000 if job else 0
    first = min((one for one in found if one.command), key=lambda one: abs(one.time - began), default=None)
    later = [one.checkout for one in found if first and one.time == first.time and not one.command]
    return replace(first, checkout=later[-1]) if first and later else first
