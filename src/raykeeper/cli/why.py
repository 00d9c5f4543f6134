"""`raykeeper why`: says why something died, with the evidence."""

from __future__ import annotations

import contextlib
import os
import shlex
import shutil
import sys
from pathlib import Path
from typing import TYPE_CHECKING, BinaryIO

import click

from raykeeper.cli.options.common import archive_option, json_option, within_option
from raykeeper.cli.output.reports import note_choice_of_run, note_gaps, print_json
from raykeeper.cli.output.terminal import encoded, say
from raykeeper.errors import RaykeeperError
from raykeeper.host.escapes import plain

if TYPE_CHECKING:
    from raykeeper.diagnose.model import Verdict

_MOST_BYTES = 64 << 20


@click.command("why", short_help="Say why it died, with the evidence.")
@click.argument("ref", default="last", metavar="[REF | FILE | -]")
@within_option
@archive_option
@json_option
def command(ref: str, within: str | None, archive: str | None, as_json: bool) -> None:
    """Say what died first, why, what fell with it, and what to do.

    Give a REF as for `logs`, or error text in a file or on standard input: a traceback, a Slurm output
    file, or the output of `kubectl describe`. Text needs no archive, and nor does a support bundle.

    \b
    Examples:
      raykeeper why
      raykeeper why slurm-4242.out
      kubectl describe pod ray-head | raykeeper why -
    """
    from raykeeper.diagnose import report
    from raykeeper.diagnose.why import why
    from raykeeper.history.archive import open_archive

    is_path = ref not in ("-", "last") and os.path.exists(ref)
    verdict = _of_bundle(Path(ref)) if is_path else None
    is_text = verdict is None and (ref == "-" or (is_path and not os.path.isdir(ref)))
    is_a_part = False
    if is_text:
        verdict = _of_text(ref, archive)
    elif verdict is None:
        selection = open_archive(archive).find(ref, within)
        note_choice_of_run(selection, within)
        verdict, is_a_part = why(selection), selection.kind in ("name", "task", "actor", "worker")
    assert verdict is not None
    if as_json:
        print_json(report.as_json(verdict))
        return
    if verdict.findings:
        named = archive and archive != os.environ.get("RAYKEEPER_ARCHIVE")
        options = f" --archive {shlex.quote(archive or '')}" if named else ""
        text = report.as_text(
            verdict.findings, width=min(120, shutil.get_terminal_size((110, 0)).columns), options=options
        )
    elif is_text:
        text = "No findings: no rule knows this text. That does not make it healthy."
    elif any(gap.reason == "damage" for gap in verdict.gaps):
        text = "No findings in what could be read. Part of the run is damaged, and may have held the cause."
    elif is_a_part:
        text = (
            f"No findings: no failure is recorded as having begun in {ref}. Errors that it passed on or "
            f"got past are in its log. For the whole run: raykeeper why {verdict.run}"
        )
    else:
        text = (
            f"No findings: nothing is recorded as having failed in {verdict.run if ref == 'last' else ref}."
        )
    if verdict.ending:
        text += ("\n\n" if verdict.findings else "\n") + verdict.ending
    sys.stdout.buffer.write(encoded(plain(text)) + b"\n")
    sys.stdout.flush()
    note_gaps(verdict.gaps)


def _of_bundle(path: Path) -> Verdict | None:
    from raykeeper.bundle.tarball import is_bundle

    if not is_bundle(path):
        return None
    from raykeeper.bundle.reader import why_bundle

    return why_bundle(path)


def _of_text(path: str, location: str | None) -> Verdict:
    from raykeeper.diagnose.why import why_text
    from raykeeper.history.archive import open_archive

    if path == "-" and sys.stdin.isatty():
        say("Paste the text, then press Ctrl-D.")
    with contextlib.nullcontext(sys.stdin.buffer) if path == "-" else open(path, "rb") as file:
        data = _end_of(file)
    source = "stdin" if path == "-" else path
    try:
        return why_text(data, source, open_archive(location) if _may_hold_ids(data) else None)
    except RaykeeperError as error:
        say(f"{error} Going by the text alone.")
        return why_text(data, source)


def _may_hold_ids(data: bytes) -> bool:
    letters = data.replace(b"\0", b"").lower()
    return b"id" in letters or b"raysubmit" in letters


def _end_of(file: BinaryIO) -> bytes:
    data = b""
    while chunk := file.read(_MOST_BYTES):
        data = (data + chunk)[-_MOST_BYTES:]
    return data
