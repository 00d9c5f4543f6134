"""Decides what of a log directory goes into the next segment, and what has to be declared a gap."""

from __future__ import annotations

import time
from collections.abc import Callable, Collection, Iterable, Iterator

from msgspec.structs import replace

from raykeeper.archive.records import GapRecord, Handover, StreamRecord, escape_path, unescape_path
from raykeeper.archive.segment import SegmentBuilder
from raykeeper.collect.logs.crowd_scan import CrowdScan
from raykeeper.collect.logs.deleted_files import DeletedFiles
from raykeeper.collect.logs.erased_files import keep_erased
from raykeeper.collect.logs.follower import FileFollower, stream_gap
from raykeeper.collect.logs.missed_files import MissedFileCounter, chain_starts, is_start_in_doubt
from raykeeper.collect.logs.pending_gaps import DELETED_UNSTORED, REMOVED_UNWATCHED, PendingGaps
from raykeeper.collect.logs.resume import ResumeState, find_stream
from raykeeper.collect.logs.tree import LogTree, TrackedFile, TreeChanges
from raykeeper.collect.state.export_events import ExportFileRecorder
from raykeeper.host.boot import boot_id, booted_at
from raykeeper.raycompat.logs.layout import (
    COMMAND_OUT,
    ROTATED_COMMAND_LOGS,
    is_finished,
    is_of_a_process,
    logical_name,
)
from raykeeper.raycompat.logs.stderr_logging import NO_LOG_FILES, UNLOGGED, has_run_a_raylet, lacks_raylet_log

# Seconds between looks at every file, for each file there is. inotify misses other hosts' writes.
_SWEEP_WATCHED, _SWEEP_POLLED = 4e-3, 5e-4
_RECENT = 120.0
_NEW_FILES_A_SEGMENT = 1000
_LOSSES = ("removed", "missed", "truncated")  # The gaps that a later look at the directory cannot find.
_CAME_AND_WENT = "A file of this log came and went before it could be opened."


class SegmentPlanner:
    """Fills each segment with the news of a directory's files, the smallest backlog first."""

    def __init__(self, tree: LogTree, writer: str, now: float) -> None:
        self.tree = tree
        self.export_recorder = ExportFileRecorder(tree, writer)
        self.scan = CrowdScan(tree, self.export_recorder.is_ours)
        self.gaps = PendingGaps()
        self.changed_at = now
        self.denied: dict[str, str] = {}  # What we may not read, and why.
        # Told of every file once its past is known, and then of each that changes, before it is read.
        self.tap: Callable[[Iterable[FileFollower], float], None] | None = None
        # Asked before a file is forgotten. It lets go of the file, or says that it cannot yet.
        self.untap: Callable[[TrackedFile], bool] = lambda file: True
        self.found_ids = False  # Some that a summary may lack. Whoever acts on it clears it.
        self._is_tapped = False
        self.is_unlogged = False  # Ray logs to its standard streams. Whoever tells the user clears it.
        self._has_seen_a_raylet = False
        self._writer = writer
        self._followers: dict[TrackedFile, FileFollower] = {}
        self._waiting: set[FileFollower] = set()
        self._recent: set[FileFollower] = set()
        self._retired: list[StreamRecord] = []
        self._records: list[StreamRecord] = []
        self._missed = MissedFileCounter()
        self._deleted = DeletedFiles(tree)
        self._swept_at = now
        self._observe(tree.look_at_all, now, blind=False)
        self.changed_at = min(now, max((f.modified_ns / 1e9 for f in tree.files.values()), default=now))

    @property
    def backlog(self) -> int:
        return sum(self._backlog_of(follower) for follower in self._waiting)

    @property
    def known(self) -> int:
        """How many files it has in memory."""
        return len(self._followers) + len(self._retired)

    @property
    def has_old_news(self) -> bool:
        """Whether a file has yet to be read that a restart would take for a stored one."""
        files = (follower.file for follower in self._waiting)
        return any(file.modified_ns < self.scan.settled and is_of_a_process(file.path) for file in files)

    def streams(self) -> Iterator[StreamRecord]:
        yield from self._retired
        yield from (follower.stream for follower in self._followers.values() if follower.announced)

    def losses(self, unstored: Collection[str], gaps: Iterable[GapRecord]) -> list[GapRecord]:
        """What only this process knows to be missing, if no more is stored.

        The segment in hand has `gaps`, and bytes of the `unstored` streams.
        """
        found = [gap for gap in (*gaps, *self.gaps.waiting) if gap.reason in _LOSSES]
        declared = {gap.stream for gap in found}
        ends = [(s, s.size) for s in self._retired if s.id in unstored and s.id not in declared]
        for follower in (self._followers[file] for file in self.tree.adrift):
            if follower.stream.id in unstored or self._backlog_of(follower):
                path = escape_path(follower.file.path)
                ends.append((replace(follower.stream, path=path), follower.file.size))
        found += [
            GapRecord("removed", DELETED_UNSTORED, s.path, s.id, end=end) for s, end in ends if not s.snapshot
        ]
        found += [
            GapRecord(
                "truncated", "It was truncated before it had been read.", escape_path(follower.file.path)
            )
            for follower in self._waiting
            if follower.file.shrank_to is not None and not follower.stream.snapshot
        ]
        return sorted(found, key=lambda gap: (gap.path, gap.stream, gap.reason))

    def has_news(self, now: float, *, last: bool) -> bool:
        if self.gaps.waiting or self._records or any(self._is_spent(f, now, last) for f in self.tree.adrift):
            return True
        return any(last or not follower.is_resting(now) for follower in self._waiting)

    def has_only_routine_news(self, now: float) -> bool:
        if (
            self.gaps.waiting
            or self._records
            or any(self._is_spent(file, now, False) for file in self.tree.adrift)
        ):
            return False
        return all(follower.has_only_routine_news() for follower in self._waiting)

    def look(self, now: float, *, closely: bool = False, everywhere: bool = False) -> None:
        """Open new files at once. Writes to open ones can wait for a close look, just before a flush."""
        hints = self.tree.hints
        blind = hints.partial or hints.overflowed
        self._deleted.has_lost_events |= blind
        for path in hints.written_late & self._deleted.presumed_whole:
            self.gaps.declare("removed", "It was written to after it had been deleted.", path)
        pace = len(self._followers) * _SWEEP_POLLED if blind else 2 + len(self._followers) * _SWEEP_WATCHED
        if everywhere or hints.overflowed or (closely and not 0 <= now - self._swept_at < pace):
            if hints.overflowed or (everywhere and self.scan.is_blind) or not self.tree.is_crowded:
                self.scan.ask()
            hinted = self.scan.unstored(hints.renamed) | hints.written
            hints.written.clear()
            hints.renamed.clear()
            hints.overflowed, self._swept_at = False, now

            def look_everywhere() -> TreeChanges:
                changes = self.tree.look_at_all()
                if self.tree.is_crowded:
                    changes.extend(self.tree.look_at(hinted))
                return changes

            self._observe(look_everywhere, now, blind=blind)
        elif closely or hints.renamed or self._missed:
            paths, hints.renamed = self.scan.unstored(hints.renamed), set()
            if closely:
                self._recent = {f for f in self._recent if now - f.changed_at < _RECENT} if blind else set()
                paths |= hints.written | {follower.file.path for follower in self._recent}
                hints.written.clear()
            self._observe(lambda: self.tree.look_at(paths), now, blind=blind)

    def scan_some(self, room: int, now: float) -> None:
        """Take up at most so many more files of a crowded directory."""
        if paths := self.scan.next_paths(room, now):
            self._observe(lambda: self.tree.look_at(paths), now, blind=False)

    def quiet_files(self, now: float) -> tuple[int, list[TrackedFile]]:
        """A time behind which no scan will look, and the processes' stored logs that are quiet since."""
        before = self.scan.may_forget_before(now if self.tree.is_crowded else self._swept_at)
        return before, [
            file
            for file, follower in self._followers.items()
            if file.modified_ns < before and is_of_a_process(file.path)
            if not file.gone and follower not in self._waiting
        ]

    def whole_logs_among(self, files: Collection[TrackedFile]) -> list[TrackedFile]:
        """Less those that the rotation of a log which goes on will rename."""
        going_on = {self._followers[file].stream.name for file in self._followers.keys() - set(files)}
        return [file for file in files if self._followers[file].stream.name not in going_on]

    def retired_sizes(self) -> list[int]:
        return [stream.size for stream in self._retired]

    def forget(self, files: Iterable[TrackedFile], earlier: Handover) -> Handover:
        """Forget these and all that have gone. All of them must be stored."""
        streams, self._retired = self._retired, []
        for file in filter(self.untap, files):
            streams += [follower.stream] if (follower := self._followers[file]).announced else []
            if self.export_recorder.is_ours(file.path) and not self.export_recorder.backlog(file):
                self.tree.remove(file)
            self._drop(file)
        self._deleted.presumed_whole.clear()
        self._followers = dict(self._followers)
        self.tree.is_crowded = True
        names = {stream.name for stream in streams} - {one.stream.name for one in self._followers.values()}
        unread = (one.file.modified_ns for one in self._waiting if is_of_a_process(one.file.path))
        writes = (earlier.first_write, *(stream.modified for stream in streams))
        return Handover(
            settled=min([self.scan.settled, *unread]),
            boot=boot_id(),
            booted=booted_at(),
            files=earlier.files + len(names),
            size=earlier.size + sum(stream.size for stream in streams),
            first_write=min(filter(None, writes), default=0.0),
        )

    def introduce(self, writer: str, builder: SegmentBuilder, now: float) -> None:
        """Describe every known file in a successor's first segment, ahead of any news of it."""

        def handed(stream: StreamRecord) -> StreamRecord:
            return replace(stream, writer=writer, handed=stream.size)

        self._writer, self._records = writer, list(map(handed, self._records))
        self._retired = list(map(handed, self._retired))
        for follower in self._followers.values():
            follower.writer, follower.stream = writer, handed(follower.stream)
        builder.streams += self.streams()
        self.export_recorder.introduce(writer, builder, now)

    def open_tap(self, now: float) -> None:
        if self.tap and not self._is_tapped:
            self.tap(self._followers.values(), now)
        self._is_tapped = True

    def resume(self, resumed: ResumeState, now: float) -> None:
        """Tie the open files to the streams that they continue, and account for the streams left over."""
        self.look(now, everywhere=True)
        if resumed.handover:
            self.scan.settled, self.tree.is_crowded = resumed.handover.settled, True
        if self.tree.is_crowded:
            self._seek([stream for streams in resumed.streams.values() for stream in streams], now)
        self.export_recorder.done_before = dict(resumed.export_offsets)
        self.gaps.resume(resumed)
        noted = {gap.stream for gap in resumed.lost}
        unclaimed = {name: list(streams) for name, streams in resumed.streams.items()}
        continued = self._continue(unclaimed, now)
        for file, follower in list(self._followers.items()) if resumed.handover else ():
            if not (follower.announced or file.gone) and self.scan.is_stored(file.path) and self.untap(file):
                self._drop(file)
        self.open_tap(now)
        oldest: dict[str, TrackedFile] = {}
        for file in sorted(self._followers, key=lambda file: file.born):
            oldest.setdefault(self._followers[file].stream.name, file)
        for name, file in oldest.items():
            if self.export_recorder.withholds(file):
                continue
            if name not in continued and self._may_lack_its_start(file, now, known=name in resumed.streams):
                self._declare_lost_start(file, known=name in resumed.streams)
        for stream in (stream for streams in unclaimed.values() for stream in streams):
            self._retired.append(stream)
            if not stream.gone and not stream.snapshot and stream.inode:
                whole = stream.size == stream.seen and is_finished(stream.path) and not stream.held
                self._records.append(
                    replace(stream, writer=self._writer, time=max(now, stream.time), gone=True, whole=whole)
                )
                if not resumed.ended and not whole and stream.id not in noted:
                    self.gaps.waiting.append(stream_gap(stream, "removed", REMOVED_UNWATCHED))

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
            self._retire(self._followers[file], now, last=last)
        builder.streams += self._records
        builder.gaps += self.gaps.take()
        self._records = []
        return behind or (last and bool(self._waiting))  # Finding a moved file can turn up others.

    def free_own_files(self) -> None:
        """Give the disk back what only raykeeper has put on it. All that was read must be stored."""
        self.export_recorder.free_recorded()
        for path in ROTATED_COMMAND_LOGS if COMMAND_OUT in self.tree.files else ():
            file = self.tree.files.get(path)
            if file and (follower := self._followers[file]).announced and follower not in self._waiting:
                self.tree.remove(file)

    def shed_deleted_files(self, now: float) -> None:
        """Deleted files that we hold open still fill the user's disk. Bound that while the store is down."""
        for file in self._deleted.beyond_the_limit():
            self._retire(self._followers[file], now)

    def _seek(self, streams: Collection[StreamRecord], now: float) -> None:
        """Open the files of these streams, which a crowded tree has passed over."""
        paths = [unescape_path(stream.path) for stream in streams if not stream.gone]
        self._observe(lambda: self.tree.look_at([*paths, *(f"old/{one}" for one in paths)]), now, blind=False)
        found = {file.inode for file in self._followers}
        if moved := {unescape_path(one.name) for one in streams if not one.gone and one.inode not in found}:
            self._observe(lambda: self.tree.look_at((), search=True, logs=moved), now, blind=False)

    def _drop(self, file: TrackedFile) -> None:
        follower = self._followers.pop(file)
        self._waiting.discard(follower)
        self._recent.discard(follower)
        self.export_recorder.forget(file)
        self.tree.forget(file)

    def _observe(self, look: Callable[[], TreeChanges], now: float, *, blind: bool) -> None:
        """Take in what a look finds, and declare the files that came and went unseen."""
        hints, counter = self.tree.hints, self._missed
        counter.add_arrivals(hints.arrivals)
        hints.arrivals.clear()
        changes = look()
        counter.add_opened(changes)
        if logs := counter.surplus():
            counter.add_opened(found := self.tree.look_at((), search=True, logs=logs))
            changes.extend(found)
        lost = counter.settle(self.tree.take_arrivals(changes.opened))
        starts = chain_starts(changes.opened, (f for f in self._followers if not f.gone)) if blind else {}
        known = (
            {s.name for s in (*self._retired, *(f.stream for f in self._followers.values()))}
            if starts
            else ()
        )
        self._accept(changes, now)
        for name, file in starts.items():
            is_known = escape_path(name) in known
            if name not in lost and self._may_lack_its_start(file, now, known=is_known):
                self._declare_lost_start(file, known=is_known)
        for name in sorted(lost):
            self.gaps.declare("missed", _CAME_AND_WENT, name)

    def _continue(self, unclaimed: dict[str, list[StreamRecord]], now: float) -> set[str]:
        """Give each file its stream out of `unclaimed`, and give the names of the logs that go on."""
        # A file may have been given any other name meanwhile. An inode without a birth time proves nothing.
        name_of = {s.inode: name for name, streams in unclaimed.items() for s in streams if "." in s.inode}
        continued: set[str] = set()
        tried: set[TrackedFile] = set()
        while files := sorted(self._followers.keys() - tried, key=lambda file: file.born):
            tried.update(files)
            for file in files:
                follower = self._followers[file]
                for name in (follower.stream.name, name_of.get(file.inode, "")):
                    if unclaimed.get(name) and (
                        stream := find_stream(unclaimed[name], file.inode, self._descriptor_of(file, now))
                    ):
                        unclaimed[name].remove(stream)
                        continued |= {name, follower.stream.name}
                        follower.resume(replace(stream, inode=file.inode, whole=False))
                        break
        return continued

    def _accept(self, changes: TreeChanges, now: float) -> None:
        born = time.time_ns()
        oldest_first = sorted(changes.opened, key=lambda file: -logical_name(file.path)[1])
        for order, file in enumerate(oldest_first):
            file.born = born + order
            self._followers[file] = FileFollower.begin(file, self._writer)
        for file in changes.touched:
            follower = self._followers[file]
            follower.changed_at = self.changed_at = now
            self._waiting.add(follower)
            self.gaps.see(file.path)
            if self.tree.hints.partial and now - file.modified_ns / 1e9 < _RECENT:
                self._recent.add(follower)
        if self.tap and self._is_tapped:
            self.tap((self._followers[file] for file in changes.touched), now)
        for path, reason in changes.skipped.items():
            self.gaps.declare("skipped", reason, path)
        for path, reason in changes.denied.items():
            if not self.export_recorder.is_closed_on_purpose(path):
                self.gaps.declare("unreadable", reason, path)
                self.denied[path] = reason
        if not self._has_seen_a_raylet and has_run_a_raylet(self.tree.files):
            self._has_seen_a_raylet, self.is_unlogged = True, lacks_raylet_log(self.tree.root)
            if self.is_unlogged:
                self.gaps.declare(UNLOGGED, NO_LOG_FILES, "")
        for file in changes.opened:
            self.denied.pop(file.path, None)

    def _backlog_of(self, follower: FileFollower) -> int:
        withheld = self.export_recorder.withholds(follower.file)
        return self.export_recorder.backlog(follower.file) if withheld else follower.backlog

    def _descriptor_of(self, file: TrackedFile, now: float) -> int | None:
        if self.tree.descriptor_of(file) is None and not file.gone:
            self._observe(lambda: self.tree.find(file), now, blind=self.tree.hints.partial)
        return self.tree.descriptor_of(file)

    def _take(self, follower: FileFollower, builder: SegmentBuilder, now: float) -> bool:
        descriptor = self._descriptor_of(follower.file, now)
        if descriptor is None:
            if not follower.file.gone:
                self.gaps.declare("failed", "It could not be opened again.", follower.file.path)
            return True
        before, told = follower.stream, follower.stream.ids if follower.announced else {}
        try:
            keep_erased(follower, descriptor, self.export_recorder.digest.removed)
            if not self.export_recorder.take(follower.file, descriptor, builder, now):
                return False
            return self.export_recorder.withholds(follower.file) or follower.take(descriptor, builder, now)
        except OSError as error:
            follower.report(builder, now)
            self.gaps.declare("failed", f"Reading it failed: {error.strerror}.", follower.file.path)
            return True
        finally:
            self.found_ids |= follower.announced and follower.stream.ids != told
            if follower.stream.id != before.id and not before.snapshot:
                self._retired.append(before)

    def _is_spent(self, file: TrackedFile, now: float, last: bool) -> bool:
        follower = self._followers[file]
        return follower not in self._waiting and (last or self._deleted.is_over(follower, now))

    def _retire(self, follower: FileFollower, now: float, *, last: bool = False) -> None:
        file = follower.file
        if not self.export_recorder.withholds(file):
            is_behind = follower in self._waiting or follower.backlog > 0
            stream = replace(
                follower.stream, writer=self._writer, time=max(now, follower.stream.time), gone=True
            )
            gap = self._deleted.gap_at_the_end(follower, stream, is_behind=is_behind, last=last)
            self._records.append(replace(stream, whole=gap is None))
            self._retired.append(stream)
            self.gaps.waiting += [gap] if gap and not stream.snapshot else []
        elif follower in self._waiting or (file.descriptor is None and self.export_recorder.backlog(file)):
            self.gaps.waiting.append(
                GapRecord("removed", "An export file was deleted before all its records were stored.")
            )
        self.export_recorder.forget(file)
        self.tree.release(file)
        self._waiting.discard(follower)
        self._recent.discard(follower)
        del self._followers[file]

    def _may_lack_its_start(self, file: TrackedFile, now: float, *, known: bool) -> bool:
        rank = logical_name(file.path)[1]
        if rank and not known:
            self._descriptor_of(file, now)
        return rank > 0 and (known or is_start_in_doubt(self.tree, file))

    def _declare_lost_start(self, oldest: TrackedFile, *, known: bool) -> None:
        first = self._followers[oldest].stream.id if oldest in self._followers else ""
        self.gaps.declare_lost_start(oldest.path, first, known=known)
