"""Reads the briefs of runs. Summaries give most outcomes, and `why` is asked once for each cause."""

from __future__ import annotations

import contextlib
import itertools
import math
import time
from collections.abc import Callable, Iterable, Sequence
from typing import TYPE_CHECKING

from raykeeper.archive.stores.protocol import exists, fetch_each
from raykeeper.diagnose.briefs import cache
from raykeeper.diagnose.briefs.model import Causes, RunBrief, brief_run, needs_causes
from raykeeper.errors import PrunedError, StoreError
from raykeeper.history.jobs import SettledJob
from raykeeper.history.overview import hosts_of, last_seen_of
from raykeeper.history.runview import RunView
from raykeeper.history.selection import Selection

if TYPE_CHECKING:
    from raykeeper.diagnose.model import Verdict

_AT_ONCE = 32


def briefs_of(
    views: Iterable[RunView], since: float | None = None, may_examine: Callable[[], bool] = lambda: True
) -> list[RunBrief]:
    """Newest first. `may_examine` is asked before each run whose causes have yet to be worked out."""

    def read(view: RunView) -> RunBrief | None:
        with contextlib.suppress(PrunedError):
            if last_seen_of(view.places) >= (since or -math.inf):
                return brief_of(view, may_examine)
        return None

    briefs: list[RunBrief] = []
    waiting = iter(views)
    while some := list(itertools.islice(waiting, _AT_ONCE)):
        briefs += filter(None, fetch_each(some[0].store, read, some))
    return sorted(briefs, key=lambda one: (one.run.started, one.run.cluster, one.run.id), reverse=True)


def brief_of(
    view: RunView,
    may_examine: Callable[[], bool] = lambda: True,
    jobs: Sequence[SettledJob] | None = None,
    verdict: Verdict | None = None,
) -> RunBrief:
    """`jobs` may be those of its state, which has Ray's whole rows."""
    now, jobs = time.time(), view.settled_jobs() if jobs is None else jobs
    run, hosts = view.describe(jobs), _hosts(view)
    causes: Causes | None = None
    if needs_causes(run, jobs):
        name = cache.name_for(view, jobs, now)
        if (causes := cache.recall(view, name)) is None and may_examine():
            causes, is_whole = _examine(view, jobs, verdict)
            if is_whole:
                cache.keep_here(name, causes)
    return brief_run(run, jobs, hosts, causes or {}, now)


def store_causes(view: RunView, verdict: Verdict | None = None) -> None:
    """For whoever has just finished writing a run, so that no reader need wait for them."""
    jobs = view.settled_jobs()
    if (run := view.describe(jobs)).state == "ended" and needs_causes(run, jobs):
        name = cache.name_for(view, jobs, time.time())
        if not exists(view.store, view.key.causes(name)):
            causes, is_whole = _examine(view, jobs, verdict)
            if is_whole:
                cache.keep_in_archive(view, name, causes)


def _examine(
    view: RunView, jobs: Sequence[SettledJob], verdict: Verdict | None = None
) -> tuple[Causes, bool]:
    """And whether all of the run could be read."""
    from raykeeper.diagnose.briefs.causes import causes_in
    from raykeeper.diagnose.why import own_verdict

    try:
        verdict = verdict or own_verdict(Selection("run", view.key.run, view))
    except (PrunedError, StoreError):
        raise
    except Exception:  # One run must not cost the list. `why` shows the error.
        return {}, False
    hosts = _hosts(view)
    causes = causes_in(
        verdict.findings, jobs, {**hosts_of(view.places), "": hosts[0] if len(hosts) == 1 else None}
    )
    return causes, all(gap.reason != "damage" for gap in verdict.gaps)


def _hosts(view: RunView) -> tuple[str, ...]:
    """Also those on which Ray never started."""
    known = [*hosts_of(view.places).values()] or [place.facts.get("host") for place in view.places]
    return tuple(sorted(set(filter(None, known))))
