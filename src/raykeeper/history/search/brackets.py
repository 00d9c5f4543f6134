"""Characters and bracket expressions, as regexes over bytes. Bad ones raise `ValueError`. No I/O."""

from __future__ import annotations

import re
import string
from collections.abc import Set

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
