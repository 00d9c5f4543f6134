"""A program or an archive of any release keeps working in every later one."""

import json
import time

import pytest

import raykeeper
from raykeeper.archive.compaction import compact_run
from tests.promises.sample import SAMPLES, account_of, copy_of
from tests.promises.surface import PROMISED, surface


@pytest.mark.parametrize("name", sorted(path.stem for path in SAMPLES.glob("*.json")))
def test_an_old_archive_opens_whole_also_after_compaction(name, tmp_path):
    location = copy_of(SAMPLES / name, tmp_path / "archive")
    written = json.loads((SAMPLES / f"{name}.json").read_text())
    archive = raykeeper.open_archive(location)

    assert (account_of(location), raykeeper.verify(archive).damage) == (written, [])
    assert sum(compact_run(archive.store, run, time.time()).removed for run in archive.listing())
    assert (account_of(location), raykeeper.verify(archive).damage) == (written, [])


def test_the_public_surface_only_grows(tmp_path):
    promised, present = set(PROMISED.read_text().splitlines()), surface(tmp_path)

    assert sorted(promised - present) == [], "These were released, and programs may depend on them."
    new = sorted(line for line in present - promised if not line.startswith("json"))
    assert new == [], "Once released, these stay. If they are right, run `python -m tests.promises.surface`."
