"""What `why` makes of the dumps of PyTorch's flight recorder."""

import json
import pickle
import time
from dataclasses import replace

import pytest
from msgspec import structs

from raykeeper.archive.stores.location import open_store
from raykeeper.diagnose.ends.exits import finding
from raykeeper.diagnose.hangs import flight_recorder
from raykeeper.diagnose.hangs.flight_recorder import RankTrace, with_flight_recorder
from raykeeper.diagnose.why import why
from raykeeper.history.archive import open_archive
from raykeeper.raycompat.flight_recorder import read_trace
from raykeeper.records.flight_dumps import CHANNEL, DUMPS
from raykeeper.records.state import STATE_CHANNEL, StateRecord
from tests.doubles import evidence
from tests.doubles.archives import add_node, run_key
from tests.doubles.bundles import Bundle
from tests.doubles.flight_dumps import BEGAN, dump_of, gloo_pickle, nccl_entry, nccl_pickle
from tests.doubles.sessions import tree

BEHIND = nccl_pickle(nccl_entry(1, line=5))
WAITING = nccl_pickle(nccl_entry(1), *(nccl_entry(n, is_open=True, line=n + 5) for n in range(2, 99)))
SKIPPED = [dump_of(0, WAITING), dump_of(1, BEHIND), dump_of(2, WAITING)]


def judged(dumps, *others, end=BEGAN + 620):
    traces = {dump.rank: RankTrace(dump, read_trace(flight_recorder.pickle_of(dump))) for dump in dumps}
    return with_flight_recorder(others, [(evidence.job(end=end), traces)], lambda _: True)


def fatal(cause):
    return replace(finding(cause, "likely", "it", "It ended."), outcome="fatal", jobs=("02",))


def gloo(case):
    pickles = [gloo_pickle(case, rank) for rank in range(3)]
    last = pickle.loads(pickles[0])["entries"][-1]["time_created_ns"] / 1e9
    return [dump_of(rank, data, last + 3) for rank, data in enumerate(pickles)]


@pytest.mark.parametrize(
    ("case", "said", "line"),
    [("skip", "never entered it", 24), ("other", "entered broadcast at /home/ada/train.py:22 instead", 22)],
)
def test_real_dumps_name_the_collective_the_rank_and_the_line(case, said, line):
    (found,) = judged(dumps := gloo(case), end=dumps[0].time)

    assert found.summary == (
        f"Ranks 0, 2 waited 3 s in all_reduce #4 of the default group at /home/ada/train.py:24. "
        f"Rank 1 {said}."
    )
    assert (found.cause, found.certainty, found.subject) == ("hang", "likely", "rank 1")
    assert found.where == f"/home/ada/train.py:{line}"


def test_healthy_ranks_are_no_finding():
    assert judged(gloo("fine")) == judged(gloo("fine")[:1]) == []
    assert judged([dump_of(rank, BEHIND) for rank in range(3)]) == []
    assert judged([structs.replace(dump, time=BEGAN + 1) for dump in SKIPPED]) == []


def second(*arguments, **options):
    return nccl_pickle(nccl_entry(1), nccl_entry(2, *arguments, **options))


@pytest.mark.parametrize(
    ("odd", "said"),
    [
        ([dump_of(1, BEHIND)], "Rank 1 never entered it."),
        ([dump_of(1, nccl_pickle())], "Rank 1 never entered it."),
        ([dump_of(1, second("send", is_p2p=True))], "Rank 1 never entered it."),
        ([], "No dump of rank 1 was found."),
        ([dump_of(1, BEHIND, BEGAN - 9)], "No dump of rank 1 was found."),
        ([dump_of(1, WAITING)], "No rank that was read is missing from it."),
        (
            [dump_of(1, second(is_open=True, size=8))],
            "Rank 1 entered all_reduce of shape [8], not [4], at /home/ada/train.py:7 instead.",
        ),
    ],
)
def test_the_first_open_collective_is_compared_across_its_group(odd, said):
    (found,) = judged([dump_of(0, WAITING), dump_of(2, WAITING), *odd])

    assert found.summary.endswith(f" in all_reduce #2 of the default group at /home/ada/train.py:7. {said}")


def test_a_rank_that_waits_in_another_group_is_not_the_cause():
    groups = {"0": [0, 1, 2], "5": [1, 2]}
    inner = nccl_entry(1, "_all_gather_base", group="5", is_open=True, began=BEGAN + 1)
    pickles = [WAITING, nccl_pickle(nccl_entry(1), inner, groups=groups), WAITING]
    assert judged([dump_of(rank, data) for rank, data in enumerate(pickles)])  # They wait for each other.

    pickles[2] = BEHIND
    (found,) = judged([dump_of(rank, data) for rank, data in enumerate(pickles)])

    assert found.subject == "rank 2"
    assert "Rank 1 waited 10 min in _all_gather_base #1 of group 5 (mesh_tp)" in found.summary


@pytest.mark.parametrize("cause", ["hang", "nccl-error", "torch-distributed-timeout"])
def test_it_adds_to_a_finding_about_a_collective(cause):
    (found,) = judged(SKIPPED, fatal(cause))

    assert (found.cause, found.where) == (cause, "/home/ada/train.py:7")
    assert found.summary.startswith("It ended. By PyTorch's flight recorder, ranks 0, 2 waited")
    assert found.evidence[0].text == "rank 1 last entered all_reduce #1: /home/ada/train.py:5 in step"


def test_alone_it_comes_first_only_if_nothing_else_explains_the_end():
    def ranked(*arguments, **options):
        return [(found.cause, found.certainty) for found in judged(*arguments, **options)]

    limit, second_place = fatal("slurm-time-limit"), [("slurm-time-limit", "likely"), ("hang", "possible")]
    assert ranked(SKIPPED, limit) == [("hang", "likely"), ("slurm-time-limit", "likely")]
    assert ranked(SKIPPED, limit, end=BEGAN + 9000) == second_place
    assert ranked([structs.replace(dump, is_own=False) for dump in SKIPPED], limit) == second_place
    assert ranked(SKIPPED, fatal("user-exception")) == [("user-exception", "likely"), ("hang", "possible")]


def test_an_old_dump_never_makes_a_running_job_count_as_stuck():
    (found,) = judged(SKIPPED, end=None)
    assert (found.certainty, found.stuck_since) == ("possible", None)

    later = replace(fatal("hang"), stuck_since=BEGAN + 9000)
    assert judged(SKIPPED, later, end=None)[0] == later


@pytest.fixture
def archived(tmp_path):
    def archive(dumps):
        row = {"job_id": "01000000", "type": "DRIVER", "status": "RUNNING", "start_time": 1}
        notes = [(STATE_CHANNEL, "jobs", StateRecord(time.time(), row))]
        notes += [(CHANNEL, DUMPS, dump) for dump in dumps]
        add_node(open_store(str(tmp_path / "dumps")), run_key(0), workers=3, notes=notes)
        return "--archive", tmp_path / "dumps"

    return archive


def test_the_newest_dumps_are_explained_and_exported_but_not_bundled(cli, archived, tmp_path):
    archive = archived([*SKIPPED, dump_of(1, WAITING, BEGAN)])

    findings = json.loads(cli("why", "--json", *archive).stdout)["findings"]
    cli("export", "last", tmp_path / "out", *archive)
    cli("bundle", "last", "--output", tmp_path / "bundle.tar.gz", *archive)

    assert [(found["cause"], found["subject"], found["jobs"]) for found in findings] == [
        ("hang", "rank 1", ["01000000"])
    ]
    (folder,) = tmp_path.glob("out/*/*/flight_recorder")
    assert tree(folder) == {"trace_0": WAITING, "trace_1": BEHIND, "trace_2": WAITING}
    bundle = Bundle(tmp_path / "bundle.tar.gz")
    assert "flight recorder" in bundle.omitted("withheld")
    assert not [name for name in bundle.files if CHANNEL in name]


@pytest.mark.parametrize(
    "bad",
    [
        dump_of(1, BEHIND[:-9]),
        dump_of(1, pickle.dumps(print)),
        structs.replace(dump_of(1, BEHIND), pickle=b"no frame"),
    ],
)
def test_a_dump_that_cannot_be_read_is_a_gap_and_its_rank_is_not_blamed(bad, cli, archived):
    verdict = json.loads(cli("why", "--json", *archived([SKIPPED[0], bad, SKIPPED[2]])).stdout)

    assert [gap["reason"] for gap in verdict["gaps"] if gap["file"] == "trace_1"] == ["damage"]
    assert [(found["certainty"], found["subject"]) for found in verdict["findings"]] == [
        ("possible", "all_reduce")
    ]


def test_only_so_much_is_read(archived, monkeypatch):
    monkeypatch.setattr(flight_recorder, "MOST_READ", 1)

    verdict = why(open_archive(str(archived(SKIPPED)[1])).find("last"))

    assert any("2 dumps of PyTorch's flight recorder went unread" in gap.detail for gap in verdict.gaps)


def test_a_dumps_name_cannot_lead_out_of_an_export(cli, archived, tmp_path):
    cli("export", "last", tmp_path / "out", *archived([structs.replace(SKIPPED[0], name="../../../../x")]))

    assert not list(tmp_path.rglob("x"))
