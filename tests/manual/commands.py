"""Writes the second half of docs/commands.md from the commands themselves."""

import re
from collections import Counter

import click

from raykeeper.cli.main import GROUPS, raykeeper
from tests.testbed.tools import PROJECT

PAGE = PROJECT / "docs" / "commands.md"
_MARK = "<!-- The rest is written by `python -m tests.manual.commands`. -->\n"
# As click writes the range of a number.
_RANGE = re.compile(r"(?:; |(?<=\[))(?:[\d.]+<=)?x[<>]=?[\d.]+(?=\])")
_PAGES = {
    "status": "start.md#monitoring",
    "stop": "start.md",
    "stacks": "hangs.md",
    "diff": "outcomes.md#what-changed",
    "switchover": "failover.md#moving-the-head",
    "grep": "reading.md#searching",
    "inject": "kubernetes.md#what-inject-changes",
    "hook": "kubernetes.md#domino",
    "bundle": "doctor.md#send-a-support-bundle",
    "import": "collect.md#importing-existing-logs",
    **dict.fromkeys(("ls", "logs", "export"), "reading.md"),
    **dict.fromkeys(("verify", "compact", "prune"), "stores.md#upkeep"),
}


def page():
    commands = {name: raykeeper.get_command(None, name) for names in GROUPS.values() for name in names}
    shared = _shared(commands.values())
    parts = [PAGE.read_text().partition(_MARK)[0] + _MARK, "## Shared options\n", _table(shared)]
    for title, names in GROUPS.items():
        parts += [f"## {title}\n", *(_section(name, commands[name], shared) for name in names)]
    return "\n".join(parts)


def _options(command):
    """The flags and the help of each."""
    context = click.Context(command)
    records = (one.get_help_record(context) for one in command.params if isinstance(one, click.Option))
    return list(filter(None, records))


def _shared(commands):
    """The options that several commands have with the same help. Of a flag's meanings, the commonest."""
    counts = Counter(option for command in commands for option in _options(command))
    commonest = {flags: (flags, text) for (flags, text), _ in reversed(counts.most_common())}
    return [option for option, count in counts.items() if count > 1 and commonest[option[0]] == option]


def _section(name, command, shared):
    usage = " ".join(["raykeeper", name, *command.collect_usage_pieces(click.Context(command))])
    more = _PAGES.get(name, f"{name}.md")
    parts = [f"### `{name}`\n", f"`{usage}`\n", f"{command.get_short_help_str(99)} [More]({more})\n"]
    options = _options(command)
    if own := [option for option in options if option not in shared]:
        parts.append(_table(own))
    if flags := [re.findall(r"--[\w-]+", option[0])[0] for option in options if option in shared]:
        parts.append(f"Shared options: {', '.join(f'`{flag}`' for flag in flags)}.\n")
    return "\n".join(parts)


def _table(options):
    rows = "".join(f"| `{_cell(flags)}` | {_prose(text)} |\n" for flags, text in options)
    return f"| Option | Meaning |\n|---|---|\n{rows}"


def _cell(text):
    return " ".join(text.split()).replace("|", r"\|")


def _prose(text):
    """Help is plain text, and Markdown would take some of it for mathematics, emphasis or a tag."""
    text = _RANGE.sub("", text).replace("[]", "")
    return re.sub(r"(`[^`]*`)|([$*<])", lambda found: found[1] or f"\\{found[2]}", _cell(text))


if __name__ == "__main__":
    PAGE.write_text(page())
