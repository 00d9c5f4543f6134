from __future__ import annotations

import dataclasses
from collections.abc import Callable, Sequence
from typing import TYPE_CHECKING, NamedTuple

import click

from raykeeper.cli.options import archive_option, json_option, within_option
from raykeeper.cli.reports import fail_on_damage, print_json, print_table, size_text, time_text
from raykeeper.cli.terminal import say
from raykeeper.errors import UsageError

if TYPE_CHECKING:
    from raykeeper.history.archive import Archive

SHORT_ID = 12


class Listing(NamedTuple):
    header: str
    rows: Sequence[Sequence[object]]
    records: Sequence[dict[str, object]]
    damage: Sequence[str] = ()


def _runs(archive: Archive, ref: str | None, within: str | None) -> Listing:
    runs = archive.runs(ref, within)
    rows = [
        (
            run.id,
            run.cluster,
            "went silent" if run.state == "silent" else run.state,
            time_text(run.started),
            time_text(run.last_seen),
            f"{run.nodes} ({run.silent_nodes} silent)" if run.silent_nodes else run.nodes,
            size_text(run.size),
            run.gaps,
        )
        for run in runs
    ]
    header = "RUN CLUSTER STATE STARTED LAST-SEEN NODES LOGS GAPS"
    return Listing(header, rows, [dataclasses.asdict(run) for run in runs])


def _nodes(archive: Archive, ref: str | None, within: str | None) -> Listing:
    nodes = archive.find(ref or "last", within).nodes()
    rows = [
        (
            node.id[:SHORT_ID],
            node.role,
            "went silent" if node.state == "silent" else node.state,
            node.host,
            node.ip,
            node.facts.get("ray_version"),
            time_text(node.last_seen),
        )
        for node in nodes
    ]
    return Listing(
        "NODE ROLE STATE HOST IP RAY LAST-SEEN", rows, [dataclasses.asdict(node) for node in nodes]
    )


def _files(archive: Archive, ref: str | None, within: str | None) -> Listing:
    selection = archive.find(ref or "last", within)
    logs = sorted(selection.files(), key=lambda log: log.modified, reverse=True)
    rows = [
        ((log.node or log.place)[:SHORT_ID], size_text(log.size), time_text(log.modified), log.name)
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
    return Listing("NODE SIZE MODIFIED FILE", rows, records, selection.damage())


def _gaps(archive: Archive, ref: str | None, within: str | None) -> Listing:
    selection = archive.find(ref or "last", within)
    gaps = selection.gaps()
    rows = [
        (gap.node and gap.node[:SHORT_ID], gap.reason, gap.file, gap.start, gap.end, gap.detail)
        for gap in gaps
    ]
    records = [{"id": f"{gap.node}/{gap.file or ''}:{gap.reason}", **dataclasses.asdict(gap)} for gap in gaps]
    return Listing("NODE REASON FILE FROM TO DETAIL", rows, records, selection.damage())


KINDS: dict[str, Callable[[Archive, str | None, str | None], Listing]] = {
    "runs": _runs,
    "nodes": _nodes,
    "files": _files,
    "gaps": _gaps,
}


@click.command("ls", short_help="List runs, nodes, files or gaps.")
@click.argument("words", nargs=-1, metavar=f"[{'|'.join(KINDS)}] [REF]")
@within_option
@archive_option
@json_option
def command(words: tuple[str, ...], within: str | None, archive: str | None, as_json: bool) -> None:
    """List what the archive holds, newest first: all runs, or the parts of REF (the last run by default).

    A run or node is live, has ended, or went silent: its collector stopped without saying goodbye.

    \b
    Examples:
      raykeeper ls
      raykeeper ls nodes my-cluster
    """
    from raykeeper.history.archive import open_archive

    kind, *refs = words if words and words[0] in KINDS else ("runs", *words)
    if len(refs) > 1:
        raise UsageError(f"Cannot list {' '.join(words)!r}. Give one of {', '.join(KINDS)}, then one REF.")
    opened = open_archive(archive)
    listing = KINDS[kind](opened, refs[0] if refs else None, within)
    if as_json:
        print_json(listing.records)
    elif listing.rows:
        print_table(listing.header.split(), listing.rows)
    else:
        say(f"No {kind} in {opened.location}." if kind == "runs" else f"No {kind}.")
    fail_on_damage(listing.damage)
