"""The vocabulary of rules: a cause, and the signs of it in text."""

from __future__ import annotations

import re
from collections import defaultdict
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from enum import IntEnum
from functools import cached_property

from raykeeper.diagnose.model import Certainty, Quote
from raykeeper.diagnose.passage import Passage

_MOST_TRIED = 1000


class Depth(IntEnum):
    """How near the root a sign is. Of several in one text, the lowest explains the rest."""

    OUTSIDE = 10  # The kernel, the scheduler or the cloud acted.
    RESOURCE = 20  # Something ran out, or is set wrongly.
    LIBRARY = 30
    CRASH = 40
    EXCEPTION = 50
    PROCESS = 55  # One of Ray's daemons ended.
    WARNING = 60  # Seen in healthy runs too, but a better lead than a mere symptom.
    SYMPTOM = 70
    HINT = 80


@dataclass(frozen=True)
class Hit:
    position: int
    quotes: tuple[Quote, ...]
    values: Mapping[str, str] = field(default_factory=dict)


@dataclass(frozen=True)
class Sign:
    """`finds` is a function of a passage, or a regular expression.

    Write the expression in lower case, with spaces as in the message: both sides lose all white space
    before they are compared. A leading ^ means the start of a line. Bound every repeat, so that no line can
    make it slow. Named groups fill in `says`.
    """

    finds: str | Callable[[Passage], Hit | None]
    certainty: Certainty = "likely"
    says: str = ""
    depth: int | None = None
    beats: tuple[str, ...] = ()  # Causes that this explains, although they are usually nearer the root.

    @cached_property
    def pattern(self) -> re.Pattern[str]:
        return re.compile(str(self.finds).removeprefix("^").replace(" ", ""))

    def search(self, passage: Passage) -> Hit | None:
        if not isinstance(self.finds, str):
            return self.finds(passage)
        for match, _ in zip(self.pattern.finditer(passage.flat), range(_MOST_TRIED), strict=False):
            if not self.finds.startswith("^") or match.start() in passage.line_starts:
                spans = {name: match.span(name) for name, value in match.groupdict().items() if value}
                values = {name: passage.squashed[start:end] for name, (start, end) in spans.items()}
                return Hit(match.start(), (passage.quote_at(match.start()),), values)
        return None


@dataclass(frozen=True)
class Cause:
    """`signs` come strongest first. `to_settle` is shown whenever a finding is less than certain."""

    id: str
    means: str
    fix: str
    depth: int
    signs: Sequence[Sign]
    to_settle: str | None = None


@dataclass(frozen=True)
class Match:
    cause: Cause
    sign: Sign
    hit: Hit

    @property
    def depth(self) -> int:
        return self.sign.depth or self.cause.depth

    @property
    def summary(self) -> str:
        return self.sign.says.format_map(defaultdict(str, self.hit.values)) or self.cause.means


def look_for(pattern: str, passage: Passage) -> Hit | None:
    return Sign(pattern).search(passage)
