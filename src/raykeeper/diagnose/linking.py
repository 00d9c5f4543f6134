"""Joins findings into chains, so that each root cause stands once, with what fell with it. No I/O."""

from __future__ import annotations

import math
from collections import Counter
from collections.abc import Callable, Iterable, Sequence, Set
from dataclasses import replace

from raykeeper.diagnose.evidence import THE_COMMAND, Evidence, JobEvidence, TaskFailure
from raykeeper.diagnose.model import Finding
from raykeeper.diagnose.node_deaths import CLOCK_SKEW, ORDINARY_ENDS, explain_node
from raykeeper.diagnose.passage import Passage
from raykeeper.diagnose.pod_ends import explain_pod
from raykeeper.diagnose.reading import findings_in
from raykeeper.diagnose.slurm_ends import under_slurms_end
from raykeeper.diagnose.work_failures import (
    RAISED,
    explain_job,
    explain_memory_kill,
    explain_scheduling,
    explain_tasks,
    explain_worker,
    last_words_of,
)

# What a driver reports when a node, or just a worker, has gone, whatever the reason.
_SIGNS_OF_A_NODE = (
    "node-lost",
    "node-stopped",
    "raylet-died",
    "agent-failure",
    "gcs-died",
    "gcs-unreachable",
)
_SIGNS_OF_ANY_DEATH = ("worker-vanished", "owner-died", "object-lost", "job-supervisor-died")
_SAME_ROOT = ({"user-exception", "actor-init-error"}, {"worker-killed", "worker-called-exit"})
_OUTCOMES = {"fatal": 0, "unknown": 1, "recovered": 2}
_CERTAINTIES = {"certain": 0, "likely": 1, "possible": 2}
_MOMENTS = 5.0
_MOST_CASUALTIES = 6


def diagnose(
    evidence: Evidence, wanted: Callable[[Finding], bool] = lambda _: True, *, every_pod: bool = False
) -> list[Finding]:
    """`wanted` chooses before like findings are joined, so that one node is not told another's story.

    `every_pod` also tells of pods whose end was ordinary and cost nothing.
    """
    nodes = _under_the_head(evidence, [found for node in evidence.nodes if (found := explain_node(node))])
    nodes = [_with_failover(found, evidence) for found in nodes]
    kills = [explain_memory_kill(node, said) for node, said in evidence.memory_kills]
    deaths: list[Finding] = []
    for worker in evidence.workers:
        found = explain_worker(worker)
        chosen = next(
            (k for k, (_, said) in enumerate(evidence.memory_kills) if worker.id in said.text), None
        )
        fell = next((n for n, node in enumerate(nodes) if _fell_with(found, node)), None)
        if chosen is not None:
            kills[chosen] = _absorb(replace(kills[chosen], pid=found.pid or kills[chosen].pid), found)
        elif fell is not None:
            nodes[fell] = _absorb(nodes[fell], found)
        else:
            deaths.append(found)
    findings = [*nodes, *kills, *deaths]
    for failure in evidence.tasks:
        _add_tasks(findings, failure, explain_tasks(failure))
    findings += filter(None, map(explain_scheduling, evidence.scheduling[-1:]))
    findings += [
        replace(found, outcome="fatal") for text in evidence.failed_starts for found in findings_in(text)[:1]
    ]
    shared = len(findings)
    submitted = {job.id for job in evidence.jobs if job.is_submitted}
    for job in evidence.jobs:
        # One job's last words do not explain another's failure. But the command may have waited for a job.
        _add_job(findings, job, len(findings) if job.name == THE_COMMAND else shared, submitted)
    findings += filter(None, map(explain_pod, evidence.pods))
    kept = [
        _settle(found, evidence.jobs)
        for found in findings
        if (every_pod and found.pod and found.cause != "node-lost") or _matters(found, evidence)
    ]
    ranked = sorted(
        _grouped(filter(wanted, kept)), key=lambda found: (_OUTCOMES[found.outcome], found.time or math.inf)
    )
    return under_slurms_end(evidence, ranked, wanted)


def _absorb(root: Finding, casualty: Finding, name: str | None = None) -> Finding:
    return replace(
        root,
        casualties=(*root.casualties, name or casualty.subject, *casualty.casualties),
        workers=(*root.workers, *casualty.workers),
        jobs=(*root.jobs, *casualty.jobs),
    )


def _under_the_head(evidence: Evidence, findings: list[Finding]) -> list[Finding]:
    """Workers that lose a head which has died are its casualties."""
    heads = {node.id for node in evidence.nodes if node.is_head}
    roots = [found for found in findings if found.node in heads]
    others = []
    for found in (found for found in findings if found.node not in heads):
        earlier = [n for n, root in enumerate(roots) if _not_after(root, found.time)]
        if found.cause == "gcs-unreachable" and earlier:
            roots[earlier[-1]] = _absorb(roots[earlier[-1]], found)
        else:
            others.append(found)
    return roots + others


def _with_failover(found: Finding, evidence: Evidence) -> Finding:
    is_head = any(node.is_head and node.id == found.node for node in evidence.nodes)
    if found.time is None or not (is_head or found.cause == "node-lost"):
        return found
    # A head that was cut off finds that out at about the time that the others elect another.
    delays = {said.time - found.time: said for said in evidence.promotions if said.time}
    if not (near := [delay for delay in delays if -_MOMENTS < delay < CLOCK_SKEW]):
        return found
    said = delays[min(near)]
    return replace(
        found,
        summary=f"{found.summary} {said.text}",
        evidence=(*found.evidence[:2], said.quote, *found.evidence[2:]),
    )


def _not_after(found: Finding, time: float | None, slack: float = CLOCK_SKEW) -> bool:
    return found.time is None or time is None or found.time <= time + slack


def _fell_with(worker: Finding, node: Finding) -> bool:
    """On one node there is one clock. A worker with a cause of its own keeps it."""
    passive = worker.cause in ("worker-vanished", "worker-killed", "worker-called-exit")
    reach = worker.node == node.node or node.cause == "gcs-died"
    return (
        passive and reach and _not_after(node, worker.time, 1.5 if worker.node == node.node else CLOCK_SKEW)
    )


def _add_tasks(findings: list[Finding], failure: TaskFailure, own: Finding | None) -> None:
    name = f"task {failure.name}" if failure.count == 1 else f"{failure.count} tasks {failure.name}"
    died_with_its_worker = failure.error_type != RAISED and failure.error_type != "RUNTIME_ENV_SETUP_FAILED"
    # Its own worker's death comes before its node's, which may just be the cluster's orderly end.
    for position, root in sorted(
        enumerate(findings), key=lambda one: set(one[1].workers).isdisjoint(failure.workers)
    ):
        same_worker = not set(root.workers).isdisjoint(failure.workers)
        if own and own.cause == root.cause and (same_worker or root.cause == "ray-memory-monitor"):
            findings[position] = _absorb(root, own, name)
            return
        is_node = root.node is not None and root.level == "node"
        node_gone = is_node and root.node == failure.node and _not_after(root, failure.time, _MOMENTS)
        if (
            died_with_its_worker
            and (same_worker or node_gone)
            and (own is None or own.cause in _SIGNS_OF_ANY_DEATH)
        ):
            jobs = (*root.jobs, *filter(None, [failure.job]))
            findings[position] = replace(root, casualties=(*root.casualties, name), jobs=jobs)
            return
    if own and own.cause in (*_SIGNS_OF_A_NODE, *_SIGNS_OF_ANY_DEATH):
        # It only passed on the death of something that it was waiting for.
        for position, root in enumerate(findings):
            if _not_after(root, failure.time):
                findings[position] = _absorb(root, own, name)
                return
    findings += filter(None, [own])


def _add_job(findings: list[Finding], job: JobEvidence, suspects: int, submitted: Set[str | None]) -> None:
    """Only the first `suspects` findings can have failed it."""
    if job.outcome == "succeeded":
        return
    during = [
        position
        for position, found in enumerate(findings[:suspects])
        if _not_after(found, job.end)
        and (found.time is None or job.start is None or found.time >= job.start - CLOCK_SKEW)
        and (found.level == "node" or not found.jobs or _may_be_among(job, found.jobs, submitted))
    ]
    if job.outcome == "running":
        # A dead head cannot report that its jobs have ended.
        for position in [n for n in during if _took_the_driver(findings[n], job)][:1]:
            findings[position] = _with_job(findings[position], job, fatal=True)
        return
    own, last_words = explain_job(job), last_words_of(job)
    culprits = {n: findings[n] for n in during if _explains(findings[n], own, job, last_words)}
    if not culprits:
        findings += [replace(own, outcome="fatal")] if own else []
        return
    vague = own is None or own.cause in (*_SIGNS_OF_A_NODE, *_SIGNS_OF_ANY_DEATH)
    position = min(culprits, key=lambda n: _distance(culprits[n], job, last_words, vague=vague))
    findings[position] = _with_job(findings[position], job, fatal=job.outcome != "unknown" or own is not None)


def _may_be_among(job: JobEvidence, ids: Sequence[str], submitted: Set[str | None]) -> bool:
    """A submission whose driver is not known may own any id but another submission's."""
    if job.id is not None:
        return job.id in ids
    return not (job.is_submitted and all(one in submitted for one in ids))


def _took_the_driver(found: Finding, job: JobEvidence) -> bool:
    began = found.time is None or job.start is None or job.start <= found.time
    return found.level == "node" and found.node == job.node and found.cause != "node-lost" and began


def _with_job(root: Finding, job: JobEvidence, *, fatal: bool) -> Finding:
    root = replace(root, jobs=(*root.jobs, *filter(None, [job.id])))
    return replace(root, outcome="fatal", casualties=(*root.casualties, job.name)) if fatal else root


def _names(last_words: Passage, found: Finding) -> bool:
    return found.level == "node" and found.node is not None and found.node in last_words.flat


def _distance(found: Finding, job: JobEvidence, last_words: Passage, *, vague: bool) -> tuple[float, ...]:
    """Of the findings that could have failed a job, the least distant did."""
    time = found.time or math.inf
    return (
        not _names(last_words, found),
        found.outcome == "recovered",
        job.id not in found.jobs,
        not _not_after(found, job.end, 0),
        # A job that reports some death fell with the last. Of retries that failed alike, the first began it.
        -(found.time or 0) if vague and _not_after(found, job.end, 0) else time,
    )


def _explains(found: Finding, own: Finding | None, job: JobEvidence, last_words: Passage) -> bool:
    """Whether a finding accounts for what a job's own last words say."""
    is_node = found.node is not None and found.level == "node" and found.cause != "ray-memory-monitor"
    if own is None or (own.certainty == "possible" and own.cause == "user-exception"):
        if is_node and found.cause in (*ORDINARY_ENDS, "node-lost"):
            return (
                job.outcome in ("cut off", "failed")
                and job.node in (None, found.node)
                and _ends_near(found, job)
            )
        return job.outcome == "failed" or is_node or found.cause == "unschedulable"
    if own.cause == found.cause and not is_node:
        return True
    if any({own.cause, found.cause} <= causes for causes in _SAME_ROOT):
        return True
    # Every node is stopped or switched off in the end. That explains no job that had ended already.
    afterwards = (
        found.cause in (*ORDINARY_ENDS, "node-lost")
        and job.id not in found.jobs
        and not _names(last_words, found)
        and not _not_after(found, job.end, 0 if own.cause in _SIGNS_OF_A_NODE else -1)
    )
    if own.cause in _SIGNS_OF_A_NODE or own.cause == found.cause:
        return is_node and not afterwards
    if own.cause in _SIGNS_OF_ANY_DEATH:
        return (
            found.cause not in ("user-exception", "unschedulable")
            and not afterwards
            and _not_after(found, job.end, _MOMENTS if found.node == job.node else CLOCK_SKEW)
        )
    # `ray.get` with a timeout, on a task that could never start.
    return found.cause == "unschedulable" and "gettimeouterror" in last_words.flat


def _ends_near(found: Finding, job: JobEvidence) -> bool:
    return job.outcome == "cut off" or _not_after(found, job.end, 0)


def _matters(found: Finding, evidence: Evidence) -> bool:
    """Every cluster is stopped in the end, and a collector can be killed alone."""
    node = next((node for node in evidence.nodes if node.id == found.node), None)
    unconfirmed = (
        found.cause == "node-lost"
        and node is not None
        and node.gcs_verdict is None
        and found.certainty != "certain"
    )
    return (
        bool(found.casualties)
        or not (found.cause in ORDINARY_ENDS or unconfirmed)
        or found.outcome == "fatal"
        or bool(found.cause == "node-stopped" and node and node.pod and node.pod.was_forced)
    )


def _settle(found: Finding, jobs: Sequence[JobEvidence]) -> Finding:
    """A failure was recovered from if the jobs that it touched went on to another end."""
    if found.outcome != "unknown":
        return found
    touched = [job for job in jobs if job.id in found.jobs] or [
        job for job in jobs if found.time and (job.start or 0) <= found.time <= (job.end or math.inf)
    ]
    if not touched and found.time is None:
        touched = list(jobs)
    survived = touched and all(job.outcome in ("succeeded", "failed") for job in touched)
    return replace(found, outcome="recovered") if survived else found


def _grouped(findings: Iterable[Finding]) -> list[Finding]:
    """Five hundred workers that died of one cause are one finding, told by the first."""
    groups: dict[tuple[str, str], list[Finding]] = {}
    for found in sorted(findings, key=lambda found: found.time or math.inf):
        # Exceptions differ by what was raised where, which their first quote holds.
        detail = found.summary.partition(":")[0] if found.cause in _SAME_ROOT[0] else ""
        groups.setdefault((found.cause, detail), []).append(found)
    return [_merged(group) for group in groups.values()]


def _merged(group: Sequence[Finding]) -> Finding:
    first = min(
        group,
        key=lambda found: (
            _OUTCOMES[found.outcome] if len({f.jobs for f in group}) > 1 else 0,
            _CERTAINTIES[found.certainty],
        ),
    )
    tally = Counter(name for found in group for name in found.casualties)
    names = [name if count == 1 else f"{name} ({count} times)" for name, count in tally.items()]
    # Jobs come last in a chain and matter most, so cut from the middle.
    if len(names) > _MOST_CASUALTIES:
        names[_MOST_CASUALTIES - 2 : -1] = [f"{len(names) - _MOST_CASUALTIES + 1} more"]
    return replace(
        first,
        count=sum(found.count for found in group),
        outcome=min((found.outcome for found in group), key=_OUTCOMES.__getitem__),
        casualties=tuple(names),
        workers=tuple(dict.fromkeys(worker for found in group for worker in found.workers)),
        jobs=tuple(dict.fromkeys(job for found in group for job in found.jobs)),
        nodes=tuple(dict.fromkeys(found.node for found in group if found.node)),
    )
