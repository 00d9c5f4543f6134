"""Runs every built-in rule over a text, as it is written and as it reads once its escapes are undone."""

from __future__ import annotations

import bisect
import re
from collections.abc import Iterator, Mapping
from typing import NamedTuple

from raykeeper.redact.named import environments, named_secrets
from raykeeper.redact.names import MASK, Secrecy, holds_secret, looks_random, secrecy
from raykeeper.redact.shapes import private_keys, shaped_secrets
from raykeeper.redact.spans import SecretSpan

# Most strings in a record are ids, numbers and states.
_INNOCENT = re.compile(r"[0-9a-f.]*|\w{1,19}")
_COMMON = re.compile(r"[A-Za-z][a-z]{0,11}|[\d.]{0,9}|/.*|[A-Z_]+")
# Domino's ids, which are also in its pods' names, and names of pods and hosts.
_NAMES_SOMETHING = re.compile(r"[0-9a-f]{24}|[a-z]{3,}(?:[.-][a-z0-9]{1,24})+(?::\d+)?")
_NAME_OF_AN_IDENTITY = re.compile(r"(?:^|_)(?:ID|UID|NAME|HOST|IMAGE|VERSION|COMMIT|SHA)$")
_COLOUR = r"\[[\d;]{0,24}m"
_ESCAPED = re.compile(
    rf"\x1b{_COLOUR}|\\\\{{0,7}}(?:[nt/]|(?:u001b|x1b){_COLOUR}|u00[23][0-9a-fA-F])|%(?:2[267Ff]|3[AaDdFf]|40)"
    r"|&(?:quot|#34|#39|#x27);"
)
_UNTIL_A_QUOTE = re.compile(r'(?:[^"\\]+|\\{1,8}[^"\\])*')


class FoundSecrets(NamedTuple):
    """The secrets in one text."""

    spans: tuple[SecretSpan, ...] = ()  # In any order, and they may overlap.
    secrets: tuple[str, ...] = ()  # The values that are worth looking for elsewhere.


def find(text: str) -> FoundSecrets:
    if _INNOCENT.fullmatch(text):
        return FoundSecrets()
    found = _as_written(text)
    plain, escapes = _ESCAPED.subn(lambda escape: _meaning(escape[0]), text)
    if not escapes or not (more := _as_written(plain)).spans:
        return found
    return FoundSecrets((*found.spans, *_moved_back(more.spans, text)), found.secrets + more.secrets)


def is_worth_learning(name: str, value: str) -> bool:
    """Hiding every `postgres` or `production` would ruin the logs."""
    if not name or not 6 <= len(value) <= 4096 or MASK in value or _COMMON.fullmatch(value):
        return False
    if secrecy(name) not in (Secrecy.NONE, Secrecy.MAYBE):
        return True
    is_an_identity = _NAME_OF_AN_IDENTITY.search(name.upper()) or _NAMES_SOMETHING.fullmatch(value)
    return not is_an_identity and looks_random(value)


def secrets_in(environment: Mapping[str, str]) -> Iterator[str]:
    """The values of variables with a secret's name, and secrets within the others, as in a proxy's URL."""
    for name, value in environment.items():
        if holds_secret(name, value.strip()) and is_worth_learning(name, value.strip()):
            yield value.strip()
        yield from find(value).secrets


def _as_written(text: str) -> FoundSecrets:
    # str.lower can change the length of text that is not ASCII.
    lower = text.encode("utf-8", "surrogatepass").lower().decode("utf-8", "surrogatepass")
    spans = [*shaped_secrets(text, lower), *private_keys(text), *named_secrets(text, lower)]
    named = [
        ("password", span) for span in spans if span.rule in ("named value", "password in URL", "header")
    ]
    variables = list(environments(text, lower))
    values = ((name, text[span.start : span.end]) for name, span in named + variables)
    secrets = dict.fromkeys(
        value for name, value in values if is_worth_learning(name, value) and re.search(r"\d", value)
    )
    return FoundSecrets((*spans, *(span for _, span in variables)), tuple(secrets))


def _meaning(escape: str) -> str:
    if escape[-1] == "m":
        return ""
    if escape[0] == "&":
        return '"' if escape in ("&quot;", "&#34;") else "'"
    if escape[0] == "%" or "u" in escape:
        return chr(int(escape[-2:], 16))
    return {"n": "\n", "t": "\t", "/": "/"}[escape[-1]]


def _moved_back(spans: tuple[SecretSpan, ...], text: str) -> Iterator[SecretSpan]:
    """From places in the plain text to those in the written one."""
    plain_ends, shifts = [0], [0]  # From each of these places on, the written text is that much further.
    for escape in _ESCAPED.finditer(text):
        shifts.append(shifts[-1] + len(escape[0]) - len(_meaning(escape[0])))
        plain_ends.append(escape.end() - shifts[-1])

    def written(at: int) -> int:
        return at + shifts[bisect.bisect_right(plain_ends, at) - 1]

    for span in spans:
        start, last = written(span.start), written(span.end - 1)
        final = _ESCAPED.match(text, last)
        # A line of the plain text may run on past the end of the JSON string that holds it.
        inside = _UNTIL_A_QUOTE.match(text, start, final.end() if final else last + 1)
        if inside and span.end > span.start:
            yield span._replace(start=start, end=inside.end())
