"""Compares two runs or jobs, for `diff`."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass

from raykeeper.diagnose.briefs.reading import brief_of
from raykeeper.diagnose.differences import AREAS, Difference, Setup, differences, job_named, setups_of
from raykeeper.history.jobs import SettledJob
from raykeeper.history.model import Gap
from raykeeper.history.refs import as_arguments
from raykeeper.history.runview import RunView
from raykeeper.history.selection import Selection
from raykeeper.redact.launches import is_partial


@dataclass(frozen=True)
class Comparison:
    """What differs between two runs or jobs, which are named as REFs. `gaps` could not be compared."""

    good: str
    bad: str
    differences: Sequence[Difference]
    gaps: Sequence[Gap]


def compare(good: Selection, bad: Selection) -> Comparison:
    names, sides = (
        (as_arguments(good), as_arguments(bad)),
        [(one.view, job_named(one)) for one in (good, bad)],
    )
    setups: list[Setup] = [
        {"outcome": _outcome(*side), **setup} for side, setup in zip(sides, setups_of(*sides), strict=True)
    ]
    gaps = [
        Gap("unrecorded", f"These are not on record for {name}, and were not compared: {', '.join(lacking)}.")
        for name, setup in zip(names, setups, strict=True)
        if (lacking := [area for area in AREAS if area not in setup])
    ]
    if all(is_partial(setup.get("command", {}).get("command", "")) for setup in setups):
        gaps.append(Gap("unrecorded", "What is masked or cut in the commands was not compared."))
    return Comparison(*names, differences(*setups), gaps)


def _outcome(view: RunView, job: SettledJob | None) -> dict[str, str]:
    run = brief_of(view)
    own = (one.brief for one in run.jobs if job and job.name in (one.row["submission_id"], one.row["job_id"]))
    brief = next(own, run.brief)
    cause = {"cause": f"{brief.cause.id}: {brief.cause.summary}"} if brief.cause else {}
    return {"outcome": brief.outcome, **cause}
