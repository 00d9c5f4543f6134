"""Why a worker, a task or a job failed, each taken alone. No I/O."""

from __future__ import annotations

import signal
from dataclasses import replace

from raykeeper.diagnose.evidence import NOTHING, THE_COMMAND, JobEvidence, Said, TaskFailure, WorkerEvidence
from raykeeper.diagnose.exits import capital, deepened, finding, how_it_ended, judge_exit, judge_signal
from raykeeper.diagnose.model import Finding, Quote
from raykeeper.diagnose.passage import Passage
from raykeeper.diagnose.reading import as_finding, certainty_among, matches_in
from raykeeper.diagnose.signs import Depth, look_for
from raykeeper.diagnose.tracebacks import final_traceback
from raykeeper.raycompat import failures

# What a task's error type proves. The others only repeat that a worker, actor or node has died.
_CAUSE_OF_ERROR = {
    "RUNTIME_ENV_SETUP_FAILED": "runtime-env-setup",
    "OUT_OF_MEMORY": "ray-memory-monitor",
    "OUT_OF_DISK_ERROR": "disk-full",
    "TASK_UNSCHEDULABLE_ERROR": "unschedulable",
    "ACTOR_UNSCHEDULABLE_ERROR": "unschedulable",
    "OWNER_DIED": "owner-died",
    "OBJECT_LOST": "object-lost",
    "OBJECT_UNRECONSTRUCTABLE": "object-lost",
    "OBJECT_FETCH_TIMED_OUT": "object-lost",
}
RAISED = "TASK_EXECUTION_EXCEPTION"
TELLING_ERRORS = (*_CAUSE_OF_ERROR, RAISED)
_CRASH_BANNER = r"^\*\*\* sig(?:segv|abrt|fpe|ill|bus) received at time=|^fatal python error:"
_PYTHON_STACK = r"^stack \(most recent call first\): file"


def explain_worker(worker: WorkerEvidence) -> Finding:
    subject = f"worker {worker.id[:12]}" + (f" (running {worker.name})" if worker.name else "")
    banner = look_for(_CRASH_BANNER, worker.stderr)
    report = Passage.of(worker.report.quote.source, worker.report.text)
    stated = next(
        (m for m in matches_in(report) if m.depth < Depth.SYMPTOM and m.cause.id != "user-exception"), None
    )
    seen = judge_exit(worker.exit, worker.node, subject, worker.kills_nearby) if worker.exit else None
    # The raylet finishes off a worker that has crashed, raised or been chosen, so its SIGKILL proves nothing.
    finished_off = worker.exit is not None and worker.exit.status == -signal.SIGKILL and (banner or stated)
    if (
        seen
        and (seen.cause == "kernel-oom" or not finished_off)
        and not (stated and stated.depth != Depth.CRASH + 2)
    ):
        found = seen
    elif stated:
        found = replace(as_finding(stated, subject), evidence=(worker.report.quote,))
    elif banner:
        found = finding("native-crash", "likely", subject, f"{capital(subject)} crashed in native code.")
    else:
        summary = f"{capital(subject)} ended in the middle of its work, and nothing recorded how."
        found = finding("worker-vanished", "likely", subject, summary, worker.report.quote)
        found = replace(
            found, ruled_out=("a crash, which would be in its .err log",) if worker.stderr else ()
        )
    if found.cause == "native-crash" and banner:
        found = replace(found, evidence=(*found.evidence, *banner.quotes, *_crash_site(worker.stderr)))
    if found.cause in ("native-crash", "worker-called-exit"):
        # What it printed earlier is only its output. Just before a crash, it is the library's own report.
        words = _before(worker.stderr, banner.position) if banner else Passage("", ())
        found = deepened(found, words, exit=worker.exit)
    return replace(
        found,
        time=worker.exit.time if worker.exit else worker.report.time,
        node=worker.node,
        pid=worker.pid,
        workers=(worker.id,),
        jobs=(worker.job,) if worker.job else (),
        more=f"raykeeper logs {worker.id[:12]}",
    )


def _before(stderr: Passage, position: int) -> Passage:
    """Native code aborts after saying why. A segfault has no such warning."""
    index = stderr.index_at(position)
    aborted = any(word in stderr.lines[index].text for word in ("SIGABRT", "Aborted"))
    return Passage(stderr.source, stderr.lines[max(0, index - 40) : index] if aborted else ())


def _crash_site(stderr: Passage) -> list[Quote]:
    stack = look_for(_PYTHON_STACK, stderr)
    frames = range(stderr.index_at(stack.position) + 1, len(stderr.lines)) if stack else ()
    own = [
        n for n in frames if 'File "' in stderr.lines[n].text and "/lib/python" not in stderr.lines[n].text
    ]
    return [stderr.quote(n) for n in (own or list(frames))[:1]]


def explain_tasks(failure: TaskFailure) -> Finding | None:
    if failure.error_type not in TELLING_ERRORS:
        return None
    subject = f"task {failure.name}" if failure.count == 1 else f"{failure.count} tasks {failure.name}"
    matches = matches_in(failure.error)
    proven = _CAUSE_OF_ERROR.get(failure.error_type)
    if proven:
        match = next((match for match in matches if match.cause.id == proven), None)
        found = as_finding(match, subject, "certain") if match else finding(proven, "certain", subject, "")
        if proven == "runtime-env-setup" and failure.error:
            last = failure.error.last(1)
            found = replace(found, evidence=(*found.evidence, last.quote(0)))
            found = deepened(found, failure.error)
    elif matches:
        # That it raised is certain. What the exception means is read from its text.
        found = as_finding(
            matches[0], subject, "certain" if matches[0].cause.id == "user-exception" else "likely"
        )
    else:
        found = finding("user-exception", "certain", subject, f"{capital(subject)} raised an exception.")
    if found.cause == "user-exception" and failure.name.endswith(".__init__"):
        found = finding("actor-init-error", "certain", subject, found.summary, *found.evidence)
    return replace(
        found,
        summary=found.summary or f"{capital(subject)} failed with {failure.error_type}.",
        count=failure.count,
        outcome="recovered" if failure.retried else "unknown",
        time=failure.time,
        node=failure.node,
        workers=failure.workers,
        jobs=(failure.job,) if failure.job else (),
        more=f"raykeeper logs {failure.example}",
    )


def explain_memory_kill(node: str | None, said: Said) -> Finding:
    passage = Passage.of(said.quote.source, said.text)
    match = next((match for match in matches_in(passage) if match.cause.id == "ray-memory-monitor"), None)
    summary = match.summary if match else "Ray's memory monitor killed a worker."
    found = finding("ray-memory-monitor", "certain", f"node {(node or '')[:12]}", summary, said.quote)
    more = f"raykeeper logs {node[:12]} --file event_RAYLET.log" if node else None
    return replace(found, time=said.time, node=node, pid=failures.chosen_pid(said.text), more=more)


def explain_scheduling(said: Said) -> Finding | None:
    matches = matches_in(Passage.of(said.quote.source, said.text))
    match = next((match for match in matches if match.cause.id == "unschedulable"), None)
    if match is None:
        return None
    return replace(as_finding(match, "a pending request"), evidence=(said.quote,), time=said.time)


def last_words_of(job: JobEvidence) -> Passage:
    """The traceback that ends its output. Ray also tells every driver of every node's death, above that."""
    return final_traceback(job.output.only(lambda line: not line.is_from_a_worker)) or NOTHING


def explain_job(job: JobEvidence) -> Finding | None:
    """From its own last words. What workers printed, or it did before its error, is only output."""
    own = job.output.only(lambda line: not line.is_from_a_worker)
    traceback = final_traceback(own)
    seen = (
        judge_exit(job.exit, job.node, f"the driver of {job.name}")
        if job.exit and (job.exit.status or 0) < 0
        else None
    )
    if job.outcome == "failed":
        matches = matches_in(traceback) if traceback else matches_in(own.last(15))
        matches = matches or matches_in(job.message)
    else:
        # With no word on how it ended, only an error of Ray's own at the very end counts.
        ending = traceback.last(40) if traceback else own.last(0)
        matches = matches_in(traceback) if traceback and look_for(r"^ray\.exceptions\.", ending) else []
    command = job.name if job.name == THE_COMMAND else f"the command of {job.name}"
    if seen and (seen.cause == "kernel-oom" or job.outcome == "failed"):
        found = seen
    elif job.outcome == "failed" and job.signal:
        found = deepened(replace(judge_signal(-job.signal, command), subject=job.name), own.last(40))
    elif matches:
        found = as_finding(matches[0], job.name, certainty_among(matches) if traceback else "possible")
    elif job.outcome == "failed" and job.exit_status:
        summary = f"{capital(command)} {how_it_ended(job.exit_status)}, with no error that a rule knows."
        last = own.last(3)
        found = finding(
            "user-exception", "possible", job.name, summary, *map(last.quote, range(len(last.lines)))
        )
        found = replace(found, fix="Read the end of its output.")
    else:
        return None
    return replace(
        found,
        time=job.end,
        node=job.node,
        jobs=(job.id,) if job.id else (),
        pid=job.exit.pid if seen and job.exit else None,
        more=f"raykeeper logs {job.ref} --tail 50",
    )
