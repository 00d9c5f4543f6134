"""Asks Kubernetes what becomes of a session's pods, and records what is new.

A pod that is deleted by force cannot record its own end, so the head watches all of its cluster's pods, and
the namespace's events. A worker asks one question in its life: about its own pod, when it is told to stop.
"""

from __future__ import annotations

import contextlib
import math
import random
import threading
import time
from collections.abc import Callable, Collection, Mapping
from pathlib import Path

from msgspec.structs import replace

from raykeeper.backoff import backoff
from raykeeper.collect.pods.pod_records import event_record, pod_record
from raykeeper.collect.record_buffer import RecordBuffer
from raykeeper.host.identity import pod_facts
from raykeeper.kube import pod_ends
from raykeeper.kube.in_pod import InPodApi, TooOldError
from raykeeper.kube.platforms import platform_of
from raykeeper.kube.resources import EVENTS, PODS, KubeError, KubeResource, Object, dig
from raykeeper.records import kubernetes as stored
from raykeeper.records.kubernetes import PodState, PodVisibility

_LONGEST_PAUSE, _PAUSE_WHEN_REFUSED = 60.0, 600.0
_STEADY = 10.0  # A watch that lasted so long was not a failure.
_FAILURES_TO_TELL = 3

_MOST_GONE, _MOST_EVENTS = 2000, 5000
# A probe that keeps failing would otherwise be noted every few seconds.
_REPEAT_SECONDS = 600
_ENDING_EVENTS = ("Killing", "SuccessfulRescale", "DeletedWorkerPod", *pod_ends.EVENTS)


def pause_after(failures: int, *, refused: bool = False) -> float:
    """Jitter keeps the heads of many clusters from returning in step to an API server that has restarted."""
    first, longest = (8, _PAUSE_WHEN_REFUSED) if refused else (0.5, _LONGEST_PAUSE)
    return backoff(failures, first, longest) * random.uniform(0.5, 1)


class PodWatch:
    """Watches a session's pods and their events through Kubernetes' API."""

    def __init__(
        self, notes: RecordBuffer, environ: Mapping[str, str], account: Path, say: Callable[[str], None]
    ) -> None:
        facts = pod_facts(environ, account)
        self._name = facts.get("pod", "")
        self._notes = notes
        self._say = say
        self._changes = PodChangeRecorder(notes)
        self._apis = {
            purpose: InPodApi(environ, account, facts.get("namespace") or "default")
            for purpose in (PODS, EVENTS, None)
        }
        self._selector: dict[str, str] = {}
        self._troubles: dict[KubeResource, str] = {}
        self._started: set[KubeResource] = set()
        self._closed = threading.Event()

    def watch_cluster(self) -> None:
        """On the head. Calling it again does nothing."""
        self._start(PODS)

    def look(self) -> threading.Event:
        """Note this pod's own state now. The event is set once that is done, or cannot be."""
        done = threading.Event()

        def ask() -> None:
            try:
                self._changes.see_pod(self._own_pod(self._apis[None]))
            except Exception as error:
                if not self._started:
                    self._tell(PODS, _described(error))
            finally:
                done.set()

        try:
            threading.Thread(target=ask, name="pod-look", daemon=True).start()
        except RuntimeError:  # The host is out of threads.
            done.set()
        return done

    def close(self) -> None:
        self._closed.set()
        for api in self._apis.values():
            api.close()

    def _start(self, resource: KubeResource) -> None:
        if resource not in self._started:
            with contextlib.suppress(RuntimeError):  # The host is out of threads, for now.
                threading.Thread(target=self._follow, args=[resource], name="pod-watch", daemon=True).start()
                self._started.add(resource)

    def _follow(self, resource: KubeResource) -> None:
        version, failures = "", 0
        while not self._closed.is_set():
            opened, refused = math.inf, False
            try:
                version = version or self._list(resource)
                for change, item in self._apis[resource].changes(resource, version, **self._chosen(resource)):
                    if change == "OPENED":
                        opened = time.monotonic()
                        self._tell(resource, "")
                        continue
                    if change != "BOOKMARK":
                        self._see(resource, item, gone=change == "DELETED")
                    version = item["metadata"]["resourceVersion"]
            except TooOldError:
                version = ""
            except Exception as error:  # An object of a shape that we do not know must not end the watch.
                refused = isinstance(error, KubeError) and error.kind in ("refused", "signed-out")
                if refused or not isinstance(error, KubeError):
                    version = ""  # Whoever may list and not watch still learns something.
                is_news = refused or resource not in self._troubles or failures >= _FAILURES_TO_TELL
                if is_news and not self._closed.is_set():
                    self._tell(resource, _described(error))
            failures = 0 if time.monotonic() - opened >= _STEADY else failures + 1
            self._closed.wait(pause_after(failures, refused=refused))

    def _chosen(self, resource: KubeResource) -> Mapping[str, str]:
        """Events have no labels, so `PodChangeRecorder` has to choose among them."""
        return self._selector if resource is PODS else {}

    def _list(self, resource: KubeResource) -> str:
        api, uids, version = self._apis[resource], set(), ""
        if resource is PODS and not self._selector:
            self._choose_pods(self._own_pod(api))
        for items, listed_at in api.pages(resource, **self._chosen(resource)):
            version = listed_at
            for item in items:
                self._see(resource, item)
                if resource is PODS:
                    uids.add(dig(item, "metadata", "uid"))
        if resource is PODS:
            self._changes.keep_only(uids)
            self._start(EVENTS)  # Only now is it known whose events matter.
        return version

    def _own_pod(self, api: InPodApi) -> Object:
        # Version 0 is answered from the API server's memory, and never reaches etcd.
        for items, _ in api.pages(PODS, fieldSelector=f"metadata.name={self._name}", resourceVersion="0"):
            if items:
                return items[0]
        raise KubeError("not-found", f"There is no pod {self._name}. It is gone, or POD_NAME should name it.")

    def _choose_pods(self, own: Object) -> None:
        platform = platform_of(own)
        if platform and (cluster := platform.cluster_of(own)):
            self._selector = {"labelSelector": platform.selector(cluster)}
            # The RayCluster, and Domino's autoscaler and StatefulSets.
            self._changes.owners = [cluster + end for end in ("", "-ray", "-ray-head", "-ray-worker")]
        else:
            self._selector = {"fieldSelector": f"metadata.name={self._name}"}

    def _see(self, resource: KubeResource, item: Object, *, gone: bool = False) -> None:
        if resource is PODS:
            self._changes.see_pod(item, gone=gone)
        elif not gone:
            self._changes.see_event(item)

    def _tell(self, resource: KubeResource, trouble: str) -> None:
        if self._troubles.get(resource) != trouble:
            self._troubles[resource] = trouble
            self._notes.append(
                stored.CHANNEL, stored.VISIBILITY, PodVisibility(time.time(), resource.plural, trouble)
            )
            if trouble:
                self._say(f"{trouble} Logs are still recorded, but `why` will know less of how pods ended.")


def _described(error: Exception) -> str:
    if isinstance(error, KubeError):
        return str(error)
    return f"The API server's answer was not understood ({type(error).__name__})."


class PodChangeRecorder:
    """Records the pod states and events that are new. Safe from any thread."""

    def __init__(self, notes: RecordBuffer) -> None:
        self.owners: Collection[str] = ()  # The names of the objects that make and remove these pods.
        self._notes = notes
        self._lock = threading.Lock()
        self._present: dict[str, PodState] = {}  # By uid.
        self._names: dict[str, None] = {}  # Oldest first. Events about a pod can come after it has gone.
        self._events: dict[int, None] = {}

    def see_pod(self, pod: Object, *, gone: bool = False) -> None:
        with self._lock:
            self._note(pod_record(pod, time.time(), gone=gone))

    def keep_only(self, uids: Collection[str]) -> None:
        """After a full list: the others went while nothing watched."""
        with self._lock:
            for pod in [pod for uid, pod in self._present.items() if uid not in uids]:
                self._note(replace(pod, time=time.time(), gone=True))

    def see_event(self, item: Object) -> None:
        is_pod = dig(item, "involvedObject", "kind") == "Pod"
        if dig(item, "involvedObject", "name") not in (self._names if is_pod else self.owners):
            return
        if (event := event_record(item, time.time())) is None:
            return
        is_ending = event.reason in _ENDING_EVENTS
        mark = hash(replace(event, time=event.time if is_ending else event.time // _REPEAT_SECONDS))
        with self._lock:
            if mark not in self._events and self._notes.append(stored.CHANNEL, stored.EVENTS, event):
                self._events[mark] = None
                if len(self._events) > _MOST_EVENTS:
                    del self._events[next(iter(self._events))]
                if is_ending:
                    self._notes.flush_soon()

    def _note(self, pod: PodState) -> None:
        before = self._present.get(pod.uid)
        if before and replace(before, time=pod.time) == pod:
            return
        if self._notes.append(stored.CHANNEL, stored.PODS, pod):
            self._present[pod.uid] = pod
        if pod.gone:
            self._present.pop(pod.uid, None)
        self._names.pop(pod.name, None)
        self._names[pod.name] = None
        if len(self._names) > len(self._present) + 2 * _MOST_GONE:
            recent = list(self._names)[-_MOST_GONE:]
            self._names = dict.fromkeys([*(one.name for one in self._present.values()), *recent])
        # The head's own pod may be the one that is ending.
        if pod.deleted or pod.disruption or pod.status or pod.stops:
            self._notes.flush_soon()
