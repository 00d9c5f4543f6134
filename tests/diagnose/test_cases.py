"""Real log directories of induced failures, where they are at hand."""

import json
from pathlib import Path

import pytest

CASES = Path(__file__).parents[3] / "shared" / "cases"
TRUTH = json.loads((CASES / "truth.json").read_text()) if CASES.is_dir() else {}


@pytest.mark.parametrize("name", [name for name, truth in TRUTH.items() if truth["cause"] != "unscored"])
def test_the_first_finding_is_the_cause(name, cli):
    cli("import", CASES / f"{name}.tar.gz")

    findings = json.loads(cli("why", "--json").stdout)["findings"]

    assert [found["cause"] for found in findings[:1]] == list(filter(None, [TRUTH[name]["cause"]]))
    assert all(found["evidence"] and found["fix"] for found in findings)
