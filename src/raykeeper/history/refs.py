"""Resolves a REF, which is whatever id or name the user has in hand, to the one thing that it names."""

from __future__ import annotations

import re
import shlex
import time
from collections.abc import Callable, Iterable, Iterator, Sequence
from functools import partial
from itertools import islice
from typing import NamedTuple

from raykeeper.archive.catalog import ID_PREFIX
from raykeeper.archive.keys import RunKey
from raykeeper.errors import RefError
from raykeeper.history.overview import DirectorySummary, summarised_jobs
from raykeeper.history.record_streams import pod_records
from raykeeper.history.runview import RunView, newest_first
from raykeeper.history.selection import Kind, Selection

LAST = "last"
SHORTEST_PREFIX = 4
_ID_KINDS: tuple[Kind, ...] = ("node", "worker", "job", "submission")
_JOB_COLUMNS: dict[Kind, str] = {"job": "job_id", "submission": "submission_id"}
_STATE_KINDS = ("actor", "task", "lease")
_PROCESS = re.compile(r"\[?([0-9A-Za-z.:_-]+?)\]?:(\d{1,10})")
_HEX = re.compile(r"[0-9a-f]{4,80}")
_HEAD_THAT_NEVER_RAN = (
    " A head's pod in which Ray never started has no run: try `kubectl logs POD | raykeeper why -`."
)
_MOST_SHOWN = 12
_MOST_RUNS_OPENED = 25
_MOST_UNSEALED_RUNS = 5
_RUNS_SEARCHED_FOR_NAMES = 20


class _Hit(NamedTuple):
    selection: Selection
    exact: bool


class AmbiguousRefError(RefError):
    """A REF matches several things, which are `found`."""

    def __init__(self, message: str, found: Sequence[Selection]) -> None:
        super().__init__(message, tuple(map(as_arguments, found)))
        self.found = found


def runs_named(ref: str, keys: Iterable[RunKey]) -> list[RunKey]:
    """The runs that a REF names outright: by cluster, by run, or as cluster/run."""
    return [key for key in keys if ref in (key.cluster, key.run, f"{key.cluster}/{key.run}")]


def resolve(ref: str, batches: Iterable[Sequence[RunView]], location: str) -> Selection:
    """Find anything but a name that `runs_named` knows. Of each batch, only runs that may matter are kept."""
    expiring: list[str] = []

    def noted(views: Sequence[RunView]) -> Sequence[RunView]:
        expiring.extend(view.key.run for view in views if any(place.has_expired for place in view.places))
        return views

    batches = map(noted, batches)
    if ref.startswith("slurm:"):
        job = ref.removeprefix("slurm:")
        hits = _last_attempt([view for views in batches for view in views if _ran_in(job, view)])
    else:
        hits = _search(ref, batches)
    if not hits:
        expired = f" It may have expired, as the older part of {expiring[0]} has." if expiring else ""
        raise RefError(
            f"Nothing in {location} matches {ref!r}.{expired} "
            "A REF is `last`, a cluster or run, a node, worker, job, "
            f"submission, actor, task or lease id, at least {SHORTEST_PREFIX} of its first characters, "
            f"a pod's name, or IP:PID. In the newest {_RUNS_SEARCHED_FOR_NAMES} runs it may also be rank:N, "
            "or the name of a trial, deployment, replica, actor or task. "
            "`raykeeper ls` lists the runs, and --in RUN searches one of them in full."
            + (_HEAD_THAT_NEVER_RAN if "-head" in ref else "")
        )
    hits.sort(key=lambda hit: hit.selection.view.places[0].started, reverse=True)
    found = [hit.selection for hit in hits if hit.exact] or [hit.selection for hit in hits]
    return _pod_in_several_runs(ref.removeprefix("pod/"), found) or only(ref, found)


def _pod_in_several_runs(name: str, found: Sequence[Selection]) -> Selection | None:
    views = list({one.view.key: one.view for one in found}.values())
    is_the_pod = all(
        one.kind == "pod" or (one.kind == "node" and all(n.facts.get("pod") == name for n in one.nodes()))
        for one in found
    )
    if len(views) < 2 or len({view.key.cluster for view in views}) > 1 or not is_the_pod:
        return None
    return Selection("pod", name, views[0], earlier=tuple(Selection("pod", name, one) for one in views[1:]))


def _search(ref: str, batches: Iterable[Sequence[RunView]]) -> list[_Hit]:
    by_id: list[_Hit] = []
    by_machine: list[_Hit] = []
    by_name: list[_Hit] = []
    reserve: list[RunView] = []
    recent: list[RunView] = []
    for views in batches:
        by_id += [*_listed_jobs(ref, views), *_ids(ref, views), *_run_prefixes(ref, views)]
        if not any(hit.exact for hit in by_id):
            by_machine += [*_processes(ref, views), *_machines(ref, views)]
            by_name += _names_from_imports(ref, views)
            reserve = _worth_opening(ref, newest_first([*reserve, *views]))
            recent = newest_first([*recent, *views])[:_RUNS_SEARCHED_FOR_NAMES]
        elif _is_unique(ref):
            break
    return (
        [hit for hit in by_id if hit.exact]
        or by_id + by_machine
        or by_name
        or _state_ids(ref, reserve)
        or _ids_not_yet_summarised(ref, reserve)
        or _pods_without_logs(ref.removeprefix("pod/"), reserve)
        or _peoples_names(ref, recent)
    )


def _peoples_names(ref: str, views: Sequence[RunView]) -> list[_Hit]:
    """Every run of a program has the same, so the newest is meant."""
    if len(ref) > 2 * ID_PREFIX and _HEX.fullmatch(ref):
        return []
    view = next((view for view in views if view.names().workers_called(ref)), None)
    return [_Hit(Selection("name", ref, view), True)] if view else []


def _is_unique(ref: str) -> bool:
    """A whole node or worker id is random. A driver's is its job id and filler, and repeats across runs."""
    return re.fullmatch("[0-9a-f]{56}", ref.lower()) is not None and "f" * 16 not in ref.lower()


def _worth_opening(ref: str, views: Sequence[RunView]) -> list[RunView]:
    """The newest few runs of each sort that is searched when no summary names a REF."""
    sorts: list[Callable[[DirectorySummary], bool]] = [
        _may_be_behind,
        lambda place: not place.newest.life.seal,
        _is_head_in_a_pod,
    ]
    if _HEX.fullmatch(start := ref.lower()):
        sorts += [partial(DirectorySummary.may_hold, kind=kind, start=start) for kind in _STATE_KINDS]
    kept = {
        view.key
        for is_of_sort in sorts
        for view in islice((view for view in views if any(map(is_of_sort, view.places))), _MOST_RUNS_OPENED)
    }
    return [view for view in views if view.key in kept]


def only(ref: str, candidates: Sequence[Selection]) -> Selection:
    distinct = list({(one.view.key, one.kind, one.id): one for one in candidates}.values())
    if len(distinct) == 1:
        return distinct[0]
    lines = [f"  {one.kind:<10} {as_arguments(one)}" for one in distinct[:_MOST_SHOWN]]
    if len(distinct) > _MOST_SHOWN:
        lines.append(f"  and {len(distinct) - _MOST_SHOWN} more")
    message = "\n".join([f"{ref!r} matches {len(distinct)} things. Name one of them:", *lines])
    raise AmbiguousRefError(message, distinct)


def as_arguments(selection: Selection) -> str:
    run = "/".join(selection.view.key)
    return run if selection.kind == "run" else f"{shlex.quote(selection.id)} --in {run}"


def _matches(ref: str, value: str) -> bool:
    return value == ref or (len(ref) >= SHORTEST_PREFIX and value.startswith(ref))


def _spelling(ref: str, kind: Kind) -> str:
    return ref if kind == "submission" else ref.lower()


def _ids(ref: str, views: Sequence[RunView]) -> Iterator[_Hit]:
    for view in views:
        for kind in _ID_KINDS:
            wanted = _spelling(ref, kind)
            start = wanted[:ID_PREFIX]
            cut: list[DirectorySummary] = []
            for place in view.places:
                for value in place.ids_starting(kind, start):
                    if not _matches(start, value):
                        continue
                    if len(value) < ID_PREFIX:
                        yield _Hit(Selection(kind, value, view), value == wanted)
                    # A driver's worker id begins with its job id, and would open every run in vain.
                    elif place not in cut and wanted not in place.ids_starting("job", wanted):
                        cut.append(place)
            yield from _ids_in(view, cut, kind, wanted)


def _listed_jobs(ref: str, views: Sequence[RunView]) -> Iterator[_Hit]:
    """A job may have no log in the archive, if that has expired or its node was not recorded."""
    for view in () if _is_unique(ref) else views:
        rows = [
            row for place in view.places for one in place.heard for row in one.summary.tables.get("jobs", ())
        ]
        for kind, column in _JOB_COLUMNS.items():
            wanted = _spelling(ref, kind)
            if any(row.get(column) == wanted for row in rows):
                jobs = summarised_jobs(view.places, time.time())
                if any(job.row[column] == wanted for job in jobs):
                    yield _Hit(Selection(kind, wanted, view), True)


def _ids_in(view: RunView, places: Sequence[DirectorySummary], kind: Kind, wanted: str) -> Iterator[_Hit]:
    for directory in view.open(places, wanted if kind == "worker" else ""):
        for value in {log.labels.get(kind, "") for log in directory.logs}:
            if value and _matches(wanted, value):
                yield _Hit(Selection(kind, value, view, directory.place.sites), value == wanted)


def _state_ids(ref: str, views: Sequence[RunView]) -> list[_Hit]:
    """Tasks, actors and leases. Summaries rule most runs out, unless they trail or had to be rebuilt."""
    wanted = ref.lower()
    if not _HEX.fullmatch(wanted):
        return []
    for sure in (True, False):
        hits: list[_Hit] = []
        for kind in _STATE_KINDS:
            if sure:
                likely = [v for v in views if any(place.may_hold(kind, wanted) for place in v.places)]
            else:
                likely = [view for view in views if any(map(_may_be_behind, view.places))]
            for view in likely[: _MOST_RUNS_OPENED if sure else _MOST_UNSEALED_RUNS]:
                hits += _state_ids_in(view, kind, wanted)
        if hits:
            return hits
    return []


def _may_be_behind(place: DirectorySummary) -> bool:
    return not place.newest.life.seal or not place.newest.tables


def _state_ids_in(view: RunView, kind: str, wanted: str) -> list[_Hit]:
    state = view.state_about(kind, wanted)
    found: Iterable[tuple[str, Kind, str]]
    if kind == "lease":
        found = ((lease, "worker", worker) for lease, worker in state.leases().items())
    elif kind == "actor":
        found = ((row["actor_id"], "actor", row["actor_id"]) for row in state.rows("actors").rows)
    else:
        found = ((task.task_id, "task", task.task_id) for task in state.task_briefs())
    return [
        _Hit(Selection(selected, value, view), name == wanted)
        for name, selected, value in found
        if name.startswith(wanted)
    ]


def _ids_not_yet_summarised(ref: str, views: Sequence[RunView]) -> list[_Hit]:
    """Summaries trail the segments by seconds, and a machine can die within those."""
    unsealed = [(view, [place for place in view.places if not place.newest.life.seal]) for view in views]
    return [
        hit
        for view, places in [pair for pair in unsealed if pair[1]][:_MOST_UNSEALED_RUNS]
        for kind in _ID_KINDS
        for hit in _ids_in(view, places, kind, _spelling(ref, kind))
    ]


def _run_prefixes(ref: str, views: Sequence[RunView]) -> Iterator[_Hit]:
    for view in views:
        if _matches(ref, view.key.run) or _matches(ref, view.key.run.removeprefix("session_")):
            yield _Hit(Selection("run", view.key.run, view), False)


def _processes(ref: str, views: Sequence[RunView]) -> Iterator[_Hit]:
    match = _PROCESS.fullmatch(ref)
    if match is None:
        return
    machine, pid = match.groups()
    for view in views:
        for place in view.places:
            nodes = {node.id for node in view.nodes([place]) if machine in (node.ip, node.host)}
            for log in view.open([place])[0].logs if nodes else ():
                if log.labels.get("pid") == pid and (log.node is None or log.node in nodes):
                    kind: Kind = "worker" if "worker" in log.labels else "node"
                    if log.kind == "core-driver":
                        kind = "job"
                    if kind in log.labels:
                        yield _Hit(Selection(kind, log.labels[kind], view, place.sites), True)


def _machines(ref: str, views: Sequence[RunView]) -> Iterator[_Hit]:
    for view in views:
        nodes = view.nodes(view.places)
        name = ref.removeprefix("pod/")  # As kubectl prints it.
        in_pod = [node for node in nodes if node.facts.get("pod") == name]
        # Ray failed to start there, or its container was restarted, or a StatefulSet made it again.
        if len(in_pod) > 1 or (not in_pod and any(place.facts.get("pod") == name for place in view.places)):
            yield _Hit(Selection("pod", name, view), True)
            continue
        for node in in_pod or [node for node in nodes if ref in (node.host, node.ip)]:
            yield _Hit(Selection("node", node.id, view), True)


def _is_head_in_a_pod(place: DirectorySummary) -> bool:
    return place.has_head and "pod" in place.facts


def _pods_without_logs(name: str, views: Sequence[RunView]) -> list[_Hit]:
    """Those that only a head's collector saw. No summary lists them."""
    heads = [(view, [p for p in view.places if _is_head_in_a_pod(p)]) for view in views]
    for view, places in [pair for pair in heads if pair[1]][:_MOST_RUNS_OPENED]:
        if any(pod.name == name for pod in pod_records(view.open(places)).pods):
            return [_Hit(Selection("pod", name, view), True)]
    return []


def _names_from_imports(ref: str, views: Sequence[RunView]) -> Iterator[_Hit]:
    """A RayCluster, its RayJob or RayService, a dump's host, or a node whose own logs are missing."""
    for view in views:
        for node in view.nodes(view.places):
            if ref == node.facts.get("ssh_host") or _matches(ref, node.id):
                yield _Hit(Selection("node", node.id, view), True)
            elif ref in (node.facts.get("ray_cluster"), node.facts.get("owner")):
                yield _Hit(Selection("run", view.key.run, view), True)


def _ran_in(slurm_job: str, view: RunView) -> bool:
    return any(
        slurm_job
        in (facts.get("slurm_job"), f"{facts.get('slurm_array_job')}_{facts.get('slurm_array_task')}")
        for facts in (place.facts for place in view.places)
    )


def _last_attempt(views: Sequence[RunView]) -> list[_Hit]:
    """A Slurm job that is requeued keeps its id."""

    def attempt(view: RunView) -> tuple[int, str]:
        counts = (place.facts.get("slurm_restart", "") for place in view.places)
        return max(((len(count), count) for count in counts), default=(0, ""))

    last = max(map(attempt, views), default=None)
    return [_Hit(Selection("run", view.key.run, view), True) for view in views if attempt(view) == last]
