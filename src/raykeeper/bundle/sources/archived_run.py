"""A run of the archive, for a bundle: its logs, its records, and what is known of each directory."""

from __future__ import annotations

import threading
import time
from collections.abc import Callable, Sequence
from functools import partial

from msgspec.structs import replace

from raykeeper.archive.generations import Generation
from raykeeper.archive.keys import RunKey
from raykeeper.archive.records import (
    FILE_CHANNEL,
    STOPPED,
    GapRecord,
    Seal,
    SiteSummary,
    StreamRecord,
    escape_path,
)
from raykeeper.bundle.draft import BundleDraft, HeadAndTail
from raykeeper.bundle.log_directory import BundledDirectory
from raykeeper.bundle.sources import picker
from raykeeper.bundle.task_pool import GatherStage, GatherTask
from raykeeper.errors import DamageError, RaykeeperError
from raykeeper.history.archive import Archive, open_archive
from raykeeper.history.logdir import LogDirectory
from raykeeper.history.model import Run
from raykeeper.history.overview import DirectorySummary
from raykeeper.history.selection import Selection
from raykeeper.records import flight_dumps, stacks
from raykeeper.records.names import ARTIFACT_CHANNEL

NODE_WEIGHT, HEAD_WEIGHT = 4, 40
# These follow from the directory's life, which the bundle keeps.
_IMPLIED_GAPS = ("silent", "stopped")
_VERSIONS = {"ray_version": "Ray", "python_version": "Python", "raykeeper_version": "raykeeper"}
_ARCHIVE = "the archive"

Choice = Callable[[Sequence[Run]], Sequence[Run]]


class ArchiveSource:
    """The archive's runs, and which of them the bundle has taken."""

    def __init__(self, draft: BundleDraft, location: str | None) -> None:
        self._draft = draft
        self._location = location
        self._archive: Archive | None = None
        self._runs: list[Run] = []
        self._listed = threading.Event()
        self._taken: dict[str, RunKey] = {}

    def tasks(self, choose: Choice) -> list[GatherTask]:
        """Take the runs that are found live, and those chosen. `choose` is offered all, newest first."""
        return [
            GatherTask(_ARCHIVE, self._list, GatherStage.ASIDE),
            GatherTask(_ARCHIVE, partial(self._keep_room, choose), GatherStage.FINDING),
        ]

    def key_of(self, run: str, cluster: str) -> RunKey:
        """A run keeps the cluster that it has in the archive, so that live and dead nodes stay together."""
        known = (RunKey(one.cluster, one.id) for one in self._runs if one.id == run)
        return self._taken.get(run) or next(known, RunKey(cluster, run))

    def take(self, selection: Selection) -> list[GatherTask]:
        """The whole run, since a cause can be anywhere in it. What was asked about gets more room."""
        key = self._taken[selection.view.key.run] = selection.view.key
        run = selection.run
        self._draft.note_source(f"run {key.run} of cluster {key.cluster}, from the archive ({run.state})")
        if versions := [f"{name} {run.facts[fact]}" for fact, name in _VERSIONS.items() if fact in run.facts]:
            self._draft.note_version(f"{key.run}: {', '.join(versions)}")
        asked = set() if selection.kind == "run" else {node.id for node in selection.nodes()}
        tasks = []
        for place in selection.view.places:
            nodes = place.node_records
            central = any(node.get("role") == "head" or node["id"] in asked for node in nodes)
            name = nodes[0]["id"][:12] if nodes else place.facts.get("host", "unknown")
            copy = partial(_copy, self._draft, selection, place)
            weight = HEAD_WEIGHT if central else NODE_WEIGHT
            tasks.append(GatherTask(f"archived node {name} of {key.run}", copy, GatherStage.FALLBACK, weight))
        return tasks

    def _list(self, _share: int) -> None:
        try:
            self._archive = open_archive(self._location)
            self._runs = self._archive.runs()
            if not self._runs:
                raise RaykeeperError(f"{self._archive.location} holds no runs. Name another with --archive.")
        finally:
            self._listed.set()

    def _keep_room(self, choose: Choice, _share: int) -> list[GatherTask]:
        """Live logs go first. They wait only a little for a store that is slow."""
        self._listed.wait(self._draft.limits.seconds / 8)
        weight = sum(HEAD_WEIGHT + run.nodes * NODE_WEIGHT for run in choose(self._runs))
        return [GatherTask(_ARCHIVE, partial(self._take_chosen, choose), GatherStage.FALLBACK, weight)]

    def _take_chosen(self, choose: Choice, _share: int) -> list[GatherTask]:
        self._listed.wait()
        if self._archive is None or not self._runs:
            return []
        live, tasks = self._draft.claimed_runs(), []
        for run in [*choose(self._runs), *(run for run in self._runs if run.id in live)]:
            if run.id not in self._taken:
                tasks += self.take(self._archive.find(f"{run.cluster}/{run.id}"))
        if not self._taken:
            raise RaykeeperError("None of its runs is of this cluster. Name one as REF.")
        return tasks


def _copy(draft: BundleDraft, selection: Selection, place: DirectorySummary, share: int) -> None:
    """Of a directory that was read live, only the records are taken: no log holds those."""
    (source,) = selection.view.open([place])
    with_logs = draft.claim(source.key.run, (node["id"] for node in source.nodes))
    name = place.facts.get("pod") or place.facts.get("host") or source.name[:12]
    summary = _summary_of(place, time.time(), early=with_logs)
    target = BundledDirectory(draft, name if with_logs else f"{name}-records", source.key, summary)
    target.gaps += [
        GapRecord(
            gap.reason, escape_path(gap.detail), escape_path(gap.file or ""), start=gap.start, end=gap.end
        )
        for gap in source.gaps()
        if gap.reason not in _IMPLIED_GAPS and (with_logs or not gap.file)
    ]
    for damage in source.reader.damage:
        target.omit("failed", "", damage)
    found = [pair for pair in _streams_of(source) if with_logs or pair[0].channel != FILE_CHANNEL]
    if any(stream.channel == flight_dumps.CHANNEL for stream, _ in found):
        target.omit(
            "withheld", "", "The dumps of PyTorch's flight recorder are not text, so cannot be redacted."
        )
        found = [pair for pair in found if pair[0].channel != flight_dumps.CHANNEL]
    found.sort(key=lambda pair: picker.urgency(pair[0].path, pair[0].modified))
    # A snapshot of stacks is one long line, which an even share would cut. Only the last ones matter.
    snapshots = [
        pair for pair in found if (pair[0].channel, pair[0].name) == (stacks.CHANNEL, stacks.SNAPSHOTS)
    ]
    found = [pair for pair in found if pair not in snapshots]
    room, parts = min(share // 2, draft.limits.file_size), []
    for stream, generation in snapshots:
        tail = min(generation.size, room)
        parts.append((stream, generation, 0, tail))
        room, share = room - tail, share - tail
    count, cap = picker.allot([generation.size for _, generation in found], share, draft.limits.file_size)
    parts += [
        (stream, generation, *picker.ends(generation.size, cap)) for stream, generation in found[:count]
    ]
    for stream, generation, head, tail in parts:
        try:
            start = b"".join(source.reader.read(generation, 0, head))
            end = b"".join(source.reader.read(generation, generation.size - tail))
        except DamageError as error:
            # What is left has holes, and a hole can hide the start of a secret.
            target.omit("failed", stream.path, str(error))
        else:
            target.add(stream, HeadAndTail.of(start, end, generation.size))
    if count < len(found):
        target.leave_out(len(found) - count)
    target.label()


def _streams_of(source: LogDirectory) -> list[tuple[StreamRecord, Generation]]:
    found = []
    for log in source.logs:
        for rank, (generation, path) in enumerate(
            reversed(list(zip(log.generations, log.paths, strict=True)))
        ):
            found.append((replace(_described(generation), path=escape_path(path), rank=rank), generation))
    for (channel, _), generations in source.reader.generations.items():
        if channel not in (FILE_CHANNEL, ARTIFACT_CHANNEL):
            found += [(_described(generation), generation) for generation in generations]
    return found


def _described(generation: Generation) -> StreamRecord:
    known = generation.longest
    modified, born = generation.age_order
    return StreamRecord(
        id="",
        writer="",
        time=known.time,
        name=known.name,
        path=known.path,
        born=born,
        channel=known.channel,
        modified=modified,
        ids=known.ids,
        labels=known.labels,
    )


def _summary_of(place: DirectorySummary, now: float, *, early: bool) -> SiteSummary:
    """All of a directory's writers as one. A live one is sealed, or it would later seem to have died."""
    summaries = [one.summary for one in place.heard]
    life = replace(
        place.newest.life,
        started=place.started,
        time=place.heard[-1].at,
        beat=0.0,
        facts=place.facts,
        nodes=place.node_records,
        seal=Seal(now, STOPPED, early=early) if place.state(now) == "live" else place.newest.life.seal,
    )
    return replace(
        place.newest,
        life=life,
        ids={},
        prefixes={
            kind: sorted({prefix for summary in summaries for prefix in summary.prefixes.get(kind, ())})
            for kind in {kind for summary in summaries for kind in summary.prefixes}
        },
        tables={
            name: [row for summary in summaries for row in summary.tables.get(name, ())]
            for name in place.newest.tables
        },
    )
