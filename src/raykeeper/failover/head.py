"""Supervises a head that runs only while this peer has the mandate."""

from __future__ import annotations

import contextlib
import dataclasses
import os
import threading
import time

import msgspec
import redis

from raykeeper.errors import RaykeeperError
from raykeeper.failover.decisions import listed
from raykeeper.failover.handover import hand_over
from raykeeper.failover.lookout import redis_of
from raykeeper.failover.lost_jobs import LostJobs
from raykeeper.failover.plan import PeerPlan
from raykeeper.failover.steward import Steward
from raykeeper.host.python_call import python_call
from raykeeper.raycompat import failover as ray
from raykeeper.raycompat.gcs import Gcs, GcsError
from raykeeper.supervise.health import Fault, Observation
from raykeeper.supervise.journal import Journal
from raykeeper.supervise.node import Node
from raykeeper.supervise.observer import Observer
from raykeeper.supervise.plan import NodePlan
from raykeeper.supervise.recording import Recording
from raykeeper.supervise.reporting import STANDBY
from raykeeper.supervise.slots import Slot
from raykeeper.supervise.supervisor import Supervisor

_POLL = 0.02
_STANDBY_SECONDS, _BETWEEN_STANDBYS = 60, 5.0
_BURIAL_ROUNDS = 3
_STARTS_BEFORE_PASSING_ON = 3
_WARM_FAILURES_ALLOWED = 2


class _DeposedError(Exception):
    pass


class HeadSupervisor(Supervisor):
    def __init__(
        self,
        slot: Slot,
        peer: PeerPlan,
        plan: NodePlan,
        steward: Steward,
        journal: Journal,
        recording: Recording,
        stop: threading.Event,
    ) -> None:
        super().__init__(slot, plan, journal, recording, stop)
        self._peering = peer.peering
        self._steward = steward
        self._is_warm = peer.is_warm
        self._woken = threading.Event()
        self._in_office = False
        self._last_grant = ""
        self._deposed_by = steward.mandate
        self._orders: int | None = None  # To the standby, which ends if we do.
        self._lost_jobs: LostJobs | None = None
        self._failed_starts = self._failed_warm_starts = 0

    def wake(self) -> None:
        self._woken.set()

    def _take_over(self) -> None:
        if self._node and not self._node.record.was_up:
            self._node.stop(gracefully=False)  # A standby, or a start that nobody saw through.
            self._node = None
        super()._take_over()
        self._in_office = self._node is not None

    def _live_once(self) -> None:
        try:
            super()._live_once()
        except _DeposedError:
            self._step_down()
        finally:
            self._end_lost_jobs()

    def _start(self) -> Node:
        self._in_office = False
        self._relay.rewind()
        self._await_mandate()
        self._in_office = True
        sights = self._steward.sights
        gone = [ip for ip, peer in sights.peers.items() if peer.is_gone]
        if (grant := self._steward.mandate.reason) != self._last_grant:
            self._last_grant = grant
            away = f" {listed(sights, gone)} cannot be reached." if gone else ""
            event = "promoted" if sights.elected and sights.elected.epoch else "peers"
            self._journal.note(event, f"{grant}{away} Starting the head.")
        reason = f"The machine stopped answering, and {sights.name(self._peering.ip)} became the head."
        if self._node is None or not self._release_standby(self._node, gone, reason):
            self._dismiss_standby()
            self._node = super()._start()
        threading.Thread(target=self._bury, args=(self._node, reason), daemon=True).start()
        return self._node

    def _await_mandate(self) -> None:
        spawned_at = -_BETWEEN_STANDBYS
        while self._steward.mandate.verdict != "grant":
            self.reporter.set(STANDBY, self._steward.mandate.reason)
            if self._node and self._node.start_status() is not None:
                self._distrust_standby()
                self._dismiss_standby()
            if self._is_warm and self._node is None and time.monotonic() - spawned_at > _BETWEEN_STANDBYS:
                spawned_at = time.monotonic()
                with contextlib.suppress(OSError):
                    self._spawn_standby()
            self._pause(0)
            self._woken.wait(0.5)
            self._woken.clear()

    def _spawn_standby(self) -> None:
        path = self._slot.folder / ray.STANDBY_ORDERS
        path.unlink(missing_ok=True)
        os.mkfifo(path, 0o600)
        self._orders = os.open(path, os.O_RDWR)
        program = (*python_call("raykeeper.raycompat.standby"), str(path))
        self._node = self._starter.start(dataclasses.replace(self._plan, program=program))

    def _release_standby(self, node: Node, gone: list[str], reason: str) -> bool:
        """Return once its first GCS has gone, which must not be taken for the head's."""
        if self._orders is None:
            return False
        session = None
        with (
            contextlib.suppress(redis.RedisError),
            contextlib.closing(redis_of(self._peering, self._peering.ip)) as store,
        ):
            session = store.call("HGET", *ray.SESSION_NAME)
        path = self._slot.folder / ray.STANDBY_ORDERS
        os.write(self._orders, msgspec.json.encode(ray.Order(session, tuple(gone), reason)) + b"\n")
        deadline = time.monotonic() + _STANDBY_SECONDS
        while path.exists():
            if node.start_status() is not None or time.monotonic() > deadline:
                self._journal.note("warning", "The warm standby has failed. Starting the head the plain way.")
                self._distrust_standby()
                return False
            self._pause(_POLL)
        self._close_orders()
        return True

    def _distrust_standby(self) -> None:
        self._failed_warm_starts += 1
        self._is_warm = self._is_warm and self._failed_warm_starts < _WARM_FAILURES_ALLOWED

    def _dismiss_standby(self) -> None:
        self._close_orders()
        if self._node:
            self._node.stop(gracefully=False)
            self._node = None

    def _close_orders(self) -> None:
        if self._orders is not None:
            os.close(self._orders)
            self._orders = None

    def _bury(self, node: Node, reason: str) -> None:
        """Ray would take up to a minute to give up on the old head and its machine, and place no group."""
        address, rounds = f"{self._peering.ip}:{self._peering.gcs_port}", 0
        while self._node is node and rounds < _BURIAL_ROUNDS:
            peers = self._steward.sights.peers
            try:
                with contextlib.closing(Gcs(address, self._plan.environment)) as gcs:
                    ray.bury(gcs, [ip for ip, peer in peers.items() if peer.is_gone], reason, peers)
                rounds += 1
                time.sleep(1)
            except GcsError:
                time.sleep(0.1)

    def _watch(self, node: Node, observer: Observer) -> tuple[Fault, Observation]:
        self._failed_starts = 0
        if node.record.gateway:
            self._lost_jobs = LostJobs(
                self._peering, node.record.gateway, self._plan.environment, self._journal
            )
        return super()._watch(node, observer)

    def _end_lost_jobs(self) -> None:
        if self._lost_jobs:
            self._lost_jobs.end()
            self._lost_jobs = None

    def _handle(
        self,
        node: Node | None,
        fault: Fault,
        *,
        ran_for: float | None,
        observation: Observation | None = None,
    ) -> None:
        self._check_mandate()  # The fence may have been quicker than we were.
        if fault.kind == "start-failed":
            self._failed_starts += 1
            self._distrust_standby()
        super()._handle(node, fault, ran_for=ran_for, observation=observation)
        if self._failed_starts >= _STARTS_BEFORE_PASSING_ON:
            self._failed_starts = 0
            self._journal.note("peers", "The head does not start here. Passing it on.")
            with contextlib.suppress(RaykeeperError):
                hand_over(self._peering)

    def _step_down(self) -> None:
        self._in_office = False
        mandate, node = self._deposed_by, self._node
        self._close_orders()
        raylet = node.record.raylet if node else None
        event = "handed-over" if mandate.is_planned else "deposed"
        self._journal.note(
            event, f"Stopping the head here. {mandate.reason}", node=raylet.node_id if raylet else None
        )
        if node:
            self._end(node, mandate.reason, gracefully=False)

    def _shut_down(self) -> None:
        if self._in_office and self._steward.mandate.verdict == "revoke":
            self._deposed_by = self._steward.mandate
            self._step_down()
        if not self._in_office:
            self._dismiss_standby()
        if self._node:
            super()._shut_down()

    def _check_mandate(self) -> None:
        if self._in_office and (mandate := self._steward.mandate).verdict == "revoke":
            self._deposed_by = mandate
            raise _DeposedError

    def _pause(self, seconds: float) -> None:
        deadline = time.monotonic() + seconds
        while True:
            self._check_mandate()
            super()._pause(0)
            if (left := deadline - time.monotonic()) <= 0:
                return
            self._woken.wait(min(left, 0.5))
            self._woken.clear()
