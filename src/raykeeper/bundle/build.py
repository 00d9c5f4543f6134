"""Makes a bundle: gathers within the limits, asks `why` of the result, and packs it under a summary."""

from __future__ import annotations

import os
import sys
import tempfile
import time
from collections.abc import Callable, Sequence
from concurrent.futures import wait
from dataclasses import dataclass
from pathlib import Path

from raykeeper.bundle import tarball
from raykeeper.bundle.draft import BundleDraft, as_json
from raykeeper.bundle.model import (
    DOCTOR,
    FORMAT,
    MANIFEST,
    STACKS,
    SUMMARY,
    WHY,
    BundleLimits,
    BundleManifest,
    BundleSubject,
)
from raykeeper.bundle.reader import archive_of, verdict_of
from raykeeper.bundle.sources.archived_run import ArchiveSource
from raykeeper.bundle.sources.host import host_tasks, learn_secrets
from raykeeper.bundle.sources.kube_objects import KubeObjects
from raykeeper.bundle.sources.kubernetes import KubernetesSource
from raykeeper.bundle.summary import stacks_page, summary
from raykeeper.bundle.task_pool import GatherStage, GatherTask, TaskPool
from raykeeper.diagnose import report as why_report
from raykeeper.diagnose.model import Verdict
from raykeeper.doctor import report as doctor_report
from raykeeper.doctor.check import Check, unknown
from raykeeper.doctor.host.groups import host_groups
from raykeeper.doctor.host.other_clusters import SupervisedNodes
from raykeeper.doctor.kubernetes import runner
from raykeeper.doctor.runner import examine
from raykeeper.errors import RaykeeperError, error_text
from raykeeper.history.selection import Selection
from raykeeper.host.tcp_probe import Deadline
from raykeeper.kube.client import KubeClient
from raykeeper.raycompat.process.options import StartOptions
from raykeeper.redact.redactor import Redactor
from raykeeper.threads import in_background
from raykeeper.version import VERSION
from raykeeper.wording import size_text

_GATHERING = 0.8  # Of the time allowed. The rest is for `why`.
_HOST_DOCTOR_SECONDS, _KUBERNETES_DOCTOR_SECONDS = 5.0, 30.0

Checks = dict[str, Sequence[Check]]


@dataclass(frozen=True, kw_only=True)
class BundleRequest:
    """What to put in a bundle.

    Without a selection, the archive gives the Kubernetes clusters' runs, or else its newest.
    """

    limits: BundleLimits
    patterns: Sequence[str] = ()
    archive: str | None = None
    selection: Selection | None = None
    host: bool = False
    temp_dirs: Sequence[Path] = ()
    supervised: SupervisedNodes = tuple
    client: KubeClient | None = None
    ray_cluster: str | None = None
    platform_namespace: str | None = None


def make_bundle(order: BundleRequest, target: Path, progress: Callable[[str], None]) -> BundleManifest:
    started, redactor = time.monotonic(), Redactor(order.patterns)
    learn_secrets(redactor, os.environ)
    with (
        tarball.creating(target) as file,
        tempfile.TemporaryDirectory(prefix="raykeeper-bundle-", ignore_cleanup_errors=True) as scratch,
    ):
        draft, checks = BundleDraft(Path(scratch), order.limits, redactor), Checks()
        TaskPool(draft, _tasks(draft, order, checks)).run(
            lambda: (time.monotonic() - started) / (order.limits.seconds * _GATHERING),
            lambda done, known: progress(f"Gathering: {done} of {known} parts, {size_text(draft.size)}"),
        )
        try:
            draft.remove_late_secrets()
        except OSError as failure:
            draft.disk_error = failure
        if error := draft.disk_error:
            raise RaykeeperError(
                f"Cannot gather the bundle in {Path(scratch).parent}: {error.strerror}. "
                "Set TMPDIR to a larger disk, or lower --max-size."
            )
        progress("Looking for causes")
        subject = _subject(draft, order.selection)
        verdict = _verdict(draft, subject, started + order.limits.seconds)
        manifest = _finish(draft, subject, checks.copy(), verdict)
        progress("Packing")
        tarball.pack(draft.root, draft.paths, file)
    return manifest


def _tasks(draft: BundleDraft, order: BundleRequest, checks: Checks) -> list[GatherTask]:
    archived, selection = ArchiveSource(draft, order.archive), order.selection
    tasks, source = [], None

    def doctor(where: str, look: Callable[[], Sequence[Check]]) -> GatherTask:
        checks[where] = [unknown("doctor", "The checks did not finish.")]
        return GatherTask(f"doctor, on {where}", lambda _: checks.update({where: look()}), GatherStage.ASIDE)

    if client := order.client:
        source = KubernetesSource(
            draft, archived, KubeObjects(client, order.ray_cluster, order.platform_namespace)
        )
        tasks += [*source.tasks(), doctor("Kubernetes", lambda: _examine_kubernetes(client, order))]
    if order.host and sys.platform != "linux":
        draft.omit("failed", "this host", "Only a Linux host can be examined.")
    elif order.host:
        tasks += host_tasks(draft, archived, order.temp_dirs, selection.view.key.run if selection else None)
        tasks.append(doctor("this host", lambda: _examine_host(order)))
    if selection:
        return [*tasks, GatherTask("the archive", lambda _: archived.take(selection))]
    choose = source.its_runs if source else lambda runs: runs[:1]
    return [*tasks, *archived.tasks(choose)]


def _examine_host(order: BundleRequest) -> Sequence[Check]:
    deadline = Deadline.after(min(_HOST_DOCTOR_SECONDS, order.limits.seconds / 2))
    options = StartOptions(tuple(f"--temp-dir={path.absolute()}" for path in order.temp_dirs[:1]))
    return examine(host_groups(options, order.archive, os.environ, deadline, order.supervised), deadline)


def _examine_kubernetes(client: KubeClient, order: BundleRequest) -> Sequence[Check]:
    seconds = min(_KUBERNETES_DOCTOR_SECONDS, order.limits.seconds / 2)
    return runner.examine(
        client, order.ray_cluster, platform_namespace=order.platform_namespace, seconds=seconds
    )


def _subject(draft: BundleDraft, selection: Selection | None) -> BundleSubject | None:
    if selection is None:
        return None
    return BundleSubject(
        draft.clean(selection.view.key.run), None if selection.kind == "run" else draft.clean(selection.id)
    )


def _verdict(draft: BundleDraft, subject: BundleSubject | None, deadline: float) -> Verdict | None:
    """Also adds the page of stacks, which is read from the same copy of the runs."""
    pages = []

    def read_back() -> Verdict:
        archive, damage = archive_of(draft.root)
        pages.append(stacks_page(archive))
        return verdict_of(draft.root, subject, archive, damage)

    call = in_background(read_back)
    is_done = wait([call], max(1.0, deadline - time.monotonic())).done
    if any(pages):
        draft.add_derived("", STACKS, pages[0].encode())
    if not is_done:
        draft.omit("cut", "why", "It did not finish in time. Run `raykeeper why` on the bundle.")
    elif error := call.exception():
        draft.omit("failed", "why", error_text(error))
    else:
        return call.result()
    return None


def _fullest(lines: Sequence[str]) -> list[str]:
    """A run's live logs tell a part of what the archive does."""
    distinct = list(dict.fromkeys(lines))
    return [line for line in distinct if not any(other.startswith(f"{line},") for other in distinct)]


def _finish(
    draft: BundleDraft, subject: BundleSubject | None, checks: Checks, verdict: Verdict | None
) -> BundleManifest:
    clean = draft.clean
    checks = {
        where: [Check(one.check, one.status, clean(one.summary), one.fix and clean(one.fix)) for one in some]
        for where, some in checks.items()
    }
    manifest = BundleManifest(
        format=FORMAT,
        id=draft.id,
        time=time.time(),
        raykeeper_version=VERSION,
        limits=draft.limits,
        sources=list(dict.fromkeys(draft.sources)),
        versions=_fullest(draft.versions),
        subject=subject,
        files=len(draft.paths),
        size=draft.size,
        redactions=dict(draft.redactor.counts),
        omissions=sorted(draft.omissions),
    )
    draft.add_derived(
        "", DOCTOR, as_json(doctor_report.as_json([c for some in checks.values() for c in some]))
    )
    if verdict:
        draft.add_derived("", WHY, as_json(why_report.as_json(verdict)))
    draft.add_derived("", MANIFEST, as_json(manifest))
    draft.add_derived("", SUMMARY, summary(manifest, checks, verdict).encode())
    return manifest
