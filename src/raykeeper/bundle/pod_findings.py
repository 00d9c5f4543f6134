"""What a bundle's pods say for themselves, in objects, events and their containers' last words."""

from __future__ import annotations

import json
from collections.abc import Collection, Iterator
from dataclasses import replace
from pathlib import Path

from raykeeper.archive.segment import is_too_dense
from raykeeper.bundle.model import DESCRIPTION, KUBERNETES, POD
from raykeeper.bundle.restore import inside
from raykeeper.bundle.sources.pod_text import containers_of
from raykeeper.collect.pods.pod_records import records_of
from raykeeper.diagnose.ends.pod_ends import explain_pod
from raykeeper.diagnose.evidence.pods import match_pods
from raykeeper.diagnose.model import Finding
from raykeeper.diagnose.rules import CAUSES
from raykeeper.diagnose.why import why_text
from raykeeper.history.model import Gap
from raykeeper.kube.resources import Object, dig, name_of

_LAST_WORDS = 64 << 10
_MOST_BYTES = 256 << 20
_MOST_NAMED = 8
# What JSON of the wrong shape raises.
_MISSHAPEN = (ValueError, RecursionError, AttributeError, TypeError, KeyError)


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
