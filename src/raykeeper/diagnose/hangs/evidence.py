"""Reads the stacks of each job that did not end by itself, and Ray's state as it was when they were taken."""

from __future__ import annotations

import math
import re
import time
from collections.abc import Iterator, Mapping, Sequence
from functools import cached_property

from raykeeper.diagnose.evidence.jobs import MOST_JOBS
from raykeeper.diagnose.evidence.model import JobEvidence
from raykeeper.diagnose.hangs.model import Claim, OpenTask, Standstill, party_of
from raykeeper.history.logdir import LogDirectory
from raykeeper.history.model import Gap
from raykeeper.history.outcomes import RUN_ENDED, time_in
from raykeeper.history.stacks import AFTER_A_SIGNAL, ProcessStacks, recorded_stacks, unread_among
from raykeeper.history.state.run_state import RunState
from raykeeper.raycompat.stacks import is_housekeeping
from raykeeper.raycompat.state.schemas import Row
from raykeeper.raycompat.state.tasks import ENDS, PROGRESS

_MOST_OPEN_TASKS = 5000
_BRIEFEST, _WHOLE = 0.1, 0.9  # Shares of a stall. A cycle is proven at once, and all else takes time.
_IN_A_GROUP = re.compile(r"(.+?)_group_(?:\d+_)?([0-9a-f]{36})")


class StandstillReader:
    """Reads what `judge` needs, for the jobs of one run."""

    def __init__(
        self, directories: Sequence[LogDirectory], state: RunState, facts: Mapping[str, str]
    ) -> None:
        self.gaps: list[Gap] = []
        self._stacks = recorded_stacks(directories)
        self._directories, self._state, self._facts = directories, state, facts

    def standstills(self, jobs: Sequence[JobEvidence]) -> list[Standstill]:
        """Of the jobs in which a thread had stood still."""
        unsettled = [job for job in jobs if job.ids and job.end.outcome != "succeeded"]
        return list(filter(None, map(self._standstill, unsettled[-MOST_JOBS:])))

    def _standstill(self, job: JobEvidence) -> Standstill | None:
        ids, noticed = job.ids, self._facts.get("slurm_end_time", "")
        signs = (job.ended, job.end.told_at, float(noticed) if noticed.isdecimal() else None)
        # `run` ends what its command has left going.
        ended = min(filter(None, (*signs, time_in(self._facts, "exit_time"))), default=None)
        until = ended + AFTER_A_SIGNAL if ended else math.inf
        processes: list[ProcessStacks] = []
        for stored in self._stacks:
            if job.end.outcome == "running":
                processes += [one for one in next(stored.newest_first(), []) if one.job in ids]
            else:
                processes += stored.last_of(lambda one: one.job in ids, job.start or 0, ended)
        if not processes:
            return None
        self.gaps += unread_among(processes)
        driver = next((one.sample.pid for one in processes if one.sample.is_driver), None)
        stall = max(one.snapshot.stall_seconds for one in processes)
        at = max(one.snapshot.time for one in processes)
        gone = self._ends_of_workers
        processes = [
            one
            for one in processes
            if gone.get(one.worker or "", math.inf) > min(until, time.time()) - stall / 2
        ]
        longest = max((party_of(one, stall).still for one in processes), default=0.0)
        # Whoever gives up within seconds leaves one sample, which is enough for a cycle.
        has_a_waiter = any(party_of(one, 0).doing == "ray" for one in processes if not one.sample.is_driver)
        if not stall or (longest < stall * _BRIEFEST and not (ended and has_a_waiter)):
            return None
        if is_brief := longest < stall * _WHOLE:
            stall = longest
        parties = [party_of(one, stall) for one in processes if not one.sample.error]
        tasks = list(self._open_tasks(at, until - AFTER_A_SIGNAL))
        own = [task for task, _ in tasks if task.job in ids]
        requests, holdings = self._claims(tasks, at, stall)
        nodes = [
            row
            for row in self._state.rows("nodes").rows
            if (row["end_time_ms"] or math.inf) / 1000 > at - stall
        ]
        return Standstill(
            job.ref,
            ids,
            at,
            stall,
            parties,
            own,
            self._last_progress(ids, until - AFTER_A_SIGNAL),
            [claim for claim in requests if claim.job in ids],
            holdings,
            {row["node_id"]: row["resources_total"] for row in nodes} | self._groups_capacity(at),
            [row["node_id"] for row in nodes if row["resources_total"]],
            "command" in self._facts,
            until=min(ended or math.inf, *(self._heard(one.node) for one in processes)),
            driver_pid=driver,
            is_brief=is_brief,
            has_ended=job.end.outcome != "running",
            has_failed=job.end.outcome == "failed",
            was_interrupted=job.end.outcome == "interrupted",
            was_timed_out="stall_timeout" in self._facts,
            unread=[party_of(one, stall) for one in processes if one.sample.error],
        )

    def _heard(self, node: str | None) -> float:
        """Its collector would have told of a move until then."""
        places = (one.place for one in self._directories if any(known["id"] == node for known in one.nodes))
        now = time.time()
        return max((now if place.state(now) == "live" else place.last_seen for place in places), default=0.0)

    @cached_property
    def _ends_of_workers(self) -> dict[str, float]:
        """Of those that died by themselves. A stack that outlived its worker says nothing."""
        rows = self._state.rows("workers").rows
        return {
            row["worker_id"]: row["end_time_ms"] / 1000
            for row in rows
            if row["exit_type"] and row["end_time_ms"]
        }

    def _last_progress(self, ids: Sequence[str], until: float) -> float | None:
        """Also after the stacks were taken, since they are then out of date."""
        briefs = [one for one in self._state.task_briefs() if one.job_id in ids]
        briefs = [one for one in briefs if not is_housekeeping(one.func_or_class_name or one.name or "")]
        times = [(one.creation_time_ms or 0) / 1000 for one in briefs]
        # A queue that was filled long ago moves too, and its latest ends are among its latest starts.
        finished = sorted(
            (one for one in briefs if one.state == "FINISHED"), key=lambda one: one.creation_time_ms or 0
        )
        times += [
            (self._state.task_row(one)["end_time_ms"] or 0) / 1000 for one in finished[-_MOST_OPEN_TASKS:]
        ]
        return max((when for when in times if when < until), default=0.0) if briefs else None

    def _open_tasks(self, at: float, ended: float) -> Iterator[tuple[OpenTask, Row]]:
        briefs = [
            one
            for one in self._state.task_briefs()
            if one.state != "FINISHED"
            and (one.creation_time_ms or 0) / 1000 <= at
            and not is_housekeeping(one.func_or_class_name or one.name or "")
        ]
        for brief in sorted(briefs, key=lambda one: one.worker_id is None)[:_MOST_OPEN_TASKS]:
            row = self._state.task_row(brief)
            is_cut_off = brief.error_type == RUN_ENDED
            if brief.state in ENDS and not is_cut_off and (row["end_time_ms"] or 0) / 1000 < min(at, ended):
                continue
            events = [
                one for one in row["events"] if one["state"] not in ENDS and one["created_ms"] / 1000 <= at
            ]
            step = PROGRESS.get(events[-1]["state"] if events else brief.state, 0)
            if events or brief.state not in ENDS:
                yield (
                    OpenTask(
                        brief.task_id,
                        brief.name or brief.func_or_class_name or brief.task_id[:16],
                        "running"
                        if step >= PROGRESS["RUNNING"]
                        else "arguments"
                        if step <= PROGRESS["PENDING_ARGS_AVAIL"]
                        else "queued"
                        if brief.type == "ACTOR_TASK" or step > PROGRESS["PENDING_NODE_ASSIGNMENT"]
                        else "unplaced",
                        events[-1]["created_ms"] / 1000 if events else 0.0,
                        brief.job_id,
                        brief.parent_task_id,
                        brief.actor_id,
                        brief.worker_id,
                    ),
                    row,
                )

    def _claims(
        self, tasks: Sequence[tuple[OpenTask, Row]], at: float, stall: float
    ) -> tuple[list[Claim], list[Claim]]:
        requests, holdings = [], []
        for task, row in tasks:
            amounts, group = _amounts(row["required_resources"])
            if row["type"] == "NORMAL_TASK" and task.state == "running":
                holdings.append(
                    Claim("task", task.name, [amounts], task.job, group or row["node_id"], task.worker)
                )
            elif row["type"] != "ACTOR_TASK" and task.state == "unplaced" and at - task.since >= stall / 2:
                if row["type"] == "NORMAL_TASK":
                    requests.append(Claim("task", task.name, [amounts], task.job, group))
                else:
                    requests.append(
                        Claim("actor", task.name.removesuffix(".__init__"), [amounts], task.job, group)
                    )
        for row in self._state.rows_at("actors", at):
            amounts, group = _amounts(row["required_resources"])
            if row["node_id"] and row["state"] != "DEAD":
                holdings.append(
                    Claim("actor", row["class_name"], [amounts], row["job_id"], group or row["node_id"])
                )
        for row in self._state.rows_at("placement_groups", at):
            name, job = row["name"] or row["placement_group_id"][:12], row["creator_job_id"]
            bundles = [(one.get("node_id"), one.get("unit_resources") or {}) for one in row["bundles"] or ()]
            if row["state"] == "REMOVED":
                continue
            if any(node for node, _ in bundles):
                holdings += [
                    Claim("placement group", name, [amounts], job, node) for node, amounts in bundles
                ]
            elif bundles:
                requests.append(Claim("placement group", name, [amounts for _, amounts in bundles], job))
        return requests, holdings

    def _groups_capacity(self, at: float) -> dict[str, dict[str, float]]:
        totals: dict[str, dict[str, float]] = {}
        for row in self._state.rows_at("placement_groups", at):
            for bundle in (one for one in row["bundles"] or () if one.get("node_id")):
                total = totals.setdefault(row["placement_group_id"], {})
                for name, amount in (bundle.get("unit_resources") or {}).items():
                    total[name] = total.get(name, 0) + amount
        return totals


def _amounts(required: Mapping[str, float] | None) -> tuple[dict[str, float], str | None]:
    """Within a placement group Ray renames each resource, once for the group and once for its bundle."""
    amounts, group = {}, None
    for name, amount in (required or {}).items():
        if found := _IN_A_GROUP.fullmatch(name):
            name, group = found[1], found[2]
        if name != "bundle" and amount:
            amounts[name] = amount
    return amounts, group
