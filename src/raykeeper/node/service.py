"""`raykeeper start` from beginning to end: the supervisor with its collector, journal and metrics."""

from __future__ import annotations

import contextlib
import os
import threading
import time
from collections.abc import Callable, Iterator
from dataclasses import dataclass, field, replace
from pathlib import Path

from raykeeper.archive.stores.location import refuse_unwritable
from raykeeper.archive.stores.protocol import Store
from raykeeper.cleanup import places
from raykeeper.cleanup.sessions import prove_recorded, remove_session
from raykeeper.collect.background import BackgroundCollector
from raykeeper.collect.settings import CollectorOutcome, CollectorSettings, UpkeepPolicy
from raykeeper.doctor.preflight import before_start
from raykeeper.host import processes
from raykeeper.node.journal import Journal
from raykeeper.node.plan import NodePlan
from raykeeper.node.slots import Slot
from raykeeper.node.stall_watch import StallWatch, stall_text
from raykeeper.node.status.webhook import Webhook
from raykeeper.node.supervisor import Supervisor

# Docker kills 10 s after its SIGTERM.
STOP_WITHIN = 9.0


class StopEvent(threading.Event):
    """The request to stop. It remembers when it was first made."""

    at: float | None = None

    def set(self) -> None:
        self.at = self.at or time.monotonic()
        super().set()


def collector_settings(
    cluster: str, interval: float | None = None, *, echo: bool = False
) -> CollectorSettings:
    """For a collector that follows only the sessions that it is given."""
    return CollectorSettings(
        cluster, (), interval, find_processes=False, owns_nodes=True, echo=echo, logs_status=True
    )


@dataclass(frozen=True)
class NodeService:
    """A supervised node together with its archive, metrics port and webhook."""

    plan: NodePlan
    store: Store
    flush_interval: float | None
    metrics: tuple[str, int] | None
    webhook: Webhook | None
    upkeep: UpkeepPolicy = field(default_factory=UpkeepPolicy)

    def run(
        self,
        slot: Slot,
        stop: StopEvent,
        say: Callable[[str], None],
        finished: Callable[[CollectorOutcome], None],
    ) -> None:
        """`finished` learns what was archived, whether this returns or raises."""
        with self.recording(slot, stop, say, finished) as (journal, collector, stalls):
            supervisor = Supervisor(slot, self.plan, journal, collector, stop)
            self.serve_metrics(collector, supervisor, stalls)
            supervisor.run()

    def occupy(self, slot: Slot, identity: str) -> None:
        is_the_same = (slot.record.identity, slot.record.pid_space) == (identity, processes.pid_space())
        slot.update(
            drain=slot.record.drain if is_the_same else None,
            identity=identity,
            cluster=self.plan.cluster,
            archive=self.store.location,
            pid_space=processes.pid_space(),
            supervisor=processes.observe(os.getpid()),
        )
        slot.save()

    def serve_metrics(
        self, collector: BackgroundCollector, supervisor: Supervisor, stalls: StallWatch
    ) -> None:
        if self.metrics:
            from raykeeper.node.status.metrics import MetricsSnapshot, serve_metrics

            serve_metrics(
                *self.metrics,
                lambda: MetricsSnapshot(
                    self.plan.cluster, collector.progress(), supervisor.reporter.status, stalls
                ),
            )

    @contextlib.contextmanager
    def recording(
        self,
        slot: Slot,
        stop: StopEvent,
        say: Callable[[str], None],
        finished: Callable[[CollectorOutcome], None],
    ) -> Iterator[tuple[Journal, BackgroundCollector, StallWatch]]:
        plan = self.plan
        if not slot.has_live_node():
            refuse_unwritable(self.store)  # A running node needs its supervisor more than its archive.
        processes.adopt_orphans()
        self.occupy(slot, plan.identity)
        journal = Journal({"cluster": plan.cluster, "role": plan.role}, say, self.webhook)
        stalls = StallWatch(
            self.store,
            lambda found: journal.note("stall", stall_text(found), node=found["node"], finding=found),
        )
        settings = collector_settings(plan.cluster, self.flush_interval, echo=plan.echo)
        settings = replace(
            settings,
            upkeep=self.upkeep,
            on_stall=stalls.stir,
            on_shortage=lambda low: journal.note(
                f"low-{low.resource}", low.text, seconds_left=low.seconds_left, grower=low.grower
            ),
        )
        collector = BackgroundCollector(self.store, settings, say)
        if self.upkeep:
            from raykeeper.node.upkeep_threads import UpkeepThreads

            UpkeepThreads(self.store, collector.collector, self.upkeep, stop, say)
        try:
            yield journal, collector, stalls
        finally:
            deadline = (stop.at or time.monotonic()) + STOP_WITHIN
            outcome = collector.finish(max(0.5, deadline - time.monotonic()))
            if self.webhook:
                self.webhook.wait(min(3, deadline - time.monotonic()))
            for session in slot.folder.glob("session_*"):
                if session.name in outcome.runs and session not in outcome.unsaved:
                    self._remove(session, deadline)
            if slot.record.node is None:
                slot.update(supervisor=None, restart_count=0, restarts=())
            finished(outcome)

    def _remove(self, session: Path, deadline: float) -> None:
        """Remove a session dir that we made for the journal of a node that never had one."""
        cluster = self.plan.cluster
        with contextlib.suppress(OSError):
            remove_session(
                places.find(session),
                lambda _: prove_recorded(self.store, cluster, session, lambda: time.monotonic() > deadline),
            )


def start_warnings(plan: NodePlan, slot: Slot, head: NodePlan | None) -> Iterator[str]:
    """What to tell the user before this node starts. `head` is the plan of a head that may run here."""
    if not slot.has_live_node():  # A node that is running has already taken its share.
        yield from (f"Warning: {check.as_line()}" for check in before_start(plan.environment, plan.options))
    if head and head.knows_its_past_by_host:
        yield (
            "This cluster has no token and no name, so its dashboard shows only this host's earlier runs. "
            "If the host's name can change, as a container's does, give it --cluster NAME."
        )
