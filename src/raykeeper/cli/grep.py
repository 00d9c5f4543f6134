"""`raykeeper grep`: searches the archive's logs."""

from __future__ import annotations

import os
import sys
from typing import TYPE_CHECKING, Any

import click

from raykeeper.cli.options.common import (
    archive_option,
    fan_out_to,
    json_option,
    ray_address_option,
    within_option,
)
from raykeeper.cli.options.quantities import moment
from raykeeper.cli.output.hits import BufferedOutput, HitStyle, JsonHits, TextHits
from raykeeper.cli.output.reports import fail_on_damage, note_gaps
from raykeeper.cli.output.terminal import say_why
from raykeeper.errors import DamageError, RaykeeperError

if TYPE_CHECKING:
    from raykeeper.history.search.query import FileCount, Query
    from raykeeper.history.search.search import Search
    from raykeeper.history.selection import Selection

_NOTHING_FOUND, _TROUBLE = 1, 2
_LINES = click.IntRange(0)


class _BareColour(click.Command):
    """grep's --color takes a value only after `=`. click would take the pattern for one."""

    def parse_args(self, ctx: click.Context, args: list[str]) -> list[str]:
        for number, word in enumerate(args[: args.index("--")] if "--" in args else args):
            has_value = args[number + 1 : number + 2] in (["auto"], ["always"], ["never"])
            if word in ("--color", "--colour") and not has_value and args[number - 1 : number] != ["-e"]:
                args[number] = "--color=auto"
        return super().parse_args(ctx, args)


@click.command("grep", cls=_BareColour, short_help="Search a run's logs, or every run's.")
@click.argument("words", metavar="PATTERN [REF]", nargs=-1)
@click.option("-e", "--regexp", "patterns", metavar="PATTERN", multiple=True, help="A pattern. Repeatable.")
@click.option("-E", "--extended-regexp", "extended", is_flag=True, help="( ) | { } + and ? are operators.")
@click.option("-F", "--fixed-strings", "fixed", is_flag=True, help="Patterns are plain text.")
@click.option("-i", "--ignore-case", is_flag=True, help="Ignore case.")
@click.option("-w", "--word-regexp", "whole_word", is_flag=True, help="Match whole words.")
@click.option("-x", "--line-regexp", "whole_line", is_flag=True, help="Match whole lines.")
@click.option("-v", "--invert-match", "invert", is_flag=True, help="Select the lines that do not match.")
@click.option("-m", "--max-count", metavar="N", type=_LINES, help="Stop after N lines of each file.")
@click.option("-A", "--after-context", "after", metavar="N", type=_LINES, help="Also print N lines after.")
@click.option("-B", "--before-context", "before", metavar="N", type=_LINES, help="Also print N lines before.")
@click.option("-C", "--context", metavar="N", type=_LINES, help="Both.")
@click.option("-c", "--count", is_flag=True, help="Print each file's count of selected lines.")
@click.option("-l", "--files-with-matches", "having", is_flag=True, help="Name the files that have any.")
@click.option("-L", "--files-without-match", "lacking", is_flag=True, help="Name the files that have none.")
@click.option("-o", "--only-matching", is_flag=True, help="Print only the parts that match.")
@click.option("-q", "--quiet", is_flag=True, help="Print nothing, and stop at the first match.")
@click.option("-n", "--line-number", "numbered", is_flag=True, help="Print line numbers.")
@click.option("-b", "--byte-offset", "offsets", is_flag=True, help="Print byte offsets.")
@click.option("-H/-h", "--with-filename/--no-filename", "names", default=True, help="Name files, or do not.")
@click.option("-a", "-r", "--text", is_flag=True, hidden=True, expose_value=False)  # Always so.
@click.option(
    "--color",
    "--colour",
    type=click.Choice(["auto", "always", "never"]),
    default="auto",
    help="When to colour matches.",
)
@click.option("--file", "files", metavar="GLOB", multiple=True, help="Only these files. Repeatable.")
@click.option(
    "--node", "nodes", metavar="NODE", multiple=True, help="Only this id, host, IP or pod. Repeatable."
)
@click.option("--since", metavar="TIME", callback=moment, help="Skip what is older: 2h, 03:10, or a date.")
@click.option("--until", metavar="TIME", callback=moment, help="Skip what is newer.")
@click.option("--all", "everywhere", is_flag=True, help="Search every run, or every run of the cluster REF.")
@within_option
@ray_address_option
@archive_option
@json_option
def command(words: tuple[str, ...], patterns: tuple[str, ...], **options: Any) -> None:
    """Search every file of REF, which is `last` by default, as grep would search its export.

    REF is a cluster, a run, or a node, job, worker, actor or task in one. Hits are named NODE/FILE.
    The exit status is 0 if a line was selected, 1 if none was, and 2 on trouble.

    \b
    Examples:
      raykeeper grep -i -A 20 traceback
      raykeeper grep -E 'OOM|SIGKILL' training --file 'raylet.*' --since 2h
      raykeeper grep -lF 'CUDA out of memory' --all
    """
    patterns, refs = (patterns, words) if patterns else (words[:1], words[1:])
    if not patterns or len(refs) > 1:
        raise click.UsageError("Give one PATTERN and at most one REF. Quote a pattern that has spaces.")
    if options["everywhere"] and options["within"]:
        raise click.UsageError("--all takes no --in. For every run of one cluster, give its name as the REF.")
    options["cluster"] = refs[0] if refs and options["everywhere"] else None
    if options["extended"] and options["fixed"]:
        raise click.UsageError("-E and -F contradict each other. Give one.")
    try:
        found = _search(_query(patterns, options), refs[0] if refs else "last", options)
    except BrokenPipeError:
        raise
    except (RaykeeperError, OSError) as error:
        say_why(error)
        sys.exit(_TROUBLE)
    if not found:
        sys.exit(_NOTHING_FOUND)


def _query(patterns: tuple[str, ...], options: dict[str, Any]) -> Query:
    from raykeeper.history.search.query import Query

    same = (
        "ignore_case",
        "whole_word",
        "whole_line",
        "invert",
        "files",
        "nodes",
        "cluster",
        "since",
        "until",
    )
    around: dict[str, Any] = {
        side: (options["context"] or 0) if options[side] is None else options[side]
        for side in ("before", "after")
    }
    one_is_enough = options["quiet"] or options["having"] or options["lacking"]
    return Query(
        "\n".join(patterns),
        syntax="fixed" if options["fixed"] else "extended" if options["extended"] else "basic",
        max_count=1 if one_is_enough and options["max_count"] != 0 else options["max_count"],
        numbered=options["numbered"] or options["as_json"],
        **around,
        **{name: options[name] for name in same},
    )


def _search(query: Query, ref: str, options: dict[str, Any]) -> bool:
    from raykeeper.history.archive import open_archive
    from raykeeper.history.search.matcher import matcher_for
    from raykeeper.history.search.search import search

    matcher_for(query)  # A bad pattern is refused before anything slow.
    archive = open_archive(options["archive"])
    selection = None if options["everywhere"] else archive.find(ref, options["within"])
    with fan_out_to(archive.store, options["ray_address"]) as fan_out:
        results = search(archive, query, selection, fan_out=fan_out)
        found = False
        try:
            found = (
                any(count.lines for count in results.counts())
                if options["quiet"]
                else _print(results, options)
            )
        except DamageError as error:
            results.damage.append(str(error))
    sys.stdout.flush()
    if found and options["quiet"]:
        return True
    note_gaps(results.gaps)
    fail_on_damage(results.damage)
    if not results.found_files:
        raise RaykeeperError(_nothing_searched(query, selection, archive.location))
    return found


def _nothing_searched(query: Query, selection: Selection | None, location: str) -> str:
    subject = f"{selection.kind} {selection.id}" if selection else location
    of_cluster = f" of a cluster named {query.cluster!r}" if query.cluster else ""
    if not query.files and not query.nodes:
        return f"Nothing was searched: {subject} has no files{of_cluster}. `raykeeper ls` lists the runs."
    return (
        f"Nothing was searched: {subject} has no such files{of_cluster}. "
        "`raykeeper ls files` and `raykeeper ls nodes` list what --file and --node can name."
    )


def _print(results: Search, options: dict[str, Any]) -> bool:
    on_terminal = sys.stdout.isatty()
    wanted = options["color"]
    colour = wanted == "always" or (wanted == "auto" and on_terminal and not os.environ.get("NO_COLOR"))
    style = HitStyle(
        names=options["names"],
        runs=options["everywhere"],
        offsets=options["offsets"],
        only_matching=options["only_matching"],
        separators=any(options[name] is not None for name in ("context", "before", "after")),
        colour=colour,
        escaped=colour or on_terminal,
    )
    report = JsonHits(results) if options["as_json"] else TextHits(results, style)
    naming = options["having"] or options["lacking"]

    def listed(count: FileCount) -> bool:
        return bool(count.lines) is not options["lacking"] if naming else results.query.max_count != 0

    if naming or options["count"]:
        output = report.counts(filter(listed, results.counts()), numbers=not naming)
    else:
        output = report.hits()
    with BufferedOutput() as out:
        results.before_waiting = out.flush
        out.write_all(output)
    return results.selected > 0
