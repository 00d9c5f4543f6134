"""Asks a live dashboard for state. Plain `http.client`: it is small, and it knows no proxies."""

from __future__ import annotations

import codecs
import contextlib
import http.client
import json
import os
import re
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import Any, NamedTuple
from urllib.parse import urlencode

from raykeeper.errors import RaykeeperError
from raykeeper.host.files import in_folder, open_regular
from raykeeper.raycompat.api.auth import find_token
from raykeeper.raycompat.logs.layout import DASHBOARD_LOG
from raykeeper.raycompat.state.schemas import Row

ROW_LIMIT = 10_000
DOCUMENT_ROUTES = {
    "version": "/api/version",
    "cluster_metadata": "/api/v0/cluster_metadata",
    "cluster_status": "/api/cluster_status?format=1",
    "node_summary": "/nodes?view=summary",
    "serve": "/api/serve/applications/",
}
# One of these grows whenever a job, node, actor, worker or placement group comes or goes.
# Only our own journal tells of a job that we have failed.
SIGNS_OF_CHANGE = re.compile(
    r"(?:gcs_server|raylet)(?:\.\d+)?\.out|events/event_JOBS\.log|raykeeper-events-.*\.log"
    r"|serve/controller_\d+\.log"
)
_ADDRESS = re.compile(rb"Dashboard head http address: \[?([\w.:%-]{1,253}?)\]?:(\d{1,5})\s")
_ROWS_BEGIN = re.compile(r'\A\s*\[|"result":\s*\[')
_COUNT = re.compile(r'"(total|num_after_truncation|num_filtered)":\s*(\d+)')
_BETWEEN_ROWS = re.compile(r"[\s,]*")
_ROTATIONS = 5
_TIMEOUT = 60
_BLOCK, _LARGEST = 256 << 10, 16 << 20


class DashboardError(RaykeeperError):
    """The dashboard did not answer as it should."""


class DashboardRefusedError(DashboardError):
    """The dashboard wants a token that we do not have."""


class DashboardStatusError(DashboardError):
    """The dashboard answered with an error."""

    def __init__(self, message: str, status: int) -> None:
        super().__init__(message)
        self.status = status


class DashboardAddress(NamedTuple):
    """Where a dashboard listens, by its log."""

    host: str
    port: int
    owner: int  # Of the log that names it.


def find_dashboard(log_dir: Path) -> DashboardAddress | None:
    """From its log, which a sidecar can read too, and which has the port that it really got."""
    for name in (DASHBOARD_LOG, *(f"{DASHBOARD_LOG}.{rank}" for rank in range(1, _ROTATIONS + 1))):
        found = None
        with (
            contextlib.suppress(OSError),
            in_folder(log_dir) as folder,
            open(open_regular(name, folder), "rb") as file,
        ):
            while block := file.read(_BLOCK) + file.readline(_BLOCK):
                for host, port in _ADDRESS.findall(block):
                    found = DashboardAddress(host.decode(), int(port), os.fstat(file.fileno()).st_uid)
        if found and found.port < 1 << 16:
            return found._replace(host={"0.0.0.0": "127.0.0.1", "::": "::1"}.get(found.host, found.host))
    return None


def token_for(address: DashboardAddress, environ: Mapping[str, str]) -> str | None:
    """Anyone can plant a log in Ray's temp dir, so another user's gets only a token that was set for us."""
    named = environ.get("RAY_AUTH_TOKEN") or environ.get("RAY_AUTH_TOKEN_PATH")
    return find_token(environ) if named or address.owner == os.getuid() else None


class RowStream:
    """A reply's rows, one at a time with their text, as a page can be 24 MB. Counts are known at the end."""

    def __init__(self, blocks: Iterator[str]) -> None:
        self.count = 0
        self.total = 0
        self.scanned = 0  # Rows that the dashboard had to convert. Older ones filter only after that.
        self._blocks = blocks

    def __iter__(self) -> Iterator[tuple[str, Row]]:
        text = self._more("")
        while not (begin := _ROWS_BEGIN.search(text)):
            text = self._more(text)
        envelope, position, decoder = text[: begin.end()], begin.end(), json.JSONDecoder()
        while True:
            position = gap.end() if (gap := _BETWEEN_ROWS.match(text, position)) else position
            if text.startswith("]", position):
                break
            try:
                row, end = decoder.raw_decode(text, position)
            except ValueError:
                text, position = self._more(text[position:]), 0
                continue
            self.count += 1
            yield text[position:end], row
            position = end
        counts = dict(_COUNT.findall(envelope + text[position:] + "".join(self._blocks)))
        lost = int(counts.get("total", 0)) - int(counts.get("num_after_truncation", 0))
        self.scanned = max(self.count, int(counts.get("num_after_truncation", 0)))
        self.total = max(self.count, int(counts.get("num_filtered", 0))) + max(0, lost)

    def _more(self, text: str) -> str:
        block = next(self._blocks, None)
        if block is None or len(text) > _LARGEST:
            raise DashboardError("The dashboard's reply is cut short, or is not a list of rows.")
        return text + block


class DashboardClient:
    """A client of one live dashboard."""

    def __init__(self, address: DashboardAddress, token: str | None) -> None:
        self._address = address
        self._headers = {"User-Agent": "raykeeper"}  # Older dashboards fail without one.
        # A dashboard without auth refuses a request that has a token. Older ones lack this route.
        mode = self._get("/api/authentication_mode")
        is_wanted = mode and mode.get("authentication_mode", "disabled") != "disabled"
        self.token = token if is_wanted else None
        if self.token:
            self._headers["Authorization"] = f"Bearer {token}"

    def serves(self, session: str) -> bool:
        """Another cluster may have taken the port since the log was written."""
        version = self.document("version")
        return version is not None and version.get("session_name", session) == session

    def document(self, name: str) -> Row | None:
        """None where this version of Ray has no such route."""
        reply = self._get(DOCUMENT_ROUTES[name])
        data = reply and reply.get("data", reply)
        return _without_arguments(data) if data else None

    def rows(self, kind: str, **wanted: str) -> RowStream:
        """A value that starts with ! is one that rows must not have."""
        if kind == "jobs":
            return RowStream(self._blocks("/api/jobs/"))
        query: list[tuple[str, object]] = [("detail", 1), ("limit", ROW_LIMIT), ("timeout", _TIMEOUT)]
        for key, value in wanted.items():
            predicate = "!=" if value.startswith("!") else "="
            query += [
                ("filter_keys", key),
                ("filter_predicates", predicate),
                ("filter_values", value.lstrip("!")),
            ]
        return RowStream(self._blocks(f"/api/v0/{kind}?{urlencode(query)}"))

    def submit(self, job: Mapping[str, Any]) -> None:
        "".join(self._blocks("/api/jobs/", json.dumps(job)))

    def pin(self, package: str) -> None:
        """Keep an upload for ten minutes more, if Ray still has it."""
        self._get(f"/api/packages/gcs/{package}")

    def _get(self, route: str) -> Row | None:
        text = ""
        for block in self._blocks(route):
            if len(text := text + block) > _LARGEST:
                return None
        try:
            reply = json.loads(text)
        except ValueError:
            return None
        return reply if isinstance(reply, dict) else None

    def _blocks(self, route: str, body: str | None = None) -> Iterator[str]:
        """With a `body` it is a POST. A GET of a route that is not there gives nothing."""
        method, normal = ("GET", (200, 404)) if body is None else ("POST", (200,))
        headers = self._headers | ({"Content-Type": "application/json"} if body else {})
        host, port, _ = self._address
        where = f"The dashboard at {host}:{port}"
        try:
            with contextlib.closing(http.client.HTTPConnection(host, port, timeout=_TIMEOUT)) as connection:
                connection.request(method, route, body, headers)
                reply = connection.getresponse()
                if reply.status in (401, 403):
                    raise DashboardRefusedError(
                        f"{where} wants Ray's token. Set RAY_AUTH_TOKEN or RAY_AUTH_TOKEN_PATH."
                    )
                if reply.status not in normal:
                    said = f"{where} answers {route.partition('?')[0]} with {reply.status}."
                    raise DashboardStatusError(said, reply.status)
                decoder = codecs.getincrementaldecoder("utf-8")("replace")
                while reply.status == 200 and (block := reply.read(_BLOCK)):
                    yield decoder.decode(block)
        except (OSError, ValueError, http.client.HTTPException) as error:
            raise DashboardError(f"{where} does not answer ({type(error).__name__}).") from None


def _without_arguments(value: Any) -> Any:
    """The command lines of Ray's processes hold passwords and whole runtime environments."""
    if isinstance(value, dict):
        return {
            key: item[:1] if key == "cmdline" and isinstance(item, list) else _without_arguments(item)
            for key, item in value.items()
        }
    return [_without_arguments(item) for item in value] if isinstance(value, list) else value
