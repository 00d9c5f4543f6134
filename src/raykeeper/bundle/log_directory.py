"""One of Ray's log directories in a bundle: Ray's own tree, our records, and a label that describes both."""

from __future__ import annotations

from collections.abc import Iterable

from msgspec.structs import replace

from raykeeper.archive.keys import RunKey
from raykeeper.archive.records import (
    FILE_CHANNEL,
    GapRecord,
    SiteSummary,
    StreamRecord,
    escape_path,
    unescape_path,
)
from raykeeper.bundle.draft import AddedFile, BundleDraft, BundleFullError, HeadAndTail
from raykeeper.bundle.model import FORMAT, LABEL, RAY, RECORDS, BundledFile, DirectoryLabel, Reason
from raykeeper.bundle.task_pool import NO_ROOM
from raykeeper.collect.record_buffer import json_line
from raykeeper.raycompat.logs.layout import LOGS

_EXPORTS = "export_events/"
_MORE = "Allow more with --max-size and --max-file-size."


class BundledDirectory:
    """One of Ray's log directories while it is added to a draft."""

    def __init__(self, draft: BundleDraft, name: str, key: RunKey, summary: SiteSummary) -> None:
        self.folder = draft.new_folder(RAY, name, key.run)
        self.gaps: list[GapRecord] = []
        self._draft = draft
        self._key = key
        self._summary = summary
        self._parts: list[BundledFile] = []
        self._withheld_exports = False
        draft.unfinished[self.folder] = lambda: self.label(whole=False)

    def add(self, stream: StreamRecord, excerpt: HeadAndTail) -> None:
        path = unescape_path(stream.path)
        try:
            if stream.channel != FILE_CHANNEL:
                self.add_records(stream, (excerpt.head + excerpt.tail).split(b"\n"))
            elif path.startswith(_EXPORTS):
                self.withhold_exports()
                return
            elif not excerpt.is_text:
                self.omit("withheld", path, "It is not text, so it cannot be redacted.")
                return
            else:
                self._note(
                    stream, self._draft.add_log(self.folder, f"{LOGS}/{path}", excerpt, stream.modified)
                )
        except BundleFullError:
            self.omit("cut", path, NO_ROOM)
        else:
            self.note_cut(path, excerpt)

    def add_records(self, stream: StreamRecord, lines: Iterable[bytes]) -> None:
        name = f"{RECORDS}/{stream.channel}/{stream.name}.jsonl"
        self._note(stream, self._draft.add_records(self.folder, name, lines, stream.modified))

    def note_cut(self, path: str, excerpt: HeadAndTail) -> None:
        if excerpt.cut:
            start = len(excerpt.head)
            self.omit(
                "cut",
                path,
                f"{excerpt.cut} bytes were cut from the bundle's copy. {_MORE}",
                start,
                excerpt.cut,
            )

    def withhold_exports(self) -> None:
        if not self._withheld_exports:
            self._withheld_exports = True
            detail = "These files hold whole environments. Ray's state is kept as redacted records instead."
            self._draft.omit("withheld", f"{self.folder}/{LOGS}/{_EXPORTS}", detail)

    def leave_out(self, count: int) -> None:
        self.omit("cut", "", f"{count} of its files did not fit in the bundle. Allow more with --max-size.")

    def omit(self, reason: Reason, path: str, detail: str, start: int | None = None, length: int = 0) -> None:
        end = None if start is None else start + length
        self.gaps.append(GapRecord(reason, escape_path(detail), escape_path(path), start=start, end=end))
        self._draft.omit(reason, f"{self.folder}/{LOGS}/{path}" if path else self.folder, detail)

    def label(self, *, whole: bool = True) -> None:
        """Call after the last file. If that never comes, whoever closes the draft does."""
        unfinished = (
            [] if whole else [GapRecord("cut", "The bundle has only some of this directory's files.")]
        )
        clean, structure = self._draft.clean, self._draft.redactor.structure
        life = self._summary.life
        life = replace(life, facts=structure(life.facts), nodes=structure(life.nodes))
        label = DirectoryLabel(
            format=FORMAT,
            bundle=self._draft.id,
            cluster=clean(self._key.cluster),
            run=clean(self._key.run),
            summary=replace(self._summary, life=life, tables=structure(self._summary.tables)),
            parts=self._parts,
            gaps=[replace(g, detail=clean(g.detail), path=clean(g.path)) for g in (*self.gaps, *unfinished)],
        )
        self._draft.add_derived(self.folder, LABEL, json_line(label))
        self._draft.unfinished.pop(self.folder, None)

    def _note(self, stream: StreamRecord, added: AddedFile) -> None:
        file = added.path.removeprefix(f"{self.folder}/")
        is_log = stream.channel == FILE_CHANNEL
        clean = self._draft.clean
        stream = replace(
            stream,
            name=clean(stream.name),
            path=escape_path(file.removeprefix(f"{LOGS}/")) if is_log else clean(stream.path),
            ids={kind: clean(value) for kind, value in stream.ids.items()},
            labels={kind: clean(value) for kind, value in stream.labels.items()},
        )
        self._parts.append(BundledFile(file, stream))
