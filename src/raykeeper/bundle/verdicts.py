"""`why`, of an unpacked bundle. The summary uses this too, so both always say the same."""

from __future__ import annotations

import contextlib
import json
from collections.abc import Iterator
from dataclasses import replace
from pathlib import Path

from raykeeper.archive.keys import cluster_name_from
from raykeeper.archive.location import ensure_archive
from raykeeper.bundle.describing import containers_of
from raykeeper.bundle.memory import MemoryStore
from raykeeper.bundle.model import DESCRIPTION, KUBERNETES, POD, Subject
from raykeeper.bundle.restoring import folders_in, inside, restore
from raykeeper.diagnose.model import Finding, Verdict
from raykeeper.diagnose.rules import CAUSES
from raykeeper.diagnose.signs import Depth
from raykeeper.diagnose.why import why, why_text
from raykeeper.errors import RaykeeperError, RefError
from raykeeper.history.archive import Archive
from raykeeper.history.model import Gap
from raykeeper.kube.resources import Object, dig

_LAST_WORDS = 64 << 10
_MOST_BYTES = 8 << 20
_MOST_NAMED = 8


def verdict_of(root: Path, subject: Subject | None) -> Verdict:
    """What befell a pod from outside comes before what Ray made of it."""
    gaps: list[Gap] = []
    verdicts = list(_of_runs(root, subject, gaps))
    of_pods = _of_pods(root)
    outside = [found for found in of_pods if CAUSES[found.cause].depth < Depth.PROCESS]
    of_runs = [found for verdict in verdicts for found in verdict.findings]
    told = {found.cause for found in of_runs}
    findings = [*outside, *of_runs, *(f for f in of_pods if f not in outside and f.cause not in told)]
    gaps += [gap for verdict in verdicts for gap in verdict.gaps]
    # Every directory says that it is a redacted copy, which is no news here.
    gaps = [gap for gap in gaps if gap.reason != "redacted"]
    run = next((verdict.run for verdict in sorted(verdicts, key=lambda one: not one.findings)), None)
    return Verdict(tuple(replace(found, more=None) for found in findings), tuple(gaps), run)


def _of_runs(root: Path, subject: Subject | None, gaps: list[Gap]) -> Iterator[Verdict]:
    store = MemoryStore("the bundle")
    ensure_archive(store)
    for folder in folders_in(root):
        try:
            restore(store, None, folder, fresh=True)
        except RaykeeperError as error:
            gaps.append(Gap("damage", f"{folder.relative_to(root)}: {error}"))
    archive = Archive(store)
    runs = archive.runs()
    asked = [run for run in runs if subject and run.id == cluster_name_from(subject.run)]
    for run in asked or runs:
        name = f"{run.cluster}/{run.id}"
        selection = archive.find(name)
        if asked and subject and subject.id:
            try:
                selection = archive.find(subject.id, name)
            except RefError:
                gaps.append(Gap("cut", f"{subject.id} is not in the bundle, so its whole run was examined."))
        yield why(selection)


def _of_pods(root: Path) -> list[Finding]:
    """One finding for each cause, however many pods it befell."""
    by_cause: dict[str, list[Finding]] = {}
    for path in sorted(root.glob(f"{KUBERNETES}/*/pods/*/{DESCRIPTION}")):
        for found in _of_pod(root, path.parent):
            by_cause.setdefault(found.cause, []).append(replace(found, subject=f"pod {path.parent.name}"))
    findings = []
    for same in by_cause.values():
        pods = list(dict.fromkeys(found.subject for found in same))
        more = [f"and {len(pods) - _MOST_NAMED} more"] if len(pods) > _MOST_NAMED else []
        findings.append(replace(same[0], count=len(pods), casualties=(*pods[:_MOST_NAMED], *more)))
    return sorted(findings, key=lambda found: CAUSES[found.cause].depth)


def _of_pod(root: Path, folder: Path) -> Iterator[Finding]:
    def findings_in(name: str, most: int) -> tuple[Finding, ...]:
        data = _read(folder, name)
        cut = data.find(b"\n", len(data) - most) + 1 if len(data) > most else 0
        # Blank lines keep the numbers of those after them right.
        text = b"\n" * data.count(b"\n", 0, cut) + data[cut:]
        return why_text(text, str(folder.relative_to(root) / name)).findings

    pod: Object = {}
    with contextlib.suppress(ValueError, RecursionError):
        pod = json.loads(_read(folder, POD))
    try:
        containers = containers_of(pod)
    except (AttributeError, TypeError):
        containers = []
    for spec, status in containers:
        for state, suffix in (("state", "log"), ("lastState", "previous.log")):
            if dig(status, state, "terminated", "exitCode"):
                yield from findings_in(f"{spec.get('name')}.{suffix}", _LAST_WORDS)[:1]
    # Warnings from a pod's start, such as a failed probe, outlive the trouble by an hour.
    if not containers or not all(_is_well(status) for _, status in containers):
        yield from findings_in(DESCRIPTION, _LAST_WORDS)


def _is_well(status: Object) -> bool:
    done = dig(status, "state", "terminated", "exitCode") == 0
    return bool(status.get("ready") or done) and not status.get("restartCount")


def _read(folder: Path, name: str) -> bytes:
    if (path := inside(folder, name)) is None:
        return b""
    with path.open("rb") as file:
        file.seek(max(0, path.stat().st_size - _MOST_BYTES))
        return file.read()
