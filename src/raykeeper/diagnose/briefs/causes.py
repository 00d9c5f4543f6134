"""Cuts a run's verdict down to one cause for the run and one for each job. No I/O."""

from __future__ import annotations

import re
import sys
import textwrap
from collections.abc import Mapping, Sequence

from raykeeper.diagnose.briefs.model import THE_RUN, BriefCause
from raykeeper.diagnose.model import Finding
from raykeeper.history.jobs import SettledJob
from raykeeper.redact.launches import secrets_among
from raykeeper.redact.masker import RecordMasker

_LONGEST_SUMMARY = 240
_SIGNAL = re.compile(r"SIG[A-Z]+")
_FOLDERS = re.compile(r"(?<![\w.])/\S{0,500}/(?=[^\s/]{1,200}\.py:\d)")
_SENTENCE_END = re.compile(r"(?<=[^.]\.) (?=[A-Z`])")


def causes_in(
    findings: Sequence[Finding], jobs: Sequence[SettledJob], hosts: Mapping[str, str | None]
) -> dict[str, BriefCause]:
    """`hosts` are by node. That of "" is the one for a finding with no node."""
    telling = [found for found in findings if found.outcome != "recovered"]
    chosen = {job.name: next((one for one in findings if _has_ended(one, job)), None) for job in jobs}
    chosen[THE_RUN] = telling[0] if telling else None
    masker = RecordMasker(secrets_among(sys.argv))  # Under `run`, those of its command.
    return {name: _in_brief(found, hosts, masker) for name, found in chosen.items() if found}


def _has_ended(found: Finding, job: SettledJob) -> bool:
    if job.end.outcome in ("running", "succeeded"):
        return False
    if found.ended:
        return job.name in found.ended
    return found.outcome == "fatal" and job.row["job_id"] in found.jobs


def _in_brief(found: Finding, hosts: Mapping[str, str | None], masker: RecordMasker) -> BriefCause:
    place = found.where and found.where.rpartition("/")[2]
    summary = _FOLDERS.sub("", _SENTENCE_END.split(found.summary, 1)[0])
    if found.error:
        summary = found.error + (f" ({place})" if place else "")
    if (
        found.names
        and not found.names[0].startswith("actor ")
        and found.names[0].lower() not in summary.lower()
    ):
        summary = f"{found.names[0]}: {summary}"
    # Two bugs are two causes, though both are exceptions.
    likeness = f"{(found.error or '').partition(':')[0]} {place or ''}" if found.error else ""
    if found.cause == "native-crash":
        likeness = place or " ".join(_SIGNAL.findall(found.summary)[:1])
    elif found.cause == "gpu-fault":
        likeness = str(found.xid)
    elif found.cause == "worker-killed":
        likeness = " ".join(_SIGNAL.findall(found.summary)[:1])
    return BriefCause(
        found.cause,
        textwrap.shorten(masker.text(summary), _LONGEST_SUMMARY, placeholder="..."),
        likeness,
        hosts.get(found.node or "") if len(found.nodes) < 2 else None,
        found.outcome == "fatal",
        found.certainty == "certain",
        found.level == "node",
    )
