"""Removes secrets from text, streams and decoded JSON, and counts what it removed."""

from __future__ import annotations

import codecs
import functools
import json
import re
import threading
from collections import Counter
from collections.abc import Iterable, Iterator, Mapping, Sequence
from typing import Any
from urllib.parse import quote

from raykeeper.errors import RaykeeperError
from raykeeper.redact.names import MASK
from raykeeper.redact.scanner import find, is_worth_learning, secrets_in
from raykeeper.redact.spans import SecretSpan, hidden, merged, occurrences
from raykeeper.redact.structures import StructureRedactor

WINDOW = 1 << 20
OVERLAP = 32 << 10  # How far a secret may lie from what gives it away.
MOST_LEARNED, MOST_LEARNED_FROM_TEXT = 2048, 32
_SHORT = 512
_REST_OF_VALUE = re.compile(r"""[^\s"'\\]*""")


class Redactor:
    """Removes secrets, and counts them.

    Threads may share one. Give it structures before logs: it then knows their secrets without a name.
    """

    def __init__(self, patterns: Sequence[str] = ()) -> None:
        self._patterns = [_compiled(pattern) for pattern in patterns]
        self._lock = threading.Lock()
        self._counts: Counter[str] = Counter()
        self._learned: frozenset[str] = frozenset()  # Replaced whole, so that reading needs no lock.
        self._learned_from_text = 0
        # The pods of a cluster repeat the same few hundred strings.
        self._find_in_short = functools.lru_cache(maxsize=8192)(find)

    @property
    def counts(self) -> Mapping[str, int]:
        """How many values each rule has removed."""
        with self._lock:
            return dict(sorted(self._counts.items()))

    @property
    def learned(self) -> frozenset[str]:
        """Each spelling that is now removed wherever it stands."""
        return self._learned

    def learn_environment(self, environment: Mapping[str, str]) -> None:
        self._learn(secrets_in(environment))

    def repeats(self, text: str, secrets: Iterable[str]) -> str:
        """Remove only these, from text that was redacted before they were known."""
        spans = merged(list(_repeats(text, secrets)))
        self._add(Counter(span.rule for span in spans))
        return hidden(text, spans, 0, len(text)) if spans else text

    def text(self, text: str) -> str:
        tally: Counter[str] = Counter()
        result = self._text(text, tally)
        self._add(tally)
        return result

    def stream(self, chunks: Iterable[bytes]) -> Iterator[bytes]:
        """Lines are neither added nor lost, and bytes that are no secret stay as they are."""
        text, done, unfinished = "", 0, False
        for more, is_last in _windows(chunks):
            text += more
            found = self._spans(text)
            if unfinished and (rest := _REST_OF_VALUE.match(text, done)):
                found = merged([*found, SecretSpan(done, rest.end(), "", "")])
            cut = len(text) if is_last else max(done, len(text) - OVERLAP)
            spans = [
                span if span.start >= done else SecretSpan(done, span.end, "", "")
                for span in found
                if span.end > done and span.start < cut
            ]
            cut = max(cut, spans[-1].end) if spans else cut
            unfinished = cut == len(text)
            self._add(Counter(span.rule for span in spans))
            if result := hidden(text, spans, done, cut):
                yield result.encode("utf-8", "surrogateescape")
            keep = max(0, cut - OVERLAP)
            keep = text.rfind("\n", max(0, keep - OVERLAP), keep) + 1 or keep
            text, done = text[keep:], cut - keep

    def structure(self, value: Any) -> Any:
        """A copy of decoded JSON.

        A secret may stand bare before the place that names it, so a pass that learns one is repeated.
        """
        tally: Counter[str] = Counter()

        def hide(rule: str, name: str, value: str) -> str:
            tally[rule] += 1
            self._learn(
                value for value in [value, value.rpartition(" ")[2]] if is_worth_learning(name, value)
            )
            self._learn(find(value).secrets if len(value) > _SHORT else self._find_in_short(value).secrets)
            return MASK

        walk, known = StructureRedactor(lambda text: self._text(text, tally), hide), self._learned
        result = walk.value(value)
        if self._learned is not known:
            tally.clear()
            result = walk.value(value)
        self._add(tally)
        return result

    def _text(self, text: str, tally: Counter[str]) -> str:
        spans = self._spans(text)
        if not spans:
            return text
        tally.update(span.rule for span in spans)
        return hidden(text, spans, 0, len(text))

    def _spans(self, text: str) -> list[SecretSpan]:
        found, secrets = find(text) if len(text) > _SHORT else self._find_in_short(text)
        for secret in secrets:
            # A log can name any number of secrets, and each one learned is another search of every log.
            if self._learned_from_text < MOST_LEARNED_FROM_TEXT and secret not in self._learned:
                self._learned_from_text += 1
                self._learn([secret])
        spans = [*found, *_repeats(text, self._learned)]
        for pattern in self._patterns:
            group = "secret" if "secret" in pattern.groupindex else 0
            spans += (SecretSpan(*match.span(group), "your pattern") for match in pattern.finditer(text))
        return merged(spans)

    def _learn(self, secrets: Iterable[str]) -> None:
        for secret in secrets:
            with self._lock:
                if secret not in self._learned and len(self._learned) < MOST_LEARNED:
                    escaped = json.dumps(secret)[1:-1]
                    self._learned |= {secret, escaped, quote(secret, safe="", errors="replace")}

    def _add(self, tally: Counter[str]) -> None:
        with self._lock:
            self._counts.update({rule: count for rule, count in tally.items() if rule})


def _repeats(text: str, secrets: Iterable[str]) -> Iterator[SecretSpan]:
    for secret in secrets:
        if secret in text:
            for at in occurrences(text, secret):
                if _stands_alone(text, at, secret):
                    yield SecretSpan(at, at + len(secret), "repeated secret")


def _stands_alone(text: str, at: int, secret: str) -> bool:
    """A short secret may be a part of an id by chance."""
    if len(secret) >= 12 and not secret.isdigit():
        return True
    before, after = text[max(0, at - 2) : at], text[at + len(secret) : at + len(secret) + 1]
    return not after.isalnum() and (not before[-1:].isalnum() or before in ("\\n", "\\t"))


def _windows(chunks: Iterable[bytes]) -> Iterator[tuple[str, bool]]:
    """Text in pieces of one size, however it arrives, each with whether it is the last."""
    decoder = codecs.getincrementaldecoder("utf-8")("surrogateescape")
    pending = bytearray()
    for chunk in chunks:
        pending += chunk
        while len(pending) >= WINDOW:
            yield decoder.decode(bytes(pending[:WINDOW])), False
            del pending[:WINDOW]
    yield decoder.decode(bytes(pending), final=True), True


def _compiled(pattern: str) -> re.Pattern[str]:
    try:
        compiled = re.compile(pattern, re.MULTILINE)
    except (re.error, OverflowError, RecursionError) as error:
        raise RaykeeperError(
            f"The pattern {pattern!r} is not a regular expression: {error}. "
            "Use Python's syntax, with a backslash before punctuation that stands for itself."
        ) from None
    if compiled.search(""):
        raise RaykeeperError(
            f"The pattern {pattern!r} matches empty text. Make it match the secret, as with + for *."
        )
    return compiled
