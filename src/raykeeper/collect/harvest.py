"""Decides what of a log directory goes into the next segment, and what has to be declared a gap."""

from __future__ import annotations

import time
from collections.abc import Callable, Iterable, Iterator

from msgspec.structs import replace

from raykeeper.archive.records import Gap, Stream, escape_path, unescape_path
from raykeeper.archive.segment import SegmentBuilder
from raykeeper.collect.follower import Follower, stream_gap
from raykeeper.collect.missed import ArrivalLedger, broken_chains
from raykeeper.collect.resuming import Past, find_stream
from raykeeper.collect.transcribing import Transcriber
from raykeeper.collect.tree import Changes, LogFile, LogTree
from raykeeper.raycompat.layout import logical_name, lost_its_start

# A deleted file's writer may still have it open. Small ones are held to the end, others until quiet.
_AFTERLIFE = 5.0
_SMALL_FILE, _MOST_LINGERING = 4 << 20, 256
_MOST_PINNED = 1 << 30
# Seconds between looks at every file, for each file there is. inotify misses other hosts' writes.
_SWEEP_WATCHED, _SWEEP_POLLED = 4e-3, 5e-4
_RECENT = 120.0
_NEW_FILES_A_SEGMENT = 1000
ROTATED_AWAY = "Rotation may have deleted parts of it before they were read."


class Harvest:
    def __init__(self, tree: LogTree, writer: str, now: float) -> None:
        self.tree = tree
        self.transcriber = Transcriber(tree, writer)
        self.changed_at = now
        self.denied: dict[str, str] = {}  # What we may not read, and why.
        # Told of every file once its past is known, and then of each that changes, before it is read.
        self.tap: Callable[[Iterable[Follower], float], None] | None = None
        self.found_ids = False  # Some that a summary may lack. Whoever acts on it clears it.
        self._has_resumed = False
        self._writer = writer
        self._followers: dict[LogFile, Follower] = {}
        self._waiting: set[Follower] = set()
        self._recent: set[Follower] = set()
        self._retired: list[Stream] = []
        self._declared: set[tuple[str, str]] = set()
        self._gaps: list[Gap] = []
        self._records: list[Stream] = []
        self._ledger = ArrivalLedger()
        self._swept_at = now
        self._accept(tree.look_at_all(), now)
        self.changed_at = min(now, max((f.modified_ns / 1e9 for f in tree.files.values()), default=now))

    @property
    def backlog(self) -> int:
        return sum(self._backlog_of(follower) for follower in self._waiting)

    def streams(self) -> Iterator[Stream]:
        yield from self._retired
        yield from (follower.stream for follower in self._followers.values() if follower.announced)

    def has_news(self, now: float, *, last: bool) -> bool:
        if self._gaps or self._records or any(self._is_spent(f, now, last) for f in self.tree.adrift):
            return True
        return any(last or not follower.is_resting(now) for follower in self._waiting)

    def look(self, now: float, *, closely: bool = False, everywhere: bool = False) -> None:
        """Open new files at once. Writes to open ones can wait for a close look, just before a flush."""
        hints = self.tree.hints
        blind = hints.partial or hints.overflowed
        pace = len(self._followers) * _SWEEP_POLLED if blind else 2 + len(self._followers) * _SWEEP_WATCHED
        if everywhere or hints.overflowed or (closely and not 0 <= now - self._swept_at < pace):
            hints.written.clear()
            changes = self.tree.look_at_all()
            self._swept_at = now
        elif closely:
            self._recent = {f for f in self._recent if now - f.changed_at < _RECENT} if blind else set()
            changes = self.tree.look_at(hints.renamed | hints.written | {f.file.path for f in self._recent})
            hints.written.clear()
        elif hints.renamed or self._ledger:
            changes = self.tree.look_at(hints.renamed)
        else:
            return
        lost = set(self._ledger.settle(hints.arrivals, changes))
        if blind:
            lost |= broken_chains(changes.opened, (f for f in self._followers if not f.gone))
        for name in sorted(lost):
            self._declare("missed", "A file of this log came and went before it could be opened.", name)
        hints.renamed.clear()
        hints.arrivals.clear()
        hints.overflowed = False
        self._accept(changes, now)

    def resume(self, past: Past, now: float) -> None:
        """Tie the open files to the streams that they continue, and account for the streams left over."""
        self.look(now, everywhere=True)
        self.transcriber.done_before = past.transcribed
        self._declared |= past.gaps
        self._gaps = [gap for gap in self._gaps if (gap.reason, gap.path) not in past.gaps]
        unclaimed = {name: list(streams) for name, streams in past.streams.items()}
        continued = set()
        oldest: dict[str, Follower] = {}
        for follower in sorted(self._followers.values(), key=lambda follower: follower.file.born):
            name = follower.stream.name
            oldest.setdefault(name, follower)
            descriptor = self.tree.descriptor_of(follower.file) if unclaimed.get(name) else None
            if descriptor is not None and (
                stream := find_stream(unclaimed[name], follower.file.inode, descriptor)
            ):
                unclaimed[name].remove(stream)
                follower.resume(replace(stream, inode=follower.file.inode, whole=False))
                continued.add(name)
        self._has_resumed = True
        if self.tap:
            self.tap(self._followers.values(), now)
        for name, follower in oldest.items():
            if self.transcriber.withholds(follower.file):
                continue
            if name not in continued and self._may_lack_its_start(follower, known=name in past.streams):
                self._declare("missed", ROTATED_AWAY, unescape_path(name))
        for stream in (stream for streams in unclaimed.values() for stream in streams):
            self._retired.append(stream)
            if not stream.gone and not stream.snapshot and stream.inode:
                self._records.append(
                    replace(stream, writer=self._writer, time=max(now, stream.time), gone=True)
                )
                if not past.ended:
                    detail = "It was removed while no collector was watching, and may have had more."
                    self._gaps.append(stream_gap(stream, "removed", detail))

    def fill(self, builder: SegmentBuilder, now: float, *, last: bool) -> bool:
        """Fill a segment, and say whether there is more that did not fit."""
        behind = False
        # Python keeps the memory that a segment of very many files has taken. A share keeps this linear.
        room = len(self._waiting) if last else max(_NEW_FILES_A_SEGMENT, len(self._waiting) // 4)
        # Smallest first, so that a huge backlog in one file does not hold up the news in the others.
        for follower in sorted(
            self._waiting, key=lambda follower: (self._backlog_of(follower), follower.file.born)
        ):
            room -= not follower.announced
            if room < 0 and not follower.announced:
                behind = True
            elif last or not follower.is_resting(now):
                if self._take(follower, builder, now):
                    self._waiting.discard(follower)
                else:
                    behind = True
        self._waiting = set(self._waiting)  # A set keeps the room that it once needed.
        for file in [file for file in self.tree.adrift if self._is_spent(file, now, last)]:
            self._retire(self._followers[file], now)
        builder.streams += self._records
        builder.gaps += self._gaps
        self._records, self._gaps = [], []
        return behind

    def shed_deleted_files(self, now: float) -> None:
        """Deleted files that we hold open still fill the user's disk. Bound that while the store is down."""
        held = sorted((f for f in self.tree.adrift if f.descriptor is not None), key=lambda f: f.modified_ns)
        excess = sum(file.size for file in held) - min(_MOST_PINNED, self.tree.free_space()) if held else 0
        for file in held:
            if excess <= 0:
                break
            excess -= file.size
            self._retire(self._followers[file], now)

    def _accept(self, changes: Changes, now: float) -> None:
        born = time.time_ns()
        oldest_first = sorted(changes.opened, key=lambda file: -logical_name(file.path)[1])
        for order, file in enumerate(oldest_first):
            file.born = born + order
            self._followers[file] = Follower.begin(file, self._writer)
        for file in changes.touched:
            follower = self._followers[file]
            follower.changed_at = self.changed_at = now
            self._waiting.add(follower)
            if self.tree.hints.partial and now - file.modified_ns / 1e9 < _RECENT:
                self._recent.add(follower)
        if self.tap and self._has_resumed:
            self.tap((self._followers[file] for file in changes.touched), now)
        for path, reason in changes.skipped.items():
            self._declare("skipped", reason, path)
        for path, reason in changes.denied.items():
            self._declare("unreadable", reason, path)
        self.denied.update(changes.denied)
        for file in changes.opened:
            self.denied.pop(file.path, None)

    def _backlog_of(self, follower: Follower) -> int:
        withheld = self.transcriber.withholds(follower.file)
        return self.transcriber.backlog(follower.file) if withheld else follower.backlog

    def _take(self, follower: Follower, builder: SegmentBuilder, now: float) -> bool:
        descriptor = self.tree.descriptor_of(follower.file)
        if descriptor is None:
            return True  # It has moved or gone, and the next look finds out which.
        before, told = follower.stream, follower.stream.ids if follower.announced else {}
        try:
            if not self.transcriber.take(follower.file, descriptor, builder, now):
                return False
            return self.transcriber.withholds(follower.file) or follower.take(descriptor, builder, now)
        except OSError as error:
            follower.report(builder, now)
            self._declare("failed", f"Reading it failed: {error.strerror}.", follower.file.path)
            return True
        finally:
            self.found_ids |= follower.announced and follower.stream.ids != told
            if follower.stream.id != before.id and not before.snapshot:
                self._retired.append(before)

    def _is_spent(self, file: LogFile, now: float, last: bool) -> bool:
        follower = self._followers[file]
        if follower in self._waiting:
            return False
        cheap_to_hold = file.size < _SMALL_FILE and len(self.tree.adrift) < _MOST_LINGERING
        if last or file.descriptor is None:
            return True
        return (
            not (follower.stream.rank == 0 and cheap_to_hold)
            and not 0 <= now - follower.changed_at < _AFTERLIFE
        )

    def _retire(self, follower: Follower, now: float) -> None:
        file = follower.file
        if not self.transcriber.withholds(file):
            self._record_end(follower, now)
        elif follower in self._waiting:
            self._gaps.append(
                Gap("removed", "An export file was deleted before all its records were stored.")
            )
        self.transcriber.forget(file)
        self.tree.release(file)
        self._waiting.discard(follower)
        self._recent.discard(follower)
        del self._followers[file]

    def _record_end(self, follower: Follower, now: float) -> None:
        file = follower.file
        whole = file.descriptor is not None and follower not in self._waiting and not follower.backlog
        stream = replace(follower.stream, writer=self._writer, time=max(now, follower.stream.time), gone=True)
        self._records.append(replace(stream, whole=whole))
        self._retired.append(stream)
        if not whole and not stream.snapshot:
            end = file.size if follower.backlog else None
            self._gaps.append(stream_gap(stream, "removed", "It was deleted before its end was stored.", end))

    def _may_lack_its_start(self, follower: Follower, *, known: bool) -> bool:
        name, rank = logical_name(follower.file.path)
        return rank > 0 and (known or lost_its_start(name, rank, self.tree.head_of(follower.file)))

    def _declare(self, reason: str, detail: str, path: str) -> None:
        gap = Gap(reason, escape_path(detail), escape_path(path))
        if (reason, gap.path) not in self._declared:
            self._declared.add((reason, gap.path))
            self._gaps.append(gap)
