"""Finds secrets by the name before them: flags, assignments, headers, JSON, reprs, YAML, protobuf text.

In an environment, any value may be a secret, whatever its name.
"""

from __future__ import annotations

import re
from collections.abc import Iterator

from raykeeper.redact.names import (
    INNOCENT_KEYS,
    MASK,
    STEMS,
    Secrecy,
    holds_secret,
    is_harmless_variable,
    looks_random,
    secrecy,
)
from raykeeper.redact.spans import (
    BLOCK_MARK,
    ESCAPE,
    GAP,
    OPENING_QUOTE,
    QUOTE,
    SecretSpan,
    closing_quote,
    end_of,
    lines_under,
    occurrences,
)

_NAME_BACKWARDS = re.compile(r"(?:(?![nrt]\\)[A-Za-z0-9_.-]){0,80}")
_ANNOTATION = r":[ ](?:Optional\[)?(?:str|bytes|SecretStr)\]?(?:[ ]\|[ ]None)?"
_AFTER_STEM = re.compile(
    rf"""(?P<rest>[A-Za-z0-9_.-]{{0,48}})(?![A-Za-z0-9_.-])(?P<quote>{QUOTE})?(?:
        (?P<pair>(?:,|:[ ]?\{{)?{GAP}(?:{QUOTE})?[Vv]alue(?:{QUOTE})?[ ]?[:=][ ]?)
      | (?:\]|{_ANNOTATION})?(?P<equals>=>[ ]?|=(?!=)|[ \t]{{1,40}}:?=>?(?!=)[ \t]{{0,40}})
      | [ ]{{0,8}}(?P<colon>:(?!:)[ \t]{{0,40}}(?:\r?\n[ \t]{{1,40}}(?=[^\s:]{{6,256}}(?:\r?\n|$)))?)
      | (?P<comma>,{GAP}(?=b?{QUOTE}))
      | (?P<tag>(?:</name>{GAP}<value)?>(?=[^<>\n]{{1,1024}}</))
      | (?P<space>[ ]{{1,40}}[|│][ ]{{1,40}}
                |[ \t]{{1,8}}(?:\\\r?\n[ \t]{{0,40}}|is:?[ ])?|\r?\n[ ]{{0,40}}-[ ])
    )""",
    re.VERBOSE,
)
_BARE = re.compile(rf"""(?:[^\s"'\\,;&]+|{ESCAPE}|[,;&](?![\s"'\\]|$|[\w.-]{{1,40}}[=:]))*""")
_SHELL_WORD = re.compile(rf"""(?:[^\s"'\\]+|{ESCAPE}|\\{{1,8}} )*""")
_WRAPPER = re.compile(r"Secret\w{0,8}\(")
_NEXT_ITEM = re.compile(rf"{GAP}[\[(,]{GAP}")
_VALUE_THEN_NAME = re.compile(
    rf"""value{QUOTE}: ?{QUOTE}([^"'\\\n]{{1,4096}}){QUOTE},{GAP}"""
    rf"{QUOTE}(?:name|key){QUOTE}: ?{QUOTE}([\w.-]{{1,80}})"
)
_REST_OF_LINE = re.compile(rf"""(?:[^\r\n"'\\]+|{ESCAPE}|(?<=\w)'(?=\w))*""")
_HEADER_VALUE = re.compile(rf"""(?:[^\r\n"'\\]+|(?<==)"[\w./+=:%-]{{1,1024}}"|{ESCAPE})*""")
_SCHEME = re.compile(r"(?:bearer|basic|token|negotiate|apikey) +", re.IGNORECASE)
_NUMBER = re.compile(r"-?\d[\d.eE+-]*(?=[\s,}\]]|$)")
_STRING_ENDS_HERE = re.compile(r"""[,:] ?\\*["']|[}\])]+(?:[,\s]|$)|,?[ \t]*(?:\r?\n|$)""")
_CODE = re.compile(
    r"(?:self|cls|args|os|config|settings|\w*params)\.[A-Za-z_.]+|[A-Za-z_.]{2,}[(\[][A-Za-z_.,=()\[\]]*|str|bytes"
    r"|[A-Za-z.]+(?:Error|Exception)\b.*"
)
_PLAIN_WORD = re.compile(r"[(\[]?[A-Za-z][a-z]{0,14}[.:!?)\]]{0,3}")
_STATUS = re.compile(
    r"(?:expired|invalid|missing|required|incorrect|denied|failed|unknown|empty|enabled|disabled|unset|token)\.?",
    re.IGNORECASE,
)

_ENVIRONMENT = re.compile(rf"(?:_?vars(?:{QUOTE})? ?[:=] ?(?:dict(?=\())?|iron\()")
_ENTRY = re.compile(rf"{GAP}[{{(,]{GAP}(?:{QUOTE})?([\w.-]{{1,200}})(?:{QUOTE})? ?[:=] ?")
_YAML_ENTRY = re.compile(r"""["']?([\w.-]{1,200})["']?: +""")
_FLOW_VALUE = re.compile(r"""[^\s,{}()\[\]"'\\]*""")


def named_secrets(text: str, lower: str) -> Iterator[SecretSpan]:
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
    for at in occurrences(text, "value"):
        if (found := _VALUE_THEN_NAME.match(text, at)) and holds_secret(found[2], found[1]):
            yield SecretSpan(*found.span(1), "named value")


def _value(text: str, start: int, after: re.Match[str]) -> tuple[list[SecretSpan], int]:
    """What to hide after a secret's name, and where to search on. Nothing long is read twice."""
    name, at, how = text[start : after.end("rest")], after.end(), after.lastgroup
    kind, is_flag = secrecy(name), name.startswith("-")
    rule = "header" if kind is Secrecy.HEADER else "named value"
    if how == "comma" and not (after["quote"] and (is_flag or "(" in text[max(0, start - 6) : start])):
        return [], at
    if name == "key" and INNOCENT_KEYS.fullmatch(_word_before(text, start)):
        return [], at
    if how == "tag":
        end = text.index("<", at)
        return [SecretSpan(at, end, rule)] * holds_secret(name, text[at:end]), end
    if how in ("colon", "pair") and (block := BLOCK_MARK.match(text, at)):
        if kind is Secrecy.MAYBE:
            return [], at
        lines = list(lines_under(text, start if how == "colon" else after.end() - 7, block.end()))
        if not lines:
            return [], at
        return [SecretSpan(lines[0].start(2), lines[-1].end(), rule)], lines[-1].end()
    in_prose = how == "space" and not is_flag
    if (
        how in ("colon", "equals")
        and text.startswith(("[", "("), at)
        and (items := _items(text, name, at))[1] > at
    ):
        return items
    if opening := OPENING_QUOTE.match(text, end_of(_WRAPPER, text, at)):
        if not after["quote"] and _STRING_ENDS_HERE.match(text, opening.end()):
            return [], at
        at, end = opening.end(), closing_quote(text, opening)
        if in_prose and (after["quote"] or not _is_told(name, text[at:end])):
            return [], min(end, at + 1) if end - at < 256 else end
        if holds_secret(name, text[at:end]) and not (is_flag and text.startswith("--", at)):
            return [SecretSpan(at, end, rule)], end
        return [], at if end - at < 256 else end
    if after["quote"] and how in ("colon", "pair") and text[at - 8 : at].rstrip(" :")[-1:] in ("'", '"'):
        # In JSON, a bare value is a number, a constant or a container.
        if (number := _NUMBER.match(text, at)) and kind is Secrecy.PASSWORD:
            return [
                SecretSpan(at, number.end(), rule, f"{after['quote']}{MASK}{after['quote']}")
            ], number.end()
        return [], at
    if kind is Secrecy.HEADER and not in_prose:
        return _header(text, name, at)
    if scheme := _SCHEME.match(text, at):
        at = scheme.end()
    end = end_of(_SHELL_WORD if is_flag else _BARE, text, at)
    value = text[at:end].rstrip(",;")
    if value[-1:] in (")", "]", "}") and not value.startswith(("$", "{", "[")):
        value = value.rstrip(")]}")
    resume = at if end - at < 256 else end
    if not holds_secret(name, value) or value.startswith(MASK[:-1]) or _is_code(name, value):
        return [], resume
    is_next_flag = is_flag and how == "space" and value.startswith("-")
    opens_more = value[0] == "{" or (how == "colon" and value[0] == "[")
    is_a_verdict = name.lower() == "pass" and (how == "colon" or value.isdigit())
    if (is_next_flag or opens_more or is_a_verdict) and (value.startswith("--") or not looks_random(value)):
        return [], resume
    if in_prose and not _is_told(name, value):
        return [], resume
    if how in ("colon", "pair") or (how == "equals" and " " in after["equals"]):
        if _STATUS.fullmatch(value) or (after["colon"] == ":" and not _has_letter_and_digit(value)):
            return [], resume
        if how == "pair" or (kind is Secrecy.PASSWORD and _starts_line(text, start)):
            end = end_of(_REST_OF_LINE, text, at)
            return [SecretSpan(at, at + len(text[at:end].rstrip()), rule)], end
        goes_on = r" [A-Za-z'\"]+(?![\w=:])" if kind is Secrecy.PASSWORD else " [A-Za-z]"
        if _PLAIN_WORD.fullmatch(value) and re.match(goes_on, text[end : end + 24]):
            return [], resume
    return [SecretSpan(at, at + len(value), rule)], end


def _items(text: str, name: str, at: int) -> tuple[list[SecretSpan], int]:
    """The strings of a list or a tuple."""
    spans = []
    while (mark := _NEXT_ITEM.match(text, at)) and (opening := OPENING_QUOTE.match(text, mark.end())):
        end = closing_quote(text, opening)
        if holds_secret(name, text[opening.end() : end]):
            spans.append(SecretSpan(opening.end(), end, "named value"))
        at = end + len(opening[1]) + 1
    return spans, at


def _header(text: str, name: str, at: int) -> tuple[list[SecretSpan], int]:
    scheme = _SCHEME.match(text, at)
    at = scheme.end() if scheme else at
    end = end_of(_BARE if scheme else _HEADER_VALUE, text, at)
    value = text[at:end].rstrip()
    if name.startswith("-"):  # The next option is no part of it.
        value = "" if value.startswith(MASK) else re.split(r"(?:^| )--?[A-Za-z]", value)[0]
        end = at + len(value)
    is_prose = all(_PLAIN_WORD.fullmatch(word.rstrip(",")) for word in value.split()[:3])
    if (is_prose and not scheme) or value.startswith(("{", "<")) or not holds_secret(name, value):
        return [], at if end - at < 256 else end
    return [SecretSpan(at, at + len(value), "header")], end


def _word_before(text: str, at: int) -> str:
    words = re.findall("[a-z]+", text[max(0, at - 16) : at].lower())
    return words[-1] if words and text[at - 1] == " " else ""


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


def environments(text: str, lower: str) -> Iterator[tuple[str, SecretSpan]]:
    """Every value of a runtime environment's `env_vars` or of `os.environ`, with its name."""
    at = lower.find("env")
    while at >= 0:
        resume = at + 3
        if found := _ENVIRONMENT.match(lower, resume):
            resume = found.end()
            while entry := _ENTRY.match(text, resume):
                if opening := OPENING_QUOTE.match(text, entry.end()):
                    span = SecretSpan(opening.end(), closing_quote(text, opening), "environment value")
                    resume = span.end + len(opening[1]) + 1
                else:
                    resume = end_of(_FLOW_VALUE, text, entry.end())
                    if re.search("[\"']", entry[0]):  # A number or a constant in JSON.
                        continue
                    span = SecretSpan(entry.end(), resume, "environment value")
                if not is_harmless_variable(entry[1], text[span.start : span.end]):
                    yield entry[1], span
            name = ""
            for line in lines_under(text, at, resume) if resume == found.end() else ():
                resume, start = line.end(), line.start(2)
                if entry := _YAML_ENTRY.match(text, start):
                    name, start = entry[1], entry.end()
                value = text[start:resume].rstrip().strip("\"'")
                if name and not BLOCK_MARK.match(text, start) and not is_harmless_variable(name, value):
                    start = text.index(value, start)
                    yield name, SecretSpan(start, start + len(value), "environment value")
        at = lower.find("env", resume)
