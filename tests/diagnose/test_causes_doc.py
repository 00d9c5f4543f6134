from pathlib import Path

from raykeeper.diagnose.catalogue import page
from raykeeper.diagnose.rules import AREAS, CAUSES

PAGE = Path(__file__).parents[2] / "docs" / "causes.md"


def test_the_page_is_current():
    assert PAGE.read_text() == page(), "Run: python -m raykeeper.diagnose.catalogue > docs/causes.md"


def test_each_cause_has_one_row():
    rows = [line.split("`")[1] for line in page().splitlines() if line.startswith("| `")]

    assert rows == list(CAUSES)
    assert len(rows) == sum(map(len, AREAS.values()))
