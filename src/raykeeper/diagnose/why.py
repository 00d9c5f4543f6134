"""The entry points of `why`: for something in an archive, and for pasted text."""

from __future__ import annotations

import contextlib
import math
import re
from dataclasses import replace

from raykeeper.diagnose.changes import with_changes
from raykeeper.diagnose.ends.node_deaths import ORDINARY_ENDS
from raykeeper.diagnose.evidence.run import RunEvidenceReader
from raykeeper.diagnose.failure_graph import NOTICE
from raykeeper.diagnose.findings import VerdictScope, diagnose, ending_of
from raykeeper.diagnose.hangs.flight_recorder import with_flight_recorder
from raykeeper.diagnose.hangs.verdict import with_hangs
from raykeeper.diagnose.model import CERTAINTIES, Verdict
from raykeeper.diagnose.text.matcher import findings_in
from raykeeper.diagnose.text.passage import Passage, decode
from raykeeper.errors import RaykeeperError, RefError
from raykeeper.history.archive import Archive
from raykeeper.history.model import Gap
from raykeeper.history.overview import DirectorySummary
from raykeeper.history.selection import Selection

MOST_TEXT = 1 << 20
_IDS = re.compile(r"(?:workerid:|worker_id=|nodeid:|node_id=|\(id:)([0-9a-f]{56})|(raysubmit_\w{16})")
_MOST_IDS = 6
_MOST_EARLIER_RUNS = 4


def why(selection: Selection) -> Verdict:
    """Why a run failed, or what befell one node, pod, job, worker, task or actor in it."""
    verdict = own_verdict(selection)
    if selection.kind in ("run", "job", "submission", "name"):
        with contextlib.suppress(RaykeeperError):  # Trouble with another run must not cost this verdict.
            verdict = replace(verdict, findings=tuple(with_changes(selection.view, verdict.findings)))
    findings, gaps = list(verdict.findings), list(verdict.gaps)
    for earlier in map(own_verdict, selection.earlier[:_MOST_EARLIER_RUNS]):
        # Each run's collector may have been told of the same end of the container.
        findings += [found for found in earlier.findings if found not in findings]
        gaps += [gap for gap in earlier.gaps if gap not in gaps]
    if more := selection.earlier[_MOST_EARLIER_RUNS:]:
        gaps.append(Gap("limit", f"The pod is in {len(more)} older runs too. Name one with --in."))
    if selection.earlier:
        findings.sort(key=lambda found: found.cause in ORDINARY_ENDS)
    return replace(verdict, findings=tuple(findings), gaps=tuple(gaps))


def own_verdict(selection: Selection) -> Verdict:
    """From its own run alone."""
    is_machine = selection.kind in ("node", "pod")
    own = {directory.place.sites for directory in selection.directories()} if is_machine else set()

    def near(place: DirectorySummary) -> bool:
        """A node's fate is in its own logs and the head's, however many other nodes there are."""
        return place.sites in own or place.has_head

    if own or selection.kind == "pod":
        verdict = _verdict(selection, RunEvidenceReader(selection.view, near))
        # Whether a job fell with this node, or with another, only the other nodes' logs can tell.
        if not any(found.jobs or found.casualties for found in verdict.findings):
            return verdict
    return _verdict(selection, RunEvidenceReader(selection.view))


def _verdict(selection: Selection, gatherer: RunEvidenceReader) -> Verdict:
    question = _question(selection)
    evidence = gatherer.gather(question.job)
    jobs = list(filter(question.is_about, evidence.jobs))
    ids = {id for job in jobs for id in job.ids}
    standstills = gatherer.standstills(jobs, evidence.facts)
    findings = with_hangs(diagnose(evidence, question), standstills, question.wanted)
    findings = with_flight_recorder(findings, gatherer.flight_traces(jobs), question.wanted)
    findings = gatherer.usage().explain(
        list(map(gatherer.with_names, findings)),
        jobs,
        lambda found: question.wanted(found) and not (question.job and ids.isdisjoint(found.jobs)),
    )
    is_of_jobs = selection.kind == "run" or question.job
    ending = ending_of(evidence, question, findings) if is_of_jobs else None
    return Verdict(tuple(findings), tuple(gatherer.gaps), selection.view.key.run, ending)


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
        if CERTAINTIES.index(f.certainty) < CERTAINTIES.index(recorded.findings[0].certainty)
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


def _question(selection: Selection) -> VerdictScope:
    if selection.kind == "run":
        return VerdictScope()
    if selection.kind in ("job", "submission"):
        state = selection.view.state()
        has_a_row = any(
            selection.id in (row["job_id"], row["submission_id"]) for row in state.rows("jobs").rows
        )
        return VerdictScope(
            job=selection.id
            if has_a_row
            else state.submissions_by_job().get(selection.id or "", selection.id)
        )
    if selection.kind in ("node", "pod"):
        nodes = {selection.id, *(node.id for node in selection.nodes())}
        return VerdictScope(
            wanted=lambda found: not nodes.isdisjoint((found.pod, found.node, *found.nodes)), every_pod=True
        )
    if (named := selection.named()) and all(one.has_moved_on for one in named.values()):
        return VerdictScope(wanted=lambda found: False)
    rows = selection.rows()
    workers = {log.labels.get("worker") for log in selection.files()} | {row.get("worker_id") for row in rows}
    # Work that never ran failed with its job. Work that did not finish may have gone with its node.
    jobs = set() if any(workers) else {row.get("job_id") for row in rows}
    homes = {row.get("node_id") for row in rows if row.get("state") != "FINISHED"} - {None}
    # An actor's row has no time, but those of its workers have.
    timed = (
        [row for id in workers if id for row in selection.view.state().get("workers", id)]
        if selection.kind in ("actor", "name")
        else rows
    )
    gone = max((row.get("end_time_ms") or math.inf for row in timed), default=math.inf) / 1000
    # An error that reached the driver through Train or Serve names a rank or a deployment, and no worker.
    known = selection.view.names().by_worker if selection.kind != "task" else {}
    names = {" ".join(ref) for worker in workers if worker in known for ref in known[worker].refs}
    its_jobs = {log.labels.get("job") for log in selection.files()}
    return VerdictScope(
        wanted=lambda found: (
            not (jobs.isdisjoint(found.jobs) and workers.isdisjoint(found.workers))
            or not (found.workers or names.isdisjoint(found.names) or its_jobs.isdisjoint(found.jobs))
            or (
                found.level == "node"
                and (found.time or 0) <= gone + NOTICE
                and not homes.isdisjoint((found.node, *found.nodes))
            )
        )
    )
