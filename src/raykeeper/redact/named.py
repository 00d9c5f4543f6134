"""Finds secrets by the name before them: flags, assignments, headers, JSON, reprs, YAML, protobuf text."""

from __future__ import annotations

import re
from collections.abc import Iterator

from raykeeper.redact.names import (
    MASK,
    STEMS,
    Secrecy,
    holds_secret,
    is_harmless_variable,
    looks_random,
    secrecy,
)
from raykeeper.redact.spans import ESCAPE, OPENING_QUOTE, Span, closing_quote

_Q = r"""\\{0,15}["']"""
_GAP = r"(?:\s|\\{1,4}n){0,80}"
_NAME_BACKWARDS = re.compile(r"(?:(?![nrt]\\)[A-Za-z0-9_.-]){0,80}")
_AFTER_STEM = re.compile(
    rf"""(?P<rest>[A-Za-z0-9_.-]{{0,48}})(?![A-Za-z0-9_.-])(?P<quote>{_Q})?(?:
        (?P<pair>,?{_GAP}(?:{_Q})?[Vv]alue(?:{_Q})?[ ]?[:=][ ]?)
      | \]?(?P<equals>=>[ ]?|=(?!=)|[ \t]{{1,40}}:?=>?(?!=)[ \t]{{0,40}})
      | [ ]?(?P<colon>:(?!:)[ \t]{{0,40}})
      | (?P<comma>,{_GAP}(?=b?{_Q}))
      | (?P<tag>>(?=[^<>\n]{{1,1024}}</))
      | (?P<space>[ \t]{{1,8}}(?:\\\n[ \t]{{0,40}}|is:?[ ])?|\n[ ]{{0,40}}-[ ])
    )""",
    re.VERBOSE,
)
_BARE = re.compile(rf"""(?:[^\s"'\\,;&]+|{ESCAPE}|[,;&](?![\s"'\\]|$|[\w.-]{{1,40}}[=:]))*""")
_REST_OF_LINE = re.compile(rf"""(?:[^\r\n"'\\]+|{ESCAPE}|(?<=\w)'(?=\w))*""")
_HEADER_VALUE = re.compile(rf"""(?:[^\r\n"'\\]+|(?<==)"[\w./+=:%-]{{1,1024}}"|{ESCAPE})*""")
_SCHEME = re.compile(r"(?:bearer|basic|token|negotiate|apikey) +", re.IGNORECASE)
_NUMBER = re.compile(r"-?\d[\d.eE+-]*(?=[\s,}\]]|$)")
_STRING_ENDS_HERE = re.compile(r"""[,:] ?\\*["']|[}\])]+(?:[,\s]|$)|,?[ \t]*(?:\r?\n|$)""")
_CODE = re.compile(
    r"(?:self|cls|args|os|config|settings|\w*params)\.[A-Za-z_.]+|[A-Za-z_.]{2,}[(\[]\S*|str|bytes"
)
_PLAIN_WORD = re.compile(r"[(\[]?[A-Za-z][a-z]{0,14}[.:!?)\]]{0,3}")
_STATUS = re.compile(
    r"(?:expired|invalid|missing|required|incorrect|denied|failed|unknown|empty|enabled|disabled|unset|token)\.?",
    re.IGNORECASE,
)
_BLOCK_MARK = re.compile(r"[|>][+-]?\d?[ \t]*(?=\r?\n)")
_INDENTED = re.compile(r"\r?\n(?:[ \t]*\r?\n)*([ \t]*)([^\r\n]*)")
_ENVIRONMENT = re.compile(rf"(?:_?vars(?:{_Q})? ?[:=] ?|iron\()")
_ENTRY = re.compile(rf"{_GAP}[{{,]{_GAP}(?:{_Q})?([\w.-]{{1,200}})(?:{_Q})? ?: ?")
_YAML_ENTRY = re.compile(r"""["']?([\w.-]{1,200})["']?: +""")
_FLOW_VALUE = re.compile(r"""[^\s,{}\[\]"'\\]*""")


def named_secrets(text: str, lower: str) -> Iterator[Span]:
    for stem in STEMS:
        at = lower.find(stem)
        while at >= 0:
            resume = at + len(stem)
            if after := _AFTER_STEM.match(text, resume):
                before = _NAME_BACKWARDS.match(text[max(0, at - 81) : at][::-1])
                start = at - (before.end() if before else 0)
                resume = after.end("rest")
                if secrecy(text[start:resume]) is not Secrecy.NONE:
                    spans, resume = _value(text, start, after)
                    yield from spans
            at = lower.find(stem, resume)


def _value(text: str, start: int, after: re.Match[str]) -> tuple[list[Span], int]:
    """What to hide after a secret's name, and where to search on. Nothing long is read twice."""
    name, at, how = text[start : after.end("rest")], after.end(), after.lastgroup
    kind, is_flag = secrecy(name), name.startswith("-")
    rule = "header" if kind is Secrecy.HEADER else "named value"
    if how == "comma" and not (after["quote"] and (is_flag or "(" in text[max(0, start - 4) : start])):
        return [], at
    if how == "tag":
        end = text.index("<", at)
        return [Span(at, end, rule)] * holds_secret(name, text[at:end]), end
    if how in ("colon", "pair") and (block := _BLOCK_MARK.match(text, at)):
        lines = list(_lines_under(text, start if how == "colon" else after.end() - 7, block.end()))
        if not lines or kind is Secrecy.MAYBE:
            return [], at
        return [Span(lines[0].start(2), lines[-1].end(), rule)], lines[-1].end()
    in_prose = how == "space" and not is_flag
    if opening := OPENING_QUOTE.match(text, at):
        if not after["quote"] and _STRING_ENDS_HERE.match(text, opening.end()):
            return [], at
        at, end = opening.end(), closing_quote(text, opening)
        if in_prose and (after["quote"] or not _has_letter_and_digit(text[at:end]) or kind is Secrecy.MAYBE):
            return [], min(end, at + 1) if end - at < 256 else end
        if holds_secret(name, text[at:end]) and not (is_flag and text.startswith("--", at)):
            return [Span(at, end, rule)], end
        return [], at if end - at < 256 else end
    if after["quote"] and how in ("colon", "pair") and text[at - 8 : at].rstrip(" :")[-1:] in ("'", '"'):
        # In JSON, a bare value is a number, a constant or a container.
        if (number := _NUMBER.match(text, at)) and kind is Secrecy.PASSWORD:
            return [Span(at, number.end(), rule, f"{after['quote']}{MASK}{after['quote']}")], number.end()
        return [], at
    if kind is Secrecy.HEADER and not in_prose:
        return _header(text, name, at)
    if scheme := _SCHEME.match(text, at):
        at = scheme.end()
    end = _end_of(_BARE, text, at)
    value = text[at:end]
    if value[-1:] in (")", "]", "}") and not value.startswith(("$", "{", "[")):
        value = value.rstrip(")]}")
    resume = at if end - at < 256 else end
    if not holds_secret(name, value) or value.startswith(("{", MASK[:-1])) or _is_code(name, value):
        return [], resume
    if (is_flag and how == "space" and value.startswith("-")) or (how == "colon" and value[0] == "["):
        return [], resume
    if in_prose and not _is_told(name, value):
        return [], resume
    if how in ("colon", "pair") or (how == "equals" and " " in after["equals"]):
        if _STATUS.fullmatch(value) or (after["colon"] == ":" and not _has_letter_and_digit(value)):
            return [], resume
        if how == "pair" or (kind is Secrecy.PASSWORD and _starts_line(text, start)):
            end = _end_of(_REST_OF_LINE, text, at)
            return [Span(at, at + len(text[at:end].rstrip()), rule)], end
        if _PLAIN_WORD.fullmatch(value) and re.match(r" [A-Za-z'\"]+(?![\w=:])", text[end : end + 24]):
            return [], resume
    return [Span(at, at + len(value), rule)], end


def _header(text: str, name: str, at: int) -> tuple[list[Span], int]:
    scheme = _SCHEME.match(text, at)
    at = scheme.end() if scheme else at
    end = _end_of(_BARE if scheme else _HEADER_VALUE, text, at)
    value = text[at:end].rstrip()
    is_prose = all(_PLAIN_WORD.fullmatch(word.rstrip(",")) for word in value.split()[:3])
    if (is_prose and not scheme) or value.startswith(("{", "<")) or not holds_secret(name, value):
        return [], at if end - at < 256 else end
    return [Span(at, at + len(value), "header")], end


def environments(text: str, lower: str) -> Iterator[tuple[str, Span]]:
    """Every value of a runtime environment's `env_vars` or of `os.environ`, with its name."""
    at = lower.find("env")
    while at >= 0:
        resume = at + 3
        if found := _ENVIRONMENT.match(lower, resume):
            resume = found.end()
            while entry := _ENTRY.match(text, resume):
                if opening := OPENING_QUOTE.match(text, entry.end()):
                    span = Span(opening.end(), closing_quote(text, opening), "environment value")
                    resume = span.end + len(opening[1]) + 1
                else:
                    resume = _end_of(_FLOW_VALUE, text, entry.end())
                    if re.search("[\"']", entry[0]):  # A number or a constant in JSON.
                        continue
                    span = Span(entry.end(), resume, "environment value")
                if not is_harmless_variable(entry[1], text[span.start : span.end]):
                    yield entry[1], span
            name = ""
            for line in _lines_under(text, at, resume) if resume == found.end() else ():
                resume, start = line.end(), line.start(2)
                if entry := _YAML_ENTRY.match(text, start):
                    name, start = entry[1], entry.end()
                value = text[start:resume].rstrip().strip("\"'")
                if name and not _BLOCK_MARK.match(text, start) and not is_harmless_variable(name, value):
                    start = text.index(value, start)
                    yield name, Span(start, start + len(value), "environment value")
        at = lower.find("env", resume)


def _lines_under(text: str, key: int, at: int) -> Iterator[re.Match[str]]:
    """The following lines that are indented more than the YAML key."""
    before = text[max(0, key - 200) : key].rpartition("\n")[2]
    indent = len(before) - len(before.lstrip(" \t-"))
    while (line := _INDENTED.match(text, at)) and len(line[1]) > indent:
        yield line
        at = line.end()


def _end_of(pattern: re.Pattern[str], text: str, at: int) -> int:
    found = pattern.match(text, at)
    return found.end() if found else at


def _starts_line(text: str, at: int) -> bool:
    return not text[max(0, at - 80) : at].rpartition("\n")[2].strip(" \t-")


def _has_letter_and_digit(value: str) -> bool:
    return bool(re.search(r"\d", value) and re.search("[A-Za-z]", value))


def _is_code(name: str, value: str) -> bool:
    """Tracebacks quote source: `password=self.password`."""
    word = name.rpartition(".")[2]
    return bool(value == word or value.endswith(f".{word}") or _CODE.fullmatch(value[:200]))


def _is_told(name: str, value: str) -> bool:
    """With only a space after the name, as in `the password is ...`, the value has to look the part."""
    if secrecy(name) is Secrecy.MAYBE or "=" in value.rstrip("=") or value.startswith(("/", "(", "[")):
        return False
    is_password = "pass" in name.lower() and name.lower() != "pass"
    return looks_random(value) or (is_password and len(value) >= 6 and _has_letter_and_digit(value))
