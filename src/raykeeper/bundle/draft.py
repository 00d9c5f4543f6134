"""A bundle while it is gathered. Everything passes through here, and is redacted on its way to the disk."""

from __future__ import annotations

import contextlib
import functools
import json
import os
import re
import threading
from collections.abc import Callable, Iterable
from dataclasses import dataclass
from pathlib import Path
from typing import Any, NamedTuple

import msgspec

from raykeeper.archive.keys import new_id
from raykeeper.bundle.model import BundleLimits, Omission, Reason
from raykeeper.collect.record_buffer import json_line
from raykeeper.redact.redactor import Redactor

_KEY_LINE = re.compile(rb"-----(BEGIN|END) [A-Z0-9 ]{0,40}PRIVATE KEY[^\n]*\n?")
_LONGEST_KEY = 32 << 10
_PACKED = (b"\x1f\x8b", b"PK\x03\x04", b"\x28\xb5\x2f\xfd", b"\xfd7zXZ", b"BZh9")
_HOLE = re.compile(rb"\0{8,}")  # As a power loss or a truncation leaves in a log.
_ODD = re.compile("[\0-\x06\x0e-\x1a\ufffd]")
_SAMPLE = 4096

_LONGEST_NAME = 240
_LONGEST_DETAIL = 600
_CHUNK = 1 << 20
_JSON_STRING = re.compile(r'"([^"\\]*(?:\\.[^"\\]*)*)"')


@dataclass(frozen=True)
class HeadAndTail:
    """The start and the end of a file, and how much was cut between them.

    The cut cannot leave half a secret for patterns to miss.
    """

    head: bytes
    tail: bytes = b""
    cut: int = 0  # Bytes between the two.

    @classmethod
    def of(cls, head: bytes, tail: bytes, size: int) -> HeadAndTail:
        if len(head) + len(tail) >= size:
            return cls(head + tail)
        head = head[: max(head.rfind(b"\n"), head.rfind(b"\r")) + 1]
        # A progress bar can go on for megabytes with no newline.
        start = tail.find(b"\n", 0, -1) + 1 or tail.find(b"\r") + 1 or len(tail)
        tail = past_broken_key(tail[start:])
        return cls(head, tail, size - len(head) - len(tail))

    @property
    def is_text(self) -> bool:
        """Patterns find nothing in compressed bytes, or in UTF-16."""
        sample = _HOLE.sub(b"", self.head[:_SAMPLE] or self.tail[:_SAMPLE]).decode(errors="replace")
        return not self.head.startswith(_PACKED) and len(_ODD.findall(sample)) <= max(8, len(sample) // 5)


def past_broken_key(tail: bytes) -> bytes:
    """A private key is known by its first line. Drop the rest of one whose first line was cut off."""
    first = _KEY_LINE.search(tail, 0, _LONGEST_KEY)
    return tail[first.end() :] if first and first[1] == b"END" else tail


class DraftClosedError(Exception):
    """The time is up. Whoever is still gathering should stop."""


class BundleFullError(Exception):
    """The bundle has reached its size."""


class AddedFile(NamedTuple):
    """A file that a draft has taken, as it was written."""

    path: str  # Not always the one asked for: names are redacted too.
    size: int


class BundleDraft:
    """A bundle's files and notes while they are gathered. Safe from any thread."""

    def __init__(self, root: Path, limits: BundleLimits, redactor: Redactor) -> None:
        self.id = new_id()
        self.root = root
        self.limits = limits
        self.redactor = redactor
        self.size = 0
        self.paths: set[str] = set()
        self.sources: list[str] = []
        self.versions: list[str] = []
        self.omissions: list[Omission] = []
        self.unfinished: dict[str, Callable[[], None]] = {}  # What each open folder needs at the end.
        self.disk_error: OSError | None = None
        self._lock = threading.Lock()
        self._logs: dict[str, frozenset[str]] = {}  # By path, the secrets that were known when it was read.
        self._folders: set[str] = set()
        self._made: set[Path] = set()
        self._claimed: set[tuple[str, str]] = set()
        self._sole_writer: threading.Thread | None = None

    def close(self) -> None:
        """From now on only the calling thread may add anything."""
        with self._lock:
            self._sole_writer = threading.current_thread()

    def check_open(self) -> None:
        if self._sole_writer not in (None, threading.current_thread()):
            raise DraftClosedError

    def omit(self, reason: Reason, subject: str, detail: str) -> None:
        omission = Omission(reason, self.clean(subject), self.clean(detail)[:_LONGEST_DETAIL])
        with self._lock:
            self.check_open()
            self.omissions.append(omission)

    def note_source(self, text: str) -> None:
        self.sources.append(self.clean(text))

    def note_version(self, text: str) -> None:
        self.versions.append(self.clean(text))

    def clean(self, text: str) -> str:
        return self.redactor.text(text.encode(errors="backslashreplace").decode())

    def claim(self, run: str, nodes: Iterable[str]) -> bool:
        """Whether any of these nodes' logs are still wanted. A second redacted copy would repeat lines."""
        wanted = {(run, node) for node in nodes}
        with self._lock:
            if wanted and wanted <= self._claimed:
                return False
            self._claimed |= wanted
        return True

    def claimed_runs(self) -> set[str]:
        with self._lock:
            return {run for run, _ in self._claimed}

    def folder(self, *names: str) -> str:
        return "/".join(map(self._name, names))

    def new_folder(self, parent: str, name: str, child: str) -> str:
        """A folder that nobody else has been given."""
        name, child = self._name(name), self._name(child)
        with self._lock:
            folder, number = f"{parent}/{name}/{child}", 1
            while folder.lower() in self._folders:
                number += 1
                folder = f"{parent}/{name}-{number}/{child}"
            self._folders.add(folder.lower())
        return folder

    def add_log(
        self, folder: str, name: str, excerpt: HeadAndTail, modified: float | None = None
    ) -> AddedFile:
        mark = [b"[raykeeper bundle: %d bytes were cut here]\n" % excerpt.cut] if excerpt.cut else []
        known = self.redactor.learned
        parts = [*self._redacted(excerpt.head), *mark, *self._redacted(excerpt.tail)]
        return self._add(folder, name, b"".join(parts), modified, known=known)

    def add_records(self, folder: str, name: str, lines: Iterable[bytes], modified: float) -> AddedFile:
        """JSON lines. One that damage has broken is left out, as any reader would."""
        kept = []
        for line in lines:
            self.check_open()
            with contextlib.suppress(msgspec.DecodeError, UnicodeDecodeError, RecursionError):
                kept.append(json_line(self.redactor.structure(msgspec.json.decode(line))))
        return self._add(folder, name, b"".join(kept), modified)

    def add_json(self, folder: str, name: str, value: Any) -> AddedFile:
        return self._add(folder, name, as_json(self.redactor.structure(value)), None)

    def add_redacted(self, folder: str, name: str, data: bytes) -> AddedFile:
        """For what the caller has put through the redactor."""
        return self._add(folder, name, data, None)

    def add_derived(self, folder: str, name: str, data: bytes) -> AddedFile:
        """For what was made only of redacted things, and which the bundle needs however full it is."""
        return self._add(folder, name, data, None, always=True)

    def remove_late_secrets(self) -> None:
        """Once it is closed: remove each secret from what was added before that secret was known."""
        learned = self.redactor.learned
        for path in sorted(self.paths):
            if late := learned - self._logs.get(path, frozenset()):
                self._remove_from(path, late)
        clean = functools.partial(self.redactor.repeats, secrets=learned)
        self.sources, self.versions = list(map(clean, self.sources)), list(map(clean, self.versions))
        self.omissions = [Omission(o.reason, clean(o.subject), clean(o.detail)) for o in self.omissions]
        for path in sorted(self.paths):
            if (name := clean(path)) != path:
                self.paths = self.paths - {path} | {name}
                os.renames(self.root / path, self.root / name)

    def _remove_from(self, path: str, secrets: frozenset[str]) -> None:
        target = self.root / path
        text, status = target.read_bytes().decode(errors="surrogateescape"), target.stat()
        if not (found := [secret for secret in secrets if secret in text]):
            return
        if path.endswith((".json", ".jsonl")) and path not in self._logs:
            # Only in strings, since a number may equal a secret.
            text = _JSON_STRING.sub(lambda string: f'"{self.redactor.repeats(string[1], found)}"', text)
        else:
            text = self.redactor.repeats(text, found)
        self.size += target.write_bytes(text.encode(errors="surrogateescape")) - status.st_size
        os.utime(target, ns=(status.st_atime_ns, status.st_mtime_ns))

    def _redacted(self, data: bytes) -> Iterable[bytes]:
        for chunk in self.redactor.stream(data[at : at + _CHUNK] for at in range(0, len(data), _CHUNK)):
            self.check_open()
            yield chunk

    def _name(self, name: str) -> str:
        """Names come from clusters and from logs' folders, so none may lead anywhere."""
        safe = "".join(c if c.isprintable() and c not in "/\\" else "_" for c in self.clean(name))
        return safe.encode()[:_LONGEST_NAME].decode(errors="ignore") if safe.strip(".") else "_"

    def _add(
        self,
        folder: str,
        name: str,
        data: bytes,
        modified: float | None,
        *,
        always: bool = False,
        known: frozenset[str] | None = None,
    ) -> AddedFile:
        wanted = "/".join(filter(None, [folder, *map(str if always else self._name, name.split("/"))]))
        with self._lock:
            self.check_open()
            if self.size + len(data) > self.limits.size and not always:
                raise BundleFullError
            path, number = wanted, 1
            while path in self.paths:
                number += 1
                path = f"{wanted}-{number}"
            target = self.root / path
            try:
                if target.parent not in self._made:
                    target.parent.mkdir(parents=True, exist_ok=True)
                    self._made.add(target.parent)
                target.write_bytes(data)
            except (FileExistsError, NotADirectoryError, IsADirectoryError):
                raise
            except OSError as error:
                self.disk_error = error
                raise
            if modified is not None:
                with contextlib.suppress(OverflowError, ValueError):
                    os.utime(target, (modified, modified))
            self.paths.add(path)
            if known is not None:
                self._logs[path] = known
            self.size += len(data)
        return AddedFile(path, len(data))


def as_json(value: object) -> bytes:
    return json.dumps(msgspec.to_builtins(value), indent=1).encode() + b"\n"
