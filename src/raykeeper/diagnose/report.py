"""A verdict as plain text, and as JSON."""

from __future__ import annotations

import dataclasses
import textwrap
from collections.abc import Sequence
from functools import partial

from raykeeper.diagnose.model import Finding, Quote, Verdict

_IN_FULL, _IN_BRIEF = 3, 10
_MOST_QUOTES = 4
_LABEL = 12
_wrap = partial(textwrap.wrap, break_long_words=False, break_on_hyphens=False)
_OUTCOMES = {"fatal": "", "unknown": "", "recovered": ", not fatal"}


def as_json(verdict: Verdict) -> dict[str, object]:
    return dataclasses.asdict(verdict)


def headline(found: Finding) -> str:
    times = f", {found.count} times" if found.count > 1 else ""
    return f"{found.cause} ({found.certainty}{times}{_OUTCOMES[found.outcome]}): {found.summary}"


def as_text(findings: Sequence[Finding], *, width: int = 110, options: str = "") -> str:
    """A screenful. `options` is added to the commands that it suggests. It holds log text: escape it."""
    blocks = ["\n".join(_in_full(found, width, options)) for found in findings[:_IN_FULL]]
    if rest := findings[_IN_FULL:]:
        blocks.append(
            "\n".join(textwrap.shorten(f"Also {headline(found)}", width) for found in rest[:_IN_BRIEF])
        )
    if unlisted := len(rest[_IN_BRIEF:]):
        blocks.append(f"And {unlisted} more, which --json lists.")
    return "\n\n".join(blocks)


def _in_full(found: Finding, width: int, options: str) -> list[str]:
    def field(label: str, text: str | None) -> list[str]:
        first, rest = f"  {label:<{_LABEL}}", " " * (_LABEL + 2)
        return _wrap(text or "", width, initial_indent=first, subsequent_indent=rest)

    lines = _wrap(headline(found), width, subsequent_indent="  ")
    for number, step in enumerate(found.cycle):
        arrow = ".-> " if number == 0 else "'-- " if number == len(found.cycle) - 1 else "|   "
        lines.append(f"  {'' if number else 'Cycle':<{_LABEL}}{arrow}{step}")
    for number, quote in enumerate(found.evidence[:_MOST_QUOTES]):
        lines += [f"  {'' if number else 'Evidence':<{_LABEL}}{where(quote)}", *field("", f"| {quote.text}")]
    lines += field("Memory", found.memory)
    lines += field("It took", ", ".join(found.casualties))
    lines += field("Changed", changes_text(found))
    lines += field("Ruled out", "; ".join(found.ruled_out))
    lines += field("To be sure", found.to_settle)
    lines += field("Fix", found.fix)
    return lines + ([f"  {'More':<{_LABEL}}{found.more}{options}"] if found.more else [])


def changes_text(found: Finding) -> str | None:
    if not found.changed:
        return None
    return (
        f"Since {found.last_good}, which succeeded: {'; '.join(found.changed)}. `raykeeper diff` shows all."
    )


def where(quote: Quote) -> str:
    node, slash, name = quote.source.partition("/")
    source = f"{node[:12]}/{name}" if slash and len(node) >= 40 and node.isalnum() else quote.source
    return source if quote.line is None else f"{source}:{quote.line}"
