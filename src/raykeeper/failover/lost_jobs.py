"""Reports submitted jobs whose driver died with its node, and submits again those that asked for it."""

from __future__ import annotations

import contextlib
import http.client
import json
import threading
import time
from collections.abc import Mapping
from typing import Any

import redis

from raykeeper.failover.lookout import LOST_JOBS, redis_of
from raykeeper.failover.peering import Peering
from raykeeper.raycompat import submissions
from raykeeper.raycompat.auth import find_token
from raykeeper.raycompat.gcs import Gcs, GcsError
from raykeeper.supervise.gateway import Gateway
from raykeeper.supervise.journal import Journal

# Asking for the jobs is costly, so it is done often only after a node has died.
_INTERVAL, _ALERT_FOR, _SELDOM = 3.0, 90.0, 240.0
_TIMEOUT = 30


class LostJobs:
    def __init__(
        self, peering: Peering, gateway: Gateway, environ: Mapping[str, str], journal: Journal
    ) -> None:
        self._gateway = gateway
        self._journal = journal
        self._store = redis_of(peering, peering.ip)
        self._gcs = Gcs(f"{peering.ip}:{peering.gcs_port}", environ)
        self._token = find_token(environ)
        self._ended = threading.Event()
        threading.Thread(target=self._run, daemon=True).start()

    def end(self) -> None:
        self._ended.set()

    def _run(self) -> None:
        alive: set[str] = set()
        changed_at = looked_at = time.monotonic()
        while not self._ended.wait(_INTERVAL):
            with contextlib.suppress(
                OSError, ValueError, KeyError, http.client.HTTPException, GcsError, redis.RedisError
            ):
                now, before = time.monotonic(), alive
                alive = {node.id for node in self._gcs.nodes() if node.is_alive}
                changed_at = now if before - alive else changed_at
                if now - changed_at < _ALERT_FOR or now - looked_at >= _SELDOM:
                    self._look(alive)
                    looked_at = now
        self._gcs.close()
        self._store.close()

    def _look(self, alive: set[str]) -> None:
        for job in self._ask(self._gateway.hidden_port, "GET", "/api/jobs/") or ():
            for route in submissions.packages_to_keep(job):
                self._ask(self._gateway.hidden_port, "GET", route)
            name = job["submission_id"]
            if not submissions.was_lost(job, alive) or self._store.call("SISMEMBER", LOST_JOBS, name):
                continue
            if again := submissions.resubmission(job):
                # Its id is derived from the lost one's, so Ray refuses it if an earlier head got this far.
                taken = self._ask(self._gateway.port, "POST", "/api/jobs/", again)
                outcome = (
                    f"{'Submitted' if taken else 'Could not submit'} it again as {again['submission_id']}."
                )
            else:
                outcome = f"It is not submitted again, for lack of {submissions.RESUBMIT} in its metadata."
            self._store.call("SADD", LOST_JOBS, name)
            reason = f"The driver of job {name} died with node {job['driver_node_id'][:12]}. {outcome}"
            self._journal.note("job-lost", reason, job=name)

    def _ask(self, port: int, method: str, route: str, body: object = None) -> Any:
        headers = {"Content-Type": "application/json"} | (
            {"Authorization": f"Bearer {self._token}"} if self._token else {}
        )
        with contextlib.closing(
            http.client.HTTPConnection("127.0.0.1", port, timeout=_TIMEOUT)
        ) as connection:
            connection.request(method, route, json.dumps(body) if body else None, headers)
            answer = connection.getresponse()
            if answer.status == 502:
                raise ConnectionError
            return json.loads(answer.read() or b"null") if answer.status == 200 else None
