"""`raykeeper start --peers` from beginning to end: a worker, a head when elected, and their controller."""

from __future__ import annotations

import threading
import time
from collections.abc import Callable

from raykeeper.collect.settings import CollectorOutcome
from raykeeper.errors import RaykeeperError
from raykeeper.failover.election.handover import hand_over
from raykeeper.failover.head import HeadSupervisor
from raykeeper.failover.plan import PeerPlan
from raykeeper.failover.redis.controller import RedisController
from raykeeper.node.journal import Journal
from raykeeper.node.service import NodeService, StopEvent
from raykeeper.node.slots import claim, claim_slot
from raykeeper.node.supervisor import Supervisor
from raykeeper.raycompat.failover import beside_a_head
from raykeeper.threads import in_background

_DAEMONS_ROLE = "peer"
_HANDOVER_SECONDS = 4.0


class PeerService:
    """Runs one machine of a cluster with `--peers`, until it is told to stop."""

    def __init__(self, plan: PeerPlan) -> None:
        """Claims this machine's slots."""
        self.plan = plan
        self._identity = f"{_DAEMONS_ROLE} {plan.peering.port}"
        self._helpers_slot = claim(
            self._identity, f"{plan.peering.cluster}-{_DAEMONS_ROLE}", only_one="machine"
        )
        self._head_slot = claim_slot(plan.head) if plan.head else None
        self.worker_slot = claim_slot(plan.worker)

    def run(
        self,
        service: NodeService,
        stop: StopEvent,
        say: Callable[[str], None],
        finished: Callable[[CollectorOutcome], None],
    ) -> None:
        """`service` is the worker's."""
        plan, head_slot = self.plan, self._head_slot
        with service.recording(self.worker_slot, stop, say, finished) as (journal, collector, stalls):
            service.occupy(self._helpers_slot, self._identity)
            controller = RedisController(plan, self._helpers_slot, head_slot, journal)
            leave = threading.Event()
            worker = plan.worker
            if plan.head:
                shim = beside_a_head(worker.environment, worker.options)
                worker = worker.with_environment(shim)
            supervisor = Supervisor(self.worker_slot, worker, journal, collector, leave)
            service.serve_metrics(collector, supervisor, stalls)
            head = None
            if plan.head and head_slot:
                service.occupy(head_slot, plan.head.identity)
                its_journal = Journal({"cluster": plan.peering.cluster, "role": "head"}, say, service.webhook)
                head = HeadSupervisor(head_slot, plan, plan.head, controller, its_journal, collector, leave)
            self._keep(controller, supervisor, head, stop, leave, journal)
            if head_slot:
                head_slot.update(supervisor=None, restart_count=0, restarts=())

    def _keep(
        self,
        controller: RedisController,
        worker: Supervisor,
        head: HeadSupervisor | None,
        stop: StopEvent,
        leave: threading.Event,
        journal: Journal,
    ) -> None:
        """A fault of our own raises at once, and leaves everything running for the next supervisor."""
        drivers = [in_background(supervisor.run) for supervisor in (worker, head) if supervisor]

        def errors() -> list[BaseException]:
            return [error for driver in drivers if driver.done() and (error := driver.exception())]

        def turn_while(going_on: Callable[[], bool]) -> None:
            while going_on():
                controller.turn(head.wake if head else lambda: None)
                for error in errors():
                    if not isinstance(error, RaykeeperError):
                        raise error

        turn_while(lambda: not (stop.is_set() or errors()))
        if controller.mandate.verdict == "grant":
            handing = in_background(self._hand_over, controller, journal)
            deadline = time.monotonic() + _HANDOVER_SECONDS
            turn_while(lambda: not handing.done() and time.monotonic() < deadline)
            if handing.done():
                handing.result()
        leave.set()
        if head:
            head.wake()
        turn_while(lambda: not all(driver.done() for driver in drivers))
        controller.stop()
        for error in errors():
            raise error

    def _hand_over(self, controller: RedisController, journal: Journal) -> None:
        peering = self.plan.peering
        try:
            heir = hand_over(peering, view=controller.view)
            journal.note("peers", f"Handed the head over to {peering.name_of(heir)}.")
        except RaykeeperError as error:
            journal.note("peers", f"Stopping without a handover. {error}")
