"""Examining, archiving and removing real files, all of them in the test's own directory."""

import errno
import os
import socket
import subprocess
from dataclasses import replace

import msgspec
import pytest

from raykeeper.archive.keys import RunKey
from raykeeper.archive.stores.disk_reserve import SpaceLimit
from raykeeper.archive.stores.location import ensure_archive
from raykeeper.cleanup import inventory, places, removal
from raykeeper.cleanup.leftovers import in_use, survey
from raykeeper.cleanup.leftovers.archiver import SessionArchiver
from raykeeper.cleanup.leftovers.cleaner import Cleaner, CleanResult
from raykeeper.cleanup.leftovers.model import HostSurvey, OrphanProcess, RayDirectory, Usage
from raykeeper.cleanup.leftovers.plan import CleanAction, CleanRequest, decide
from raykeeper.cleanup.leftovers.planner import with_contents
from raykeeper.cleanup.leftovers.survey import ask_each
from raykeeper.cleanup.sessions import remove_session
from raykeeper.cli.clean import command
from raykeeper.errors import StoreFullError, UsageError
from raykeeper.host.files import open_regular
from raykeeper.host.owner import OWNER_FILE, OwnerState, fate_of, mark_as_ours, read_owner
from raykeeper.host.processes import observe
from raykeeper.importer.log_directory import import_log_dir
from tests.doubles.sessions import SESSION, Session, tree


def place(path):
    with places.opened(path.parent) as parent:
        return places.place_of(path, parent)


def owner_of(path):
    with places.opened(path) as folder:
        return read_owner(folder)


def abandoned(session, **facts):
    found = place(session.logs.parent)
    return RayDirectory(found, Usage.ABANDONED, "It has ended.", (found,), **facts)


def plan_for(directory, saver):
    return with_contents(decide(HostSurvey(os.geteuid(), directories=(directory,)), CleanRequest()), saver)


def clean(directory, saver, *, later=None):
    """`later` is what a second look finds."""
    plan = plan_for(directory, saver)
    again = HostSurvey(os.geteuid(), directories=(later or directory,))
    (outcome,) = Cleaner(CleanRequest(), lambda: again, saver, pytest.fail).carry_out(plan)
    return outcome


def test_an_owner_is_proven_gone_only_from_its_own_pid_namespace(tmp_path):
    mark_as_ours(tmp_path, cluster="train", archive="/archive")
    owner = owner_of(tmp_path)
    boot = owner.pid_space.partition("/")[0]
    earlier_life = replace(owner.process, started=1)

    def fate(**changes):
        return fate_of(msgspec.structs.replace(owner, **changes))

    assert (owner.cluster, owner.archive, fate()) == ("train", "/archive", OwnerState.RUNNING)
    assert fate(process=earlier_life) is OwnerState.ENDED
    assert fate(pid_space="earlier/1/1") is OwnerState.REBOOTED
    assert fate(pid_space="earlier/1/1", host="elsewhere") is OwnerState.OUT_OF_SIGHT
    assert fate(pid_space=f"{boot}/1/1", process=earlier_life) is OwnerState.OUT_OF_SIGHT


def test_an_owner_record_that_is_damaged_or_that_others_could_write_proves_nothing(tmp_path):
    mark_as_ours(tmp_path)
    tmp_path.chmod(0o777)
    assert owner_of(tmp_path) is None
    tmp_path.chmod(0o700)
    (tmp_path / OWNER_FILE).write_text("{")
    assert owner_of(tmp_path) is None


def test_the_kernel_tells_whether_a_session_is_held(session, monkeypatch):
    root = session.start_node().logs.parent
    (root / "sockets").mkdir()
    monkeypatch.chdir(root)  # A socket's path must be short.
    with places.opened(root) as folder:
        with socket.socket(socket.AF_UNIX) as raylet:
            raylet.bind("sockets/raylet")
            assert in_use.is_held(folder)
        with (session.logs / "raylet.out").open("a"):
            assert in_use.is_held(folder)
        with (session.logs / "raylet.out").open():
            assert not in_use.is_held(folder)


def test_addresses_that_answer_and_that_do_not():
    with socket.create_server(("127.0.0.1", 0)) as server, socket.socket() as closed:
        closed.bind(("127.0.0.1", 0))
        up, down = (f"127.0.0.1:{one.getsockname()[1]}" for one in (server, closed))
        answers = ask_each([up, down, "", "host:99999"], patience=30)
    assert list(answers.values()) == ["open", "refused", "malformed", "malformed"]


def test_logs_are_archived_and_links_are_removed_without_being_followed(session, store, find, tmp_path):
    precious = Session(tmp_path / "precious").start_node()
    root = session.start_node().logs.parent
    (root / "ray_spilled_objects").symlink_to(precious.logs)
    (session.logs / "planted.log").symlink_to(precious.logs / "raylet.out")
    (root / "runtime_resources/env").mkdir(parents=True)
    (root / "runtime_resources").chmod(0o500)
    (session.temp_dir / "session_latest").symlink_to(root)

    outcome = clean(abandoned(session), SessionArchiver(store.location, None))

    assert outcome.result is CleanResult.DONE
    assert list(session.temp_dir.iterdir()) == []
    assert list(tree(precious.logs)) == ["raylet.out"]
    assert [(saved.cluster, saved.run) for saved in outcome.saved] == [("default", SESSION)]
    assert find(SESSION)


def test_a_directory_swapped_for_a_link_after_the_survey_is_not_entered(session, tmp_path):
    precious = Session(tmp_path / "precious").start_node()
    examined = place(session.logs.parent)
    session.temp_dir.rename(tmp_path / "moved")
    session.temp_dir.symlink_to(precious.temp_dir)
    with pytest.raises(NotADirectoryError):
        remove_session(examined, pytest.fail)
    session.temp_dir.unlink()
    precious.temp_dir.rename(session.temp_dir)
    with pytest.raises(places.ReplacedError):
        remove_session(examined, pytest.fail)
    assert list(tree(session.logs)) == ["raylet.out"]


def test_an_address_file_written_after_the_survey_stays(tmp_path):
    file = tmp_path / "ray_current_cluster"
    file.write_text("10.0.0.1:6379")
    examined = place(file)
    (tmp_path / "new").write_text("10.0.0.2:6379")
    (tmp_path / "new").replace(file)
    with pytest.raises(places.ReplacedError):
        removal.remove_file(examined)
    assert file.exists()


def test_without_an_archive_the_logs_stay_and_spilled_objects_go(session, tmp_path):
    root = session.start_node().logs.parent
    (root / "ray_spilled_objects_a1").mkdir()
    (root / "ray_spilled_objects_a1/0a-multi-1").write_text("big")
    (tmp_path / "file").touch()
    for archive in (tmp_path / "file/archive", root / "archive"):
        outcome = clean(abandoned(session), SessionArchiver(str(archive), None))
        assert outcome.result is CleanResult.FAILED
        assert list(tree(root)) == ["logs/raylet.out"]


def test_logs_that_their_runs_archive_has_no_room_for_go_to_the_one_that_is_named(
    session, store, tmp_path, monkeypatch
):
    full = tmp_path / "full"
    no_room = [SpaceLimit("disk", "bytes", 1 << 30, 2 << 20)]
    monkeypatch.setattr(
        "raykeeper.archive.stores.directory.disk_limits", lambda path: no_room * (path == str(full))
    )
    mark_as_ours(tmp_path, cluster="train", archive=str(full))
    directory = abandoned(session.start_node(), owner=owner_of(tmp_path))
    found = inventory.of_session(directory.place)
    with pytest.raises(StoreFullError):
        SessionArchiver(None, None).save(found, directory)

    saved = SessionArchiver(store.location, None).save(found, directory)

    assert (saved.archive, saved.cluster, saved.run) == (store.location, "train", SESSION)


def test_a_session_that_comes_into_use_after_the_plan_stays(session, store):
    directory = abandoned(session.start_node())
    taken_up = RayDirectory(directory.place, Usage.IN_USE, "A live cluster uses it.")
    assert (
        clean(directory, SessionArchiver(store.location, None), later=taken_up).result is CleanResult.SKIPPED
    )
    with (session.logs / "raylet.out").open("a"):
        assert clean(directory, SessionArchiver(store.location, None)).result is CleanResult.SKIPPED
    assert list(tree(session.logs)) == ["raylet.out"]


def test_a_process_is_killed_only_if_it_is_the_same_and_still_an_orphan(session, store):
    def kill(process, *, still_an_orphan=True):
        found = HostSurvey(
            os.geteuid(), orphans=(OrphanProcess(process, os.geteuid(), "", session.logs.parent, "Dead."),)
        )
        again = found if still_an_orphan else HostSurvey(os.geteuid())
        cleaner = Cleaner(CleanRequest(), lambda: again, SessionArchiver(store.location, None), pytest.fail)
        return [outcome.result for outcome in cleaner.carry_out(decide(found, CleanRequest()))]

    with subprocess.Popen(["cat"], stdin=subprocess.PIPE, stdout=subprocess.PIPE, bufsize=0) as child:
        process = observe(child.pid)
        assert kill(replace(process, started=1)) == [CleanResult.DONE]
        assert kill(process, still_an_orphan=False) == [CleanResult.SKIPPED]
        child.stdin.write(b"!")
        assert child.stdout.read(1) == b"!"
        assert kill(process) == [CleanResult.DONE]
        assert child.wait() == -9


def test_logs_that_an_archive_cannot_take_fail_once_and_are_tried_again_when_they_change(session, store):
    directory, saver = abandoned(session.start_node()), SessionArchiver(store.location, None)
    marker = session.append("inner/raykeeper.json", "{}")
    assert clean(directory, saver).result is CleanResult.FAILED
    (step,) = plan_for(directory, saver)
    assert (step.action, step.left[0].path) == (CleanAction.KEEP, session.logs)

    marker.unlink()
    assert clean(directory, saver).result is CleanResult.DONE
    assert list(session.temp_dir.iterdir()) == []


def test_a_run_that_is_pruned_after_the_plan_keeps_its_logs(session, store):
    directory, saver = abandoned(session.start_node()), SessionArchiver(store.location, None)
    plan = plan_for(directory, saver)
    ensure_archive(store)
    store.put(RunKey("training", SESSION).tombstone, b"{}")
    again = HostSurvey(os.geteuid(), directories=(directory,))
    (outcome,) = Cleaner(CleanRequest(), lambda: again, saver, pytest.fail).carry_out(plan)
    assert "pruned" in outcome.detail
    assert list(tree(session.logs)) == ["raylet.out"]


def test_logs_join_the_cluster_that_already_has_their_run(session, store):
    ensure_archive(store)
    import_log_dir(store, "training", session.start_node().logs)
    assert clean(abandoned(session), SessionArchiver(store.location, "other")).saved[0].cluster == "training"


def test_logs_go_where_their_run_put_them_but_never_to_its_url_with_borrowed_keys(session, store, tmp_path):
    def saved_with(recorded):
        mark_as_ours(tmp_path, cluster="train", archive=recorded)
        directory = abandoned(session.start_node(), owner=owner_of(tmp_path))
        saved = SessionArchiver(store.location, None, trust_urls=False).save(
            inventory.of_session(directory.place), directory
        )
        return saved.archive, saved.cluster

    assert saved_with(str(tmp_path / "own")) == (str(tmp_path / "own"), "train")
    assert saved_with(f"file://{tmp_path}/url") == (store.location, "train")


@pytest.mark.parametrize(
    "arguments",
    [["--slurm-job="], ["--cluster-address=6379"], ["--all", "--cluster-address=127.0.0.1:1"], ["--user="]],
)
def test_wrong_usage_is_refused_before_any_survey(arguments):
    with pytest.raises(UsageError):
        command.main(arguments, standalone_mode=False)


@pytest.mark.parametrize("name", ["notes.txt", "sockets/notes.txt", "logs/mine/raykeeper.json"])
def test_what_a_removal_leaves_is_not_taken_for_a_node_that_starts(session, name):
    root = session.logs.parent
    (root / "sockets").mkdir()
    with places.opened(root) as folder:
        assert not in_use.has_had_a_raylet(folder)
        session.start_node().append(f"../{name}", "mine")
        remove_session(place(root), lambda found: None)
        assert (list(tree(root)), in_use.has_had_a_raylet(folder)) == ([name], True)


@pytest.mark.parametrize("name", [f"{SESSION}/logs/raylet.out", "ray_current_cluster"])
def test_a_file_that_cannot_be_examined_is_named_and_fails_the_command(session, monkeypatch, capsys, name):
    closed = session.start_node().temp_dir / name
    closed.touch()

    def refuse(name, folder):  # A mode would not stop root.
        if name == closed.name:
            raise PermissionError(errno.EACCES, "Permission denied", "/proc/self/fd/9")
        return open_regular(name, folder)

    for module in (in_use, survey):
        monkeypatch.setattr(module, "open_regular", refuse)
    # Nothing of this host but the test's own directory is looked at.
    monkeypatch.setattr(survey.ProcessScan, "members", lambda *_: [])
    monkeypatch.setattr(survey._Search, "for_private_dirs", lambda *_: None)
    monkeypatch.setattr(survey, "temp_dir_in", lambda _: session.temp_dir)

    assert command.main([], standalone_mode=False) == 1
    assert f"Could not examine {closed}: Permission denied." in capsys.readouterr().err
