"""A log directory as the picker found it, on this host or in a pod, for a bundle."""

from __future__ import annotations

import contextlib
import time
from collections.abc import Mapping, Sequence
from typing import Annotated

import msgspec
from msgspec.structs import replace

from raykeeper.archive.catalog import summarise
from raykeeper.archive.keys import RunKey
from raykeeper.archive.records import IMPORTED, Count, Seal, StreamRecord, WriterRecord, escape_path
from raykeeper.bundle.draft import BundleDraft, BundleFullError, HeadAndTail
from raykeeper.bundle.log_directory import BundledDirectory
from raykeeper.bundle.sources.picker import HEAD, LATEST_TIME
from raykeeper.bundle.task_pool import NO_ROOM
from raykeeper.collect.logs.node_list import NodeList
from raykeeper.collect.logs.resume import copy_site
from raykeeper.collect.record_buffer import json_line
from raykeeper.raycompat.logs.labels import describe_log
from raykeeper.raycompat.logs.layout import logical_name
from raykeeper.raycompat.state.export_files import ExportFileParser, exported_kind
from raykeeper.records.state import STATE_CHANNEL, StateRecord
from raykeeper.redact.masker import RecordMasker


class PickedHeader(msgspec.Struct, frozen=True):
    """What the picker says: of a file, of one that it could not read, or of how many did not fit."""

    path: str = ""
    modified: Annotated[float, msgspec.Meta(ge=0, le=LATEST_TIME)] = 0.0
    size: Count = 0
    head: Count = 0
    error: str | None = None
    left_out: int = 0
    # Only from a pod.
    session: str = ""
    length: Count = 0
    sessions: int | None = None
    environment: dict[str, str] | None = None


Picked = tuple[PickedHeader, bytes]


def add_live(
    draft: BundleDraft, name: str, key: RunKey, facts: Mapping[str, str], picked: Sequence[Picked]
) -> None:
    files = [(_described(h, data), h, data) for h, data in picked if h.path and h.error is None]
    node_list = NodeList()
    node_list.learn(stream for stream, _, data in files if data)
    nodes = node_list.nodes
    # After a broken transfer, the archive's copy is wanted as well.
    is_whole = not any(header.error and not header.path for header, _ in picked)
    if is_whole and not draft.claim(key.run, (node["id"] for node in nodes)):
        draft.omit("cut", f"Ray's live logs on {name}", "They came late, so the archive's copy was taken.")
        return
    now = time.time()
    life = WriterRecord(
        writer="",
        site=copy_site(name, key.run),
        started=now,
        time=now,
        facts=dict(facts),
        nodes=nodes,
        seal=Seal(now, IMPORTED),
    )
    summary = summarise(life, [stream for stream, _, _ in files], flushes=0, gaps=0)
    target = BundledDirectory(draft, name, key, replace(summary, ids={}))
    _learn_environments(draft, picked)
    for number, (stream, header, data) in enumerate(files):
        excerpt = HeadAndTail.of(data[: header.head], data[header.head :], header.size)
        if (kind := exported_kind(header.path)) and data:
            target.withhold_exports()
            try:
                records = replace(stream, channel=STATE_CHANNEL, name=f"{kind}/{number}", rank=0)
                target.add_records(records, _transcribed(kind, excerpt))
                target.note_cut(header.path, excerpt)
            except BundleFullError:
                target.omit("cut", header.path, NO_ROOM)
        else:
            target.add(stream, excerpt)
    for header, _ in picked:
        if header.error is not None:
            target.omit("failed", header.path, f"It could not be read: {header.error}.")
        if header.left_out:
            target.leave_out(header.left_out)
    target.label()
    for version in {node["ray_version"] for node in nodes if "ray_version" in node}:
        draft.note_version(f"{key.run}: Ray {version}")


def _learn_environments(draft: BundleDraft, picked: Sequence[Picked]) -> None:
    """A job's variables never reach the bundle, but its logs may print their values bare."""
    for header, data in picked:
        if exported_kind(header.path) == "jobs":
            for line in data.splitlines():
                with contextlib.suppress(msgspec.DecodeError, UnicodeDecodeError, RecursionError):
                    draft.redactor.structure(msgspec.json.decode(line))


def _described(header: PickedHeader, data: bytes) -> StreamRecord:
    name, rank = logical_name(header.path)
    ids, labels = describe_log(name, data[: min(header.head, HEAD)])
    return StreamRecord(
        id="",
        writer="",
        time=header.modified,
        name=escape_path(name),
        path=escape_path(header.path),
        born=0,
        modified=header.modified,
        rank=rank,
        ids=ids,
        labels=labels,
    )


def _transcribed(kind: str, excerpt: HeadAndTail) -> list[bytes]:
    reader, lines = ExportFileParser(RecordMasker()), (excerpt.head + excerpt.tail).splitlines()
    if kind == "tasks":
        return [msgspec.json.encode(task) for task in reader.tasks(lines)]
    return [json_line(StateRecord(*pair)) for pair in reader.rows(kind, lines)]
