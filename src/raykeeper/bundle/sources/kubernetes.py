"""Writes Kubernetes' objects into a bundle, and lists the tasks that fetch each pod's logs."""

from __future__ import annotations

import itertools
from collections import Counter, defaultdict
from collections.abc import Iterator, Sequence
from functools import partial

from raykeeper.bundle.draft import BundleDraft, BundleFullError, DraftClosedError, as_json
from raykeeper.bundle.model import DESCRIPTION, KUBERNETES, POD
from raykeeper.bundle.sources import kube_objects, pod_text
from raykeeper.bundle.sources.archived_run import HEAD_WEIGHT, NODE_WEIGHT, ArchiveSource
from raykeeper.bundle.sources.kube_objects import FoundPod, KubeObjects, is_named_after
from raykeeper.bundle.sources.pod_logs import add_container_log, add_ray_logs
from raykeeper.bundle.task_pool import NO_ROOM, GatherStage, GatherTask
from raykeeper.errors import error_text
from raykeeper.history.model import Run
from raykeeper.host.escapes import printable
from raykeeper.kube.platforms import NUCLEUS_CONTAINERS, container_named, workspace_container
from raykeeper.kube.resources import EVENTS, Object, dig, name_of, namespace_of

_WEIGHTS = {
    kube_objects.OPERATOR: HEAD_WEIGHT,
    kube_objects.NUCLEUS: HEAD_WEIGHT,
    kube_objects.SUBMITTER: NODE_WEIGHT,
}


class KubernetesSource:
    """The part of a bundle that comes from a Kubernetes namespace."""

    def __init__(self, draft: BundleDraft, archived: ArchiveSource, found: KubeObjects) -> None:
        self._draft = draft
        self._archived = archived
        self._found = found
        self._written = 0

    def tasks(self) -> list[GatherTask]:
        self._draft.unfinished[KUBERNETES] = self._write_objects
        return [*self._found.tasks(), GatherTask("Kubernetes objects", self._go_on, GatherStage.OBJECTS)]

    def its_runs(self, runs: Sequence[Run]) -> list[Run]:
        """Each cluster's newest, going by its head's pod. With no cluster left, the namespace's newest."""
        namespace = self._found.client.namespace
        near = [run for run in runs if run.facts.get("namespace", namespace) == namespace]
        names = self._found.cluster_names()
        if not names:
            return [run for run in near if "namespace" in run.facts][:1]

        def is_of(run: Run, name: str) -> bool:
            return run.cluster == name or is_named_after(
                run.facts.get("pod") or run.facts.get("host", ""), name
            )

        return [run for name in sorted(names) for run in [run for run in near if is_of(run, name)][:1]]

    def _go_on(self, _share: int) -> list[GatherTask]:
        self._write_objects()
        return [task for pod in self._found.pods() for task in self._log_tasks(pod)]

    def _write_objects(self) -> None:
        """If time runs out in here, whoever closes the draft calls it again for the rest."""
        try:
            if self._found.version:
                self._note_what_is_there()
                for folder, name, data in itertools.islice(self._files(), self._written, None):
                    try:
                        self._draft.add_redacted(folder, name, data)
                    except BundleFullError:
                        self._draft.omit("cut", f"{folder}/{name}", NO_ROOM)
                    self._written += 1
        except DraftClosedError:
            raise
        except Exception as error:
            self._draft.omit("failed", "Kubernetes objects", error_text(error))
        self._draft.unfinished.pop(KUBERNETES, None)

    def _note_what_is_there(self) -> None:
        found, client, pods = self._found, self._found.client, self._found.pods()
        names = ", ".join(sorted(found.cluster_names())) or "none"
        titles = " and ".join(sorted(one.title for one in found.platforms)) or "neither KubeRay nor Domino"
        self._draft.note_source(f"Kubernetes at {client.server}, namespace {client.namespace}, with {titles}")
        self._draft.note_source(f"Ray clusters: {names}")
        if not any(pod.part == kube_objects.RAY for pod in pods):
            detail = f"None was found in namespace {client.namespace}. Check --namespace and --ray-cluster."
            self._draft.omit("failed", "Ray's pods", detail)
        self._draft.note_version(f"Kubernetes {found.version.get('gitVersion')}")
        images = Counter((_title(pod), _main_container(pod).get("image")) for pod in pods)
        for (title, image), count in sorted(images.items(), key=str):
            self._draft.note_version(f"{title}: {image}" + (f" ({count} pods)" if count > 1 else ""))

    def _files(self) -> Iterator[tuple[str, str, bytes]]:
        """All is redacted in one piece, so that a secret which one object names is gone from the others."""
        pods, lists = self._found.pods(), self._found.lists()
        version, items, listed = self._draft.redactor.structure(
            [self._found.version, [pod.item for pod in pods], list(lists.values())]
        )
        folder = self._draft.folder
        yield KUBERNETES, "version.json", as_json(version)
        yield KUBERNETES, "pods.txt", pod_text.pod_table(items).encode()
        events: dict[tuple[str, str], list[Object]] = defaultdict(list)
        for (namespace, kind), found in zip(lists, listed, strict=True):
            where = folder(KUBERNETES, namespace) if namespace else KUBERNETES
            yield where, f"{kind}.json", as_json({"apiVersion": "v1", "kind": "List", "items": found})
            if kind == EVENTS:
                yield where, "events.txt", pod_text.event_table(found).encode()
                for event in found:
                    if dig(event, "involvedObject", "kind") == "Pod":
                        events[namespace, str(dig(event, "involvedObject", "name"))].append(event)
        for pod, item in zip(pods, items, strict=True):
            own = events.pop((namespace_of(pod.item), name_of(item)), [])
            yield self._folder_of(pod), POD, as_json(item)
            yield self._folder_of(pod), DESCRIPTION, pod_text.describe(item, own).encode()
        clusters = self._found.cluster_names()
        for (namespace, name), own in events.items():
            if any(is_named_after(name, cluster) for cluster in clusters):
                text = f"Name: {printable(name)}\nOnly its events were found.\n"
                text += pod_text.event_table(own)
                yield folder(KUBERNETES, namespace, "pods", name), DESCRIPTION, text.encode()

    def _folder_of(self, pod: FoundPod) -> str:
        return self._draft.folder(KUBERNETES, namespace_of(pod.item), "pods", name_of(pod.item))

    def _log_tasks(self, pod: FoundPod) -> Iterator[GatherTask]:
        if pod.part == kube_objects.WORKSPACE:  # Only its image matters, and its output is the user's own.
            return
        draft, client, name = self._draft, self._found.client, name_of(pod.item)
        is_head = pod.part == kube_objects.RAY and pod.platform.role(pod.item) == "head"
        for spec, status in pod_text.containers_of(pod.item):
            container, is_main = spec["name"], spec is _main_container(pod)
            subject = f"{name}: the log of {container}"
            restarted = bool(status.get("restartCount") or dig(status, "lastState", "terminated"))
            if not dig(pod.item, "spec", "nodeName") or (dig(status, "state", "waiting") and not restarted):
                draft.omit("failed", subject, "The container has not started.")
                continue
            weight = _WEIGHTS.get(pod.part, NODE_WEIGHT if is_head else 1) if is_main else 1
            for previous in (False, True)[: 1 + restarted]:
                about = f"{name}: the previous log of {container}" if previous else subject
                file = f"{container}.previous.log" if previous else f"{container}.log"
                fetch = partial(client.log, name, container, namespace_of(pod.item), previous=previous)
                add = partial(add_container_log, draft, fetch, about, self._folder_of(pod), file)
                yield GatherTask(about, add, GatherStage.LOGS, weight)
        if pod.part == kube_objects.RAY:
            add = partial(add_ray_logs, draft, client, self._archived, pod)
            yield GatherTask(
                f"{name}: Ray's logs", add, GatherStage.LOGS, HEAD_WEIGHT if is_head else NODE_WEIGHT
            )


def _main_container(pod: FoundPod) -> Object:
    if pod.part == kube_objects.NUCLEUS:
        names = [name for part, name in NUCLEUS_CONTAINERS.items() if part in name_of(pod.item)]
        return container_named(pod.item, names[0])
    if pod.part == kube_objects.WORKSPACE:
        return workspace_container(pod.item)
    find = (
        pod.platform.operator_container if pod.part == kube_objects.OPERATOR else pod.platform.ray_container
    )
    return find(pod.item)


def _title(pod: FoundPod) -> str:
    if pod.part == kube_objects.RAY:
        return f"{pod.platform.cluster_of(pod.item)} {pod.platform.role(pod.item)}"
    return f"{pod.platform.title} {pod.part}"
