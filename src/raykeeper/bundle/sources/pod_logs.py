"""Logs from a live pod: the end of each container's output, and Ray's own files.

For the files it runs the picker there, and believes nothing that comes back.
"""

from __future__ import annotations

import zlib
from collections import defaultdict
from collections.abc import Callable, Iterable, Iterator
from pathlib import Path

import msgspec

from raykeeper import json_codec
from raykeeper.archive.keys import cluster_name_from
from raykeeper.bundle.draft import BundleDraft, HeadAndTail, past_broken_key
from raykeeper.bundle.sources import picker
from raykeeper.bundle.sources.archived_run import ArchiveSource
from raykeeper.bundle.sources.kube_objects import FoundPod
from raykeeper.bundle.sources.live_logs import Picked, PickedHeader, add_live
from raykeeper.bundle.sources.pod_text import containers_of, status_of
from raykeeper.errors import RaykeeperError
from raykeeper.kube.client import KubeClient
from raykeeper.kube.resources import KubeError, dig, name_of, namespace_of

LEAST_LINES = 5000  # What Domino's support asks for.
_USUAL_LINE = 100
# The kubelet sends this in place of a log that has been removed, as if all were well.
_REMOVED = b"unable to retrieve container logs"

_CHUNK = 1 << 20
_SLACK = 1 << 20  # For the headers of files that could not be read.
_NOT_LOGS = "The pod's answer is not a list of logs."


def time_for_a_pod(draft: BundleDraft) -> float:
    """A pod that hangs must leave time for the archive's copy of its logs."""
    return draft.limits.seconds / 4


def add_container_log(
    draft: BundleDraft,
    fetch: Callable[..., Iterable[bytes]],
    subject: str,
    folder: str,
    name: str,
    share: int,
) -> None:
    """Kubernetes can count lines from the end, but bytes only from the start."""
    cap = min(share, draft.limits.file_size)
    most_lines = max(LEAST_LINES, cap // _USUAL_LINE) + 1  # One more tells whether there were more.
    kept, lines, size, error = bytearray(), 0, 0, None
    try:
        for chunk in fetch(timestamps=True, tail=most_lines, timeout=time_for_a_pod(draft)):
            draft.check_open()
            kept += chunk
            lines, size = lines + chunk.count(b"\n"), size + len(chunk)
            del kept[: max(0, len(kept) - cap)]
    except KubeError as broken:
        if not size:
            raise
        error = broken
    if kept.startswith(_REMOVED):
        draft.omit("failed", subject, "The node no longer has it.")
        return
    data = bytes(kept[: kept.rfind(b"\n") + 1] if error else kept)
    is_cut = size > cap or lines >= most_lines
    if is_cut:
        data = past_broken_key(data[data.find(b"\n") + 1 or len(data) :])
    draft.add_log(folder, name, HeadAndTail(data))
    if error:
        draft.omit("failed", subject, f"It broke off, and its end is missing. {error}")
    if is_cut:
        count = data.count(b"\n")
        detail = f"Only its last {count} lines were kept. Allow more with --max-size and --max-file-size."
        draft.omit("cut", subject, detail)


def add_ray_logs(
    draft: BundleDraft, client: KubeClient, archived: ArchiveSource, pod: FoundPod, share: int
) -> None:
    """What arrived whole is kept, even if the rest never comes."""
    name, sessions = name_of(pod.item), defaultdict(list)
    try:
        for header, data in _pick_in(draft, client, pod, share):
            if header.environment is not None:
                draft.redactor.learn_environment(header.environment)
            elif header.sessions is None:
                sessions[cluster_name_from(header.session)].append((header, data))
            elif not header.sessions:
                raise RaykeeperError("There is no Ray session in the container.")
            elif header.sessions > len(sessions):
                draft.omit("cut", f"{name}: Ray's logs", "Only those of the newest sessions were taken.")
    except RaykeeperError as error:
        draft.omit("failed", f"{name}: Ray's logs", str(error))
        for picked in sessions.values():
            picked.append((PickedHeader(error="the transfer broke off, so files are missing"), b""))
    facts = {
        "host": name,
        "pod": name,
        "namespace": namespace_of(pod.item),
        "ip": dig(pod.item, "status", "podIP"),
        "kubernetes_node": dig(pod.item, "spec", "nodeName"),
    }
    cluster = cluster_name_from(pod.platform.cluster_of(pod.item) or "")
    for session, picked in sessions.items():
        add_live(
            draft, name, archived.key_of(session, cluster), {k: v for k, v in facts.items() if v}, picked
        )


def _pick_in(draft: BundleDraft, client: KubeClient, pod: FoundPod, share: int) -> Iterator[Picked]:
    container = pod.platform.ray_container(pod.item)
    (status,) = (status for spec, status in containers_of(pod.item) if spec is container)
    if dig(status, "state", "running") is None:
        raise RaykeeperError(
            f"Ray's container is not running ({status_of(pod.item)}), so only an archive has them."
        )
    program = Path(picker.__file__).read_text()
    command = ["python3", "-I", "-S", "-c", program, str(share), str(draft.limits.file_size)]
    execution = client.exec(
        name_of(pod.item), command, container["name"], namespace_of(pod.item), timeout=time_for_a_pod(draft)
    )
    finished = False
    for header, data in _parse(_inflate(execution, share + _SLACK)):
        draft.check_open()
        finished = header.sessions is not None
        yield header, data
    if execution.status or not finished:
        said = execution.stderr.decode(errors="replace").strip().rpartition("\n")[2]
        raise RaykeeperError(
            f"python3 in the container stopped early, with status {execution.status}. {said}"
        )


def _inflate(chunks: Iterable[bytes], most: int) -> Iterator[bytes]:
    inflater = zlib.decompressobj(wbits=31)
    for chunk in chunks:
        while chunk and not inflater.eof:
            try:
                data = inflater.decompress(chunk, _CHUNK)
            except zlib.error:
                raise RaykeeperError(_NOT_LOGS) from None
            if (most := most - len(data)) < 0:
                raise RaykeeperError("The pod sent more than it was asked for.")
            yield data
            chunk = inflater.unconsumed_tail


def _parse(chunks: Iterable[bytes]) -> Iterator[Picked]:
    """A line of JSON, then as many bytes as it says, and so on."""
    held = bytearray()
    header: PickedHeader | None = None
    for chunk in chunks:
        held += chunk
        while True:
            if header is None and (end := held.find(b"\n") + 1):
                try:
                    header = json_codec.decode(bytes(held[:end]), PickedHeader)
                except msgspec.DecodeError:
                    raise RaykeeperError(_NOT_LOGS) from None
                del held[:end]
            if header is None or len(held) < header.length:
                break
            yield header, bytes(held[: header.length])
            del held[: header.length]
            header = None
