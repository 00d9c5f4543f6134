"""Records what the dashboard says of Serve: each change of status, and the latest of the rest."""

from __future__ import annotations

import time

from raykeeper.collect.record_buffer import RecordBuffer
from raykeeper.raycompat.libraries import serve
from raykeeper.raycompat.state.schemas import Row, id_of
from raykeeper.records.state import DOCUMENTS, STATE_CHANNEL, StateRecord
from raykeeper.redact.masker import RecordMasker

_MOST_APPLICATIONS = 100


class ServeRecorder:
    """It keeps the settings of deleted applications too, which Ray's reply drops."""

    def __init__(self, notes: RecordBuffer, masker: RecordMasker) -> None:
        self._notes, self._masker = notes, masker
        self._statuses: dict[tuple[str, str], tuple[object, object]] = {}
        self._reply: Row = {}
        self._stored: Row = {"applications": {}}

    def record(self, reply: Row) -> None:
        reply.pop("controller_health_metrics", None)  # They differ every time.
        if reply == self._reply or not reply.get("applications"):
            return
        self._reply, details, now = reply, self._masker.value(reply), time.time()
        before, self._statuses = self._statuses, {}
        for kind, row in serve.rows_in(details, round(now * 1000)):
            key, status = (kind, id_of(kind, row)), (row["status"], row["message"])
            if before.get(key) == status or self._notes.append(STATE_CHANNEL, kind, StateRecord(now, row)):
                self._statuses[key] = status
        standing = {name: one for name, one in details["applications"].items() if one["status"] != "DELETING"}
        earlier = [pair for pair in self._stored["applications"].items() if pair[0] not in standing]
        self._stored = {**details, "applications": dict(earlier[-_MOST_APPLICATIONS:]) | standing}
        self._notes.replace(STATE_CHANNEL, f"{DOCUMENTS}/{serve.DOCUMENT}", StateRecord(now, self._stored))
