"""How far each file of a session has been passed on as JSON lines, and whose lines they are."""

from __future__ import annotations

import contextlib
import os
import zlib
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path

from raykeeper.archive.keys import RunKey
from raykeeper.archive.records import FINGERPRINT_WINDOW, StreamRecord, escape_path
from raykeeper.collect.logs.resume import file_fingerprint
from raykeeper.collect.logs.tree import LogTree, TrackedFile
from raykeeper.host.files import in_folder, inode_identity, open_regular
from raykeeper.raycompat.logs.labels import describe_log
from raykeeper.raycompat.logs.layout import logical_name, parse_log_name

_MARK = 256
_NAMES_ITS_NODE = ("raylet", "core-worker", "core-driver")


class FeedSession:
    """One session whose logs are printed, and the labels that its lines get."""

    def __init__(self, tree: LogTree, run: RunKey, host: str) -> None:
        self.tree = tree
        self.cursors: dict[TrackedFile, FeedCursor] = {}
        self.closed = False
        self._labels = {"cluster": run.cluster, "run": run.run, "host": host}
        self._nodes: set[str] = set()
        self._node_of_worker: dict[str, str] = {}

    def learn_node(self, file: TrackedFile) -> None:
        name = logical_name(file.path)[0]
        parsed = parse_log_name(name)
        if parsed.kind not in _NAMES_ITS_NODE or parsed.worker in self._node_of_worker:
            return
        if node := describe_log(name, self.tree.head_of(file))[0].get("node"):
            self._nodes.add(node)
            if parsed.worker:
                self._node_of_worker[parsed.worker] = node

    def labels_of(self, name: str, head: bytes) -> dict[str, str | None]:
        ids, _ = describe_log(name, head)
        only_node = next(iter(self._nodes)) if len(self._nodes) == 1 else None
        return {
            **self._labels,
            "node": ids.get("node") or self._node_of_worker.get(ids.get("worker", "")) or only_node,
            "job": ids.get("job") or ids.get("submission"),
            "file": escape_path(name),
        }


@dataclass(eq=False, slots=True)
class FeedCursor:
    """How far one file has been printed."""

    source: FeedSession
    file: TrackedFile
    name: str
    offset: int = 0
    end: int = 0  # The file's size at the last look.
    mark: int = 0  # A checksum of the bytes just before the offset, which shows a rewrite.
    grew_at: float = 0.0
    half_line: bool = False  # All that is left is a line without its end.
    held: int | None = None  # A descriptor of our own, for a file that has been deleted.

    @property
    def backlog(self) -> int:
        return max(0, self.end - self.offset)

    def skip(self, stored: StreamRecord) -> None:
        """Begin after what an earlier collector stored, if the file still starts with that."""
        with contextlib.suppress(OSError), self.opened() as descriptor:
            if descriptor is not None and file_fingerprint(descriptor, stored.size) == stored.fingerprint:
                self.move_to(descriptor, stored.size)

    def move_to(self, descriptor: int, offset: int) -> None:
        self.offset, self.mark = offset, _mark_at(descriptor, offset)

    def is_rewritten(self, descriptor: int) -> bool:
        return _mark_at(descriptor, self.offset) != self.mark

    def labels(self, descriptor: int) -> dict[str, str | None]:
        return self.source.labels_of(self.name, os.pread(descriptor, FINGERPRINT_WINDOW, 0))

    def let_go(self) -> None:
        if self.held is not None:
            os.close(self.held)
            self.held = None

    @contextlib.contextmanager
    def opened(self) -> Iterator[int | None]:
        """None if the file no longer exists."""
        descriptor = self.held if self.held is not None else self.file.descriptor
        if descriptor is not None or self.file.gone:
            yield descriptor
            return
        for path in self._likely_paths():
            if (found := _open_if_same(path, self.file)) is not None:
                try:
                    yield found
                finally:
                    os.close(found)
                return
        yield None

    def _likely_paths(self) -> Iterator[Path]:
        """Where the file was, and where it may have moved since the tree last looked."""
        root = self.source.tree.root
        yield root / self.file.path
        yield root / "old" / self.file.path
        with contextlib.suppress(OSError), os.scandir((root / self.file.path).parent) as entries:
            yield from [Path(entry) for entry in entries if entry.inode() == self.file.number]


def _open_if_same(path: Path, file: TrackedFile) -> int | None:
    try:
        with in_folder(path.parent) as folder:
            descriptor = open_regular(path.name, folder)
    except OSError:
        return None
    if inode_identity(descriptor) == file.inode:
        return descriptor
    os.close(descriptor)
    return None


def _mark_at(descriptor: int, offset: int) -> int:
    return zlib.crc32(os.pread(descriptor, min(offset, _MARK), max(0, offset - _MARK)))
