"""Copies one node at a time out of a History Server's bucket, or a copy of it, into Ray's own layout.

It knows the layouts of KubeRay 1.6 and 1.7.
"""

from __future__ import annotations

import contextlib
import os
import re
import shutil
import stat
import tempfile
from collections import defaultdict
from collections.abc import Callable, Iterable, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass, field
from pathlib import Path
from typing import NamedTuple

from raykeeper.archive.records import GapRecord
from raykeeper.archive.stores.location import open_store
from raykeeper.archive.stores.protocol import StoreEntry
from raykeeper.errors import MissingObjectError, RaykeeperError, StoreError, UsageError
from raykeeper.importer.history_events import machines_in
from raykeeper.importer.origins import ImportOrigin, ImportSource
from raykeeper.importer.unpack import safe_parts
from raykeeper.raycompat.logs.layout import LOGS, logical_name

NODE_ID = re.compile(r"[0-9a-f]{40,56}")
_SESSION = re.compile(r"/(session_[^/]+)(?=/)")
_NODE = f"(?P<node>{NODE_ID.pattern})"
_UNDER_A_SESSION = [
    re.compile(pattern, re.DOTALL)
    for pattern in (
        rf"{_NODE}/logs/(?P<log>.+)",
        rf"{_NODE}/(?:node|job)_events/.+",
        rf"logs/{_NODE}/(?P<log>.+)",
        rf"(?:node_events|job_events/[^/]+)/{_NODE}-[^/]+",
    )
]
_CLUSTER_FOLDERS = [
    re.compile(rf"(?:^|/){pattern}$")
    for pattern in (
        r"raycluster/(?P<namespace>[^/]+)/(?P<ray_cluster>[^/]+)",
        r"ray(?:job|service)/(?P<namespace>[^/]+)/(?P<owner>[^/]+)/(?P<ray_cluster>[^/]+)",
        r"(?P<ray_cluster>[a-z0-9.-]+)_[a-z0-9-]+",
    )
]
_ROTATED = re.compile(r"(.+)\.rotated\.(\d{1,19})-\d+((?:\.[^./]+)?)", re.DOTALL)
_CHUNK = re.compile(r"(.+)\.chunks/(\d{20})", re.DOTALL)

_RANGE = 8 << 20
_AT_ONCE = 8
_NEVER_UPLOADED = GapRecord(
    "missed",
    "The History Server lacks this node's own logs. It uploads them only when a pod ends in good order.",
)
_Complain = Callable[[str], None]


class LogChunk(NamedTuple):
    """An object that holds part of a log, and where in the log it starts."""

    offset: int
    entry: StoreEntry


@dataclass
class NodeObjects:
    """The objects that the History Server keeps of one node in one session."""

    above: str  # The folder that holds the session.
    session: str
    node: str
    logs: dict[str, StoreEntry] = field(default_factory=dict)  # By their path under logs/.
    events: list[StoreEntry] = field(default_factory=list)

    @property
    def facts(self) -> dict[str, str]:
        found = (pattern.search(self.above) for pattern in _CLUSTER_FOLDERS)
        return next((match.groupdict() for match in found if match), {})


def nodes_among(entries: Iterable[StoreEntry], root: str) -> list[NodeObjects]:
    """Keys are relative to `root`. Each session's head comes first: its events name the other nodes."""
    entries = sorted(entries)
    # The collector puts an empty object for each folder, and a listing drops the slash that marks it.
    folders = {entry.key[: slash.start()] for entry in entries for slash in re.finditer("/", entry.key)}
    nodes: dict[tuple[str, str, str], NodeObjects] = {}
    for entry in (entry for entry in entries if entry.size or entry.key not in folders):
        path = f"{root}/{entry.key}"
        for session in _SESSION.finditer(path):
            rest = path[session.end() + 1 :]
            if found := next(filter(None, (pattern.fullmatch(rest) for pattern in _UNDER_A_SESSION)), None):
                key = path[: session.start()], session[1], found["node"]
                node = nodes.setdefault(key, NodeObjects(*key))
                if log := found.groupdict().get("log"):
                    node.logs[log] = entry
                elif entry.size:
                    node.events.append(entry)
                break
    return sorted(
        nodes.values(),
        key=lambda node: (node.above, node.session, "gcs_server.out" not in node.logs, not node.events),
    )


def rays_files(logs: dict[str, StoreEntry]) -> Iterator[tuple[str, list[LogChunk]]]:
    """Each file under the name that Ray gave it, with the objects that it is made of."""
    whole: dict[str, StoreEntry] = {}
    chunks: dict[str, list[LogChunk]] = defaultdict(list)
    rotated: dict[str, list[StoreEntry]] = defaultdict(list)
    for path, entry in logs.items():
        if match := _CHUNK.fullmatch(path):
            chunks[match[1]].append(LogChunk(int(match[2]), entry))
        elif match := _ROTATED.fullmatch(path):
            rotated[match[1] + match[3]].append(entry._replace(modified=int(match[2]) / 1e9))
        else:
            whole[path] = entry
    for name, entries in rotated.items():
        taken = max((rank for log, rank in map(logical_name, whole) if log == name), default=0)
        newest_first = sorted(entries, key=lambda entry: (entry.modified, entry.key), reverse=True)
        whole.update((f"{name}.{rank}", entry) for rank, entry in enumerate(newest_first, taken + 1))
    yield from ((path, [LogChunk(0, entry)]) for path, entry in whole.items())
    yield from ((path, sorted(parts)) for path, parts in chunks.items() if path not in whole)


class _Holder(NamedTuple):
    root: str  # What keys are relative to.
    shown_as: str
    read: Callable[[StoreEntry], Iterator[bytes]]


def in_bucket(url: str, complain: _Complain) -> Iterator[ImportSource]:
    """It only lists and reads."""
    try:
        bucket = open_store(url)
    except UsageError as error:
        complain(_about_a_source(error))
        return

    def read(entry: StoreEntry) -> Iterator[bytes]:
        if entry.size <= _RANGE:
            yield bucket.get(entry.key)
        else:
            yield from (bucket.get(entry.key, at, at + _RANGE) for at in range(0, entry.size, _RANGE))

    try:
        nodes = nodes_among(bucket.entries(""), bucket.location)
        if not nodes:
            complain(
                f"{url} holds no History Server's logs. Give its bucket and root directory. "
                "Copy any other logs to a directory first."
            )
        yield from _staged(nodes, _Holder(bucket.location, bucket.location, read), complain)
    except StoreError as error:
        complain(_about_a_source(error))


def is_servers_session(session: Path, folders: Sequence[str]) -> bool:
    names = list(folders)
    if LOGS in folders:
        with contextlib.suppress(OSError):
            names += [entry.name for entry in os.scandir(session / LOGS) if entry.is_dir()]
    return any(NODE_ID.fullmatch(name) or name in ("node_events", "job_events") for name in names)


def in_copy(session: Path, shown_as: str, complain: _Complain) -> Iterator[ImportSource]:
    def unreadable(error: OSError) -> None:
        complain(f"Cannot read {error.filename}: {error.strerror}.")

    def read(entry: StoreEntry) -> Iterator[bytes]:
        with open(os.open(session / entry.key, os.O_RDONLY | os.O_NOFOLLOW | os.O_NONBLOCK), "rb") as file:
            yield from iter(lambda: file.read(_RANGE), b"")

    entries = []
    for folder, _, files in os.walk(session, onerror=unreadable):
        for path in (Path(folder, name) for name in files):
            try:
                status = path.lstat()
            except OSError as error:
                unreadable(error)
                continue
            key = path.relative_to(session).as_posix()
            if stat.S_ISREG(status.st_mode):
                entries.append(StoreEntry(key, status.st_size, status.st_mtime))
            else:
                complain(f"{shown_as}: left out {key!r}: it is a link or a special file.")
    yield from _staged(nodes_among(entries, str(session)), _Holder(str(session), shown_as, read), complain)


def _staged(nodes: Sequence[NodeObjects], holder: _Holder, complain: _Complain) -> Iterator[ImportSource]:
    machines: dict[str, dict[str, str]] = {}
    for node in nodes:
        shown_as = holder.shown_as + f"{node.above}/{node.session}/{node.node}"[len(holder.root) :]
        with tempfile.TemporaryDirectory(prefix="raykeeper-import-") as name:
            scratch = Path(os.path.realpath(name))
            if sum(e.size for e in [*node.logs.values(), *node.events]) > shutil.disk_usage(name).free * 0.9:
                complain(f"{shown_as} does not fit in {scratch.parent}. Set TMPDIR to a larger disk.")
                continue
            (scratch / LOGS).mkdir()
            events = {f"events/{n}": [LogChunk(0, entry)] for n, entry in enumerate(node.events)}
            files = {**{f"{LOGS}/{path}": parts for path, parts in rays_files(node.logs)}, **events}
            gaps = _copy_all(files, holder, scratch)
            if not any(logical_name(path)[0].startswith("raylet.") for path in node.logs):
                gaps.append(_NEVER_UPLOADED)
            for path, (part,) in events.items():
                if "node_events/" in f"{holder.root}/{part.entry.key}":
                    machines.update(machines_in(scratch / path))
            origin = ImportOrigin(
                cluster=node.facts.get("ray_cluster"),
                run=node.session,
                node={**machines.get(node.node, {}), "id": node.node},
                facts=node.facts,
                event_files=tuple(scratch / path for path in events if (scratch / path).exists()),
                gaps=tuple(gaps),
                keeps_times=False,
            )
            yield ImportSource(scratch / LOGS, shown_as, origin)


def _copy_all(files: dict[str, list[LogChunk]], holder: _Holder, scratch: Path) -> list[GapRecord]:
    pool = ThreadPoolExecutor(_AT_ONCE)
    try:
        found = pool.map(lambda path: _copy(files[path], holder, scratch, path), files)
        return [gap for gaps in found for gap in gaps]
    finally:
        pool.shutdown(cancel_futures=True)


def _copy(parts: Sequence[LogChunk], holder: _Holder, scratch: Path, path: str) -> list[GapRecord]:
    """Parts overlap where the collector restarted, and one that it failed to upload leaves a hole."""
    log = path.removeprefix(f"{LOGS}/") if path.startswith(f"{LOGS}/") else ""
    if (safe := safe_parts(path)) is None:
        return [GapRecord("unreadable", "Its name leads outside, or too deep.", log)]
    target, gaps, end = scratch.joinpath(*safe), [], 0
    try:
        target.parent.mkdir(parents=True, exist_ok=True)
        with target.open("xb") as file:
            for at, entry in parts:
                if at > end:
                    gaps.append(
                        GapRecord("missed", f"The History Server lacks its bytes {end} to {at}.", log)
                    )
                    end = at
                position = at
                for data in holder.read(entry):
                    file.write(data[end - position :])
                    position += len(data)
                    end = max(end, position)
        os.utime(target, (max(part.entry.modified for part in parts),) * 2)
    except MissingObjectError:
        target.unlink()
        if any(part.entry.size for part in parts):  # Otherwise it marked an empty folder.
            gaps.append(GapRecord("removed", "It was removed during the import.", log))
    except OSError as error:
        gaps.append(GapRecord("unreadable", f"Cannot copy {parts[0].entry.key}: {error.strerror}.", log))
    return gaps


def _about_a_source(error: RaykeeperError) -> str:
    """The store's messages take it for the archive."""
    text = str(error)
    for theirs, ours in (
        ("the archive ", ""),
        ("An archive", "A source"),
        ("as an archive", "as a source"),
        ("Create the bucket, or correct --archive", "Check the bucket's name"),
        ("list, get, put and delete", "list and get"),
    ):
        text = text.replace(theirs, ours)
    return text
