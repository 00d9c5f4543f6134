"""The error that ends a job's output, and how sure it is that the job died of it. No I/O."""

from __future__ import annotations

import re
from collections.abc import Sequence
from functools import lru_cache
from typing import NamedTuple

from raykeeper.diagnose.evidence.model import NOTHING, JobEvidence
from raykeeper.diagnose.model import Certainty, least
from raykeeper.diagnose.text.lines import TextLine
from raykeeper.diagnose.text.passage import Passage
from raykeeper.diagnose.text.signs import look_for
from raykeeper.diagnose.text.tracebacks import (
    PrintedException,
    exceptions_in,
    final_error,
    innermost,
    looks_uncaught,
)
from raykeeper.diagnose.text.wrappers import is_giving_up

_PYTESTS_REPORT = r"^={3,200} (?:failures|errors) ={3}|^(?:failed|error) [^:]{1,300}?\.py"
_REST_OF_A_NOTICE = ("\t", "    [", " [repeated")
# Ray tells the driver of each attempt that it retries, with the end of its traceback.
_OF_A_RETRY, _MOST_LINES_OF_A_RETRY = "will be retried. Error: User exception:", 40
_MERE_WARNING = re.compile(r"\b(?:WARNING|WARN|INFO|DEBUG)\b")
# What Ray, Python and common libraries print by themselves as a program ends.
_CHATTER = re.compile(
    r"\t(?:INFO|WARNING) \w{1,80}\.py:\d{1,6} -- |[\d,] [IW] \d{1,9} \d{1,9}\] |^\[(?:rank\d{1,6}\]:\[)?W\d"
    r"|^wandb: |Warning: |^  warnings\.warn|^ {0,40}\+-{8}|^Set the environment variable HYDRA"
)
_PROGRESS = re.compile(r"\b(?:INFO|DEBUG)\b")
# Another program's complaint, or a shell's or Ray's word of a signal.
_ANOTHER_END = re.compile(r"[a-z][\w./-]{0,200}: \S|(?:Killed|Terminated)$|\*\*\* SIG[A-Z]{3,4} received")
_LOGGED_ERROR = re.compile(r"\b(?:ERROR|CRITICAL)\b")
_OF_A_FAILURE = re.compile(
    r"(?i)fail|error|exception|abort|g(?:ave|iving) up|crash|died|attempt|retr|exit|above"
)
_OF_A_CHILD = "CalledProcessError"
_OF_A_WAIT = ("Empty", "TimeoutError", "BrokenBarrierError")
_OF_A_SERVER = re.compile(r"\b50[023]\b.{0,40}?(?:Server Error|Bad Gateway|Service Unavailable)")
_MOST_LINES_ABOVE = 200


class FinalError(NamedTuple):
    """The error that ends a job's output, and how sure it is that the job died of it."""

    error: Passage = NOTHING
    proof: Certainty = "certain"


def own_lines(output: Passage) -> Passage:
    """Without what Ray relays from workers, and what it tells every driver of every death."""
    return _without_notices(output).only(lambda line: not line.who)


def _without_notices(output: Passage) -> Passage:
    """Only the first line of a notice has Ray's prefix."""
    kept, index, lines = [], 0, output.lines
    while index < len(lines):
        if lines[index].who and not lines[index].is_from_a_worker:
            index = _end_of_notice(lines, index)
        else:
            kept.append(lines[index])
            index += 1
    return Passage(output.source, kept)


def _end_of_notice(lines: Sequence[TextLine], start: int) -> int:
    end = start + 1
    if lines[start].text.endswith(_OF_A_RETRY):
        quoted = Passage("", lines[end : end + _MOST_LINES_OF_A_RETRY])
        raised = exceptions_in(quoted)
        end += max((one.line + 1 for one in raised if one.report == raised[0].report), default=0)
    while end < len(lines) and not lines[end].who:
        if lines[end].text.strip() and not lines[end].shown.startswith(_REST_OF_A_NOTICE):
            break
        end += 1
    return end


def final_error_of(job: JobEvidence) -> FinalError:
    if job.message and job.end.status is None:
        return FinalError(job.message)  # Ray failed it: its entrypoint never ran, or was not seen to end.
    return _last_words(job.output, job.stdout, job.end.status, job.went_on, job.is_drowned)


@lru_cache(maxsize=4)
def _last_words(
    output: Passage, stdout: Passage, status: int | None, went_on: bool, is_drowned: bool
) -> FinalError:
    streams = [_without_notices(one) for one in (output, stdout)]
    errors = [final_error(stream) for stream in streams]
    for error in filter(None, errors):
        if look_for(_PYTESTS_REPORT, error):
            return FinalError(error, "certain" if status in (1, None) else "likely")
    if errors[0] and not went_on:
        words = _weighed(errors[0], status)
        if words.proof != "certain" and _was_only_a_warning(errors[0], streams[0]):
            return FinalError()
        words = _behind(words.error, streams[0]) or words
        return words._replace(proof=least(words.proof, "likely")) if is_drowned else words
    words = _weighed(errors[1], status) if errors[1] else FinalError()
    return words._replace(proof=least(words.proof, "likely"))


def _weighed(error: Passage, status: int | None) -> FinalError:
    """Nothing, if the program went on after it."""
    raised = exceptions_in(error)
    if not raised:
        return FinalError(error, "likely")
    last = raised[-1]
    after = [line for line in error.lines[last.line + 1 :] if line.text.strip() and not _is_chatter(line)]
    is_uncaught = status in (1, None) and looks_uncaught(raised)
    if _has_gone_on(after, last, is_uncaught=is_uncaught, status=status):
        return FinalError()
    # Ray's errors run to many lines, but none of those is a log record.
    is_last = not after or (_runs_on(last) and not any(map(_is_a_record, after)))
    if status not in (1, None):
        return FinalError(error, "likely" if is_last else "possible")
    return FinalError(error, "certain" if is_uncaught and is_last else "likely")


def _was_only_a_warning(error: Passage, output: Passage) -> bool:
    """Whether the program itself logged it as less than an error, and then logged more."""
    raised = exceptions_in(error)
    if not raised or not any(map(_is_a_record, error.lines[raised[-1].line + 1 :])):
        return False
    above = _above(error, output).only(lambda line: not line.who).last(1).lines
    return any(_MERE_WARNING.search(line.shown, 0, 60) and not _is_chatter(line) for line in above)


def _above(error: Passage, output: Passage) -> Passage:
    start = next((n for n, line in enumerate(output.lines) if line is error.lines[0]), 0)
    return Passage(output.source, output.lines[max(0, start - _MOST_LINES_ABOVE) : start])


def _has_gone_on(
    after: Sequence[TextLine], last: PrintedException, *, is_uncaught: bool, status: int | None
) -> bool:
    """Lines after an error may also be the rest of its message, or a farewell."""
    if sum(bool(_PROGRESS.search(line.shown, 0, 60)) for line in after) > 2:
        return True
    if _runs_on(last):
        return any(line.text.startswith(("*** SIG", "Killed", "Terminated")) for line in after)
    plain = [line for line in after if line.text[:1].strip()]
    if any(line.text.startswith("*** SIG") for line in plain) or (
        plain and _ANOTHER_END.match(plain[-1].text)
    ):
        return not is_uncaught or len(plain) > 1 or ": " not in plain[-1].text
    return status not in (1, None) and len(plain) > 2


def _is_chatter(line: TextLine) -> bool:
    return bool(line.who or _CHATTER.search(line.shown, 0, 300))


def _is_a_record(line: TextLine) -> bool:
    return line.shown[:1].isdigit() or line.shown.startswith(("INFO", "WARNING", "ERROR", "CRITICAL"))


def _runs_on(raised: PrintedException) -> bool:
    return raised.is_rays_type or raised.is_wrapper


def ends_on_another_matter(job: JobEvidence) -> bool:
    """Whether its last line is a logged error that does not speak of anything having failed."""
    last = own_lines(job.output).only(lambda line: bool(line.text.strip()) and not _is_chatter(line)).last(1)
    return any(
        (level := _LOGGED_ERROR.search(line.shown, 0, 60))
        and not _OF_A_FAILURE.search(line.shown, level.end())
        for line in last.lines
    )


def _behind(error: Passage, output: Passage) -> FinalError | None:
    """The error of a child, thread, replica or attempt, where the last one says only that that failed."""
    raised = innermost(error) if error else None
    if raised is None or raised.remote:
        return None
    above = _above(error, output)
    if raised.type.endswith(_OF_A_CHILD):
        words = _weighed(childs, 1) if (childs := final_error(above)) else FinalError()
        return words._replace(proof="likely") if words.error and words.proof == "certain" else None
    if is_giving_up(raised.message) and not raised.library:
        own = above.only(lambda line: not line.who)
        caught = [one for one in exceptions_in(own) if one.frames]
        return FinalError(Passage(own.source, own.lines[caught[-1].report :]), "likely") if caught else None
    if _OF_A_SERVER.search(raised.message):
        suspects = [
            one for one in exceptions_in(above) if above.lines[one.line].who.startswith("ServeReplica")
        ]
    elif raised.type.endswith(_OF_A_WAIT) and not raised.is_rays_type:
        suspects = [one for one in exceptions_in(above) if one.aside == "background"]
    else:
        return None
    if not suspects:
        return None
    last = suspects[-1]
    lines = above.lines[last.report : last.line + 1]
    return FinalError(Passage(above.source, [one for one in lines if one.who == lines[-1].who]), "likely")
