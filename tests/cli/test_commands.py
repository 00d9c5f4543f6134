"""The commands, as a user runs them."""

import fcntl
import json
import os
import pty
import random
import shutil
import signal
import struct
import subprocess
import sys
import termios
import time
from pathlib import Path

import pytest

import raykeeper
from raykeeper.archive.stores.location import check_writable
from raykeeper.cli.main import COMMANDS
from raykeeper.cli.output.terminal import ProgressLine
from raykeeper.host.escapes import TerminalFilter
from raykeeper.importer.log_directory import import_log_dir
from tests.doubles.fixtures import RAYKEEPER
from tests.doubles.recording import exported
from tests.doubles.sessions import NODE, OTHER_NODE, SESSION, WORKER, Session, tree
from tests.testbed.waiting import wait_until


@pytest.fixture
def collect(store, session):
    started = []

    def start(*options):
        argv = [*RAYKEEPER, "collect", "--archive", store.location, "--flush-interval", "0.05", *options]
        environment = {**os.environ, "SLURM_JOB_ID": "4242"}
        started.append(
            subprocess.Popen([*argv, "--temp-dir", session.temp_dir], stderr=subprocess.PIPE, env=environment)
        )
        assert b"Recording" in started[-1].stderr.readline()
        return started[-1]

    yield start
    for process in started:
        process.kill()
        process.communicate()


def wait_for(store, ref, name, content):
    def arrived():
        try:
            return [log.read() for log in raykeeper.open_archive(store.location).find(ref).files(name)] == [
                content
            ]
        except raykeeper.RefError:
            return False

    wait_until(arrived, what=f"{content!r} in the archive")


@pytest.mark.parametrize("options", [(), ("--poll",)])
def test_collect_starts_before_ray_survives_a_kill_and_seals_on_sigterm(
    store, session, collect, cli, options
):
    shutil.rmtree(session.temp_dir)
    collector = collect(*options)
    session.start_node().append("x.log", "one\n")
    wait_for(store, "last", "x.log", b"one\n")
    collector.kill()
    session.append("x.log", "two\n")
    collector = collect(*options)
    wait_for(store, "last", "x.log", b"one\ntwo\n")
    assert json.loads(cli("ls", "--json").stdout)[0]["state"] == "live"
    session.append("x.log", "three")
    collector.send_signal(signal.SIGTERM)
    assert collector.wait() == 0
    assert exported(store) == (tree(session.logs), ())
    (run,) = json.loads(cli("ls", "--json").stdout)
    assert (run["id"], run["state"], run["facts"]["slurm_job"]) == (SESSION, "ended", "4242")


@pytest.mark.parametrize("options", [(), ("--poll",)])
def test_collect_seals_old_sessions_and_takes_one_up_again_if_it_stirs(store, session, collect, options):
    sessions = [Session(session.temp_dir, f"session_old_{number}") for number in range(7)]
    for old in sessions:
        os.utime(old.append("x.log", "old\n"), (1e9, 1e9))
    session.logs.rmdir()
    collect(*options)
    archive = raykeeper.open_archive(store.location)
    wait_until(lambda: [run.state for run in archive.runs()] == ["ended"] * 7, what="seven sealed runs")
    assert not any("slurm_job" in run.facts for run in archive.runs())
    sessions[3].append("x.log", "new\n")
    wait_for(store, "session_old_3", "x.log", b"old\nnew\n")


def test_collect_follows_a_session_that_is_made_again(store, session, collect):
    session.start_node()
    collect()
    wait_for(store, NODE, "raylet.out", (session.logs / "raylet.out").read_bytes())
    shutil.rmtree(session.temp_dir)
    session.start_node(OTHER_NODE)
    wait_for(store, OTHER_NODE, "raylet.out", (session.logs / "raylet.out").read_bytes())


@pytest.mark.parametrize(
    ("last_words", "gaps"), [("", ["stopped"]), ("Raylet graceful shutdown triggered with death info\n", [])]
)
def test_a_collector_that_cannot_see_ray_says_when_it_may_have_left_first(
    session, cli, find, last_words, gaps
):
    session.start_node().append("raylet.out", last_words)
    pulse = session.append("debug_state.txt", "NodeManager:\n")
    os.utime(pulse, (time.time() + 60,) * 2)  # Fresh, however slowly the command starts.
    cli("collect", "--once", "--temp-dir", session.temp_dir)
    assert [gap.reason for gap in find().gaps()] == gaps


def test_collect_follows_no_link_in_place_of_a_session_or_its_logs(session, cli, tmp_path):
    outside = Session(tmp_path / "outside").start_node()
    session.logs.rmdir()
    session.logs.symlink_to(outside.logs)
    (session.temp_dir / "session_planted").symlink_to(outside.logs.parent)
    assert (
        "links are never followed"
        in cli("collect", "--once", "--temp-dir", session.temp_dir, status=1).stderr
    )


def test_collect_refuses_an_archive_that_is_a_file(store, cli):
    Path(store.location).write_text("")
    assert "--archive" in cli("collect", status=1).stderr


def test_one_file_goes_to_a_pipe_byte_for_byte_and_several_get_headings(session, record, cli):
    name = session.start_node().start_worker()
    session.append(name, b"\x1b]0;title\x07\xff no newline")
    session.append(name.replace(".out", ".err"), "crash\n")
    record().stop()
    out = (session.logs / name).read_bytes()
    assert cli("logs", WORKER, "--file", "*.out").stdout == out
    heading = f"==> {NODE[:12]}/{name[:-4]}.%s <==\n".encode()
    assert cli("logs", WORKER).stdout == heading % b"out" + out + b"\n\n" + heading % b"err" + b"crash\n"


def test_a_log_cannot_drive_a_terminal(store, session, record):
    session.append("job-driver-j.log", b"\x1b]0;title\x07\x1b[2J\x1b[31mred\xc2\x9b\xff")
    record().stop()
    ours, theirs = pty.openpty()
    subprocess.run([*RAYKEEPER, "logs", "--archive", store.location], stdout=theirs, check=True)
    os.close(theirs)
    shown = b""
    while not shown.endswith(b"\x1b[0m"):
        shown += os.read(ours, 1000)
    os.close(ours)
    assert shown == rb"\x1b]0;title\x07\x1b[2J" + b"\x1b[31mred" + rb"\x9b\xff" + b"\x1b[0m"


def test_no_color_drops_colours_even_when_split_between_chunks(monkeypatch):
    monkeypatch.setenv("NO_COLOR", "1")
    shown = TerminalFilter()
    assert (
        "".join(shown.feed(bytes([byte])) for byte in "\x1b[1;31mcafé\x1b[0m".encode()) + shown.finish()
        == "café"
    )


def test_a_closed_pipe_is_no_error(store, session, record):
    session.append("job-driver-j.log", b"line\n" * 500_000)
    record().stop()
    argv = [*RAYKEEPER, "logs", "--archive", store.location]
    with subprocess.Popen(argv, stdout=subprocess.PIPE, stderr=subprocess.PIPE) as logs:
        logs.stdout.readline()
        logs.stdout.close()
        assert (logs.stderr.read(), logs.wait()) == (b"", 0)


def test_a_gap_is_a_note_and_damage_is_an_error(store, session, record, cli, tmp_path):
    recorder = record()
    for text in ("a\n", "b\n", "c\n"):
        session.append("job-driver-j.log", text)
        recorder.catch_up()
    recorder.kill()
    for path in Path(store.location, "catalog").rglob("*.zst"):
        os.utime(path, (1e9, 1e9))
    assert b"went silent" in cli("ls").stdout
    assert "went silent" in cli("logs").stderr
    assert "went silent" in cli("export", "last", tmp_path / "out").stderr
    Path(store.location, store.entries("runs")[1].key).unlink()
    damaged = cli("logs", status=1)
    assert (damaged.stdout, "Bytes 2-4" in damaged.stderr) == (b"a\nc\n", True)
    assert "damaged" in cli("export", "last", tmp_path / "out", status=1).stderr


@pytest.mark.parametrize("kind", ["runs", "nodes", "files", "gaps"])
def test_ls_gives_a_table_and_json_with_ids(session, record, cli, kind):
    session.start_node().append("evil\x1b[2J\nname", "x")
    os.mkfifo(session.logs / "pipe\x1b[2J")
    record().stop()
    records = json.loads(cli("ls", kind, "--json").stdout)
    table = cli("ls", kind).stdout
    assert all(record["id"] for record in records)
    assert table.count(b"\n") == len(records) + 1 > 1
    assert b"\x1b" not in table


def test_a_mistyped_archive_is_an_error_and_is_not_created(store, cli):
    assert "no archive at" in cli("ls", status=1).stderr
    assert not os.path.exists(store.location)


def test_wrong_usage_exits_with_2(cli):
    cli("ls", "nodes", "a", "b", status=2)
    cli("collect", "--cluster", "../up", status=2)
    cli("logs", "--tail", "-1", status=2)


@pytest.mark.parametrize("command", COMMANDS)
def test_help_has_an_example(command):
    shown = typed(command, "--help").stdout
    assert f"raykeeper {command}" in shown.partition("Example")[2]


def test_help_imports_nothing_heavy():
    argv = [sys.executable, "-X", "importtime", "-m", "raykeeper", "--help"]
    imported = {
        line.split("|")[-1].strip()
        for line in subprocess.run(argv, capture_output=True, text=True).stderr.splitlines()
    }
    assert "click" in imported
    assert not imported & {"ray", "msgspec", "zstandard", "obstore", "psutil", "rich"}


def typed(*words):
    return subprocess.run([*RAYKEEPER, *words], capture_output=True, text=True)


def test_help_says_what_each_command_does():
    rows = {line.split()[0]: line.split()[1:] for line in typed("--help").stdout.splitlines() if line}
    assert [command for command in COMMANDS if not rows[command][-1].endswith(".")] == []
    assert "..." not in [rows[command][-1][-3:] for command in COMMANDS]


@pytest.mark.parametrize("words", [(), ("logs",)])
def test_help_is_a_word_too(words):
    assert typed("help", *words).stdout == typed(*words, "--help").stdout != ""


@pytest.mark.parametrize(
    ("words", "advice"),
    [
        (["log"], "Did you mean 'logs'?"),
        (["Docter"], "Did you mean 'doctor'?"),
        (["--archive", "/a", "ls"], "Options follow the command: raykeeper ls --archive ..."),
    ],
)
def test_a_slip_gets_advice(words, advice):
    done = typed(*words)
    assert (done.returncode, advice in done.stderr) == (2, True)


def test_ls_takes_a_near_kind_for_a_slip_unless_something_has_that_name(session, record, cli):
    session.start_node()
    record().stop()
    assert "Did you mean `raykeeper ls jobs`?" in cli("ls", "job", status=1).stderr
    cli("import", "--cluster", "job", Session(session.temp_dir, "session_other").start_node().logs)
    assert b"session_other" in cli("ls", "job").stdout


def test_verify_does_not_call_an_empty_archive_intact(session, record, cli):
    session.start_node()
    record().stop()
    cli("prune", "--keep-last", "0", "-y")
    assert "nothing was checked" in cli("verify").stderr


def test_export_reports_its_way_to_the_total(session, record, find, tmp_path):
    session.append("big.log", b"x" * (9 << 20))
    session.append("small.log", b"y")
    record().stop()
    reports = []
    raykeeper.export(find(), tmp_path / "out", progress=lambda *report: reports.append(report))
    total = (9 << 20) + 1
    assert (reports[-1], len(reports) > 2, reports) == ((total, total), True, sorted(reports))


def test_import_reports_its_progress_within_a_large_file(store, session):
    session.append("big.log", random.Random(1).randbytes(30 << 20))
    reports = []
    check_writable(store)
    import_log_dir(store, "c", session.logs, progress=lambda *report: reports.append(report))
    total = sum(path.stat().st_size for path in session.logs.rglob("*") if path.is_file())
    assert (reports[-1], reports) == ((total, total), sorted(reports))
    assert any(1 << 20 < done < 29 << 20 for done, _ in reports)


def test_an_empty_list_says_that_only_the_newest_run_was_read(cli, record):
    record().stop()
    assert "No actors in the newest run" in cli("ls", "actors").stderr
    assert "No actors." in cli("ls", "actors", SESSION).stderr


def test_progress_fits_its_terminal(monkeypatch):
    ours, theirs = pty.openpty()
    fcntl.ioctl(theirs, termios.TIOCSWINSZ, struct.pack("4H", 24, 20, 0, 0))
    with open(theirs, "w") as terminal, monkeypatch.context() as patch:
        patch.setattr(sys, "stderr", terminal)
        ProgressLine(after=0).show("0123456789" * 5)
        assert os.read(ours, 100) == b"\rraykeeper: 01234567\r"
    os.close(ours)


@pytest.mark.parametrize(
    ("words", "complaint"),
    [
        (["start", "--peers", "a,b,c", "--failover-after", "nan"], "nan is not a number"),
        (["collect", "--flush-interval", "NaN"], "NaN is not a number"),
        (["start", "--address", "head:gcs"], "does not end in a port"),
        (["start", "--address", "head:99999"], "does not end in a port"),
    ],
)
def test_a_value_that_could_never_work_is_refused_at_once(words, complaint):
    done = subprocess.run([*RAYKEEPER, *words], capture_output=True, text=True, timeout=60)

    assert done.returncode == 2
    assert complaint in done.stderr
