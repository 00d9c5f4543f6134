"""Turns the graph of failures into findings: each root once, with what fell with it, worst first. No I/O."""

from __future__ import annotations

import math
from collections import Counter, defaultdict
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass, replace

from raykeeper.diagnose.chains import FailureGraph, build_graph, is_its_own_doing
from raykeeper.diagnose.ends.node_deaths import DRAINS, was_asked_to_stop
from raykeeper.diagnose.ends.slurm_ends import under_slurms_end
from raykeeper.diagnose.evidence.model import THE_COMMAND, JobEvidence, RunEvidence
from raykeeper.diagnose.failure_graph import CLEARING_UP, PASSIVE, LinkedFailure, in_order
from raykeeper.diagnose.model import CERTAINTIES, Finding, Outcome, least
from raykeeper.raycompat.logs import failures

_OUTCOMES: tuple[Outcome, ...] = ("fatal", "unknown", "recovered")
_MOST_CASUALTIES = 6
# A submission is marked as ended a little after its driver has left.
_MARKED_WITHIN = 2.0
_ENDINGS = {
    "running": "Still running",
    "succeeded": "Succeeded",
    "stopped": "Stopped on request",
    "cut off": "Still going when the cluster ended",
    "unknown": "Ended in a way that is not on record",
}
_WITH_ITS_NODE = "Still going when its node ended"
_WITH_A_STOPPED_NODE = "Still going when its node was stopped on purpose"
_RETRIED = "Nothing, since a retry made it good. If it keeps happening, read its log."
_GOT_PAST = "The job got past it, so this matters only if you did not expect it."
_UNPROVEN = "Read the end of the job's output, which does not prove that this is what ended it."
_MAY_HAVE_LED_TO_IT = "The job then failed of another error, which this may have led to."
_UNKNOWN_END = "Whether the program caught it is not known, since nothing on record shows what ended the job."
_STILL_RUNNING = "The job is still running, and may have caught it."


@dataclass(frozen=True)
class VerdictScope:
    """What a verdict is about. By default, the whole run."""

    job: str | None = None  # The id of a job, or of a submission.
    wanted: Callable[[Finding], bool] = lambda _: True  # Is asked of a root, and of all that fell with it.
    every_pod: bool = False  # Also tell of pods whose end was ordinary and cost nothing.

    def is_about(self, job: JobEvidence) -> bool:
        return self.job in (None, job.id, job.submission)


@dataclass(frozen=True)
class _Tree:
    """A root, all that followed from it, and the jobs that were going at the time."""

    root: LinkedFailure
    members: Sequence[LinkedFailure]
    ended: Sequence[tuple[JobEvidence, LinkedFailure]]  # The jobs that it ended.
    touched: Sequence[JobEvidence]
    is_beside_a_doubt: bool  # One of those failed of something else, which is not proven.


def diagnose(evidence: RunEvidence, question: VerdictScope | None = None) -> list[Finding]:
    question = question or VerdictScope()
    graph = build_graph(evidence)
    every = [tree for tree in _trees(graph, evidence, question) if _matters(tree, evidence, question)]
    asked = [
        tree
        for tree in every
        if any(
            question.wanted(one.finding)
            for one in (tree.root, *tree.members)
            if one is tree.root or one.kind != "job"
        )
    ]
    # A task's error that ended a job is told as that job's.
    trees = asked + [
        tree
        for tree in every
        if tree.ended
        and not any(one is tree for one in asked)
        and any(not one.ended and _is_part_of(one.root, tree) for one in asked)
    ]
    explained = {job.name for job, end in graph.ends if end.root.finding.cause != "unknown"}
    outcomes = {tree.root: _outcome(tree, explained, question) for tree in trees}
    groups = _alike(trees, outcomes)
    groups.sort(key=lambda group: _rank(group[0], outcomes[group[0].root]))
    found = [_finding(group, outcomes[group[0].root]) for group in groups]
    return under_slurms_end(evidence, found, question.wanted)


def _trees(graph: FailureGraph, evidence: RunEvidence, question: VerdictScope) -> Iterable[_Tree]:
    jobs = {job.name: graph.ids[job.name] for job in evidence.jobs if question.is_about(job)}
    ends = [(job, end) for job, end in graph.ends if job.name in jobs]
    own = {id for ids in jobs.values() for id in ids}
    unproven = {
        job.name
        for job, end in ends
        if job.end.outcome == "failed" and least(end.proof, end.root.finding.certainty) != "certain"
    }
    chained = {one for _, end in ends for one in end.path}
    members: dict[LinkedFailure, list[LinkedFailure]] = defaultdict(list)
    for failure in dict.fromkeys((*graph.failures, *(one for _, end in ends for one in end.path))):
        if not question.job or failure in chained or failure.is_of(own):
            members[failure.root] += [failure] if failure.link else []
    for root, fallen in members.items():
        hit = {id for one in (root, *fallen) for id in one.finding.jobs}
        touched = [
            job
            for job in (evidence.jobs if hit or root.kind != "node" else ())
            if job.name in jobs
            and not (hit and hit.isdisjoint(jobs[job.name]))
            and any(_hit(one, job, jobs[job.name]) for one in (root, *fallen))
        ]
        is_beside_a_doubt = any(job.name in unproven for job in touched)
        yield _Tree(
            root, fallen, [(job, end) for job, end in ends if end.root is root], touched, is_beside_a_doubt
        )


def _hit(failure: LinkedFailure, job: JobEvidence, ids: set[str]) -> bool:
    """Whether it befell the job while that was going. Detached actors outlive their jobs."""
    if failure.finding.jobs:
        return failure.is_of(ids) and failure.is_not_after(job.ended, 0 if failure.root.is_ordinary else 1)
    is_meanwhile = (job.start or 0) <= (failure.time or 0) <= (job.ended or math.inf)
    return is_meanwhile and failure.finding.cause == "unschedulable"


def _matters(tree: _Tree, evidence: RunEvidence, question: VerdictScope) -> bool:
    root, found = tree.root, tree.root.finding
    if any(job.end.outcome in ("failed", "interrupted") for job, _ in tree.ended):
        return True  # A job that failed always has a finding.
    if question.every_pod and found.pod and found.cause != "node-lost":
        return True
    if root.intended or root.is_hollow:
        return False
    if root.kind == "node":
        return _node_matters(tree, evidence)
    if found.cause == "unschedulable" and not tree.ended and not found.jobs:
        return any(job.end.outcome in ("running", "cut off", "unknown") for job in tree.touched)
    its = [job for job in evidence.jobs if root.is_of(job.ids) and job.ended]
    # Where the driver's own leaving is not on record, a worker that was told to go may still be from that.
    early = _MARKED_WITHIN if root.was_told_to_go else 0
    is_cleared_away = any(-early <= (root.time or 0) - (job.ended or 0) < CLEARING_UP for job in its)
    return not (is_cleared_away and found.cause in (*PASSIVE, "owner-died", "cancelled"))


def _node_matters(tree: _Tree, evidence: RunEvidence) -> bool:
    """Every cluster is stopped in the end, and a collector can be killed alone."""
    found = tree.root.finding
    node = next((node for node in evidence.nodes if node.id == found.node), None)
    if any(job.owns_ray and is_its_own_doing(tree.root, job) for job in evidence.jobs) and found.node:
        return False
    has_cost = bool(tree.ended or tree.touched) or any(one.kind == "node" for one in tree.members)
    if found.cause == "node-lost" and node and node.gcs_verdict is None and found.certainty != "certain":
        return has_cost or any(said.kind == "host-restarted" for said in node.journal)
    was_forced = bool(found.cause == "node-stopped" and node and node.pod and node.pod.was_forced)
    was_drained = bool(node and node.gcs_verdict and failures.is_a_drain_by_hand(node.gcs_verdict.text))
    return has_cost or was_forced or was_drained or not tree.root.is_ordinary


def _outcome(tree: _Tree, explained: set[str], question: VerdictScope) -> Outcome:
    """It was survived if all that it hit was retried, or went on to another end."""
    if tree.ended and not question.job and all(job.was_retried for job, _ in tree.ended):
        return "recovered"
    if tree.ended or tree.root.finding.outcome == "fatal":
        return "fatal"
    if _was_retried(tree) or _cost_nothing(tree):
        return "recovered"

    def has_survived(job: JobEvidence) -> bool:
        if job.end.outcome == "failed":
            return job.name in explained or _went_on(job, tree)
        return job.end.outcome in ("succeeded", "stopped", "interrupted")

    return "recovered" if tree.touched and all(map(has_survived, tree.touched)) else "unknown"


def _was_retried(tree: _Tree) -> bool:
    work = [one for one in (tree.root, *tree.members) if one.kind == "task"] or [tree.root]
    return all(one.retried for one in work)


def _cost_nothing(tree: _Tree) -> bool:
    """A drain waits for a node's work, so with none lost it is known to have been harmless."""
    return tree.root.finding.cause in DRAINS and not tree.members and tree.root.finding.pod is None


def _went_on(job: JobEvidence, tree: _Tree) -> bool:
    return (job.last_call or 0) > (tree.root.time or math.inf)


def _alike(trees: Sequence[_Tree], outcomes: dict[LinkedFailure, Outcome]) -> list[list[_Tree]]:
    """Five hundred workers that died of one cause are one finding. Each job keeps its own.

    An error that ended a job also stands for the attempts and the parents that failed of the same.
    """
    groups: dict[tuple[object, ...], list[_Tree]] = defaultdict(list)
    fatal = [tree for tree in trees if tree.ended]
    for tree in sorted(trees, key=lambda tree: (not tree.ended, tree.root.time or math.inf)):
        root, found = tree.root, tree.root.finding
        leader = tree if tree.ended else next((one for one in fatal if _is_part_of(root, one)), None)
        if leader:
            groups[leader.root,].append(tree)
        else:
            what = (found.where, (found.error or "").partition(":")[0]) if found.error else root.name
            whose = bool(tree.members) if root.kind == "node" else found.jobs
            groups[found.cause, outcomes[root], what, whose].append(tree)
    return list(groups.values())


def _is_part_of(failure: LinkedFailure, fatal: _Tree) -> bool:
    found, root = failure.finding, fatal.root.finding
    if failure.retried or not any(failure.is_of(end.finding.jobs or found.jobs) for _, end in fatal.ended):
        return False
    if (
        found.error
        and (found.error, found.cause) == (root.error, root.cause)
        and found.where in (None, root.where)
    ):
        return True
    if found.error and root.error and found.where:
        return found.error.partition(":")[0] == root.error.partition(":")[0] and found.where == root.where
    if found.cause in ("user-exception", "unknown"):  # Ray keeps only the end of a long error.
        return fatal.root.kind == "job" and failure.name == fatal.root.name != ""
    if fatal.root.kind == "job":
        return found.cause == root.cause and (failure.kind == "task" or found.summary == root.summary)
    return found.cause == root.cause and failure.name == fatal.root.name


def _rank(tree: _Tree, outcome: Outcome) -> tuple[object, ...]:
    """What ended the run's command comes first. Of the rest, what came first."""
    is_the_commands = any(job.is_command for job, _ in tree.ended)
    was_passed = bool(tree.touched) and all(_went_on(job, tree) for job in tree.touched)
    is_behind = outcome == "unknown" and was_passed
    return _OUTCOMES.index(outcome), not is_the_commands, is_behind, tree.root.time or math.inf


def _finding(group: Sequence[_Tree], outcome: Outcome) -> Finding:
    lead = (
        group[0] if group[0].ended else min(group, key=lambda t: CERTAINTIES.index(t.root.finding.certainty))
    )
    roots = [tree.root for tree in group]
    members = in_order([one for tree in group for one in tree.members])
    everything = [one.finding for one in (*roots, *members)]
    counted = [root for root in roots if root.kind != "job"] or roots
    found = replace(
        lead.root.finding,
        outcome=outcome,
        count=sum(
            root.finding.count for root in counted if root.name == counted[0].name or root.kind == "node"
        ),
        casualties=_casualties(
            [*(root for root in roots if root.kind == "task" and lead.root.kind == "job"), *members]
        ),
        workers=tuple(dict.fromkeys(worker for one in everything for worker in one.workers)),
        jobs=tuple(dict.fromkeys(job for one in everything for job in one.jobs)),
        nodes=tuple(
            dict.fromkeys(node for one in roots for node in (one.finding.node, *one.finding.nodes) if node)
        ),
        ended=tuple(filter(None, (job.submission or job.id for tree in group for job, _ in tree.ended))),
        pid=next((one.pid for one in (lead.root.finding, *everything) if one.pid), None),
    )
    if outcome == "recovered" and lead.root.kind != "node":
        advice = found.fix if _may_have_led_to_a_failure(lead) else f"{_GOT_PAST} {found.fix}"
        found = replace(found, fix=_RETRIED if _was_retried(lead) else advice)
    return _as_sure_as_its_claim(found, lead)


def _may_have_led_to_a_failure(tree: _Tree) -> bool:
    was_its_last = any(job.end.outcome == "failed" and not _went_on(job, tree) for job in tree.touched)
    return not _was_retried(tree) and (was_its_last or tree.is_beside_a_doubt)


def _as_sure_as_its_claim(found: Finding, tree: _Tree) -> Finding:
    """`certain` covers all that a finding says, also whether it failed a job."""
    if tree.ended:
        end = min((end for _, end in tree.ended), key=lambda end: CERTAINTIES.index(end.proof))
        quotes = [*filter(None, [end.link.quote]), *end.finding.evidence][:1] if end.link else []
        found = replace(
            found, evidence=tuple(dict.fromkeys((*found.evidence[:3], *quotes, *found.evidence[3:])))
        )
        proof, doubt = end.proof, _UNPROVEN
    elif found.outcome == "unknown" and tree.root.kind != "node" and tree.touched:
        is_running = any(job.end.outcome == "running" for job in tree.touched)
        proof, doubt = "likely", _STILL_RUNNING if is_running else _UNKNOWN_END
    elif _may_have_led_to_a_failure(tree):
        proof, doubt = "likely", _MAY_HAVE_LED_TO_IT
    else:
        return found
    if proof == "certain":
        return found
    return replace(found, certainty=least(found.certainty, proof), to_settle=found.to_settle or doubt)


def _casualties(members: Sequence[LinkedFailure]) -> tuple[str, ...]:
    tasks: Counter[str] = Counter()
    for one in (one for one in members if one.kind == "task"):
        tasks[one.name] += one.finding.count
    names = [one.finding.subject for one in members if one.kind in ("node", "worker")]
    names += [f"task {name}" if count == 1 else f"{count} tasks {name}" for name, count in tasks.items()]
    jobs = [one for one in members if one.kind == "job"]
    best = min((one.proof for one in jobs), key=CERTAINTIES.index, default="certain")
    names += [one.finding.subject + ("" if one.proof == best else f" ({one.proof})") for one in jobs]
    # Jobs come last in a chain and matter most, so cut from the middle.
    if len(names) > _MOST_CASUALTIES:
        names[_MOST_CASUALTIES - 3 : -2] = [f"{len(names) - _MOST_CASUALTIES + 1} more"]
    return tuple(names)


def ending_of(evidence: RunEvidence, question: VerdictScope, findings: Sequence[Finding] = ()) -> str | None:
    """What became of the jobs that did not fail."""
    fallen = {id for found in findings if found.outcome == "fatal" for id in found.jobs}
    jobs = [
        job
        for job in evidence.jobs
        if question.is_about(job) and (job.id not in fallen or job.end.outcome == "succeeded")
    ]
    heads = [node for node in evidence.nodes if node.is_head]
    last_head = max(reversed(heads), key=lambda node: node.last_write, default=None)
    was_asked = "exit_time" in evidence.facts or (last_head is not None and was_asked_to_stop(last_head))
    endings = _ENDINGS | (
        {"cut off": "Still going when the cluster was stopped on purpose"} if was_asked else {}
    )
    stopped = {node.id for node in evidence.nodes if was_asked_to_stop(node)}

    def words_for(job: JobEvidence) -> str | None:
        if job.end.with_its_node:
            return _WITH_A_STOPPED_NODE if job.node in stopped else _WITH_ITS_NODE
        return endings.get(job.end.outcome)

    notes = []
    for words in (*endings.values(), _WITH_A_STOPPED_NODE, _WITH_ITS_NODE):
        if names := [THE_COMMAND if job.is_command else job.name for job in jobs if words_for(job) == words]:
            others = f" and {len(names) - 1} more" if len(names) > 1 else ""
            notes.append(f"{words}: {names[-1]}{others}.")
    return " ".join(notes) or None
