"""Python tracebacks, including those that Ray, its libraries and pytest nest inside their own."""

from __future__ import annotations

import re
from collections import defaultdict
from collections.abc import Sequence
from dataclasses import dataclass, field
from functools import lru_cache
from typing import Literal, NamedTuple

from raykeeper.diagnose.text.frames import StackFrame, frame_at
from raykeeper.diagnose.text.lines import TextLine
from raykeeper.diagnose.text.passage import Passage, shorten
from raykeeper.diagnose.text.wrappers import is_echo, is_wrapper
from raykeeper.raycompat.stacks import PYTHON

_EXCEPTION = re.compile(
    r"(?P<type>(?:[A-Za-z_]\w{0,80}\.){0,10}(?:_?[A-Z]\w{0,80})?"
    r"(?:Error|Exception|Exit|Interrupt|Timeout|StopIteration|ExceptionGroup|RemoteTraceback))"
    r"(?:\((?P<inner>[\w.]{1,200})\))?(?::(?P<message>.{0,2000})|\s{0,200}$)"
)
_ANY_EXCEPTION = re.compile(r"(?P<type>[A-Za-z_][\w.<>]{0,200})(?::(?P<message>.{0,2000})|\s{0,200}$)")
_REMOTE = re.compile(r"ray::(?P<name>\S{1,300}?)\(\)(?: |$)")
_RANK = re.compile(
    r"\[Rank (\d[\d,]{0,200}?)(?: Error Snippet)?\]:?$|-- Process (\d{1,6}) terminated with"
    r"|rank {1,12}: (\d{1,6}) \(local_rank"
)
_RANK_OF_AN_ENGINE = re.compile(r"Worker(?: rank=|_\w{0,20}?TP)(\d{1,6})")
_IGNORED = ("Exception ignored ", "Error in atexit", "Error in sys.excepthook", "--- Logging error ---")
_IN_THE_BACKGROUND = re.compile(
    r"Exception in (?:thread|callback) |(?:Task|Future) exception was never retrieved"
    r"|Unhandled error \(suppress|^Process [\w:-]{1,80}:$"
)
_PYTEST_SECTION = re.compile(r"={3,200} (?P<name>[\w ,.():]{1,200}) ={3,200}$")
_PYTEST_TEST = re.compile(r"_{1,200} (?!_ )\S.{0,400} _{1,200}$")
_PYTEST_CAPTURED = re.compile(r"-{3,200} Captured ")
_PYTEST_SUMMARY = re.compile(r"(?:FAILED|ERROR) \S{1,300}\.py\S{0,300} - ")
_ANOTHER_RECORD = re.compile(
    r"\s{0,8}(?:(?:ERROR|WARNING|INFO|CRITICAL)\b|\[\d{4}-|\[?[EWIF]\d{3,4} "
    r"|\*\*\* |slurmstepd|srun: |Traceback |File \")"
)
_HEADER = "Traceback (most recent call"
_NOT_FAULTS = ("SystemExit", "KeyboardInterrupt", "GeneratorExit")
_RAYS_TYPES = ("ray.", "Ray", "ActorDiedError", "WorkerCrashedError", "TuneError")
# More lines of its own than this after a traceback, and the program had gone on.
_MOST_LAST_WORDS = 5
_MOST_LINES_OF_A_MESSAGE = 12

# How an exception stands to the one before it: `raise from`, raised while handling, or quoted by it.
Link = Literal["", "cause", "context", "quoted"]
# Whether it was dropped (in `__del__`, at exit, with a warning), or ended only a thread or an unawaited task.
Aside = Literal["", "ignored", "background"]


class PrintedException(NamedTuple):
    """One exception, as read from a printed traceback."""

    line: int  # Its position in the passage.
    type: str
    message: str
    frames: tuple[StackFrame, ...]  # Outermost first.
    remote: str  # The task or actor method, if it was raised in one.
    rank: str
    start: int  # The position of its traceback's first line.
    report: int  # That of the first traceback of those that were printed together.
    link: Link
    aside: Aside
    follows_rays: bool  # It was raised while one of Ray's errors, or an interrupt, was being handled.
    where: str  # The user's innermost frame, as FILE:LINE.
    became: str = ""  # The error that the program raised from it.

    def __str__(self) -> str:
        return shorten(f"{self.type}: {self.message}" if self.message else self.type, 200)

    @property
    def library(self) -> str:
        """Whose code raised it, unless the user's did."""
        return self.frames[-1].library if self.frames else ""

    @property
    def in_rays_file(self) -> str:
        return self.frames[-1].within.removeprefix("ray/") if self.library == "ray" else ""

    @property
    def is_rays_type(self) -> bool:
        return self.type.startswith(_RAYS_TYPES)

    @property
    def by_ray(self) -> bool:
        return self.library == "ray" or self.is_rays_type or self.type.startswith("grpc.")

    @property
    def is_outside_ray(self) -> bool:
        """The user's code made the failing call, and not through Ray."""
        libraries = [frame.library for frame in reversed(self.frames)]
        return "" in libraries and "ray" not in libraries[: libraries.index("")]

    @property
    def is_wrapper(self) -> bool:
        return is_wrapper(self.type, self.message)

    @property
    def is_echo(self) -> bool:
        return is_echo(self.type, self.message)

    @property
    def is_fault(self) -> bool:
        """It says itself what went wrong, rather than that something else did."""
        return not (self.is_wrapper or self.is_rays_type or self.type in _NOT_FAULTS or self.follows_rays)


@dataclass
class _Stream:
    """Reads one process's lines. Those of several are interleaved in a driver's output."""

    found: list[PrintedException] = field(default_factory=list)
    frames: list[StackFrame] = field(default_factory=list)
    start: int | None = None
    report: int | None = None
    link: Link = ""
    aside: Aside = ""
    announced: Aside = ""
    remote: str = ""
    rank: str = ""
    margin: int = 0
    previous: str = ""
    first_marked: int | None = None  # Which of `found` begins pytest's present block of E lines.

    def read(self, passage: Passage, index: int) -> None:
        line = passage.lines[index]
        text = line.text.strip()
        if frame := frame_at(passage, index):
            self._add_frame(frame, index)
        elif text.startswith("The above exception was the direct cause"):
            self.link = "cause"
        elif text.startswith("During handling of the above"):
            self.link = "context"
        elif text.startswith(_IGNORED):
            self.announced = "ignored"
        else:
            self._read_words(line, text, index)
        self.previous = text

    def begin_report(self, index: int) -> None:
        self.report, self.aside, self.announced = index, self.announced, ""
        self.frames, self.start, self.first_marked = [], index, None
        self.remote = self.link = ""
        self.rank = self.rank if _RANK.match(self.previous) else ""

    def _add_frame(self, frame: StackFrame, index: int) -> None:
        if frame.is_of_a_dump:
            return
        if frame.closes and self.first_marked is not None:
            one = self.found[self.first_marked]
            frames = (*one.frames, frame)
            self.found[self.first_marked] = one._replace(frames=frames, where=_users_place(frames))
            self.first_marked = None
            return
        self.start = index if self.start is None else self.start
        self.frames.append(frame)
        self.margin = max(0, frame.indent - 2)

    def _read_words(self, line: TextLine, text: str, index: int) -> None:
        if _IN_THE_BACKGROUND.search(text, 0, 300):
            self.announced = "background"
        if rank := _RANK.match(text):
            self.rank, self.link, self.remote = rank[rank.lastindex or 0], "quoted", ""
            self.frames, self.start = [], None
        self._read_exception(line, index)
        if _HEADER in text:
            if self.link or self._is_quoted(text, index):
                self.frames, self.start, self.link = [], index, self.link or "quoted"
            else:
                self.begin_report(index)
        if "ray::" in text and (call := _REMOTE.search(text, 0, 1000)):
            if self.found and self.found[-1].line == index:
                self.link = "quoted"
            elif not self.link:
                self.begin_report(index)
            self.remote = call["name"]

    def _is_quoted(self, header: str, index: int) -> bool:
        """Whether a traceback that begins here is part of the last error's message."""
        last = self.found[-1] if self.found else None
        if last is None or self.announced:
            return False
        is_near = index - last.line <= 8 and (last.is_wrapper or last.is_rays_type)
        is_introduced = self.previous.endswith((":", '"""', "----", "]")) or not header.startswith(_HEADER)
        return last.line == index or (is_near and is_introduced)

    def _read_exception(self, line: TextLine, index: int) -> None:
        opens_a_block = line.is_marked and (self.first_marked is None or self.link in ("cause", "context"))
        if opens_a_block:
            self.margin = len(line.text) - len(line.text.lstrip())
        # Among frames, a line that is indented past the traceback's margin is source code.
        is_among_frames = bool(self.frames) or opens_a_block
        text = line.text[: self.margin].lstrip() + line.text[self.margin :]
        text = text if is_among_frames else text.lstrip()
        if not self.found and (summary := _PYTEST_SUMMARY.match(text)):
            text = text[summary.end() :]
        if opens_a_block and text.startswith("assert "):
            text = f"AssertionError: {text}"
        match = _EXCEPTION.match(text)
        if match is None and is_among_frames and (match := _ANY_EXCEPTION.match(text)):
            package, _, name = match["type"].rpartition(".")
            is_type = name.lstrip("_")[:1].isupper() and not name.isupper()
            match = match if is_type or (package and match["message"]) else None
        if match:
            if opens_a_block:
                self.first_marked = len(self.found)
            self._add_exception(match["type"], (match["message"] or "").strip(), line, index)

    def _add_exception(self, kind: str, message: str, line: TextLine, index: int) -> None:
        frames = tuple(self.frames)
        start = index if self.start is None else self.start
        last = self.found[-1] if self.found else None
        is_alone = last is not None and last.report == self.report and not self.link
        if self.report is None or (is_alone and (frames or not (last and last.is_wrapper))):
            self.begin_report(start)
        follows_rays = (
            last is not None
            and self.link in ("cause", "context")
            and not last.is_wrapper
            and (last.follows_rays or last.type.startswith("ray.exceptions.") or last.type in _NOT_FAULTS)
        )
        engine = _RANK_OF_AN_ENGINE.search(line.who)
        rank = self.rank or line.rank or (engine[1] if engine else "")
        report = start if self.report is None else self.report
        self.found.append(
            PrintedException(
                *(index, kind, message, frames, self.remote, rank, start, report),
                *(
                    self.link,
                    "ignored" if line.has_a_warnings_prefix else self.aside,
                    follows_rays,
                    _users_place(frames),
                ),
            )
        )
        self.frames, self.start, self.link = [], None, ""


def _users_place(frames: Sequence[StackFrame]) -> str:
    """A `<string>` is the user's under `python -c`. Otherwise a library has generated it."""
    own = [frame for frame in frames if not frame.library]
    in_files = [frame for frame in own if not frame.file.startswith("<")]
    return (in_files or own)[-1].place if own else ""


class _Reading(NamedTuple):
    raised: list[PrintedException]
    listings: frozenset[int]  # The lines in which pytest lists source code and variables.


@lru_cache(maxsize=4)  # Several rules ask about each passage in turn.
def _read(passage: Passage) -> _Reading:
    streams: defaultdict[tuple[str, str], _Stream] = defaultdict(_Stream)
    listings = set()
    captured = set()
    in_pytest = in_listing = is_captured = False
    for index, line in enumerate(passage.lines):
        text = line.text.strip()
        if not text:
            continue
        stream = streams[line.writer]
        if section := _PYTEST_SECTION.match(text):
            in_pytest, in_listing = section["name"] in ("FAILURES", "ERRORS"), False
            is_captured = False
        elif in_pytest and _PYTEST_TEST.match(text):
            in_listing, is_captured = True, False
            stream.begin_report(index)
        elif _PYTEST_CAPTURED.match(text):
            in_listing, is_captured = False, True
        elif text.startswith(_HEADER) and not line.is_marked:
            in_listing = False  # --tb=native
        if is_captured and not line.is_from_a_worker:
            captured.add(index)
        if in_listing and not line.is_marked:
            listings.add(index)
            if line.text[:1].isspace():
                continue
        stream.read(passage, index)
    found = sorted((one for stream in streams.values() for one in stream.found), key=lambda one: one.line)
    # A test's own output may hold errors that it expected.
    found = [one._replace(aside="ignored") if one.line in captured else one for one in found]
    return _Reading(found, frozenset(listings))


def exceptions_in(passage: Passage) -> Sequence[PrintedException]:
    return _read(passage).raised


@lru_cache(maxsize=4)
def irrelevant_lines(passage: Passage) -> frozenset[int]:
    """The lines that hold no evidence: pytest's listings, and dropped errors beside one that counted."""
    raised, listings = _read(passage)
    dropped = [one for one in raised if one.aside == "ignored"]
    if len(dropped) == len(raised):
        return listings
    lines = passage.lines
    return listings.union(
        index
        for one in dropped
        for index in range(max(one.start, one.line - 200), one.line + 1)
        if lines[index].who == lines[one.line].who
    )


@lru_cache(maxsize=4)
def innermost(passage: Passage) -> PrintedException | None:
    """The error under all the wrappers, with the user's frame nearest to it.

    Of several that are unrelated, the last that the program itself printed. A rank that only lost its
    peer comes after any that had an error of its own.
    """
    raised = exceptions_in(passage)
    counted = [one for one in raised if one.aside != "ignored"] or raised
    faults = [one for one in counted if one.is_fault]
    if not faults:
        return None

    def weight(one: PrintedException) -> tuple[bool, ...]:
        is_own = not passage.lines[one.line].is_from_a_worker
        return not one.is_echo, not one.aside, bool(one.frames), bool(one.remote) or not one.by_ray, is_own

    return root_of_chain(passage, max(reversed(faults), key=weight))


def root_of_chain(passage: Passage, outer: PrintedException) -> PrintedException:
    """The root of an exception's `raise from` chain, with what the rest of its report knows."""
    report = [one for one in exceptions_in(passage) if one.report == outer.report]
    at = report.index(outer)
    while at and report[at].link == "cause" and _explains(report[at - 1], report[at]):
        at -= 1
    root = report[at]
    # Ray leaves out the first frame of a cause, which is where its wrapper was raised.
    around = [*report[at:], *reversed(report[:at])]
    near = [one for one in around if one.remote == root.remote and one.rank == root.rank]
    return root._replace(
        where=next((one.where for one in near if one.where), ""),
        frames=root.frames or outer.frames,
        became=str(outer) if str(outer) != str(root) else "",
    )


def raised_around(passage: Passage, index: int) -> PrintedException | None:
    """The exception whose message holds that line. For a wrapper, the error inside it."""
    writer = passage.lines[index].writer
    raised = [one for one in exceptions_in(passage) if passage.lines[one.line].writer == writer]
    above = [one for one in raised if one.line <= index <= one.line + _MOST_LINES_OF_A_MESSAGE]
    if not above:
        return None
    one = above[-1]
    between = passage.lines[one.line + 1 : index + 1]
    if any(line.writer == writer and _ANOTHER_RECORD.match(line.text) for line in between):
        return None
    if one.is_wrapper and (inner := innermost(passage)) and inner.report == one.report:
        return inner
    return one._replace(where=root_of_chain(passage, one).where)


def _explains(cause: PrintedException, effect: PrintedException) -> bool:
    """A library that turns a failed look-up of its own into an error has said it better."""
    is_look_up = cause.type in ("KeyError", "IndexError", "AttributeError", "StopIteration")
    return cause.is_fault and not (is_look_up and effect.library and not cause.where)


def final_traceback(passage: Passage) -> Passage | None:
    """The traceback that ends a program's own output, with those that it is chained to or quotes."""
    raised = exceptions_in(passage)
    reports: dict[int, list[PrintedException]] = {}
    for one in raised:
        reports.setdefault(one.report, []).append(one)
    whole = [at for at, report in reports.items() if any(one.frames or one.link for one in report)]
    main = [at for at in whole if not reports[at][0].aside]
    if not main:
        return None
    start = max(main)
    report = reports[start]
    end = min((at for at in whole if at > report[-1].line), default=len(passage.lines))
    after = passage.lines[report[-1].line + 1 : end]
    if end < len(passage.lines):
        after = [line for line in after if not _announces_an_aside(line.text)]
    if _went_on(report, after):
        return None
    return Passage(passage.source, [*passage.lines[start : report[-1].line + 1], *after])


def _announces_an_aside(text: str) -> bool:
    return text.startswith(_IGNORED) or bool(_IN_THE_BACKGROUND.search(text, 0, 300))


def looks_uncaught(raised: Sequence[PrintedException]) -> bool:
    """A handled error's traceback begins at the `try`, and an uncaught one's at the top of the program."""
    tops = [one.frames[0] for one in raised if one.frames]
    return any(top.function in ("<module>", "") or "runpy" in top.file for top in tops)


def _went_on(report: Sequence[PrintedException], after: Sequence[TextLine]) -> bool:
    """Lines after an error prove little by themselves: a buffered stdout is written out last."""
    if any(line.text.lower().startswith("usage: ") for line in after):
        return True
    is_hydras = any("HYDRA_FULL_ERROR" in line.text for line in after)
    said = sum(bool(line.text[:1].strip()) for line in after)
    is_long = report[-1].is_rays_type or report[-1].is_wrapper
    return said > _MOST_LAST_WORDS and not (looks_uncaught(report) or is_hydras or is_long)


def final_error(passage: Passage) -> Passage | None:
    """The error that ended a program, given the end of its output: pytest's failures, or a traceback.

    Tune, Serve and vLLM end in an error that only says to look above. The traceback that it points to
    is then put before it, even if a worker printed that.
    """
    own = passage.only(lambda line: not line.is_from_a_worker)
    final = _pytests_failures(own) or final_traceback(own)
    if final is None or not all(one.is_wrapper for one in exceptions_in(final)):
        return final
    root = innermost(passage)
    if root is None or (root.library == PYTHON and not root.where and root.aside):
        return final
    who = passage.lines[root.line].who
    above = [line for line in passage.lines[root.report : root.line + 1] if line.who == who]
    return Passage(passage.source, [*above, *final.lines])


def _pytests_failures(passage: Passage) -> Passage | None:
    """Without what the tests printed, which may hold errors that they expected."""
    kept: list[TextLine] = []
    summary: list[TextLine] = []
    in_failures = is_captured = False
    for line in passage.lines:
        text = line.text.strip()
        if section := _PYTEST_SECTION.match(text):
            in_failures, is_captured = section["name"] in ("FAILURES", "ERRORS"), False
            if section["name"] == "test session starts":
                kept, summary = [], []
        elif _PYTEST_TEST.match(text) or _PYTEST_CAPTURED.match(text):
            is_captured = text.startswith("-")
        elif _PYTEST_SUMMARY.match(text):
            summary.append(line)
        if in_failures and not is_captured:
            kept.append(line)
    return Passage(passage.source, kept or summary) if kept or summary else None
