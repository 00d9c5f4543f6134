"""Scores `raykeeper why` on generated programs: python -m tests.verdicts --help."""

from __future__ import annotations

import sys
import time
from pathlib import Path

import click

from tests.testbed.tools import Unavailable
from tests.verdicts.fixtures import make_fixture
from tests.verdicts.generator import generate
from tests.verdicts.hangs import record_hangs
from tests.verdicts.recording import record
from tests.verdicts.scoring import report
from tests.verdicts.truths import recordings_in

_EXISTING = click.Path(exists=True, file_okay=False, resolve_path=True, path_type=Path)
_venv = click.option(
    "--venv",
    type=_EXISTING,
    default=sys.prefix,
    help="That of another checkout, to record with its raykeeper.",
)


@click.group()
def main() -> None:
    """Score `raykeeper why` on programs whose true cause is known."""


@main.command()
@click.argument("directory", type=click.Path(file_okay=False, path_type=Path))
@click.option("--seed", default=1)
@click.option("--count", default=100, type=click.IntRange(1), help="How many programs.")
@click.option("--libraries", type=_EXISTING, required=True, help="What Data, Serve, Train and Tune import.")
@_venv
def run(directory: Path, seed: int, count: int, libraries: Path, venv: Path) -> None:
    """Generate programs, record them into DIRECTORY, and score them."""
    began, sessions, recordings = time.monotonic(), generate(seed, count), []
    for session in sessions:
        try:
            recordings.append(record(session, directory, venv, libraries))
        except Unavailable as lack:
            raise click.ClickException(str(lack)) from None
        seconds = time.monotonic() - began
        click.echo(f"{len(recordings)} of {len(sessions)} clusters recorded in {seconds:.0f} s", err=True)
    click.echo(f"Seed {seed}: {count} programs, kept in {directory}. An import of their logs is scored too.")
    report(recordings)


@main.command()
@click.argument("directory", type=click.Path(file_okay=False, path_type=Path))
@click.option("--seed", default=1)
@click.option("--libraries", type=_EXISTING, help="With torch there, ranks hang too.")
@_venv
def hangs(directory: Path, seed: int, libraries: Path | None, venv: Path) -> None:
    """Record programs that hang or are slow into DIRECTORY, and score them."""
    try:
        report([record_hangs(directory, seed, libraries, venv)])
    except Unavailable as lack:
        raise click.ClickException(str(lack)) from None


@main.command()
@click.argument("recording", type=_EXISTING)
@click.argument("name")
@_venv
def fixture(recording: Path, name: str, venv: Path) -> None:
    """Keep one recording among the tests, as NAME."""
    try:
        click.echo(make_fixture(recording, name, venv))
    except ValueError as error:
        raise click.ClickException(str(error)) from None


@main.command()
@click.argument("directories", nargs=-1, required=True, type=_EXISTING)
def score(directories: tuple[Path, ...]) -> None:
    """Score recordings again. It starts no cluster."""
    recordings = [recording for directory in directories for recording in recordings_in(directory)]
    if not recordings:
        raise click.ClickException("there is no truth.json under that directory")
    report(recordings)


if __name__ == "__main__":
    main()
