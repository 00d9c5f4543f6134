"""Which lines a query's pattern matches, and where in them. No I/O.

RE2 runs a whole pattern at about 2 ns a byte. It skips to a rare first byte fifty times faster.
So probes first find the few lines that could match, by text that every match must hold.
"""

from __future__ import annotations

import functools
import itertools
import re
from collections.abc import Iterator, Sequence
from typing import Any, NamedTuple

import re2

from raykeeper.errors import UsageError
from raykeeper.history.search.query import Query
from raykeeper.history.search.syntax import NOT_WORD, Needles, needs_backtracking, spelled, translate

Span = tuple[int, int]

_SAMPLE_PART, _SAMPLE_PARTS = 4 << 10, 8
_FRAMES_PER_SAMPLE = 16
_WORTH_PROBING = 2 << 10
_WORD_BYTE = re.compile(rb"\w")

# In nanoseconds. Only their proportions matter.
_WHOLE_PATTERN_BYTE = 1.9
_ANY_CASE_BYTE = 0.42
_SKIPPED_BYTE = 0.03
_FALSE_START = 20
_CANDIDATE = 5000

_SHORTEST, _LONGEST = 4, 32
_MOST_NEEDLES = 16
_MOST_CHOICES = 8
_MEMORY = 64 << 20


@functools.lru_cache(maxsize=8)
def matcher_for(query: Query) -> LineMatcher:
    return LineMatcher(query)


class LineMatcher:
    """Finds the lines that a query selects. Threads may share one."""

    def __init__(self, query: Query) -> None:
        translation = translate(query)
        self._needs = translation.needs
        self._fold = query.ignore_case
        self._words = query.whole_word and not query.whole_line
        self._text = None if query.whole_word or query.whole_line else translation.text
        self._probes: list[Any] = []
        self._frames = itertools.count()
        regex, exact = translation.regex, translation.exact
        whole = regex
        if query.whole_line:
            whole, regex, exact = f"^{regex}$", f"^{regex}$", f"^{exact}$"
        elif query.whole_word:
            whole, regex = f"(?:^|{NOT_WORD}){regex}(?:{NOT_WORD}|$)", rf"{regex}\W"
            exact = rf"(?<!\w){exact}(?!\w)"
        try:
            self._to_line_end, self._parts = compiled(rf"{whole}.*\n"), compiled(regex)
            flags = re.MULTILINE | (re.IGNORECASE if self._fold else 0)
            self._exact = re.compile(exact.encode(), flags) if needs_backtracking(translation) else None
        except (re2.error, re.error, RecursionError):
            raise UsageError("The pattern is too large. Use smaller repeats, or search in parts.") from None

    def adapt_to(self, frame: bytes) -> None:
        """Now and then, learn which part of the pattern is rarest. This changes speed, never results."""
        if len(frame) > _WORTH_PROBING and next(self._frames) % _FRAMES_PER_SAMPLE == 0:
            step = max(_SAMPLE_PART, len(frame) // _SAMPLE_PARTS)
            sample = b"".join(frame[at : at + _SAMPLE_PART] for at in range(0, len(frame), step))
            self._probes = choose_probes(self._needs, sample, fold=self._fold)

    def lines(self, data: bytes, start: int, end: int) -> Iterator[Span]:
        """The matching lines, with their newlines, among the whole lines from `start` to `end`."""
        found = self._probed(data, start, end)
        if (exact := self._exact) is None:
            return found
        return (line for line in found if exact.search(data, line[0], line[1] - 1))

    def texts(self, data: bytes, start: int, end: int) -> list[bytes]:
        """The bytes of those lines. Where hits come thick, a generator would take a third of the time."""
        if not self._text or self._probes or self._exact:
            return [data[first:last] for first, last in self.lines(data, start, end)]
        text, own, found, at = self._text, data[start:end], [], 0
        seen = own.lower() if self._fold else own
        find, rfind = seen.find, seen.rfind
        while (position := find(text, at)) >= 0:
            found.append(own[rfind(b"\n", at, position) + 1 or at : (at := find(b"\n", position) + 1)])
        return found

    def spans(self, line: bytes) -> Iterator[Span]:
        """The parts of a line that `grep -o` prints: leftmost, longest and not empty."""
        if self._exact:
            yield from (match.span() for match in self._exact.finditer(line) if match[0])
            return
        # A word's match takes in the byte after it, so there must be one.
        text, at = line + b"\n" if self._words else line, 0
        while at < len(line) and (match := self._parts.search(text, at)):
            start, end = match.start(), match.end() - self._words
            if start == end or (self._words and start and _WORD_BYTE.match(text, start - 1)):
                at = start + 1
            else:
                yield start, end
                at = end

    def _probed(self, data: bytes, start: int, end: int) -> Iterator[Span]:
        probes = self._probes if end - start > _WORTH_PROBING else []
        upcoming = [-1] * len(probes)
        at, candidates = start, 0
        # The sample may have misled. Where candidates come thick, the whole pattern is cheaper.
        while probes and candidates < 64 + (at - start) // _WORTH_PROBING:
            for number, probe in enumerate(probes):
                if upcoming[number] < at:
                    match = probe.search(data, at, end)
                    upcoming[number] = match.start() if match else end
            if (nearest := min(upcoming)) >= end:
                return
            first, at = data.rfind(b"\n", at, nearest) + 1 or at, data.index(b"\n", nearest) + 1
            candidates += 1
            if self._to_line_end.search(data, first, at):
                yield first, at
        yield from self._every(data, at, end)

    def _every(self, data: bytes, at: int, end: int) -> Iterator[Span]:
        if self._text:
            # A call to RE2 costs ten times as much as one to `find`.
            text, (seen, shift) = self._text, (data[at:end].lower(), at) if self._fold else (data, 0)
            find, rfind, at, end = seen.find, seen.rfind, at - shift, end - shift
            while (position := find(text, at, end)) >= 0:
                first, at = rfind(b"\n", at, position) + 1 or at, find(b"\n", position) + 1
                yield first + shift, at + shift
            return
        for match in self._to_line_end.finditer(data, at, end):
            position, last = match.span()
            first, at = data.rfind(b"\n", at, position) + 1 or at, last
            yield first, last


class _Plan(NamedTuple):
    cost: float
    regexes: tuple[str, ...]


@functools.lru_cache(maxsize=256)
def compiled(regex: str) -> Any:
    options = re2.Options()
    options.encoding = re2.Options.Encoding.LATIN1
    options.longest_match = True
    options.log_errors = False
    options.max_mem = _MEMORY
    return re2.compile(f"(?m){regex}".encode(), options)


def choose_probes(needs: Sequence[Needles], sample: bytes, *, fold: bool) -> list[Any]:
    """The cheapest probes for text like the sample. None, if the whole pattern is cheaper."""
    best = _Plan(_WHOLE_PATTERN_BYTE * len(sample), ())
    lowered = sample.lower()
    count = functools.cache((lowered if fold else sample).count)
    for needles in sorted(needs, key=lambda needles: -min(map(len, needles)))[:_MOST_CHOICES]:
        if len(needles) <= _MOST_NEEDLES:
            plans = [
                min(_skipping(needle, count, len(sample), fold=fold), _in_any_case(needle, lowered))
                for needle in needles
            ]
            regexes = tuple(regex for plan in plans for regex in plan.regexes)
            best = min(best, _Plan(sum(plan.cost for plan in plans), regexes))
    return [compiled(regex) for regex in best.regexes]


def _skipping(needle: bytes, count: Any, size: int, *, fold: bool) -> _Plan:
    start = min(range(max(1, len(needle) - _SHORTEST + 1)), key=lambda at: count(needle[at]))
    part = needle[start : start + _LONGEST]
    first, rest = part[:1], part[1:]
    regexes = (
        tuple(f"{spelled(case)}(?i:{spelled(rest)})" for case in {first, first.upper()})
        if fold
        else (spelled(part),)
    )
    cost = _SKIPPED_BYTE * size * len(regexes) + _FALSE_START * count(part[0]) + _CANDIDATE * count(part)
    return _Plan(cost, regexes)


def _in_any_case(needle: bytes, lowered: bytes) -> _Plan:
    part = needle[:_LONGEST].lower()
    return _Plan(_ANY_CASE_BYTE * len(lowered) + _CANDIDATE * lowered.count(part), (f"(?i:{spelled(part)})",))
