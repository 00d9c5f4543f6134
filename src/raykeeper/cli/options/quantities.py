"""Durations, sizes and times as people type them. A bare number is refused: a wrong guess would delete."""

from __future__ import annotations

import re
import time
from collections.abc import Callable, Mapping

import click

from raykeeper.host.moments import SECONDS_IN, parse_moment

_NUMBER_AND_UNIT = re.compile(r"(\d{1,20}(?:\.\d{1,20})?) ?([a-zA-Z]*)", re.ASCII)


def _parser(name: str, units: Mapping[str, float], examples: str) -> Callable[[str], float]:
    def parse(text: str) -> float:
        match = _NUMBER_AND_UNIT.fullmatch(str(text).strip())
        if not match or match[2] not in units:
            raise click.BadParameter(
                f"{text!r} is not a {name}. Write a number and a unit, such as {examples}."
            )
        return float(match[1]) * units[match[2]]

    parse.__name__ = name  # Click shows it in the help.
    return parse


_BYTES = {"B": 1} | {
    spelled(letter + suffix): base**power
    for power, letter in enumerate("KMGTP", 1)
    for suffix, base in (("", 1000), ("B", 1000), ("i", 1024), ("iB", 1024))
    for spelled in (str, str.lower, str.upper)
}
DURATION = _parser("duration", SECONDS_IN, "90s, 10m, 12h, 30d or 1y")
SIZE = _parser("size", {**_BYTES, "kB": 1000, "b": 1}, "500MB, 20GB or 1TiB")


def moment(context: click.Context, parameter: click.Parameter, text: str | None) -> float | None:
    """An option's callback."""
    try:
        return None if text is None else parse_moment(text, time.time())
    except (ValueError, OverflowError, OSError):
        raise click.BadParameter(
            f"{text!r} is not a time. Write an age such as 15m, 2h or 7d, or 03:10, or '2026-01-02 03:10'."
        ) from None
