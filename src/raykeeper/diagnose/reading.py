"""Applies every rule to one passage, and ranks what they find."""

from __future__ import annotations

from collections.abc import Sequence

from raykeeper.diagnose.model import Certainty, Finding
from raykeeper.diagnose.passage import Passage
from raykeeper.diagnose.rules import CAUSES
from raykeeper.diagnose.signs import Depth, Match

_MOST_FINDINGS = 4


def matches_in(passage: Passage) -> list[Match]:
    """At most one for each cause, the root first."""
    found = []
    for cause in CAUSES.values() if passage else ():
        hits = [Match(cause, sign, hit) for sign in cause.signs if (hit := sign.search(passage))]
        found += [min(hits, key=lambda match: match.depth)] if hits else []
    found.sort(key=lambda match: (match.depth, match.hit.position))
    if found and (better := next((match for match in found if found[0].cause.id in match.sign.beats), None)):
        found.remove(better)
        found.insert(0, better)
    return found


def as_finding(match: Match, subject: str, certainty: Certainty | None = None) -> Finding:
    certainty = certainty or match.sign.certainty
    return Finding(
        cause=match.cause.id,
        certainty=certainty,
        subject=subject,
        summary=match.summary,
        evidence=match.hit.quotes,
        fix=match.cause.fix,
        to_settle=None if certainty == "certain" else match.cause.to_settle,
    )


def certainty_among(matches: Sequence[Match]) -> Certainty:
    """The first is certain only if nothing else in the text could be a root."""
    rivals = any(match.depth < Depth.CRASH for match in matches[1:])
    return "likely" if matches[0].sign.certainty == "certain" and rivals else matches[0].sign.certainty


def findings_in(passage: Passage) -> list[Finding]:
    """What text alone can say. Symptoms of the first finding are folded into it."""
    matches = matches_in(passage)
    if not matches:
        return []
    others = [
        match for match in matches[1:] if match.depth < Depth.SYMPTOM and match.cause.id != "user-exception"
    ]
    return [
        as_finding(matches[0], passage.source, certainty_among(matches)),
        *(as_finding(match, passage.source, "possible") for match in others[: _MOST_FINDINGS - 1]),
    ]
