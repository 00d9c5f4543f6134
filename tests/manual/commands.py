"""Writes the second half of docs/commands.md from the commands themselves."""

import re

import click

from raykeeper.cli.main import GROUPS, raykeeper
from tests.testbed.tools import PROJECT

PAGE = PROJECT / "docs" / "commands.md"
_MARK = "<!-- The rest is written by `python -m tests.manual.commands`. -->\n"
# As click writes the range of a number.
_RANGE = re.compile(r"(?:; |(?<=\[))(?:[\d.]+<=)?x[<>]=?[\d.]+(?=\])")
_PAGES = {
    "status": "start.md#raykeeper-status",
    "stop": "start.md",
    "switchover": "failover.md#operating-it",
    "grep": "search.md",
    "inject": "kubernetes.md#raykeeper-inject",
    "hook": "domino.md",
    **dict.fromkeys(("ls", "logs", "export"), "reading.md"),
    **dict.fromkeys(("verify", "compact", "prune"), "upkeep.md"),
}


def page():
    parts = [PAGE.read_text().partition(_MARK)[0] + _MARK]
    for title, names in GROUPS.items():
        parts += [f"## {title}\n", *map(_section, names)]
    return "\n".join(parts)


def _section(name):
    command = raykeeper.get_command(None, name)
    context = click.Context(command)
    usage = " ".join(["raykeeper", name, *command.collect_usage_pieces(context)])
    records = [one.get_help_record(context) for one in command.params if isinstance(one, click.Option)]
    rows = [f"| `{_cell(flags)}` | {_prose(text)} |" for flags, text in filter(None, records)]
    more = _PAGES.get(name, f"{name}.md")
    lines = [f"### `{name}`", "", f"`{usage}`", "", f"{command.get_short_help_str(99)} [More]({more})"]
    return "\n".join([*lines, *(["", "| Option | Meaning |", "|---|---|", *rows] if rows else []), ""])


def _cell(text):
    return " ".join(text.split()).replace("|", r"\|")


def _prose(text):
    """Help is plain text, and Markdown would take some of it for mathematics, emphasis or a tag."""
    text = _RANGE.sub("", text).replace("[]", "")
    return re.sub(r"(`[^`]*`)|([$*<])", lambda found: found[1] or f"\\{found[2]}", _cell(text))


if __name__ == "__main__":
    PAGE.write_text(page())
