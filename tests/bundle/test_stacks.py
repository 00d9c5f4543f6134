"""A run's stacks in its bundle."""

import json

import pytest

from raykeeper.bundle.build import BundleRequest, make_bundle
from raykeeper.bundle.model import BundleLimits
from raykeeper.bundle.reader import why_bundle
from tests.doubles.bundles import PATTERN, Bundle
from tests.doubles.stacks import record_stacks, snapshot, stack_at


@pytest.fixture
def bundled(session, record, find, tmp_path):
    def make(*snapshots, size=10**8):
        record_stacks(session, record, *snapshots)
        limits = BundleLimits(seconds=600, size=size, file_size=10**7)
        make_bundle(BundleRequest(limits=limits, patterns=[PATTERN], selection=find()), tmp_path / "b", print)
        return Bundle(tmp_path / "b")

    return make


def test_a_bundle_names_the_hang_and_gives_its_stacks_to_whoever_imports_it(bundled, cli):
    made = bundled(snapshot(stack_at(7)))

    first = why_bundle(made.path).findings[0]
    assert (first.cause, first.where, made.causes()[0]) == ("hang", "/home/me/train.py:7", "hang")
    assert b"  > /home/me/train.py:7 in step\n" in made.files["stacks.txt"]
    cli("import", made.path, "--cluster=theirs")
    (group,) = json.loads(cli("stacks", "theirs", "--json").stdout)["groups"]
    assert [frame["line"] for frame in group["frames"] if frame["user"]] == [7]


def test_names_in_stacks_are_redacted_and_harmless(bundled):
    token = "ghp_16C7e42F292c6912E7710c838347Ae178B4a"
    made = bundled(snapshot(stack_at(7, f"/src/{token}/a.py", "red\x1b[31m"), title="bill customer-90210"))

    assert made.leaks([token, "customer-90210"]) == []
    assert b"/src/[secret]/a.py:7 in red\\x1b[31m" in made.files["stacks.txt"]


def test_the_last_stacks_stay_whole_when_every_log_is_cut(bundled, session):
    for number in range(30):
        session.append(f"large-{number}.log", "some words\n" * 5000)
    snapshots = [snapshot(*map(stack_at, range(first, first + 150))) for first in range(1000, 11000, 1000)]

    page = bundled(*snapshots, size=600_000).files["stacks.txt"].decode()

    assert [line for line in range(10_000, 10_150) if f"train.py:{line} " not in page] == []


def test_a_run_without_stacks_has_no_page_of_them(bundled):
    assert "stacks.txt" not in bundled().files
