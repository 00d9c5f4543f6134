"""Reads a bundle back, for `why`, `import` and its own summary. None needs the cluster or its archive."""

from __future__ import annotations

from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import replace
from pathlib import Path

from raykeeper.archive.keys import cluster_name_from
from raykeeper.archive.stores.location import ensure_archive
from raykeeper.archive.stores.protocol import StoreEntry
from raykeeper.bundle.model import SUMMARY, BundleSubject
from raykeeper.bundle.pod_findings import pod_findings
from raykeeper.bundle.restore import folders_in, restore
from raykeeper.bundle.tarball import opened
from raykeeper.diagnose.model import Verdict
from raykeeper.diagnose.rules import CAUSES
from raykeeper.diagnose.text.signs import SignDepth
from raykeeper.diagnose.why import why
from raykeeper.errors import MissingObjectError, RaykeeperError, RefError
from raykeeper.history.archive import Archive
from raykeeper.history.model import Gap
from raykeeper.importer.origins import ImportSource


def why_bundle(path: Path) -> Verdict:
    with opened(path) as (root, manifest):
        verdict = verdict_of(root, manifest.subject)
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


def verdict_of(root: Path, subject: BundleSubject | None) -> Verdict:
    """What befell a pod from outside comes before what Ray made of it."""
    gaps: list[Gap] = []
    verdicts = list(_of_runs(root, subject, gaps))
    of_runs = [found for verdict in verdicts for found in verdict.findings]
    of_pods = pod_findings(root, {(found.cause, found.pod) for found in of_runs}, gaps)
    roots = [found for found in of_pods if CAUSES[found.cause].depth < SignDepth.PROCESS]
    findings = [*roots, *of_runs, *(found for found in of_pods if found not in roots)]
    gaps += [gap for verdict in verdicts for gap in verdict.gaps]
    # Every directory says that it is a redacted copy, which is no news here.
    gaps = [gap for gap in gaps if gap.reason != "redacted"]
    run = next((verdict.run for verdict in sorted(verdicts, key=lambda one: not one.findings)), None)
    return Verdict(tuple(replace(found, more=None) for found in findings), tuple(gaps), run)


def _of_runs(root: Path, subject: BundleSubject | None, gaps: list[Gap]) -> Iterator[Verdict]:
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
