"""Applies every rule to one passage, and ranks what they find."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import replace

from raykeeper.diagnose.model import Certainty, Finding
from raykeeper.diagnose.rules import CAUSES
from raykeeper.diagnose.text.advice import for_a_crash, name_of_raiser
from raykeeper.diagnose.text.frames import crashed_frame
from raykeeper.diagnose.text.passage import Passage
from raykeeper.diagnose.text.signs import CauseMatch, SignDepth
from raykeeper.diagnose.text.tracebacks import raised_around

_MOST_FINDINGS = 4
# These say where an error was raised, and not what it means.
_UNSPECIFIC = ("user-exception", "actor-init-error", "engine-dead")


def matches_in(passage: Passage) -> list[CauseMatch]:
    """At most one for each cause, the root first."""
    found = []
    for cause in CAUSES.values() if passage else ():
        hits = [CauseMatch(cause, sign, hit) for sign in cause.signs if (hit := sign.search(passage))]
        found += [_placed(min(hits, key=lambda match: match.depth), passage)] if hits else []
    found = [one for one in found if not _is_the_users_own(one)]
    found.sort(key=lambda match: (match.depth, match.hit.position))
    if found and (better := next((one for one in found[1:] if _explains(one, found[0], passage)), None)):
        found.remove(better)
        found.insert(0, better)
    return found


def _is_the_users_own(match: CauseMatch) -> bool:
    """Programs use Redis and pickle themselves, and get the same words as Ray does."""
    raised = match.hit.raised
    is_about_ray = match.cause.id.startswith(("redis-", "pickle-"))
    return is_about_ray and raised is not None and raised.is_outside_ray and not raised.is_wrapper


def _explains(other: CauseMatch, first: CauseMatch, passage: Passage) -> bool:
    """Whether `other` is the root, although signs like `first` are usually nearer to it."""
    if first.cause.id in other.sign.beats:
        return True
    if first.sign.is_echo:
        return _is_the_peers_failure(other, first)
    if first.cause.id in _UNSPECIFIC:
        return _names_the_error(other, first)
    if first.cause.id == "ray-check-failed":
        # Ray also asserts that Redis answers, that a port is free and that an agent has started.
        is_same_line = passage.index_at(other.hit.position) == passage.index_at(first.hit.position)
        is_specific = other.cause.id != "native-crash" and other.depth < SignDepth.HINT
        return is_same_line and is_specific and other.hit.position > first.hit.position
    return False


def _is_the_peers_failure(other: CauseMatch, echo: CauseMatch) -> bool:
    """It came before the echo, or is another rank's in the same report."""
    ours, theirs = echo.hit.raised, other.hit.raised
    if other.sign.is_echo or (theirs and (theirs.is_echo or theirs.aside or _is_one_error(other, echo))):
        return False
    is_a_failure = other.depth <= SignDepth.EXCEPTION or bool(theirs and theirs.rank and theirs.is_fault)
    is_together = bool(ours and theirs and ours.report == theirs.report)
    return is_a_failure and (is_together or other.hit.position < echo.hit.position)


def _names_the_error(other: CauseMatch, first: CauseMatch) -> bool:
    """A rule knows the words of the very exception that `first` can only repeat."""
    raised = first.hit.raised
    if raised is None or not raised.is_fault:
        return first.cause.id != "engine-dead" and other.cause.id == "engine-dead"
    if other.cause.id in _UNSPECIFIC or other.depth >= SignDepth.HINT:
        return False
    return _is_one_error(other, first) and (other.sign.certainty != "possible" or bool(raised.library))


def _is_one_error(one: CauseMatch, other: CauseMatch) -> bool:
    return bool(one.hit.raised and other.hit.raised and one.hit.raised.line == other.hit.raised.line)


def _placed(match: CauseMatch, passage: Passage) -> CauseMatch:
    """With the exception, or the stack of the crash, that its words are part of."""
    hit = match.hit
    if hit.raised:
        return match
    index = passage.index_at(hit.position)
    if match.cause.id == "native-crash" and (crashed := crashed_frame(passage, index)):
        at, frame = crashed
        where = "" if frame.library else frame.place
        quotes = (*hit.quotes, passage.quote(at))
        return replace(match, hit=replace(hit, quotes=quotes, where=where, fix=for_a_crash(frame)))
    return replace(match, hit=replace(hit, raised=raised_around(passage, index)))


def as_finding(match: CauseMatch, subject: str, certainty: Certainty | None = None) -> Finding:
    certainty = certainty or match.sign.certainty
    raised = match.hit.raised
    is_placed = match.depth >= SignDepth.PROCESS or not match.where or match.where in match.summary
    return Finding(
        cause=match.cause.id,
        certainty=certainty,
        subject=subject,
        summary=match.summary if is_placed else f"{match.summary} It was at {match.where}.",
        evidence=match.hit.quotes,
        fix=match.fix,
        to_settle=None if certainty == "certain" else match.cause.to_settle,
        error=str(raised) if raised else None,
        where=match.where or None,
        library=(raised.library or None) if raised else None,
        names=tuple(filter(None, [name_of_raiser(raised) if raised else None])),
    )


def certainty_among(matches: Sequence[CauseMatch]) -> Certainty:
    """The first is certain only if nothing else in the text could be a root."""
    rivals = any(
        match.depth < SignDepth.CRASH or _is_a_later_error(match, matches[0]) for match in matches[1:]
    )
    return "likely" if matches[0].sign.certainty == "certain" and rivals else matches[0].sign.certainty


def _is_a_later_error(match: CauseMatch, first: CauseMatch) -> bool:
    """The program may have survived the first, and failed of this."""
    raised, earlier = match.hit.raised, first.hit.raised
    if raised is None or not raised.is_fault or raised.is_echo or match.hit.position <= first.hit.position:
        return False
    return earlier is None or earlier.type != raised.type


def _repeats(match: CauseMatch, first: CauseMatch) -> bool:
    return match.cause.id in _UNSPECIFIC or _is_one_error(match, first)


def findings_in(passage: Passage) -> list[Finding]:
    """What text alone can say. Symptoms of the first finding are folded into it."""
    matches = matches_in(passage)
    if not matches:
        return []
    others = [
        match for match in matches[1:] if match.depth < SignDepth.SYMPTOM and not _repeats(match, matches[0])
    ]
    return [
        as_finding(matches[0], passage.source, certainty_among(matches)),
        *(as_finding(match, passage.source, "possible") for match in others[: _MOST_FINDINGS - 1]),
    ]
