"""`raykeeper logs`: prints the logs of a run, node, job, worker, actor or task."""

from __future__ import annotations

import sys
from collections.abc import Mapping
from datetime import datetime
from typing import TYPE_CHECKING

import click

from raykeeper.cli.options.common import archive_option, within_option
from raykeeper.cli.output.reports import fail_on_damage, note_backlog, note_choice_of_run, note_gaps
from raykeeper.cli.output.terminal import encoded, say
from raykeeper.errors import DamageError, RaykeeperError
from raykeeper.host.escapes import TerminalFilter, one_line
from raykeeper.raycompat.logs.layout import MARKERS

if TYPE_CHECKING:
    from raykeeper.history.logfile import LogFile
    from raykeeper.history.selection import Selection
    from raykeeper.history.state.run_state import TaskLog

_BUCKET_POLL = 1.0


class LogPrinter:
    """Writes logs to standard output.

    A pipe gets the bytes as they are. With several logs, each gets a heading, as with `tail`.
    """

    def __init__(self, names: Mapping[str, str], *, headings: bool) -> None:
        """`names` are those of workers, by their ids."""
        self._names, self._headings = names, headings
        self._filter = TerminalFilter() if sys.stdout.isatty() else None
        self._current: str | None = None
        self._mid_line = False

    def write(self, log: LogFile, chunk: bytes) -> None:
        key = f"{log.place}/{log.name}"
        if key != self._current:
            if self._current is not None:
                self.finish()
                self._headings = True
                self._put(b"\n\n" if self._mid_line else b"\n")
            if self._headings:
                name = self._names.get(log.labels.get("worker", ""))
                self._put_text(f"==> {_label(log)}{f' ({name})' if name else ''} <==\n")
            self._current = key
        if self._filter:
            self._put_text(self._filter.feed(chunk))
        else:
            self._put(chunk)
        self._mid_line = not chunk.endswith(b"\n")

    def finish(self) -> None:
        if self._filter:
            self._put_text(self._filter.finish())

    def _put_text(self, text: str) -> None:
        self._put(encoded(text))

    def _put(self, data: bytes) -> None:
        sys.stdout.buffer.write(data)
        sys.stdout.buffer.flush()


@click.command("logs", short_help="Print the logs of a run, node, job, worker, actor or task.")
@click.argument("ref", default="last")
@click.option("--file", "pattern", metavar="GLOB", help="Print these of REF's files, not its usual output.")
@click.option("-n", "--tail", metavar="N", type=click.IntRange(0), help="Only the last N lines of each file.")
@click.option("-f", "--follow", "following", is_flag=True, help="Keep printing until the logs end.")
@click.option("--rank", metavar="N", type=click.IntRange(0), help="Only the workers that had this rank.")
@click.option(
    "--merge", is_flag=True, help="Interleave the files by time. Of a run or job, those of its ranks."
)
@within_option
@archive_option
def command(
    ref: str,
    pattern: str | None,
    tail: int | None,
    following: bool,
    rank: int | None,
    merge: bool,
    within: str | None,
    archive: str | None,
) -> None:
    """Print REF's output: a run's or a job's drivers, a worker's stdout and stderr, or a node's raylet.

    REF is `last` (the default), a cluster, a run, a node, worker, job, submission, actor, task or lease id,
    the start of one, IP:PID, or the name of a trial, deployment, replica, actor or task.
    A task's output is its part of its worker's.
    A single file goes to a pipe byte for byte.

    \b
    Examples:
      raykeeper logs 450d190a
      raykeeper logs 10.0.0.7:426 --tail 50
      raykeeper logs --rank 1
      raykeeper logs last --file 'gcs_server.*' -f
      raykeeper logs last --merge --file 'raylet.*' --tail 200
    """
    from raykeeper.history.archive import open_archive
    from raykeeper.history.follow import find_soon, follow
    from raykeeper.history.selection import parts_of_task

    if merge and following:
        raise click.UsageError(
            "--merge cannot follow, since a slower node may yet send earlier lines. "
            "Use -f alone to see lines as they arrive, or --merge --tail N for the latest in order."
        )
    opened = open_archive(archive)
    selection = find_soon(opened, ref, within) if following else opened.find(ref, within)
    if selection.earlier:
        before = "/".join(selection.earlier[0].view.key)
        say(f"Ray has restarted in that pod. This is its last run. For the one before, add --in {before}")
    if rank is not None:
        selection = selection.of_rank(rank)
    else:
        note_choice_of_run(selection, within)
    is_of_ranks = merge and not pattern and selection.kind in ("run", "job", "submission")
    logs = (selection.ranks() if is_of_ranks else []) or selection.output(pattern)
    is_named = selection.kind == "name" or is_of_ranks
    named = selection.view.names().by_worker if is_named else {}
    names = {worker: one_line(known.labels[0]) for worker, known in named.items() if known.labels}
    if not logs and not (following and selection.state != "ended"):
        note_gaps(selection.gaps())
        fail_on_damage(selection.damage())
        raise RaykeeperError(_nothing_to_print(selection, pattern))
    parts = (
        parts_of_task(selection, say, following=following) if selection.kind == "task" and not pattern else []
    )
    printer = LogPrinter(names, headings=len(logs) > 1)
    damage = []
    try:
        if merge:
            damage = _print_merged(selection, logs, parts, tail, names)
        elif parts:
            for part in parts:
                for chunk in part.stream(tail):
                    printer.write(part.log, chunk)
        elif following:
            slower = {"poll": _BUCKET_POLL} if opened.store.is_remote else {}
            for log, chunk in follow(selection, pattern, tail, say, **slower):
                printer.write(log, chunk)
            logs = selection.output(pattern)
        else:
            for log in logs:
                try:
                    for chunk in log.stream(tail):
                        printer.write(log, chunk)
                except DamageError as error:
                    damage.append(str(error))
    finally:
        printer.finish()
    if parts and all(part.start == part.end for part in parts):
        say(f"Task {selection.id} printed nothing.")
    elif not any(log.size for log in logs):
        say(f"{', '.join(log.name for log in logs[:3])}: empty.")
    note_gaps(selection.gaps(logs))
    note_backlog(selection.backlog(logs))
    fail_on_damage([*selection.damage(), *damage])


def _print_merged(
    selection: Selection,
    logs: list[LogFile],
    slices: list[TaskLog],
    tail: int | None,
    names: Mapping[str, str],
) -> list[str]:
    """Gives the damage that it met."""
    from raykeeper.history.merge import LogPart, MergedLogs

    parts = [LogPart.of_task(one, tail) for one in slices] or [LogPart.of_log(log, tail) for log in logs]
    merged = MergedLogs(parts, selection.view.opened(selection.view.places))
    known = {part.log: names.get(part.log.labels.get("worker", "")) for part in parts}
    labels = {log: encoded(f"{name or _label(log)}: ") for log, name in known.items()}
    terminal = TerminalFilter() if sys.stdout.isatty() else None
    write, whole = sys.stdout.buffer.write, True
    for time, log, line in merged.timed_lines():
        label = labels[log] if whole else b""
        if label and known[log]:
            if line.startswith(MARKERS) and line.endswith(b"\n"):
                continue
            label = f"{datetime.fromtimestamp(time):%H:%M:%S} ".encode() + label
        whole = line.endswith(b"\n")
        if terminal:  # A colour ends with its line, since the next may be another file's.
            write(label + encoded(terminal.feed(line) + (terminal.finish() if whole else "")))
        else:
            write(label + line)
    sys.stdout.buffer.flush()
    if (guessed := sorted(merged.zones.guessed)) and len(parts) > 1:
        nodes = ", ".join(place[:12] for place in guessed[:3]) + (" and others" if guessed[3:] else "")
        say(f"The logs do not show the time zone of {nodes}. UTC{merged.zones.usual / 3600:+g} was assumed.")
    return merged.damage


def _label(log: LogFile) -> str:
    return one_line(f"{(log.node or log.place)[:12]}/{log.name}")


def _nothing_to_print(selection: Selection, pattern: str | None) -> str:
    subject = selection.id if selection.kind == "name" else f"{selection.kind} {selection.id}"
    advice = "`raykeeper ls files` with the same REF lists its files, and --file GLOB prints them."
    if any(place.has_expired for place in selection.view.places):
        what = "output" if pattern is None else f"file that matches {pattern!r}"
        return f"No {what} is left of {subject}. It may have expired, as the older part of the run has."
    if pattern is not None:
        return f"No file of {subject} matches {pattern!r}. {advice}"
    if selection.kind == "run" and any(one.dropped_logs for one in selection.directories()):
        return f"No driver output is left in {subject}: a job was removed on request."
    if selection.kind == "run":
        return (
            f"No driver output in {subject}. Ray keeps it only for submitted jobs; `raykeeper run` keeps it "
            "for any command. For what tasks and actors printed, add --file 'worker-*'."
        )
    if selection.kind in ("task", "actor"):
        return (
            f"No output of {subject}: it never reached a worker, or that worker's node was not recorded. "
            f"`raykeeper ls {selection.kind}s {selection.id} --json` shows what Ray knew of it."
        )
    return f"No output of {subject}. {advice}"
