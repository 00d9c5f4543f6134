"""`grep` of one run, or of the whole archive."""

from __future__ import annotations

import re
from collections.abc import Mapping
from dataclasses import dataclass
from datetime import datetime
from typing import cast

from aiohttp import web
from markupsafe import Markup

from raykeeper.errors import UsageError
from raykeeper.history.search.query import Query, Syntax
from raykeeper.server.async_archive import ARCHIVE, in_thread
from raykeeper.server.pages.ansi import AnsiRenderer
from raykeeper.server.pages.files import machines
from raykeeper.server.pages.links import file_url, with_query
from raykeeper.server.pages.log_text import position
from raykeeper.server.pages.rendering import page
from raykeeper.server.pages.requests import in_run, number_in
from raykeeper.server.search_process.messages import FileStart, FoundLine
from raykeeper.server.search_process.searcher import SEARCHER, SearchResults

_MOST_CONTEXT = 5
_SYNTAXES = {"fixed": "Plain text", "extended": "Regex (grep -E)", "basic": "Basic regex (grep)"}
_COLOURS = "(\x1b\\[[0-9;]*m)*"
# A colour begins and ends between these. Within a word it would cost every search its speed.
_TOKEN = re.compile(r"\\r|\\x(?:0[1-8bcef]|1[0-9a-f])|[^\W_]+|.")
_STATUSES = {"usage": 400, "busy": 429, "error": 500}


@dataclass(frozen=True)
class _Row:
    line: FoundLine
    href: str
    html: Markup


async def search_page(request: web.Request) -> web.Response:
    run, hosts = (
        await in_run(request, lambda run: (run.run, machines(run))) if request.match_info else (None, {})
    )
    searcher, results = request.app[SEARCHER], SearchResults()
    if request.query.get("q"):
        try:
            query = _query(request)
        except UsageError as error:
            results = SearchResults(cut="usage", error=str(error))
        else:
            key = (run.cluster, run.id) if run else None
            results = await searcher.search(request.app[ARCHIVE].as_given, key, query)

    def show() -> web.Response:
        return page(
            request,
            "search.html",
            _STATUSES.get(results.cut or "", 200),
            run=run,
            machines=hosts,
            results=results,
            files=[(file, [_row(file, line) for line in lines]) for file, lines in results.files if lines],
            limits=searcher.limits,
            syntaxes=_SYNTAXES,
            most_context=_MOST_CONTEXT,
            everywhere=with_query("/search", **{**request.query, "node": None}),
        )

    return await in_thread(show)


def _query(request: web.Request) -> Query:
    asked = request.query
    context = number_in(request, "context") or 0
    if context > _MOST_CONTEXT:
        raise UsageError(f"`context` is at most {_MOST_CONTEXT} lines. For more, open a line in its log.")
    since, until = _time(asked, "since"), _time(asked, "until")
    if since is not None and until is not None and since > until:
        raise UsageError("`since` is later than `until`, so nothing could match. Swap them.")
    syntax = cast("Syntax", asked.get("syntax") or "fixed")
    return Query(
        _as_shown(asked["q"], whole_words="w" in asked) if syntax == "fixed" else asked["q"],
        syntax="extended" if syntax == "fixed" else syntax,
        ignore_case="i" in asked,
        whole_word="w" in asked,
        invert="v" in asked,
        before=context,
        after=context,
        max_count=number_in(request, "m"),
        files=[name for name in asked.getall("file", ()) if name],
        nodes=" ".join(asked.getall("node", ())).split(),
        since=since,
        until=until,
    )


def _as_shown(text: str, *, whole_words: bool) -> str:
    """A pattern for text as the viewer shows it: without colour codes, and with controls spelled out."""

    def matching(token: str) -> str:
        literal = re.sub(r"[][.(){}*+?|^$\\]", r"\\\g<0>", token)
        is_spelled = len(token) > 1 and token[0] == "\\"
        return f"({literal}|{token.encode().decode('unicode_escape')})" if is_spelled else literal

    lines = (_COLOURS.join(map(matching, _TOKEN.findall(line))) for line in text.split("\n"))
    return "\n".join((_COLOURS if whole_words else "") + line for line in lines)


def _time(asked: Mapping[str, str], name: str) -> float | None:
    try:
        return datetime.fromisoformat(asked[name]).timestamp() if asked.get(name) else None
    except (ValueError, OverflowError, OSError):
        raise UsageError(f"`{name}` must be a time such as 2026-01-02T03:04, not {asked[name]!r}.") from None


def _row(file: FileStart, line: FoundLine) -> _Row:
    painter = AnsiRenderer()
    parts = [
        Markup("<mark>{}</mark>" if at % 2 else "{}").format(painter.paint(piece))
        for at, piece in enumerate(line.pieces)
    ]
    # A hit's number counts within its file, and the viewer's through all rotations.
    number = None if file.generation else line.number
    url = file_url(file.cluster, file.run, file.place, file.name)
    href = with_query(url, at=position(file.generation, line.offset), line=number)
    return _Row(line, f"{href}#here", Markup().join(parts))
