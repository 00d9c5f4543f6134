"""Ranks, trials and actors as REFs."""

import json

import pytest

from raykeeper.collect.trials import TrialWatch
from raykeeper.records import names
from tests.doubles.sessions import OTHER_WORKER, WORKER

_TRIAL = "objective_ab12c_00001_1_lr=5_2026-01-02_03-04-05"
_ERROR = (
    "Failure # 1 (occurred at 2026)\n\x1b[36mray::ImplicitFunc.train()\x1b[39m (pid=101, ip=10.0.0.1)\nNaN\n"
)


@pytest.fixture
def two_workers(session, record):
    session.start_node(head=True).start_worker(WORKER, pid=100, says=":actor_name:Trainer\nzero\n")
    session.start_worker(OTHER_WORKER, pid=101, says=":task_name:prepare\none\n")
    return record()


def test_a_rank_is_a_ref_and_a_prefix(two_workers, cli):
    for rank in (0, 1):
        two_workers.recorder.notes.append(names.CHANNEL, names.RANKS, names.RankRecord(0, 100 + rank, rank))
    two_workers.stop()

    for words in (("--rank", "1"), ("rank:1",), ("rank 1",), ("02000000", "--rank", "1"), ("prepare",)):
        assert cli("logs", *words).stdout.endswith(b"\none\n")
    merged = cli("logs", "--merge").stdout.decode()
    assert {line[9:] for line in merged.splitlines()} >= {"rank 0: zero", "rank 1: one"}
    assert "Its ranks are 0 to 1" in cli("logs", "--rank", "2", status=1).stderr


def test_of_the_trials_that_shared_a_worker_only_the_one_that_failed_has_the_error(two_workers, find):
    notes, good = two_workers.recorder.notes, _TRIAL.replace("00001_1", "00000_0")
    for when, folder in enumerate((good, _TRIAL)):
        notes.append(names.CHANNEL, names.TRIALS, names.TrialRecord(when, folder, "10.0.0.1", 101))
    notes.keep_file(f"tune/{_TRIAL}/error.txt", _ERROR.encode())
    two_workers.stop()

    assert find().view.names().by_worker[OTHER_WORKER].labels[0] == "trial objective_ab12c_00001"
    assert [len(find(ref).files("error.txt")) for ref in ("ab12c_00000", "ab12c_00001")] == [0, 1]


def test_a_trials_error_is_kept_and_a_link_is_not_followed(two_workers, session, cli, tmp_path):
    staged = session.logs.parent / "artifacts/2026-01-02_03-04-05/sweep/driver_artifacts"
    for folder in (staged / _TRIAL, tmp_path / "private"):
        folder.mkdir(parents=True)
        (folder / "error.txt").write_text(_ERROR)
    (staged / "linked").symlink_to(tmp_path / "private")
    TrialWatch(session.logs.parent, two_workers.recorder.notes).step()
    two_workers.stop()

    for ref in ("ab12c_00001", "objective_ab12c_00001", f"trial:{_TRIAL}"):
        assert b"\none\n" in (printed := cli("logs", ref).stdout)
        assert printed.endswith(_ERROR.encode())
    files = [one["name"] for one in json.loads(cli("ls", "files", "--json").stdout) if "error" in one["name"]]
    assert files == [f"tune/{_TRIAL}/error.txt"]
    cli("verify")
