"""Real logs of Ray, made by `python -m tests.samples.record`.

TEST_SAMPLES names a folder of the same layout to test against instead. That may also hold `crds/`, with
the platforms' own CRDs as GROUP_PLURAL.yaml.gz, for the test API server to validate against.
"""

import json
import os
from pathlib import Path

SAMPLES = Path(os.environ.get("TEST_SAMPLES") or Path(__file__).parent).absolute()
#: A tarball for each induced failure, with MACHINE/session_*/logs inside, and truth.json.
# Of one job on Ray 2.61, with what its dashboard answered just before the application was deleted.
LIBRARY_LOGS = Path(__file__).with_name("libraries")
CASES = SAMPLES / "cases"
ERROR_TEXTS = SAMPLES / "error-texts.jsonl"


def case_truths():
    return json.loads((CASES / "truth.json").read_text())


def error_texts():
    return [json.loads(line) for line in ERROR_TEXTS.read_text().splitlines()]
