"""Bundles of a host and of an archived run, and reading them back."""

import gzip
import json
import os
import random
import subprocess
import threading

import pytest

from raykeeper.archive.stores.directory import DirectoryStore
from raykeeper.archive.stores.location import ensure_archive
from raykeeper.bundle.build import BundleRequest, make_bundle
from raykeeper.bundle.draft import BundleDraft, DraftClosedError, HeadAndTail
from raykeeper.bundle.model import BundleLimits
from raykeeper.bundle.reader import bundled_sources, why_bundle
from raykeeper.bundle.restore import restore
from raykeeper.bundle.sources import picker
from raykeeper.bundle.task_pool import GatherStage, GatherTask, TaskPool
from raykeeper.diagnose.why import why
from raykeeper.errors import RaykeeperError
from raykeeper.history.archive import Archive
from raykeeper.importer.log_directory import import_log_dir
from raykeeper.importer.sources import find_sources
from raykeeper.importer.unpack import unpack
from raykeeper.redact.redactor import Redactor
from tests.doubles.bundles import PATTERN, PLANTED, SECRET_LOG, Bundle
from tests.doubles.sessions import SESSION
from tests.samples.folders import CASES

LIMITS = BundleLimits(seconds=600, size=10**8, file_size=10**7)


@pytest.fixture
def archived(record, find, tmp_path):
    """Record the session as it is now, and make a bundle of that run."""

    def make(limits=LIMITS, patterns=()):
        record().catch_up().stop()
        make_bundle(
            BundleRequest(limits=limits, patterns=patterns, selection=find()), tmp_path / "out.tgz", print
        )
        return Bundle(tmp_path / "out.tgz")

    return make


def test_a_host_s_bundle_has_no_secret_and_reads_offline(session, cli, tmp_path):
    session.start_node(head=True).append(
        "job-driver-a.log", SECRET_LOG + "bare env-pass-84Kq job-pass-95Lr\n"
    )
    job = {"runtime_env_info": {"serialized_runtime_env": '{"env_vars": {"DB_PASSWORD": "job-pass-95Lr"}}'}}
    session.append(
        "export_events/event_EXPORT_DRIVER_JOB.log", json.dumps({"event_data": {"config": job}}) + "\n"
    )
    session.append(
        "raylet.out", "[2026-01-02 03:04:06,678 C 10 10] (raylet) a.cc:1: No space left on device\n"
    )
    session.append("customer-90210.log", "the secret is in its name\n")
    session.append("packed.log", gzip.compress(SECRET_LOG.encode(), 0))
    session.append("export_events/event_EXPORT_OTHER.log", "export-pass\n")
    (tmp_path / "private").write_text("behind-a-link")
    (session.logs / "link.log").symlink_to(tmp_path / "private")
    target = tmp_path / "support"
    options = ("-o", target, "--temp-dir", session.temp_dir, "--redact", PATTERN, "--json")

    done = cli("bundle", *options, env={**os.environ, "RAY_REDIS_PASSWORD": "env-pass-84Kq"})

    made = Bundle(target)
    assert made.leaks([*PLANTED, "env-pass-84Kq", "job-pass-95Lr", "export-pass", "behind-a-link"]) == []
    assert next(iter(made.files)) == "summary.txt"
    assert target.stat().st_mode & 0o077 == 0
    assert "packed.log" in made.omitted("withheld")
    assert json.loads(done.stdout)["redactions"]["your pattern"] >= 1
    assert "Patterns cannot catch everything" in made.summary
    assert "Doctor, on this host" in made.summary
    assert json.loads(made.one("host/resources.json"))["cpus"] == os.cpu_count()
    offline = json.loads(cli("why", target, "--json").stdout)
    assert [found["cause"] for found in offline["findings"]] == made.causes()
    assert json.loads(cli("import", target, "--json").stdout)[0]["run"] == SESSION
    assert cli("logs", "a").stdout == made.one("*/job-driver-a.log")


def test_secrets_that_this_host_knows_are_removed_where_they_stand_bare(session, cli, tmp_path):
    token, own, rays = "5f" * 32, "wandb4f9Qx7Zk2", "raylet-pass-27Tw"
    (tmp_path / "token").write_text(f"{token}\n")
    session.start_node().append("x.log", f"saw {token}, {own} and {rays} in /home/me\n")
    environment = {"RAY_AUTH_TOKEN_PATH": str(tmp_path / "token"), "WANDB_API_KEY": own, "PLACE": "/home/me"}
    with subprocess.Popen(
        ["ray::IDLE"], executable="/bin/cat", stdin=subprocess.PIPE, env={"DB_PASSWORD": rays}
    ):
        cli("bundle", "-o", tmp_path / "out", "--temp-dir", session.temp_dir, env=os.environ | environment)
    assert Bundle(tmp_path / "out").one("*/x.log") == b"saw [secret], [secret] and [secret] in /home/me\n"


def test_a_secret_is_removed_from_files_that_were_read_before_it_was_named(session, archived, tmp_path):
    first, second = "first-4f9Qx7Zk2", "second-4f9Qx7Zk2"
    session.start_node().append("a.log", f"password={first}\nbare {second}\n")
    session.append("b.log", f"password={second}\nbare {first}\n")
    session.append(f"{first}.log", "in its name\n")
    made = archived()
    assert made.leaks([first, second]) == []
    ensure_archive(support := DirectoryStore(tmp_path / "support"))
    take_in(made.path, support)
    assert Archive(support).find().files("[[]secret].log")[0].read() == b"in its name\n"


def test_an_archived_run_keeps_all_but_its_secrets(session, archived):
    plain = b"caf\xe9 \x1b[1m no newline"
    session.start_node().append("old/odd %41 \udcff.log", plain)
    session.append("x.log", SECRET_LOG)

    made = archived(patterns=[PATTERN, "summary|format"])

    assert made.leaks(PLANTED) == []
    assert made.one("ray/*/logs/old/odd*") == plain
    assert made.one("*/x.log").count(b"\n") == SECRET_LOG.count("\n")
    assert made.omitted("failed") == made.omitted("cut") == ""


def test_the_size_is_bounded_and_each_cut_is_listed(session, archived):
    session.start_node().append("long.log", "".join(f"line {n}\n" for n in range(50_000)))
    for number in range(30):
        session.append(f"worker-{number}.out", "filler\n" * 3000)

    made = archived(BundleLimits(600, size=200_000, file_size=100_000))

    kept = made.one("*/long.log")
    assert kept.startswith(b"line 0\n")
    assert kept.endswith(b"line 49999\n")
    (mark,) = (line for line in kept.splitlines(keepends=True) if not line.startswith(b"line "))
    assert len(kept) - len(mark) + int(mark.split()[2]) == (session.logs / "long.log").stat().st_size
    assert sum(len(data) for name, data in made.files.items() if name.startswith("ray/")) <= 200_000
    assert "logs/long.log" in made.omitted("cut")
    assert "logs/worker-" in made.omitted("cut")
    assert "of its files did not fit" in made.summary
    assert any(gap.file == "long.log" for gap in why_bundle(made.path).gaps)


def test_no_cut_leaves_a_part_of_a_secret():
    data = SECRET_LOG.encode()
    for at in range(1, len(data) - 1):
        for excerpt in (HeadAndTail.of(data[:at], b"", len(data)), HeadAndTail.of(b"", data[at:], len(data))):
            kept = b"".join(Redactor([PATTERN]).stream([excerpt.head + excerpt.tail])).decode()
            assert not [s for s in PLANTED if s[2:10] in kept or s[-6:] in kept], kept


def test_files_never_take_more_than_their_share():
    dice = random.Random(1)
    for _ in range(500):
        sizes = [dice.randrange(10 ** dice.randrange(8)) for _ in range(dice.randrange(20))]
        share = dice.randrange(10 ** dice.randrange(8))
        count, cap = picker.allot(sizes, share, 10**6)
        assert sum(sum(picker.ends(size, cap)) + picker.OVERHEAD for size in sizes[:count]) <= share


def test_what_hangs_or_breaks_is_listed_and_can_add_nothing_later(tmp_path):
    draft, finished = BundleDraft(tmp_path, LIMITS, Redactor()), []
    release, returned = threading.Event(), threading.Event()

    def hang(_share):
        release.wait()
        with pytest.raises(DraftClosedError):
            draft.add_json("", "late.json", 1)
        returned.set()

    def break_(_share):
        raise KeyError("a secret")

    tasks = [
        GatherTask("hanging", hang, GatherStage.LOGS),
        GatherTask("broken", break_),
        GatherTask("fine", lambda _: draft.add_json("", "fine.json", 1) and None, GatherStage.LOGS),
    ]
    TaskPool(draft, tasks).run(lambda: float(2 in finished), lambda done, _: finished.append(done))
    release.set()

    assert returned.wait(60)
    assert draft.paths == {"fine.json"}
    assert [(one.reason, one.subject) for one in draft.omissions] == [
        ("failed", "broken"),
        ("cut", "hanging"),
    ]
    assert "secret" not in draft.omissions[0].detail


def test_no_log_is_read_before_the_objects_even_when_time_is_short(tmp_path):
    order, ticks = [], threading.Semaphore(0)

    def write_objects(_share):
        ticks.acquire()
        ticks.acquire()
        order.append("objects")

    tasks = [
        GatherTask("log", lambda _: order.append("log"), GatherStage.LOGS),
        GatherTask("", write_objects, GatherStage.OBJECTS),
    ]
    TaskPool(BundleDraft(tmp_path, LIMITS, Redactor()), tasks).run(lambda: 0.9, lambda *_: ticks.release())
    assert order == ["objects", "log"]


def take_in(path, store, cluster=None):
    return [restore(store, cluster, source.log_dir) for source in bundled_sources(path, pytest.fail)]


def test_importing_twice_is_once_and_never_mixes_with_the_original(session, archived, store, tmp_path):
    session.start_node().append("x.log", SECRET_LOG)
    made, elsewhere = archived(), DirectoryStore(tmp_path / "elsewhere")
    ensure_archive(elsewhere)

    assert take_in(made.path, elsewhere)[0].new_bytes > 0
    assert take_in(made.path, elsewhere)[0].new_bytes == 0
    with pytest.raises(RaykeeperError, match="another --cluster"):
        take_in(made.path, store)
    assert take_in(made.path, store, "ticket")[0].cluster == "ticket"


def test_a_damaged_or_newer_bundle_is_refused_and_a_label_cannot_lead_out(session, archived, tmp_path):
    session.start_node()
    made = archived()
    (tmp_path / "open").mkdir()
    assert unpack(made.path, tmp_path / "open", "the bundle") == []
    made.path.write_bytes(made.path.read_bytes()[:-20])
    with pytest.raises(RaykeeperError, match="not a whole tar"):
        why_bundle(made.path)

    (label,) = (tmp_path / "open").rglob("raykeeper-bundle.json")
    (tmp_path / "private").write_text("not for the archive")
    label.write_text(label.read_text().replace("logs/raylet.out", str(tmp_path / "private")))
    assert "It is missing from the bundle." in [gap.detail for gap in why_bundle(tmp_path / "open").gaps]

    (tmp_path / "open/raykeeper-bundle/bundle.json").write_text('{"format": 2}')
    with pytest.raises(RaykeeperError, match="format 2"):
        why_bundle(tmp_path / "open")


@pytest.mark.parametrize(
    ("name", "patterns", "message"),
    [
        ("nowhere/out.tgz", [], "Choose another place"),
        ("", [], "not a file"),
        ("out.tgz", ["("], "regular expr"),
    ],
)
def test_bad_input_leaves_nothing_behind(tmp_path, name, patterns, message):
    with pytest.raises(RaykeeperError, match=message):
        make_bundle(BundleRequest(limits=LIMITS, patterns=patterns), tmp_path / name, print)
    assert list(tmp_path.iterdir()) == []


@pytest.mark.parametrize("case", ["segfault", "node_hard_death"])
def test_why_says_the_same_of_a_real_failure_and_of_its_bundle(case, store, tmp_path):
    ensure_archive(store)
    for source in find_sources(CASES / f"{case}.tar.gz", pytest.fail):
        import_log_dir(store, "c", source.log_dir)
    selection = Archive(store.inner).find()
    make_bundle(BundleRequest(limits=LIMITS, selection=selection), tmp_path / "out.tgz", print)

    expected = [(found.cause, found.certainty, found.subject) for found in why(selection).findings]
    assert expected
    assert [(f.cause, f.certainty, f.subject) for f in why_bundle(tmp_path / "out.tgz").findings] == expected
