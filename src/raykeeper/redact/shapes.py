"""Finds secrets by their own look: tokens with a known prefix, private keys, passwords in URLs."""

from __future__ import annotations

import re
from collections.abc import Iterator
from typing import NamedTuple

from raykeeper.redact.names import is_placeholder
from raykeeper.redact.spans import SecretSpan, occurrences

_RUN = "[A-Za-z0-9_-]"
_EDGE = re.compile(r"(?<![A-Za-z0-9])|(?<=\\[nrt])|(?<=%[0-9A-F]{2})|(?<=\dm)")
_KEY_START = re.compile(r"PRIVATE KEY(?: BLOCK)?-----")
_KEY_END = re.compile(r"-----END [A-Z0-9 ]{0,24}PRIVATE KEY")
LONGEST_KEY = 24_000
_BREAK = r"(?:\s|\\{1,8}[nr])"
_KEY_BODY = re.compile(
    rf"(?:{_BREAK}{{0,80}}(?:(?:[A-Za-z0-9+/=]|\\/){{16,}}|(?:Proc-Type|DEK-Info): [\w,-]+))*"
)
_ONLY_KEY = re.compile(r"(?:[A-Za-z0-9+/=\s]|\\{1,8}[nr/])*")
_KEY_PIECE = re.compile(
    r"""(?:(?<=\\[nr])|(?<![A-Za-z0-9+/\\]))(?:[A-Za-z0-9+/]{20,}={0,2}|[A-Za-z0-9+/]{2,19}={1,2}(?![\w"]))"""
)
_LONGEST_PREFIX = 200


def _after(mark: str, prefixes: str) -> re.Pattern[str]:
    """One pass for many prefixes: the search is for the mark that ends them, and looks back from it."""
    behind = "|".join(rf"(?<=({re.escape(prefix + mark)}))" for prefix in prefixes.split())
    return re.compile(rf"{re.escape(mark)}(?={_RUN}{{20}})(?:{behind})")


_PREFIXED = (
    _after(
        "_",
        "ghp gho ghu ghs ghr github_pat hf api_org npm sk_live sk_test rk_live rk_test whsec gsk r8 dckr_pat"
        " dop_v1 doo_v1 shpat shpss glsa glc lsv2_pt lsv2_sk wandb_v1 pcsk sntrys aph0 esecret",
    ),
    _after(
        "-",
        "sk glpat glrt gldt glptt xoxb xoxp xoxa xoxr xoxs xapp pypi GOCSPX nvapi xai pplx"
        " tskey AGE-SECRET-KEY",
    ),
    _after(".", "ya29 hvs hvb SG"),
)
_TOKEN_BODY = re.compile(rf"{_RUN}+(?:\.{_RUN}{{16,}})*")
_NOT_WORDS = re.compile(r"(?<![A-Za-z0-9])(?=[A-Za-z0-9]{12})[a-z]*[A-Z0-9]|[a-z]{24}|[A-Z][a-z]?[A-Z0-9]")


class _Shape(NamedTuple):
    rule: str
    literal: str  # In lower case. The pattern is tried where it occurs, and its first group is hidden.
    pattern: re.Pattern[str]


_SHAPES = [
    _Shape(rule, literal, re.compile(pattern, re.ASCII))
    for rule, literal, pattern in (
        (
            "password in URL",
            "://",
            r"""://[^\s/:"'\\?#\[]{0,256}:(?!\d{1,5}[/,;?)\]|])([^\s"'\\]{1,256}?)"""
            r"@(?!\w{1,64}/[\w+/=]{1,64}@)(?=[\w.%\[\]-]{1,255}(?![\w.%\[\]@-])|/)",
        ),
        (
            "password in URL",
            "://",
            r"""://([\w.~%+=-]{16,2048})(?::[\w-]{0,32})?@(?![\w-]{1,64}\.(?:dfs|blob)\.)""",
        ),
        ("password in URL", "://", r"(?:(?<=http)|(?<=https))://([\w.~%+=-]{6,16})@"),
        (
            "password in URL",
            "://",
            r"://[\w.%-]{1,256}:(\d{1,5}[/,;?][\w+/=]{1,256})@(?<![a-z/]{5}@)[\w.-]{1,255}[:/]",
        ),
        ("password in URL", "jdbc:oracle:", r"""jdbc:oracle:\w{1,8}:\w{1,64}/([^\s"'\\@]{1,256})@"""),
        ("named value", "basicauth(", r"""BasicAuth\([^,()\n]{1,80}, ?\\{0,7}["']([^\n"'\\]+)"""),
        (
            "named value",
            "password for ",
            r"""[Pp]assword for \S{1,80}: (?=[A-Za-z]{0,64}\d)([^\s"'\\]{6,})""",
        ),
        ("cloud key", "sig=", r"(?<=[?&])sig=([\w%+/=-]{6,})"),
        ("password in URL", "://", r"""://[\w.%-]{1,256}:([\w.~%+=-]{256,8192})@"""),
        ("token", "://hooks.", r"://hooks\.slack\.com/\w{1,16}/([\w/]{20,200})"),
        ("token", "/webhooks/", r"/webhooks/\d{10,24}/([\w-]{40,200})"),
        ("cloud key", "sig=", r"(?<![A-Za-z_-])sig=([\w%+/=-]{16,})"),
        ("cloud key", "signature=", r"[Ss]ignature=([\w%+/=-]{16,})"),
        ("header", "bearer ", r"(?i:bearer) +(?![A-Za-z][a-z]{0,14}(?![\w~+/=-]))([\w.~+/=-]{8,})"),
        ("named value", " -u ", r""" -u \\?["']?[\w.@-]{1,64}:(?!\d+\b|/|\w+ ?$)([^\s"'\\]+)"""),
        ("named value", " --user", r""" --user[ =]\\?["']?[\w.@-]{1,64}:(?!\d+\b)([^\s"'\\]+)"""),
        ("named value", "redis-cli ", r"""redis-cli (?:[^\s"]{1,80} ){0,10}?-a \\?["']?([^\s"'\\]+)"""),
        ("named value", "sshpass ", r"""sshpass -p ?\\?["']?([^\s"'\\]+)"""),
        ("named value", "mysql", r"""mysql\w{0,8} (?:[^\s"]{1,80} ){0,10}?-p'?([^\s"'\\]+)"""),
        (
            "named value",
            " login ",
            r""" login (?:(?:[^\s"]{1,80} ){0,10}?-p '?|(?=[0-9a-f]{40}\b))([^\s"'\\]+)""",
        ),
    )
]
_WHOLE = (
    ("cloud key", re.compile(r"A(?:(?:KIA|SIA|BIA|CCA)[A-Z0-9]{16}(?![A-Za-z0-9])|Iza[\w-]{35})", re.ASCII)),
    ("cloud key", re.compile(r"IQoJb3JpZ2lu[\w+/=%]{40,}", re.ASCII)),
    ("token", re.compile(r"dapi[0-9a-f]{32}")),
    # A JSON web token, or any other JSON in base64, such as a service account's key file.
    ("token", re.compile(r"eyJ[\w+/=-]{10,}(?:\.[\w=-]{2,}){0,4}", re.ASCII)),
    ("private key", re.compile(r"LS0tLS1CRUdJTi[A-Za-z0-9+/=]{40,}")),
)
_GO_DSN = re.compile(r"""\w:([^\s"'\\:]{1,256})\Z""")
_AZURE_SECRET = re.compile(r"(?<![\w~.-])[\w~.-]{3}\dQ~[\w~.-]{31,34}", re.ASCII)


def shaped_secrets(text: str, lower: str) -> Iterator[SecretSpan]:
    yield from _prefixed(text)
    for rule, pattern in _WHOLE:
        for found in pattern.finditer(text):
            if _EDGE.match(text, found.start()):
                yield SecretSpan(*found.span(), rule)
    places: dict[str, list[int]] = {}
    for rule, literal, pattern in _SHAPES:
        if literal not in places:
            places[literal] = list(occurrences(lower, literal))
        done = 0
        for at in places[literal]:
            if at >= done and (match := pattern.match(text, at)):
                done = match.end()
                if not is_placeholder(match[1]):
                    yield SecretSpan(*match.span(1), rule)
    for at in occurrences(text, "@tcp("):
        if match := _GO_DSN.search(text, max(0, at - 258), at):
            yield SecretSpan(*match.span(1), "password in URL")
    for at in occurrences(text, "~"):
        if match := _AZURE_SECRET.match(text, max(0, at - 5)):
            yield SecretSpan(*match.span(), "cloud key")


def _prefixed(text: str) -> Iterator[SecretSpan]:
    for pattern in _PREFIXED:
        at = 0
        while found := pattern.search(text, at):
            start, at = found.start(found.lastindex or 0), found.end()
            if _EDGE.match(text, start) and (body := _TOKEN_BODY.match(text, at)):
                at = body.end()
                if _NOT_WORDS.search(body[0][:256]):
                    yield SecretSpan(start, at, "token")


def private_keys(text: str) -> Iterator[SecretSpan]:
    """Keys in PEM form: whole, cut at either end, in a string, or with a prefix on each line.

    The lines that begin and end a key stay, and so does whatever a logger put before each line.
    """
    marks = list(_KEY_START.finditer(text))
    if marks and (closing := _KEY_END.search(text, 0, marks[0].end())):
        yield from _without_its_start(text, closing.start())
    for mark, following in zip(marks, [*marks[1:], None], strict=False):
        if "BEGIN " not in text[max(0, mark.start() - 20) : mark.start()]:
            continue
        start = mark.end()
        limit = min(start + LONGEST_KEY, following.end() if following else len(text))
        closing = _KEY_END.search(text, start, limit)
        body = _ONLY_KEY.match(text, start, limit) if closing else _KEY_BODY.match(text, start, limit)
        if closing and body and body.end() == closing.start():
            inner = body[0].strip()
            start += body[0].index(inner)
            if inner:
                yield SecretSpan(start, start + len(inner), "private key")
            continue
        end = closing.start() if closing else limit
        rule, last = "private key", start
        for piece in _KEY_PIECE.finditer(text, start, end):
            if not closing and piece.start() - last > _LONGEST_PREFIX:
                break
            if not re.fullmatch("[0-9a-f]+", piece[0]):
                yield SecretSpan(*piece.span(), rule)
                rule, last = "", piece.end()  # One key is counted once.


def _without_its_start(text: str, end: int) -> Iterator[SecretSpan]:
    """A rotation or a cut can leave only the last lines of a key."""
    rule = "private key"
    for piece in reversed(list(_KEY_PIECE.finditer(text, max(0, end - LONGEST_KEY), end))):
        if end - piece.end() > _LONGEST_PREFIX:
            break
        if not re.fullmatch("[0-9a-f]+", piece[0]):
            yield SecretSpan(*piece.span(), rule)
            rule, end = "", piece.start()
