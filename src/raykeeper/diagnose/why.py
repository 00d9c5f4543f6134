"""The two ways in: something in an archive, or pasted text."""

from __future__ import annotations

import contextlib
import re
from collections.abc import Callable

from raykeeper.diagnose.gathering import Gatherer
from raykeeper.diagnose.linking import diagnose
from raykeeper.diagnose.model import Finding, Verdict
from raykeeper.diagnose.passage import Passage, decode
from raykeeper.diagnose.reading import findings_in
from raykeeper.errors import RefError
from raykeeper.history.archive import Archive
from raykeeper.history.model import Gap
from raykeeper.history.overview import Place
from raykeeper.history.selection import Selection

MOST_TEXT = 1 << 20
_IDS = re.compile(r"(?:workerid:|worker_id=|nodeid:|node_id=|\(id:)([0-9a-f]{56})|(raysubmit_\w{16})")
_MOST_IDS = 6
_CERTAINTIES = ("certain", "likely", "possible")


def why(selection: Selection) -> Verdict:
    """Why a run failed, or what befell one node, pod, job, worker, task or actor in it."""
    is_machine = selection.kind in ("node", "pod")
    own = {directory.place.sites for directory in selection.directories()} if is_machine else set()

    def near(place: Place) -> bool:
        """A node's fate is in its own logs and the head's, however many other nodes there are."""
        return place.sites in own or place.has_head

    gatherer = Gatherer(selection.view, near if own or selection.kind == "pod" else None)
    findings = diagnose(gatherer.gather(), _concerning(selection), every_pod=is_machine)
    return Verdict(tuple(findings), tuple(gatherer.gaps), selection.view.key.run)


def why_text(text: str | bytes, source: str = "text", archive: Archive | None = None) -> Verdict:
    """Read pasted error text. If it names a worker, node or job that the archive has, ask that too."""
    text = decode(text) if isinstance(text, bytes) else text
    gaps = []
    first_line = 1
    if len(text) > MOST_TEXT:
        cut = text.find("\n", len(text) - MOST_TEXT) + 1 or len(text) - MOST_TEXT
        first_line, text = text.count("\n", 0, cut) + 1, text[cut:]
        gaps.append(
            Gap("limit", f"Only the last {MOST_TEXT >> 20} MiB of {source} was read, from line {first_line}.")
        )
    passage = Passage.of(source, text, first_line)
    findings = findings_in(passage)
    recorded = _from_archive(passage, archive) if archive else None
    if recorded is None:
        return Verdict(tuple(findings), tuple(gaps))
    # The archive knows the cause, where the text knows only the symptom. But Slurm's words are not in it.
    surer = [
        f
        for f in findings[:1]
        if _CERTAINTIES.index(f.certainty) < _CERTAINTIES.index(recorded.findings[0].certainty)
    ]
    known = {found.cause for found in surer}
    return Verdict(
        (*surer, *(f for f in recorded.findings if f.cause not in known)),
        (*gaps, *recorded.gaps),
        recorded.run,
    )


def _from_archive(passage: Passage, archive: Archive) -> Verdict | None:
    spans = [match.span(match.lastindex or 0) for match in _IDS.finditer(passage.flat)]
    for ref in list(dict.fromkeys(passage.squashed[start:end] for start, end in spans))[:_MOST_IDS]:
        with contextlib.suppress(RefError):
            if (verdict := why(archive.find(ref))).findings:
                return verdict
    return None


def _concerning(selection: Selection) -> Callable[[Finding], bool]:
    if selection.kind == "run":
        return lambda _: True
    if selection.kind == "node":
        return lambda found: (
            selection.id in (found.node, *found.nodes)
            or any(selection.id[:12] in name for name in found.casualties)
        )
    if selection.kind == "pod":
        inside = {node.id for node in selection.nodes()}
        return lambda found: (
            found.pod == selection.id
            or found.node in inside
            or any(node[:12] in name for node in inside for name in found.casualties)
        )
    rows = selection.rows()
    jobs = {row.get("job_id") for row in rows}
    if selection.kind in ("job", "submission"):
        name = f"job {selection.id}"
        return lambda found: name in (found.subject, *found.casualties) or not jobs.isdisjoint(found.jobs)
    workers = {log.labels.get("worker") for log in selection.files()} | {row.get("worker_id") for row in rows}
    nodes = {row.get("node_id") for row in rows} - {None}
    never_ran = not any(workers)
    return lambda found: (
        (never_ran and not jobs.isdisjoint(found.jobs))
        or not workers.isdisjoint(found.workers)
        or (found.level == "node" and not nodes.isdisjoint((found.node, *found.nodes)))
    )
