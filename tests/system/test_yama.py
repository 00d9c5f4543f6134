"""Stacks without root on a kernel with Yama, which this host may lack."""

import json
import re
import sys

import pytest

from raykeeper.host import stacks
from tests.testbed.guest import run_in_guest

DENIED = f"{stacks.DENIED} {stacks.way_past_denial(1, in_pod=False)}"
READ = {"<module>": False, "on_a_lock": True, "with_a_timeout": False, "asleep": False}


@pytest.mark.long
def test_the_shims_grant_lets_only_the_same_user_read_a_worker(tmp_path):
    console = run_in_guest(tmp_path, sys.executable, "-m", "tests.testbed.yama_guest")

    assert (seen := re.search("SEEN (.*)", console)), console
    assert json.loads(seen[1]) == {
        "scope": 1,
        "no grant": DENIED,
        "a grant to another process": DENIED,
        "an ancestor": READ,
        "an ancestor, as another user": DENIED,
        "anyone": READ,
        "anyone, as another user": DENIED,
        "an ancestor, then exec": READ,
        "an ancestor, then exec, as another user": DENIED,
    }
