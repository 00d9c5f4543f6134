from __future__ import annotations

import sys
import time
from typing import TYPE_CHECKING

import click

from raykeeper.cli.options import archive_option, within_option
from raykeeper.cli.reports import fail_on_damage, note_gaps
from raykeeper.cli.terminal import TerminalFilter, one_line, say
from raykeeper.errors import DamageError, RaykeeperError, RefError

if TYPE_CHECKING:
    from raykeeper.history.archive import Archive
    from raykeeper.history.logfile import LogFile
    from raykeeper.history.selection import Selection

_FIRST_FLUSH_PATIENCE = 10.0
_BUCKET_POLL = 1.0


class Printer:
    """A pipe gets the bytes as they are. With several logs, each gets a heading, as with `tail`."""

    def __init__(self, *, headings: bool) -> None:
        self._headings = headings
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
                self._put_text(f"==> {(log.node or log.place)[:12]}/{one_line(log.name)} <==\n")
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
        self._put(text.encode(sys.stdout.encoding, "backslashreplace"))

    def _put(self, data: bytes) -> None:
        sys.stdout.buffer.write(data)
        sys.stdout.buffer.flush()


@click.command("logs", short_help="Print the logs of a run, node, job or worker.")
@click.argument("ref", default="last")
@click.option("--file", "pattern", metavar="GLOB", help="Print these of REF's files, not its usual output.")
@click.option("-n", "--tail", metavar="N", type=click.IntRange(0), help="Only the last N lines of each file.")
@click.option("-f", "--follow", "following", is_flag=True, help="Keep printing until the logs end.")
@within_option
@archive_option
def command(
    ref: str, pattern: str | None, tail: int | None, following: bool, within: str | None, archive: str | None
) -> None:
    """Print REF's output: a run's or a job's drivers, a worker's stdout and stderr, or a node's raylet.

    REF is `last` (the default), a cluster, a run, a node, worker, job or submission id, the start of one,
    or IP:PID. A single file goes to a pipe byte for byte.

    \b
    Examples:
      raykeeper logs 450d190a
      raykeeper logs 10.0.0.7:426 --tail 50
      raykeeper logs last --file 'gcs_server.*' -f
    """
    from raykeeper.history.archive import open_archive
    from raykeeper.history.following import follow

    opened = open_archive(archive)
    selection = _find_soon(opened, ref, within) if following else opened.find(ref, within)
    logs = selection.output(pattern)
    if not logs and not (following and selection.state != "ended"):
        note_gaps(selection.gaps())
        fail_on_damage(selection.damage())
        raise RaykeeperError(_nothing_to_print(selection, pattern))
    printer = Printer(headings=len(logs) > 1)
    damage = []
    try:
        if following:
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
    if not any(log.size for log in logs):
        say(f"{', '.join(log.name for log in logs[:3])}: empty.")
    note_gaps(selection.gaps(logs))
    fail_on_damage([*selection.damage(), *damage])


def _find_soon(archive: Archive, ref: str, within: str | None) -> Selection:
    """What has only just started is a flush away from the archive."""
    deadline = time.monotonic() + _FIRST_FLUSH_PATIENCE
    while True:
        try:
            return archive.find(ref, within)
        except RefError as error:
            if error.candidates or time.monotonic() > deadline:
                raise
        time.sleep(0.5)


def _nothing_to_print(selection: Selection, pattern: str | None) -> str:
    subject = f"{selection.kind} {selection.id}"
    advice = "`raykeeper ls files` with the same REF lists its files, and --file GLOB prints them."
    if pattern is not None:
        return f"No file of {subject} matches {pattern!r}. {advice}"
    if selection.kind == "run":
        return (
            f"No driver output in {subject}. Ray keeps it only for submitted jobs; `raykeeper run` keeps it "
            "for any command. For what tasks and actors printed, add --file 'worker-*'."
        )
    return f"No output of {subject}. {advice}"
