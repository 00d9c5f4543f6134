"""Reads a bundle back, for `why`, `import` and its own summary. None needs the cluster or its archive.

Beside its runs, its pods speak for themselves: in objects, events and their containers' last words.
"""

from __future__ import annotations

import json
from collections.abc import Callable, Collection, Iterable, Iterator, Sequence
from dataclasses import replace
from pathlib import Path

from raykeeper.archive.keys import cluster_name_from
from raykeeper.archive.segment import is_too_dense
from raykeeper.archive.stores.location import ensure_archive
from raykeeper.archive.stores.protocol import StoreEntry
from raykeeper.bundle.model import DESCRIPTION, KUBERNETES, POD, SUMMARY, BundleSubject
from raykeeper.bundle.restore import folders_in, inside, restore
from raykeeper.bundle.sources.pod_text import containers_of
from raykeeper.bundle.tarball import opened
from raykeeper.collect.pods.pod_records import records_of
from raykeeper.diagnose.ends.pod_ends import explain_pod
from raykeeper.diagnose.evidence.pods import match_pods
from raykeeper.diagnose.model import Finding, Verdict
from raykeeper.diagnose.rules import CAUSES
from raykeeper.diagnose.text.signs import SignDepth
from raykeeper.diagnose.why import why, why_text
from raykeeper.errors import MissingObjectError, RaykeeperError, RefError
from raykeeper.history.archive import Archive
from raykeeper.history.model import Gap
from raykeeper.importer.origins import ImportSource
from raykeeper.kube.resources import Object, dig, name_of

_LAST_WORDS = 64 << 10
_MOST_BYTES = 256 << 20
_MOST_NAMED = 8
# What JSON of the wrong shape raises.
_MISSHAPEN = (ValueError, RecursionError, AttributeError, TypeError, KeyError)


def why_bundle(path: Path) -> Verdict:
    with opened(path) as (root, manifest):
        verdict = verdict_of(root, manifest.subject, *archive_of(root))
    reasons = [one.reason for one in manifest.omissions]
    counts = f"{reasons.count('failed')} failed, {reasons.count('cut')} cut"
    lacks = [Gap("bundle", f"Parts of the bundle are missing ({counts}). Its {SUMMARY} lists them.")]
    return replace(verdict, gaps=(*lacks, *verdict.gaps)) if {"failed", "cut"} & {*reasons} else verdict


def bundled_sources(path: Path, complain: Callable[[str], None]) -> Iterator[ImportSource]:
    """Folders for `restore`."""
    try:
        with opened(path) as (root, _):
            folders = folders_in(root)
            for folder in folders:
                yield ImportSource(folder, str(path / folder.relative_to(root)))
        if not folders:
            complain(f"The bundle {path} holds none of Ray's logs. Its {SUMMARY} says why.")
    except RaykeeperError as error:
        complain(str(error))


def archive_of(root: Path) -> tuple[Archive, list[Gap]]:
    """An unpacked bundle's runs, in memory, and the directories that could not be read."""
    store, damage = MemoryStore("the bundle"), []
    ensure_archive(store)
    for folder in folders_in(root):
        try:
            restore(store, None, folder, fresh=True)
        except RaykeeperError as error:
            damage.append(Gap("damage", f"{folder.relative_to(root)}: {error}"))
    return Archive(store), damage


def verdict_of(root: Path, subject: BundleSubject | None, archive: Archive, damage: Sequence[Gap]) -> Verdict:
    """What befell a pod from outside comes before what Ray made of it."""
    gaps = list(damage)
    verdicts = list(_of_runs(archive, subject, gaps))
    of_runs = [found for verdict in verdicts for found in verdict.findings]
    of_pods = pod_findings(root, {(found.cause, found.pod) for found in of_runs}, gaps)
    roots = [found for found in of_pods if CAUSES[found.cause].depth < SignDepth.PROCESS]
    findings = [*roots, *of_runs, *(found for found in of_pods if found not in roots)]
    gaps += [gap for verdict in verdicts for gap in verdict.gaps]
    # Every directory says that it is a redacted copy, which is no news here.
    gaps = [gap for gap in gaps if gap.reason != "redacted"]
    run = next((verdict.run for verdict in sorted(verdicts, key=lambda one: not one.findings)), None)
    return Verdict(tuple(replace(found, more=None) for found in findings), tuple(gaps), run)


def _of_runs(archive: Archive, subject: BundleSubject | None, gaps: list[Gap]) -> Iterator[Verdict]:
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


class MemoryStore:
    """A store that lasts as long as one look at a bundle, so that looking leaves nothing behind."""

    is_default = False
    is_remote = False

    def __init__(self, location: str) -> None:
        self.location = location
        self._objects: dict[str, bytes] = {}

    def put(self, key: str, data: bytes | Iterable[bytes]) -> None:
        self._objects[key] = data if isinstance(data, bytes) else b"".join(data)

    def get(self, key: str, start: int = 0, end: int | None = None) -> bytes:
        if key not in self._objects:
            raise MissingObjectError(f"{self.location} has no {key}.")
        return self._objects[key][start:end]

    def entries(self, prefix: str) -> list[StoreEntry]:
        start = f"{prefix}/" if prefix else ""
        return sorted(
            StoreEntry(key, len(data), 0.0) for key, data in self._objects.items() if key.startswith(start)
        )

    def folders(self, prefix: str) -> list[str]:
        below = (entry.key.removeprefix(f"{prefix}/").partition("/") for entry in self.entries(prefix))
        return sorted({name for name, slash, _ in below if slash})

    def delete(self, keys: Sequence[str]) -> None:
        for key in keys:
            self._objects.pop(key, None)

    def sweep(self, prefix: str, before: float) -> None:
        """Nothing here is hidden from a listing."""


def pod_findings(root: Path, told: Collection[tuple[str, str | None]], gaps: list[Gap]) -> list[Finding]:
    """One for each cause, however many pods it befell. `told` are causes and pods that need no repeating."""
    by_cause: dict[str, dict[str, Finding]] = {}
    for namespace in sorted(root.glob(f"{KUBERNETES}/*/pods")):
        try:
            for name, found in _in_namespace(root, namespace.parent):
                if (found.cause, name) not in told:
                    by_cause.setdefault(found.cause, {}).setdefault(name, found)
        except _MISSHAPEN:
            gaps.append(Gap("damage", f"The objects in {namespace.parent.relative_to(root)} cannot be read."))
    findings = []
    for by_pod in by_cause.values():
        (name, first), *rest = by_pod.items()
        others = [f"pod {other}" for other, _ in rest[: _MOST_NAMED - 1]]
        others += [f"and {len(by_pod) - _MOST_NAMED} more"] if len(by_pod) > _MOST_NAMED else []
        subject = f"pod {name}"
        findings.append(
            replace(first, subject=subject, pod=name, count=len(by_pod), casualties=(subject, *others))
        )
    return sorted(findings, key=lambda found: CAUSES[found.cause].depth)


def _in_namespace(root: Path, namespace: Path) -> Iterator[tuple[str, Finding]]:
    folders = sorted(path.parent for path in namespace.glob(f"pods/*/{DESCRIPTION}"))
    pods = {folder: _object(root, folder / POD) for folder in folders}
    events = _object(root, namespace / "events.json").get("items", ())
    fetched = max((folder / DESCRIPTION).stat().st_mtime for folder in folders) if folders else 0.0
    _, evidence = match_pods(records_of(filter(None, pods.values()), events, fetched), ())
    ends = {pod.last.name: explain_pod(pod) for pod in evidence}
    for folder, pod in pods.items():
        containers, end = containers_of(pod), ends.get(name_of(pod))
        found = [end] if end else []
        for spec, status in containers:
            for state, suffix in (("state", "log"), ("lastState", "previous.log")):
                if dig(status, state, "terminated", "exitCode"):
                    found += _in_text(root, folder / Path(f"{spec.get('name')}.{suffix}").name)[:1]
        # Warnings from a pod's start, such as a failed probe, outlive the trouble by an hour.
        if not end and not (containers and all(_is_well(status) for _, status in containers)):
            found += _in_text(root, folder / DESCRIPTION)
        yield from ((folder.name, one) for one in found)


def _in_text(root: Path, path: Path) -> tuple[Finding, ...]:
    data = _read(root, path)
    cut = data.find(b"\n", len(data) - _LAST_WORDS) + 1 if len(data) > _LAST_WORDS else 0
    skipped = data.count(b"\n", 0, cut)
    return tuple(
        replace(found, evidence=tuple(replace(q, line=q.line and q.line + skipped) for q in found.evidence))
        for found in why_text(data[cut:], str(path.relative_to(root))).findings
    )


def _is_well(status: Object) -> bool:
    done = dig(status, "state", "terminated", "exitCode") == 0
    return bool(status.get("ready") or done) and not status.get("restartCount")


def _object(root: Path, path: Path) -> Object:
    if is_too_dense(text := _read(root, path)):
        raise ValueError("too many values")
    found: Object = json.loads(text or b"{}")
    return found


def _read(root: Path, path: Path) -> bytes:
    if (real := inside(root, str(path.relative_to(root)))) is None:
        return b""
    with real.open("rb") as file:
        file.seek(max(0, real.stat().st_size - _MOST_BYTES))
        return file.read()
