"""What people type: REFs, options, manifests and HTTP parameters."""

import json
from urllib.parse import quote, urlencode

from ruamel.yaml import YAML

from tests.doubles.exports import JOB, task_id
from tests.doubles.sessions import NODE, SESSION, WORKER
from tests.fuzz.mutations import TEXTS, rounds, spoil_bytes, spoil_record, spoil_text
from tests.fuzz.scene import ACTOR, MANIFEST
from tests.server.serving import serving

REFS = ["last", SESSION, f"c/{SESSION}", NODE, WORKER, ACTOR, JOB, task_id(1), "10.0.0.1:100", "slurm:1", ""]


def test_refs_and_options(scene, trials):
    for trials.case, chance in rounds(100):
        # No argument of a process can hold a zero byte, but any can hold one that is not UTF-8.
        ref, word = (spoil_text(chance, text).replace("\0", "\udcff") for text in (chance.choice(REFS), ""))
        command, *rest = chance.choice(
            [
                *([*command, ref] for command in (["logs"], ["why"], ["ls", "tasks"], ["grep", "x"])),
                ["logs", "train", "--in", ref],
                ["logs", chance.choice(["--file", "--tail"]), word],
                ["logs", "--merge", "--file", "*", "--tail", word],
                ["ls", "tasks", chance.choice(["--filter", "--limit"]), chance.choice(["", "state="]) + word],
                ["grep", "e", chance.choice(["--since", "--until", "-m", "-C", "--file"]), word],
                ["grep", spoil_text(chance, r"(a|b)+[c-d]{1,2}\d").replace("\0", "\udcff")],
                ["prune", chance.choice(["--older-than", "--max-size", "--keep-last", "--cluster"]), word],
                ["prune", "--job", ref],
                ["verify", ref, word],
            ]
        )
        trials.run(command, "--archive", scene.archive, *rest)
    trials.check()
    assert {0, 1, 2} <= trials.statuses


def test_manifests(trials, tmp_path):
    for trials.case, chance in rounds(25):
        text = MANIFEST.read_bytes()
        if chance.random() < 0.5:
            text = spoil_bytes(chance, text)
        else:
            document = chance.choice([one for one in YAML(typ="base").load_all(text) if one])
            text = json.dumps(spoil_record(chance, document, 2), indent=1).encode()
        (tmp_path / "ray.yaml").write_bytes(text)
        trials.run("inject", tmp_path / "ray.yaml", "--claim", "archive")
    trials.check()
    assert {0, 1} <= trials.statuses


def _requests():
    run = f"/runs/c/{SESSION}"
    log = {"node_id": NODE, "filename": "raylet.out", "lines": "5", "filter_ansi_code": "true"}
    filters = {"filter_keys": "state", "filter_predicates": "=", "filter_values": "FAILED"}
    window = {"at": "1", "before": "9", "after": "1", "line": "1", "q": "e", "download": "1"}
    return [
        ("/", {"page": "1", "q": "c", "show": "failed"}),
        ("/jobs", {"page": "1", "q": "t"}),
        ("/find", {"ref": WORKER}),
        (run, {"ref": WORKER}),
        (f"{run}/files", {"page": "1", "glob": "*", "ref": NODE}),
        (f"{run}/files/output", {"ref": task_id(1), "attempt": "0"}),
        *((f"{run}/files/{NODE}/raylet.out", {name: value}) for name, value in window.items()),
        (f"{run}/search", {"context": "1", "since": "1h", "limit": "1", "m": "1", "q": ""}),
        ("/api/jobs/train/logs", {"lines": "1"}),
        ("/api/v0/logs", {"node_id": NODE, "glob": "*", "timeout": "1"}),
        ("/api/v0/logs", {"node_ip": "10.0.0.1"}),
        ("/api/v0/logs/file", log),
        ("/api/v0/logs/file", {"node_id": NODE, "pid": "100", "suffix": "out"}),
        ("/api/v0/logs/file", {"task_id": task_id(1), "attempt_number": "0"}),
        ("/api/v0/logs/file", {"actor_id": ACTOR}),
        ("/api/v0/logs/file", {"submission_id": "train"}),
        ("/api/v0/tasks", {"limit": "5", "detail": "1", **filters}),
        ("/api/v0/actors", {**filters, "filter_keys": "pid"}),
        ("/api/v0/tasks/summarize", {"summary_by": "lineage", **filters}),
        (f"{run}/ray/api/v0/tasks/timeline", {"job_id": JOB, "download": "1"}),
        (f"{run}/ray/nodes/{NODE}", {"view": "summary"}),
        (f"{run}/ray/logical/actors/{ACTOR}", {"ids": ACTOR}),
        (f"{run}/ray/events", {"job_id": JOB}),
    ]


def test_http_parameters(scene, trials, tmp_path):
    with serving(scene.archive, tmp_path / "said") as server:
        for trials.case, chance in rounds(200):
            path, query = chance.choice(_requests())
            if chance.random() < 0.2:
                path = "/" + quote(spoil_text(chance, path[1:]))
            else:
                query[chance.choice(sorted(query))] = chance.choice([*TEXTS, b"\xff"])
            reply = server.get(f"{path}?{urlencode(query)}")
            trials.statuses.add(reply.status)
            if reply.status >= 500:
                trials.fault(f"{reply.status} from {path}", f"{query!r:.300} {reply.body[-200:]}")
    trials.check()
    assert {200, 400, 404} <= trials.statuses
