"""`prune --job`: what a job printed leaves every object, and the rest of its run stays."""

import base64
import json
import math
import os
import random
import shutil
import socket
import time
from pathlib import Path

import pytest

from raykeeper.archive.compaction import compact_run
from raykeeper.archive.keys import RunKey
from raykeeper.archive.ranges import RangeSet
from raykeeper.cleanup.proof import find_shortfall
from raykeeper.collect.logs.handover import HandoverPolicy
from raykeeper.collect.settings import UpkeepPolicy
from raykeeper.history.archive import Archive, RemovedJobError
from raykeeper.history.export import export
from raykeeper.importer.log_directory import import_log_dir
from raykeeper.raycompat.logs.mentions import JobMentions
from raykeeper.raycompat.state.export_files import OWN_EXPORTS_MARKER
from raykeeper.raycompat.state.tasks import task_from_row
from raykeeper.records.removed_jobs import RemovedJob
from raykeeper.records.state import STATE_CHANNEL, StateRecord
from raykeeper.upkeep.job_removal import plan_removal, remove_job
from raykeeper.upkeep.job_signs import job_to_remove
from raykeeper.upkeep.verify import verify
from tests.doubles.exports import job_event, stored_bytes
from tests.doubles.sessions import NODE, SESSION
from tests.doubles.standing_node import StandingNode
from tests.doubles.stores import killed_after_each_step

RUN, SECRET = RunKey("c", SESSION), "zebra-pickle"
JOBS = {"leaky": ("05000000", "e5" * 28), "other": ("06000000", "f6" * 28)}


def run_job(session, recorder, name, says, now):
    """As Ray 2.61 logs a submission whose actor raises in its constructor."""
    (job, worker), stamp = JOBS[name], f"[{time.strftime('%Y-%m-%d %H:%M:%S', time.gmtime(now))},000 I 10 10]"
    actor = f"{'ab' * 12}{job}"
    session.start_worker(worker, pid=int(job), job=job, says=f"{says}\n")
    session.append(f"job-driver-{name}.log", f"{says}\n")
    session.append("events/event_JOBS.log", job_event(name, at=now) + job_event(name, "FAILED", at=now))
    session.append("raylet.out", f"{stamp} Disconnecting\nRuntimeError: {says}\n worker_id={worker}\n")
    ended = f"{stamp} (gcs_server) gcs_actor_manager.cc:916: Actor name {says} is cleaned up.\n"
    quoted = f"2026-01-02 03:04:05,678\tERROR {says}\n[2026-01-02 03:04:05,678 E 7 7] {says}\n"
    session.append(
        "gcs_server.out",
        f"{stamp} Failed: {says}\n{quoted}{says} actor_id={actor}\n{ended}{stamp} after {name}\n",
    )
    times = {"start_time": int(now * 1000), "end_time": int(now * 1000)}
    rows = {
        "jobs": {"type": "SUBMISSION", "submission_id": name, "job_id": job, "status": "FAILED", **times},
        "actors": {"actor_id": actor, "state": "DEAD", "death_cause": {"error": says}},
        "workers": {"worker_id": worker, "exit_detail": f"Worker exits with an exit code {says}."},
    }
    rows["jobs"] |= {"message": says, "entrypoint": "python a.py"}
    poll(recorder, rows, now)
    return rows


def poll(recorder, rows, now):
    for kind, row in rows.items():
        recorder.planner.export_recorder.digest.see_row(kind, row)
        recorder.notes.append(STATE_CHANNEL, kind, StateRecord(now, row))


def remove(store, name="leaky", wait=lambda seconds: None):
    try:
        job = job_to_remove(Archive(store).find(name), time.time())
    except RemovedJobError as earlier:
        job = earlier.job
    remove_job(store, RUN, job, wait=wait)
    return job


def check(store):
    assert SECRET.encode() not in stored_bytes(store.location)
    archive = Archive(store)
    assert verify(archive).damage == []
    assert {job["submission_id"] for job in archive.jobs()} == {"other"}
    assert [log.read() for log in archive.find("other").output()] == [b"harmless\n"]
    assert b"harmless" in archive.find(JOBS["other"][1]).output()[0].read()
    gcs = archive.find().files("gcs_server.out")[0].read()
    assert (b"after leaky" in gcs, b"harmless actor_id" in gcs) == (True, True)
    with pytest.raises(RemovedJobError):
        archive.find("leaky")


@pytest.fixture
def ended(session, record):
    stepped = record(session.start_node(head=True), host=socket.gethostname(), fan_in=100).catch_up()
    for name, says in (("leaky", SECRET), ("other", "harmless")):
        run_job(session, stepped.recorder, name, says, stepped.clock.now)
        stepped.catch_up()
    return stepped


def test_the_plan_deletes_nothing_and_yes_deletes_the_job(ended, store, cli):
    ended.stop()
    cli("ls")
    plan = json.loads(cli("prune", "--job", "05000000", "--json").stdout)
    assert (plan["submission"], plan["files"], plan["records"]) == ("leaky", 3, 3)
    assert plan["entries"] == {"events/event_JOBS.log": 2, "gcs_server.out": 1, "raylet.out": 1}
    assert "whole id" in cli("prune", "--job", "leak", "--yes", status=2).stderr
    assert SECRET in cli("logs", "leaky").stdout.decode()

    assert "Removed job leaky" in cli("prune", "--job", "leaky", "--yes").stderr

    check(store.inner)
    assert "Nothing of job leaky is left" in cli("prune", "--job", "leaky", "--yes").stderr
    assert "was removed" in cli("logs", "05000000", status=1).stderr
    assert "are blank" in cli("logs", NODE).stderr
    assert cli("why").stderr.count("are blank") == 1
    cli("grep", SECRET, "--all", status=1)


def test_a_reader_that_has_the_run_open_forgets_it_too(ended, store, find):
    ended.stop()
    view = find().view
    assert SECRET in str(view.state().rows("jobs"))
    remove(store.inner)
    view.refresh()
    assert SECRET not in str([view.state().rows(kind) for kind in ("jobs", "actors", "workers")])


def test_what_ray_files_under_no_job_goes_too(ended, session, store, find):
    now, supervisor = ended.clock.now - 8, f"{'cd' * 12}01000000"
    stamp = time.strftime("%Y-%m-%d %H:%M:%S,000", time.gmtime(now))
    replica = "Replica(id='r1', deployment='D', app='a')"
    session.append(
        "dashboard_agent.log", f"{stamp}\tINFO Monitor events logs modified after {int(now) - 1800}\n"
    )
    session.append(
        "serve/controller_5000000.log", f"INFO {stamp} controller 1 -- Starting {replica}.\n{SECRET}\n"
    )
    session.append("serve/replica_a_D_r1.log", f"INFO {stamp} a_D r1 -- {SECRET}\n")
    session.append("serve/proxy_10.0.0.1.log", f"ERROR {stamp} proxy 10.0.0.1 -- {SECRET}\n")
    session.append("runtime_env_setup-01000000.log", f"{stamp}\tINFO a.py:1 -- Downloading {SECRET}\n")
    session.append("ray-data/ray-data.log", f"{stamp}\tERROR a.py:1 -- Full stack trace:\n{SECRET}\n")
    session.append(
        "raylet.out", f"[{stamp} E 10 10] Failed to create runtime env for job 01000000: {SECRET}\n"
    )
    session.append("raylet.out", f"[{stamp} W 10 10] Task attempt {'1' * 16}{supervisor} failed: {SECRET}\n")
    os.utime(session.logs / "serve/controller_5000000.log", (now + 1, now + 1))
    row = {"actor_id": supervisor, "name": "_ray_internal_job_actor_leaky", "death_cause": {"error": SECRET}}
    poll(ended.recorder, {"actors": row}, now)
    row = {"actor_id": f"{'ef' * 12}05000000", "job_id": "05000000", "name": "SERVE_REPLICA::a#D#r1"}
    poll(ended.recorder, {"actors": row, "deployments": {"deployment": "D", "message": SECRET}}, now)
    ended.stop()
    remove(store.inner)
    check(store.inner)


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16"])
def test_a_secret_that_is_given_is_blanked_wherever_it_is(ended, session, store, cli, find, encoding):
    secret = f'{SECRET}"é'
    session.append("raylet.err", f"before {secret[:5]}")
    ended.catch_up()
    session.append("raylet.err", f"{secret[5:]} after\n")
    poll(ended.recorder, {"actors": {"actor_id": f"{'ef' * 12}06000000", "name": f"a{secret}b"}}, 1)
    ended.catch_up().kill()
    for path in Path(store.location).rglob("*.zst"):
        os.utime(path, (1, 1))
    given = f"{secret}\r\n\r\n".encode(encoding)
    done = cli("prune", "--job", "leaky", "--secret-from", "-", "--yes", "--json", input=given)
    assert json.loads(done.stdout)["secrets"] == {"raylet.err": 1, "records of actors": 1}
    check(store.inner)
    assert find().files("raylet.err")[0].read().split() == [b"before", b"after"]
    assert any((row["name"] or "").split() == ["a", "b"] for row in find().view.state().rows("actors").rows)
    assert (
        "8 characters" in cli("prune", "--job", "leaky", "--secret-from", "-", input=b"a\n", status=2).stderr
    )


def test_rows_that_had_the_secret_are_recorded_again_without_it(ended, session, store, record, cli, find):
    actor = {"actor_id": f"{'ef' * 12}06000000", "name": SECRET, "required_resources": {SECRET: 1}}
    task = {"task_id": f"{'ef' * 20}06000000", "state": "FAILED", "name": "f", "error_message": SECRET}

    def ask_ray(stepped, state):
        poll(stepped.recorder, {"actors": {**actor, "state": state}}, stepped.clock.now)
        stepped.recorder.notes.append(STATE_CHANNEL, "tasks", task_from_row(task))
        return stepped.catch_up()

    ask_ray(ended, "ALIVE")
    plan = cli("prune", "--job", "leaky", "--secret-from", "-", input=SECRET.encode())
    assert "in the name of 1 live actor" in plan.stderr
    ended.stop()
    cli("prune", "--job", "leaky", "--secret-from", "-", "--yes", input=SECRET.encode())
    actor["death_cause"] = {"actor_died_error_context": {"name": SECRET, "error_message": "It was killed."}}
    exported = {
        **actor,
        "actor_id": base64.b64encode(bytes.fromhex(actor["actor_id"])).decode(),
        "state": "DEAD",
    }
    session.append(OWN_EXPORTS_MARKER, "")
    session.append(
        "export_events/event_EXPORT_ACTOR.log", json.dumps({"timestamp": 1, "event_data": exported}) + "\n"
    )
    ask_ray(record(host=socket.gethostname()), "DEAD").stop()

    check(store.inner)
    assert stored_bytes(store.location).count(b"It was killed.") == 2
    state = find().view.state()
    assert ("[removed]", "DEAD") in [(row["name"], row["state"]) for row in state.rows("actors").rows]
    assert [(row["name"], row["error_message"]) for row in state.rows("tasks").rows] == [("f", "[removed]")]


def test_a_collector_that_was_away_is_named_and_leaves_out_the_jobs_output(
    ended, session, store, record, cli
):
    ended.recorder.end("stopped", ended.clock.now, early=True)
    ended.stop()
    job, worker = JOBS["leaky"]
    late = [session.start_worker(one, pid=int(job), job=job, says=SECRET) for one in (worker, "c7" * 28)]
    late += [session.start_worker("d8" * 28, pid=9, job="06000000", says="late"), "job-driver-leaky.log"]
    session.append(late[-1], SECRET)
    for name in late:
        os.utime(session.logs / name, (time.time() - 1, time.time() - 1))
    assert "may not have stored all of it" in cli("prune", "--job", "leaky", "--yes").stderr

    record(host=socket.gethostname()).stop()

    assert SECRET.encode() not in stored_bytes(store.location)
    assert cli("logs", "d8" * 28).stdout.endswith(b"late")
    assert verify(Archive(store)).damage == []


def test_an_import_beside_a_restarted_collector_doubles_no_blanked_log(ended, session, store, record, find):
    ended.stop()
    remove(store.inner)
    session.append("raylet.out", "after the restart\n")
    again = record(host=socket.gethostname()).catch_up()
    session.append("raylet.out", "imported\n")
    import_log_dir(store, "c", session.logs)
    os.utime(session.append("raylet.out", "later\n"), (time.time() + 1, time.time() + 1))
    again.stop()

    assert [len(log.generations) for log in find().files("raylet.out")] == [1]


@pytest.mark.parametrize("is_earlier", [False, True])
def test_an_import_of_an_export_adds_nothing(ended, session, store, find, tmp_path, is_earlier):
    earlier = export(find(), tmp_path / "earlier")
    session.append("raylet.out", "later\n")
    ended.stop()
    remove(store.inner)
    (folder,) = (earlier if is_earlier else export(find(), tmp_path / "later")).log_dirs

    assert import_log_dir(store, "c", folder).new_bytes == 0
    assert [len(log.generations) for log in find().files("raylet.out")] == [1]
    check(store.inner)


def test_a_job_that_has_no_log_in_the_archive_is_found_and_removed(ended, store, find):
    job = {"type": "SUBMISSION", "submission_id": "leak", "job_id": "07000000", "status": "FAILED"}
    poll(ended.recorder, {"jobs": {**job, "entrypoint": "python a.py hunter2-hunter2"}}, ended.clock.now)
    ended.stop()
    assert [(find(ref).kind, find(ref).id) for ref in ("leak", "07000000")] == [
        ("submission", "leak"),
        ("job", "07000000"),
    ]

    remove(store.inner, "leak")

    assert b"hunter2" not in stored_bytes(store.location)
    assert {one["submission_id"] for one in Archive(store).jobs()} == {"leaky", "other"}
    with pytest.raises(RemovedJobError):
        find("leak")


def test_a_damaged_list_of_removals_is_named_and_kept(ended, session, store, record, cli, find):
    ended.stop()
    remove(store)
    store.put(RUN.removed_jobs, b'[{"time": 1')

    assert b"removed-jobs, is damaged" in cli("verify", status=3).stdout
    assert "removed-jobs, is damaged" in cli("prune", "--job", "other", "--yes", status=1).stderr
    assert cli("logs", "other").stdout == b"harmless\n"
    session.append("raylet.err", "later\n")
    record(host=socket.gethostname()).stop()
    assert find().files("raylet.err")[0].read().endswith(b"later\n")
    assert b"removed-jobs, is damaged" in cli("ls", "gaps").stdout
    assert store.get(RUN.removed_jobs) == b'[{"time": 1'


def test_a_clients_server_is_its_driver(ended, session, store, find):
    now, (row,) = ended.clock.now - 8, find("leaky").rows()
    entrypoint = "python -m ray.util.client.server --port=23000 --mode=specific-server"
    poll(ended.recorder, {"jobs": {**row, "entrypoint": entrypoint}}, now + 1)
    for name in ("ray_client_server_23000.out", "ray_client_server.err", "ray_client_server_23001.out"):
        os.utime(session.append(name, "mine\n" if "23001" in name else f"{SECRET}\n"), (now + 1, now + 1))
    ended.stop()
    remove(store.inner)
    check(store.inner)
    assert Archive(store.inner).find().files("*23001*")[0].read() == b"mine\n"


@pytest.mark.parametrize("is_trimmed", [False, True])
def test_a_later_job_of_the_same_name_stays(ended, session, store, cli, is_trimmed):
    ended.stop()
    remove(store.inner)
    if is_trimmed:
        (session.logs / "job-driver-leaky.log").unlink()
    session.append("job-driver-leaky.log", "the second\n")
    session.append("events/event_JOBS.log", job_event("leaky", at=ended.clock.now + 99))
    import_log_dir(store, "c", session.logs)
    cli("prune", "--job", "05000000", "--yes")
    done = cli("logs", "leaky")
    assert (done.stdout, "on request" in done.stderr) == (b"the second\n", not is_trimmed)


def test_what_is_no_ended_job_is_refused(session, record, cli):
    session.start_node(head=True).append("events/event_JOBS.log", job_event("going"))
    session.append("job-driver-going.log", "x\n")
    record().catch_up()
    assert "still running" in cli("prune", "--job", "going", "--yes", status=2).stderr
    assert "not a job" in cli("prune", "--job", "last", "--yes", status=2).stderr
    assert "nothing else" in cli("prune", "--job", "going", "--older-than", "1d", status=2).stderr


def test_an_import_does_not_bring_it_back_and_the_session_counts_as_archived(ended, store, session):
    ended.stop()
    remove(store.inner)
    assert import_log_dir(store, "c", session.logs).new_bytes == 0
    check(store.inner)
    assert find_shortfall(store, RUN, session.logs, socket.gethostname()) is None
    text = (session.logs / "raylet.out").read_text()
    (session.logs / "raylet.out").write_text(text.replace("harmless", "HARMLESS"))
    assert "raylet.out differs" in find_shortfall(store, RUN, session.logs, socket.gethostname())


def test_killed_at_any_step_it_leaves_no_damage_and_can_be_finished(ended, store, tmp_path):
    ended.kill()
    for path in (tmp_path / "archive").rglob("*.zst"):
        os.utime(path, (1, 1))
    copies = list(killed_after_each_step(remove, store.inner, tmp_path / "copies"))
    assert len(copies) > 4
    for number, copy in enumerate(copies):
        assert verify(Archive(copy)).damage == []
        if number % 2:
            compact_run(copy, RUN, time.time(), silent_for=0)
        remove(copy)
        check(copy)


@pytest.mark.parametrize("seed", range(int(os.environ.get("PROPERTY_SEEDS", "6"))))
def test_a_live_collector_goes_on_and_never_stores_it_again(tmp_path, seed):
    dice, policy = random.Random(seed), UpkeepPolicy(seed % 2 > 0, trim_after=3000)
    with StandingNode(tmp_path, policy, handovers=HandoverPolicy(files=20), fan_in=3) as node:

        def live(*_):
            node.run_workers(dice.choice([0, 1, 6]))
            if dice.random() < 0.2:
                node.kill()
                node.start()
                poll(node.stepped.recorder, rows, node.clock.now)  # As after any restart.
            node.wait(dice.choice([6, 40]))

        node.wait(1)
        rows = run_job(node.session, node.stepped.recorder, "leaky", SECRET, node.clock.now)
        node.wait(1)
        run_job(node.session, node.stepped.recorder, "other", "harmless", node.clock.now)
        node.wait(1)
        for _ in range(dice.randrange(6)):
            live()
        job = remove(node.store.inner, wait=live)
        for _ in range(8):
            assert SECRET.encode() not in stored_bytes(node.store.location)
            live()
        for _ in range(2):
            node.run_workers(5)
            node.wait(4000)
        node.stop()
        check(node.store.inner)
        assert plan_removal(node.store.inner, RUN, job).objects == 0
        assert (node.said, (node.session.logs / "job-driver-leaky.log").exists()) == ([], not policy.trims)


@pytest.mark.parametrize("expires", [False, True])
def test_a_file_that_is_stored_again_from_its_start_lacks_what_was_erased(tmp_path, expires):
    policy, options = UpkeepPolicy(expire_after=2000 if expires else math.inf), {"host": socket.gethostname()}
    with StandingNode(tmp_path, policy, handovers=HandoverPolicy(seconds=300), **options) as node:
        node.wait(1)
        for name, says in (("leaky", SECRET), ("other", f"harmless {SECRET} too")):
            run_job(node.session, node.stepped.recorder, name, says, node.clock.now)
        node.wait(1)
        job = job_to_remove(node.find("leaky"), time.time())
        remove_job(node.store.inner, RUN, job, [SECRET.encode()], lambda _: node.wait(10))
        for _ in range(10):
            node.wait(400)
        assert "job-driver-other.log" not in node.stepped.recorder.planner.tree.files
        for name in (
            "job-driver-other.log",
            "job-driver-leaky.log",
            min(node.session.logs.glob("worker-e5*")).name,
        ):
            node.write(name, "later\n")
        node.wait(10)
        assert SECRET.encode() not in stored_bytes(node.store.location)
        node.stop()
        import_log_dir(node.store, "c", node.session.logs)
        assert SECRET.encode() not in stored_bytes(node.store.location)
        assert node.find().files("job-driver-other.log")[0].read().split() == [b"harmless", b"too", b"later"]
        assert verify(Archive(node.store.inner)).damage == []


def test_a_removal_does_not_put_off_expiry(tmp_path):
    with StandingNode(tmp_path, UpkeepPolicy(expire_after=2000)) as node:
        node.wait(1)
        run_job(node.session, node.stepped.recorder, "leaky", SECRET, node.clock.now)
        for _ in range(4):
            node.wait(400)
        remove(node.store, wait=lambda _: node.wait(10))
        for _ in range(3):
            node.wait(400)
        assert "expired" in {gap.reason for gap in node.find().gaps()}


def test_a_merge_that_lands_after_the_first_pass_is_erased_too(ended, store, tmp_path):
    before = shutil.copytree(store.location, tmp_path / "before")
    ended.stop()
    (merged,) = (tmp_path / "archive/runs").rglob("*.zst")
    late = merged.read_bytes()
    shutil.rmtree(tmp_path / "archive/runs")
    shutil.copytree(before / "runs", tmp_path / "archive/runs")
    for path in (tmp_path / "archive/catalog").rglob("*.zst"):
        path.unlink()
    landings = iter([lambda: merged.write_bytes(late)])
    remove(store.inner, wait=lambda _: next(landings, lambda: None)())
    check(store.inner)


@pytest.mark.parametrize(
    ("text", "expected"),
    [
        ("Adding job job_id=05000000", True),
        ('{"job_id": "05000000"}', True),
        (f"task_id={'1' * 40}05000000 failed", True),
        (f"worker id = {'e5' * 28},", True),
        ("Job train entrypoint command failed", True),
        ('"submission_id": "train"', True),
        ("took 105000000 ns, or 05000000", False),
        (f"node_id={'1' * 48}05000000", False),
        ("Job train-2 has ended, and train goes on", False),
    ],
)
def test_an_entry_is_the_jobs_only_if_it_names_it(text, expected):
    job = RemovedJob(time=0, ids=("05000000",), submission="train", workers=frozenset(["e5" * 6]))
    assert JobMentions(job).is_in(text.encode()) is expected


def test_the_ranges_within_a_range():
    ranges = RangeSet()
    for start in (2, 10, 20):
        ranges.add(start, start + 4)
    for start in range(26):
        for end in range(start + 1, 27):
            found = [at for low, high in ranges.within(start, end) for at in range(low, high)]
            assert found == [at for low, high in ranges for at in range(low, high) if start <= at < end]
