"""How a job ended by its own account: its exit, and its last words. No I/O."""

from __future__ import annotations

import re
import signal
from dataclasses import replace

from raykeeper.diagnose.ends.exits import capital, deepened, finding, how_it_ended, judge_exit, judge_signal
from raykeeper.diagnose.ends.work_failures import with_its_crash
from raykeeper.diagnose.evidence.model import NOTHING, THE_COMMAND, JobEvidence
from raykeeper.diagnose.final_error import FinalError, final_error_of, own_lines
from raykeeper.diagnose.model import Finding, Quote, least
from raykeeper.diagnose.text.matcher import as_finding, certainty_among, matches_in
from raykeeper.diagnose.text.passage import Passage
from raykeeper.diagnose.text.signs import CauseMatch, SignDepth, look_for
from raykeeper.diagnose.text.tracebacks import exceptions_in, innermost

_SIGTERM_BANNER = r"\*\*\* sigterm received"
_TIMED_OUT, _TIMEOUT = 124, re.compile(r"\btimeout [-\d]")
_KILLED_BY = {
    signal.SIGINT: "Ctrl-C (SIGINT)",
    signal.SIGTERM: "SIGTERM",
    signal.SIGHUP: "SIGHUP, as from a closed terminal,",
}
# A driver has no .err log, and Ray retries none.
_FIXES = {
    "import-error": "Install it for the Python that runs the program. For a submitted job that is the "
    "cluster's, to which a runtime_env's `pip` or `py_modules` adds.",
    "worker-killed": "Find the sender: a person, a clean-up script, a time limit, or a user-space "
    "OOM daemon such as earlyoom.",
    "native-crash": "The stack at the end of its output names the library. Look for mismatched "
    "binary packages (NumPy, PyArrow, PyTorch, CUDA).",
}
# What these statuses mean to argparse, Python and the shell.
_USUAL_STATUS = {"bad-usage": (2,), "entrypoint-not-found": (2, 126, 127)}


def explain_job(job: JobEvidence) -> Finding | None:
    """A job that failed always has a finding. One whose end is not known has one only if it printed one."""
    outcome = job.end.outcome
    if outcome in ("running", "succeeded", "stopped"):
        return None
    found: Finding | None
    if outcome in ("failed", "interrupted"):
        found = (
            _timed_out(job) or _interrupted(job) or _by_its_exit(job) or _by_its_words(job) or _unknown(job)
        )
    else:
        found = _by_its_exit(job) or _by_an_uncaught_error(job)
    return found and replace(
        found,
        subject=job.name,
        time=job.ended,
        node=job.node,
        jobs=job.ids,
        more=f"raykeeper logs {job.ref} --tail 50" if job.has_output else None,
    )


def _who(job: JobEvidence) -> str:
    if job.is_command and job.end.outer is None:
        return THE_COMMAND
    is_the_drivers = not job.submission or (job.exit is not None and job.exit.status == job.end.status)
    return f"the {'driver' if is_the_drivers else 'entrypoint'} of {job.name}"


def _exit_quote(job: JobEvidence) -> Quote | None:
    if job.end.status is None:
        return None
    source = "run/exit" if job.is_command else "state/jobs" if job.submission else f"{job.node}/witness"
    gloss = ", as Ray's handler does on SIGTERM" if job.end.status == signal.SIGTERM else ""
    ending = f"{how_it_ended(job.end.status)}{gloss}"
    if job.end.outer is None:
        return Quote(source, None, f"{_who(job)} {ending}")
    outer = THE_COMMAND if job.is_command else "its entrypoint"
    return Quote(source, None, f"the driver {ending}; {outer} {how_it_ended(job.end.outer)}")


def _timed_out(job: JobEvidence) -> Finding | None:
    """`timeout` has a status of its own, whatever the program then made of its signal."""
    if _TIMED_OUT not in (job.end.status, job.end.outer):
        return None
    summary = f"`timeout` ended {THE_COMMAND if job.is_command else job.name} at its time limit."
    fix = "Allow it more time, or see in its output what was slow."
    found = _interrupted(job)
    if found and job.end.signal == signal.SIGABRT:
        return replace(found, summary=f"{summary} {found.summary}")
    if found is None and _TIMEOUT.search(job.command_line):
        found = finding("interrupted", "likely", job.name, summary, _exit_quote(job))
    return found and replace(found, summary=summary, fix=fix)


def _interrupted(job: JobEvidence) -> Finding | None:
    end, ending = job.end, own_lines(job.output).last(200)
    banner = look_for(_SIGTERM_BANNER, ending)
    # A driver that is interrupted inside `ray.get` exits with 1, as for any other error.
    raised = exceptions_in(words := final_error_of(job).error)
    ctrl_c = (
        look_for("^keyboardinterrupt", words) if raised and raised[-1].type == "KeyboardInterrupt" else None
    )
    # Ray's handler of SIGTERM sets an alarm, and aborts a driver that has not gone when that rings.
    is_cut_short = end.signal == signal.SIGABRT and bool(banner or end.told == signal.SIGTERM)
    has_given_way = not end.signal and bool(
        ctrl_c or (banner and look_for(_SIGTERM_BANNER, ending.last(12)) and not raised)
    )
    if end.outcome != "interrupted" and not (is_cut_short or has_given_way):
        return None
    sign = banner or ctrl_c
    by_status = signal.SIGTERM if end.status == signal.SIGTERM else end.signal
    number = end.told or (signal.SIGINT if ctrl_c else signal.SIGTERM if banner else by_status)
    if number in (None, signal.SIGKILL):
        summary = "`raykeeper run` itself was killed or stopped, and so ended the command."
    else:
        summary = f"{_KILLED_BY.get(signal.Signals(number), 'A signal')} ended {_who(job)}."
    told = Quote("run/signal", None, f"`raykeeper run` received {end.told.name}") if end.told else None
    has_died_of_it = (
        end.signal == number or end.status in (None, signal.SIGTERM) or is_cut_short or has_given_way
    )
    is_proven = has_died_of_it and bool(told or sign or (end.status or -1) < 0)
    quotes = (told, *(sign.quotes if sign else ()), _exit_quote(job))
    found = finding("interrupted", "certain" if is_proven else "likely", job.name, summary, *quotes)
    if is_cut_short:
        return replace(
            found,
            summary=f"{summary} Ray's signal handler aborted it 3 s later, which cut short what it was still "
            "doing, such as saving a checkpoint.",
            ruled_out=("a crash: the abort is that handler's",),
            fix="For more time after SIGTERM, set your own handler with `signal.signal` after `ray.init`. "
            + found.fix,
        )
    if has_died_of_it or end.status is None:
        return found
    error = f", after {fault}" if (fault := innermost(words)) else ""
    summary = f"{capital(_who(job))} got {end.told.name if end.told else 'a signal'}."
    return replace(found, summary=f"{summary} Then it {how_it_ended(end.status)}{error}.")


def _by_its_exit(job: JobEvidence) -> Finding | None:
    """A death by a signal. Whatever it had printed, that is what ended it."""
    exit, number, last = job.exit, job.end.signal, own_lines(job.output).last(1)
    seen = (
        judge_exit(exit, job.node, _who(job)) if exit and (exit.status is None or exit.status < 0) else None
    )
    if seen and (seen.cause == "kernel-oom" or job.end.outcome == "failed"):
        found = replace(seen, pid=exit.pid if exit else None)
    elif job.end.status is None and job.end.outcome == "failed" and last and last.lines[0].text == "Killed":
        found = judge_signal(-signal.SIGKILL, _who(job))
        found = replace(found, evidence=(last.quote(0),))  # The shell's word for it.
    elif number and job.end.outcome == "failed":
        found = judge_signal(-number, _who(job))
        if (job.end.status or 0) > 0:
            settle = f"Only its status, {job.end.status}, says so, as a shell reports that signal."
            found = replace(found, certainty=least(found.certainty, "likely"), to_settle=settle)
    else:
        return None
    if number == signal.SIGABRT and not (job.output.flat.strip() or job.stdout.flat.strip()):
        settle = (
            "Its output, which was not recorded. Ray also aborts a driver that is slow to end on SIGTERM."
        )
        found = replace(found, certainty=least(found.certainty, "likely"), to_settle=settle)
    found = replace(found, fix=_FIXES.get(found.cause, found.fix))
    return with_its_crash(found, own_lines(job.output).last(400), exit)


def _by_its_words(job: JobEvidence) -> Finding | None:
    words = final_error_of(job)
    if matches := matches_in(words.error):
        if words.error is not job.message:
            return _raised(job, words, matches)
        is_proven = matches[0].cause.id == "runtime-env-setup"
        found = as_finding(matches[0], job.name, "certain" if is_proven else None)
        installers = job.message.only(lambda line: line.shown.lstrip().startswith("ERROR: ")).last(1)
        quotes = [installers.quote(0)] if is_proven and installers else []
        return replace(found, evidence=tuple(dict.fromkeys((*found.evidence, *quotes))))
    for log in (job.output, job.stdout):
        ending = lines_after_any_error(log)
        for match in matches_in(ending):
            if job.end.status in _USUAL_STATUS.get(match.cause.id, ()):
                return as_finding(match, job.name, "certain")
            if match.depth < SignDepth.WARNING:
                return as_finding(match, job.name, least(match.sign.certainty, "likely"))
    return None


def _raised(job: JobEvidence, words: FinalError, matches: list[CauseMatch]) -> Finding:
    first = matches[0]
    # That it raised is on record. Anything more is read from the error's words.
    is_plain = first.cause.id in ("user-exception", "actor-init-error", "import-error") and first.hit.raised
    reading = "certain" if is_plain else certainty_among(matches)
    found = as_finding(first, job.name, least(reading, words.proof))
    if found.cause == "import-error" and first.hit.raised and not first.hit.raised.remote:
        found = replace(found, fix=_FIXES[found.cause])
    final = exceptions_in(words.error)[-1:]
    if (root := first.hit.raised) and final and final[0].link == "context" and final[0].line > root.line:
        where = f" at {final[0].where}" if final[0].where else ""
        found = replace(found, summary=f"{found.summary} While handling that, it raised {final[0]}{where}.")
    if words.proof == "certain":
        return found
    last = own_lines(job.output).last(1)
    quotes = [last.quote(0)] if last and last.lines[0].text[:1].strip() else []
    doubt = "Read the end of its output. This error is the last there, but something else may have ended it."
    return replace(found, to_settle=doubt, evidence=tuple(dict.fromkeys((*found.evidence, *quotes))))


def lines_after_any_error(log: Passage) -> Passage:
    own = own_lines(log)
    handled = [one for one in exceptions_in(own) if one.frames]
    return Passage(own.source, own.lines[handled[-1].line + 1 :] if handled else own.lines).last(15)


def _by_an_uncaught_error(job: JobEvidence) -> Finding | None:
    words = final_error_of(job)
    matches = matches_in(words.error) if words.proof == "certain" else []
    return as_finding(matches[0], job.name, least(certainty_among(matches), "likely")) if matches else None


def _unknown(job: JobEvidence) -> Finding:
    status, exit = job.end.status, job.exit
    ending = f"{capital(_who(job))} {'failed' if status is None else how_it_ended(status)}"
    last = (
        [log.last(2) for log in (own_lines(job.stdout), own_lines(job.output), job.message)]
        if job.has_output
        else []
    )
    quotes = [log.quote(index) for log in reversed(last or [NOTHING]) for index in range(len(log.lines))]
    if not job.has_output:
        summary = f"{ending}. What it printed is not in the archive, so the cause is not known."
        fix = "Read the terminal or the file that its output went to. `raykeeper run` records that too."
        if job.is_command:
            fix = "Read the terminal that its output went to. `run`'s copy has been removed or has expired."
    else:
        summary = f"{ending}, and its last lines hold no error that a rule knows."
        fix = "Read the end of its output, and look for where the program exits."
    errors = filter(None, map(innermost, (own_lines(job.output), own_lines(job.stdout))))
    if handled := next((one for one in errors if one.frames), None):
        summary += f" It had gone on after {handled}"
    found = finding("unknown", "possible", job.name, summary, _exit_quote(job), *quotes)
    return deepened(replace(found, fix=fix, to_settle=None), exit=exit)
