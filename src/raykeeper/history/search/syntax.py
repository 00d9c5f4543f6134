"""Translates grep's basic and extended patterns into what RE2 and Python's `re` both read. No I/O."""

from __future__ import annotations

import re
import string
from collections.abc import Set
from typing import NamedTuple

from raykeeper.errors import UsageError
from raykeeper.history.search.query import Query

_CLASSES = {
    "alpha": string.ascii_letters,
    "digit": string.digits,
    "alnum": string.ascii_letters + string.digits,
    "upper": string.ascii_uppercase,
    "lower": string.ascii_lowercase,
    "space": string.whitespace,
    "blank": " \t",
    "punct": string.punctuation,
    "xdigit": string.hexdigits,
    "graph": "".join(map(chr, range(33, 127))),
    "print": "".join(map(chr, range(32, 127))),
    "cntrl": "".join(map(chr, (*range(32), 127))),
}
_MEMBER = re.compile(r"\[:(?P<class>.*?):\]|\[([.=])(?P<named>.+?)\2\]|(?P<open>\[[:.=])|(?P<one>.)")


def spelled(text: bytes) -> str:
    return "".join(f"\\x{byte:02x}" for byte in text)


def byte_class(members: Set[int], *, negated: bool = False) -> str:
    """It never matches a newline, so no match can span two lines."""
    wanted = bytes(byte for byte in range(256) if (byte in members) != negated and byte != ord("\n"))
    return f"[{spelled(wanted)}]" if wanted else r"[^\x00-\xff]"


def literal(character: str, *, fold: bool) -> tuple[str, bytes | None]:
    """A regex, and the bytes that stand for it in text whose ASCII is in lower case if `fold`."""
    forms = _forms(character, fold=fold)
    if len(forms) == 1:
        return spelled(forms[0]), forms[0]
    if character.isascii():
        return f"[{spelled(b''.join(forms))}]", forms[0].lower()
    return f"(?:{'|'.join(map(spelled, forms))})", None


def bracket(pattern: str, at: int, *, fold: bool) -> tuple[str, int]:
    """Read from just after a `[`. Give a regex, and the position after the `]`."""
    if re.match(r":[a-z]+:\]", pattern[at : at + 12]):
        raise ValueError("a class needs two pairs of brackets, as in [[:space:]]")
    negated = pattern.startswith("^", at)
    at = start = at + negated
    characters = ""
    while at == start or not pattern.startswith("]", at):
        low, at = _member(pattern, at)
        if pattern.startswith("-", at) and not pattern.startswith("-]", at):
            high, at = _member(pattern, at + 1)
            if len(low + high) != 2 or high < low or not high.isascii():
                raise ValueError("a range runs from one ASCII character to a later one")
            low = "".join(map(chr, range(ord(low), ord(high) + 1)))
        characters += low
    forms = {form for character in characters for form in _forms(character, fold=fold)}
    if negated:
        return byte_class(set(b"".join(forms)), negated=True), at + 1
    narrow = byte_class({form[0] for form in forms if len(form) == 1})
    wide = [spelled(form) for form in sorted(forms) if len(form) > 1]
    return f"(?:{'|'.join([narrow, *wide])})", at + 1


def _member(pattern: str, at: int) -> tuple[str, int]:
    member = _MEMBER.match(pattern, at)
    if not member or member["open"]:
        raise ValueError("a [ is never closed")
    characters = member["one"] or member["named"] or _CLASSES.get(member["class"])
    if characters is None or len(member["named"] or "") > 1:
        raise ValueError(f"there is no {member[0]}")
    return characters, member.end()


def _forms(character: str, *, fold: bool) -> list[bytes]:
    cases = {character, character.lower(), character.upper()} if fold else {character}
    return sorted(case.encode("utf-8", "surrogateescape") for case in cases if len(case) == 1)


_WORD = frozenset(f"{string.ascii_letters}{string.digits}_".encode())
_SPACE = frozenset(string.whitespace.encode())
NOT_WORD = byte_class(_WORD, negated=True)
_ESCAPES = {
    "w": byte_class(_WORD),
    "W": NOT_WORD,
    "s": byte_class(_SPACE),
    "S": byte_class(_SPACE, negated=True),
    "b": r"\b",
    "B": r"\B",
    "`": "^",
    "'": "$",
}
_WORD_EDGES = {"<": r"\b(?=\w)", ">": r"\b(?<=\w)"}
_INTERVAL = re.compile(r"(\d{0,9})(,?)(\d{0,9})", re.ASCII)
_REPEATS = {"*": (0, "*"), "+": (1, "+"), "?": (0, "?")}
_MOST_REPEATS = 1000
_MOST_DEPTH = 50
_MOST_CHARACTERS = 100_000

Needles = tuple[bytes, ...]


class TranslatedPattern(NamedTuple):
    """A pattern of grep's, as regular expressions and as the text that a match must hold."""

    regex: str  # For RE2. It matches at least what the pattern does, and never a newline.
    exact: str  # For `re`. It differs only where RE2 cannot say the same: \1, \< and \>.
    needs: tuple[Needles, ...] = ()  # A match holds one of each. In lower case if case is ignored.
    text: bytes | None = None  # What it matches, if it is nothing but text.


def translate(query: Query) -> TranslatedPattern:
    if len(query.pattern) > _MOST_CHARACTERS:
        raise UsageError(f"The pattern is longer than {_MOST_CHARACTERS:,} characters. Search in parts.")
    patterns = query.pattern.split("\n")
    return _either([_Parser(pattern, number, query).parse() for number, pattern in enumerate(patterns)])


def _same(regex: str) -> TranslatedPattern:
    return TranslatedPattern(regex, regex)


def _either(branches: list[TranslatedPattern]) -> TranslatedPattern:
    if len(branches) == 1:
        return branches[0]
    needs: tuple[Needles, ...] = ()
    if all(branch.needs for branch in branches):
        best = (max(branch.needs, key=lambda needles: min(map(len, needles))) for branch in branches)
        needs = (tuple(dict.fromkeys(needle for needles in best for needle in needles)),)
    regex, exact = ("|".join(forms) for forms in zip(*(branch[:2] for branch in branches), strict=True))
    return TranslatedPattern(f"(?:{regex})", f"(?:{exact})", needs)


def _in_turn(parts: list[TranslatedPattern]) -> TranslatedPattern:
    needs = [needles for part in parts if part.text is None for needles in part.needs]
    texts: list[list[bytes]] = [[]]
    for part in parts:
        if part.text is None:
            texts.append([])
        else:
            texts[-1].append(part.text)
    needs += [(b"".join(text),) for text in texts if any(text)]
    regex, exact = "".join(part.regex for part in parts), "".join(part.exact for part in parts)
    return TranslatedPattern(regex, exact, tuple(needs), b"".join(texts[0]) if len(texts) == 1 else None)


class _Parser:
    def __init__(self, pattern: str, number: int, query: Query) -> None:
        self._pattern = pattern
        self._at = 0
        self._query = query
        self._extended = query.syntax == "extended"
        self._mark = "" if self._extended else "\\"  # What makes an operator of ( ) | { } + and ?.
        self._group_prefix = f"p{number}_"
        self._opened = 0
        self._closed: set[int] = set()

    def parse(self) -> TranslatedPattern:
        try:
            if self._query.syntax == "fixed":
                return _in_turn([self._literal(character) for character in self._pattern])
            return self._alternatives(0)
        except ValueError as error:
            raise UsageError(
                f"The pattern {self._pattern[:200]!r} is not valid: {error}. For plain text, add -F."
            ) from None

    def _sees(self, operator: str) -> bool:
        return self._pattern.startswith(self._mark + operator, self._at)

    def _takes(self, operator: str) -> bool:
        if found := self._sees(operator):
            self._at += len(self._mark) + 1
        return found

    def _alternatives(self, depth: int) -> TranslatedPattern:
        if depth > _MOST_DEPTH:
            raise ValueError(f"its groups nest deeper than {_MOST_DEPTH}")
        branches = [self._branch(depth)]
        while self._takes("|"):
            branches.append(self._branch(depth))
        return _either(branches)

    def _branch(self, depth: int) -> TranslatedPattern:
        parts: list[TranslatedPattern] = []
        stacked = 0
        while self._at < len(self._pattern) and not self._sees("|") and not (depth and self._sees(")")):
            # With nothing before it, a repeat is text in a basic pattern, and void in an extended one.
            leading = not parts or (len(parts) == 1 and parts[0].regex == "^")
            repeat = None if leading and not self._extended else self._repeat()
            stacked = stacked + 1 if repeat else 0
            if stacked > _MOST_DEPTH:
                raise ValueError(f"it has more than {_MOST_DEPTH} repeats in a row")
            if repeat is None:
                parts.append(self._atom(depth, first=not parts))
            elif parts:
                (least, suffix), last = repeat, parts.pop()
                needs = _in_turn([last]).needs if least else ()
                parts.append(
                    TranslatedPattern(f"(?:{last.regex}){suffix}", f"(?:{last.exact}){suffix}", needs)
                )
        return _in_turn(parts)

    def _repeat(self) -> tuple[int, str] | None:
        """The least number of times, and how RE2 writes it."""
        if self._pattern[self._at] == "*":
            self._at += 1
            return _REPEATS["*"]
        for operator in "+?":
            if self._takes(operator):
                return _REPEATS[operator]
        if not self._sees("{"):
            return None
        start = self._at + len(self._mark) + 1
        end = self._pattern.find(self._mark + "}", start)
        bounds = _INTERVAL.fullmatch(self._pattern, start, end) if end >= 0 else None
        if not bounds and self._extended:
            return None
        if not bounds or not bounds[0] or (bounds[3] and int(bounds[3]) < int(bounds[1] or 0)):
            raise ValueError("a repeat is written {N}, {N,} or {N,M}")
        least, most = int(bounds[1] or 0), int(bounds[3]) if bounds[3] else ""
        if max(least, int(most or 0)) > _MOST_REPEATS:
            raise ValueError(f"a repeat counts to at most {_MOST_REPEATS}")
        self._at = end + len(self._mark) + 1
        return least, f"{{{least}{bounds[2]}{most}}}"

    def _atom(self, depth: int, *, first: bool) -> TranslatedPattern:
        if self._takes("("):
            return self._group(depth)
        if not self._extended and self._sees(")"):
            raise ValueError(r"a \) closes nothing")
        character = self._pattern[self._at]
        self._at += 1
        if character == "\\":
            return self._escape()
        if character == "[":
            regex, self._at = bracket(self._pattern, self._at, fold=self._query.ignore_case)
            return _same(regex)
        last = self._at == len(self._pattern) or self._sees("|") or self._sees(")")
        anchors = {"^": first, "$": last}
        if character == "." or (character in anchors and (self._extended or anchors[character])):
            return _same(character)
        return self._literal(character)

    def _group(self, depth: int) -> TranslatedPattern:
        if self._extended and self._sees("?"):
            raise ValueError("grep has no (?...). Use plain groups, and -i to ignore case")
        self._opened += 1
        number = self._opened
        inner = self._alternatives(depth + 1)
        if not self._takes(")"):
            raise ValueError(f"a {self._mark}( is never closed")
        self._closed.add(number)
        name = f"{self._group_prefix}{number}"
        return inner._replace(regex=f"(?:{inner.regex})", exact=f"(?P<{name}>{inner.exact})")

    def _escape(self) -> TranslatedPattern:
        if self._at == len(self._pattern):
            raise ValueError("it ends in a backslash")
        character = self._pattern[self._at]
        self._at += 1
        if character in _ESCAPES:
            return _same(_ESCAPES[character])
        if character in _WORD_EDGES:
            return TranslatedPattern(r"\b", _WORD_EDGES[character])
        if character in "123456789":
            if int(character) not in self._closed:
                raise ValueError(f"there is no group for \\{character}")
            return TranslatedPattern(".*", f"(?P={self._group_prefix}{character})")
        if character in "dD":
            # GNU grep would look for the letter, which nobody means.
            raise ValueError(r"grep has no \d. Write [0-9]")
        return self._literal(character)

    def _literal(self, character: str) -> TranslatedPattern:
        regex, text = literal(character, fold=self._query.ignore_case)
        return TranslatedPattern(regex, regex, text=text)


def needs_backtracking(translation: TranslatedPattern) -> bool:
    return any(form in translation.exact for form in ("(?P=", *_WORD_EDGES.values()))
