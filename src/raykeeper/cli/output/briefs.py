"""The lists of runs and of jobs, with their outcomes and causes."""

from __future__ import annotations

import math
import time
from collections import Counter
from collections.abc import Collection, Iterable, Sequence
from typing import NamedTuple

from raykeeper.cli.output.reports import PrintedList, cell_text, note_gaps, time_text
from raykeeper.cli.output.terminal import say
from raykeeper.diagnose.briefs.model import Brief, JobBrief, RunBrief
from raykeeper.diagnose.briefs.reading import brief_of, briefs_of
from raykeeper.diagnose.briefs.tally import count_causes, failing_hosts
from raykeeper.history.runview import RunView
from raykeeper.history.selection import Selection
from raykeeper.host.escapes import one_line
from raykeeper.raycompat.state.schemas import Filter, id_of
from raykeeper.wording import counted, duration_text, size_text

_QUIET_SECONDS = 3
_LONGEST_CAUSE, _MOST_CAUSES = 110, 8
_SLOW = "Working out causes that are not on record yet. The next list will be quick."


class BriefFilter(NamedTuple):
    """Which runs or jobs to list. No `outcomes` means any."""

    outcomes: Collection[str]
    since: float | None
    limit: int | None

    def admits(self, brief: Brief) -> bool:
        return not self.outcomes or brief.outcome in self.outcomes


def runs(views: Iterable[RunView], wanted: BriefFilter) -> PrintedList:
    found = _read(views, wanted)
    shown = [one for one in found if wanted.admits(one.brief)][: wanted.limit]
    rows = [
        (
            (run := one.run).id,
            run.cluster,
            "went silent" if run.state == "silent" else run.state,
            one.brief.outcome,
            time_text(run.started),
            _took(one.brief),
            f"{run.nodes} ({run.silent_nodes} silent)" if run.silent_nodes else run.nodes,
            _jobs_text(one),
            size_text(run.size),
            run.gaps,
            _cause(one.brief),
        )
        for one in shown
    ]
    records = [{**vars(one.run), **one.brief.as_json()} for one in shown]
    lines = _tally([one.brief for one in found], [one.brief for one in shown], wanted, "run")
    live = [job for one in found if one.brief.outcome == "running" for job in _since(one.jobs, wanted)]
    if failed := sum(job.brief.outcome == "failed" for job in live):
        lines.append(
            f"{counted(failed, 'job')} failed in runs that are still going: `raykeeper ls jobs --failed`."
        )
    header = "RUN CLUSTER STATE OUTCOME STARTED TOOK NODES JOBS LOGS GAPS CAUSE"
    return PrintedList(header, rows, records, footer="\n".join(lines))


def jobs_of_runs(views: Iterable[RunView], wanted: BriefFilter) -> PrintedList:
    jobs = [job for one in _read(views, wanted) for job in one.jobs]
    jobs.sort(key=lambda job: (job.row["start_time"] or 0) / 1000 or job.time, reverse=True)
    return _jobs(jobs, wanted, with_runs=True)


def jobs_of(selection: Selection, filters: Sequence[Filter], wanted: BriefFilter) -> PrintedList:
    """With Ray's whole rows."""
    state, rows = selection.view.state(), selection.table("jobs", filters).rows
    known = {id_of("jobs", job.row): job for job in brief_of(selection.view, jobs=state.settled_jobs()).jobs}
    note_gaps(state.gaps())
    listing = _jobs([known[id_of("jobs", row)] for row in rows], wanted, with_runs=False)
    return listing._replace(damage=state.damage())


def _read(views: Iterable[RunView], wanted: BriefFilter) -> list[RunBrief]:
    speak_at = time.monotonic() + _QUIET_SECONDS

    def may_examine() -> bool:
        nonlocal speak_at
        if time.monotonic() > speak_at:
            speak_at = math.inf
            say(_SLOW)
        return True

    if wanted.limit and not wanted.outcomes:
        views = sorted(views, key=lambda view: view.places[0].started)[-wanted.limit :]
    return briefs_of(views, wanted.since, may_examine)


def _since(jobs: Sequence[JobBrief], wanted: BriefFilter) -> list[JobBrief]:
    return [job for job in jobs if job.time >= (wanted.since or -math.inf)]


def _jobs(jobs: Sequence[JobBrief], wanted: BriefFilter, *, with_runs: bool) -> PrintedList:
    found = _since(jobs, wanted)
    matched = [job for job in found if wanted.admits(job.brief)]
    shown = matched[: wanted.limit]
    if len(matched) > len(shown):
        say(f"These are the newest {len(shown)} of {len(matched)}. Add a --filter, or raise --limit.")
    rows = [
        (
            job.row["job_id"],
            job.row["submission_id"],
            *([job.run] if with_runs else []),
            job.brief.outcome,
            time_text((job.row["start_time"] or 0) / 1000),
            _took(job.brief),
            cell_text(job.row["entrypoint"]),
            _cause(job.brief),
        )
        for job in shown
    ]
    records = [
        {
            "id": id_of("jobs", job.row),
            **job.row,
            "cluster": job.cluster,
            "run": job.run,
            **job.brief.as_json(),
        }
        for job in shown
    ]
    lines = _tally([job.brief for job in found], [job.brief for job in shown], wanted, "job")
    header = f"JOB SUBMISSION {'RUN ' if with_runs else ''}OUTCOME STARTED TOOK ENTRYPOINT CAUSE"
    return PrintedList(header, rows, records, footer="\n".join(lines))


def _tally(found: Sequence[Brief], shown: Sequence[Brief], wanted: BriefFilter, noun: str) -> list[str]:
    lines, counts = [], count_causes(shown)
    if any(one.failures > 1 for one in counts):
        lines.append("Failures by cause:")
        for one in counts[:_MOST_CAUSES]:
            lines.append(
                one_line(f"{one.failures:>6}  {one.example.id}: {cell_text(one.example.summary, 90)}")
            )
        lines += [f"        and {counted(len(counts[_MOST_CAUSES:]), 'more cause')}"] * bool(
            counts[_MOST_CAUSES:]
        )
    for host, failures, uses in failing_hosts(found):
        lines.append(
            one_line(f"Host {host} keeps failing: {failures} of its {counted(uses, noun)} failed there.")
        )
    if "failed" in wanted.outcomes:
        hidden = Counter(one.outcome for one in found if not wanted.admits(one))
        for outcome in ("interrupted", "unknown"):
            if hidden[outcome]:
                lines.append(f"Not shown: {counted(hidden[outcome], noun)} with --outcome {outcome}.")
    return lines


def _took(brief: Brief) -> str | None:
    return None if brief.duration is None else duration_text(brief.duration, 2)


def _cause(brief: Brief) -> str | None:
    return cell_text(f"{brief.cause.id}: {brief.summary}" if brief.cause else brief.summary, _LONGEST_CAUSE)


def _jobs_text(one: RunBrief) -> str:
    failed = sum(job.brief.outcome == "failed" for job in one.jobs)
    return f"{one.run.jobs} ({failed} failed)" if failed else str(one.run.jobs)
