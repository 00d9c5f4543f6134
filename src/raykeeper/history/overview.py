"""Runs, nodes and their states, worked out from summaries alone. No I/O."""

from __future__ import annotations

import bisect
import math
from collections import Counter
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from functools import cached_property
from itertools import chain, pairwise

from raykeeper.archive.catalog import BEATS_TO_SILENCE, ReceivedSummary
from raykeeper.archive.keys import RunKey
from raykeeper.archive.records import IMPORTED, STOPPED, Handover, SiteSummary
from raykeeper.history.jobs import JobRecords, SettledJob, settle_jobs
from raykeeper.history.model import Node, Run, State
from raykeeper.history.outcomes import RUN_ENDED, Cutoff, cutoff_of, time_in
from raykeeper.raycompat.logs import departures
from raykeeper.raycompat.state.schemas import Row, is_number, well_typed
from raykeeper.records import witness

CUT_OFF = "CUT_OFF"


@dataclass(frozen=True)
class DirectoryCounts:
    """How many files, bytes and gaps a log directory has."""

    files: int
    size: int
    gaps: int


@dataclass(frozen=True)
class DirectorySummary:
    """The summaries of every writer that recorded one log directory, oldest news first."""

    heard: tuple[ReceivedSummary, ...]

    @cached_property
    def sites(self) -> frozenset[str]:
        return frozenset(one.summary.life.site for one in self.heard)

    @property
    def promised(self) -> dict[str, int]:
        """The flushes that each writer says it has stored."""
        return {one.summary.life.writer: one.summary.flushes for one in self.heard}

    @property
    def newest(self) -> SiteSummary:
        return self.heard[-1].summary

    @property
    def facts(self) -> dict[str, str]:
        return {key: value for one in self.heard for key, value in one.summary.life.facts.items()}

    @property
    def node_records(self) -> list[dict[str, str]]:
        merged: dict[str, dict[str, str]] = {}
        for one in self.heard:
            for node in one.summary.life.nodes:
                if "id" in node:
                    merged.setdefault(node["id"], {}).update(node)
        return list(merged.values())

    @property
    def has_head(self) -> bool:
        return any(node.get("role") == "head" for node in self.node_records)

    @cached_property
    def started(self) -> float:
        return min(min(s.first_write or s.life.started, s.life.started) for s, _ in self.heard)

    @property
    def last_seen(self) -> float:
        """For a directory that was sealed, its last write; otherwise the last word from its collector."""
        summary, at = self.heard[-1]
        return (summary.last_write or at) if summary.life.seal else at

    @property
    def left_early(self) -> bool:
        seal = self.newest.life.seal
        return seal is not None and seal.early

    @property
    def full_since(self) -> float:
        """Since when the archive has had no room for this directory's logs, or 0."""
        return self.newest.life.full_since

    @property
    def has_expired(self) -> bool:
        """Whether the summaries of its first writers have gone."""
        return self.heard[0].summary.life.handover is not None

    def is_counted(self, now: float) -> bool:
        """Whether its newest summary has its size and its gaps. Otherwise only its segments tell."""
        if self.full_since or any(one.summary.lost for one in self.heard):
            return False
        knows_all = len(self.heard) == 1 or self.newest.life.handover is not None
        return self.state(now) == "live" or (knows_all and not self.newest.behind)

    def writers_without(self, kind: str, start: str) -> frozenset[str]:
        """Those that have stored nothing with an id which starts so. Only a handover makes that certain."""
        without, is_next_without = set(), False
        for summary in sorted((one.summary for one in self.heard), key=lambda one: one.life.writer)[::-1]:
            # The summary of one that crashed may lack ids, but then its successor's has them.
            is_sure = summary.life.has_successor or is_next_without
            is_without = is_sure and not _starting(summary.ids.get(kind, []), start)
            without |= {summary.life.writer} if is_without else set()
            is_next_without = is_without and summary.life.handover is not None
        return frozenset(without)

    def ids(self, kind: str) -> set[str]:
        return {value for one in self.heard for value in one.summary.ids.get(kind, ())}

    def ids_starting(self, kind: str, start: str) -> set[str]:
        return {id for one in self.heard for id in _starting(one.summary.ids.get(kind, []), start)}

    def may_hold(self, kind: str, start: str) -> bool:
        """Whether a task, actor or lease whose id starts so can be here."""
        known = [*self.ids(kind), *(p for one in self.heard for p in one.summary.prefixes.get(kind, ()))]
        return any(start.startswith(prefix) or prefix.startswith(start) for prefix in known)

    def beating(self, now: float) -> list[ReceivedSummary]:
        """The summaries whose writers have neither sealed nor missed their beats."""
        return [
            one
            for one in self.heard
            if not one.summary.life.seal and now - one.at <= BEATS_TO_SILENCE * one.summary.life.beat
        ]

    def state(self, now: float) -> State:
        last = self.heard[-1]
        seal = last.summary.life.seal
        beating = self.beating(now)
        if seal is None:
            return "live" if beating else "silent"
        # A writer that was last heard before the sealed one began was its predecessor, not its companion.
        beside = any(one.summary.life.time > last.summary.life.started for one in beating)
        return (
            "live"
            if (beating and seal.reason == IMPORTED) or (beside and seal.reason == STOPPED)
            else "ended"
        )


def _starting(ids: list[str], start: str) -> list[str]:
    """A summary's are sorted."""
    return ids[bisect.bisect_left(ids, start) : bisect.bisect_left(ids, f"{start}\U0010ffff")]


def group_by_directory(heard: Sequence[ReceivedSummary]) -> list[DirectorySummary]:
    """Writers recorded one directory if they share a site or saw the same node."""
    group_of: dict[str, list[ReceivedSummary]] = {}
    for one in heard:
        joined = {id(known): known for key in _keys(one) if (known := group_of.get(key))}
        group, *others = [*sorted(joined.values(), key=len, reverse=True), [one]]
        group += chain(*others)
        group_of.update((key, group) for member in chain([one], *others) for key in _keys(member))
    groups = {id(group): group for group in group_of.values()}.values()
    places = [DirectorySummary(tuple(_oldest_first(group))) for group in groups]
    return sorted(places, key=lambda place: place.started)


def _oldest_first(heard: Sequence[ReceivedSummary]) -> list[ReceivedSummary]:
    """By the store's clock, unless that cannot be right: a copied archive has the times of the copying."""
    by_store = sorted(heard, key=lambda one: (one.at, one.summary.life.time))
    for before, after in pairwise(by_store):
        life = after.summary.life
        # A writer that took over after a clock was set back would have needed its whole life to get here.
        if life.time < before.summary.life.started and after.at - before.at < life.time - life.started:
            return sorted(heard, key=lambda one: one.summary.life.time)
    return by_store


def _keys(one: ReceivedSummary) -> list[str]:
    life = one.summary.life
    return [life.site, *(node["id"] for node in life.nodes if "id" in node)]


def node_deaths(places: Sequence[DirectorySummary]) -> dict[str, float]:
    """When Ray marked each node dead."""
    rows = _summarised(places, departures.DEAD_NODES_TABLE)
    return {
        row["node_id"]: row["end_time_ms"] / 1000
        for row in rows
        if row.get("node_id") and row.get("end_time_ms")
    }


def describe_nodes(
    key: RunKey, place: DirectorySummary, deaths: Mapping[str, float], now: float
) -> list[Node]:
    """In the order that they started. `deaths` is from `node_deaths` of the whole run."""
    facts, state, nodes = place.facts, place.state(now), []
    last_seen = min(place.last_seen, place.newest.life.time) if state == "silent" else place.last_seen
    for record in place.node_records:
        death = deaths.get(record["id"], math.inf)
        # A node that fell silent together with its collector stays so. Its machine has not come back.
        is_outlived = death < (math.inf if state == "live" else place.newest.life.started)
        nodes.append(
            Node(
                id=record["id"],
                run=key.run,
                cluster=key.cluster,
                state="ended" if record.get("ended") or is_outlived else state,
                role=record.get("role"),
                host=record.get("host") or facts.get("host"),
                ip=record.get("ip") or facts.get("ip"),
                started=place.started,
                last_seen=min(last_seen, max(death, place.started)),
                facts=_facts_of(place, record),
            )
        )
    return nodes


def run_ending(places: Sequence[DirectorySummary], now: float) -> Cutoff | None:
    if not places or any(place.state(now) == "live" for place in places):
        return None
    last = max(places, key=lambda place: place.heard[-1].at)
    seal = last.newest.life.seal
    when = max(place.last_seen for place in places)
    return cutoff_of(last.state(now), when, seal=seal.reason if seal else None, early=last.left_early)


def run_facts(places: Sequence[DirectorySummary]) -> Mapping[str, str]:
    """Those of its newest head. A command may outlast its clusters, and then tells its end elsewhere."""
    heads = [
        _facts_of(place, node)
        for place in places
        for node in place.node_records
        if node.get("role") == "head"
    ]
    facts = heads[-1] if heads else places[0].facts
    if "command" not in facts or "stop_time" in facts:
        return facts
    return {**facts, **next((place.facts for place in places if "stop_time" in place.facts), {})}


def last_seen_of(places: Sequence[DirectorySummary]) -> float:
    """A command may be silent for long after the last write."""
    facts = run_facts(places)
    ended = time_in(facts, "exit_time") or time_in(facts, "stop_time") or 0
    return max(ended, *(place.last_seen for place in places))


def _facts_of(place: DirectorySummary, node: Mapping[str, str]) -> dict[str, str]:
    return {**place.facts, **{k: v for k, v in node.items() if k in ("ray_version", "host", "ip")}}


def summarised_jobs(places: Sequence[DirectorySummary], now: float) -> list[SettledJob]:
    heard = sorted((one for place in places for one in place.heard), key=lambda one: one.at)
    accounts = [well_typed(row) for one in heard for row in one.summary.tables.get("jobs", ())]
    if any(place.has_expired for place in places):  # Only its log may be left of a submission.
        told = {None, *(row.get("submission_id") for row in accounts if row.get("status"))}
        accounts = [row for row in accounts if row.get("submission_id") in told]
    if not accounts:
        return []
    if any(row.get("entrypoint") is not None for row in accounts):
        # Ray's records name the user's jobs. A driver that only a worker's log tells of may be Ray's own.
        accounts = [row for row in accounts if row.get("type") != "DRIVER" or row.get("status")]
    return settle_jobs(
        JobRecords(
            accounts,
            _summarised(places, departures.DRIVERS_TABLE),
            summarised_departures(places),
            _summarised(places, departures.DEAD_NODES_TABLE),
            {node["id"]: _summarised_exits(place) for place in places for node in place.node_records},
            hosts_of(places),
            run_facts(places),
            run_ending(places, now),
        )
    )


def hosts_of(places: Sequence[DirectorySummary]) -> dict[str, str | None]:
    """By node."""
    return {
        node["id"]: node.get("host") or place.facts.get("host")
        for place in places
        for node in place.node_records
    }


def _summarised_exits(place: DirectorySummary) -> list[witness.ProcessExit]:
    return [
        witness.ProcessExit(
            row["time"],
            row["pid"],
            witness.DRIVER,
            row["status"],
            began=row["began"] if is_number(row.get("began")) else None,
        )
        for one in place.heard
        for row in one.summary.tables.get(witness.EXITS, ())
        if is_number(row.get("time")) and all(type(row.get(key)) is int for key in ("pid", "status"))
    ]


def summarised_departures(places: Sequence[DirectorySummary]) -> list[Row]:
    return _summarised(places, departures.TABLE)


def _summarised(places: Sequence[DirectorySummary], name: str) -> list[Row]:
    tables = (one.summary.tables for place in places for one in place.heard)
    return [well_typed(row) for table in tables for row in table.get(name, ())]


def status_of(job: Row) -> str:
    """Ray's status, or CUT_OFF for a job that merely ended with its run."""
    return CUT_OFF if job.get("error_type") == RUN_ENDED else job.get("status") or "UNKNOWN"


def _summarised_counts(place: DirectorySummary, now: float) -> DirectoryCounts:
    gaps = place.newest.gaps + place.left_early + bool(place.full_since) + (place.state(now) == "silent")
    expired = place.heard[0].summary.life.handover or Handover()
    return DirectoryCounts(
        max(0, place.newest.files - expired.files), max(0, place.newest.size - expired.size), gaps
    )


def describe_run(
    key: RunKey,
    places: Sequence[DirectorySummary],
    jobs: Sequence[Row],
    now: float,
    counted: Mapping[frozenset[str], DirectoryCounts] | None = None,
) -> Run:
    """A run goes on without a node that it lost, so the directory that was heard from last decides.

    `counted` has, by their sites, the places whose segments were read.
    """
    counts = [(counted or {}).get(place.sites) or _summarised_counts(place, now) for place in places]
    states = [place.state(now) for place in places]
    deaths = node_deaths(places)
    nodes = [node for place in places for node in describe_nodes(key, place, deaths, now)]
    last = max(places, key=lambda place: place.heard[-1].at)
    return Run(
        id=key.run,
        cluster=key.cluster,
        state="live" if "live" in states else last.state(now),
        started=places[0].started,
        last_seen=last_seen_of(places),
        nodes=len(nodes),
        silent_nodes=sum(node.state == "silent" for node in nodes),
        files=sum(one.files for one in counts),
        size=sum(one.size for one in counts),
        gaps=sum(one.gaps for one in counts),
        facts=run_facts(places),
        jobs=len(jobs),
        outcomes=dict(Counter(map(status_of, jobs))),
    )
