"""Ray Serve's applications, deployments and replicas: from its controller's log, and from the dashboard."""

from __future__ import annotations

import re
from collections import defaultdict
from collections.abc import Iterable, Iterator, Mapping, Sequence
from typing import Any

from raykeeper.raycompat.libraries.entries import LogEntry, as_message, note_change
from raykeeper.raycompat.state.schemas import SCHEMAS, Row, is_number

CONTROLLER, DOCUMENT = "ServeController", "serve"
KINDS = ("applications", "deployments", "replicas")
LOG = re.compile(r"serve/controller_\d+\.log")
REPLICA_LOG = re.compile(r"serve/replica_.*[_#]([^\W_]+)\.log")
NOT_STARTED: Row = {"applications": {}, "proxies": {}, "controller_info": {}}

_DEPLOYMENT = re.compile(r"Deployment\(name='([^'\n]*)', app='([^'\n]*)'\)")
_REPLICA = re.compile(r"Replica\(id='([^'\n]*)', deployment='([^'\n]*)', app='([^'\n]*)'\)")
_APPLICATION = re.compile(
    r"(Deleting|Deploying new|Importing and building|Deploying) app '([^'\n]*)'( failed)?"
)
_TARGET = re.compile(r"(?:initial target replicas:|from \d+ to) (\d{1,9})")
_STARTED = re.compile(r"started successfully(?: on node '(\w+)')?(?:.{0,40}?\(PID: (\d{1,9})\))?")
_FAILED = "Failed to update the deployments "
_TROUBLE = ("Exception in", "Health check for", "Actor for", "Didn't receive health check")
_OF_A_DEPLOYMENT = {
    "Deploying new version": "UPDATING",
    "Stopping": "UPDATING",
    "Upscaling": "UPSCALING",
    "Downscaling": "DOWNSCALING",
    "Deleting": "DELETING",
}
# An application is as its deployments, by the first of these that any has.
_OF_AN_APPLICATION = {"DEPLOY_FAILED": "DEPLOY_FAILED", "UNHEALTHY": "UNHEALTHY", "UPDATING": "DEPLOYING"}
_GONE = ("DELETING", "DELETED", "STOPPING", "STOPPED")
_LAG_MS = 1500  # The controller logs a change before its status shows it.
_MOST_DEAD_REPLICAS = 10


class ServeHistory:
    """The rows of each kind by id, as the controller's entries lead to them."""

    def __init__(self) -> None:
        self.rows: dict[str, dict[str, Row]] = {kind: {} for kind in KINDS}
        self._live: dict[str, dict[str, Row]] = defaultdict(dict)  # Replicas, by deployment.

    def read(self, entry: LogEntry) -> None:
        text, when = entry.message, entry.time_ms
        first = text.partition("\n")[0]
        if replica := _REPLICA.search(first):
            self._of_replica(entry, replica[1], self._deployment(replica[3], replica[2]))
        elif named := _DEPLOYMENT.search(first):
            deployment = self._deployment(named[2], named[1])
            if target := _TARGET.search(first):
                deployment["target"] = int(target[1])
            if status := next((one for words, one in _OF_A_DEPLOYMENT.items() if text.startswith(words)), ""):
                self._set(deployment, when, status)
            if text.startswith(("Updating", "Deleting")) or not deployment["target"]:
                self._settle(deployment, when)
        elif application := _APPLICATION.match(text):
            status = "DELETING" if application[1] == "Deleting" else "DEPLOYING"
            row = self._application(application[2])
            note_change(row, when, *(("DEPLOY_FAILED", as_message(text)) if application[3] else (status, "")))
            if status == "DELETING":
                self._follow(application[2], when)
        elif text.startswith(_FAILED):
            for deployment in self.rows["deployments"].values():
                if repr(deployment["name"]) in text and deployment.get("status") == "UPDATING":
                    self._set(deployment, when, "DEPLOY_FAILED", deployment.get("trouble", ""))

    def _application(self, name: str) -> Row:
        return self.rows["applications"].setdefault(name, {"application": name})

    def _deployment(self, application: str, name: str) -> Row:
        id = f"{application}:{name}"
        blank = {"deployment": id, "application": application, "name": name, "target": None}
        return self.rows["deployments"].setdefault(id, blank)

    def _of_replica(self, entry: LogEntry, id: str, deployment: Row) -> None:
        text, when, live = entry.message, entry.time_ms, self._live[deployment["deployment"]]
        blank = {"replica": id, **{key: deployment[key] for key in ("deployment", "application")}}
        row = self.rows["replicas"].setdefault(id, blank)
        if text.startswith(_TROUBLE):
            row["trouble"] = deployment["trouble"] = as_message(text)
        elif text.startswith("Starting"):
            note_change(live.setdefault(id, row), when, "STARTING")
        elif started := _STARTED.search(text):
            row |= {"node_id": started[1], "pid": started[2] and int(started[2])}
            note_change(live.setdefault(id, row), when, "RUNNING")
            self._settle(deployment, when)
        elif "failed health check" in text:
            self._set(deployment, when, "UNHEALTHY", row.setdefault("trouble", as_message(text)))
        elif text.startswith("Stopping"):
            note_change(row, when, "STOPPING", row.get("trouble", ""))
        elif "is stopped" in text:
            note_change(live.pop(id, row), when, "STOPPED", row.get("trouble", ""))
            self._settle(deployment, when)

    def _settle(self, deployment: Row, when: int) -> None:
        states = [row["status"] for row in self._live[deployment["deployment"]].values()]
        if deployment.get("status") in ("DELETING", "DELETED"):
            if not states:
                self._set(deployment, when, "DELETED")
        elif len(states) == deployment["target"] and set(states) <= {"RUNNING"}:
            self._set(deployment, when, "HEALTHY")

    def _set(self, deployment: Row, when: int, status: str, message: str = "") -> None:
        note_change(deployment, when, status, message)
        self._follow(deployment["application"], when)

    def _follow(self, name: str, when: int) -> None:
        row = self._application(name)
        own = [one for one in self.rows["deployments"].values() if one["application"] == name]
        standing = {one["status"]: one for one in own if one.get("status") not in (None, "DELETED")}
        if not standing:
            note_change(row, when, "DELETED")
        elif set(standing) == {"DELETING"}:
            note_change(row, when, "DELETING")
        elif row.get("status") != "DELETING" or "UPDATING" in standing:
            worst = next((status for status in _OF_AN_APPLICATION if status in standing), "")
            message = standing[worst]["message"] if worst else ""
            note_change(row, when, _OF_AN_APPLICATION.get(worst, "RUNNING"), message)


def rows_in(details: Row, time_ms: int) -> Iterator[tuple[str, Row]]:
    """What the dashboard's reply says, by kind."""

    def status_of(one: Row) -> Row:
        status = one.get("status") or one.get("state")
        return {"status": status, "message": as_message(one.get("message") or ""), "time_ms": time_ms}

    for application, app in details["applications"].items():
        yield "applications", {"application": application, **status_of(app)}
        for name, deployment in app["deployments"].items():
            ids = {"application": application, "deployment": f"{application}:{name}"}
            more = {"name": name, "target": deployment.get("target_num_replicas")}
            yield "deployments", {**ids, **more, **status_of(deployment)}
            for replica in (*deployment["replicas"], *deployment.get("recent_dead_replicas", ())):
                known = {key: replica.get(key) for key in ("node_id", "pid", "actor_id")}
                yield "replicas", {"replica": replica["replica_id"], **ids, **known, **status_of(replica)}


def merged(kind: str, logged: Mapping[str, Row], polled: Iterable[Row]) -> list[Row]:
    """With the changes of both accounts in order."""
    rows = {id: {**row, "changes": list(row["changes"])} for id, row in logged.items() if "changes" in row}
    for one in polled:
        id, when = one.get(SCHEMAS[kind].id), one.get("time_ms", 0)
        if not (isinstance(id, str) and one.get("status") and is_number(when)):
            continue
        row = rows.setdefault(id, {"changes": []})
        row |= {key: value for key, value in one.items() if value is not None and row.get(key) is None}
        times = (change["time_ms"] for change in logged.get(id, {}).get("changes", ()))
        if not any(abs(when - time) < _LAG_MS for time in times):
            row["changes"].append({"time_ms": when, "status": one["status"], "message": one.get("message")})
    settled = []
    for row in rows.values():
        final: Row = {}
        for change in sorted(row["changes"], key=lambda change: change["time_ms"]):
            note_change(final, change["time_ms"], change["status"], change["message"] or "")
        end = final["changes"][-1]["time_ms"] if final["status"] in SCHEMAS[kind].ends else None
        known = {column: row.get(column) for column in SCHEMAS[kind].columns}
        settled.append({**known, **final, "end_time_ms": end})
    return settled


def controller_log(pid: str) -> str:
    return f"serve/controller_{pid}.log"


def actor_name(replica: Row) -> str:
    application = replica["application"] or ""
    name = (replica["deployment"] or "").removeprefix(f"{application}:")
    return f"SERVE_REPLICA::{application}#{name}#{replica['replica']}"


def details_of(rows: Mapping[str, Sequence[Row]], polled: Row, note: str) -> Row:
    """Ray's reply, with every application that there was, each as it last stood. `note` dates the others."""
    applications = {
        row["application"]: _application_details(
            row, rows, _at(polled, "applications", row["application"]), note
        )
        for row in rows["applications"]
    }
    if not applications and not polled:
        return NOT_STARTED
    return {**NOT_STARTED, "http_options": {}, "grpc_options": {}, **polled, "applications": applications}


def _at(value: Any, *keys: str) -> Row:
    for key in keys:
        value = value.get(key) if isinstance(value, dict) else None
    return value if isinstance(value, dict) else {}


def _last_word(row: Row) -> Row:
    """Before the cluster's end, of which Ray never told."""
    return {key: row["changes"][-1][key] for key in ("status", "message")}


def _application_details(row: Row, rows: Mapping[str, Sequence[Row]], polled: Row, note: str) -> Row:
    name, last = row["application"], _last_word(row)
    own = [one for one in rows["deployments"] if one["application"] == name]
    standing = [one for one in own if _last_word(one)["status"] not in _GONE] or own
    return {
        "name": name,
        "route_prefix": None,
        "docs_path": None,
        "last_deployed_time_s": row["start_time_ms"] / 1000,
        "deployed_app_config": None,
        **polled,
        "status": last["status"],
        "message": " ".join(filter(None, (last["message"], note if last["status"] not in _GONE else ""))),
        "deployments": {
            one["name"]: _deployment_details(one, rows["replicas"], _at(polled, "deployments", one["name"]))
            for one in standing
        },
    }


def _deployment_details(row: Row, replicas: Sequence[Row], polled: Row) -> Row:
    listed = (one for key in ("replicas", "recent_dead_replicas") for one in polled.get(key) or ())
    known = {one.get("replica_id"): one for one in listed if isinstance(one, dict)}
    own = [
        {
            **{key: one[key] for key in ("node_id", "pid", "actor_id")},
            "replica_id": one["replica"],
            "actor_name": actor_name(one),
            "log_file_path": f"/serve/replica_{row['application']}_{row['name']}_{one['replica']}.log",
            "start_time_s": one["start_time_ms"] / 1000,
            **{key: value for key, value in known.get(one["replica"], {}).items() if value is not None},
            "state": _last_word(one)["status"],
        }
        for one in reversed(replicas)
        if one["deployment"] == row["deployment"]
    ]
    live, dead = ([one for one in own if (one["state"] == "STOPPED") == is_dead] for is_dead in (False, True))
    return {
        "name": row["name"],
        "deployment_config": {"name": row["name"], "num_replicas": row["target"]},
        "target_num_replicas": row["target"],
        **polled,
        **_last_word(row),
        # The front end reaches a log only through a replica that is listed.
        "replicas": live or dead[-_MOST_DEAD_REPLICAS:],
        "recent_dead_replicas": dead[-_MOST_DEAD_REPLICAS:] if live else [],
    }
