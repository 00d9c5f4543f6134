"""Whether each pod's /dev/shm can hold its object store."""

from __future__ import annotations

from collections.abc import Iterator

from raykeeper.doctor.check import Check, failure, passed, unknown, warning
from raykeeper.doctor.kubernetes import pod_fields as read
from raykeeper.doctor.kubernetes.facts import NamespaceFacts
from raykeeper.doctor.kubernetes.messages import unseen_pods, with_pod_names
from raykeeper.kube.resources import Object, dig, name_of
from raykeeper.raycompat.process import sizing
from raykeeper.wording import size_text

SHM = "shm-too-small"
IDS = (SHM,)
_RUNTIME_DEFAULT = 64 * 2**20
_SMALLEST_STORE = 75 * 2**20
_FIX = "Mount an emptyDir with `medium: Memory` at /dev/shm, with no `sizeLimit` below the object store."


def quantity(text: object) -> int | None:
    """In bytes, of a Kubernetes quantity such as 2Gi, 500M or 1e9."""
    from kubernetes.utils import parse_quantity  # From the extra, which only reading Kubernetes needs.

    try:
        return int(float(parse_quantity(str(text))))  # A float cannot have a billion digits.
    except (ValueError, ArithmeticError):
        return None


def judge(facts: NamespaceFacts) -> Iterator[Check]:
    yield from unseen_pods(SHM, "/dev/shm", facts)
    alike: dict[Check, list[str]] = {}
    for cluster in facts.clusters:
        for pod in filter(read.is_live, [*cluster.heads, *cluster.workers]):
            alike.setdefault(_of_pod(pod, cluster.platform.ray_container(pod)), []).append(name_of(pod))
    yield from with_pod_names(alike)


def _of_pod(pod: Object, container: Object) -> Check:
    if read.option(container, "--plasma-directory") not in (None, sizing.SHARED_MEMORY):
        return passed(SHM, "The object store has a directory of its own, and does not use /dev/shm.")
    _, volume = read.mount_at(pod, container, sizing.SHARED_MEMORY)
    memory = quantity(dig(container, "resources", "limits", "memory"))
    if "hostPath" in volume or (not volume and dig(pod, "spec", "hostIPC")):
        return unknown(SHM, "/dev/shm is the node's, whose size the pod does not say.")
    if volume and dig(volume, "emptyDir", "medium") != "Memory":
        return warning(SHM, "/dev/shm is a volume on disk, so the object store is slow.", _FIX)
    room = (quantity(dig(volume, "emptyDir", "sizeLimit")) or memory) if volume else _RUNTIME_DEFAULT
    given = quantity(read.option(container, "--object-store-memory"))
    store = given or (memory and sizing.default_object_store(memory, room or memory))
    if given and memory and given >= memory:
        summary = (
            f"the object store takes {size_text(given)}, and the container may use only {size_text(memory)}."
        )
        return failure(SHM, summary, "Lower `--object-store-memory`, or raise the memory limit.")
    if room is None or room >= (store or _SMALLEST_STORE):
        if room and not store:
            return unknown(
                SHM, f"/dev/shm has {size_text(room)}, and with no memory limit the node sizes the store."
            )
        return passed(SHM, "/dev/shm is in memory, and has room for the object store.")
    takes = f"{'' if given else 'about '}{size_text(store)}" if store else "more"
    measured = f"/dev/shm has {size_text(room)}, and the object store takes {takes}."
    settings = {name: value or "" for name, value in read.variables(container).items()}
    if store and sizing.refuses_store_on_disk(store, settings):
        return failure(SHM, f"{measured} Ray will refuse to start.", _FIX)
    return warning(SHM, f"{measured} Ray will keep objects on disk, which is slow.", _FIX)
