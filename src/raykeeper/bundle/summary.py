"""The pages on top of a bundle: its summary and its stacks. All that they are given has been redacted."""

from __future__ import annotations

import itertools
import re
import textwrap
import time
from collections.abc import Iterator, Mapping, Sequence

from raykeeper.bundle.model import DOCTOR, MANIFEST, STACKS, WHY, BundleManifest, Omission
from raykeeper.diagnose import report as why_telling
from raykeeper.diagnose.model import Verdict
from raykeeper.doctor import report as doctor_telling
from raykeeper.doctor.check import Check
from raykeeper.history import stack_report
from raykeeper.history.archive import Archive
from raykeeper.history.stacks import stacks_of
from raykeeper.host.escapes import printable

_WIDTH = 110
_MOST_NAMED, _MOST_GROUPS, _MOST_GAPS = 5, 40, 10
_MOST_STACK_LINES = 5000
_TITLES = {"failed": "Could not be read", "cut": "Cut short", "withheld": "Withheld"}
CAVEAT = "Patterns cannot catch everything: look through the bundle before you send it."
_LAYOUT = f"""\
{MANIFEST:<14}what this page says of sources, redaction and omissions, in full
{DOCTOR:<14}the checks
{WHY:<14}the findings; `raykeeper why FILE` gives them again, offline
{STACKS:<14}what each worker and driver was doing, if any stacks were recorded
host/         versions, resources, Ray's processes and variables
kubernetes/   pods.txt, objects and events by namespace, and each pod's description and container logs
ray/          Ray's logs by machine and session; `raykeeper import FILE` takes them into an archive"""


def summary(manifest: BundleManifest, checks: Mapping[str, Sequence[Check]], verdict: Verdict | None) -> str:
    sections = {
        "From": "\n".join(manifest.sources) or "Nothing could be reached.",
        "Why": _why(verdict),
        **{f"Doctor, on {where}": doctor_telling.as_text(some, _WIDTH) for where, some in checks.items()},
        "Versions": "\n".join(manifest.versions) or "None could be read.",
        "What is missing": "\n".join(_missing(manifest.omissions)) or "Nothing failed, and nothing was cut.",
        "Redaction": "\n".join(_redactions(manifest.redactions)),
        "Where things are": _LAYOUT,
    }
    parts = [f"raykeeper {manifest.raykeeper_version} support bundle, made {_utc(manifest.time)}"]
    parts += [f"{title}\n{'=' * len(title)}\n{text}" for title, text in sections.items()]
    return "".join(printable(line) + "\n" for line in "\n\n".join(parts).split("\n"))


def stacks_page(archive: Archive) -> str:
    """The last that each run recorded, or nothing if none has any."""
    lines: list[str] = []
    for run in archive.runs():
        report = stacks_of(archive.find(f"{run.cluster}/{run.id}"))
        if report.time is None:
            continue
        lines.append(
            f"Stacks of {run.id}, at {_utc(report.time)}. Innermost call first; > marks the job's code."
        )
        frames = stack_report.as_lines(report, whole=True)
        lines += itertools.islice(frames, _MOST_STACK_LINES)
        if next(frames, None) is not None:
            lines.append("For the rest, import the bundle and run `raykeeper stacks`.")
        lines += ["", *(f"Gap: {gap}" for gap in report.gaps)]
    return "".join(printable(line) + "\n" for line in lines)


def _utc(seconds: float) -> str:
    return time.strftime("%Y-%m-%d %H:%M:%S UTC", time.gmtime(seconds))


def _why(verdict: Verdict | None) -> str:
    if verdict is None:
        return "Not known: it did not finish. Run `raykeeper why` on this file."
    text = why_telling.as_text(verdict.findings, width=_WIDTH) or "No findings in what the bundle holds."
    # Cuts and failures have a section of their own.
    gaps = [gap for gap in verdict.gaps if gap.reason not in _TITLES]
    more = [f"And {len(gaps) - _MOST_GAPS} more in {WHY}."] if len(gaps) > _MOST_GAPS else []
    return "\n".join([text, *(f"Gap: {gap}" for gap in gaps[:_MOST_GAPS]), *more])


def _missing(omissions: Sequence[Omission]) -> Iterator[str]:
    """Two hundred pods that fail alike are one entry."""
    for reason, title in _TITLES.items():
        groups: dict[str, list[Omission]] = {}
        for one in omissions:
            if one.reason == reason:
                groups.setdefault(re.sub(r"\d+", "", one.detail), []).append(one)
        if groups:
            yield f"{title} ({sum(map(len, groups.values()))}):"
        for group in list(groups.values())[:_MOST_GROUPS]:
            lines = [f"{one.subject}: {one.detail}" for one in group[:_MOST_NAMED]]
            if len(group) > _MOST_NAMED:
                lines.append(f"And {len(group) - _MOST_NAMED} more like that, in {MANIFEST}.")
            for line in lines:
                yield textwrap.fill(
                    line,
                    _WIDTH,
                    initial_indent="  ",
                    subsequent_indent="    ",
                    break_on_hyphens=False,
                    break_long_words=False,
                )
        if len(groups) > _MOST_GROUPS:
            yield f"  The rest are in {MANIFEST}."


def _redactions(counts: Mapping[str, int]) -> Iterator[str]:
    yield f"Values removed: {sum(counts.values())}. Kubernetes Secrets were never read."
    yield from (f"  {count:>7}  {rule}" for rule, count in counts.items())
    yield CAVEAT
