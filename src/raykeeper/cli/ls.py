"""`raykeeper ls`: lists runs and their parts."""

from __future__ import annotations

import dataclasses
import difflib
import functools
import re
import sys
from collections.abc import Callable, Iterable, Sequence
from typing import TYPE_CHECKING

import click

from raykeeper.cli.options.common import archive_option, json_option, within_option
from raykeeper.cli.options.quantities import moment
from raykeeper.cli.output.reports import (
    PrintedList,
    cell_text,
    fail_on_damage,
    note_backlog,
    note_gaps,
    print_json,
    print_table,
    time_text,
)
from raykeeper.cli.output.terminal import say
from raykeeper.errors import RefError, UsageError
from raykeeper.history.state.cells import cells_of, gist, titles_of
from raykeeper.raycompat.state.schemas import SCHEMAS, Filter, Row, id_of
from raykeeper.wording import size_text

if TYPE_CHECKING:
    from raykeeper.history.archive import Archive
    from raykeeper.history.runview import RunView
    from raykeeper.history.selection import Selection

_FILTER = re.compile(r"(\w+)\s*(!?=)\s*(.*)", re.DOTALL)
_SHORT_ID = 12
_OUTCOMES = ("failed", "interrupted", "unknown", "running", "succeeded")


def _when(milliseconds: float | None) -> str:
    return time_text((milliseconds or 0) / 1000)


def _id(value: str | None) -> str | None:
    return value and value[:_SHORT_ID]


def _actor(row: Row) -> Sequence[object]:
    contexts = [context for context in (row["death_cause"] or {}).values() if isinstance(context, dict)]
    cause = next(
        (one.get("error_message") or one.get("formatted_exception_string") for one in contexts), None
    )
    names = row["class_name"], row["name"] or None
    return row["actor_id"], *names, row["state"], _id(row["node_id"]), row["pid"] or None, cell_text(cause)


def _task(row: Row) -> Sequence[object]:
    what = row["task_id"], row["attempt_number"], row["name"], row["state"]
    return *what, _when(row["start_time_ms"]), _id(row["worker_id"]), row["error_type"]


def _worker(row: Row) -> Sequence[object]:
    what = _id(row["worker_id"]), row["worker_type"], "ALIVE" if row["is_alive"] else "DEAD"
    return *what, _id(row["node_id"]), row["pid"], row["exit_type"], cell_text(row["exit_detail"])


def _group(row: Row) -> Sequence[object]:
    return row["placement_group_id"], row["name"] or None, row["state"], row["creator_job_id"]


def _of_a_library(kind: str, row: Row) -> Sequence[object]:
    return list(cells_of(kind, {**row, "message": gist(row["message"] or "")}).values())


COLUMNS: dict[str, tuple[str, Callable[[Row], Sequence[object]]]] = {
    "actors": ("ACTOR CLASS NAME STATE NODE PID DEATH", _actor),
    "tasks": ("TASK ATTEMPT NAME STATE STARTED WORKER ERROR", _task),
    "workers": ("WORKER TYPE STATE NODE PID EXIT DETAIL", _worker),
    "placement-groups": ("GROUP NAME STATE JOB", _group),
    **{
        kind.replace("_", "-"): (" ".join(titles_of(kind)).upper(), functools.partial(_of_a_library, kind))
        for kind, schema in SCHEMAS.items()
        if schema.library
    },
}


def _parse_filter(text: str) -> Filter:
    match = _FILTER.fullmatch(text)
    if match is None:
        raise UsageError(f"{text!r} is not a filter. Write KEY=VALUE or KEY!=VALUE, such as state=FAILED.")
    return match[1], match[2], match[3]


def _nodes(selection: Selection) -> PrintedList:
    nodes = selection.nodes()
    rows = [
        (
            node.id[:_SHORT_ID],
            node.role,
            "went silent" if node.state == "silent" else node.state,
            node.host,
            node.ip,
            node.facts.get("ray_version"),
            time_text(node.last_seen),
        )
        for node in nodes
    ]
    return PrintedList(
        "NODE ROLE STATE HOST IP RAY LAST-SEEN", rows, [dataclasses.asdict(node) for node in nodes]
    )


def _files(selection: Selection) -> PrintedList:
    logs = sorted(selection.files(), key=lambda log: log.modified, reverse=True)
    rows = [
        ((log.node or log.place)[:_SHORT_ID], size_text(log.size), time_text(log.modified), log.name)
        for log in logs
    ]
    records: list[dict[str, object]] = [
        {
            **{
                key: getattr(log, key) for key in ("id", "name", "run", "cluster", "node", "size", "modified")
            },
            **{key: log.labels.get(key) for key in ("worker", "job", "submission")},
            "pid": int(log.labels["pid"]) if "pid" in log.labels else None,
            "paths": log.paths,
        }
        for log in logs
    ]
    return PrintedList("NODE SIZE MODIFIED FILE", rows, records, selection.damage())


def _gaps(selection: Selection) -> PrintedList:
    gaps = selection.gaps()
    note_backlog(selection.backlog())
    rows = [
        (gap.node and gap.node[:_SHORT_ID], gap.reason, gap.file, gap.start, gap.end, gap.detail)
        for gap in gaps
    ]
    records = [{"id": f"{gap.node}/{gap.file or ''}:{gap.reason}", **dataclasses.asdict(gap)} for gap in gaps]
    return PrintedList("NODE REASON FILE FROM TO DETAIL", rows, records, selection.damage())


_PARTS = {"nodes": _nodes, "files": _files, "gaps": _gaps}
KINDS = ("runs", *_PARTS)
_ALL_KINDS = (*KINDS, "jobs", *COLUMNS)
_TABLE_ROWS = 1000


def _state(selection: Selection, kind: str, filters: Sequence[str], limit: int | None) -> PrintedList:
    table = kind.replace("-", "_")
    page = selection.table(table, [_parse_filter(text) for text in filters], limit)
    if page.matched > len(page.rows):
        say(f"These are the newest {len(page.rows)} of {page.matched}. Add a --filter, or raise --limit.")
    state = selection.view.state()
    note_gaps(state.gaps())
    header, cells = COLUMNS[kind]
    records = [{"id": id_of(table, row), **row, **selection.view.key._asdict()} for row in page.rows]
    return PrintedList(header, [cells(row) for row in page.rows], records, state.damage())


def _kind_and_ref(words: Sequence[str]) -> tuple[str, str | None]:
    kind, *refs = words if words and words[0] in _ALL_KINDS else ("runs", *words)
    if len(refs) > 1:
        raise UsageError(
            f"Cannot list {' '.join(words)!r}. Give one of {', '.join(_ALL_KINDS)}, then one REF."
        )
    return kind, refs[0] if refs else None


def _runs_named(archive: Archive, ref: str | None, within: str | None) -> Iterable[RunView]:
    try:
        return archive.views(ref, within)
    except RefError as error:
        # A cluster may be called `job`, so the word is first tried as a REF.
        near = difflib.get_close_matches((ref or "").lower(), _ALL_KINDS, n=1, cutoff=0.8)
        if near and not error.candidates:
            raise RefError(f"Nothing is called {ref!r}. Did you mean `raykeeper ls {near[0]}`?") from None
        raise


@click.command("ls", short_help="List runs, nodes, jobs, actors, tasks, workers, files or gaps.")
@click.argument("words", nargs=-1, metavar="[KIND] [REF]")
@click.option("--failed", is_flag=True, help="Only the runs or jobs that failed.")
@click.option(
    "--outcome",
    "outcomes",
    type=click.Choice(_OUTCOMES),
    multiple=True,
    help="Only the runs or jobs with this outcome. May be repeated.",
)
@click.option(
    "--since",
    metavar="TIME",
    callback=moment,
    help="Only the runs or jobs that were going since, as 12h or 18:00.",
)
@click.option(
    "--filter",
    "filters",
    metavar="KEY=VALUE",
    multiple=True,
    help="Only rows with this value, or without it for KEY!=VALUE. May be repeated.",
)
@click.option(
    "--limit",
    metavar="N",
    type=click.IntRange(1),
    help=f"Only the newest N. [default: {_TABLE_ROWS} rows of Ray's state in a table, otherwise all]",
)
@within_option
@archive_option
@json_option
def command(
    words: tuple[str, ...],
    failed: bool,
    outcomes: tuple[str, ...],
    since: float | None,
    filters: tuple[str, ...],
    limit: int | None,
    within: str | None,
    archive: str | None,
    as_json: bool,
) -> None:
    """List what the archive holds, newest first: all runs, or the parts of REF (the last run by default).

    KIND is runs, nodes, jobs, actors, tasks, workers, placement-groups, files or gaps. For Serve it is
    applications, deployments or replicas; for Data, datasets or operators; and for Train, train-runs,
    train-attempts or train-workers.

    With --failed, --outcome or --since, jobs come from all runs, or from all of a cluster's.
    A run or node is live, has ended, or went silent: its collector stopped without saying goodbye.

    \b
    Examples:
      raykeeper ls
      raykeeper ls --failed --since 12h
      raykeeper ls jobs --failed
      raykeeper ls nodes my-cluster
      raykeeper ls tasks --filter state=FAILED
    """
    from raykeeper.cli.output import briefs
    from raykeeper.history.archive import open_archive
    from raykeeper.history.refs import runs_named

    kind, ref = _kind_and_ref(words)
    wanted = briefs.BriefFilter({*outcomes, *(["failed"] if failed else [])}, since, limit)
    is_narrowed = bool(wanted.outcomes) or since is not None
    if filters and kind in KINDS:
        raise UsageError(f"--filter does not apply to {kind}. It is for jobs, {', '.join(COLUMNS)}.")
    if is_narrowed and kind not in ("runs", "jobs"):
        raise UsageError(f"--failed, --outcome and --since are for runs and jobs. For {kind}, try --filter.")
    opened = open_archive(archive)
    if kind == "runs":
        listing = briefs.runs(_runs_named(opened, ref, within), wanted)
    elif (
        kind == "jobs" and is_narrowed and not filters and (ref is None or runs_named(ref, opened.listing()))
    ):
        listing = briefs.jobs_of_runs(opened.views(ref, within), wanted)
    elif kind == "jobs":
        wanted = wanted._replace(limit=limit or (None if as_json else _TABLE_ROWS))
        listing = briefs.jobs_of(
            opened.find(ref or "last", within), list(map(_parse_filter, filters)), wanted
        )
    elif kind in _PARTS:
        listing = _PARTS[kind](opened.find(ref or "last", within))
        listing = listing._replace(rows=listing.rows[:limit], records=listing.records[:limit])
    else:
        selection = opened.find(ref or "last", within)
        listing = _state(selection, kind, filters, limit or (None if as_json else _TABLE_ROWS))
    if as_json:
        print_json(listing.records)
    elif listing.rows:
        print_table(listing.header.split(), listing.rows)
    elif is_narrowed:
        say(f"No {kind} match.")
    elif kind == "runs":
        say(f"No runs in {opened.location}.")
    elif ref or within:
        say(f"No {kind}.")
    else:
        say(f"No {kind} in the newest run. `raykeeper ls` lists the runs: add one to look there.")
    if listing.footer and not as_json:
        sys.stdout.flush()
        say(listing.footer)
    fail_on_damage(listing.damage)
