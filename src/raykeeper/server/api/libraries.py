"""The routes of Serve, Data and Train."""

from __future__ import annotations

from aiohttp import web

from raykeeper.history.selection import Selection
from raykeeper.raycompat.libraries import data, serve, train
from raykeeper.raycompat.state.schemas import Filter, Row
from raykeeper.server.api.cluster import as_of
from raykeeper.server.api.served_run import ServedRun, from_run

SERVE, DATASETS, TRAIN = "api/serve/applications/", "api/data/datasets/{job}", "api/train/v2/runs/v1"


def serve_details(run: Selection) -> Row:
    state = run.view.state()
    rows = {kind: state.rows(kind).rows for kind in serve.KINDS}
    return serve.details_of(rows, state.document(serve.DOCUMENT) or {}, as_of(run, run.run.last_seen) or "")


@from_run
def applications(request: web.Request, source: ServedRun, run: Selection) -> Row:
    return serve_details(run)


@from_run
def datasets(request: web.Request, source: ServedRun, run: Selection) -> Row:
    job = request.match_info.get("job")
    own: list[Filter] = [("job_id", "=", source.untag(job))] if job else []
    state = run.view.state()
    return data.datasets_reply(state.rows("datasets", own).rows, state.rows("operators", own).rows)


@from_run
def train_runs(request: web.Request, source: ServedRun, run: Selection) -> Row:
    return train.runs_reply({kind: run.view.state().rows(kind).rows for kind in train.KINDS})
